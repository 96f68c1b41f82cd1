"""The early-warning monitor."""

import secrets
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from qlab._base.advice import InputError
from qlab.monitor import feed as feeds
from qlab.monitor.baseline import Levels, rescaled
from qlab.monitor.feed import DAY, HOUR, US_A_MINUTE, WEEK, Feed, microseconds, to_times, within
from qlab.monitor.model import Model, is_coarse, learn
from qlab.monitor.signals import KERNELS, KINDS, SOURCES
from qlab.monitor.state import read_state, write_state
from qlab.monitor.stream import PATIENCE, Alert, Stream
from qlab.tables.calls import check_calls, zone_of
from qlab.tables.times import check_timezone

LEAST_BUDGET, MOST_BUDGET = 0.01, 30  # below, no history could vouch for the rate; above, episodes merge
MAX_STEPS = 10_000_000
_LIVE = threading.RLock()  # one for all monitors, which could not be copied with a lock of their own


class Monitor(BaseEstimator):
    """Alerts within minutes of a surge in calls, at a false-alarm rate that you choose.

    `kernel` is the affinity of the local signals: "gaussian", "harmonic" or "quantum" (an exact simulation).
    `watch` picks among the kinds of signal. `timezone` is the centre's, such as "Europe/Madrid".
    `events` are known busy times, each a date or (start, end), and `excluded_places` are (lon, lat, metres).
    Alerts show only the last digits of a number, unless `show_numbers`.

    An alert says that traffic was unusual, not why: a storm raises one as an attack does.
    """

    def __init__(
        self,
        false_alarms_per_week: float = 1,
        *,
        kernel: str = "gaussian",
        watch: Sequence[str] = KINDS,
        timezone: str | None = None,
        events: Sequence[Any] = (),
        excluded_places: Sequence[Sequence[float]] = (),
        show_numbers: bool = False,
    ) -> None:
        self.false_alarms_per_week = false_alarms_per_week
        self.kernel, self.watch, self.timezone = kernel, watch, timezone
        self.events, self.excluded_places, self.show_numbers = events, excluded_places, show_numbers

    def fit(self, calls: pd.DataFrame, y: None = None) -> Self:
        """Learn from at least a week of history, storms and gaps included. This starts a new live feed."""
        fixed, key = self._fixed_settings(), secrets.token_urlsafe(12)
        model = self._learn(calls, self.timezone or zone_of(calls), key)
        with _LIVE:
            self.model_, self._fitted_with, self._key, self._stream = model, fixed, key, Stream()
        return self

    def relearn(self, calls: pd.DataFrame) -> Self:
        """Learn from newer calls, without the times of the live feed's alerts. The live feed goes on."""
        with _LIVE:
            old, periods = self._model(), [(alert.since, alert.ended) for alert in self._stream.alerts]
        new = self._learn(calls, old.rhythm.timezone, self._key, periods)
        # Without its alerts a history has lost its highest peaks, so it cannot show that they are rarer.
        new = new.with_tails_of(old)
        with _LIVE:
            self._stream.level = rescaled(self._stream.level, old.rhythm.rates.sum() / new.rhythm.rates.sum())
            self.model_ = new
        return self

    def scan(self, calls: pd.DataFrame) -> pd.DataFrame:
        """Replay a log as if it followed the history: one row an alert. The live feed is not touched.

        `attrs` has the `counts` of rows, the log's `weeks` and its `alerts_per_week`.
        """
        return self._take(Stream(), calls, overlap=False)

    def update(
        self, new_calls: pd.DataFrame, *, overlap: bool | None = None, now: Any = None
    ) -> pd.DataFrame:
        """Take the next rows of a live feed, and return the alerts that they raise, each only once.

        `overlap` says whether a batch may repeat rows of earlier ones. It is needed where the rows cannot
        show that. `now` is the present time, so that a silent feed raises an alert without a further row.
        """
        with _LIVE:
            before = self.counts["too late"]
            alerts = self._take(self._stream, new_calls, overlap, now)
            if lost := self._stream.counts["too late"] - before:
                warnings.warn(
                    f"{lost:,} rows came over {PATIENCE // HOUR} hours late and were not used. "
                    f"The feed is at {self.newest:%Y-%m-%d %H:%M:%S}. Use scan for the past.",
                    stacklevel=2,
                )
        return alerts

    @property
    def alerts(self) -> pd.DataFrame:
        """The live feed's latest thousand alerts, as they stand now."""
        self._require_fit()
        with _LIVE:
            return self._table(self._stream, self._stream.alerts)

    @property
    def alerts_per_week(self) -> float:
        """The rate of surge alerts that the live feed has realised."""
        return float(self.alerts.attrs["alerts_per_week"])

    @property
    def counts(self) -> dict[str, int]:
        """Calls that the live feed has used, and rows that were late or could not be used."""
        self._require_fit()
        return dict(self._stream.counts)

    @property
    def newest(self) -> pd.Timestamp:
        """The time of the last call of the live feed, or before it has one, of the history."""
        with _LIVE:
            model = self._model()
            return pd.Timestamp(to_times(np.r_[model.last_calls.time, self._stream.dated(model)])[-1])

    @property
    def notes(self) -> dict[str, Any]:
        """Yours to fill with anything that JSON can hold. It is saved and loaded with the monitor."""
        return self.__dict__.setdefault("_notes", {})

    @notes.setter
    def notes(self, notes: dict[str, Any]) -> None:
        self._notes = notes

    @property
    def signals(self) -> pd.DataFrame:
        """What was learnt for each signal."""
        model = self._model()
        rows = {s.name: (s.minutes, s.echo, s.dispersion, model.threshold(s)) for s in model.signals}
        columns = ["minutes", "echo", "dispersion", "threshold"]
        return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("signal")

    @property
    def surge_days(self) -> pd.DatetimeIndex:
        """Days of the history that were set aside as real surges."""
        return pd.DatetimeIndex(to_times(self._model().surge_days))

    def strengths(self, calls: pd.DataFrame) -> pd.DataFrame:
        """Each signal's score over its threshold, at each call of a log. Above 1, the signal fires."""
        model, (feed, first, levels) = self._model(), self._log(calls)
        strengths = model.strengths(feed, first, levels, exact=True)
        index = pd.Index(to_times(feed.time[first:]), name="time")
        return pd.DataFrame(strengths.T, index, [signal.name for signal in model.signals])

    def timeline(self, calls: pd.DataFrame, minutes: int = 15) -> pd.DataFrame:
        """Observed and expected calls in each step of so many minutes of a log."""
        rhythm, (feed, first, levels) = self._model().rhythm, self._log(calls)
        time, step = feed.time[first:], round(minutes * US_A_MINUTE)
        if step <= 0 or (time[-1] - time[0]) // step > MAX_STEPS:
            raise ValueError(f"minutes must cut the log into 1 to {MAX_STEPS:,} steps; got {minutes!r}.")
        observed = np.bincount(time // step - time[0] // step)
        starts = (time[0] // step + np.arange(len(observed))) * step
        expected = levels.at(starts) * rhythm.between(starts, starts + step)
        index = pd.Index(to_times(starts), name="time")
        return pd.DataFrame({"observed": observed, "expected": expected}, index)

    def alert_calls(self, alert: Any, calls: pd.DataFrame, whole: bool = False) -> pd.DataFrame:
        """The calls that an alert's `observed` counts, or if `whole`, all such calls until it ended."""
        model, calls = self._model(), self._checked(calls)
        after_end = calls["time"] > (alert.ended if whole else alert.raised)  # never, while it is open
        calls = calls[(calls["time"] > alert.since) & ~after_end].sort_values("time", kind="stable")
        signal = next((each for each in model.signals if each.name == alert.signal), None)
        if signal and signal.kind in SOURCES:
            texts = feeds.sources(calls, signal.kind)
            named = (texts == alert.source) | (texts.map(feeds.masked, na_action="ignore") == alert.source)
            calls = calls[texts.isin(texts[named].mode())]  # other numbers may end in the same digits
        elif signal:
            feed = model.seen_by(signal, feeds.to_feed(calls, self._key))
            at_alert = signal.members(feed, Feed.of([0], lon=[alert.lon], lat=[alert.lat]))[0]
            calls = calls[at_alert if signal.kind == "local" else signal.key_of(feed) > 0]
        calls = calls if whole else calls[: alert.observed]  # more may share the time of the last
        if "number" in calls and not self.show_numbers:
            return calls.assign(number=calls["number"].map(feeds.masked, na_action="ignore"))
        return calls

    def pseudonyms(self, calls: pd.DataFrame) -> pd.DataFrame:
        """The calls with keyed hashes in place of their numbers, to keep for this monitor's `relearn`."""
        return feeds.with_pseudonyms(self._checked(calls), self._key)

    def save(self, path: str | Path) -> None:
        """Write what was learnt and where the live feed stands, atomically, as JSON.

        The key that numbers are hashed with goes to a file beside it, whose name ends in `.key`.
        """
        with _LIVE:
            model = self._model()
            events = to_times(model.events).astype(str)
            settings = {**self.get_params(), "events": events, "excluded_places": model.excluded_places}
            write_state(Path(path), settings, model, self._stream, self._key, self.notes)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        settings, model, stream, key, notes = read_state(Path(path))
        settings |= {name: tuple(value) for name, value in settings.items() if isinstance(value, list)}
        monitor = cls(**settings)
        monitor.model_, monitor._stream, monitor._key, monitor.notes = model, stream, key, notes
        monitor._fitted_with = monitor._fixed_settings()
        return monitor

    def _learn(self, calls: pd.DataFrame, zone: str | None, key: str, left_out: Any = ()) -> Model:
        settings = self._free_settings(zone)
        history = feeds.to_feed(check_calls(calls, zone, drop_untimed=True), key)
        periods = np.r_[settings["events"], np.array(left_out, np.int64).reshape(-1, 2)]
        history = history[~within(history.time, periods)] if len(periods) else history
        return learn(history, self.kernel, self._fixed_settings()["watch"], settings, zone)

    def _take(self, stream: Stream, calls: pd.DataFrame, overlap: Any, now: Any = None) -> pd.DataFrame:
        model, checked = self._model(), self._checked(calls)
        feed = feeds.to_feed(checked, self._key)
        present = 0 if now is None else int(_moments([now], model.rhythm.timezone)[0])
        if overlap not in (None, True, False):
            raise ValueError(f"overlap must be True, False or None; got {overlap!r}.")
        if overlap is None and len(feed) and not feed.id.any():
            at_first_sight = not stream.counts["calls"] and is_coarse(feed) and feed.rows()["copy"].any()
            if model.look_alike or at_first_sight:
                raise InputError(
                    "Different calls of this log can have equal rows, so a row that is sent again looks like "
                    "a new call. Give each call an id, or say whether a batch may repeat earlier rows.",
                    {"overlap": True},
                    {"overlap": False},
                )
        stream.counts["no time"] += len(calls) - len(feed)
        raised = stream.take(model, feed, overlap, present)
        for alert in raised:  # the stream knows only hashes, so the name comes from this batch
            if (kind := alert.signal.split()[0]) in SOURCES:
                span = checked[checked["time"].between(*to_times([alert.since, alert.raised]))]
                names = feeds.sources(span, kind)[feeds.hashed(span, kind, self._key) == alert.key]
                alert.source = next(iter(names), "")
        return self._table(stream, raised)

    def _table(self, stream: Stream, alerts: list[Alert]) -> pd.DataFrame:
        table = stream.table(alerts if self.show_numbers else [alert.masked() for alert in alerts])
        weeks = stream.watched / WEEK
        rate = stream.surges / weeks if weeks else np.nan
        table.attrs.update(counts=dict(stream.counts), weeks=weeks, alerts_per_week=rate)
        return table

    def _log(self, calls: pd.DataFrame) -> tuple[Feed, int, Levels]:
        """A log, after the history's last calls if it follows on from them; its first row; its levels."""
        model, log = self._model(), feeds.to_feed(self._checked(calls), self._key)
        if not len(log):
            raise ValueError("The log holds no call with a time.")
        before, level = model.lead_in(log.time[0])
        feed = before.merged(log)
        return feed, len(before), Levels.of(feed.time, model.rhythm, level)

    def _checked(self, calls: pd.DataFrame) -> pd.DataFrame:
        self._require_fit()
        zone = self.model_.rhythm.timezone
        return check_calls(calls, zone, stated=self.timezone is not None, drop_untimed=True)

    def _require_fit(self) -> None:
        check_is_fitted(self, "model_", msg="This monitor is not fitted. Call fit or Monitor.load first.")

    def _model(self) -> Model:
        """With the settings as they are now."""
        self._require_fit()
        for name, value in self._fixed_settings().items():
            if value != (fitted := self._fitted_with[name]):
                raise ValueError(f"This monitor was fitted with {name}={fitted!r}. Fit it again.")
        return replace(self.model_, **self._free_settings(self.model_.rhythm.timezone))

    def _fixed_settings(self) -> dict[str, Any]:
        """Those that only `fit` can change."""
        watch = [self.watch] if isinstance(self.watch, str) else list(self.watch)
        if self.kernel not in KERNELS:
            raise ValueError(f"kernel must be one of {KERNELS}; got {self.kernel!r}.")
        if not watch or set(watch) - set(KINDS):
            raise ValueError(f"watch must name some of {KINDS}; got {self.watch!r}.")
        check_timezone(self.timezone)
        return {"kernel": self.kernel, "watch": watch, "timezone": self.timezone}

    def _free_settings(self, zone: str | None) -> dict[str, Any]:
        """Those that take effect at once."""
        budget: Any = self.false_alarms_per_week
        if not isinstance(budget, Real) or not LEAST_BUDGET <= float(budget) <= MOST_BUDGET:
            raise ValueError(
                f"false_alarms_per_week must be from {LEAST_BUDGET} to {MOST_BUDGET}; got {budget!r}."
            )
        events, places = _periods(self.events, zone), _places(self.excluded_places)
        return {"budget": float(budget), "events": events, "excluded_places": places}


def _periods(events: Sequence[Any], zone: str | None) -> np.ndarray:
    """Rows of start and end. A date stands for its whole day."""
    with suppress(ValueError, TypeError):
        whole_day = np.array([np.ndim(event) == 0 for event in events], bool)
        pairs = [(event, event) if day else event for event, day in zip(events, whole_day, strict=True)]
        periods = _moments([time for start, end in pairs for time in (start, end)], zone).reshape(-1, 2)
        periods = periods + np.outer(whole_day, [0, DAY])
        if (periods[:, 0] < periods[:, 1]).all() and not (periods[whole_day] % DAY).any():
            return periods
    raise ValueError(
        'events must be a list of dates such as "2025-12-31", or of (start, end) on the centre\'s clock, '
        f'such as ("2025-07-04 20:00", "2025-07-05 02:00"); got {events!r}.'
    )


def _places(places: Sequence[Sequence[float]]) -> list[list[float]]:
    with suppress(ValueError, TypeError):
        rows = [[float(lon), float(lat), float(metres)] for lon, lat, metres in places]
        if all(abs(lon) <= 180 and abs(lat) <= 90 and metres > 0 for lon, lat, metres in rows):
            return rows
    raise ValueError(f"excluded_places must be a list of (lon, lat, metres); got {places!r}.")


def _moments(times: list[Any], zone: str | None) -> np.ndarray:
    if not times:
        return np.empty(0, np.int64)
    return microseconds(check_calls(pd.DataFrame({"time": times}), zone)["time"])
