"""Figures in one style. `plots.NAME` is any function that a module of this package lists in `__all__`."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any


def __getattr__(name: str) -> Any:
    if name in (modules := [module.name for module in iter_modules(__path__)]):
        return import_module(f"{__name__}.{name}")
    for module in (import_module(f"{__name__}.{each}") for each in modules):
        if name in getattr(module, "__all__", ()):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
