"""What the monitor learns from history, and how it scores calls with that.

`learn` fits the seasonal baseline, estimates each signal's overdispersion, and scores the history by
cross-validation. Thresholds then come from the tail of those scores, by peaks over threshold.
"""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.ndimage import maximum_filter1d

from qlab._base.checks import require_memory
from qlab._base.workers import check_stop
from qlab.monitor import baseline
from qlab.monitor import signals as family
from qlab.monitor.baseline import SLOT, SLOTS, SLOTS_A_DAY, Levels, Rhythm, SlotCounts, level_state
from qlab.monitor.feed import DAY, HOUR, STRAY_CALLS, US_A_MINUTE, WEEK, Feed, covered_time, runs, within
from qlab.monitor.signals import RECENT, SPANS, Forecast, Signal, log_likelihood_ratio
from qlab.tdos.region import middle, to_metres

LEAST_DAYS, LEAST_CALLS = 7, 200
BYTES_A_CALL = 800  # at the peak of fitting, with every signal
FOLDS = 6  # of days, in the cross-validation
SHORT_SHARE = 0.1  # the shortest tenth of the history's calls define "short"
HEADROOM, MOST_HEADROOM = 10, 0.15  # the mean is raised by 10 times the level's variance, at most 15%
TREND_SHARE = 0.5  # damping of the linear trend that `step_up` extrapolates
# A known event may begin at this multiple of the usual rate, an allowance that fades to 0 over this time.
EVENT_START, EVENT_SETTLING = 7, 100 * US_A_MINUTE
EVENT_THRESHOLD = 0.6  # events are rare and noisy, so their 15-minute threshold is lowered to this share
LEAST_FALSE_SHARE, MOST_FALSE_SHARE = 0.45, 0.9  # of the budget, for false alarms and not real surges

PEAKS_A_WEEK, LEAST_PEAKS = 10, 40  # how many of the highest peaks the tail is fitted to
LEAST_RANK = 20  # the peaks above this rank are too noisy to locate the tail
SURGE_WEEKS = 20  # a day is a real surge if its peak's return period is longer
SURGE_SHARE = 0.2  # of days, at most, are set aside
LEAST_THRESHOLD, LEAST_SUBSET_THRESHOLD = 1.0, 4.5
LARGEST_PERSISTENCE = 0.5  # more would let a slow attack raise its own baseline
SEASON_WEEKS = 8  # a shorter history has not seen how traffic changes with the season, and goes stale
SAFETY_MARGIN = 2.5  # scales a margin on the log of the false-alarm rate


@dataclass(frozen=True)
class Model:
    rhythm: Rhythm  # the seasonal baseline
    signals: tuple[Signal, ...]  # shortest span first
    last_calls: Feed  # so that the first spans of a feed that follows on are full
    last_level: np.ndarray  # the Kalman filter's state at the end of the history
    surge_days: np.ndarray
    weeks: float  # of history, without its gaps
    surges_per_week: float = 0.0
    silence: float = baseline.GAP_CALLS  # expected calls from which a silence is an outage
    unlocated: float = 0.0  # share of calls
    equal_rows: bool = False  # different calls often have equal rows
    # The user's settings that take effect without a new fit.
    budget: float = 1.0
    events: np.ndarray = field(default_factory=partial(np.empty, (0, 2), np.int64))  # rows of start and end
    excluded_places: Sequence[Sequence[float]] = ()

    def threshold(self, signal: Signal) -> float:
        """The score at which a signal fires. Real surges alert too, so their rate comes off the budget."""
        share = np.clip(1.2 - self.surges_per_week / self.budget, LEAST_FALSE_SHARE, MOST_FALSE_SHARE)
        shape, location = signal.tail_shape, signal.tail_location
        score = np.expm1(shape * (location - np.log(self.budget * share))) / shape
        return max(float(score), LEAST_THRESHOLD if signal.kind == "volume" else LEAST_SUBSET_THRESHOLD)

    def strengths(self, feed: Feed, first: int, levels: Levels, exact: bool = False) -> np.ndarray:
        """Score over threshold, by signal and by call from `first` on. This rewrites those calls' flags.

        Unless `exact`, strengths below 1 may be given as 0.
        """
        time, flags = feed.time[first:], feed.flags[first:]
        flags[:] = family.flag_repeats(feed.time, feed.lon, feed.lat, first)
        forecasts = forecast(time, self.signals, self, levels)
        ratio, strengths = recent_ratio(feed, forecasts[RECENT]), np.empty((len(self.signals), len(time)))
        in_event = np.flatnonzero(within(time, self.events + np.array([0, RECENT * US_A_MINUTE])))
        flags[in_event] |= family.VOLUME
        for signal, strength in zip(self.signals, strengths, strict=True):
            threshold, predicted = self.threshold(signal), forecasts[signal.minutes]
            count, usual = signal.measure(self.seen_by(signal, feed), predicted)
            scores = score(signal, count, usual, predicted, ratio, floor=0.0 if exact else threshold)
            np.divide(scores, threshold, out=strength)
            if signal.kind == "volume" and len(in_event):  # more calls are expected, but no sudden step
                step = self.step_up(signal, feed, first + in_event) if signal.minutes <= RECENT else 0
                strength[in_event] = np.minimum(strength[in_event], step)
            if signal.minutes <= family.SHORT_SPAN:
                flags[strength > 1] |= signal.bit
        return strengths

    def step_up(self, signal: Signal, feed: Feed, rows: np.ndarray) -> np.ndarray:
        """A volume signal's strength against the rate in the 15 and 45 minutes before its span.

        This finds a sudden step within an event or a surge, when the baseline says little.
        """
        now, start = feed.time[rows], feed.time[rows] - signal.span
        first = np.searchsorted(feed.time, start, side="right")

        def ratio_before(minutes: int) -> np.ndarray:
            earlier = start - minutes * US_A_MINUTE
            calls = first - np.searchsorted(feed.time, earlier, side="right")
            return (calls + 1) / (self.rhythm.between(earlier, start) + 1e-9)

        latest, longer = ratio_before(15), ratio_before(45)
        rise = (latest - longer) * (signal.minutes + 15) / 30  # on a straight line to the middle of the span
        ratio = np.maximum(longer, latest + TREND_SHARE * rise)
        for begins in self.events[:, 0]:
            ratio = np.maximum(ratio, np.interp(now - begins, [0, EVENT_SETTLING], [EVENT_START, 0], left=0))
        mean = ratio * self.rhythm.between(start, now) + signal.echo
        # The reference count adds its own noise, but shares much of the drift.
        extra = (1 + signal.clumping) * (1 + signal.minutes / 30) - 1 + signal.drift * mean / 2
        lowered = np.where(within(now, self.events) & (signal.minutes == RECENT), EVENT_THRESHOLD, 1)
        scores = log_likelihood_ratio((rows - first).astype(float), mean, extra, 0.0)
        return scores / (self.threshold(signal) * lowered)

    def warm_up(self, start: int) -> tuple[Feed, np.ndarray]:
        """For a feed that begins at `start`: the history's calls before it, and the filter's first state."""
        # Records are written at hang-up, so a feed that follows on may start before the history's last call.
        if earlier := int(np.searchsorted(self.last_calls.time, start, side="right")):
            return self.last_calls[:earlier], self.last_level
        return Feed.of(), level_state(start)

    def with_tails_of(self, old: "Model") -> "Model":
        """With the old model's tails where they were heavier, and its rate of surges if that was higher."""
        tails = {signal.name: signal for signal in old.signals}
        signals = []
        for signal in self.signals:
            heavy = max(signal, tails.get(signal.name, signal), key=lambda each: each.tail_shape)
            signals.append(replace(signal, tail_shape=heavy.tail_shape, tail_location=heavy.tail_location))
        surges = max(self.surges_per_week, old.surges_per_week)
        return replace(self, signals=tuple(signals), surges_per_week=surges)

    def seen_by(self, signal: Signal, feed: Feed) -> Feed:
        """The feed as `signal` sees it: to a local one, calls from excluded places have no position."""
        for lon, lat, metres in self.excluded_places if signal.kind == "local" else ():
            excluded = np.hypot(*to_metres(feed.lon, feed.lat, (lon, lat)).T) <= metres
            feed = replace(feed, lon=np.where(excluded, np.nan, feed.lon))
        return feed


def forecast(
    time: np.ndarray, signals: Sequence[Signal], model: Model, levels: Levels
) -> dict[int, Forecast]:
    """A forecast at each time for each span of these signals, keyed by the span's minutes."""
    age = np.maximum(time - model.last_calls.time[-1], 0) / WEEK
    staleness = age / (age + model.weeks) * np.clip(SEASON_WEEKS / model.weeks - 1, 0, 1.5)
    forecasts, until_now = {}, model.rhythm.cumulative(time)
    for minutes in {signal.minutes for signal in signals} | {RECENT}:
        start = time - minutes * US_A_MINUTE
        level, residual, variance = (levels.at(start, name) for name in ("level", "residual", "variance"))
        calls = level * (until_now - model.rhythm.cumulative(start))
        forecasts[minutes] = Forecast(calls, residual, variance, staleness)
    return forecasts


def hourly_volume(signals: Sequence[Signal]) -> Signal:
    """The signal whose overdispersion stands for that of hourly counts, or else a Poisson one."""
    return next((each for each in signals if each.name == "volume 45 min"), Signal("volume", 45))


def score(
    signal: Signal, count: np.ndarray, usual: np.ndarray, predicted: Forecast, ratio: np.ndarray, floor: float
) -> np.ndarray:
    """The signal's log-likelihood ratio at each call. `ratio` is from `recent_ratio`."""
    # Traffic grows more often than it falls, so an uncertain level is taken to be a little higher.
    mean = signal.mean(usual, predicted) * (1 + np.minimum(HEADROOM * predicted.variance, MOST_HEADROOM))
    drift = signal.drift * (1 + predicted.staleness) + predicted.variance
    scores = log_likelihood_ratio(count, mean, signal.clumping + drift * mean, floor)
    if signal.kind == "volume" and signal.minutes > RECENT:
        scores[ratio * usual < count] = 0  # a long span counts only while the excess goes on
    return scores


def learn(history: Feed, kernel: str, kinds: Collection[str], settings: dict, timezone: str | None) -> Model:
    """Fit a model with these `kinds` of signal. `settings` are its budget, events and excluded places."""
    history = history[~within(history.time, settings["events"])] if len(settings["events"]) else history
    _require(len(history), covered_time(history.time) / DAY + 1)
    # Leave out a few calls dated long after the rest, such as a mistyped year.
    history = history[: np.searchsorted(history.time, history.time[-STRAY_CALLS] + DAY)]
    time = history.time
    _check_clock(time)
    require_memory(BYTES_A_CALL * len(history), f"Learning from {len(history):,} calls", "Use fewer weeks.")
    history = replace(history, flags=family.flag_repeats(time, history.lon, history.lat, 0))
    slots = SlotCounts.of(time, timezone)
    _require(slots.counts[slots.covered].sum(), slots.covered.sum() / SLOTS_A_DAY)
    rhythm, calm = slots.rhythm(), slots.calm.ravel()[slots.slot_of_call]
    levels = Levels.of(time, rhythm, level_state(time[0]), history=True)
    flags = np.where(calm, history.flags, ~family.REPEAT)  # a surge's calls count as having had their alert
    last_calls = replace(history, flags=flags).since(time[-1] - family.LONGEST_SPAN)
    gaps = np.diff(rhythm.cumulative(time)) * levels.at(time[:-1])
    model = Model(
        rhythm,
        (),
        last_calls,
        baseline.for_new_feed(levels.states[-1]),
        surge_days=np.empty(0, np.int64),
        weeks=slots.covered.sum() / SLOTS,
        silence=baseline.silence_limit(gaps),
        unlocated=float(np.isnan(history.lon[calm]).mean()),
        equal_rows=has_equal_rows(history[-100_000:]),
        **settings,
    )
    signals = [
        replace(signal, **signal.learn_subsets(model.seen_by(signal, history[calm])))
        for signal in _choose_signals(history[calm], kernel, kinds)
    ]
    return _calibrate(model, *_score_history(model, signals, history, slots, levels), slots)


def has_equal_rows(feed: Feed, first_batch: bool = False) -> bool:
    """Whether different calls may have equal rows: times are whole minutes, or many rows are duplicates.

    A first batch is small, so it must show both signs.
    """
    coarse = (feed.time % US_A_MINUTE == 0).mean() > 0.5 and not (feed.duration % 1 > 0).any()
    equal = pd.Index(feed.fingerprints()).duplicated().mean()
    return bool(coarse and equal if first_batch else coarse or equal > 0.01)


def _require(calls: int, days: float) -> None:
    # A week's log starts a little after midnight and ends a little before it.
    if days < LEAST_DAYS - 0.25 or calls < LEAST_CALLS:
        raise ValueError(
            f"Too little history: the monitor needs at least {LEAST_DAYS} days and {LEAST_CALLS} calls, and "
            f"this has {days:.1f} days and {calls:,} calls, gaps in the feed apart. A month is better."
        )


def _check_clock(time: np.ndarray) -> None:
    if not np.ptp(time % DAY):
        raise ValueError(
            "All these calls have the same time of day. The monitor needs times, not only dates."
        )
    counts = np.bincount(time % DAY // HOUR, minlength=24)
    used = np.flatnonzero(counts > 0.01 * counts.max())
    empty = f"Half the clock is empty: the history has calls in only {len(used)} hours of the day."
    if used[0] <= 1 and 11 <= used[-1] <= 12:
        raise ValueError(f"{empty} Are its times on a 12-hour clock? Export them with AM and PM.")
    if len(used) <= 12:
        warnings.warn(
            f"{empty} If the centre takes calls in the others, these will raise alerts.", stacklevel=4
        )


def _choose_signals(calm: Feed, kernel: str, kinds: Collection[str]) -> list[Signal]:
    """The wanted signals that the history has the columns for."""
    placed, durations = calm[np.isfinite(calm.lon)], calm.duration[np.isfinite(calm.duration)]
    short = float(np.quantile(durations, SHORT_SHARE, method="lower")) if len(durations) else 0.0
    usable = {name: getattr(calm, name).any() for name in ("number", "prefix", "abandoned")} | {
        "trunk": len(pd.unique(calm.trunk)) > 1,
        "local": len(placed) >= LEAST_CALLS,
        "unlocated": len(placed) > len(calm) / 2,
        "short calls": len(durations) >= LEAST_CALLS and np.mean(durations <= short) < 0.5,
        "volume": True,
    }
    signals = []
    for kind in [kind for kind in SPANS if kind in kinds and usable[kind]]:
        if kind == "local":
            origin, table = np.array(middle(placed.lon, placed.lat)), family.stencil(kernel)
            signals += [Signal(kind, RECENT, radius, origin, table) for radius in family.RADII]
            signals.append(Signal(kind, max(SPANS[kind]), family.CELL_RADIUS, origin))
        else:
            signals += [Signal(kind, minutes, short * (kind == "short calls")) for minutes in SPANS[kind]]
    if not signals:
        raise ValueError(f"The history has too few positions or other values for the signals {list(kinds)}.")
    return sorted(signals, key=lambda signal: signal.minutes)


def _score_history(
    model: Model, signals: list[Signal], history: Feed, slots: SlotCounts, levels: Levels
) -> tuple[list[Signal], np.ndarray]:
    """The signals with their dispersion, and the highest score of each in each half hour."""
    time, slot_of_call, calm = history.time, slots.slot_of_call, slots.calm.ravel()
    forecasts = forecast(time, signals, model, levels)
    folds = np.arange(len(slots.counts)) % FOLDS
    for fold in range(FOLDS):  # cross-validation: each day is scored by a baseline fitted without it
        rates, seen = slots.rhythm(without=folds == fold).rates, model.rhythm.rates
        # Stay near the full fit: the held-out day may be the history's only closed day.
        held_out = replace(model, rhythm=replace(model.rhythm, rates=np.clip(rates, seen / 1.5, seen * 1.5)))
        rows = folds[slot_of_call // SLOTS_A_DAY] == fold
        for minutes, part in forecast(time[rows], signals, held_out, levels).items():
            forecasts[minutes].calls[rows] = part.calls
    # Spans that reach into a gap or a surge would pass for overdispersion.
    unsettled = baseline.moving_sum(~calm | (np.diff(slots.starts.ravel(), prepend=0) != SLOT), 5) > 0
    numbers = np.arange(len(calm))
    settled_for = (numbers - np.maximum.accumulate(numbers * unsettled))[slot_of_call] * SLOT

    signals, highest = signals.copy(), np.zeros((len(signals), len(calm)))
    firsts, ratio = runs(slot_of_call)[0], recent_ratio(history, forecasts[RECENT])
    for index, signal in enumerate(signals):
        check_stop()
        predicted = forecasts[signal.minutes]
        count, usual = signal.measure(model.seen_by(signal, history), predicted)
        rows = (settled_for > signal.span) & np.isfinite(usual)
        shortest = next(each for each in signals if each.kind == signal.kind)
        settled = Forecast(*(column[rows] for column in predicted))
        signal = _with_dispersion(signal, count[rows], usual[rows], settled, shortest)
        scores = score(signal, count, usual, predicted, ratio, 0.0)
        highest[index, slot_of_call[firsts]] = np.maximum.reduceat(scores, firsts)
        signals[index] = signal
    return signals, highest


def _calibrate(model: Model, signals: list[Signal], highest: np.ndarray, slots: SlotCounts) -> Model:
    """Set aside the days of real surges, and fit each signal's tail to its highest scores on the others."""
    volumes = [signal.kind == "volume" for signal in signals]
    surge = np.zeros(len(slots.counts), bool)
    for _ in range(4):
        set_aside, kept, weeks = surge, np.repeat(~surge, SLOTS_A_DAY), slots.covered[~surge].sum() / SLOTS
        signals = [_with_tail(signal, row[kept], weeks) for signal, row in zip(signals, highest, strict=True)]
        log_period = np.array(list(map(_log_return_period, signals, highest)))
        daily = log_period[volumes].reshape(-1, *slots.counts.shape).max(axis=(0, 2), initial=0)
        surge = daily > max(np.log(SURGE_WEEKS * len(signals)), np.quantile(daily, 1 - SURGE_SHARE))

    # Multiple testing: signals are correlated, so calibrate their maximum, weighted by their budget shares.
    shares = np.log([SPANS[signal.kind][signal.minutes] for signal in signals])
    joint = (log_period + shares[:, None]).max(axis=0)[kept]
    joint_location = _tail_location(_declustered_peaks(joint, 120, weeks), weeks)
    # Add a safety margin, which is larger for overdispersed traffic and for a short history.
    overdispersed = min(1 - 1 / hourly_volume(signals).dispersion, 0.5)
    joint_location += SAFETY_MARGIN * overdispersed * (0.25 + 1 / np.sqrt(weeks)) + 1 / weeks**2
    locations = np.array([signal.tail_location for signal in signals]) - shares + joint_location
    return replace(
        model,
        signals=tuple(replace(each, tail_location=at) for each, at in zip(signals, locations, strict=True)),
        surge_days=slots.starts[set_aside, 0],
        surges_per_week=np.count_nonzero(np.diff(set_aside, prepend=False) & set_aside) / model.weeks,
    )


def recent_ratio(feed: Feed, recent: Forecast) -> np.ndarray:
    """Observed over expected calls in the last `RECENT` minutes, at each call of the forecast."""
    observed = Signal("volume", RECENT, shares=np.ones(1)).measure(feed, recent)[0]
    return observed / np.maximum(recent.calls, 1e-9)


def _with_dispersion(
    signal: Signal, count: np.ndarray, usual: np.ndarray, predicted: Forecast, shortest: Signal
) -> Signal:
    """Fit the mean's corrections and the overdispersion, by moments. `shortest` is of the same kind."""
    if len(count) < LEAST_PEAKS:
        return signal
    residual, weights = usual * predicted.residual * (signal.kind == "volume"), 1 / (1 + usual) ** 2
    slope = (weights * residual) @ (count - usual) / ((weights * residual) @ residual + 1e-9)
    persistence = float(np.clip(slope, 0, LARGEST_PERSISTENCE))
    echo = max(float(np.average(count - usual - persistence * residual, weights=weights)), family.LEAST_ECHO)
    signal = replace(signal, echo=echo, persistence=persistence)
    mean = signal.mean(usual, predicted)
    extra = (count - mean) ** 2 / mean - 1 - predicted.variance * mean
    # Regress the excess dispersion on the mean: the intercept is clumping, and the slope is drift.
    total, slope = max(extra.mean(), 0), np.cov(mean, extra, ddof=0)[0, 1] / (mean.var() + 1e-9)
    clumping = float(np.clip(total - slope * mean.mean(), 0, total))
    if signal is not shortest:  # a clump is over in minutes, so a longer span adds only drift
        clumping = min(clumping, shortest.dispersion - 1)
    drift = float((total - clumping) / mean.mean())
    return replace(signal, clumping=clumping, drift=drift, dispersion=1 + total)


def _with_tail(signal: Signal, scores: np.ndarray, weeks: float) -> Signal:
    """Peaks over threshold: a few weeks hold too few alarms to count, so extrapolate from smaller peaks.

    In theory a log-likelihood ratio has an exponential tail. Where the peaks reject that, take the lightest
    generalised Pareto tail that they accept. Volume stays exponential, since its highest peaks are storms,
    which would raise its threshold too far.
    """
    peaks = _declustered_peaks(scores, signal.minutes, weeks)
    for tail_shape in (1e-6, *np.geomspace(0.003, 1, 0 if signal.kind == "volume" else 40)):
        signal = replace(signal, tail_shape=tail_shape, tail_location=0.0)
        log_period = _log_return_period(signal, peaks)
        # If the tail fits, spacings times their rank have mean 1. The top 5% may be attacks, so skip them.
        spacings = (-np.diff(log_period) * np.arange(1, len(peaks)))[len(peaks) // 20 :]
        if spacings.sum() <= len(spacings) + np.sqrt(len(spacings)):
            break
        if np.ptp(log_period) <= np.log(2 * len(peaks)):  # the range fits, so tied scores caused the misfit
            break
    return replace(signal, tail_location=_tail_location(_log_return_period(signal, peaks), weeks))


def _log_return_period(signal: Signal, scores: np.ndarray) -> np.ndarray:
    """The log of the mean time, in weeks, that ordinary traffic takes to reach each score."""
    return np.log1p(signal.tail_shape * scores) / signal.tail_shape - signal.tail_location


def _tail_location(peaks: np.ndarray, weeks: float) -> float:
    """Fit an exponential tail of scale 1. Scores of small counts are discrete, so average many ranks."""
    ranks = np.arange(min(LEAST_RANK, len(peaks) // 2), len(peaks))
    return float(np.average(peaks[ranks] + np.log((ranks + 0.5) / weeks), weights=1 / (ranks + 0.5)))


def _declustered_peaks(scores: np.ndarray, minutes: int, weeks: float) -> np.ndarray:
    """The highest local maxima, at least a span apart so that one episode counts once; highest first."""
    reach = max(minutes * US_A_MINUTE // SLOT, 1)
    tops = (scores == maximum_filter1d(scores, 2 * reach + 1)) & (np.diff(scores, prepend=-np.inf) > 0)
    wanted = min(max(LEAST_PEAKS, PEAKS_A_WEEK * weeks), len(scores) / (4 * reach))
    return np.sort(np.r_[scores[tops], scores.min()])[::-1][: round(wanted) + 1]
