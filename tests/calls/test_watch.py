import gzip
import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from monitor.traffic import at, burst, mix, traffic
from typer.testing import CliRunner

from qlab import Monitor
from qlab.cli import app
from qlab.monitor import follow, watch

HEADER = "time,lon,lat,duration\n"
COMMAND = [sys.executable, "-c", "from qlab.cli import app; app()", "watch"]


@pytest.fixture(scope="module")
def fitted(history):
    return Monitor().fit(history)


@pytest.fixture(scope="module")
def log(week):
    floods = [burst(at(28 + day, 15), 60, seed=day) for day in range(3)]
    return mix(week[week["time"] < at(31)], *floods).round({"lon": 5, "lat": 5, "duration": 0})


@pytest.fixture(scope="module")
def lines(log):
    return log.to_csv(index=False, header=False, lineterminator="\n").splitlines(keepends=True)


@pytest.fixture(scope="module")
def expected(fitted, log):
    alerts = fitted.scan(log)
    assert len(alerts) >= 3
    return [(row.raised.isoformat(), row.signal) for row in alerts.itertuples()]


@pytest.fixture
def state(fitted, tmp_path):
    fitted.save(tmp_path / "state.json")
    return tmp_path / "state.json"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "calls.csv"


def append(path, *text):
    with path.open("a", newline="") as stream:
        stream.write("".join(text))


def named(output):
    return [(alert["raised"], alert["signal"]) for alert in map(json.loads, output.splitlines())]


def once(file, state, *options, **more):
    result = CliRunner().invoke(
        app, ["watch", *map(str, [file, "--state", state, "--once", *options])], **more
    )
    assert result.exit_code == 0, (result.stderr, result.exception)
    return named(result.stdout)


def calls_seen(state):
    return Monitor.load(state).counts["calls"]


def test_a_log_cut_at_any_byte_gives_the_alerts_of_a_scan(file, state, lines, expected):
    text, found = HEADER + "".join(lines), []
    cuts = [
        0,
        9,
        len(HEADER),
        len(HEADER) + len(lines[0]),
        *sorted(np.random.default_rng(0).integers(99, len(text), 6)),
    ]
    for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True):
        append(file, text[start:end])
        found += once(file, state)
    assert found == expected and calls_seen(state) == len(lines)
    assert once(file, state) == []


@pytest.mark.parametrize("header", [HEADER, ""])
@pytest.mark.parametrize("how", ["rename", "copy and truncate", "rename twice"])
def test_rotation_while_stopped_loses_no_row(file, state, lines, expected, how, header):
    append(file, HEADER, *lines[:200])
    found = once(file, state)
    append(file, *lines[200:700])
    if how == "copy and truncate":
        shutil.copy(file, file.with_name("old"))
        file.write_text("")
    else:
        file.rename(file.with_name("calls.csv.2"))
    middle = 1000 if how == "rename twice" else 700
    if how == "rename twice":
        append(file.with_name("calls.csv.1"), header, *lines[700:middle])
        os.utime(file.with_name("calls.csv.2"), (0, 0))
    append(file, header, *lines[middle:])
    assert found + once(file, state) == expected and calls_seen(state) == len(lines)


@pytest.mark.skipif(not follow.KEEP_OPEN, reason="Windows cannot move an open file")
@pytest.mark.parametrize("how", ["olddir", "compress"])
def test_a_file_that_rotation_takes_away_is_finished(file, state, lines, expected, how, monkeypatch, capfd):
    watcher = watch.Watch(Monitor.load(state), str(file), state, {})

    def rotate():
        append(file, *lines[200:700])
        (file.parent / "old").mkdir()
        moved = file.rename(file.parent / "old" / "calls.csv.1")
        if how == "compress":
            file.with_name("calls.csv.1.gz").write_bytes(gzip.compress(moved.read_bytes()))
            moved.unlink()

    def saved_at_once():
        assert calls_seen(state) == 701

    steps = iter([rotate, lambda: append(file, HEADER, lines[700]), saved_at_once, watcher.stop])
    monkeypatch.setattr(watch.time, "sleep", lambda idle: idle and next(steps, watcher.stop)())
    append(file, HEADER, *lines[:200])
    with watch.locked(state):
        watcher.run()
    append(file, *lines[701:])
    assert named(capfd.readouterr().out) + once(file, state) == expected and calls_seen(state) == len(lines)


def test_a_file_that_went_while_it_was_stopped_is_named(file, lines, capsys):
    append(file, HEADER, *lines[:200])
    position = {}
    assert next(follow.follow_file(file, position))
    file.unlink()
    feed = follow.follow_file(file, position)
    assert next(feed) is None
    append(file, HEADER, lines[200])
    assert next(feed) == ((HEADER + lines[200]).encode(), b"")
    assert "no copy of the old file" in capsys.readouterr().err


def test_a_quote_that_stays_open_holds_up_only_a_few_rows(file, state, lines):
    append(file, HEADER, *lines[:100], '2021-03-29 09:00:00,"10.0\n', *lines[100:110])
    once(file, state)
    assert calls_seen(state) >= 110


@pytest.mark.parametrize("keep_open", {follow.KEEP_OPEN, False})
def test_a_writer_may_finish_the_rotated_file(file, keep_open, monkeypatch):
    monkeypatch.setattr(follow, "KEEP_OPEN", keep_open)
    append(file, "a\n")
    feed, seen = follow.follow_file(file, {}), []

    def drain():
        while rows := next(feed):
            seen.append(rows[0])

    drain()
    old = file.rename(file.with_name("away"))
    for path, text in [(old, "b\n"), (file, ""), (old, "c\nd"), (file, "e\n")]:
        append(path, text)
        drain()
    assert seen == [b"a\n", b"b\n", b"c\n", b"d", b"e\n"]


def test_a_longer_copy_takes_over_within_a_row(file):
    append(file, "a\nb")
    position = {}
    assert next(follow.follow_file(file, position)).data == b"a\n"
    file.rename(file.with_name("old"))
    append(file, "a\nbc\n")
    assert next(follow.follow_file(file, position)).data == b"bc\n"


@pytest.mark.parametrize("name", ["calls.csv", "calls.csv.gz"])
def test_an_export_that_is_written_anew_counts_its_overlap_once(tmp_path, state, lines, expected, name):
    found = []
    for start, end in [(0, 400), (0, 400), (100, 900), (850, len(lines))]:
        text = "".join([HEADER, *lines[start:end]]).encode()
        (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
        found += once(tmp_path / name, state)
    assert found == expected and calls_seen(state) == len(lines)


def test_standard_input_may_start_again_or_go_on(state, lines, expected):
    found = []
    for text in ([HEADER, *lines[:400]], [HEADER, *lines[:800]], lines[800:]):
        found += once("-", state, input="".join(text).rstrip())
    assert found == expected and calls_seen(state) == len(lines)


def test_the_first_start_learns_from_the_log_or_from_history(file, tmp_path, history, log, expected):
    mix(history, log).to_csv(file, index=False)
    history.to_csv(tmp_path / "history.csv", index=False)
    assert once(file, tmp_path / "a.json", "--history", tmp_path / "history.csv") == expected
    assert {time[:13] for time, _ in once(file, tmp_path / "b.json")} >= {
        f"2021-03-{day}T15" for day in (29, 30, 31)
    }
    assert once(file, tmp_path / "c.json", "--history", file) == []


def test_asterisk_rows_in_hang_up_order_keep_no_number_on_disk(file, tmp_path, history, week):
    def records(calls):
        ends = calls["time"] + pd.to_timedelta(calls["duration"].round(), "s")
        return [
            f'"","{call.number}","911","in","""A"" <{call.number}>","SIP/t-{call.Index:08x}","","Queue","q",'
            f'"{call.time}","{call.time}","{call.end}",{call.duration:.0f},1,"ANSWERED","DOCUMENTATION"\n'
            for call in calls.assign(end=ends).sort_values("end").itertuples()
        ]

    calls = mix(history, week[:500])
    calls["number"] = np.random.default_rng(0).integers(2 * 10**9, 10**10, len(calls))
    calls = mix(calls, burst(at(28, 15), 20, 30).assign(number=5550107777))
    append(tmp_path / "old.csv", *records(calls[calls["time"] < at(28)]))
    rows, state = records(calls[calls["time"] >= at(28)]), tmp_path / "state" / "monitor.json"
    found = []
    for part in (rows[:1], rows[1:2], rows[2:]):
        append(file, *part)
        found += once(file, state, "--history", tmp_path / "old.csv")
    assert [signal.split()[0] for time, signal in found if time.startswith("2021-03-29T15")] == ["number"]
    assert calls_seen(state) == len(rows) and "5550107777" not in state.read_text()
    kept = pd.concat(map(pd.read_parquet, state.parent.rglob("*.parquet")))
    assert len(kept) == len(calls) and "5550107777" not in kept.to_csv()


def test_rows_of_one_call_fold_across_runs(file, state):
    append(file, "call_id,time\nA1,2021-03-29 09:00:00\n")
    once(file, state)
    append(file, "A1,2021-03-29 09:00:40\nA2,2021-03-29 09:05:00\n")
    once(file, state)
    assert calls_seen(state) == 2


@pytest.mark.parametrize(
    "junk", ["garbage\n", '2021-03-29 09:00:00,"10.0\n', "\0\0\0\n", HEADER, "2099-01-01 00:00:01,,,\n"]
)
def test_a_bad_row_stops_nothing(file, state, lines, expected, junk):
    append(file, HEADER, *lines[:100])
    found = once(file, state)
    for part in ([junk], lines[100:]):
        append(file, *part)
        found += once(file, state)
    assert found == expected


def test_it_learns_again_as_the_log_grows(file, tmp_path, history, fitted, monkeypatch):
    monkeypatch.setattr(watch, "KEPT_DAYS", 14)
    history.to_csv(tmp_path / "history.csv", index=False)
    # A new shift: from now on, the busy hours come six hours later.
    later = traffic(42, 28).pipe(lambda calls: calls.assign(time=calls["time"] + pd.Timedelta(hours=6)))
    later.to_csv(file, index=False)
    found = once(file, tmp_path / "state.json", "--history", tmp_path / "history.csv")
    never = once(file, tmp_path / "never.json", "--history", tmp_path / "history.csv", "--relearn-days", 0)
    assert never == [(alert.raised.isoformat(), alert.signal) for alert in fitted.scan(later).itertuples()]
    late, late_if_never = (sum(time > at(63).isoformat() for time, _ in each) for each in (found, never))
    assert late < 0.6 * late_if_never
    assert len(list((tmp_path / "state.json.watch").glob("*.parquet"))) == 15


def test_until_it_learns_again_its_alerts_are_those_of_a_scan(file, tmp_path, history, fitted):
    history.to_csv(tmp_path / "history.csv", index=False)
    log = mix(traffic(21, 28), *(burst(at(day, 14), 40, 5, seed=day) for day in range(29, 49, 3)))
    log.to_csv(file, index=False)
    found = once(file, tmp_path / "state.json", "--history", tmp_path / "history.csv")
    assert found == [(alert.raised.isoformat(), alert.signal) for alert in fitted.scan(log).itertuples()]


def test_silence_is_an_alert_once(file, state, lines, monkeypatch):
    append(file, HEADER, *lines[:200])
    once(file, state)
    later = watch.time.time() + 4 * 3600
    monkeypatch.setattr(watch.time, "time", lambda: later)
    assert [signal for _, signal in once(file, state) + once(file, state)] == ["silent feed"]


def test_a_failing_command_gets_every_alert_in_the_end(file, state, lines, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("qlab.monitor.watch.LAST_BACKOFF", 0)
    inbox = tmp_path / "in box; $HOME" / "alerts"
    command = shlex.join(
        [sys.executable, "-S", "-c", "import sys; open(sys.argv[1], 'a').write(input() + '\\n')", str(inbox)]
    )
    append(file, HEADER, *lines)
    assert once(file, state, "--on-alert", command) == expected and not inbox.exists()
    inbox.parent.mkdir()
    assert once(file, state, "--on-alert", command) == once(file, state, "--on-alert", command) == []
    assert named(inbox.read_text()) == expected


def test_a_failing_command_is_tried_ever_more_rarely(tmp_path, monkeypatch):
    command, pauses = watch.AlertCommand(shlex.quote(str(tmp_path / "missing")), ["{}"]), []

    def wait(seconds):
        pauses.append(seconds)
        command.closing = len(pauses) == 8

    monkeypatch.setattr(command.wake, "wait", wait)
    command.run()
    assert pauses == [1, 2, 4, 8, 16, 32, 60, 60] and command.waiting == ["{}"]


def test_a_state_without_a_position_prints_no_alert_again(file, state, lines, expected):
    append(file, HEADER, *lines[:900])
    found = once(file, state)
    (monitor := Monitor.load(state)).stream_.checkpoint.clear()
    monitor.save(state)
    append(file, *lines[900:])
    assert found and found + once(file, state) == expected and calls_seen(state) == len(lines)


@pytest.mark.parametrize("crash_at", range(1, 5))
def test_a_crash_at_any_save_repeats_and_loses_nothing(
    file, state, lines, expected, crash_at, capfd, monkeypatch
):
    append(file, HEADER, *lines)
    save, saves = Monitor.save, iter(range(1, 99))

    def crashing(monitor, path):
        if next(saves) == crash_at:
            raise KeyboardInterrupt
        save(monitor, path)

    monkeypatch.setattr(Monitor, "save", crashing)
    with pytest.raises(KeyboardInterrupt), watch.locked(state):
        watch.Watch(Monitor.load(state), str(file), state, {}).run(once=True)
    with watch.locked(state):
        watch.Watch(Monitor.load(state), str(file), state, {}).run(once=True)
    assert named(capfd.readouterr().out) == expected
    assert sum(len(pd.read_parquet(day)) for day in state.parent.rglob("*.parquet")) == len(lines)


def test_killed_the_moment_that_it_prints(file, state, log, lines, expected):
    append(file, HEADER)
    output, ends = "", [0, *log["time"].searchsorted([at(29), at(30)])]
    for start, end in pairwise(ends):
        with subprocess.Popen(
            [*COMMAND, file, "--state", state], stdout=subprocess.PIPE, text=True
        ) as process:
            (patience := threading.Timer(120, process.kill)).start()
            append(file, *lines[start:end])
            output += process.stdout.readline()
            process.kill()
            patience.cancel()
            output += process.stdout.read()
    append(file, *lines[ends[-1] :])
    assert named(output) + once(file, state) == expected and calls_seen(state) == len(lines)


def test_mistakes_get_a_message(file, state, lines, tmp_path):
    def refused(*words):
        result = CliRunner().invoke(app, ["watch", "--once", *map(str, words)])
        assert (result.exit_code, result.stdout) == (1, "")
        return result.stderr

    assert "no file" in refused(file, "--state", state)
    append(file, HEADER, *lines[:50])
    before = file.read_bytes()
    assert "--history" in refused("-", "--state", tmp_path / "new.json")
    assert "7 days" in refused(file, "--state", tmp_path / "new.json")
    assert "monitor" in refused(file, "--state", file) and file.read_bytes() == before
    assert "no column 'when'" in refused(file, "--state", state, "--column", "time=when")
    assert os.name == "nt" or "--on-alert" in refused(file, "--state", state, "--on-alert", "page 'me")
    with watch.locked(state):
        assert "Another qlab watch" in refused(file, "--state", state)
    once(file, state, "--false-alarms-per-week", 0.5)
    assert calls_seen(state) == 50 and Monitor.load(state).false_alarms_per_week == 0.5


def test_what_many_rows_settled_holds_for_a_new_file(file, state):
    times = pd.date_range(at(28, 9), periods=130, freq="min").strftime("%d/%m/%Y %H:%M")
    numbers = [*np.random.default_rng(0).integers(6 * 10**8, 7 * 10**8, 100), *range(600000001, 600000021)]
    rows = [f"{time},{number}\n" for time, number in zip(times, numbers + numbers[-1:] * 10, strict=True)]
    append(file, "time,call number\n", *rows[:100])
    once(file, state)
    file.write_text("".join(["time,call number\n", *rows[100:], "01/04/2021 09:00,600000030\n"]))
    once(file, state)
    assert calls_seen(state) == 131


def test_late_rows_at_the_start_of_a_file_are_no_repeats(file, tmp_path, history):
    calls = mix(history, burst(at(28), 80, 5), burst(at(28, 9), 80, 5))
    ends = calls["time"] + pd.to_timedelta(calls["duration"], "s")
    minutes = calls["time"].dt.floor("min")[ends.sort_values().index]
    first, second = len(history) + 30, len(history) + 110  # each within a flood
    minutes.iloc[:first].to_csv(tmp_path / "history.csv", index=False)
    for part in (minutes.iloc[first:second], minutes.iloc[second:]):
        part.to_csv(file, index=False)
        once(file, tmp_path / "state.json", "--history", tmp_path / "history.csv")
    assert calls_seen(tmp_path / "state.json") == len(calls) - first


def test_a_log_with_local_offsets_is_followed_through_a_clock_change(file, tmp_path):
    calls = mix(traffic(16), burst(at(15, 15), 60))  # clocks go forward on day 13
    times = calls["time"].dt.tz_localize("America/Chicago", nonexistent="shift_forward")
    times[calls["time"] < at(9)].to_csv(tmp_path / "history.csv", index=False)
    found = []
    for end in (at(10), at(14), at(16)):
        times[calls["time"] < end].to_csv(file, index=False)
        found += once(file, tmp_path / "state.json", "--history", tmp_path / "history.csv")
    assert sum(time.startswith("2021-03-16T15") for time, _ in found) == 1
