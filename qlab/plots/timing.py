"""Figures of the benchmarks."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from qlab.plots.style import colour

__all__ = ["gram_growth", "speed_ratios"]

GOAL = 2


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
