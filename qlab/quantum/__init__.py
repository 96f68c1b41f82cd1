"""Feature maps, batched simulation, kernels and their diagnostics."""
