"""The table on each sheet of a workbook."""

from typing import IO

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook

from qlab.tables.cells import spell
from qlab.tables.layout import HEAD_ROWS, find_header, tidy


def read_sheets(stream: IO[bytes]) -> dict[str, pd.DataFrame]:
    """Columns of numbers or of dates keep that type, and all others become text."""
    try:
        book = CalamineWorkbook.from_filelike(stream)
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python()
            for name in book.sheet_names
        }
    except CalamineError as error:
        raise OSError(error) from error
    tables = {}
    for name, cells in sheets.items():
        head = [list(map(spell, row)) for row in cells[:HEAD_ROWS]]
        if any(cell.strip() for row in head for cell in row):
            header = find_header(head)
            body = pd.DataFrame(cells[header.first_row :], columns=range(len(head[0])), dtype=object)
            rows = tidy(body.mask(body == ""), header)
            tables[name] = pd.DataFrame({column: _typed(rows[column]) for column in rows})
            tables[name].attrs = rows.attrs
    return tables


def _typed(column: pd.Series) -> pd.Series:
    kind = pd.api.types.infer_dtype(column)
    if kind in ("floating", "integer", "mixed-integer-float"):
        return column.astype(float)
    if kind in ("date", "datetime"):  # midnight comes as a bare date
        return pd.to_datetime(column)
    return column.map(spell, na_action="ignore").astype("str")
