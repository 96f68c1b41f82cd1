import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from monitor.traffic import at, burst, during, mix, raised, traffic

import qlab

FIXED = ["raised", "signal", "observed", "expected", "lon", "lat", "spread_m"]
NOON = at(28, 12)


def eventful(seed, days=10, step="s"):
    rng = np.random.default_rng(seed)
    parts = [traffic(days, 28, seed=seed)]
    for number in range(8):
        start = at(28, rng.uniform(0, 24 * days if number < 4 else 8))
        shape = rng.choice([12, 40, 200]), rng.choice([1, 15, 200])
        parts.append(burst(start, *shape, degrees=rng.choice([0, 0.002, 0.08]), seed=number))
    log = mix(*parts)
    log.loc[rng.random(len(log)) < 0.05, ["lon", "lat"]] = np.nan
    log.loc[rng.random(len(log)) < 0.05, "duration"] = np.nan
    log.loc[log.index[log["time"] > at(29, 2)][:8], "duration"] = 5400  # held lines
    log = log[~log["time"].between(at(32, 9), at(32, 15)) | (rng.random(len(log)) < 0.3)]
    log = log[~log["time"].between(at(30, 3), at(30, 20))]
    return log.assign(time=log["time"].dt.floor(step))


def feed(monitor, log, size):
    return pd.concat(
        [monitor.update(log[at : at + size]) for at in range(0, len(log), size)], ignore_index=True
    )


@settings(max_examples=8, phases=[Phase.generate])
@given(st.integers(0, 10**6), st.sampled_from(["s", "min", "5min"]), st.lists(st.floats(0, 1), max_size=25))
def test_any_cuts_and_a_restart_give_the_alerts_of_scan(fitted, tmp_path_factory, seed, step, cuts):
    log = eventful(seed, step=step)
    whole = fitted.scan(log)
    rng = np.random.default_rng(seed)
    hot = np.searchsorted(log["time"], rng.choice(whole["raised"], 2))  # cut at and inside episodes too
    edges = sorted([0, *(int(cut * len(log)) for cut in cuts), *hot, *(hot + 1), *(hot + 9), len(log)])
    monitor, events = copy.deepcopy(fitted), []
    for start, stop in pairwise(edges):
        events.append(monitor.update(log[start:stop]))
        if stop == hot[0] + 1:
            path = tmp_path_factory.mktemp("state") / "monitor.json"
            monitor.save(path)
            monitor = qlab.Monitor.load(path)
    pd.testing.assert_frame_equal(raised(pd.concat(events))[FIXED], whole[FIXED], check_exact=True)
    pd.testing.assert_frame_equal(monitor.alerts, whole, check_exact=True)
    assert monitor.counts == whole.attrs["counts"]


def test_one_row_at_a_time_raises_each_alert_at_its_own_call(live):
    log = eventful(1, days=1)[:400]
    for row in range(len(log)):
        assert (live.update(log[row : row + 1])["at"] == log["time"].iloc[row]).all()
    assert len(live.alerts) >= 2
    pd.testing.assert_frame_equal(live.alerts, live.scan(log), check_exact=True)


def test_scan_leaves_the_live_feed_alone(live, week):
    live.scan(week)
    assert live.counts["calls"] == 0


def test_a_flood_whose_rows_all_come_late_is_raised(live, week):
    flood = burst(NOON, 40)
    before, after = (week[(week["time"] < at(28, 13)) == side] for side in (True, False))
    live.update(before)
    assert len(during(live.update(flood), NOON)) == 1
    live.update(after)
    assert live.counts["late"] == 40
    pd.testing.assert_frame_equal(live.alerts, live.scan(mix(week, flood)))


def test_a_jumbled_feed_gives_the_same_episodes(live, week):
    log = mix(week[100:300], burst(NOON, 60))
    arrival = log["time"] + pd.to_timedelta(np.random.default_rng(0).exponential(90, len(log)), unit="s")
    feed(live, log.iloc[np.argsort(arrival)], 3)
    assert live.counts["late"] > 30
    assert live.counts["calls"] == len(log)
    (alert,), (ordered,) = (during(each, NOON, 200).itertuples() for each in (live.alerts, live.scan(log)))
    assert abs(alert.raised - ordered.raised) < pd.Timedelta(minutes=3)
    assert alert.total_observed == pytest.approx(ordered.total_observed, abs=3)


def test_rows_that_cannot_be_used_are_counted(live, week):
    live.update(week[400:800])
    with pytest.warns(UserWarning, match="50 rows came over 3 hours late"):
        assert live.update(week[:50]).empty
    live.update(week[800:805].assign(time=pd.NaT))
    assert {name: count for name, count in live.counts.items() if count} == {
        "calls": 400,
        "too late": 50,
        "no time": 5,
    }


def test_overlapping_polls_count_each_call_once(live, week):
    log = mix(week[:600], burst(NOON, 40))
    for start in range(0, len(log), 8):
        live.update(log[max(start - 10, 0) : start + 8])
    assert live.counts["calls"] == len(log)
    assert live.counts["sent again"] > len(log)
    pd.testing.assert_frame_equal(live.alerts, live.scan(log))


def poll(monitor, log, **options):
    """Every 5 minutes, ask for the rows with `time >= last_seen`."""
    last_seen = log["time"].iloc[0]
    for now in pd.date_range(last_seen, log["time"].iloc[-1] + pd.Timedelta("5min"), freq="5min"):
        batch = log[log["time"].between(last_seen, now)]
        monitor.update(batch, **options)
        last_seen = batch["time"].max()


def hang_up(monitor, log, **options):
    """Each row once, when its call is over."""
    ends = log["time"] + pd.to_timedelta(np.random.default_rng(0).uniform(0, 120, len(log)), unit="s")
    for _, batch in log.groupby(ends.dt.floor("20s").where(ends >= NOON, ends.dt.floor("h"))):
        monitor.update(batch, **options)


def equal_rows(week):
    flood = pd.DataFrame({"time": [NOON] * 100, "lon": 10.0, "lat": 50.0})
    return mix(week.loc[week["time"].between(at(28, 8), at(28, 14)), ["time", "lon", "lat"]], flood)


@pytest.mark.parametrize("send", [poll, hang_up])
def test_polls_and_equal_rows_give_the_alerts_of_scan(live, week, send):
    send(live, log := equal_rows(week))
    assert live.counts["calls"] == len(log)
    pd.testing.assert_frame_equal(live.alerts, live.scan(log))


def test_a_feed_may_start_polling_later(live, week):
    feed(live, week[:200], 50)
    poll(live, week[199:240])
    assert live.counts["calls"] == 240


@pytest.mark.parametrize("send", [poll, hang_up])
def test_rows_that_cannot_tell_are_a_question_at_the_first_update(history, week, send):
    def in_minutes(calls):
        return calls[["time", "lon", "lat"]].assign(time=calls["time"].dt.floor("min"))

    fitted, log = qlab.Monitor().fit(in_minutes(history)), in_minutes(equal_rows(week))
    with pytest.raises(ValueError, match="overlap=True or overlap=False"):
        fitted.update(log[:1])
    for rows, options in [(log, {"overlap": send is poll}), (log.assign(id=log.index.astype(str)), {})]:
        send(monitor := copy.deepcopy(fitted), rows, **options)
        assert monitor.counts["calls"] == len(log)
        pd.testing.assert_frame_equal(monitor.alerts, fitted.scan(log))


def test_a_silent_feed_alerts_once_without_a_row(live, week):
    before, after = week[week["time"] < NOON], week[week["time"] > at(28, 16)]
    live.update(before)
    events = [live.update(week[:0], now=at(28, hour))["event"].tolist() for hour in (12.2, 13, 13.1, 15)]
    assert events == [[], ["raised"], [], ["escalated"]]
    assert live.counts["calls"] == len(before)
    assert "feed" not in raised(live.update(after))["kind"].tolist()
    pd.testing.assert_frame_equal(live.alerts, live.scan(mix(before, after)))


def test_threads_lose_no_call_and_raise_each_alert_once(live, week):
    log = mix(week[week["time"].between(at(28, 11), at(28, 13))], burst(NOON, 300))
    with ThreadPoolExecutor(8) as pool:
        rows = raised(pd.concat(pool.map(live.update, [log[row : row + 4] for row in range(0, len(log), 4)])))
    assert live.counts["calls"] == len(log)
    assert len(during(rows[rows["kind"] == "surge"], NOON)) == 1
    assert sorted(rows["raised"]) == live.alerts["raised"].tolist()


def test_relearning_keeps_the_feed_and_its_open_alert(live, history, week):
    log = mix(week, burst(at(34, 12), 200, 60))
    before, after = (log[(log["time"] < at(34, 12.5)) == side] for side in (True, False))
    live.update(before)
    live.relearn(mix(history, before))
    assert during(live.update(after), at(34, 12), 90).empty
    assert live.counts["calls"] == len(log)


def test_a_mistyped_year_does_not_blind_it(live, week):
    log = mix(week, burst(at(30, 12), 40))
    live.update(pd.concat([log[:300], burst(pd.Timestamp("2201-03-29"), 1)]))
    feed(live, log[300:], 200)
    assert live.counts["misdated"] == 1
    pd.testing.assert_frame_equal(live.alerts, live.scan(log))


@pytest.mark.parametrize("wrong_in_each_batch", [1, 40])
def test_a_console_with_a_wrong_clock_does_not_blind_it(live, week, wrong_in_each_batch):
    log = mix(week, burst(at(30, 12), 40))
    starts = range(0, len(log) - 100, 100)
    for start in starts:
        live.update(
            pd.concat([log[start : start + 100], burst(pd.Timestamp("2201-03-29"), wrong_in_each_batch)])
        )
    live.update(log[starts[-1] + 100 :])
    assert live.counts["misdated"] == wrong_in_each_batch * len(starts)
    assert live.counts["calls"] == len(log)
    pd.testing.assert_frame_equal(live.alerts, live.scan(log))


def test_memory_does_not_grow_with_the_feed(live, monkeypatch):
    live.update(traffic(14, 28))
    early = len(pickle.dumps(live.stream_))
    monkeypatch.setattr("qlab.monitor.episodes.KEPT_ALERTS", 10)
    live.update(traffic(350, 42))
    assert len(live.alerts) == 10
    assert len(pickle.dumps(live.stream_)) < 1.5 * early
    assert live.stream_.recent.time.base is None  # no view that keeps the year alive


def test_a_refused_batch_changes_nothing(live, week):
    live.update(week[:500])
    before = pickle.dumps(live.stream_)
    with pytest.raises(ValueError, match="must hold numbers"):
        live.update(week[500:].assign(lat="north"))
    assert pickle.dumps(live.stream_) == before


def test_a_saved_monitor_keeps_its_settings_and_refuses_damage(history, tmp_path):
    path = tmp_path / "monitor.json"
    monitor = qlab.Monitor(2.5, kernel="harmonic", timezone="Europe/Madrid").fit(history)
    monitor.save(path)
    assert repr(qlab.Monitor.load(path)) == repr(monitor)
    text = path.read_text()
    for damaged in (text[:-100], text.replace('"echo": ', '"echo": 1'), "{}"):
        path.write_text(damaged)
        with pytest.raises(ValueError, match=r"damaged|not a qlab monitor"):
            qlab.Monitor.load(path)


def test_a_feed_may_begin_with_a_flood_of_equal_rows(live):
    flood = pd.DataFrame({"time": [at(28, 12)] * 100, "lon": 10.0, "lat": 50.0})
    for row in range(len(flood)):
        live.update(flood[row : row + 1])
    assert live.counts["calls"] == 100
    assert len(live.alerts) == 1
    pd.testing.assert_frame_equal(live.alerts, live.scan(flood))
