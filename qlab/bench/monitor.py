"""The monitor against the paper's detector on one log."""

from functools import partial
from typing import Any

import numpy as np

from qlab.bench.timing import Yardstick, allocated_bytes, time_peers
from qlab.monitor.monitor import Monitor
from qlab.tdos.history import generate_calls
from qlab.tdos.qknn import KERNELS, QKNN

CALLS_A_DAY = 550_000 / 365
DAYS = {"quick": 14, "usual": 365, "large": 3650}


def benchmark(scale: str) -> list[dict[str, Any]]:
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
    return [{**row, "qlab_megabytes": megabytes} for row in rows]
