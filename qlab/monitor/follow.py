"""The new bytes of a live log: a file that grows and is rotated, a folder or pattern, or standard input.

A position is an offset and a hash of the bytes before it. Any file that has those bytes is read on from
there, so a position outlives a rename, a copy and compression.
"""

import gzip
import hashlib
import io
import math
import os
import re
import stat
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import Any, BinaryIO

from qlab.tables.call_files import Chunk, is_plain_text, logs_at
from qlab.tables.delimited import whole_rows

BATCH_BYTES = 2**24  # about the most that is read at once
HEAD_BYTES = HASHED_BYTES = 2**16
QUOTED_LINES = 5  # a live log cannot wait longer for a quote to be closed
KEPT_POSITIONS = 32  # of the latest files, which may come back under another name
TRACKED_SECONDS = 86_400  # a file that has not changed for this long before the newest is done with
SETTLING_SECONDS = 1  # for a file that can only be read whole, and may still be being written
KEEP_OPEN = os.name != "nt"  # Windows would not let the writer rename an open file
# A file that is being rotated turns up under its next name. On Windows, its writer may lock it for a while.
PASSING_ERRORS = (FileNotFoundError,) if KEEP_OPEN else (FileNotFoundError, PermissionError)

Files = dict[Path, os.stat_result]


class FileFollower:
    """Follows `place`, and notes in `memory` how far it has come. It never reads the file `ignored`."""

    ended = False  # a file may always grow

    def __init__(self, place: Path, memory: dict[str, Any], ignored: Path | None = None) -> None:
        self.place, self.memory = place.absolute(), memory
        self.ignored = ignored and ignored.absolute()
        self.positions = memory.setdefault("positions", {})  # file number -> offset and hash
        self.names = memory.setdefault("names", {})  # path -> file number, and signature if read to its end
        self.is_single = not names_many(place)
        self.held: BinaryIO | None = None  # an open file can be finished even if rotation deletes it
        self.behind = False  # whether the last batch left bytes unread
        self.missing = False

    def read(self) -> list[Chunk]:
        """The rows that are new since the last call, the oldest file first."""
        rotated = self.is_single and not self._continues()
        files = self._with_rotated(rotated) if self.is_single else self._recent(logs_at(self.place))
        self.missing = not files and not self.place.is_dir()
        order = sorted(files, key=lambda path: (path == self.place, files[path].st_mtime_ns, path))
        # A writer may go on with its file until the next has text. Only then is a last row whole as it is.
        newest = next((path for path in reversed(order) if files[path].st_size), None)
        chunks: list[Chunk] = []
        if rotated and self.held and (number := self._number_of(self.held)):
            chunks += self._read_on(self.held, self.place, number, finished=newest == self.place)
        size = sum(len(chunk.data) for chunk in chunks)
        for path in sorted(order, key=_date_in_name):
            if size >= BATCH_BYTES // 2:
                break
            with suppress(*PASSING_ERRORS):
                new = self._visit(path, files[path], finished=path != newest)
                chunks += new
                size += sum(len(chunk.data) for chunk in new)
        self.behind = size >= BATCH_BYTES // 2
        if not self.behind:
            self._tidy(files)
        return chunks

    def close(self) -> None:
        if self.held:
            self.held.close()

    def _recent(self, paths: Iterable[Path], seconds: float = TRACKED_SECONDS) -> Files:
        oldest = self.memory.get("newest change", 0) - seconds
        files = {}
        for path in paths:
            with suppress(FileNotFoundError):
                status = path.stat()
                is_recent = path == self.place or max(status.st_mtime, status.st_ctime) >= oldest
                if is_recent and stat.S_ISREG(status.st_mode) and path != self.ignored:
                    files[path] = status
        return files

    def _continues(self) -> bool:
        """Whether the single file is still the one that was being read."""
        entry = self.names.get(str(self.place), {})
        with suppress(FileNotFoundError):
            unchanged = entry.get("signature") == _signature(self.place.stat())
            return unchanged or self._is_in(self.place, entry.get("number"))
        return False

    def _with_rotated(self, rotated: bool) -> Files:
        """The single file, and those beside it that have held it: renamed or copied, numbered or dated."""
        files = self._recent([self.place, *map(Path, self.names)])
        if not rotated or "newest change" not in self.memory:
            return files
        beside = self._recent(set(self.place.parent.glob("*")) - {self.place}, math.inf)
        stem, suffix = map(re.escape, (self.place.stem, self.place.suffix))
        numbered = re.compile(rf"{stem}({suffix}[._-][\d_-]+|[._-][\d_-]+{suffix})(\.gz)?")
        for path, status in beside.items():
            if numbered.fullmatch(path.name) and status.st_mtime >= self.memory["newest change"]:
                files[path] = status
        if number := self.names.get(str(self.place), {}).get("number"):
            latest_first = sorted(beside, key=lambda path: -beside[path].st_ctime)
            if copy := next((path for path in latest_first if self._is_in(path, number)), None):
                files[copy] = beside[copy]
            elif not self.held and self.place.exists():
                note(f"{self.place.name} was replaced, and no copy of the old file is beside it.")
        return files

    def _is_in(self, path: Path, number: str | None) -> bool:
        with suppress(OSError), _open(path) as (file, _):
            return number in self.positions and _matches(file, self.positions[number])
        return False

    def _number_of(self, file: BinaryIO, own: str | None = None) -> str | None:
        """The furthest position that lies in this file."""
        likely = {own, *list(self.positions)[-KEPT_POSITIONS:]} & self.positions.keys()
        furthest_first = sorted(likely, key=lambda number: -self.positions[number]["offset"])
        return next((number for number in furthest_first if _matches(file, self.positions[number])), None)

    def _visit(self, path: Path, status: os.stat_result, finished: bool) -> list[Chunk]:
        entry = self.names.get(str(path), {})
        if entry.get("signature") == _signature(status):
            return []
        with _open(path) as (file, name):
            if not is_plain_text(name, _read(file, 0, 2)) and not _has_settled(path, status):
                return []
            number = self._number_of(file, entry.get("number")) or str(self.memory.get("files", 0) + 1)
            chunks = self._read_on(file, name, number, finished)
            if number not in self.positions:  # it has no whole row yet
                self.names.pop(str(path), None)
                return []
            at_end = self.positions[number]["offset"] == file.seek(0, os.SEEK_END)
        self.names[str(path)] = {"number": number, "signature": _signature(status) if at_end else None}
        return chunks

    def _read_on(self, file: BinaryIO, name: Path, number: str, finished: bool) -> list[Chunk]:
        offset = self.positions.get(number, {}).get("offset", 0)
        data = _read(file, offset, offset + BATCH_BYTES)
        if data and not is_plain_text(name, _read(file, 0, 2)):
            offset, data = 0, _read(file, 0, file.seek(0, os.SEEK_END))
            number = str(self.memory.get("files", 0) + 1)  # all its rows come again, as a new file's do
        elif not finished or len(data) == BATCH_BYTES:
            data = data[: _complete_length(data)]
        if not data or (not offset and _is_only_a_header(data)):
            return []
        self.memory["files"] = max(self.memory.get("files", 0), int(number))
        before = _read(file, offset - HASHED_BYTES, offset)
        self.positions[number] = {
            "offset": offset + len(data),
            "sha256": _digest(before + data[-HASHED_BYTES:]),
        }
        return [Chunk(name, int(number), _head(_read(file, 0, min(offset, HEAD_BYTES))), data)]

    def _tidy(self, files: Files) -> None:
        """Forget the files that are gone or done with, and hold the single file open."""
        changes = [status.st_mtime for status in files.values()]
        self.memory["newest change"] = min(max([self.memory.get("newest change", 0), *changes]), time.time())
        for name in self.names.keys() - set(map(str, files)):
            del self.names[name]
        in_use = {entry["number"] for entry in self.names.values()}
        for number in set(list(self.positions)[:-KEPT_POSITIONS]) - in_use:
            del self.positions[number]
        if KEEP_OPEN and self.place in files and files[self.place].st_size:
            with suppress(FileNotFoundError):
                previous, self.held = self.held, self.place.open("rb", buffering=0)
                if previous:
                    previous.close()


class InputFollower:
    """Follows standard input. A thread reads it, since Windows cannot wait for a pipe with a time limit."""

    behind = missing = ended = False

    def __init__(self, memory: dict[str, Any]) -> None:
        self.file = memory["files"] = memory.get("files", 0) + 1
        self.blocks: Queue[bytes] = Queue(BATCH_BYTES // HEAD_BYTES)
        self.start = self.waiting = b""
        stream = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        Thread(target=self._listen, args=[stream], daemon=True).start()

    def _listen(self, stream: BinaryIO) -> None:
        while block := stream.read(HEAD_BYTES):
            self.blocks.put(block)
        self.blocks.put(b"")

    def read(self) -> list[Chunk]:
        """The rows that are new since the last call."""
        arrived = [self.blocks.get() for _ in range(self.blocks.qsize())]
        self.ended = b"" in arrived
        text = self.waiting + b"".join(arrived)
        end = len(text) if self.ended else _complete_length(text)
        chunk = Chunk(Path("standard input"), self.file, _head(self.start), text[:end])
        self.start = (self.start + chunk.data)[:HEAD_BYTES]
        self.waiting = text[end:]
        return [chunk] if end else []

    def close(self) -> None:
        """Standard input is left open."""


def names_many(place: Path) -> bool:
    """Whether a path is a folder or a pattern."""
    return place.is_dir() or (not place.exists() and bool(re.search(r"[*?\[]", str(place))))


@contextmanager
def _open(path: Path) -> Iterator[tuple[BinaryIO, Path]]:
    """The file, unpacked if rotation compressed it, and a name that tells the format of its bytes."""
    unpacked = None
    if path.suffix == ".gz":
        with suppress(EOFError, gzip.BadGzipFile, zlib.error):  # the reader will say that it is damaged
            unpacked = gzip.decompress(path.read_bytes())
    if unpacked is not None:
        yield io.BytesIO(unpacked), path.with_suffix("")
        return
    with path.open("rb") as file:
        yield file, path


def _date_in_name(path: Path) -> str:
    """It orders dated files, whose times of change may be those of a copy. Other files come after them."""
    date = re.search(r"(?<!\d)20\d\d[-_]?[01]\d[-_]?[0-3]\d", path.name)
    return date[0] if date else "undated"


def _signature(status: os.stat_result) -> list[int]:
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _has_settled(path: Path, status: os.stat_result) -> bool:
    time.sleep(min(max(status.st_mtime + SETTLING_SECONDS - time.time(), 0), SETTLING_SECONDS))
    return _signature(path.stat()) == _signature(status)


def _matches(file: BinaryIO, position: dict[str, Any]) -> bool:
    offset = position["offset"]
    return _digest(_read(file, offset - HASHED_BYTES, offset)) == position["sha256"]


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    end = min(end, file.seek(0, os.SEEK_END))
    return file.read(max(end - file.seek(max(start, 0)), 0))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data[-HASHED_BYTES:]).hexdigest()


def _is_only_a_header(data: bytes) -> bool:
    """Every file of a log starts with that, so a position just after it would fit them all."""
    return data.count(b"\n") <= 2 and not re.search(rb"\d:\d\d|\d{4}", data)


def _head(start: bytes) -> bytes:
    return start[: _complete_length(start)]


def _complete_length(data: bytes) -> int:
    """The length without a half-written last row."""
    end = whole_rows(data)
    if data.count(b"\n", end) > QUOTED_LINES:
        return data.rindex(b"\n") + 1
    return end or (len(data) if len(data) >= BATCH_BYTES else 0)


def note(words: str) -> None:
    """Write to standard error. If that is a full disk, the watch must still go on."""
    with suppress(OSError):
        print(words, file=sys.stderr, flush=True)
