"""From the raw columns of a labelled table to a few angles."""

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from qlab.svm.columns import as_frame
from qlab.svm.folds import stratified_sample
from qlab.svm.labels import encode_labels
from qlab.svm.scaling import ColumnScaler

LEARNING_ROWS = 10_000
BLOCK_ROWS = 8192


class TableEncoder(TransformerMixin, BaseEstimator):
    """At most `components` angles a row (with `mix`, exactly as many), in [0, 1] on the training rows.

    Text, dates and empty cells become numbers (`ColumnReader`), which are tamed and weighted
    (`ColumnScaler`) and then reduced (`Projection`). It learns from labels: fit it on training rows only.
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
        return self.learn_from(frame, codes, stratified_sample(codes, LEARNING_ROWS, self.seed))

    def learn_from(self, frame: pd.DataFrame, codes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Fit on `rows` alone, and give the angles of the whole frame."""
        self.scaler_ = ColumnScaler()
        columns = self.scaler_.fit_read(frame.iloc[rows], codes[rows], self.seed)
        self.projection_ = Projection(columns, codes[rows], self.components, self.mix, self.seed)
        if len(rows) == len(frame):
            return self.projection_(columns)
        angles = self._apply(frame)
        angles[rows] = self.projection_(columns)
        return angles

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "projection_")
        frame = as_frame(X)
        validate_data(self, frame, skip_check_array=True, reset=False)
        return self._apply(frame)

    def _apply(self, frame: pd.DataFrame) -> np.ndarray:
        if len(frame) <= BLOCK_ROWS:
            return self.projection_(self.scaler_.read(frame))
        starts = range(0, len(frame), BLOCK_ROWS)
        return np.vstack([self._apply(frame.iloc[start : start + BLOCK_ROWS]) for start in starts])


class Projection:
    """A linear map from scaled columns to angles.

    If columns outnumber `components`, the directions that separate the class means come first and
    principal components of the remainder follow. With `mix`, a random rotation spreads the result over
    exactly `components` angles, so that none wraps round the circle while the others have hardly moved.
    """

    def __init__(
        self, columns: np.ndarray, codes: np.ndarray, components: int, mix: bool, seed: int | None
    ) -> None:
        if not columns.shape[1]:  # nothing tells the rows apart, so they all get the same angles
            self.matrix = np.zeros((0, components if mix else 1))
        else:
            matrix = _directions(columns, codes, components)
            if mix:
                noise = np.random.default_rng(seed).normal(size=(components, matrix.shape[1]))
                matrix = matrix @ np.linalg.qr(noise)[0].T
            # One divisor for all components keeps the columns' weights.
            self.matrix = matrix / np.ptp(columns @ matrix, axis=0).max()
        self.offset = (columns @ self.matrix).min(axis=0)

    def __call__(self, columns: np.ndarray) -> np.ndarray:
        return columns @ self.matrix - self.offset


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
    return np.hstack([first, principal])[:, :count]
