"""The code, commands and links of the docs, and the examples in docstrings."""

import doctest
import importlib
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import nbformat
import pytest
import yaml

import qlab
from qlab.runs.course import profile_jobs, single_job

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("QLAB_DATA", raising=False)
    namespace = {"__name__": "docs"}
    for title, block in re.findall(r"^```python(.*?)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M):
        code = compile(block, page.name, "exec")
        if not title:  # a titled block needs the reader's files or account
            exec(code, namespace)


@each_page
def test_run_commands_name_real_notebooks_and_parameters(page):
    text = page.read_text("utf-8").replace("\\\n", " ")
    for line in re.findall(r"(?:^|`)qlab run ([a-z0-9][^`\n]*)", text, re.M):
        target, *words = shlex.split(line, comments=True)
        overrides = {words[at + 1]: words[at + 2] for at, word in enumerate(words) if word == "-p"}
        if not target.endswith(".yaml") or target.startswith("params/"):
            assert profile_jobs(target, overrides) or single_job(target, overrides)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        text = "".join(cell.source for cell in nbformat.reads(text, 4).cells if cell.cell_type == "markdown")
    text = re.sub(r"(?ms)^```.*?^```", "", text)
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append((file, anchor))
    assert broken == []


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(ROOT.glob("qlab/**/*.py")) if ">>>" in path.read_text("utf-8")],
    ids=lambda path: path.name,
)
def test_docstring_examples(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    assert doctest.testmod(module).failed == 0


def test_the_version_is_the_same_everywhere():
    assert (
        tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"] == qlab.__version__
    )
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))["version"] == qlab.__version__
    assert f"## {qlab.__version__}" in (ROOT / "CHANGELOG.md").read_text("utf-8")


def test_importing_the_package_and_the_command_is_light():
    code = (
        "import sys, qlab, qlab.cli; print(*{'qiskit', 'geopandas', 'pandas', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
