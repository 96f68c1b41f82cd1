"""Pictures of a hardware run: where it sits on the chip, and how far its entries are from exact."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from scipy.sparse.csgraph import shortest_path

from qlab.hardware.circuits import TWO_QUBIT
from qlab.plots.style import PALETTE

__all__ = ["against_exact", "chip_layout"]

MOST_POINTS = 3000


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
    for colour, (name, values) in zip((PALETTE[1], PALETTE[0], *PALETTE[2:]), measured.items(), strict=False):
        errors = np.ravel(values - exact)
        label = f"{name}, RMSE {np.sqrt(np.mean(errors**2)):.3f}"
        ax.scatter(exact.flat[shown], errors[shown], s=9, alpha=0.6, color=colour, linewidths=0, label=label)
    ax.axhline(0, color="#555555", linewidth=0.8)
    ax.set(xlabel="Exact kernel entry", ylabel="Measured − exact")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, markerscale=2)
    return ax
