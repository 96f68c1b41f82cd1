"""The command line's input: tables with one row a sample and one column of angles a qubit."""

from pathlib import Path

import numpy as np
import pandas as pd

from qlab.tables.cells import fold, listing
from qlab.tables.files import read_rows
from qlab.tables.numbers import to_numbers

NOT_ANGLES = ("label", "class", "target", "id", "index", "unnamed: 0")


def read_angles(train: Path, test: Path | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Both tables, with the test columns in the training columns' order."""
    first = _angles(train)
    if test is None:
        return first.to_numpy(), None
    second = _angles(test)
    if sorted(first.columns) != sorted(second.columns):
        raise ValueError(
            f"{train.name} has the columns {listing(first.columns)}, "
            f"but {test.name} has {listing(second.columns)}."
        )
    return first.to_numpy(), second[first.columns].to_numpy()


def _angles(path: Path) -> pd.DataFrame:
    rows = read_rows(path)
    if rows.empty:
        raise ValueError(f"{path.name} has no rows.")
    # No row may be left out: the matrices must line up with labels that are kept elsewhere.
    angles = np.column_stack([to_numbers(rows[name], grouped=False) for name in rows])
    for name, column in zip(rows.columns, angles.T, strict=True):
        if fold(name) in NOT_ANGLES:
            raise ValueError(f"{path.name}: column {name!r} would become a qubit. Keep only the angles.")
        if len(bad := np.flatnonzero(~np.isfinite(column))):
            cell = rows[name].iloc[bad[0]]
            fault = "is empty" if pd.isna(cell) else f"holds {str(cell)[:60]!r}, which is no angle"
            raise ValueError(f"{path.name}: column {name!r} of data row {bad[0] + 1} {fault}.")
    return pd.DataFrame(angles, columns=[fold(name) for name in rows])
