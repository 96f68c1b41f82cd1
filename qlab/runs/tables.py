"""A table as text for a page, a CSV file and a paper."""

import textwrap
from typing import Any

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

HEADING_WIDTH, CELL_WIDTH = 10, 32  # characters on a line
FLOAT = r"""\begin{table}
\caption{%s}
\label{tab:%s}
\centering\footnotesize\setlength{\tabcolsep}{4pt}
\providecommand{\resizebox}[3]{\makebox[#1]{#3}}%% with graphicx, a wide table shrinks; without, it is centred
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
\begin{tabular}{%s}
\toprule
%s
\midrule
%s
\bottomrule
\end{tabular}}
\end{table}
"""


def to_latex(frame: pd.DataFrame, caption: str, label: str) -> str:
    """A float that fits the width of the text, and needs only the `booktabs` package."""
    aligns = ["r" if dtype.kind in "iuf" else "l" for dtype in frame.dtypes]

    def row(cells: Any, width: int, anchor: str) -> str:
        stacks = [_stack(cell, width, align, anchor) for cell, align in zip(cells, aligns, strict=True)]
        return " & ".join(stacks) + r" \\"

    width = max(CELL_WIDTH, 2 * len(frame))  # a long table has no room for more lines
    body = "\n".join(row(cells, width, "t") for cells in frame.itertuples(index=False))
    return FLOAT % (_escaped(caption), label, "".join(aligns), row(frame.columns, HEADING_WIDTH, "b"), body)


def has_index(frame: pd.DataFrame) -> bool:
    """Whether the index says more than the rows' positions."""
    return any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index)


def with_index(frame: pd.DataFrame) -> pd.DataFrame:
    """The table with one row of headings, and with its index as columns."""
    if isinstance(frame.columns, pd.MultiIndex):
        frame = frame.set_axis([" ".join(map(str, levels)).strip() for levels in frame.columns], axis=1)
    return frame.reset_index(allow_duplicates=True) if has_index(frame) else frame


def number(value: float) -> str:
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    if abs(value) >= 100:
        return f"{value:.1f}"
    return f"{value:.2g}" if 0 < abs(value) < 0.001 else f"{value:.3f}"


def _stack(cell: Any, width: int, align: str, anchor: str) -> str:
    """A cell on as many lines as it needs, of which the top or the bottom one is level with the row."""
    if pd.isna(cell) is True:
        return ""
    words = number(cell) if isinstance(cell, float) else str(cell)
    lines = [_escaped(line) for line in textwrap.wrap(words, width, break_long_words=width >= CELL_WIDTH)]
    if len(lines) <= 1:
        return "".join(lines)
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}{align}@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"


def _escaped(words: str) -> str:
    latex = unicode_to_latex(" ".join(words.split()), unknown_char_policy="keep", unknown_char_warning=False)
    if latex.startswith(("[", "*")):  # which would belong to the line break before it
        return f"{{{latex}}}"
    return str(latex)
