"""One family of signals: at each call, the earlier calls of its subset in a span, against the usual count."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qlab._base.compiled import compiled
from qlab.monitor.feed import DAY, HASHED, US_A_MINUTE, Feed
from qlab.tdos.region import to_metres

# The subsets, with their spans in minutes and each span's share of the false alarms.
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
KEYED = (*SOURCES, "local")  # these have many subsets, and the others one
RECENT, SHORT_SPAN = 15, 30  # minutes: what "now" means to a long span, and the longest of the short ones
LONGEST = 720 * US_A_MINUTE
LEAST_ECHO = 0.02
LEAST_COMPANY = 0.5  # expected of a subset: even where history saw no call, one incident may bring a few
LEAST_SHARE = 0.05  # of calls that may be abandoned or unlocated, even if none of the history was
HABIT_MARGIN = 1.5  # a regular caller may outdo its usual peak by this factor
REGULAR_CALLS, REGULAR_DAYS = 10, 3  # it takes so much history to be remembered as a regular source

KERNELS = ("gaussian", "harmonic", "quantum")
RADII, CELL_RADIUS = (750, 1500), 3000  # metres, of the kernels and of the plain grid of the long span
CELLS_A_RADIUS = 2  # affinity falls to a half at one radius
REACH = 2 * CELLS_A_RADIUS  # in cells; the periodic kernels would rise again farther out
HALF_MINUTES = 30  # the lag at which affinity would fall to a half
ROW, ORIGIN_CELL = 2**24, 2**52  # a cell is one integer, ORIGIN_CELL + east * ROW + north
MAX_NEIGHBOURS = 256  # keeps the work in a flood linear in its size
REPEAT_WEIGHT = 0.5  # a call from the very same point is often the same incident, logged again
# One accident brings police, fire and ambulance. The volume signals skip its second and third call.
REPEAT, REPEAT_SPAN, REPEATS, MOST_REPEATS = 1 << len(KINDS), 10 * US_A_MINUTE, 2, 0.15


class Forecast(NamedTuple):
    """For one span that ends at each call, from what was known when the span began."""

    calls: np.ndarray
    swing: np.ndarray  # how far the hours before ran above the level
    variance: np.ndarray  # of the level
    staleness: np.ndarray  # times by which the drift may have grown since the history


_nothing = partial(np.empty, 0, np.int64)


@dataclass(frozen=True)
class Signal:
    kind: str
    minutes: int
    limit: float = 0.0  # the seconds of a short call, or the radius of a local signal
    origin: np.ndarray = field(default_factory=_nothing)  # of the grid of places
    stencil: np.ndarray = field(default_factory=_nothing)
    keys: np.ndarray = field(default_factory=_nothing)  # the history's subsets
    shares: np.ndarray = field(default_factory=_nothing)  # of its calls, for each key
    habits: np.ndarray = field(default_factory=_nothing)  # a usual peak count, for each key
    # One incident brings several calls, so a call has `echo` more calls before it than the rate explains.
    echo: float = LEAST_ECHO
    carry: float = 0.0  # the part of a swing that carries on into the span
    # Overdispersion: variance = mean × (1 + clumping + drift × mean).
    clumping: float = 0.0
    drift: float = 0.0
    dispersion: float = 1.0  # variance over mean, on average
    # Ordinary traffic passes a score s  exp(height) × (1 + heaviness × s) ** (-1 / heaviness)  times a week.
    height: float = 0.0
    heaviness: float = 1e-6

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
        """The `keys` of the history with their `shares` of its calls, and the `habits` of regular callers."""
        key = self.key_of(calm)
        if self.kind == "volume":
            # Where repeats are common, a point is a tower or a district, and no sign of one incident.
            repeats = np.mean(calm.flags & REPEAT > 0)
            return {"keys": np.array([1]), "shares": np.array([1 - repeats * (repeats < MOST_REPEATS)])}
        if self.kind not in KEYED:
            return {"keys": np.array([1]), "shares": np.array([max(key.mean(), LEAST_SHARE)])}
        counts = pd.Series(key[key != 0]).value_counts().sort_index()
        shares = counts[counts >= (1 if len(self.stencil) else REGULAR_CALLS)] / len(calm)
        learnt = {"keys": shares.index.to_numpy(), "shares": shares.to_numpy()}
        if self.kind in HASHED:
            # An alarm company rings at its own pace, whatever the others do, and may do so in bursts.
            regular = np.isin(key, shares.index)
            counted = pd.Series(self._count(calm, key, 0)[0])[regular]
            peaks = counted.groupby([key[regular], calm.time[regular] // DAY]).max()
            usual = peaks.sort_values(ascending=False).groupby(level=0).nth(REGULAR_DAYS - 1).droplevel(1)
            learnt["habits"] = usual.reindex(shares.index, fill_value=0).to_numpy()
        return learnt

    def without_regulars(self) -> "Signal":
        """For when they cannot be recognised: any number may then ring as often as the busiest of them."""
        echo = self.echo + HABIT_MARGIN * self.habits.max(initial=0)
        return replace(self, echo=echo, keys=_nothing(), shares=_nothing(), habits=_nothing())

    def measure(self, feed: Feed, forecast: Forecast) -> np.ndarray:
        """Rows of counts and usual counts, for the last calls of the feed: those of the forecast."""
        start = int(np.searchsorted(feed.time, feed.time[-len(forecast.calls)] - self.span))
        feed, volume = feed[start:], forecast.calls
        key, first = self.key_of(feed), len(feed) - len(volume)
        if not key.any():
            return np.array([np.zeros(len(volume)), np.full(len(volume), np.nan)])
        count, earlier = self._count(feed, key, first)
        if self.kind == "volume":
            skipped = feed.flags[first:] & self._repeats
            return np.array([count, np.where(skipped, np.nan, self.shares * volume)])
        known, shares = self._share_table
        found = known.get_indexer(key[first:]) if self.kind in KEYED else 0
        share = shares[found]
        if len(self.stencil):
            earlier, volume = np.minimum(earlier, MAX_NEIGHBOURS), np.minimum(volume, MAX_NEIGHBOURS)
        # In a general surge every subset grows with the rest: that is for the volume signals to report.
        usual = share * np.maximum(volume, (earlier - count) / np.maximum(1 - share, 0.1))
        if len(self.habits):
            usual = np.maximum(usual, HABIT_MARGIN * np.r_[self.habits, 0][found])
        return np.array([count, np.where(key[first:] != 0, usual, np.nan)])

    def mean(self, usual: np.ndarray, forecast: Forecast) -> np.ndarray:
        if self.kind == "volume":
            return usual * (1 + self.carry * forecast.swing) + self.echo
        return np.maximum(usual + self.echo, LEAST_COMPANY)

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
        """Keys and their shares, spread by the kernel if there is one. A last 0 answers for other keys."""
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
    """For each call from `first` on, the counted calls in the span before it: of its own code, and all."""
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
    """As `_count_equal`, but each placed call counts by its affinity, and only the nearest in time do."""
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
    flags = np.zeros(len(time), np.int64)
    for row in range(first, len(time)):
        same, other = 0, row - 1
        while other >= max(row - MAX_NEIGHBOURS, 0) and time[row] - time[other] < REPEAT_SPAN:
            same += lon[other] == lon[row] and lat[other] == lat[row]
            other -= 1
        flags[row] = REPEAT * (0 < same <= REPEATS)
    return flags[first:]


@compiled()
def surprise(count: np.ndarray, mean: np.ndarray, extra: np.ndarray, floor: float) -> np.ndarray:
    """The negative binomial log-likelihood ratio of a changed mean, negative for a fall.

    The variance is mean × (1 + extra). A rise that cannot pass `floor` scores 0, as does any fall then.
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
