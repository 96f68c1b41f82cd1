"""Telephony denial of service: regions, generated calls, scenarios, and the QKNN detector with its rivals."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "baselines": ["DETECTORS", "make_detector"],
        "evaluation": [
            "choose_baselines",
            "error_rates",
            "evaluate",
            "fitting_sizes",
            "readable_rates",
            "separation",
            "split_periods",
            "threshold_sensitivity",
        ],
        "history": ["generate_calls", "generate_history", "generate_year", "raw_year"],
        "qknn": ["QKNN"],
        "region": ["footprint", "load_region"],
        "scenarios": [
            "SCENARIOS",
            "AttackSettings",
            "add_burst",
            "burstiness",
            "find_clusters",
            "first_stage",
            "make_episode",
            "make_scenario",
        ],
    },
)
