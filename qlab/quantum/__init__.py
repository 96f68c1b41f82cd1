"""Feature maps, batched simulation, kernels and their diagnostics."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    ["diagnostics"],
    {
        "kernel": ["FidelityKernel", "Kernel"],
        "maps": ["feature_map"],
        "projected": ["ProjectedKernel"],
        "repair": ["denoise", "nearest_psd"],
        "resolve": ["RBFKernel", "resolve_kernel"],
        "trainable": ["TrainableFidelityKernel"],
        "training": ["train_kernel"],
    },
)
