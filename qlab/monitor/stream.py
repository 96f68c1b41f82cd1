"""From batches of calls to alerts, one for each episode, with the little that is kept between batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from qlab._base.advice import InputError
from qlab._base.workers import check_stop
from qlab.monitor.baseline import BREAK, Levels, level_state
from qlab.monitor.feed import (
    DAY,
    HOUR,
    STRAYS,
    US_A_MINUTE,
    WEEK,
    Feed,
    among,
    masked,
    to_times,
    watched,
    within,
)
from qlab.monitor.model import Model, hourly_volume, looks_alike
from qlab.monitor.signals import LONGEST, RECENT, Signal, surprise
from qlab.tdos.region import middle, to_metres

PATIENCE = 3 * HOUR  # for late rows; it covers the hour that the clock repeats in autumn
QUIET = 30 * US_A_MINUTE  # without a signal ends an episode
LONGEST_QUIET = 3 * HOUR  # long spans and long episodes wait up to this long for their end
THIN_CALLS, THIN_SCORE = 30, 12  # a feed is thin if so many calls are too few by this score, and by half
KEPT_ALERTS = 1000
BLOCK = 2**15  # calls judged at once: their arrays stay in the processor's cache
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
    level: float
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
    recent: Feed = field(default_factory=Feed.of)
    level: np.ndarray = field(default_factory=lambda: level_state(0))  # the state to go on from
    skipped: int = 0  # calls that came before `recent`
    started: int = 0
    now: int = 0  # the latest present time that the caller gave
    watched: int = 0  # microseconds since the start, without long gaps
    surges: int = 0  # alerts in that time
    polling: bool = True  # whether the last batch repeated rows
    before_jump: int = 0  # calls that came after a jump in the dates, and are dated before it
    last_fired: dict[str, int] = field(default_factory=dict)  # by kind of signal, and by number
    alerts: list[Alert] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTERS, 0))
    watch: dict[str, Any] = field(default_factory=dict)  # where `qlab watch` stands, saved in the same write

    def take(self, model: Model, calls: Feed, overlap: bool | None, now: int = 0) -> list[Alert]:
        """Judge calls that are in order among themselves, and return the alerts that they raise."""
        calls = self._admit(model, calls, overlap)
        self.started = self.started or (int(calls.time[0]) if len(calls) else now)
        known = len(self.alerts)
        for start in range(0, len(calls), BLOCK):
            check_stop()
            self._judge(model, calls[start : start + BLOCK])
        if now:
            self.now, time = now, self.dated(model) if len(self.recent) else np.array([self.started])
            levels = Levels.of(time, model.rhythm, self.level)
            self._find_losses(model, np.r_[time, now], len(time), levels, live=True)
        raised = sorted(self.alerts[known:], key=lambda alert: alert.raised)
        self.surges += sum(alert.kind == "surge" for alert in raised)
        self.alerts = sorted(self.alerts, key=lambda alert: alert.raised)[-KEPT_ALERTS:]
        return raised

    def dated(self, model: Model) -> np.ndarray:
        """The recent times, up to any jump of over a day that a usual day's calls have not yet followed."""
        time = self.recent.time
        start = max(len(time) - STRAYS - int(model.rhythm.rates.sum() / 7), 0)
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
        table, weeks = pd.DataFrame(columns), self.watched / WEEK
        rate = self.surges / weeks if weeks else np.nan
        table.attrs.update(counts=dict(self.counts), weeks=weeks, alerts_per_week=rate)
        return table

    def _latest(self, kind: str) -> Alert | None:
        return next((alert for alert in reversed(self.alerts) if alert.kind == kind), None)

    def _admit(self, model: Model, calls: Feed, overlap: bool | None) -> Feed:
        """The rows that are new calls, and in time to be used."""
        if overlap is None and len(calls) and not calls.id.any():
            is_first = not self.counts["calls"]
            if model.look_alike or (is_first and looks_alike(calls, at_first_sight=True)):
                raise InputError(
                    "Different calls of this log can have equal rows, so a row that is sent again looks like "
                    "a new call. Give each call an id, or say whether a batch may repeat earlier rows.",
                    {"overlap": True},
                    {"overlap": False},
                )
        self._undo_wrong_date(model, calls)
        if len(self.recent) >= STRAYS:
            too_late = int(np.searchsorted(calls.time, self.recent.time[-STRAYS] - PATIENCE))
            self.counts["too late"] += too_late
            calls = calls[too_late:]
        if not len(calls):
            return calls
        self._forget_after(int(calls.time[-1]) + DAY)
        if not len(self.recent):
            self.recent, self.level = model.lead_in(calls.time[0])
        else:
            again = self._sent_again(calls, overlap)
            calls = calls[~again]
            self.counts["sent again"] += int(again.sum())
            self.counts["late"] += int(np.searchsorted(calls.time, self.recent.time[-1]))
        self.counts["calls"] += len(calls)
        self.counts["no position"] += int(np.isnan(calls.lon).sum())
        return calls

    def _sent_again(self, calls: Feed, overlap: bool | None) -> np.ndarray:
        """A row that equals a known call is that call again, unless the feed sends each row once.

        Where the caller has not said which, a row that no other call could pass for shows it: it has an id,
        or it is timed to the second and no call like it came within a minute. For other rows, the feed is
        taken to do what it did in the batch before.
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
        """Take back the calls after a jump in the dates, once more later rows carry the old date."""
        dated = self.dated(model)
        if not STRAYS <= len(dated) < len(self.recent):
            self.before_jump = 0
            return
        old_date = calls[(calls.time >= dated[-1] - PATIENCE) & (calls.time < dated[-1] + DAY)]
        self.before_jump += int((~self._known(old_date)).sum())
        if self.before_jump > len(self.recent) - len(dated):
            self._forget_after(dated[-1] + DAY)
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

    def _judge(self, model: Model, calls: Feed) -> None:
        if current := self._latest("surge"):  # late rows push the calls of the current alert along
            current.first_call += int(np.searchsorted(calls.time, current.since, side="right"))
            current.last_call += int(np.searchsorted(calls.time, current.ended))
        first = int(np.searchsorted(self.recent.time, calls.time[0], side="right"))
        newest = max(len(self.recent) - 1, 0)
        self.recent = feed = self.recent.merged(calls)
        self.watched += watched(np.maximum(feed.time[newest:], self.started))
        levels = Levels.of(feed.time, model.rhythm, self.level)
        self._find_surges(model, first, levels)
        self._find_losses(model, feed.time, first, levels)

        # Keep what the latest row that may still come would be judged with.
        too_late = self.dated(model)[-STRAYS:][0] - PATIENCE
        oldest = feed.time[max(np.searchsorted(feed.time, too_late) - THIN_CALLS - 1, 0)]
        self.recent = feed.since(min(too_late - LONGEST, oldest))
        self.level = levels.state_at(self.recent.time[0])
        self.skipped += len(feed) - len(self.recent)

    def _find_surges(self, model: Model, first: int, levels: Levels) -> None:
        """Go through the calls from `first` on at which a signal fires, and raise or extend alerts."""
        feed, alert = self.recent, self._latest("surge")
        strengths = model.strengths(feed, first, levels)
        rows = first + np.flatnonzero((strengths > 1).any(axis=0))
        rows = rows[feed.time[rows] >= (alert.ended if alert else 0)]  # late rows have these judged again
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
                # An attack must not hide in an open episode: a step up, or a new subject, raises anew.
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

    def _find_losses(
        self, model: Model, time: np.ndarray, first: int, levels: Levels, live: bool = False
    ) -> None:
        """Raise or extend alerts where the gaps before the times from `first` on should have held calls.

        If `live`, the last time is no call but the present.
        """
        start = max(first - THIN_CALLS, 0)
        time, first_gap = np.maximum(time[start:], self.started), max(first - start - 1, 0)
        level = levels.at(time[:-1])
        missed = level * np.diff(model.rhythm.until(time)) * (live | (np.diff(time) <= BREAK))
        found = []  # when each is raised, its signal, its first gap, and its observed and expected calls
        for gap in (first_gap + np.flatnonzero(missed[first_gap:] > model.silence)).tolist():
            minutes = np.arange(time[gap], min(time[gap + 1], time[gap] + BREAK), US_A_MINUTE)
            due = level[gap] * np.diff(model.rhythm.until(minutes)) * ~within(minutes[1:], model.events)
            if len(overdue := minutes[1:][np.cumsum(due) > model.silence]):
                found.append((int(overdue[0]), "silent feed", gap, 0, model.silence))
        if not live:
            # One silence alone makes no thin feed. Whole thousandths add up alike however the feed was cut.
            counted = np.minimum(missed, model.silence) * ~within(time[1:], model.events)
            sums = np.r_[0, np.cumsum((1000 * counted).astype(np.int64))]
            due = (sums[THIN_CALLS:] - sums[:-THIN_CALLS]) / 1000
            gaps, volume = np.flatnonzero(due > 2 * THIN_CALLS), hourly_volume(model.signals)
            extra = volume.clumping + (volume.drift + levels.at(time[gaps], "variance")) * due[gaps]
            thin = -surprise(np.full(len(gaps), float(THIN_CALLS)), due[gaps], extra, -1.0) > THIN_SCORE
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
