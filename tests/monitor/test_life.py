"""Escalation and ends, held lines, waits, missing calls, wrong clocks, and relearning."""

import copy
import re

import numpy as np
import pandas as pd
import pytest
from monitor.traffic import at, burst, during, mix, raised, traffic

import qlab
import qlab.plots
from qlab.monitor.archive import Archive
from qlab.monitor.windows import mean_in_progress

NOON = at(28, 12)


def in_steps(monitor, log, step, by="time", **options):
    batches = log.groupby(log[by].dt.floor(step))
    return pd.concat([monitor.update(batch, overlap=False, **options) for _, batch in batches])


def hours(count):
    return pd.Timedelta(hours=count)


def held(calls, starts, lines=8, minutes=60):
    """The first calls after each start hold their lines, so the volume stays as it was."""
    rows = (np.searchsorted(calls["time"], starts)[:, None] + np.arange(lines)).ravel()
    durations = calls["duration"].to_numpy(copy=True)
    durations[rows] = 60 * minutes
    return calls.assign(duration=durations)


def test_a_low_alert_escalates_and_ends_on_request(live, week):
    log = mix(week[week["time"] < at(28, 15)], burst(NOON, 10, 3), burst(at(28, 12.2), 1000, 20, seed=1))
    quiet = copy.deepcopy(live)
    events = in_steps(live, log, "10min", ended=True)
    events = events[events["raised"] >= NOON]
    assert events[["event", "severity"]].to_numpy().tolist() == [
        ["raised", "low"],
        ["escalated", "high"],
        ["ended", "high"],
    ]
    assert events["raised"].nunique() == 1
    assert at(28, 12.2) < events["at"].iloc[1] < at(28, 12.25)
    assert events["at"].iloc[2] == events["ended"].iloc[2]
    assert "ended" not in quiet.update(log)["event"].tolist()
    assert quiet.update(log[:0], ended=True).empty  # an end that nobody asked for is not kept


def test_the_mean_in_progress_is_that_of_a_fine_grid():
    rng = np.random.default_rng(0)
    starts = np.sort(rng.integers(0, 1000, 60)) + 2**60  # so that the sums wrap round
    ends, moments = starts + rng.integers(0, 200, 60), np.arange(0, 1200, 37) + 2**60
    grid = moments[:, None, None] - np.arange(1, 51)[:, None]
    wanted = ((starts <= grid) & (grid < ends)).sum(axis=2).mean(axis=1)
    np.testing.assert_allclose(mean_in_progress(starts, ends, moments, 50), wanted)


def test_eight_held_lines_are_caught_at_a_normal_volume(fitted):
    starts = pd.date_range(at(29), periods=40, freq="19h")
    log = held(traffic(34, 28), starts, minutes=120)
    alerts = fitted.scan(log)
    found = [during(alerts, start, 150) for start in starts]
    assert np.mean([each["signals"].str.contains("lines").any() for each in found]) >= 0.95
    alert = alerts[alerts["signal"] == "held lines"].iloc[0]
    assert (fitted.alert_calls(alert, log)["duration"] == 7200).sum() >= alert.observed > alert.expected


def test_held_lines_are_seen_between_the_calls_of_a_quiet_night(fitted, week):
    holders = burst(at(29, 2), 8, 40).assign(duration=3600)
    log = mix(week[~week["time"].between(at(29, 2), at(29, 4))], holders)
    alert = during(fitted.scan(log), at(29, 2), 60).iloc[0]
    assert "lines" in alert.signal and alert.ended > holders["time"].max()


def test_lines_held_for_hours_alert_when_their_records_are_written(live, week):
    log = held(week[week["time"] < at(28, 19)], [NOON], minutes=240)
    log["written"] = log["time"] + pd.to_timedelta(log["duration"], unit="s")
    events = in_steps(live, log, "20min", by="written")
    assert "held lines" in during(events, NOON, 60)["signals"].iloc[0]
    assert live.counts["calls"] == len(log)


def test_a_stated_number_of_lines_alerts_though_no_further_call_gets_through(live, week):
    before = week[week["time"] < NOON]
    holders = burst(NOON, 3, 2).assign(duration=1800)
    live.lines = 3
    live.update(mix(before, holders))
    (alert,) = live.update(week[:0], now=at(28, 12.25)).itertuples()
    assert (alert.signal, alert.severity, alert.observed) == ("all lines busy", "high", 3)
    whole = live.scan(mix(before, holders, week[week["time"] > at(28, 12.5)]))
    assert during(whole, NOON)["raised"].tolist() == [alert.raised]


def test_a_number_of_lines_is_checked_against_the_history(history):
    with pytest.raises(ValueError, match="no durations"):
        qlab.Monitor(lines=8).fit(history[["time"]])
    with pytest.warns(UserWarning, match="filled 1 lines"):
        qlab.Monitor(lines=1).fit(history[["time", "duration"]])


def test_long_waits_fire_without_any_extra_call(history, week):
    def waiting(calls):
        return calls[["time"]].assign(wait=np.random.default_rng(0).exponential(10, len(calls)))

    log = waiting(week)
    log.loc[log["time"].between(at(30, 15), at(30, 16)), "wait"] += 120
    alerts = qlab.Monitor().fit(waiting(history)).scan(log)
    assert during(alerts, at(30, 15), 60)["signal"].tolist() == ["long waits"]


def test_most_calls_missing_for_two_hours_are_caught(fitted):
    starts, log = pd.date_range(at(29), periods=72, freq="19h"), traffic(60, 28)
    hit = (log["time"] >= starts[0]) & ((log["time"] - starts[0]) % hours(19) < hours(2))
    alerts = fitted.scan(log[~hit | (np.random.default_rng(0).random(len(log)) < 0.3)])
    assert np.mean([len(during(alerts[alerts["kind"] == "feed"], start, 125)) for start in starts]) >= 0.6


@pytest.mark.filterwarnings("ignore:.*hours late")  # until there are ten of them
@pytest.mark.parametrize(("ahead", "lasting"), [(2, 6), (5, 2), (5, 20), (12, 20), (-5, 8), (24 * 400, 40)])
def test_the_flood_after_a_clock_is_put_right_is_raised(live, week, ahead, lasting):
    right_at = NOON + hours(lasting)
    flood = right_at + hours(0.75)
    log = mix(
        week[week["time"] < right_at + hours(3)], burst(right_at - hours(1), 40), burst(flood, 60, seed=1)
    )
    log["written"] = log["time"]
    log.loc[log["time"].between(NOON, right_at), "time"] += hours(ahead)
    live.update(log[log["written"] < NOON])
    in_steps(live, log[log["written"].between(NOON, right_at)], "2h", by="written")
    calm = live.update(log[(log["written"] > right_at) & (log["written"] < flood)])
    events = live.update(log[log["written"].between(flood, flood + hours(0.25))])
    assert ahead < 0 or "silent feed" not in raised(pd.concat([calm, events]))["signal"].tolist()
    assert "high" in events.loc[events["kind"] == "surge", "severity"].tolist()
    assert not live.counts["too late"]


def test_old_rows_that_are_sent_again_are_no_clock_put_back(live, week):
    live.update(week[:400])
    with pytest.warns(UserWarning, match="100 rows"):
        assert live.update(week[200:300], overlap=False).empty
    assert live.counts["calls"] == 400


@pytest.mark.parametrize("first_day", [0, 217], ids=["spring", "autumn"])
@pytest.mark.parametrize("clock", ["local", "UTC"])
def test_a_clock_change_raises_nothing_without_a_zone(first_day, clock):
    """Madrid's clocks change on the days 27 and 244. Its callers keep to their own."""
    calls = traffic(31, first_day, per_day=3000)[["time"]]
    night = calls[(calls["time"] >= at(244, 2)) & (calls["time"] < at(244, 3))]
    calls, summer = pd.concat([calls, night]), np.arange(len(calls) + len(night)) < len(calls)
    aware = calls["time"].dt.tz_localize("Europe/Madrid", ambiguous=summer, nonexistent="NaT").dropna()
    log = (aware.dt.tz_convert("UTC") if clock == "UTC" else aware.dt.tz_localize(None)).to_frame()
    past = (aware.dt.tz_localize(None) < at(first_day + 26)).to_numpy()
    alerts = qlab.Monitor(0.25).fit(log[past]).scan(log[~past])
    assert alerts.empty


def test_following_in_any_batches_gives_the_alerts_of_replay(fitted, live, history, tmp_path):
    log = mix(traffic(36, 28), burst(at(40, 12), 40), burst(at(60, 12), 40))
    live.begin(archive := Archive(tmp_path), history)
    events = []
    for rows in np.array_split(np.arange(len(log)), 5):
        events.append(live.follow(log.iloc[rows], archive))
        archive.store()
        live.save(tmp_path / "state.json")
        live, archive = qlab.Monitor.load(tmp_path / "state.json"), Archive(tmp_path)
    replayed = fitted.replay(mix(history, log), history)
    later = replayed[replayed["basis"] == "past only"].drop(columns="basis").reset_index(drop=True)
    pd.testing.assert_frame_equal(live.alerts, later)
    assert raised(pd.concat(events))["raised"].equals(later["raised"])
    assert len(replayed.attrs["notes"]) == 2
    assert replayed.attrs["alerts_per_week"] == pytest.approx(len(later) / (36 / 7), rel=0.01)


def test_a_withdrawn_call_counts_nowhere(live, week):
    live.begin(archive := Archive())
    live.follow(week[:50], archive)
    live.follow(week[45:50].assign(duration=999), archive, withdrawn=week[45:50])
    assert live.counts["calls"] == 50
    assert archive.read(100, 2**62).duration.tolist() == [*week["duration"][:45], *[999] * 5]


def test_relearning_holds_the_budget_of_a_small_centre_that_grows():
    history, grown = traffic(56, per_day=20)[["time"]], traffic(182, 56, per_day=36)[["time"]]
    monitor = qlab.Monitor().fit(history)
    assert monitor.replay(grown, history, 14).attrs["alerts_per_week"] <= 1.5
    assert monitor.scan(grown).attrs["alerts_per_week"] > 2


def test_the_page_opens_with_the_worst_alert_and_hides_exact_places(history, week, tmp_path):
    def phones(calls):
        return calls.assign(abandoned=np.arange(len(calls)) % 20 == 0)

    place = (10.123456, 49.912345)
    flood = burst(at(31, 23.9), 400).assign(abandoned=True)
    log = mix(phones(week[:2000]), burst(at(29), 12, 10, place, 0).assign(abandoned=False), flood)
    monitor = qlab.Monitor(0.1).fit(phones(history))
    alerts, path = monitor.scan(log), tmp_path / "page.html"
    qlab.plots.write_alert_page(path, monitor, alerts, log)
    page = path.read_text(encoding="utf-8")
    worst, total = page.split("<section id=")[1], during(alerts, at(31, 23.9)).iloc[0]
    hung_up = log["abandoned"][log["time"].between(total.since, total.ended)].sum()
    assert f"{hung_up} of {total.total_observed} callers hung up" in worst
    assert "until Fri 02 Apr 2021" in worst
    assert "<td>" not in re.sub("(?s)<details>.*?</details>", "", worst)  # lists of calls are not printed
    assert "49.91, 10.12" in page and "49.912" not in page
    qlab.plots.write_alert_page(path, monitor, alerts[:1], log, exact_positions=True)
    assert "10.12346" in path.read_text(encoding="utf-8")
