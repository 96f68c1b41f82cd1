"""Which files a source holds, and their labels: from folders' names, or from a list like `samples.csv`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pandas as pd

from qlab._base.advice import InputError
from qlab.pe.sources import PE, Archive, Entry, Folder, Skip, Source, file_kind, printable
from qlab.tables.cells import squash
from qlab.tables.files import is_table, read_rows
from qlab.tables.labels import verdict

Given = str | Path | Sequence[str | Path]
CLASSES = ("benign", "malware")
CONFLICT, DUPLICATE, SAME_BYTES = "conflicting labels", "duplicate", "same bytes as "
LIST_NAME = "samples.csv"
_LARGEST_LIST = 2**28
_FILE_COLUMNS = ("id", "filename", "file", "path", "name", "sha256", "md5")
_LABEL_COLUMNS = ("list", "label", "class", "family")
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}  # folders that are no family


class Listing(NamedTuple):
    entries: list[Entry]
    labels: list[str]  # one of CLASSES, a family from a list, or ""
    skipped: list[tuple[str, str, str]]  # name, reason, detail


def is_corpus(path: str | Path) -> bool:
    """Whether `path` is for `load_corpus` (a name, a folder, an archive or an executable), not a table."""
    if path in ("generated", "launchers"):
        return True
    path = Path(path).expanduser()
    if path.name.lower() == LIST_NAME:
        return (path.parent / "samples").is_dir()
    if (kind := file_kind(path)) != "zip":
        return path.is_dir() or (kind is not None and (kind != "PE" or not is_table(path)))
    if path.suffix.lower() != ".zip" and is_table(path):  # workbooks and NPZ files are zips inside
        return False
    with suppress(ValueError):  # read_pe says what is wrong with a damaged zip
        archive = Archive.at(path, None)
        members = [entry for entry in archive.members() if not entry.name.startswith("__MACOSX/")]
        others = [entry for entry in members if not is_table(PurePosixPath(entry.name))]
        folders = {name.rpartition("/")[0] for name, _ in others if _is_picture(name)}
        is_labelled = len(folders) > 1 or (bool(folders) and any(_is_list(name) for name, _ in members))
        return len(others) == len(members) or is_labelled or _may_hold_executables(archive, others)
    return True


def locate(given: Given, password: str | bytes | None) -> tuple[str, Source, Path | None]:
    """The corpus's name, its source, and a list of labels that lies beside it."""
    if not isinstance(given, str | os.PathLike):
        return "chosen files", _chosen_files(given), None
    path = Path(given).expanduser()
    if given == "" or not path.exists():
        raise FileNotFoundError(f"There is no folder or file at {str(given)!r}.")
    if path.name.lower() == LIST_NAME and path.is_file():
        path = path.parent
    beside = path.absolute().parent / LIST_NAME
    labels = beside if path.absolute().stem.lower() == "samples" and beside.is_file() else None
    path, kind = path.resolve(), file_kind(path)
    name = printable(path.name)
    if path.is_dir():
        return name, Folder(path), labels
    if kind == "zip":
        return name, Archive.at(path, password), labels
    if kind == "split zip":
        raise ValueError(
            f"{name} is one part of a split zip. Join the parts with `zip -s 0 NAME.zip --out whole.zip`, "
            "or with `cat NAME.zip.* > whole.zip` if they end in .001 and .002, and pass whole.zip."
        )
    if kind not in (None, "PE"):
        raise ValueError(
            f"{name} is a {kind} archive, and qlab reads only zips and folders. On a machine that is safe "
            f'for malware, unpack it with `7z x -ocorpus "{name}"` and pass the folder corpus.'
        )
    return name, _chosen_files([path]), None


def _chosen_files(given: Sequence[str | Path]) -> Folder:
    paths = {Path(os.path.abspath(Path(path).expanduser())) for path in given}  # noqa: PTH100 (keeps links' names)
    if not paths:
        raise ValueError("The list of files to read is empty.")
    root = Path(os.path.commonpath([path.parent for path in paths]))
    return Folder(root, [path.relative_to(root).as_posix() for path in paths])


def holds_pictures(source: Source, entries: list[Entry]) -> bool:
    """Whether the samples are PNG files. Beside any executable, those are only its icons."""
    others = [entry for entry in entries if not _is_picture(entry.name)]
    return len(others) < len(entries) and not _may_hold_executables(source, others)


def _is_picture(name: str) -> bool:
    return name.lower().endswith(".png")


def _may_hold_executables(source: Source, entries: list[Entry]) -> bool:
    for _, handle in entries:
        try:
            if (size := source.describe(handle)[0]) <= _LARGEST_LIST and source.load(
                handle, size, PE
            ).startswith(PE):
                return True
        except Skip as skip:
            if "password" in skip.args[1]:
                return True
    return False


def list_files(source: Source, label_file: Path | None = None, encoding: str | None = None) -> Listing:
    """The source's files with their labels. A file whose list and folder disagree is left out."""
    entries = source.entries()
    lists = {"": _read_list(label_file, None, encoding)} if label_file else {}
    for entry in [entry for entry in entries if _is_list(entry.name)]:
        if label_file:
            entries.remove(entry)
        elif (listed := _list_within(source, entry, entries, encoding)) is not None:
            entries.remove(entry)
            lists[entry.name[: -len(LIST_NAME)]] = listed

    labels, skipped = _folder_labels([entry.name for entry in entries]), []
    listed_labels = {label for listed in lists.values() for label in listed.values()}
    if lists and not (set(CLASSES) <= set(labels) and listed_labels <= {*CLASSES, CONFLICT}):
        labels = [""] * len(labels)  # a lone malware/ around a listed corpus is only its name
    for folder, listed in lists.items():
        found = set()
        for index, (name, _) in enumerate(entries):
            if name.startswith(folder) and (key := _listed_as(name[len(folder) :], listed)) is not None:
                labels[index] = listed[key] if labels[index] in ("", listed[key]) else CONFLICT
                found.add(key)
        skipped += [
            (key, "missing", "in the list of labels, but no such file") for key in listed.keys() - found
        ]
    listing = Listing([], [], skipped)
    for entry, label in zip(entries, labels, strict=True):
        if label == CONFLICT:
            skipped.append((entry.name, CONFLICT, "listed under two labels, or against its folder"))
        else:
            listing.entries.append(entry)
            listing.labels.append(label)
    return listing


def _list_within(
    source: Source, entry: Entry, entries: list[Entry], encoding: str | None
) -> dict[str, str] | None:
    """The labels in a samples.csv of the source, or None if it is somebody else's table."""
    try:
        if (size := source.describe(entry.handle)[0]) > _LARGEST_LIST:
            raise Skip("too large", f"it is larger than {_LARGEST_LIST:,} bytes")
        return _read_list(Path(entry.name), source.load(entry.handle, size), encoding)
    except InputError:
        raise
    except (ValueError, Skip) as error:
        samples = entry.name.lower().removesuffix(".csv") + "/"
        if any(name.lower().startswith(samples) for name, _ in entries):
            raise ValueError(f"The labels in {entry.name} cannot be read: {error.args[-1]}") from None
        return None


def _is_list(name: str) -> bool:
    return name.rpartition("/")[2].lower() == LIST_NAME


def _listed_as(name: str, listed: dict[str, str]) -> str | None:
    base = name.rpartition("/")[2]
    return next((key for key in (name, base, base.rpartition(".")[0]) if key in listed), None)


def _read_list(path: Path, content: bytes | None, encoding: str | None) -> dict[str, str]:
    """Each listed file's label: one of CLASSES if the list has no others, and otherwise its family."""
    rows = read_rows(path, text=True, content=content, encoding=encoding)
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
    ids, words = ids[(ids != "") & (words != "")], words[(ids != "") & (words != "")]
    meaning = {word: int(word) if word in ("0", "1") else verdict(word) for word in words.unique()}
    if not (others := [word for word, label in meaning.items() if label is None]):
        words = words.map(lambda word: CLASSES[meaning[word] or 0])
    elif squash(label_column) == "list":
        name = ids[words == others[0]].iloc[0]
        raise InputError(f"{path.name} labels id {name} as {others[0]!r}; expected Blacklist or Whitelist.")
    listed: dict[str, str] = {}
    for name, word in zip(map(printable, ids.str.replace("\\", "/").tolist()), words.tolist(), strict=True):
        listed[name] = word if listed.get(name, word) == word else CONFLICT
    return listed


def _folder_labels(names: list[str]) -> list[str]:
    """Each file's label from the folders above it, at the first depth where both classes occur.

    So in `malware/benign/a.exe` beside `malware/malware/b.exe`, the outer folder is only a wrapper.
    """
    folders = [name.rpartition("/")[0] for name in names]
    marks = {
        folder: [
            (depth, label) for depth, label in enumerate(map(verdict, folder.split("/"))) if label is not None
        ]
        for folder in set(folders)
    }
    seen = {mark for found in marks.values() for mark in found}
    fork = min((depth for depth, label in seen if (depth, 1 - label) in seen), default=0)
    label_of = {
        folder: CLASSES[min(found, key=lambda mark: abs(mark[0] - fork))[1]] if found else ""
        for folder, found in marks.items()
    }
    return [label_of[folder] for folder in folders]


def families(listing: Listing) -> pd.Series:
    """Each file's family, unless the files are labelled benign and malware. It is missing where unknown.

    Without a list of families, it is the first folder below those that all files share. A file with a
    copy in another family's folder has none.
    """
    names, found = [entry.name for entry in listing.entries], listing.labels
    if set(found) - {""} == set(CLASSES):
        found = [""] * len(names)
    elif set(found) <= {"", *CLASSES}:
        copies = {
            name: detail.removeprefix(SAME_BYTES) for name, why, detail in listing.skipped if why == DUPLICATE
        }
        folder_of = {name: name.rpartition("/")[0] for name in (*names, *copies)}
        paths = {
            folder: [part for part in folder.split("/") if part and part.lower() not in _SPLITS]
            for folder in set(folder_of.values())
        }
        levels = zip(*filter(None, paths.values()), strict=False)
        shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        family = {name: "".join(paths[folder][shared : shared + 1]) for name, folder in folder_of.items()}
        disputed = {kept for copy, kept in copies.items() if family[copy] not in ("", family.get(kept))}
        found = ["" if name in disputed else family[name] for name in names]
    family_of = pd.Series(found, dtype="str")
    return family_of.where((family_of != "") & (len(set(found) - {""}) > 1))
