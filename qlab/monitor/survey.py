"""Sort the half hours of a history into calm ones, surges and gaps, and learn the rhythm from the calm."""

from dataclasses import dataclass

import numpy as np

from qlab.monitor.feed import DAY
from qlab.monitor.level import HOURS, Tally, ceiling, levels, runs
from qlab.monitor.rhythm import GAP_CALLS, SLOT, SLOTS, SLOTS_A_DAY, Rhythm, fit_rates, slot_of_week

SURGE_SLOTS = (1, 5, 17)  # a surge may last half an hour, or most of a day
SURGE_DEVIATIONS = 4


@dataclass(frozen=True)
class Survey:
    """Tables of (day, half hour), for the days that hold a call, so that a stray date costs one row."""

    days: np.ndarray  # when each starts
    counts: np.ndarray
    covered: np.ndarray  # the feed was running
    calm: np.ndarray  # covered, and no surge
    cell: np.ndarray  # of each call, in the flattened tables
    timezone: str | None

    def rhythm(self, days: np.ndarray | bool = True) -> Rhythm:
        """Learnt from the calm half hours of the marked days."""
        used = self.calm & np.reshape(days, (-1, 1))
        slots = slot_of_week(self.days[:, None] + np.arange(SLOTS_A_DAY) * SLOT)
        return Rhythm(fit_rates(slots, self.counts * used, used), self.timezone)


def survey(time: np.ndarray, timezone: str | None) -> Survey:
    firsts, sizes = runs(time // DAY)
    days = time[firsts] // DAY * DAY
    starts = (days[:, None] + np.arange(SLOTS_A_DAY) * SLOT).ravel()
    cell = np.repeat(np.arange(len(days)) * SLOTS_A_DAY, sizes) + time % DAY // SLOT
    counts = np.bincount(cell, minlength=len(starts))
    inside = (starts >= time[0] // SLOT * SLOT) & (starts <= time[-1])
    tally = Tally.of().plus(time)

    def tables(covered: np.ndarray, calm: np.ndarray) -> Survey:
        shape = (len(days), SLOTS_A_DAY)
        return Survey(
            days, counts.reshape(shape), covered.reshape(shape), calm.reshape(shape), cell, timezone
        )

    found = tables(inside, inside)
    for _ in range(3):
        if not found.calm.any():
            break
        rhythm = found.rhythm()
        level = levels(starts, tally, rhythm, neutral_week(rhythm))
        expected = level * rhythm.between(starts, starts + SLOT)
        gaps = np.flatnonzero(np.diff(rhythm.until(time)) * np.minimum(level[cell[1:]], 1) > GAP_CALLS)
        edges = np.bincount(cell[gaps], minlength=len(starts) + 1)
        edges -= np.bincount(cell[gaps + 1] + 1, minlength=len(starts) + 1)
        covered = inside & (np.cumsum(edges)[:-1] == 0) & (expected > 0)
        surge = np.zeros(len(starts), bool)
        for width in SURGE_SLOTS:
            high = around(counts, width) > ceiling(around(expected, width), SURGE_DEVIATIONS)
            surge |= around(high, width) > 0
        found = tables(covered, covered & ~surge)
    return found


def around(values: np.ndarray, width: int) -> np.ndarray:
    """Sums over `width` neighbouring half hours."""
    return np.convolve(values.ravel(), np.ones(width), "same")


def neutral_week(rhythm: Rhythm) -> np.ndarray:
    """Hours of observed and expected calls that agree, to stand before the start of the history."""
    return np.full((HOURS, 2), rhythm.rates.mean() * SLOTS / HOURS)
