"""The correction of measured pairs, calibrated on pairs of distinct rows whose exact value is known.

Equal rows would need no simulator, but their circuit undoes itself. A compiler may then remove it, and its
coherent errors cancel, so equal rows can read 1 on a device that loses half the signal of all others.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

MOST_CALIBRATIONS = 10  # rounds in a job
LEAST_HEIGHT = 0.7  # of a calibration pair, between pure noise and 1; a low entry says little about the loss
STEPS = np.append(0.5 ** np.arange(15), 0)  # shares of the way from one row to another
LARGEST_STATE_BYTES = 2**20


def calibration_pairs(kernel: Any, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs like the data, as pairs × 2 × columns, and their exact values. Very large states give none.

    Each is a pair of the distinct `rows`. If its value is low, the second row is moved towards the first.
    """
    exact = kernel.replace(shots=None, max_bond=None)
    if len(rows) < 2 or not _quick_to_simulate(exact):
        return np.empty(0), np.empty(0)
    first = np.linspace(0, len(rows), MOST_CALIBRATIONS, endpoint=False).astype(int)
    second = (first + 1 + np.arange(MOST_CALIBRATIONS) % (len(rows) - 1)) % len(rows)
    uniform = 2.0**-kernel.circuit.num_qubits
    pairs, values = [], []
    for row, other in zip(rows[first], rows[second], strict=True):
        candidates = row + STEPS[:, None] * (other - row)
        (entries,) = exact([row], candidates)
        farthest = np.argmax(entries >= uniform + LEAST_HEIGHT * (1 - uniform))
        pairs.append([row, candidates[farthest]])
        values.append(entries[farthest])
    return np.array(pairs), np.array(values)


def _quick_to_simulate(kernel: Any) -> bool:
    try:
        return bool(kernel.state_bytes(1) <= LARGEST_STATE_BYTES)
    except (MemoryError, ValueError):  # too entangled for any route
        return False


def fit_diagonal(measured: ArrayLike, exact: ArrayLike, qubits: int) -> float:
    """What an entry of 1 reads under the noise that some pairs of known value have met.

    Depolarising noise puts all entries on a line through (u, u), where u = 2⁻ⁿ is what random bits give.
    This fits the line's slope by least squares, and gives its height at 1.

    Parameters
    ----------
    measured : array-like
        Each pair's share of all-zeros outcomes.
    exact : array-like
        The same pairs' values without noise. The higher they are, the better the fit.
    qubits : int
        The number n of measured qubits.

    Examples
    --------
    >>> round(fit_diagonal([0.5, 0.375], [0.75, 0.5], qubits=2), 3)
    0.625
    """
    uniform = 2.0**-qubits
    heights = np.asarray(exact) - uniform
    signal = heights @ (np.asarray(measured) - uniform) / (heights @ heights)
    return float(uniform + signal * (1 - uniform))


def correct_depolarising(measured: ArrayLike, diagonal: ArrayLike, qubits: int) -> np.ndarray:
    """Undo depolarising noise: (p − u)/(d − u)·(1 − u) + u, clipped to [0, 1], where u = 2⁻ⁿ.

    Parameters
    ----------
    measured : array-like
        The entries p, each the share of all-zeros outcomes of a pair.
    diagonal : float or array-like
        What an entry of 1 reads under the same noise, d. `fit_diagonal` estimates it.
    qubits : int
        The number n of measured qubits.

    Examples
    --------
    >>> correct_depolarising([0.85, 0.45, 0.25], 0.85, qubits=2).round(2).tolist()
    [1.0, 0.5, 0.25]
    """
    uniform = 2.0**-qubits
    signal = (np.asarray(diagonal) - uniform) / (1 - uniform)
    if np.any(signal <= 0):
        raise ValueError(f"A diagonal of {np.min(diagonal):.3f} is no higher than pure noise gives.")
    return np.clip((np.asarray(measured) - uniform) / signal + uniform, 0, 1)
