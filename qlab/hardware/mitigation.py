"""Undo depolarising noise, measured on pairs of equal rows, whose exact kernel entry is 1."""

import numpy as np
from numpy.typing import ArrayLike

MIN_SIGNAL = 0.02  # below this share of the ideal signal, the correction would magnify noise 50 times
MIN_STANDARD_ERRORS = 3


def correct_depolarising(measured: ArrayLike, diagonal: ArrayLike, qubits: int) -> np.ndarray:
    """(p − u)/(d − u)·(1 − u) + u, clipped to [0, 1]. Pure noise gives u = 2⁻ⁿ, and equal rows gave d.

    >>> correct_depolarising([0.85, 0.45, 0.25], 0.85, qubits=2).round(2).tolist()
    [1.0, 0.5, 0.25]
    """
    uniform = 2.0**-qubits
    signal = (np.asarray(diagonal) - uniform) / (1 - uniform)
    if np.any(signal <= 0):
        raise ValueError(
            f"A diagonal of {np.asarray(diagonal).min():.3f} is no higher than pure noise gives."
        )
    return np.clip((np.asarray(measured) - uniform) / signal + uniform, 0, 1)


def is_only_noise(diagonal: float, shots: int, qubits: int) -> bool:
    """Whether a mean diagonal, measured with `shots` in all, is too near 2⁻ⁿ to divide by."""
    uniform = 2.0**-qubits
    chance = MIN_STANDARD_ERRORS * np.sqrt(uniform * (1 - uniform) / shots)
    return bool(diagonal - uniform <= max(MIN_SIGNAL * (1 - uniform), chance))
