"""From the raw columns of a table to angles: a few by projection, or several for every column."""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from qlab._base.checks import require_count
from qlab._base.compiled import compiled
from qlab._base.workers import blocks, check_stop
from qlab.svm.columns import ColumnEncoder, TableEstimator, as_frame, target_codes
from qlab.svm.folds import stratified_sample
from qlab.svm.saving import storable

LEARNING_ROWS = 10_000
BLOCK_ROWS = 16_384
KEPT_COLUMNS = 512
KNOTS = 256
FARTHEST = 10  # ranges beyond a column's range, past which values are all equally strange
LIGHT_TAILS = 6  # the middle 98% of a column over its middle half; 3.4 for a normal distribution
THERMOMETER_STEPS = 600  # shared out among the columns; steps at one threshold merge into one qubit
LANES = 128  # support vectors handled at once, so that their columns stay in a core's cache
LARGEST_EXPONENT = 300

Width = int | Literal["all"]


@storable
@dataclass(eq=False, repr=False)
class TableEncoder(TransformerMixin, TableEstimator):
    """Angles for any table: numbers, text, dates and empty cells. Labels are optional, and help.

    A number of `components` gives at most so many angles (with `mix`, exactly so many), in [0, 1] on the
    training rows: see `Projection`. "all" gives every useful column angles of its own: see `Thermometer`.
    With labels, fit it on training rows only.
    """

    components: Width = 7
    _: KW_ONLY
    mix: bool = False
    seed: int | None = 0

    def fit(self, X: Any, y: Any = None) -> Self:
        self.fit_transform(X, y)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        frame = as_frame(X)
        return fit_encoders([self], frame, target_codes(y, len(frame)), np.arange(len(frame)))[0]

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "to_angles_")
        frame = as_frame(X)
        batches = (self.columns_.read(frame.iloc[rows]) for rows in blocks(len(frame), BLOCK_ROWS))
        return np.vstack([self.to_angles_(numbers) for numbers in batches])


def fit_encoders(
    encoders: Sequence[TableEncoder], frame: pd.DataFrame, codes: np.ndarray, rows: np.ndarray
) -> list[np.ndarray]:
    """Fit encoders of one seed on (a sample of) `rows` alone, and give each one's angles of the whole frame.

    They share the columns and the scaler, whose forest takes most of the time.
    """
    seed = encoders[0].seed
    rows = rows[stratified_sample(codes[rows], LEARNING_ROWS, seed)]
    columns, known = ColumnEncoder(seed), codes[rows]
    numbers = columns.fit_read(frame.iloc[rows], known)
    scaler = cache(lambda: Scaler.learn(numbers, known, seed))
    found = []
    for encoder in encoders:
        validate_data(encoder, frame, skip_check_array=True)
        encoder.columns_ = columns
        if encoder.components == "all":
            encoder.to_angles_ = Thermometer.learn(numbers, known, seed)
        else:
            count = require_count("components", encoder.components)
            encoder.to_angles_ = Projection.learn(scaler(), numbers, known, count, encoder.mix, seed)
        angles = encoder.transform(frame)
        angles[rows] = encoder.to_angles_(numbers)  # their target encoding is cross-fitted
        found.append(angles)
    return found


def encode_views(
    frame: pd.DataFrame,
    codes: np.ndarray,
    learning: np.ndarray,
    widths: Collection[Width],
    unmixed: int,
    seed: int | None,
) -> dict[int | str, np.ndarray]:
    """The frame's angles at each width, and its scaled "columns", all learnt from the rows `learning`.

    Widths beyond `unmixed` are mixed. The others are padded with zeros where columns are too few.
    """
    encoders = [TableEncoder(width, mix=width != "all" and width > unmixed, seed=seed) for width in widths]
    columns, *found = fit_encoders([TableEncoder(KEPT_COLUMNS, seed=seed), *encoders], frame, codes, learning)
    views: dict[int | str, np.ndarray] = {"columns": columns}
    for width, angles in zip(widths, found, strict=True):
        missing = 0 if width == "all" else width - angles.shape[1]
        views[width] = np.pad(angles.astype(float), [(0, 0), (0, missing)])
    return views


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

    def __post_init__(self) -> None:
        """The compiled loop checks no bounds, and these arrays may come from a file."""
        fitting = len(self.starts) == len(self.columns) + 1 and len(self.knots) == len(self.ranks)
        if not fitting or np.diff([-1, *self.starts, len(self.knots) + 1]).min() < 1:
            raise ValueError("The scaler's arrays do not fit together.")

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
        varying = _varying(numbers)
        scaled = cls.unweighted(numbers, varying)(numbers)
        importance = scaled.var(axis=0) / max(len(varying), 1)
        if codes.any() and len(varying):
            importance, by_chance = np.split(_forest(scaled, codes, 3, seed).feature_importances_, 2)
            # If most columns are noise, they would drown the few useful ones, so chance is subtracted.
            if np.median(importance - 1.3 * by_chance) < 0 and importance.max() > 2 * by_chance.max():
                importance = np.maximum(importance - by_chance, importance / 10)
            importance = importance + 1e-6  # a table can be too small for any tree to split
        kept = np.sort(np.argsort(-importance, kind="stable")[:KEPT_COLUMNS])
        scaler = cls.unweighted(numbers, varying[kept])
        scaler.weights = np.sqrt(importance[kept]) / scaled[:, kept].std(axis=0)
        return scaler

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        values = np.ascontiguousarray(numbers.T[self.columns], float)
        _interpolate(values, self.starts, self.knots, self.ranks, self.empty_rank)
        values *= self.weights[:, None]
        return values.T


@compiled(error_model="numpy")
def _interpolate(
    columns: np.ndarray, starts: np.ndarray, all_knots: np.ndarray, all_ranks: np.ndarray, empty_rank: float
) -> None:
    """`np.interp` on each column, in place. Bisecting for all rows at once avoids mispredicted branches."""
    below = np.empty(columns.shape[1], np.uint32)
    for column, values in enumerate(columns):
        knots = all_knots[starts[column] : starts[column + 1]]
        ranks = all_ranks[starts[column] : starts[column + 1]]
        slopes = np.zeros(len(knots))
        for k in range(len(knots) - 1):
            slopes[k] = (ranks[k + 1] - ranks[k]) / (knots[k + 1] - knots[k])
        below[:], candidates = 0, len(knots)
        while candidates > 1:
            half = np.uint32(candidates // 2)
            for i in range(len(values)):
                below[i] += half * (knots[below[i] + half] <= values[i])
            candidates -= candidates // 2
        for i in range(len(values)):
            past_knot = min(max(values[i], knots[0]), knots[-1]) - knots[below[i]]
            values[i] = empty_rank if np.isnan(values[i]) else slopes[below[i]] * past_knot + ranks[below[i]]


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

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        return self.scaler(numbers) @ self.matrix - self.offset


@storable
@dataclass
class Thermometer:
    """A thermometer code: qubit q turns by `angles[q]` if its column exceeds its threshold, else not at all.

    Two rows then differ on the qubits whose thresholds lie between their values, and each of those multiplies
    the fidelity by a constant. So the kernel falls off exponentially with a weighted distance in every
    column, which lets a model follow sharp steps as trees do.
    """

    columns: np.ndarray
    thresholds: np.ndarray
    angles: np.ndarray
    empty_is_above: np.ndarray

    @classmethod
    def learn(cls, numbers: np.ndarray, codes: np.ndarray, seed: int | None) -> Self:
        """Half of the steps are spread evenly over each column's ranks, and half where a forest splits."""
        varying = _varying(numbers)
        if not len(varying):
            return cls(np.zeros(0, int), np.zeros(0), np.zeros(0, np.float32), np.zeros(0, bool))
        medians = np.nanmedian(numbers[:, varying].astype(float), axis=0)
        filled = np.where(np.isnan(numbers[:, varying]), medians, numbers[:, varying])
        values, _, places, counts = zip(*map(np.unique_all, filled.T), strict=True)
        # Each column has a weight for each gap between two neighbouring values.
        by_rank = [(count[:-1] + count[1:]) / 2 for count in counts]
        weights = _forest_weights(np.column_stack(places), codes, by_rank, seed) if codes.any() else by_rank
        totals = np.array([gaps.sum() for gaps in weights])
        kept = np.sort(np.argsort(-totals, kind="stable")[:KEPT_COLUMNS])
        qubits = []
        for column in kept:
            share = totals[column] / totals[kept].sum()
            steps = max(1, round(THERMOMETER_STEPS * share))
            quantiles = totals[column] * (np.arange(steps) + 0.5) / steps
            gaps, merged = np.unique(
                np.searchsorted(np.cumsum(weights[column]), quantiles), return_counts=True
            )
            thresholds = values[column][gaps] / 2 + values[column][gaps + 1] / 2
            angles = np.sqrt(merged * share / steps).astype(np.float32)
            qubits.append(
                (np.full(len(gaps), varying[column]), thresholds, angles, medians[column] > thresholds)
            )
        return cls(*map(np.concatenate, zip(*qubits, strict=True)))

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        if not len(self.columns):  # nothing tells the rows apart
            return np.zeros((len(numbers), 1), np.float32)
        values = numbers[:, self.columns]
        return ((values > self.thresholds) | (np.isnan(values) & self.empty_is_above)) * self.angles

    def z_map_sums(
        self, bandwidth: float, anchors: np.ndarray, weights: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray] | None:
        """angles → kernel(angles, anchors) @ weights for the exact Z map, at the cost of columns, not qubits.

        A qubit that turns in just one of two rows multiplies their fidelity by cos². So the fidelity is
        exp(−Σ |a − b|), where a and b add up −log cos² over the turned qubits of a column. As
        |a − b| = a + b − 2 min(a, b), it is also a product of minima, with no exponential for each pair.
        None if that product could overflow.
        """
        lengths = -np.log(np.cos(bandwidth * self.angles.astype(float)) ** 2)
        if not 0 < lengths.sum() < LARGEST_EXPONENT:
            return None
        places = np.unique(self.columns, return_inverse=True)[1]
        padded_columns = places.max() // 4 * 4 + 4  # the compiled loop takes four at a time
        add_up = np.eye(padded_columns)[places] * lengths[:, None]
        padding = [(0, -len(anchors) % LANES), (0, 0)]
        anchors = np.pad((anchors > 0) @ add_up, padding)
        weights = np.pad(weights, padding) * np.exp(-anchors.sum(axis=1, keepdims=True))
        lanes = [part.reshape(-1, LANES, part.shape[1]).mT.copy() for part in (np.exp(2 * anchors), weights)]

        def sums(angles: np.ndarray) -> np.ndarray:
            rows = (angles > 0).astype(float) @ add_up
            return _sum_products_of_minima(np.exp(2 * rows), *lanes) * np.exp(
                -rows.sum(axis=1, keepdims=True)
            )

        return sums


@compiled(fastmath=True)
def _sum_products_of_minima(rows: np.ndarray, anchors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`anchors` is blocks × columns × lanes, in fours of columns, and `weights` blocks × outputs × lanes."""
    sums, products = np.zeros((len(rows), weights.shape[1])), np.empty(LANES)
    for block in range(len(anchors)):
        for i in range(len(rows)):
            products[:] = 1.0
            for k in range(0, rows.shape[1], 4):
                a, b, c, d = rows[i, k], rows[i, k + 1], rows[i, k + 2], rows[i, k + 3]
                for j in range(LANES):
                    first = min(a, anchors[block, k, j]) * min(b, anchors[block, k + 1, j])
                    products[j] *= first * min(c, anchors[block, k + 2, j]) * min(d, anchors[block, k + 3, j])
            for output in range(weights.shape[1]):
                total = 0.0
                for j in range(LANES):
                    total += products[j] * weights[block, output, j]
                sums[i, output] += total
    return sums


def _varying(numbers: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.fmin.reduce(numbers) < np.fmax.reduce(numbers))


def _rank_curve(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Knots and their images in [0, 1]. Equal values share their middle rank, where a quantile would jump."""
    values = np.sort(column[~np.isnan(column)])
    knots = np.unique(np.concatenate([values[:: len(values) // KNOTS + 1], values[-1:]]))
    below, up_to = np.searchsorted(values, knots), np.searchsorted(values, knots, side="right")
    ranks = (below + up_to) / (2 * len(values))
    low, lower_quartile, upper_quartile, high = values[len(values) * np.array([1, 25, 75, 99]) // 100]
    few_ties = (up_to - below).max() <= len(values) / 10
    if few_ties and 0 < high - low <= LIGHT_TAILS * (upper_quartile - lower_quartile):
        return knots, (ranks + 2 * (np.clip(knots, low, high) - low) / (high - low)) / 3
    return knots, ranks


def _extrapolated(knots: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The curve with a knot far out at each end. A constant column has no range, so any change is far."""
    largest = np.finfo(float).max
    with np.errstate(over="ignore"):
        reach = FARTHEST * (knots[-1] - knots[0] or 1e-9 + np.spacing(abs(knots[0])))
        low, high = np.clip([knots[0] - reach, knots[-1] + reach], -largest, largest)
    return np.hstack([low, knots, high]), np.hstack([ranks[0] - FARTHEST, ranks, ranks[-1] + FARTHEST])


def _forest(columns: np.ndarray, codes: np.ndarray, leaf_rows: int, seed: int | None) -> Any:
    """A small forest on the columns and, after them, shuffled copies, which show the credit due to chance.

    It only says which columns and thresholds matter. Its predictions are never used.
    """
    from sklearn.ensemble import RandomForestClassifier

    both = np.hstack([columns, np.random.default_rng(seed).permutation(columns)], dtype=np.float32)
    tried = max(1, int(min(0.3 * both.shape[1], 2 * np.sqrt(both.shape[1]))))
    forest = RandomForestClassifier(
        max_features=tried, min_samples_leaf=leaf_rows, warm_start=True, random_state=seed
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # a small sample of many classes
        for trees in (10, 20, 30, 40) if both.size > 2e5 else (40,):
            check_stop()
            forest.set_params(n_estimators=trees).fit(both, codes)
    return forest


def _forest_weights(
    places: np.ndarray, codes: np.ndarray, by_rank: list[np.ndarray], seed: int | None
) -> list[np.ndarray]:
    """`places` holds each cell's place among its column's values, so a threshold of k.5 splits gap k."""
    forest = _forest(places, codes, 1, seed)
    importance, by_chance = np.split(forest.feature_importances_ + 1e-6, 2)
    genuine = np.maximum(1 - by_chance / importance, 0.1)
    starts = np.cumsum([0, *map(len, by_rank)])
    by_splits = np.zeros(starts[-1])
    for tree in (estimator.tree_ for estimator in forest.estimators_):
        nodes = np.flatnonzero((tree.children_left >= 0) & (tree.feature < len(by_rank)))
        impurity, columns = tree.impurity * tree.weighted_n_node_samples, tree.feature[nodes]
        gains = impurity[nodes] - impurity[tree.children_left[nodes]] - impurity[tree.children_right[nodes]]
        gaps = starts[columns] + tree.threshold[nodes].astype(int)
        np.add.at(by_splits, gaps, genuine[columns] * np.sqrt(np.maximum(gains, 0)))
    # The powers below 1 keep weak columns and late splits in play.
    spread = np.concatenate(by_rank) * np.repeat((genuine * importance) ** 0.7, np.diff(starts))
    return np.split(spread / spread.sum() + by_splits / (by_splits.sum() or 1), starts[1:-1])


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
