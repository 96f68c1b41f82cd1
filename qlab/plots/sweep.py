"""Figures of the simulator sweep."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from qlab.plots.style import colour


def scores_by_size(ax: Axes, summary: pd.DataFrame, kernels: Sequence[str], label: str) -> Axes:
    """`summary` has train, test, kernel and mean for one qubit count, and perhaps half_width."""
    sizes = summary[["train", "test"]].drop_duplicates()
    for place, kernel in enumerate(kernels):
        rows = summary[summary["kernel"] == kernel]
        nudge = 0.06 * (place - (len(kernels) - 1) / 2)
        style: dict[str, Any] = {"marker": "o", "capsize": 3, "color": colour(kernel), "label": kernel}
        ax.errorbar(np.arange(len(rows)) + nudge, rows["mean"], rows.get("half_width"), **style)
    ax.set_xticks(range(len(sizes)), [f"{train}/{test}" for train, test in sizes.to_numpy()], fontsize=8)
    ax.set(xlabel="Rows (train/test)", ylabel=label, xlim=(-0.5, len(sizes) - 0.5))
    ax.legend()
    return ax


def differences(ax: Axes, gaps: pd.DataFrame, rival: str) -> Axes:
    """`gaps` is what `Sweep.against` returns."""
    for place, (kernel, gap) in enumerate(gaps.iterrows()):
        ax.errorbar(
            100 * gap["difference"],
            place,
            xerr=100 * gap["half_width"],
            fmt="o",
            capsize=3,
            color=colour(str(kernel)),
        )
    ax.axvline(0, color=colour(rival), linewidth=1)
    ax.set_yticks(range(len(gaps)), gaps.index)
    ax.set(xlabel=f"Accuracy minus that of {rival} (percentage points)", ylabel="Kernel")
    ax.set_ylim(len(gaps) - 0.5, -0.5)
    return ax
