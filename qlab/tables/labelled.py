"""A table of features with a label for each row."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from qlab.tables.files import file_hash, read_rows


@dataclass(frozen=True)
class LabelledTable:
    """Numeric features `X` (NaN where empty) and labels `y`, where code i stands for `classes[i]`."""

    X: pd.DataFrame
    y: np.ndarray
    name: str
    origin: str
    sha256: str
    dropped: dict[str, int] = field(default_factory=dict)
    classes: tuple[str, ...] = ("benign", "malware")
    dropped_columns: dict[str, str] = field(default_factory=dict)

    @property
    def positive(self) -> str:
        return self.classes[-1]

    def summary(self) -> str:
        return f"{self.name}: {len(self.y):,} rows. The positive class is {self.positive!r}."


def read_table(path: str | Path, label: str | None = None) -> LabelledTable:
    path = Path(path).expanduser()
    rows = read_rows(path)
    unique = rows.drop_duplicates().reset_index(drop=True)
    y, classes = pd.factorize(unique.pop(label or rows.columns[-1]), sort=True)
    X = unique.select_dtypes("number").astype(float)
    X = X.loc[:, X.nunique() > 1]
    dropped = {"duplicate": len(rows) - len(unique)}
    return LabelledTable(X, y, path.name, "real", file_hash(path), dropped, tuple(map(str, classes)))
