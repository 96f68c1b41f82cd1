"""A run as HTML that needs no network, built by Sphinx with the settings in `docs/conf.py`."""

import posixpath
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote, unquote

from qlab._base.storage import write_text
from qlab.runs.course import Notebook, packaged_course
from qlab.runs.pages import Outcome, index_entry, notebook_page

# Code and formulas are matched too, so that what looks like a link inside them is passed over.
LINK = re.compile(
    r"^(?P<fence>`{3,}).*?^(?P=fence)$|`[^`\n]*`|\$[^$\n]*\$"
    r"|\[(?P<text>[^][]*)\]\((?P<file>[^():#\s]+)(?P<anchor>#[^()\s]*)?\)",
    re.MULTILINE | re.DOTALL,
)
ASSET = re.compile(r'<(link rel="stylesheet"|script)[^>]* (?:href|src)="([^"?]+)[^>]*>(?:</script>)?')


class Site:
    """A profile's front page, notebooks, manual and reference. Each build does only what has changed."""

    def __init__(self, notebooks: Sequence[Notebook], sources: Path, out: Path) -> None:
        self._notebooks = notebooks
        self._sources = sources  # a scratch folder, laid out like the site
        self._out = out
        course = packaged_course()
        pages = ["README.md", "CHANGELOG.md", *(f"docs/{page.name}" for page in course.glob("docs/*.md"))]
        self._manual = {page: (course / page).read_text(encoding="utf-8") for page in pages}
        shutil.copytree(course / "docs/figures", sources / "docs/figures")
        figures = [f"docs/figures/{figure.name}" for figure in sources.glob("docs/figures/*")]
        # Where each file of the course is among the sources.
        self._places = {file: file for file in pages + figures} | {"docs/index.md": "index.md"}
        for notebook in notebooks:
            self._places[_file(notebook)] = f"{notebook.name}/{notebook.name}.md"

    def build(self, outcomes: Sequence[Outcome]) -> None:
        """Write the site, with the notebooks that have ended so far."""
        ended = {outcome.notebook: outcome for outcome in outcomes}
        pages = self._manual | {"docs/index.md": self._front_page(ended)}
        for notebook in self._notebooks:
            waiting = f"{notebook.introduction}\n\nThis notebook has not run."
            pages[_file(notebook)] = notebook_page(ended[notebook]) if notebook in ended else waiting
        for file, markdown in pages.items():
            _write_if_changed(self._sources / self._places[file], _relinked(markdown, file, self._places))
        _sphinx(self._sources, self._out)

    def _front_page(self, ended: Mapping[Notebook, Outcome]) -> str:
        """`docs/index.md`, with the README's findings and this run's notebooks in place of its markers."""
        findings = re.findall(r"(?s)\n## What we found[^\n]*(.*?)\n## ", self._manual["README.md"])[0]
        entries = [index_entry(notebook, ended.get(notebook)) for notebook in self._notebooks]
        contents = [f"{notebook.heading} <{self._places[_file(notebook)]}>" for notebook in self._notebooks]
        return (
            self._manual["docs/index.md"]
            .replace("<!-- the notebooks' pages -->", "\n".join(contents))
            .replace("<!-- the README's findings -->", re.sub(r"\]\((?![a-z]+:|#)", "](../", findings))
            .replace("<!-- the notebooks -->", "\n\n".join(entries))
        )


def write_single_page(outcome: Outcome) -> None:
    """The page of a notebook that ran by itself, as one file with its styles and scripts inside."""
    with TemporaryDirectory() as scratch:
        sources, built = Path(scratch, "sources"), Path(scratch, "html")
        _write_if_changed(
            sources / "index.md", _relinked(notebook_page(outcome), _file(outcome.notebook), {})
        )
        _sphinx(sources, built, "--tag=single")

        def inline(asset: re.Match[str]) -> str:
            tag = "script" if asset[1] == "script" else "style"
            return f"<{tag}>{(built / asset[2]).read_text(encoding='utf-8')}</{tag}>"

        page = ASSET.sub(inline, (built / "index.html").read_text(encoding="utf-8"))
    write_text(outcome.folder / f"{outcome.notebook.name}.html", page)


def _file(notebook: Notebook) -> str:
    return f"notebooks/{notebook.name}.ipynb"


def _relinked(markdown: str, file: str, places: Mapping[str, str]) -> str:
    """Point the links of a course's `file` at the site. A link to what the site lacks becomes a name."""

    def relink(link: re.Match[str]) -> str:
        if not link["file"]:
            return link[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(file), unquote(link["file"])))
        if target not in places:
            return f"{link['text']} (`{target}`)"
        return f"[{link['text']}](/{quote(places[target])}{(link['anchor'] or '').lower()})"

    return LINK.sub(relink, markdown)


def _write_if_changed(source: Path, markdown: str) -> None:
    """Sphinx reads a file again if it is newer than its last reading."""
    if not source.exists() or source.read_bytes() != markdown.encode():
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_bytes(markdown.encode())


def _sphinx(sources: Path, out: Path, *options: str) -> None:
    """In a process of its own, since the reference imports the whole module."""
    settings = [f"--conf-dir={packaged_course() / 'docs'}", f"--doctree-dir={sources / '.read'}", "--quiet"]
    command = [sys.executable, "-m", "sphinx", *settings, *options, str(sources), str(out)]
    built = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if built.returncode:
        cause = built.stderr or f"Sphinx ended with status {built.returncode}."
        raise RuntimeError(f"The results are saved, but their pages could not be written:\n{cause}")
