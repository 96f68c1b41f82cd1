"""Repair of a measured training matrix."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qlab._base.checks import require_memory
from qlab._base.workers import run_in_process

QUICK_ROWS = 2000  # an eigendecomposition of this size takes about a second


def nearest_psd(matrix: ArrayLike) -> np.ndarray:
    """The nearest positive semidefinite matrix in the Frobenius norm (Higham 1988), as a new array.

    Parameters
    ----------
    matrix : array-like of shape (rows, rows)
        A training matrix. The time grows with the cube of its rows.

    Examples
    --------
    >>> nearest_psd([[1, 2], [2, 1]]).round(2).tolist()
    [[1.5, 1.5], [1.5, 1.5]]
    """
    return _with_spectrum(matrix, lambda values: values)


def denoise(matrix: ArrayLike) -> np.ndarray:
    """A positive semidefinite matrix without the eigenvalues that noise alone would give, as a new array.

    A kernel has no negative eigenvalue, so the size f of the most negative one measures the noise.
    Eigenvalues under f are dropped. Noise also lifts each other eigenvalue λ and tilts its eigenvector, and
    for independent errors √(λ² − f²) makes up for both. A matrix without a negative eigenvalue is kept.

    Parameters
    ----------
    matrix : array-like of shape (rows, rows)
        A training matrix whose entries were measured one by one. The time grows with the cube of its rows.

    Examples
    --------
    >>> denoise(np.diag([5, 2, -3])).diagonal().round(2).tolist()
    [4.0, 0.0, 0.0]
    """

    def shrunk(values: np.ndarray) -> np.ndarray:
        floor = max(-values[0], 0)
        return np.sqrt(np.maximum(values, floor) ** 2 - np.square(floor))

    return _with_spectrum(matrix, shrunk)


def _with_spectrum(matrix: ArrayLike, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The matrix with its ascending eigenvalues changed, and the negative ones then dropped."""
    square = training_matrix(matrix)
    require_memory(6 * square.nbytes, f"Repairing a matrix of {len(square):,} rows")
    values, vectors = stoppable(np.linalg.eigh, square)
    values = change(values)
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
