"""How many calls to expect: a seasonal baseline, times a level that follows growth.

The baseline (`Rhythm`) has a rate for each slot, which is a half hour of the week. The level (`Levels`) is
near 1, and is tracked by a Kalman filter on hourly counts.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import repeat
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.linalg import cho_factor, cho_solve

from qlab._base.compiled import compiled
from qlab.monitor.feed import DAY, HOUR, US_A_MINUTE, WEEK, runs, within
from qlab.tables.times import is_place

SLOT = 30 * US_A_MINUTE
SLOTS_A_DAY = DAY // SLOT
SLOTS = WEEK // SLOT
MONDAY = 4 * DAY  # the Unix epoch was a Thursday, and weeks start on Monday
GAP_CALLS = 20  # a silence in which this many calls were expected is an outage of the feed
PAUSE, PAUSE_CALLS = 20 * US_A_MINUTE, 10  # the filter skips hours with a silence longer than both
BREAK = 3 * DAY  # a longer silence is a break between two exports
# Prior standard deviations of sharp steps in the log rate: 0 suits emergencies, and 1.5 opening hours.
STEP_SIZES = (0.0, 0.15, 0.5, 1.5)
LOG_BAYES_FACTOR = 20  # by which a larger step size must win
SURGE_SLOTS = (1, 5, 17)  # widths of the windows in which surges are looked for
# Between them, these zones have the clock changes of nearly all who change their clocks.
LARGEST_ZONES = ("America/New_York", "Europe/Madrid", "Australia/Sydney")
COMMON_ZONES = (
    *LARGEST_ZONES,
    *("Africa/Cairo", "America/Havana", "America/Santiago", "Asia/Beirut", "Asia/Jerusalem"),
    *("Europe/Athens", "Europe/London", "Pacific/Auckland"),
)
Bound = Literal["fewest", "likely", "most"]

# The Kalman filter's variances are relative to the level.
PRIOR_VARIANCE, NEW_FEED_VARIANCE = 0.2**2, 0.125**2  # with no earlier calls, and straight after the history
PROCESS_VARIANCE, OBSERVATION_VARIANCE = 1e-5, 0.15**2  # for an hour; the second is on top of Poisson noise
GROWTH, GROWTH_HOURS = 1.3, 48  # a rise of up to this factor is growth, once it has lasted so long
YEARLY_GROWTH = 2.0  # by which a rise may be larger, for each year in which no call was seen
HISTORY_HOURS = 96  # in a history, which is taken to be normal, a rise of any size is growth after this
# Growth is measured from the highest recent level, so that recovery from a lull is not taken for a surge.
SETTLED_VARIANCE, HIGHEST_HOURS = 0.06**2, 14 * 24  # the variance below which a level counts; its decay time
PASSING = 1.03  # a rise that gave an alarm and has passed counts as one by at most this factor
CUSUM_LIMIT = 4.0  # the CUSUM of standardised residuals gives an alarm here
RESIDUAL_HOURS, LARGEST_RESIDUAL = 4, 0.3  # time constant and bound of the smoothed relative residual
# The filter's state, as an array. The last three are totals of the hours that `_filter` is holding back.
STATE = ("hour", "level", "variance", "highest", "residual", "cusum", "alarm", "held", "observed", "expected")


def level_state(moment: int, level: float = 1.0, variance: float = PRIOR_VARIANCE) -> np.ndarray:
    """The filter's initial state. It starts at the hour after `moment`, whose own hour is incomplete."""
    return np.array([moment // HOUR + 1, level, variance, max(level, 1), 0, 0, 0, 0, 0, 0], float)


def for_new_feed(state: np.ndarray) -> np.ndarray:
    """The history's last state, with more variance, since traffic may have grown before the feed starts."""
    named = dict(zip(STATE, state, strict=True))
    named.update(hour=named["hour"] + 1, variance=max(named["variance"], NEW_FEED_VARIANCE))
    return np.array(list(named.values()))


def relevelled(state: np.ndarray, learnt: np.ndarray) -> np.ndarray:
    """A live feed's state for a new baseline: the level of that one's history, at the feed's own hour."""
    return level_state(int(state[0] - 1) * HOUR, learnt[STATE.index("level")], SETTLED_VARIANCE / 2)


@dataclass(frozen=True)
class Rhythm:
    """The seasonal baseline: expected calls by time of the week, at a level of 1."""

    rates: np.ndarray  # calls in each half hour, from Monday 00:00
    timezone: str | None = None
    # In a log that is kept in UTC, the callers' day moves by an hour when their own clocks change. This is
    # the first such change that most of the history has not seen, or 0.
    may_move: int = 0

    def cumulative(self, time: np.ndarray, bound: Bound = "likely") -> np.ndarray:
        """Calls expected up to each time, from an arbitrary origin: only differences have meaning."""
        weekly, corrections = _cumulative(time, self.rates), self._corrections[bound]
        return weekly + np.interp(time, *corrections) if len(corrections[0]) else weekly

    def between(self, start: Any, end: Any, bound: Bound = "likely") -> Any:
        """Calls expected between two times, or between two arrays of times.

        The `bound` matters only where a clock may have changed: see `_clock_changes` and `may_move`.
        """
        starts, ends = np.atleast_1d(start), np.atleast_1d(end)
        calls = self.cumulative(ends, bound) - self.cumulative(starts, bound)
        if self.may_move and bound != "likely":
            extreme = np.maximum if bound == "most" else np.minimum
            for shift in (-HOUR, HOUR):
                moved = self.cumulative(ends + shift) - self.cumulative(starts + shift)
                extreme(calls, moved, out=calls, where=ends > self.may_move)
        return calls if np.ndim(start) else float(calls[0])

    def after(self, history: np.ndarray) -> "Rhythm":
        """For the time after a history, given its times: if they are in UTC, with `may_move` set."""
        if self.timezone != "UTC":
            return self
        changes = np.sort(np.concatenate([_clock_change_slots(zone)[0] for zone in LARGEST_ZONES])) - DAY // 2
        later = changes[changes > history[len(history) // 2]]
        return replace(self, may_move=int(later[0]) if len(later) else 0)

    @cached_property
    def _corrections(self) -> dict[str, np.ndarray]:
        """For each bound, the times and values of the polyline that clock changes add to `cumulative`."""
        corrections = {}
        for bound, (starts, extra) in _clock_changes(self.timezone).items():
            gained = extra * self.rates[_slot_of_week(starts)]
            after = np.cumsum(gained)
            times = np.c_[starts, starts + SLOT - 1].ravel()
            corrections[bound] = np.array([times, np.c_[after - gained, after].ravel()])
        return corrections


@dataclass(frozen=True)
class Levels:
    """The Kalman filter's state at the start of each hour that has a call, from earlier hours only."""

    hours: np.ndarray
    states: np.ndarray  # a row an hour

    @classmethod
    def of(cls, time: np.ndarray, rhythm: Rhythm, state: np.ndarray, history: bool = False) -> "Levels":
        """Run the filter over sorted call times, starting from `state`."""
        firsts, counts = runs(time // HOUR)
        hours = time[firsts] // HOUR * HOUR
        # Empty hours are merged into the hour before. An hour that touches an outage is missing data (NaN).
        expected = np.diff(rhythm.cumulative(hours), append=np.inf)
        waits = np.flatnonzero(np.diff(time) > PAUSE)
        pauses = waits[rhythm.between(time[waits], time[waits + 1]) > PAUSE_CALLS]
        expected[np.searchsorted(firsts, np.r_[pauses, pauses + 1], side="right") - 1] = np.nan
        longest_hold = HISTORY_HOURS if history else np.inf
        return cls(hours, _filter(state, hours // HOUR, counts, expected, float(longest_hold)))

    def at(self, time: np.ndarray, name: str = "level") -> np.ndarray:
        """One entry of the state at each of the ordered times."""
        edges = np.searchsorted(time, self.hours[:-1] + HOUR)
        return np.repeat(self.states[:, STATE.index(name)], np.diff(edges, prepend=0, append=len(time)))

    def state_at(self, moment: int) -> np.ndarray:
        return self.states[np.searchsorted(self.hours, moment // HOUR * HOUR)].copy()


@compiled()
def _filter(
    state: np.ndarray, hours: np.ndarray, counts: np.ndarray, usual: np.ndarray, longest_hold: float
) -> np.ndarray:
    """A local-level Kalman filter that does not learn from surges. It returns the state before each hour.

    While a one-sided CUSUM of the residuals is above zero, updates are held back. Once it returns to zero
    they are applied together. If it gave an alarm, they can move the level only a little, and only up.
    """
    states = np.empty((len(hours), len(state)))
    hour, level, variance, highest, residual, cusum, alarm, held, observed, expected = state
    for row in range(len(hours)):
        if hours[row] < state[0]:  # the state is already past this hour
            states[row] = state
            continue
        # Predict.
        passed, hour = hours[row] - hour, float(hours[row])
        variance = min(variance + PROCESS_VARIANCE * passed, PRIOR_VARIANCE)
        highest += (level - highest) * min(passed / HIGHEST_HOURS, 1)
        highest *= YEARLY_GROWTH ** (max(passed - 1, 0) / (365 * 24))  # calls may have grown unseen, in a gap
        residual *= math.exp(-passed / RESIDUAL_HOURS)
        hour += math.isnan(usual[row])  # so that a filter that resumes here skips an incomplete hour too
        states[row] = hour, level, variance, highest, residual, cusum, alarm, held, observed, expected
        if not math.isfinite(usual[row]):
            continue

        # Measure the excess over the prediction. A very low count is clipped, as an outlier.
        mean = level * usual[row] + 1e-9
        noise = math.sqrt(mean + (variance + OBSERVATION_VARIANCE / 2) * mean**2)
        excess = max(counts[row] - mean, -2.5 * noise)
        # An exponentially weighted average, in which hours of few calls weigh less.
        residual += 1.5 * min(excess, 2.5 * noise) / (mean + 10) / RESIDUAL_HOURS
        residual = min(max(residual, -LARGEST_RESIDUAL), LARGEST_RESIDUAL)
        cusum = min(max(cusum + excess / noise - 0.5, 0), CUSUM_LIMIT)
        if residual == -LARGEST_RESIDUAL:  # a large fall gives an alarm too, as the feed may be failing
            cusum = CUSUM_LIMIT
        alarm = max(alarm, cusum // CUSUM_LIMIT)
        held, observed, expected = held + 1, observed + mean + excess, expected + usual[row] + 1e-9

        # Update once the held hours are over, or have lasted long enough.
        is_growth = observed < GROWTH * highest * expected
        if held >= (GROWTH_HOURS if is_growth else longest_hold):
            variance = PRIOR_VARIANCE
        elif cusum:
            continue
        elif alarm:  # a rise that has passed was an event, or else growth, so it counts for a little
            observed = min(max(observed, level * expected), PASSING * level * expected)
        gain = variance / (variance + 1 / (level * expected) + OBSERVATION_VARIANCE / held)
        level += gain * (observed / expected - level)
        variance *= 1 - gain
        if variance < SETTLED_VARIANCE:
            highest = max(highest, level)
        cusum = alarm = held = observed = expected = 0.0
    return states


@dataclass(frozen=True)
class SlotCounts:
    """A history's counts by (day, slot), with outages and surges marked. Days in a `BREAK` are left out."""

    starts: np.ndarray
    counts: np.ndarray
    covered: np.ndarray  # the feed was running
    calm: np.ndarray  # the feed was running, and there was no surge
    slot_of_call: np.ndarray  # each call's index in the flattened tables
    timezone: str | None
    step_size: float  # one of STEP_SIZES

    @classmethod
    def of(cls, time: np.ndarray, timezone: str | None, left_out: np.ndarray) -> "SlotCounts":
        """A robust fit: fit the baseline, mark outages and surges against it, and refit without them.

        `left_out` are the periods, as rows of start and end, whose calls were taken out of the history.
        """
        days = time[runs(time // DAY)[0]] // DAY * DAY
        after = np.where(np.diff(days) > BREAK, days[:-1] + DAY, days[1:])  # a centre may close for a day
        days = np.concatenate([*map(np.arange, days, after, repeat(DAY)), days[-1:]])
        starts = days[:, None] + np.arange(SLOTS_A_DAY) * SLOT
        flat = starts.ravel()
        counts = np.diff(np.searchsorted(time, flat), append=len(time))
        slot_of_call = np.repeat(np.arange(len(flat)), counts)
        # Between the last call before a break and the first after it, nothing was recorded.
        inside = _outside_gaps(np.flatnonzero(np.diff(time) > BREAK), slot_of_call, len(flat))
        inside[: slot_of_call[0]] = inside[slot_of_call[-1] + 1 :] = False
        inside &= ~within(flat, left_out - np.array([SLOT - 1, 1]))
        covered, calm, step_size = inside, inside, 0.0
        for _ in range(3):
            if not counts[calm].any():
                break
            rates, step_size = _best_rates(flat[calm], counts[calm])
            rhythm = Rhythm(rates, timezone)
            level = Levels.of(time, rhythm, level_state(time[0]), history=True).at(flat)
            expected = level * rhythm.between(flat, flat + SLOT)
            missed = np.diff(rhythm.cumulative(time)) * np.minimum(level[slot_of_call[1:]], 1)
            gaps = np.flatnonzero(missed > silence_limit(missed))
            covered = inside & _outside_gaps(gaps, slot_of_call, len(flat)) & (expected > 0)
            # A fit with steps smooths an opening hour down and follows a surge up. So expect at least the
            # slot's lowest count in any week, and little more than in the busiest slots.
            if step_size:
                running = pd.Series(np.where(covered, counts, np.inf))
                weekly = running.groupby(_slot_of_week(flat)).transform("min")
                busy, busiest = np.quantile(expected, [0.75, 0.95])
                expected = np.clip(expected, np.minimum(weekly.to_numpy(), busy), 1.5 * busiest)
            calm = covered & ~_surges(counts, expected, covered)
        counts, covered, calm = (each.reshape(starts.shape) for each in (counts, covered, calm))
        return cls(starts, counts, covered, calm, slot_of_call, timezone, step_size)

    def rhythm(self, without: np.ndarray | bool = False) -> Rhythm:
        """The baseline fitted to the calm slots, leaving out the days that `without` marks."""
        used = self.calm & ~np.reshape(without, (-1, 1))
        return Rhythm(_fit_rates(self.starts[used], self.counts[used], self.step_size)[0], self.timezone)


def silence_limit(missed: np.ndarray) -> float:
    """The expected calls from which a silence is an outage. Coarse timestamps make long silences normal."""
    return max(GAP_CALLS, 2 * float(np.quantile(missed[missed > 0], 0.99)))


def moving_sum(values: np.ndarray, width: int) -> np.ndarray:
    """Centred sums over `width` slots."""
    return np.convolve(values.ravel(), np.ones(width), "same")


def _surges(counts: np.ndarray, expected: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """The slots of any window whose count is four robust standard deviations above the expected."""
    surge = np.zeros(len(counts), bool)
    for width in SURGE_SLOTS if covered.any() else ():
        seen, mean = moving_sum(counts * covered, width), moving_sum(expected * covered, width)
        z = (seen - mean - 1) / np.sqrt(mean + (0.1 * mean) ** 2 + 1e-9)
        scale = np.quantile(np.abs(z[covered & (mean >= np.median(mean[covered]))]), 0.68)
        surge |= moving_sum(z > 4 * max(scale, 1), width) > 0
    return surge


def _outside_gaps(gaps: np.ndarray, slot_of_call: np.ndarray, slots: int) -> np.ndarray:
    """The slots that no gap touches. `gaps` are the indices of the calls before them."""
    return ~within(np.arange(slots), np.c_[slot_of_call[gaps], slot_of_call[gaps + 1]])


def _best_rates(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, float]:
    """The rates and their step size: the smallest that the marginal likelihood does not clearly reject."""
    rates, evidence, step_size = np.empty(0), -np.inf, 0.0
    for larger in STEP_SIZES:
        fit, likelihood = _fit_rates(starts, counts, larger)
        if likelihood < evidence + LOG_BAYES_FACTOR:
            break
        rates, evidence, step_size = fit, likelihood, larger
    return rates, step_size


def _fit_rates(starts: np.ndarray, counts: np.ndarray, step_size: float) -> tuple[np.ndarray, float]:
    """Poisson regression with a Gaussian process on the log rate, and its log marginal likelihood.

    Two weeks of history give one smooth daily curve, and a year gives each weekday its own.
    """
    slots, mean = _slot_of_week(starts), counts.mean()
    weight = 1 / (1 + OBSERVATION_VARIANCE / 2 * mean)  # quasi-Poisson: large counts are overdispersed
    seen, exposed = (weight * np.bincount(slots, each, SLOTS) for each in (counts, None))
    precision, log_determinant = _prior(step_size)
    offset = np.log((seen + 1) / (exposed * mean + 1))
    for _ in range(4):  # Newton's method
        fitted = exposed * mean * np.exp(offset)
        factor = cho_factor(precision + np.diag(fitted), check_finite=False)
        offset = cho_solve(factor, fitted * offset + seen - fitted, check_finite=False)
    fit = seen @ offset - exposed @ (mean * np.exp(offset)) - offset @ precision @ offset / 2
    return mean * np.exp(offset), fit + log_determinant / 2 - np.log(np.diag(factor[0])).sum()


@cache
def _prior(step_size: float) -> tuple[np.ndarray, float]:
    """The Gaussian process's precision matrix and its log determinant, from a sum of periodic kernels."""
    hour = np.arange(SLOTS) * SLOT / HOUR
    apart = hour[:, None] - hour

    def periodic(hours: float, period: float) -> np.ndarray:
        return np.exp(-0.5 * (period / np.pi * np.sin(np.pi * apart / period) / hours) ** 2)

    weekend = hour >= 5 * 24
    every_day = 0.6**2 * periodic(3, 24) + 0.08**2 * periodic(0.5, 24)
    kind_of_day = (weekend[:, None] == weekend) * (0.08**2 + 0.12**2 * periodic(2.5, 24))
    one_day = 0.05**2 * periodic(12, 168) + 0.04**2 * periodic(2, 168) + 0.02**2 * np.eye(SLOTS)
    steps = step_size**2 * np.exp(-np.abs(np.sin(np.pi * apart / 168)) * 168 / np.pi / 12)
    precision = np.linalg.inv(every_day + kind_of_day + one_day + steps)
    return precision, np.linalg.slogdet(precision)[1]


def _slot_of_week(time: np.ndarray) -> np.ndarray:
    return (time - MONDAY) // SLOT % SLOTS


@compiled()
def _cumulative(time: np.ndarray, rates: np.ndarray) -> np.ndarray:
    before, week, totals = np.cumsum(rates) - rates, rates.sum(), np.empty(len(time))
    for row in range(len(time)):
        slots = (time[row] - MONDAY) // SLOT
        weeks, slot, part = slots // SLOTS, slots % SLOTS, (time[row] - MONDAY - slots * SLOT) * (1 / SLOT)
        totals[row] = weeks * week + before[slot] + part * rates[slot]
    return totals


@cache
def _clock_changes(timezone: str | None) -> dict[str, np.ndarray]:
    """For each bound, the starts of the half hours that count twice (+1) or not at all (-1).

    Rises are judged against the most calls, and falls against the fewest, which also suit a live feed that
    is still in the first of two equal hours. An unknown zone may be any of the common ones.
    """
    known = is_place(timezone) or timezone == "UTC"
    zones = [timezone] if known else COMMON_ZONES
    changes = np.unique(np.hstack([_clock_change_slots(zone) for zone in zones]), axis=1)
    return {
        "fewest": changes[:, changes[1] < 0],
        "likely": changes if known else changes[:, :0],
        "most": changes if known else changes[:, changes[1] > 0],
    }


@cache
def _clock_change_slots(timezone: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The half hours that the zone's clock repeats (+1) or skips (-1), from 1990 to 2070."""
    days = pd.date_range("1990", "2070", freq="D", tz="UTC", unit="us")
    offsets = days.tz_convert(timezone).tz_localize(None).asi8 - days.asi8
    changes = days.asi8[:-1][np.diff(offsets) != 0]
    slots = np.unique(changes[:, None] + np.arange(-DAY, 2 * DAY, SLOT))
    wall = pd.DatetimeIndex(slots.view("datetime64[us]"))
    skipped = wall.tz_localize(timezone, ambiguous=np.ones(len(wall), bool), nonexistent="NaT").isna()
    odd = wall.tz_localize(timezone, ambiguous="NaT", nonexistent="NaT").isna()
    return slots[odd], np.where(skipped[odd], -1, 1)
