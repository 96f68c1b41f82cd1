"""From the calls at which signals fire to alerts: one for each episode."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from qlab.monitor.feed import MINUTE, Feed, to_times
from qlab.monitor.loops import surprise
from qlab.monitor.model import Model
from qlab.monitor.signals import RECENT, Measure, Volumes
from qlab.tdos.geo import to_metres

QUIET = 30 * MINUTE  # an episode is over after this long without a signal


@dataclass
class Alert:
    raised: int
    last_fired: int
    signal: int
    observed: int
    expected: float
    place: tuple[float, float, float]
    level: float
    fired: int  # one bit a signal
    first_call: int  # counted from the start of the feed
    last_call: int


@dataclass(frozen=True)
class Batch:
    """The calls of `feed` from `first` on, judged. `skipped` calls came before the feed's first."""

    feed: Feed
    first: int
    skipped: int
    level: np.ndarray
    volumes: Volumes
    measures: Sequence[Measure]
    firing: np.ndarray  # (signal, call)


def absorb(model: Model, batch: Batch, current: Alert | None) -> list[Alert]:
    """Extend the `current` alert in place, and return those that the batch raises."""
    time = batch.feed.time[batch.first :]
    rows = np.flatnonzero(batch.firing.any(axis=0))
    if current:
        rows = rows[time[rows] >= current.last_fired]  # late rows have earlier calls judged again
    if not len(rows):
        return []
    when, firing = time[rows], batch.firing[:, rows]
    bits = 2 ** np.arange(len(firing)) @ firing
    span_starts = (
        when - np.array([signal.minutes * MINUTE for signal in model.signals])[firing.argmax(axis=0)]
    )
    pauses = np.r_[np.flatnonzero(np.diff(when) > QUIET) + 1, len(rows)]
    steps = np.flatnonzero(_steps_up(model, batch, rows))

    raised = []
    at = 0
    while at < len(rows):
        stop = at
        if current and when[at] - current.last_fired <= QUIET:
            # Both spans of a step must lie inside the episode, or its own start would be one.
            earliest = max(at, int(np.searchsorted(when, current.raised + 2 * RECENT * MINUTE)))
            stop = min([pauses[pauses > at][0], *steps[steps >= earliest][:1]])
        elif current and span_starts[at] < current.last_fired:
            at += 1  # these calls have had their alert
            continue
        if current and stop > at:
            current.last_fired = int(when[stop - 1])
            current.last_call = int(batch.skipped + batch.first + rows[stop - 1])
            current.fired |= int(np.bitwise_or.reduce(bits[at:stop]))
            at = stop
        else:
            current = _raise(model, batch, int(rows[at]))
            raised.append(current)
    return raised


def _steps_up(model: Model, batch: Batch, rows: np.ndarray) -> np.ndarray:
    """Where volume fires against the span just before, too: a flood must not hide in a milder episode."""
    for signal, (count, _), firing in zip(model.signals, batch.measures, batch.firing, strict=True):
        if (signal.kind, signal.minutes) == ("volume", RECENT):
            time = batch.feed.time
            edges = time[batch.first + rows] - np.array([[2], [1]]) * RECENT * MINUTE
            before = np.diff(np.searchsorted(time, edges, side="right"), axis=0)[0] + 1.0
            # The earlier count is as noisy as the later, which doubles the variance.
            scores = surprise(count[rows], before, 1 + 2 * signal.clumping, 2 * signal.drift, 0.0)
            return firing[rows] & (scores > signal.threshold)
    return np.zeros(len(rows), bool)


def _raise(model: Model, batch: Batch, row: int) -> Alert:
    index, call = int(batch.firing[:, row].argmax()), batch.first + row
    signal, now = model.signals[index], int(batch.feed.time[call])
    start = int(np.searchsorted(batch.feed.time, now - signal.minutes * MINUTE, side="right"))
    counted, share = signal.counted(batch.feed[start : call + 1])
    return Alert(
        raised=now,
        last_fired=now,
        signal=index,
        observed=len(counted),
        expected=float(share * batch.volumes[signal.minutes][row]),
        place=_middle(counted),
        level=float(batch.level[row]),
        fired=0,
        first_call=batch.skipped + start,
        last_call=batch.skipped + call,
    )


def _middle(calls: Feed) -> tuple[float, float, float]:
    """The median position, and the metres from it that hold half the calls."""
    placed = calls[np.isfinite(calls.lon)]
    if not len(placed):
        return np.nan, np.nan, np.nan
    lon, lat = np.median([placed.lon, placed.lat], axis=1).tolist()
    return lon, lat, float(np.median(np.hypot(*to_metres(placed.lon, placed.lat, (lon, lat)).T)))


def to_table(model: Model, alerts: Sequence[Alert], still_open: Alert | None) -> pd.DataFrame:
    def column(name: str, dtype: type) -> np.ndarray:
        return np.array([getattr(alert, name) for alert in alerts], dtype)

    names = [signal.name for signal in model.signals]
    raised, last_fired, signal = (column(name, np.int64) for name in ("raised", "last_fired", "signal"))
    since = raised - np.array([each.minutes * MINUTE for each in model.signals])[signal]
    lon, lat, spread = column("place", float).reshape(-1, 3).T
    fired = [", ".join(name for bit, name in enumerate(names) if alert.fired >> bit & 1) for alert in alerts]
    is_open = np.array([alert is still_open for alert in alerts], bool)
    return pd.DataFrame(
        {
            "raised": to_times(raised),
            "ended": np.where(is_open, np.datetime64("NaT", "us"), to_times(last_fired)),
            "signal": pd.array([names[index] for index in signal], dtype="str"),
            "observed": column("observed", np.int64),
            "expected": column("expected", float).round(2),
            "lon": lon,
            "lat": lat,
            "spread_m": spread.round(),
            "total_observed": column("last_call", np.int64) - column("first_call", np.int64) + 1,
            "total_expected": (column("level", float) * model.rhythm.between(since, last_fired)).round(1),
            "signals": pd.array(fired, dtype="str"),
        }
    )
