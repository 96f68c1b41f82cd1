"""Timelines, maps and detection curves of the monitor, and the page that shows a supervisor its alerts."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib as mpl
import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from qlab._base.progress import progress
from qlab._base.storage import write_text
from qlab.monitor import Monitor
from qlab.monitor.signals import CLASSES
from qlab.plots.style import STYLE, colour

ALERT, CALM, EXPECTED = "#D55E00", "#A9B4BE", "#0B3C5D"
MAP_CELLS = 60
MOST_CALLS = 2000  # listed for one alert
LISTED = ["time", "number", "trunk", "wait", "duration", "abandoned", "lat", "lon"]
COARSE, EXACT = 2, 5  # decimals of a degree: about a kilometre, and about a metre


def timeline(ax: Axes, steps: pd.DataFrame, alerts: pd.DataFrame | None = None) -> Axes:
    """Draw a log's calls as bars, under the line of the expected calls.

    Parameters
    ----------
    ax : Axes
        Where to draw.
    steps : DataFrame
        From `Monitor.timeline`.
    alerts : DataFrame, optional
        The steps during these are coloured.
    """
    width = steps.index[1] - steps.index[0]
    edges = mdates.date2num(steps.index.append(steps.index[-1:] + width))
    ax.stairs(steps["observed"], edges, fill=True, color=CALM, label="Calls")
    ax.plot((edges[1:] + edges[:-1]) / 2, steps["expected"], color=EXPECTED, lw=1.6, label="Expected")
    if alerts is not None:
        inside = np.zeros(len(steps), bool)
        for raised, ended in zip(alerts["raised"], alerts["ended"].fillna(steps.index[-1]), strict=True):
            inside |= (steps.index + width > raised) & (steps.index <= ended)
        ax.stairs(steps["observed"] * inside, edges, fill=True, color=ALERT, label="During an alert")
    locator = mdates.AutoDateLocator(minticks=3, maxticks=9)
    ax.xaxis.set(
        major_locator=locator, major_formatter=mdates.ConciseDateFormatter(locator, show_offset=False)
    )
    ax.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    minutes = width / pd.Timedelta(minutes=1)
    ax.set(xlim=edges[[0, -1]], xlabel="Time", ylabel=f"Calls in {minutes:g} minutes")
    _legend_above(ax)
    return ax


def _legend_above(ax: Axes) -> None:
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, borderaxespad=0.1)


def episode_map(ax: Axes, history: pd.DataFrame, calls: pd.DataFrame) -> Axes:
    """Draw calls as dots, larger where several share a spot, over the history in grey.

    Parameters
    ----------
    ax : Axes
        Where to draw.
    history, calls : DataFrame
        With `lon` and `lat`. The title counts the calls that could not be shown.
    """
    usual, dots = (each[["lon", "lat"]].dropna() for each in (history, calls))
    low, high = (pd.concat([usual.quantile(end), dots.median()], axis=1) for end in (0.002, 0.998))
    low, high = low.min(axis=1), high.max(axis=1)
    # The map grows to take in the calls, but not for a stray in another country.
    near = dots[((dots >= 2 * low - high - 0.01) & (dots <= 2 * high - low + 0.01)).all(axis=1)]
    corners = pd.concat([near, pd.DataFrame([low, high])]).agg(["min", "max"])
    bounds = (corners + np.outer([-1, 1], 0.04 * corners.diff().iloc[1] + 0.002)).to_numpy().T
    counts = np.histogram2d(usual["lon"], usual["lat"], MAP_CELLS, bounds)[0].T
    aspect = 1 / np.cos(np.radians(bounds[1].mean()))  # a kilometre is as long either way
    ax.imshow(
        np.log1p(counts), "Greys", alpha=0.45, aspect=aspect, origin="lower", extent=tuple(bounds.ravel())
    )
    spots = near.round(4).value_counts().reset_index()
    ax.scatter(
        spots["lon"], spots["lat"], 28 * spots["count"] ** 0.6, ALERT, edgecolor="white", linewidth=0.4
    )
    left_out = {"without a position": len(calls) - len(dots), "beyond the map": len(dots) - len(near)}
    notes = "".join(f"\n{count:,} more {why}" for why, count in left_out.items() if count)
    ax.set_title(f"{len(near):,} calls (history in grey){notes}", fontsize="medium")
    ax.set(xlabel="Longitude (°)", ylabel="Latitude (°)")
    ax.locator_params(nbins=4)
    ax.ticklabel_format(useOffset=False)
    return ax


def surge_figure(
    steps: pd.DataFrame,
    alert: pd.Series,
    history: pd.DataFrame,
    calls: pd.DataFrame,
    title: str = "",
    figure: Figure | None = None,
) -> Figure:
    """Draw one alert: its calls on the timeline and, if it has a place, on a map.

    Parameters
    ----------
    steps : DataFrame
        From `Monitor.timeline`, cut to the hours to show.
    alert : Series
        One row of a table of alerts.
    history : DataFrame
        Ordinary calls, for the map's background.
    calls : DataFrame
        From `Monitor.alert_calls`.
    title : str
        Above the figure.
    figure : Figure, optional
        An empty one to draw on, instead of a new one of pyplot's.
    """
    placed = pd.notna(alert["lon"]) and calls["lon"].notna().any()
    ratios = (2.1, 1) if placed else (1,)
    figure = figure or plt.figure(figsize=(11, 4), layout="constrained")
    figure.subplots(1, len(ratios), width_ratios=ratios)
    figure.suptitle(title, x=0.005, ha="left", fontweight="bold")
    ax = timeline(figure.axes[0], steps)
    edges = np.linspace(*ax.get_xlim(), len(steps) + 1)
    if len(calls):
        own = np.histogram(mdates.date2num(calls["time"]), edges - 1e-8)[0]  # a call on an edge goes right
        ax.stairs(own, edges, fill=True, color=ALERT, label=f"The alert's calls ({len(calls):,})")
    raised = f"Raised at {alert['raised']:%H:%M}"
    ax.axvline(alert["raised"], color="black", lw=0.9, ls="--", label=raised)
    _legend_above(ax)
    if placed:
        episode_map(figure.axes[1], history, calls)
    return figure


def detection_curves(ax: Axes, table: pd.DataFrame) -> Axes:
    """Draw the share of attacks caught against their size, with the monitor's 95% interval as a band.

    Parameters
    ----------
    ax : Axes
        Where to draw.
    table : DataFrame
        With the columns `detector`, `calls`, `caught`, `low` and `high`.
    """
    for name, rows in table.groupby("detector", sort=False):
        shade, width = colour(str(name)), 2.4 if name == "monitor" else 1.2
        label = f"QKNN, {name}" if name in ("quantum", "harmonic") else name
        ax.plot(rows["calls"], rows["caught"], marker=".", label=label, color=shade, lw=width)
        if name == "monitor":  # a band for each would merge into one
            ax.fill_between(rows["calls"], rows["low"], rows["high"], color=shade, alpha=0.15, lw=0)
    ax.set(xlabel="Extra calls", ylabel="Attacks caught", ylim=(-0.02, 1.02), xticks=table["calls"].unique())
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return ax


def write_alert_page(
    path: str | Path,
    monitor: Monitor,
    alerts: pd.DataFrame,
    calls: pd.DataFrame,
    notes: Sequence[str] = (),
    exact_positions: bool = False,
) -> None:
    """Write one page for a supervisor, worst alert first. It loads nothing from outside, so it can be mailed.

    Parameters
    ----------
    path : str or Path
        The HTML file.
    monitor : Monitor
        The one that found the alerts.
    alerts : DataFrame
        From its `scan` or `replay`.
    calls : DataFrame
        The log that they were found in.
    notes : sequence of str
        Sentences for the end of the page, on how the log was read.
    exact_positions : bool
        Whether to show positions to the metre, and not to about a kilometre.
    """
    steps = monitor.timeline(calls, 5) if len(alerts) else pd.DataFrame()
    background, sections = calls.iloc[:: len(calls) // 50_000 + 1], []
    decimals = EXACT if exact_positions else COARSE
    for _, alert in progress(alerts.iterrows(), "Drawing alerts", len(alerts)):
        own = monitor.alert_calls(alert, calls, whole=True)
        if alert["kind"] == "feed":  # it is about the calls that did not come
            own = own[:0]
        own = own.round({"lat": decimals, "lon": decimals})
        listed = own[:MOST_CALLS].filter(LISTED).dropna(axis=1, how="all")
        chart = _chart(steps, alert, background, own)
        sections.append({**alert, **_findings(monitor, alert, calls, own), "chart": chart, "listed": listed})
    sections.sort(key=lambda section: -section["excess"])
    pages = jinja2.Environment(loader=jinja2.PackageLoader("qlab.plots", ""), autoescape=True)
    context = {"name": calls.attrs.get("name", "the call log"), "notes": notes, "decimals": decimals}
    context["zone"] = monitor.model_.rhythm.timezone
    write_text(path, pages.get_template("alert_page.html").render(context, alerts=sections, known=pd.notna))


def _findings(monitor: Monitor, alert: pd.Series, calls: pd.DataFrame, own: pd.DataFrame) -> dict[str, Any]:
    """The calls of each kind of signal that fired, the raising kind first, and the whole alert's excess."""
    counts: dict[str, int] = {}
    for name in [alert["signal"], *alert["signals"].split(", ")]:
        kind = next((kind for kind in CLASSES if name.startswith(kind)), name)
        if kind not in counts:
            counts[kind] = len(monitor.alert_calls(alert.replace(alert["signal"], name), calls, whole=True))
    excess = alert["total_observed"] - alert["total_expected"]
    if alert["kind"] == "feed":
        excess = -excess
    elif "lines" in alert["signal"]:  # in the ordinary calls that those lines could have taken
        end = alert["ended"] if pd.notna(alert["ended"]) else calls["time"].max()
        line_seconds = (alert["observed"] - alert["expected"]) * (end - alert["since"]).total_seconds()
        excess = max(excess, line_seconds / max(calls["duration"].mean(), 1))
    elif not alert["signal"].startswith("volume"):
        excess = max(excess, len(own) * (1 - alert["expected"] / max(alert["observed"], 1)))
    return {"counts": counts, "count": len(own), "excess": max(excess, 0)}


def _chart(steps: pd.DataFrame, alert: pd.Series, background: pd.DataFrame, own: pd.DataFrame) -> str:
    end = alert["ended"] if pd.notna(alert["ended"]) else max(steps.index[-1], alert["raised"])
    margin = max(pd.Timedelta(hours=3), (end - alert["since"]) / 2)
    shown = steps[alert["since"] - margin : end + margin]
    if len(shown) > 150:
        merged = 3 if len(shown) < 450 else 12
        shown = shown.resample(f"{5 * merged}min").sum(min_count=merged).dropna()  # whole steps only
    image = io.BytesIO()
    with mpl.rc_context(STYLE):  # and not pyplot, which would open a window on Windows
        surge_figure(shown, alert, background, own, figure=Figure((11, 3.6))).savefig(image, format="png")
    return base64.b64encode(image.getvalue()).decode()
