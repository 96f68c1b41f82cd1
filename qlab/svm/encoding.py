"""From the raw columns of a labelled table to a few angles."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from qlab.svm.columns import ColumnReader, as_frame
from qlab.svm.labels import encode_labels, stratified_sample

LEARNING_ROWS = 10_000
BLOCK_ROWS = 8192
KEPT_COLUMNS = 512
KNOTS = 256

RankCurve = tuple[np.ndarray, np.ndarray]


class TableEncoder(TransformerMixin, BaseEstimator):
    """At most `components` angles a row, within [0, 1] on the training rows.

    1. Text, dates and empty cells become numbers (see `ColumnReader`).
    2. Each value becomes its rank in its column, which tames heavy tails.
    3. Each column is scaled so that its variance equals its importance to a small random forest. The
       forest gives one weight a column and nothing else: its predictions are not used.
    4. If columns outnumber `components`, the directions that separate the class means come first and
       principal components of the remainder follow.
    5. With `mix`, a random rotation spreads the result evenly over exactly `components` angles, so that
       no single angle wraps round the circle while the others have hardly moved.
    """

    def __init__(self, components: int = 7, *, mix: bool = False, seed: int | None = 0) -> None:
        self.components = components
        self.mix = mix
        self.seed = seed

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.target_tags.required = True
        return tags

    def fit(self, X: Any, y: ArrayLike) -> Self:
        self.fit_transform(X, y)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        check_scalar(self.components, "components", (int, np.integer), min_val=1)
        frame = as_frame(X)
        validate_data(self, frame, skip_check_array=True)
        codes = encode_labels(y, len(frame))[1]
        rows = stratified_sample(codes, LEARNING_ROWS, self.seed)
        self.reader_ = ColumnReader()
        numbers = self.reader_.fit_read(frame.iloc[rows], codes[rows], self.seed)
        self._learn(numbers, codes[rows])
        angles = self._apply(frame) if len(rows) < len(frame) else np.empty((len(rows), len(self.offset_)))
        angles[rows] = self._angles(numbers)
        return angles

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "projection_")
        frame = as_frame(X)
        validate_data(self, frame, skip_check_array=True, reset=False)
        return self._apply(frame)

    def _apply(self, frame: Any) -> np.ndarray:
        if len(frame) <= BLOCK_ROWS:
            return self._angles(self.reader_.read(frame))
        starts = range(0, len(frame), BLOCK_ROWS)
        return np.vstack([self._apply(frame.iloc[start : start + BLOCK_ROWS]) for start in starts])

    def _angles(self, numbers: np.ndarray) -> np.ndarray:
        return _ranks(numbers, self.curves_) @ self.projection_ - self.offset_

    def _learn(self, numbers: np.ndarray, codes: np.ndarray) -> None:
        curves = {position: _rank_curve(column) for position, column in enumerate(numbers.T)}
        curves = {position: curve for position, curve in curves.items() if len(curve[0]) > 1}
        if not curves:  # nothing tells the rows apart, so they all get the same angles
            self.curves_ = curves
            self.projection_ = np.zeros((0, self.components if self.mix else 1))
            self.offset_ = np.zeros(self.projection_.shape[1])
            return
        ranks = _ranks(numbers, curves)
        importance = _importance(ranks, codes, self.seed)
        kept = np.sort(np.argsort(-importance, kind="stable")[:KEPT_COLUMNS])
        positions = list(curves)
        self.curves_ = {positions[index]: curves[positions[index]] for index in kept}
        ranks = ranks[:, kept]
        weights = np.sqrt(importance[kept]) / ranks.std(axis=0)
        projection = weights[:, None] * _directions(ranks * weights, codes, self.components)
        if self.mix:
            noise = np.random.default_rng(self.seed).normal(size=(self.components, projection.shape[1]))
            projection = projection @ np.linalg.qr(noise)[0].T
        # One divisor for all components keeps the weights that were just learnt.
        self.projection_ = projection / np.ptp(ranks @ projection, axis=0).max()
        self.offset_ = (ranks @ self.projection_).min(axis=0)


def _rank_curve(column: np.ndarray) -> RankCurve:
    """Knots and their ranks. Equal values share their middle rank, where a quantile would jump."""
    values = np.sort(column[np.isfinite(column)])
    knots = np.unique(np.r_[values[:: len(values) // KNOTS + 1], values[-1:]])
    below, up_to = np.searchsorted(values, knots), np.searchsorted(values, knots, side="right")
    return knots, (below + up_to) / (2 * max(len(values), 1))


def _ranks(numbers: np.ndarray, curves: dict[int, RankCurve]) -> np.ndarray:
    ranks = np.empty((len(curves), len(numbers)))
    for row, (position, curve) in enumerate(curves.items()):
        ranks[row] = np.interp(numbers[:, position], *curve)
    ranks[np.isnan(ranks)] = 0.5
    return ranks.T


def _importance(ranks: np.ndarray, codes: np.ndarray, seed: int | None) -> np.ndarray:
    from sklearn.ensemble import RandomForestClassifier

    width = ranks.shape[1]
    tried = max(1, int(min(0.3 * width, 2 * np.sqrt(width))))
    forest = RandomForestClassifier(40, max_features=tried, min_samples_leaf=3, random_state=seed)
    # The floor keeps every column alive when the table is too small for a tree to split.
    return forest.fit(ranks, codes).feature_importances_ + 1e-6


def _directions(columns: np.ndarray, codes: np.ndarray, count: int) -> np.ndarray:
    """Orthonormal directions: ridge discriminants, then the principal components of what they leave."""
    identity = np.eye(columns.shape[1])
    if len(identity) <= count:
        return identity
    centred = columns - columns.mean(axis=0)
    scatter = centred.T @ centred
    class_sums = np.column_stack([centred[codes == code].sum(axis=0) for code in np.unique(codes)])
    discriminants = np.linalg.solve(scatter + 0.1 * scatter.diagonal().mean() * identity, class_sums)
    first = np.linalg.svd(discriminants, full_matrices=False)[0][:, : min(codes.max(), (count + 1) // 2)]
    remainder = identity - first @ first.T
    principal = np.linalg.eigh(remainder @ scatter @ remainder)[1][:, ::-1]
    return np.hstack([first, principal])[:, :count]
