"""Figures of a sweep, and of a comparison between quantum and classical models."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from qlab._base.metrics import half_width
from qlab.plots.style import colour

__all__ = ["intervals", "scores_by_size", "spectra"]

FLOOR = 1e-6


def intervals(
    ax: Axes, ends: Mapping[str, tuple[float, float, float]], label: str, zero: bool = True
) -> Axes:
    """A line in percent for each name's (mean, low, high). The name's first word gives the colour."""
    for place, (name, (mean, low, high)) in enumerate(ends.items()):
        shade = colour(name if name == "rbf wide" else name.replace(",", " ").split()[0])
        ax.hlines(place, 100 * low, 100 * high, color=shade)
        ax.plot(100 * mean, place, "D" if name.startswith(("quantum", "classical")) else "o", color=shade)
    if zero:
        ax.axvline(0, color="#999999", linewidth=1)
    ax.set_yticks(range(len(ends)), list(ends), parse_math=False)
    ax.set(ylim=(len(ends) - 0.5, -0.5), xlabel=label)
    return ax


def scores_by_size(ax: Axes, scores: pd.DataFrame, metric: str, label: str, title: str) -> Axes:
    """`scores` has train, test, kernel and the metric. Bars are 95% intervals over the rows of one point."""
    kernels = scores["kernel"].unique()
    sns.pointplot(
        x=scores["train"].astype(str) + "/" + scores["test"].astype(str),
        y=scores[metric],
        hue=scores["kernel"],
        palette={kernel: colour(kernel.split(",")[0]) for kernel in kernels},
        errorbar=lambda values: values.mean() + half_width(values) * np.array([-1, 1]),
        dodge=0.15 * (len(kernels) > 1),
        linewidth=1.5,
        ax=ax,
    )
    ax.set(xlabel="Rows (train/test)", ylabel=label, title=title)
    ax.tick_params("x", labelsize=8)
    ax.legend(title=None)
    return ax


def spectra(ax: Axes, shares: Mapping[str, np.ndarray]) -> Axes:
    """Eigenvalues by rank, on logarithmic axes."""
    for name, values in shares.items():
        ax.loglog(np.arange(1, len(values) + 1), values.clip(min=FLOOR / 10), color=colour(name), label=name)
    ax.set(xlabel="Rank of the eigenvalue", ylabel="Share of all eigenvalues' sum", ylim=(FLOOR, 1))
    ax.legend()
    return ax
