"""Every notebook, run from a built wheel in an empty folder, and the habits that they share."""

import html
import json
import os
import re
import subprocess
import symtable
import sys
import zipfile
from pathlib import Path

import nbformat
import pandas as pd
import pytest

import qlab
from qlab.runs.course import notebooks, single_job

ROOT = Path(__file__).parent.parent
each_notebook = pytest.mark.parametrize("notebook", notebooks(ROOT), ids=lambda notebook: notebook.name)


def assert_clean_outputs(path):
    for cell in nbformat.read(path, 4).cells:
        for output in cell.get("outputs", []):
            assert output.output_type != "error"
            assert output.get("name") != "stderr", output.text


@pytest.fixture(scope="module")
def quick_run(tmp_path_factory):
    site, folder = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("run") / "mis análisis"
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", site]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(site.glob("*.whl"))) as wheel:
        wheel.extractall(site)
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
    assert "generated" in {entry["origin"] for entry in record["data"]}
    assert len(pd.read_csv(folder / "results.csv"))
    for kind, usual, for_a_paper in (("figures", "png", "pdf"), ("tables", "csv", "tex")):
        names = [{path.stem for path in folder.glob(f"{kind}/*.{suffix}")} for suffix in (usual, for_a_paper)]
        assert names[0] == names[1]
    page = (folder / f"{notebook.name}.html").read_text(encoding="utf-8")
    alts = re.findall(r'<img alt="(.*?)"', page)
    assert alts
    assert [alt for alt in alts if len(alt.split()) < 5] == []
    assert not re.search(r"\$|\\[a-z]{2}", re.sub(r"(?s)<(pre|code|style|table)\b.*?</\1>", "", page)), (
        "raw TeX"
    )
    index = html.unescape((quick_run / "index.html").read_text(encoding="utf-8"))
    assert f'href="{notebook.name}/{notebook.name}.html"' in index
    assert max(re.findall(r"[\w ]+", record["headline"]), key=len) in index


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
    assert prose.partition("## Exercises")[2].count("<details>") in (2, 3)
    assert all(cell.execution_count for cell in cells if cell.cell_type == "code"), "run `make notebooks`"
    assert_clean_outputs(notebook.path)
    assert notebook.path.stat().st_size < 1.5e6
    assert not re.search(r"[\"\s'(]/(home|tmp|root|Users|work)/", notebook.path.read_text(encoding="utf-8"))
    assert "jupyter.widget" not in notebook.path.read_text(encoding="utf-8")


@each_notebook
def test_cells_use_public_names_and_leave_parameters_alone(notebook):
    parameters, *cells = (
        cell.source for cell in nbformat.read(notebook.path, 4).cells if cell.cell_type == "code"
    )
    assert not re.search(r"\bnull\b", parameters)
    modules = re.findall(r"^(?:from|import) qlab\.([\w.]+)", "\n".join(cells), re.M)
    assert set(modules) <= set(qlab.__all__)
    names = symtable.symtable("\n".join(cells), notebook.name, "exec").get_symbols()
    assert {name.get_name() for name in names if name.is_assigned()} & notebook.parameters.keys() == set()
