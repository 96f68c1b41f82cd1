"""Monitors as each format version wrote them. The files are never made again, and must always open."""

import shutil
from pathlib import Path

import pandas as pd
from typer.testing import CliRunner

import qlab
from qlab.cli import app
from qlab.tdos import generate_calls

HERE = Path(__file__).parent


def test_format_1_keeps_its_thresholds_and_is_saved_anew(tmp_path):
    monitor = qlab.Monitor.load(HERE / "v1" / "monitor.json")
    assert monitor.signals.loc["volume 3 min", "threshold"].round(3) == 2.193
    assert monitor.alerts[["signal", "observed", "expected"]].to_numpy().tolist() == [
        ["volume 3 min", 3, 0.09]
    ]
    monitor.save(tmp_path / "monitor.json")
    again = qlab.Monitor.load(tmp_path / "monitor.json")
    pd.testing.assert_frame_equal(again.alerts, monitor.alerts)
    flood = pd.DataFrame({"time": pd.date_range("2024-01-09 15:00", periods=20, freq="10s")})
    assert again.update(flood)["kind"].tolist() == ["surge"]
    assert "volume 360 min" in again.relearn(generate_calls("2023-12-20", 20, 80)).signals.index


def test_format_2_goes_on_counting_a_hashed_number():
    monitor = qlab.Monitor.load(HERE / "v2" / "monitor.json")
    assert monitor.counts["calls"] == 10
    more = pd.DataFrame({"time": ["2021-03-09 03:25:00"], "lon": 10.0, "lat": 50.1, "number": "+15550199"})
    assert monitor.update(more).empty
    (alert,) = monitor.alerts.itertuples()
    assert alert.total_observed == 11
    assert "number 30 min" in alert.signals
    assert str(monitor._feed(more).number[0]) in (HERE / "v2" / "monitor.json").read_text()


def test_format_2_goes_on_watching_its_log(tmp_path):
    for name in ("monitor.json", "monitor.json.key", "watched.csv"):
        shutil.copy(HERE / "v2" / name, tmp_path)
    log, state = tmp_path / "watched.csv", tmp_path / "monitor.json"
    log.write_text(log.read_text() + "2021-03-09 03:25:00,10.0,50.1,+15550199\n", newline="\n")
    result = CliRunner().invoke(app, ["watch", str(log), "--state", str(state), "--once"])
    assert (result.exit_code, result.stdout) == (0, "")
    assert result.stderr == "Alerts that wait for --on-alert at the next start: 1.\n"
    assert qlab.Monitor.load(state).counts["calls"] == 11
