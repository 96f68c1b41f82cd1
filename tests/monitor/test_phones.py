"""Phone records: numbers, trunks and abandoned calls, at 130 calls an hour and without positions."""

import copy
import os

import numpy as np
import pandas as pd
import pytest
from monitor.traffic import at, burst, during, mix, traffic

import qlab

NOON, ATTACKER, ALARM_COMPANY = at(15, 12), "+12105550142", "+12107770000"


def records(days, first_day=0):
    calls = traffic(days, first_day, per_day=3120).drop(columns=["lon", "lat"])
    rng = np.random.default_rng(first_day)
    calls["number"] = [f"+1{number}" for number in rng.integers(2 * 10**9, 10**10, len(calls))]
    calls.loc[rng.random(len(calls)) < 0.2, "number"] = "unknown"
    calls["trunk"] = rng.choice([f"T{line}" for line in range(12)], len(calls))
    calls["abandoned"] = rng.random(len(calls)) < 0.05
    daily_tests = [extra(at(day, rng.uniform(0, 23)), 20, number=ALARM_COMPANY) for day in range(days)]
    return mix(
        calls, *(each.assign(time=each["time"] + pd.Timedelta(days=first_day)) for each in daily_tests)
    )


def extra(start, calls, minutes=30, **columns):
    usual = {"number": "unknown", "trunk": [f"T{row % 12}" for row in range(calls)], "abandoned": False}
    return burst(start, calls, minutes)[["time", "duration"]].assign(**usual | columns)


@pytest.fixture(scope="module")
def phones():
    return qlab.Monitor().fit(records(14))


@pytest.fixture(scope="module")
def days():
    return records(3, 14)


def test_twenty_redials_alert_within_ten_calls(phones, days):
    log = mix(days, extra(NOON, 20, number=ATTACKER))
    (alert,) = during(phones.scan(log), NOON, 120).itertuples()
    assert (alert.signal, alert.source) == ("number 30 min", "…0142")
    assert alert.observed <= 10
    assert phones.alert_calls(alert, log)["number"].tolist() == ["…0142"] * alert.observed
    assert len(phones.alert_calls(alert, log, whole=True)) == 20


def test_a_regular_caller_and_unknown_numbers_raise_no_number_alert(phones, days):
    alerts = phones.scan(mix(days, extra(NOON, 20, number="unknown")))
    assert not alerts["signals"].str.contains("number|prefix").any()


@pytest.mark.parametrize(
    ("calls", "minutes", "columns", "signal", "source"),
    [
        (20, 30, {"number": [f"+1210555{line:04}" for line in range(20)]}, "prefix 30 min", "…0555xxxx"),
        (20, 600, {"number": ATTACKER}, "number 720 min", "…0142"),
        (22, 10, {"trunk": "T3"}, "trunk 15 min", "T3"),
        (20, 10, {"abandoned": True}, "abandoned 15 min", ""),
    ],
)
def test_each_subset_has_its_signal(phones, days, calls, minutes, columns, signal, source):
    log = mix(days, extra(NOON, calls, minutes, **columns))
    alert = during(phones.scan(log), NOON, minutes).iloc[0]
    assert (alert.signal, alert.source) == (signal, source)
    assert len(phones.alert_calls(alert, log)) == alert.observed


def test_a_second_number_cannot_hide_behind_the_first(phones, days):
    log = mix(days, extra(NOON, 120, 180, number=ATTACKER), extra(at(15, 14), 20, number="+13335550199"))
    assert during(phones.scan(log), NOON, 180)["source"].tolist() == ["…0142", "…0199"]


def test_a_saved_monitor_holds_no_number_and_remembers_them_all(phones, days, tmp_path):
    log, path = mix(days, extra(NOON, 20, number=ATTACKER)), tmp_path / "monitor.json"
    monitor = copy.deepcopy(phones).set_params(show_numbers=True)
    cut = log.index[log["number"] == ATTACKER][[3, 15]]
    for part, sources in [(log[: cut[0]], []), (log[cut[0] : cut[1]], [ATTACKER]), (log[cut[1] :], [])]:
        assert during(monitor.update(part), NOON)["source"].tolist() == sources
        monitor.save(path)
        stored, key = path.read_text(), (tmp_path / "monitor.json.key").read_text()
        assert not any(secret in stored for secret in (ATTACKER[-9:], ALARM_COMPANY[-9:], key))
        monitor = qlab.Monitor.load(path)
    pd.testing.assert_frame_equal(monitor.alerts, phones.scan(log))
    if os.name != "nt":
        assert (tmp_path / "monitor.json.key").stat().st_mode & 0o077 == 0


def test_without_its_key_a_monitor_spares_regular_callers_and_sees_a_flood(phones, days, tmp_path):
    phones.save(tmp_path / "monitor.json")
    (tmp_path / "monitor.json.key").unlink()
    with pytest.warns(UserWarning, match="key is missing"):
        monitor = qlab.Monitor.load(tmp_path / "monitor.json")
    assert not monitor.scan(days)["signals"].str.contains("number|prefix").any()
    flood = during(monitor.scan(mix(days, extra(NOON, 100, number=ATTACKER))), NOON)
    assert "number 30 min" in flood["signals"].iloc[0]


def test_hashes_differ_between_monitors_and_serve_for_relearning(phones, days):
    history = records(14)
    kept, other = phones._feed(history), qlab.Monitor().fit(history)._feed(history)
    assert not np.isin(other.number, kept.number[kept.number != 0]).any()
    pd.testing.assert_frame_equal(copy.deepcopy(phones).relearn(kept).scan(days), phones.scan(days))
