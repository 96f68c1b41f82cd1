"""Repair of a measured training matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qlab._base.checks import require_memory
from qlab._base.workers import run_in_process

QUICK_ROWS = 2000  # an eigendecomposition of this size takes about a second


def nearest_psd(matrix: ArrayLike) -> np.ndarray:
    """The nearest positive semidefinite matrix in the Frobenius norm (Higham 1988), as a new array.

    It takes cubic time, and is meant for training matrices only.

    >>> nearest_psd([[1, 2], [2, 1]]).round(2).tolist()
    [[1.5, 1.5], [1.5, 1.5]]
    """
    square = training_matrix(matrix)
    require_memory(6 * square.nbytes, f"Repairing a matrix of {len(square):,} rows")
    values, vectors = stoppable(np.linalg.eigh, square)
    factor = vectors[:, values > 0] * np.sqrt(values[values > 0])
    return factor @ factor.T


def training_matrix(K: ArrayLike, least_rows: int = 1) -> np.ndarray:
    """`K` as an array of floats, if it is square, finite and symmetric."""
    matrix = np.asarray(K, dtype=float)
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or len(matrix) < least_rows:
        raise ValueError(f"Expected a square matrix of {least_rows} or more rows; got shape {matrix.shape}.")
    if not np.isfinite(matrix).all():
        raise ValueError("The matrix holds NaN or infinity.")
    if (matrix - matrix.T).max() > 1e-6 * np.abs(matrix).max():
        raise ValueError("The matrix is not symmetric, so it is not a training matrix.")
    return matrix


def stoppable(decompose: Callable[[np.ndarray], Any], matrix: np.ndarray) -> Any:
    """`decompose(matrix)`. Nothing interrupts LAPACK, so a large one runs in a process that can be ended."""
    return decompose(matrix) if len(matrix) <= QUICK_ROWS else run_in_process(decompose, matrix)
