"""Quantum kernels for security research. Names load on first use, so `import qlab` is instant."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "feature_map": "quantum.maps",
    "FidelityKernel": "quantum.kernel",
    "QSVM": "svm.qsvm",
    "make_classifier": "svm.classifier",
    "compare": "svm.comparison",
    "read_table": "tables.labelled",
    "read_pe": "pe.corpus",
    "read_calls": "tdos.calls",
    "QKNN": "tdos.qknn",
    "Monitor": "tdos.monitor.monitor",
}
_MODULES = ("bench", "datasets", "hardware", "metrics", "pe", "plots", "quantum", "runs", "svm", "tdos")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"qlab.{_HOMES[name]}"), name)
    if name in _MODULES:
        return import_module(f"qlab.{name}")
    raise AttributeError(f"module 'qlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_MODULES]
