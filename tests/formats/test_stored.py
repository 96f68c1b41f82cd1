"""Files as each released format version wrote them. They are never made again, and must always open."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd

import qlab
from qlab import hardware
from qlab.runs.folders import read_record

V1 = Path(__file__).parent / "v1"


def test_a_half_collected_hardware_run_is_finished_without_a_new_job(tmp_path):
    folder = shutil.copytree(V1 / "hardware", tmp_path / "run")
    X, circuit = np.arange(10).reshape(5, 2) / 10, qlab.feature_map("zz", 2)
    before = [job.id for job in hardware.status(folder).jobs]
    hardware.submit(circuit, X[:3], X[3:], backend="fake_manila", folder=folder, max_executions=7000)
    result = hardware.collect(folder)
    assert [job.id for job in result.jobs] == before
    assert result.raw_train[0].tolist() == [1.0, 0.205, 0.289]
    assert np.abs(result.test - qlab.FidelityKernel(circuit)(X[3:], X[:3])).max() < 0.1


def test_a_monitor_goes_on_with_its_open_alert():
    monitor = qlab.Monitor.load(V1 / "monitor.json")
    times = pd.date_range("2024-01-09 12:05", periods=5, freq="10s")
    assert monitor.update(pd.DataFrame({"time": times, "lon": -15.4, "lat": 28.1}))["event"].tolist() == [
        "escalated"
    ]
    assert monitor.counts["calls"] == 25
    assert monitor.alerts["total_observed"].tolist() == [25]


def test_provenance_opens():
    record = read_record(V1)
    assert (record["notebook"], record["seeds"]) == ("00_primer", {"seed": 0})
