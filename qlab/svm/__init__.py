"""Support vector machines on quantum kernels, for any labelled table."""
