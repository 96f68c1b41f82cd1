"""How busy the last week was against the weekly rhythm, so that seasons and growth raise no alerts."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qlab.monitor.feed import DAY, HOUR
from qlab.monitor.rhythm import GAP_CALLS, Rhythm

HOURS = 168  # a day's level comes from this many earlier hours that held calls
SURGE_DEVIATIONS = 2.5


@dataclass(frozen=True)
class Tally:
    """Calls in each clock hour that had any."""

    starts: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, starts: object = (), counts: object = ()) -> "Tally":
        return cls(np.array(starts, np.int64), np.array(counts, np.int64))

    def plus(self, time: np.ndarray) -> "Tally":
        """With the calls at these ordered times added."""
        firsts, counts = runs(time // HOUR)
        starts, hour = np.unique(np.r_[self.starts, time[firsts] // HOUR * HOUR], return_inverse=True)
        return Tally.of(starts, np.bincount(hour, np.r_[self.counts, counts]))

    def until(self, moment: int) -> "Tally":
        return Tally(self.starts[self.starts <= moment], self.counts[self.starts <= moment])

    def recent(self) -> "Tally":
        """All that the levels of today and yesterday need."""
        return Tally(self.starts[-HOURS - 72 :], self.counts[-HOURS - 72 :])

    def against(self, rhythm: Rhythm) -> np.ndarray:
        """Rows of observed and expected calls. An hour answers for the silence before it, unless a gap."""
        own = rhythm.between(self.starts, self.starts + HOUR)
        silence = np.r_[0, rhythm.between(self.starts[:-1] + HOUR, self.starts[1:])][: len(own)]
        return np.c_[self.counts, own + np.where(silence < GAP_CALLS, silence, 0)]


def levels(time: np.ndarray, tally: Tally, rhythm: Rhythm, last_week: np.ndarray) -> np.ndarray:
    """The level at each of the ordered times, from hours before its day. `last_week` precedes the tally."""
    firsts, counts = runs(time // DAY)
    hours = sliding_window_view(np.r_[last_week, tally.against(rhythm)], len(last_week), axis=0)
    weeks = hours[np.searchsorted(tally.starts, time[firsts] // DAY * DAY)]
    # Contiguous rows are summed in one order, so a level does not depend on how the feed was cut.
    return np.repeat(_calm_ratio(*np.ascontiguousarray(weeks.transpose(1, 0, 2))), counts)


def runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal values starts, and its length."""
    edges = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1], [True]]))
    return edges[:-1], np.diff(edges)


def ceiling(mean: np.ndarray, deviations: float) -> np.ndarray:
    """A count so many deviations above its mean, where the mean itself is good to a tenth."""
    return mean + deviations * np.sqrt(mean + (0.1 * mean) ** 2) + 1


def _calm_ratio(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Observed over expected in each row, without the hours of a surge, which must not become normal."""
    level = np.median(observed / np.maximum(expected, 1e-9), axis=1, keepdims=True)
    for _ in range(3):
        mean = level * expected
        calm = observed <= ceiling(mean, SURGE_DEVIATIONS)
        level = (observed * calm).sum(axis=1, keepdims=True) / (expected * calm).sum(axis=1, keepdims=True)
    return level[:, 0]
