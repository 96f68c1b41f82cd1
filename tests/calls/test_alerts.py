import re
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from monitor.traffic import at, burst, during, mix
from typer.testing import CliRunner

from qlab.cli import app
from qlab.plots.monitor import episode_map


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
    assert "local signals: 60." in result.stderr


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
        ([export, "--report", export], "calls.html"),
        ([export, "--excluded-place", "10,50"], "(lon, lat, metres)"),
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


def test_a_log_of_times_alone_with_a_flood_of_equal_rows(history, tmp_path):
    times = mix(history, burst(at(20, 14), 150, 3))["time"].dt.floor("min")
    times.to_csv(tmp_path / "calls.csv", index=False)
    result = run(tmp_path / "calls.csv")
    assert "2021-03-21 14:00" in result.stdout and f"Read {len(times):,} calls" in result.stderr


def test_known_events_and_places_reach_the_monitor(history, tmp_path):
    mix(history, burst(at(20, 15), 10, place=(10.1, 50.1), degrees=0.0005)).to_csv(
        tmp_path / "calls.csv", index=False
    )
    assert "2021-03-21 15:" in run(tmp_path / "calls.csv").stdout
    result = run(
        tmp_path / "calls.csv",
        "--excluded-place",
        "10.1,50.1,500",
        "--event",
        "2021-03-25",
        "--event",
        "2021-03-26 20:00/2021-03-26 23:00",
    )
    assert result.exit_code == 0 and "2021-03-21 15:" not in result.stdout


def test_the_report_stands_alone_and_hides_numbers(history, tmp_path):
    flood = burst(at(22, 15), 60).assign(lon=np.nan, lat=np.nan, number="5550107777", trunk="<script>$x")
    calls = history.assign(number=np.random.default_rng(0).integers(10**9, 10**10, len(history)), trunk="a")
    mix(calls, burst(at(20, 15), 60), flood).to_csv(tmp_path / "calls.csv", index=False)
    result = run(tmp_path / "calls.csv", "--report", tmp_path / "page.html", "--false-alarms-per-week", 0.1)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    sections = page.split("<section id=")[1:]
    assert len(sections) == len(result.stdout.splitlines()) - 1 == page.count("data:image/png")
    placed, unplaced = (
        next(part for part in sections if f"{day} Mar 2021, 15:0" in part) for day in (21, 23)
    )
    assert "a map of its calls" in placed and "a map of its calls" not in unplaced
    assert "7777" in unplaced and "5550107777" not in page + result.output and "<script" not in page
    assert not re.search(r"""(src|href)="(?!data:|#)""", page)
    run(
        tmp_path / "calls.csv",
        "--report",
        tmp_path / "page.html",
        "--false-alarms-per-week",
        0.1,
        "--show-numbers",
    )
    assert "5550107777" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_the_map_accounts_for_every_call(history):
    calls = mix(
        burst(at(3), 40), burst(at(3), 2).assign(lon=np.nan, lat=np.nan), burst(at(3), 1, place=(80, 10))
    )
    figure, ax = plt.subplots()
    dots = episode_map(ax, history, calls).collections[0].get_offsets()
    assert len(dots) == 40 and ax.viewLim.count_contains(dots) == 40
    assert re.findall(r"(?m)^\d+", ax.get_title()) == ["40", "2", "1"]
    plt.close(figure)
