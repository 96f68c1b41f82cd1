"""`qlab watch`: a monitor on a live log.

The monitor, the position in the log and the alerts not yet sent are saved in one atomic file, and an alert is
saved before it is printed. After a crash, the rows since the last save are read again, to the same effect.
"""

import codecs
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from io import UnsupportedOperation
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from qlab._base.storage import atomic_path, write_text
from qlab.monitor.feed import DAY, Feed, among, to_ticks, to_times
from qlab.monitor.monitor import Monitor
from qlab.monitor.stream import PATIENCE
from qlab.tables.calls import NO_TIME, check_calls, parse_calls
from qlab.tables.delimited import whole_rows
from qlab.tables.files import is_table, read_rows

BLOCK_BYTES, CONTEXT_BYTES = 2**22, 2**16
POLL_SECONDS, IDLE_SECONDS = 0.2, 10  # between looks at the log; between checks for silence, and retries
COMMAND_SECONDS, COMMAND_TRIES = 60, 3
KEPT_DAYS, RELEARNING_DAYS, FIRST_RELEARNING_DAYS = 56, 7, 28
CALLS_VERSION = 1  # of the files that hold the kept days
QUOTED_LINES = 5  # a live log cannot wait longer for a quote to be closed
FEW_ROWS, MANY_ROWS = 3, 100
_PRINT_AND_RECORD = """import os, sys
sys.stdout.buffer.write(open(sys.argv[1], "rb").read()); sys.stdout.flush(); os.replace(*sys.argv[1:])"""

# Whole new rows, and the bytes before them in their file, or None if there are no new rows yet.
NewRows = tuple[bytes, bytes] | None


@contextmanager
def locked(state: Path) -> Iterator[None]:
    (folder := Path(f"{state}.watch")).mkdir(0o700, parents=True, exist_ok=True)
    try:
        with FileLock(folder / "lock", timeout=1):
            yield
    except Timeout:
        raise RuntimeError(f"Another qlab watch is using {state}.") from None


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
    stopping: bool = False

    def stop(self, *_: object) -> None:
        """Finish the rows at hand, save, and let `run` return."""
        self.stopping = True

    def run(self, history: pd.DataFrame | None = None, once: bool = False) -> None:
        """Follow the log until `stop` or, with `once`, to its end. `history` is what was just learnt."""
        self.folder, self.notes = Path(f"{self.state}.watch"), self.monitor.stream_.watch
        self.unsaved: list[pd.DataFrame] = []
        self.sender: Thread | None = None
        if not self.notes:
            self._begin(history)
        if self.source != "-" and not (self.notes["position"] or Path(self.source).is_file()):
            if once:
                raise FileNotFoundError(f"There is no file {self.source}.")
            _note(f"There is no file {self.source} yet. Waiting for it.")
        self.undelivered = self.notes["undelivered"].copy()
        self._publish()
        self._follow(once)
        self._send()
        if self.sender and not self.stopping:
            self.sender.join()
        self._save()
        if self.undelivered:
            _note(f"Alerts that wait for --on-alert at the next start: {len(self.undelivered)}.")

    def _begin(self, history: pd.DataFrame | None) -> None:
        for stale in [*self.folder.glob("*.parquet"), *self.folder.glob("printed")]:
            stale.unlink()
        # Learning again pays once the log is as long as the history, or long enough by itself.
        days = np.clip(round(7 * self.monitor.model_.weeks), RELEARNING_DAYS, FIRST_RELEARNING_DAYS)
        self.notes |= {
            "position": {},
            "layout": None,
            "settled": {},  # what many rows have shown about the columns, and a few could not
            "seen": None,  # the times that the current file may still repeat; None before its first call
            "heard": time.time(),
            "kept": 0,  # calls, so far
            "relearn at": self._times()[-1] + days * DAY,
            "unprinted": [],
            "undelivered": [],
        }
        if history is not None:
            self._settle(history)
            self._keep(history)

    def _follow(self, once: bool) -> None:
        piped, checked = self.source == "-", 0.0
        save_seconds = 1 if piped else 60  # only a file can be read again
        for rows in follow_input() if piped else follow_file(Path(self.source), self.notes["position"]):
            if rows:
                self._take(self._unseen(self._parse(*rows)))
            elif time.time() - checked > IDLE_SECONDS:
                checked = time.time()
                # The log's own clock, run on: this machine's may be in another zone.
                now = self._times()[-1] + int(1e6 * max(checked - self.notes["heard"], 0))
                self._update(pd.DataFrame(), now=to_times([now])[0])
                self._send()
            due = self.unsaved and time.time() - self.saved > save_seconds
            if due or self.notes["unprinted"] or self.undelivered != self.notes["undelivered"]:
                self._publish()
            if self.stopping or (once and not rows and not piped):
                break
            time.sleep(0 if rows else POLL_SECONDS)

    def _times(self) -> np.ndarray:
        """Of the last hours' calls."""
        model, stream = self.monitor.model_, self.monitor.stream_
        return stream.dated(model) if len(stream.recent) else model.last_calls.time

    def _parse(self, data: bytes, before: bytes) -> pd.DataFrame:
        """One row alone does not show which column is which, or that it belongs to an earlier call."""
        if not before:
            self.notes["seen"] = None
        is_start = len(before) < CONTEXT_BYTES
        earlier = self._rows(before if is_start else before.partition(b"\n")[2], is_start)
        if (rows := self._rows(data, not before.strip())).empty:
            return check_calls(pd.DataFrame())
        table = pd.concat([earlier, rows], ignore_index=True)
        settled = {
            key: name
            for key, name in self.notes["settled"].items()
            if key == "date_order" or (name in table and name not in self.columns.values())
        }
        try:
            calls = parse_calls(table, {**settled, **self.columns}, self.timezone or self.monitor.timezone)
        except ValueError as error:
            if len(table) > FEW_ROWS or not self.monitor.counts["calls"]:
                raise  # the log is at fault, and not one line. The position is not saved.
            _note(f"Rows left out: {len(rows)}. {error}")
            return check_calls(pd.DataFrame())
        self._settle(calls)
        calls = calls[calls.index >= len(earlier)]
        if lost := min(len(rows) - len(calls), calls.attrs["dropped"].get(NO_TIME, 0)):
            _note(f"Rows left out for want of a usable time: {lost:,}.")
        return calls.sort_values("time", kind="stable")

    def _rows(self, data: bytes, is_start: bool) -> pd.DataFrame:
        if not data.strip():
            return pd.DataFrame()
        path = Path("standard input" if self.source == "-" else self.source)
        content = _without_stray_quotes(data) if b'"' in data and _is_plain_text(path, data) else data
        read = partial(read_rows, path, content=content, text=True, encoding=self.encoding, ragged=True)
        # After a rotation or a restart, the writer may not repeat the header.
        if is_start and ((rows := read()).attrs["header"] or not self.notes["layout"]):
            self.notes["layout"] = rows.attrs["layout"]
            return rows
        return read(layout=self.notes["layout"])

    def _settle(self, calls: pd.DataFrame) -> None:
        roles = calls.attrs.get("columns", {}) if len(calls) >= MANY_ROWS else {}
        found = {"date_order": calls.attrs.get("date_order")} | {k: roles.get(k) for k in ("id", "number")}
        self.notes["settled"] |= {key: name for key, name in found.items() if name}

    def _unseen(self, calls: pd.DataFrame) -> pd.DataFrame:
        """A new file may go back over the history, or over the file before it. Those calls count once."""
        times = to_ticks(calls["time"])
        if self.notes["seen"] is None and len(times):
            self.notes["seen"] = _repeated(times, self._times())
        if not self.notes["seen"]:
            return calls
        horizon, known = self.notes["seen"][0], np.array(self.notes["seen"][1:], np.int64)
        seen = (times <= horizon) | among(times, known)
        self.notes["seen"] = [horizon, *known[~among(known, times)]]
        if seen.any():
            _note(f"Calls passed over, since the monitor has seen their time: {seen.sum():,}.")
        return calls[~seen]

    def _take(self, calls: pd.DataFrame) -> None:
        while len(calls):
            end = np.searchsorted(to_ticks(calls["time"]), self.notes["relearn at"]) + 1
            self._update(calls[:end])
            self._keep(calls[:end])
            calls, self.notes["heard"] = calls[end:], time.time()
            if self._times()[-1] >= self.notes["relearn at"]:
                self._relearn(self._times()[-1])

    def _update(self, calls: pd.DataFrame, now: Any = None) -> None:
        alerts = self.monitor.update(calls, overlap=False, now=now)
        text = alerts.to_json(orient="records", date_format="iso", date_unit="s", double_precision=5)
        self.notes["unprinted"] += map(json.dumps, json.loads(text))

    def _publish(self) -> None:
        self._save()
        if lines := self.notes["unprinted"]:
            _print_once(lines, self.folder / "printed")
            self.notes["unprinted"] = []
            self.undelivered += lines if self.on_alert else []
            self._save()
            (self.folder / "printed").unlink(missing_ok=True)
            self._send()

    def _send(self) -> None:
        busy = self.stopping or (self.sender and self.sender.is_alive())
        if self.on_alert and self.undelivered and not busy:
            self.sender = Thread(target=self._deliver, daemon=True)
            self.sender.start()

    def _deliver(self) -> None:
        """Give each waiting alert to the command. One that it cannot take holds up no other."""
        words = self.on_alert if os.name == "nt" else shlex.split(self.on_alert)  # Windows splits it
        # The command's output goes to standard error, so that standard output holds nothing but alerts.
        run = partial(subprocess.run, words, stdout=2, timeout=COMMAND_SECONDS, check=True)
        failures = 0
        while self.undelivered and failures < COMMAND_TRIES:
            time.sleep(failures)
            failed = False
            for line in self.undelivered.copy():
                try:
                    run(input=f"{line}\n".encode())
                    self.undelivered.remove(line)
                except (OSError, subprocess.SubprocessError) as error:
                    _note(f"--on-alert failed, and will be tried again: {error}")
                    failed = True
            failures += failed

    def _save(self) -> None:
        self._store_calls()
        self.notes["undelivered"] = self.undelivered.copy()
        self.monitor.save(self.state)
        self.saved = time.time()

    def _keep(self, calls: pd.DataFrame) -> None:
        """Calls get running numbers for ids, so that those stored just before a crash are stored once."""
        kept = pd.DataFrame(vars(self.monitor._feed(calls)))
        self.unsaved.append(kept.assign(id=self.notes["kept"] + np.arange(len(kept))))
        self.notes["kept"] += len(kept)

    def _store_calls(self) -> None:
        """One file a day, for the last weeks."""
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
        self.notes["relearn at"] = newest + RELEARNING_DAYS * DAY
        calls = pd.concat(map(pd.read_parquet, sorted(self.folder.glob("[0-9]*.parquet"))))
        calls = calls[(calls["id"] < self.notes["kept"]) & (calls["time"] <= newest)]
        try:
            self.monitor.relearn(Feed.of(**calls).in_order())
            _note(f"Learnt again, from {len(calls):,} calls.")
        except ValueError as error:
            _note(f"Keeping what was learnt before: {error}")


def _repeated(times: np.ndarray, known: np.ndarray) -> list[int]:
    """If a file starts by repeating `known` times: the time up to which it has no new call, and the rest."""
    horizon = known[-1] - PATIENCE  # later calls may be written yet, as they end
    start, end = times[0], min(times[-1], known[-1] - 1)  # the very latest time may have more calls
    new, old = (each[(start <= each) & (each <= end)] for each in (times, known))
    # Rows that are only late share few of their times with known calls.
    repeats = start <= horizon or among(new, old).sum() > 0.75 * max(len(new), len(old))
    return [horizon, *known[known > horizon]] if repeats else []


def follow_file(path: Path, position: dict[str, Any]) -> Iterator[NewRows]:
    """Rows from `position` on, which moves along. A file is known by the bytes before it, not by its name."""
    while True:
        rows = None
        with suppress(FileNotFoundError):  # it is being rotated
            rows = _next_rows(path, position)
        yield rows


def _next_rows(path: Path, position: dict[str, Any]) -> NewRows:
    file = _find(path, position)
    successor = _successor(file, path)  # looked for first, so that no row slips in before the switch
    rows = _read_on(file, position, finished=successor is not None)
    if rows or not successor:
        return rows
    if not _continues(successor, position):
        position.clear()
    position["inode"] = successor.stat().st_ino
    return _next_rows(path, position)


def _find(path: Path, position: dict[str, Any]) -> Path:
    """The file that was being read, which may have been renamed or copied away, or else `path` anew."""

    def moved(file: Path) -> bool:
        return file.stat().st_ino != position["inode"]

    if not position or (path.exists() and not moved(path) and _continues(path, position)):
        return path
    files = sorted(filter(Path.is_file, path.parent.glob("*")), key=lambda file: (moved(file), file != path))
    if found := next((file for file in files if _continues(file, position)), None):
        return found
    if path.exists():
        _note(f"{path.name} was replaced, and no copy of the old file is beside it. Reading it anew.")
        position.clear()
    return path


def _successor(file: Path, path: Path) -> Path | None:
    """The next file, if this one was rotated. Its writer may go on with it until the new one has text."""
    if file == path or not path.exists():
        return None
    stem, suffix = map(re.escape, (path.stem, path.suffix))
    rotated = re.compile(rf"{stem}({suffix}[._-][\d_-]+|[._-][\d_-]+{suffix})")
    written = {
        each: each.stat().st_mtime_ns for each in path.parent.glob("*") if rotated.fullmatch(each.name)
    }
    later = [each for each in written if each != file and written[each] > file.stat().st_mtime_ns]
    return min(later, key=written.__getitem__, default=path if path.stat().st_size else None)


def _continues(file: Path, position: dict[str, Any]) -> bool:
    if not (offset := position.get("offset")):
        return file.stat().st_ino == position.get("inode")
    with suppress(PermissionError):
        return _mark(_part(file, offset - CONTEXT_BYTES, offset)) == position["mark"]
    return False


def _read_on(file: Path, position: dict[str, Any], finished: bool) -> NewRows:
    offset = position.get("offset", 0)
    before, data = _part(file, offset - CONTEXT_BYTES, offset), _part(file, offset, offset + BLOCK_BYTES)
    if data and not _is_plain_text(file, _part(file, 0, 2)):  # which can only be read whole
        offset, before, data = 0, b"", file.read_bytes()
    elif _whole(data) or not finished:  # a finished file's last row needs no line end
        data = data[: _whole(data)]
    if not data:
        return None
    position.update(offset=offset + len(data), mark=_mark(before + data), inode=file.stat().st_ino)
    return data, before


def _part(file: Path, start: int, end: int) -> bytes:
    with file.open("rb") as stream:
        return stream.read(end - stream.seek(max(start, 0)))


def _mark(data: bytes) -> str:
    return hashlib.sha256(data[-CONTEXT_BYTES:]).hexdigest()


def follow_input() -> Iterator[NewRows]:
    """A thread reads standard input, since Windows cannot wait for a pipe with a time limit."""

    def listen(stream: Any) -> None:
        while block := stream.read(CONTEXT_BYTES):
            blocks.put(block)
        blocks.put(b"")

    blocks: Queue[bytes] = Queue(BLOCK_BYTES // CONTEXT_BYTES)
    Thread(target=listen, args=[getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)], daemon=True).start()
    before, waiting, ended = b"", b"", False
    while not ended:
        arrived = [blocks.get() for _ in range(blocks.qsize())]
        waiting, ended = waiting + b"".join(arrived), b"" in arrived
        end = len(waiting) if ended else _whole(waiting)
        yield (waiting[:end], before) if end else None
        before, waiting = (before + waiting[:end])[-CONTEXT_BYTES:], waiting[end:]


def _whole(data: bytes) -> int:
    """The length without a half-written last row."""
    end = whole_rows(data)
    if data.count(b"\n", end) > QUOTED_LINES:
        return data.rindex(b"\n") + 1
    return end or (len(data) if len(data) >= BLOCK_BYTES else 0)


def _is_plain_text(path: Path, start: bytes) -> bool:
    packed = is_table(path) and path.suffix.lower() not in (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
    return not packed and not start.startswith((codecs.BOM_LE, codecs.BOM_BE))


def _without_stray_quotes(data: bytes) -> bytes:
    """A writer that died within a row leaves a quote open, which would swallow the rows after it."""
    lines = data.splitlines(keepends=True)
    odd = deque(index for index, line in enumerate(lines) if line.count(b'"') % 2)
    while odd:
        opening = odd.popleft()
        if odd and odd[0] - opening <= QUOTED_LINES:
            odd.popleft()
        else:
            lines[opening] = lines[opening].replace(b'"', b"")
    return b"".join(lines)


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


def _note(words: str) -> None:
    print(words, file=sys.stderr, flush=True)
