"""Running the notebooks, and what a run shows and saves."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "exercises": ["check"],
        "folders": ["gather", "new_folder"],
        "report": ["Report", "say", "text"],
    },
)
