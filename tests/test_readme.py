"""The README's commands on a user's own files, typed as they stand there."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd

from qlab.datasets import generate_table
from qlab.tdos import generate_calls, make_episode

README = (Path(__file__).parent.parent / "README.md").read_text(encoding="utf-8")


def run(command, folder, *more):
    (line,) = re.findall(rf"^qlab {command} .*", README, re.M)
    words = [sys.executable, "-m", *shlex.split(line, comments=True), *more]
    done = subprocess.run(words, cwd=folder, capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_from_a_table_to_next_weeks_scores(tmp_path):
    table = generate_table(400)
    rows = table.X.iloc[:, :4].assign(file=[f"año-{number}-试.exe" for number in range(400)])
    rows[:300].assign(label=table.y[:300]).to_csv(tmp_path / "week1.csv", index=False)
    rows[300:].to_csv(tmp_path / "week2.csv", index=False)
    assert "Verdict:" in run("compare", tmp_path)
    run("train", tmp_path)
    run("score", tmp_path)
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert scores["file"].tolist() == rows["file"][300:].tolist()
    by_class = scores["score"].groupby(table.y[300:].to_numpy()).mean()
    assert by_class.idxmax() == table.positive


def test_from_phone_records_to_a_live_alert(tmp_path):
    history = generate_calls("2024-01-01", days=20, calls_per_day=300, steady=True)
    flood = make_episode("concentrated", history, "2024-01-21 00:05", calls=100, minutes=5)
    log = tmp_path / "Master.csv"
    history[["time", "duration"]].to_csv(log, index=False)
    run("alerts", tmp_path)
    assert "<html" in (tmp_path / "alerts.html").read_text(encoding="utf-8")
    assert run("watch", tmp_path, "--once") == ""
    flood[["time", "duration"]].to_csv(
        log, index=False, header=False, mode="a", date_format="%Y-%m-%d %H:%M:%S"
    )
    first = json.loads(run("watch", tmp_path, "--once").splitlines()[0])
    assert (first["event"], first["kind"], first["raised"][:15]) == ("raised", "surge", "2024-01-21T00:0")
