"""Read files into a corpus, from the cache or by workers, and give models the columns that they need."""

import math
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qlab._base.advice import InputError
from qlab._base.checks import require_choice, require_count, require_memory
from qlab._base.progress import progress
from qlab._base.storage import atomic_path, cache_folder, content_hash
from qlab._base.workers import blocks, run_tasks, worker_count
from qlab.pe.features import EMPTY_IN_CLAMP, SECTION_RECORD, Batch, extract, header_frame, record_type
from qlab.pe.generated import generated_source
from qlab.pe.labels import CLASSES, CONFLICT, DUPLICATE, families, labelled_files, skip_copies
from qlab.pe.sources import LIST_NAME, MAX_BYTES, File, Paths, Source, holds_pictures, open_source
from qlab.tables.labelled import LabelledTable
from qlab.tables.labels import positive_class

UNLABELLED = "unlabelled"
MEASURES = ("size", "entropy", "max_section_entropy")
_FACTS = (*MEASURES, "truncated", "generated")
GENERATED_FILES, BATCH_FILES = 2000, 1024
_KIND_BY_FIRST_COLUMN = {"pixel_0": "images", "byte_0": "histogram"}
_BYTE_LIMIT, _IMAGE_LIMIT = 2**31, 1024
_WITH_LAUNCHERS = ("distlib", "pip", "setuptools", "debugpy")
CACHE_VERSION = 2  # part of the folder's name: raise it when what is stored changes
_FILE_COST = 2**16  # opening and parsing a file takes as long as reading this many bytes
_BATCH_BYTES = 2**25


@dataclass
class Reader:
    """Row i of `records` belongs to `files[i]`. Its hash is empty if that file could not be used.

    Finished batches are cached, one NPZ file each, so that a run resumes and a second one opens no sample.
    """

    source: Source
    pictures: bool
    image_size: int
    max_bytes: int = MAX_BYTES
    cache: bool = False
    workers: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        self.files: list[File] = []
        self.records, self.sections = np.zeros(0, record_type(self.image_size)), [np.zeros(0, SECTION_RECORD)]
        self.cache = self.cache and self.source.path is not None
        if self.cache:
            name = f"v{CACHE_VERSION}-{content_hash(str(self.source.path), self.image_size)[:32]}"
            self.folder = cache_folder("pictures" if self.pictures else "pe") / name

    def read(self, files: list[File]) -> None:
        """Add a row for each file, and mark those that have to be skipped."""
        needed, remedy = len(files) * self.records.itemsize, "A sample or a smaller image_size needs less."
        require_memory(needed, f"The features of {len(files):,} files", remedy)
        for file in files:
            if file.size > self.max_bytes:
                file.skipped = "too large", f"{file.size:,} bytes, and max_bytes is {self.max_bytes:,}"
        pending = {file.stamp: row for row, file in enumerate(files, len(self.files)) if not file.skipped}
        self.files += files
        self.records.resize(len(self.files), refcheck=False)  # in place: a copy would double the peak
        if self.cache:
            self._load_cached(pending)
        if pending:
            self._extract(pending)

    def read_sample(self, files: list[File], sample: int, seed: int) -> np.ndarray:
        """Read on until each class has its half of `sample` distinct usable files, and give their rows.

        If one class runs out, the other is cut to match. Without both classes, any file may be drawn.
        """
        shuffled = [files[index] for index in np.random.default_rng(seed).permutation(len(files))]
        queues = [[file for file in shuffled if file.label == label] for label in CLASSES]
        queues = queues if all(queues) else [shuffled]
        share = min(sample // len(queues), *map(len, queues))
        tried = found = 0  # files tried in each class, and the fewest usable ones in any class
        while found < share:
            # Scale by the share of usable files so far, or a folder with few of them takes many rounds.
            more = slice(tried, tried + (share - found) * (tried + 1) // (found + 1))
            self.read(sorted((file for queue in queues for file in queue[more]), key=lambda file: file.name))
            skip_copies(self.files, self.records["hash"].tolist())
            tried = more.stop
            found = min(sum(not file.skipped for file in queue[:tried]) for queue in queues)
            share = min(share, *(sum(not file.skipped for file in queue) for queue in queues))
        usable = [[file for file in queue if not file.skipped] for queue in queues]
        chosen = {file.stamp for queue in usable for file in queue[:share]}
        return np.flatnonzero([file.stamp in chosen for file in self.files])

    def usable_rows(self) -> np.ndarray:
        return np.flatnonzero([not file.skipped for file in self.files])

    def keep(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The records of these ascending `rows`, moved together in place, and their sections."""
        sections = np.concatenate(self.sections)
        sections = sections[np.isin(sections["file"], rows)]
        sections["file"] = np.searchsorted(rows, sections["file"])
        for row in np.flatnonzero(rows != np.arange(len(rows))):
            self.records[row] = self.records[rows[row]]
        self.records.resize(len(rows), refcheck=False)
        return self.records, sections[np.argsort(sections["file"], kind="stable")]

    def _extract(self, pending: dict[str, int]) -> None:
        files = [self.files[row] for row in pending.values()]
        sizes, path = [file.size for file in files], self.source.path
        # Hashing, counting and expanding release the GIL. Small files gain nothing from threads.
        is_packed = self.pictures or (path is not None and path.is_file())
        workers = worker_count(self.workers, len(files))
        if not (self.workers or is_packed or np.mean(sizes) > _FILE_COST):
            workers = 1
        batches = workers * math.ceil((sum(sizes) + _FILE_COST * len(files)) / (workers * _BATCH_BYTES))
        for _, batch in run_tasks(
            partial(extract, path, self.image_size, self.pictures, self.max_bytes),
            [files[block] for block in blocks(len(files), math.ceil(len(files) / batches))],
            "Reading files, in batches",
            workers=workers,
            scheduler=self.scheduler,
            bytes_per_task=3 * max(sizes),
        ):
            self._place(batch, pending)
            if self.cache:
                self._store(batch)

    def _place(self, batch: Batch, pending: dict[str, int]) -> None:
        """Take from `batch` what is still pending. A cached batch may hold other files too."""
        rows = np.array([pending.pop(stamp, -1) for stamp in batch.stamps.tolist()])
        usable = rows[batch.skipped[:, 0] == ""]
        self.records[usable[usable >= 0]] = batch.records[usable >= 0]
        self.sections.append(batch.sections.copy())
        self.sections[-1]["file"] = rows[batch.sections["file"]]
        for row, (reason, detail) in zip(rows, batch.skipped.tolist(), strict=True):
            if reason and row >= 0:
                self.files[row].skipped = reason, detail

    def _load_cached(self, pending: dict[str, int]) -> None:
        # The cache may be unreadable, and a damaged batch can raise anything. Its files are read again.
        with suppress(OSError):
            for path in self.folder.glob("batch-*.npz"):
                with suppress(Exception), path.open("rb") as file, np.load(file) as stored:
                    if not pending.keys().isdisjoint(stored["stamps"].tolist()):
                        self._place(Batch(*(stored[name] for name in Batch._fields)), pending)

    def _store(self, batch: Batch) -> None:
        # Such a file may be readable next time, or under another max_bytes.
        batch.stamps[np.isin(batch.skipped[:, 0], ["unreadable", "too large"])] = ""
        try:
            if any(batch.stamps):
                with atomic_path(self.folder / f"batch-{uuid.uuid4().hex}.npz") as scratch:
                    np.savez(scratch, allow_pickle=False, format_version=CACHE_VERSION, **batch._asdict())
        except OSError as error:
            self.cache = False
            message = f"Features are not being cached ({error}). Set QLAB_CACHE to another folder."
            warnings.warn(message, stacklevel=2)


class Corpus:
    """Distinct PE files or pictures. Row i of `files`, `images`, `histograms` and `headers` is one file."""

    def __init__(self, reader: Reader, rows: np.ndarray, listed: list[File]) -> None:
        """The reader's `rows`, out of all the files that were `listed`."""
        self.name, self.pictures, self.listed = reader.source.name, reader.pictures, len(listed)
        family_of = families(reader.files, reader.records["hash"].tolist())
        records, self._sections = reader.keep(rows)
        self._kept = [reader.files[row] for row in rows]
        codes = {label: code for code, label in enumerate(CLASSES)}
        about = {
            "name": pd.array([file.name for file in self._kept], "str"),
            "hash": pd.array(records["hash"].astype(str), "str"),  # SHA-256
            "label": pd.array([codes.get(file.label) for file in self._kept], "Int64"),
            "family": pd.array([family_of.get(digest) for digest in records["hash"].tolist()], "str"),
        }
        self.files = pd.DataFrame(about | {fact: records[fact] for fact in _FACTS})
        self.images, self.histograms = records["image"], records["histogram"]
        self.headers = self.files[[]] if self.pictures else header_frame(records["header"])
        skipped = sorted((file.name, *file.skipped) for file in listed if file.skipped)
        self.skipped = pd.DataFrame(skipped, columns=["name", "reason", "detail"], dtype="str")

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        return f"<Corpus {self.summary()}>"

    @property
    def origin(self) -> str:
        """It is "generated" if any file carries the generator's mark, even on disk, and else "real"."""
        return "generated" if self.files["generated"].any() else "real"

    @cached_property
    def sha256(self) -> str:
        """Identifies the files and their labels, whatever their names and order."""
        labels = self.classes if self.files["family"].notna().any() else self.files["label"].fillna(-1)
        return content_hash(sorted(zip(self.files["hash"].tolist(), labels.tolist(), strict=True)))

    @cached_property
    def sections(self) -> pd.DataFrame:
        """One row a section: its `file` (a row of `files`), name, size on disk and entropy."""
        frame = pd.DataFrame(self._sections)
        return frame.assign(name=[name.decode("ascii", "backslashreplace") for name in frame["name"]])

    @property
    def classes(self) -> pd.Series:
        """Each file's class as a word: its family, benign, malware or unlabelled."""
        has_families = self.files["family"].notna().any()
        words = self.files["family"] if has_families else self.files["label"].map(dict(enumerate(CLASSES)))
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
        return self._kept[row].read(b"")

    def features(self, kind: str = "images") -> pd.DataFrame:
        """One row a file: pixels or byte shares in [0, 1], or the header fields that ClaMP fills."""
        require_choice("kind of features", kind, ("images", "histogram", "headers"))
        if kind == "headers":
            if self.pictures:
                raise InputError(
                    f"{self.name} holds pictures, which have no headers.", {"features": "images"}
                )
            return self.headers.drop(columns=["TimeDateStamp", "Reserved1"]).astype(float)
        if kind == "histogram":
            prefix, values = "byte", self.histograms / self.files[["size"]].to_numpy()
        else:
            require_memory(4 * self.images.size, f"The pixels of {len(self):,} files as a table")
            pixels = self.images.reshape(len(self), self.images.shape[1] ** 2)
            prefix, values = "pixel", np.divide(pixels, 255, dtype=np.float32)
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
    path: Paths | Source,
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
    source = path if isinstance(path, Source) else open_source(path, password)
    listed = labelled_files(source, labels, encoding)
    files = [file for file in listed if not file.skipped]
    reader = Reader(source, holds_pictures(files), image_size, max_bytes, cache, workers, scheduler)
    if sample is not None:
        return Corpus(reader, reader.read_sample(files, sample, seed), listed)
    reader.read(files)
    skip_copies(files, reader.records["hash"].tolist())
    return Corpus(reader, reader.usable_rows(), listed)


def load_corpus(
    source: str | Path, sample: int | None = None, seed: int = 0, *, flaws: bool = False, **options: Any
) -> Corpus:
    """`source` is "generated", "launchers" or a path; `options` are those of `read_pe`.

    The generated corpus is made in memory, with `sample` files. `flaws` adds copies and broken files to it.
    """
    if source == "generated":
        files = GENERATED_FILES if sample is None else sample
        require_count("sample", files, 2, 10**6)
        return read_pe(generated_source(files - files % 2, seed, flaws), **options)
    if source == "launchers":
        launchers = open_source(installed_launchers())._replace(name="installed launchers")
        return read_pe(launchers, sample=sample, seed=seed, **options)
    return read_pe(source, sample=sample, seed=seed, **options)


def installed_launchers() -> list[Path]:
    """Real benign files that need no download: the Windows programs that Python's packaging tools ship."""
    specs = filter(None, map(find_spec, _WITH_LAUNCHERS))
    folders = [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]
    return sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in (".exe", ".dll"))


def feature_batches(path: Paths, columns: Iterable[str]) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Every file of a source, copies too, in the order of their names and a few at a time.

    Each batch is the files (`name`, `hash`, and why one was `skipped`), and under the same index the
    `columns` of those that were not. The columns are all that a model was trained on.
    """
    source, columns = open_source(path), list(columns)
    if not source.files:
        raise ValueError(f"{source.name} holds no files.")
    kind = _KIND_BY_FIRST_COLUMN.get(columns[0])
    pictures = kind is not None and holds_pictures(source.files)
    image_size = math.isqrt(len(columns)) if kind == "images" else 1
    step = BATCH_FILES * 64**2 // max(64, image_size) ** 2
    for block in progress(blocks(len(source.files), step), "Reading files, in batches"):
        files, reader = source.files[block], Reader(source, pictures, image_size)
        reader.read(files)
        about = pd.DataFrame({"name": [file.name for file in files]}, range(block.start, block.stop))
        about["hash"] = reader.records["hash"].astype(str)
        about["skipped"] = [": ".join(file.skipped) for file in files]
        rows = reader.usable_rows()
        yield about, Corpus(reader, rows, files).features_like(columns).set_axis(about.index[rows])


def score_files(
    corpus: Corpus, models: Mapping[str, Any], columns: Iterable[str], positive: object = None
) -> pd.DataFrame:
    """One row a file, with each model's score and verdict, from the first model's highest score down.

    `models` are classifiers that were fitted on `columns`. A higher score is nearer the class to detect:
    the one that a qlab model stores, and for other models `positive` or else the harmful one by its name.
    The index is the corpus's row.
    """
    if not len(corpus):
        raise ValueError(f"There is nothing to score. {corpus.summary()}")
    X, scores = corpus.features_like(columns), corpus.files[["name"]].copy()
    for name, model in models.items():
        if hasattr(model, "detect"):  # qlab's own, which may have a threshold
            if positive is not None and positive_class(model.classes_, positive) != model.positive_:
                raise ValueError(f"{name} was fitted to detect {model.positive_!r}, not {positive!r}.")
            found = model.detect(X)
            score, flags = found["score"], found["flagged"]
        elif len(model.classes_) == 2:
            wanted = positive_class(model.classes_, positive)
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
