"""Kernel matrices from states, in tiles on all cores, exact or with shots.

Shots are exact binomial samples. Each entry has a random stream of its own (SplitMix64, started from the key,
the entry's position and its value), so a seed gives one matrix however the work is cut up, and another matrix
gets other noise.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numba
import numpy as np
from scipy.special import gammaln

from qlab._base.checks import require_memory
from qlab._base.compiled import compiled
from qlab._base.workers import blocks, check_stop, run_in_threads
from qlab.quantum.overlaps import LANES, empty_lanes
from qlab.quantum.states import States

TILE, SMALLEST_TILE = 256, 64  # rows and columns of a matrix that a thread holds at once
FEW_MULTIPLICATIONS = 2**21  # a matrix that takes fewer is not worth smaller tiles
SECONDS_PER_ENTRY, SECONDS_PER_MULTIPLICATION = 3e-9, 5e-11
MAX_SHOTS = 10**9
TABLED_FACTORIALS = 2**14
TABLED_SHOTS, LEVELS, WINDOW = 1024, 4096, 256  # of `_alias_tables`: shots, probabilities and outcomes
SMALL_MEAN = 16.0  # below this, counting up from zero is quicker than rejection, which needs 10
_LOG_FACTORIALS = gammaln(np.arange(TABLED_FACTORIALS) + 1)
_STEP = np.uint64(0x9E3779B97F4A7C15)


def fidelity_matrix(A: Any, B: Any = None, shots: int | None = None, key: int = 0) -> np.ndarray:
    """|⟨a|b⟩|² for each state a of `A` and b of `B`; with `shots`, as measured under the random `key`.

    Without `B`, one triangle is computed and mirrored, and the diagonal is 1.

    >>> fidelity_matrix(np.array([[1, 0], [0.6, 0.8j]])).round(2).tolist()
    [[1.0, 0.36], [0.36, 1.0]]
    """
    left, right = _comparable(A, A if B is None else B)

    def tile(rows: slice, columns: slice) -> np.ndarray:
        height, runs = rows.stop - rows.start, math.ceil((columns.stop - columns.start) / LANES)
        product = empty_lanes(height * runs).reshape(height, -1)
        product.fill(1)
        for mine, theirs in zip(left.factors, right.factors, strict=True):
            mine[rows].multiply_fidelities(theirs[columns], product)
        return product

    multiplications = sum(factor.multiplications for factor in left.factors)
    return _tiled(tile, (len(left), len(right)), B is None, multiplications, shots, key)


def sampled_matrix(exact: np.ndarray, symmetric: bool, shots: int, key: int) -> np.ndarray:
    """What `fidelity_matrix` gives with shots, from what it gives without."""
    return _tiled(lambda rows, columns: exact[rows, columns].copy(), exact.shape, symmetric, 0, shots, key)


def gaussian_matrix(A: np.ndarray, B: np.ndarray | None, gamma: float) -> np.ndarray:
    """exp(−γ‖a − b‖²) for each row a of `A` and b of `B`."""
    right = A if B is None else B
    left_norms, right_norms = gamma * np.vecdot(A, A), gamma * np.vecdot(right, right)

    def tile(rows: slice, columns: slice) -> np.ndarray:
        exponents = 2 * gamma * A[rows] @ right[columns].T
        exponents -= left_norms[rows, None]
        exponents -= right_norms[columns]
        return np.exp(exponents, out=exponents)

    return _tiled(tile, (len(A), len(right)), B is None, A.shape[1])


def empty_matrix(shape: tuple[int, ...]) -> np.ndarray:
    require_memory(8 * shape[0] * shape[1], f"A {shape[0]:,} × {shape[1]:,} kernel matrix", "Use fewer rows.")
    return np.empty(shape)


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
    compute: Callable[[slice, slice], np.ndarray],
    shape: tuple[int, ...],
    symmetric: bool,
    multiplications: float,
    shots: int | None = None,
    key: int = 0,
) -> np.ndarray:
    """A matrix from the tiles that `compute(rows, columns)` gives, which may have spare columns."""
    result = empty_matrix(shape)
    seconds_each = SECONDS_PER_ENTRY * (4 if shots else 1) + multiplications * SECONDS_PER_MULTIPLICATION
    seconds = result.size * seconds_each / (1 + symmetric)
    height = width = TILE
    if not symmetric:  # at least two rows of tiles, so that two cores have work
        height = min(TILE, max(SMALLEST_TILE, math.ceil(shape[0] / 2)))
    elif multiplications * result.size > FEW_MULTIPLICATIONS:
        # Tiles on the diagonal compute their entries twice, so each spans about an eighth of the rows.
        height = width = min(TILE, max(SMALLEST_TILE, shape[0] // 8 // LANES * LANES))
    tiles = [
        (rows, columns)
        for rows in blocks(shape[0], height)
        for columns in blocks(shape[1], width)
        if columns.start >= rows.start or not symmetric
    ]

    def fill(task: slice) -> None:
        for rows, columns in tiles[task]:
            check_stop()
            tile = compute(rows, columns)
            if shots:
                sample_tile(tile, np.arange(rows.start, rows.stop), columns.start, shots, key)
            _place(tile, result, rows.start, columns.start, columns.stop - columns.start, symmetric)

    tasks = blocks(len(tiles), min(8, len(tiles) // 24))  # up to eight tiles, if that leaves enough to share
    run_in_threads(fill, tasks, seconds, "Kernel")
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


def sample_tile(tile: np.ndarray, row_ids: np.ndarray, first_column: int, shots: int, key: int) -> None:
    """Replace probabilities by observed frequencies."""
    _sample_tile(tile, row_ids, first_column, int(shots), np.uint64(key), _alias_tables(int(shots)))


@compiled(error_model="numpy")
def _sample_tile(
    tile: np.ndarray, row_ids: np.ndarray, first_column: int, shots: int, key: np.uint64, tables: np.ndarray
) -> None:
    width = tile.shape[1]
    rare, streams, counts = np.empty(width), np.empty(width, np.uint64), np.empty(width, np.int64)
    for i in range(len(tile)):
        row, row_key = tile[i], _mix(_mix(key) + np.uint64(row_ids[i]) * _STEP)
        for j in range(width):
            rare[j] = min(row[j], 1 - row[j]) if 0 < row[j] < 1 else 0.0
            value = np.uint64(np.int64(row[j] * 2**24 + 0.5))  # coarse, so that rounding errors do not matter
            streams[j] = _mix(row_key + (np.uint64(first_column + j) + (value << np.uint64(32))) * _STEP)
        if len(tables):
            _by_table(shots, rare, streams, tables, counts)
        else:
            for j in range(width):
                if shots * rare[j] < SMALL_MEAN:
                    counts[j] = _by_inversion(shots, rare[j], _uniform(streams[j]))
                else:
                    counts[j] = _by_rejection(shots, rare[j], streams[j])
        for j in range(width):
            row[j] = (counts[j] if row[j] <= 0.5 else shots - counts[j]) / shots


@lru_cache(maxsize=8)
@compiled(error_model="numpy")
def _alias_tables(shots: int) -> np.ndarray:
    """Walker's alias table of Binomial(shots, level / LEVELS) for each level up to ½, if the shots are few.

    An entry is a 24-bit threshold and an 8-bit alias. The window spans eight standard deviations each way.
    """
    tables = np.zeros((LEVELS // 2 + 1 if shots <= TABLED_SHOTS else 0, WINDOW), np.uint32)
    for level in range(1, len(tables)):
        p, start, mass = level / LEVELS, _window_start(shots, level), np.zeros(WINDOW)
        for k in range(start, min(start + WINDOW, shots + 1)):
            ways = _log_factorial(shots) + _log_ways(shots, k)
            mass[k - start] = WINDOW * math.exp(ways + k * math.log(p) + (shots - k) * math.log1p(-p))
        light, heavy = [k for k in range(WINDOW) if mass[k] < 1], [k for k in range(WINDOW) if mass[k] >= 1]
        for slot in range(WINDOW):
            tables[level, slot] = slot
        while light and heavy:
            slot = light.pop()
            tables[level, slot] = int(mass[slot] * 2**24) << 8 | heavy[-1]
            mass[heavy[-1]] -= 1 - mass[slot]
            if mass[heavy[-1]] < 1:
                light.append(heavy.pop())
    return tables


@numba.njit(inline="always")
def _window_start(shots: int, level: int) -> int:
    return max(shots * level // LEVELS - WINDOW // 2, 0)


@numba.njit(error_model="numpy")
def _by_table(shots: int, p: np.ndarray, streams: np.ndarray, tables: np.ndarray, counts: np.ndarray) -> None:
    """Binomial(n, p) is X + Binomial(n − X, (p − l) / (1 − l)), where X is Binomial(n, l) for a level l ≤ p.

    X is looked up without a branch, and the second term is 0 nine times in ten.
    """
    chances, draws, unsettled = np.empty(len(p)), np.empty(len(p)), np.empty(len(p), np.int64)
    for j in range(len(p)):
        bits, level = np.int64(streams[j]), int(p[j] * LEVELS)
        entry = np.int64(tables[np.uint64(level), np.uint64(bits & 255)])
        # Of the stream's bits, 8 pick a slot, 24 choose between it and its alias, and 32 draw the rest.
        keeps_slot = bits & 0xFFFFFF00 < entry & ~255
        counts[j] = _window_start(shots, level) + ((bits if keeps_slot else entry) & 255)
        chances[j] = (p[j] * LEVELS - level) / (LEVELS - level)
        draws[j] = ((bits >> 32 & 0xFFFFFFFF) + 0.5) * 2.0**-32
    waiting = 0
    for j in range(len(p)):
        unsettled[np.uint64(waiting)] = j
        waiting += draws[j] > 1 - (shots - counts[j]) * chances[j]
    for j in unsettled[:waiting]:
        counts[j] += _by_inversion(shots - counts[j], chances[j], draws[j])


@numba.njit(inline="always")
def _mix(z: np.uint64) -> np.uint64:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@numba.njit(inline="always")
def _uniform(stream: np.uint64) -> float:
    return float((np.int64(_mix(stream) >> np.uint64(12)) + 0.5) * 2.0**-52)


@numba.njit(inline="always")
def _by_inversion(shots: int, p: float, remaining: float) -> int:
    odds, mass, count = p / (1 - p), math.exp(shots * math.log(1 - p)), 0
    while remaining > mass and mass > 1e-18 and count < shots:
        remaining -= mass
        mass *= odds * (shots - count) / (count + 1)
        count += 1
    return count


@numba.njit(inline="always")
def _log_factorial(k: int) -> float:
    return float(_LOG_FACTORIALS[np.uint64(k)] if k < TABLED_FACTORIALS else math.lgamma(k + 1.0))


@numba.njit(inline="always")
def _log_ways(shots: int, count: int) -> float:
    """The logarithm of the binomial coefficient, less that of shots!."""
    return -_log_factorial(count) - _log_factorial(shots - count)


@numba.njit(inline="always")
def _by_rejection(shots: int, p: float, stream: np.uint64) -> int:
    """BTRS, from Hörmann, "The generation of binomial random variates" (1993)."""
    spread = math.sqrt(shots * p * (1 - p))
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * p
    while True:
        u, v = _uniform(stream) - 0.5, _uniform(stream + _STEP)
        stream += _STEP + _STEP
        margin = 0.5 - abs(u)
        place = (2 * a / margin + b) * u + shots * p + 0.5
        if not 0 <= place < shots + 1:
            continue
        count = int(place)
        if margin >= 0.07 and v * b <= 0.92 * b - 4.2:
            return count
        mode = int((shots + 1) * p)
        log_ratio = _log_ways(shots, count) - _log_ways(shots, mode) + (count - mode) * math.log(p / (1 - p))
        if math.log(v * (2.83 + 5.1 / b) * spread / (a / margin**2 + b)) <= log_ratio:
            return count
