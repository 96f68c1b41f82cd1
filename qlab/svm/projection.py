"""From numbers to a few angles: put the columns on one scale, and project them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from qlab.svm.importance import forest_splits, most_important, varying_columns
from qlab.svm.saving import storable

KNOTS = 256
ROWS_A_KNOT = 4  # at least, so that no knot stands for one row
FARTHEST = 10  # ranges beyond a column's range, past which values are all equally strange
LIGHT_TAILS = 6  # the middle 98% of a column over its middle half; 3.4 for a normal distribution


def rounded(values: np.ndarray, within: np.ndarray, how: Callable[..., Any] = np.round) -> np.ndarray:
    """`values` in multiples of the largest power of ten up to `within`, so that a model keeps no row's own.

    >>> rounded(np.array([51234.56, 0.4321, 80]), np.array([700, 0.05, 0])).tolist()
    [51200.0, 0.43, 80.0]
    """
    with np.errstate(all="ignore"):
        unit = 10 ** np.floor(np.log10(within))
        multiples = how(values / unit) * unit
    return np.where(np.isfinite(multiples), multiples, values)


@storable
@dataclass
class Scaler:
    """Puts columns on one scale: each is interpolated between its `knots` and their `ranks`, and weighted.

    Ranks make heavy tails harmless. They would distort a measurement with light tails and few ties, so that
    keeps most of its own shape. The curves lie end to end, and `starts` says where each begins.
    """

    columns: np.ndarray
    starts: np.ndarray
    knots: np.ndarray
    ranks: np.ndarray
    weights: np.ndarray
    empty_rank: float = 0.5

    @classmethod
    def unweighted(cls, numbers: np.ndarray, columns: np.ndarray, extrapolate: bool = False) -> Self:
        """With `extrapolate`, ranks go on beyond a column's range, and an empty cell lies below it."""
        curves = [_rank_curve(numbers[:, column].astype(float)) for column in columns]
        if extrapolate:
            curves = [_extrapolated(*curve) for curve in curves]
        starts = np.cumsum([0, *(len(knots) for knots, _ in curves)])
        knots, ranks = np.hstack([np.empty((2, 0)), *curves])
        return cls(columns, starts, knots, ranks, np.ones(len(curves)), -0.5 if extrapolate else 0.5)

    @classmethod
    def learn(cls, numbers: np.ndarray, codes: np.ndarray, seed: int | None) -> Self:
        """A column's variance is its importance to a small forest. Of very many, the most important stay."""
        varying = varying_columns(numbers)
        scaled = cls.unweighted(numbers, varying)(numbers)
        importance = scaled.var(axis=0) / max(len(varying), 1)
        if codes.any() and len(varying):
            *_, importance, by_chance = forest_splits(scaled, codes, "best", 3, seed)
            # If most columns are noise, they would drown the few useful ones, so chance is subtracted.
            if np.median(importance - 1.3 * by_chance) < 0 and importance.max() > 2 * by_chance.max():
                importance = np.maximum(importance - by_chance, importance / 10)
        kept = most_important(importance)
        scaler = cls.unweighted(numbers, varying[kept])
        scaler.weights = np.sqrt(importance[kept]) / scaled[:, kept].std(axis=0)
        return scaler

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        values = np.ascontiguousarray(numbers.T[self.columns], float)
        for column, (start, end) in zip(values, pairwise(self.starts), strict=True):
            ranks = np.interp(column, self.knots[start:end], self.ranks[start:end])
            column[:] = np.where(np.isnan(column), self.empty_rank, ranks)
        return values.T * self.weights


@storable
@dataclass
class Projection:
    """A linear map from scaled columns to angles.

    If columns outnumber angles, the directions that separate the class means come first, and principal
    components of the remainder follow. With `mix`, a random rotation spreads the result over all the angles,
    so that none wraps round the circle while the others have hardly moved.
    """

    scaler: Scaler
    matrix: np.ndarray
    offset: np.ndarray

    @classmethod
    def learn(
        cls, scaler: Scaler, numbers: np.ndarray, codes: np.ndarray, count: int, mix: bool, seed: int | None
    ) -> Self:
        scaled = scaler(numbers)
        if not scaled.shape[1]:  # nothing tells the rows apart, so they all get the same angles
            return cls(scaler, np.zeros((0, count if mix else 1)), np.zeros(1))
        matrix = _directions(scaled, codes, count)
        if mix:
            noise = np.random.default_rng(seed).normal(size=(count, matrix.shape[1]))
            matrix = matrix @ np.linalg.qr(noise)[0].T
        matrix = matrix / np.ptp(scaled @ matrix, axis=0).max()  # one divisor keeps the columns' weights
        return cls(scaler, matrix, (scaled @ matrix).min(axis=0))

    @property
    def columns(self) -> np.ndarray:
        return self.scaler.columns

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        return self.scaler(numbers) @ self.matrix - self.offset


def _rank_curve(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Knots and their images in [0, 1]. Equal values share their middle rank, where a quantile would jump."""
    values = np.sort(column[~np.isnan(column)])
    knots = _round_knots(values)
    below, up_to = np.searchsorted(values, knots), np.searchsorted(values, knots, side="right")
    ranks = (below + up_to) / (2 * len(values))
    low, lower_quartile, upper_quartile, high = values[len(values) * np.array([1, 25, 75, 99]) // 100]
    few_ties = (up_to - below).max() <= len(values) / 10
    if few_ties and 0 < high - low <= LIGHT_TAILS * (upper_quartile - lower_quartile):
        return knots, (ranks + 2 * (np.clip(knots, low, high) - low) / (high - low)) / 3
    return knots, ranks


def _round_knots(values: np.ndarray) -> np.ndarray:
    """A round number within each run of the sorted values, and one at or beyond each end.

    Only a value that fills a whole run, as a common port does, is kept as it is.
    """
    edges = np.append(values[:: max(len(values) // KNOTS + 1, ROWS_A_KNOT)], values[-1])
    low, high = edges[:-1] / 2, edges[1:] / 2  # in halves, which cannot overflow
    widths = high - low
    if len(widths) > 1:
        widths[-1] = max(widths[-2:])  # the last run may hold one row
    first, last = rounded(edges[0], widths[0], np.floor), rounded(edges[-1], widths[-1], np.ceil)
    return np.unique(np.hstack([first, np.clip(rounded(low + high, widths), first, last), last]))


def _extrapolated(knots: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The curve with a knot far out at each end. A constant column has no range, so any change is far."""
    largest = np.finfo(float).max
    with np.errstate(over="ignore"):
        reach = FARTHEST * (knots[-1] - knots[0] or 1e-9 + np.spacing(abs(knots[0])))
        low, high = np.clip([knots[0] - reach, knots[-1] + reach], -largest, largest)
    return np.hstack([low, knots, high]), np.hstack([ranks[0] - FARTHEST, ranks, ranks[-1] + FARTHEST])


def _directions(columns: np.ndarray, codes: np.ndarray, count: int) -> np.ndarray:
    """Orthonormal directions: ridge discriminants, then the principal components of what they leave."""
    identity = np.eye(columns.shape[1])
    if len(identity) <= count:
        return identity
    centred = columns - columns.mean(axis=0)
    scatter = centred.T @ centred
    classes = np.unique(codes)
    class_sums = np.column_stack([centred[codes == code].sum(axis=0) for code in classes])
    discriminants = np.linalg.solve(scatter + 0.1 * scatter.diagonal().mean() * identity, class_sums)
    first = np.linalg.svd(discriminants, full_matrices=False)[0][:, : min(len(classes) - 1, (count + 1) // 2)]
    remainder = identity - first @ first.T
    principal = np.linalg.eigh(remainder @ scatter @ remainder)[1][:, ::-1]
    directions = np.hstack([first, principal])[:, :count]
    # LAPACK's signs may depend on its threads, and a paid hardware run must find the same angles again.
    return directions * np.where(np.sqrt(np.arange(len(identity)) + 1) @ directions < 0, -1, 1)
