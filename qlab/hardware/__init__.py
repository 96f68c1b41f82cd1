"""Kernel matrices from IBM devices or their noise models: plan, submit, exit, and collect later.

Names load on first use, because Qiskit and IBM's client are slow to import.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "plan": "planning",
    "Plan": "runplan",
    "submit": "submission",
    "resume": "submission",
    "status": "collection",
    "collect": "collection",
    "cancel": "collection",
    "Status": "results",
    "Result": "results",
    "saved_plan": "ledger",
    "lasting_folder": "ledger",
    "get_backend": "backends",
    "correct_depolarising": "mitigation",
    "BudgetError": "errors",
    "IncompleteRun": "errors",
    "OnlyNoise": "errors",
    "ServiceError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
