"""Reading a call log against pandas, which is told the columns and the times' format; and `qlab watch`."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from qlab.bench.timing import peak_megabytes, time_peers
from qlab.monitor import Monitor
from qlab.tables.calls import read_calls
from qlab.tdos.history import generate_calls

ROWS = {"quick": 30_000, "usual": 1_000_000, "large": 10_000_000}
ISO, AMERICAN = "%Y-%m-%d %H:%M:%S", "%m/%d/%Y %I:%M:%S %p"
CALLS_PER_DAY, CUCM_FILES = 3000, 235
QLAB = [sys.executable, "-c", "from qlab.cli import app; app()"]
WATCHED_DAYS, WATCHED_PER_DAY, HISTORY_DAYS = {"usual": 91, "large": 365}, 10_000, 28


def write_log(path: Path, calls: pd.DataFrame, time_format: str, wkt: bool) -> None:
    lon, lat = (pa.array(calls[axis].round(6)).cast(pa.string()) for axis in ("lon", "lat"))
    point = pc.binary_join_element_wise("POINT (", lon, " ", lat, ")", "")
    # A year has far fewer days and seconds than calls, so each is spelt once.
    day_format, clock_format = time_format.split(" ", 1)
    days = calls["time"].dt.normalize()
    halves = []
    for moments, spelling in ((days, day_format), (calls["time"] - days + days[0], clock_format)):
        codes, distinct = pd.factorize(moments)
        halves.append(pa.array(distinct.strftime(spelling), pa.string()).take(codes))
    columns = {
        "time": pc.binary_join_element_wise(*halves, " "),
        **({"position": point} if wkt else {"lon": lon, "lat": lat}),
        **{name: pa.array(calls[name]) for name in ("duration", "wait", "operator")},
    }
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))


def plain_pandas(path: Path, time_format: str, engine: str) -> pd.DataFrame:
    calls = pd.read_csv(path, engine=engine)
    calls["time"] = pd.to_datetime(calls["time"], format=time_format)
    if "position" in calls:
        calls[["lon", "lat"]] = calls["position"].str.slice(7, -1).str.split(" ", expand=True).astype(float)
    return calls


def _agree(ours: pd.DataFrame, theirs: pd.DataFrame) -> bool:
    same_times = np.array_equal(ours["time"], theirs["time"])
    return same_times and np.allclose(ours[["lon", "lat"]], theirs[["lon", "lat"]], rtol=0, atol=1e-9)


def write_cucm_files(folder: Path, calls: pd.DataFrame) -> None:
    """Generated records with 120 fields, in one file for each ten calls, as CUCM writes one a minute."""
    start = calls["time"].to_numpy("datetime64[s]").astype(np.int64)
    end = start + calls["duration"].to_numpy().astype(np.int64)
    fields = {"dateTimeOrigination": start, "dateTimeConnect": start, "dateTimeDisconnect": end}
    records = pd.DataFrame(fields | {f"field{number}": 0 for number in range(117)})
    header, *lines = records.to_csv(index=False, lineterminator="\n").splitlines(keepends=True)
    types = ",".join(["INTEGER"] * records.shape[1]) + "\n"
    folder.mkdir()
    for number, part in enumerate(np.array_split(lines, len(lines) // 10)):
        (folder / f"cdr_cluster_01_{number:06d}").write_text("".join([header, types, *part]))


def plain_pandas_folder(folder: Path) -> pd.DataFrame:
    rows = pd.concat(pd.read_csv(path, skiprows=[1]) for path in sorted(folder.iterdir()))
    return pd.to_datetime(rows["dateTimeOrigination"], unit="s").to_frame("time")


def folder_rows(folder: Path) -> list[dict[str, Any]]:
    write_cucm_files(folder, generate_calls(days=2, calls_per_day=CALLS_PER_DAY)[: 10 * CUCM_FILES])
    return time_peers(
        "Read a folder of call logs",
        f"{CUCM_FILES} CUCM files of 10 rows",
        partial(read_calls, folder),
        {"pandas read_csv and concat": partial(plain_pandas_folder, folder)},
        lambda ours, theirs: np.array_equal(ours["time"], theirs["time"]),
    )


def _own_peak_megabytes(command: list[str]) -> float:
    """The command's peak resident memory. A child that it has just forked shares it, so is not added."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.005)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak / 1e6


def watch_rows(folder: Path, days: int) -> list[dict[str, Any]]:
    """The command catching up on a log, and then the longest delay from a flood's rows to its alert."""
    calls = generate_calls(days=HISTORY_DAYS + days + 5, calls_per_day=WATCHED_PER_DAY)[
        ["time", "lon", "lat"]
    ]
    day = (calls["time"] - calls["time"][0].normalize()).dt.days - HISTORY_DAYS
    log, state = folder / "live.csv", folder / "monitor.json"
    Monitor().fit(calls[day < 0]).save(state)
    calls[day.between(0, days - 1)].to_csv(log, index=False)
    command = [*QLAB, "watch", str(log), "--state", str(state)]
    start = time.perf_counter()
    megabytes = _own_peak_megabytes([*command, "--once"])
    seconds, delays = time.perf_counter() - start, []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as watch:
        assert watch.stdout
        for index in range(5):
            rows = calls[day == days + index]
            text = pd.concat([rows, *[rows[-1:]] * 500]).to_csv(index=False, header=False)
            with log.open("a") as file:
                file.write(text)
            start, moment = time.perf_counter(), rows["time"].iloc[-1].isoformat()
            next(line for line in watch.stdout if moment in line)
            delays.append(time.perf_counter() - start)
        watch.terminate()
    case = f"{days} days of {WATCHED_PER_DAY:,} calls"
    return [  # the first delay includes the start
        {"task": "qlab watch --once", "case": case, "qlab_seconds": seconds, "qlab_megabytes": megabytes},
        {"task": "qlab watch, from row to alert", "case": f"after {case}", "qlab_seconds": max(delays[1:])},
    ]


def benchmark(scale: str) -> list[dict[str, Any]]:
    """qlab also finds the columns, and checks and hashes the file. pandas does not."""
    cases = {"ISO times": (ISO, False), "AM/PM times": (AMERICAN, False), "WKT positions": (ISO, True)}
    calls = generate_calls(days=ROWS[scale] // CALLS_PER_DAY, calls_per_day=CALLS_PER_DAY)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "calls.csv"
        for name, (time_format, wkt) in list(cases.items())[: None if scale == "usual" else 1]:
            write_log(path, calls, time_format, wkt)
            ours = partial(read_calls, path)
            peers = {
                "pandas read_csv and to_datetime": partial(plain_pandas, path, time_format, "c"),
                "the same with engine='pyarrow'": partial(plain_pandas, path, time_format, "pyarrow"),
            }
            megabytes = peak_megabytes(ours)
            timings = time_peers("Read a call log", f"{len(calls):,} rows, {name}", ours, peers, _agree)
            rows += [{**row, "qlab_megabytes": megabytes} for row in timings]
        if scale in WATCHED_DAYS:
            rows += folder_rows(Path(folder) / "cucm")
            rows += watch_rows(Path(folder), WATCHED_DAYS[scale])
    return rows
