"""The monitor's signals, one class for each kind.

At every call, a signal counts something within its span, which is the length of its sliding window: most
often the earlier calls of the same subset, such as one number or one place. The count is modelled as
negative binomial. A new kind is one subclass here, with its place in `KINDS`.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from qlab.monitor import windows
from qlab.monitor.baseline import Rhythm
from qlab.monitor.feed import DAY, LONGEST_CALL, US_A_MINUTE, Feed, count_before, within
from qlab.monitor.windows import MAX_NEIGHBOURS, ORIGIN_CELL, REACH, ROW, log_likelihood_ratio
from qlab.tdos.region import middle, to_metres

RECENT = 15  # minutes over which the current rate is measured
SHORT_SPAN = 30  # minutes; longer spans skip the calls at which one of up to this length fired
LONGEST_SPAN = 720 * US_A_MINUTE
LEAST_CALLS = 200  # of the history, that have what a signal needs
LEAST_ECHO = 0.02
LEAST_SUBSET_MEAN = 0.5  # even where the history had no call, one incident may bring a few
LEAST_SHARE = 0.05  # of calls that may be abandoned or unlocated, even if none of the history was
EXTREME_SHARE = 0.1  # the history's shortest or longest tenth defines "short" or "long"
HEADROOM, MOST_HEADROOM = 10, 0.15  # the mean is raised by 10 times the level's variance, at most 15%
REPEAT = 1 << 8  # the bit, in a call's flags, of the second and third call from one point within minutes


class Forecast(NamedTuple):
    """For the span that ends at each call, from what was known when that span began."""

    calls: np.ndarray  # expected in all
    residual: np.ndarray  # the smoothed relative residual of the hours before
    variance: np.ndarray  # of the level
    staleness: np.ndarray  # the relative increase in `drift`, as the history gets older


_nothing = partial(np.empty, 0, np.int64)


@dataclass(frozen=True)
class Signal:
    """A subset of the calls over one span, with the parameters that were fitted to it."""

    kind: ClassVar[str]
    spans: ClassVar[dict[int, float]]  # in minutes, each with its weight in the false-alarm budget
    bit: ClassVar[int] = 0  # set in a call's flags if a short span fired there. Saved states hold these.
    falls: ClassVar[bool] = False  # whether it looks for too few, and not too many
    least_threshold: ClassVar[float] = 4.5
    heavy_tail: ClassVar[bool] = True  # whether its scores may have a heavier tail than the exponential
    source: ClassVar[bool] = False  # whether its alerts name a number, a prefix or a trunk
    plain_minutes: ClassVar[int] = 0  # the span that is named by the kind alone

    minutes: int
    limit: float = 0.0  # the seconds that make a call short or long, a radius, or a number of lines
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
        return self.kind if self.minutes == self.plain_minutes else f"{self.kind} {self.minutes} min"

    @cached_property
    def span(self) -> int:
        return self.minutes * US_A_MINUTE

    @classmethod
    def choose(cls, calm: Feed, kernel: str) -> list[Self]:
        """The signals of this kind for a history's calls outside surges: none if it lacks the column."""
        limit = cls.limit_for(calm)
        return [] if limit is None else [cls(minutes, limit) for minutes in cls.spans]

    @classmethod
    def limit_for(cls, calm: Feed) -> float | None:
        """The field `limit`, or None if the history is of no use to this kind."""
        return 0.0

    def key_of(self, feed: Feed) -> np.ndarray:
        """Calls with equal keys are in one subset, and those with the key 0 in none."""
        return np.ones(len(feed), np.int64)

    def subject(self, feed: Feed, row: int) -> str:
        """What fires at this call. A new subject raises its own alert within an open one."""
        return self.kind

    def view(self, feed: Feed, excluded_places: list[list[float]]) -> Feed:
        """The feed as this signal sees it."""
        return feed

    def with_subsets(self, calm: Feed) -> Self:
        """With the `keys` and `shares` of the history's calls outside surges."""
        return replace(
            self, keys=np.array([1]), shares=np.array([max(self.key_of(calm).mean(), LEAST_SHARE)])
        )

    def measure(self, feed: Feed, forecast: Forecast) -> tuple[np.ndarray, np.ndarray]:
        """The count and the usual count (NaN outside the subset) at the last calls, those of `forecast`."""
        feed, first = _with_context(feed, forecast, self.span)
        key = self.key_of(feed)
        if not key.any():
            return np.zeros(len(forecast.calls)), np.full(len(forecast.calls), np.nan)
        count, earlier = self._count(feed, key, first)
        usual = self._usual(key[first:], count, earlier, forecast.calls)
        return count, np.where(key[first:] != 0, usual, np.nan)

    def trend(self, usual: np.ndarray, forecast: Forecast) -> np.ndarray:
        """The calls that the hours before would add to the usual count, if their residual lasted."""
        return np.zeros(len(usual))

    def mean(self, usual: np.ndarray, forecast: Forecast) -> np.ndarray:
        """The negative binomial's mean."""
        return np.maximum(usual + self.echo, LEAST_SUBSET_MEAN)

    def score(
        self, count: np.ndarray, usual: np.ndarray, forecast: Forecast, pace: np.ndarray, floor: float
    ) -> np.ndarray:
        """The log-likelihood ratio at each call. `pace` is observed over expected calls, of late."""
        # Traffic grows more often than it falls, so an uncertain level is taken to be a little higher.
        mean = self.mean(usual, forecast) * (1 + np.minimum(HEADROOM * forecast.variance, MOST_HEADROOM))
        drift = self.drift * (1 + forecast.staleness) + forecast.variance
        return log_likelihood_ratio(count, mean, self.clumping + drift * mean, floor, False)

    def allow_for_events(self, scores: np.ndarray, feed: Feed, rhythm: Rhythm, events: np.ndarray) -> None:
        """Lower the scores of the feed's last calls, where a known event explains them."""

    def members(self, feed: Feed, anchor: Feed) -> tuple[np.ndarray, float]:
        """Which calls are in the subset of the one call `anchor`, and the history's share of such calls."""
        key = self.key_of(anchor)
        return self.key_of(feed) == key, float(self.shares[self.keys == key].sum())

    def observe(self, feed: Feed, now: int) -> tuple[Feed, int, float]:
        """For an alert at `now`, which follows the feed's last call: its calls, its count and their share."""
        span = feed[np.searchsorted(feed.time, now - self.span, side="right") :]
        members, share = self.members(span, span[-1:])
        return span[members], int(members.sum()), share

    def counts(self, feed: Feed, alert: Feed) -> np.ndarray:
        """Which calls an alert counts. `alert` is one call, with the alert's `since` and its place."""
        return (feed.time > alert.time) & (self.key_of(feed) != 0)

    def _count(self, feed: Feed, key: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
        """For each call from `first` on, the calls in the span before it: with its key, and all."""
        return windows.count_equal(feed.time, key, feed.flags & self._skipped == 0, first, self.span)

    @property
    def _skipped(self) -> int:
        """A long span would go on firing for hours after a flood, so it skips calls that had an alert."""
        return self.bit | Volume.bit if self.minutes > SHORT_SPAN else 0

    def _usual(
        self, key: np.ndarray, count: np.ndarray, earlier: np.ndarray, calls: np.ndarray
    ) -> np.ndarray:
        """In a general surge every subset grows with the rest: that is for the volume signals to report."""
        share = self._share_of(key)
        return share * np.maximum(calls, (earlier - count) / np.maximum(1 - share, 0.1))

    def _share_of(self, key: np.ndarray) -> np.ndarray:
        return self.shares


class AllCalls(Signal):
    """A count of all calls, which follows the hours before it."""

    heavy_tail = False  # its highest peaks are storms and holidays, which would raise its threshold too far

    def trend(self, usual: np.ndarray, forecast: Forecast) -> np.ndarray:
        return usual * forecast.residual

    def mean(self, usual: np.ndarray, forecast: Forecast) -> np.ndarray:
        return usual + self.persistence * self.trend(usual, forecast) + self.echo


class Volume(AllCalls):
    """Too many calls.

    One accident brings police, fire and ambulance. So repeats, the second and third call from one point
    within minutes, are skipped if they are a small share of the history.
    """

    kind, bit = "volume", 1 << 7
    spans: ClassVar = {3: 0.1, 15: 0.1, 45: 0.25, 120: 0.28, 360: 0.25, 720: 0.02}
    least_threshold = 1.0

    MOST_REPEAT_SHARE = 0.15  # above this, a point is a tower or a district, and no sign of one incident
    TREND_SHARE = 0.5  # damping of the linear trend that `step_up` extrapolates
    # A known event may begin at this multiple of the usual rate, an allowance that fades over this time.
    EVENT_START, EVENT_SETTLING = 7, 100 * US_A_MINUTE
    EVENT_THRESHOLD = 0.6  # events are rare and noisy, so their 15-minute threshold is lowered to this share

    def with_subsets(self, calm: Feed) -> Self:
        repeats = np.mean(calm.flags & REPEAT > 0)
        share = 1 - repeats if repeats < self.MOST_REPEAT_SHARE else 1.0
        return replace(self, keys=np.array([1]), shares=np.array([share]))

    def measure(self, feed: Feed, forecast: Forecast) -> tuple[np.ndarray, np.ndarray]:
        feed, first = _with_context(feed, forecast, self.span)
        count, _ = self._count(feed, self.key_of(feed), first)
        is_repeat = feed.flags[first:] & self._skipped & REPEAT
        return count, np.where(is_repeat, np.nan, self.shares * forecast.calls)

    def score(
        self, count: np.ndarray, usual: np.ndarray, forecast: Forecast, pace: np.ndarray, floor: float
    ) -> np.ndarray:
        scores = super().score(count, usual, forecast, pace, floor)
        if self.minutes > RECENT:
            scores[pace * usual < (usual + count) / 2] = 0  # a long span counts only while the excess goes on
        return scores

    def allow_for_events(self, scores: np.ndarray, feed: Feed, rhythm: Rhythm, events: np.ndarray) -> None:
        """More calls are expected, but no sudden step."""
        first = len(feed) - len(scores)
        rows = np.flatnonzero(within(feed.time[first:], events + np.array([0, RECENT * US_A_MINUTE])))
        feed.flags[first + rows] |= self.bit
        steps = self.step_up(feed, first + rows, rhythm, events) if self.minutes <= RECENT else 0
        scores[rows] = np.minimum(scores[rows], steps)

    def step_up(self, feed: Feed, rows: np.ndarray, rhythm: Rhythm, events: np.ndarray) -> np.ndarray:
        """The score at these calls against the rate in the 15 and 45 minutes before the span.

        This finds a sudden step within an event or a surge, when the baseline says little.
        """
        now = feed.time[rows]
        start = now - self.span
        first = np.searchsorted(feed.time, start, side="right")

        def ratio_before(minutes: int) -> np.ndarray:
            earlier = start - minutes * US_A_MINUTE
            calls = first - np.searchsorted(feed.time, earlier, side="right")
            return (calls + 1) / (rhythm.between(earlier, start) + 1e-9)

        latest, longer = ratio_before(15), ratio_before(45)
        rise = (latest - longer) * (self.minutes + 15) / 30  # on a straight line to the middle of the span
        ratio = np.maximum(longer, latest + self.TREND_SHARE * rise)
        for begins in events[:, 0]:
            allowance = np.interp(now - begins, [0, self.EVENT_SETTLING], [self.EVENT_START, 0], left=0)
            ratio = np.maximum(ratio, allowance)
        mean = ratio * rhythm.between(start, now, "most") + self.echo
        # The reference count adds its own noise, but shares much of the drift.
        extra = (1 + self.clumping) * (1 + self.minutes / 30) - 1 + self.drift * mean / 2
        lowered = np.where(within(now, events) & (self.minutes == RECENT), self.EVENT_THRESHOLD, 1)
        return log_likelihood_ratio((rows - first).astype(float), mean, extra, 0.0, False) / lowered

    def members(self, feed: Feed, anchor: Feed) -> tuple[np.ndarray, float]:
        return np.ones(len(feed), bool), 1.0

    @property
    def _skipped(self) -> int:
        return super()._skipped | (REPEAT if self.shares[0] < 1 else 0)


class ThinFeed(AllCalls):
    """Too few calls: genuine callers do not get through, or the log loses them.

    Most logs get a row at hang-up, so only calls that are over are counted, and a live feed shows no fall
    that the finished log would not. `limit` is the calls' mean duration.
    """

    kind, falls, plain_minutes = "thin feed", True, 120
    spans: ClassVar = {45: 0.02, 120: 0.4, 360: 0.02}
    least_threshold = 5.0
    LULL = 0.8  # of the expected calls. An ordinary quiet day falls this far, however busy the centre.

    @classmethod
    def limit_for(cls, calm: Feed) -> float:
        return float(np.mean(calm.ends() - calm.time)) / 1e6

    def measure(self, feed: Feed, forecast: Forecast) -> tuple[np.ndarray, np.ndarray]:
        feed, first = _with_context(feed, forecast, self.span + LONGEST_CALL)
        ends = np.sort(feed.ends(), kind="stable")
        now = feed.time[first:]
        count = count_before(ends, now) - count_before(feed.time, now - self.span)
        over = max(1 - self.limit * 1e6 / self.span, 0)
        return np.maximum(count, 0.0), forecast.calls * over

    def score(
        self, count: np.ndarray, usual: np.ndarray, forecast: Forecast, pace: np.ndarray, floor: float
    ) -> np.ndarray:
        """The lower tail. The history's `drift` is mostly that of its rises, so `LULL` stands in for it."""
        mean = self.LULL * self.mean(usual, forecast)
        return log_likelihood_ratio(count, mean, self.clumping + forecast.variance * mean, floor, True)


class ShortCalls(Signal):
    """Calls as short as the history's shortest tenth."""

    kind, bit, plain_minutes = "short calls", 1 << 4, 15
    spans: ClassVar = {15: 0.04, 360: 0.01}

    @classmethod
    def limit_for(cls, calm: Feed) -> float | None:
        limit = _quantile(calm.duration, EXTREME_SHARE)
        is_usual = limit is None or 2 * np.sum(calm.duration <= limit) >= np.isfinite(calm.duration).sum()
        return None if is_usual else limit

    def key_of(self, feed: Feed) -> np.ndarray:
        return (feed.duration <= self.limit).astype(np.int64)


class LongWaits(Signal):
    """Calls that waited longer than nine in ten of the history's."""

    kind, bit, plain_minutes = "long waits", 1 << 9, 15
    spans: ClassVar = {15: 0.02, 120: 0.02}

    @classmethod
    def limit_for(cls, calm: Feed) -> float | None:
        return _quantile(calm.wait, 1 - EXTREME_SHARE)

    def key_of(self, feed: Feed) -> np.ndarray:
        return (feed.wait > self.limit).astype(np.int64)


class Abandoned(Signal):
    """Callers who hung up before an answer."""

    kind, bit = "abandoned", 1 << 5
    spans: ClassVar = {15: 0.02, 360: 0.01}

    @classmethod
    def limit_for(cls, calm: Feed) -> float | None:
        return 0.0 if calm.abandoned.any() else None

    def key_of(self, feed: Feed) -> np.ndarray:
        return feed.abandoned


class Unlocated(Signal):
    """Calls without a position, where most have one."""

    kind, bit = "unlocated", 1 << 6
    spans: ClassVar = {15: 0.02, 360: 0.01}

    @classmethod
    def limit_for(cls, calm: Feed) -> float | None:
        return 0.0 if np.isfinite(calm.lon).mean() > 0.5 else None

    def key_of(self, feed: Feed) -> np.ndarray:
        return np.isnan(feed.lon).astype(np.int64)


class LinesInUse(Signal):
    """The mean number of calls in progress, each counted once it has lasted `limit` seconds.

    By Little's law, this is usually the rate of calls times their mean duration. `shares` holds that
    duration as a share of the span.
    """

    kind, plain_minutes = "lines in use", 10
    spans: ClassVar = {10: 0.03}

    @classmethod
    def limit_for(cls, calm: Feed) -> float | None:
        return 0.0 if _quantile(calm.duration, 1) else None

    def with_subsets(self, calm: Feed) -> Self:
        starts, ends = self._intervals(calm)
        return replace(self, shares=np.array([np.mean(ends - starts) / self.span]))

    def measure(self, feed: Feed, forecast: Forecast) -> tuple[np.ndarray, np.ndarray]:
        feed, first = _with_context(feed, forecast, self.span + LONGEST_CALL)
        return self.measure_at(feed, feed.time[first:], forecast)

    def measure_at(
        self, feed: Feed, moments: np.ndarray, forecast: Forecast
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lines in use and the usual number, at any moments. A general surge is for volume to report."""
        arrivals = count_before(feed.time, moments) - count_before(feed.time, moments - self.span)
        return self.in_use(feed, moments), self.shares * np.maximum(forecast.calls, arrivals)

    def in_use(self, feed: Feed, moments: np.ndarray) -> np.ndarray:
        """The mean over the span before each moment."""
        return windows.mean_in_progress(*self._intervals(feed), moments, self.span)

    def observe(self, feed: Feed, now: int) -> tuple[Feed, int, float]:
        calls = feed[self.counts(feed, Feed.of([now - self.span]))]
        return calls, round(self.in_use(feed, np.array([now]))[0]), float(self.shares.sum())

    def counts(self, feed: Feed, alert: Feed) -> np.ndarray:
        starts, ends = self._intervals(feed)
        return ends > np.maximum(starts, alert.time)

    def _intervals(self, feed: Feed) -> tuple[np.ndarray, np.ndarray]:
        starts = feed.time + round(self.limit * 1e6)
        return starts, np.maximum(feed.ends(), starts)


class HeldLines(LinesInUse):
    """Lines held for longer than nine in ten of the history's calls. A few stand out in a busy centre too."""

    kind = "held lines"

    @classmethod
    def limit_for(cls, calm: Feed) -> float | None:
        return _quantile(calm.duration, 1 - EXTREME_SHARE) or None


class AllLinesBusy(LinesInUse):
    """Lines in use against the number that the user stated. It is not fitted, and is outside the budget."""

    kind = "all lines busy"
    FULL = 0.9  # of the lines, on average: one that is freed takes a moment to be seized again

    def is_full(self, feed: Feed, moments: np.ndarray, lines: int) -> np.ndarray:
        return self.in_use(feed, moments) >= self.FULL * lines


class Keyed(Signal):
    """A kind with a subset for each source or place. A source is the feed's column of the kind's name."""

    source = True
    REGULAR_CALLS = 10  # a source with fewer calls in the history is as a new one

    @classmethod
    def limit_for(cls, calm: Feed) -> float | None:
        return 0.0 if len(pd.unique(getattr(calm, cls.kind))) > 1 else None

    def key_of(self, feed: Feed) -> np.ndarray:
        return np.asarray(getattr(feed, self.kind))

    def with_subsets(self, calm: Feed) -> Self:
        key = self.key_of(calm)
        counts = pd.Series(key[key != 0]).value_counts().sort_index()
        shares = counts[counts >= self._least_calls] / len(calm)
        return replace(self, keys=shares.index.to_numpy(), shares=shares.to_numpy())

    @property
    def _least_calls(self) -> int:
        return self.REGULAR_CALLS

    def _count(self, feed: Feed, key: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
        return super()._count(feed, pd.factorize(key)[0], first)

    def _share_of(self, key: np.ndarray) -> np.ndarray:
        known, shares = self._share_table
        return shares[known.get_indexer(key)]

    @cached_property
    def _share_table(self) -> tuple[pd.Index, np.ndarray]:
        """Keys and their shares. Unknown keys get the final 0."""
        return pd.Index(self.keys), np.r_[self.shares, 0]


class Trunk(Keyed):
    """Calls on one trunk or tower."""

    kind, bit = "trunk", 1 << 3
    spans: ClassVar = {15: 0.02, 360: 0.01}


class Caller(Keyed):
    """A regular caller, such as an alarm company, rings in bursts, and so has a usual peak of its own."""

    PEAK_DAYS = 3  # a usual peak was reached on this many days
    PEAK_MARGIN = 1.5  # by which it may be exceeded

    def with_subsets(self, calm: Feed) -> Self:
        signal, key = super().with_subsets(calm), self.key_of(calm)
        regular = np.isin(key, signal.keys)
        counted = pd.Series(self._count(calm, key, 0)[0])[regular]
        peaks = counted.groupby([key[regular], calm.time[regular] // DAY]).max()
        usual = peaks.sort_values(ascending=False).groupby(level=0).nth(self.PEAK_DAYS - 1).droplevel(1)
        return replace(signal, usual_peaks=usual.reindex(signal.keys, fill_value=0).to_numpy())

    def without_regulars(self) -> Self:
        """For a lost hash key: regular callers are unknown, so any number may ring as often as they did."""
        echo = self.echo + self.PEAK_MARGIN * self.usual_peaks.max(initial=0)
        return replace(self, echo=echo, keys=_nothing(), shares=_nothing(), usual_peaks=_nothing())

    def _usual(
        self, key: np.ndarray, count: np.ndarray, earlier: np.ndarray, calls: np.ndarray
    ) -> np.ndarray:
        peaks = np.r_[self.usual_peaks, 0][self._share_table[0].get_indexer(key)]
        return np.maximum(super()._usual(key, count, earlier, calls), self.PEAK_MARGIN * peaks)


class Prefix(Caller):
    """Calls from numbers that differ only in their last four digits."""

    kind, bit = "prefix", 1 << 1
    spans: ClassVar = {30: 0.02, 720: 0.01}


class Number(Caller):
    """Calls from one number."""

    kind, bit = "number", 1 << 0
    spans: ClassVar = {30: 0.04, 720: 0.01}

    def subject(self, feed: Feed, row: int) -> str:
        return f"number {feed.number[row]}"


class Local(Keyed):
    """Calls near one another: weighted by a kernel's `stencil` or, over the long span, in one grid cell."""

    kind, bit, source = "local", 1 << 2, False
    spans: ClassVar = {windows.KERNEL_MINUTES: 0.04, 360: 0.005}
    RADII, CELL_RADIUS = (750, 1500), 3000  # metres, of the kernels and of the plain grid

    @cached_property
    def name(self) -> str:
        return f"local {self.limit:g} m" if len(self.stencil) else super().name

    @classmethod
    def choose(cls, calm: Feed, kernel: str) -> list[Self]:
        placed = calm[np.isfinite(calm.lon)]
        if len(placed) < LEAST_CALLS:
            return []
        origin, stencil = np.array(middle(placed.lon, placed.lat)), windows.stencil(kernel)
        short, long = cls.spans
        return [
            *(cls(short, radius, origin, stencil) for radius in cls.RADII),
            cls(long, cls.CELL_RADIUS, origin),
        ]

    def key_of(self, feed: Feed) -> np.ndarray:
        metres = to_metres(feed.lon, feed.lat, tuple(self.origin))
        east, north = np.rint(metres.T * (windows.CELLS_A_RADIUS / self.limit))
        return np.nan_to_num(ORIGIN_CELL + east * ROW + north).astype(np.int64)

    def view(self, feed: Feed, excluded_places: list[list[float]]) -> Feed:
        """Calls from excluded places have no position."""
        for lon, lat, metres in excluded_places:
            excluded = np.hypot(*to_metres(feed.lon, feed.lat, (lon, lat)).T) <= metres
            feed = replace(feed, lon=np.where(excluded, np.nan, feed.lon))
        return feed

    def members(self, feed: Feed, anchor: Feed) -> tuple[np.ndarray, float]:
        reached = self.key_of(anchor) + self._neighbours[0]
        return np.isin(self.key_of(feed), reached), float(self.shares[np.isin(self.keys, reached)].sum())

    def observe(self, feed: Feed, now: int) -> tuple[Feed, int, float]:
        """Counted round the middle of the calls, so that the alert's own position says which they are."""
        near = super().observe(feed, now)[0]
        lon, lat = middle(near.lon, near.lat)
        span = feed[np.searchsorted(feed.time, now - self.span, side="right") :]
        members, share = self.members(span, Feed.of([now], lon=[lon], lat=[lat]))
        return near, int(members.sum()), share

    def counts(self, feed: Feed, alert: Feed) -> np.ndarray:
        return (feed.time > alert.time) & self.members(feed, alert)[0]

    @property
    def _least_calls(self) -> int:
        return 1 if len(self.stencil) else self.REGULAR_CALLS

    def _count(self, feed: Feed, key: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
        if not len(self.stencil):
            return super()._count(feed, key, first)
        return windows.sum_affinity(feed.time, key, feed.lon + 1j * feed.lat, first, self.span, self.stencil)

    def _usual(
        self, key: np.ndarray, count: np.ndarray, earlier: np.ndarray, calls: np.ndarray
    ) -> np.ndarray:
        if len(self.stencil):
            earlier, calls = np.minimum(earlier, MAX_NEIGHBOURS), np.minimum(calls, MAX_NEIGHBOURS)
        return super()._usual(key, count, earlier, calls)

    @cached_property
    def _neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """What takes a cell's key to those that the kernel reaches, and the mean weight of each."""
        if not len(self.stencil):
            return np.zeros(1, np.int64), np.ones(1)
        east, north = np.nonzero(weights := self.stencil.mean(axis=0))
        return (east - REACH) * ROW + north - REACH, weights[east, north]

    @cached_property
    def _share_table(self) -> tuple[pd.Index, np.ndarray]:
        """The shares are smoothed by the kernel."""
        offsets, weights = self._neighbours
        cell, known = pd.factorize((self.keys - offsets[:, None]).ravel())
        return pd.Index(known), np.bincount(cell, np.outer(weights, self.shares).ravel(), len(known) + 1)


# Among signals of one span that fire at the same call, the first of these names the alert.
_CHOICES = (
    Number,
    Prefix,
    Local,
    Trunk,
    ShortCalls,
    Abandoned,
    Unlocated,
    Volume,
    LongWaits,
    LinesInUse,
    HeldLines,
)
KINDS = tuple(each.kind for each in _CHOICES)  # that a user can choose among
CLASSES: dict[str, type[Signal]] = {each.kind: each for each in (*_CHOICES, ThinFeed, AllLinesBusy)}


def _with_context(feed: Feed, forecast: Forecast, before: int) -> tuple[Feed, int]:
    """The calls of the forecast with those of some time before them, and the index of the first of them."""
    start = int(np.searchsorted(feed.time, feed.time[-len(forecast.calls)] - before))
    return feed[start:], len(feed) - start - len(forecast.calls)


def _quantile(seconds: np.ndarray, share: float) -> float | None:
    """A quantile of the known values, or None if they are too few."""
    known = seconds[np.isfinite(seconds)]
    return float(np.quantile(known, share, method="lower")) if len(known) >= LEAST_CALLS else None
