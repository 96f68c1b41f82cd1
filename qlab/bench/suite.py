"""All the benchmarks, as one table."""

from collections.abc import Sequence
from importlib import import_module

import pandas as pd

from qlab._base.progress import progress

AREAS = (
    "kernels",
    "wide",
    "training",
    "sweep",
    "svm",
    "tables",
    "pe",
    "calls",
    "tdos",
    "monitor",
    "hardware",
)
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
    """Time qlab against its peers on the same input, after checking that their answers agree.

    Parameters
    ----------
    areas : sequence of str
        Any of "kernels", "wide", "training", "sweep", "svm", "tables", "pe", "calls", "tdos", "monitor" and
        "hardware". An empty list means all.
    scales : sequence of str
        Any of "quick", "usual" and "large", which is about ten times the usual size.

    Returns
    -------
    DataFrame
        A row for each case and peer. `ratio` is the peer's time over qlab's.
    """
    areas = areas or AREAS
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


def against_best_peer(timings: pd.DataFrame) -> pd.DataFrame:
    """Keep the fastest peer of each case. Yardsticks, which do another job, are no peers.

    Parameters
    ----------
    timings : DataFrame
        The result of `run_benchmarks`.
    """
    real = timings[timings["peer_time"].isin(["measured", "extrapolated"])]
    return real.loc[real.groupby(["task", "case"], sort=False)["ratio"].idxmin()]


def ratios_by_peer(timings: pd.DataFrame) -> pd.DataFrame:
    """Give a row for each case, with qlab's own cost and each peer's ratio in words.

    Parameters
    ----------
    timings : DataFrame
        The result of `run_benchmarks`.
    """
    marks = (
        timings["peer_time"].map({"extrapolated": " (extrapolated)", "yardstick": " (yardstick)"}).fillna("")
    )
    ratios = timings["ratio"].map(lambda ratio: f"{ratio:,.{0 if ratio >= 10 else 1}f}×") + marks
    words = timings["peer"] + ": " + ratios.where(timings["peer_time"] != "absent", "absent")
    cases = timings.assign(peers=words).groupby(["task", "case"], sort=False)
    return cases.agg({"qlab_seconds": "first", "qlab_megabytes": "first", "peers": "; ".join}).reset_index()
