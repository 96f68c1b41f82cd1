"""Pictures of executables, of their features and of what those predict."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from qlab.plots.style import COLOURS, PALETTE, colour

_NEUTRAL = "#777777"
_MOST_CLASSES = len(PALETTE)


def _literal(words: object) -> str:
    """A user's class or column name, short, and not taken for a formula."""
    return " ".join(str(words).split())[:40].replace("$", r"\$")


def _by_class(classes: pd.Series) -> Iterator[tuple[str, str, np.ndarray]]:
    """The label, colour and rows of each of the largest classes."""
    for place, name in enumerate(sorted(classes.value_counts().index[:_MOST_CLASSES])):
        shade = _NEUTRAL if name == "unlabelled" else COLOURS.get(name, PALETTE[place])
        yield _literal(name), shade, (classes == name).to_numpy()


def class_balance(ax: Axes, classes: pd.Series, unit: str = "Files") -> Axes:
    for name, shade, rows in _by_class(classes):
        ax.bar_label(ax.bar(name, rows.sum(), color=shade, width=0.6), fmt="{:,.0f}")
    ax.set(xlabel="Class", ylabel=unit, title="Class balance")
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.margins(y=0.1)
    return ax


def distribution(ax: Axes, values: pd.Series, classes: pd.Series, xlabel: str, log: bool = False) -> Axes:
    """One outline a class, as shares of that class. Empty values, and with `log` zeros, are left out."""
    numbers = values.to_numpy(float)
    shown = np.isfinite(numbers) & ((numbers > 0) | (not log))
    spaced = np.log10(numbers[shown]) if log else numbers[shown]
    edges = np.histogram_bin_edges(spaced, 30)
    for name, shade, rows in _by_class(classes):
        shares = np.histogram(spaced[rows[shown]], edges)[0] / rows.sum()
        ax.stairs(shares, 10**edges if log else edges, label=name, color=shade, linewidth=1.5)
    ax.set(xlabel=_literal(xlabel), ylabel="Share of the class", xscale="log" if log else "linear")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.margins(y=0.25)
    ax.legend(ncols=2, loc="upper center", columnspacing=1, handlelength=1)
    return ax


def field_ranking(ax: Axes, audit: pd.DataFrame, chance: float, together: float, most: int = 12) -> Axes:
    """The best rows of `single_field_accuracy`, between chance and a model of all the fields."""
    best = audit.head(most)
    bars = ax.barh(range(len(best)), best["balanced accuracy"] - chance, left=chance, color=_NEUTRAL)
    ax.bar_label(bars, [f"{score:.0%}" for score in best["balanced accuracy"]], padding=3)
    ax.set_yticks(range(len(best)), map(_literal, best["field"]))
    ax.axvline(chance, color="black", linewidth=1, label="chance")
    ax.axvline(together, color=colour("classical"), linestyle="--", label="a forest on all fields")
    ax.set(xlim=(chance - 0.05, 1.04), xlabel="Balanced accuracy on held-out rows", ylabel="The one field")
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.invert_yaxis()
    ax.legend(ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def byte_picture(ax: Axes, image: np.ndarray, title: str, unit: str = "pixels") -> Axes:
    ax.imshow(image, cmap="gray", vmin=0, vmax=255)
    ax.set(title=title, xlabel=f"Column ({unit})", ylabel=f"Row ({unit})")
    return ax


def byte_shares(ax: Axes, counts: np.ndarray) -> Axes:
    ax.stairs(counts / counts.sum(), np.arange(257), fill=True, color=_NEUTRAL)
    ax.set(yscale="log", title="Byte histogram", xlabel="Byte value", ylabel="Share of the file")
    return ax


def gallery(axes: np.ndarray, images: np.ndarray, classes: pd.Series, seed: int = 0) -> np.ndarray:
    """A row of `axes` for each class: files drawn at random, and in the last column the mean of all."""
    random = np.random.default_rng(seed)
    for row, (name, _, members) in zip(axes, _by_class(classes), strict=True):
        drawn = random.permutation(np.flatnonzero(members))[: len(row) - 1]
        mean = images.mean(axis=0, where=members[:, None, None])
        for ax, image in [*zip(row, images[drawn], strict=False), (row[-1], mean)]:
            ax.imshow(image, cmap="gray", vmin=0, vmax=255)
        for ax in row:
            ax.set(xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(name)
    axes[0, -1].set_title("mean")
    return axes


def explained_variance(ax: Axes, ratios: Mapping[str, np.ndarray], qubits: int) -> Axes:
    for (name, ratio), style in zip(ratios.items(), ("-", "--", ":"), strict=True):
        ax.plot(np.arange(1, len(ratio) + 1), ratio.cumsum(), style, color="black", label=name)
    ax.axvline(qubits, color=colour("quantum"), linewidth=1, label=f"{qubits} qubits")
    ax.set(xlabel="Principal components kept", ylabel="Share of the variance", ylim=(0, 1.02))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="lower right")
    return ax


def components(ax: Axes, points: np.ndarray, classes: pd.Series, marked: np.ndarray) -> Axes:
    """Files on the first two principal components, with one of them marked."""
    for name, shade, rows in _by_class(classes):
        ax.scatter(points[rows, 0], points[rows, 1], s=8, alpha=0.5, linewidths=0, color=shade, label=name)
    ax.scatter(marked[0], marked[1], s=160, marker="*", color="black", edgecolors="white", label="our file")
    ax.set(xlabel="First component", ylabel="Second component")
    ax.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 1), columnspacing=0.8, handletextpad=0.2)
    return ax


def rates(ax: Axes, frame: pd.DataFrame, by: str, colours: Mapping[str, str], xlabel: str) -> Axes:
    """Each row's `value` from `low` to `high`, in a line for each `by` and a colour for each `model`."""
    lines = {name: place for place, name in enumerate(frame[by].unique())}
    for offset, (model, shade) in zip(np.linspace(-0.13, 0.13, len(colours)), colours.items(), strict=True):
        rows = frame[frame["model"] == model]
        heights = rows[by].map(lines) + offset
        ax.hlines(heights, rows["low"], rows["high"], color=shade)
        ax.plot(rows["value"], heights, "o", color=shade, label=model)
    ax.set_yticks(range(len(lines)), map(_literal, lines))
    ax.set(xlabel=xlabel, ylabel=by.capitalize(), ylim=(len(lines) - 0.5, -0.5))
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.legend(ncols=len(colours), loc="lower left", bbox_to_anchor=(0, 1))
    return ax
