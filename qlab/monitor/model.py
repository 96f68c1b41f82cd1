"""What the monitor learns from history, and how it scores calls with that."""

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
from qlab.monitor.baseline import SLOT, SLOTS, SLOTS_A_DAY, Levels, Rhythm, Survey, around, level_state
from qlab.monitor.feed import DAY, HOUR, STRAYS, US_A_MINUTE, WEEK, Feed, runs, watched, within
from qlab.monitor.signals import RECENT, SPANS, Forecast, Signal, surprise
from qlab.tdos.region import middle, to_metres

LEAST_DAYS, LEAST_CALLS = 7, 200
BYTES_A_CALL = 800  # at the peak of fitting, with every signal
FOLDS = 6
SHORT_SHARE = 0.1  # the shortest tenth of the history's calls define "short"
HEADROOM, MOST_HEADROOM = 10, 0.15  # on the expected calls, for each unit of the level's variance
TREND_SHARE = 0.5  # of a rise before a span, which is expected to go on through it
# A known event may begin with so many times the usual calls. That allowance fades as its own pace shows.
EVENT_START, EVENT_SETTLING = 7, 100 * US_A_MINUTE
EVENT_THRESHOLD = 0.6  # events are rare and noisy, so a step counts in them at this part of the threshold
LEAST_CHANCE, MOST_CHANCE = 0.45, 0.9  # of the budget, for alerts by chance

PEAKS_A_WEEK, LEAST_PEAKS = 10, 40  # where the fitted tail starts
LEAST_RANK = 20  # higher peaks are too few to say where the tail lies
SURGE_WEEKS = 20  # a day is a real surge if chance would take this long to equal it
SURGE_SHARE = 0.2  # of days, at most, are set aside
LEAST_THRESHOLD, LEAST_SUBSET_THRESHOLD = 1.0, 4.5
LARGEST_CARRY = 0.5  # more would let a slow attack raise its own baseline
SEASON_WEEKS = 8  # a shorter history has not seen how traffic changes with the season, and goes stale
MARGIN = 2.5  # of safety, on the logarithm of the rate


@dataclass(frozen=True)
class Model:
    rhythm: Rhythm
    signals: tuple[Signal, ...]  # shortest span first
    last_calls: Feed  # so that the first spans of a feed that follows on are full
    last_level: np.ndarray  # the level's state at the end of the history
    surge_days: np.ndarray
    weeks: float  # of history, without its gaps
    surges_per_week: float = 0.0
    silence: float = baseline.GAP_CALLS  # expected calls between two calls, beyond which the feed was silent
    unlocated: float = 0.0  # share of calls
    look_alike: bool = False  # different calls often have equal rows
    # The user's settings that take effect without a new fit.
    budget: float = 1.0
    events: np.ndarray = field(default_factory=partial(np.empty, (0, 2), np.int64))  # rows of start and end
    excluded_places: Sequence[Sequence[float]] = ()

    def threshold(self, signal: Signal) -> float:
        """Real surges are alerts too, so chance gets what they leave of the budget."""
        by_chance = self.budget * np.clip(1.2 - self.surges_per_week / self.budget, LEAST_CHANCE, MOST_CHANCE)
        score = np.expm1(signal.heaviness * (signal.height - np.log(by_chance))) / signal.heaviness
        return max(float(score), LEAST_THRESHOLD if signal.kind == "volume" else LEAST_SUBSET_THRESHOLD)

    def strengths(self, feed: Feed, first: int, levels: Levels, exact: bool = False) -> np.ndarray:
        """Score over threshold, by signal and by call from `first` on. This rewrites those calls' flags.

        Unless `exact`, strengths below 1 may be given as 0.
        """
        time, flags = feed.time[first:], feed.flags[first:]
        flags[:] = family.flag_repeats(feed.time, feed.lon, feed.lat, first)
        forecasts = forecast(time, self.signals, self, levels)
        pace, strengths = pace_of(feed, forecasts[RECENT]), np.empty((len(self.signals), len(time)))
        in_event = np.flatnonzero(within(time, self.events + np.array([0, RECENT * US_A_MINUTE])))
        flags[in_event] |= family.VOLUME
        for signal, strength in zip(self.signals, strengths, strict=True):
            threshold, ahead = self.threshold(signal), forecasts[signal.minutes]
            measure = signal.measure(self.seen_by(signal, feed), ahead)
            strength[:] = score(signal, measure, ahead, pace, 0.0 if exact else threshold) / threshold
            if signal.kind == "volume" and len(in_event):  # more calls are expected, but no sudden step
                step = self.step_up(signal, feed, first + in_event) if signal.minutes <= RECENT else 0
                strength[in_event] = np.minimum(strength[in_event], step)
            if signal.minutes <= family.SHORT_SPAN:
                flags[strength > 1] |= signal.bit
        return strengths

    def step_up(self, signal: Signal, feed: Feed, rows: np.ndarray) -> np.ndarray:
        """The strength of a volume signal against the pace of the 15 and 45 minutes before its span."""
        now, start = feed.time[rows], feed.time[rows] - signal.span
        first = np.searchsorted(feed.time, start, side="right")

        def pace_before(minutes: int) -> np.ndarray:
            earlier = start - minutes * US_A_MINUTE
            calls = first - np.searchsorted(feed.time, earlier, side="right")
            return (calls + 1) / (self.rhythm.between(earlier, start) + 1e-9)

        latest, longer = pace_before(15), pace_before(45)
        rise = (latest - longer) * (signal.minutes + 15) / 30  # on a straight line to the middle of the span
        pace = np.maximum(longer, latest + TREND_SHARE * rise)
        for begins in self.events[:, 0]:
            pace = np.maximum(pace, np.interp(now - begins, [0, EVENT_SETTLING], [EVENT_START, 0], left=0))
        mean = pace * self.rhythm.between(start, now) + signal.echo
        # The earlier count has noise of its own, but shares much of the drift.
        extra = (1 + signal.clumping) * (1 + signal.minutes / 30) - 1 + signal.drift * mean / 2
        lowered = np.where(within(now, self.events) & (signal.minutes == RECENT), EVENT_THRESHOLD, 1)
        return surprise((rows - first).astype(float), mean, extra, 0.0) / (self.threshold(signal) * lowered)

    def lead_in(self, start: int) -> tuple[Feed, np.ndarray]:
        """The calls before a feed that starts then, and the level's state to go on from."""
        # Records are written at hang-up, so a feed that follows on may start before the history's last call.
        if earlier := int(np.searchsorted(self.last_calls.time, start, side="right")):
            return self.last_calls[:earlier], self.last_level
        return Feed.of(), level_state(start)

    def with_tails_of(self, old: "Model") -> "Model":
        """With the old model's tails where they were heavier, and its rate of surges if that was higher."""
        tails = {signal.name: signal for signal in old.signals}
        signals = []
        for signal in self.signals:
            heavier = max(signal, tails.get(signal.name, signal), key=lambda each: each.heaviness)
            signals.append(replace(signal, heaviness=heavier.heaviness, height=heavier.height))
        surges = max(self.surges_per_week, old.surges_per_week)
        return replace(self, signals=tuple(signals), surges_per_week=surges)

    def seen_by(self, signal: Signal, feed: Feed) -> Feed:
        """To a local signal, a call from an excluded place has no position."""
        for lon, lat, metres in self.excluded_places if signal.kind == "local" else ():
            excluded = np.hypot(*to_metres(feed.lon, feed.lat, (lon, lat)).T) <= metres
            feed = replace(feed, lon=np.where(excluded, np.nan, feed.lon))
        return feed


def forecast(
    time: np.ndarray, signals: Sequence[Signal], model: Model, levels: Levels
) -> dict[int, Forecast]:
    """For the spans of these signals, by their minutes."""
    age = np.maximum(time - model.last_calls.time[-1], 0) / WEEK
    staleness = age / (age + model.weeks) * np.clip(SEASON_WEEKS / model.weeks - 1, 0, 1.5)
    forecasts, until_now = {}, model.rhythm.until(time)
    for minutes in {signal.minutes for signal in signals} | {RECENT}:
        start = time - minutes * US_A_MINUTE
        level, swing, variance = (levels.at(start, name) for name in ("level", "swing", "variance"))
        calls = level * (until_now - model.rhythm.until(start))
        forecasts[minutes] = Forecast(calls, swing, variance, staleness)
    return forecasts


def hourly_volume(signals: Sequence[Signal]) -> Signal:
    """The signal that tells how counts vary from hour to hour, or else one that says Poisson's law."""
    return next((each for each in signals if each.name == "volume 45 min"), Signal("volume", 45))


def score(signal: Signal, measure: np.ndarray, ahead: Forecast, pace: np.ndarray, floor: float) -> np.ndarray:
    """At each call. `pace` is the observed over the usual calls of the last minutes."""
    count, usual = measure
    # Calls grow more often than they fall, so a level that is in doubt is taken to be a little higher.
    mean = signal.mean(usual, ahead) * (1 + np.minimum(HEADROOM * ahead.variance, MOST_HEADROOM))
    drift = signal.drift * (1 + ahead.staleness) + ahead.variance
    scores = surprise(count, mean, signal.clumping + drift * mean, floor)
    if signal.kind == "volume" and signal.minutes > RECENT:
        scores[pace * usual < count] = 0  # a long span counts only while the excess goes on
    return scores


def learn(history: Feed, kernel: str, kinds: Collection[str], settings: dict, timezone: str | None) -> Model:
    """`settings` are the last fields of a model."""
    history = history[~within(history.time, settings["events"])] if len(settings["events"]) else history
    _require(len(history), watched(history.time) / DAY + 1)
    history = history[: np.searchsorted(history.time, history.time[-STRAYS] + DAY)]
    time = history.time
    _check_clock(time)
    require_memory(BYTES_A_CALL * len(history), f"Learning from {len(history):,} calls", "Use fewer weeks.")
    history = replace(history, flags=family.flag_repeats(time, history.lon, history.lat, 0))
    survey = Survey.of(time, timezone)
    _require(survey.counts[survey.covered].sum(), survey.covered.sum() / SLOTS_A_DAY)
    rhythm, calm = survey.rhythm(), survey.calm.ravel()[survey.cell]
    levels = Levels.of(time, rhythm, level_state(time[0]), history=True)
    flags = np.where(calm, history.flags, ~family.REPEAT)  # a surge's calls count as having had their alert
    last_calls = replace(history, flags=flags).since(time[-1] - family.LONGEST)
    gaps = np.diff(rhythm.until(time)) * levels.at(time[:-1])
    model = Model(
        rhythm,
        (),
        last_calls,
        baseline.for_new_feed(levels.states[-1]),
        surge_days=np.empty(0, np.int64),
        weeks=survey.covered.sum() / SLOTS,
        silence=baseline.longest_silence(gaps),
        unlocated=float(np.isnan(history.lon[calm]).mean()),
        look_alike=looks_alike(history[-100_000:]),
        **settings,
    )
    signals = [
        replace(signal, **signal.learn_subsets(model.seen_by(signal, history[calm])))
        for signal in _choose_signals(history[calm], kernel, kinds)
    ]
    return _calibrate(model, *_score_history(model, signals, history, survey, levels), survey)


def looks_alike(feed: Feed, at_first_sight: bool = False) -> bool:
    """Whether different calls may have equal rows. A first batch is small, so it must show both signs."""
    coarse = (feed.time % US_A_MINUTE == 0).mean() > 0.5 and not (feed.duration % 1 > 0).any()
    equal = pd.Index(feed.fingerprints()).duplicated().mean()
    return bool(coarse and equal if at_first_sight else coarse or equal > 0.01)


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
    model: Model, signals: list[Signal], history: Feed, survey: Survey, levels: Levels
) -> tuple[list[Signal], np.ndarray]:
    """The signals with their dispersion, and the highest score of each in each half hour."""
    time, cell, calm = history.time, survey.cell, survey.calm.ravel()
    forecasts = forecast(time, signals, model, levels)
    folds = np.arange(len(survey.counts)) % FOLDS
    for fold in range(FOLDS):  # no future day will have been seen, so each is scored by a rhythm without it
        rates, seen = survey.rhythm(without=folds == fold).rates, model.rhythm.rates
        # No other day can stand in for the only closed day of a week, so the two rates are kept close.
        unseen = replace(model, rhythm=replace(model.rhythm, rates=np.clip(rates, seen / 1.5, seen * 1.5)))
        rows = folds[cell // SLOTS_A_DAY] == fold
        for minutes, part in forecast(time[rows], signals, unseen, levels).items():
            forecasts[minutes].calls[rows] = part.calls
    # Spans that reach into a gap or a surge would pass for overdispersion.
    unsettled = around(~calm | (np.diff(survey.starts.ravel(), prepend=0) != SLOT), 5) > 0
    slots = np.arange(len(calm))
    settled_for = (slots - np.maximum.accumulate(slots * unsettled))[cell] * SLOT

    signals, best = signals.copy(), np.zeros((len(signals), len(calm)))
    firsts, pace = runs(cell)[0], pace_of(history, forecasts[RECENT])
    for index, signal in enumerate(signals):
        check_stop()
        ahead = forecasts[signal.minutes]
        measure = signal.measure(model.seen_by(signal, history), ahead)
        rows = (settled_for > signal.span) & np.isfinite(measure[1])
        shortest = next(each for each in signals if each.kind == signal.kind)
        signal = _with_dispersion(signal, measure[:, rows], Forecast(*(a[rows] for a in ahead)), shortest)
        best[index, cell[firsts]] = np.maximum.reduceat(score(signal, measure, ahead, pace, 0.0), firsts)
        signals[index] = signal
    return signals, best


def _calibrate(model: Model, signals: list[Signal], best: np.ndarray, survey: Survey) -> Model:
    """Set the history's real surges aside, and fit each signal's tail to the rest."""
    volumes = [signal.kind == "volume" for signal in signals]
    surge = np.zeros(len(survey.counts), bool)
    for _ in range(4):
        set_aside, kept, weeks = surge, np.repeat(~surge, SLOTS_A_DAY), survey.covered[~surge].sum() / SLOTS
        signals = [_with_tail(signal, row[kept], weeks) for signal, row in zip(signals, best, strict=True)]
        rarity = np.array([_rarity(signal, row) for signal, row in zip(signals, best, strict=True)])
        daily = rarity[volumes].reshape(-1, *survey.counts.shape).max(axis=(0, 2), initial=0)
        surge = daily > max(np.log(SURGE_WEEKS * len(signals)), np.quantile(daily, 1 - SURGE_SHARE))

    # Signals often fire together, so the budget is set on the rarest of them, weighted by their shares.
    shares = np.log([SPANS[signal.kind][signal.minutes] for signal in signals])
    together = _height(_peaks((rarity + shares[:, None]).max(axis=0)[kept], 120, weeks), weeks)
    # Unlike Poisson traffic, real traffic does things that its history did not, the more so if that is short.
    irregular = min(1 - 1 / hourly_volume(signals).dispersion, 0.5)
    together += MARGIN * irregular * (0.25 + 1 / np.sqrt(weeks)) + 1 / weeks**2
    heights = np.array([signal.height for signal in signals]) - shares + together
    return replace(
        model,
        signals=tuple(replace(each, height=height) for each, height in zip(signals, heights, strict=True)),
        surge_days=survey.starts[set_aside, 0],
        surges_per_week=np.count_nonzero(np.diff(set_aside, prepend=False) & set_aside) / model.weeks,
    )


def pace_of(feed: Feed, recent: Forecast) -> np.ndarray:
    """Observed over expected calls of the last minutes, at each call of the forecast."""
    observed = Signal("volume", RECENT, shares=np.ones(1)).measure(feed, recent)[0]
    return observed / np.maximum(recent.calls, 1e-9)


def _with_dispersion(signal: Signal, measure: np.ndarray, ahead: Forecast, shortest: Signal) -> Signal:
    """Echo, carry and overdispersion, by the method of moments. `shortest` is the first of its kind."""
    count, usual = measure
    if len(count) < LEAST_PEAKS:
        return signal
    swing, weights = usual * ahead.swing * (signal.kind == "volume"), 1 / (1 + usual) ** 2
    carried = (weights * swing) @ (count - usual) / ((weights * swing) @ swing + 1e-9)
    carry = float(np.clip(carried, 0, LARGEST_CARRY))
    echo = max(float(np.average(count - usual - carry * swing, weights=weights)), family.LEAST_ECHO)
    signal = replace(signal, echo=echo, carry=carry)
    mean = signal.mean(usual, ahead)
    extra = (count - mean) ** 2 / mean - 1 - ahead.variance * mean
    # Clumping shows at any rate and drift grows with it, so a line through `extra` tells them apart.
    total, slope = max(extra.mean(), 0), np.cov(mean, extra, ddof=0)[0, 1] / (mean.var() + 1e-9)
    clumping = float(np.clip(total - slope * mean.mean(), 0, total))
    if signal is not shortest:  # a clump is over in minutes, so a longer span adds only drift
        clumping = min(clumping, shortest.dispersion - 1)
    drift = float((total - clumping) / mean.mean())
    return replace(signal, clumping=clumping, drift=drift, dispersion=1 + total)


def _with_tail(signal: Signal, scores: np.ndarray, weeks: float) -> Signal:
    """A few weeks hold too few alarms to count, so the tail is read from the many smaller peaks.

    In theory, peaks of a log-likelihood ratio become e times rarer with each unit. Where they fall off more
    slowly, the tail is a generalised Pareto one, just heavy enough that the peaks do not contradict it. That
    is for subsets only: the high peaks of volume are storms, which must not make the monitor deaf.
    """
    peaks = _peaks(scores, signal.minutes, weeks)
    for heaviness in (1e-6, *np.geomspace(0.003, 1, 0 if signal.kind == "volume" else 40)):
        signal = replace(signal, heaviness=heaviness, height=0.0)
        rarity = _rarity(signal, peaks)
        # Each scaled spacing has the mean 1. The very highest peaks may be attacks.
        spacings = (-np.diff(rarity) * np.arange(1, len(peaks)))[len(peaks) // 20 :]
        if spacings.sum() <= len(spacings) + np.sqrt(len(spacings)):
            break
        if np.ptp(rarity) <= np.log(2 * len(peaks)):  # even the highest is no surprise: the rest were ties
            break
    return replace(signal, height=_height(_rarity(signal, peaks), weeks))


def _rarity(signal: Signal, scores: np.ndarray) -> np.ndarray:
    """The logarithm of the weeks that ordinary traffic takes to reach each score."""
    return np.log1p(signal.heaviness * scores) / signal.heaviness - signal.height


def _height(peaks: np.ndarray, weeks: float) -> float:
    """Of an exponential tail. Scores of few calls come in steps, which one rank alone would follow."""
    ranks = np.arange(min(LEAST_RANK, len(peaks) // 2), len(peaks))
    return float(np.average(peaks[ranks] + np.log((ranks + 0.5) / weeks), weights=1 / (ranks + 0.5)))


def _peaks(scores: np.ndarray, minutes: int, weeks: float) -> np.ndarray:
    """The best half hours that beat all others within a span of them, highest first."""
    reach = max(minutes * US_A_MINUTE // SLOT, 1)
    tops = (scores == maximum_filter1d(scores, 2 * reach + 1)) & (np.diff(scores, prepend=-np.inf) > 0)
    wanted = min(max(LEAST_PEAKS, PEAKS_A_WEEK * weeks), len(scores) / (4 * reach))
    return np.sort(np.r_[scores[tops], scores.min()])[::-1][: round(wanted) + 1]
