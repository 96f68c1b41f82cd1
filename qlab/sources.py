"""One way in for labelled data, whether a table or executables."""

from pathlib import Path
from typing import Any

from qlab.datasets import load_table
from qlab.pe import is_corpus, load_corpus
from qlab.tables.labelled import LabelledTable


def load_labelled(
    source: str | Path,
    label: str | None = None,
    features: str = "images",
    rows: int = 2000,
    seed: int = 0,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    allow_unlabelled: bool = False,
    **table_options: Any,
) -> LabelledTable:
    """`source` is "generated" (inert PE files), "clamp", a table with a `label` column, or a PE corpus.

    A table is read whole, with the options of `read_table`. Of a corpus, a balanced sample of `rows`
    files is read, as `features`: "images", "histogram" or "headers". `allow_unlabelled` is for work that
    needs no labels: a corpus without both classes then gives a table of one class.
    """
    if source == "clamp" or not is_corpus(source):
        return load_table(source, label or None, **table_options)
    if given := [name for name, value in (table_options | {"label": label}).items() if value]:
        raise ValueError(f"{given[0]} is for the columns of a table, but {source} is a corpus of PE files.")
    corpus = load_corpus(source, sample=rows + rows % 2, seed=seed, workers=workers, scheduler=scheduler)
    return corpus.table(features, allow_unlabelled=allow_unlabelled)
