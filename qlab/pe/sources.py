"""Where files come from. A source is small and picklable, so that it can travel to a worker."""

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from qlab.pe.headers import require_signature
from qlab.pe.skip import UNREADABLE, Skip, unreadable


class Entry(NamedTuple):
    name: str  # relative, with forward slashes
    handle: Any  # whatever the source needs to find the file again


class Source(Protocol):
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

    def entries(self) -> list[Entry]:
        names = self._walk("", frozenset()) if self.only is None else self.only
        return [Entry(printable(name), name) for name in sorted(names)]

    def _walk(self, prefix: str, above: frozenset[Path]) -> list[str]:
        folder = (self.path / prefix).resolve()
        if folder in above:  # a link back up the tree
            return []
        try:
            with os.scandir(folder) as listing:
                children = [(prefix + child.name, _is_folder(child)) for child in listing]
        except OSError:
            if not prefix:
                raise
            return [prefix]  # `describe` then reports it
        names = [name for name, is_folder in children if not is_folder]
        for name, is_folder in children:
            if is_folder:
                names += self._walk(name + "/", above | {folder})
        return names

    def describe(self, handle: str) -> tuple[int, str]:
        try:
            status = os.stat(f"{self.path}/{handle}")  # noqa: PTH116 (a Path costs more than the call)
        except OSError as error:
            raise unreadable(error) from None
        if stat.S_ISDIR(status.st_mode):
            raise Skip(UNREADABLE, "a folder that was not listed")
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device could wait for ever
            raise Skip(UNREADABLE, "not a regular file")
        return status.st_size, f"{handle!a} {change_stamp(status)}"

    def load(self, handle: str, size: int, only_pe: bool = True) -> bytes:
        try:
            with open(f"{self.path}/{handle}", "rb") as file:  # noqa: PTH123
                if only_pe and size > 2**20:
                    require_signature(file.peek(4))
                    file.seek(0)
                data = file.read(size + 1)
        except OSError as error:
            raise unreadable(error) from None
        if len(data) != size:
            raise Skip(UNREADABLE, "it changed while it was being read")
        return data


def _is_folder(child: os.DirEntry[str]) -> bool:
    try:
        return child.is_dir()
    except OSError:  # a link to itself
        return False
