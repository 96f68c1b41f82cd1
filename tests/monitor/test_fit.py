import numpy as np
import pandas as pd
import pytest
from monitor.traffic import at, burst, during, hourly_rate, mix, traffic
from scipy.stats import nbinom, poisson

import qlab
from qlab.monitor.windows import REACH, _half_widths, log_likelihood_ratio, stencil


def thresholds(monitor):
    return monitor.signals["threshold"].drop("local 360 min").to_numpy()


def test_expected_calls_follow_the_true_rate(fitted, week):
    expected = fitted.timeline(week, 60)["expected"]
    error = expected / hourly_rate(expected.index.hour + 0.5) - 1
    assert error.abs().mean() < 0.07  # plain means by hour and weekday would be off by 0.11


def test_weekends_get_their_own_rate():
    calls = traffic(63)
    calls = calls[(calls["time"].dt.day_of_week < 5) | (np.arange(len(calls)) % 3 > 0)]
    monitor = qlab.Monitor().fit(calls[calls["time"] < at(56)])
    daily = monitor.timeline(calls[calls["time"] >= at(56)], 1440)["expected"]
    np.testing.assert_allclose(daily, [400] * 5 + [267] * 2, rtol=0.07)


@pytest.mark.parametrize(("budget", "per_day"), [(1, 400), (5, 400), (1, 800), (0.25, 150)])
def test_steady_traffic_alerts_at_the_chosen_rate(budget, per_day):
    weeks, fits = 12, 5  # one fit is off by about 15%, so several share the interval
    alerts = sum(
        len(
            qlab.Monitor(budget)
            .fit(traffic(84, 0, per_day, seed))
            .scan(traffic(7 * weeks, 84, per_day, seed))
        )
        for seed in range(fits)
    )
    low, high = poisson.interval(0.99, np.array([0.75, 1]) * budget * weeks * fits)  # some room is left
    assert low[0] <= alerts <= high[1]


def test_overdispersion_is_learnt_and_keeps_the_rate(fitted):
    def in_pairs(calls):
        return mix(calls, calls[::3].assign(time=calls["time"][::3] + pd.Timedelta(seconds=5)))[["time"]]

    monitor = qlab.Monitor().fit(in_pairs(traffic(56)))
    assert fitted.signals.loc["volume 15 min", "dispersion"] < 1.1
    assert monitor.signals.loc["volume 15 min", "dispersion"] == pytest.approx(4 / 3, abs=0.1)
    assert len(monitor.scan(in_pairs(traffic(140, 56)))) <= 32


def dirty_histories(history):
    storms = [burst(at(day, 9), 500, 480, seed=day) for day in (3, 11, 12, 22)]
    point = history.index % 10 == 0
    return {
        "storms": mix(history, *storms),
        "floods": mix(history, *(burst(at(day, day), 80, seed=day) for day in (2, 9, 16, 20))),
        "gaps": history[
            ~history["time"].between(at(5, 7), at(8, 3)) & ~history["time"].between(at(15), at(15, 14))
        ],
        "one point": history.assign(
            lon=history["lon"].mask(point, 10.01), lat=history["lat"].mask(point, 50.01)
        ),
        "far points": history.assign(lon=history["lon"].mask(history.index % 500 == 0, -170)),
        "stray dates": mix(
            history, burst(pd.Timestamp("1970-01-01"), 1), burst(pd.Timestamp("2099-01-01"), 1)
        ),
    }


@pytest.mark.parametrize("dirt", ["storms", "floods", "gaps", "one point", "far points", "stray dates"])
def test_dirt_in_history_does_not_blunt_it(dirt, history, fitted, week):
    monitor = qlab.Monitor().fit(dirty_histories(history)[dirt])
    np.testing.assert_allclose(thresholds(monitor), thresholds(fitted), atol=1)
    assert monitor.timeline(week)["expected"].sum() == pytest.approx(len(week), rel=0.05)
    starts = [at(28 + day, 3 * day + 2) for day in range(7)]
    alerts = monitor.scan(mix(week, *(burst(start, 20, seed=start.day) for start in starts)))
    assert all(len(during(alerts, start)) for start in starts)
    assert len(alerts) <= 7 + 3


def test_storm_days_are_named(history):
    found = qlab.Monitor().fit(dirty_histories(history)["storms"]).surge_days
    assert {at(3), at(11), at(12), at(22)} <= set(found)
    assert len(found) <= 6


def test_growth_becomes_normal_with_one_alert_at_most():
    monitor = qlab.Monitor().fit(traffic(28, per_day=3000))
    at_once, next_year = traffic(7, 28, per_day=3600), traffic(7, 392, per_day=3600)
    for grown in (at_once, next_year):
        assert len(monitor.scan(grown)) <= 3  # a week's budget comes on top
        assert monitor.timeline(grown, 1440)["expected"].iloc[-1] == pytest.approx(3600, rel=0.05)


@pytest.mark.parametrize("factor", [1.6, 3])
def test_an_attack_under_way_never_becomes_normal(live, history, factor):
    attacked = traffic(21, 28, per_day=400 * factor)
    live.update(attacked)
    assert not (live.alerts["ended"] < at(47)).iloc[-1]  # it still alerts in its last days
    assert live.timeline(attacked, 1440)["expected"].max() < 440
    live.relearn(mix(history, attacked))
    assert live.timeline(attacked, 1440)["expected"].max() < 440
    after = live.update(mix(traffic(3, 49), burst(at(50, 12), 25)))
    assert len(during(after, at(50, 12))) == 1


def test_a_lasting_rise_in_the_history_is_normal(history):
    monitor = qlab.Monitor().fit(mix(history, traffic(14, 28, per_day=800)))
    assert monitor.timeline(traffic(7, 42, per_day=800))["expected"].sum() == pytest.approx(5600, rel=0.05)


def test_the_repeated_hour_of_autumn_raises_nothing():
    calls = traffic(17, 228, per_day=3000)[["time"]]  # the clocks go back on 31 October, day 244
    aware = calls.assign(time=calls["time"].dt.tz_localize("+01:00").dt.tz_convert("Europe/Madrid"))
    naive = aware.assign(time=aware["time"].dt.tz_localize(None))
    past = calls["time"] < at(242)

    def that_night(monitor, log):
        return len(during(monitor.fit(log[past]).scan(log[~past]), at(244, 2), 60))

    assert that_night(qlab.Monitor(timezone="Asia/Tokyo"), naive) == 1  # whose clocks never change
    assert that_night(qlab.Monitor(), naive) == 0
    assert that_night(qlab.Monitor(timezone="Europe/Madrid"), naive) == 0
    assert that_night(qlab.Monitor(), aware) == 0


@pytest.mark.parametrize(
    "short",
    [traffic(3), traffic(1)[:0], traffic(1)[:1], traffic(14, per_day=10), mix(traffic(2), traffic(2, 30))],
    ids=["three days", "no call", "one call", "few calls", "mostly a gap"],
)
def test_too_little_history_says_how_much_is_needed(short):
    with pytest.raises(ValueError, match="at least 7 days and 200 calls"):
        qlab.Monitor().fit(short)


def test_dates_without_times_are_refused(history):
    with pytest.raises(ValueError, match="not only dates"):
        qlab.Monitor().fit(history.assign(time=history["time"].dt.normalize()))


@pytest.mark.parametrize("step", ["min", "5min", "h"])
def test_coarse_time_stamps_are_no_bursts(step):
    calls = traffic(84)
    calls["time"] = calls["time"].dt.floor(step)
    monitor = qlab.Monitor().fit(calls[calls["time"] < at(28)])
    assert len(monitor.scan(calls[calls["time"] >= at(28)])) <= 16


@pytest.mark.parametrize(("days", "per_day"), [(7, 400), (14, 20)])
def test_the_least_history_works(days, per_day):
    monitor = qlab.Monitor().fit(traffic(days, per_day=per_day))
    alerts = monitor.scan(mix(traffic(14, days, per_day), burst(at(days + 3, 12), 40)))
    assert len(during(alerts, at(days + 3, 12))) == 1
    assert len(alerts) <= 7


def test_signals_follow_the_columns(history):
    def kinds(calls):
        return {name.split()[0] for name in qlab.Monitor().fit(calls).signals.index} - {"thin"}

    assert kinds(history) == {"volume", "local", "short", "unlocated", "lines", "held"}
    assert kinds(history.assign(duration=0)) == {"volume", "local", "unlocated"}
    assert kinds(history[["time"]]) == {"volume"}
    with pytest.raises(ValueError, match="too few positions"):
        qlab.Monitor(watch="local").fit(history[["time"]])


def test_the_score_is_scipys_likelihood_ratio():
    count, mean = np.array([9.0, 30, 70, 2]), np.array([1.0, 8, 40, 5])
    size = mean / (0.3 + 0.02 * mean)
    ratio = nbinom.logpmf(count, size, size / (size + count)) - nbinom.logpmf(
        count, size, size / (size + mean)
    )
    np.testing.assert_allclose(
        log_likelihood_ratio(count, mean, 0.3 + 0.02 * mean, 0.0), np.where(count > mean, ratio, 0)
    )
    for floor in ratio[:3]:
        assert (log_likelihood_ratio(count, mean, 0.3 + 0.02 * mean, floor - 1e-9)[:3] > 0)[
            ratio[:3] >= floor
        ].all()


def test_the_quantum_affinity_is_qiskits_fidelity():
    from qiskit.circuit.library import pauli_feature_map
    from qiskit.quantum_info import Statevector, state_fidelity

    circuit = pauli_feature_map(3, reps=3, paulis=["Z", "ZZ"])
    offset = _half_widths("quantum") * [1 / 2, -2 / 2, -6 / 30]
    states = (Statevector(circuit.assign_parameters(np.pi + step)) for step in (np.zeros(3), offset))
    assert stencil("quantum")[6, REACH + 1, REACH - 2] == pytest.approx(state_fidelity(*states))


@pytest.mark.parametrize("per_day", [400, 3000])
def test_growth_just_after_the_history_keeps_the_budget_and_a_doubling_is_seen(per_day):
    monitor = qlab.Monitor().fit(traffic(28, per_day=per_day))
    assert sum(len(monitor.scan(traffic(1, 28, 1.2 * per_day, seed))) for seed in range(28)) <= 6
    doubled = monitor.scan(traffic(5, 28, 2 * per_day))
    assert doubled["raised"].iloc[0] < at(28, 8)
    assert pd.isna(doubled["ended"].iloc[-1])


@pytest.mark.parametrize("per_day", [400, 3000])
@pytest.mark.parametrize(
    ("ends", "resumptions"), [(0, [-0.05, 2400.95, -96.05]), (12.1, [12.1, 12.9, 14.95])]
)
def test_a_part_of_an_hour_is_no_fall_in_the_level(per_day, ends, resumptions):
    past = traffic(22, per_day=per_day)
    monitor = qlab.Monitor().fit(past[past["time"] < at(21, ends)])
    for resumes in resumptions:
        future = traffic(3, 21 + int(resumes // 24), per_day, seed=1)
        steps = monitor.timeline(future[future["time"] >= at(21, resumes)], 60)
        assert steps["expected"].iloc[1:25].sum() == pytest.approx(per_day, rel=0.1)
