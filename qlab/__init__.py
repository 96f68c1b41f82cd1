"""Quantum kernels for security research. Names load on first use, so `import qlab` is instant."""

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    [
        "bench",
        "datasets",
        "hardware",
        "monitor",
        "pe",
        "plots",
        "quantum",
        "runs",
        "sources",
        "svm",
        "tables",
        "tdos",
    ],
    {
        "_base.advice": ["InputError"],
        "monitor": ["Monitor"],
        "pe": ["read_pe"],
        "quantum": ["FidelityKernel", "ProjectedKernel", "feature_map", "train_kernel"],
        "svm": ["QSVM", "load", "make_classifier"],
        "svm.comparison": ["compare"],
        "svm.sweep": ["sweep"],
        "tables": ["read_table"],
        "tables.calls": ["read_calls"],
        "tdos": ["QKNN"],
    },
)
