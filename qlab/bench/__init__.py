"""Benchmarks against peers, as ratios from one run. Notebook 07 shows them."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "peers": ["statevector_kernel"],
        "suite": ["against_best_peer", "ratios_by_peer", "run_benchmarks"],
        "tdos": ["PUBLISHED", "dataset_times", "gram_scaling", "published_times", "settings_table"],
        "timing": ["best_time"],
    },
)
