import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix

from qlab.bench import tdos as bench
from qlab.tdos import evaluation
from qlab.tdos.evaluation import choose_baselines, split_periods
from qlab.tdos.history import generate_calls, generate_history
from qlab.tdos.region import las_palmas
from qlab.tdos.scenarios import SCENARIOS, make_scenario


@pytest.fixture(scope="module")
def years():
    return split_periods(generate_history(calls=2000))


@pytest.fixture(scope="module")
def verdicts(years):
    scenarios = {kind: make_scenario(kind, years["2019"], las_palmas()) for kind in SCENARIOS}
    return evaluation.evaluate(years, choose_baselines(years), scenarios, detectors=["quantum", "knn"])


def test_the_papers_years_are_the_default(years):
    assert list(years) == [str(year) for year in range(2011, 2022)]
    assert choose_baselines(years) == ["2018", "2019", "2021"]
    assert choose_baselines(years, [2012, "2012"]) == ["2012"]
    with pytest.raises(ValueError, match="no period 2030"):
        choose_baselines(years, [2030])


@pytest.mark.parametrize(
    ("start", "days", "labels"),
    [
        ("2015-12-10", 120, ["2015-12", "2016-01", "2016-02", "2016-03"]),
        ("2022-01-01", 31, ["2022-01-01", "2022-01-08", "2022-01-15", "2022-01-22"]),
        ("2022-01-01", 4, ["2022-01-01", "2022-01-02", "2022-01-03", "2022-01-04"]),
    ],
)
def test_shorter_logs_get_shorter_periods(start, days, labels):
    calls = generate_calls(start, days, 50)
    periods = split_periods(calls.sample(frac=1, random_state=0))
    assert list(periods) == labels
    assert len(periods[labels[1]]) == calls["time"].between(*pd.to_datetime(labels[1:3]), "left").sum()
    assert choose_baselines(periods) == [labels[0], labels[1], labels[3]]


def test_a_stray_date_makes_no_period_and_shifts_no_week():
    calls = generate_calls("2022-02-01", 28, 50)
    dirty = pd.concat([calls[:1].assign(time=pd.Timestamp("1970-01-01")), calls])
    assert list(split_periods(dirty)) == list(split_periods(calls))


def test_logs_that_are_too_short_say_so():
    with pytest.raises(ValueError, match="calls on 3 days"):
        split_periods(generate_calls(days=3, calls_per_day=50))
    periods = split_periods(generate_calls(days=28, calls_per_day=5))
    with pytest.raises(ValueError, match="at least 80 are needed"):
        evaluation.fitting_sizes(periods, choose_baselines(periods))


def test_sizes_shrink_to_fit():
    periods = {"a": range(1200), "b": range(50_000), "c": range(400)}
    assert evaluation.fitting_sizes(periods, ["a", "b"]) == evaluation.Sizes(600, 150)
    assert evaluation.fitting_sizes(periods, ["b"]) == evaluation.Sizes(2000, 400)


def test_the_protocol_has_the_papers_46_negatives_and_24_attacks(verdicts):
    rates = evaluation.error_rates(verdicts)
    assert (rates["FP"] + rates["TN"]).tolist() == [46, 46]
    assert (rates["TP"] + rates["FN"]).tolist() == [24, 24]
    assert not (verdicts["case"] == verdicts["baseline"]).any()
    assert not verdicts["case"][verdicts["baseline"] == "combined"].isin(["2018", "2019", "2021"]).any()
    assert (verdicts["z"][verdicts["case"] == "reference"] > 5).all()


def test_periods_in_several_zones_and_with_unplaced_calls_get_the_same_verdicts(years):
    plain = {name: years[name] for name in ("2018", "2019", "2020")}
    mixed = {
        name: pd.concat([calls, calls.assign(lon=np.nan)]).pipe(
            lambda both, zone=zone: both.assign(
                time=both["time"].dt.tz_localize("Asia/Tokyo").dt.tz_convert(zone)
            )
        )
        for (name, calls), zone in zip(plain.items(), ("Asia/Tokyo", "UTC", "America/Lima"), strict=True)
    }
    ours, theirs = (
        evaluation.evaluate(each, ["2018", "2019"], {}, detectors=["knn"]) for each in (mixed, plain)
    )
    pd.testing.assert_frame_equal(ours, theirs)
    mixed["2018"] = plain["2018"]  # its times have no zone, so the others' cannot be compared with them
    with pytest.raises(ValueError, match="timezone"):
        evaluation.evaluate(mixed, ["2018", "2019"], {}, detectors=["knn"])
    settled = evaluation.evaluate(mixed, ["2018", "2019"], {}, detectors=["knn"], timezone="Asia/Tokyo")
    pd.testing.assert_frame_equal(settled, theirs)


def test_counts_agree_with_scikit_learn(verdicts):
    rates = evaluation.error_rates(verdicts, ["detector", "baseline"], 1.0)
    for key, rows in verdicts.groupby(["detector", "baseline"]):
        expected = confusion_matrix(rows["group"] == "attack", rows["z"] > 1).ravel()
        np.testing.assert_array_equal(rates.loc[key][["TN", "FP", "FN", "TP"]], expected)
    curve = evaluation.threshold_sensitivity(verdicts, [0, 2, 1000]).loc["quantum"]
    assert curve["FPR"].is_monotonic_decreasing and curve["FNR"].iloc[-1] == 1


def test_tables_on_known_verdicts():
    group = ["attack"] * 6 + ["normal"] * 10 + ["benign"] * 2
    z = [9] * 6 + [3] * 3 + [2] * 7 + [10] * 2
    verdicts = pd.DataFrame({"detector": "quantum", "case": group, "group": group, "z": z})
    shown = evaluation.readable_rates(evaluation.error_rates(verdicts)).loc["quantum"]
    assert shown["FPR (bounds if independent)"] == "41.7% (19% to 68%)"
    assert shown["FNR (bounds if independent)"] == "0.0% (0% to 39%)"
    assert evaluation.separation(verdicts)["quantum"] == pytest.approx(10 / 12)


def test_the_benchmarks_agree_with_their_peers():
    assert [row["ratio"] > 0 for row in bench.benchmark("quick")] == [True] * 4
    assert len(bench.dataset_times(10, 20, repeats=1)) == 10
    table = bench.gram_scaling([50, 2000], repeats=1)
    assert table["matrix_mib"][:2].round(3).tolist() == [0.019, 30.518]  # the paper's Table 12
    large = table[table["N"] == 2000]
    assert (large["qknn_peak_mib"] < large["gram_peak_mib"] / 10).all()
