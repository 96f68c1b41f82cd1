"""`qlab watch`: a monitor on a live log.

The monitor, the position in the log and the alerts not yet sent are saved in one atomic file, and an alert is
saved before it is printed. After a crash, the rows since the last save are read again, to the same effect.
"""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from io import UnsupportedOperation
from pathlib import Path
from threading import Event, Thread
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from qlab._base.storage import atomic_path, write_text
from qlab.monitor.feed import DAY, Feed, to_ticks, to_times
from qlab.monitor.follow import LogReader, follow_file, follow_input, note
from qlab.monitor.monitor import Monitor

POLL_SECONDS, SILENCE_SECONDS = 0.2, 10  # between looks at the log, and between checks for a silent feed
COMMAND_SECONDS = 60  # the time limit of --on-alert
LONGEST_BACKOFF, LAST_BACKOFF = 60, 2  # seconds between its retries: while watching, and at the log's end
KEPT_DAYS, FIRST_RELEARNING_DAYS = 56, 28
CALLS_VERSION = 1  # of the files that hold the kept days
_PRINT_AND_RECORD = """import os, sys
sys.stdout.buffer.write(open(sys.argv[1], "rb").read()); sys.stdout.flush(); os.replace(*sys.argv[1:])"""


@contextmanager
def locked(state: Path) -> Iterator[None]:
    (folder := Path(f"{state}.watch")).mkdir(0o700, parents=True, exist_ok=True)
    try:
        with FileLock(folder / "lock", timeout=1):
            yield
    except Timeout:
        raise RuntimeError(f"Another qlab watch is using {state}.") from None


class AlertCommand(Thread):
    """Gives each line of `waiting` to the user's command, and removes it once that succeeds."""

    def __init__(self, command: str, waiting: list[str]) -> None:
        super().__init__(daemon=True)
        try:
            self.words = command if os.name == "nt" else shlex.split(command)  # Windows splits it itself
        except ValueError as error:
            raise ValueError(f"--on-alert cannot be split into words: {error}.") from None
        self.waiting, self.wake, self.closing = waiting, Event(), False

    def run(self) -> None:
        """Retry with exponential back-off. A new alert sets `wake`, and so does not wait for it."""
        # The command's output goes to standard error, so that standard output holds nothing but alerts.
        run = partial(subprocess.run, self.words, stdout=2, timeout=COMMAND_SECONDS, check=True)
        backoff = 1
        while True:
            self.wake.clear()
            closing = self.closing  # read first, so that the last alerts get a try
            for line in self.waiting.copy():  # one that the command cannot take holds up no other
                try:
                    run(input=f"{line}\n".encode())
                    self.waiting.remove(line)
                except (OSError, subprocess.SubprocessError) as error:
                    note(f"--on-alert failed, and will be tried again: {error}")
            if closing and (not self.waiting or backoff > LAST_BACKOFF):
                return
            self.wake.wait(backoff)
            backoff = min(2 * backoff, LONGEST_BACKOFF) if self.waiting else 1


@dataclass
class Watch:
    """Feeds a monitor from `source`, a path or "-", and keeps both in the file `state`."""

    monitor: Monitor
    source: str
    state: Path
    columns: Mapping[str, str]
    timezone: str | None = None
    encoding: str | None = None
    on_alert: str = ""
    relearn_days: int = 7  # 0 for never
    stopping: bool = False

    def stop(self, *_: object) -> None:
        """Finish the rows at hand, save, and let `run` return."""
        self.stopping = True

    def run(self, history: pd.DataFrame | None = None, once: bool = False) -> None:
        """Follow the log until `stop` or, with `once`, to its end. `history` is what was just learnt."""
        self.folder, self.checkpoint = Path(f"{self.state}.watch"), self.monitor.stream_.checkpoint
        zone = self.timezone or self.monitor.timezone
        self.reader = LogReader(self.source, self.columns, zone, self.encoding, self.checkpoint)
        self.unsaved: list[pd.DataFrame] = []
        if not self.checkpoint:
            self._begin(history)
        if self.source != "-" and not (self.checkpoint["position"] or Path(self.source).is_file()):
            if once:
                raise FileNotFoundError(f"There is no file {self.source}.")
            note(f"There is no file {self.source} yet. Waiting for it.")
        self.undelivered = self.checkpoint["undelivered"].copy()
        self.command = AlertCommand(self.on_alert, self.undelivered)
        self._publish()
        if self.on_alert:
            self.command.start()
        self._follow(once)
        self.command.closing = True
        if not self.stopping:
            self.command.wake.set()
        while self.command.is_alive() and not self.stopping:
            self.command.join(POLL_SECONDS)
        self._save()
        if self.undelivered:
            note(f"Alerts that wait for --on-alert at the next start: {len(self.undelivered)}.")

    def _begin(self, history: pd.DataFrame | None) -> None:
        for stale in [*self.folder.glob("*.parquet"), *self.folder.glob("printed")]:
            stale.unlink()
        # The first relearning waits until the log is as long as the history, or long enough by itself.
        first_days = min(round(7 * self.monitor.model_.weeks), FIRST_RELEARNING_DAYS)
        self.checkpoint |= {
            "position": {},
            "layout": None,  # the log's separator, encoding and header
            "columns": {},
            "overlap": None,  # the times that the current file may still repeat; None before its first call
            "last row at": time.time(),
            "calls kept": 0,
            "learnt at": self._times()[-1] + max(first_days - self.relearn_days, 0) * DAY,
            "unprinted": [],
            "undelivered": [],
        }
        if history is not None:
            self.reader.remember_columns(history)
            self._keep(history)

    def _follow(self, once: bool) -> None:
        piped, checked, checkpoint = self.source == "-", 0.0, self.checkpoint
        save_seconds = 1 if piped else 60  # only a file can be read again
        for chunk in follow_input() if piped else follow_file(Path(self.source), checkpoint["position"]):
            if chunk:
                self._take(self.reader.new_calls(chunk, self._times(), self.monitor.counts["calls"] > 0))
            elif time.time() - checked > SILENCE_SECONDS:
                checked = time.time()
                # The last call's time plus the wait since then: this machine's clock may be in another zone.
                now = self._times()[-1] + int(1e6 * max(checked - checkpoint["last row at"], 0))
                self._update(pd.DataFrame(), now=to_times([now])[0])
            new_file = chunk and not chunk.context  # the old one may be gone, and could not be read again
            due = new_file or (self.unsaved and time.time() - self.saved_at > save_seconds)
            if due or checkpoint["unprinted"] or self.undelivered != checkpoint["undelivered"]:
                self._publish()
            if self.stopping or (once and not chunk and not piped):
                break
            time.sleep(0 if chunk else POLL_SECONDS)

    def _times(self) -> np.ndarray:
        """The times of the calls that the monitor has seen in the last hours."""
        model, stream = self.monitor.model_, self.monitor.stream_
        return stream.trusted_times(model) if len(stream.recent) else model.last_calls.time

    def _take(self, calls: pd.DataFrame) -> None:
        """Give the calls to the monitor, stopping to relearn at each time that this is due."""
        while len(calls):
            due = self.checkpoint["learnt at"] + (self.relearn_days or np.inf) * DAY
            end = np.searchsorted(to_ticks(calls["time"]), due) + 1
            self._update(calls[:end])
            self._keep(calls[:end])
            calls, self.checkpoint["last row at"] = calls[end:], time.time()
            if self._times()[-1] >= due:
                self._relearn(self._times()[-1])

    def _update(self, calls: pd.DataFrame, now: Any = None) -> None:
        alerts = self.monitor.update(calls, overlap=False, now=now)
        text = alerts.to_json(orient="records", date_format="iso", date_unit="s", double_precision=5)
        self.checkpoint["unprinted"] += map(json.dumps, json.loads(text))

    def _publish(self) -> None:
        """Save, print the new alerts, and pass them on to the command."""
        self._save()
        if lines := self.checkpoint["unprinted"]:
            _print_once(lines, self.folder / "printed")
            self.checkpoint["unprinted"] = []
            self.undelivered += lines if self.on_alert else []
            self._save()
            (self.folder / "printed").unlink(missing_ok=True)
            self.command.wake.set()

    def _save(self) -> None:
        self._store_calls()
        self.checkpoint["undelivered"] = self.undelivered.copy()
        self.monitor.save(self.state)
        self.saved_at = time.time()

    def _keep(self, calls: pd.DataFrame) -> None:
        """Keep calls to relearn from. They are numbered, so that a crash cannot store one twice."""
        kept = pd.DataFrame(vars(self.monitor._feed(calls)))
        self.unsaved.append(kept.assign(id=self.checkpoint["calls kept"] + np.arange(len(kept))))
        self.checkpoint["calls kept"] += len(kept)

    def _store_calls(self) -> None:
        """Write the kept calls to one file a day, and delete the days that are too old."""
        if not self.unsaved:
            return
        calls, self.unsaved = pd.concat(self.unsaved), []
        oldest = (self._times()[-1] // DAY - KEPT_DAYS) * DAY
        calls, first_id = calls[calls["time"] >= oldest], calls["id"].min()
        for day, rows in calls.groupby(calls["time"].to_numpy() // DAY):
            if (path := self.folder / f"{np.datetime64(int(day), 'D')}.parquet").exists():
                stored = pd.read_parquet(path)
                rows = pd.concat([stored[stored["id"] < first_id], rows])
            rows.attrs = {"format_version": CALLS_VERSION}
            with atomic_path(path) as scratch:
                rows.to_parquet(scratch, index=False)
        for path in self.folder.glob("[0-9]*.parquet"):
            if to_ticks(path.stem) < oldest:
                path.unlink()

    def _relearn(self, newest: int) -> None:
        self._store_calls()
        self.checkpoint["learnt at"] = newest
        days = map(pd.read_parquet, sorted(self.folder.glob("[0-9]*.parquet")))
        kept = (day[(day["id"] < self.checkpoint["calls kept"]) & (day["time"] <= newest)] for day in days)
        calls = Feed.of(**pd.concat(kept)).in_order()
        try:
            self.monitor.relearn(calls)
            note(f"Learnt again, from {len(calls):,} calls.")
        except ValueError as error:
            note(f"Keeping what was learnt before: {error}")


def _print_once(lines: list[str], receipt: Path) -> None:
    """Print `lines`, unless `receipt` shows that they were printed before a crash.

    Printing and recording it are two steps, and a kill between them would repeat or lose an alert. So a
    small process of its own takes both, and finishes them even if this one is killed.
    """
    text = "".join(f"{line}\n" for line in lines)
    if receipt.exists() and receipt.read_text() == text:
        return
    try:
        output = sys.stdout.fileno()
    except UnsupportedOperation:  # captured inside this process, so it ends with it
        print(text, end="")
        return
    write_text(waiting := receipt.with_suffix(".waiting"), text)
    program = [sys.executable, "-I", "-S", "-c", _PRINT_AND_RECORD, str(waiting), str(receipt)]
    if subprocess.call(program, stdout=output, stderr=subprocess.DEVNULL, start_new_session=True):
        raise OSError("Standard output is closed or full. The alerts will be printed at the next start.")
