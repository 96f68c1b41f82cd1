"""Lines on their way out of `qlab watch`: to standard output, and to the user's pager.

Each waits in a file of its own until it is delivered, and a thread delivers it. So detection never waits for
a delivery, neither of the two can hold up the other, and what one run leaves the next takes over.
"""

import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from io import UnsupportedOperation
from pathlib import Path
from threading import Event, Thread

import psutil
from filelock import FileLock, Timeout

from qlab._base.storage import write_text
from qlab.monitor.follow import note

COMMAND_SECONDS = 30  # the time limit of --on-alert
LONGEST_BACKOFF, LAST_BACKOFF = 60, 2  # seconds between retries: while watching, and at the log's end
OVERDUE_SECONDS = 120
_PRINT_AND_REMOVE = """import os, sys
with open(sys.argv[1], "rb") as file: sys.stdout.buffer.write(file.read())
sys.stdout.flush(); os.remove(sys.argv[1])"""


class Outbox(Thread):
    """Gives each waiting text and its file to `deliver`, until that raises no OSError."""

    def __init__(self, folder: Path, deliver: Callable[[str, Path], None]) -> None:
        super().__init__(daemon=True)
        folder.mkdir(0o700, exist_ok=True)
        self.folder, self.deliver = folder, deliver
        self.unstored: dict[Path, str] = {}  # a full disk must not stop a page
        self.wake, self.closing, self.failure = Event(), False, ""

    def put(self, texts: Mapping[str, str]) -> None:
        """Each name starts with the time in nanoseconds. To put a name twice is to put it once."""
        for name, text in texts.items():
            try:
                write_text(self.folder / name, text, private=True)
            except OSError:
                self.unstored[self.folder / name] = text

    def waiting(self) -> list[Path]:
        return sorted({*_stored(self.folder), *self.unstored.copy()})

    def close(self) -> None:
        """Let the thread end after its last tries."""
        self.closing = True
        self.wake.set()

    def run(self) -> None:
        """Retry with exponential back-off. A new line sets `wake`, and so does not wait for it."""
        backoff = 1
        while True:
            self.wake.clear()
            closing, start = self.closing, time.monotonic()  # read first, so that the last lines get a try
            try:
                with FileLock(self.folder / "lock", timeout=0, mode=0o600):
                    self._try_each()
            except Timeout:  # an earlier run is still delivering
                pass
            except OSError:  # a failing disk must not stop a page
                self._try_each()
            waiting, hung = self.waiting(), self.failure and time.monotonic() - start >= COMMAND_SECONDS
            if (closing and (not waiting or backoff > LAST_BACKOFF)) or (self.closing and hung):
                return
            self.wake.wait(backoff if waiting else None)
            backoff = min(2 * backoff, LONGEST_BACKOFF) if waiting else 1

    def _try_each(self) -> None:
        """A line that the command cannot take holds up no other: after a hang, it goes to the back."""
        failure = ""
        for file in sorted(self.waiting(), key=lambda file: _marker(file).exists()):
            try:
                self.deliver(self.unstored.get(file) or file.read_text("utf-8", "replace"), file)
            except OSError as error:
                note(f"{error} It will be tried again.")
                failure = str(error)
                with suppress(OSError):
                    _marker(file).touch(0o600)
                if isinstance(error, TimeoutError):
                    break
            else:
                self.unstored.pop(file, None)
                with suppress(OSError):
                    file.unlink(missing_ok=True)
                    _marker(file).unlink(missing_ok=True)
        self.failure = failure


def overdue(folder: Path) -> int:
    """How many files of an outbox have failed, or have waited for too long."""
    oldest = time.time_ns() - OVERDUE_SECONDS * 10**9
    return sum(_marker(file).exists() or int(file.name.split("-")[0]) < oldest for file in _stored(folder))


def _stored(folder: Path) -> list[Path]:
    return list(folder.glob("[0-9]*.json"))


def _marker(file: Path) -> Path:
    """It exists once a delivery of the file has failed."""
    return file.with_suffix(".failed")


def print_once(text: str, file: Path) -> None:
    """Print the text, and remove its file.

    Those are two steps, and a kill between them would repeat an alert. So a small process of its own takes
    both, and finishes them even if this one is killed.
    """
    with suppress(UnsupportedOperation):  # output that is captured inside this process ends with it
        if file.exists():
            program = [sys.executable, "-I", "-S", "-c", _PRINT_AND_REMOVE, str(file)]
            output = sys.stdout.fileno()
            if subprocess.call(program, stdout=output, stderr=subprocess.DEVNULL, start_new_session=True):
                raise OSError("An alert cannot be printed, since standard output is closed or full.")
            return
    print(text, end="", flush=True)


class Pager:
    """The user's command, which gets a line on standard input."""

    def __init__(self, command: str) -> None:
        try:
            words = shlex.split(command, posix=os.name != "nt")
        except ValueError as error:
            raise ValueError(f"--on-alert cannot be split into words: {error}.") from None
        if not words:  # as from a shell variable that is not set
            raise ValueError("--on-alert is empty, so nobody would be paged.")
        if not shutil.which(program := words[0].strip('"')):
            raise FileNotFoundError(f"--on-alert names {program}, which is no program that can be run.")
        self.command = command if os.name == "nt" else words  # Windows splits it itself

    def __call__(self, text: str, file: Path | None = None) -> None:
        pipe = subprocess.PIPE
        process = subprocess.Popen(self.command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
        try:
            output = process.communicate(text.encode(), COMMAND_SECONDS)[0]
        except subprocess.TimeoutExpired:
            if process.poll() is None:
                _kill_with_children(process.pid)
                process.wait()
                raise TimeoutError(f"--on-alert did not end within {COMMAND_SECONDS} seconds.") from None
            output = b""  # it has ended, and a program that it started holds the pipe
        if output.strip():
            note(output.decode(errors="replace").rstrip())
        if process.returncode:
            raise OSError(f"--on-alert failed with exit status {process.returncode}.")


def _kill_with_children(pid: int) -> None:
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
