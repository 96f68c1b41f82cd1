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
    **options: Any,
) -> LabelledTable:
    """`source` is "generated" (inert PE files), "clamp", a table with a `label` column, or a PE corpus.

    A table is read whole. Of a corpus, a balanced sample of `rows` files is read, as `features`
    ("images", "histogram" or "headers"), and `options` go to `read_pe`.
    """
    if source == "generated" or (source != "clamp" and is_corpus(source)):
        return load_corpus(source, sample=rows + rows % 2, seed=seed, **options).table(features)
    return load_table(source, label or None)
