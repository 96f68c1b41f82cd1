"""A corpus of PE files, and the columns that models need of it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qlab._base.advice import InputError
from qlab._base.checks import require_choice, require_count, require_memory
from qlab._base.progress import progress
from qlab._base.storage import content_hash
from qlab._base.workers import blocks
from qlab.pe.features import EMPTY_IN_CLAMP, header_frame
from qlab.pe.generated import generated_source
from qlab.pe.labels import CLASSES, CONFLICT, DUPLICATE, families, labelled_files, skip_copies
from qlab.pe.reader import Reader
from qlab.pe.sources import LIST_NAME, MAX_BYTES, File, Paths, Source, holds_pictures, open_source
from qlab.tables.labelled import LabelledTable
from qlab.tables.labels import positive_class, require_positive

UNLABELLED = "unlabelled"
MEASURES = ("size", "entropy", "max_section_entropy")
_FACTS = (*MEASURES, "truncated", "generated")
GENERATED_FILES, BATCH_FILES = 2000, 1024
_KIND_BY_FIRST_COLUMN = {"pixel_0": "images", "byte_0": "histogram"}
_BYTE_LIMIT, _IMAGE_LIMIT = 2**31, 1024
_WITH_LAUNCHERS = ("distlib", "pip", "setuptools", "debugpy")


class Corpus:
    """Distinct PE files or pictures, as `read_pe` returns them.

    Row i of `files`, `images`, `histograms` and `headers` is the same file.

    Parameters
    ----------
    reader : Reader
        The reader that holds the features.
    rows : ndarray
        The reader's rows to keep.
    listed : list of File
        All the files of the source, skipped ones too.

    Attributes
    ----------
    files : DataFrame
        Each file's `name`, `hash` (SHA-256), `label` (1 for malware, 0 for benign, or empty), `family`,
        `size`, `entropy`, `max_section_entropy`, and whether it is `truncated` or `generated`.
    images : ndarray of shape (files, image_size, image_size)
        The grey levels of the resized pictures.
    histograms : ndarray of shape (files, 256)
        The counts of each byte.
    headers : DataFrame
        The DOS, file and optional headers under pefile's names, and `CreationYear` in UTC. `BaseOfData` is 0
        in 64-bit files.
    skipped : DataFrame
        The `name`, `reason` and `detail` of each file that was left out.
    """

    def __init__(self, reader: Reader, rows: np.ndarray, listed: list[File]) -> None:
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
        """Say in one sentence how many files were kept and skipped, and why."""
        generated = int(self.files["generated"].sum())
        origin = f"real and {generated:,} generated" if 0 < generated < len(self) else self.origin
        count = len(self) - generated or generated
        unit = "pictures" if self.pictures else "PE files"
        kept = f"{self.name}: {count:,} {origin} {unit}{_tally(self.classes)} of {self.listed:,} listed"
        return f"{kept}; {len(self.skipped):,} skipped{_tally(self.skipped['reason'])}."

    def content(self, row: int) -> bytes:
        """Read the bytes of one file again from the source.

        Parameters
        ----------
        row : int
            A row of `files`.

        Returns
        -------
        bytes
            The content.
        """
        return self._kept[row].read(b"")

    def features(self, kind: str = "images") -> pd.DataFrame:
        """Give one kind of features, with a row for each file.

        Parameters
        ----------
        kind : {"images", "histogram", "headers"}
            Pixels from 0 to 1, the share of each byte, or the header fields that the ClaMP data set fills.

        Returns
        -------
        DataFrame
            The features.
        """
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
        """Give the columns that a model was trained on, whether of a corpus or of a table such as ClaMP.

        Parameters
        ----------
        columns : iterable of str
            The names of the model's columns.

        Returns
        -------
        DataFrame
            Those columns, in that order.
        """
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
        """Give the labelled files as a table for a classifier, with their `classes` as `y`.

        Parameters
        ----------
        features : {"images", "histogram", "headers"} or None
            The kind of features. None takes the headers of executables and the pixels of pictures.
        allow_unlabelled : bool
            Whether a corpus without two classes gives all its files as the class "unlabelled", instead of an
            error.

        Returns
        -------
        LabelledTable
            The features and the labels.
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
    """Read Windows executables, or pictures of them, into features. Files are never run.

    Labels come from folders such as `benign` and `malware`, from one folder for each family, or from a list.
    A source with PNG files and no executable is read as pictures, in which a pixel stands for a byte.

    Parameters
    ----------
    path : str, Path or list of them
        A folder, a zip, one file, or a list of files and folders. Files need no extension.
    sample : int, optional
        Keep at most this many files, half of them benign if both classes occur. About that many are opened.
        If a class runs out, the other is cut to match. Families keep their shares.
    seed : int
        Seeds the sample.
    password : str or bytes, optional
        A zip's password. The default is the environment variable QLAB_ZIP_PASSWORD.
    labels : str or Path, optional
        A list of labels, if it is not the `samples.csv` of the source.
    encoding : str, optional
        The encoding of that list, if it is not UTF-8, UTF-16 or Windows-1252.
    image_size : int
        The side of the resized pictures, up to 1,024 pixels.
    max_bytes : int
        Larger files, zip members that expand further and pictures of more pixels are skipped. The most is 2
        GiB.
    cache : bool
        Whether to keep the features for the next run. Those of an encrypted zip are never kept.
    workers : int, optional
        The number of threads. By default it follows the cores and the sizes of the files.
    scheduler : str, optional
        The address of a Dask scheduler, whose workers then read the files.

    Returns
    -------
    Corpus
        The features of the distinct files, and the reason for each file that was skipped.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from qlab.pe import write_corpus
    >>> with TemporaryDirectory() as folder:
    ...     corpus = read_pe(write_corpus(folder, files=10), cache=False)
    >>> corpus.images.shape, corpus.origin
    ((10, 64, 64), 'generated')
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
    """Give a built-in corpus by its name, or read one from a path.

    Parameters
    ----------
    source : str or Path
        "generated" for inert files that are made in memory, "launchers" for the real benign programs that
        Python's packaging tools ship, or a path.
    sample : int, optional
        How many files to generate (2,000 by default), or to keep at most.
    seed : int
        Seeds the generator or the sample.
    flaws : bool
        Whether the generated corpus also has copies and broken files.
    **options
        `password`, `labels`, `encoding`, `image_size`, `max_bytes`, `cache`, `workers` and `scheduler`, as in
        `read_pe`.

    Returns
    -------
    Corpus
        The files and their features.

    Examples
    --------
    >>> load_corpus("generated", 4).classes.tolist()
    ['benign', 'benign', 'malware', 'malware']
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
    """Read every file of a source, copies too, about a thousand at a time and without a cache.

    Parameters
    ----------
    path : str, Path or list of them
        The source, as in `read_pe`. A zip's password comes from QLAB_ZIP_PASSWORD.
    columns : iterable of str
        All the columns that a model was trained on.

    Returns
    -------
    iterator of (DataFrame, DataFrame)
        For each batch, in the order of the names: every file with its `name`, `hash` and why it was
        `skipped`; and under the same index, the columns of the files that were read.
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
    """Score a corpus with several models, side by side.

    Parameters
    ----------
    corpus : Corpus
        The files to score.
    models : mapping
        Fitted classifiers by name, from qlab or from scikit-learn.
    columns : iterable of str
        The columns that the models were trained on.
    positive : label, optional
        The class to detect, where a scikit-learn model's class names do not tell it. A qlab model stores its
        own.

    Returns
    -------
    DataFrame
        Each model's score and verdict for each file, from the first model's highest score down. A higher
        score is nearer the class to detect, and the index is the corpus's row.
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
            wanted = require_positive(model.classes_, positive)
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
