"""The monitor's signals. Each is a sliding-window count of some subset of calls, with a model of that count.

At every call, a signal counts the earlier calls of the same subset (one number, one place, all calls...)
within its span, which is the window's length. The count is modelled as negative binomial.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qlab._base.compiled import compiled
from qlab.monitor.feed import DAY, HASHED, US_A_MINUTE, Feed
from qlab.tdos.region import to_metres

# For each kind of subset: its spans in minutes, and each span's share of the false-alarm budget.
SPANS = {
    "number": {30: 0.04, 720: 0.01},
    "prefix": {30: 0.02, 720: 0.01},
    "local": {15: 0.03, 360: 0.005},
    "trunk": {15: 0.02, 360: 0.01},
    "short calls": {15: 0.04, 360: 0.01},
    "abandoned": {15: 0.02, 360: 0.01},
    "unlocated": {15: 0.02, 360: 0.01},
    "volume": {3: 0.15, 15: 0.12, 45: 0.18, 120: 0.27, 360: 0.25, 720: 0.02},
}
KINDS = tuple(SPANS)
VOLUME = 1 << KINDS.index("volume")  # its bit in a call's flags
SOURCES = ("number", "prefix", "trunk")
KEYED = (*SOURCES, "local")  # kinds with a subset for each source or place; the others have only one
RECENT = 15  # minutes over which the current rate is measured
SHORT_SPAN = 30  # minutes; longer spans skip the calls at which one of up to this length fired
LONGEST_SPAN = 720 * US_A_MINUTE
LEAST_ECHO = 0.02
LEAST_SUBSET_MEAN = 0.5  # even where the history had no call, one incident may bring a few
LEAST_SHARE = 0.05  # of calls that may be abandoned or unlocated, even if none of the history was
PEAK_MARGIN = 1.5  # a regular caller may exceed its usual peak by this factor
REGULAR_CALLS, REGULAR_DAYS = 10, 3  # a regular source has this many calls; its peak, this many days

KERNELS = ("gaussian", "harmonic", "quantum")
RADII, CELL_RADIUS = (750, 1500), 3000  # metres, of the kernels and of the plain grid of the long span
CELLS_A_RADIUS = 2  # affinity falls to a half at one radius
REACH = 2 * CELLS_A_RADIUS  # in cells; the periodic kernels would rise again farther out
HALF_MINUTES = 30  # the time lag at which affinity would fall to a half
ROW, ORIGIN_CELL = 2**24, 2**52  # a cell is one integer, ORIGIN_CELL + east * ROW + north
MAX_NEIGHBOURS = 256  # keeps the work in a flood linear in its size
REPEAT_WEIGHT = 0.5  # a call from the very same point is often the same incident, logged again
# One accident brings police, fire and ambulance. So the volume signals skip repeats, the second and third
# call from one point within minutes, if these are a small share of the history.
REPEAT = 1 << len(KINDS)  # their bit in a call's flags
REPEAT_SPAN, REPEATS, MOST_REPEAT_SHARE = 10 * US_A_MINUTE, 2, 0.15


class Forecast(NamedTuple):
    """For the span that ends at each call, from what was known when that span began."""

    calls: np.ndarray  # expected in all
    residual: np.ndarray  # the smoothed relative residual of the hours before
    variance: np.ndarray  # of the level
    staleness: np.ndarray  # the relative increase in `drift`, as the history gets older


_nothing = partial(np.empty, 0, np.int64)


@dataclass(frozen=True)
class Signal:
    """One kind of subset over one span, with the parameters that were fitted to it."""

    kind: str
    minutes: int
    limit: float = 0.0  # the seconds of a short call, or the radius of a local signal
    origin: np.ndarray = field(default_factory=_nothing)  # of the grid of places
    stencil: np.ndarray = field(default_factory=_nothing)  # the kernel's weights, by lag and cell
    keys: np.ndarray = field(default_factory=_nothing)  # of the subsets in the history
    shares: np.ndarray = field(default_factory=_nothing)  # of the history's calls, for each key
    usual_peaks: np.ndarray = field(default_factory=_nothing)  # each key's third-highest daily peak
    # One incident brings several calls, so a call has `echo` more calls before it than the rate explains.
    echo: float = LEAST_ECHO
    persistence: float = 0.0  # the part of the earlier hours' residual that lasts into the span
    # Overdispersion: variance = mean × (1 + clumping + drift × mean). Clumping comes from calls that arrive
    # in clusters, and drift from an uncertain rate.
    clumping: float = 0.0
    drift: float = 0.0
    dispersion: float = 1.0  # variance over mean, on average
    # The scores' generalised Pareto tail, which is exponential for a shape near 0. Ordinary traffic exceeds
    # a score s  exp(tail_location) × (1 + tail_shape × s) ** (-1 / tail_shape)  times a week.
    tail_location: float = 0.0
    tail_shape: float = 1e-6

    @cached_property
    def name(self) -> str:
        if len(self.stencil):
            return f"local {self.limit:g} m"
        plain = (self.kind, self.minutes) == ("short calls", RECENT)
        return self.kind if plain else f"{self.kind} {self.minutes} min"

    @cached_property
    def span(self) -> int:
        return self.minutes * US_A_MINUTE

    @property
    def bit(self) -> int:
        return 1 << KINDS.index(self.kind)

    def key_of(self, feed: Feed) -> np.ndarray:
        """Calls with equal keys are in one subset, and those with the key 0 in none."""
        if self.kind in SOURCES:
            return np.asarray(getattr(feed, self.kind))
        if self.kind == "local":
            east, north = self._grid(feed)
            return np.nan_to_num(ORIGIN_CELL + east * ROW + north).astype(np.int64)
        if self.kind == "short calls":
            return (feed.duration <= self.limit).astype(np.int64)
        if self.kind == "unlocated":
            return np.isnan(feed.lon).astype(np.int64)
        return feed.abandoned if self.kind == "abandoned" else np.ones(len(feed), np.int64)

    def learn_subsets(self, calm: Feed) -> dict[str, Any]:
        """The fields `keys`, `shares` and `usual_peaks`, from the history's calls outside surges."""
        key = self.key_of(calm)
        if self.kind == "volume":
            # Where repeats are common, a point is a tower or a district, and no sign of one incident.
            repeats = np.mean(calm.flags & REPEAT > 0)
            return {"keys": np.array([1]), "shares": np.array([1 - repeats * (repeats < MOST_REPEAT_SHARE)])}
        if self.kind not in KEYED:
            return {"keys": np.array([1]), "shares": np.array([max(key.mean(), LEAST_SHARE)])}
        counts = pd.Series(key[key != 0]).value_counts().sort_index()
        shares = counts[counts >= (1 if len(self.stencil) else REGULAR_CALLS)] / len(calm)
        learnt = {"keys": shares.index.to_numpy(), "shares": shares.to_numpy()}
        if self.kind in HASHED:
            # A regular caller, such as an alarm company, rings in bursts that total volume does not predict.
            regular = np.isin(key, shares.index)
            counted = pd.Series(self._count(calm, key, 0)[0])[regular]
            peaks = counted.groupby([key[regular], calm.time[regular] // DAY]).max()
            usual = peaks.sort_values(ascending=False).groupby(level=0).nth(REGULAR_DAYS - 1).droplevel(1)
            learnt["usual_peaks"] = usual.reindex(shares.index, fill_value=0).to_numpy()
        return learnt

    def without_regulars(self) -> "Signal":
        """For a lost hash key: regular callers are unknown, so any number may ring as often as they did."""
        echo = self.echo + PEAK_MARGIN * self.usual_peaks.max(initial=0)
        return replace(self, echo=echo, keys=_nothing(), shares=_nothing(), usual_peaks=_nothing())

    def measure(self, feed: Feed, forecast: Forecast) -> tuple[np.ndarray, np.ndarray]:
        """The count and the usual count (NaN outside the subset) at the last calls, those of `forecast`."""
        start = int(np.searchsorted(feed.time, feed.time[-len(forecast.calls)] - self.span))
        feed, volume = feed[start:], forecast.calls
        key, first = self.key_of(feed), len(feed) - len(volume)
        if not key.any():
            return np.zeros(len(volume)), np.full(len(volume), np.nan)
        count, earlier = self._count(feed, key, first)
        if self.kind == "volume":
            skipped = feed.flags[first:] & self._repeats
            return count, np.where(skipped, np.nan, self.shares * volume)
        known, shares = self._share_table
        found = known.get_indexer(key[first:]) if self.kind in KEYED else 0
        share = shares[found]
        if len(self.stencil):
            earlier, volume = np.minimum(earlier, MAX_NEIGHBOURS), np.minimum(volume, MAX_NEIGHBOURS)
        # In a general surge every subset grows with the rest: that is for the volume signals to report.
        usual = share * np.maximum(volume, (earlier - count) / np.maximum(1 - share, 0.1))
        if len(self.usual_peaks):
            usual = np.maximum(usual, PEAK_MARGIN * np.r_[self.usual_peaks, 0][found])
        return count, np.where(key[first:] != 0, usual, np.nan)

    def mean(self, usual: np.ndarray, forecast: Forecast) -> np.ndarray:
        """The negative binomial's mean."""
        if self.kind == "volume":
            return usual * (1 + self.persistence * forecast.residual) + self.echo
        return np.maximum(usual + self.echo, LEAST_SUBSET_MEAN)

    def members(self, feed: Feed, anchor: Feed) -> tuple[np.ndarray, float]:
        """Which calls are in the subset of the one call `anchor`, and the history's share of such calls."""
        key = self.key_of(anchor)
        if not len(self.stencil):
            return self.key_of(feed) == key, max(self.shares[self.keys == key].sum(), self.kind == "volume")
        east, north = np.nonzero(self.stencil[0])
        reached = key + (east - REACH) * ROW + north - REACH
        return np.isin(self.key_of(feed), reached), float(self.shares[np.isin(self.keys, reached)].sum())

    def _count(self, feed: Feed, key: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
        if len(self.stencil):
            return _sum_affinity(feed.time, key, feed.lon + 1j * feed.lat, first, self.span, self.stencil)
        # A long span would go on firing for hours after a flood, so it skips calls that have had an alert.
        alerted = self.bit | VOLUME if self.minutes > SHORT_SPAN else 0
        counted = feed.flags & (alerted | self._repeats) == 0
        codes = pd.factorize(key)[0] if self.kind in KEYED else key
        return _count_equal(feed.time, codes, counted, first, self.span)

    @property
    def _repeats(self) -> int:
        return REPEAT if self.kind == "volume" and self.shares[0] < 1 else 0

    def _grid(self, feed: Feed) -> np.ndarray:
        return np.rint(to_metres(feed.lon, feed.lat, tuple(self.origin)).T * (CELLS_A_RADIUS / self.limit))

    @cached_property
    def _share_table(self) -> tuple[pd.Index, np.ndarray]:
        """Keys and their shares, smoothed by the kernel if there is one. Unknown keys get the final 0."""
        if not len(self.stencil):
            return pd.Index(self.keys), np.r_[self.shares, 0]
        east, north = np.nonzero(flat := self.stencil.mean(axis=0))
        cell, known = pd.factorize((self.keys - ((east - REACH) * ROW + north - REACH)[:, None]).ravel())
        weights = np.outer(flat[east, north], self.shares).ravel()
        return pd.Index(known), np.bincount(cell, weights, len(known) + 1)


@compiled()
def _count_equal(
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
def _sum_affinity(
    time: np.ndarray, cell: np.ndarray, point: np.ndarray, first: int, span: int, stencil: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `_count_equal`, but weighted by the kernel, and over the last `MAX_NEIGHBOURS` located calls."""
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
def flag_repeats(time: np.ndarray, lon: np.ndarray, lat: np.ndarray, first: int) -> np.ndarray:
    """The `REPEAT` bit of each call from `first` on."""
    flags = np.zeros(len(time), np.int64)
    for row in range(first, len(time)):
        same, other = 0, row - 1
        while other >= max(row - MAX_NEIGHBOURS, 0) and time[row] - time[other] < REPEAT_SPAN:
            same += lon[other] == lon[row] and lat[other] == lat[row]
            other -= 1
        flags[row] = REPEAT * (0 < same <= REPEATS)
    return flags[first:]


@compiled()
def log_likelihood_ratio(count: np.ndarray, mean: np.ndarray, extra: np.ndarray, floor: float) -> np.ndarray:
    """Of "the mean is `count`" against "it is `mean`", for a negative binomial; negative for a fall.

    The variance is mean × (1 + extra). To save time, scores that cannot pass `floor` are left at 0.
    Falls are scored only if `floor` is negative.
    """
    scores = np.zeros(len(count))
    for row in range(len(count)):
        seen, usual = count[row], mean[row]
        # The Gaussian score of a rise is an upper bound, and spares nearly all the logarithms.
        if floor < 0 or (seen > usual and (seen - usual) ** 2 > 2 * floor * usual * (1 + extra[row])):
            size = usual / max(extra[row], 1e-6)
            rise = (seen - usual) / (usual + size)
            score = seen * math.log(seen / usual) - (seen + size) * math.log1p(rise)
            scores[row] = math.copysign(score, seen - usual)
    return scores


def stencil(kernel: str) -> np.ndarray:
    """A kernel's affinity by (lag, east, north). All get the same widths, so only their shapes differ."""
    steps = np.arange(-REACH, REACH + 1) / CELLS_A_RADIUS
    lag, east, north = np.meshgrid(np.arange(RECENT) / HALF_MINUTES, steps, steps, indexing="ij")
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
