import numpy as np
import pandas as pd
import pytest
from monitor.traffic import at

import qlab
from qlab.datasets import load_calls
from qlab.monitor.rivals import count_alarm, score_alarm
from qlab.monitor.trials import (
    delays,
    flood,
    monitor_alarm,
    scenario,
    split,
    summary,
    weekly_rate,
    weeks,
)
from qlab.tdos.geo import to_metres


def test_an_attack_is_caught_from_its_start_to_five_minutes_after_its_end(week):
    def alarm(minutes):
        def raised(extra):
            return starts[-1] + np.timedelta64(minutes, "m")

        return raised

    attack, starts = flood(week, 5, 15), []
    watched = type(attack)(15, lambda begin, rng: (starts.append(begin), attack.make(begin, rng))[1])
    waited = delays({str(minutes): alarm(minutes) for minutes in (-1, 0, 20, 21)}, week, watched, 60)
    table = summary(waited)
    assert table["caught"].tolist() == [0, 1, 1, 0]
    assert table.loc["20", ["trials", "low", "median_delay_min"]].tolist() == pytest.approx(
        [60, 0.9398, 20], abs=1e-4
    )
    assert waited.index.hour.nunique() > 18


def test_floods_copy_real_places_or_gather_round_one(week):
    starts, rng = np.array([at(29)], "datetime64[us]"), np.random.default_rng(0)
    spread = flood(week, 500, 15).make(starts, rng)
    assert spread["lon"].isin(week["lon"]).all()
    assert spread["time"].between(at(29), at(29, 0.25)).all()
    local = flood(week, 500, 15, metres=250).make(starts, rng)
    assert to_metres(local["lon"], local["lat"], (10, 50)).std(axis=0) == pytest.approx([250, 250], rel=0.1)


@pytest.mark.parametrize("alerts", [0, 3, 10])
def test_rivals_get_the_same_number_of_alerts(history, week, alerts):
    detector = qlab.QKNN("harmonic", dictionary_size=200).fit(history)
    assert len(score_alarm(detector, week, alerts)(week[:0])) == alerts
    assert len(count_alarm(week, alerts)(week[:0])) <= alerts  # whole counts come in steps


def test_the_papers_score_misses_the_flood_that_counts_see(history, fitted, week):
    alarms = {
        "qknn": score_alarm(qlab.QKNN(dictionary_size=200).fit(history), week, 1),
        "count": count_alarm(week, 1),
        "monitor": monitor_alarm(fitted, week),
    }
    caught = summary(delays(alarms, week, flood(week, 40, 15), 30))["caught"]
    assert caught["qknn"] < 0.5 < 0.95 < min(caught["count"], caught["monitor"])
    assert delays(alarms, week, scenario("concentrated", history), 5)["monitor"].notna().all()


def test_gaps_are_no_part_of_the_rate(week):
    broken = pd.concat([week, week.assign(time=week["time"] + pd.Timedelta(days=700))])
    rate, low, high = weekly_rate(4, weeks(broken))
    assert low < rate == pytest.approx(2, rel=0.03)
    assert high > rate


def test_montgomery_targets(public_data):
    history, later = split(load_calls("montgomery"), 0.65)
    monitor = qlab.Monitor().fit(history)
    assert len(monitor.scan(later)) <= 2 * weeks(later)
    cases = {(40, 15): 0.97, (16, 15): 0.85, (8, 15, 250): 0.8, (32, 120): 0.4}
    for case, target in cases.items():
        waited = delays({"monitor": monitor_alarm(monitor, later)}, later, flood(later, *case), 1000)[
            "monitor"
        ]
        assert waited.notna().mean() >= target
        assert case != (40, 15) or waited.median() <= 3
