"""The life of an alert. An episode, a run of firings without a long pause, is one alert."""

from bisect import bisect, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from qlab.monitor.feed import DAY, HOUR, US_A_MINUTE, masked, to_times
from qlab.monitor.signals import RECENT, AllLinesBusy, Signal, Trunk

QUIET = 30 * US_A_MINUTE  # an episode ends when no signal has fired for this long
LONGEST_QUIET = 3 * HOUR  # long spans and long episodes wait up to this long for their end
SEVERITIES = ("low", "medium", "high")
MEDIUM, HIGH = 2.0, 4.0  # the strengths from which an alert is of these severities
SILENT_FEED = "silent feed"
KEPT_ALERTS = 1000
NOWHERE = (np.nan, np.nan, np.nan)


class Firing(NamedTuple):
    """The signals that pass their thresholds at one moment."""

    time: int
    row: int  # of the latest call, counted from the start of the feed
    signals: list[Signal]  # shortest span first
    strength: float  # the highest score over its threshold
    subjects: Sequence[str] = ()  # of each signal
    step: bool = False  # volume is far above that of the minutes before


@dataclass
class Alert:
    """One episode, as it stands. Times are those of a `Feed`."""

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
    strength: float = 1.0  # the highest so far
    signals: list[str] = field(default_factory=list)
    place: Sequence[float] = NOWHERE
    key: int = 0  # of the signal's subset
    source: str = ""
    escalated: int = 0  # when it reached its severity
    told: str = ""  # the severity of its last event
    closed: bool = False  # its end was an event
    misdated: bool = False  # its calls were taken back, so it is over

    @property
    def severity(self) -> str:
        return SEVERITIES[bisect([MEDIUM, HIGH], self.strength)]

    @property
    def budgeted(self) -> bool:
        """Whether its signal's threshold comes from the false-alarm budget."""
        return self.signal not in (SILENT_FEED, AllLinesBusy.kind)

    def strengthen(self, now: int, strength: float, names: list[str]) -> None:
        if strength > self.strength:
            before, self.strength = self.severity, strength
            if self.severity != before:
                self.escalated = now
        self.signals += [name for name in names if name not in self.signals]

    def prolong(self, now: int, row: int, span: int = 0) -> None:
        """Go on until `now`. After a long span or a long episode, wait longer for the end."""
        quiet = min(max(QUIET, span // 4, (now - self.raised) // 3), LONGEST_QUIET)
        if now >= self.ended:
            self.closed &= now == self.ended
            self.ended, self.last_call = now, row
            self.open_until = max(self.open_until, now + quiet)

    def masked(self) -> "Alert":
        """With no more of a caller's number than its last digits."""
        private = self.source and not self.signal.startswith(Trunk.kind)
        return replace(self, source=masked(self.source)) if private else self


class Event(NamedTuple):
    name: str  # "raised", "escalated" or "ended"
    at: int
    alert: Alert


@dataclass
class Episodes:
    """A feed's latest alerts, in the order of their `raised`."""

    alerts: list[Alert] = field(default_factory=list)
    last_fired: dict[str, int] = field(default_factory=dict)  # by subject
    budgeted: int = 0  # alerts since the start of the feed

    def at(self, kind: str, now: int) -> Alert | None:
        """The alert that a firing belongs to, or else the last one before it.

        That is the latest alert, unless late rows make a signal fire in the past.
        """
        earlier = later = None
        for alert in reversed(self.alerts):
            if alert.kind != kind or alert.misdated:
                continue
            if alert.raised <= now:
                earlier = alert
                break
            later = alert
        is_open = earlier and now <= earlier.open_until
        return later if later and later.since <= now and not is_open else earlier

    def add(self, alert: Alert) -> Alert:
        """Add a new alert, which ends any that is open."""
        if before := self.at(alert.kind, alert.raised):
            before.open_until = min(before.open_until, alert.raised - 1)
        insort(self.alerts, alert, key=lambda each: each.raised)
        self.budgeted += alert.budgeted
        return alert

    def add_surge(self, firing: Firing, new_alert: Callable[[Signal, Firing], Alert]) -> Alert | None:
        """Raise or prolong the firing's alert, and return it."""
        now, alert = firing.time, self.at("surge", firing.time)
        if alert and now <= alert.open_until:
            if cause := self._new_cause(alert, firing):
                alert = self.add(new_alert(cause, firing))
        elif alert and now - firing.signals[0].span < alert.ended:
            return None  # these calls have had their alert
        else:
            alert = self.add(new_alert(firing.signals[0], firing))
        alert.strengthen(now, firing.strength, [signal.name for signal in firing.signals])
        alert.prolong(now, firing.row, firing.signals[-1].span)
        for subject in firing.subjects:
            self.last_fired[subject] = max(self.last_fired.get(subject, 0), now)
        return alert

    def _new_cause(self, alert: Alert, firing: Firing) -> Signal | None:
        """An attack must not hide in an open episode: a step up in volume is new, and so is a new subject."""
        for signal, subject in zip(firing.signals, firing.subjects, strict=True):
            is_step = firing.step and signal.name == f"volume {RECENT} min"
            is_new = firing.time - self.last_fired.get(subject, 0) > LONGEST_QUIET
            if firing.time - alert.raised >= max(signal.span, QUIET) and (is_step or is_new):
                return signal
        return None

    def renumber(self, times: np.ndarray, sign: int) -> None:
        """Shift the alerts' indices of calls, as calls at these times are put in (+1) or taken out (-1)."""
        for alert in self.alerts if len(times) else ():
            if alert.ended >= times[0] and not alert.misdated:
                alert.first_call += sign * int(np.searchsorted(times, alert.since, side="right"))
                # A new call goes after those of its time, and so after the alert's last.
                side: Literal["left", "right"] = "left" if sign > 0 else "right"
                alert.last_call += sign * int(np.searchsorted(times, alert.ended, side))

    def take_back(self, moment: int) -> None:
        """End the alerts that reach `moment`, since the calls from then on were misdated."""
        for alert in self.alerts:
            alert.misdated |= alert.ended >= moment
        self.last_fired = {subject: when for subject, when in self.last_fired.items() if when < moment}

    def events(self, clock: int) -> list[Event]:
        """What has happened to the alerts since the last call, in time order, and forget what is old."""
        events = []
        for alert in self.alerts:
            if not alert.told:
                events.append(Event("raised", alert.raised, alert))
            elif alert.told != alert.severity:
                events.append(Event("escalated", alert.escalated, alert))
            if not alert.closed and (alert.misdated or alert.open_until < clock):
                events.append(Event("ended", max(alert.ended, alert.raised, alert.escalated), alert))
                alert.closed = True
            alert.told = alert.severity
        if clock:
            # An alert on a wrong date never was. One on a clock that was hours wrong is kept.
            kept = [alert for alert in self.alerts if not (alert.misdated and alert.raised > clock + DAY)]
            self.budgeted -= sum(each.budgeted for each in self.alerts) - sum(each.budgeted for each in kept)
            self.alerts = kept[-KEPT_ALERTS:]
            self.last_fired = {name: when for name, when in self.last_fired.items() if when > clock - DAY}
        return sorted(events, key=lambda event: event.at)


def table(alerts: Sequence[Alert], show_numbers: bool, events: Sequence[Event] | None = None) -> pd.DataFrame:
    """One row an alert, with the columns `event` and `at` if the alerts are those of `events`."""
    alerts = alerts if show_numbers else [alert.masked() for alert in alerts]

    def column(name: str, dtype: type = np.int64) -> np.ndarray:
        return np.array([getattr(alert, name) for alert in alerts], dtype)

    lon, lat, spread = column("place", float).reshape(-1, 3).T
    columns = {
        "raised": to_times(column("raised")),
        "ended": np.where(column("closed", bool), to_times(column("ended")), np.datetime64("NaT", "us")),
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
        "severity": column("severity", str),
        "source": column("source", str),
        "since": to_times(column("since")),
    }
    if events is not None:
        columns["event"] = np.array([event.name for event in events], str)
        columns["at"] = to_times([event.at for event in events])
    return pd.DataFrame(columns)
