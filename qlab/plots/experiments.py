"""Figures of sweeps, comparisons and benchmarks."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qlab._base.metrics import half_width
from qlab.plots.style import colour

FLOOR = 1e-6
GOAL = 2


def intervals(
    ax: Axes, ends: Mapping[str, tuple[float, float, float]], label: str, zero: bool = True
) -> Axes:
    """A line in percent for each name's (mean, low, high). The name's first word gives the colour."""
    for place, (name, (mean, low, high)) in enumerate(ends.items()):
        shade = colour(name if name == "rbf wide" else name.replace(",", " ").split()[0])
        ax.hlines(place, 100 * low, 100 * high, color=shade)
        ax.plot(100 * mean, place, "D" if name.startswith(("quantum", "classical")) else "o", color=shade)
    if zero:
        ax.axvline(0, color="#999999", linewidth=1)
    ax.set_yticks(range(len(ends)), list(ends), parse_math=False)
    ax.set(ylim=(len(ends) - 0.5, -0.5), xlabel=label)
    return ax


def scores_by_size(ax: Axes, scores: pd.DataFrame, metric: str, label: str, title: str) -> Axes:
    """`scores` has train, test, kernel and the metric. Bars are 95% intervals over the rows of one point."""
    kernels = scores["kernel"].unique()
    sns.pointplot(
        x=scores["train"].astype(str) + "/" + scores["test"].astype(str),
        y=scores[metric],
        hue=scores["kernel"],
        palette={kernel: colour(kernel.split(",")[0]) for kernel in kernels},
        errorbar=lambda values: values.mean() + half_width(values) * np.array([-1, 1]),
        dodge=0.15 * (len(kernels) > 1),
        linewidth=1.5,
        ax=ax,
    )
    ax.set(xlabel="Rows (train/test)", ylabel=label, title=title)
    ax.tick_params("x", labelsize=8)
    ax.legend(title=None)
    return ax


def spectra(ax: Axes, shares: Mapping[str, np.ndarray]) -> Axes:
    """Eigenvalues by rank, on logarithmic axes."""
    for name, values in shares.items():
        ax.loglog(np.arange(1, len(values) + 1), values.clip(min=FLOOR / 10), color=colour(name), label=name)
    ax.set(xlabel="Rank of the eigenvalue", ylabel="Share of all eigenvalues' sum", ylim=(FLOOR, 1))
    ax.legend()
    return ax


def speed_ratios(timings: pd.DataFrame) -> Figure:
    """A dot for each case, hollow where the peer's time is extrapolated."""
    figure, ax = plt.subplots(figsize=(9.5, 1 + 0.22 * len(timings)))
    for place, (ratio, peer_time) in enumerate(timings[["ratio", "peer_time"]].to_numpy()):
        fill = "full" if peer_time == "measured" else "none"
        ax.plot(ratio, place, "o", color="C0" if ratio >= GOAL else "C1", fillstyle=fill)
        ax.annotate(f"{ratio:,.1f}×", (ratio, place), (7, -3), textcoords="offset points", fontsize=8)
    ax.axvline(1, color="black", linewidth=1)
    ax.axvline(GOAL, color="grey", linewidth=1, linestyle="--")
    ax.set_yticks(range(len(timings)), timings["task"] + ": " + timings["case"], fontsize=8)
    ax.set(xscale="log", xlabel="Fastest peer's time ÷ qlab's time", ylim=(len(timings) - 0.4, -0.6))
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.set_xlim(right=4 * max(timings["ratio"].max(), GOAL))
    return figure


def gram_growth(scaling: pd.DataFrame) -> Figure:
    """The time and the memory of `gram_scaling`, by the number of calls."""
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4))
    for ax, cost, label in zip(axes, ("seconds", "peak_mib"), ("Time (s)", "Peak memory (MiB)"), strict=True):
        for kernel, rows in scaling.groupby("kernel"):
            shade = colour(str(kernel))
            ax.loglog(rows["N"], rows[f"gram_{cost}"], "o-", color=shade, label=f"{kernel}, whole matrix")
            ax.loglog(rows["N"], rows[f"qknn_{cost}"], "s--", color=shade, label=f"{kernel}, QKNN scores")
        ax.set(xlabel="Calls, N", ylabel=label)
    axes[0].legend(fontsize=8)
    return figure
