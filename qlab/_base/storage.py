"""Atomic, versioned files and content hashes."""

import codecs
import hashlib
import io
import json
import os
import re
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import platformdirs

from qlab._base.advice import InputError

if TYPE_CHECKING:
    import pandas as pd

UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
MOST_DAMAGED_BYTES = 5
_FORMULA = re.compile(r"(?![+-]?[\d.,]+%?\Z)(\s*[=+\-@]|[\t\r])")


def cache_folder(name: str) -> Path:
    """A folder of things that can be computed again, under `QLAB_CACHE` or the user's cache."""
    folder = Path(os.environ.get("QLAB_CACHE") or platformdirs.user_cache_path("qlab")) / name
    with suppress(OSError):  # work goes on without a cache, so whoever writes to it expects an OSError
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def decode(data: bytes, name: object, encoding: str | None = None) -> str:
    """The text of the file `name`. Unless its encoding is given or marked, it is UTF-8 or Windows-1252.

    A few bytes without a meaning are damage, which costs only themselves. Many show another encoding.
    """
    stated = encoding or ("utf-16" if data.startswith(UTF16_MARKS) else None)
    text = data.decode(stated or "utf-8", "replace" if stated else "windows-1252")
    # Some files hold replacement characters already, from an earlier program.
    damaged = text.count(REPLACEMENT) - data.count(REPLACEMENT.encode())
    if damaged > MOST_DAMAGED_BYTES and damaged > text.count("\n") / 100:
        raise InputError(
            f"{name} is not {stated or 'UTF-8, UTF-16 or Windows-1252'} text.", {"encoding": "NAME"}
        )
    return text.removeprefix("\ufeff")


def _as_windows_1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("windows-1252", _as_windows_1252)


@contextmanager
def atomic_path(path: str | Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which replaces `path` only if the block succeeds.

    A `private` file is readable by its owner alone. Any other keeps the permissions of the one it replaces.
    """
    path = Path(os.path.realpath(path))  # a link keeps pointing at the file
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        if private:
            scratch.touch(mode=0o600)
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        if path.exists() and not private:
            shutil.copymode(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: str | Path, text: str, *, private: bool = False) -> None:
    with atomic_path(path, private=private) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_csv(path: str | Path, frame: "pd.DataFrame") -> None:
    with atomic_path(path) as scratch:
        without_formulas(frame).to_csv(scratch, index=False)


def without_formulas(frame: "pd.DataFrame") -> "pd.DataFrame":
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = frame.rename(columns=_as_text)
    for position, dtype in enumerate(safe.dtypes):
        if dtype.kind in "OU":
            safe.isetitem(position, safe.iloc[:, position].map(_as_text))
    return safe


def write_json(
    path: str | Path, kind: str, version: int, content: Mapping[str, Any], *, private: bool = True
) -> None:
    """Store JSON with its kind and version. Unless it is meant for sharing, only its owner can read it."""
    stored = {"format": kind, "format_version": version, **content}
    write_text(path, json.dumps(stored, indent=1, default=_plain), private=private)


def read_json(path: str | Path, kind: str, version: int) -> dict[str, Any]:
    """The content that `write_json` stored, with its `format_version`, which is at most `version`."""
    try:
        stored = json.loads(Path(path).read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged or is not a {kind} file: {error}") from error
    if not isinstance(stored, dict) or stored.pop("format", None) != kind:
        raise ValueError(f"{path} is not a {kind} file.")
    _require_version(path, stored.get("format_version"), version)
    return stored


def write_arrays(path: str | Path, version: int, **arrays: Any) -> None:
    """Store arrays with their version. They may hold users' data, so only the owner can read them."""
    with atomic_path(path, private=True) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, format_version=version, **arrays)


def read_arrays(path: str | Path, version: int, remedy: str) -> dict[str, np.ndarray]:
    """The arrays that `write_arrays` stored, with their `format_version`, which is at most `version`."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(Path(path).read_bytes())) as stored:
            arrays = dict(stored)
        found = arrays["format_version"].item()
    except (ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged or is another kind of file. {remedy}") from error
    _require_version(path, found, version)
    return arrays


def _require_version(path: str | Path, found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise ValueError(f"{path} has format version {found}; this qlab reads {newest}. Upgrade qlab.")


def content_hash(*parts: Any) -> str:
    """SHA-256 of JSON-like values and NumPy arrays, by content alone."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_digest).encode()).hexdigest()


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be stored as JSON.")


def _digest(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype != object:
        raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return [value.dtype.str, value.shape, hashlib.sha256(raw.data).hexdigest()]
    return _plain(value)
