"""What a notebook shows and saves."""

from __future__ import annotations

import html
import re
import textwrap
from pathlib import Path
from typing import Any
from urllib.parse import quote

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython.display import Image, Markdown, display
from matplotlib.collections import Collection
from matplotlib.figure import Figure

from qlab._base.provenance import source_phrase
from qlab._base.storage import atomic_path, write_csv, write_text
from qlab.plots.style import use_style
from qlab.runs.folders import FIGURES, RESULTS, TABLES, new_folder, run_folder, start_record, write_record
from qlab.runs.history import CellHistory
from qlab.runs.tables import has_index, number, to_latex, with_index

SHOWN_ROWS = 60
MOST_VECTOR_DOTS, PRINT_DPI = 2000, 300  # more dots than this become a picture inside the PDF
NO_FORMULAS = 'class="tex2jax_ignore mathjax_ignore"'


def say(markdown: str) -> None:
    """Show prose with computed numbers.

    Parameters
    ----------
    markdown : str
        The prose. Pass anything that a user wrote through `text` first.
    """
    display(Markdown(markdown))


def text(words: object) -> str:
    """Escape words so that Markdown, HTML and MathJax all show them as they are.

    Parameters
    ----------
    words : object
        A class name, a path or anything else that a user wrote.

    Examples
    --------
    >>> text("<b>")
    '&#60;b&#62;'
    """
    plain = " ".join(str(words).split())
    escaped = re.sub(r"[\\`*_\[\]<>&$|~#]|^[-+]", lambda sign: f"&#{ord(sign[0])};", plain)
    return f"<span {NO_FORMULAS}>{escaped}</span>" if re.search(r"[$\\]", plain) else escaped


class Report:
    """Check a notebook's parameters, and keep its tables, figures and provenance in one folder.

    Only cells that run once and in order vouch for the parameters. After anything else, outputs go to a new
    folder whose name holds `by_hand` and whose provenance holds no parameters. Nothing is overwritten.

    Parameters
    ----------
    notebook : str
        The notebook's file name without `.ipynb`.
    namespace : dict
        The notebook's `globals()`, which hold its parameters.
    """

    def __init__(self, notebook: str, namespace: dict[str, Any]) -> None:
        self._notebook = notebook
        self._history = CellHistory(notebook, namespace)
        self._kernel_data = namespace.setdefault("_qlab_data", {})  # of every report in this kernel
        self._chosen = self._history.parameters.get("output_dir", "")
        self._folder = run_folder(notebook, self._chosen)
        self._record = start_record(notebook, self._history.parameters)
        write_record(self._folder, self._record)
        use_style()
        # What nbconvert saves is read in other copies of the course, which have no such folder.
        place = "a new folder under `runs`" if self._history.is_for_other_readers else _link(self._folder)
        notice = Markdown(f"This run's tables, figures and provenance go to {place}.")
        display(notice, metadata={"run folder": True})

    def data(self, data: Any, origin: str = "", sha256: str = "") -> None:
        """Record which data the run uses. Later tables and figures name it.

        Parameters
        ----------
        data : table, corpus, call log or str
            Data that qlab has loaded, or the name of other data.
        origin : {"generated", "real"}
            Needed with a name.
        sha256 : str
            The hash of the named data.
        """
        entry = {"name": data, "origin": origin, "sha256": sha256}
        if isinstance(data, pd.DataFrame):
            entry = {key: data.attrs[key] for key in entry}
        elif not isinstance(data, str):
            entry = {key: getattr(data, key) for key in entry}
        if entry["origin"] not in ("generated", "real"):
            raise ValueError(f"origin must be 'generated' or 'real'; got {entry['origin']!r}.")
        folder = self.folder
        self._kernel_data[tuple(entry.values())] = entry
        if entry not in self._record["data"]:
            self._record["data"].append(entry)
        write_record(folder, self._record)

    @property
    def folder(self) -> Path:
        """The folder that outputs go to now."""
        if not self._record["by_hand"] and not self._history.in_order():
            self._continue_by_hand()
        return self._folder

    @property
    def source(self) -> str:
        """The recorded data in words, such as "real data: ClaMP"."""
        _ = self.folder  # which notices cells that ran out of order
        names = dict.fromkeys(source_phrase(entry["name"], entry["origin"]) for entry in self._record["data"])
        if self._record["by_hand"]:
            return f"{' or '.join(names)} (run by hand)".lstrip()
        return "; ".join(names)

    def path(self, name: str) -> Path:
        """Give a place in the run's folder for a file of your own, at which nothing is stored yet.

        Ask once for each name: a second time counts as a run by hand.

        Parameters
        ----------
        name : str
            The name of the file or folder, such as "detector.qlab".
        """
        path = self.folder / name
        if name in self._record["files"]:
            self._continue_by_hand()
        elif path.exists():
            raise FileExistsError(f"{path} is not from this run. Choose another output folder.")
        self._record["files"].append(name)
        write_record(self._folder, self._record)
        return self._folder / name

    def table(
        self, name: str, frame: pd.DataFrame, caption: str, note: str = "", source: str | None = None
    ) -> None:
        """Show a table, and save it as CSV and as LaTeX.

        Parameters
        ----------
        name : str
            The files' name in `tables/`.
        frame : DataFrame
            The table. The page and the LaTeX file hold its first 60 rows.
        caption : str
            What the table shows.
        note : str
            A remark that follows the source, such as "exact simulator".
        source : str, optional
            Which data it is from, if not all that the run has recorded.
        """
        frame = pd.DataFrame(frame)
        saved = f"{TABLES}/{name}"
        path = self.path(f"{saved}.csv")
        write_csv(path, with_index(frame))
        stamp = self._stamp(note, source)
        if len(frame) > SHOWN_ROWS:
            stamp += f" The first {SHOWN_ROWS} of {len(frame):,} rows; all are in {saved}.csv."
        shown = frame.head(SHOWN_ROWS)
        write_text(path.with_suffix(".tex"), to_latex(with_index(shown), f"{caption}. {stamp}", name))
        layout = {"index": has_index(frame), "float_format": number, "na_rep": ""}
        page = (
            f"<div {NO_FORMULAS}><p><b>{html.escape(caption)}</b></p>{shown.to_html(border=0, **layout)}"
            f"<p><small>{html.escape(stamp)}</small></p></div>"
        )
        bundle = {"text/html": page, "text/plain": f"{caption}\n{shown.to_string(**layout)}"}
        display(bundle, raw=True, metadata={"saved": saved})

    def figure(
        self, name: str, figure: Figure, note: str = "", source: str | None = None, *, alt: str = ""
    ) -> None:
        """Show a figure, and save it as PNG and as PDF.

        Parameters
        ----------
        name : str
            The files' name in `figures/`.
        figure : matplotlib.figure.Figure
            The figure, which is closed afterwards.
        note : str
            A remark that follows the source, such as "exact simulator".
        source : str, optional
            Which data it is from, if not all that the run has recorded.
        alt : str
            What the figure shows, in words, for those who cannot see it.
        """
        plt.close(figure)
        saved = f"{FIGURES}/{name}"
        path = self.path(f"{saved}.png")
        stamp = textwrap.fill(self._stamp(note, source), int(figure.get_figwidth() * 16))
        figure.text(0.005, -0.01, stamp, va="top", fontsize=8, color="#555555")
        for dots in figure.findobj(Collection):
            if len(np.asarray(dots.get_offsets())) > MOST_VECTOR_DOTS:
                dots.set_rasterized(True)
        with atomic_path(path) as scratch:
            figure.savefig(scratch, bbox_inches="tight")
        figure.set_layout_engine("none")  # laying out again would take as long as drawing
        with atomic_path(path.with_suffix(".pdf")) as scratch:
            figure.savefig(scratch, bbox_inches=figure.get_tightbbox().padded(0.1), dpi=PRINT_DPI)
        display(Image(path.read_bytes(), alt=alt or name.replace("_", " ")), metadata={"saved": saved})

    def results(self, frame: pd.DataFrame) -> None:
        """Write `results.csv`, the run's main result.

        Parameters
        ----------
        frame : DataFrame
            The rows. Without a `source` column, they gain one that says which data they are from.
        """
        path = self.path(RESULTS)
        rows = with_index(frame)
        write_csv(path, rows if "source" in rows else rows.assign(source=self.source))

    def headline(self, markdown: str) -> None:
        """Show the run's result in a sentence, which the site's front page quotes.

        Parameters
        ----------
        markdown : str
            The sentence. Pass anything that a user wrote through `text` first.
        """
        if self._record["headline"]:
            self._continue_by_hand()
        folder = self.folder
        self._record["headline"] = markdown
        write_record(folder, self._record)
        say(f"> {markdown}")

    def _continue_by_hand(self) -> None:
        """Move on to a new folder that claims no parameters, and any data that this kernel has loaded."""
        self._folder = new_folder(Path(self._chosen or f"runs/{self._notebook}").expanduser(), "_by_hand")
        self._record = start_record(self._notebook, {}, by_hand=True)
        self._record["data"] = list(self._kernel_data.values())
        write_record(self._folder, self._record)
        say(
            f"The cells did not run once and in order, so outputs now go to {_link(self._folder)}, marked as "
            "run by hand. To save them with their parameters, save the notebook and run all cells."
        )

    def _stamp(self, note: str, source: str | None) -> str:
        """The sentences under a table or a figure."""
        if source is None:
            source = self.source
        parts = [part.rstrip(".") for part in (source, note) if part]
        return " ".join(f"{part[0].upper()}{part[1:]}." for part in parts)


def _link(folder: Path) -> str:
    return f"[{text(folder)}]({quote(folder.as_posix())})"
