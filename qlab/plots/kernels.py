"""Pictures of kernels: simulated, at several widths, and measured on a chip."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from scipy.sparse.csgraph import shortest_path

from qlab.hardware.circuits import TWO_QUBIT
from qlab.plots.style import PALETTE, colour

PLANE, PLANE_STEPS = (-0.05, 1.05), 70
MOST_POINTS = 3000


def kernel_matrix(ax: Axes, matrix: np.ndarray, title: str, colourbar: bool = True) -> Axes:
    image = ax.imshow(matrix, vmin=0, vmax=1, cmap="Blues", interpolation="nearest")
    ax.set(title=title, xlabel="Row, sorted by class", ylabel="Row, sorted by class")
    if colourbar:
        ax.figure.colorbar(image, ax=ax, label="Kernel value", shrink=0.8)
    return ax


def labelled_points(ax: Axes, X: np.ndarray, y: np.ndarray, title: str) -> Axes:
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
    ax.set(
        title=title, xlabel="Feature $x_0$", ylabel="Feature $x_1$", xlim=PLANE, ylim=PLANE, aspect="equal"
    )
    return ax


def similarity_map(ax: Axes, kernel: Callable[..., np.ndarray], point: np.ndarray, title: str) -> Axes:
    """How like `point` a kernel finds each place of the plane."""
    values = _over_plane(lambda places: kernel(places, [point]))
    image = ax.imshow(values, origin="lower", extent=(*PLANE, *PLANE), vmin=0, vmax=1, cmap="Blues")
    ax.plot(*point, "*", color="white", markeredgecolor="black", markersize=12)
    ax.set(title=title, xlabel="Feature $x_0$", ylabel="Feature $x_1$")
    ax.figure.colorbar(image, ax=ax, label="Fidelity with the star", shrink=0.8)
    return ax


def decision_regions(ax: Axes, model: Any, X: np.ndarray, y: np.ndarray, title: str) -> Axes:
    """The class that a fitted classifier gives each place of the plane, under the rows `X`."""
    colours = [colour("benign"), colour("malware")]
    decisions = _over_plane(model.decision_function)
    ax.contourf(decisions, levels=[-1e9, 0, 1e9], extent=(*PLANE, *PLANE), colors=colours, alpha=0.2)
    return labelled_points(ax, X, y, title)


def against_qubits(ax: Axes, table: pd.DataFrame, column: str, label: str, log: bool = False) -> Axes:
    """`table` has qubits, kernel, bandwidth ("scaled" or "fixed") and the column."""
    legend = ax is ax.figure.axes[-1]
    palette = {name: colour(name) for name in table["kernel"]}
    lines = {"hue": "kernel", "style": "bandwidth", "style_order": ["scaled", "fixed"], "markers": True}
    sns.lineplot(table, x="qubits", y=column, palette=palette, legend=legend, ax=ax, **lines)
    if legend:
        sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1))
    ax.set_xscale("log", base=2)
    ax.set_xticks(widths := table["qubits"].unique(), widths)
    ax.set(xlabel="Qubits", ylabel=label, yscale="log" if log else "linear")
    return ax


def _over_plane(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    axis = np.linspace(*PLANE, PLANE_STEPS)
    places = np.dstack(np.meshgrid(axis, axis)).reshape(-1, 2)
    return function(places).reshape(PLANE_STEPS, PLANE_STEPS)


def chip_layout(ax: Axes, backend: Any, layout: Sequence[list[int]]) -> Axes:
    """The chip's qubits and couplings, shaded by two-qubit error, with each tile's qubits marked."""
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
    for index, tile in enumerate(layout):
        ax.scatter(x[tile], y[tile], s=135, color=PALETTE[index % 4], zorder=3)
        for qubit in tile:
            ax.text(x[qubit], y[qubit], str(qubit), c="white", size=5.5, ha="center", va="center_baseline")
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
    """Each measured entry's error against its exact value, for at most `MOST_POINTS` entries."""
    shown = np.linspace(0, exact.size - 1, min(exact.size, MOST_POINTS)).astype(int)
    for shade, (name, values) in zip((PALETTE[1], PALETTE[0], *PALETTE[2:]), measured.items(), strict=False):
        errors = np.ravel(values - exact)
        label = f"{name}, RMSE {np.sqrt(np.mean(errors**2)):.3f}"
        ax.scatter(exact.flat[shown], errors[shown], s=9, alpha=0.6, color=shade, linewidths=0, label=label)
    ax.axhline(0, color="#555555", linewidth=0.8)
    ax.set(xlabel="Exact kernel entry", ylabel="Measured − exact")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, markerscale=2)
    return ax
