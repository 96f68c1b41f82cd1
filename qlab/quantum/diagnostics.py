"""What a kernel matrix tells before any model is trained. Each function takes square training matrices."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, inf
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import entr

from qlab._base.checks import require_count, require_number
from qlab._base.progress import progress
from qlab.quantum.kernel import FidelityKernel
from qlab.quantum.projected import ProjectedKernel
from qlab.quantum.repair import stoppable, training_matrix
from qlab.quantum.resolve import Description, resolve_kernel

ROUNDING = 1e-12


def centred_alignment(K: ArrayLike, L: ArrayLike) -> float:
    """The cosine between two matrices once their rows and columns are centred (Cortes et al. 2012).

    1 means the same geometry, up to scale and shift. A constant matrix has none, and gives 0.

    Parameters
    ----------
    K, L : array-like of shape (N, N)
        Two training matrices of the same rows.

    Examples
    --------
    >>> round(centred_alignment(np.eye(3), 5 * np.eye(3) + 1), 6)
    1.0
    """
    first, second = (centred(matrix) for matrix in _same_size(K, L))
    lengths = np.linalg.norm(first) * np.linalg.norm(second)
    return float(np.vdot(first, second) / lengths) if lengths else 0.0


def target_alignment(K: ArrayLike, y: ArrayLike) -> float:
    """The centred alignment with the ideal kernel, which is 1 within a class and 0 between classes.

    Parameters
    ----------
    K : array-like of shape (N, N)
        A training matrix.
    y : array-like of shape (N,)
        The class of each row.

    Examples
    --------
    >>> round(target_alignment([[1, 1, 0], [1, 1, 0], [0, 0, 1]], ["a", "a", "b"]), 6)
    1.0
    """
    labels = np.ravel(y)
    return centred_alignment(K, labels[:, None] == labels)


def geometric_difference(classical: ArrayLike, quantum: ArrayLike, ridge: float = 0.01) -> float:
    """g = √‖√Q √C (C + ridge)⁻² √C √Q‖, in the spectral norm, with both traces set to N (Huang et al. 2021).

    Near 1, no labelling of these rows favours the quantum kernel. Far above 1, some labelling does, though
    not necessarily yours. As the ridge vanishes, g tends to √‖√Q C⁻¹ √Q‖, which rounding errors dominate.

    Parameters
    ----------
    classical, quantum : array-like of shape (N, N)
        The training matrices C and Q of the same rows.
    ridge : float
        The classical model's regularisation.

    Notes
    -----
    The formula was checked against PennyLane's demo of the paper. With the ridge, it was checked against
    QuASK's code for the paper's equation F9, which takes the row-sum norm instead.

    Examples
    --------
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

    Parameters
    ----------
    K : array-like of shape (N, N)
        A training matrix.

    Examples
    --------
    >>> spectrum([[1, 0.5], [0.5, 1]]).round(2).tolist()
    [0.75, 0.25]
    """
    matrix = training_matrix(K, 2)
    return stoppable(np.linalg.eigvalsh, matrix)[::-1] / _trace(matrix)


def effective_rank(K: ArrayLike) -> float:
    """exp(entropy of the spectrum): 1 if all rows look alike, and N if each is unlike every other.

    Parameters
    ----------
    K : array-like of shape (N, N)
        A training matrix.

    Examples
    --------
    >>> round(effective_rank(np.eye(4)), 6)
    4.0
    """
    shares = spectrum(K).clip(min=0)
    return float(np.exp(entr(shares / shares.sum()).sum()))


def off_diagonal_spread(K: ArrayLike) -> float:
    """The standard deviation of the entries between different rows: all the signal that there is.

    Parameters
    ----------
    K : array-like of shape (N, N)
        A training matrix.
    """
    return float(_off_diagonal(K).std())


def shot_error(K: ArrayLike, shots: int) -> float:
    """The root mean square error of measuring these exact fidelities: √mean(k(1 − k)/shots).

    Parameters
    ----------
    K : array-like of shape (N, N)
        An exact training matrix of fidelities.
    shots : int
        The shots for each entry.

    Examples
    --------
    >>> shot_error([[1, 0.5], [0.5, 1]], shots=100)
    0.05
    """
    require_count("shots", shots)
    entries = _off_diagonal(K)
    if entries.min() < -ROUNDING or entries.max() > 1 + ROUNDING:
        raise ValueError("Only fidelities have a shot error, and this matrix has entries outside [0, 1].")
    return float(np.sqrt(max(np.mean(entries * (1 - entries)), 0) / shots))


def shots_needed(K: ArrayLike, ratio: float = 10) -> float:
    """The shots for each entry that lift the spread well above the shot error; infinite with no spread.

    Parameters
    ----------
    K : array-like of shape (N, N)
        An exact training matrix of fidelities.
    ratio : float
        How many times the shot error the spread should be.
    """
    return _shots_for(off_diagonal_spread(K), shot_error(K, 1), ratio)


def concentration(
    angles: ArrayLike,
    qubits: Sequence[int] | None = None,
    name: Description = "zz",
    *,
    kernel: Description | None = None,
    bandwidth: float | None = None,
    shots: int = 1000,
    reps: int | None = None,
    entanglement: Any = None,
) -> pd.DataFrame:
    """Follow a kernel's signal and its shot noise as qubits are added.

    Parameters
    ----------
    angles : array-like of shape (rows, columns)
        The data. At each width, the kernel takes as many of the first columns as it needs.
    qubits : list of int, optional
        The widths to try. A circuit or a kernel has one width, and needs no list.
    name, kernel : str, function, circuit or kernel
        The kernel, under either keyword, in any form that `resolve_kernel` takes. To try several widths,
        give a name, or a function such as ``lambda n: ProjectedKernel(feature_map("iqp", n))``.
    bandwidth : float, optional
        The factor on the angles. By default it is the kernel's own.
    shots : int
        The shots for each entry of a fidelity kernel, or for each basis and row of a projected one.
    reps, entanglement : optional
        As in `feature_map`.

    Returns
    -------
    DataFrame
        For each width: the `mean` and the `spread` of the exact entries between different rows, their
        `shot_error`, and the `shots_needed` for a spread of ten times that error. A projected kernel's error
        is measured on one seeded draw, and taken to fall as 1/√shots. A classical kernel has none.

    Examples
    --------
    >>> angles = np.random.default_rng(0).uniform(0, 2 * np.pi, (30, 12))
    >>> table = concentration(angles, [2, 12])
    >>> (table["spread"] > table["shot_error"]).tolist()
    [True, False]
    """
    require_count("shots", shots)
    points = np.atleast_2d(angles)
    widths: Sequence[int | None] = [None] if qubits is None else qubits
    rows = {}
    for width in progress(widths, "Adding qubits"):
        built = resolve_kernel(
            name if kernel is None else kernel,
            qubits=width,
            columns=points.shape[1],
            reps=reps,
            entanglement=entanglement,
        )
        own_width = built.circuit.num_qubits if hasattr(built, "circuit") else built.num_features
        if width not in (None, own_width):
            raise ValueError(
                f"This kernel has {own_width} qubits, not {width}. To try several widths, give a name, or a "
                "function from the number of qubits to a kernel."
            )
        if built.num_features > points.shape[1]:
            raise ValueError(
                f"{own_width} qubits need {built.num_features} columns; the angles have {points.shape[1]}."
            )
        exact = built.replace(shots=None, bandwidth=built.bandwidth if bandwidth is None else bandwidth)
        rows[own_width] = _signal_and_noise(exact, points[:, : built.num_features], shots)
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("qubits")


def _signal_and_noise(kernel: Any, X: np.ndarray, shots: int) -> dict[str, float]:
    states = kernel.states(X)
    K = kernel.from_states(states)
    error = 0.0
    if isinstance(kernel, FidelityKernel):
        error = shot_error(K, shots)
    elif isinstance(kernel, ProjectedKernel):
        measured = kernel.replace(shots=shots, seed=0).from_states(states)
        error = np.sqrt(np.mean((_off_diagonal(measured) - _off_diagonal(K)) ** 2))
    spread = off_diagonal_spread(K)
    needed = _shots_for(spread, error * np.sqrt(shots))
    return {"mean": _off_diagonal(K).mean(), "spread": spread, "shot_error": error, "shots_needed": needed}


def _shots_for(spread: float, error_of_one_shot: float, ratio: float = 10) -> float:
    if spread <= ROUNDING:
        return inf
    return max(1, ceil((ratio * error_of_one_shot / spread) ** 2))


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
    """Subtract the means of the rows and of the columns. The result is zero if only rounding is left.

    Parameters
    ----------
    matrix : ndarray of shape (N, N)
        A symmetric matrix.
    """
    means = matrix.mean(axis=0)
    result = matrix - (means - means.mean()) - means[:, None]
    return result if np.ptp(result) > ROUNDING * max(matrix.max(), -matrix.min()) else 0 * result


def _off_diagonal(K: ArrayLike) -> np.ndarray:
    matrix = training_matrix(K, 2)
    return matrix[np.triu_indices(len(matrix), 1)]
