"""All the benchmarks, as one table."""

from collections.abc import Sequence
from importlib import import_module

import pandas as pd

from qlab._base.progress import progress

AREAS = ("kernels", "sweep", "svm", "pe", "calls", "tdos", "monitor", "hardware")
SCALES = ("quick", "usual", "large")
COLUMNS = [
    "area",
    "scale",
    "task",
    "case",
    "peer",
    "qlab_seconds",
    "peer_seconds",
    "ratio",
    "peer_time",
    "qlab_megabytes",
]


def run_benchmarks(areas: Sequence[str], scales: Sequence[str]) -> pd.DataFrame:
    """One row a race. `ratio` is the peer's time over qlab's, so above 1 qlab is faster."""
    for what, chosen, known in (("areas", areas, AREAS), ("scales", scales, SCALES)):
        if not set(chosen) <= set(known):
            raise ValueError(f"{what} must be among {', '.join(known)}; got {list(chosen)}.")
    rows = [
        {"area": area, "scale": scale} | row
        for area, scale in progress([(area, scale) for area in areas for scale in scales], "Benchmarks")
        for row in import_module(f"qlab.bench.{area}").benchmark(scale)
    ]
    frame = pd.DataFrame(rows)
    return frame.reindex(columns=[*COLUMNS, *frame.columns.difference(COLUMNS)])


def against_best_peer(races: pd.DataFrame) -> pd.DataFrame:
    """For each case, the race against its fastest peer. Yardsticks, which do another job, are no peers."""
    real = races[races["peer_time"].isin(["measured", "extrapolated"])]
    return real.loc[real.groupby(["task", "case"], sort=False)["ratio"].idxmin()]
