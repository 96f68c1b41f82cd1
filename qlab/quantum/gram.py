"""Kernel matrices from states, in tiles on all cores."""

from collections.abc import Callable
from math import ceil
from typing import Any

import numpy as np

from qlab._base.checks import require_memory
from qlab._base.compiled import compiled
from qlab._base.workers import check_stop, run_in_threads
from qlab.quantum.lanes import LANES, empty_lanes
from qlab.quantum.shots import sample_tile
from qlab.quantum.states import States

TILE, SMALLEST_TILE = 256, 64  # rows and columns of a matrix that a thread holds at once
BLOCK_ENTRIES, FEW_MULTIPLICATIONS = 2**23, 2**21
SECONDS_PER_ENTRY, SECONDS_PER_MULTIPLICATION, SECONDS_PER_TASK = 3e-9, 5e-11, 0.02


def fidelity_matrix(A: Any, B: Any = None, shots: int | None = None, key: int = 0) -> np.ndarray:
    """|⟨a|b⟩|² for each state a of `A` and b of `B`; with `shots`, as measured under the random `key`.

    Without `B`, one triangle is computed and mirrored, and the diagonal is 1.

    >>> fidelity_matrix(np.array([[1, 0], [0.6, 0.8j]])).round(2).tolist()
    [[1.0, 0.36], [0.36, 1.0]]
    """
    left, right = _comparable(A, A if B is None else B)

    def fill(tile: np.ndarray, rows: slice, columns: slice) -> None:
        tile.fill(1)
        for mine, theirs in zip(left.factors, right.factors, strict=True):
            mine[rows].multiply_fidelities(theirs[columns], tile)  # type: ignore[arg-type]

    multiplications = sum(factor.multiplications for factor in left.factors)
    return _tiled(fill, (len(left), len(right)), B is None, multiplications, shots, key)


def sampled_matrix(exact: np.ndarray, symmetric: bool, shots: int, key: int) -> np.ndarray:
    """What `fidelity_matrix` gives with shots, from what it gives without."""

    def fill(tile: np.ndarray, rows: slice, columns: slice) -> None:
        part = exact[rows, columns]
        tile[:, : part.shape[1]] = part

    return _tiled(fill, exact.shape, symmetric, 0, shots, key)


def gaussian_matrix(A: np.ndarray, B: np.ndarray | None, gamma: float) -> np.ndarray:
    """exp(−γ‖a − b‖²) for each row a of `A` and b of `B`."""
    right = A if B is None else B
    left_norms, right_norms = gamma * np.vecdot(A, A), gamma * np.vecdot(right, right)

    def fill(tile: np.ndarray, rows: slice, columns: slice) -> None:
        exponents = 2 * gamma * A[rows] @ right[columns].T
        exponents -= left_norms[rows, None]
        exponents -= right_norms[columns]
        np.exp(exponents, out=tile[:, : exponents.shape[1]])

    return _tiled(fill, (len(A), len(right)), B is None, A.shape[1])


def empty_matrix(shape: tuple[int, ...]) -> np.ndarray:
    require_memory(8 * shape[0] * shape[1], f"A {shape[0]:,} × {shape[1]:,} kernel matrix", "Use fewer rows.")
    return np.empty(shape)


def row_blocks(rows: int, columns: int) -> list[slice]:
    """Slices of rows such that each block of a rows × columns matrix takes about 64 MB."""
    height = max(1, BLOCK_ENTRIES // max(columns, 1))
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]


def _comparable(A: Any, B: Any) -> tuple[States, States]:
    """Both with the same factors: as they are if they come from one route, or else as full vectors."""
    if isinstance(A, States) and isinstance(B, States) and len(A.factors) == len(B.factors):
        pairs = zip(A.factors, B.factors, strict=True)
        if all(a.qubits is b.qubits or np.array_equal(a.qubits, b.qubits) for a, b in pairs):
            return A, B
    if np.shape(A)[1:] != np.shape(B)[1:] or len(np.shape(A)) != 2:
        raise ValueError(f"States of shapes {np.shape(A)} and {np.shape(B)} cannot be compared.")
    left = States.of_vectors(A)
    return left, left if B is A else States.of_vectors(B)


def _tiled(
    fill: Callable[[np.ndarray, slice, slice], None],
    shape: tuple[int, ...],
    symmetric: bool,
    multiplications: float,
    shots: int | None = None,
    key: int = 0,
) -> np.ndarray:
    """A matrix from `fill(tile, rows, columns)`, where the tile's width is padded to whole lanes."""
    result = empty_matrix(shape)
    height = width = TILE
    if not symmetric:  # at least two rows of tiles, so that two cores have work
        height = min(TILE, max(SMALLEST_TILE, ceil(shape[0] / 2)))
    elif multiplications * result.size > FEW_MULTIPLICATIONS:
        # Tiles on the diagonal compute their entries twice, so each spans about an eighth of the rows.
        height = width = min(TILE, max(SMALLEST_TILE, shape[0] // 8 // LANES * LANES))
    seconds = SECONDS_PER_ENTRY * (4 if shots else 1) + multiplications * SECONDS_PER_MULTIPLICATION
    # A thread's task is a strip of up to eight tiles.
    strip = width * int(min(8, 1 + SECONDS_PER_TASK / (height * width * seconds)))

    def fill_strip(corner: tuple[int, int]) -> None:
        row, first = corner
        rows = min(height, shape[0] - row)
        space = empty_lanes(rows * width // LANES)
        for column in range(first, min(first + strip, shape[1]), width):
            check_stop()
            columns = min(width, shape[1] - column)
            tile = space[: rows * ceil(columns / LANES)].reshape(rows, -1)
            fill(tile, slice(row, row + rows), slice(column, column + columns))
            if shots:
                sample_tile(tile, np.arange(row, row + rows), column, shots, key)
            _place(tile, result, row, column, columns, symmetric)

    corners = [
        (row, column)
        for row in range(0, shape[0], height)
        for column in range(row if symmetric else 0, shape[1], strip)
    ]
    run_in_threads(fill_strip, corners, result.size * seconds / (1 + symmetric), "Kernel")
    return result


@compiled(fastmath=True)
def _place(tile: np.ndarray, result: np.ndarray, row: int, column: int, width: int, symmetric: bool) -> None:
    """Copy a tile into the matrix within [0, 1]. Of a symmetric one, mirror it, and set the diagonal."""
    for i in range(len(tile)):
        source, target = tile[i], result[row + i, column:]
        for j in range(width):
            target[j] = min(max(source[j], 0.0), 1.0)
    for j in range(width if symmetric else 0):
        target = result[column + j, row:]
        for i in range(j if row == column else len(tile)):
            target[i] = result[np.uint64(row + i), np.uint64(column + j)]
        if row == column:
            target[j] = 1.0
