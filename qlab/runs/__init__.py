"""Parameters, the notebook runner, resumable grids and provenance."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"report": ["Report", "say", "text"]}
)
