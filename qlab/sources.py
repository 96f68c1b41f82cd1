"""The one way from a name or a path to labelled data, whether a table or executables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from qlab.datasets import fetch, load_table, relabelled
from qlab.pe import Corpus, feature_batches, is_corpus, load_corpus
from qlab.tables.labelled import LabelledTable, read_batches


def holds_files(source: str | Path) -> bool:
    """Whether `source` is executables or pictures. A data set's name wins over a folder of that name."""
    return source not in ("clamp", "clusters") and is_corpus(source)


def load_collection(
    source: str | Path, label: str | None = None, sample: int | None = None, seed: int = 0, **options: Any
) -> Corpus | LabelledTable:
    """The files themselves, with the `options` of `load_corpus`, or a table, which takes only `encoding`."""
    if holds_files(source):
        return load_corpus(source, sample, seed, **options)
    return load_table(source, label or None, sample or 2000, seed, encoding=options.get("encoding"))


def load_labelled(
    source: str | Path,
    label: str | None = None,
    features: str | None = "images",
    rows: int | None = 2000,
    seed: int = 0,
    *,
    test: str | Path | None = None,
    test_labels: str | Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    allow_unlabelled: bool = False,
    **options: Any,
) -> LabelledTable:
    """`source` is "generated" (inert PE files), "clusters", "clamp", a table, or a corpus of files.

    A table is read whole, with the `options` of `read_table`. Of a corpus, a balanced sample of `rows` files
    (or with None, all) is read, as `features`: "images", "histogram" or "headers". `test` is a second source
    of the same kind, which comes back as `.test` with the same classes. `allow_unlabelled` is for work that
    needs no labels: a corpus without both classes then gives a table of one class.
    """

    def load(source: str | Path, label: str | None, seed: int, options: dict[str, Any]) -> LabelledTable:
        if not holds_files(source):
            return load_table(source, label, rows or 2000, seed, **options)
        reading = {name: options.pop(name) for name in ("labels", "encoding") if options.get(name)}
        sample = rows and rows + rows % 2
        corpus = load_corpus(source, sample, seed, workers=workers, scheduler=scheduler, **reading)
        return relabelled(
            corpus.table(features, allow_unlabelled=allow_unlabelled), options | {"label": label}
        )

    if test_labels and not test:
        raise ValueError("The labels of a test file were given without the test file.")
    table = load(source, label or None, seed, dict(options))
    if not test:
        return table
    alike = {"positive": None, "negative": None, "drop": (), "keep": (), "like": table, "labels": test_labels}
    return replace(table, test=load(test, None, seed + 1, options | alike))


def load_batches(
    source: str | Path, columns: Sequence[str] | None, text: Sequence[str] | None, **options: Any
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """`read_batches`, with its `options`, for a table, and `feature_batches` for a corpus."""
    if not holds_files(source):
        return read_batches(fetch(source) if source == "clamp" else source, columns, text, **options)
    if columns is None:
        raise ValueError("The model was trained on columns without names, so it cannot score files.")
    return feature_batches(source, columns)


def score_batches(model: Any, source: str | Path, reasons: int = 0, **options: Any) -> Iterator[pd.DataFrame]:
    """`model.detect` in flat memory, with a row for every row or file of `source`, in its order.

    One that could not be scored has no score, and says why in `skipped`.
    """
    columns = ["score", "flagged", "unfamiliar"]
    columns += ["predicted"] * (len(model.classes_) > 2) + ["reasons"] * bool(reasons)
    features, text = getattr(model, "feature_names_in_", None), None
    if features is not None:
        text = [features[categories.position] for categories in model.encoder_.columns_.categories_]
    for about, X in load_batches(source, features, text, **options):
        if features is None:  # a model of arrays takes its columns by place
            X = X.drop(columns="label", errors="ignore")
            X.columns = pd.RangeIndex(X.shape[1])
        found = model.detect(X, reasons) if len(X) else pd.DataFrame(columns=columns)
        found = found.astype({"flagged": "boolean", "unfamiliar": "boolean"})  # which may be empty
        if "predicted" in found:
            found["predicted"] = found["predicted"].astype("str")
        scored = pd.concat(
            [about.drop(columns="skipped"), found.reindex(about.index), about["skipped"]], axis=1
        )
        scored.attrs = X.attrs
        yield scored
