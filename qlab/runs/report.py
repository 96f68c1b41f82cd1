"""What a notebook shows and saves."""

import html
import re
import textwrap
from copy import deepcopy
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython.display import Image, Markdown, display
from matplotlib.collections import Collection
from matplotlib.figure import Figure
from pylatexenc.latexencode import unicode_to_latex

from qlab._base.provenance import source_phrase
from qlab._base.storage import atomic_path, write_csv, write_text
from qlab.plots.style import use_style
from qlab.runs.cells import CellHistory
from qlab.runs.folders import FIGURES, RESULTS, TABLES, run_folder, start_record, write_record

SHOWN_ROWS = 60
MOST_VECTOR_DOTS, PRINT_DPI = 2000, 300  # more dots than this become a picture inside the PDF
NO_FORMULAS = 'class="tex2jax_ignore mathjax_ignore"'


def say(markdown: str) -> None:
    """Show prose with computed numbers. Pass anything that a user wrote through `text`."""
    display(Markdown(markdown))


def text(words: object) -> str:
    """`words`, escaped so that Markdown, HTML and MathJax all show them as they are."""
    plain = " ".join(str(words).splitlines())
    escaped = re.sub(r"[\\`*_\[\]<>&$|~#]", lambda sign: f"&#{ord(sign[0])};", plain)
    return f"<span {NO_FORMULAS}>{escaped}</span>" if re.search(r"[$\\]", plain) else escaped


class Report:
    """Checks a notebook's parameters, and keeps its tables, figures and provenance in one folder.

    When the parameters change, the next output starts a new folder.
    """

    def __init__(self, notebook: str, namespace: dict[str, Any]) -> None:
        self._notebook, self._cells = notebook, CellHistory.of(self, notebook, namespace)
        self._data: dict[str, tuple[str, int, dict[str, str]]] = {}
        self._needs_data = False
        use_style()
        self._start()

    def data(self, data: Any, origin: str = "", sha256: str = "") -> None:
        """Record a table, corpus or call log, or a name with its origin and hash. Later outputs name it."""
        entry = {"name": data, "origin": origin, "sha256": sha256}
        if not isinstance(data, str):
            is_frame = isinstance(data, pd.DataFrame)
            entry = {key: data.attrs[key] if is_frame else getattr(data, key) for key in entry}
        if entry["origin"] not in ("generated", "real"):
            raise ValueError(f"origin must be 'generated' or 'real'; got {entry['origin']!r}.")
        self._check()
        # A cell that runs again replaces what it recorded before.
        cell, run = self._cells.running
        self._data = {name: old for name, old in self._data.items() if old[0] != cell or old[1] == run}
        self._data[entry["name"]] = cell, run, entry
        self._record["data"] = [recorded for _, _, recorded in self._data.values()]
        write_record(self._folder, self._record)

    @property
    def folder(self) -> Path:
        self._check()
        return self._folder

    @property
    def source(self) -> str:
        self._check()
        if self._needs_data and not self._data:
            raise RuntimeError("The parameters have changed. Run the cell that loads the data again.")
        return "; ".join(source_phrase(entry["name"], entry["origin"]) for entry in self._record["data"])

    def table(
        self, name: str, frame: pd.DataFrame, caption: str, note: str = "", source: str | None = None
    ) -> None:
        """Show a table, and save it as CSV and as LaTeX."""
        frame, stamp = pd.DataFrame(frame), self._stamp(note, source)
        write_csv(self.folder / TABLES / f"{name}.csv", _with_index(frame))
        if len(frame) > SHOWN_ROWS:
            stamp += f" The first {SHOWN_ROWS} of {len(frame):,} rows; all are in {TABLES}/{name}.csv."
        shown = frame.head(SHOWN_ROWS)
        write_text(
            self.folder / TABLES / f"{name}.tex", _latex(_with_index(shown), f"{caption}. {stamp}", name)
        )
        layout = {"index": _has_index(frame), "float_format": _number, "na_rep": ""}
        page = (
            f"<div {NO_FORMULAS}><p><b>{html.escape(caption)}</b></p>{shown.to_html(border=0, **layout)}"
            f"<p><small>{html.escape(stamp)}</small></p></div>"
        )
        display({"text/html": page, "text/plain": f"{caption}\n{shown.to_string(**layout)}"}, raw=True)

    def figure(
        self, name: str, figure: Figure, note: str = "", source: str | None = None, *, alt: str = ""
    ) -> None:
        """Show a figure, and save it as PNG and as PDF. `alt` says in words what it shows."""
        plt.close(figure)
        stamp = textwrap.fill(self._stamp(note, source), int(figure.get_figwidth() * 16))
        figure.text(0.005, -0.01, stamp, va="top", fontsize=8, color="#555555", parse_math=False)
        for dots in figure.findobj(Collection):
            if len(np.asarray(dots.get_offsets())) > MOST_VECTOR_DOTS:
                dots.set_rasterized(True)
        path = self.folder / FIGURES / f"{name}.png"
        with atomic_path(path) as scratch:
            figure.savefig(scratch, bbox_inches="tight")
        figure.set_layout_engine("none")  # laying out again would take as long as drawing
        with atomic_path(path.with_suffix(".pdf")) as scratch:
            figure.savefig(scratch, bbox_inches=figure.get_tightbbox().padded(0.1), dpi=PRINT_DPI)
        display(Image(path.read_bytes(), alt=alt or name.replace("_", " ")))

    def results(self, frame: pd.DataFrame) -> None:
        """Write `results.csv`. Each row says which data it is from."""
        rows = _with_index(frame)
        write_csv(self.folder / RESULTS, rows if "source" in rows else rows.assign(source=self.source))

    def headline(self, markdown: str) -> None:
        """Show the run's result in a sentence, which the index page quotes."""
        self._check()
        self._record["headline"] = markdown
        write_record(self._folder, self._record)
        say(f"> {markdown}")

    def _start(self) -> None:
        self._parameters = self._cells.parameters()
        self._cells.namespace.update(deepcopy(self._parameters))
        settings = {name: value for name, value in self._parameters.items() if name != "output_dir"}
        self._folder = run_folder(self._notebook, self._parameters.get("output_dir", ""))
        self._record = start_record(self._notebook, settings)
        self._needs_data, self._data = self._needs_data or bool(self._data), {}
        write_record(self._folder, self._record)
        say(f"This run's tables, figures and provenance go to {text(self._folder)}")

    def _check(self) -> None:
        self._cells.require_current()
        if self._cells.parameters() != self._parameters:
            self._start()

    def _stamp(self, note: str, source: str | None) -> str:
        parts = (part.rstrip(".") for part in (self.source if source is None else source, note) if part)
        return " ".join(f"{part[0].upper()}{part[1:]}." for part in parts)


def _latex(frame: pd.DataFrame, caption: str, label: str) -> str:
    def escaped(cell: Any) -> str:
        words = "" if pd.isna(cell) is True else _number(cell) if isinstance(cell, float) else str(cell)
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


def _has_index(frame: pd.DataFrame) -> bool:
    return any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index)


def _with_index(frame: pd.DataFrame) -> pd.DataFrame:
    if isinstance(frame.columns, pd.MultiIndex):
        frame = frame.set_axis([" ".join(map(str, levels)).strip() for levels in frame.columns], axis=1)
    return frame.reset_index(allow_duplicates=True) if _has_index(frame) else frame


def _number(value: float) -> str:
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.2g}" if 0 < abs(value) < 0.001 else f"{value:.{1 if abs(value) >= 100 else 3}f}"
