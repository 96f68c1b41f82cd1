"""Timelines, maps and detection curves of the monitor."""

import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from qlab.plots.calls import call_map
from qlab.plots.style import colour

ALERT, CALM, EXPECTED = "#D55E00", "#A9B4BE", "#0B3C5D"


def timeline(ax: Axes, steps: pd.DataFrame, alerts: pd.DataFrame | None = None) -> Axes:
    """`Monitor.timeline` as bars under the expected line. Steps of an episode are coloured."""
    width = steps.index[1] - steps.index[0]
    edges = mdates.date2num(steps.index.append(steps.index[-1:] + width))
    ax.stairs(steps["observed"], edges, fill=True, color=CALM, label="Calls")
    ax.plot((edges[1:] + edges[:-1]) / 2, steps["expected"], color=EXPECTED, lw=1.6, label="Expected")
    if alerts is not None:
        inside = np.zeros(len(steps), bool)
        for raised, ended in zip(alerts["raised"], alerts["ended"].fillna(steps.index[-1]), strict=True):
            inside |= (steps.index + width > raised) & (steps.index <= ended)
        ax.stairs(steps["observed"] * inside, edges, fill=True, color=ALERT, label="During an alert")
    time_axis(ax).set(xlim=edges[[0, -1]], ylabel=f"Calls in {width / pd.Timedelta(minutes=1):g} minutes")
    ax.legend(loc="upper left")
    return ax


def time_axis(ax: Axes) -> Axes:
    locator = mdates.AutoDateLocator(maxticks=9)
    ax.xaxis.set(
        major_locator=locator, major_formatter=mdates.ConciseDateFormatter(locator, show_offset=False)
    )
    ax.set_xlabel("Local time")
    return ax


def episode_map(ax: Axes, history: pd.DataFrame, calls: pd.DataFrame) -> Axes:
    """The calls of an episode as dots, over the history in grey."""
    call_map(ax, history, colourbar=False, cells=70)
    ax.images[0].set(cmap="Greys", alpha=0.45)
    ax.scatter(calls["lon"], calls["lat"], s=16, color=ALERT, edgecolor="white", linewidth=0.4)
    return ax


def surge_figure(
    steps: pd.DataFrame, alerts: pd.DataFrame, history: pd.DataFrame, calls: pd.DataFrame, title: str
) -> Figure:
    """The largest of `alerts` on a timeline, with the moment that it was raised, and its calls on a map."""
    alert = alerts.loc[(alerts["total_observed"] - alerts["total_expected"]).idxmax()]
    figure, (left, right) = plt.subplots(1, 2, figsize=(11.5, 4.3), dpi=130, width_ratios=(2.1, 1))
    figure.suptitle(title, x=0.005, ha="left", fontsize=13, fontweight="bold")
    timeline(left, steps, alerts)
    top = steps["observed"].max()
    left.axvline(alert["raised"], color="black", lw=0.9)
    span = (
        f"in {alert['signal'].removeprefix('volume ')}"
        if "volume" in alert["signal"]
        else f"({alert['signal']})"
    )
    expected = round(alert["expected"], None if alert["expected"] >= 10 else 1)
    left.annotate(
        f"Alert raised at {alert['raised']:%H:%M}:\n{alert['observed']} calls {span},\n{expected} expected",
        (mdates.date2num(alert["raised"]), 0.72 * top),
        (-26, 0),
        textcoords="offset points",
        ha="right",
        fontsize=11,
        va="center",
        bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.85},
        arrowprops={"arrowstyle": "->", "lw": 0.9},
    )
    ended = alert["ended"] if pd.notna(alert["ended"]) else calls["time"].max()
    episode = calls[calls["time"].between(alert["raised"], ended)]
    episode_map(right, history, episode).set_title(
        f"The {len(episode):,} calls during the alert\n(history in grey)"
    )
    return figure


def detection_curves(ax: Axes, table: pd.DataFrame) -> Axes:
    """Share caught against size, with Wilson bands. Columns: detector, calls, caught, low and high."""
    for name, rows in table.groupby("detector", sort=False):
        shade, width = colour(str(name)), 2.4 if name == "monitor" else 1.2
        label = f"QKNN, {name}" if name in ("quantum", "harmonic") else name
        ax.plot(rows["calls"], rows["caught"], marker=".", label=label, color=shade, lw=width)
        ax.fill_between(rows["calls"], rows["low"], rows["high"], color=shade, alpha=0.1, lw=0)
    ax.set(xlabel="Extra calls in 15 minutes", ylabel="Attacks caught", ylim=(-0.02, 1.02))
    ax.set_xticks(table["calls"].unique())
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return ax
