"""`qlab watch`: a monitor on a live log.

The monitor, the position in the log and the newest alerts are saved in one atomic file before those alerts
go to their outboxes. After a crash, the rows since the last save are read again, to the same effect.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from qlab._base.storage import read_json, write_json
from qlab.monitor.archive import Archive
from qlab.monitor.episodes import SEVERITIES, SILENT_FEED
from qlab.monitor.feed import to_times
from qlab.monitor.follow import FileFollower, InputFollower, names_many, note
from qlab.monitor.live import LiveLog
from qlab.monitor.monitor import Monitor
from qlab.monitor.outbox import COMMAND_SECONDS, Outbox, Pager, overdue, print_once
from qlab.tables.call_files import Chunk, logs_at
from qlab.tables.legs import Reading

POLL_SECONDS, CHECK_SECONDS = 0.2, 10  # between looks at the log; between checks for silence, with a status
STALE_SECONDS = 300  # a watch whose status is older has stopped
BLIND_ROWS = 20  # this many unusable rows, with fewer usable ones among them, are a fault
STATUS, STATUS_VERSION = "qlab watch status", 1


def watch_folder(state: Path) -> Path:
    return Path(f"{state}.watch")


@contextmanager
def locked(state: Path) -> Iterator[None]:
    watch_folder(state).mkdir(0o700, parents=True, exist_ok=True)
    try:
        with FileLock(watch_folder(state) / "lock", timeout=1, mode=0o600):
            yield
    except Timeout:
        raise RuntimeError(f"Another qlab watch is using {state}.") from None


def own_line(event: str, signal: str, message: str) -> dict[str, str]:
    """A line about the watch itself, in the form of an alert. Its time is this machine's."""
    now = time.strftime("%Y-%m-%dT%H:%M:%S")
    about = {"kind": "watch", "severity": SEVERITIES[-1], "message": message}
    return {"event": event, "at": now, "raised": now, "signal": signal, **about}


def read_status(state: Path) -> dict[str, Any]:
    """How the watch of `state` is doing. It is `healthy` if there are no `problems`."""
    folder = watch_folder(state)
    if not (folder / "status.json").exists():
        return {"healthy": False, "problems": {"stopped": f"No watch has run with the state {state}."}}
    stored = read_json(folder / "status.json", STATUS, STATUS_VERSION)
    problems, age = stored["faults"], round(time.time() - stored["checked"])
    if stored["silent"]:
        problems[SILENT_FEED] = "No calls are arriving."
    if age > STALE_SECONDS:
        problems["stopped"] = f"The log was last looked at {age:,} seconds ago."
    for outbox in ("output", "pager"):
        if overdue(folder / outbox):
            problems[outbox] = f"Alerts are waiting for the {outbox}."
    figures = {"seconds_since_check": age, "last_call": stored["last_call"], "counts": stored["counts"]}
    return {"healthy": not problems, "problems": problems, **figures}


@dataclass
class Watch:
    """Feeds a monitor from `source`, a path or "-", and keeps both in the file `state`.

    `run` needs the state's lock. `finish` must follow without it, so that a slow pager blocks no later run.
    """

    monitor: Monitor
    source: str
    state: Path
    reading: Reading
    pager: Pager | None = None
    min_severity: str = SEVERITIES[0]  # for paging
    ended: bool = False  # whether an alert's end is an event too
    relearn_days: int = 7  # 0 for never
    stopping: bool = False

    def __post_init__(self) -> None:
        self.folder, self.checkpoint = watch_folder(self.state), self.monitor.stream_.checkpoint
        self.archive = Archive(self.folder)
        self.output = Outbox(self.folder / "output", print_once)
        self.pages = Outbox(self.folder / "pager", self.pager or print_once)  # not started without a pager
        self.serial, self.unsaved, self.saved_at = count(), False, 0.0
        self.faults: dict[str, str] = {}  # each is raised once, however many runs it lasts
        with suppress(OSError, ValueError):
            self.faults = read_json(self.folder / "status.json", STATUS, STATUS_VERSION)["faults"]

    def stop(self, *_: object) -> None:
        """Finish the rows at hand, save, and let `run` return."""
        self.stopping = True

    def run(self, history: pd.DataFrame | None = None, once: bool = False) -> None:
        """Follow the log until `stop` or, with `once`, to its end. `history` is what was just learnt."""
        self.unsaved = not self.checkpoint  # what a first start has learnt is saved at once
        self._open(history)
        if self._is_due(0):
            self._publish()
        self.output.start()
        if self.pager:
            self.pages.start()
        try:
            self._follow(once)
        except Exception as error:
            self.pages.put(self._to_page(self._fault("watch stopped", str(error))))
            self._close()
            raise  # and nothing is saved, so the next start reads these rows again
        self._close()

    def _close(self) -> None:
        self.follower.close()
        self.output.close()
        self.output.join(COMMAND_SECONDS)
        self._check_output()
        self._write_status()

    def finish(self) -> list[str]:
        """Give the pager its last tries, and return what is wrong."""
        self.pages.close()
        while self.pages.is_alive():
            self.pages.join(POLL_SECONDS)
            if self.stopping:
                break
        problems = list(self.faults.values())
        if waiting := len(self.pages.waiting()):
            words = f"Alerts that wait for --on-alert at the next start: {waiting}."
            if not self.pager or self.stopping:
                note(words)
            else:
                problems.append(words)
        return problems

    def _open(self, history: pd.DataFrame | None) -> None:
        checkpoint = self.checkpoint
        place = Path(self.source).expanduser().absolute()
        is_known = checkpoint.get("source") == str(place)  # it may then be missing, while it is rotated
        if not (is_known or self.source == "-" or place.is_file() or place.is_dir() or logs_at(place)):
            raise FileNotFoundError(f"There is no file {self.source}.")
        if not checkpoint:
            self.monitor.begin(self.archive, history)
            checkpoint |= _first_checkpoint(self.monitor)
            self.faults = {}
        elif "position" in checkpoint:
            _upgrade(checkpoint, self.monitor, place)
        checkpoint["source"] = str(place)
        self.log = LiveLog(self.monitor, self.reading, checkpoint["log"], names_many(place))
        if history is not None:
            self.log.settle(history)
        memory = checkpoint["follower"]
        self.follower = (
            InputFollower(memory) if self.source == "-" else FileFollower(place, memory, self.state)
        )

    def _follow(self, once: bool) -> None:
        piped, checked, done = self.source == "-", 0.0, False
        save_seconds = 1 if piped else 60  # only a file can be read again
        while not done:
            start, files = time.monotonic(), self.checkpoint["log"]["file"]
            chunks = self.follower.read()
            pause = max(POLL_SECONDS, 10 * (time.monotonic() - start))  # a huge folder is listed more rarely
            if chunks:
                self._take(chunks)
            done = self.stopping or self.follower.ended or (once and not piped and not chunks)
            if done or time.time() - checked > CHECK_SECONDS:
                checked = time.time()
                self._check(once, quiet=not chunks)
            new_file = self.checkpoint["log"]["file"] > files  # the old one may be gone for good
            if done or new_file or self._is_due(save_seconds):
                self._publish()
            if not (chunks or done):
                time.sleep(min(pause, CHECK_SECONDS))

    def _is_due(self, save_seconds: float) -> bool:
        has_news = self.checkpoint["unprinted"] or self.checkpoint["undelivered"]
        return bool(has_news) or (self.unsaved and time.time() - self.saved_at > save_seconds)

    def _take(self, chunks: list[Chunk]) -> None:
        batch = self.log.read(chunks, self.follower.behind)
        before, checkpoint = self.monitor.counts, self.checkpoint
        if len(batch.added) or len(batch.withdrawn):
            self._update(batch.added, withdrawn=batch.withdrawn)
        self.log.forget()
        self.unsaved = True
        if self.monitor.counts["calls"] > before["calls"]:
            checkpoint["last row at"] = time.time() + batch.lag / 1e6
        too_late = max(self.monitor.counts["too late"] - before["too late"], 0)
        if batch.unreadable + too_late > batch.readable - too_late:
            checkpoint["unusable rows"] += batch.unreadable + too_late
        elif batch.readable:
            checkpoint["unusable rows"] = 0
        if self.log.failure or checkpoint["unusable rows"] >= BLIND_ROWS:
            cause = self.log.failure or "Its latest rows have no usable time, or come hours too late."
            self._queue(self._fault("unreadable log", f"Calls in {self.source} are being missed. {cause}"))
        elif batch.readable:
            self.faults.pop("unreadable log", None)

    def _check(self, once: bool, quiet: bool) -> None:
        """Look for what no row can show: silence, a missing log and a failing output."""
        self.faults.pop("watch stopped", None)
        if quiet:
            # The last call's time plus the wait since then: this machine's clock may be in another zone.
            waited = max(time.time() - self.checkpoint["last row at"], 0)
            self._update(pd.DataFrame(), now=self._last_call() + np.timedelta64(int(1e6 * waited), "us"))
        if self.follower.missing:  # which pages nobody until the silence is unusual, as rotation may do this
            self.faults["missing log"] = f"There is no file {self.source}."
        else:
            self.faults.pop("missing log", None)
        self._check_output()
        if self.output.failure and not (self.pager or once):
            raise OSError(self.output.failure)
        self._write_status()

    def _last_call(self) -> np.datetime64:
        """Even if the monitor still doubts its date: a feed that is back after days may fail again."""
        recent = self.monitor.stream_.recent.time
        return to_times(recent if len(recent) else self.monitor.recent_times())[-1]

    def _check_output(self) -> None:
        if self.output.failure or (self.output.closing and self.output.waiting()):
            cause = self.output.failure or "Alerts cannot be printed, since nothing reads standard output."
            self.pages.put(self._to_page(self._fault("output", cause)))
            self.pages.wake.set()
        elif not self.output.waiting():
            self.faults.pop("output", None)

    def _update(self, calls: pd.DataFrame, **options: Any) -> None:
        events = self.monitor.follow(
            calls, self.archive, relearn_days=self.relearn_days, ended=self.ended, **options
        )
        for words in events.attrs["notes"]:
            note(words)
        text = events.to_json(orient="records", date_format="iso", date_unit="s", double_precision=5)
        self._queue(json.loads(text))

    def _fault(self, signal: str, message: str) -> list[dict[str, str]]:
        """Record a fault of the watch itself, and return its line if it is new."""
        is_new = signal not in self.faults
        self.faults[signal] = message
        return [own_line("raised", signal, message)] if is_new else []

    def _queue(self, events: list[dict[str, Any]]) -> None:
        if events:
            self.checkpoint["unprinted"][self._name()] = "".join(map(_line, events))
            self.checkpoint["undelivered"] |= self._to_page(events)

    def _to_page(self, events: list[dict[str, Any]]) -> dict[str, str]:
        """A silent feed is paged however mild it is, since the watch is then blind."""
        paged = SEVERITIES[SEVERITIES.index(self.min_severity) :]
        chosen = [
            each for each in events if each["severity"] in paged or SILENT_FEED in each.get("signals", "")
        ]
        return {self._name(): _line(event) for event in chosen if self.pager}

    def _name(self) -> str:
        return f"{time.time_ns()}-{next(self.serial):09d}.json"

    def _publish(self) -> None:
        """Save, and hand the new lines to their outboxes. They go out even if the state cannot be saved."""
        self._save()
        checkpoint = self.checkpoint
        if checkpoint["unprinted"] or checkpoint["undelivered"]:
            self.output.put(checkpoint["unprinted"])
            self.pages.put(checkpoint["undelivered"])
            checkpoint.update(unprinted={}, undelivered={})
            self._save()
            self.output.wake.set()
            self.pages.wake.set()

    def _save(self) -> None:
        self.saved_at = time.time()
        self.log.store()
        try:
            self.archive.store()
            self.monitor.save(self.state)
        except OSError as error:
            self._queue(self._fault("state", f"{self.state} cannot be saved: {error}"))
        else:
            self.unsaved = False
            self.faults.pop("state", None)

    def _write_status(self) -> None:
        alerts = self.monitor.alerts
        status = {
            "checked": time.time(),
            "faults": self.faults,
            "silent": bool((alerts["ended"].isna() & alerts["signals"].str.contains(SILENT_FEED)).any())
            and time.time() - self.checkpoint["last row at"] > CHECK_SECONDS,
            "last_call": str(self._last_call().astype("M8[s]")),
            "counts": self.monitor.counts,
        }
        with suppress(OSError):  # the status then grows stale, which is a problem too
            write_json(self.folder / "status.json", STATUS, STATUS_VERSION, status)


def _line(event: dict[str, Any]) -> str:
    return json.dumps(event) + "\n"


def _first_checkpoint(monitor: Monitor) -> dict[str, Any]:
    return {
        "follower": {},
        "log": LiveLog.first_memory(monitor),
        "last row at": time.time(),  # or later, by the time until the next export is due
        "unusable rows": 0,
        "unprinted": {},  # by their names in the outboxes
        "undelivered": {},
    }


def _upgrade(checkpoint: dict[str, Any], monitor: Monitor, place: Path) -> None:
    """Up to format 2, a watch followed one file, kept no legs, and held its waiting lines in the state."""
    old = {key: checkpoint.pop(key) for key in ("position", "layout", "columns", "overlap")}
    lines = {key: checkpoint[key] for key in ("unprinted", "undelivered")}
    lines["undelivered"] += lines["unprinted"]
    checkpoint |= _first_checkpoint(monitor) | {"last row at": checkpoint["last row at"]}
    for key, texts in lines.items():
        events = [{"event": "raised", **json.loads(text)} for text in texts]
        checkpoint[key] = {f"{time.time_ns()}-{n:09d}.json": _line(event) for n, event in enumerate(events)}

    # That monitor learnt Asterisk's times as they were written, so it must go on getting them so.
    log = checkpoint["log"]
    log.update(settled=old["columns"] | {"clock": "local"}, accepted=monitor.counts["calls"] > 0)
    log["layout"] = old["layout"] if old["layout"] and old["layout"]["header"] else None
    checkpoint["follower"] = {"newest change": checkpoint["last row at"]}
    if old["position"].get("offset"):
        log["file"] = 1
        position = {key: old["position"][key] for key in ("offset", "sha256")}
        checkpoint["follower"] |= {
            "files": 1,
            "positions": {"1": position},
            "names": {str(place): {"number": "1"}},
        }
