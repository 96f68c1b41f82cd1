"""The little that must be remembered between two batches of a feed."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from qlab.monitor.episodes import QUIET, Alert, Batch, absorb
from qlab.monitor.feed import DAY, HOUR, MINUTE, Feed
from qlab.monitor.level import Tally, levels
from qlab.monitor.model import LONGEST, Model
from qlab.monitor.signals import expected_volumes, score_all

PATIENCE = 3 * HOUR  # for late rows; it covers the hour that the clock repeats in autumn
STRAYS = 10  # fewer calls than this cannot move the clock on, so a mistyped year does not blind the monitor
KEPT_ALERTS = 1000
BLOCK = 2**15  # calls judged at once: their arrays stay in the processor's cache
COUNTERS = ("calls", "late", "too late", "sent again", "misdated", "no time", "no position")


@dataclass
class Stream:
    recent: Feed = field(default_factory=Feed.of)
    skipped: int = 0  # calls that came before `recent`
    against_leap: int = 0  # calls that went on from before a leap in the dates
    tally: Tally = field(default_factory=Tally.of)
    alerts: list[Alert] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTERS, 0))

    @property
    def open_alert(self) -> Alert | None:
        if self.alerts and self.recent.time[-1] - self.alerts[-1].last_fired <= QUIET:
            return self.alerts[-1]
        return None

    def take(self, model: Model, calls: Feed) -> list[Alert]:
        """Judge calls that are in order among themselves, and return the alerts that they raise."""
        calls = self._admit(model, calls)
        raised = []
        for start in range(0, len(calls), BLOCK):
            raised += self._judge(model, calls[start : start + BLOCK])
        return raised

    def _admit(self, model: Model, calls: Feed) -> Feed:
        self._question_leap(model, calls)
        if len(self.recent) >= STRAYS:
            too_late = int(np.searchsorted(calls.time, self.recent.time[-STRAYS] - PATIENCE))
            self.counts["too late"] += too_late
            calls = calls[too_late:]
        if not len(calls):
            return calls
        if len(self.recent):
            self._forget_after(int(calls.time[-1]) + DAY)
        if len(self.recent) and calls.time[0] < self.recent.time[-1]:
            again = _sent_again(calls, self.recent)
            calls = calls[~again]
            self.counts["sent again"] += int(again.sum())
            self.counts["late"] += int(np.searchsorted(calls.time, self.recent.time[-1]))
        elif not len(self.recent) and calls.time[0] >= model.last_calls.time[-1]:
            self.recent = model.last_calls
        self.counts["calls"] += len(calls)
        self.counts["no position"] += int(np.isnan(calls.lon).sum())
        return calls

    def _question_leap(self, model: Model, calls: Feed) -> None:
        """A leap was a wrong date if more calls go on from before it than have come after it."""
        sure = _surely_dated(model, self.recent.time)
        if not STRAYS <= sure < len(self.recent):
            self.against_leap = 0
            return
        clock = int(self.recent.time[sure - 1])
        going_on = calls[(calls.time >= clock - PATIENCE) & (calls.time < clock + DAY)]
        self.against_leap += int((~_sent_again(going_on, self.recent)).sum())
        if self.against_leap > len(self.recent) - sure:
            self._forget_after(clock + DAY)
            self.against_leap = 0

    def _forget_after(self, moment: int) -> None:
        kept = int(np.searchsorted(self.recent.time, moment))
        if misdated := len(self.recent) - kept:
            self.counts["misdated"] += misdated
            self.counts["calls"] -= misdated
            self.recent, self.tally = self.recent[:kept], self.tally.until(moment)
            self.alerts = [alert for alert in self.alerts if alert.raised < moment]

    def _judge(self, model: Model, calls: Feed) -> list[Alert]:
        current = self.alerts[-1] if self.alerts else None
        if current:  # late rows push the calls of the current alert along
            since = current.raised - model.signals[current.signal].minutes * MINUTE
            current.first_call += int(np.searchsorted(calls.time, since, side="right"))
            current.last_call += int(np.searchsorted(calls.time, current.last_fired))
        first = int(np.searchsorted(self.recent.time, calls.time[0], side="right"))
        feed, tally = self.recent.merged(calls), self.tally.plus(calls.time)
        batch = judge(model, feed, first, tally, self.skipped)
        raised = absorb(model, batch, current)

        sure = feed.time[: _surely_dated(model, feed.time)]
        self.recent = feed.after(sure[-STRAYS:][0] - PATIENCE - LONGEST - 1)
        self.skipped += len(feed) - len(self.recent)
        self.tally = tally.recent()
        self.alerts = (self.alerts + raised)[-KEPT_ALERTS:]
        return raised


def _surely_dated(model: Model, time: np.ndarray) -> int:
    """How many calls come before any leap of over a day that a usual day's calls have not yet followed."""
    start = max(len(time) - STRAYS - int(model.rhythm.rates.sum() / 7), 0)
    leaps = np.flatnonzero(np.diff(time[start:]) > DAY)
    return start + int(leaps[0]) + 1 if len(leaps) else len(time)


def _sent_again(calls: Feed, known: Feed) -> np.ndarray:
    """Rows of overlapping polls. Each known call answers for one row with its time and position."""

    def keys(feed: Feed) -> pd.MultiIndex:
        rows = pd.DataFrame({"time": feed.time, "lon": feed.lon, "lat": feed.lat})
        return pd.MultiIndex.from_frame(rows.assign(copy=rows.groupby(list(rows), dropna=False).cumcount()))

    return keys(calls).isin(keys(known))


def judge(model: Model, feed: Feed, first: int, tally: Tally, skipped: int = 0) -> Batch:
    time = feed.time[first:]
    level = levels(time, tally, model.rhythm, model.last_week)
    volumes = expected_volumes(model.rhythm, time, level)
    measures = [signal.measure(feed, first, volumes) for signal in model.signals]
    thresholds = np.array([[signal.threshold] for signal in model.signals])
    return Batch(
        feed, first, skipped, level, volumes, measures, score_all(model.signals, measures) > thresholds
    )
