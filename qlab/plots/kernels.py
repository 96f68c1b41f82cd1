"""Pictures of kernels: simulated, at several widths, and measured on a chip."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from scipy.sparse.csgraph import shortest_path

from qlab.hardware.circuits import TWO_QUBIT
from qlab.plots.style import PALETTE, colour

PLANE, PLANE_STEPS = (-0.05, 1.05), 70
MOST_POINTS = 3000
FEW_QUBITS = 12  # so many marked qubits leave room for large numbers


def kernel_matrix(ax: Axes, matrix: np.ndarray, title: str, colourbar: bool = True) -> Axes:
    """Draw a kernel matrix, from white for 0 to blue for 1.

    Parameters
    ----------
    ax : Axes
        Where to draw.
    matrix : ndarray
        The matrix, with its rows sorted by class.
    title : str
        The title.
    colourbar : bool
        Whether to add the colours' key.
    """
    image = ax.imshow(matrix, vmin=0, vmax=1, cmap="Blues", interpolation="nearest")
    ax.set(title=title, xlabel="Row, sorted by class", ylabel="Row, sorted by class")
    ax.locator_params(integer=True, nbins=5)
    if colourbar:
        ax.figure.colorbar(image, ax=ax, label="Kernel value", shrink=0.8)
    return ax


def labelled_points(ax: Axes, X: np.ndarray, y: np.ndarray, title: str) -> Axes:
    """Draw the rows of two classes as points in the unit square.

    Parameters
    ----------
    ax : Axes
        Where to draw.
    X : ndarray of shape (rows, 2)
        The rows, between 0 and 1.
    y : ndarray of shape (rows,)
        Their classes, 0 or 1.
    title : str
        The title.
    """
    for label, (name, marker) in enumerate({"benign": "o", "malware": "^"}.items()):
        ax.scatter(
            X[y == label, 0],
            X[y == label, 1],
            s=18,
            marker=marker,
            color=colour(name),
            edgecolors="white",
            linewidths=0.4,
            label=f"class {label}",
        )
    ax.set(title=title, xlabel="Feature x₀", ylabel="Feature x₁", xlim=PLANE, ylim=PLANE, aspect="equal")
    return ax


def similarity_map(ax: Axes, kernel: Callable[..., np.ndarray], point: np.ndarray, title: str) -> Axes:
    """Shade the unit square by how like one point a kernel finds each place.

    Parameters
    ----------
    ax : Axes
        Where to draw.
    kernel : callable
        A kernel on two columns.
    point : ndarray of shape (2,)
        The point, which is drawn as a star.
    title : str
        The title.
    """
    values = _over_plane(lambda places: kernel(places, [point]))
    image = ax.imshow(values, origin="lower", extent=(*PLANE, *PLANE), vmin=0, vmax=1, cmap="Blues")
    ax.plot(*point, "*", color="white", markeredgecolor="black", markersize=12)
    ax.set(title=title, xlabel="Feature x₀", ylabel="Feature x₁")
    ax.figure.colorbar(image, ax=ax, label="Fidelity with the star", shrink=0.8)
    return ax


def decision_regions(ax: Axes, model: Any, X: np.ndarray, y: np.ndarray, title: str) -> Axes:
    """Shade the unit square by the class that a classifier gives each place, and draw some rows on it.

    Parameters
    ----------
    ax : Axes
        Where to draw.
    model : classifier
        Fitted on two columns, with a `decision_function`.
    X : ndarray of shape (rows, 2)
        The rows, between 0 and 1.
    y : ndarray of shape (rows,)
        Their classes, 0 or 1.
    title : str
        The title.
    """
    colours = [colour("benign"), colour("malware")]
    decisions = _over_plane(model.decision_function)
    ax.contourf(decisions, levels=[-1e9, 0, 1e9], extent=(*PLANE, *PLANE), colors=colours, alpha=0.2)
    return labelled_points(ax, X, y, title)


def against_qubits(ax: Axes, table: pd.DataFrame, column: str, label: str, log: bool = False) -> Axes:
    """Draw one measure against the number of qubits. The figure's last axes get the key.

    Parameters
    ----------
    ax : Axes
        Where to draw.
    table : DataFrame
        Has the columns "qubits", "kernel" and "bandwidth", which is "scaled" (solid) or "fixed" (dashed).
    column : str
        The column of `table` to draw.
    label : str
        The label of the vertical axis.
    log : bool
        Whether that axis is logarithmic.
    """
    for (kernel, rule), rows in table.groupby(["kernel", "bandwidth"], sort=False):
        line = "o-" if rule == "scaled" else "x--"
        ax.plot(
            rows["qubits"], rows[column], line, color=colour(str(kernel)), label=f"{kernel}, {rule} bandwidth"
        )
    if ax is ax.figure.axes[-1]:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    ax.set_xscale("log", base=2)
    widths = table["qubits"].unique()
    ax.set_xticks(widths, widths)
    ax.set(xlabel="Qubits", ylabel=label, yscale="log" if log else "linear")
    return ax


def _over_plane(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    axis = np.linspace(*PLANE, PLANE_STEPS)
    places = np.dstack(np.meshgrid(axis, axis)).reshape(-1, 2)
    return function(places).reshape(PLANE_STEPS, PLANE_STEPS)


def chip_layout(ax: Axes, backend: Any, layout: Sequence[list[int]]) -> Axes:
    """Draw a chip's qubits and its couplers, shaded by two-qubit error, and number each tile's qubits.

    Parameters
    ----------
    ax : Axes
        Where to draw.
    backend : BackendV2
        A device or a noise model.
    layout : list of list of int
        The qubits of each tile.
    """
    target = backend.target
    errors = {
        tuple(sorted(pair)): getattr(properties, "error", None) or np.nan
        for name in TWO_QUBIT
        if name in target
        for pair, properties in target[name].items()
    }
    edges = np.array(list(errors), int).reshape(-1, 2)
    places = _places(target.num_qubits, edges)
    lines = LineCollection(
        list(places[edges]), array=list(errors.values()), cmap="Greys", norm=LogNorm(1e-4, 0.1), linewidths=3
    )
    ax.add_collection(lines)
    x, y = places.T
    ax.scatter(x, y, s=22, color="white", edgecolors="#777777", linewidths=0.6, zorder=2)
    area, font = (230, 8) if sum(map(len, layout)) <= FEW_QUBITS else (135, 5.5)
    for index, tile in enumerate(layout):
        ax.scatter(x[tile], y[tile], s=area, color=PALETTE[index % 4], zorder=3)
        for qubit in tile:
            ax.text(x[qubit], y[qubit], str(qubit), c="white", size=font, ha="center", va="center_baseline")
    ax.set(aspect="equal", title=f"{backend.name}: {len(layout)} tile{'s' * (len(layout) > 1)}")
    ax.set_axis_off()
    ax.figure.colorbar(lines, ax=ax, label="Two-qubit gate error", shrink=0.7, extend="max")
    return ax


def _places(qubits: int, edges: np.ndarray) -> np.ndarray:
    """IBM numbers its large chips row by row, which gives their grid. Others are drawn by graph distance."""
    incidence = np.eye(qubits)[edges[:, 1]] - np.eye(qubits)[edges[:, 0]]
    steps = np.where(np.diff(edges) == 1, [1, 0], [0, -1])
    grid = np.linalg.lstsq(incidence, steps)[0]
    if np.allclose(incidence @ grid, steps) and len(np.unique(grid.round(3), axis=0)) == qubits:
        return grid
    squared = np.minimum(shortest_path(abs(incidence.T @ incidence)), qubits) ** 2
    centred = squared - squared.mean(0) - squared.mean(1)[:, None] + squared.mean()
    values, vectors = np.linalg.eigh(-centred / 2)
    return vectors[:, -2:][:, ::-1] * np.sqrt(abs(values[-2:][::-1]))


def against_exact(ax: Axes, exact: np.ndarray, measured: Mapping[str, np.ndarray]) -> Axes:
    """Draw each measured entry's error against its exact value, for at most 3,000 entries.

    Parameters
    ----------
    ax : Axes
        Where to draw.
    exact : ndarray
        The exact entries.
    measured : dict of str to ndarray
        Measurements of the same shape, by name. The key gives the error of each over all entries.
    """
    shown = np.linspace(0, exact.size - 1, min(exact.size, MOST_POINTS)).astype(int)
    for shade, (name, values) in zip((PALETTE[1], PALETTE[0], *PALETTE[2:]), measured.items(), strict=False):
        errors = np.ravel(values - exact)
        label = f"{name}, RMSE {np.sqrt(np.mean(errors**2)):.3f}"
        ax.scatter(exact.flat[shown], errors[shown], s=9, alpha=0.6, color=shade, linewidths=0, label=label)
    ax.axhline(0, color="#555555", linewidth=0.8)
    ax.set(xlabel="Exact kernel entry", ylabel="Measured − exact")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, markerscale=2)
    return ax
