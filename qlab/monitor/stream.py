"""From batches of calls to firings: which rows to use, and what the signals say at each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qlab._base.advice import InputError
from qlab._base.workers import blocks, check_stop
from qlab.monitor.baseline import BREAK, Levels, level_state
from qlab.monitor.episodes import NOWHERE, QUIET, SILENT_FEED, Alert, Episodes, Event, Firing
from qlab.monitor.feed import DAY, HOUR, STRAY_CALLS, US_A_MINUTE, WEEK, Feed, covered_time, within
from qlab.monitor.model import Model, has_equal_rows
from qlab.monitor.signals import LONGEST_SPAN, Signal, ThinFeed
from qlab.monitor.windows import log_likelihood_ratio
from qlab.tables.repeats import among
from qlab.tdos.region import middle, to_metres

MAX_LATENESS = 3 * HOUR  # of a row, after its call's end; this covers the hour that autumn repeats
STILL_THIN = 3  # the score, of the calls since a feed alert last fired, that prolongs it
CONTEXT = LONGEST_SPAN + 2 * HOUR  # before a call, that its scores depend on
BLOCK = 2**15  # calls scored at once: their arrays stay in the processor's cache
COUNTERS = ("calls", "late", "too late", "sent again", "misdated", "no time", "no position")


class Silence(NamedTuple):
    """A gap that should have held many calls."""

    time: int  # when that became so
    row: int  # of the call before it, in `Stream.recent`
    since: int
    until: int
    missed: float


@dataclass
class Stream:
    """The state of a feed between batches. Its size does not grow with the feed."""

    recent: Feed = field(default_factory=Feed.of)  # the calls that later ones are scored with
    level: np.ndarray = field(default_factory=lambda: level_state(0))  # the Kalman filter's, at their start
    skipped: int = 0  # calls that came before `recent`
    started: int = 0
    covered_time: int = 0  # microseconds since the start, without long gaps
    polling: bool = True  # whether the last batch repeated rows
    before_jump: int = 0  # calls that came after a jump in the dates, and are dated before it
    jump: tuple[int, int] = (0, 0)  # the last gap of over half a day
    behind: Feed = field(default_factory=Feed.of)  # rows that were too late, but may be on a corrected clock
    episodes: Episodes = field(default_factory=Episodes)
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTERS, 0))
    learnt_at: int = 0  # from when `Monitor.follow` counts the days to its next relearning
    archived: int = 0  # calls given to its archive
    checkpoint: dict[str, Any] = field(default_factory=dict)  # of `qlab watch`, saved in the same write

    def take(self, model: Model, calls: Feed, overlap: bool | None, now: int = 0) -> list[Event]:
        """Score a batch that is sorted by time, and return what has become of the alerts."""
        calls = self._admit(model, calls, overlap)
        newest = int(calls.time[-1]) if len(calls) else 0
        self.started = self.started or (int(calls.time[0]) if len(calls) else now)
        for block in blocks(len(calls), BLOCK):
            check_stop()
            self._score_block(model, calls[block])
        if now:
            self._wait_until(model, now)
        return self.episodes.events(max(newest, now))

    def withdraw(self, calls: Feed) -> None:
        """Take back recent calls that are about to come again in a revised form."""
        gone = among(self.recent.fingerprints(), calls.fingerprints())
        self.episodes.renumber(self.recent.time[gone], -1)
        self._remove(gone)

    def _remove(self, gone: np.ndarray) -> None:
        """Take these of the recent calls out, also from the counts. Some may be the history's."""
        for name, rows in (("calls", gone), ("no position", gone & np.isnan(self.recent.lon))):
            self.counts[name] = max(self.counts[name] - int(rows.sum()), 0)
        self.recent = self.recent[~gone]

    def summary(self) -> dict[str, Any]:
        """The counts of rows, the weeks that the feed has covered, and its rate of alerts."""
        weeks = self.covered_time / WEEK
        rate = self.episodes.budgeted / weeks if weeks else np.nan
        return {"counts": dict(self.counts), "weeks": weeks, "alerts_per_week": rate}

    def trusted_times(self, model: Model) -> np.ndarray:
        """The recent times, without those after a jump of over a day, which may be a mistyped date."""
        time = self.recent.time
        start = max(len(time) - _calls_to_believe(model), 0)
        jumps = np.flatnonzero(np.diff(time[start:]) > DAY)
        return time[: start + jumps[0] + 1] if len(jumps) else time

    def calls_until_trusted(self, model: Model) -> int:
        """How many more calls must follow the last jump, if that is still in doubt."""
        doubted = len(self.recent) - len(self.trusted_times(model))
        return _calls_to_believe(model) - doubted if doubted else 0

    def _admit(self, model: Model, calls: Feed, overlap: bool | None) -> Feed:
        """Drop and count the rows that come too late or repeat known calls, and return the rest."""
        if overlap is None and len(calls) and not calls.id.any():
            is_first = not self.counts["calls"]
            if model.equal_rows or (is_first and has_equal_rows(calls, first_batch=True)):
                raise InputError(
                    "Different calls of this log can have equal rows, so a row that is sent again looks like "
                    "a new call. Give each call an id, or say whether a batch may repeat earlier rows.",
                    {"overlap": True},
                    {"overlap": False},
                )
        self._undo_wrong_date(model, calls)
        if len(self.recent) >= STRAY_CALLS and len(calls):
            calls = self._in_time(calls, overlap)
        if not len(calls):
            return calls
        self._forget_after(int(calls.time[-1]) + DAY)
        if not len(self.recent):
            self.recent, self.level = model.warm_up(calls.time[0])
        else:
            again = self._sent_again(calls, overlap)
            calls = calls[~again]
            self.counts["sent again"] += int(again.sum())
            self.counts["late"] += int(np.searchsorted(calls.time, self.recent.time[-1]))
        self.counts["calls"] += len(calls)
        self.counts["no position"] += int(np.isnan(calls.lon).sum())
        return calls

    def _in_time(self, calls: Feed, overlap: bool | None) -> Feed:
        """Without the rows that are too late, unless enough of them show that the clock was put back.

        Only a row that is known to be new shows that: one that falls among the recent calls and is none of
        them, or one that falls into the last jump.
        """
        horizon = self.recent.time[-STRAY_CALLS] - MAX_LATENESS
        clock_goes_on = calls.time[-1] >= self.recent.time[-1]
        if clock_goes_on and len(self.behind):
            self.behind = Feed.of()
        if calls.time[0] >= horizon:
            return calls
        forgotten = calls.time < horizon - CONTEXT
        too_late = forgotten | (calls.ends() < horizon)
        in_jump = (self.jump[0] < calls.time) & (calls.time < self.jump[1])
        new = calls[too_late & (in_jump | ~forgotten) & ~self._known(calls)]
        if overlap is not False:
            new = new[~among(new.fingerprints(), self.behind.fingerprints())]
        self.behind, calls = self.behind.merged(new), calls[~too_late]
        self.counts["too late"] += int(too_late.sum())
        if len(self.behind) < STRAY_CALLS:
            return calls
        behind, self.behind = self.behind, Feed.of()
        self.counts["too late"] -= len(behind)
        if not clock_goes_on or behind.time[0] < horizon - CONTEXT:  # else they are merely late
            self._forget_after(int(behind.time[0]))
            self.started = int(behind.time[0])  # the gap that those calls leave is no silence
        return behind.merged(calls)

    def _sent_again(self, calls: Feed, overlap: bool | None) -> np.ndarray:
        """Which rows are duplicates of known calls.

        A row equal to a known call is a duplicate if batches overlap, and a new call if they do not. Unless
        `overlap` says which, it is a duplicate if the last batch had duplicates, if it has an id, or if it
        is timed to the second and no similar call came within a minute.
        """
        in_first_minute = self.started % US_A_MINUTE == 0 and (calls.time == self.started).all()
        if overlap is None and in_first_minute and not calls.id.any():
            return np.zeros(len(calls), bool)  # there is no batch to go by, and a flood must not be lost
        equal = np.zeros(len(calls), bool) if overlap is False else self._known(calls)
        if overlap is None and equal.any() and not self.polling:
            call = calls[equal][-1:]
            near = self.recent[np.abs(self.recent.time - call.time) <= US_A_MINUTE]
            alike = near.fingerprints(timed=False) == call.fingerprints(timed=False)
            equal &= (calls.id != 0) | (alike.sum() == 1 and call.time[0] % US_A_MINUTE > 0)
        self.polling = bool(equal.any())
        return equal

    def _known(self, calls: Feed) -> np.ndarray:
        """The rows that equal a recent call."""
        if not len(calls) or calls.time[0] > self.recent.time[-1]:
            return np.zeros(len(calls), bool)
        return among(calls.fingerprints(), self.recent.since(calls.time[0]).fingerprints())

    def _undo_wrong_date(self, model: Model, calls: Feed) -> None:
        """A jump in the dates was an error if the old date goes on and gets more calls. Then undo it."""
        trusted = self.trusted_times(model)
        if not STRAY_CALLS <= len(trusted) < len(self.recent):
            self.before_jump = 0
            return
        old_date = calls[(calls.time >= trusted[-1] - MAX_LATENESS) & (calls.time < trusted[-1] + DAY)]
        self.before_jump += int((~self._known(old_date)).sum())
        if self.before_jump > len(self.recent) - len(trusted):
            self._forget_after(trusted[-1] + DAY)
            self.before_jump = 0

    def _forget_after(self, moment: int) -> None:
        """Take back the calls from `moment` on, as misdated."""
        if (misdated := self.recent.time >= moment).any():
            self.counts["misdated"] += int(misdated.sum())
            self._remove(misdated)
            self.started, self.learnt_at = min(self.started, moment), min(self.learnt_at, moment + 28 * DAY)
            self.episodes.take_back(moment)

    def _score_block(self, model: Model, calls: Feed) -> None:
        first = self._merge(calls)
        feed = self.recent
        levels = Levels.of(feed.time, model.rhythm, self.level)
        strengths = model.strengths(feed, first, levels, self.started)
        rises = [
            *self._firings(model, strengths, falls=False),
            *self._line_firings(model, first, feed.time[-1], levels),
        ]
        self._raise_surges(model, rises, levels)
        silences = self._silences(model, feed.time, first, levels)
        self._raise_outages(model, [*silences, *self._firings(model, strengths, falls=True)], levels)

        # Keep enough calls to score the oldest row that could still arrive, and the one before them.
        too_late = self.trusted_times(model)[-STRAY_CALLS:][0] - MAX_LATENESS
        oldest = max(np.searchsorted(feed.time, too_late - CONTEXT) - 1, 0)
        self.recent = feed.since(feed.time[oldest])
        self.level = levels.state_at(self.recent.time[0])
        self.skipped += len(feed) - len(self.recent)

    def _merge(self, calls: Feed) -> int:
        """Put the calls in their places among the recent ones, and return the index of the first."""
        self.episodes.renumber(calls.time, +1)
        first = int(np.searchsorted(self.recent.time, calls.time[0], side="right"))
        newest = max(len(self.recent) - 1, 0)
        self.recent = self.recent.merged(calls)
        time = np.maximum(self.recent.time[newest:], self.started)
        self.covered_time += covered_time(time)
        for gap in np.flatnonzero(np.diff(time) > LONGEST_SPAN)[-1:]:
            self.jump = int(time[gap]), int(time[gap + 1])
        return first

    def _wait_until(self, model: Model, now: int) -> None:
        """Raise what shows without a further call: a silent feed, and lines that stay busy."""
        time = self.recent.time if len(self.recent) else np.array([self.started])
        if now < time[-1] and len(self.recent):  # otherwise the present bears out any jump in the dates
            time = self.trusted_times(model)
        levels = Levels.of(time, model.rhythm, self.level)
        self._raise_surges(model, self._line_firings(model, len(self.recent), now, levels), levels)
        self._raise_outages(
            model, self._silences(model, np.r_[time, now], len(time), levels, live=True), levels
        )

    def _firings(self, model: Model, strengths: np.ndarray, falls: bool) -> Iterator[Firing]:
        """The firings of the signals that look for falls, or of the others, at the last of the calls."""
        feed, chosen = self.recent, [signal.falls == falls for signal in model.signals]
        signals = [signal for signal in model.signals if signal.falls == falls]
        columns = np.flatnonzero((strengths > 1)[chosen].any(axis=0))
        rows = len(feed) - strengths.shape[1] + columns
        if not len(rows):
            return
        steps = model.steps_up(feed, rows)
        for row, step, each in zip(
            rows.tolist(), steps, strengths[:, columns][chosen].T.tolist(), strict=True
        ):
            firing = [signal for signal, strength in zip(signals, each, strict=True) if strength > 1]
            subjects = [signal.subject(feed, row) for signal in firing]
            yield Firing(int(feed.time[row]), self.skipped + row, firing, max(each), subjects, step)

    def _line_firings(self, model: Model, first: int, until: int, levels: Levels) -> list[Firing]:
        firings = []
        for signal, moments, strengths in model.line_strengths(self.recent, first, until, levels):
            rows = self.skipped + np.searchsorted(self.recent.time, moments, side="right") - 1
            for at in np.flatnonzero(strengths > 1):
                firings.append(
                    Firing(int(moments[at]), int(rows[at]), [signal], strengths[at], [signal.kind])
                )
        return firings

    def _raise_surges(self, model: Model, firings: list[Firing], levels: Levels) -> None:
        new_alert = partial(self._new_alert, model, levels)
        alerts = (
            self.episodes.add_surge(each, new_alert) for each in sorted(firings, key=lambda each: each.time)
        )
        for alert in {id(alert): alert for alert in alerts if alert}.values():
            alert.total_expected = alert.level * model.rhythm.between(alert.since, alert.ended)

    def _new_alert(self, model: Model, levels: Levels, signal: Signal, firing: Firing) -> Alert:
        now, since = firing.time, firing.time - signal.span
        feed = signal.view(self.recent[: firing.row - self.skipped + 1], model.excluded_places)
        calls, observed, share = signal.observe(feed, now)
        level = float(levels.at(np.array([since]))[0])
        expected = share * level * model.rhythm.between(since, now)
        first_call = self.skipped + int(np.searchsorted(feed.time, since, side="right"))
        if signal.falls:
            return Alert("feed", signal.kind, since, now, observed, expected, level, first_call)
        alert = Alert("surge", signal.name, since, now, observed, expected, level, first_call)
        # If the extra calls are mostly unlocated, the positions that remain are those of ordinary callers.
        unlocated = np.isnan(calls.lon).sum() - model.unlocated * expected > max(observed - expected, 0) / 2
        return replace(
            alert, place=NOWHERE if unlocated else _place(calls), key=int(signal.key_of(feed[-1:])[0])
        )

    def _silences(
        self, model: Model, time: np.ndarray, first: int, levels: Levels, live: bool = False
    ) -> list[Silence]:
        """The silences before the calls from `first` on. If `live`, the last time is the present."""
        start = max(first - 1, 0)
        time = np.maximum(time[start:], self.started)
        level = levels.at(time[:-1])
        missed = (
            level * model.rhythm.between(time[:-1], time[1:], "fewest") * (live | (np.diff(time) <= BREAK))
        )
        silences = []
        for gap in np.flatnonzero(missed > model.silence).tolist():
            since, until = time[gap : gap + 2].tolist()
            minutes = np.arange(since, min(until, since + BREAK), US_A_MINUTE)
            due = level[gap] * model.rhythm.between(minutes[:-1], minutes[1:], "fewest")
            overdue = minutes[1:][np.cumsum(due * ~within(minutes[1:], model.events)) > model.silence]
            if len(overdue):
                silences.append(Silence(int(overdue[0]), start + gap, since, until, float(missed[gap])))
        return silences

    def _raise_outages(self, model: Model, found: Sequence[Silence | Firing], levels: Levels) -> None:
        for each in sorted(found, key=lambda each: each.time):
            if isinstance(each, Silence):
                alert: Alert | None = self._add_silence(model, each, levels)
            else:
                alert = self._add_thinning(model, each, levels)
            if alert:
                alert.total_expected = alert.level * model.rhythm.between(alert.since, alert.ended)

    def _add_silence(self, model: Model, silence: Silence, levels: Levels) -> Alert:
        alert, before = self.episodes.at("feed", silence.time), self.skipped + silence.row
        # Whoever mended a feed must hear that it has failed again, although its alert is still open.
        is_relapse = alert and SILENT_FEED in alert.signals and silence.since > alert.ended + QUIET
        if not alert or silence.since > alert.open_until or is_relapse:
            level = float(levels.at(np.array([silence.since]))[0])
            alert = Alert(
                "feed", SILENT_FEED, silence.since, silence.time, 0, model.silence, level, before + 1
            )
            self.episodes.add(alert)
        alert.strengthen(silence.until, silence.missed / model.silence, [SILENT_FEED])
        alert.prolong(silence.until, before)
        return alert

    def _add_thinning(self, model: Model, firing: Firing, levels: Levels) -> Alert | None:
        """A span goes on firing after the calls are back, so only a fall since the last firing prolongs."""
        now, alert = firing.time, self.episodes.at("feed", firing.time)
        if alert and now <= alert.open_until:
            calls = np.array([max(firing.row - alert.last_call - 1, 0)], float)
            due = alert.level * model.rhythm.between([alert.ended], [now], "fewest")
            goes_on = log_likelihood_ratio(calls, due, np.zeros(1), 0.0, True)[0] > STILL_THIN
        elif alert and now - firing.signals[0].span < alert.ended:
            return None  # these calls have had their alert
        else:
            alert = self.episodes.add(self._new_alert(model, levels, firing.signals[0], firing))
            goes_on = True
        before = self.episodes.at("feed", alert.since - 1)
        if not before or before.ended <= now - firing.signals[-1].span:  # else the strength is that one's
            alert.strengthen(now, firing.strength, [])
        alert.strengthen(now, 1, [ThinFeed.kind])
        if goes_on:
            alert.prolong(now, firing.row, 2 * firing.signals[-1].span)
        return alert


def _calls_to_believe(model: Model) -> int:
    """A jump in the dates is believed once a usual day's worth of calls has followed it."""
    return STRAY_CALLS + int(model.rhythm.rates.sum() / 7)


def _place(calls: Feed) -> tuple[float, float, float]:
    """The median position, and the metres from it that hold half the calls."""
    placed = calls[np.isfinite(calls.lon)]
    if not len(placed):
        return NOWHERE
    centre = middle(placed.lon, placed.lat)
    return *centre, float(np.median(np.hypot(*to_metres(placed.lon, placed.lat, centre).T)))
