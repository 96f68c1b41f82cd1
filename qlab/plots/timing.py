"""Figures of the benchmarks."""

import pandas as pd
from matplotlib.axes import Axes

from qlab.plots.style import colour

GOAL = 2


def speed_ratios(ax: Axes, races: pd.DataFrame) -> Axes:
    """A dot for each race, hollow where the peer's time is extrapolated."""
    for place, race in enumerate(races.itertuples()):
        shade = "C0" if race.ratio >= GOAL else "C1"
        ax.plot(
            race.ratio, place, "o", color=shade, fillstyle="full" if race.peer_time == "measured" else "none"
        )
        ax.annotate(
            f"{race.ratio:,.1f}×", (race.ratio, place), (7, -3), textcoords="offset points", fontsize=8
        )
    ax.axvline(1, color="black", linewidth=1)
    ax.axvline(GOAL, color="grey", linewidth=1, linestyle="--")
    ax.set_yticks(range(len(races)), races["task"] + ": " + races["case"], fontsize=8)
    ax.set(xscale="log", xlabel="Fastest peer's time ÷ qlab's time", ylim=(len(races) - 0.4, -0.6))
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.set_xlim(right=4 * max(races["ratio"].max(), GOAL))
    return ax


def growth(ax: Axes, scaling: pd.DataFrame, gram: str, qknn: str, label: str) -> Axes:
    """The columns `gram` and `qknn` of `gram_scaling`, by the number of calls."""
    for kernel, rows in scaling.groupby("kernel"):
        ax.loglog(rows["N"], rows[gram], "o-", color=colour(str(kernel)), label=f"{kernel}, whole matrix")
        ax.loglog(rows["N"], rows[qknn], "s--", color=colour(str(kernel)), label=f"{kernel}, QKNN scores")
    ax.set(xlabel="Calls, N", ylabel=label)
    ax.legend(fontsize=8)
    return ax
