"""The budget, known events, excluded places, time zones and scikit-learn's conventions."""

import numpy as np
import pandas as pd
import pytest
from monitor.traffic import CENTRE, at, burst, during, mix, traffic
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import qlab

NOON = at(30, 12)


def test_a_changed_budget_equals_a_new_fit(live, history, week):
    live.false_alarms_per_week = 8
    pd.testing.assert_frame_equal(live.scan(week), qlab.Monitor(8).fit(history).scan(week))
    assert len(live.scan(week)) > len(live.set_params(false_alarms_per_week=1).scan(week))


@pytest.mark.parametrize("change", [{"kernel": "harmonic"}, {"watch": "volume"}, {"timezone": "UTC"}])
def test_other_changes_are_refused_until_a_new_fit(live, week, change):
    with pytest.raises(ValueError, match="Fit it again"):
        live.set_params(**change).scan(week)


def test_a_clone_is_unfitted(fitted, week):
    twin = clone(fitted)
    assert twin.get_params() == fitted.get_params()
    for use in (lambda: twin.scan(week), lambda: twin.update(week), lambda: twin.alerts, lambda: twin.counts):
        with pytest.raises(NotFittedError):
            use()


def test_a_known_event_is_quiet_and_an_attack_in_it_is_seen(live, week):
    logs = [log := mix(week, burst(NOON, 200, 360, seed=seed)) for seed in range(20)]
    assert len(during(live.scan(log), NOON, 360))
    live.events = [(str(NOON), at(30, 18))]
    assert sum(len(during(live.scan(each), NOON, 720)) for each in logs) <= 3
    for hour in (13.5, 15, 17):
        assert len(during(live.scan(mix(log, burst(at(30, hour), 40, seed=1))), at(30, hour))) == 1


def test_a_known_event_is_not_learnt_and_may_be_silent(fitted, history, week):
    monitor = qlab.Monitor(events=["2021-03-10", "2021-03-31"]).fit(mix(history, burst(at(9, 8), 900, 600)))
    assert at(9) not in monitor.surge_days
    closed = week[week["time"].dt.normalize() != at(30)]
    assert "feed" in fitted.scan(closed)["kind"].tolist()
    assert "feed" not in monitor.scan(closed)["kind"].tolist()


def test_an_excluded_place_raises_no_local_alert_and_hides_no_flood(live, week):
    def signals(calls, place):
        log = mix(week, burst(NOON, calls, 14, place, degrees=0.001))
        return [name.split()[0] for name in during(live.scan(log), NOON)["signal"]]

    assert signals(8, CENTRE) == ["local"]
    live.excluded_places = [(*CENTRE, 500)]
    assert (signals(8, CENTRE), signals(8, (10.1, 49.9)), signals(40, CENTRE)) == ([], ["local"], ["volume"])


def test_the_same_instants_in_another_zone_are_converted_or_refused(history, week):
    def in_zone(calls, zone):
        return calls.assign(time=calls["time"].dt.tz_localize("UTC").dt.tz_convert(zone))

    monitor, log = qlab.Monitor().fit(in_zone(history, "UTC")), mix(week, burst(NOON, 40))
    local = in_zone(log, "America/Chicago")
    pd.testing.assert_frame_equal(monitor.scan(local), monitor.scan(in_zone(log, "UTC")))
    with pytest.raises(ValueError, match="different clocks"):
        monitor.update(local.assign(time=local["time"].dt.tz_localize(None)))


def test_a_half_empty_clock_is_questioned(history):
    afternoon = pd.to_timedelta(12 * (history["time"].dt.hour > 12), unit="h")
    with pytest.raises(ValueError, match="12-hour clock"):
        qlab.Monitor().fit(history.assign(time=history["time"] - afternoon))
    with pytest.warns(UserWarning, match="only 9 hours"):
        qlab.Monitor().fit(history[history["time"].dt.hour.between(8, 16)])


@pytest.mark.filterwarnings("ignore:Half the clock")
def test_opening_hours_and_a_closed_day_are_learnt():
    calls = traffic(49, per_day=2000)
    calls = calls[calls["time"].dt.hour.between(8, 17) & (calls["time"].dt.day_of_week != 6)]
    monitor, later = qlab.Monitor().fit(calls[calls["time"] < at(21)]), calls[calls["time"] >= at(21)]
    assert len(monitor.scan(later)) <= 6
    assert len(during(monitor.scan(mix(later, burst(at(27, 12), 15))), at(27, 12))) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"false_alarms_per_week": 0}, "from 0.01 to 30"),
        ({"false_alarms_per_week": np.nan}, "from 0.01 to 30"),
        ({"false_alarms_per_week": "1"}, "from 0.01 to 30"),
        ({"kernel": "rbf"}, "Unknown kernel"),
        ({"watch": ["speed"]}, "watch must"),
        ({"timezone": "Madrid"}, "no time zone"),
        ({"events": ["4/7/2025"]}, "events must"),
        ({"events": ["2025-07-04 20:00", "2025-07-05 02:00"]}, "events must"),
        ({"events": [("2025-07-05", "2025-07-04")]}, "events must"),
        ({"excluded_places": (10, 50, 100)}, "excluded_places must"),
        ({"excluded_places": [(10, 95, 100)]}, "excluded_places must"),
    ],
)
def test_bad_settings_are_named(history, settings, message):
    with pytest.raises(ValueError, match=message):
        qlab.Monitor(**settings).fit(history)


def test_an_event_may_begin_at_five_times_the_usual_calls(live, week):
    live.events = [(NOON, at(30, 16))]
    logs = [mix(week, burst(NOON, 400, 240, seed=seed)) for seed in range(20)]
    assert sum(len(during(live.scan(log), NOON, 60)) for log in logs) <= 1
