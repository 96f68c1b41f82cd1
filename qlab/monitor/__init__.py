"""Early warning on a call feed, and trials of it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "monitor": ["Monitor"],
        "trials": ["Attack", "caught", "rival", "rolling_z", "split", "trial"],
    },
)
