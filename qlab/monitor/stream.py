"""From batches of calls to alerts, one for each episode, with the little that is kept between batches."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from qlab._base.workers import check_stop
from qlab.monitor.alerts import Alert, Batch, feed_alerts, surge_alerts
from qlab.monitor.baseline import Levels, level_state, rescaled
from qlab.monitor.feed import DAY, HOUR, US_A_MINUTE, Feed, watched
from qlab.monitor.model import Model
from qlab.monitor.signals import LONGEST

PATIENCE = 3 * HOUR  # for late rows; it covers the hour that the clock repeats in autumn
STRAYS = 10  # fewer calls than this cannot move the clock on, so a mistyped year does not blind the monitor
KEPT_CALLS, KEPT_ALERTS = 50, 1000
BLOCK = 2**15  # calls judged at once: their arrays stay in the processor's cache
COUNTERS = ("calls", "late", "too late", "sent again", "misdated", "no time", "no position")


@dataclass
class Stream:
    recent: Feed = field(default_factory=Feed.of)
    level: np.ndarray = field(default_factory=lambda: level_state(0))  # its state at the first of them
    skipped: int = 0  # calls that came before `recent`
    started: int = 0  # the time of its first call
    now: int = 0  # the latest that the caller gave
    watched: int = 0  # microseconds since then, without long gaps
    surges: int = 0  # alerts in that time
    polling: bool = True  # whether the last batch repeated rows
    before_jump: int = 0  # calls that are dated before a jump in the dates, and came after it
    alerts: list[Alert] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTERS, 0))

    def take(self, model: Model, calls: Feed, overlap: bool | None, now: int = 0) -> list[Alert]:
        """Judge calls that are in order among themselves, and return the alerts that they raise."""
        calls = self._admit(model, calls, overlap)
        self.started = self.started or (int(calls.time[0]) if len(calls) else now)
        raised = []
        for start in range(0, len(calls), BLOCK):
            check_stop()
            raised += self._judge(model, calls[start : start + BLOCK])
        if now:
            self.now, dated = now, self.dated(model)
            feed, level = (
                (Feed.of(dated), self.level) if len(dated) else (Feed.of([self.started]), level_state(0))
            )
            batch = Batch(feed, len(feed), Levels.of(feed.time, model.rhythm, level), np.empty(0))
            raised += self._keep(
                feed_alerts(model, batch, self.latest("feed"), self.skipped, self.started, now)
            )
        return sorted(raised, key=lambda alert: alert.raised)

    def change_model(self, old: Model, new: Model) -> None:
        """Levels are relative to a model's rhythm."""
        self.level = rescaled(self.level, old.rhythm.rates.sum() / new.rhythm.rates.sum())

    @property
    def clock(self) -> int:
        return int(self.recent.time.max(initial=self.now))

    def dated(self, model: Model) -> np.ndarray:
        """The times of the recent calls, up to any jump in the dates that is still in doubt."""
        return self.recent.time[: _surely_dated(model, self.recent.time)]

    def latest(self, kind: str) -> Alert | None:
        return next((alert for alert in reversed(self.alerts) if alert.kind == kind), None)

    def _admit(self, model: Model, calls: Feed, overlap: bool | None) -> Feed:
        """The rows that are new calls, and in time to be used."""
        self._question_jump(model, calls)
        if len(self.recent) >= STRAYS:
            too_late = int(np.searchsorted(calls.time, self.recent.time[-STRAYS] - PATIENCE))
            self.counts["too late"] += too_late
            calls = calls[too_late:]
        if not len(calls):
            return calls
        self._forget_after(int(calls.time[-1]) + DAY)
        if len(self.recent):
            again = self._sent_again(calls, overlap)
            calls = calls[~again] if again.any() else calls
            self.counts["sent again"] += int(again.sum())
            self.counts["late"] += int(np.searchsorted(calls.time, self.recent.time[-1]))
        else:
            self.recent, self.level = model.lead_in(calls.time[0])
        self.counts["calls"] += len(calls)
        self.counts["no position"] += int(np.isnan(calls.lon).sum())
        return calls

    def _sent_again(self, calls: Feed, overlap: bool | None) -> np.ndarray:
        """A row that equals a known call is that call again, unless the feed sends each row once.

        Where the caller has not said which, a row that no other call could pass for shows it: it has an id,
        or it is timed to the second and no call like it came within a minute. For other rows, the feed is
        taken to do what it did in the batch before.
        """
        equal = _matches(calls, self.recent) if overlap is not False else np.zeros(len(calls), bool)
        if overlap is None and equal.any() and not self.polling:
            call = calls[np.flatnonzero(equal)[-1:]]
            near = self.recent[np.abs(self.recent.time - call.time) <= US_A_MINUTE]
            alone = (near.details() == call.details()).sum() == 1 and call.time[0] % US_A_MINUTE
            equal &= (calls.id != 0) | bool(alone)
        self.polling = bool(equal.any())
        return equal

    def _question_jump(self, model: Model, calls: Feed) -> None:
        """After a jump in the dates, calls vote: if more still carry the old date, the new one was wrong."""
        sure = _surely_dated(model, self.recent.time)
        if not STRAYS <= sure < len(self.recent):
            self.before_jump = 0
            return
        clock = int(self.recent.time[sure - 1])
        old_date = calls[(calls.time >= clock - PATIENCE) & (calls.time < clock + DAY)]
        self.before_jump += int((~_matches(old_date, self.recent)).sum())
        if self.before_jump > len(self.recent) - sure:
            self._forget_after(clock + DAY)
            self.before_jump = 0

    def _forget_after(self, moment: int) -> None:
        kept = int(np.searchsorted(self.recent.time, moment))
        if misdated := len(self.recent) - kept:
            self.counts["misdated"] += misdated
            self.counts["calls"] -= misdated
            self.recent = self.recent[:kept]
            self.surges -= sum(alert.kind == "surge" and alert.raised >= moment for alert in self.alerts)
            self.alerts = [alert for alert in self.alerts if alert.raised < moment]

    def _judge(self, model: Model, calls: Feed) -> list[Alert]:
        current = self.latest("surge")
        if current:  # late rows push the calls of the current alert along
            current.first_call += int(np.searchsorted(calls.time, current.since, side="right"))
            current.last_call += int(np.searchsorted(calls.time, current.ended))
        first = int(np.searchsorted(self.recent.time, calls.time[0], side="right"))
        feed = self.recent.merged(calls)
        self.watched += watched(np.maximum(feed.time[max(len(self.recent) - 1, 0) :], self.started))
        batch = Batch.of(model, feed, first, self.level)
        raised = surge_alerts(model, batch, current, self.skipped)
        raised += feed_alerts(model, batch, self.latest("feed"), self.skipped, self.started)

        sure = feed.time[: _surely_dated(model, feed.time)]
        too_late = sure[-STRAYS:][0] - PATIENCE
        oldest = sure[max(np.searchsorted(sure, too_late) - KEPT_CALLS, 0)]
        self.recent = feed.since(min(too_late - LONGEST, oldest))
        self.level = batch.levels.state_at(self.recent.time[0])
        self.skipped += len(feed) - len(self.recent)
        return self._keep(raised)

    def _keep(self, raised: list[Alert]) -> list[Alert]:
        self.surges += sum(alert.kind == "surge" for alert in raised)
        self.alerts = sorted(self.alerts + raised, key=lambda alert: alert.raised)[-KEPT_ALERTS:]
        return raised


def _surely_dated(model: Model, time: np.ndarray) -> int:
    """How many calls come before any jump of over a day that a usual day's calls have not yet followed."""
    start = max(len(time) - STRAYS - int(model.rhythm.rates.sum() / 7), 0)
    jumps = np.flatnonzero(np.diff(time[start:]) > DAY)
    return start + int(jumps[0]) + 1 if len(jumps) else len(time)


def _matches(calls: Feed, known: Feed) -> np.ndarray:
    """The rows that equal a known call. Each known call answers for one row."""

    def keys(feed: Feed) -> pd.MultiIndex:
        rows = pd.DataFrame({"time": feed.time, "details": feed.details()})
        return pd.MultiIndex.from_frame(rows.assign(copy=rows.groupby(list(rows)).cumcount()))

    matches = np.isin(calls.time, known.time[np.searchsorted(known.time, calls.time[:1]).sum() :])
    if matches.any():
        matches[matches] = keys(calls[matches]).isin(keys(known[np.isin(known.time, calls.time)]))
    return matches
