"""The early-warning monitor, and its file."""

import hashlib
import json
import secrets
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from qlab._base.checks import require_choice, require_number
from qlab._base.storage import atomic_path, content_hash, read_json, write_json
from qlab.monitor import feed as feeds
from qlab.monitor.baseline import Levels, Rhythm, level_state, rescaled
from qlab.monitor.feed import DAY, HASHED, HOUR, US_A_MINUTE, Feed, masked, sources, to_feed, to_times
from qlab.monitor.model import MOST_FALSE_SHARE, Model, learn
from qlab.monitor.signals import KERNELS, KINDS, ORIGIN_CELL, SOURCES, Signal
from qlab.monitor.stream import MAX_LATENESS, QUIET, Alert, Stream
from qlab.tables.calls import check_calls, zone_of
from qlab.tables.times import check_timezone

FORMAT, VERSION = "qlab monitor", 2
LEAST_BUDGET, MOST_BUDGET = 0.01, 30  # below, no history could vouch for the rate; above, episodes merge
MAX_STEPS = 10_000_000
_LIVE = threading.RLock()  # one for all monitors, which could not be copied with a lock of their own


@dataclass(eq=False, repr=False)
class Monitor(BaseEstimator):
    """Alerts within minutes of a surge in calls, at a false-alarm rate that you choose.

    `kernel` is the affinity of the local signals: "gaussian", "harmonic" or "quantum" (an exact simulation).
    `watch` picks among the kinds of signal. `timezone` is the centre's, such as "Europe/Madrid".
    `events` are known busy times, each a date or (start, end), and `excluded_places` are (lon, lat, metres).
    Alerts show only the last digits of a number, unless `show_numbers`.

    An alert says that traffic was unusual, not why: a storm raises one as an attack does.
    """

    false_alarms_per_week: float = 1
    _: KW_ONLY
    kernel: str = "gaussian"
    watch: Sequence[str] = KINDS
    timezone: str | None = None
    events: Sequence[Any] = ()
    excluded_places: Sequence[Sequence[float]] = ()
    show_numbers: bool = False

    def fit(self, calls: pd.DataFrame, y: None = None) -> Self:
        """Learn from at least a week of history, storms and gaps included. This starts a new live feed."""
        fixed, key, zone = self._fixed_settings(), secrets.token_urlsafe(12), self.timezone or zone_of(calls)
        history = to_feed(check_calls(calls, zone, drop_untimed=True), key)
        model = learn(history, self.kernel, fixed["watch"], self._free_settings(zone), zone)
        with _LIVE:
            self.model_, self.stream_, self._key, self._fitted_with = model, Stream(), key, fixed
        return self

    def relearn(self, calls: pd.DataFrame | Feed) -> Self:
        """Learn from newer calls, without the times of the live feed's alerts. The live feed goes on."""
        old, history = self._model(), calls if isinstance(calls, Feed) else self._feed(calls)
        alerted = np.array([(alert.since, alert.ended) for alert in self.stream_.alerts], np.int64)
        history, zone = history[~feeds.within(history.time, alerted.reshape(-1, 2))], old.rhythm.timezone
        new = learn(history, self.kernel, self._fitted_with["watch"], self._free_settings(zone), zone)
        with _LIVE:
            self.stream_.level = rescaled(self.stream_.level, old.rhythm.rates.sum() / new.rhythm.rates.sum())
            # Leaving out the alerts cut off the highest peaks, so the new tails would be too light.
            self.model_ = new.with_tails_of(old)
        return self

    def scan(self, calls: pd.DataFrame) -> pd.DataFrame:
        """Replay a log as if it followed the history: one row an alert. The live feed is not touched.

        `attrs` has the `counts` of rows, the log's `weeks` and its `alerts_per_week`.
        """
        return self._take(self._model(), Stream(), calls, overlap=False)

    def update(
        self, new_calls: pd.DataFrame, *, overlap: bool | None = None, now: Any = None
    ) -> pd.DataFrame:
        """Take the next rows of a live feed, and return the alerts that they raise, each only once.

        `overlap` says whether a batch may repeat rows of earlier ones. It is needed where the rows cannot
        show that. `now` is the present time, so that a silent feed raises an alert without a further row.
        """
        if overlap not in (None, True, False):
            raise ValueError(f"overlap must be True, False or None; got {overlap!r}.")
        with _LIVE:
            model, before = self._model(), self.stream_.counts["too late"]
            alerts = self._take(model, self.stream_, new_calls, overlap, now)
            if lost := self.stream_.counts["too late"] - before:
                advice = f"{lost:,} rows came over {MAX_LATENESS // HOUR} hours late and were not used."
                warnings.warn(f"{advice} Use scan for the past.", stacklevel=2)
        return alerts

    @property
    def alerts(self) -> pd.DataFrame:
        """The live feed's latest thousand alerts, as they stand now, with `attrs` as for `scan`."""
        self._model()
        with _LIVE:
            return self.stream_.table(self.stream_.alerts, self.show_numbers)

    @property
    def counts(self) -> dict[str, int]:
        """Calls that the live feed has used, and rows that were late or could not be used."""
        self._model()
        return dict(self.stream_.counts)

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
            texts = sources(calls, signal.kind)
            named = (texts == alert.source) | (texts.map(masked, na_action="ignore") == alert.source)
            calls = calls[texts.isin(texts[named].mode())]  # other numbers may end in the same digits
        elif signal:
            feed = model.seen_by(signal, self._feed(calls))
            at_alert = signal.members(feed, Feed.of([0], lon=[alert.lon], lat=[alert.lat]))[0]
            calls = calls[at_alert if signal.kind == "local" else signal.key_of(feed) > 0]
        calls = calls if whole else calls[: alert.observed]  # more may share the time of the last
        if "number" in calls and not self.show_numbers:
            return calls.assign(number=calls["number"].map(masked, na_action="ignore"))
        return calls

    def save(self, path: str | Path) -> None:
        """Write what was learnt and where the live feed stands, atomically, as JSON.

        The key that numbers are hashed with goes to a file beside it, whose name ends in `.key`: with the
        key, trying every number would undo the hashes.
        """
        with _LIVE:
            model, stream = self._model(), self.stream_
            hashes = stream.recent.number.any() or any(each.kind in HASHED for each in model.signals)
            if hashes and _stored_key(path) != self._key:
                with atomic_path(f"{path}.key") as scratch:
                    scratch.touch(0o600)
                    scratch.write_text(self._key)
            events = to_times(model.events).astype(str)
            alerts = [vars(alert.masked()) for alert in stream.alerts]
            state = {
                "settings": {**self.get_params(), "events": events, "excluded_places": model.excluded_places},
                "model": asdict(model) | {"last_calls": model.last_calls.known()},
                "stream": vars(stream) | {"recent": stream.recent.known(), "alerts": alerts},
                "key_check": content_hash(self._key) if hashes else None,
            }
            write_json(path, FORMAT, VERSION, {"sha256": _checksum(state), **state})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        state = read_json(path, FORMAT, VERSION)
        version = state.pop("format_version")
        if state.pop("sha256", None) != _checksum(state):
            raise ValueError(f"{path} was changed or damaged after it was saved. Fit the monitor again.")
        if version == 1:
            _upgrade(state)
        settings, model, stream = state["settings"], _arrays(state["model"]), _arrays(state["stream"])
        signals = [Signal(**_arrays(signal)) for signal in model["signals"]]
        key = _stored_key(path)
        if state["key_check"] not in (None, content_hash(key)):
            warnings.warn(
                f"{path}.key is missing, or is another monitor's. Until you put it back or fit again, "
                "a number must exceed the busiest regular caller to raise an alert.",
                stacklevel=2,
            )
            signals = [each.without_regulars() if each.kind in HASHED else each for each in signals]
        rhythm, last_calls = Rhythm(**_arrays(model["rhythm"])), Feed.of(**model["last_calls"])
        model.update(rhythm=rhythm, signals=tuple(signals), last_calls=last_calls)
        stream.update(recent=Feed.of(**stream["recent"]), alerts=[Alert(**each) for each in stream["alerts"]])
        settings |= {name: tuple(value) for name, value in settings.items() if isinstance(value, list)}
        monitor = cls(**settings)
        monitor.model_, monitor.stream_ = Model(**model), Stream(**stream)
        monitor._key, monitor._fitted_with = key, monitor._fixed_settings()
        return monitor

    def _take(
        self, model: Model, stream: Stream, calls: pd.DataFrame, overlap: bool | None, now: Any = None
    ) -> pd.DataFrame:
        checked = self._checked(calls)
        present = 0 if now is None else int(_moments([now], model.rhythm.timezone)[0])
        raised = stream.take(model, to_feed(checked, self._key), overlap, present)
        stream.counts["no time"] += len(calls) - len(checked)
        for alert in raised:  # the stream knows only hashes, so the name comes from this batch
            if (kind := alert.signal.split()[0]) in SOURCES:
                span = checked[checked["time"].between(*to_times([alert.since, alert.raised]))]
                names = sources(span, kind)[feeds.hashed(span, kind, self._key) == alert.key]
                alert.source = next(iter(names), "")
        return stream.table(raised, self.show_numbers)

    def _log(self, calls: pd.DataFrame) -> tuple[Feed, int, Levels]:
        """A log, after the history's last calls if it follows on from them; its first row; its levels."""
        if not len(log := self._feed(calls)):
            raise ValueError("The log holds no call with a time.")
        before, level = self.model_.warm_up(log.time[0])
        feed = before.merged(log)
        return feed, len(before), Levels.of(feed.time, self.model_.rhythm, level)

    def _feed(self, calls: pd.DataFrame) -> Feed:
        return to_feed(self._checked(calls), self._key)

    def _checked(self, calls: pd.DataFrame) -> pd.DataFrame:
        zone = self.model_.rhythm.timezone
        return check_calls(calls, zone, stated=self.timezone is not None, drop_untimed=True)

    def _model(self) -> Model:
        """The fitted model, with the settings as they are now. An unfitted monitor is refused."""
        check_is_fitted(self, "model_", msg="This monitor is not fitted. Call fit or Monitor.load first.")
        for name, value in self._fixed_settings().items():
            if value != (fitted := self._fitted_with[name]):
                raise ValueError(f"This monitor was fitted with {name}={fitted!r}. Fit it again.")
        return replace(self.model_, **self._free_settings(self.model_.rhythm.timezone))

    def _fixed_settings(self) -> dict[str, Any]:
        """The settings that need a new fit when they change."""
        watch = [self.watch] if isinstance(self.watch, str) else list(self.watch)
        if not watch or set(watch) - set(KINDS):
            raise ValueError(f"watch must name some of {KINDS}; got {self.watch!r}.")
        check_timezone(self.timezone)
        kernel = require_choice("kernel", self.kernel, KERNELS)
        return {"kernel": kernel, "watch": watch, "timezone": self.timezone}

    def _free_settings(self, zone: str | None) -> dict[str, Any]:
        """The settings that take effect at once."""
        budget = self.false_alarms_per_week
        return {
            "budget": require_number("false_alarms_per_week", budget, LEAST_BUDGET, MOST_BUDGET, ends=True),
            "events": _periods(self.events, zone),
            "excluded_places": _places(self.excluded_places),
        }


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


def _places(places: Sequence[Sequence[Any]]) -> list[list[float]]:
    with suppress(ValueError, TypeError):
        rows = [[float(lon), float(lat), float(metres)] for lon, lat, metres in places]
        if all(abs(lon) <= 180 and abs(lat) <= 90 and metres > 0 for lon, lat, metres in rows):
            return rows
    raise ValueError(f"excluded_places must be a list of (lon, lat, metres); got {places!r}.")


def _moments(times: list[Any], zone: str | None) -> np.ndarray:
    return feeds.to_ticks(check_calls(pd.DataFrame({"time": times}), zone)["time"] if times else [])


def _checksum(state: dict[str, Any]) -> str:
    """The same for arrays as for the lists that they are read back as."""
    text = json.dumps([state], sort_keys=True, default=lambda array: array.tolist())
    return hashlib.sha256(text.encode()).hexdigest()


def _stored_key(path: str | Path) -> str:
    """The key beside a saved monitor, or else a new one."""
    file = Path(f"{path}.key")
    text = file.read_text(errors="replace").strip() if file.is_file() else ""
    return text if len(text.encode()) == 16 else secrets.token_urlsafe(12)


def _arrays(stored: dict[str, Any]) -> dict[str, Any]:
    """With its lists of numbers as arrays."""
    lists = {name for name, value in stored.items() if isinstance(value, list)} - {"signals", "alerts"}
    return stored | {name: np.array(stored[name], None if stored[name] else np.int64) for name in lists}


def _upgrade(state: dict[str, Any]) -> None:
    """Format 1 had fixed thresholds, a week of hourly counts for a level, and only three kinds of signal."""
    settings, model, stream = state["settings"], state["model"], state["stream"]
    state["key_check"] = None
    if len(settings["watch"]) == 3:
        settings["watch"] = list(KINDS)
    for signal in model["signals"]:
        tail_location = signal.pop("threshold") + np.log(MOST_FALSE_SHARE * settings["false_alarms_per_week"])
        signal.update(tail_location=tail_location, limit=signal.pop("short_seconds"))
        signal.update(keys=[1], shares=[signal.pop("short_share") or 1])
        if places := signal.pop("places"):
            cells, counts = np.array(places["cells"]), np.array(places["counts"])
            signal.update(limit=places["radius"], origin=places["origin"], stencil=places["stencil"])
            signal.update(keys=cells + ORIGIN_CELL, shares=counts / counts.sum())
    signals = [Signal(**_arrays(each)) for each in model["signals"]]
    rhythm = Rhythm(**_arrays(model["rhythm"]))

    tally, week = _arrays(stream.pop("tally")), np.array(model.pop("last_week"))
    live = np.c_[tally["counts"], rhythm.between(tally["starts"], tally["starts"] + HOUR)]
    model["last_level"] = _level(week, model["last_calls"]["time"])
    stream["level"] = _level(np.r_[week, live][-len(week) :], stream["recent"]["time"])
    model["weeks"], stream["before_jump"] = model.pop("days") / 7, stream.pop("against_leap")
    stream["started"] = max(stream["recent"]["time"], default=0)
    for alert in stream["alerts"]:
        signal, ended, bits = signals[alert["signal"]], alert.pop("last_fired"), alert.pop("fired")
        since, fired = alert["raised"] - signal.span, [s for bit, s in enumerate(signals) if bits >> bit & 1]
        alert.update(kind="surge", signal=signal.name, signals=[each.name for each in fired], since=since)
        alert.update(ended=ended, open_until=ended + QUIET)
        alert["total_expected"] = alert["level"] * rhythm.between(since, ended)
        stream["last_fired"] = {each.kind: ended for each in fired}


def _level(week: np.ndarray, time: list[int]) -> np.ndarray:
    """The Kalman filter's first state, from the median day of a week's observed and expected calls."""
    observed, expected = week.reshape(7, 24, 2).sum(axis=1).T
    return level_state(min(time, default=0), float(np.median(observed / expected)), 0.04**2)
