import subprocess
import sys

import pandas as pd
import pytest
from monitor.traffic import at, burst, during, mix
from typer.testing import CliRunner

from qlab.cli import app


@pytest.fixture
def export(history, tmp_path):
    log = mix(history, burst(at(4, 10), 60), burst(at(20, 15), 60), burst(pd.Timestamp("1970-01-01"), 1))
    log.to_csv(tmp_path / "calls.csv", index=False)
    return tmp_path / "calls.csv"


def run(*words):
    return CliRunner().invoke(app, ["alerts", *map(str, words)])


def test_an_export_becomes_a_list_of_alerts(export, tmp_path):
    result = run(export, "--out", tmp_path / "alerts.csv")
    assert result.exit_code == 0, result.output
    assert "2021-03-21 15:0" in result.stdout
    assert "2021-03-01 to 2021-03-14" in result.stderr
    alerts = pd.read_csv(tmp_path / "alerts.csv", parse_dates=["raised"])
    assert during(alerts, at(4, 10))["basis"].tolist() == ["hindsight"]
    assert during(alerts, at(20, 15))["basis"].tolist() == ["past only"]


def test_a_flood_without_positions_is_an_alert(history, tmp_path):
    mix(history, burst(at(20, 15), 60).assign(lon=0.0, lat=0.0)).to_csv(tmp_path / "calls.csv", index=False)
    result = run(tmp_path / "calls.csv")
    assert "2021-03-21 15:0" in result.stdout
    assert "volume only: 60." in result.stderr


def test_several_files_are_one_log(export, tmp_path):
    log = pd.read_csv(export)
    log[:5000].to_csv(tmp_path / "a.csv", index=False)
    log[4000:].to_csv(tmp_path / "b.csv", index=False)
    assert run(tmp_path / "a.csv", tmp_path / "b.csv").stdout == run(export).stdout != ""


def test_history_may_be_another_file(export, week, tmp_path):
    mix(week[:400], burst(at(28, 9), 50)).to_csv(tmp_path / "today.csv", index=False)
    result = run(tmp_path / "today.csv", "--history", export, "--column", "time=time")
    assert "2021-03-29 09:0" in result.stdout
    assert "hindsight" not in result.stdout


def test_mistakes_get_one_line_and_lose_nothing(export, week, tmp_path):
    week[:900].to_csv(tmp_path / "short.csv", index=False)
    before = export.read_bytes()
    for words, message in [
        ([tmp_path / "short.csv"], "at least 7 days"),
        ([export, "--out", export], "exists"),
        ([export, "--out", tmp_path / "alerts.xlsx"], "alerts.csv"),
        ([export, "--column", "time"], "ROLE=NAME"),
        ([export, "--history", export, "--learn-days", 9], "not both"),
        ([export, "--false-alarms-per-week", 0], "from 0.01"),
    ]:
        result = run(*words)
        assert (result.exit_code, result.stdout) == (1, "")
        assert message in result.stderr
    assert export.read_bytes() == before


def test_the_command_imports_nothing_heavy():
    code = "import sys, qlab.cli.calls; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
