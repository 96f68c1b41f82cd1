import gzip
import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from monitor.traffic import at, burst, mix, traffic
from typer.testing import CliRunner

from qlab import Monitor
from qlab.cli import app
from qlab.monitor import archive, follow, outbox, watch
from qlab.tables.legs import Reading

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


def events(output):
    return [json.loads(line) for line in output.splitlines()]


def named(output):
    return [(alert["raised"], alert["signal"]) for alert in events(output) if alert["event"] == "raised"]


def run(*words, **more):
    return CliRunner().invoke(app, ["watch", *map(str, words)], **more)


def once(file, state, *options, status=0, **more):
    result = run(file, "--state", state, "--once", *options, **more)
    assert result.exit_code == status, (result.stderr, result.exception)
    return named(result.stdout)


def problems(state):
    result = run("--state", state, "--status")
    status = json.loads(result.stdout)
    assert result.exit_code == bool(status["problems"]) != status["healthy"]
    return set(status["problems"])


def script(code, *words):
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([sys.executable, "-S", "-c", f"import sys; {code}", *map(str, words)])


def pager(inbox):
    return script("open(sys.argv[1], 'a').write(input() + chr(10))", inbox)


@pytest.fixture(autouse=True)
def no_retries_at_the_end(monkeypatch):
    monkeypatch.setattr(outbox, "LAST_BACKOFF", 0)


def calls_seen(state):
    return Monitor.load(state).counts["calls"]


def test_a_log_cut_at_any_byte_gives_the_alerts_of_a_scan(file, state, lines, expected):
    text, found = HEADER + "".join(lines), []
    cuts = [
        0,
        9,
        len(HEADER),
        len(HEADER) + len(lines[0]),
        *sorted(np.random.default_rng(0).integers(99, len(text), 3)),
    ]
    for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True):
        append(file, text[start:end])
        found += once(file, state)
    assert found == expected and calls_seen(state) == len(lines)
    assert once(file, state) == []


@pytest.mark.parametrize(
    ("how", "header"),
    [("rename", ""), ("copy and truncate", HEADER), ("rename twice", ""), ("compress", HEADER)],
)
def test_rotation_while_stopped_loses_no_row(file, state, lines, expected, how, header):
    append(file, HEADER, *lines[:200])
    found = once(file, state)
    append(file, *lines[200:700])
    if how == "copy and truncate":
        shutil.copy(file, file.with_name("old"))
        file.write_text("")
    elif how == "compress":
        file.with_name("calls.csv.1.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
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
    def rotate():
        append(file, *lines[200:700])
        (file.parent / "old").mkdir()
        moved = file.rename(file.parent / "old" / "calls.csv.1")
        if how == "compress":
            file.with_name("calls.csv.1.gz").write_bytes(gzip.compress(moved.read_bytes()))
            moved.unlink()

    def saved_at_once():
        assert calls_seen(state) == 701

    steps = iter([rotate, lambda: append(file, HEADER, lines[700]), saved_at_once])
    append(file, HEADER, *lines[:200])
    with watch.locked(state), monkeypatch.context() as patch:
        watcher = watch.Watch(Monitor.load(state), str(file), state, Reading())
        patch.setattr(watch.time, "sleep", lambda _: next(steps, watcher.stop)())
        watcher.run()
    append(file, *lines[701:])
    assert named(capfd.readouterr().out) + once(file, state) == expected and calls_seen(state) == len(lines)


def test_a_row_that_rotation_cuts_costs_only_itself(file, state):
    rows = [f"2021-03-29 09:{minute}:00,fire,Main St,north\n" for minute in range(10, 60, 5)]
    append(file, "time,type,street,side\n", *rows[:5])
    once(file, state)
    file.write_text("".join(["re,Elm St,south\n", *(row.replace("north", "east") for row in rows[5:])]))
    once(file, state)
    assert calls_seen(state) == 10


def test_a_file_that_went_while_it_was_stopped_is_named(file, state, lines):
    append(file, HEADER, *lines[:200])
    once(file, state)
    file.write_text(HEADER + lines[200])
    assert "no copy of the old file" in run(file, "--state", state, "--once").stderr
    file.unlink()
    once(file, state, status=1)
    assert problems(state) == {"missing log"} and calls_seen(state) == 201


def test_a_quote_that_stays_open_holds_up_only_a_few_rows(file, state, lines):
    append(file, HEADER, *lines[:100], '2021-03-29 09:00:00,"10.0\n', *lines[100:110])
    once(file, state)
    assert calls_seen(state) >= 110


@pytest.mark.parametrize("keep_open", {follow.KEEP_OPEN, False})
def test_a_writer_may_finish_the_rotated_file(file, keep_open, monkeypatch):
    monkeypatch.setattr(follow, "KEEP_OPEN", keep_open)
    append(file, "9:00\n")
    follower, seen = follow.FileFollower(file, {}), []

    def drain():
        seen.extend(chunk.data for chunk in follower.read())

    drain()
    old = file.rename(file.with_name("away"))
    for path, text in [(old, "b\n"), (file, ""), (old, "c\nd"), (file, "9:05\n")]:
        append(path, text)
        drain()
    follower.close()
    assert seen == [b"9:00\n", b"b\n", b"c\n", b"d", b"9:05\n"]


def test_a_file_that_had_only_its_header_is_not_taken_for_the_next(file, state, lines):
    append(file, HEADER)
    once(file, state)
    append(file, *lines[:50])
    file.rename(file.with_name("calls.csv.1"))
    append(file, HEADER, *lines[50:90])
    once(file, state)
    assert calls_seen(state) == 90


def test_a_watch_of_format_2_pages_the_alert_that_was_waiting(tmp_path):
    for name in ("monitor.json", "monitor.json.key", "watched.csv"):
        shutil.copy(Path(__file__).parents[1] / "formats" / "v2" / name, tmp_path)
    log, state = tmp_path / "watched.csv", tmp_path / "monitor.json"
    append(log, "2021-03-09 03:25:00,10.0,50.1,+15550199\n")
    log.rename(tmp_path / "watched.csv.1")
    append(log, "2021-03-09 03:26:00,10.0,50.1,+15550199\n")
    assert once(log, state, "--on-alert", pager(tmp_path / "inbox")) == [] and calls_seen(state) == 12
    assert named((tmp_path / "inbox").read_text()) == [("2021-03-09T03:10:00", "volume 15 min")]


def test_a_longer_copy_takes_over_within_a_row(file):
    append(file, "9:00\nb")
    follower = follow.FileFollower(file, {})
    assert [chunk.data for chunk in follower.read()] == [b"9:00\n"]
    file.rename(file.with_name("old"))
    append(file, "9:00\nbc\n")
    assert [chunk.data for chunk in follower.read()] == [b"bc\n"]
    follower.close()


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

    calls = mix(history[history["time"] > at(18)], week[:500])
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
    if os.name != "nt":
        assert not any(path.stat().st_mode & 0o077 for path in state.parent.rglob("*"))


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


def test_it_learns_again_as_the_log_grows(file, tmp_path, history, fitted):
    history.to_csv(tmp_path / "history.csv", index=False)
    # A new shift: from now on, the busy hours come six hours later.
    later = traffic(42, 28).pipe(lambda calls: calls.assign(time=calls["time"] + pd.Timedelta(hours=6)))
    later.to_csv(file, index=False)
    found = once(file, tmp_path / "state.json", "--history", tmp_path / "history.csv")
    never = once(file, tmp_path / "never.json", "--history", tmp_path / "history.csv", "--relearn-days", 0)
    assert never == [(alert.raised.isoformat(), alert.signal) for alert in fitted.scan(later).itertuples()]
    late, late_if_never = (sum(time > at(63).isoformat() for time, _ in each) for each in (found, never))
    assert late < 0.6 * late_if_never
    assert len(list((tmp_path / "state.json.watch").glob("*.parquet"))) == archive.KEPT_DAYS + 1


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
    assert problems(state) == {"silent feed"}
    append(file, *lines[200:])
    once(file, state)
    assert problems(state) == set()


def test_a_feed_that_is_back_after_days_and_fails_again_is_silent_again(
    file, state, lines, week, monkeypatch
):
    append(file, HEADER, *lines[:200])
    once(file, state)
    week[week["time"].between(at(31, 9), at(31, 12))].to_csv(file, mode="a", index=False, header=False)
    once(file, state)
    later = watch.time.time() + 4 * 3600
    monkeypatch.setattr(watch.time, "time", lambda: later)
    assert [(time[:10], signal) for time, signal in once(file, state)] == [("2021-04-01", "silent feed")]
    assert problems(state) == {"silent feed"}


def test_a_damaged_day_of_kept_calls_costs_only_that_day(file, state, lines, expected):
    append(file, HEADER, *lines[:100])
    once(file, state)
    folder = watch.watch_folder(state)
    next(folder.glob("*.parquet")).write_bytes(b"junk")
    append(file, *lines[100:])
    assert once(file, state) == expected
    next(folder.glob("*-30.parquet")).write_bytes(b"")
    days = pd.Series(archive.Archive(folder).read(2**62, 2**62).time.view("M8[us]")).dt.day
    assert set(days) == {29, 31}


def test_a_log_that_begins_to_mix_directions_is_questioned(file, state):
    append(file, "time,direction\n2021-03-29 09:00:00,incoming\n")
    once(file, state)
    append(file, "2021-03-29 09:01:00,outgoing\n")
    assert "--where direction=incoming" in run(file, "--state", state, "--once").stderr


def test_a_failing_command_fails_the_run_and_gets_every_alert_in_the_end(
    file, state, lines, expected, tmp_path
):
    inbox = tmp_path / "in box; $HOME" / "alerts"
    append(file, HEADER, *lines)
    assert once(file, state, "--on-alert", pager(inbox), status=1) == expected
    assert problems(state) == {"pager"}
    inbox.parent.mkdir()
    assert (
        once(file, state, "--on-alert", pager(inbox)) == once(file, state, "--on-alert", pager(inbox)) == []
    )
    assert named(inbox.read_text()) == expected and problems(state) == set()


def test_a_failing_command_is_tried_ever_more_rarely(tmp_path, monkeypatch):
    box, pauses = outbox.Outbox(tmp_path, lambda text, file: (tmp_path / "missing").read_text()), []

    def wait(seconds):
        pauses.append(seconds)
        box.closing = len(pauses) == 8

    monkeypatch.setattr(box.wake, "wait", wait)
    box.put({"1-1.json": "{}"})
    box.run()
    assert pauses == [1, 2, 4, 8, 16, 32, 60, 60] and len(box.waiting()) == 1


def test_a_hanging_command_blocks_no_later_run(file, state, lines, expected):
    hanging, release = threading.Event(), threading.Event()
    append(file, HEADER, *lines[:900])
    with watch.locked(state):
        first = watch.Watch(
            Monitor.load(state), str(file), state, Reading(), lambda *_: (hanging.set(), release.wait())
        )
        first.run(once=True)
    assert hanging.wait(60)
    append(file, *lines[900:])
    later = once(file, state, "--on-alert", script("pass"), status=1)
    release.set()
    assert later and later == expected[-len(later) :] and first.finish() == []


def test_a_hanging_command_is_ended(monkeypatch):
    monkeypatch.setattr(outbox, "COMMAND_SECONDS", 0.2)
    result = run("--test-page", "--on-alert", script("import time; time.sleep(60)"))
    assert result.exit_code == 1 and "did not end" in result.stderr


def test_a_test_page_reaches_the_command(tmp_path):
    assert run("--test-page", "--on-alert", pager(tmp_path / "inbox")).exit_code == 0
    assert [line["event"] for line in events((tmp_path / "inbox").read_text())] == ["test"]
    assert run("--test-page", "--on-alert", script("sys.exit(3)")).exit_code == 1


def test_a_minimum_severity_pages_the_attack_that_started_small(file, state, fitted, week, tmp_path):
    calm = week[week["time"] < at(28, 15)]
    flood = burst(at(28, 14) + pd.Timedelta(minutes=10), 600, 10)
    mild = next(
        calls for size in range(8, 40) if len(fitted.scan(calls := mix(calm, burst(at(28, 14), size, 5))))
    )
    log, output = mix(mild, flood), ""
    for end in (at(28, 14) + pd.Timedelta(minutes=9), at(28, 15)):
        log[log["time"] < end].to_csv(file, index=False)
        options = ["--on-alert", pager(tmp_path / "inbox"), "--min-severity", "high"]
        output += run(file, "--state", state, "--once", *options).stdout
    assert [(line["event"], line["severity"]) for line in events(output)] == [
        ("raised", "low"),
        ("escalated", "high"),
    ]
    assert events((tmp_path / "inbox").read_text()) == events(output)[1:]
    mix(log, week[week["time"].between(at(28, 15), at(29))]).to_csv(file, index=False)
    assert "ended" in [
        line["event"] for line in events(run(file, "--state", state, "--once", "--ended").stdout)
    ]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_output_stops_no_page(file, state, lines, expected, tmp_path, monkeypatch):
    append(file, HEADER, *lines)
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch, watch.locked(state):
        patch.setattr(sys, "stdout", full)
        command = outbox.Pager(pager(tmp_path / "inbox"))
        watcher = watch.Watch(Monitor.load(state), str(file), state, Reading(), command)
        watcher.run(once=True)
    assert "full" in watcher.finish()[0] and problems(state) == {"output"}
    paged = named((tmp_path / "inbox").read_text())
    assert paged[:-1] == expected and paged[-1][1] == "output"
    assert once(file, state) == expected and problems(state) == set()


def test_a_full_state_disk_stops_no_page(file, state, lines, expected, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    append(file, HEADER, *lines)
    monkeypatch.setattr(os, "fsync", full)
    printed = once(file, state, "--on-alert", pager(tmp_path / "inbox"), status=1)
    assert printed == named((tmp_path / "inbox").read_text())
    assert printed[1:] == expected and printed[0][1] == "state"


def test_rows_that_stay_unreadable_are_an_alert_once(file, state, lines):
    append(file, HEADER, *lines[:100])
    once(file, state)
    found = []
    for _ in range(2):
        append(file, *["soon,10.0,50.0,60\n"] * 300)
        found += once(file, state, status=1)
    assert [signal for _, signal in found] == ["unreadable log"] and problems(state) == {"unreadable log"}
    append(file, *lines[100:110])
    assert once(file, state) == [] and calls_seen(state) == 110 and problems(state) == set()


def test_a_log_that_changes_beyond_reading_stops_the_watch_and_pages_once(file, state, lines, tmp_path):
    append(file, HEADER, *lines[:100])
    once(file, state)
    file.write_text("name,town\n" + "Ann,Leeds\nBo,York\n" * 9)
    for _ in range(2):
        once(file, state, "--on-alert", pager(tmp_path / "inbox"), status=1)
    assert [signal for _, signal in named((tmp_path / "inbox").read_text())] == ["watch stopped"]


def test_a_folder_of_daily_exports(state, log, expected, tmp_path, monkeypatch):
    days, found = [day for _, day in log.groupby(log["time"].dt.day)], []
    (tmp_path / "empty day.csv").touch()
    for day in days[:2]:
        day.to_csv(tmp_path / f"{day['time'].iloc[0]:%d}.csv", index=False)
    found += once(tmp_path, state)
    tomorrow = time.time() + 20 * 3600
    monkeypatch.setattr(watch.time, "time", lambda: tomorrow)
    assert once(tmp_path, state) == []  # the next export is not yet due
    (tmp_path / "staff.csv").write_text("name,town\n" + "Ann,Leeds\nBo,York\n" * 9)
    pd.concat(days[1:]).to_csv(tmp_path / "both.csv", index=False)
    found += once(tmp_path, state, status=1)
    assert found[:-1] == expected and found[-1][1] == "unreadable log" and calls_seen(state) == len(log)


def test_a_copied_folder_is_read_in_the_order_of_its_dates(state, log, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(follow, "BATCH_BYTES", 30_000)
    for date, day in log.groupby(log["time"].dt.date):
        day.to_csv(path := tmp_path / f"calls_{date}.csv", index=False)
        os.utime(path, (0, time.time() - date.day))
    assert once(tmp_path, state) == expected and calls_seen(state) == len(log)


@pytest.mark.parametrize("new_file", [False, True])
def test_a_clock_that_is_put_right_loses_no_flood(state, week, tmp_path, new_file):
    calls, found = mix(week[week["time"] < at(29, 16)], burst(at(29, 14), 80, 10)), []
    wrong = calls["time"].between(at(29, 9), at(29, 12))
    calls.loc[wrong, "time"] += pd.Timedelta(hours=7)
    for number, part in enumerate(np.split(calls.index, [wrong.idxmax(), wrong[::-1].idxmax() + 1])):
        header = new_file or not number
        calls.loc[part].to_csv(tmp_path / f"{number * new_file}.csv", mode="a", index=False, header=header)
        found += once(tmp_path / "*.csv", state)
    assert any(time.startswith("2021-03-30T14:0") for time, _ in found)


def test_a_watch_that_is_not_running_is_unhealthy(file, state, lines, monkeypatch):
    assert problems(state) == {"stopped"}
    append(file, HEADER, *lines[:50])
    once(file, state)
    assert problems(state) == set()
    later = time.time() + 600
    monkeypatch.setattr(watch.time, "time", lambda: later)
    assert problems(state) == {"stopped"}


def test_a_state_without_a_position_prints_no_alert_again(file, state, lines, expected):
    append(file, HEADER, *lines[:900])
    found = once(file, state)
    (monitor := Monitor.load(state)).stream_.checkpoint.clear()
    monitor.save(state)
    append(file, *lines[900:])
    assert found and found + once(file, state) == expected and calls_seen(state) == len(lines)


@pytest.mark.parametrize("crash_at", range(1, 4))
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
        watch.Watch(Monitor.load(state), str(file), state, Reading()).run(once=True)
    with watch.locked(state):
        watch.Watch(Monitor.load(state), str(file), state, Reading()).run(once=True)
    assert named(capfd.readouterr().out) == expected
    assert sum(len(pd.read_parquet(day)) for day in state.parent.rglob("*.parquet")) == len(lines)


def test_killed_the_moment_that_it_prints(file, state, lines, expected):
    append(file, HEADER)
    with subprocess.Popen([*COMMAND, file, "--state", state], stdout=subprocess.PIPE, text=True) as process:
        (patience := threading.Timer(120, process.kill)).start()
        append(file, *lines[:900])
        output = process.stdout.readline()
        process.kill()
        patience.cancel()
        output += process.stdout.read()
    append(file, *lines[900:])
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
    assert "would replace" in refused(file, "--state", file) and file.read_bytes() == before
    assert "no column 'when'" in refused(file, "--state", state, "--column", "time=when")
    assert os.name == "nt" or "--on-alert" in refused(file, "--state", state, "--on-alert", "page 'me")
    assert "nobody" in refused(file, "--state", state, "--on-alert", "")
    assert "no program" in refused(file, "--state", state, "--on-alert", tmp_path / "missing")
    with watch.locked(state):
        assert "Another qlab watch" in refused(file, "--state", state)
    once(file, state, "--false-alarms-per-week", 0.5)
    assert calls_seen(state) == 50 and Monitor.load(state).false_alarms_per_week == 0.5
    assert "no file" in refused(file.with_name("cals.csv"), "--state", state)
    assert "no file" in refused(tmp_path / "*.cvs", "--state", state)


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
