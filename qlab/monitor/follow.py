"""The ends of `qlab watch`: new rows from a file or standard input, and alerts to its output or a command."""

import codecs
import hashlib
import os
import re
import shlex
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from io import UnsupportedOperation
from pathlib import Path
from queue import Empty, Queue
from threading import Event, Thread
from typing import Any, BinaryIO, NamedTuple

from qlab._base.storage import write_text
from qlab.tables.delimited import whole_rows
from qlab.tables.files import is_table

BLOCK_BYTES, CONTEXT_BYTES, MARK_BYTES = 2**22, 2**16, 2**12
MOST_LINES_IN_A_CELL = 5  # after more, a quote was never closed
COMMAND_SECONDS, LONGEST_PAUSE, LAST_TRIES = 60, 60, 3
_PRINT_AND_RECORD = """import os, sys
sys.stdout.buffer.write(open(sys.argv[1], "rb").read()); sys.stdout.flush(); os.replace(*sys.argv[1:])"""


class Chunk(NamedTuple):
    before: bytes  # the last rows that came earlier in the same file
    data: bytes  # whole rows
    offset: int  # of `data` in its file


def note(words: object) -> None:
    print(words, file=sys.stderr, flush=True)


class FileFeed:
    """Follows a path. A file is known by the bytes before the position, whatever it is called by now."""

    ended = False  # a file can always grow
    save_seconds = 60  # what was read since the last save is simply read again

    def __init__(self, path: Path, position: dict[str, Any]) -> None:
        self.path, self.position = path, position
        self.file: BinaryIO | None = None

    def read(self) -> Chunk | None:
        """What follows the position, which moves on."""
        if not (self.file and self._continues(self.file)):
            self._open(self._find())
        if not self.file:
            return None
        offset = self.position.get("offset", 0)
        successor = self._successor(self.file)  # looked for first, so that no row slips in before the switch
        data = _part(self.file, offset, offset + BLOCK_BYTES)
        if not is_plain_text(self.path, _part(self.file, 0, 2)):  # which can only be read whole
            offset, data = 0, data and _part(self.file, 0, os.fstat(self.file.fileno()).st_size)
        elif (end := _whole(data)) or not successor or self._continues_at(successor):
            data = data[:end]
        if not data and successor:
            self._open(successor)
            return self.read()
        if not data:
            return None
        before = _part(self.file, offset - CONTEXT_BYTES, offset)
        mark = hashlib.sha256((before + data)[-MARK_BYTES:]).hexdigest()
        self.position |= {
            "offset": offset + len(data),
            "mark": mark,
            "inode": os.fstat(self.file.fileno()).st_ino,
        }
        return Chunk(before, data, offset)

    def close(self) -> None:
        if self.file:
            self.file.close()
        self.file = None

    def _continues(self, file: BinaryIO) -> bool:
        offset = self.position.get("offset", 0)
        mark = hashlib.sha256(_part(file, offset - MARK_BYTES, offset)).hexdigest()
        return not offset or mark == self.position["mark"]

    def _continues_at(self, path: Path) -> bool:
        with suppress(OSError), path.open("rb") as file:
            return self._continues(file)
        return False

    def _open(self, path: Path) -> None:
        self.close()
        with suppress(FileNotFoundError):
            self.file = path.open("rb", buffering=0)
            if not self._continues(self.file):
                self.position.clear()

    def _find(self) -> Path:
        """The file that was being read, which may have been renamed or copied away, or else the path."""
        files = self._neighbours() if self.position else {}
        same = [path for path, about in files.items() if about.st_ino == self.position["inode"]]
        found = next(filter(self._continues_at, [*same, self.path, *files]), None)
        if not found and self.position and self.path.exists():
            note(f"{self.path.name} was replaced, and no copy of the old file is beside it. Reading it anew.")
        return found or self.path

    def _neighbours(self) -> dict[Path, os.stat_result]:
        files = {}
        for path in filter(Path.is_file, self.path.parent.glob("*")):
            with suppress(OSError):
                files[path] = path.stat()
        return files

    def _successor(self, file: BinaryIO) -> Path | None:
        """The next file, if this one was rotated. Its writer may go on with it until the new one has text."""
        current = os.fstat(file.fileno())
        with suppress(FileNotFoundError):
            if os.path.samestat(newest := self.path.stat(), current):
                return None
            stem, suffix = map(re.escape, (self.path.stem, self.path.suffix))
            rotated = rf"{stem}({suffix}[._-][\d_-]+|[._-][\d_-]+{suffix})"
            later = {
                path: about.st_mtime_ns
                for path, about in self._neighbours().items()
                if re.fullmatch(rotated, path.name)
                and about.st_mtime_ns > current.st_mtime_ns
                and about.st_ino != current.st_ino
            }
            return min(later, key=later.__getitem__, default=self.path if newest.st_size else None)
        return None


class InputFeed:
    """Follows standard input, on a thread, since Windows cannot wait for a pipe with a time limit."""

    save_seconds = 1  # what was read cannot be read again

    def __init__(self) -> None:
        self.ended, self.waiting, self.before, self.offset = False, b"", b"", 0
        self.blocks: Queue[bytes] = Queue(BLOCK_BYTES // CONTEXT_BYTES)
        unbuffered = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        Thread(target=self._listen, args=[unbuffered], daemon=True).start()

    def _listen(self, stream: BinaryIO) -> None:
        while block := stream.read(CONTEXT_BYTES):
            self.blocks.put(block)
        self.blocks.put(b"")

    def read(self) -> Chunk | None:
        with suppress(Empty):
            while len(self.waiting) < BLOCK_BYTES:
                self.waiting += (block := self.blocks.get_nowait())
                self.ended = not block
        end = len(self.waiting) if self.ended else _whole(self.waiting)
        chunk = Chunk(self.before, self.waiting[:end], self.offset)
        self.waiting, self.offset = self.waiting[end:], self.offset + end
        self.before = (self.before + chunk.data)[-CONTEXT_BYTES:]
        return chunk if end else None

    def close(self) -> None:
        """Standard input is not ours to close."""


def is_plain_text(path: Path, start: bytes) -> bool:
    packed = is_table(path) and path.suffix.lower() not in (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
    return not packed and not start.startswith((codecs.BOM_LE, codecs.BOM_BE))


def _part(file: BinaryIO, start: int, end: int) -> bytes:
    return file.read(end - file.seek(max(start, 0)))


def _whole(data: bytes) -> int:
    """The length without a half-written last row."""
    end = whole_rows(data)
    if data.count(b"\n", end) > MOST_LINES_IN_A_CELL:
        return data.rindex(b"\n") + 1
    return end or (len(data) if len(data) >= BLOCK_BYTES else 0)


def without_stray_quotes(data: bytes) -> bytes:
    """A writer that died within a row leaves a quote open, which would swallow the rows after it."""
    lines = data.splitlines(keepends=True)
    odd = deque(index for index, line in enumerate(lines) if line.count(b'"') % 2)
    while odd:
        opening = odd.popleft()
        if odd and odd[0] - opening <= MOST_LINES_IN_A_CELL:
            odd.popleft()
        else:
            lines[opening] = lines[opening].replace(b'"', b"")
    return b"".join(lines)


def print_once(lines: list[str], receipt: Path) -> None:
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


class Courier(Thread):
    """Gives each line of `queue` to a command on its standard input, and removes it when that succeeds."""

    def __init__(self, command: str, queue: deque[str]) -> None:
        super().__init__(daemon=True)
        self.words = command if os.name == "nt" else shlex.split(command)  # Windows splits it by itself
        self.queue, self.wake, self.closing = queue, Event(), False

    def run(self) -> None:
        pause = 1
        while not self.closing:
            self.wake.clear()
            self.deliver()
            self.wake.wait(0 if self.closing else pause)
            pause = min(2 * pause, LONGEST_PAUSE) if self.queue else 1

    def finish(self) -> None:
        """Try what is left a few times more."""
        self.closing = True
        self.wake.set()
        self.join()
        for attempt in range(LAST_TRIES):
            if self.queue:
                time.sleep(attempt)
                self.deliver()

    def deliver(self) -> None:
        for line in self.queue.copy():  # an alert that the command cannot take holds up no other
            try:  # its output goes to standard error, so that standard output holds nothing but alerts
                subprocess.run(
                    self.words, input=f"{line}\n".encode(), stdout=2, timeout=COMMAND_SECONDS, check=True
                )
                self.queue.remove(line)
            except (OSError, subprocess.SubprocessError) as error:
                note(f"--on-alert failed, and will be tried again: {error}")
