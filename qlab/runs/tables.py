"""A table as text for a page, a CSV file and a paper."""

from typing import Any

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex


def to_latex(frame: pd.DataFrame, caption: str, label: str) -> str:
    def escaped(cell: Any) -> str:
        words = "" if pd.isna(cell) is True else number(cell) if isinstance(cell, float) else str(cell)
        latex = unicode_to_latex(
            " ".join(words.split()), unknown_char_policy="keep", unknown_char_warning=False
        )
        return (
            f"{{{latex}}}" if latex.startswith(("[", "*")) else latex
        )  # or it would belong to the line break before it

    columns = "".join("r" if dtype.kind in "iuf" else "l" for dtype in frame.dtypes)
    cells = pd.DataFrame(frame.astype(object).map(escaped).to_numpy(), columns=frame.columns.map(escaped))
    return str(
        cells.to_latex(index=False, column_format=columns, caption=escaped(caption), label=f"tab:{label}")
    )


def has_index(frame: pd.DataFrame) -> bool:
    return any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index)


def with_index(frame: pd.DataFrame) -> pd.DataFrame:
    if isinstance(frame.columns, pd.MultiIndex):
        frame = frame.set_axis([" ".join(map(str, levels)).strip() for levels in frame.columns], axis=1)
    return frame.reset_index(allow_duplicates=True) if has_index(frame) else frame


def number(value: float) -> str:
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.2g}" if 0 < abs(value) < 0.001 else f"{value:.{1 if abs(value) >= 100 else 3}f}"
