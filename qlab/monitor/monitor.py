"""The early-warning monitor."""

from __future__ import annotations

import copy
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from qlab._base.advice import InputError
from qlab._base.checks import require_choice, require_count, require_number
from qlab._base.progress import progress
from qlab.monitor import feed as feeds
from qlab.monitor import saving
from qlab.monitor.archive import WITHDRAWN, Archive
from qlab.monitor.baseline import Levels, relevelled
from qlab.monitor.episodes import QUIET, Alert, Event, table
from qlab.monitor.feed import DAY, HOUR, US_A_MINUTE, Feed, masked, sources, to_feed, to_ticks, to_times
from qlab.monitor.model import Model, learn
from qlab.monitor.signals import KINDS, LinesInUse, ThinFeed
from qlab.monitor.stream import MAX_LATENESS, Stream
from qlab.monitor.windows import KERNELS
from qlab.tables.calls import check_calls, zone_of
from qlab.tables.times import check_timezone

LEAST_BUDGET, MOST_BUDGET = 0.01, 30  # below, no history could vouch for the rate; above, episodes merge
MAX_STEPS = 10_000_000
FIRST_RELEARNING_DAYS = 28
_LIVE = threading.RLock()  # one for all monitors, which could not be copied with a lock of their own


@dataclass(eq=False, repr=False)
class Monitor(BaseEstimator):
    """Alerts within minutes of a surge, held lines or missing calls, at a false-alarm rate that you choose.

    An alert says that traffic was unusual, not why: a storm raises one as an attack does. A change to
    `kernel`, `watch` or `timezone` needs a new fit. The other settings take effect at once.

    Parameters
    ----------
    false_alarms_per_week : float
        The budget: how many alerts ordinary traffic may raise, by all signals together. From 0.01 to 30.
    kernel : {"gaussian", "harmonic", "quantum"}
        The affinity of the local signals. The quantum one is simulated exactly.
    watch : str or sequence of str
        The kinds of signal: any of "number", "prefix", "local", "trunk", "short calls", "abandoned",
        "unlocated", "volume", "long waits", "lines in use" and "held lines". Each needs its column in the
        history. Missing calls are always watched.
    timezone : str, optional
        The centre's, such as "Europe/Madrid"; by default that of the history's times. Without one, the
        monitor allows for the clock changes of every common zone.
    events : sequence
        Known busy or closed times, each a date or ``(start, end)``. In them, volume raises an alert only by
        a sudden step, missing calls raise none, and nothing is learnt.
    excluded_places : sequence of (lon, lat, metres)
        Places, such as a hospital, whose calls count for every signal but the local ones.
    show_numbers : bool
        Whether alerts show callers' whole numbers, and not only their last digits.
    lines : int, optional
        The centre's number of lines. When nine tenths of them were in use over ten minutes, the signal
        "all lines busy" raises a high alert, outside the budget. It needs the calls' durations.

    Examples
    --------
    >>> import pandas as pd
    >>> from qlab.tdos import generate_calls
    >>> monitor = Monitor().fit(generate_calls("2024-01-01", days=14, calls_per_day=400))
    >>> flood = pd.DataFrame({"time": pd.date_range("2024-01-15 00:05", periods=60, freq="5s")})
    >>> monitor.update(flood)[["event", "kind", "severity"]]
        event   kind severity
    0  raised  surge     high
    """

    false_alarms_per_week: float = 1
    _: KW_ONLY
    kernel: str = "gaussian"
    watch: Sequence[str] = KINDS
    timezone: str | None = None
    events: Sequence[Any] = ()
    excluded_places: Sequence[Sequence[float]] = ()
    show_numbers: bool = False
    lines: int | None = None

    def fit(self, calls: pd.DataFrame, y: None = None) -> Self:
        """Learn what is ordinary, and start a new live feed.

        Parameters
        ----------
        calls : DataFrame
            At least 7 days and 200 calls, as `read_calls` gives them. Only `time` is needed. Storms and gaps
            may stay in.
        y : None
            Ignored.
        """
        fixed, key, zone = self._fixed_settings(), saving.new_key(), self.timezone or zone_of(calls)
        history = to_feed(check_calls(calls, zone, drop_untimed=True), key)
        model = learn(history, self.kernel, fixed["watch"], self._free_settings(zone), zone)
        _check_lines(model, history)
        with _LIVE:
            self.model_, self.stream_, self._key, self._fitted_with = model, Stream(), key, fixed
        return self

    def relearn(self, calls: pd.DataFrame | Feed) -> Self:
        """Learn from newer calls, without the times of the live feed's alerts. The live feed goes on.

        Parameters
        ----------
        calls : DataFrame
            The last weeks' calls. Eight weeks are enough.
        """
        old, history = self._model(), calls if isinstance(calls, Feed) else self._feed(calls)
        alerts, zone = self.stream_.episodes.alerts, old.rhythm.timezone
        # A thin feed stays in: hours that are quiet day after day are the centre's new rhythm.
        alerted = [(alert.since, alert.ended) for alert in alerts if alert.signal != ThinFeed.kind]
        settings = self._free_settings(zone)
        new = learn(history, self.kernel, self._fitted_with["watch"], settings, zone, alerted)
        start = old.last_calls.time[-1]
        weeks = feeds.covered_time(history.time[history.time > start]) / feeds.WEEK
        is_low = [alert.severity == "low" for alert in alerts if alert.budgeted and alert.raised > start]
        with _LIVE:
            self.stream_.level = relevelled(self.stream_.level, new.last_level)
            self.model_ = new.following(old, weeks, sum(is_low), len(is_low) - sum(is_low))
        return self

    def scan(self, calls: pd.DataFrame) -> pd.DataFrame:
        """List the alerts of a log, as if it followed the history. The live feed is not touched.

        Parameters
        ----------
        calls : DataFrame
            The log, in any order.

        Returns
        -------
        DataFrame
            One row an alert, with these columns. Its `attrs` hold the `counts` of rows, the log's `weeks`
            and its `alerts_per_week`, which leaves out "silent feed" and "all lines busy".

            raised, ended
                When a signal first and last fired. `ended` is empty while the alert is open.
            kind
                "surge" for too much of something, and "feed" for too few calls.
            signal, signals
                The signal that raised it, and all that fired.
            severity
                "low", "medium" or "high": the highest score was 1, 2 or 4 times its threshold.
            since, observed, expected
                The start of the signal's span, and its calls (or mean lines in use) from then to `raised`.
            source
                The number, prefix or trunk, if such a signal raised it.
            lon, lat, spread_m
                The calls' median position, and the metres from it that hold half of them.
            total_observed, total_expected
                All the centre's calls, from `since` to the end.
        """
        stream = Stream()
        return self._alerts(stream, _raised(self._take(self._model(), stream, calls, overlap=False)))

    def update(
        self, new_calls: pd.DataFrame, *, overlap: bool | None = None, now: Any = None, ended: bool = False
    ) -> pd.DataFrame:
        """Take the next rows of a live feed, and return the alerts that they raise or escalate.

        Parameters
        ----------
        new_calls : DataFrame
            The rows, which may be none. They may come up to three hours after their calls have ended.
        overlap : bool, optional
            Whether a batch may repeat rows of earlier ones. It is needed where the rows cannot show that:
            they have no `id`, and the history's times are whole minutes or over 1% of its rows have an equal.
        now : time, optional
            The present time, so that a silent feed alerts, and an alert ends, without a further row.
        ended : bool
            Whether to give a row also for each alert that has ended.

        Returns
        -------
        DataFrame
            The columns of `scan` as they stand now, with `event` ("raised", "escalated" or "ended") and its
            time `at`. Each alert is raised once, and escalated in each later batch that makes it more
            severe. `raised` and `signal` identify it in all its rows.
        """
        if overlap not in (None, True, False):
            raise ValueError(f"overlap must be True, False or None; got {overlap!r}.")
        with _LIVE:
            model, before = self._model(), self.counts
            events = self._events(self._take(model, self.stream_, new_calls, overlap, now), ended)
            for note in _notes_on_rows(before, self.counts, "too late"):
                warnings.warn(f"{note} Use scan for the past.", stacklevel=2)
        return events

    def begin(self, archive: Archive, history: pd.DataFrame | None = None) -> None:
        """Prepare for `follow`, once.

        Parameters
        ----------
        archive : qlab.monitor.archive.Archive
            Where the calls will be kept. It is emptied.
        history : DataFrame, optional
            The calls that the monitor was fitted on, to be kept with those that follow.
        """
        archive.clear()
        self.stream_.learnt_at = self.stream_.archived = 0
        self._keep(archive, Feed.of() if history is None else self._feed(history))

    def follow(
        self,
        calls: pd.DataFrame,
        archive: Archive,
        *,
        relearn_days: int = 7,
        now: Any = None,
        ended: bool = False,
        withdrawn: pd.DataFrame | None = None,
    ) -> pd.DataFrame:
        """Update, keep the calls, and relearn from the last 56 days when that is due, as `qlab watch` does.

        Parameters
        ----------
        calls : DataFrame
            The next rows, each of them new.
        archive : qlab.monitor.archive.Archive
            The one given to `begin`. Call its `store` before each `save`.
        relearn_days : int
            Days between relearning, or 0 for never. The first waits for four weeks of calls, or for as
            many as the history had.
        now, ended
            As for `update`.
        withdrawn : DataFrame, optional
            Calls, exactly as they were given before, that `calls` revise. They are taken back first.

        Returns
        -------
        DataFrame
            As for `update`. ``attrs["notes"]`` has sentences on relearning and on rows not used.
        """
        with _LIVE:
            notes: list[str] = []
            before = self.counts
            if withdrawn is not None and len(withdrawn):
                revised = self._feed(withdrawn)
                self.stream_.withdraw(revised)
                self._keep(archive, replace(revised, flags=np.full(len(revised), WITHDRAWN)))
            events = self._events(self._follow(calls, archive, relearn_days, notes, now), ended)
            events.attrs["notes"] = notes + _notes_on_rows(before, self.counts, "too late", "misdated")
        return events

    def replay(self, calls: pd.DataFrame, history: pd.DataFrame, relearn_days: int = 7) -> pd.DataFrame:
        """List the alerts that `qlab watch` would have raised on a log. This monitor is not changed.

        Parameters
        ----------
        calls : DataFrame
            The log. Its calls up to the end of the history are scanned in hindsight.
        history : DataFrame
            The calls that the monitor was fitted on.
        relearn_days : int
            As for `follow`.

        Returns
        -------
        DataFrame
            As for `scan`, with the column `basis`: "hindsight", or "past only" after the history. The
            `attrs` describe only the time after the history, and have the `notes` of `follow`.
        """
        model, archive = self._model(), Archive()
        checked = self._checked(calls)
        learnt = to_ticks(checked["time"]) <= model.last_calls.time[-1]
        hindsight = _raised(self._take(model, Stream(), checked[learnt], overlap=False))
        for alert in hindsight:
            alert.closed |= not learnt.all()
        twin = copy.copy(self)
        twin.stream_ = Stream()
        twin.begin(archive, history)
        notes: list[str] = []
        later = _raised(twin._follow(checked[~learnt], archive, relearn_days, notes))
        alerts = self._alerts(twin.stream_, hindsight + later)
        alerts["basis"] = np.repeat(["hindsight", "past only"], [len(hindsight), len(later)])
        alerts.attrs["notes"] = notes
        return alerts

    def recent_times(self) -> np.ndarray:
        """The times of the latest calls that the monitor has seen, as microseconds on the centre's clock."""
        model, stream = self.model_, self.stream_
        return stream.trusted_times(model) if len(stream.recent) else model.last_calls.time

    @property
    def alerts(self) -> pd.DataFrame:
        """The live feed's latest thousand alerts as they stand now, in the form that `scan` gives."""
        self._model()
        with _LIVE:
            return self._alerts(self.stream_, self.stream_.episodes.alerts)

    @property
    def counts(self) -> dict[str, int]:
        """What became of the live feed's rows.

        "calls" were used. Of those, "late" came after a newer call, and "no position" had none. The others
        were not used: "too late", "sent again", "misdated" (taken back, as on a wrong clock) and "no time".
        """
        self._model()
        return dict(self.stream_.counts)

    @property
    def signals(self) -> pd.DataFrame:
        """For each signal: its span, the calls that each call brings, variance over mean, and threshold."""
        model = self._model()
        rows = {s.name: (s.minutes, s.echo, s.dispersion, model.threshold(s)) for s in model.signals}
        columns = ["minutes", "echo", "dispersion", "threshold"]
        return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("signal")

    @property
    def surge_days(self) -> pd.DatetimeIndex:
        """Days of the history that were set aside as real surges."""
        return pd.DatetimeIndex(to_times(self._model().surge_days))

    def strengths(self, calls: pd.DataFrame) -> pd.DataFrame:
        """Give each signal's score over its threshold, at each call. Above 1, the signal fires.

        Parameters
        ----------
        calls : DataFrame
            A log, as for `scan`.
        """
        model = self._model()
        feed, first, levels = self._log(calls)
        strengths = model.strengths(feed, first, levels, feed.time[first], exact=True)
        index = pd.Index(to_times(feed.time[first:]), name="time")
        return pd.DataFrame(strengths.T, index, [signal.name for signal in model.signals])

    def timeline(self, calls: pd.DataFrame, minutes: int = 15) -> pd.DataFrame:
        """Count the observed and the expected calls in each step of a log.

        Parameters
        ----------
        calls : DataFrame
            A log, as for `scan`.
        minutes : int
            The length of a step.
        """
        rhythm = self._model().rhythm
        feed, first, levels = self._log(calls)
        time, step = feed.time[first:], round(minutes * US_A_MINUTE)
        if step <= 0 or (time[-1] - time[0]) // step > MAX_STEPS:
            raise ValueError(f"minutes must cut the log into 1 to {MAX_STEPS:,} steps; got {minutes!r}.")
        observed = np.bincount(time // step - time[0] // step)
        starts = (time[0] // step + np.arange(len(observed))) * step
        expected = levels.at(starts) * rhythm.between(starts, starts + step)
        index = pd.Index(to_times(starts), name="time")
        return pd.DataFrame({"observed": observed, "expected": expected}, index)

    def alert_calls(self, alert: Any, calls: pd.DataFrame, whole: bool = False) -> pd.DataFrame:
        """Give the calls that an alert's `observed` counts, or those that held its lines.

        Parameters
        ----------
        alert : row of a table of alerts
            From `iloc`, `iterrows` or `itertuples`.
        calls : DataFrame
            The log that it was found in.
        whole : bool
            Whether to go on until the alert ended, and not only until it was raised.
        """
        model, calls = self._model(), self._checked(calls)
        after_end = calls["time"] > (alert.ended if whole else alert.raised)  # never, while it is open
        earliest = alert.since - pd.Timedelta(feeds.LONGEST_CALL, "us")
        calls = calls[(calls["time"] > earliest) & ~after_end].sort_values("time", kind="stable")
        signal = model.signal_named(alert.signal)
        at_alert = Feed.of(to_ticks([alert.since]), lon=[alert.lon], lat=[alert.lat])
        calls = calls[signal.counts(signal.view(to_feed(calls, self._key), model.excluded_places), at_alert)]
        if signal.source:
            texts = sources(calls, signal.kind)
            named = (texts == alert.source) | (texts.map(masked, na_action="ignore") == alert.source)
            calls = calls[texts.isin(texts[named].mode())]  # other numbers may end in the same digits
        if not whole and not isinstance(signal, LinesInUse):
            calls = calls[: alert.observed]  # more may share the time of the last
        if "number" in calls and not self.show_numbers:
            return calls.assign(number=calls["number"].map(masked, na_action="ignore"))
        return calls

    def save(self, path: str | Path) -> None:
        """Write what was learnt and where the live feed stands, atomically, for its owner alone to read.

        Parameters
        ----------
        path : str or Path
            The JSON file. The key that numbers are hashed with goes to a file beside it, whose name ends in
            ``.key``: with the key, trying every number would undo the hashes.
        """
        with _LIVE:
            model = self._model()
            saving.save(path, self.get_params(), model, self.stream_, self._key)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a saved monitor, which goes on with its live feed.

        Parameters
        ----------
        path : str or Path
            A file that `save` or `qlab watch` wrote, in this release or an earlier one.
        """
        settings, model, stream, key = saving.load(path)
        monitor = cls(**settings)
        monitor.model_, monitor.stream_, monitor._key = model, stream, key
        monitor._fitted_with = monitor._fixed_settings()
        return monitor

    def _take(
        self, model: Model, stream: Stream, calls: pd.DataFrame, overlap: bool | None, now: Any = None
    ) -> list[Event]:
        checked = self._checked(calls)
        present = 0 if now is None else int(_moments([now], model.rhythm.timezone)[0])
        events = stream.take(model, to_feed(checked, self._key), overlap, present)
        stream.counts["no time"] += len(calls) - len(checked)
        for alert in _raised(events):  # the stream knows only hashes, so the name comes from this batch
            if (signal := model.signal_named(alert.signal)).source:
                span = checked[checked["time"].between(*to_times([alert.since, alert.raised]))]
                names = sources(span, signal.kind)[feeds.hashed(span, signal.kind, self._key) == alert.key]
                alert.source = next(iter(names), "")
        return events

    def _follow(
        self, calls: pd.DataFrame, archive: Archive, days: int, notes: list[str], now: Any = None
    ) -> list[Event]:
        """Take the calls, and stop to relearn at each call that is the first past a due time."""
        stream, events = self.stream_, []
        checked = self._checked(calls).sort_values("time", kind="stable")
        stream.counts["no time"] += len(calls) - len(checked)
        interval = require_count("relearn_days", days, 0) * DAY
        if not stream.learnt_at:
            # The first time waits until the feed is as long as the history, or long enough.
            first_wait = min(round(7 * self.model_.weeks), FIRST_RELEARNING_DAYS) * DAY
            stream.learnt_at = int(self.recent_times()[-1]) + max(first_wait - interval, 0)
        with progress(None, "Following calls", len(checked)) as bar:
            while len(checked):
                due = stream.learnt_at + (interval or np.inf)
                first_due = int(np.searchsorted(to_ticks(checked["time"]), due))
                end = max(first_due + 1, stream.calls_until_trusted(self.model_))
                part, checked = checked[:end], checked[end:]
                events += self._take(self._model(), stream, part, overlap=False)
                self._keep(archive, to_feed(part, self._key))
                if self.recent_times()[-1] >= due:
                    notes.append(self._relearn_from(archive))
                bar.update(len(part))
        if now is not None:
            events += self._take(self._model(), stream, checked, False, now)
        return events

    def _keep(self, archive: Archive, calls: Feed) -> None:
        archive.keep(calls, self.stream_.archived, int(self.recent_times()[-1]))
        self.stream_.archived += len(calls)

    def _relearn_from(self, archive: Archive) -> str:
        """Relearn, and say how that went."""
        self.stream_.learnt_at = int(self.recent_times()[-1])
        calls = archive.read(self.stream_.archived, self.stream_.learnt_at)
        try:
            self.relearn(calls)
        except ValueError as error:
            return f"Keeping what was learnt before: {error}"
        return f"Learnt again, from {len(calls):,} calls."

    def _alerts(self, stream: Stream, alerts: list[Alert]) -> pd.DataFrame:
        rows = table(alerts, self.show_numbers)
        rows.attrs = stream.summary()
        return rows

    def _events(self, events: list[Event], ended: bool) -> pd.DataFrame:
        """Their table. An alert's row shows it as it stands now, so its first rise in a batch says all."""
        chosen: dict[tuple[int, bool], Event] = {}
        for event in events:
            if ended or event.name != "ended":
                chosen.setdefault((id(event.alert), event.name == "ended"), event)
        rows = table([event.alert for event in chosen.values()], self.show_numbers, list(chosen.values()))
        rows.attrs = self.stream_.summary()
        return rows

    def _log(self, calls: pd.DataFrame) -> tuple[Feed, int, Levels]:
        """Return the calls with the end of the history in front, the index of the first new call, and the
        traffic level over time."""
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
        model = replace(self.model_, **self._free_settings(self.model_.rhythm.timezone))
        _check_lines(model)
        return model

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
            "lines": None if self.lines is None else require_count("lines", self.lines),
        }


def _raised(events: list[Event]) -> list[Alert]:
    return [event.alert for event in events if event.name == "raised"]


def _notes_on_rows(before: dict[str, int], after: dict[str, int], *names: str) -> list[str]:
    """A sentence for each of these counts that has grown."""
    words = {
        "too late": f"rows came over {MAX_LATENESS // HOUR} hours late and were not used.",
        "misdated": "calls were taken back, since later rows show that their clock was ahead.",
    }
    return [f"{after[name] - before[name]:,} {words[name]}" for name in names if after[name] > before[name]]


def _check_lines(model: Model, history: Feed | None = None) -> None:
    """Refuse a number of lines that cannot be watched, and question one that the history often filled."""
    if not model.lines:
        return
    signal = model.all_lines_busy()
    if not len(signal.shares) and not (model.last_calls.duration > 0).any():
        raise InputError(
            "The history has no durations, so the lines in use cannot be counted. Leave out the number of "
            "lines, or fit on calls with durations.",
            {"columns": {"duration": "NAME"}},
        )
    if history is not None:
        full = history.time[signal.is_full(history, history.time, model.lines)]
        rate = np.count_nonzero(np.diff(full, prepend=0) > QUIET) / model.weeks
        if rate > model.budget:
            warnings.warn(
                f"The history filled {model.lines} lines {rate:.1f} times a week, and each such time will "
                "raise a high alert. Is that the right number of lines?",
                stacklevel=3,
            )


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
    return to_ticks(check_calls(pd.DataFrame({"time": times}), zone)["time"] if times else [])
