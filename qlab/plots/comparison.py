"""Figures of a comparison between quantum and classical models."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from qlab.plots.style import COLOURS, colour

SIDE_COLOURS = {"quantum": colour("quantum"), "classical": colour("classical"), "ceiling": colour("trees")}
FLOOR = 1e-6


def model_scores(ax: Axes, table: pd.DataFrame, metric: str) -> Axes:
    """Each model of `Comparison.table` with its interval. The sides' picks are diamonds."""
    for position, (name, row) in enumerate(table.iterrows()):
        shade = COLOURS.get(str(name), SIDE_COLOURS[row["side"]])
        ax.hlines(position, row["low"], row["high"], color=shade)
        ax.plot(row[metric], position, "D" if name == row["side"] else "o", color=shade)
    names = [f"{name} side's pick" if name == side else name for name, side in table["side"].items()]
    for boundary in 1.5, len(table) / 2, len(table) - 1.5:
        ax.axhline(boundary, color="#DDDDDD", linewidth=0.8)
    ax.set_yticks(range(len(table)), names)
    label = f"{metric.replace('_', ' ').capitalize()} on test folds, with its 95% interval"
    ax.set(ylim=(len(table) - 0.5, -0.5), xlabel=label, ylabel="Model")
    return ax


def paired_differences(ax: Axes, contrasts: Mapping[str, tuple[float, float, float]], metric: str) -> Axes:
    """What `Comparison.contrast` gave, in points. An interval that crosses the line is a tie."""
    means, lows, highs = 100 * np.array(list(contrasts.values())).T
    positions = np.arange(len(contrasts))
    ax.axvline(0, color="#999999", linewidth=1)
    ax.hlines(positions, lows, highs, color="black")
    ax.plot(means, positions, "o", color="black")
    ax.set_yticks(positions, list(contrasts))
    ax.set_ylim(len(contrasts) - 0.5, -0.5)
    ax.set_xlabel(f"Difference in {metric.replace('_', ' ')} (percentage points), with its 95% interval")
    return ax


def spectra(ax: Axes, shares: Mapping[str, np.ndarray]) -> Axes:
    """Eigenvalues by rank, on logarithmic axes."""
    for name, values in shares.items():
        ax.loglog(
            np.arange(1, len(values) + 1), values.clip(min=FLOOR / 10), color=COLOURS.get(name), label=name
        )
    ax.set(xlabel="Rank of the eigenvalue", ylabel="Share of all eigenvalues' sum", ylim=(FLOOR, 1))
    ax.legend()
    return ax


def spread_against_shots(ax: Axes, table: pd.DataFrame, shots: int, title: str) -> Axes:
    """A table from `diagnostics.concentration`."""
    ax.semilogy(table["spread"], "o-", color=colour("quantum"), label="spread of the entries")
    ax.semilogy(table["shot_error"], "s--", color="#555555", label=f"error of {shots:,} shots")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Qubits", ylabel="Standard deviation of an entry", title=title)
    ax.legend()
    return ax
