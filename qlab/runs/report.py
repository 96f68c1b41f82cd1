"""What a notebook shows and saves."""

import html
import re
import textwrap
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Image, Markdown, display
from matplotlib.figure import Figure

from qlab._base.provenance import source_phrase
from qlab._base.storage import atomic_path, write_csv
from qlab.plots.style import use_style
from qlab.runs.folders import FIGURES, RESULTS, TABLES, run_folder
from qlab.runs.parameters import checked, declared
from qlab.runs.provenance import start_record, write_record

SHOWN_ROWS = 60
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
    """Checks a notebook's parameters, and keeps its tables, figures and provenance in one folder."""

    def __init__(self, notebook: str, namespace: dict[str, Any]) -> None:
        parameters = _checked_parameters(notebook, namespace)
        namespace.update(parameters)
        use_style()
        self.folder = run_folder(notebook, parameters.pop("output_dir", ""))
        self._record = start_record(notebook, parameters)
        write_record(self.folder, self._record)

    def data(self, data: Any, origin: str = "", sha256: str = "") -> None:
        """Record a table, corpus or call log, or a name with its origin and hash. Later outputs name it."""
        about = {"name": data, "origin": origin, "sha256": sha256}
        if not isinstance(data, str):
            about = (
                data.attrs if isinstance(data, pd.DataFrame) else {key: getattr(data, key) for key in about}
            )
        name, origin, sha256 = about["name"], about["origin"], about["sha256"]
        if origin not in ("generated", "real"):
            raise ValueError(f"origin must be 'generated' or 'real'; got {origin!r}.")
        others = [entry for entry in self._record["data"] if entry["name"] != name]
        self._record["data"] = [*others, {"name": name, "origin": origin, "sha256": sha256}]
        write_record(self.folder, self._record)

    @property
    def source(self) -> str:
        return "; ".join(source_phrase(entry["name"], entry["origin"]) for entry in self._record["data"])

    def table(
        self, name: str, frame: pd.DataFrame, caption: str, note: str = "", source: str | None = None
    ) -> None:
        frame = pd.DataFrame(frame)
        write_csv(self.folder / TABLES / f"{name}.csv", _with_index(frame))
        stamp = self._stamp(note, source)
        if len(frame) > SHOWN_ROWS:
            stamp += f" The first {SHOWN_ROWS} of {len(frame):,} rows; all are in {TABLES}/{name}.csv."
        shown = frame.head(SHOWN_ROWS)
        layout = {"index": _has_index(frame), "float_format": _number, "na_rep": ""}
        page = (
            f"<div {NO_FORMULAS}><p><b>{html.escape(caption)}</b></p>{shown.to_html(border=0, **layout)}"
            f"<p><small>{html.escape(stamp)}</small></p></div>"
        )
        display({"text/html": page, "text/plain": f"{caption}\n{shown.to_string(**layout)}"}, raw=True)

    def figure(
        self, name: str, figure: Figure, note: str = "", source: str | None = None, *, alt: str = ""
    ) -> None:
        stamp = textwrap.fill(self._stamp(note, source), int(figure.get_figwidth() * 16))
        figure.text(0.005, -0.01, stamp, va="top", fontsize=8, color="#555555", parse_math=False)
        path = self.folder / FIGURES / f"{name}.png"
        with atomic_path(path) as scratch:
            figure.savefig(scratch, bbox_inches="tight")
        plt.close(figure)
        display(Image(path.read_bytes(), alt=alt or name.replace("_", " ")))

    def results(self, frame: pd.DataFrame) -> None:
        """Write `results.csv`. Each row says which data it is from."""
        rows = _with_index(frame)
        write_csv(self.folder / RESULTS, rows if "source" in rows else rows.assign(source=self.source))

    def headline(self, markdown: str) -> None:
        """Show the run's result in a sentence, which the index page quotes."""
        self._record["headline"] = markdown
        write_record(self.folder, self._record)
        say(f"> {markdown}")

    def _stamp(self, note: str, source: str | None) -> str:
        parts = (part.rstrip(".") for part in (self.source if source is None else source, note) if part)
        return " ".join(f"{part[0].upper()}{part[1:]}." for part in parts)


def _checked_parameters(notebook: str, namespace: dict[str, Any]) -> dict[str, Any]:
    """Plain papermill only warns of a misspelt name and keeps `false` as text, so check again here."""
    cells = namespace.get("In", [])
    starts = [i for i, cell in enumerate(cells) if re.search(r"^output_dir: str", cell, re.MULTILINE)]
    if not starts:
        return {}
    parameters = declared(cells[starts[-1]])
    injected = "\n".join(cell for cell in cells[starts[-1] + 1 :] if cell.startswith("# Parameters\n"))
    names = [*parameters, *re.findall(r"^(\w+) = ", injected, re.MULTILINE)]
    return checked({name: namespace[name] for name in names}, parameters, notebook)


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
