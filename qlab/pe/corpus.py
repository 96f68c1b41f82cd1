"""`read_pe`, the corpus that it returns, and the scoring of files by trained models."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qlab._base.advice import InputError
from qlab._base.checks import require_count, require_memory
from qlab._base.progress import progress
from qlab._base.storage import content_hash
from qlab.pe.features import EMPTY_IN_CLAMP, header_frame
from qlab.pe.generated import Generated
from qlab.pe.listing import (
    CLASSES,
    CONFLICT,
    DUPLICATE,
    LIST_NAME,
    Given,
    Listing,
    families,
    holds_pictures,
    list_files,
    locate,
)
from qlab.pe.reading import MAX_BYTES, Reader, select
from qlab.tables.labelled import LabelledTable
from qlab.tables.labels import positive_class

UNLABELLED = "unlabelled"
MEASURES = ("size", "entropy", "max_section_entropy")
GENERATED_FILES, BATCH_FILES = 2000, 1024
_KIND_BY_FIRST_COLUMN = {"pixel_0": "images", "byte_0": "histogram"}
_BYTE_LIMIT, _IMAGE_LIMIT = 2**31, 1024
_WITH_LAUNCHERS = ("distlib", "pip", "setuptools", "debugpy")


class Corpus:
    """Distinct PE files or pictures. Row i of `files`, `images`, `histograms` and `headers` is one file."""

    def __init__(self, name: str, reader: Reader, rows: np.ndarray, chosen: Listing, listed: int = 0) -> None:
        records, self._sections = reader.keep(rows)
        self.name, self.pictures = name, reader.pictures
        self.listed = listed  # files in the source, of which a sample reads only some
        self.opened = reader.opened  # files that the cache lacked
        self._source, self._entries = reader.source, chosen.entries
        files = {
            "name": pd.Series([entry.name for entry in chosen.entries], dtype="str"),
            "hash": pd.Series(records["hash"].astype(str), dtype="str"),  # SHA-256
            "label": pd.Series(chosen.labels, dtype="str").map({"benign": 0, "malware": 1}).astype("Int64"),
            "family": families(chosen),
        }
        self.files = pd.DataFrame(
            files | {fact: records[fact] for fact in (*MEASURES, "truncated", "generated")}
        )
        self.images, self.histograms = records["image"], records["histogram"]
        self.headers = self.files[[]] if self.pictures else header_frame(records["header"])
        self.skipped = pd.DataFrame(chosen.skipped, columns=["name", "reason", "detail"], dtype="str")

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
        labels = (self.classes if self._has_families else self.files["label"].fillna(-1)).tolist()
        return content_hash(sorted(zip(self.files["hash"].tolist(), labels, strict=True)))

    @cached_property
    def sections(self) -> pd.DataFrame:
        """One row a section: its `file` (a row of `files`), name, size on disk and entropy."""
        frame = pd.DataFrame(self._sections).rename(columns={"row": "file"})
        return frame.assign(name=[name.decode("ascii", "backslashreplace") for name in frame["name"]])

    @property
    def _has_families(self) -> bool:
        return bool(self.files["family"].notna().any())

    @property
    def classes(self) -> pd.Series:
        """Each file's class as a word: its family, benign, malware or unlabelled."""
        words = (
            self.files["family"] if self._has_families else self.files["label"].map(dict(enumerate(CLASSES)))
        )
        return words.astype("str").fillna(UNLABELLED).rename("class")

    @property
    def fields(self) -> pd.DataFrame:
        """Each file's size, entropies and header fields."""
        return self.files[list(MEASURES)].join(self.headers)

    @property
    def duplicates(self) -> pd.DataFrame:
        return self.skipped[self.skipped["reason"] == DUPLICATE]

    @property
    def conflicts(self) -> pd.DataFrame:
        """Files that came under two labels. No copy of them is kept."""
        return self.skipped[self.skipped["reason"] == CONFLICT]

    def summary(self) -> str:
        generated = int(self.files["generated"].sum())
        origin = f"real and {generated:,} generated" if 0 < generated < len(self) else self.origin
        count = len(self) - generated or generated
        unit = "pictures" if self.pictures else "PE files"
        kept = f"{self.name}: {count:,} {origin} {unit}{_tally(self.classes)} of {self.listed:,} listed"
        return f"{kept}; {len(self.skipped):,} skipped{_tally(self.skipped['reason'])}."

    def content(self, row: int) -> bytes:
        """The bytes of one file, read again from the source."""
        handle = self._entries[row].handle
        return self._source.load(handle, self._source.describe(handle)[0])

    def features(self, kind: str = "images") -> pd.DataFrame:
        """One row a file: pixels or byte shares in [0, 1], or the header fields that ClaMP fills."""
        if kind == "headers":
            if self.pictures:
                raise InputError(
                    f"{self.name} holds pictures, which have no headers.", {"features": "images"}
                )
            return self.headers.drop(columns=["TimeDateStamp", "Reserved1"]).astype(float)
        if kind == "histogram":
            prefix, values = "byte", self.histograms / self.files[["size"]].to_numpy()
        elif kind == "images":
            require_memory(4 * self.images.size, f"The pixels of {len(self):,} files as a table")
            pixels = self.images.reshape(len(self), self.images.shape[1] ** 2)
            prefix, values = "pixel", np.divide(pixels, 255, dtype=np.float32)
        else:
            raise ValueError(f"features must be one of images, histogram, headers; got {kind!r}.")
        return pd.DataFrame(values, columns=[f"{prefix}_{i}" for i in range(values.shape[1])], copy=False)

    def features_like(self, columns: Iterable[str]) -> pd.DataFrame:
        """The columns that a model was trained on, in that order, whether of a corpus or of ClaMP."""
        columns = list(columns)
        if kind := _KIND_BY_FIRST_COLUMN.get(columns[0]):
            known = self.features(kind)
            if list(known) != columns:
                raise ValueError(
                    f"The model was trained on {len(columns):,} columns and these files give "
                    f"{known.shape[1]:,}. Read both with the same image_size."
                )
            return known
        known = self.fields
        if unknown := [str(name) for name in columns if name not in (*known, *EMPTY_IN_CLAMP)]:
            raise ValueError(
                f"The model was trained on {len(unknown):,} columns that these files do not give, "
                f"such as {', '.join(unknown[:3])}. Train on a corpus, or on pefile's field names."
            )
        return known.reindex(columns=columns).astype(float)

    def table(self, features: str | None = "images", *, allow_unlabelled: bool = False) -> LabelledTable:
        """The labelled files, ready for a classifier: with their `classes` as `y`.

        `features=None` takes headers where there are any. With `allow_unlabelled`, a corpus without two
        classes gives all its files as one class, "unlabelled".
        """
        features = features or ("images" if self.pictures else "headers")
        X, y = self.features(features), self.classes
        dropped, labelled = self.skipped["reason"].value_counts().to_dict(), y != UNLABELLED
        if y[labelled].nunique() >= 2:
            if not labelled.all():
                dropped["no label"] = int((~labelled).sum())
                X, y = X[labelled].reset_index(drop=True), y[labelled]
        elif allow_unlabelled and len(self):
            y = pd.Series(UNLABELLED, X.index)
        else:
            raise ValueError(
                f"Training needs both classes, or two families. {self.summary()} Put the files in benign/ "
                f"and malware/ folders or one folder a family, or list them in a {LIST_NAME} (id, label)."
            )
        return LabelledTable(X, y, f"{self.name} ({features})", self.origin, self.sha256, dropped)


def read_pe(
    path: Given | Generated,
    *,
    sample: int | None = None,
    seed: int = 0,
    password: str | bytes | None = None,
    labels: str | Path | None = None,
    encoding: str | None = None,
    image_size: int = 64,
    max_bytes: int = MAX_BYTES,
    cache: bool = True,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Corpus:
    """Read a folder, a zip, one executable or a list of them. Files need no extension, and are never run.

    A source with PNG files and no executable is read as pictures of bytes, one pixel each.
    Labels come from `benign/` and `malware/` folders, from one folder a family, or from a list in `encoding`:
    a `samples.csv` or the file `labels`.
    `sample` keeps at most that many files, half of them benign if it can, and opens about that many.
    A zip's `password` defaults to the environment variable QLAB_ZIP_PASSWORD.
    Files and zip members above `max_bytes` are skipped. `scheduler` is the address of a Dask scheduler.
    """
    require_count("image_size", image_size, 1, _IMAGE_LIMIT)
    require_count("max_bytes", max_bytes, 1, _BYTE_LIMIT)
    if sample is not None:
        require_count("sample", sample, 2, 10**9)
    name, source, beside = (
        ("generated corpus", path, None) if isinstance(path, Generated) else locate(path, password)
    )
    listing = list_files(source, Path(labels).expanduser() if labels else beside, encoding)
    pictures = holds_pictures(source, listing.entries)
    reader = Reader(source, pictures, image_size, max_bytes, cache, workers, scheduler)
    rows, chosen = select(reader, listing, sample, seed)
    return Corpus(name, reader, rows, chosen, len(listing.entries) + len(listing.skipped))


def load_corpus(
    source: str | Path, sample: int | None = None, seed: int = 0, *, flaws: bool = False, **options: Any
) -> Corpus:
    """`source` is "generated", "launchers" or a path; `options` are those of `read_pe`.

    The generated corpus is made in memory, with `sample` files. `flaws` adds copies and broken files to it.
    """
    if source == "generated":
        files = GENERATED_FILES if sample is None else sample
        require_count("sample", files, 2, 10**6)
        return read_pe(Generated(files - files % 2, seed, flaws), **options)
    if source == "launchers":
        launchers = read_pe(installed_launchers(), sample=sample, seed=seed, **options)
        launchers.name = "installed launchers"
        return launchers
    return read_pe(source, sample=sample, seed=seed, **options)


def installed_launchers() -> list[Path]:
    """Real benign files that need no download: the Windows programs that Python's packaging tools ship."""
    specs = filter(None, map(find_spec, _WITH_LAUNCHERS))
    folders = [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]
    return sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in (".exe", ".dll"))


def feature_batches(
    path: Given, columns: Iterable[str], *, password: str | bytes | None = None, workers: int | None = None
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Every file of a source, copies too, in the order of their names and a few at a time.

    Each batch is the files (`name`, `hash`, and why one was `skipped`), and under the same index the
    `columns` of those that were not. The columns are all that a model was trained on.
    """
    (name, source, _), columns = locate(path, password), list(columns)
    if not (entries := source.entries()):
        raise ValueError(f"{name} holds no files.")
    kind = _KIND_BY_FIRST_COLUMN.get(columns[0])
    pictures = kind is not None and holds_pictures(source, entries)
    image_size = math.isqrt(len(columns)) if kind == "images" else 1
    step = max(1, BATCH_FILES * 64**2 // max(64, image_size) ** 2)
    for first in progress(range(0, len(entries), step), "Reading files, in batches"):
        batch, reader = entries[first : first + step], Reader(source, pictures, image_size, workers=workers)
        reader.read(batch)
        files = pd.DataFrame({"name": [entry.name for entry in batch]})
        files["hash"] = reader.records["hash"].astype(str)
        files["skipped"] = [": ".join(reader.rejects.get(row, ())) for row in files.index]
        rows = np.flatnonzero(files["skipped"] == "")
        usable = Corpus(name, reader, rows, Listing([batch[row] for row in rows], [""] * len(rows), []))
        yield files.set_axis(files.index + first), usable.features_like(columns).set_axis(rows + first)


def score_files(
    corpus: Corpus, models: Mapping[str, Any], columns: Iterable[str], positive: object = None
) -> pd.DataFrame:
    """One row a file, with each model's score and verdict, from the first model's highest score down.

    `models` are classifiers that were fitted on `columns`. A higher score is nearer the class to detect:
    `positive`, or else the model's own, or else the harmful one by its name. The index is the corpus's row.
    """
    if not len(corpus):
        raise ValueError(f"There is nothing to score. {corpus.summary()}")
    X, scores = corpus.features_like(columns), corpus.files[["name"]].copy()
    for name, model in models.items():
        if hasattr(model, "detect") and positive is None:  # qlab's own, which may have a threshold
            found = model.detect(X)
            score, flags = found["score"], found["flagged"]
        elif len(model.classes_) == 2:
            named = getattr(model, "positive_", None) if positive is None else positive
            wanted = positive_class(model.classes_, named)
            has_margin = hasattr(model, "decision_function")
            margin = model.decision_function(X) if has_margin else model.predict_proba(X)[:, 1] - 0.5
            score, flags = margin if wanted == model.classes_[1] else -margin, model.predict(X) == wanted
        else:
            raise ValueError(f"Scoring needs a model of 2 classes, and {name} has {len(model.classes_)}.")
        scores[f"{name} score"], scores[f"{name} flags"] = score, flags
    scores = scores.join(corpus.files[["truncated", "hash"]])
    return scores.sort_values(scores.columns[1], ascending=False, kind="stable")


def _tally(values: pd.Series, most: int = 8) -> str:
    counts = [f"{name}: {count:,}" for name, count in values.value_counts().sort_index().items()]
    if len(counts) > most:
        return f" ({len(counts):,} classes)"
    return f" ({', '.join(counts)})" if counts else ""
