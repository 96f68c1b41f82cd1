"""Exact binomial sampling of kernel entries.

Each entry has a random stream of its own (SplitMix64, started from the key and the entry's position),
so a seed gives one matrix however the work is cut into tiles and threads.
"""

import math
from functools import lru_cache

import numba
import numpy as np

from qlab._base.checks import require_count
from qlab._base.compiled import compiled

MAX_SHOTS = 10**9
TABLED_FACTORIALS = 2**14
SMALL_MEAN = 16.0  # below this, counting up from zero is quicker than rejection, which needs 10
_STEP = np.uint64(0x9E3779B97F4A7C15)


def check_shots(shots: object) -> None:
    if shots is not None:
        require_count("shots", shots, 1, MAX_SHOTS)


def sample_tile(
    tile: np.ndarray, first_row: int, first_column: int, shots: int, key: int, upper: bool
) -> None:
    """Replace probabilities by observed frequencies; with `upper`, only those right of the diagonal."""
    _sample_tile(tile, first_row, first_column, shots, np.uint64(key), upper, *_tables(shots))


@lru_cache(maxsize=8)
def _tables(shots: int) -> tuple[np.ndarray, np.ndarray]:
    """log(k!), and the ratios of neighbouring binomial coefficients."""
    counts = np.arange(min(shots, TABLED_FACTORIALS) + 1)
    return np.array([math.lgamma(k + 1) for k in counts]), (shots - counts) / (counts + 1)


@compiled(error_model="numpy")
def _sample_tile(
    tile: np.ndarray,
    first_row: int,
    first_column: int,
    shots: int,
    key: np.uint64,
    upper: bool,
    log_factorials: np.ndarray,
    ratios: np.ndarray,
) -> None:
    for i in range(tile.shape[0]):
        row_key = _mix(key + np.uint64(first_row + i) * _STEP)
        for j in range(i + 1 if upper else 0, tile.shape[1]):
            stream = _mix(row_key + np.uint64(first_column + j) * _STEP)
            rare = min(tile[i, j], 1 - tile[i, j])
            if shots * rare < SMALL_MEAN:
                count = _by_inversion(shots, rare, stream, ratios)
            else:
                count = _by_rejection(shots, rare, stream, log_factorials)
            tile[i, j] = (count if tile[i, j] <= 0.5 else shots - count) / shots


@numba.njit(inline="always")
def _mix(z: np.uint64) -> np.uint64:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@numba.njit(inline="always")
def _uniform(stream: np.uint64) -> float:
    return float((np.int64(_mix(stream) >> np.uint64(12)) + 0.5) * 2.0**-52)


@numba.njit(inline="always")
def _by_inversion(shots: int, p: float, stream: np.uint64, ratios: np.ndarray) -> int:
    remaining, odds = _uniform(stream), p / (1 - p)
    mass, count = math.exp(shots * math.log(1 - p)), 0
    while remaining > mass and mass > 1e-18 and count < shots:
        remaining -= mass
        mass *= odds * ratios[np.uint64(count)]
        count += 1
    return count


@numba.njit(inline="always")
def _log_factorial(k: int, table: np.ndarray) -> float:
    return table[np.uint64(k)] if k < len(table) else math.lgamma(k + 1.0)


@numba.njit(inline="always")
def _by_rejection(shots: int, p: float, stream: np.uint64, table: np.ndarray) -> int:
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
        log_ratio = (
            _log_factorial(mode, table)
            + _log_factorial(shots - mode, table)
            - _log_factorial(count, table)
            - _log_factorial(shots - count, table)
            + (count - mode) * math.log(p / (1 - p))
        )
        if math.log(v * (2.83 + 5.1 / b) * spread / (a / margin**2 + b)) <= log_ratio:
            return count
