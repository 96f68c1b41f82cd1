"""How many calls to expect: a rate for each half hour of the week."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pandas as pd

from qlab.monitor.feed import DAY, HOUR, MINUTE, WEEK

SLOT = 30 * MINUTE
SLOTS_A_DAY = DAY // SLOT
SLOTS = WEEK // SLOT
MONDAY = 4 * DAY  # time zero fell on a Thursday
GAP_CALLS = 15  # a silence that should have held this many calls is a gap in the feed


@dataclass(frozen=True)
class Rhythm:
    rates: np.ndarray  # calls in each half hour, from Monday 00:00
    timezone: str | None = None

    def until(self, time: np.ndarray) -> np.ndarray:
        """Calls expected up to each time, from an arbitrary origin: only differences have meaning."""
        if self._clock_changes is None:
            return self._weekly(time)
        return self._weekly(time) + np.interp(time, *self._clock_changes)

    def between(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return self.until(end) - self.until(start)

    def _weekly(self, time: np.ndarray) -> np.ndarray:
        slots = (time - MONDAY) // SLOT
        weeks = slots // SLOTS
        slot = slots - weeks * SLOTS
        part = (time - MONDAY - slots * SLOT) / SLOT
        return weeks * self._totals[-1] + self._totals[slot] + part * self.rates[slot]

    @cached_property
    def _totals(self) -> np.ndarray:
        return np.r_[0, np.cumsum(self.rates)]

    @cached_property
    def _clock_changes(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The hour that a wall clock repeats holds two hours of calls, and the one it skips holds none."""
        if self.timezone is None:
            return None
        starts, extra = _odd_slots(self.timezone)
        if not len(starts):
            return None
        gained = extra * (self._weekly(starts + SLOT) - self._weekly(starts))
        after = np.cumsum(gained)
        return np.c_[starts, starts + SLOT - 1].ravel(), np.c_[after - gained, after].ravel()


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


def slot_of_week(time: np.ndarray) -> np.ndarray:
    return (time - MONDAY) // SLOT % SLOTS


def fit_rates(slots: np.ndarray, counts: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    """Poisson regression of counts on their half hour of the week, with a Gaussian process on the log rate.

    Two weeks of history give one smooth daily curve, and a year gives each weekday its own.
    """
    seen, exposed = (np.bincount(slots.ravel(), each.ravel(), SLOTS) for each in (counts, exposure))
    mean = seen.sum() / exposed.sum()
    offset = np.log((seen + 1) / (exposed * mean + 1))
    for _ in range(4):
        fitted = exposed * mean * np.exp(offset)
        offset = np.linalg.solve(_prior_precision() + np.diag(fitted), fitted * offset + seen - fitted)
    return mean * np.exp(offset)


@cache
def _prior_precision() -> np.ndarray:
    hour = np.arange(SLOTS) * SLOT / HOUR
    apart = hour[:, None] - hour

    def near(hours: float, period: float) -> np.ndarray:
        return np.exp(-0.5 * (period / np.pi * np.sin(np.pi * apart / period) / hours) ** 2)

    weekend = hour >= 5 * 24
    every_day = 0.6**2 * near(3, 24) + 0.08**2 * near(0.5, 24)
    kind_of_day = (weekend[:, None] == weekend) * (0.08**2 + 0.12**2 * near(2.5, 24))
    one_day = 0.05**2 * near(12, 168) + 0.04**2 * near(2, 168) + 0.02**2 * np.eye(SLOTS)
    return np.linalg.inv(every_day + kind_of_day + one_day)
