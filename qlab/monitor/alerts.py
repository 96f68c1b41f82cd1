"""From the calls at which signals fire to alerts: one for each episode."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from qlab.monitor.baseline import BREAK, Levels
from qlab.monitor.feed import US_A_MINUTE, Feed, masked, to_times, within
from qlab.monitor.model import Model, forecast, hourly_volume, pace_of, score
from qlab.monitor.signals import LONGEST, RECENT, SHORT_SPAN, Signal, flag_repeats, surprise
from qlab.tdos.region import middle, to_metres

QUIET = 30 * US_A_MINUTE  # without a signal ends an episode; long spans and long episodes wait longer
SEVERITIES = {"high": 4, "medium": 2, "low": 0}  # by the episode's highest score over its threshold
EVENT_START = 3  # times the usual calls, which a known event may bring as it starts
THIN_CALLS, THIN_SHARE, THIN_SCORE = 30, 0.5, 12


@dataclass
class Alert:
    kind: str  # "surge" or "feed"
    signal: str
    since: int
    raised: int
    observed: int
    expected: float
    ended: int  # so far
    open_until: int
    place: Sequence[float] = (np.nan, np.nan, np.nan)
    key: int = 0  # of the signal's subset
    source: str = ""
    level: float = 1.0
    strength: float = 1.0
    signals: list[str] = field(default_factory=list)
    kinds: int = 0  # one bit for each that has fired since the episode began
    first_call: int = 0  # counted from the start of the feed
    last_call: int = -1
    total_expected: float = 0.0

    def masked(self) -> "Alert":
        private = self.source and not self.signal.startswith("trunk")
        return replace(self, source=masked(self.source)) if private else self


@dataclass(frozen=True)
class Batch:
    """The calls of `feed` from `first` on, judged."""

    feed: Feed
    first: int
    levels: Levels
    strengths: np.ndarray  # (signal, call): score over threshold

    @classmethod
    def of(cls, model: Model, feed: Feed, first: int, level: np.ndarray, exact: bool = False) -> "Batch":
        """This rewrites `feed.flags`. Unless `exact`, strengths below 1 may be given as 0."""
        time, levels = feed.time[first:], Levels.of(feed.time, model.rhythm, level)
        forecasts = forecast(time, model.signals, model, levels)
        pace = pace_of(feed, forecasts[RECENT])
        batch = cls(feed, first, levels, np.empty((len(model.signals), len(time))))
        in_event = np.flatnonzero(within(time, model.events + np.array([0, RECENT * US_A_MINUTE])))
        feed.flags[first:] = flag_repeats(feed.time, feed.lon, feed.lat, first)
        for signal, strength in zip(model.signals, batch.strengths, strict=True):
            threshold, ahead = model.threshold(signal), forecasts[signal.minutes]
            measure = signal.measure(model.seen_by(signal, feed), ahead)
            strength[:] = score(signal, measure, ahead, pace, 0.0 if exact else threshold) / threshold
            if signal.kind == "volume" and len(in_event):
                feed.flags[first + in_event] |= signal.bit
                steps = batch.step_up(model, signal, in_event) if signal.minutes <= RECENT else 0
                strength[in_event] = np.minimum(strength[in_event], steps)
            if signal.minutes <= SHORT_SPAN:
                feed.flags[first:][strength > 1] |= signal.bit
        return batch

    def step_up(self, model: Model, signal: Signal, rows: np.ndarray) -> np.ndarray:
        """The strength of a volume signal against the calls just before its span, not against the usual."""
        time = self.feed.time
        edges = time[self.first + rows] - (signal.minutes + np.array([[45], [15], [0]])) * US_A_MINUTE
        calls, usual = (
            np.searchsorted(time, edges, side="right"),
            model.rhythm.until(edges.ravel()).reshape(3, -1),
        )
        pace = ((calls[2] - calls[:2] + 1) / (usual[2] - usual[:2] + 1e-9)).max(axis=0)
        starting = within(time[self.first + rows], model.events[:, [0, 0]] + np.array([0, QUIET]))
        pace = np.maximum(pace, EVENT_START * starting)
        mean = pace * model.rhythm.between(edges[2], time[self.first + rows]) + signal.echo
        # The earlier count has noise of its own, but shares the slow drift.
        extra = (1 + signal.clumping) * (1 + signal.minutes / 30) - 1 + signal.drift * mean / 2
        return surprise(self.first + rows - calls[2], mean, extra, 0.0) / model.threshold(signal)


def surge_alerts(model: Model, batch: Batch, current: Alert | None, skipped: int) -> list[Alert]:
    """Extend the `current` alert in place, and return new ones. `skipped` calls came before the feed."""
    time = batch.feed.time[batch.first :]
    rows = np.flatnonzero((batch.strengths > 1).any(axis=0))
    if current:
        rows = rows[time[rows] >= current.ended]  # late rows have earlier calls judged again
    when, firing = time[rows], batch.strengths[:, rows] > 1
    spans = np.array([signal.minutes * US_A_MINUTE for signal in model.signals])
    bits = np.array([signal.bit for signal in model.signals])
    longest = (firing.T * spans).max(axis=1, initial=0)
    steps = np.zeros_like(firing)
    for index, signal in enumerate(model.signals):
        if (signal.kind, signal.minutes) == ("volume", RECENT) and len(rows):
            steps[index] = firing[index] & (batch.step_up(model, signal, rows) > 1)

    raised, at = [], 0
    while at < len(rows):
        cause, stop = firing[:, at], at
        if current and when[at] <= current.open_until:
            # An attack must not hide in an open episode: a step up, or a new kind of signal, raises anew.
            kinds = np.bitwise_or.accumulate(
                np.r_[current.kinds, np.bitwise_or.reduce(firing[:, at:].T * bits, 1)]
            )
            new_kind = firing[:, at:] & (bits[:, None] & kinds[:-1] == 0)
            later = when[at:] - current.raised >= np.maximum(spans, QUIET)[:, None]
            news = (steps[:, at:] | new_kind) & later
            quiet = np.maximum(longest[at:] // 4, (when[at:] - current.raised) // 3)
            open_until = when[at:] + np.clip(quiet, QUIET, LONGEST // 4)
            over = when[at:] > np.maximum.accumulate(np.r_[current.open_until, open_until[:-1]])
            stop += int(np.argmax(np.r_[over | news.any(axis=0), True]))
            cause = news[:, 0]
        elif current and when[at] - spans[cause.argmax()] < current.ended:
            at += 1  # these calls have had their alert
            continue
        if current and stop > at:
            current.ended, current.last_call = (
                int(when[stop - 1]),
                int(skipped + batch.first + rows[stop - 1]),
            )
            current.open_until = int(open_until[: stop - at].max(initial=current.open_until))
            current.strength = float(batch.strengths[:, rows[at:stop]].max(initial=current.strength))
            current.kinds = int(kinds[stop - at])
            fired = zip(model.signals, firing[:, at:stop].any(axis=1), strict=True)
            current.signals = [each.name for each, now in fired if now or each.name in current.signals]
            current.total_expected = current.level * _expected(model, current.since, current.ended)
            at = stop
        else:
            inherited = current.kinds if current and when[at] <= current.open_until else 0
            current = _raise(model, batch, model.signals[cause.argmax()], int(rows[at]), skipped)
            current.kinds = inherited
            raised.append(current)
    return raised


def _raise(model: Model, batch: Batch, signal: Signal, row: int, skipped: int) -> Alert:
    call = batch.first + row
    now = int(batch.feed.time[call])
    since = now - signal.minutes * US_A_MINUTE
    start = int(np.searchsorted(batch.feed.time, since, side="right"))
    span, level = (
        model.seen_by(signal, batch.feed[start : call + 1]),
        float(batch.levels.at(np.array([since]))[0]),
    )
    members, share = signal.members(span, span[-1:])
    lon, lat, _ = place = _place(span[members])
    if signal.kind == "local":  # so that the alert's own position says which calls it counts
        members, share = signal.members(span, Feed.of([now], lon=[lon], lat=[lat]))
    observed, expected = int(members.sum()), share * level * _expected(model, since, now)
    # If the extra calls are mostly unlocated, the positions that remain are those of ordinary callers.
    if np.isnan(span.lon[members]).sum() - model.unlocated * expected > max(observed - expected, 0) / 2:
        place = Alert.place  # type: ignore[assignment]
    key = int(signal.key_of(span[-1:])[0])
    alert = Alert("surge", signal.name, since, now, observed, expected, now, now, place, key, level=level)
    alert.first_call = skipped + start
    return alert


def _place(calls: Feed) -> tuple[float, float, float]:
    """The median position, and the metres from it that hold half the calls."""
    placed = calls[np.isfinite(calls.lon)]
    if not len(placed):
        return np.nan, np.nan, np.nan
    centre = middle(placed.lon, placed.lat)
    return *centre, float(np.median(np.hypot(*to_metres(placed.lon, placed.lat, centre).T)))


def _expected(model: Model, start: int, end: int) -> float:
    return float(np.diff(model.rhythm.until(np.array([start, end])))[0])


def feed_alerts(
    model: Model, batch: Batch, current: Alert | None, skipped: int, started: int, now: int = 0
) -> list[Alert]:
    """As `surge_alerts`, where the gaps between calls, or the one up to `now`, should have held far more."""
    start = max(batch.first - THIN_CALLS, 0)
    calls, first = batch.feed.time[start:], max(batch.first - start, 1)
    time = np.maximum(np.r_[calls, now] if now else calls, started)
    level = batch.levels.at(time[:-1])
    missed = level * np.diff(model.rhythm.until(time)) * ((np.diff(time) <= BREAK) | bool(now))
    found = []
    for gap in first - 1 + np.flatnonzero(missed[first - 1 :] > model.silence):
        since, end = time[gap : gap + 2].tolist()
        minutes = np.arange(since, min(end, since + BREAK), US_A_MINUTE)
        due = level[gap] * np.diff(model.rhythm.until(minutes)) * ~within(minutes[1:], model.events)
        if len(late := np.flatnonzero(np.cumsum(due) > model.silence)):
            found.append((int(minutes[late[0] + 1]), "silent feed", since, end, 0, model.silence, gap))

    # Whole thousandths add up exactly, however the feed was cut. One silence alone makes no thin feed.
    counted = np.minimum(missed, model.silence) * ~within(time[1:], model.events)
    sums = np.r_[0, np.cumsum((1000 * counted).astype(np.int64))]
    due = (sums[THIN_CALLS:] - sums[:-THIN_CALLS]) / 1000
    rows = np.flatnonzero(
        (THIN_SHARE * due > THIN_CALLS) & (np.arange(len(due)) + THIN_CALLS >= first) & (not now)
    )
    volume = hourly_volume(model.signals)
    scores = surprise(
        np.full(len(rows), THIN_CALLS), due[rows], volume.clumping + volume.drift * due[rows], -1.0
    )
    for row in rows[-scores > THIN_SCORE]:
        since, end = time[[row, row + THIN_CALLS]].tolist()
        found.append((end, "thin feed", since, end, THIN_CALLS, float(due[row]), row))

    raised = []
    for when, name, since, end, observed, expected, gap in sorted(found):
        if not current or since > current.open_until:
            current = Alert("feed", name, since, when, observed, expected, end, end, level=float(level[gap]))
            current.first_call = skipped + start + int(gap) + 1
            raised.append(current)
        if end >= current.ended:
            current.ended, current.last_call = end, skipped + start + int(gap) + observed
        current.open_until, current.signals = current.ended + QUIET, sorted({*current.signals, name})
        current.total_expected = current.level * _expected(model, current.since, current.ended)
        current.strength = current.total_expected / model.silence
    return raised


def to_table(alerts: Sequence[Alert], clock: int) -> pd.DataFrame:
    """An alert is open if it is the last of its kind, and the `clock` has not passed its quiet time."""

    def column(name: str, dtype: Any = np.int64) -> np.ndarray:
        return np.array([getattr(alert, name) for alert in alerts], dtype)

    def text(values: Any) -> Any:
        return pd.array(list(values), dtype="str")

    lon, lat, spread = column("place", float).reshape(-1, 3).T
    last = {alert.kind: row for row, alert in enumerate(alerts)}
    is_open = np.isin(np.arange(len(alerts)), list(last.values())) & (column("open_until") >= clock)
    return pd.DataFrame(
        {
            "raised": to_times(column("raised")),
            "ended": np.where(is_open, np.datetime64("NaT", "us"), to_times(column("ended"))),
            "signal": text(alert.signal for alert in alerts),
            "observed": column("observed"),
            "expected": column("expected", float).round(2),
            "lon": lon,
            "lat": lat,
            "spread_m": spread.round(),
            "total_observed": column("last_call") - column("first_call") + 1,
            "total_expected": column("total_expected", float).round(1),
            "signals": text(", ".join(alert.signals) for alert in alerts),
            "kind": text(alert.kind for alert in alerts),
            "severity": text(next(k for k, v in SEVERITIES.items() if a.strength >= v) for a in alerts),
            "source": text(alert.source for alert in alerts),
            "since": to_times(column("since")),
        }
    )
