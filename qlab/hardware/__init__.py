"""Kernel matrices from IBM devices or from noise models: plan, submit, exit, and collect later."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    [],
    {
        "calibration": ["correct_depolarising", "fit_diagonal"],
        "collection": ["IncompleteRun", "Result", "cancel", "collect", "status"],
        "device": ["get_backend"],
        "ledger": ["BudgetError", "ServiceError", "Status", "lasting_folder", "saved_plan"],
        "methods": ["OnlyNoise"],
        "planning": ["Plan"],
        "submission": ["noise_name", "noisy_matrices", "plan", "resume", "submit"],
    },
)
