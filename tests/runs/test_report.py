"""Cells run in any order, as in JupyterLab, and what they leave on disk."""

import json
import sys
import warnings
from pathlib import Path

import matplotlib
import nbformat
import pandas as pd
import pytest
from IPython import get_ipython
from IPython.core.interactiveshell import InteractiveShell
from nbformat.v4 import new_code_cell, new_notebook
from traitlets.config import Config

from qlab.runs import check, gather

IMPORTS = 'import pandas as pd\nfrom qlab.runs import Report\nreport = Report("01_toy", globals())'
LOAD = 'rows = [len(dataset)]\nreport.data(dataset, "real" if dataset == "clamp" else "generated", "abc")'
WORK = 'result = pd.DataFrame({"score": [shots * row for row in rows], "shots": shots})'
SAVE = "report.results(result)"


def parameters(dataset="toy", shots=1, out=""):
    lines = f'dataset: str = "{dataset}"', f"shots: int = {shots}", "sizes: list[int] = [1, 2]"
    return "\n".join([*lines, f'output_dir: str = "{out}"'])


@pytest.fixture(params=["with its file", "without a file"])
def cells(request, tmp_path, monkeypatch):
    """Runs cells in a fresh kernel."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    if request.param == "with its file":
        sources = [parameters(), IMPORTS, LOAD, "", WORK, SAVE]
        nbformat.write(new_notebook(cells=list(map(new_code_cell, sources))), "01_toy.ipynb")
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))

    def run(*cells):
        for cell in cells:
            shell.run_cell(cell, store_history=True).raise_error()

    with matplotlib.rc_context():
        yield run
    InteractiveShell.clear_instance()


@pytest.fixture
def run(cells):
    """Runs more cells after one whole pass."""
    cells(parameters(), IMPORTS, LOAD, WORK, SAVE)
    return cells


def saved(by_hand=False):
    with warnings.catch_warnings(action="ignore"):  # of folders without results
        runs = gather().query("by_hand == @by_hand")
    columns = ["score", "source"] if by_hand else ["dataset", "parameter shots", "score", "source"]
    return runs.reindex(columns=columns).to_numpy().tolist()


FIRST = ["toy", 1, 3, "generated data: toy"]


def test_each_whole_pass_gets_a_new_folder_with_the_true_settings(run):
    run(parameters("clamp", 2), IMPORTS, LOAD, WORK, SAVE)
    run(parameters("toy", 3), IMPORTS, LOAD, WORK, SAVE)
    assert saved() == [FIRST, ["clamp", 2, 10, "real data: clamp"], ["toy", 3, 9, "generated data: toy"]]


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [parameters("clamp")],
        [parameters("clamp"), IMPORTS],
        [parameters("clamp"), IMPORTS, WORK],
        [parameters("clamp"), IMPORTS, LOAD],
        [parameters("clamp"), LOAD, WORK],
        [parameters(shots=5), WORK, parameters()],
        [IMPORTS, LOAD, "shots = 7", WORK, "shots = 1"],
        [IMPORTS, LOAD, WORK, "result['score'] = 20"],
    ],
)
def test_anything_else_goes_to_a_folder_that_claims_no_settings(run, steps):
    (first,) = Path("runs/01_toy").iterdir()
    before = {path: path.read_bytes() for path in first.iterdir()}
    run(*steps, SAVE)
    assert {path: path.read_bytes() for path in first.iterdir()} == before
    assert saved() == [FIRST]
    (results,) = Path("runs/01_toy").glob("*by_hand*/results.csv")
    record = json.loads(results.with_name("provenance.json").read_text())
    assert (record["by_hand"], record["parameters"], record["seeds"]) == (True, {}, {})


def test_a_run_by_hand_names_all_data_that_it_may_be_from(run):
    run(IMPORTS, SAVE)
    run(parameters("clamp"), LOAD, SAVE)
    assert saved(by_hand=True) == [
        [3, "generated data: toy (run by hand)"],
        [3, "generated data: toy or real data: clamp (run by hand)"],
    ]


def test_a_failed_cell_does_not_pass_its_old_result_on(run):
    run(parameters(shots=2), IMPORTS, LOAD, WORK, SAVE)
    run(parameters(shots=3), IMPORTS, LOAD)
    get_ipython().user_ns["rows"] = None
    with pytest.raises(TypeError):
        run(WORK)
    run(SAVE)
    assert [row[1:3] for row in saved()] == [[1, 3], [2, 6]]


@pytest.mark.parametrize("cells", ["with its file"], indirect=True)
def test_a_cell_that_the_notebook_does_not_have_is_by_hand_on_the_first_pass_too(cells):
    cells(parameters(), IMPORTS, LOAD, WORK, "result['score'] = 20", SAVE)
    assert (saved(), saved(by_hand=True)) == ([], [[20, "generated data: toy (run by hand)"]])


def test_nothing_is_overwritten_by_hand_either(run):
    for score in (4, 5):
        run(f"result['score'] = {score}; report.path('model').write_text('{score}')", SAVE)
        run(f"report.headline('{score}')", "report.headline('again')")
    assert [score for score, _ in saved(by_hand=True)] == [4, 5]
    assert sorted(path.read_text() for path in Path("runs").rglob("model")) == ["4", "5"]
    headlines = [json.loads(path.read_text())["headline"] for path in Path("runs").rglob("provenance.json")]
    assert sorted(filter(None, headlines)) == ["4", "5", "again", "again"]


@pytest.mark.parametrize("cells", ["without a file"], indirect=True)
def test_a_chosen_folder_keeps_the_earlier_run_and_the_files_that_live_there(cells):
    nbformat.write(new_notebook(), "mine.ipynb")
    for shots in (2, 3):
        cells(parameters(shots=shots, out="."), IMPORTS, LOAD, WORK, SAVE)
        cells("report.path('model').write_text(str(shots))")
    assert Path("mine.ipynb").exists()
    assert sorted(gather(".")["score"]) == [6, 9]
    assert [path.read_text() for path in (*Path().glob("earlier/*/model"), Path("model"))] == ["2", "3"]


def test_gathering_names_each_run_and_says_which_have_no_result(run):
    run(IMPORTS)
    with pytest.warns(UserWarning, match="1 runs"):
        (row,) = gather(["runs", "runs/01_toy"], notebook="1").to_dict("records")
    assert (row["notebook"], json.loads(row["sizes"])) == ("01_toy", [1, 2])
    assert pd.read_csv(Path(row["run"], "results.csv"))["score"].tolist() == [3]
    with pytest.raises(FileNotFoundError, match="No run"):
        gather(notebook="02")


@pytest.mark.parametrize("cells", ["without a file"], indirect=True)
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


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ((1, 2), "That is right."),
        ((2, 1), "That is not right yet. Count."),
        (..., "Not answered yet."),
        ((1, ...), "Not answered yet."),
        (3, "That is not the kind of answer"),
    ],
)
def test_an_exercises_check_gives_a_verdict_and_no_traceback(answer, verdict, capsys):
    check(answer, lambda pair: pair[0] < pair[1], "Count.")
    assert capsys.readouterr().out.startswith(verdict)
