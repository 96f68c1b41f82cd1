import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree
from scipy.stats import chisquare, skew

from qlab.tables.calls import deduplicate, read_calls
from qlab.tdos.history import DAY_RHYTHM, TOWNS, generate_calls, generate_history, generate_year, raw_year
from qlab.tdos.region import las_palmas


def test_a_year_is_seeded_sorted_and_on_land():
    year = generate_year(2020, 20_000, seed=3)
    pd.testing.assert_frame_equal(year, generate_year(2020, 20_000, seed=3))
    assert year.attrs["sha256"] != generate_year(2020, 20_000, seed=4).attrs["sha256"]
    assert list(year) == ["time", "lon", "lat", "duration", "wait", "operator"]
    assert len(year) == 20_000 and year["time"].is_monotonic_increasing
    assert year["time"].dt.date.nunique() == 366 and (year["time"].dt.year == 2020).all()
    assert las_palmas().contains(year["lon"], year["lat"]).all()
    assert las_palmas().contains(*np.array(list(TOWNS.values())).T[:2]).all()


def test_history_is_its_years_joined():
    history = generate_history(calls=1000)
    sizes = history["time"].dt.year.value_counts()
    assert sorted(sizes.index) == list(range(2011, 2022)) and sizes.max() == 1000
    np.testing.assert_array_equal(
        history["lon"][history["time"].dt.year == 2015], generate_year(2015, 1000)["lon"]
    )


def test_weekdays_follow_the_daily_rhythm_and_weekends_are_busier():
    time = generate_year(2019, 100_000, steady=True)["time"].dt
    counts = np.bincount(time.hour[time.day_of_week < 5])
    assert chisquare(counts, counts.sum() * np.divide(DAY_RHYTHM, sum(DAY_RHYTHM))).pvalue > 0.001
    by_day = np.bincount(time.day_of_week)
    assert by_day[5] > 1.08 * by_day[2]


def test_steady_traffic_is_poisson_and_the_default_is_burstier():
    def dispersion(steady):
        calls = generate_calls("2019-01-07", 140, steady=steady)
        weeks = calls.resample("h", on="time").size().to_numpy().reshape(20, 168)
        return (weeks.var(axis=0, ddof=1) / weeks.mean(axis=0)).mean()

    assert dispersion(True) == pytest.approx(1, abs=0.08)
    assert dispersion(False) > 1.2


def test_towns_drift_between_years_unless_steady():
    def change(steady):
        years = [generate_year(year, 60_000, steady=steady) for year in (2011, 2021)]
        towns = KDTree([town[:2] for town in TOWNS.values()])
        shares = [np.bincount(towns.query(year[["lon", "lat"]])[1]) / len(year) for year in years]
        return np.abs(shares[0] - shares[1]).sum()

    assert change(False) > 2 * change(True)


def test_the_reader_finds_the_dirt_that_was_put_in():
    records = raw_year(2021, 20_000)
    dirt, calls = records.attrs["dirt"], deduplicate(read_calls(records)).dropna(subset="lon")
    assert records.shape[1] == 6 and records.duplicated().sum() == dirt["duplicates"] > 0
    assert dirt["unusable positions"] / len(records) == pytest.approx(0.0357, abs=0.001)
    assert len(records) - len(calls) == dirt["duplicates"] + dirt["unusable positions"]
    assert (abs(calls["lat"] - 28.5) > 5).sum() == dirt["far outliers"] > 0


def test_latitude_skew_changes_sign_between_years():
    skews = [skew(read_calls(raw_year(year, 2000))["lat"]) for year in range(2011, 2018)]
    assert min(skews) < 0 < max(skews)


@pytest.mark.parametrize("call", [lambda: generate_year(2019, 10**9), lambda: generate_calls(days=0)])
def test_impossible_sizes_are_refused(call):
    with pytest.raises(ValueError, match=r"between 1 and|from 1 to"):
        call()
