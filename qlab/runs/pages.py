"""A run as HTML that needs no network: a page for each notebook, and the index of a profile."""

import html
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from jinja2 import Environment, PackageLoader
from latex2mathml.converter import convert
from markupsafe import Markup
from nbconvert.filters import strip_ansi
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from qlab._base.provenance import source_phrase
from qlab._base.storage import write_text
from qlab.runs.course import Notebook
from qlab.runs.folders import FIGURES, PROVENANCE, RESULTS, TABLES

TEMPLATES = Environment(loader=PackageLoader("qlab.runs"), autoescape=True)
TEMPLATES.globals |= {
    "python": lambda code: Markup(highlight(code, PythonLexer(), HtmlFormatter())),
    "code_colours": Markup(HtmlFormatter().get_style_defs(".highlight")),
    "source_phrase": source_phrase,
    "strip_ansi": strip_ansi,
}


class Outcome(NamedTuple):
    notebook: Notebook
    folder: Path
    seconds: float
    failure: str | None
    record: dict[str, Any]  # its provenance


def write_page(
    folder: Path, notebook: Notebook, executed: NotebookNode, course: Sequence[str], failure: str | None
) -> None:
    """`course` names the notebooks of the profile, whose pages lie beside this one's folder."""
    files: dict[str, list[str]] = {}
    for pattern in (RESULTS, f"{TABLES}/*", f"{FIGURES}/*", PROVENANCE):
        for path in sorted(folder.glob(pattern)):
            files.setdefault(path.relative_to(folder).with_suffix("").as_posix(), []).append(path.suffix)
    page = TEMPLATES.get_template("notebook.html").render(
        notebook=notebook,
        cells=executed.cells,
        course=list(course),
        failure=failure,
        files=files,
        markdown=partial(markdown, course=course),
    )
    write_text(folder / f"{notebook.name}.html", page)


def write_index(folder: Path, profile: str, outcomes: Sequence[Outcome]) -> None:
    page = TEMPLATES.get_template("index.html").render(profile=profile, outcomes=outcomes, markdown=markdown)
    write_text(folder / "index.html", page)


def markdown(source: str, course: Sequence[str] = ()) -> Markup:
    return Markup(MarkdownWithMath(renderer=_Renderer(course)).render(source))


class _Renderer(IPythonRenderer):
    """Formulas become MathML, which browsers draw by themselves."""

    def __init__(self, course: Sequence[str]) -> None:
        super().__init__(escape=False, exclude_anchor_links=True)
        self.course = course

    def inline_math(self, body: str) -> str:
        return _mathml(body, "inline")

    def block_math(self, body: str) -> str:
        return f'<span class="scrolls">{_mathml(body, "block")}</span>'

    def latex_environment(self, name: str, body: str) -> str:
        return self.block_math(f"\\begin{{{name}}}{body}\\end{{{name}}}")

    def link(self, text: str, url: str, title: str | None = None) -> str:
        """A run's folder has no copy of the course, so a link to one of its files becomes a name."""
        target = urlsplit(url)
        if target.scheme or not target.path:
            return str(super().link(text, url, title))
        if target.path.endswith(".ipynb") and (name := Path(target.path).stem) in self.course:
            return f'<a href="../{quote(name)}/{quote(name)}.html">{text}</a>'
        return f"{text} (<code>{html.escape(target.path.removeprefix('../'))}</code>)"


def _mathml(tex: str, display: str) -> str:
    try:
        return str(convert(tex, display=display))
    except Exception:  # the converter has no common error class, and one formula must not cost the page
        return f"<code>{html.escape(tex)}</code>"
