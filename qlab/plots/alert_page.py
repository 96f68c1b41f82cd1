"""One self-contained page that shows a supervisor every alert of a log."""

import base64
import io
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.pyplot as plt
import pandas as pd

from qlab._base.progress import progress
from qlab._base.storage import write_text
from qlab.monitor import Monitor
from qlab.plots.monitor import surge_figure

__all__ = ["write_alert_page"]

MOST_CALLS = 2000  # listed for one alert
MARGIN = pd.Timedelta(hours=3)
HEADINGS = {
    "time": "Time",
    "number": "Number",
    "trunk": "Trunk or tower",
    "wait": "Wait (s)",
    "duration": "Duration (s)",
    "abandoned": "Abandoned",
    "lat": "Latitude",
    "lon": "Longitude",
}


def write_alert_page(
    path: str | Path,
    monitor: Monitor,
    alerts: pd.DataFrame,
    calls: pd.DataFrame,
    *,
    notes: Sequence[str] = (),
) -> None:
    """Write `alerts`, which `monitor` found in `calls`, as HTML: each with its chart, map and calls."""
    steps = monitor.timeline(calls, 5) if len(alerts) else pd.DataFrame()
    background = calls.iloc[:: len(calls) // 50_000 + 1]
    sections = []
    for _, alert in progress(alerts.iterrows(), "Drawing alerts", len(alerts)):
        during = calls[(calls["time"] >= alert["since"]) & ~(calls["time"] > alert["ended"])]
        own = monitor.alert_calls(alert, during, whole=True)[: alert["total_observed"]]
        chart = _chart(steps, alert, background, own)
        sections.append({**alert, "chart": chart, "count": len(own), "calls": _listed(own[:MOST_CALLS])})
    template = files(__package__).joinpath("alert_page.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        name=calls.attrs.get("name", "the call log"), alerts=sections, notes=notes, known=pd.notna
    )
    write_text(path, page)


def _chart(steps: pd.DataFrame, alert: pd.Series, background: pd.DataFrame, own: pd.DataFrame) -> str:
    end = alert["ended"] if pd.notna(alert["ended"]) else max(steps.index[-1], alert["raised"])
    margin = max(MARGIN, (end - alert["since"]) / 2)
    shown = steps[alert["since"] - margin : end + margin]
    if len(shown) > 150:
        shown = shown.resample("15min" if len(shown) < 450 else "h").sum()
    figure, image = surge_figure(shown, alert, background, own), io.BytesIO()
    figure.savefig(image, format="png", dpi=90)
    plt.close(figure)
    return base64.b64encode(image.getvalue()).decode()


def _listed(calls: pd.DataFrame) -> pd.DataFrame:
    spellings: dict[str, Any] = {
        "time": "{:%Y-%m-%d %H:%M:%S}".format,
        **dict.fromkeys(["number", "trunk"], str),
        "abandoned": {True: "yes", False: "no"}.get,
        **dict.fromkeys(["wait", "duration"], "{:.0f}".format),
        **dict.fromkeys(["lat", "lon"], "{:.5f}".format),
    }
    filled = [name for name in HEADINGS if name in calls and calls[name].notna().any()]
    return pd.DataFrame(
        {HEADINGS[name]: calls[name].map(spellings[name], na_action="ignore") for name in filled}
    ).fillna("")
