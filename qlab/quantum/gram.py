"""Fidelities between two sets of states, in tiles by BLAS."""

from collections.abc import Callable

import numpy as np

from qlab._base.checks import require_memory
from qlab._base.compiled import compiled
from qlab._base.workers import check_stop, run_in_threads
from qlab.quantum.shots import sample_tile

TILE = 256  # rows and columns of overlaps that a thread holds at once
DEPTH = 256  # amplitudes in one product, which bounds the copies
SHORT = 8  # amplitudes; up to this, storing BLAS's complex overlaps costs as much as computing them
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
    left = np.ascontiguousarray(A, dtype=complex)
    right = left if B is None else np.ascontiguousarray(B, dtype=complex)
    if left.shape[1] != right.shape[1]:
        raise ValueError(f"States of {left.shape[1]} and of {right.shape[1]} amplitudes cannot be compared.")

    def fill(tile: np.ndarray, rows: slice, columns: slice) -> None:
        if left.shape[1] <= SHORT:
            _short_fidelities(left[rows], right[columns], tile, 0, 0)
        else:
            _square_moduli(_products(left[rows], right[columns]), tile, 0, 0)

    return _tiled(fill, (len(left), len(right)), B is None, left.shape[1] * SECONDS_PER_PRODUCT, shots, key)


def sampled_matrix(exact: np.ndarray, symmetric: bool, shots: int, key: int) -> np.ndarray:
    """What `fidelity_matrix` gives with shots, from what it gives without."""

    def fill(tile: np.ndarray, rows: slice, columns: slice) -> None:
        tile[:] = exact[rows, columns]

    return _tiled(fill, exact.shape, symmetric, 0.0, shots, key)


def gaussian_matrix(A: np.ndarray, B: np.ndarray | None, gamma: float) -> np.ndarray:
    """exp(−γ‖a − b‖²) for each row a of `A` and b of `B`."""
    right = A if B is None else B
    left_norms, right_norms = gamma * np.vecdot(A, A), gamma * np.vecdot(right, right)

    def fill(tile: np.ndarray, rows: slice, columns: slice) -> None:
        np.matmul(2 * gamma * A[rows], right[columns].T, out=tile)
        tile -= left_norms[rows, None]
        tile -= right_norms[columns]
        np.exp(np.minimum(tile, 0, out=tile), out=tile)

    return _tiled(fill, (len(A), len(right)), B is None, A.shape[1] * SECONDS_PER_PRODUCT / 3)


def _tiled(
    fill: Callable[[np.ndarray, slice, slice], None],
    shape: tuple[int, ...],
    symmetric: bool,
    seconds_per_entry: float,
    shots: int | None = None,
    key: int = 0,
) -> np.ndarray:
    """A matrix from `fill(tile, rows, columns)`, on all cores. Of a symmetric one, half is mirrored."""
    require_memory(8 * shape[0] * shape[1], f"A {shape[0]:,} × {shape[1]:,} kernel matrix")
    result = np.empty(shape)
    height, width = _tile_shape(shape[0], symmetric)

    def fill_strip(corner: tuple[int, int]) -> None:
        row, first = corner
        for column in range(first, min(first + 8 * width, shape[1]), width):
            rows, columns = slice(row, row + height), slice(column, column + width)
            tile = np.empty(result[rows, columns].shape)
            fill(tile, rows, columns)
            if shots:
                sample_tile(tile, np.arange(row, row + len(tile)), column, shots, key)
            result[rows, columns] = tile
            if symmetric:
                _mirror(result, row, column, *tile.shape)

    strips = [
        (row, column)
        for row in range(0, shape[0], height)
        for column in range(row if symmetric else 0, shape[1], 8 * width)
    ]
    each = SECONDS_PER_ENTRY + seconds_per_entry + bool(shots) * SECONDS_PER_SAMPLE
    run_in_threads(fill_strip, strips, result.size * each / (1 + symmetric), "Kernel")
    return result


def row_blocks(rows: int, columns: int) -> list[slice]:
    """Slices of rows such that each block of a rows × columns matrix takes about 64 MB."""
    height = max(1, BLOCK_ENTRIES // max(columns, 1))
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]


def _tile_shape(rows: int, symmetric: bool) -> tuple[int, int]:
    if symmetric:  # small tiles waste less on the diagonal, where both triangles are computed
        side = min(TILE, max(64, rows // 64 * 8))
        return side, side
    return min(TILE, max(64, (rows + 1) // 2)), TILE


def _products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Three real matrix products, from which Gauss's trick gives the complex one that would take four."""

    def part(start: int) -> np.ndarray:
        return _split(left, start, -1.0) @ _split(right, start, 1.0).transpose(0, 2, 1)

    products = part(0)
    for start in range(DEPTH, left.shape[1], DEPTH):
        check_stop()
        products += part(start)
    return products


@compiled(fastmath=True)
def _split(states: np.ndarray, start: int, sign: float) -> np.ndarray:
    """For the amplitudes from `start`: the real parts, the imaginary ones, and their sums or differences."""
    parts = np.empty((3, len(states), min(DEPTH, states.shape[1] - start)))
    for i in range(len(states)):
        source, real, imaginary, mixed = states[i, start:], parts[0, i], parts[1, i], parts[2, i]
        for k in range(len(real)):
            real[k], imaginary[k] = source[k].real, source[k].imag
            mixed[k] = source[k].real + sign * source[k].imag
    return parts


@compiled(fastmath=True)
def _square_moduli(products: np.ndarray, result: np.ndarray, row: int, column: int) -> None:
    for i in range(products.shape[1]):
        reals, imaginaries, mixed = products[0, i], products[1, i], products[2, i]
        target = result[row + i, column:]
        for j in range(len(reals)):
            real, imaginary = reals[j] + imaginaries[j], mixed[j] - reals[j] + imaginaries[j]
            target[j] = min(real * real + imaginary * imaginary, 1.0)


@compiled(fastmath=True)
def _short_fidelities(left: np.ndarray, right: np.ndarray, result: np.ndarray, row: int, column: int) -> None:
    """Constant sizes let the compiler unroll the products and run many columns side by side."""
    a, b = np.zeros(2 * SHORT), np.zeros(2 * SHORT * TILE)  # real parts, then imaginary ones
    for j in range(len(right)):
        for k, amplitude in enumerate(right[j]):
            b[k * TILE + j], b[(SHORT + k) * TILE + j] = amplitude.real, amplitude.imag
    for i in range(len(left)):
        for k, amplitude in enumerate(left[i]):
            a[k], a[SHORT + k] = amplitude.real, amplitude.imag
        target = result[row + i, column:]
        for j in range(len(right)):
            real = imaginary = 0.0
            for k in range(SHORT):
                real += a[k] * b[k * TILE + j] + a[SHORT + k] * b[(SHORT + k) * TILE + j]
                imaginary += a[k] * b[(SHORT + k) * TILE + j] - a[SHORT + k] * b[k * TILE + j]
            target[j] = min(real * real + imaginary * imaginary, 1.0)


@compiled()
def _mirror(result: np.ndarray, row: int, column: int, height: int, width: int) -> None:
    for j in range(width):
        target = result[column + j, row:]
        for i in range(j if row == column else height):
            target[i] = result[np.uint64(row + i), np.uint64(column + j)]
        if row == column:
            target[j] = 1.0
