"""Pictures of kernels, and of how they change with the width."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from qlab.plots.style import colour

__all__ = ["against_qubits", "decision_regions", "kernel_matrix", "labelled_points", "similarity_map"]

PLANE, PLANE_STEPS = (-0.05, 1.05), 70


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
