"""Pictures of executables, of their features and of what those predict."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from qlab.plots.style import COLOURS, PALETTE, colour

_NEUTRAL = "#777777"


def _short(words: object) -> str:
    """A user's class or column name, on one short line."""
    return " ".join(str(words).split())[:40]


def _largest(classes: pd.Series) -> tuple[pd.Series, dict[str, str]]:
    """The classes as labels to draw, and a colour for each of the largest."""
    names = classes.map({name: _short(name) for name in classes.unique()}).rename("Class")
    shown = sorted(names.value_counts().index[: len(PALETTE)])
    return names, {name: COLOURS.get(name, shade) for name, shade in zip(shown, PALETTE, strict=False)}


def class_overview(measures: pd.DataFrame, classes: pd.Series) -> Figure:
    """Draw the size of each class, and how each measure's positive values are spread within it.

    Parameters
    ----------
    measures : DataFrame
        Sizes in bytes and entropies, with a row for each file.
    classes : Series
        Each file's class.
    """
    names, palette = _largest(classes)
    by_class = {"hue": names, "hue_order": list(palette), "palette": palette, "legend": False}
    outlines = {"stat": "percent", "common_norm": False, "element": "step", "fill": False, "bins": 30}
    panels = 1 + measures.shape[1]
    figure, axes = plt.subplots(1, panels, figsize=(2.7 * panels + 0.5, 3), squeeze=False)
    sns.countplot(y=names, order=list(palette), ax=axes[0, 0], **by_class)
    for ax, (name, values) in zip(axes[0, 1:], measures.items(), strict=True):
        is_size = "size" in name.lower()
        sns.histplot(x=values[values > 0], log_scale=is_size, ax=ax, **by_class, **outlines)
        unit = "bytes" if is_size else "bits a byte"
        ax.set(xlabel=f"{_short(name)}\n({unit})", ylabel="Share of the class (%)")
    return figure


def field_ranking(alone: pd.Series, chance: float, together: float, most: int = 12) -> Figure:
    """Draw how well the best single fields tell the classes apart, between chance and a model of all.

    Parameters
    ----------
    alone : Series
        The balanced accuracy of each field alone, best first.
    chance : float
        The score of guessing.
    together : float
        The score of a forest on all fields.
    most : int
        The number of fields to show.
    """
    figure, ax = plt.subplots(figsize=(7.5, 3.8))
    bars = ax.barh(alone.index[:most].map(_short)[::-1], alone.to_numpy()[:most][::-1], color=_NEUTRAL)
    ax.bar_label(bars, fmt="{:.0%}", padding=3)
    ax.axvline(chance, color="black", linewidth=1, label="chance")
    ax.axvline(together, color=colour("classical"), linestyle="--", label="a forest on all fields")
    ax.set(xlim=(0, 1.06), xlabel="Balanced accuracy on held-out rows", ylabel="The one field")
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.legend(ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return figure


def byte_pictures(pictures: Mapping[str, np.ndarray], counts: np.ndarray) -> Figure:
    """Draw grey pictures of one file, and the histogram of its bytes.

    Parameters
    ----------
    pictures : mapping
        Arrays of grey levels by title.
    counts : ndarray
        The count of each of the 256 bytes.
    """
    figure, axes = plt.subplots(1, len(pictures) + 1, figsize=(3.2 * len(pictures) + 3.2, 3.5))
    for ax, (title, picture) in zip(axes, pictures.items(), strict=False):
        ax.imshow(picture, cmap="gray", vmin=0, vmax=255)
        ax.set(title=title, xlabel="Column", ylabel="Row")
    axes[-1].stairs(counts / counts.sum(), fill=True, color=_NEUTRAL)
    axes[-1].set(yscale="log", title="Byte histogram", xlabel="Byte value", ylabel="Share of the file")
    return figure


def gallery(images: np.ndarray, classes: pd.Series, seed: int = 0, drawn: int = 8) -> Figure:
    """Draw a row for each of the largest classes: files chosen at random, and last the mean of all.

    Parameters
    ----------
    images : ndarray
        The pictures of a corpus.
    classes : Series
        Each file's class.
    seed : int
        Seeds the choice.
    drawn : int
        The number of files in a row.
    """
    names, palette = _largest(classes)
    figure, axes = plt.subplots(len(palette), drawn + 1, figsize=(10, 1.3 * len(palette)), squeeze=False)
    plt.setp(axes, xticks=[], yticks=[], frame_on=False)
    for row, name in zip(axes, palette, strict=True):
        members = images[names == name]
        some = members[np.random.default_rng(seed).permutation(len(members))[:drawn]]
        for ax, picture in [*zip(row, some, strict=False), (row[-1], members.mean(axis=0))]:
            ax.imshow(picture, cmap="gray", vmin=0, vmax=255)
        row[0].set_ylabel(name)
    axes[0, -1].set_title("mean")
    return figure
