"""A run's notebooks as the Markdown that Sphinx reads."""

import html
import re
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from nbformat import NotebookNode

from qlab.runs.course import Notebook
from qlab.runs.folders import FIGURES, PROVENANCE, RESULTS, TABLES

FOLD = "# Less often changed"
COLOUR_CODES = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


class Outcome(NamedTuple):
    notebook: Notebook
    executed: NotebookNode
    folder: Path
    failure: str | None
    record: dict[str, Any]  # its provenance


def notebook_page(outcome: Outcome) -> str:
    """Each cell with its outputs, and then links to the run's files."""
    blocks = []
    for cell in outcome.executed.cells:
        if cell.cell_type == "markdown":
            blocks.append(cell.source)
        elif cell.cell_type == "code":
            usual, _, rest = cell.source.partition(f"\n{FOLD}\n")
            blocks.append(_fenced(usual, "python"))
            if rest:
                blocks.append(_folded("Parameters that are less often changed", _fenced(rest, "python")))
            blocks += [_output(output, outcome.folder) for output in cell.outputs]
    if outcome.failure:
        blocks.insert(0, _failure(outcome))
    files = [outcome.folder / name for name in (f"{outcome.notebook.name}.ipynb", RESULTS, PROVENANCE)]
    files += [*sorted(outcome.folder.glob(f"{TABLES}/*")), *sorted(outcome.folder.glob(f"{FIGURES}/*"))]
    return "\n\n".join([*blocks, "## Saved files", _downloads(files, outcome.folder)])


def index_entry(notebook: Notebook, outcome: Outcome | None) -> str:
    """The notebook's question. Its headline is folded away, under the origin of its data."""
    question = re.search(r"\*\*([^*]+\?)\*\*", notebook.introduction)
    link = f"[{notebook.heading}](../notebooks/{quote(notebook.name)}.ipynb)"
    entry = f"**{link}**  \n{question[1] if question else ''}\n\n"
    if outcome is None:
        return entry + "It has not run."
    if outcome.failure:
        return entry + _failure(outcome)
    origins = " and ".join(sorted({data["origin"] for data in outcome.record.get("data", [])})) or "no"
    files = _downloads([outcome.folder / RESULTS, outcome.folder / PROVENANCE], outcome.folder.parent)
    details = f"{outcome.record.get('headline') or ''}\n\n{files}"
    return entry + _folded(f"This run, on {origins} data", details)


def _output(output: NotebookNode, folder: Path) -> str:
    if output.output_type == "stream":
        return _fenced(COLOUR_CODES.sub("", output.text))
    if output.output_type == "error":
        return _fenced(COLOUR_CODES.sub("", "\n".join(output.traceback)))
    if output.metadata.get("run folder"):
        return "[This run's tables, figures and provenance](#saved-files) lie beside this page."
    shown = _richest(output)
    if saved := output.metadata.get("saved"):  # by `Report`
        files = [folder / f"{saved}.{suffix}" for suffix in ("png", "pdf", "csv", "tex")]
        return f"{shown}\n\n{_downloads(files, folder)}"
    return shown


def _richest(output: NotebookNode) -> str:
    """The best of the forms that an output comes in."""
    forms = output.data
    if "image/png" in forms:
        alt = html.escape(output.metadata.get("image/png", {}).get("alt") or "A figure")
        return _raw(f'<p><img alt="{alt}" src="data:image/png;base64,{forms["image/png"]}"></p>')
    if "text/html" in forms:
        return _raw(f'<div class="output">{forms["text/html"]}</div>')
    return forms.get("text/markdown") or forms.get("text/latex") or _fenced(forms.get("text/plain", ""))


def _downloads(files: list[Path], page_folder: Path) -> str:
    links = [
        f'<a href="{quote(file.relative_to(page_folder).as_posix())}">{html.escape(file.name)}</a>'
        for file in files
        if file.exists()
    ]
    return _raw(f'<p class="downloads">{" ".join(links)}</p>')


def _failure(outcome: Outcome) -> str:
    return _raw(f'<pre class="failure">{html.escape(str(outcome.failure))}</pre>')


def _folded(summary: str, markdown: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{markdown}\n\n</details>"


def _raw(markup: str) -> str:
    return _fenced(markup, "{raw} html\n")


def _fenced(content: str, kind: str = "text") -> str:
    """A block that nothing in `content` can end, since its fence is longer than any there."""
    fence = max(re.findall("`+", content + "``"), key=len) + "`"
    return f"{fence}{kind}\n{content.rstrip()}\n{fence}"
