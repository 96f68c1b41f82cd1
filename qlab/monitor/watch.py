"""`qlab watch`: a monitor on a live log.

The monitor, the position in the log and the alerts not yet sent are saved in one atomic file, and an alert is
saved before it is printed. After a crash, the rows since the last save are read again, to the same effect.
"""

import json
import time
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from qlab._base.storage import atomic_path
from qlab.monitor.follow import (
    CONTEXT_BYTES,
    Chunk,
    Courier,
    FileFeed,
    InputFeed,
    is_plain_text,
    note,
    print_once,
    without_stray_quotes,
)
from qlab.monitor.monitor import Monitor
from qlab.monitor.stream import PATIENCE
from qlab.tables.call_columns import check_columns
from qlab.tables.calls import NO_TIME, check_calls, parse_calls
from qlab.tables.files import read_rows

POLL_SECONDS, SILENCE_SECONDS = 0.2, 10
KEPT_DAYS = 56  # to learn from again
CALLS_VERSION = 1  # of the files that hold those days
FIRST_RELEARNING = pd.Timedelta(days=28)  # or sooner, once the log is as long as a short history
FEW_ROWS, MANY_ROWS = 3, 100
REMEMBERED_CALLS = 5000  # to know the rows that a new file repeats


class Watch:
    """Feeds a monitor from `source`, a path or "-", and keeps both in the file `state`."""

    def __init__(
        self,
        source: str,
        state: Path,
        *,
        columns: Mapping[str, str] | None = None,
        timezone: str | None = None,
        encoding: str | None = None,
        on_alert: str | None = None,
        relearn_days: int = 7,
    ) -> None:
        self.source, self.state, self.timezone, self.encoding = source, state, timezone, encoding
        self.columns, self.relearning = check_columns(columns), pd.Timedelta(days=relearn_days)
        self.folder = state.with_name(f"{state.name}.watch")
        self.undelivered: deque[str] = deque()
        self.courier = Courier(on_alert, self.undelivered) if on_alert and on_alert.strip() else None
        self.unsaved: list[pd.DataFrame] = []
        self.lock, self.stopping = FileLock(self.folder / "lock", timeout=1), False

    def __enter__(self) -> Self:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            self.lock.acquire()
        except Timeout:
            raise RuntimeError(f"Another qlab watch is using {self.state}.") from None
        return self

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def stop(self) -> None:
        """Finish the rows at hand, save, and let `run` return."""
        self.stopping = True

    def run(self, monitor: Monitor, history: pd.DataFrame | None = None, once: bool = False) -> None:
        """Follow the log until `stop` or, with `once`, to its end. `history` is what was just learnt."""
        self.monitor = monitor
        self.notes: dict[str, Any] = monitor.notes.get("watch") or self._first_notes(history)
        monitor.notes["watch"] = self.notes
        if self.source != "-" and not (self.notes["position"] or Path(self.source).is_file()):
            if once:
                raise FileNotFoundError(f"There is no file {self.source}.")
            note(f"There is no file {self.source} yet. Waiting for it.")
        self.undelivered.extend(self.notes["undelivered"])
        self._publish()
        if self.courier:
            self.courier.start()
        feed = InputFeed() if self.source == "-" else FileFeed(Path(self.source), self.notes["position"])
        with closing(feed):
            self._follow(feed, once)
        if self.courier and not self.stopping:
            self.courier.finish()
        self._save()
        if self.undelivered:
            note(f"Alerts that wait for --on-alert at the next start: {len(self.undelivered)}.")

    def _first_notes(self, history: pd.DataFrame | None) -> dict[str, Any]:
        for stale in [*self.folder.glob("*.parquet"), *self.folder.glob("printed")]:
            stale.unlink()
        newest = self.monitor.newest
        latest, wait = [newest], FIRST_RELEARNING
        if history is not None:
            times = history["time"]
            horizon = newest - pd.Timedelta(PATIENCE, "us")  # later calls may be written yet, as they end
            latest = [horizon, *times[times.between(horizon, newest, "right")]]
            wait = min(wait, newest - times.min())
        self.notes = {
            "position": {},
            "layout": None,
            "settled": _settled(history) if history is not None else {},
            "latest": _ticks(latest),  # the times of the latest calls, in order
            "new file": True,
            "replay": [],  # those of them that the current file may still repeat
            "heard": time.time(),
            "kept": 0,
            "learnt": str(max(newest, newest + wait - self.relearning)),  # the next time is counted from it
            "unprinted": [],
            "undelivered": [],
        }
        if history is not None:
            self._keep(history)
        return self.notes

    def _follow(self, feed: FileFeed | InputFeed, once: bool) -> None:
        asked = 0.0
        while not self.stopping:
            if chunk := feed.read():
                self._take(self._unseen(self._parse(chunk)))
            elif time.time() - asked > SILENCE_SECONDS:
                # The log's own clock, run on: this machine's may be in another zone.
                asked = time.time()
                now = self.monitor.newest + pd.Timedelta(seconds=max(asked - self.notes["heard"], 0))
                self._raise(self.monitor.update(pd.DataFrame(), overlap=False, now=now))
            due = self.unsaved and time.time() - self.saved > feed.save_seconds
            if due or self.notes["unprinted"] or list(self.undelivered) != self.notes["undelivered"]:
                self._publish()
            if not chunk and (feed.ended or (once and self.source != "-")):
                break
            time.sleep(0 if chunk else POLL_SECONDS)

    def _parse(self, chunk: Chunk) -> pd.DataFrame:
        """The chunk's calls.

        They are read with the rows before them, since one row alone does not show which column is which, or
        that it belongs to an earlier call.
        """
        self.notes["new file"] |= chunk.offset == 0
        from_start = chunk.offset <= CONTEXT_BYTES
        earlier = self._rows(chunk.before if from_start else chunk.before.partition(b"\n")[2], from_start)
        if (rows := self._rows(chunk.data, not chunk.before.strip())).empty:
            return check_calls(pd.DataFrame())
        table = pd.concat([earlier, rows], ignore_index=True)
        settled = {
            key: name
            for key, name in self.notes["settled"].items()
            if key == "date_order" or (name in table and name not in self.columns.values())
        }
        try:
            calls = parse_calls(table, settled | self.columns, self.timezone or self.monitor.timezone)
        except ValueError as error:
            if len(table) > FEW_ROWS or not self.monitor.counts["calls"]:
                raise  # the log is at fault, and not one line. The position is not saved.
            note(f"Rows left out: {len(rows)}. {error}")
            return check_calls(pd.DataFrame())
        self.notes["settled"] |= _settled(calls)
        calls = calls[calls.index >= len(earlier)]
        if lost := min(len(rows) - len(calls), calls.attrs["dropped"].get(NO_TIME, 0)):
            note(f"Rows left out for want of a usable time: {lost:,}.")
        return calls

    def _rows(self, data: bytes, from_start: bool) -> pd.DataFrame:
        if not data.strip():
            return pd.DataFrame()
        path = Path("standard input" if self.source == "-" else self.source)
        content = without_stray_quotes(data) if b'"' in data and is_plain_text(path, data) else data
        read = partial(read_rows, path, content=content, text=True, encoding=self.encoding, ragged=True)
        # After a rotation or a restart, the writer may not repeat the header.
        if from_start and ((rows := read()).attrs["header"] or not self.notes["layout"]):
            self.notes["layout"] = rows.attrs["layout"]
            return rows
        return read(layout=self.notes["layout"])

    def _unseen(self, calls: pd.DataFrame) -> pd.DataFrame:
        """A new file may go back over the history, or over the file before it. Those calls count once."""
        times, latest = _ticks(calls["time"]), self.notes["latest"]
        if self.notes["new file"] and times:
            self.notes |= {"new file": False, "replay": latest if _goes_back(times, latest) else []}
        if not self.notes["replay"]:
            return calls
        horizon, *remembered = self.notes["replay"]  # every call up to the horizon has been seen
        known = Counter(remembered)
        unseen = np.array(times, np.int64) > horizon
        for row in np.flatnonzero(unseen & np.isin(times, remembered)):
            if known[times[row]]:
                known[times[row]] -= 1
                unseen[row] = False
        self.notes["replay"] = [horizon, *known.elements()]
        if not unseen.all():
            note(f"Calls passed over, since the monitor has seen their time: {(~unseen).sum():,}.")
        return calls[unseen]

    def _take(self, calls: pd.DataFrame) -> None:
        calls = calls.sort_values("time", kind="stable")
        while len(calls):
            due = pd.Timestamp(self.notes["learnt"]) + self.relearning
            end = calls["time"].searchsorted(due) + 1 if self.relearning else len(calls)
            part, calls = calls[:end], calls[end:]
            self._raise(self.monitor.update(part, overlap=False))
            self._keep(part)
            self.notes["latest"] = sorted(self.notes["latest"] + _ticks(part["time"]))[-REMEMBERED_CALLS:]
            self.notes["heard"] = time.time()
            if self.relearning and self.monitor.newest >= due:
                self._relearn()

    def _raise(self, alerts: pd.DataFrame) -> None:
        rows = json.loads(
            alerts.to_json(orient="records", date_format="iso", date_unit="s", double_precision=5)
        )
        self.notes["unprinted"] += map(json.dumps, rows)

    def _publish(self) -> None:
        self._save()
        if lines := self.notes["unprinted"]:
            print_once(lines, self.folder / "printed")
            self.notes["unprinted"] = []
            if self.courier:
                self.undelivered.extend(lines)
                self.courier.wake.set()
            self._save()
            (self.folder / "printed").unlink(missing_ok=True)

    def _save(self) -> None:
        self._store_calls()
        self.notes["undelivered"] = list(self.undelivered.copy())
        self.monitor.save(self.state)
        self.saved = time.time()

    def _keep(self, calls: pd.DataFrame) -> None:
        """Calls are numbered, so that those stored just before a crash are not stored twice."""
        kept = self.monitor.pseudonyms(calls.drop(columns=["id", "operator"], errors="ignore"))
        self.unsaved.append(kept.assign(serial=self.notes["kept"] + np.arange(len(calls))))
        self.notes["kept"] += len(calls)

    def _store_calls(self) -> None:
        """One file a day, for the last weeks."""
        if not self.unsaved:
            return
        calls, self.unsaved = pd.concat(self.unsaved), []
        oldest = (self.monitor.newest - pd.Timedelta(days=KEPT_DAYS)).normalize()
        for day, rows in calls[calls["time"] >= oldest].groupby(pd.Grouper(key="time", freq="D")):
            if (path := self.folder / f"{day:%Y-%m-%d}.parquet").exists():
                stored = pd.read_parquet(path)
                rows = pd.concat([stored[stored["serial"] < calls["serial"].min()], rows])
            rows.attrs = rows.attrs | {"format_version": CALLS_VERSION}
            with atomic_path(path) as scratch:
                rows.to_parquet(scratch, index=False)
        for path in self.folder.glob("[0-9]*.parquet"):
            if path.stem < f"{oldest:%Y-%m-%d}":
                path.unlink()

    def _relearn(self) -> None:
        self._store_calls()
        self.notes["learnt"] = str(self.monitor.newest)
        calls = pd.concat(map(pd.read_parquet, sorted(self.folder.glob("[0-9]*.parquet"))))
        calls = calls[(calls["serial"] < self.notes["kept"]) & (calls["time"] <= self.monitor.newest)]
        try:
            self.monitor.relearn(calls)
            note(f"Learnt again, from {len(calls):,} calls up to {self.monitor.newest:%Y-%m-%d}.")
        except ValueError as error:
            note(f"Keeping what was learnt before: {error}")


def _settled(calls: pd.DataFrame) -> dict[str, str]:
    """What many rows have shown and a few cannot: the dates' order, and whether a column is id or number."""
    roles = calls.attrs.get("columns", {}) if len(calls) >= MANY_ROWS else {}
    found = {
        "date_order": calls.attrs.get("date_order"),
        "id": roles.get("id"),
        "number": roles.get("number"),
    }
    return {key: name for key, name in found.items() if name}


def _goes_back(times: list[int], latest: list[int]) -> bool:
    """Whether a file starts by repeating the `latest` calls. Late rows share only a few of their times."""
    start, end = min(times), min(max(times), latest[-1] - 1)  # the very latest time may have more calls
    new, known = (Counter(time for time in each if start <= time <= end) for each in (times, latest))
    return start <= latest[0] or (new & known).total() > 0.75 * (new | known).total()


def _ticks(times: Any) -> list[int]:
    return np.array(times, "datetime64[us]").view(np.int64).tolist()
