"""Maps and rhythms of calls, and the verdicts of the TDoS detectors."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import shapely
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from qlab.plots.style import PALETTE, colour
from qlab.tdos.region import Region, placed, positions

GROUP_COLOURS = {"normal": "#555555", "benign": PALETTE[0], "attack": PALETTE[1]}
MAP_CELLS = 80  # along the longer side
Named = Mapping[str, pd.DataFrame]


def _panels(named: Mapping[str, Any], height: float, width: float = 3.2) -> tuple[Figure, zip]:
    """A titled panel for each name, three to a row and on shared scales, paired with its item."""
    rows, columns = -(-len(named) // 3), min(len(named), 3)
    size = (width * columns + 1, height * rows + 0.4)
    figure, axes = plt.subplots(rows, columns, figsize=size, sharey=True, squeeze=False)
    for ax, name in zip(axes.flat, named, strict=False):
        ax.set_title(name)
    return figure, zip(axes.flat, named.values(), strict=False)


def call_maps(named: Named, region: Region) -> Figure:
    """Map tables of calls side by side, as the calls in each square cell on one scale.

    Parameters
    ----------
    named : mapping
        Tables of calls by name.
    region : Region
        The area, whose border is drawn.
    """
    west, south, east, north = region.geometry.bounds
    aspect = 1 / np.cos(np.radians((south + north) / 2))  # a kilometre is as long either way
    sides = np.array([north - south, (east - west) / aspect])
    bins = np.ceil(MAP_CELLS * sides / sides.max()).astype(int)
    border = list(map(shapely.get_coordinates, shapely.get_rings(shapely.get_parts(region.geometry))))
    view: dict[str, Any] = {"extent": (west, east, south, north), "origin": "lower", "aspect": aspect}
    scale = LogNorm(0.8, 10)
    figure, panels = _panels(named, 2.6)
    for ax, calls in panels:
        lon, lat = positions(placed(calls))
        counts = np.histogram2d(lat, lon, bins, [(south, north), (west, east)])[0]
        scale.vmax = max(scale.vmax or 0, counts.max())
        ax.add_collection(LineCollection(border, colors="#555555", lw=0.6))
        image = ax.imshow(counts, "magma_r", scale, interpolation="nearest", **view)
        ax.set(xlabel="Longitude (°)", ylabel="Latitude (°)")
        ax.locator_params("x", nbins=4)
        ax.label_outer()
    figure.colorbar(image, ax=figure.axes, label="Calls a cell", format="{x:g}", shrink=0.7)
    return figure


def hourly_curves(named: Named) -> Figure:
    """Draw the mean number of calls in each hour of the day.

    Parameters
    ----------
    named : mapping
        Tables of calls by name.
    """
    figure, ax = plt.subplots(figsize=(7, 3))
    for name, calls in named.items():
        counts = np.bincount(calls["time"].dt.hour, minlength=24)
        ax.plot(np.arange(24) + 0.5, counts / calls["time"].dt.normalize().nunique(), ".-", label=name)
    ax.set(xticks=range(0, 25, 3), xlabel="Hour of the day", ylim=(0, None), ylabel="Calls an hour")
    ax.legend()
    return figure


def call_timelines(named: Named, days: int = 28) -> Figure:
    """Draw the calls in each clock hour, over the days round each table's busiest hour.

    Parameters
    ----------
    named : mapping
        Tables of calls by name.
    days : int
        The number of days to show.
    """
    figure, panels = _panels(named, 1.9)
    for ax, calls in panels:
        hour = calls["time"].to_numpy("datetime64[h]").view(np.int64)
        counts = np.bincount(hour - hour.min() // 24 * 24)
        first = 24 * max(0, min(int(counts.argmax()) // 24 - days // 2, len(counts) // 24 - days))
        shown = counts[first : first + 24 * days]
        ax.stairs(shown, (first + np.arange(len(shown) + 1)) / 24, fill=True, edgecolor=PALETTE[0], lw=0.5)
    ax.set_yscale("symlog", linthresh=10)
    ax.yaxis.set_major_formatter("{x:g}")
    figure.supxlabel("Day of the period", fontsize="medium")
    figure.supylabel("Calls an hour", fontsize="medium")
    return figure


def z_by_case(verdicts: pd.DataFrame, threshold: float) -> Figure:
    """Draw a panel for each detector, with its Z for each case and baseline.

    Parameters
    ----------
    verdicts : DataFrame
        The result of `qlab.tdos.evaluate`.
    threshold : float
        The Z to mark with a line.
    """
    normal = verdicts["group"] == "normal"
    cases = pd.concat([verdicts[normal].sort_values("case", kind="stable"), verdicts[~normal]])
    height = 0.8 + 0.19 * cases["case"].nunique()
    figure, panels = _panels(dict(list(cases.groupby("detector", sort=False))), height, 4.2)
    for ax, rows in panels:
        sns.scatterplot(rows, x="z", y="case", hue="group", palette=GROUP_COLOURS, alpha=0.7, ax=ax)
        ax.get_legend().set_visible(False)
        ax.axvline(threshold, color="black", lw=0.8, ls="--")
        ax.set_xscale("symlog", linthresh=5, linscale=1.5)
        ax.set(xticks=[-5, 0, 2, 5, 20, 100], xlabel="Z (logarithmic beyond ±5)", ylabel="Case")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.grid(axis="y", alpha=0.3)
    sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1), title=None)
    return figure


def rates_by_threshold(sensitivity: pd.DataFrame) -> Figure:
    """Draw the false positives and the missed attacks against the threshold, with a line for each detector.

    Parameters
    ----------
    sensitivity : DataFrame
        The result of `qlab.tdos.threshold_sensitivity`.
    """
    palette = {name: colour(name) for name in sensitivity.index.unique("detector")}
    figure, panels = _panels({"False positives": "FPR", "Missed attacks": "FNR"}, 2.8, 4.2)
    for ax, rate in panels:
        sns.lineplot(sensitivity, x="threshold", y=rate, hue="detector", palette=palette, ax=ax)
        ax.get_legend().set_visible(False)
        ax.set(xscale="log", xticks=[1, 2, 5, 10, 20, 50, 100], xlabel="Threshold on Z", ylabel="Rate")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1), title=None)
    return figure
