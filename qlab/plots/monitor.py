"""Timelines, maps and detection curves of the monitor, and the page that shows a supervisor its alerts."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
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
from qlab.plots.style import colour

ALERT, CALM, EXPECTED = "#D55E00", "#A9B4BE", "#0B3C5D"
MAP_CELLS = 60
MOST_CALLS = 2000  # listed for one alert
LISTED = ["time", "number", "trunk", "wait", "duration", "abandoned", "lat", "lon"]
DECIMALS = {"wait": 0, "duration": 0, "lat": 5, "lon": 5}


def timeline(ax: Axes, steps: pd.DataFrame, alerts: pd.DataFrame | None = None) -> Axes:
    """`Monitor.timeline` as bars under the expected line. Steps during `alerts` are coloured."""
    width = steps.index[1] - steps.index[0]
    edges = mdates.date2num(steps.index.append(steps.index[-1:] + width))
    ax.stairs(steps["observed"], edges, fill=True, color=CALM, label="Calls")
    ax.plot((edges[1:] + edges[:-1]) / 2, steps["expected"], color=EXPECTED, lw=1.6, label="Expected")
    if alerts is not None:
        inside = np.zeros(len(steps), bool)
        for raised, ended in zip(alerts["raised"], alerts["ended"].fillna(steps.index[-1]), strict=True):
            inside |= (steps.index + width > raised) & (steps.index <= ended)
        ax.stairs(steps["observed"] * inside, edges, fill=True, color=ALERT, label="During an alert")
    locator = mdates.AutoDateLocator(maxticks=9)
    ax.xaxis.set(
        major_locator=locator, major_formatter=mdates.ConciseDateFormatter(locator, show_offset=False)
    )
    ax.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    minutes = width / pd.Timedelta(minutes=1)
    ax.set(xlim=edges[[0, -1]], xlabel="Time on the centre's clock", ylabel=f"Calls in {minutes:g} minutes")
    _legend_above(ax)
    return ax


def _legend_above(ax: Axes) -> None:
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, borderaxespad=0.1)


def episode_map(ax: Axes, history: pd.DataFrame, calls: pd.DataFrame) -> Axes:
    """`calls` as dots, larger where several share a spot, over the history in grey."""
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
    steps: pd.DataFrame, alert: pd.Series, history: pd.DataFrame, calls: pd.DataFrame, title: str = ""
) -> Figure:
    """One alert: its `calls`, from `Monitor.alert_calls`, on the timeline and on a map if it has a place."""
    placed = pd.notna(alert["lon"]) and calls["lon"].notna().any()
    ratios = (2.1, 1) if placed else (1,)
    figure, _ = plt.subplots(1, len(ratios), figsize=(11, 4), width_ratios=ratios, layout="constrained")
    figure.suptitle(title, x=0.005, ha="left", fontweight="bold", parse_math=False)
    ax = timeline(figure.axes[0], steps)
    edges = np.linspace(*ax.get_xlim(), len(steps) + 1)
    if len(calls):
        own = np.histogram(mdates.date2num(calls["time"]), edges - 1e-8)[0]  # a call on an edge goes right
        ax.stairs(own, edges, fill=True, color=ALERT, label=f"The alert's {len(calls):,} calls")
    raised = f"Raised at {alert['raised']:%H:%M}"
    ax.axvline(alert["raised"], color="black", lw=0.9, ls="--", label=raised)
    _legend_above(ax)
    if placed:
        episode_map(figure.axes[1], history, calls)
    return figure


def detection_curves(ax: Axes, table: pd.DataFrame) -> Axes:
    """Share caught against size, with Wilson bands. Columns: detector, calls, caught, low and high."""
    for name, rows in table.groupby("detector", sort=False):
        shade, width = colour(str(name)), 2.4 if name == "monitor" else 1.2
        label = f"QKNN, {name}" if name in ("quantum", "harmonic") else name
        ax.plot(rows["calls"], rows["caught"], marker=".", label=label, color=shade, lw=width)
        ax.fill_between(rows["calls"], rows["low"], rows["high"], color=shade, alpha=0.1, lw=0)
    ax.set(xlabel="Extra calls", ylabel="Attacks caught", ylim=(-0.02, 1.02), xticks=table["calls"].unique())
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return ax


def write_alert_page(
    path: str | Path, monitor: Monitor, alerts: pd.DataFrame, calls: pd.DataFrame, notes: Sequence[str] = ()
) -> None:
    """Write `alerts`, which `monitor` found in `calls`, as HTML: each with its chart, map and calls."""
    steps = monitor.timeline(calls, 5) if len(alerts) else pd.DataFrame()
    background, sections = calls.iloc[:: len(calls) // 50_000 + 1], []
    for _, alert in progress(alerts.iterrows(), "Drawing alerts", len(alerts)):
        during = calls[(calls["time"] >= alert["since"]) & ~(calls["time"] > alert["ended"])]
        own = monitor.alert_calls(alert, during, whole=True)[: alert["total_observed"]]
        listed = own[:MOST_CALLS].filter(LISTED).dropna(axis=1, how="all").round(DECIMALS)
        table = listed.to_html(index=False, na_rep="", float_format="{:.8g}".format, border=0)
        chart = _chart(steps, alert, background, own)
        sections.append({**alert, "chart": chart, "count": len(own), "listed": len(listed), "table": table})
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader("qlab.plots", ""), jinja2.PackageLoader("qlab.runs")])
    page = jinja2.Environment(loader=loader, autoescape=True).get_template("alert_page.html")
    name = calls.attrs.get("name", "the call log")
    write_text(path, page.render(name=name, alerts=sections, notes=notes, known=pd.notna))


def _chart(steps: pd.DataFrame, alert: pd.Series, background: pd.DataFrame, own: pd.DataFrame) -> str:
    end = alert["ended"] if pd.notna(alert["ended"]) else max(steps.index[-1], alert["raised"])
    margin = max(pd.Timedelta(hours=3), (end - alert["since"]) / 2)
    shown = steps[alert["since"] - margin : end + margin]
    if len(shown) > 150:
        shown = shown.resample("15min" if len(shown) < 450 else "h").sum()
    figure, image = surge_figure(shown, alert, background, own), io.BytesIO()
    figure.savefig(image, format="png", dpi=90)
    plt.close(figure)
    return base64.b64encode(image.getvalue()).decode()
