"""From batches of calls to alerts. An episode, a run of firings without a long pause, is one alert."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from qlab._base.advice import InputError
from qlab._base.workers import blocks, check_stop
from qlab.monitor.baseline import BREAK, Levels, level_state
from qlab.monitor.feed import (
    DAY,
    HOUR,
    STRAY_CALLS,
    US_A_MINUTE,
    WEEK,
    Feed,
    among,
    covered_time,
    masked,
    to_times,
    within,
)
from qlab.monitor.model import Model, has_equal_rows, hourly_volume
from qlab.monitor.signals import LONGEST_SPAN, RECENT, Signal, log_likelihood_ratio
from qlab.tdos.region import middle, to_metres

MAX_LATENESS = 3 * HOUR  # later rows are dropped; this covers the hour that the clock repeats in autumn
QUIET = 30 * US_A_MINUTE  # an episode ends when no signal has fired for this long
LONGEST_QUIET = 3 * HOUR  # long spans and long episodes wait up to this long for their end
THIN_CALLS, THIN_SCORE = 30, 12  # a thin feed: 30 calls where over 60 were expected, with this score
KEPT_ALERTS = 1000
BLOCK = 2**15  # calls scored at once: their arrays stay in the processor's cache
COUNTERS = ("calls", "late", "too late", "sent again", "misdated", "no time", "no position")
NOWHERE = (np.nan, np.nan, np.nan)


@dataclass
class Alert:
    kind: str  # "surge" or "feed"
    signal: str
    since: int
    raised: int
    observed: int
    expected: float
    level: float  # of the Kalman filter, at `since`
    first_call: int  # counted from the start of the feed
    last_call: int = 0
    ended: int = 0  # so far
    open_until: int = 0
    total_expected: float = 0.0
    strength: float = 1.0  # the highest score so far, over its threshold
    signals: list[str] = field(default_factory=list)
    place: Sequence[float] = NOWHERE
    key: int = 0  # of the signal's subset
    source: str = ""

    def masked(self) -> "Alert":
        private = self.source and not self.signal.startswith("trunk")
        return replace(self, source=masked(self.source)) if private else self


@dataclass
class Stream:
    """The state of a feed between batches. Its size does not grow with the feed."""

    recent: Feed = field(default_factory=Feed.of)  # the calls that later ones are scored with
    level: np.ndarray = field(default_factory=lambda: level_state(0))  # the Kalman filter's, at their start
    skipped: int = 0  # calls that came before `recent`
    started: int = 0
    now: int = 0  # the latest present time that the caller gave
    covered_time: int = 0  # microseconds since the start, without long gaps
    surges: int = 0  # surge alerts in that time
    polling: bool = True  # whether the last batch repeated rows
    before_jump: int = 0  # calls that came after a jump in the dates, and are dated before it
    last_fired: dict[str, int] = field(default_factory=dict)  # by kind of signal, and by number
    alerts: list[Alert] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTERS, 0))
    checkpoint: dict[str, Any] = field(default_factory=dict)  # of `qlab watch`, saved in the same write

    def take(self, model: Model, calls: Feed, overlap: bool | None, now: int = 0) -> list[Alert]:
        """Score a batch that is sorted by time, and return the alerts that it raises."""
        calls = self._admit(model, calls, overlap)
        self.started = self.started or (int(calls.time[0]) if len(calls) else now)
        known = len(self.alerts)
        for block in blocks(len(calls), BLOCK):
            check_stop()
            self._score_block(model, calls[block])
        if now:
            self.now, time = now, self.trusted_times(model) if len(self.recent) else np.array([self.started])
            levels = Levels.of(time, model.rhythm, self.level)
            self._find_outages(model, np.r_[time, now], len(time), levels, live=True)
        raised = sorted(self.alerts[known:], key=lambda alert: alert.raised)
        self.surges += sum(alert.kind == "surge" for alert in raised)
        self.alerts = sorted(self.alerts, key=lambda alert: alert.raised)[-KEPT_ALERTS:]
        return raised

    def trusted_times(self, model: Model) -> np.ndarray:
        """The recent times, without those after a jump of over a day, which may be a mistyped date.

        A jump is believed once a usual day's worth of calls has followed it.
        """
        time = self.recent.time
        start = max(len(time) - STRAY_CALLS - int(model.rhythm.rates.sum() / 7), 0)
        jumps = np.flatnonzero(np.diff(time[start:]) > DAY)
        return time[: start + jumps[0] + 1] if len(jumps) else time

    def table(self, alerts: Sequence[Alert], show_numbers: bool) -> pd.DataFrame:
        alerts = alerts if show_numbers else [alert.masked() for alert in alerts]

        def column(name: str, dtype: type = np.int64) -> np.ndarray:
            return np.array([getattr(alert, name) for alert in alerts], dtype)

        clock = self.recent.time.max(initial=self.now)
        latest = [alert.raised for alert in map(self._latest, ("surge", "feed")) if alert]
        is_open = np.isin(column("raised"), latest) & (column("open_until") >= clock)
        lon, lat, spread = column("place", float).reshape(-1, 3).T
        severity = np.array(["low", "medium", "high"])[np.digitize(column("strength", float), [2, 4])]
        columns = {
            "raised": to_times(column("raised")),
            "ended": np.where(is_open, np.datetime64("NaT", "us"), to_times(column("ended"))),
            "signal": column("signal", str),
            "observed": column("observed"),
            "expected": column("expected", float).round(2),
            "lon": lon,
            "lat": lat,
            "spread_m": spread.round(),
            "total_observed": column("last_call") - column("first_call") + 1,
            "total_expected": column("total_expected", float).round(1),
            "signals": np.array([", ".join(alert.signals) for alert in alerts], str),
            "kind": column("kind", str),
            "severity": severity,
            "source": column("source", str),
            "since": to_times(column("since")),
        }
        table, weeks = pd.DataFrame(columns), self.covered_time / WEEK
        rate = self.surges / weeks if weeks else np.nan
        table.attrs.update(counts=dict(self.counts), weeks=weeks, alerts_per_week=rate)
        return table

    def _latest(self, kind: str) -> Alert | None:
        return next((alert for alert in reversed(self.alerts) if alert.kind == kind), None)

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
        if len(self.recent) >= STRAY_CALLS:
            too_late = int(np.searchsorted(calls.time, self.recent.time[-STRAY_CALLS] - MAX_LATENESS))
            self.counts["too late"] += too_late
            calls = calls[too_late:]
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
        kept = int(np.searchsorted(self.recent.time, moment))
        if misdated := len(self.recent) - kept:
            self.counts["misdated"] += misdated
            self.counts["calls"] -= misdated
            self.recent = self.recent[:kept]
            self.surges -= sum(alert.kind == "surge" and alert.raised >= moment for alert in self.alerts)
            self.alerts = [alert for alert in self.alerts if alert.raised < moment]
            self.last_fired = {name: when for name, when in self.last_fired.items() if when < moment}

    def _score_block(self, model: Model, calls: Feed) -> None:
        if current := self._latest("surge"):  # late rows shift the indices of the current alert's calls
            current.first_call += int(np.searchsorted(calls.time, current.since, side="right"))
            current.last_call += int(np.searchsorted(calls.time, current.ended))
        first = int(np.searchsorted(self.recent.time, calls.time[0], side="right"))
        newest = max(len(self.recent) - 1, 0)
        self.recent = feed = self.recent.merged(calls)
        self.covered_time += covered_time(np.maximum(feed.time[newest:], self.started))
        levels = Levels.of(feed.time, model.rhythm, self.level)
        self._find_surges(model, first, levels)
        self._find_outages(model, feed.time, first, levels)

        # Keep enough calls to fill the longest span of the oldest row that could still arrive.
        too_late = self.trusted_times(model)[-STRAY_CALLS:][0] - MAX_LATENESS
        oldest = feed.time[max(np.searchsorted(feed.time, too_late) - THIN_CALLS - 1, 0)]
        self.recent = feed.since(min(too_late - LONGEST_SPAN, oldest))
        self.level = levels.state_at(self.recent.time[0])
        self.skipped += len(feed) - len(self.recent)

    def _find_surges(self, model: Model, first: int, levels: Levels) -> None:
        """Go through the calls from `first` on at which a signal fires, and raise or extend alerts."""
        feed, alert = self.recent, self._latest("surge")
        strengths = model.strengths(feed, first, levels)
        rows = first + np.flatnonzero((strengths > 1).any(axis=0))
        rows = rows[feed.time[rows] >= (alert.ended if alert else 0)]  # a late row rescores earlier firings
        if not len(rows):
            return
        volume = next((each for each in model.signals if each.name == f"volume {RECENT} min"), None)
        steps = model.step_up(volume, feed, rows) > 1 if volume else np.zeros(len(rows), bool)
        touched = {}
        for row, now, step, strength in zip(
            rows.tolist(), feed.time[rows].tolist(), steps, strengths[:, rows - first].T.tolist(), strict=True
        ):
            firing = [signal for signal, each in zip(model.signals, strength, strict=True) if each > 1]
            subjects = [f"number {feed.number[row]}" if s.kind == "number" else s.kind for s in firing]
            if alert and now <= alert.open_until:
                # An attack must not hide in an open episode. A step up in volume raises a new alert, and so
                # does a kind of signal or a number that has not fired lately.
                causes = [
                    signal
                    for signal, subject in zip(firing, subjects, strict=True)
                    if now - alert.raised >= max(signal.span, QUIET)
                    and ((step and signal is volume) or now - self.last_fired.get(subject, 0) > LONGEST_QUIET)
                ]
            elif alert and now - firing[0].span < alert.ended:
                continue  # these calls have had their alert
            else:
                causes = firing
            if causes or not alert:
                self.alerts.append(alert := self._surge_alert(model, causes[0], row, levels))
            quiet = min(max(QUIET, firing[-1].span // 4, (now - alert.raised) // 3), LONGEST_QUIET)
            alert.ended, alert.open_until = now, max(alert.open_until, now + quiet)
            alert.last_call, alert.strength = self.skipped + row, max(alert.strength, *strength)
            alert.signals += [signal.name for signal in firing if signal.name not in alert.signals]
            self.last_fired.update(dict.fromkeys(subjects, now))
            touched[id(alert)] = alert
        for alert in touched.values():
            alert.total_expected = alert.level * model.rhythm.between(alert.since, alert.ended)
        self.last_fired = {name: when for name, when in self.last_fired.items() if when > now - DAY}

    def _surge_alert(self, model: Model, signal: Signal, row: int, levels: Levels) -> Alert:
        now = int(self.recent.time[row])
        since = now - signal.span
        start = int(np.searchsorted(self.recent.time, since, side="right"))
        span = model.seen_by(signal, self.recent[start : row + 1])
        members, share = signal.members(span, span[-1:])
        lon, lat, _ = place = _place(span[members])
        if signal.kind == "local":  # so that the alert's own position says which calls it counts
            members, share = signal.members(span, Feed.of([now], lon=[lon], lat=[lat]))
        level = float(levels.at(np.array([since]))[0])
        observed, expected = int(members.sum()), share * level * model.rhythm.between(since, now)
        # If the extra calls are mostly unlocated, the positions that remain are those of ordinary callers.
        if np.isnan(span.lon[members]).sum() - model.unlocated * expected > max(observed - expected, 0) / 2:
            place = NOWHERE
        alert = Alert("surge", signal.name, since, now, observed, expected, level, self.skipped + start)
        return replace(alert, place=place, key=int(signal.key_of(span[-1:])[0]))

    def _find_outages(
        self, model: Model, time: np.ndarray, first: int, levels: Levels, live: bool = False
    ) -> None:
        """Raise or extend alerts for a silent or thin feed, from the gaps before the calls from `first` on.

        If `live`, the last entry of `time` is the present, and not a call.
        """
        start = max(first - THIN_CALLS, 0)
        time, first_gap = np.maximum(time[start:], self.started), max(first - start - 1, 0)
        level = levels.at(time[:-1])
        missed = level * np.diff(model.rhythm.cumulative(time)) * (live | (np.diff(time) <= BREAK))
        found = []  # when each is raised, its signal, its first gap, and its observed and expected calls
        for gap in (first_gap + np.flatnonzero(missed[first_gap:] > model.silence)).tolist():
            minutes = np.arange(time[gap], min(time[gap + 1], time[gap] + BREAK), US_A_MINUTE)
            due = level[gap] * np.diff(model.rhythm.cumulative(minutes)) * ~within(minutes[1:], model.events)
            if len(overdue := minutes[1:][np.cumsum(due) > model.silence]):
                found.append((int(overdue[0]), "silent feed", gap, 0, model.silence))
        if not live:
            # Cap each gap, so that one silence is not a thin feed. Integer sums do not depend on batching.
            counted = np.minimum(missed, model.silence) * ~within(time[1:], model.events)
            sums = np.r_[0, np.cumsum((1000 * counted).astype(np.int64))]
            due = (sums[THIN_CALLS:] - sums[:-THIN_CALLS]) / 1000
            gaps, volume = np.flatnonzero(due > 2 * THIN_CALLS), hourly_volume(model.signals)
            extra = volume.clumping + (volume.drift + levels.at(time[gaps], "variance")) * due[gaps]
            thin = (
                -log_likelihood_ratio(np.full(len(gaps), float(THIN_CALLS)), due[gaps], extra, -1.0)
                > THIN_SCORE
            )
            for gap in gaps[thin & (gaps + THIN_CALLS > first_gap)].tolist():
                found.append((int(time[gap + THIN_CALLS]), "thin feed", gap, THIN_CALLS, due[gap]))

        for raised, name, gap, observed, expected in sorted(found):
            since, end, before = int(time[gap]), int(time[gap + max(observed, 1)]), self.skipped + start + gap
            if not (alert := self._latest("feed")) or since > alert.open_until:
                alert = Alert("feed", name, since, raised, observed, expected, level[gap], before + 1)
                self.alerts.append(alert)
            if end >= alert.ended:
                alert.ended, alert.open_until, alert.last_call = end, end + QUIET, before + observed
            alert.signals += [name] * (name not in alert.signals)
            alert.total_expected = alert.level * model.rhythm.between(alert.since, alert.ended)
            alert.strength = alert.total_expected / max(expected, model.silence)


def _place(calls: Feed) -> tuple[float, float, float]:
    """The median position, and the metres from it that hold half the calls."""
    placed = calls[np.isfinite(calls.lon)]
    if not len(placed):
        return NOWHERE
    centre = middle(placed.lon, placed.lat)
    return *centre, float(np.median(np.hypot(*to_metres(placed.lon, placed.lat, centre).T)))
