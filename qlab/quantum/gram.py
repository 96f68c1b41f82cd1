"""Fidelities between two sets of states, in tiles by BLAS."""

import numba
import numpy as np

from qlab.limits import require_memory
from qlab.quantum.shots import sample_tile
from qlab.quantum.threads import run_in_threads

TILE = 256  # rows and columns of overlaps that a thread holds at once
DEPTH = 512  # amplitudes in one product, which bounds the conjugated copy
BLOCK_ENTRIES = 2**23
SECONDS_PER_ENTRY, SECONDS_PER_PRODUCT, SECONDS_PER_SAMPLE = 3e-9, 2.5e-10, 4e-8


def fidelity_matrix(
    A: np.ndarray, B: np.ndarray | None = None, shots: int | None = None, key: int = 0
) -> np.ndarray:
    """|⟨a|b⟩|² for each state a of `A` and b of `B`; with `shots`, as measured under the random `key`.

    Without `B`, one triangle is computed and mirrored, and the diagonal is 1.

    >>> fidelity_matrix(np.array([[1, 0], [0.6, 0.8j]])).round(2).tolist()
    [[1.0, 0.36], [0.36, 1.0]]
    """
    symmetric = B is None
    left = np.asarray(A, dtype=complex)
    right = left if B is None else np.asarray(B, dtype=complex)
    if left.shape[1] != right.shape[1]:
        raise ValueError(f"States of {left.shape[1]} and of {right.shape[1]} amplitudes cannot be compared.")
    require_memory(8 * len(left) * len(right), f"A {len(left):,} × {len(right):,} kernel matrix")
    result = np.empty((len(left), len(right)))
    height, width = _tile_shape(len(left), len(right), symmetric)

    def fill(corner: tuple[int, int]) -> None:
        row, first = corner
        for column in range(first, min(first + 8 * width, len(right)), width):
            overlaps = _overlaps(left[row : row + height], right[column : column + width])
            tile = result[row : row + height, column : column + width]
            on_diagonal = symmetric and row == column
            _square_moduli(overlaps, result, row, column)
            if shots:
                sample_tile(tile, row, column, shots, key, on_diagonal)
            if symmetric:
                _mirror(result, row, column, *tile.shape)

    strips = [
        (row, column)
        for row in range(0, len(left), height)
        for column in range(row if symmetric else 0, len(right), 8 * width)
    ]
    each = SECONDS_PER_ENTRY + left.shape[1] * SECONDS_PER_PRODUCT + bool(shots) * SECONDS_PER_SAMPLE
    run_in_threads(fill, strips, result.size * each / (1 + symmetric), "Kernel")
    return result


def density_features(states: np.ndarray) -> np.ndarray:
    """Real vectors of length 4**qubits whose dot products are the fidelities. For few qubits only."""
    require_memory(24 * states.size * states.shape[1], f"The density matrices of {len(states):,} states")
    density = states[:, :, None] * states[:, None, :].conj()
    # The real part is symmetric and the imaginary part antisymmetric, so their sum loses nothing.
    return (density.real + density.imag).reshape(len(states), states.shape[1] ** 2)


def row_blocks(rows: int, columns: int) -> list[slice]:
    """Slices of rows such that each block of a rows × columns matrix takes about 64 MB."""
    height = max(1, BLOCK_ENTRIES // max(columns, 1))
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]


def _tile_shape(rows: int, columns: int, symmetric: bool) -> tuple[int, int]:
    if symmetric:  # small tiles waste less on the diagonal, where both triangles are computed
        side = min(TILE, max(64, rows // 64 * 8))
        return side, side
    height = min(TILE, max(64, (rows + 1) // 2))
    return height, TILE * TILE // max(1, min(height, rows))


def _overlaps(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    overlaps = left[:, :DEPTH].conj() @ right[:, :DEPTH].T
    for start in range(DEPTH, left.shape[1], DEPTH):
        overlaps += left[:, start : start + DEPTH].conj() @ right[:, start : start + DEPTH].T
    return overlaps


@numba.njit(cache=True, nogil=True, fastmath=True)
def _square_moduli(overlaps: np.ndarray, result: np.ndarray, row: int, column: int) -> None:
    for i in range(overlaps.shape[0]):
        source, target = overlaps[i], result[row + i, column:]
        for j in range(len(source)):
            target[j] = min(source[j].real ** 2 + source[j].imag ** 2, 1.0)


@numba.njit(cache=True, nogil=True)
def _mirror(result: np.ndarray, row: int, column: int, height: int, width: int) -> None:
    for j in range(width):
        target = result[column + j, row:]
        for i in range(j if row == column else height):
            target[i] = result[np.uint64(row + i), np.uint64(column + j)]
        if row == column:
            target[j] = 1.0
