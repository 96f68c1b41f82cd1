"""What the monitor learns from history, and how it scores calls with that.

`learn` fits the seasonal baseline, estimates each signal's overdispersion, and scores the history by
cross-validation. Thresholds then come from the tail of those scores, by peaks over threshold.
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.ndimage import maximum_filter1d

from qlab._base.checks import require_memory
from qlab._base.workers import check_stop
from qlab.monitor import baseline
from qlab.monitor.baseline import SLOT, SLOTS, SLOTS_A_DAY, Levels, Rhythm, SlotCounts, level_state
from qlab.monitor.episodes import HIGH
from qlab.monitor.feed import DAY, HOUR, STRAY_CALLS, US_A_MINUTE, WEEK, Feed, covered_time, runs, within
from qlab.monitor.signals import (
    CLASSES,
    LEAST_CALLS,
    LEAST_ECHO,
    LONGEST_SPAN,
    RECENT,
    REPEAT,
    SHORT_SPAN,
    AllLinesBusy,
    Forecast,
    LinesInUse,
    Signal,
    ThinFeed,
    Volume,
)
from qlab.monitor.windows import find_repeats

LEAST_DAYS = 7
BYTES_A_CALL = 800  # at the peak of fitting, with every signal
LEAST_HELD = 4  # fewer lines in use cannot pass any threshold
FOLDS = 6  # of days, in the cross-validation
LEAST_FALSE_SHARE, MOST_FALSE_SHARE = 0.45, 0.9  # of the budget, for false alarms and not real surges

RISES_SHARE = 0.85  # of the false alarms. Falls seldom use all that they are given.
PEAKS_A_WEEK, LEAST_PEAKS = 10, 40  # how many of the highest peaks the tail is fitted to
LEAST_RANK = 20  # the peaks above this rank are too noisy to locate the tail
SURGE_WEEKS = 20  # a day is a real surge if its peak's return period is longer
SURGE_SHARE = 0.2  # of days, at most, are set aside
LARGEST_PERSISTENCE, LARGEST_CARRIED_RISE = 0.8, 0.15  # more would let a slow attack raise its own baseline
SEASON_WEEKS = 8  # a shorter history has not seen how traffic changes with the season, and goes stale
CAUTION_STEP, MOST_CAUTION = 0.05, 2.0  # at the most, what would have been a medium alert is still raised
SAFETY_MARGIN = 2.5  # scales a margin on the log of the false-alarm rate


@dataclass(frozen=True)
class Model:
    """All that was learnt from a history."""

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
    caution: float = 1.0  # multiplies the thresholds, after the feed has spent more than its budget
    # The user's settings that take effect without a new fit.
    budget: float = 1.0
    events: np.ndarray = field(default_factory=partial(np.empty, (0, 2), np.int64))  # rows of start and end
    excluded_places: list[list[float]] = field(default_factory=list)
    lines: int | None = None

    def threshold(self, signal: Signal) -> float:
        """The score at which a signal fires. Real surges alert too, so their rate comes off the budget."""
        share = np.clip(1.2 - self.surges_per_week / self.budget, LEAST_FALSE_SHARE, MOST_FALSE_SHARE)
        shape, location = signal.tail_shape, signal.tail_location
        score = np.expm1(shape * (location - np.log(self.budget * share))) / shape
        return self.caution * max(float(score), signal.least_threshold)

    def strengths(
        self, feed: Feed, first: int, levels: Levels, started: int, exact: bool = False
    ) -> np.ndarray:
        """Score over threshold, by signal and by call from `first` on. This rewrites those calls' flags.

        No call can be missing before `started`. Unless `exact`, strengths below 1 may be given as 0.
        """
        time, flags = feed.time[first:], feed.flags[first:]
        flags[:] = REPEAT * find_repeats(feed.time, feed.lon, feed.lat, first)
        breaks = np.flatnonzero(np.diff(feed.time) > baseline.BREAK)
        unrecorded = np.r_[[[0, max(started, feed.time[0])]], np.c_[feed.time[breaks], feed.time[breaks + 1]]]
        forecast_for = cache(partial(self.forecast, time, levels, np.r_[unrecorded, self.events]))
        pace = recent_pace(feed, forecast_for(RECENT, False))
        strengths = np.empty((len(self.signals), len(time)))
        for signal, strength in zip(self.signals, strengths, strict=True):
            threshold, forecast = self.threshold(signal), forecast_for(signal.minutes, signal.falls)
            count, usual = signal.measure(signal.view(feed, self.excluded_places), forecast)
            scores = signal.score(count, usual, forecast, pace, floor=0.0 if exact else threshold)
            if len(self.events):
                signal.allow_for_events(scores, feed, self.rhythm, self.events)
            np.divide(scores, threshold, out=strength)
            if signal.minutes <= SHORT_SPAN:
                flags[strength > 1] |= signal.bit
        return strengths

    def forecast(
        self, time: np.ndarray, levels: Levels, unrecorded: np.ndarray, minutes: int, falls: bool
    ) -> Forecast:
        """The forecast for the span of so many minutes before each time.

        A span that looks for `falls` gets NaN where it touches an `unrecorded` period (a start and an end).
        """
        span = minutes * US_A_MINUTE
        start = time - span
        calls = levels.at(start) * self.rhythm.between(start, time, "fewest" if falls else "most")
        if falls:
            calls[within(time, unrecorded + np.array([0, span]))] = np.nan
        residual = np.minimum(levels.at(start, "residual"), LARGEST_CARRIED_RISE)
        if self.rhythm.may_move:  # a day that has moved leaves residuals that do not last
            residual[time > self.rhythm.may_move] = 0
        age = np.maximum(time - self.last_calls.time[-1], 0) / WEEK
        staleness = age / (age + self.weeks) * np.clip(SEASON_WEEKS / self.weeks - 1, 0, 1.5)
        return Forecast(calls, residual, levels.at(start, "variance"), staleness)

    def line_strengths(
        self, feed: Feed, first: int, until: int, levels: Levels
    ) -> Iterator[tuple[Signal, np.ndarray, np.ndarray]]:
        """For each signal of lines, moments and its strengths at them, besides those of `strengths`.

        Few calls or none are logged while lines are held, so these signals look between the calls too.
        """
        signals = [signal for signal in self.signals if isinstance(signal, LinesInUse)]
        if not len(feed) or not (signals or self.lines):
            return
        moments = feed.minutes_between(first, until, min(LEAST_HELD, self.lines or LEAST_HELD))
        for signal in signals if len(moments) else ():
            forecast = self.forecast(moments, levels, self.events, signal.minutes, falls=False)
            count, usual = signal.measure_at(feed, moments, forecast)
            threshold = self.threshold(signal)
            yield signal, moments, signal.score(count, usual, forecast, usual, threshold) / threshold
        if self.lines:  # the denial of service itself, and so as strong as can be
            busy, moments = self.all_lines_busy(), np.union1d(moments, feed.time[first:])
            yield busy, moments, HIGH * busy.is_full(feed, moments, self.lines)

    def steps_up(self, feed: Feed, rows: np.ndarray) -> np.ndarray:
        """Whether the volume of the last minutes, at each of these calls, is far above that just before."""
        for signal in self.signals:
            if isinstance(signal, Volume) and signal.minutes == RECENT:
                return signal.step_up(feed, rows, self.rhythm, self.events) > self.threshold(signal)
        return np.zeros(len(rows), bool)

    def all_lines_busy(self) -> AllLinesBusy:
        """The signal for the stated number of `lines`, with the history's usual use of them."""
        usual = [signal.shares for signal in self.signals if signal.kind == LinesInUse.kind]
        return AllLinesBusy(AllLinesBusy.plain_minutes, shares=np.ravel(usual))

    def signal_named(self, name: str) -> Signal:
        """The signal of an alert. A feed alert, and one of a signal that has gone, count all calls."""
        signals = (*self.signals, self.all_lines_busy())
        return next((signal for signal in signals if signal.name == name), Volume(RECENT))

    def warm_up(self, start: int) -> tuple[Feed, np.ndarray]:
        """For a feed that begins at `start`: the history's calls before it, and the filter's first state."""
        # Records are written at hang-up, so a feed that follows on may start before the history's last call.
        if earlier := int(np.searchsorted(self.last_calls.time, start, side="right")):
            return self.last_calls[:earlier], self.last_level
        return Feed.of(), level_state(start)

    def following(self, old: "Model", weeks: float, low: int, severe: int) -> "Model":
        """This model as the successor of `old`, under which so many weeks had so many low and other alerts.

        The alerts were left out of the new history, which cut off its highest peaks. So the old tails stay
        where they were heavier, and `caution` is an integral controller that holds the budget: it rises with
        each low alert too many, and sinks again. Severe alerts use up budget, but no threshold would have
        stopped them, so they alone raise none.
        """
        tails = {signal.name: signal for signal in old.signals}
        signals = []
        for signal in self.signals:
            heavy = max(signal, tails.get(signal.name, signal), key=lambda each: each.tail_shape)
            signals.append(replace(signal, tail_shape=heavy.tail_shape, tail_location=heavy.tail_location))
        allowed = self.budget * weeks
        excess = low - max(allowed - severe, LEAST_FALSE_SHARE * allowed)
        caution = float(np.clip(old.caution + CAUTION_STEP * excess / max(self.budget, 1), 1, MOST_CAUTION))
        surges = max(self.surges_per_week, old.surges_per_week)
        return replace(self, signals=tuple(signals), surges_per_week=surges, caution=caution)


def hourly_volume(signals: Sequence[Signal]) -> Signal:
    """The signal whose overdispersion stands for that of hourly counts, or else a Poisson one."""
    return next((each for each in signals if each.name == "volume 45 min"), Volume(45))


def learn(
    history: Feed,
    kernel: str,
    kinds: Collection[str],
    settings: dict,
    timezone: str | None,
    alerted: Any = (),
) -> Model:
    """Fit a model with these `kinds` of signal, without the known events and the `alerted` periods.

    `settings` are those of the model's fields that take effect without a new fit.
    """
    left_out = np.r_[settings["events"], np.array(alerted, np.int64).reshape(-1, 2)]
    history = history[~within(history.time, left_out)] if len(left_out) else history
    _require(len(history), covered_time(history.time) / DAY + 1)
    # Leave out a few calls dated long after the rest, such as a mistyped year.
    history = history[: np.searchsorted(history.time, history.time[-STRAY_CALLS] + DAY)]
    time = history.time
    _check_clock(time)
    require_memory(BYTES_A_CALL * len(history), f"Learning from {len(history):,} calls", "Use fewer weeks.")
    history = replace(history, flags=REPEAT * find_repeats(time, history.lon, history.lat, 0))
    slots = SlotCounts.of(time, timezone, left_out)
    _require(slots.counts[slots.covered].sum(), slots.covered.sum() / SLOTS_A_DAY)
    rhythm, calm = slots.rhythm(), slots.calm.ravel()[slots.slot_of_call]
    levels = Levels.of(time, rhythm, level_state(time[0]), history=True)
    flags = np.where(calm, history.flags, ~REPEAT)  # a surge's calls count as having had their alert
    last_calls = replace(history, flags=flags).since(time[-1] - LONGEST_SPAN)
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
    signals = _choose_signals(history[calm], kernel, kinds, model.excluded_places)
    model = _calibrate(model, *_score_history(model, signals, history, slots, levels), slots)
    return replace(model, rhythm=rhythm.after(time))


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


def _choose_signals(calm: Feed, kernel: str, kinds: Collection[str], excluded_places: list) -> list[Signal]:
    """The wanted signals that the history has the columns for, and those of missing calls."""
    signals = [signal for kind in CLASSES if kind in kinds for signal in CLASSES[kind].choose(calm, kernel)]
    if not signals:
        raise ValueError(f"The history has too few positions or other values for the signals {list(kinds)}.")
    signals = sorted([*signals, *ThinFeed.choose(calm, kernel)], key=lambda signal: signal.minutes)
    return [signal.with_subsets(signal.view(calm, excluded_places)) for signal in signals]


def _held_out_forecasts(
    model: Model, time: np.ndarray, slots: SlotCounts, levels: Levels
) -> Callable[[int, bool], Forecast]:
    """Cross-validation: each day's calls are forecast by a baseline that was fitted without that day."""
    starts = slots.starts[slots.covered]
    gaps = np.flatnonzero(np.diff(starts, prepend=0) != SLOT)
    unrecorded = np.c_[np.r_[0, starts + SLOT][gaps], starts[gaps]]
    unrecorded = np.r_[unrecorded, [[starts[-1] + SLOT, time[-1] + SLOT]]]
    fold_of_day, folds = np.arange(len(slots.counts)) % FOLDS, []
    for fold in range(FOLDS):
        rates, seen = slots.rhythm(without=fold_of_day == fold).rates, model.rhythm.rates
        # Stay near the full fit: the held-out day may be the history's only closed day.
        held_out = replace(model, rhythm=replace(model.rhythm, rates=np.clip(rates, seen / 1.5, seen * 1.5)))
        folds.append((held_out, fold_of_day[slots.slot_of_call // SLOTS_A_DAY] == fold))

    @lru_cache(1)  # signals come in the order of their spans, and all their forecasts would fill the memory
    def forecast_for(minutes: int, falls: bool) -> Forecast:
        whole = Forecast(*np.empty((len(Forecast._fields), len(time))))
        for held_out, rows in folds:
            part = held_out.forecast(time[rows], levels, unrecorded, minutes, falls)
            for column, values in zip(whole, part, strict=True):
                column[rows] = values
        return whole

    return forecast_for


def _score_history(
    model: Model, signals: list[Signal], history: Feed, slots: SlotCounts, levels: Levels
) -> tuple[list[Signal], np.ndarray]:
    """The signals with their dispersion, and the highest score of each in each half hour."""
    time, slot_of_call, calm = history.time, slots.slot_of_call, slots.calm.ravel()
    forecast_for = _held_out_forecasts(model, time, slots, levels)
    # Spans that reach into a gap, a surge or a possible clock change would pass for overdispersion.
    starts = slots.starts.ravel()
    fewest, most = (model.rhythm.between(starts, starts + SLOT, bound) for bound in ("fewest", "most"))
    unusual = ~calm | (np.diff(starts, prepend=0) != SLOT) | (fewest < 0.9 * most)
    unsettled = baseline.moving_sum(unusual, 5) > 0
    numbers = np.arange(len(calm))
    settled_for = (numbers - np.maximum.accumulate(numbers * unsettled))[slot_of_call] * SLOT

    signals, highest = signals.copy(), np.zeros((len(signals), len(calm)))
    firsts, pace = runs(slot_of_call)[0], recent_pace(history, forecast_for(RECENT, False))
    for index, signal in enumerate(signals):
        check_stop()
        predicted = forecast_for(signal.minutes, signal.falls)
        count, usual = signal.measure(signal.view(history, model.excluded_places), predicted)
        rows = (settled_for > signal.span) & np.isfinite(usual)
        shortest = next(each for each in signals if each.kind == signal.kind)
        settled = Forecast(*(column[rows] for column in predicted))
        signal = _with_dispersion(signal, count[rows], usual[rows], settled, shortest)
        scores = signal.score(count, usual, predicted, pace, 0.0)
        highest[index, slot_of_call[firsts]] = np.maximum.reduceat(scores, firsts)
        signals[index] = signal
    return signals, highest


def _calibrate(model: Model, signals: list[Signal], highest: np.ndarray, slots: SlotCounts) -> Model:
    """Set aside the days of real surges, and fit each signal's tail to its highest scores on the others."""
    volumes = [isinstance(signal, Volume) for signal in signals]
    surge = np.zeros(len(slots.counts), bool)
    for _ in range(4):
        set_aside, kept, weeks = surge, np.repeat(~surge, SLOTS_A_DAY), slots.covered[~surge].sum() / SLOTS
        signals = [_with_tail(signal, row[kept], weeks) for signal, row in zip(signals, highest, strict=True)]
        log_period = np.array(list(map(_log_return_period, signals, highest)))
        daily = log_period[volumes].reshape(-1, *slots.counts.shape).max(axis=(0, 2), initial=0)
        surge = daily > max(np.log(SURGE_WEEKS * len(signals)), np.quantile(daily, 1 - SURGE_SHARE))

    # Multiple testing: signals are correlated, so calibrate their maximum, weighted by their budget shares.
    # Falls never come with rises, so they stand apart, each with the share that it states.
    shares = np.log([signal.spans[signal.minutes] for signal in signals])
    rises = np.array([not signal.falls for signal in signals])
    joint = (log_period + shares[:, None])[rises].max(axis=0)[kept]
    joint_location = _tail_location(_declustered_peaks(joint, 120, weeks), weeks) - np.log(RISES_SHARE)
    # Add a safety margin, which is larger for overdispersed traffic and for a short history.
    overdispersed = min(1 - 1 / hourly_volume(signals).dispersion, 0.5)
    joint_location += SAFETY_MARGIN * overdispersed * (0.25 + 1 / np.sqrt(weeks)) + 1 / weeks**2
    locations = np.array([signal.tail_location for signal in signals]) - shares + joint_location * rises
    return replace(
        model,
        signals=tuple(replace(each, tail_location=at) for each, at in zip(signals, locations, strict=True)),
        surge_days=slots.starts[set_aside, 0],
        surges_per_week=np.count_nonzero(np.diff(set_aside, prepend=False) & set_aside) / model.weeks,
    )


def recent_pace(feed: Feed, recent: Forecast) -> np.ndarray:
    """Observed over expected calls in the last `RECENT` minutes, at each call of their forecast."""
    observed, _ = Volume(RECENT, shares=np.ones(1)).measure(feed, recent)
    return observed / np.maximum(recent.calls, 1e-9)


def _with_dispersion(
    signal: Signal, count: np.ndarray, usual: np.ndarray, predicted: Forecast, shortest: Signal
) -> Signal:
    """Fit the mean's corrections and the overdispersion, by moments. `shortest` is of the same kind."""
    if len(count) < LEAST_PEAKS:
        return signal
    residual = signal.trend(usual, predicted)
    weights = 1 / (1 + usual) ** 2
    slope = (weights * residual) @ (count - usual) / ((weights * residual) @ residual + 1e-9)
    persistence = float(np.clip(slope, 0, LARGEST_PERSISTENCE))
    echo = max(float(np.average(count - usual - persistence * residual, weights=weights)), LEAST_ECHO)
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
    generalised Pareto tail that they accept, if the kind of signal allows one.
    """
    peaks = _declustered_peaks(scores, signal.minutes, weeks)
    for tail_shape in (1e-6, *np.geomspace(0.003, 1, 40 if signal.heavy_tail else 0)):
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
