"""Exact binomial sampling of kernel entries.

Each entry has a random stream of its own (SplitMix64, started from the key, the entry's position and its
value), so a seed gives one matrix however the work is cut up, and another matrix gets other noise.
"""

import math
from functools import lru_cache

import numba
import numpy as np

from qlab._base.checks import require_count
from qlab._base.compiled import compiled

MAX_SHOTS = 10**9
TABLED_FACTORIALS = 2**14
TABLED_SHOTS, LEVELS, WINDOW = 1024, 4096, 256
SMALL_MEAN = 16.0  # below this, counting up from zero is quicker than rejection, which needs 10
_STEP = np.uint64(0x9E3779B97F4A7C15)


def check_shots(shots: object) -> None:
    if shots is not None:
        require_count("shots", shots, 1, MAX_SHOTS)


def sample_tile(tile: np.ndarray, row_ids: np.ndarray, first_column: int, shots: int, key: int) -> None:
    """Replace probabilities by observed frequencies."""
    _sample_tile(tile, row_ids, first_column, int(shots), np.uint64(key), *_tables(int(shots)))


@lru_cache(maxsize=8)
def _tables(shots: int) -> tuple[np.ndarray, np.ndarray]:
    """log(k!), and alias tables if the shots are few."""
    log_factorials = np.array([math.lgamma(k + 1) for k in range(min(shots, TABLED_FACTORIALS) + 1)])
    levels = LEVELS // 2 + 1 if shots <= TABLED_SHOTS else 0
    return log_factorials, _alias_tables(shots, levels, log_factorials)


@compiled(error_model="numpy")
def _sample_tile(
    tile: np.ndarray,
    row_ids: np.ndarray,
    first_column: int,
    shots: int,
    key: np.uint64,
    log_factorials: np.ndarray,
    aliases: np.ndarray,
) -> None:
    width = tile.shape[1]
    rare, streams, counts = np.empty(width), np.empty(width, np.uint64), np.empty(width, np.int64)
    for i in range(len(tile)):
        row, row_key = tile[i], _mix(_mix(key) + np.uint64(row_ids[i]) * _STEP)
        for j in range(width):
            rare[j] = min(row[j], 1 - row[j]) if 0 < row[j] < 1 else 0.0
            value = np.uint64(np.int64(row[j] * 2**24 + 0.5))  # coarse, so that rounding errors do not matter
            streams[j] = _mix(row_key + (np.uint64(first_column + j) + (value << np.uint64(32))) * _STEP)
        if len(aliases):
            _by_table(shots, rare, streams, aliases, counts)
        else:
            for j in range(width):
                if shots * rare[j] < SMALL_MEAN:
                    counts[j] = _by_inversion(shots, rare[j], _uniform(streams[j]))
                else:
                    counts[j] = _by_rejection(shots, rare[j], streams[j], log_factorials)
        for j in range(width):
            row[j] = (counts[j] if row[j] <= 0.5 else shots - counts[j]) / shots


@compiled(error_model="numpy")
def _alias_tables(shots: int, levels: int, log_factorials: np.ndarray) -> np.ndarray:
    """Walker's alias table of Binomial(shots, level / LEVELS) for each level.

    An entry is a 24-bit threshold and an 8-bit alias. The window spans eight standard deviations each way.
    """
    tables = np.zeros((levels, WINDOW), np.uint32)
    for level in range(1, levels):
        p, start, mass = level / LEVELS, _window_start(shots, level), np.zeros(WINDOW)
        for k in range(start, min(start + WINDOW, shots + 1)):
            ways = log_factorials[shots] - log_factorials[k] - log_factorials[shots - k]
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
