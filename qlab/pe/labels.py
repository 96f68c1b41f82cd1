"""Labels from `benign/` and `malware/` folders, or from the paper's `samples.csv`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from qlab.pe.skip import CONFLICT, MISSING, TOO_LARGE, Skip
from qlab.pe.sources import Entry, Source
from qlab.tables.cells import squash
from qlab.tables.files import read_rows

CLASSES = ("benign", "malware")
UNLABELLED, CONTRADICTED = -1, -2
LIST_NAME = "samples.csv"
_LARGEST_LIST = 2**28
_WORDS = dict.fromkeys(("benign", "clean", "goodware", "whitelist"), 0)
_WORDS |= dict.fromkeys(("malware", "malicious", "blacklist"), 1)
_FILE_COLUMNS, _LABEL_COLUMNS = ("id", "filename", "file", "path"), ("list", "label", "class")


class Listing(NamedTuple):
    entries: list[Entry]
    labels: np.ndarray  # 0, 1 or UNLABELLED for each entry
    skipped: list[tuple[str, str, str]]  # name, reason, detail


class UnknownLabel(ValueError):
    """A list of labels holds a word that names neither class."""


def list_files(source: Source, label_file: Path | None = None) -> Listing:
    """The source's files with their labels. A file whose list and folder disagree is left out."""
    entries = source.entries()
    lists = {"": _read_list(label_file)} if label_file else {}
    for entry in [entry for entry in entries if _is_list(entry.name)]:
        if label_file:
            entries.remove(entry)
        elif (listed := _list_within(source, entry, entries)) is not None:
            entries.remove(entry)
            lists[entry.name[: -len(LIST_NAME)]] = listed

    labels, skipped = _folder_labels([entry.name for entry in entries]), []
    if lists and not (0 in labels and 1 in labels):
        labels[:] = UNLABELLED  # a lone malware/ around a listed corpus is only its name
    for folder, listed in lists.items():
        found = set()
        for index, (name, _) in enumerate(entries):
            if name.startswith(folder) and (key := _listed_as(name[len(folder) :], listed)) is not None:
                labels[index] = listed[key] if labels[index] in (UNLABELLED, listed[key]) else CONTRADICTED
                found.add(key)
        skipped += [
            (key, MISSING, "in the list of labels, but no such file") for key in listed if key not in found
        ]
    usable = labels != CONTRADICTED
    skipped += [
        (entries[index].name, CONFLICT, "listed under both labels, or against its folder")
        for index in np.flatnonzero(~usable)
    ]
    return Listing([entries[index] for index in np.flatnonzero(usable)], labels[usable], skipped)


def _list_within(source: Source, entry: Entry, entries: list[Entry]) -> dict[str, int] | None:
    """The labels in a samples.csv of the source, or None if it is somebody else's table."""
    try:
        return _read_list(Path(entry.name), _content(source, entry))
    except (ValueError, Skip) as error:
        samples = entry.name.lower().removesuffix(".csv") + "/"
        if isinstance(error, UnknownLabel) or any(name.lower().startswith(samples) for name, _ in entries):
            cause = error.detail if isinstance(error, Skip) else error
            raise ValueError(f"The labels in {entry.name} cannot be read: {cause}") from None
        return None


def _is_list(name: str) -> bool:
    return name.rpartition("/")[2].lower() == LIST_NAME


def _content(source: Source, entry: Entry) -> bytes:
    size, _ = source.describe(entry.handle)
    if size > _LARGEST_LIST:
        raise Skip(TOO_LARGE, f"it is larger than {_LARGEST_LIST:,} bytes")
    return source.load(entry.handle, size, only_pe=False)


def _listed_as(name: str, listed: dict[str, int]) -> str | None:
    base = name.rpartition("/")[2]
    return next((key for key in (name, base, base.rpartition(".")[0]) if key in listed), None)


def _read_list(path: Path, content: bytes | None = None) -> dict[str, int]:
    rows = read_rows(path, text=True, content=content)
    columns = {squash(column): column for column in rows.columns}
    file_column, label_column = (
        next((columns[name] for name in names if name in columns), None)
        for names in (_FILE_COLUMNS, _LABEL_COLUMNS)
    )
    if file_column is None or label_column is None:
        raise ValueError(f"{path.name} needs the columns id and list; it has {', '.join(map(str, rows))}.")
    ids, words = (
        rows[column].fillna("").str.strip().str.replace(r"^(\d+)\.0+$", r"\1", regex=True)  # 7.0 is 7
        for column in (file_column, label_column)
    )
    rows = pd.DataFrame({"id": ids.str.replace("\\", "/"), "word": words})[(ids != "") & (words != "")]
    rows["label"] = rows["word"].str.lower().map(_WORDS | {"0": 0, "1": 1})
    if len(unknown := rows[rows["label"].isna()]):
        name, word = unknown.iloc[0][["id", "word"]]
        raise UnknownLabel(f"{path.name} labels id {name} as {word!r}; expected Blacklist or Whitelist.")
    listed: dict[str, int] = {}
    for name, label in zip(rows["id"].tolist(), rows["label"].tolist(), strict=True):
        listed[name] = label if listed.get(name, label) == label else CONTRADICTED
    return listed


def _folder_labels(names: list[str]) -> np.ndarray:
    """Each file's label from the folders above it, at the first depth where both classes occur.

    So in `malware/benign/a.exe` beside `malware/malware/b.exe`, the outer folder is only a wrapper.
    """
    folders = [name.rpartition("/")[0] for name in names]
    marks = {
        folder: [
            (depth, _WORDS[part]) for depth, part in enumerate(folder.lower().split("/")) if part in _WORDS
        ]
        for folder in set(folders)
    }
    seen = {mark for found in marks.values() for mark in found}
    fork = min((depth for depth, label in seen if (depth, 1 - label) in seen), default=0)
    label_of = {
        folder: min(found, key=lambda mark: abs(mark[0] - fork))[1] if found else UNLABELLED
        for folder, found in marks.items()
    }
    return np.array([label_of[folder] for folder in folders], np.int8)
