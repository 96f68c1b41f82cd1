import html
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import nbclient
import nbformat
import pandas as pd
import papermill
import psutil
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from typer.testing import CliRunner

from qlab import __version__
from qlab.cli import app
from qlab.runs.course import notebooks, packaged_course
from qlab.runs.folders import start_record, write_record

PARAMETERS = 'seed: int = 0\nloud: bool = True\nwords: str = "hello"\nfail: str = ""\noutput_dir: str = ""'
BODY = """
import os, sys
import pandas as pd
from qlab.runs import Report, text
report = Report("01_toy", globals())
report.data("toy", "generated", "abc")
sys.stderr.write("\\rBar: 50%\\r        \\r")
"""
WORK = """
if fail == "die": os._exit(1)
if fail == "hang": open("hanging", "w").write(str(os.getpid())); import time; time.sleep(600)
if fail == "ask": import qlab; raise qlab.InputError("Which?", {"words": "a b"})
frame = pd.DataFrame({"words": [words], "loud": [loud], "python": [sys.executable]})
report.table("words", frame, words)
report.results(frame)
report.headline(f"Seed {seed} says {text(words)}.")
"""


def qlab(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.fixture(autouse=True)
def course(tmp_path, monkeypatch):
    folder = tmp_path / "año {1} x"
    (folder / "notebooks").mkdir(parents=True)
    (folder / "params/01_toy").mkdir(parents=True)
    cells = [
        new_markdown_cell("# 01 · A toy"),
        new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]}),
        new_code_cell(BODY.strip()),
        new_markdown_cell("## The work"),
        new_code_cell(WORK.strip()),
    ]
    kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(
        new_notebook(cells=cells, metadata={"kernelspec": kernelspec}), folder / "notebooks/01_toy.ipynb"
    )
    (folder / "params/01_toy/quick.yaml").write_text("seed: 5\n")
    monkeypatch.chdir(folder)
    return folder


def test_a_profile_leaves_everything_and_keeps_text_as_text(course, small_manual, monkeypatch):
    monkeypatch.setattr("qlab.runs.site.packaged_course", lambda: small_manual)
    stranger = course / "jupyter/kernels/python3"
    stranger.mkdir(parents=True)
    (stranger / "kernel.json").write_text(json.dumps({"argv": ["nowhere"], "display_name": "x"}))
    monkeypatch.setenv("JUPYTER_PATH", str(course / "jupyter"))

    result = qlab("run", "quick", "-p", "loud", "false", "-p", "words", "=1+1 <b>x *y*")
    assert result.exit_code == 0, result.output
    assert "Seed 5 says =1+1 <b>x *y*." in result.output
    (index,) = course.glob("runs/quick/*/index.html")
    assert "Seed 5 says =1+1 &lt;b&gt;x *y*." in index.read_text("utf-8")
    assert 'href="01_toy/01_toy.html"' in index.read_text("utf-8")
    run = index.parent / "01_toy"
    row = pd.read_csv(run / "results.csv").iloc[0].to_dict()
    assert row == {
        "words": "'=1+1 <b>x *y*",
        "loud": False,
        "python": sys.executable,
        "source": "generated data: toy",
    }
    assert "<b>x" not in (run / "01_toy.html").read_text("utf-8")
    assert not any(
        output.get("name") == "stderr"
        for cell in nbformat.read(run / "01_toy.ipynb", 4).cells
        for output in cell.get("outputs", [])
    )
    record = json.loads((run / "provenance.json").read_text())
    assert record["seeds"] == {"seed": 5}
    assert record["data"] == [{"name": "toy", "origin": "generated", "sha256": "abc"}]
    assert record["versions"]["pandas"] == pd.__version__


def test_a_failure_names_the_cell_words_its_advice_and_leaves_no_older_result_in_its_place(course):
    write_record(course / "out", start_record("01_toy", {}))
    (course / "out/results.csv").write_text("older")
    result = qlab("run", "params/01_toy/quick.yaml", "-p", "fail", "ask", "--out", "out")
    assert result.exit_code == 1
    assert "In [4], under “The work”" in result.output
    assert 'InputError: Which? Pass -p words "a b".' in result.output
    assert "InputError: Which?" in (course / "out/01_toy.html").read_text("utf-8")
    assert not (course / "out/results.csv").exists()
    assert [path.read_text() for path in course.glob("out/earlier/*/results.csv")] == ["older"]


def test_a_kernel_that_does_not_start_is_blamed_on_no_cell(monkeypatch):
    monkeypatch.setattr("qlab.runs.runner.START_SECONDS", 0)
    monkeypatch.setattr("qlab.runs.runner.KERNEL_OPTIONS", ["--IPKernelApp.exec_lines=while True: pass"])
    result = qlab("run", "1")
    assert result.exit_code == 1
    assert "The kernel did not start" in result.output
    assert "In [" not in result.output


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_keeps_the_partial_notebook_ends_the_kernel_and_prints_no_traceback(course, small_manual):
    code = (
        "import pathlib, qlab.cli, qlab.runs.site as site;"
        f"site.packaged_course = lambda: pathlib.Path({str(small_manual)!r}); qlab.cli.app()"
    )
    command = [sys.executable, "-c", code, "run", "quick", "-p", "fail", "hang", "--out", "out"]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a job in the background would ignore it
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as run:
        while run.poll() is None and not ((course / "hanging").exists() and (course / "hanging").read_text()):
            time.sleep(0.1)
        run.send_signal(signal.SIGINT)
        errors = run.communicate(timeout=120)[1]
    assert (run.returncode, "Traceback" in errors, "Stopped by the user" in errors) == (130, False, True)
    assert not psutil.pid_exists(int((course / "hanging").read_text()))
    assert (
        "This run's tables"
        in nbformat.read(course / "out/01_toy/01_toy.ipynb", 4).cells[3].outputs[0].data["text/markdown"]
    )
    assert "Stopped by the user" in (course / "out/index.html").read_text()


def test_output_survives_a_windows_console(course):
    notebook = course / "notebooks/01_toy.ipynb"
    notebook.write_text(notebook.read_text().replace("A toy", "γ − 1"), encoding="utf-8")
    command = [sys.executable, "-m", "qlab", "list"]
    assert "γ − 1".encode() in subprocess.check_output(
        command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )


def test_version():
    assert qlab("--version").output.split() == ["qlab", __version__]


def test_a_dead_kernel_is_a_failure():
    result = qlab("run", "01_toy", "-p", "fail=die")
    assert result.exit_code == 1
    assert "under “The work”" in result.output
    assert "kernel died" in result.output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["params/01_toy/quick.yaml", "-p", "sede", "1"], "Did you mean 'seed'"),
        (["quick", "-p", "sede", "1"], "Did you mean 'seed'"),
        (["quick", "-p", "seed", "one"], "must be int"),
        (["quick", "-p", "seed"], "needs a name and a value"),
        ([sys.executable], "Data goes in a parameter"),
        (["quik"], "Did you mean 'quick'"),
        (["missing.yaml"], "no parameter file"),
        (["01", "--out", "notebooks"], "would overwrite the notebook"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(course, words, message):
    result = qlab("run", *words)
    assert result.exit_code == 1
    assert message in result.output
    assert not (course / "runs").exists()


def test_a_folder_with_someone_elses_results_is_refused(course):
    (course / "results.csv").write_text("mine")
    assert "not from a qlab run" in qlab("run", "01", "--out", ".").output
    assert (course / "results.csv").read_text() == "mine"


def test_plain_papermill_gets_the_same_checks(course):
    paths = {"PAPERMILL_INPUT_PATH": "in.ipynb", "PAPERMILL_OUTPUT_PATH": "out.ipynb"}  # --inject-paths
    papermill.execute_notebook("notebooks/01_toy.ipynb", None, {"loud": "false"} | paths, progress_bar=False)
    (results,) = course.glob("runs/01_toy/*/results.csv")
    assert pd.read_csv(results)["loud"].tolist() == [False]
    with pytest.raises(papermill.PapermillExecutionError, match="Did you mean 'seed'"):
        papermill.execute_notebook("notebooks/01_toy.ipynb", None, {"sede": 1}, progress_bar=False)


def test_nbconvert_vouches_for_the_parameters_and_shows_no_folder_that_a_copy_would_lack(course):
    executed = nbclient.execute(nbformat.read("notebooks/01_toy.ipynb", 4))
    (provenance,) = course.glob("runs/01_toy/*/provenance.json")
    assert json.loads(provenance.read_text())["seeds"] == {"seed": 0}
    assert "a new folder" in nbformat.writes(executed)
    assert provenance.parent.name[:10] + "_" not in html.unescape(nbformat.writes(executed))


def test_list_shows_profiles_and_parameters():
    assert qlab("list").output.split() == ["01_toy", "quick", "A", "toy"]
    assert "seed: int = 0" in qlab("list", "01").output


def test_init_copies_the_course_and_overwrites_nothing(course):
    mine = course / "copy/params/00_primer/quick.yaml"
    mine.parent.mkdir(parents=True)
    mine.write_text("seed: 9")
    assert qlab("init", "copy").exit_code == 0
    assert mine.read_text() == "seed: 9"
    assert [n.name for n in notebooks(course / "copy")] == [n.name for n in notebooks(packaged_course())]


def test_the_students_copy_has_every_cell_but_the_answers(course):
    assert qlab("init", "students", "--no-answers").exit_code == 0
    for whole, handed_out in zip(notebooks(packaged_course()), notebooks(course / "students"), strict=True):
        cells = nbformat.read(whole.path, 4).cells
        kept = [cell for cell in cells if "answer" not in cell.metadata.get("tags", ())]
        assert nbformat.read(handed_out.path, 4).cells == kept


def test_a_students_copy_is_refused_in_a_folder_that_holds_answers(course):
    answer = new_markdown_cell("Six.", metadata={"tags": ["answer"]})
    nbformat.write(new_notebook(cells=[answer]), course / "notebooks/02_b.ipynb")
    assert "holds notebooks with answers" in qlab("init", ".", "--no-answers").output
