"""Every notebook, run from a built wheel with its answers filled in, and the habits that they share."""

import html
import inspect
import json
import os
import re
import subprocess
import symtable
import sys
import zipfile
from pathlib import Path
from urllib.parse import unquote

import nbformat
import pandas as pd
import pytest
from browser import offline_page

import qlab
from qlab.runs.course import notebooks, single_job
from qlab.runs.exercises import RIGHT
from qlab.runs.pages import FOLD
from qlab.runs.parameters import declared

ROOT = Path(__file__).parent.parent
each_notebook = pytest.mark.parametrize("notebook", notebooks(ROOT), ids=lambda notebook: notebook.name)
pytestmark = pytest.mark.timeout(900)  # the first test waits for all notebooks
SURVEY = """() => {
    const all = selector => [...document.querySelectorAll(selector)];
    return {
        links: all("a[href]").map(link => link.href),
        names: all("[id]").map(element => element.id),
        badMarkup: all(".problematic, .xref.myst").map(element => element.closest("p, dd").innerText),
        tooWide: all(".output, .table-wrapper")
            .filter(box => box.scrollWidth > box.clientWidth + 1)
            .map(box => box.innerText.slice(0, 40)),
    };
}"""


def assert_clean_outputs(path):
    for cell in nbformat.read(path, 4).cells:
        for output in cell.get("outputs", []):
            assert output.output_type != "error"
            assert output.get("name") != "stderr", output.text


def exercises(cells):
    """The question, the cell to work in, the check and the answer of each exercise."""
    return [cells[at - 1 : at + 3] for at, cell in enumerate(cells) if "exercise" in tags(cell)]


def tags(cell):
    return cell.metadata.get("tags", [])


def code_blocks(cell):
    return re.findall(r"^```python\n(.*?)\n```", cell.source, re.S | re.M)


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs).strip()


def fill_in_answers(path):
    notebook = nbformat.read(path, 4)
    for _, work, _, answer in exercises(notebook.cells):
        work.source = "\n".join(code_blocks(answer))
    nbformat.write(notebook, path)


@pytest.fixture(scope="module")
def quick_run(tmp_path_factory):
    site, folder = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("run") / "mis análisis"
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", site]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(site.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    for path in site.glob("qlab/course/notebooks/*.ipynb"):
        fill_in_answers(path)
    folder.mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "QLAB_DATA"}
    command = [sys.executable, "-m", "qlab", "run", "quick", "--out", "out"]
    subprocess.run(command, cwd=folder, env=environment | {"PYTHONPATH": str(site)}, check=False)
    return folder / "out"


@each_notebook
def test_the_quick_profile_runs_from_the_wheel(notebook, quick_run):
    folder = quick_run / notebook.name
    assert_clean_outputs(folder / f"{notebook.name}.ipynb")
    record = json.loads((folder / "provenance.json").read_text(encoding="utf-8"))
    assert record["headline"]
    assert list(folder.glob("*by_hand*")) == [], "an output is saved twice, or a parameter is changed"
    assert "generated" in {entry["origin"] for entry in record["data"]}
    assert len(pd.read_csv(folder / "results.csv"))
    for kind, usual, for_a_paper in (("figures", "png", "pdf"), ("tables", "csv", "tex")):
        names = [{path.stem for path in folder.glob(f"{kind}/*.{suffix}")} for suffix in (usual, for_a_paper)]
        assert names[0] == names[1]
    page = (folder / f"{notebook.name}.html").read_text(encoding="utf-8").partition("<article")[2]
    alts = re.findall(r'<img alt="(.*?)"', page)
    assert alts
    assert [alt for alt in alts if len(alt.split()) < 5] == []
    prose = re.sub(r"(?s)<(pre|code|style|table)\b.*?</\1>", "", page)
    assert not re.search(r"\$|\\[a-z]{2}", prose), "raw TeX"
    index = html.unescape((quick_run / "index.html").read_text(encoding="utf-8"))
    assert f'href="{notebook.name}/{notebook.name}.html"' in index
    assert max(re.findall(r"[\w ]+", html.unescape(record["headline"])), key=len).strip() in index


@each_notebook
def test_every_answer_passes_its_check(notebook, quick_run):
    cells = nbformat.read(quick_run / notebook.name / f"{notebook.name}.ipynb", 4).cells
    verdicts = [printed(check) for _, _, check, _ in exercises(cells)]
    assert set(verdicts) == {RIGHT}


def test_every_link_of_the_site_leads_somewhere_and_every_page_fits_a_laptop(quick_run):
    links, places, faults = set(), set(), []
    with offline_page() as page:
        page.set_viewport_size({"width": 1280, "height": 800})
        for file in quick_run.rglob("*.html"):
            page.goto(file.as_uri())
            found = page.evaluate(SURVEY)
            links |= {unquote(link).removesuffix("#") for link in found["links"]}
            places |= {f"{unquote(file.as_uri())}#{name}" for name in found["names"]}
            faults += [(file.name, words) for words in found["badMarkup"] + found["tooWide"]]
    places |= {unquote(file.as_uri()) for file in quick_run.rglob("*")}
    assert {link for link in links - places if not link.startswith("https://")} == set()
    assert faults == []


def test_the_site_has_the_whole_manual_and_every_public_name(quick_run):
    front = (quick_run / "index.html").read_text(encoding="utf-8")
    pages = [page.stem for page in ROOT.glob("docs/*.md") if page.stem != "index"]
    assert [page for page in pages if f'href="docs/{page}.html"' not in front] == []
    assert "<!-- the" not in front and "malware" in front
    missing, modules = [], [qlab]
    for module in modules:
        page = (quick_run / f"reference/{module.__name__}.html").read_text(encoding="utf-8")
        for name in getattr(module, "__all__", ()):
            item = getattr(module, name)
            if inspect.ismodule(item):
                modules.append(item)
            elif callable(item) and f'id="{module.__name__}.{name}"' not in page:
                missing.append(f"{module.__name__}.{name}")
    assert missing == []


@each_notebook
def test_every_parameter_file_is_valid_and_quick_is_the_default(notebook):
    jobs = {name: single_job(str(path), {}) for name, path in notebook.profiles.items()}
    assert {job.notebook.name for job in jobs.values()} == {notebook.name}
    assert all(value == notebook.parameters[name].default for name, value in jobs["quick"].parameters.items())
    assert all(parameter.help for parameter in notebook.parameters.values())


@each_notebook
def test_a_notebook_is_committed_ready_to_read(notebook):
    cells = nbformat.read(notebook.path, 4).cells
    assert "?" in cells[0].source
    assert "running time" in cells[0].source.lower()
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert re.search(r"docs/(results|performance)\.md", prose)
    assert "## Limits" in prose
    assert re.search(r"\*\*[^*]+\?\*\*", cells[0].source), "the front page quotes the bold question"
    assert not re.search(r"runs/[^\"]*\d{4}-\d\d-\d\d", notebook.path.read_text(encoding="utf-8"))
    assert all(cell.execution_count for cell in cells if cell.cell_type == "code"), "run `make notebooks`"
    assert_clean_outputs(notebook.path)
    assert notebook.path.stat().st_size < 1.5e6
    assert not re.search(r"[\"\s'(]/(home|tmp|root|Users|work)/", notebook.path.read_text(encoding="utf-8"))
    assert "jupyter.widget" not in notebook.path.read_text(encoding="utf-8")


@each_notebook
def test_the_first_screen_has_few_parameters(notebook):
    assert len(declared(notebook.code[0].partition(f"\n\n{FOLD}\n")[0])) <= 6


@each_notebook
def test_each_exercise_has_a_cell_to_work_in_a_check_and_an_answer_that_can_be_withheld(notebook):
    cells = nbformat.read(notebook.path, 4).cells
    assert len(exercises(cells)) in (2, 3)
    for number, (question, work, check, answer) in enumerate(exercises(cells), 1):
        assert f"**{number}.**" in question.source
        assert "..." in work.source
        assert "check" in tags(check)
        assert printed(check) == "Not answered yet."
        assert "answer" in tags(answer)
        assert answer.source.startswith("<details><summary>Answer</summary>\n\n")
        assert answer.source.rstrip().endswith("\n\n</details>")
        assert len(code_blocks(answer)) == 1
    start = next(at for at, cell in enumerate(cells) if "## Exercises" in cell.source)
    assert not any(re.search(r"\breport\.\w", cell.source) for cell in cells[start + 1 :])
    assert all("answer" in tags(cell) for cell in cells if "<summary>Answer" in cell.source)


@each_notebook
def test_cells_use_public_names_and_leave_parameters_alone(notebook):
    parameters, *cells = notebook.code
    assert not re.search(r"\bnull\b", parameters)
    modules = re.findall(r"^(?:from|import) qlab\.([\w.]+)", "\n".join(cells), re.M)
    assert set(modules) <= set(qlab.__all__)
    names = symtable.symtable("\n".join(cells), notebook.name, "exec").get_symbols()
    assert {name.get_name() for name in names if name.is_assigned()} & notebook.parameters.keys() == set()
