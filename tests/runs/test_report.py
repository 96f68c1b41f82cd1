"""Cells run in any order, as in JupyterLab, and what they leave on disk."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
from IPython.core.interactiveshell import InteractiveShell

from qlab.runs import gather

IMPORTS = 'import pandas as pd\nfrom qlab.runs import Report\nreport = Report("01_toy", globals())'
LOAD = 'rows = [len(dataset)]\nreport.data(dataset, "real" if dataset == "clamp" else "generated", "abc")'
WORK = 'result = pd.DataFrame({"score": [shots * row for row in rows], "shots": shots})'
SAVE = "report.results(result)"


def parameters(dataset="toy", shots=1, out=""):
    lines = f'dataset: str = "{dataset}"', f"shots: int = {shots}", "sizes: list[int] = [1, 2]"
    return "\n".join([*lines, f'output_dir: str = "{out}"'])


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    shell = InteractiveShell.instance()

    def run(*cells):
        for cell in cells:
            shell.run_cell(cell, store_history=True).raise_error()

    run(parameters(), IMPORTS, LOAD, WORK, SAVE)
    yield run
    InteractiveShell.clear_instance()


def saved():
    return gather()[["dataset", "parameter shots", "score", "source"]].to_numpy().tolist()


FIRST = ["toy", 1, 3, "generated data: toy"]


@pytest.mark.parametrize("imports", [[], [IMPORTS]], ids=["skipping the imports", "in order"])
def test_new_parameters_get_a_new_folder_with_the_true_settings(run, imports):
    run(parameters("clamp", 2), *imports, LOAD, WORK, SAVE)
    run(parameters("toy", 3), *imports, LOAD, WORK, SAVE)
    assert saved() == [FIRST, ["clamp", 2, 10, "real data: clamp"], ["toy", 3, 9, "generated data: toy"]]


@pytest.mark.parametrize("cells", [[], [IMPORTS], [WORK], [LOAD], [IMPORTS, WORK], [IMPORTS, LOAD]])
def test_a_result_of_the_old_parameters_is_never_saved_under_the_new(run, cells):
    with pytest.raises(RuntimeError, match="`result` was computed before dataset changed"):
        run(parameters("clamp"), *cells, SAVE)
    run(LOAD, WORK, SAVE)
    assert saved() == [FIRST, ["clamp", 1, 5, "real data: clamp"]]


def test_a_stopped_cell_leaves_its_old_result_outdated(run):
    run(parameters(shots=2), LOAD)
    with pytest.raises(ZeroDivisionError):
        run("result = 1 / 0")
    with pytest.raises(RuntimeError, match="before shots changed"):
        run(SAVE)


def test_a_parameter_that_another_cell_sets_counts_too(run):
    run("shots = 7", LOAD, WORK, SAVE)
    assert saved() == [FIRST, ["toy", 7, 21, "generated data: toy"]]


def test_the_same_parameters_again_need_no_new_folder(run):
    run(parameters(), SAVE)
    assert saved() == [FIRST]


def test_a_chosen_folder_keeps_the_earlier_run_and_the_notebook_that_lives_there(run):
    Path("01_toy.ipynb").write_text("mine")
    for shots in (2, 3):
        run(parameters(shots=shots, out="."), LOAD, WORK, SAVE)
    assert Path("01_toy.ipynb").read_text() == "mine"
    assert sorted(gather(".")["score"]) == [3, 6, 9]


def test_gathering_names_each_run_and_says_which_have_no_result(run):
    run(IMPORTS)
    with pytest.warns(UserWarning, match="1 runs"):
        (row,) = gather(["runs", "runs/01_toy"], notebook="1").to_dict("records")
    assert (row["notebook"], json.loads(row["sizes"])) == ("01_toy", [1, 2])
    assert pd.read_csv(Path(row["run"], "results.csv"))["score"].tolist() == [3]
    with pytest.raises(FileNotFoundError, match="No run"):
        gather(notebook="02")


def test_tables_and_figures_are_saved_for_a_paper(run):
    run(
        'report.table("t", pd.DataFrame({"a_b": ["5% & $x$ − γ", "[1]"], "n": [0.5, None]}), "Both #1")',
        'report.figure("f", pd.Series([1, 2]).plot().figure)',
    )
    (folder,) = Path("runs/01_toy").iterdir()
    latex = (folder / "tables/t.tex").read_text()
    assert r"\caption{Both \#1. Generated data: toy.}" in latex
    assert r"a\_b & n \\" in latex
    assert r"5\% \& \$x\$ \ensuremath{-} \ensuremath{\gamma} & 0.500 \\" in latex
    assert "\n{[1]} &  \\\\" in latex
    assert (folder / "figures/f.pdf").read_bytes().startswith(b"%PDF")
