"""How many calls to expect: a rate for each half hour of the week, times a level that follows growth."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import cho_factor, cho_solve

from qlab._base.compiled import compiled
from qlab.monitor.feed import DAY, HOUR, US_A_MINUTE, WEEK, runs, within
from qlab.tables.times import is_place

SLOT = 30 * US_A_MINUTE
SLOTS_A_DAY = DAY // SLOT
SLOTS = WEEK // SLOT
MONDAY = 4 * DAY  # time zero fell on a Thursday
GAP_CALLS = 20  # a silence that should have held this many calls is a gap in the feed
PAUSE, PAUSE_CALLS = 20 * US_A_MINUTE, 10  # a silence past both of these leaves its hours incomplete
BREAK = 3 * DAY  # a longer silence is a break between two exports
# The size of sharp steps in the log rate: none for emergencies, large for a bank with opening hours.
WEEKDAY_SPREADS = (0.0, 0.15, 0.5, 1.5)
PLAIN_EVIDENCE = 20  # the gain in log likelihood that a wider spread must bring
SURGE_SLOTS = (1, 5, 17)  # a surge may last half an hour, or most of a day

# The level is a Kalman filter on hourly counts. Its variances are relative to the level.
UNKNOWN, HOURLY_CHANGE, HOURLY_NOISE = 0.2**2, 1e-5, 0.15**2
NEW_FEED = 0.125**2  # the variance at the start of a feed
GROWTH, GROWTH_HOURS = 1.3, 48  # a rise of up to this factor is growth, once it has lasted so long
HISTORY_HOURS = 96  # in a history, which the user vouches for, so is any rise that lasts this long
# After a fall, a return to the highest level that was known with this variance is no rise, for so long.
SURE, HIGHEST_HOURS = 0.06**2, 14 * 24
RISE_LIMIT = 4.0  # of the CUSUM that marks a rise
SWING_HOURS, LARGEST_SWING = 4, 0.3
# A state of the filter: the hour that it has reached, the level and its variance, the highest recent level,
# how far the last hours ran above the level, the CUSUM, and the hours that are held back while it is up.
STATE = ("hour", "level", "variance", "highest", "swing", "cusum", "alarmed", "hours", "observed", "expected")


def level_state(moment: int, level: float = 1.0, variance: float = UNKNOWN) -> np.ndarray:
    """For calls from `moment` on. They fill only a part of its hour, so learning starts with the next."""
    return np.array([moment // HOUR + 1, level, variance, max(level, 1), 0, 0, 0, 0, 0, 0], float)


def for_new_feed(state: np.ndarray) -> np.ndarray:
    """From the state at the history's last hour. Calls may have grown since, so it is less certain."""
    named = dict(zip(STATE, state, strict=True))
    named.update(hour=named["hour"] + 1, variance=max(named["variance"], NEW_FEED))
    return np.array(list(named.values()))


def rescaled(state: np.ndarray, factor: float) -> np.ndarray:
    """The state for a rhythm whose rates are so many times lower."""
    factors = {"level": factor, "highest": factor, "expected": 1 / factor}
    return state * [factors.get(name, 1) for name in STATE]


@dataclass(frozen=True)
class Rhythm:
    rates: np.ndarray  # calls in each half hour, from Monday 00:00
    timezone: str | None = None

    def until(self, time: np.ndarray) -> np.ndarray:
        """Calls expected up to each time, from an arbitrary origin: only differences have meaning."""
        weekly = _cumulative(time, self.rates)
        return weekly if self._clock_changes is None else weekly + np.interp(time, *self._clock_changes)

    def between(self, start: Any, end: Any) -> Any:
        """For two times, or two arrays of them."""
        calls = self.until(np.atleast_1d(end)) - self.until(np.atleast_1d(start))
        return calls if np.ndim(start) else float(calls[0])

    @cached_property
    def _clock_changes(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The hour that a wall clock repeats holds two hours of calls, and the one it skips holds none."""
        starts, extra = _odd_slots(self.timezone) if is_place(self.timezone) else np.empty((2, 0))
        if not len(starts):
            return None
        gained = extra * self.rates[_slot_of_week(starts)]
        after = np.cumsum(gained)
        return np.c_[starts, starts + SLOT - 1].ravel(), np.c_[after - gained, after].ravel()


@dataclass(frozen=True)
class Levels:
    """The level at the start of each clock hour that holds a call, known from earlier hours only."""

    hours: np.ndarray
    states: np.ndarray  # a row an hour

    @classmethod
    def of(cls, time: np.ndarray, rhythm: Rhythm, state: np.ndarray, history: bool = False) -> "Levels":
        """For ordered times, going on from `state`."""
        firsts, counts = runs(time // HOUR)
        hours = time[firsts] // HOUR * HOUR
        # An hour answers for the empty hours after it. One that a pause in the feed cuts short says nothing.
        expected = np.diff(rhythm.until(hours), append=np.inf)
        waits = np.flatnonzero(np.diff(time) > PAUSE)
        pauses = waits[rhythm.between(time[waits], time[waits + 1]) > PAUSE_CALLS]
        expected[np.searchsorted(firsts, np.r_[pauses, pauses + 1], side="right") - 1] = np.nan
        patience = HISTORY_HOURS if history else np.inf
        return cls(hours, _filter(state, hours // HOUR, counts, expected, float(patience)))

    def at(self, time: np.ndarray, name: str = "level") -> np.ndarray:
        """One entry of the state at each of the ordered times."""
        edges = np.searchsorted(time, self.hours[:-1] + HOUR)
        return np.repeat(self.states[:, STATE.index(name)], np.diff(edges, prepend=0, append=len(time)))

    def state_at(self, moment: int) -> np.ndarray:
        return self.states[np.searchsorted(self.hours, moment // HOUR * HOUR)].copy()


@compiled()
def _filter(
    state: np.ndarray, hours: np.ndarray, counts: np.ndarray, usual: np.ndarray, patience: float
) -> np.ndarray:
    """Hours above the level are held back while a CUSUM is up, and teach nothing if they were a surge."""
    states = np.empty((len(hours), len(state)))
    hour, level, variance, highest, swing, cusum, alarmed, held, observed, expected = state
    for row in range(len(hours)):
        if hours[row] < state[0]:  # the state is already past this hour
            states[row] = state
            continue
        passed, hour = hours[row] - hour, float(hours[row])
        variance = min(variance + HOURLY_CHANGE * passed, UNKNOWN)
        highest += (level - highest) * min(passed / HIGHEST_HOURS, 1)
        swing *= math.exp(-passed / SWING_HOURS)
        hour += math.isnan(usual[row])  # so that a filter that resumes here skips an incomplete hour too
        states[row] = hour, level, variance, highest, swing, cusum, alarmed, held, observed, expected
        if not math.isfinite(usual[row]):
            continue

        mean = level * usual[row] + 1e-9
        noise = math.sqrt(mean + (variance + HOURLY_NOISE / 2) * mean**2)
        excess = max(counts[row] - mean, -2.5 * noise)
        # The swing is a moving average of the relative excess. Hours of few calls count less in it.
        swing += 1.5 * min(excess, 2.5 * noise) / (mean + 10) / SWING_HOURS
        swing = min(max(swing, -LARGEST_SWING), LARGEST_SWING)
        cusum = min(max(cusum + excess / noise - 0.5, 0), RISE_LIMIT)
        if swing == -LARGEST_SWING:  # a feed that has lost its calls is held back as well
            cusum = RISE_LIMIT
        alarmed = max(alarmed, cusum == RISE_LIMIT)
        held, observed, expected = held + 1, observed + mean + excess, expected + usual[row] + 1e-9

        # The held hours are learnt from if they ended without an alarm, were a mild rise, or have lasted.
        growth = observed < GROWTH * highest * expected
        lasting = held >= patience or (held >= GROWTH_HOURS and growth)
        harmless = not alarmed or (growth and observed > level * expected)
        if lasting or (harmless and not cusum):
            variance = UNKNOWN if lasting else variance
            gain = variance / (variance + 1 / (level * expected) + HOURLY_NOISE / held)
            level, variance = level + gain * (observed / expected - level), (1 - gain) * variance
            highest = max(highest, level) if variance < SURE else highest
        if lasting or not cusum:
            cusum = alarmed = held = observed = expected = 0.0
    return states


@dataclass(frozen=True)
class Survey:
    """The half hours of a history, as tables of (day, half hour). Breaks between exports take no rows."""

    starts: np.ndarray
    counts: np.ndarray
    covered: np.ndarray  # the feed was running
    calm: np.ndarray  # covered, and no surge
    cell: np.ndarray  # of each call, in the flattened tables
    timezone: str | None
    spread: float  # one of WEEKDAY_SPREADS

    @classmethod
    def of(cls, time: np.ndarray, timezone: str | None) -> "Survey":
        """Gaps and surges show against a rhythm that is learnt without them, so the two alternate."""
        days = time[runs(time // DAY)[0]] // DAY * DAY
        after = np.where(np.diff(days) > BREAK, days[:-1] + DAY, days[1:])  # a centre may close for a day
        days = np.concatenate([*map(np.arange, days, after, repeat(DAY)), days[-1:]])
        starts = days[:, None] + np.arange(SLOTS_A_DAY) * SLOT
        flat = starts.ravel()
        counts = np.diff(np.searchsorted(time, flat), append=len(time))
        cell = np.repeat(np.arange(len(flat)), counts)
        # Between the last call before a break and the first after it, nothing was recorded.
        inside = _without(np.flatnonzero(np.diff(time) > BREAK), cell, len(flat))
        inside[: cell[0]] = inside[cell[-1] + 1 :] = False
        covered, calm, spread = inside, inside, 0.0
        for _ in range(3):
            if not counts[calm].any():
                break
            rates, spread = _best_rates(flat[calm], counts[calm])
            rhythm = Rhythm(rates, timezone)
            level = Levels.of(time, rhythm, level_state(time[0]), history=True).at(flat)
            expected = level * rhythm.between(flat, flat + SLOT)
            missed = np.diff(rhythm.until(time)) * np.minimum(level[cell[1:]], 1)
            gaps = np.flatnonzero(missed > longest_silence(missed))
            covered = inside & _without(gaps, cell, len(flat)) & (expected > 0)
            if spread:  # such a fit blurs an opening hour, which comes every week, and follows a surge
                running = pd.Series(np.where(covered, counts, np.inf))
                weekly = running.groupby(_slot_of_week(flat)).transform("min")
                busy, busiest = np.quantile(expected, [0.75, 0.95])
                expected = np.clip(expected, np.minimum(weekly.to_numpy(), busy), 1.5 * busiest)
            calm = covered & ~_surges(counts, expected, covered)
        counts, covered, calm = (each.reshape(starts.shape) for each in (counts, covered, calm))
        return cls(starts, counts, covered, calm, cell, timezone, spread)

    def rhythm(self, without: np.ndarray | bool = False) -> Rhythm:
        """Learnt from the calm half hours, without the marked days."""
        used = self.calm & ~np.reshape(without, (-1, 1))
        return Rhythm(_fit_rates(self.starts[used], self.counts[used], self.spread)[0], self.timezone)


def longest_silence(missed: np.ndarray) -> float:
    """Of the expected calls between one call and the next. A coarse clock makes long silences ordinary."""
    return max(GAP_CALLS, 2 * float(np.quantile(missed[missed > 0], 0.99)))


def around(values: np.ndarray, width: int) -> np.ndarray:
    """Sums over `width` neighbouring half hours."""
    return np.convolve(values.ravel(), np.ones(width), "same")


def _surges(counts: np.ndarray, expected: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """The half hours of stretches that lie four robust standard deviations above the expected."""
    surge = np.zeros(len(counts), bool)
    for width in SURGE_SLOTS if covered.any() else ():
        seen, mean = around(counts * covered, width), around(expected * covered, width)
        z = (seen - mean - 1) / np.sqrt(mean + (0.1 * mean) ** 2 + 1e-9)
        spread = np.quantile(np.abs(z[covered & (mean >= np.median(mean[covered]))]), 0.68)
        surge |= around(z > 4 * max(spread, 1), width) > 0
    return surge


def _without(gaps: np.ndarray, cell: np.ndarray, cells: int) -> np.ndarray:
    """The half hours that no gap touches. A gap is given by the call before it."""
    return ~within(np.arange(cells), np.c_[cell[gaps], cell[gaps + 1]])


def _best_rates(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, float]:
    """With the least spread between weekdays that the counts do not plainly reject, and that spread."""
    rates, evidence, spread = np.empty(0), -np.inf, 0.0
    for wider in WEEKDAY_SPREADS:
        fit, likelihood = _fit_rates(starts, counts, wider)
        if likelihood < evidence + PLAIN_EVIDENCE:
            break
        rates, evidence, spread = fit, likelihood, wider
    return rates, spread


def _fit_rates(starts: np.ndarray, counts: np.ndarray, spread: float) -> tuple[np.ndarray, float]:
    """Poisson regression with a Gaussian process on the log rate, and its log marginal likelihood.

    Two weeks of history give one smooth daily curve, and a year gives each weekday its own.
    """
    slots, mean = _slot_of_week(starts), counts.mean()
    weight = 1 / (1 + HOURLY_NOISE / 2 * mean)  # large counts vary more than Poisson's law says
    seen, exposed = (weight * np.bincount(slots, each, SLOTS) for each in (counts, None))
    precision, log_determinant = _prior(spread)
    offset = np.log((seen + 1) / (exposed * mean + 1))
    for _ in range(4):  # Newton's method
        fitted = exposed * mean * np.exp(offset)
        factor = cho_factor(precision + np.diag(fitted), check_finite=False)
        offset = cho_solve(factor, fitted * offset + seen - fitted, check_finite=False)
    fit = seen @ offset - exposed @ (mean * np.exp(offset)) - offset @ precision @ offset / 2
    return mean * np.exp(offset), fit + log_determinant / 2 - np.log(np.diag(factor[0])).sum()


@cache
def _prior(spread: float) -> tuple[np.ndarray, float]:
    """The precision matrix of the log rates, and its log determinant."""
    hour = np.arange(SLOTS) * SLOT / HOUR
    apart = hour[:, None] - hour

    def near(hours: float, period: float) -> np.ndarray:
        return np.exp(-0.5 * (period / np.pi * np.sin(np.pi * apart / period) / hours) ** 2)

    weekend = hour >= 5 * 24
    every_day = 0.6**2 * near(3, 24) + 0.08**2 * near(0.5, 24)
    kind_of_day = (weekend[:, None] == weekend) * (0.08**2 + 0.12**2 * near(2.5, 24))
    one_day = 0.05**2 * near(12, 168) + 0.04**2 * near(2, 168) + 0.02**2 * np.eye(SLOTS)
    steps = spread**2 * np.exp(-np.abs(np.sin(np.pi * apart / 168)) * 168 / np.pi / 12)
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
def _odd_slots(timezone: str) -> tuple[np.ndarray, np.ndarray]:
    """The half hours that the zone's clock repeats (+1) or skips (-1), from 1990 to 2070."""
    days = pd.date_range("1990", "2070", freq="D", tz="UTC", unit="us")
    offsets = days.tz_convert(timezone).tz_localize(None).asi8 - days.asi8
    changes = days.asi8[:-1][np.diff(offsets) != 0]
    slots = np.unique(changes[:, None] + np.arange(-DAY, 2 * DAY, SLOT))
    wall = pd.DatetimeIndex(slots.view("datetime64[us]"))
    skipped = wall.tz_localize(timezone, ambiguous=np.ones(len(wall), bool), nonexistent="NaT").isna()
    odd = wall.tz_localize(timezone, ambiguous="NaT", nonexistent="NaT").isna()
    return slots[odd], np.where(skipped[odd], -1, 1)
