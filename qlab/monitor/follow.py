"""New calls from a live log: a file that grows and is rotated, or standard input."""

import codecs
import hashlib
import os
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd

from qlab.monitor.feed import among, to_ticks
from qlab.monitor.stream import MAX_LATENESS
from qlab.tables.calls import NO_TIME, check_calls, parse_calls
from qlab.tables.delimited import whole_rows
from qlab.tables.files import is_table, read_rows

BLOCK_BYTES, CONTEXT_BYTES = 2**22, 2**16  # the most that is read at once; how much is looked back at
QUOTED_LINES = 5  # a live log cannot wait longer for a quote to be closed
FEW_ROWS, MANY_ROWS = 3, 100
KEEP_OPEN = os.name != "nt"  # Windows would not let the writer rename an open file


class Chunk(NamedTuple):
    data: bytes  # whole new rows
    context: bytes  # what comes just before them; empty at the start of a file


@dataclass
class LogReader:
    """Turns the chunks of `source`, a path or "-", into calls. It notes its progress in `checkpoint`."""

    source: str
    columns: Mapping[str, str]
    timezone: str | None
    encoding: str | None
    checkpoint: dict[str, Any]

    def new_calls(self, chunk: Chunk, known: np.ndarray, started: bool) -> pd.DataFrame:
        """The chunk's calls, without those that a new file repeats from the history or the file before it.

        `known` are the times of the monitor's latest calls, and `started` says that some came from this log.
        """
        calls = self._parse(chunk, started)
        times = to_ticks(calls["time"])
        overlap = self.checkpoint["overlap"] if chunk.context else None
        if overlap is None and len(times):
            overlap = _overlap(times, known)
        if overlap:
            horizon, later = overlap[0], np.array(overlap[1:], np.int64)
            if (seen := (times <= horizon) | among(times, later)).any():
                note(f"Calls passed over, since the monitor has seen their time: {seen.sum():,}.")
            calls, overlap = calls[~seen], [horizon, *later[~among(later, times)]]
        self.checkpoint["overlap"] = overlap
        return calls

    def remember_columns(self, calls: pd.DataFrame) -> None:
        """Keep what many rows show and a few cannot: the order of dates, and the id and number columns."""
        roles = calls.attrs.get("columns", {}) if len(calls) >= MANY_ROWS else {}
        found = {"date_order": calls.attrs.get("date_order")} | {k: roles.get(k) for k in ("id", "number")}
        self.checkpoint["columns"] |= {role: name for role, name in found.items() if name}

    def _parse(self, chunk: Chunk, started: bool) -> pd.DataFrame:
        """With its context, since one row cannot show its columns, or that it belongs to an earlier call."""
        is_start = len(chunk.context) < CONTEXT_BYTES
        earlier = self._rows(chunk.context if is_start else chunk.context.partition(b"\n")[2], is_start)
        if (rows := self._rows(chunk.data, not chunk.context.strip())).empty:
            return check_calls(pd.DataFrame())
        table = pd.concat([earlier, rows], ignore_index=True)
        remembered = {
            role: name
            for role, name in self.checkpoint["columns"].items()
            if role == "date_order" or (name in table and name not in self.columns.values())
        }
        try:
            calls = parse_calls(table, {**remembered, **self.columns}, self.timezone)
        except ValueError as error:
            if len(table) > FEW_ROWS or not started:
                raise  # the log is at fault, and not one line. The position is not saved.
            note(f"Rows left out: {len(rows)}. {error}")
            return check_calls(pd.DataFrame())
        self.remember_columns(calls)
        calls = calls[calls.index >= len(earlier)]
        if lost := min(len(rows) - len(calls), calls.attrs["dropped"].get(NO_TIME, 0)):
            note(f"Rows left out for want of a usable time: {lost:,}.")
        return calls.sort_values("time", kind="stable")

    def _rows(self, data: bytes, is_start: bool) -> pd.DataFrame:
        if not data.strip():
            return pd.DataFrame()
        path = Path("standard input" if self.source == "-" else self.source)
        content = _without_stray_quotes(data) if b'"' in data and _is_plain_text(path, data) else data
        read = partial(read_rows, path, content=content, text=True, encoding=self.encoding, ragged=True)
        # After a rotation or a restart, the writer may not repeat the header.
        if is_start and ((rows := read()).attrs["header"] or not self.checkpoint["layout"]):
            self.checkpoint["layout"] = rows.attrs["layout"]
            return rows
        return read(layout=self.checkpoint["layout"])


def _overlap(times: np.ndarray, known: np.ndarray) -> list[int]:
    """What a new file that starts with `times` repeats, or an empty list if it repeats nothing.

    The first entry is a horizon, up to which every call is known. The rest are the known times after it.
    """
    horizon = known[-1] - MAX_LATENESS  # later calls may be written yet, as they end
    start, end = times[0], min(times[-1], known[-1] - 1)  # the very latest time may have more calls
    new, old = (each[(start <= each) & (each <= end)] for each in (times, known))
    # Rows that are only late share few of their times with known calls.
    repeats = start <= horizon or among(new, old).sum() > 0.75 * max(len(new), len(old))
    return [horizon, *known[known > horizon]] if repeats else []


def follow_file(path: Path, position: dict[str, Any]) -> Iterator[Chunk | None]:
    """The rows after `position`, which is kept up to date; None while there are no new ones.

    A position is an inode, an offset and a hash of the bytes before it, so it outlives a rename or a copy.
    """
    while True:
        try:
            with _find(path, position).open("rb", buffering=0) as file:
                yield from _follow_open_file(file, path, position)
        except FileNotFoundError:  # it is being rotated
            yield None


def _follow_open_file(file: BinaryIO, path: Path, position: dict[str, Any]) -> Iterator[Chunk | None]:
    """Until it is truncated or has a successor. An open file can be finished even if rotation deletes it."""
    position["inode"] = os.fstat(file.fileno()).st_ino
    while not file.closed and _matches(file, position):
        successor = _successor(file, path)  # looked for first, so that no row slips in before the switch
        finished = successor is not None and not _path_matches(successor, position)
        chunk = _read_on(file, path, position, finished)
        if successor and not chunk:
            if finished:
                position.clear()
            position["inode"] = successor.stat().st_ino
            return
        if not KEEP_OPEN:
            file.close()
        yield chunk


def _find(path: Path, position: dict[str, Any]) -> Path:
    """The file that was being read, which may have been renamed or copied away, or else `path` anew."""
    if not position:
        return path
    files = _files_beside(path)
    same = [file for file, status in files.items() if status.st_ino == position.get("inode")]
    if found := next((file for file in [*same, path, *files] if _path_matches(file, position)), None):
        return found
    if path.exists():
        note(f"{path.name} was replaced, and no copy of the old file is beside it. Reading it anew.")
        position.clear()
    return path


def _successor(file: BinaryIO, path: Path) -> Path | None:
    """The next file, if this one was rotated. Its writer may go on with it until the new one has text."""
    current = os.fstat(file.fileno())
    with suppress(FileNotFoundError):
        if not os.path.samestat(newest := path.stat(), current):
            stem, suffix = map(re.escape, (path.stem, path.suffix))
            rotated = re.compile(rf"{stem}({suffix}[._-][\d_-]+|[._-][\d_-]+{suffix})")
            later = {
                other: status.st_mtime_ns
                for other, status in _files_beside(path).items()
                if rotated.fullmatch(other.name)
                and status.st_mtime_ns > current.st_mtime_ns
                and status.st_ino != current.st_ino
            }
            return min(later, key=later.__getitem__, default=path if newest.st_size else None)
    return None


def _files_beside(path: Path) -> dict[Path, os.stat_result]:
    files = {}
    for file in path.parent.glob("*"):
        with suppress(OSError):  # rotation may remove it meanwhile
            if file.is_file():
                files[file] = file.stat()
    return files


def _matches(file: BinaryIO, position: dict[str, Any]) -> bool:
    """Whether `position` is a place in this file."""
    if not (offset := position.get("offset")):
        return os.fstat(file.fileno()).st_ino == position.get("inode")
    return _digest(_read(file, offset - CONTEXT_BYTES, offset)) == position["sha256"]


def _path_matches(path: Path, position: dict[str, Any]) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _matches(file, position)
    return False


def _read_on(file: BinaryIO, path: Path, position: dict[str, Any], finished: bool) -> Chunk | None:
    offset = position.get("offset", 0)
    context, data = _read(file, offset - CONTEXT_BYTES, offset), _read(file, offset, offset + BLOCK_BYTES)
    if data and not _is_plain_text(path, _read(file, 0, 2)):  # other formats can only be read whole
        offset, context, data = 0, b"", _read(file, 0, os.fstat(file.fileno()).st_size)
    elif (end := _complete_length(data)) or not finished:  # a finished file's last row needs no line end
        data = data[:end]
    if not data:
        return None
    position.update(offset=offset + len(data), sha256=_digest(context + data))
    return Chunk(data, context)


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    return file.read(end - file.seek(max(start, 0)))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data[-CONTEXT_BYTES:]).hexdigest()


def follow_input() -> Iterator[Chunk | None]:
    """A thread reads standard input, since Windows cannot wait for a pipe with a time limit."""

    def listen(stream: Any) -> None:
        while block := stream.read(CONTEXT_BYTES):
            blocks.put(block)
        blocks.put(b"")

    blocks: Queue[bytes] = Queue(BLOCK_BYTES // CONTEXT_BYTES)
    Thread(target=listen, args=[getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)], daemon=True).start()
    context, waiting, ended = b"", b"", False
    while not ended:
        arrived = [blocks.get() for _ in range(blocks.qsize())]
        waiting, ended = waiting + b"".join(arrived), b"" in arrived
        end = len(waiting) if ended else _complete_length(waiting)
        yield Chunk(waiting[:end], context) if end else None
        context, waiting = (context + waiting[:end])[-CONTEXT_BYTES:], waiting[end:]


def _complete_length(data: bytes) -> int:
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


def note(words: str) -> None:
    print(words, file=sys.stderr, flush=True)
