import numpy as np
import pandas as pd
import pytest
from monitor.traffic import at, burst, during, mix

import qlab

NOON = at(30, 12)


def minutes(span):
    return span / pd.Timedelta(minutes=1)


@pytest.mark.parametrize(("calls", "length"), [(40, 15), (400, 15), (1500, 300), (40_000, 20)])
def test_a_flood_is_one_alert_with_its_times_and_counts(fitted, week, calls, length):
    log = mix(week, burst(NOON, calls, length))
    (alert,) = during(fitted.scan(log), NOON, length + 180).itertuples()
    assert minutes(alert.raised - NOON) < 6
    assert -3 < minutes(alert.ended - NOON) - length < 20
    assert alert.signal.startswith("volume")
    assert alert.signal in alert.signals
    since = alert.raised - pd.Timedelta(minutes=int(alert.signal.split()[1]))
    assert alert.total_observed == log["time"].between(since, alert.ended, inclusive="right").sum()
    assert alert.observed > 2 * alert.expected
    assert alert.total_expected == pytest.approx(minutes(alert.ended - since) * 0.41, rel=0.2)


@pytest.mark.parametrize("kernel", ["gaussian", "harmonic", "quantum"])
@pytest.mark.parametrize("degrees", [0, 0.002])
def test_a_cluster_too_small_for_volume_is_found_and_placed(history, week, kernel, degrees):
    log = mix(week, burst(NOON, 10, 14, place=(10.1, 49.9), degrees=degrees))
    (alert,) = during(qlab.Monitor(kernel=kernel).fit(history).scan(log), NOON).itertuples()
    assert alert.signal.startswith("local")
    assert (alert.lon, alert.lat) == pytest.approx((10.1, 49.9), abs=0.003)
    assert alert.spread_m < 400
    assert alert.observed >= 5
    assert alert.expected < 0.2


def test_short_calls_fire_without_any_extra_call(fitted, week):
    hit = week["time"].between(at(30, 15), at(30, 16))
    alerts = fitted.scan(week.assign(duration=week["duration"].mask(hit, 2)))
    assert during(alerts, at(30, 15), 60)["signal"].tolist() == ["short calls"]
    assert during(fitted.scan(week), at(30, 15), 60).empty


def test_a_slow_rise_fires_a_long_span(fitted, week):
    extra = burst(NOON, 45).assign(time=NOON + pd.to_timedelta(np.arange(45) * 160, unit="s"))
    assert "volume 120 min" in during(fitted.scan(mix(week, extra)), NOON, 125)["signals"].iloc[0]


def test_a_flood_cannot_hide_in_an_open_episode(fitted, week):
    cover = burst(NOON, 200, 300)
    assert during(fitted.scan(mix(week, cover)), at(30, 15)).empty
    assert len(during(fitted.scan(mix(week, cover, burst(at(30, 15), 100, seed=1))), at(30, 15))) == 1


def test_a_second_flood_an_hour_later_has_its_own_alert(fitted, week):
    alerts = fitted.scan(mix(week, burst(NOON, 60), burst(at(30, 13.25), 40, seed=1)))
    assert len(during(alerts, at(30, 13.25), 6)) == 1


def test_calls_without_a_position_count(fitted, week):
    alerts = fitted.scan(mix(week, burst(NOON, 40).assign(lon=np.nan, lat=np.nan)))
    assert len(during(alerts, NOON)) == 1
    assert alerts.attrs["counts"]["no position"] == 40


def test_an_unlocated_flood_has_no_position(history, week):
    log = mix(week, burst(NOON, 40).assign(lon=np.nan, lat=np.nan))
    for watch in ("volume", "unlocated"):
        alert = during(qlab.Monitor(watch=watch).fit(history).scan(log), NOON).iloc[0]
        assert alert[["lon", "lat", "spread_m"]].isna().all()


def test_a_break_between_exports_raises_nothing_and_is_no_part_of_the_rate(fitted, week):
    alerts = fitted.scan(mix(week[~week["time"].between(at(29), at(33))], burst(at(34), 40)))
    assert set(alerts["kind"]) == {"surge"}
    assert alerts.attrs["weeks"] == pytest.approx(3 / 7, rel=0.02)
    assert alerts.attrs["alerts_per_week"] == len(alerts) / alerts.attrs["weeks"]


@pytest.mark.parametrize(("kept", "signal", "hours"), [(0, "silent feed", 1), (0.2, "thin feed", 4)])
def test_lost_calls_raise_their_own_alert_and_teach_nothing(fitted, week, kept, signal, hours):
    lost = week["time"].between(NOON, at(31, 12)) & (np.random.default_rng(0).random(len(week)) >= kept)
    alerts = fitted.scan(week[~lost])
    (alert,) = alerts[alerts["kind"] == "feed"].itertuples()
    assert alert.signal == signal
    assert 0 < minutes(alert.raised - NOON) < 60 * hours
    assert -15 < minutes(alert.ended - at(31, 12)) < 60
    assert alert.total_observed < 0.4 * alert.total_expected
    assert len(alerts) <= len(fitted.scan(week)) + 2


@pytest.mark.parametrize("degrees", [0.002, 0.08])
def test_an_alerts_calls_are_those_that_it_counts(fitted, week, degrees):
    log = mix(week, burst(NOON, 25, 15, degrees=degrees), burst(at(32), 400))
    alerts = fitted.scan(log)
    assert [len(fitted.alert_calls(row, log)) for row in alerts.itertuples()] == alerts["observed"].tolist()
    large = during(alerts, at(32)).iloc[0]
    assert large.severity == "high"
    assert len(fitted.alert_calls(large, log, whole=True)) == large.total_observed


def test_six_hours_of_a_few_more_calls_are_found(fitted, week):
    logs = [mix(week, burst(at(30), 50, 360, seed=seed)) for seed in range(10)]
    found = [" ".join(during(fitted.scan(log), at(30), 365)["signals"]) for log in logs]
    assert all(found)
    assert any("volume 360 min" in signals for signals in found)


def test_only_the_past_is_used(fitted, week):
    log = mix(week, burst(NOON, 40), burst(at(33), 900, 600))
    alerts = fitted.scan(log)
    fixed = ["raised", "signal", "observed", "expected", "lon", "lat"]
    for raised in alerts["raised"]:
        early = fitted.scan(log[log["time"] <= raised])
        pd.testing.assert_frame_equal(early[fixed], alerts[alerts["raised"] <= raised][fixed])
        assert pd.isna(early["ended"].iloc[-1])


def test_strengths_pass_one_where_alerts_are_raised(fitted, week):
    log = mix(week, burst(NOON, 40))
    strongest = fitted.strengths(log).max(axis=1)[NOON:]
    assert strongest.index[strongest > 1][0] == during(fitted.scan(log), NOON)["raised"].iloc[0]


def test_order_and_spelling_of_a_log_do_not_matter(fitted, week):
    log = mix(week, burst(NOON, 40)).drop_duplicates("time")
    kept = log.copy()
    for other in (
        log.sample(frac=1, random_state=0),
        log.assign(time=log["time"].astype("datetime64[ns]")),
        log.assign(time=log["time"].astype(str)),
        log.assign(duration=pd.to_timedelta(log["duration"], unit="s")),
    ):
        pd.testing.assert_frame_equal(fitted.scan(other), fitted.scan(log))
    pd.testing.assert_frame_equal(log, kept)


def test_no_calls_give_an_empty_table_of_the_same_shape(fitted, week):
    assert fitted.scan(week[:0]).dtypes.equals(fitted.scan(mix(week, burst(NOON, 40))).dtypes)
    assert fitted.scan(pd.DataFrame()).empty


def test_bad_input_is_named(fitted, week):
    for calls, message in [
        (week.drop(columns="lat"), "time, lon and lat"),
        (week.assign(time=1.0), "must hold timestamps"),
        (week.assign(lon="east"), "'lon' must hold numbers"),
        (week.assign(time=week["time"].dt.tz_localize("UTC")), "time zone"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted.scan(calls)
    with pytest.raises(ValueError, match="not fitted"):
        qlab.Monitor().scan(week)
