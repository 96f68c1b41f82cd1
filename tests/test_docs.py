"""The code, commands and links of the docs, and the examples in docstrings."""

import doctest
import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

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


@each_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(ROOT.glob("qlab/**/*.py")) if ">>>" in path.read_text("utf-8")],
    ids=lambda path: path.name,
)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    assert doctest.testmod(module).failed == 0


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in qlab.__all__ if f"qlab.{name}(" not in page] == []


def test_importing_the_package_and_the_command_is_light():
    code = (
        "import sys, qlab, qlab.cli; print(*{'qiskit', 'geopandas', 'pandas', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
