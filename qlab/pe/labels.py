"""Each file's class: from its folders' names or a list like samples.csv, and checked against its copies."""

import os
from collections import defaultdict
from pathlib import Path

from qlab._base.advice import InputError
from qlab.pe.sources import LIST_NAME, MAX_BYTES, File, Skip, Source, printable
from qlab.tables.cells import cell_key, squash
from qlab.tables.files import read_rows
from qlab.tables.labels import verdict

CLASSES = ("benign", "malware")
CONFLICT, DUPLICATE = "conflicting labels", "duplicate"
_FILE_COLUMNS = ("id", "filename", "file", "path", "name", "sha256", "md5")
_LABEL_COLUMNS = ("list", "label", "class", "family")
_CODES: dict[str | None, int] = {"0": 0, "1": 1}  # also the keys of false and true, and of no and yes
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}  # folders that are no family


def labelled_files(source: Source, label_file: str | Path | None, encoding: str | None) -> list[File]:
    """The samples with their labels, and a "missing" entry for each listed file that is not there."""
    lists = _find_lists(source, label_file, encoding)
    files = [file for file in source.files if not (file.is_list and file.name[: -len(LIST_NAME)] in lists)]
    labels = _folder_labels([file.name.rpartition("/")[0] for file in files])
    # With a list, folders label files only if both classes have a folder and the list has no families.
    listed_labels = {label for listed in lists.values() for label in listed.values()}
    if not lists or (set(CLASSES) <= set(labels) and listed_labels <= {*CLASSES, CONFLICT}):
        for file, label in zip(files, labels, strict=True):
            file.label = label
    missing = [name for folder, listed in lists.items() for name in _apply_list(listed, folder, files)]
    detail = "in the list of labels, but no such file"
    return files + [File(name, skipped=("missing", detail)) for name in missing]


def _folder_labels(folders: list[str]) -> list[str]:
    """Each folder's class, from a part of its path such as `benign` or `malware`.

    Of several such parts, the one nearest to the depth at which the classes split counts. So in
    `malware/benign` beside `malware/malware`, the outer folder is ignored.
    """
    words = {
        folder: {
            depth: code for depth, code in enumerate(map(verdict, folder.split("/"))) if code is not None
        }
        for folder in set(folders)
    }
    seen = {word for found in words.values() for word in found.items()}
    fork = min((depth for depth, code in seen if (depth, 1 - code) in seen), default=0)
    label_of = {
        folder: CLASSES[found[min(found, key=lambda depth: abs(depth - fork))]]
        for folder, found in words.items()
        if found
    }
    return [label_of.get(folder, "") for folder in folders]


def _find_lists(
    source: Source, label_file: str | Path | None, encoding: str | None
) -> dict[str, dict[str, str]]:
    """The lists of labels, each under the folder whose files it labels."""
    if source.path and source.path.stem.lower() == "samples" and source.path.with_name(LIST_NAME).is_file():
        label_file = label_file or source.path.with_name(LIST_NAME)
    if label_file:
        return {"": _read_list(Path(label_file).expanduser(), None, encoding)}
    lists = {}
    for file in (file for file in source.files if file.is_list and file.size <= MAX_BYTES):
        try:
            lists[file.name[: -len(LIST_NAME)]] = _read_list(Path(file.name), file.read(b""), encoding)
        except InputError:
            raise
        except (ValueError, Skip) as error:  # without samples/ beside it, it is somebody else's table
            samples = file.name.lower().removesuffix(".csv") + "/"
            if any(other.name.lower().startswith(samples) for other in source.files):
                raise ValueError(f"The labels in {file.name} cannot be read: {error.args[-1]}") from None
    return lists


def _read_pairs(path: Path, content: bytes | None, encoding: str | None) -> tuple[list[tuple[str, str]], str]:
    """A list's pairs of a file's name and its label as written, and the name of the labels' column."""
    rows = read_rows(path, text=True, content=content, encoding=encoding)
    columns = {squash(column): column for column in rows.columns}
    file_column = next((columns[name] for name in _FILE_COLUMNS if name in columns), None)
    label_column = next((columns[name] for name in _LABEL_COLUMNS if name in columns), None)
    if file_column is None or label_column is None:
        raise ValueError(f"{path.name} needs the columns id and list; it has {', '.join(map(str, rows))}.")
    cells = rows[[file_column, label_column]].dropna().apply(lambda column: column.str.strip())
    cells = cells.replace(r"^(\d+)\.0+$", r"\1", regex=True)  # 7.0 is 7
    pairs = [(printable(name.replace("\\", "/")), word) for name, word in cells.to_numpy() if name and word]
    return pairs, label_column


def _read_list(path: Path, content: bytes | None, encoding: str | None) -> dict[str, str]:
    """Each listed file's label: one of CLASSES if the list has no others, and otherwise its family."""
    pairs, label_column = _read_pairs(path, content, encoding)
    codes = {word: _CODES.get(cell_key(word), verdict(word)) for word in {word for _, word in pairs}}
    has_families = None in codes.values()
    listed: dict[str, str] = {}
    for name, word in pairs:
        if codes[word] is None and squash(label_column) == "list":
            raise InputError(f"{path.name} labels id {name} as {word!r}; expected Blacklist or Whitelist.")
        label = word if has_families else CLASSES[codes[word] == 1]
        listed[name] = label if listed.get(name, label) == label else CONFLICT
    return listed


def _apply_list(listed: dict[str, str], folder: str, files: list[File]) -> set[str]:
    """Label the files in `folder` that are listed by path, name or stem. Gives the ids that match none."""
    missing = set(listed)
    for file in (file for file in files if file.name.startswith(folder)):
        base = file.name.rpartition("/")[2]
        spellings = (file.name.removeprefix(folder), base, base.rpartition(".")[0])
        if key := next((key for key in spellings if key in listed), None):
            if listed[key] == CONFLICT or file.label not in ("", listed[key]):
                file.skipped = CONFLICT, "listed under two labels, or against its folder"
            file.label = listed[key]
            missing.discard(key)
    return missing


def skip_copies(files: list[File], hashes: list[bytes]) -> None:
    """Keep one of the files with each hash, a labelled one if there is any, and none if labels differ."""
    groups = defaultdict(list)
    for file, digest in zip(files, hashes, strict=True):
        if digest:
            groups[digest].append(file)
    for copies in (copies for copies in groups.values() if len(copies) > 1):
        kept = next((file for file in copies if file.label), copies[0])
        rival = next((file for file in copies if file.label not in ("", kept.label)), None)
        for file in copies:
            if rival:
                other = rival if file.label == kept.label else kept
                file.skipped = CONFLICT, f"same bytes as {other.name}, labelled {other.label}"
            elif file is not kept:
                file.skipped = DUPLICATE, f"same bytes as {kept.name}"


def families(files: list[File], hashes: list[bytes]) -> dict[bytes, str]:
    """The family of each hash whose copies agree on one, unless the files are labelled benign and malware."""
    samples = [(digest, file) for file, digest in zip(files, hashes, strict=True) if digest]
    names = [file.label for _, file in samples]
    if set(names) - {""} == set(CLASSES):
        return {}
    if set(names) <= {"", *CLASSES}:
        names = _family_folders([file for _, file in samples])
    found = defaultdict(set)
    for (digest, _), name in zip(samples, names, strict=True):
        if name:
            found[digest].add(name)
    agreed = {digest: options.pop() for digest, options in found.items() if len(options) == 1}
    return agreed if len(set(agreed.values())) > 1 else {}


def _family_folders(files: list[File]) -> list[str]:
    """For each file, the first folder below those that all of them share, or "" if it has none."""
    paths = [[part for part in file.name.split("/")[:-1] if part.lower() not in _SPLITS] for file in files]
    shared = len(os.path.commonprefix([path for path in paths if path]))  # noqa: RUF071 (of lists)
    return [path[shared] if len(path) > shared else "" for path in paths]
