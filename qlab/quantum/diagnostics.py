"""What a kernel matrix tells before any model is trained. Each function takes square training matrices."""

from collections.abc import Sequence
from math import ceil, inf

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import entr

from qlab._base.checks import require_count, require_number
from qlab._base.progress import progress
from qlab.quantum.kernel import FidelityKernel
from qlab.quantum.maps import feature_map
from qlab.quantum.repair import stoppable, training_matrix

ROUNDING = 1e-12


def centred_alignment(K: ArrayLike, L: ArrayLike) -> float:
    """The cosine between two matrices once their rows and columns are centred (Cortes et al. 2012).

    1 means the same geometry, up to scale and shift. A constant matrix has none, and gives 0.

    >>> round(centred_alignment(np.eye(3), 5 * np.eye(3) + 1), 6)
    1.0
    """
    first, second = (centred(matrix) for matrix in _same_size(K, L))
    lengths = np.linalg.norm(first) * np.linalg.norm(second)
    return float(np.vdot(first, second) / lengths) if lengths else 0.0


def target_alignment(K: ArrayLike, y: ArrayLike) -> float:
    """The centred alignment with the ideal kernel, which is 1 within a class and 0 between classes.

    >>> round(target_alignment([[1, 1, 0], [1, 1, 0], [0, 0, 1]], ["a", "a", "b"]), 6)
    1.0
    """
    labels = np.ravel(y)
    return centred_alignment(K, labels[:, None] == labels)


def geometric_difference(classical: ArrayLike, quantum: ArrayLike, ridge: float = 0.01) -> float:
    """g = √‖√Q √C (C + ridge)⁻² √C √Q‖, in the spectral norm, with both traces set to N (Huang et al. 2021).

    Near 1, no labelling of these rows favours the quantum kernel. Far above 1, some labelling does, though
    not necessarily yours. As the ridge vanishes, g tends to √‖√Q C⁻¹ √Q‖, which rounding errors dominate.

    >>> round(geometric_difference(np.diag([0.2, 1.8]), np.diag([1.8, 0.2]), ridge=1e-9), 6)
    3.0
    """
    require_number("ridge", ridge)
    C, Q = (matrix * len(matrix) / _trace(matrix) for matrix in _same_size(classical, quantum))
    values, vectors = stoppable(np.linalg.eigh, C)
    values = values.clip(min=0)
    half = vectors * np.sqrt(values) / (values + ridge)
    # AᵀA and AAᵀ share their eigenvalues.
    return float(np.sqrt(stoppable(np.linalg.eigvalsh, half.T @ Q @ half)[-1]))


def spectrum(K: ArrayLike) -> np.ndarray:
    """The eigenvalues as shares of the trace, largest first. Negative ones are noise of shots or devices.

    >>> spectrum([[1, 0.5], [0.5, 1]]).round(2).tolist()
    [0.75, 0.25]
    """
    matrix = training_matrix(K, 2)
    return stoppable(np.linalg.eigvalsh, matrix)[::-1] / _trace(matrix)


def effective_rank(K: ArrayLike) -> float:
    """exp(entropy of the spectrum): 1 if all rows look alike, and N if each is unlike every other.

    >>> round(effective_rank(np.eye(4)), 6)
    4.0
    """
    shares = spectrum(K).clip(min=0)
    return float(np.exp(entr(shares / shares.sum()).sum()))


def off_diagonal_spread(K: ArrayLike) -> float:
    """The standard deviation of the entries between different rows: all the signal that there is."""
    return float(_off_diagonal(K).std())


def shot_error(K: ArrayLike, shots: int) -> float:
    """The root mean square error of measuring these exact fidelities: √mean(k(1 − k)/shots).

    >>> shot_error([[1, 0.5], [0.5, 1]], shots=100)
    0.05
    """
    require_count("shots", shots)
    entries = _off_diagonal(K)
    if entries.min() < -ROUNDING or entries.max() > 1 + ROUNDING:
        raise ValueError("Only fidelities have a shot error, and this matrix has entries outside [0, 1].")
    return float(np.sqrt(max(np.mean(entries * (1 - entries)), 0) / shots))


def shots_needed(K: ArrayLike, ratio: float = 10) -> float:
    """The shots an entry at which the spread is `ratio` times the shot error; infinite with no spread."""
    spread = off_diagonal_spread(K)
    return max(1, ceil((ratio * shot_error(K, 1) / spread) ** 2)) if spread > ROUNDING else inf


def concentration(
    angles: ArrayLike,
    qubits: Sequence[int],
    name: str = "zz",
    *,
    bandwidth: float = 1.0,
    shots: int = 1000,
    reps: int = 2,
) -> pd.DataFrame:
    """Spread against shot error as a map takes more and more of the columns of `angles`."""
    points = np.atleast_2d(angles)
    if max(qubits) > points.shape[1]:
        raise ValueError(f"{max(qubits)} qubits need as many columns; the angles have {points.shape[1]}.")
    rows = []
    for count in progress(qubits, "Adding qubits"):
        K = FidelityKernel(feature_map(name, count, reps), bandwidth=bandwidth)(points[:, :count])
        rows.append((_off_diagonal(K).mean(), off_diagonal_spread(K), shot_error(K, shots), shots_needed(K)))
    return pd.DataFrame(
        rows, pd.Index(qubits, name="qubits"), ["mean", "spread", "shot_error", "shots_needed"]
    )


def _same_size(K: ArrayLike, L: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    first, second = training_matrix(K, 2), training_matrix(L, 2)
    if len(first) != len(second):
        raise ValueError(f"Both must describe the same rows; got {len(first):,} and {len(second):,} rows.")
    return first, second


def _trace(matrix: np.ndarray) -> float:
    if not matrix.trace() > 0:
        raise ValueError("The diagonal of a kernel matrix must have a positive sum.")
    return float(matrix.trace())


def centred(matrix: np.ndarray) -> np.ndarray:
    """A symmetric matrix without the means of its rows and columns; zero if only rounding is left."""
    means = matrix.mean(axis=0)
    result = matrix - (means - means.mean()) - means[:, None]
    return result if np.ptp(result) > ROUNDING * max(matrix.max(), -matrix.min()) else 0 * result


def _off_diagonal(K: ArrayLike) -> np.ndarray:
    matrix = training_matrix(K, 2)
    return matrix[np.triu_indices(len(matrix), 1)]
