"""Pictures of executables, of their features and of what those predict."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from qlab.plots.style import COLOURS, PALETTE, colour

__all__ = [
    "byte_pictures",
    "class_overview",
    "field_ranking",
    "gallery",
    "principal_components",
    "rate_intervals",
]
_NEUTRAL = "#777777"


def _literal(words: object) -> str:
    """A user's class or column name, short, and not taken for a formula."""
    return " ".join(str(words).split())[:40].replace("$", r"\$")


def _largest(classes: pd.Series) -> tuple[pd.Series, dict[str, str]]:
    """The classes as labels to draw, and a colour for each of the largest."""
    names = classes.map({name: _literal(name) for name in classes.unique()}).rename("Class")
    shown = sorted(names.value_counts().index[: len(PALETTE)])
    return names, {name: COLOURS.get(name, shade) for name, shade in zip(shown, PALETTE, strict=False)}


def class_overview(measures: pd.DataFrame, classes: pd.Series) -> Figure:
    """The size of each class, and how each measure is spread within it. Sizes get a logarithmic axis."""
    names, palette = _largest(classes)
    figure, axes = plt.subplots(
        1, 1 + measures.shape[1], figsize=(3.2 + 2.6 * measures.shape[1], 3), squeeze=False
    )
    sns.countplot(
        y=names, hue=names, order=list(palette), hue_order=list(palette), palette=palette, ax=axes[0, 0]
    )
    for ax, (name, values) in zip(axes[0, 1:], measures.items(), strict=True):
        log = "size" in name.lower()
        style = {"stat": "percent", "common_norm": False, "element": "step", "fill": False, "legend": False}
        sns.histplot(
            x=values[values > 0] if log else values,
            hue=names,
            hue_order=list(palette),
            palette=palette,
            bins=30,
            log_scale=log,
            ax=ax,
            **style,
        )
        ax.set(
            xlabel=f"{_literal(name)}\n({'bytes' if log else 'bits a byte'})", ylabel="Share of the class (%)"
        )
    return figure


def field_ranking(alone: pd.Series, chance: float, together: float, most: int = 12) -> Figure:
    """The best scores of `single_column_accuracy`, between chance and a model of all the fields."""
    figure, ax = plt.subplots(figsize=(7.5, 3.8))
    bars = ax.barh(alone.index[:most].map(_literal)[::-1], alone.to_numpy()[:most][::-1], color=_NEUTRAL)
    ax.bar_label(bars, fmt="{:.0%}", padding=3)
    ax.axvline(chance, color="black", linewidth=1, label="chance")
    ax.axvline(together, color=colour("classical"), linestyle="--", label="a forest on all fields")
    ax.set(xlim=(chance - 0.05, 1.04), xlabel="Balanced accuracy on held-out rows", ylabel="The one field")
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.legend(ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return figure


def byte_pictures(pictures: Mapping[str, np.ndarray], counts: np.ndarray) -> Figure:
    """Titled grey pictures of one file, and the histogram of its bytes."""
    figure, axes = plt.subplots(1, len(pictures) + 1, figsize=(3.2 * len(pictures) + 3.2, 3.5))
    for ax, (title, picture) in zip(axes, pictures.items(), strict=False):
        ax.imshow(picture, cmap="gray", vmin=0, vmax=255)
        ax.set(title=title, xlabel="Column", ylabel="Row")
    axes[-1].stairs(counts / counts.sum(), fill=True, color=_NEUTRAL)
    axes[-1].set(yscale="log", title="Byte histogram", xlabel="Byte value", ylabel="Share of the file")
    return figure


def principal_components(points: np.ndarray, classes: pd.Series, marked: int, rebuilt: np.ndarray) -> Figure:
    """Files on the first two components, and the marked one as the components rebuild it."""
    (names, palette), (figure, (left, right)) = (
        _largest(classes),
        plt.subplots(1, 2, figsize=(8.5, 3.4), width_ratios=[3, 2]),
    )
    sns.scatterplot(
        x=points[:, 0],
        y=points[:, 1],
        hue=names,
        hue_order=list(palette),
        palette=palette,
        s=9,
        alpha=0.6,
        lw=0,
        ax=left,
    )
    left.scatter(*points[marked, :2], s=160, marker="*", color="black", edgecolors="white", label="our file")
    left.set(xlabel="First component", ylabel="Second component")
    left.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 1), columnspacing=0.8)
    right.imshow(rebuilt, cmap="gray", vmin=0, vmax=255)
    right.set(title=f"Rebuilt from {points.shape[1]} components", xlabel="Column", ylabel="Row")
    return figure


def gallery(images: np.ndarray, classes: pd.Series, seed: int = 0, drawn: int = 8) -> Figure:
    """A row for each of the largest classes: files drawn at random, and last the mean of all."""
    (names, palette), random = _largest(classes), np.random.default_rng(seed)
    figure, axes = plt.subplots(
        len(palette), 2, figsize=(10, 1.3 * len(palette)), width_ratios=[drawn, 1], squeeze=False
    )
    for (some, mean), name in zip(axes, palette, strict=True):
        members = (names == name).to_numpy()
        framed = np.pad(
            images[random.permutation(np.flatnonzero(members))[:drawn]],
            [(0, 0), (0, 0), (2, 2)],
            constant_values=255,
        )
        for ax, picture in (
            (some, np.hstack(list(framed))),
            (mean, images.mean(axis=0, where=members[:, None, None])),
        ):
            ax.imshow(picture, cmap="gray", vmin=0, vmax=255)
            ax.set(xticks=[], yticks=[], frame_on=False)
        some.set_ylabel(name)
    axes[0, 1].set_title("mean")
    return figure


def rate_intervals(rates: pd.DataFrame, by: str, colours: Mapping[str, str], xlabel: str) -> Figure:
    """Each row's `value` from `low` to `high`, on a line for each `by`. `colours` gives each model's kind."""
    limits = rates.melt([by, "model"], ["low", "value", "high"], value_name="rate")
    figure, ax = plt.subplots(figsize=(7, 1.3 + 0.22 * len(rates)))
    palette = {name: colour(model) for name, model in colours.items()}
    sns.pointplot(
        limits,
        x="rate",
        y=by,
        hue="model",
        palette=palette,
        estimator="median",
        errorbar=("pi", 100),
        dodge=0.3,
        linestyle="none",
        linewidth=1.5,
        ax=ax,
    )
    ax.set(xlabel=f"{xlabel}, with its 95% interval", ylabel=by.capitalize())
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.legend(ncols=len(palette), loc="lower left", bbox_to_anchor=(0, 1))
    return figure
