"""Telephony denial of service: call logs, scenarios and detectors."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"qknn": ["QKNN"]})
