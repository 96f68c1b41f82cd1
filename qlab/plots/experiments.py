"""Figures of sweeps, comparisons and benchmarks."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from qlab._base.metrics import mean_scores
from qlab.plots.style import colour

FLOOR = 1e-6
GOAL = 2
LEGEND_LETTERS = 50  # across a panel


def intervals(
    ax: Axes, ends: Mapping[str, tuple[float, float, float]], label: str, zero: bool = True
) -> Axes:
    """Draw a line in percent for each estimate and its interval.

    Parameters
    ----------
    ax : Axes
        Where to draw.
    ends : dict
        Each name's (mean, low, high), as shares. The name's first word gives the colour.
    label : str
        Of the horizontal axis.
    zero : bool
        Whether to mark 0, as for differences.
    """
    for place, (name, (mean, low, high)) in enumerate(ends.items()):
        shade = colour(name if name == "rbf wide" else name.replace(",", " ").split()[0])
        ax.hlines(place, 100 * low, 100 * high, color=shade)
        ax.plot(100 * mean, place, "D" if name.startswith(("quantum", "classical")) else "o", color=shade)
    if zero:
        ax.axvline(0, color="#999999", linewidth=1)
    ax.set_yticks(range(len(ends)), list(ends))
    ax.set(ylim=(len(ends) - 0.5, -0.5), xlabel=label)
    return ax


def scores_by_size(ax: Axes, scores: pd.DataFrame, metric: str, label: str, title: str) -> Axes:
    """Draw each kernel's mean score against the number of rows, with the 95% intervals of `Sweep.means`.

    Parameters
    ----------
    ax : Axes
        Where to draw.
    scores : DataFrame
        Rows of a sweep's `scores` or of `published_scores`.
    metric : str
        The column to draw.
    label, title : str
        Of the vertical axis, and of the panel.
    """
    sizes = scores["train"].astype(str) + "/" + scores["test"].astype(str)
    places, ticks = pd.factorize(sizes)
    means = mean_scores(scores.assign(place=places), ["kernel", "place"], metric)
    kernels = scores["kernel"].unique()
    marks: dict[str, Any] = defaultdict(lambda: cycle(["o-", "s--", "^:", "D-."]))
    for kernel, shift in zip(kernels, np.linspace(-0.1, 0.1, len(kernels) + 2)[1:-1], strict=True):
        points = means.loc[kernel]
        family = kernel.split(",")[0]  # its settings share its colour, and differ in their marks
        style = {"color": colour(family), "fmt": next(marks[family]), "markersize": 4, "label": kernel}
        ax.errorbar(points.index + shift, points["mean"], points["half_width"].fillna(0), **style)
    ax.set_xticks(range(len(ticks)), ticks, fontsize=8)
    ax.set(xlabel="Rows (train/test)", ylabel=label, title=title, xlim=(-0.5, len(ticks) - 0.5))
    across = max(1, LEGEND_LETTERS // (6 + max(map(len, kernels))))
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=across)
    return ax


def spectra(ax: Axes, shares: Mapping[str, np.ndarray]) -> Axes:
    """Draw eigenvalues by rank, on logarithmic axes.

    Parameters
    ----------
    ax : Axes
        Where to draw.
    shares : dict
        Each kernel's `diagnostics.spectrum`, by name.
    """
    for name, values in shares.items():
        ax.loglog(np.arange(1, len(values) + 1), values.clip(min=FLOOR / 10), color=colour(name), label=name)
    ax.set(xlabel="Rank of the eigenvalue", ylabel="Share of all eigenvalues' sum", ylim=(FLOOR, 1))
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def speed_ratios(timings: pd.DataFrame) -> Figure:
    """Draw a dot for each benchmark, at its peer's time over qlab's.

    Parameters
    ----------
    timings : DataFrame
        With the columns `task`, `case`, `ratio` and `peer_time`.
    """
    figure, ax = plt.subplots(figsize=(9.5, 1.4 + 0.22 * len(timings)))
    for place, (ratio, peer_time) in enumerate(timings[["ratio", "peer_time"]].to_numpy()):
        fill = "full" if peer_time == "measured" else "none"
        ax.plot(ratio, place, "o", color="C0" if ratio >= GOAL else "C1", fillstyle=fill)
    ax.axvline(1, color="black", linewidth=1)
    ax.axvline(GOAL, color="grey", linewidth=1, linestyle="--")
    ax.set_yticks(range(len(timings)), timings["task"] + ": " + timings["case"], fontsize=8)
    ax.secondary_yaxis("right").set_ticks(
        range(len(timings)), timings["ratio"].map("{:,.1f}×".format), size=8
    )
    ax.set(xscale="log", xlabel="Fastest peer's time ÷ qlab's time", ylim=(len(timings) - 0.4, -0.6))
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.xaxis.set_minor_formatter("")
    keys: dict[str, Any] = {
        f"At least {GOAL}× as fast": ("C0", "full"),
        f"Under {GOAL}×": ("C1", "full"),
        "Peer's time extrapolated": ("grey", "none"),
    }
    dots = [Line2D([], [], color=shade, fillstyle=fill, marker="o", ls="") for shade, fill in keys.values()]
    figure.legend(dots, keys, loc="outside upper right", ncols=len(keys))
    return figure


def gram_growth(scaling: pd.DataFrame) -> Figure:
    """Draw time and memory against the number of calls.

    Parameters
    ----------
    scaling : DataFrame
        What `bench.gram_scaling` gives.
    """
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4))
    for ax, cost, label in zip(axes, ("seconds", "peak_mib"), ("Time (s)", "Peak memory (MiB)"), strict=True):
        for kernel, rows in scaling.groupby("kernel"):
            shade = colour(str(kernel))
            ax.loglog(rows["N"], rows[f"gram_{cost}"], "o-", color=shade, label=f"{kernel}, whole matrix")
            ax.loglog(rows["N"], rows[f"qknn_{cost}"], "s--", color=shade, label=f"{kernel}, QKNN scores")
        ax.set(xlabel="Calls, N", ylabel=label)
    axes[0].legend(fontsize=8)
    return figure
