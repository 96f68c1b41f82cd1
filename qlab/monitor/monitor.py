"""The early-warning monitor."""

import warnings
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from qlab.monitor.episodes import to_table
from qlab.monitor.feed import HOUR, MINUTE, Feed, to_feed, to_times
from qlab.monitor.level import Tally, levels
from qlab.monitor.model import Model, learn
from qlab.monitor.signals import KINDS, score_all
from qlab.monitor.state import read_state, write_state
from qlab.monitor.stencil import KERNELS
from qlab.monitor.stream import PATIENCE, Stream, judge
from qlab.tables.call_times import check_timezone

BUDGETS = (0.01, 30)  # below, no history could vouch for the rate; above, episodes run into one another
MAX_STEPS = 10_000_000


class Monitor:
    """Alerts within minutes of a surge in calls, at a false-alarm rate that you choose.

    `kernel` is the affinity of the local signals: "gaussian", "harmonic" or "quantum" (an exact simulation).
    `watch` picks among "volume", "local" and "short calls". `timezone` is the centre's, such as
    "Europe/Madrid": with it, the hour that the clock repeats in autumn is expected to hold twice the calls.

    An alert says that traffic was unusual, not why: a storm raises one as an attack does.
    """

    def __init__(
        self,
        false_alarms_per_week: float = 1,
        *,
        kernel: str = "gaussian",
        watch: Sequence[str] = KINDS,
        timezone: str | None = None,
    ) -> None:
        self.false_alarms_per_week, self.kernel, self.timezone = false_alarms_per_week, kernel, timezone
        self.watch = [watch] if isinstance(watch, str) else list(watch)
        self._model: Model | None = None
        self._stream = Stream()
        self._check()

    def __repr__(self) -> str:
        return f"Monitor({', '.join(f'{name}={value!r}' for name, value in self._settings().items())})"

    def fit(self, calls: pd.DataFrame) -> Self:
        """Learn from at least a week of history, storms and gaps included. This starts a new live feed."""
        self._check()
        timezone = self.timezone or _zone_of(calls)
        history = to_feed(calls, timezone)
        self._model = learn(history, self.false_alarms_per_week, self.kernel, self.watch, timezone)
        self._stream = Stream()
        return self

    def scan(self, calls: pd.DataFrame) -> pd.DataFrame:
        """Replay a log as if it followed the history: one row an alert. The live feed is not touched.

        `attrs["counts"]` counts the rows, as `counts` does for the live feed.
        """
        return self._feed(Stream(), calls)

    def update(self, new_calls: pd.DataFrame) -> pd.DataFrame:
        """Take the next rows of a live feed, and return the alerts that they raise, each only once.

        `ended` is empty while an episode lasts; `alerts` has it later.
        """
        before = self._stream.counts["too late"]
        alerts = self._feed(self._stream, new_calls)
        if lost := self._stream.counts["too late"] - before:
            warnings.warn(
                f"{lost:,} rows came over {PATIENCE // HOUR} hours late and were not used. The feed is at "
                f"{to_times(self._stream.recent.time)[-1].astype('datetime64[s]')}. Use scan for the past.",
                stacklevel=2,
            )
        return alerts

    @property
    def alerts(self) -> pd.DataFrame:
        """The live feed's latest thousand alerts, as they stand now."""
        return to_table(self.model, self._stream.alerts, self._stream.open_alert)

    @property
    def counts(self) -> dict[str, int]:
        """Calls that the live feed has used, and rows that were late or could not be used."""
        return dict(self._stream.counts)

    @property
    def signals(self) -> pd.DataFrame:
        """What was learnt for each signal."""
        columns = ["minutes", "echo", "dispersion", "threshold"]
        rows = {signal.name: [getattr(signal, name) for name in columns] for signal in self.model.signals}
        return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("signal")

    @property
    def surge_days(self) -> pd.DatetimeIndex:
        """Days of the history that were set aside as real surges, so that they raise no threshold."""
        return pd.DatetimeIndex(to_times(self.model.surge_days))

    @property
    def model(self) -> Model:
        if self._model is None:
            raise ValueError("This monitor is not fitted. Call fit(history) or Monitor.load(path) first.")
        return self._model

    def strengths(self, calls: pd.DataFrame) -> pd.DataFrame:
        """Each signal's score over its threshold, at each call of a log. Above 1, the signal fires."""
        feed, signals = self._log(calls), self.model.signals
        batch = judge(self.model, feed, 0, Tally.of().plus(feed.time))
        scores = score_all(signals, batch.measures, exact=True)
        columns = {signal.name: row / signal.threshold for signal, row in zip(signals, scores, strict=True)}
        return pd.DataFrame(columns, pd.Index(to_times(feed.time), name="time"))

    def timeline(self, calls: pd.DataFrame, minutes: int = 15) -> pd.DataFrame:
        """Observed and expected calls in each step of so many minutes of a log."""
        time, step, model = self._log(calls).time, round(minutes * MINUTE), self.model
        if step <= 0 or (time[-1] - time[0]) // step > MAX_STEPS:
            raise ValueError(f"minutes must cut the log into 1 to {MAX_STEPS:,} steps; got {minutes!r}.")
        observed = np.bincount(time // step - time[0] // step)
        starts = (time[0] // step + np.arange(len(observed))) * step
        level = levels(starts, Tally.of().plus(time), model.rhythm, model.last_week)
        columns = {"observed": observed, "expected": level * model.rhythm.between(starts, starts + step)}
        return pd.DataFrame(columns, pd.Index(to_times(starts), name="time"))

    def save(self, path: str | Path) -> None:
        """Write what was learnt and where the live feed stands, atomically, as JSON."""
        write_state(path, self._settings(), self.model, self._stream)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        settings, model, stream = read_state(path)
        monitor = cls(**settings)
        monitor._model, monitor._stream = model, stream
        return monitor

    def _feed(self, stream: Stream, calls: pd.DataFrame) -> pd.DataFrame:
        feed = to_feed(calls, self.model.rhythm.timezone)
        stream.counts["no time"] += len(calls) - len(feed)
        alerts = to_table(self.model, stream.take(self.model, feed), stream.open_alert)
        alerts.attrs["counts"] = dict(stream.counts)
        return alerts

    def _log(self, calls: pd.DataFrame) -> Feed:
        if not len(feed := to_feed(calls, self.model.rhythm.timezone)):
            raise ValueError("The log holds no call with a time.")
        return feed

    def _settings(self) -> dict[str, Any]:
        budget = float(self.false_alarms_per_week)
        return {
            "false_alarms_per_week": budget,
            "kernel": self.kernel,
            "watch": self.watch,
            "timezone": self.timezone,
        }

    def _check(self) -> None:
        budget: Any = self.false_alarms_per_week
        if not isinstance(budget, Real) or not BUDGETS[0] <= float(budget) <= BUDGETS[1]:
            raise ValueError(
                f"false_alarms_per_week must be from {BUDGETS[0]} to {BUDGETS[1]}; got {budget!r}."
            )
        if self.kernel not in KERNELS:
            raise ValueError(f"kernel must be one of {KERNELS}; got {self.kernel!r}.")
        if not self.watch or set(self.watch) - set(KINDS):
            raise ValueError(f"watch must name some of {KINDS}; got {self.watch!r}.")
        check_timezone(self.timezone)


def _zone_of(calls: pd.DataFrame) -> str | None:
    """The zone that the times carry, or that `read_calls` converted them to."""
    if not isinstance(calls, pd.DataFrame) or "time" not in calls:
        return None
    zone = getattr(calls["time"].dtype, "tz", None)
    return str(zone) if zone else calls.attrs.get("timezone")
