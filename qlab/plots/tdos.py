"""Figures for scenarios and for the detectors' verdicts."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm
from matplotlib.ticker import FixedLocator, NullFormatter, PercentFormatter

from qlab.plots.style import PALETTE, colour
from qlab.tdos.geo import times

GROUP_COLOURS = {"normal": "#555555", "benign": PALETTE[0], "attack": PALETTE[1]}
Z_LIMIT = 100


def hourly_counts(ax: Axes, calls: pd.DataFrame, title: str = "", days: int = 28) -> Axes:
    """Calls in each clock hour, over the `days` round the busiest one."""
    hour = times(calls).astype("datetime64[h]").view(np.int64)
    counts = np.bincount(hour - hour.min() // 24 * 24)
    first = 24 * max(0, min(int(counts.argmax()) // 24 - days // 2, len(counts) // 24 - days))
    shown = counts[first : first + 24 * days]
    ax.stairs(shown, (first + np.arange(len(shown) + 1)) / 24, fill=True, edgecolor=PALETTE[0], lw=0.5)
    ax.set(title=title, xlabel="Day of the period", ylabel="Calls an hour")
    return ax


def by_cluster(ax: Axes, calls: pd.DataFrame, column: str, label: str) -> Axes:
    """How a column of seconds is spread, for clustered calls and for the others."""
    for flag, name in ((True, "clustered"), (False, "not clustered")):
        values = calls.loc[(calls["IS_CLUSTER"] == flag) & (calls[column] > 0), column]
        if len(values):
            shares = np.linspace(0, 1, 200)
            ax.plot(values.quantile(shares), shares, label=name)
    ax.set(xscale="log", xlabel=label, ylabel="Share of calls at or below")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend()
    return ax


def z_by_case(ax: Axes, verdicts: pd.DataFrame, threshold: float, title: str = "") -> Axes:
    """One detector's Z for each case, a point a baseline."""
    normal = verdicts["group"] == "normal"
    cases = pd.Index([*sorted(verdicts["case"][normal].unique()), *verdicts["case"][~normal].unique()])
    for group, rows in verdicts.groupby("group", sort=False):
        ax.scatter(
            rows["z"], cases.get_indexer(rows["case"]), 18, GROUP_COLOURS[group], alpha=0.7, label=group
        )
    ax.axvline(threshold, color="black", lw=0.8, ls="--")
    ax.set_xscale("symlog", linthresh=5, linscale=1.5)
    ax.xaxis.set_major_locator(FixedLocator([-100, -20, -5, -2, 0, 2, 5, 20, 100]))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set(title=title, xlabel="Z (logarithmic beyond ±5)", ylim=(len(cases) - 0.5, -0.5))
    ax.set_yticks(range(len(cases)), cases)
    ax.grid(axis="y", alpha=0.3)
    return ax


def z_grid(ax: Axes, table: pd.DataFrame) -> Axes:
    """A table of Z, cases down and detectors across, as coloured cells with their numbers."""
    norm = SymLogNorm(2, vmin=-Z_LIMIT, vmax=Z_LIMIT)
    ax.imshow(table, cmap="RdBu_r", norm=norm, aspect="auto")
    for (row, column), z in np.ndenumerate(table.to_numpy()):
        ink = "white" if abs(z) > 15 else "black"
        ax.text(column, row, f"{z:z.1f}" if abs(z) < 100 else f"{z:.0f}", ha="center", va="center", color=ink)
    ax.set_xticks(range(table.shape[1]), [name.replace(" ", "\n") for name in table.columns])
    ax.set_yticks(range(len(table)), table.index)
    ax.set(xlabel="Detector", ylabel="Scenario")
    return ax


def confusion(ax: Axes, counts: pd.Series, title: str = "") -> Axes:
    """The paper's Figure 3, from one row of `error_rates`."""
    matrix = counts[["TN", "FP", "FN", "TP"]].to_numpy(dtype=int).reshape(2, 2)
    ax.imshow(matrix, cmap="Blues", vmin=0, vmax=2 * max(matrix.max(), 1))
    for (row, column), count in np.ndenumerate(matrix):
        ax.text(column, row, str(count), ha="center", va="center", fontsize=14)
    ax.set_xticks([0, 1], ["no alert", "alert"])
    ax.set_yticks([0, 1], ["normal or\nbenign", "attack"])
    ax.set(title=title, xlabel="Verdict (data sets)", ylabel="Truth")
    return ax


def rate_by_threshold(ax: Axes, sensitivity: pd.DataFrame, rate: str, label: str) -> Axes:
    """A column of `threshold_sensitivity`, one line a detector."""
    for detector, rows in sensitivity[rate].groupby("detector", sort=False):
        ax.plot(rows.droplevel("detector"), color=colour(detector), label=detector, alpha=0.85)
    ax.set(xscale="log", xlabel="Threshold on Z", ylabel=label, ylim=(-0.02, 1.02))
    ax.set_xticks([1, 2, 5, 10, 20, 50, 100])
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return ax


def rate_intervals(ax: Axes, rates: pd.DataFrame, rate: str, label: str) -> Axes:
    """A rate of `error_rates` with its Wilson interval, one row a detector."""
    colours = [colour(detector) for detector in rates.index]
    ax.hlines(rates.index, rates[f"{rate} low"], rates[f"{rate} high"], colours)
    ax.scatter(rates[rate], rates.index, c=colours)
    ax.set(xlabel=label, xlim=(-0.02, 1.02), ylim=(len(rates) - 0.5, -0.5))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return ax
