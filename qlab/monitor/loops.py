"""The three loops over calls that NumPy cannot run fast enough."""

import math

import numpy as np

from qlab._base.compiled import compiled
from qlab.monitor.feed import MINUTE

MAX_NEIGHBOURS = 256  # keeps the work in a flood linear in its size
REPEAT_WEIGHT = 0.5  # a call from the very same point is often the same incident, logged again


@compiled()
def count_earlier(time: np.ndarray, first: int, span: int) -> np.ndarray:
    """For each call from `first` on, how many came before it and less than `span` ago."""
    counts = np.empty(len(time) - first, np.int64)
    start = 0
    for row in range(first, len(time)):
        while time[start] <= time[row] - span:
            start += 1
        counts[row - first] = row - start
    return counts


@compiled()
def sum_affinity(
    time: np.ndarray,
    point: np.ndarray,
    east: np.ndarray,
    north: np.ndarray,
    earlier: np.ndarray,
    stencil: np.ndarray,
) -> np.ndarray:
    """For each of the last `len(earlier)` calls, its summed affinity to so many calls just before it."""
    first, reach = len(time) - len(earlier), stencil.shape[1] // 2
    sums = np.zeros(len(earlier))
    for row in range(first, len(time)):
        for other in range(row - earlier[row - first], row):
            across, up = east[other] - east[row], north[other] - north[row]
            if max(abs(across), abs(up)) <= reach:
                affinity = stencil[(time[row] - time[other]) // MINUTE, across + reach, up + reach]
                sums[row - first] += affinity * (REPEAT_WEIGHT if point[other] == point[row] else 1)
    return sums


@compiled()
def surprise(count: np.ndarray, mean: np.ndarray, clumping: float, drift: float, floor: float) -> np.ndarray:
    """The negative binomial log-likelihood ratio of a raised mean, or 0 where it cannot pass `floor`.

    The variance is mean × (1 + clumping + drift × mean).
    """
    scores = np.zeros(len(count))
    for row in range(len(count)):
        seen, usual = count[row], mean[row]
        extra = max(clumping + drift * usual, 1e-6)
        # The Gaussian score is an upper bound, and spares nearly all the logarithms.
        if seen > usual and (seen - usual) ** 2 > 2 * floor * usual * (1 + extra):
            size = usual / extra
            scores[row] = seen * math.log(seen / usual) - (seen + size) * math.log1p(
                (seen - usual) / (usual + size)
            )
    return scores
