"""Telephony denial of service: regions, generated calls, scenarios, and the QKNN detector with its rivals."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    ["evaluation", "reference"],
    {
        "baselines": ["DETECTORS", "make_detector"],
        "history": ["generate_calls", "generate_history", "generate_year", "raw_year"],
        "qknn": ["QKNN"],
        "region": ["footprint", "load_region"],
        "scenarios": ["SCENARIOS", "make_episode", "make_scenario", "validate"],
    },
)
