"""The one way from a name or a path to labelled data, whether a table or executables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from qlab.datasets import fetch, load_table, relabelled
from qlab.pe import Corpus, feature_batches, is_corpus, load_corpus
from qlab.pe.sources import open_source
from qlab.svm.folds import copy_groups
from qlab.tables.batches import read_batches
from qlab.tables.files import EMBER_HISTOGRAM
from qlab.tables.labelled import LabelledTable
from qlab.tables.typed import ColumnType

__all__ = ["byte_histograms", "load_collection", "load_labelled", "score_batches"]

BYTE_COLUMNS = [f"byte_{byte}" for byte in range(256)]
DEFAULT_ROWS = 2000
_DETECTED = ["score", "flagged", "unfamiliar", "predicted", "reasons"]


def holds_files(source: str | Path) -> bool:
    """Whether `source` is executables or pictures. A data set's name wins over a folder of that name."""
    return source not in ("clamp", "clusters") and is_corpus(source)


def load_collection(
    source: str | Path, label: str | None = None, sample: int | None = None, seed: int = 0, **options: Any
) -> Corpus | LabelledTable:
    """Load executables or pictures as a corpus, and anything else as a table.

    Parameters
    ----------
    source : str or Path
        "generated", "launchers", "clusters", "clamp", a table, or a folder or zip of files.
    label : str, optional
        A table's label column, where it is not evident.
    sample : int, optional
        How many files to read at most, or how many rows to generate. A stored table is read whole.
    seed : int, default 0
        Seeds the sample or the generated data.
    **options
        Keywords of `qlab.pe.load_corpus`, such as `image_size` or `workers`. A table takes only `encoding`.

    Returns
    -------
    Corpus or LabelledTable
    """
    if holds_files(source):
        return load_corpus(source, sample, seed, **options)
    return load_table(source, label or None, sample or DEFAULT_ROWS, seed, encoding=options.get("encoding"))


def load_labelled(
    source: str | Path,
    label: str | None = None,
    features: str | None = "images",
    rows: int | None = DEFAULT_ROWS,
    seed: int = 0,
    *,
    test: str | Path | None = None,
    test_labels: str | Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    allow_unlabelled: bool = False,
    **options: Any,
) -> LabelledTable:
    """Load labelled data of any kind as a table for a classifier.

    Parameters
    ----------
    source : str or Path
        "generated" (inert PE files), "clusters", "clamp", a table, or a folder or zip of files.
    label : str, optional
        A table's label column, where it is not evident.
    features : {"images", "histogram", "headers"} or None, default "images"
        What to take from files. None takes the headers of executables and the pixels of pictures. EMBER's
        records give their byte histograms for "images" and "histogram", and else all their columns.
    rows : int or None, default 2000
        The size of a balanced sample of files (None reads all), or of generated data. A stored table is
        read whole.
    seed : int, default 0
        Seeds the sample or the generated data.
    test : str or Path, optional
        A second source of the same kind, which comes back as `.test` with the same columns and classes.
        Its rows, and copies of them, are left out of the training table and counted in `dropped`.
    test_labels : str or Path, optional
        A separate file of labels for `test`.
    workers : int, optional
        How many threads read files.
    scheduler : str, optional
        The address of a Dask scheduler that reads files.
    allow_unlabelled : bool, default False
        For work that needs no labels: files without both classes then give a table of one class.
    **options
        Keywords of `qlab.read_table`: `positive`, `negative`, `unlabelled`, `labels`, `group`, `time`,
        `drop`, `keep`, `encoding` and `header`.

    Returns
    -------
    LabelledTable

    Examples
    --------
    >>> load_labelled("clusters", rows=100)
    <LabelledTable 'generated clusters': 100 generated rows, 16 features, classes '0', '1'>
    """

    def load(source: Any, label: str | None, seed: int, options: dict[str, Any], apart: Any) -> LabelledTable:
        if not holds_files(source):
            return load_table(source, label, rows or DEFAULT_ROWS, seed, **options)
        reading = {name: options.pop(name) for name in ("labels", "encoding") if options.get(name)}
        files, kept_apart = _files_outside(source, apart)
        sample = rows and rows + rows % 2
        corpus = load_corpus(files, sample, seed, workers=workers, scheduler=scheduler, **reading)
        table = corpus.table(features, allow_unlabelled=allow_unlabelled)
        return relabelled(replace(table, dropped=table.dropped | kept_apart), options | {"label": label})

    if test_labels and not test:
        raise ValueError("The labels of a test file were given without the test file.")
    table = load(source, label or None, seed, dict(options), test)
    if test:
        settled = {"positive": None, "negative": None, "drop": (), "keep": ()}
        held_out = load(
            test, None, seed + 1, options | settled | {"like": table, "labels": test_labels}, None
        )
        table = replace(without_copies(table, held_out.X, "test"), test=held_out)
    return byte_histograms(table) if features in ("images", "histogram") else table


def _files_outside(source: str | Path, apart: str | Path | None) -> tuple[Any, dict[str, int]]:
    """The files of a folder that are not in the folder `apart` within it, and how many are."""
    outer, inner = (Path(path).expanduser().resolve() for path in (source, apart or source))
    if outer not in inner.parents:
        return source, {}
    listed, folder = open_source(source), inner.relative_to(outer).as_posix()
    kept = [file for file in listed.files if not PurePosixPath(file.name).is_relative_to(folder)]
    return listed._replace(files=kept), {"in the test folder": len(listed.files) - len(kept)}


def without_copies(table: LabelledTable, held_out: pd.DataFrame, role: str) -> LabelledTable:
    """The table without the rows that equal a `held_out` one, whose answer they would give away.

    Rows that repeat by chance, as in a table of a few yes/no columns, are different samples, and stay.
    """
    shared = table.X.columns.intersection(held_out.columns, sort=False)
    if shared.empty:
        return table
    both = pd.concat([table.X[shared], held_out[shared]])
    training, others = np.split(pd.util.hash_pandas_object(both, index=False).to_numpy(), [len(table.y)])
    copies = np.isin(training, others)
    if not copies.any() or (pd.Index(training).has_duplicates and copy_groups(table.X[shared]) is None):
        return table
    remaining = table.y[~copies]
    if remaining.nunique() < 2 or table.positive not in (None, *remaining.unique()):
        raise ValueError(
            f"{copies.sum():,} of the {len(copies):,} rows of {table.name} are copies of {role} rows, and "
            f"fewer than two classes are left without them. The {role} rows must be other rows."
        )
    return table.without(copies, f"copies of {role} rows")


def byte_histograms(table: LabelledTable) -> LabelledTable:
    """Reduce a table of EMBER's records to the byte histograms that executables give.

    Parameters
    ----------
    table : LabelledTable
        Any table. One without the columns `histogram.0` to `histogram.255` comes back as it is.

    Returns
    -------
    LabelledTable
        Each byte value's share of its file, as `byte_0` to `byte_255`. A model of these can score files.
    """
    if (X := _byte_shares(table.X)) is table.X:
        return table
    test = byte_histograms(table.test) if table.test else None
    return replace(table, X=X, name=f"{table.name} (histogram)", test=test)


def _byte_shares(X: pd.DataFrame) -> pd.DataFrame:
    if not set(EMBER_HISTOGRAM) <= set(X.columns):
        return X
    counts = X[EMBER_HISTOGRAM]
    return counts.div(counts.sum(axis=1), axis=0).set_axis(BYTE_COLUMNS, axis=1)


def load_batches(
    source: str | Path, types: Mapping[str, ColumnType] | None, **options: Any
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """`read_batches`, with its `options`, for a table, and `feature_batches` for a corpus."""
    if holds_files(source):
        if types is None:
            raise ValueError("The model was trained on columns without names, so it cannot score files.")
        return feature_batches(source, types)
    path = fetch(source) if source == "clamp" else source
    if types is None or list(types) != BYTE_COLUMNS:
        return read_batches(path, types, **options)
    either = {**types, **dict.fromkeys(EMBER_HISTOGRAM, ColumnType("number"))}
    return ((about, _byte_shares(X)) for about, X in read_batches(path, either, **options))


def score_batches(
    model: Any,
    source: str | Path,
    reasons: int = 0,
    *,
    encoding: str | None = None,
    header: bool | None = None,
) -> Iterator[pd.DataFrame]:
    """Score every row or file of a source, in its order and in memory that does not grow with it.

    Parameters
    ----------
    model : QuantumClassifier
        A fitted model. Each column is read as the type that it had in training.
    source : str or Path
        A table, with or without labels, or a folder or zip of files.
    reasons : int, default 0
        How many of the columns that raised a flagged row's score to name.
    encoding : str, optional
        A table's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
    header : bool, optional
        Whether a table's first row holds names, where that is not evident.

    Yields
    ------
    pandas.DataFrame
        The rows of `qlab score`: what names each row, the columns of `model.detect`, and why a row without
        a score was `skipped`. `attrs["unreadable"]` counts the cells that did not fit their column's type.
    """
    optional = {"predicted": len(model.classes_) > 2, "reasons": reasons}
    columns = [name for name in _DETECTED if optional.get(name, True)]
    types = model.encoder_.columns_.types_ if hasattr(model, "feature_names_in_") else None
    for about, X in load_batches(source, types, encoding=encoding, header=header):
        counts = X.attrs
        X.attrs = {}
        if types is None:  # a model of arrays takes its columns by place
            X = X.drop(columns="label", errors="ignore")
            X.columns = pd.RangeIndex(X.shape[1])
        found = model.detect(X, reasons) if len(X) else pd.DataFrame(columns=columns)
        found = found.astype({"flagged": "boolean", "unfamiliar": "boolean"})  # which may be empty
        if "predicted" in found:
            found["predicted"] = found["predicted"].astype("str")
        skipped = about.pop("skipped")
        about = about.rename(columns={name: f"{name} (input)" for name in _DETECTED})
        scored = pd.concat([about, found.reindex(about.index), skipped], axis=1)
        scored.attrs = counts
        yield scored
