import numpy as np
import pandas as pd
import pytest
from monitor.traffic import at, burst, traffic
from scipy.stats import nbinom

import qlab
from qlab.datasets import load_calls
from qlab.monitor import Attack, caught, rival, split, trial
from qlab.monitor.trials import _cusum
from qlab.tdos.region import to_metres

START = np.array([at(29)], "datetime64[us]")


def test_an_attack_is_caught_from_its_start_to_five_minutes_after_its_end(week):
    def alarm(minutes):
        return lambda extra: starts[-1] + np.timedelta64(minutes, "m")

    attack, starts = Attack.flood(week, 5, 15), []
    watched = Attack(15, lambda begin, rng: (starts.append(begin), attack.make(begin, rng))[1])
    delays = trial({str(minutes): alarm(minutes) for minutes in (-1, 0, 20, 21)}, week, watched, 60)
    table = caught(delays)
    assert table["caught"].tolist() == [0, 1, 1, 0]
    assert table.loc["20", ["trials", "low", "median_delay_min"]].tolist() == pytest.approx(
        [60, 0.9398, 20], abs=1e-4
    )
    assert delays.index.hour.nunique() > 18


def test_floods_copy_real_places_or_gather_round_one(week):
    rng = np.random.default_rng(0)
    spread = Attack.flood(week, 500, 15).make(START, rng)
    assert spread["lon"].isin(week["lon"]).all()
    assert spread["time"].between(at(29), at(29, 0.25)).all()
    local = Attack.flood(week, 500, 15, metres=250).make(START, rng)
    assert to_metres(local["lon"], local["lat"], (10, 50)).std(axis=0) == pytest.approx([250, 250], rel=0.1)


@pytest.mark.parametrize(("shape", "first_half", "minutes_used"), [("ramp", 0.25, 115), ("pulses", 0.5, 30)])
def test_shapes(week, shape, first_half, minutes_used):
    time = Attack.flood(week, 4000, 120, shape=shape).make(START, np.random.default_rng(0))["time"]
    assert (time < at(29, 1)).mean() == pytest.approx(first_half, abs=0.03)
    assert time.dt.floor("min").nunique() == pytest.approx(minutes_used, abs=5)


@pytest.mark.parametrize(("calls", "share"), [(60, 1), (1, 0)])
def test_a_frame_of_your_own_calls_is_an_attack(fitted, week, calls, share):
    mine = burst(pd.Timestamp("2010-01-01"), calls)[["time"]]
    assert trial({"monitor": fitted}, week, mine, 10)["monitor"].notna().mean() == share


@pytest.mark.parametrize("alerts", [0, 3, 10])
def test_rivals_get_the_same_number_of_alerts(history, week, alerts):
    detector = qlab.QKNN("harmonic", dictionary_size=200).fit(history)
    assert len(rival(detector, history, week, alerts)(week[:0])) == alerts
    for name in ("count", "cusum"):  # whole counts come in steps
        assert alerts / 3 <= len(rival(name, history, week, alerts)(week[:0])) <= alerts


def test_the_cusum_adds_scipys_likelihood_ratios(history, week):
    steps = qlab.Monitor(watch="volume").fit(history).timeline(week, 5)
    seen, mean, size = steps["observed"], steps["expected"], 1e4  # Poisson traffic has a very large size
    ratios = nbinom.logpmf(seen, size, size / (size + 2 * mean)) - nbinom.logpmf(
        seen, size, size / (size + mean)
    )
    sums = np.cumsum(ratios)
    wanted = sums - np.minimum(np.minimum.accumulate(sums), 0)
    np.testing.assert_allclose(_cusum(history, week)(pd.Series(1, week["time"])), wanted, atol=0.3)


def test_the_papers_score_misses_the_flood_that_counts_see(history, fitted, week):
    detectors = {
        "qknn": rival(qlab.QKNN(dictionary_size=200).fit(history), history, week, 1),
        "count": rival("count", history, week, 1),
        "monitor": fitted,
    }
    shares = caught(trial(detectors, week, Attack.flood(week, 40, 15), 30))["caught"]
    assert shares["qknn"] < 0.5 < 0.95 < min(shares["count"], shares["monitor"])
    assert trial(detectors, week, Attack.scenario("concentrated", history), 5)["monitor"].notna().all()


def test_mistakes_are_named(fitted, history, week):
    for mistake, message in [
        (lambda: trial({"monitor": fitted}, traffic(2, 28), Attack.flood(week, 5, 15)), "3 days"),
        (lambda: trial({"monitor": fitted}, week, week[:0]), "one call"),
        (lambda: Attack.flood(week, 5, 15, shape="pulse"), "'pulses'"),
        (lambda: rival("ewma", history, week, 1), "Unknown rival"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()


def test_montgomery_targets(public_data):
    history, later = split(load_calls("montgomery"), 0.65)
    monitor = qlab.Monitor().fit(history)
    assert monitor.scan(later).attrs["alerts_per_week"] <= 1.5
    cases = {(40, 15): 0.97, (16, 15): 0.85, (8, 15, 250): 0.8, (32, 120): 0.5}
    for case, target in cases.items():
        delays = trial({"monitor": monitor}, later, Attack.flood(later, *case), 600)["monitor"]
        assert delays.notna().mean() >= target
        assert case != (40, 15) or delays.median() <= 3
