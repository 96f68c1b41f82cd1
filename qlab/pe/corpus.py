"""`read_pe`, and the corpus that it returns."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qlab._base.checks import require_count, require_memory
from qlab._base.storage import content_hash
from qlab.pe.archive import PASSWORD_VARIABLE, Archive
from qlab.pe.generated import Generated
from qlab.pe.headers import CLAMP_COLUMNS, archive_kind, header_frame
from qlab.pe.labels import CLASSES, LIST_NAME, UNLABELLED, list_files
from qlab.pe.reading import Reader
from qlab.pe.selection import select
from qlab.pe.skip import CONFLICT, DUPLICATE
from qlab.pe.sources import Folder, Source, printable
from qlab.tables.labelled import LabelledTable

Given = str | Path | Sequence[str | Path] | Generated

FEATURES = ("images", "histogram", "headers")
MAX_BYTES = 2**28
_BYTE_LIMIT, _IMAGE_LIMIT = 2**31, 1024
MEASURES = ("size", "entropy", "max_section_entropy")
_FACTS = (*MEASURES, "truncated", "generated")


@dataclass(frozen=True, repr=False, eq=False)
class Corpus:
    """Distinct PE files. Row i of `files`, `images`, `histograms` and `headers` is the same file."""

    name: str
    files: pd.DataFrame  # name, hash (SHA-256), label (1 malware, 0 benign, or empty), size, entropy...
    images: np.ndarray  # (files, size, size) grey levels
    histograms: np.ndarray  # (files, 256) byte counts
    headers: pd.DataFrame  # pefile's field names, and CreationYear
    skipped: pd.DataFrame  # name, reason, detail
    listed: int  # files in the source, of which a sample reads only some
    opened: int  # files that this run opened, because the cache lacked them
    _sections: np.ndarray
    _source: Source
    _handles: list[Any]

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        return f"<Corpus {self.summary()}>"

    @property
    def origin(self) -> str:
        """Is "generated" if any file carries the generator's mark, even one read from disk; else "real"."""
        return "generated" if self.files["generated"].any() else "real"

    @cached_property
    def sha256(self) -> str:
        """Identifies the files and their labels, whatever their names and order."""
        labels = self.files["label"].fillna(UNLABELLED).tolist()
        return content_hash(sorted(zip(self.files["hash"].tolist(), labels, strict=True)))

    @cached_property
    def sections(self) -> pd.DataFrame:
        """One row a section: its `file` (a row of `files`), name, size on disk and entropy."""
        frame = pd.DataFrame(self._sections).rename(columns={"row": "file"})
        return frame.assign(name=[name.decode("ascii", "backslashreplace") for name in frame["name"]])

    @property
    def classes(self) -> pd.Series:
        """Each file's label as a word: benign, malware or unlabelled."""
        words = np.array([*CLASSES, "unlabelled"])
        return pd.Series(words[self.files["label"].fillna(len(CLASSES)).to_numpy(int)], name="class")

    @property
    def duplicates(self) -> pd.DataFrame:
        return self.skipped[self.skipped["reason"] == DUPLICATE]

    @property
    def conflicts(self) -> pd.DataFrame:
        """Files that came under both labels. No copy of them is kept."""
        return self.skipped[self.skipped["reason"] == CONFLICT]

    def summary(self) -> str:
        generated = int(self.files["generated"].sum())
        origin = f"real and {generated:,} generated" if 0 < generated < len(self) else self.origin
        count = len(self) - generated or generated
        kept = f"{self.name}: {count:,} {origin} PE files{_tally(self.classes)} of {self.listed:,} listed"
        return f"{kept}; {len(self.skipped):,} skipped{_tally(self.skipped['reason'])}."

    def content(self, row: int) -> bytes:
        """The bytes of one file, read again from the source."""
        return self._source.load(self._handles[row], int(self.files["size"].iloc[row]))

    def features(self, kind: str = "images") -> pd.DataFrame:
        """One row a file: pixels or byte shares in [0, 1], or the header fields that ClaMP fills."""
        if kind == "headers":
            return self.headers[[name for name in CLAMP_COLUMNS if name in self.headers]].astype(float)
        if kind == "histogram":
            prefix, values = "byte", self.histograms / self.files[["size"]].to_numpy()
        elif kind == "images":
            require_memory(4 * self.images.size, f"The pixels of {len(self):,} files as a table")
            pixels = self.images.reshape(len(self), self.images.shape[1] ** 2)
            prefix, values = "pixel", np.divide(pixels, 255, dtype=np.float32)
        else:
            raise ValueError(f"features must be one of {', '.join(FEATURES)}; got {kind!r}.")
        return pd.DataFrame(values, columns=[f"{prefix}_{i}" for i in range(values.shape[1])], copy=False)

    def features_like(self, columns: Iterable[str]) -> pd.DataFrame:
        """The columns that a model was trained on, in that order, whether of a corpus or of ClaMP."""
        columns = list(columns)
        if columns and str(columns[0]).startswith(("pixel_", "byte_")):
            known = self.features("images" if columns[0].startswith("pixel_") else "histogram")
            if list(known) != columns:
                raise ValueError(
                    f"The model was trained on {len(columns):,} columns and these files give "
                    f"{known.shape[1]:,}. Read both with the same image_size."
                )
            return known
        known = self.headers.join(self.files[list(MEASURES)])
        if unknown := [str(name) for name in columns if name not in (*known, *CLAMP_COLUMNS)]:
            raise ValueError(
                f"The model was trained on {len(unknown):,} columns that qlab does not read from PE files, "
                f"such as {', '.join(unknown[:3])}. Train on a corpus, or on pefile's field names."
            )
        return known.reindex(columns=columns).astype(float)  # ClaMP leaves e_res and e_res2 empty

    def table(self, features: str = "images", *, allow_unlabelled: bool = False) -> LabelledTable:
        """The labelled files, ready for a classifier.

        With `allow_unlabelled`, a corpus that lacks a class gives all its files as one class, "unlabelled".
        """
        X, labelled = self.features(features), self.files["label"].notna().to_numpy()
        name = f"{self.name} ({features})"
        dropped = {str(reason): int(count) for reason, count in self.skipped["reason"].value_counts().items()}
        if self.files["label"].nunique() < len(CLASSES):
            if allow_unlabelled and len(self):
                y = np.zeros(len(self), np.int64)
                return LabelledTable(X, y, name, self.origin, self.sha256, dropped, ("unlabelled",))
            raise ValueError(
                f"Training needs both classes. {self.summary()} Put the files in benign/ and malware/ "
                f"folders, or list them in a {LIST_NAME} with the columns id and list."
            )
        if not labelled.all():
            X, dropped["no label"] = X[labelled].reset_index(drop=True), int((~labelled).sum())
        y = self.files["label"][labelled].to_numpy(np.int64)
        return LabelledTable(X, y, name, self.origin, self.sha256, dropped, CLASSES)


def read_pe(
    path: Given,
    *,
    sample: int | None = None,
    seed: int = 0,
    password: str | bytes | None = None,
    labels: str | Path | None = None,
    image_size: int = 64,
    max_bytes: int = MAX_BYTES,
    cache: bool = True,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Corpus:
    """Read a folder, a zip, one executable or a list of them. Files need no extension, and are never run.

    Labels come from `benign/` and `malware/` folders, from a `samples.csv`, or from the file `labels`.
    `sample` keeps at most that many files, equally many of each class, and opens about that many.
    A zip's `password` defaults to the environment variable QLAB_ZIP_PASSWORD.
    Files and zip members above `max_bytes` are skipped. `scheduler` is the address of a Dask scheduler.
    """
    require_count("image_size", image_size, 1, _IMAGE_LIMIT)
    require_count("max_bytes", max_bytes, 1, _BYTE_LIMIT)
    if sample is not None:
        require_count("sample", sample, 2, 10**9)
    name, source, beside = _locate(path, password or os.environ.get(PASSWORD_VARIABLE))
    listing = list_files(source, Path(labels).expanduser() if labels else beside)
    reader = Reader(
        source, image_size=image_size, max_bytes=max_bytes, cache=cache, workers=workers, scheduler=scheduler
    )
    chosen = select(reader, listing, sample, seed)
    records, sections = reader.keep(chosen.rows)
    files = {
        "name": pd.array([entry.name for entry in chosen.entries], "str"),
        "hash": pd.array([digest.decode() for digest in records["hash"].tolist()], "str"),
        "label": pd.arrays.IntegerArray(chosen.labels.astype(np.int64), chosen.labels == UNLABELLED),
    }
    return Corpus(
        name,
        pd.DataFrame(files | {fact: records[fact] for fact in _FACTS}),
        records["image"],
        records["histogram"],
        header_frame(records["header"]),
        pd.DataFrame(chosen.skipped, columns=["name", "reason", "detail"], dtype="str"),
        len(listing.entries) + len(listing.skipped),
        reader.opened,
        sections,
        source,
        [entry.handle for entry in chosen.entries],
    )


def first_bytes(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4)


def _locate(given: Given, password: str | bytes | None) -> tuple[str, Source, Path | None]:
    """The corpus's name, its source, and a list of labels that lies beside it."""
    if isinstance(given, Generated):
        return "generated corpus", given, None
    if not isinstance(given, str | os.PathLike):
        return "chosen files", _chosen_files(given), None
    path = Path(given).expanduser()
    if given == "" or not path.exists():
        raise FileNotFoundError(f"There is no folder or file at {str(given)!r}.")
    if path.name.lower() == LIST_NAME and path.is_file():
        path = path.parent
    beside = path.absolute().parent / LIST_NAME
    labels = beside if path.absolute().stem.lower() == "samples" and beside.is_file() else None
    path, kind = path.resolve(), archive_kind(first_bytes(path))
    name = printable(path.name)
    if path.is_dir():
        return name, Folder(path), labels
    if kind == "zip":
        return name, Archive.at(path, password), labels
    if kind:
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


def _tally(values: pd.Series) -> str:
    counts = values.value_counts().sort_index()
    return (
        " (" + ", ".join(f"{name}: {count:,}" for name, count in counts.items()) + ")" if len(counts) else ""
    )
