"""The arithmetic of the signals: sums over sliding windows, the kernels that weight them, and their score."""

import math

import numpy as np

from qlab._base.compiled import compiled
from qlab.monitor.feed import US_A_MINUTE, count_before

KERNELS = ("gaussian", "harmonic", "quantum")
KERNEL_MINUTES = 15  # how far back a kernel looks
HALF_MINUTES = 30  # the time lag at which affinity would fall to a half
CELLS_A_RADIUS = 2  # affinity falls to a half at one radius
REACH = 2 * CELLS_A_RADIUS  # in cells; the periodic kernels would rise again farther out
ROW, ORIGIN_CELL = 2**24, 2**52  # a cell is one integer, ORIGIN_CELL + east * ROW + north
MAX_NEIGHBOURS = 256  # keeps the work in a flood linear in its size
REPEAT_WEIGHT = 0.5  # a call from the very same point is often the same incident, logged again
REPEAT_SPAN, REPEATS = 10 * US_A_MINUTE, 2


@compiled()
def count_equal(
    time: np.ndarray, code: np.ndarray, counted: np.ndarray, first: int, span: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each call from `first` on, the `counted` calls in the span before it: with its code, and all."""
    equal, earlier = np.empty(len(time)), np.empty(len(time))
    inside, total, start = np.zeros(code.max() + 1, np.int64), 0, 0
    for row in range(len(time)):
        while time[start] <= time[row] - span:
            inside[code[start]] -= counted[start]
            total -= counted[start]
            start += 1
        equal[row], earlier[row] = inside[code[row]], total
        inside[code[row]] += counted[row]
        total += counted[row]
    return equal[first:], earlier[first:]


@compiled()
def sum_affinity(
    time: np.ndarray, cell: np.ndarray, point: np.ndarray, first: int, span: int, stencil: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `count_equal`, but weighted by the kernel, and over the last `MAX_NEIGHBOURS` located calls."""
    sums, earlier = np.zeros(len(time)), np.zeros(len(time))
    placed, start = np.flatnonzero(cell), 0
    east, north = (cell[placed] + ROW // 2) // ROW, (cell[placed] + ROW // 2) % ROW
    for own in range(np.searchsorted(placed, first), len(placed)):
        row = placed[own]
        while time[placed[start]] <= time[row] - span:
            start += 1
        earlier[row] = own - start
        for other in range(max(start, own - MAX_NEIGHBOURS), own):
            across, up = east[other] - east[own], north[other] - north[own]
            if max(abs(across), abs(up)) <= REACH:
                lag = (time[row] - time[placed[other]]) // US_A_MINUTE
                same = point[placed[other]] == point[row]
                sums[row] += stencil[lag, across + REACH, up + REACH] * (REPEAT_WEIGHT if same else 1)
    return sums[first:], earlier[first:]


@compiled()
def find_repeats(time: np.ndarray, lon: np.ndarray, lat: np.ndarray, first: int) -> np.ndarray:
    """Whether each call from `first` on is the second or third from its very point within minutes."""
    repeats = np.zeros(len(time), np.bool_)
    for row in range(first, len(time)):
        same, other = 0, row - 1
        while other >= max(row - MAX_NEIGHBOURS, 0) and time[row] - time[other] < REPEAT_SPAN:
            same += lon[other] == lon[row] and lat[other] == lat[row]
            other -= 1
        repeats[row] = 0 < same <= REPEATS
    return repeats[first:]


def mean_in_progress(starts: np.ndarray, ends: np.ndarray, moments: np.ndarray, span: int) -> np.ndarray:
    """The mean number of intervals in progress, over the span before each moment. `starts` are sorted."""

    def time_since(times: np.ndarray) -> np.ndarray:
        """The time that has passed since each of `times`, summed, and gained during the span."""
        totals = np.r_[0, np.cumsum(times)]  # integers may wrap round, but their differences are exact
        late = count_before(times, moments)
        early = count_before(times, moments - span)
        return early * span + (late - early) * moments - (totals[late] - totals[early])

    return (time_since(starts) - time_since(np.sort(ends, kind="stable"))) / span


@compiled()
def log_likelihood_ratio(
    count: np.ndarray, mean: np.ndarray, extra: np.ndarray, floor: float, falls: bool = False
) -> np.ndarray:
    """The score of "the mean is `count`" against "it is `mean`", for a negative binomial.

    The variance is mean × (1 + extra). Only rises are scored or, if `falls`, only falls. To save time,
    scores that cannot pass `floor` are left at 0.
    """
    scores = np.zeros(len(count))
    for row in range(len(count)):
        seen, usual = count[row], mean[row]
        # A Gaussian score is an upper bound, and spares nearly all the logarithms.
        if falls:
            may_pass = seen < usual and (seen - usual) ** 2 > floor * usual
        else:
            may_pass = seen > usual and (seen - usual) ** 2 > 2 * floor * usual * (1 + extra[row])
        if may_pass:
            size = usual / max(extra[row], 1e-6)
            change = (seen - usual) / (usual + size)
            scores[row] = seen * math.log(max(seen, 1e-9) / usual) - (seen + size) * math.log1p(change)
    return scores


def stencil(kernel: str) -> np.ndarray:
    """A kernel's affinity by (lag, east, north). All get the same widths, so only their shapes differ."""
    steps = np.arange(-REACH, REACH + 1) / CELLS_A_RADIUS
    lag, east, north = np.meshgrid(np.arange(KERNEL_MINUTES) / HALF_MINUTES, steps, steps, indexing="ij")
    offsets = np.stack([east, north, -lag], axis=-1)
    if kernel == "gaussian":
        table = 0.5 ** (offsets**2).sum(axis=-1)
    else:
        table = _affinity(offsets * _half_widths(kernel), kernel)
    return np.where(np.hypot(east, north) <= REACH / CELLS_A_RADIUS, table, 0)


def _affinity(offsets: np.ndarray, kernel: str) -> np.ndarray:
    """The paper's kernel between the middle of its three angle ranges and points at offsets from it."""
    from qlab.tdos.qknn import QKNN, harmonic_states, quantum_states

    encode = quantum_states if kernel == "quantum" else harmonic_states
    states = encode(np.pi + np.r_[np.zeros((1, 3)), offsets.reshape(-1, 3)])
    return (np.abs(states[1:] @ states[0].conj()) ** (2 * QKNN(kernel).exponent)).reshape(offsets.shape[:-1])


def _half_widths(kernel: str) -> np.ndarray:
    """The angle along each axis at which affinity first falls to a half."""
    angles = np.geomspace(0.005, np.pi, 300)
    return angles[np.argmax(_affinity(-angles[:, None, None] * np.eye(3), kernel) <= 0.5, axis=0)]
