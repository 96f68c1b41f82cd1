"""The monitor against the paper's detector on one log, and its fit and live feed against its own scan."""

import copy
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from qlab.bench.timing import Yardstick, allocated_bytes, time_peers
from qlab.monitor.monitor import Monitor
from qlab.tdos.history import generate_calls
from qlab.tdos.qknn import KERNELS, QKNN

CALLS_A_DAY = 550_000 / 365
DAYS = {"quick": 14, "usual": 365, "large": 3650}
BATCHES = {"quick": 5, "usual": 365, "large": 365}


def benchmark(scale: str) -> list[dict[str, Any]]:
    """Time the monitor's scan, fit and live feed.

    Parameters
    ----------
    scale : {"quick", "usual", "large"}
        Two weeks, one year or ten years of calls.
    """
    history = generate_calls("2018-11-06", 14 if scale == "quick" else 56, CALLS_A_DAY)
    log = generate_calls("2019-01-01", DAYS[scale], CALLS_A_DAY)
    monitor, case = Monitor().fit(history), f"{len(log):,} calls"
    rows = time_peers(
        "Monitor.scan",
        case,
        lambda: monitor.scan(log),
        {
            f"qlab QKNN, {kernel}": Yardstick(partial(QKNN(kernel).fit(history).score_samples, log))
            for kernel in KERNELS
        },
        # The two answer different questions, so all that they can agree on is having judged every call.
        lambda alerts, scores: alerts.attrs["counts"]["calls"] == np.isfinite(scores).sum(),
    )
    megabytes = allocated_bytes(lambda: monitor.scan(log)) / 1e6
    rows = [{**row, "qlab_megabytes": megabytes} for row in rows]
    scan = {"qlab Monitor.scan": Yardstick(lambda: monitor.scan(log))}
    rows += time_peers("Monitor.fit", case, lambda: Monitor().fit(log), scan, _same_signals, repeats=1)

    def feed() -> pd.DataFrame:
        live = copy.deepcopy(monitor)
        for rows in np.array_split(np.arange(len(log)), BATCHES[scale]):
            live.update(log.iloc[rows])
        return live.alerts

    def same_alerts(live: pd.DataFrame, scanned: pd.DataFrame) -> bool:
        return live.equals(scanned.tail(len(live)).reset_index(drop=True))

    return rows + time_peers(
        "Monitor.update", f"{case} in {BATCHES[scale]} batches", feed, scan, same_alerts, 1
    )


def _same_signals(monitor: Monitor, alerts: pd.DataFrame) -> bool:
    return bool(alerts["signal"][alerts["kind"] == "surge"].isin(monitor.signals.index).all())
