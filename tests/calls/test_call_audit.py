import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.stats import skew

from qlab.bench.calls import benchmark
from qlab.plots.calls import call_map, call_maps, hourly_curves
from qlab.tables.calls import clean_calls
from qlab.tdos.audit import audit_calls, describe_calls
from qlab.tdos.history import generate_calls, raw_year
from qlab.tdos.region import las_palmas


def test_audit_finds_the_dirt_that_was_put_in():
    records = raw_year(2021, 8000)
    calls, dirt = clean_calls(records), records.attrs["dirt"]
    row = audit_calls({"2021": calls}).loc["2021"]
    assert row[["records", "features"]].tolist() == [len(records), 6]
    assert row[["duplicates", "unusable positions", "strays"]].tolist() == list(dirt.values())
    assert row["unusable positions (%)"] == pytest.approx(100 * dirt["unusable positions"] / len(records))
    assert row["latitude skew"] == pytest.approx(skew(calls["lat"], bias=False))
    near = calls["lat"][calls["lat"].between(27, 30)]
    assert row["skew without strays"] == pytest.approx(skew(near, bias=False))


def test_statistics_count_days_without_calls():
    times = pd.to_datetime(["2020-01-01 06:00", "2020-01-01 06:30", "2020-01-03 17:30"])
    calls = pd.DataFrame({"time": times, "lon": [1.0, 2, 3], "lat": 40.0, "wait": [1, 2, 9]})
    found = describe_calls({"all": calls})["all"]
    expected = {"calls a day, mean": 1, "calls a day, most": 2, "longitude, SD (°)": 1, "hour, mean": 10}
    assert found[list(expected)].to_dict() == expected
    assert found[["busiest hour", "wait, median (s)"]].tolist() == [6, 2]


def test_figures_show_every_call():
    calls = generate_calls(days=10, calls_per_day=100)
    figure = call_maps({"all": calls, "some": calls[:50]}, las_palmas())
    everything, some = (ax.images[0] for ax in figure.axes)
    assert everything.get_array().sum() == len(calls) and everything.get_clim() == some.get_clim()
    _, (left, right) = plt.subplots(1, 2)
    stray = pd.concat([calls, calls[:1].assign(lat=60.0)])
    assert call_map(left, stray).get_ylim()[1] < 30
    curve = hourly_curves(right, {"all": calls}).lines[0].get_ydata()
    np.testing.assert_allclose(curve, np.bincount(calls["time"].dt.hour, minlength=24) / 10)
    plt.close("all")


def test_benchmark_agrees_with_pandas():
    assert [row["peer_time"] for row in benchmark("quick")] == ["measured"] * 2
