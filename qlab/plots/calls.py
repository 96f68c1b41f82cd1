"""Maps and daily rhythms of calls."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from qlab.tdos.footprint import footprint
from qlab.tdos.geo import hours, positions, times

if TYPE_CHECKING:
    from qlab.tdos.region import Region

Bounds = tuple[float, float, float, float]
MARGIN = 0.04


def _frame(ax: Axes, bounds: Bounds) -> Bounds:
    """Show west, south, east and north with a margin, a kilometre being as long either way."""
    west, south, east, north = bounds
    margin = MARGIN * max(east - west, north - south, 0.01)
    west, south, east, north = west - margin, south - margin, east + margin, north + margin
    ax.set(xlim=(west, east), ylim=(south, north), xlabel="Longitude (°)", ylabel="Latitude (°)")
    ax.set_aspect(1 / np.cos(np.radians((south + north) / 2)))
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.ticklabel_format(useOffset=False)
    return west, south, east, north


def outline(ax: Axes, region: "Region", colour: str = "#555555") -> Axes:
    """Draw the region's border, and fit the view to it."""
    import shapely

    rings = shapely.get_rings(shapely.get_parts(region.geometry))
    ax.add_collection(LineCollection(list(map(shapely.get_coordinates, rings)), colors=colour, lw=0.6))
    _frame(ax, region.bounds)
    return ax


def call_map(
    ax: Axes,
    calls: pd.DataFrame,
    region: "Region | None" = None,
    *,
    title: str = "",
    cells: int = 90,
    most: float | None = None,
    colourbar: bool = True,
) -> Axes:
    """Calls in each square cell, `cells` to the longer side, on a logarithmic scale up to `most`.

    The view is the region or, without one, the calls apart from strays.
    """
    lon, lat = positions(calls)
    if region is None:
        kept = ~footprint(lon, lat).stray
        bounds = (lon[kept].min(), lat[kept].min(), lon[kept].max(), lat[kept].max())
    else:
        bounds = region.bounds
        outline(ax, region)
    west, south, east, north = _frame(ax, bounds)
    sides = np.array([north - south, (east - west) / float(ax.get_aspect())])
    bins = np.ceil(cells * sides / sides.max()).astype(int)
    counts = np.histogram2d(lat, lon, bins, [(south, north), (west, east)])[0]
    image = ax.imshow(
        np.ma.masked_equal(counts, 0),
        extent=(west, east, south, north),
        origin="lower",
        aspect=ax.get_aspect(),
        interpolation="nearest",
        cmap="magma_r",
        norm=LogNorm(0.8, max(most or counts.max(), 10)),
    )
    if colourbar:
        plain = LogFormatter(labelOnlyBase=True)
        ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label="Calls a cell", format=plain)
    ax.set_title(title)
    return ax


def call_maps(periods: Mapping[str, pd.DataFrame], region: "Region") -> Figure:
    """Maps of named tables side by side, on one colour scale."""
    figure, axes = plt.subplots(
        1, len(periods), figsize=(3.6 * len(periods) + 0.6, 3.6), sharey=True, squeeze=False
    )
    for ax, (name, calls) in zip(axes[0], periods.items(), strict=True):
        call_map(ax, calls, region, title=name, colourbar=ax is axes[0, -1]).label_outer()
    images = [ax.images[0] for ax in axes[0]]
    most = max(image.get_clim()[1] for image in images)
    for image in images:
        image.set_clim(vmax=most)
    return figure


def hourly_curves(ax: Axes, periods: Mapping[str, pd.DataFrame], *, share: bool = False) -> Axes:
    """One curve a named table: its mean calls in each hour of the day, or each hour's share of its calls."""
    for name, calls in periods.items():
        counts = np.bincount(hours(calls).astype(int), minlength=24)
        days = len(np.unique(times(calls).astype("datetime64[D]")))
        scale = len(calls) / 100 if share else days
        ax.plot(np.arange(24) + 0.5, counts / (scale or 1), marker=".", label=str(name))
    ax.set(xlim=(0, 24), xticks=range(0, 25, 3), xlabel="Hour of the day")
    ax.set(ylim=(0, None), ylabel="Share of calls (%)" if share else "Calls an hour")
    ax.legend()
    return ax
