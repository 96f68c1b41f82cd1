"""However a log is cut, rotated and restarted, the watch ends up with the calls of the finished log."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from calls.records import CUCM_HEADER, asterisk, cucm, queue_calls
from monitor.traffic import at, burst, mix, traffic
from typer.testing import CliRunner

from qlab import Monitor, read_calls
from qlab.cli import app
from qlab.monitor import follow
from qlab.monitor.archive import Archive

SEEN = ["time", "duration", "wait", "abandoned", "number", "prefix", "trunk"]


def dispatch(calls):
    """One row for each unit that is sent, with the day first."""
    return [
        f"C{n},{call.time:%d/%m/%Y %H:%M:%S},{call.number},{call.duration:g},E{unit}\n"
        for n, call in enumerate(calls.itertuples(), 1)
        for unit in range(1 + n % 3)
    ]


LOGS = {
    "Asterisk, 16 fields": ("", lambda calls: asterisk(calls, 16)),
    "Asterisk, 18 fields": ("", asterisk),
    "Asterisk, 21 fields": ("", lambda calls: asterisk(calls, 21)),
    "CUCM": (CUCM_HEADER, cucm),
    "dispatch": ("Call ID,Received,Phone,Duration,Unit\n", dispatch),
}


@pytest.fixture(scope="module")
def fitted(history):
    return Monitor().fit(queue_calls(history["time"]))


def watch_once(log, state, *options):
    result = CliRunner().invoke(app, ["watch", str(log), "--state", str(state), "--once", *options])
    assert result.exit_code == 0, (result.stderr, result.exception)
    return result


def rotate(log, how, number):
    old = log.with_name(f"{log.name}.{number}")
    if how == "copy and truncate":
        shutil.copy(log, old)
        log.write_bytes(b"")
        return
    log.rename(old)
    if how == "compress":
        Path(f"{old}.gz").write_bytes(gzip.compress(old.read_bytes()))
        old.unlink()


def assert_holds(state, calls):
    """Both the calls that the monitor scores with and those that it will learn from."""
    monitor = Monitor.load(state)
    finished = pd.DataFrame(vars(monitor._feed(calls)))[SEEN].sort_values(SEEN, ignore_index=True)
    assert monitor.counts["calls"] == len(calls)
    for feed in (monitor.stream_.recent, Archive(Path(f"{state}.watch")).read(2**62, 2**62)):
        live = pd.DataFrame(vars(feed))[SEEN].sort_values(SEEN)[-len(calls) :]
        pd.testing.assert_frame_equal(live.reset_index(drop=True), finished)
    stored = "".join(path.read_text("latin-1") for path in [state, *Path(f"{state}.watch").rglob("*.*")])
    assert not any(number in stored for number in calls["number"])


@pytest.mark.parametrize(
    ("kind", "in_folder"), list(zip(LOGS, [True, False, True, False, False], strict=True))
)
def test_live_and_finished_logs_give_the_same_calls(kind, in_folder, fitted, tmp_path):
    random = np.random.default_rng([list(LOGS).index(kind), in_folder])
    header, write = LOGS[kind]
    true = queue_calls(burst(at(28, 1), 25, 30)["time"].unique(), random.integers(99))
    lines, folder, state = write(true), tmp_path / "logs", tmp_path / "state.json"
    fitted.save(state)
    folder.mkdir()
    log, pending = folder / "Master.csv", header
    for number, part in enumerate(np.split(lines, np.sort(random.choice(len(lines), 3, replace=False)))):
        text = pending + "".join(part)
        cut = random.integers(len(text) + 1)  # at any byte
        with log.open("a", newline="") as file:
            file.write(text[:cut])
            file.flush()
            watch_once(folder if in_folder else log, state)
            file.write(text[cut:])
        how = random.choice(["rename", "copy and truncate", "compress", "grow"])
        pending = "" if how == "grow" else header
        if how != "grow":
            rotate(log, how, number)
    watch_once(folder if in_folder else log, state)

    (tmp_path / "whole.csv").write_text(header + "".join(lines))
    calls = read_calls(tmp_path / "whole.csv")
    shared = calls.columns.intersection(true.columns)
    pd.testing.assert_frame_equal(calls[shared], true[shared])
    pd.testing.assert_frame_equal(read_calls(folder)[shared], true[shared])
    assert_holds(state, calls)


def test_a_queue_that_is_fed_row_by_row(fitted, tmp_path):
    true, log, state = (
        queue_calls([at(28, 1), at(28, 1) + pd.Timedelta(seconds=9)], 1),
        tmp_path / "a.csv",
        tmp_path / "s",
    )
    fitted.save(state)
    lines = asterisk(true)
    for end in range(len(lines)):
        log.write_text("".join(lines[: end + 1]))
        watch_once(log, state)
    assert_holds(state, true)


def test_a_file_a_minute_is_caught_up_with_in_batches(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(follow, "BATCH_BYTES", 8000)
    true, state = queue_calls(burst(at(28, 1), 60, 60)["time"]), tmp_path / "state.json"
    fitted.save(state)
    for number, part in enumerate(np.array_split(cucm(true), 30)):
        (tmp_path / f"cdr_cluster_01_{number:04d}").write_text(CUCM_HEADER + "".join(part))
    assert "dateTimeOrigination" in watch_once(tmp_path, state).stderr
    assert watch_once(tmp_path, state).stderr == ""
    assert_holds(state, true)


@pytest.mark.parametrize(("first_day", "night"), [(0, "2021-03-14"), (238, "2021-11-07")])
def test_the_readmes_commands_raise_nothing_at_a_clock_change(tmp_path, first_day, night):
    local, other = (traffic(15, first_day, per_day=1500, seed=seed)["time"] for seed in (0, 1))
    if first_day:  # the hour from one o'clock comes twice
        again = other[other.between(f"{night} 01:00", f"{night} 02:00")]
        local = pd.concat([local[local < f"{night} 02:00"], again, local[local >= f"{night} 02:00"]])
    else:
        local = local[~local.between(f"{night} 02:00", f"{night} 03:00")]
    log, state = tmp_path / "Master.csv", tmp_path / "state.json"
    local[local < pd.Timestamp(night) - pd.Timedelta(days=1)].to_csv(log, index=False)
    watch_once(log, state, "--history", str(log))
    local.to_csv(log, index=False)
    raised = [json.loads(line)["raised"] for line in watch_once(log, state).stdout.splitlines()]
    listed = CliRunner().invoke(app, ["alerts", str(log)])
    assert listed.exit_code == 0 and f"{night} 0" not in listed.stdout
    assert not any(time.startswith(f"{night}T0") for time in raised)
    assert Monitor.load(state).counts["calls"] == (local >= pd.Timestamp(night) - pd.Timedelta(days=1)).sum()


def test_alerts_replays_the_watch_with_its_relearning(history, tmp_path):
    later = traffic(21, 14, per_day=520)
    mix(history[history["time"] < at(14)]).to_csv(tmp_path / "history.csv", index=False)
    mix(later, burst(at(33, 15), 60)).to_csv(tmp_path / "log.csv", index=False)
    options = ["--history", str(tmp_path / "history.csv")]
    watched = watch_once(tmp_path / "log.csv", tmp_path / "state.json", *options)
    CliRunner().invoke(
        app, ["alerts", str(tmp_path / "log.csv"), *options, "--out", str(tmp_path / "out.csv")]
    )
    raised = [
        line["raised"] for line in map(json.loads, watched.stdout.splitlines()) if line["event"] == "raised"
    ]
    assert "Learnt again" in watched.stderr and raised
    assert (
        pd.to_datetime(raised).tolist()
        == pd.to_datetime(pd.read_csv(tmp_path / "out.csv")["raised"]).tolist()
    )
