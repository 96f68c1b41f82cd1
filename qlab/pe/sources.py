"""Where files come from. A source is small and picklable, so that it can travel to a worker."""

import os
import stat
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from qlab.pe.headers import require_signature
from qlab.pe.skip import UNREADABLE, Skip, unreadable


class Entry(NamedTuple):
    name: str  # relative, with forward slashes
    handle: Any  # whatever the source needs to find the file again


class Source(Protocol):
    cost: ClassVar[int]  # roughly the work for each byte, where a plain file's is 1

    @property
    def path(self) -> Path | None: ...

    def entries(self) -> list[Entry]:
        """Every file, in a stable order, without opening any."""

    def describe(self, handle: Any) -> tuple[int, str]:
        """The size, and a stamp that names this file and changes when its content may have."""

    def load(self, handle: Any, size: int, only_pe: bool = True) -> bytes:
        """The content. With `only_pe`, another kind of file may be refused before it is read in full."""


def printable(name: str) -> str:
    """A name that tables can hold, even if the file system's is not valid Unicode."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def change_stamp(status: os.stat_result) -> str:
    # ctime also moves when a tool rewrites a file and restores its modification time.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@dataclass(frozen=True)
class Folder:
    """All files under `path`, or `only` those relative paths."""

    path: Path
    only: Sequence[str] | None = None
    cost: ClassVar[int] = 1

    def entries(self) -> list[Entry]:
        names = self._walk() if self.only is None else self.only
        return [Entry(printable(name), name) for name in sorted(names)]

    def _walk(self) -> list[str]:
        """A folder that cannot be entered is listed like a file, so that `describe` reports it."""
        names: list[str] = []
        prefixes, followed = deque([""]), set[Path]()
        while prefixes:
            prefix = prefixes.popleft()
            folders = []
            try:
                with os.scandir(f"{self.path}/{prefix}") as listing:
                    for child in listing:
                        if child.is_symlink() or child.is_dir():
                            folders.append(child)
                        else:
                            names.append(prefix + child.name)
            except OSError:
                if not prefix:
                    raise
                names.append(prefix[:-1])
            for child in sorted(folders, key=lambda child: child.name):
                if not child.is_symlink() or _leads_to_new_files(Path(child.path), followed):
                    prefixes.append(f"{prefix}{child.name}/")
                else:
                    names.append(prefix + child.name)
        return names

    def describe(self, handle: str) -> tuple[int, str]:
        try:
            status = os.stat(f"{self.path}/{handle}")  # noqa: PTH116 (a Path costs more than the call)
        except OSError as error:
            raise unreadable(error) from None
        if stat.S_ISDIR(status.st_mode):
            raise Skip(UNREADABLE, "a folder that is closed to you, or a link that leads back")
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device could wait for ever
            raise Skip(UNREADABLE, "not a regular file")
        return status.st_size, f"{handle!a} {change_stamp(status)}"

    def load(self, handle: str, size: int, only_pe: bool = True) -> bytes:
        try:
            with open(f"{self.path}/{handle}", "rb", buffering=0) as file:  # noqa: PTH123
                if only_pe and size > 2**20:
                    require_signature(file.read(4))
                    file.seek(0)
                data = file.read(size + 1)
                if len(data) < size:  # network file systems may answer in pieces
                    data += file.readall()
        except OSError as error:
            raise unreadable(error) from None
        if len(data) != size:
            raise Skip(UNREADABLE, "it changed while it was being read")
        return data


def _leads_to_new_files(link: Path, followed: set[Path]) -> bool:
    """Whether to enter `link`. Each target is entered once, and never one above the link."""
    if not os.path.isdir(link):  # noqa: PTH112 (Path.is_dir raises on a target that is closed to us)
        return False
    target = link.resolve()
    if target in followed or link.parent.resolve().is_relative_to(target):
        return False
    followed.add(target)
    return True
