"""From the raw columns of a table to angles: a few by projection, or several for every column."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from qlab._base.checks import require_count
from qlab._base.workers import blocks
from qlab.svm.columns import ColumnEncoder, TableEstimator, as_frame, target_codes
from qlab.svm.folds import stratified_sample
from qlab.svm.importance import KEPT_COLUMNS
from qlab.svm.projection import Projection, Scaler
from qlab.svm.saving import storable
from qlab.svm.thermometer import Thermometer

LEARNING_ROWS = 10_000
BLOCK_ROWS = 16_384

Width = int | Literal["all"]


@storable
@dataclass(eq=False, repr=False)
class TableEncoder(TransformerMixin, TableEstimator):
    """Angles for any table: numbers, text, dates and empty cells.

    Labels are optional, and help: a small forest then says which columns matter. With labels, fit it on
    training rows only. A regression target is cut into quintiles.

    Parameters
    ----------
    components : int or "all"
        A number gives at most so many angles, between 0 and 1 on the training rows. Values become ranks,
        weighted by their column's importance. If columns outnumber angles, the directions between the class
        means come first, and then principal components.
        "all" gives a thermometer code: an angle for each of a few hundred thresholds, which is 0 unless the
        row's value exceeds that threshold.
    mix : bool
        Rotate the result at random, which spreads it evenly over exactly `components` angles.
    seed : int, optional
        For the forest, the rotation and the sample of a long table.

    Attributes
    ----------
    columns_ : ColumnEncoder
        The first step, which turns every cell into numbers.
    to_angles_ : callable
        The second step. A thermometer code has `columns`, `thresholds` and `angles`, one of each a qubit.

    Examples
    --------
    >>> table = pd.DataFrame({"bytes": [5, 90, 2, 70], "proto": ["tcp", "udp", "tcp", "udp"]})
    >>> TableEncoder(2).set_output(transform="pandas").fit_transform(table).columns.tolist()
    ['angle0', 'angle1']
    """

    components: Width = 7
    _: KW_ONLY
    mix: bool = False
    seed: int | None = 0

    def fit(self, X: Any, y: ArrayLike | None = None) -> Self:
        """Learn the columns and their angles.

        Parameters
        ----------
        X : DataFrame or array
            The training rows.
        y : array-like, optional
            Their classes, or a regression target.
        """
        self.fit_transform(X, y)
        return self

    def fit_transform(self, X: Any, y: ArrayLike | None = None) -> np.ndarray:
        """Fit, and give the training rows' angles. Unlike with `transform`, none reflects its own label.

        Parameters
        ----------
        X : DataFrame or array
            The training rows.
        y : array-like, optional
            Their classes, or a regression target.
        """
        frame = as_frame(X)
        return fit_encoders([self], frame, target_codes(y, len(frame)), np.arange(len(frame)))[0]

    def transform(self, X: Any) -> np.ndarray:
        """The angles of new rows.

        Parameters
        ----------
        X : DataFrame or array
            Rows with the training columns, which a DataFrame may hold in any order.
        """
        check_is_fitted(self, "to_angles_")
        frame = as_frame(X)
        batches = (self.columns_.read(frame.iloc[rows]) for rows in blocks(len(frame), BLOCK_ROWS))
        return np.vstack([self.to_angles_(numbers) for numbers in batches])

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """The names of the angles: "angle0", "angle1" and so on.

        Parameters
        ----------
        input_features : array-like, optional
            Ignored. It is part of scikit-learn's interface.
        """
        check_is_fitted(self, "to_angles_")
        count = self.to_angles_(np.zeros((1, len(self.columns_.sources_)))).shape[1]
        return np.array([f"angle{place}" for place in range(count)], object)


def fit_encoders(
    encoders: Sequence[TableEncoder],
    frame: pd.DataFrame,
    codes: np.ndarray,
    rows: np.ndarray,
    levels: bool = False,
) -> list[np.ndarray]:
    """Fit encoders of one seed on (a sample of) `rows` alone, and give each one's angles of the whole frame.

    They share the columns and the scaler, whose forest takes most of the time. With `levels`, a thermometer
    code gives those in place of its angles.
    """
    seed = encoders[0].seed
    rows = rows[stratified_sample(codes[rows], LEARNING_ROWS, seed)]
    others = np.delete(np.arange(len(frame)), rows)
    columns, known = ColumnEncoder(seed), codes[rows]
    numbers = columns.fit_read(frame.iloc[rows], known)  # their target encoding is cross-fitted
    scaler = cache(lambda: Scaler.learn(numbers, known, seed))
    for encoder in encoders:
        validate_data(encoder, frame, skip_check_array=True)
        encoder.columns_ = columns
        if encoder.components == "all":
            encoder.to_angles_ = Thermometer.learn(numbers, known, seed)
        else:
            count = require_count("components", encoder.components)
            encoder.to_angles_ = Projection.learn(scaler(), numbers, known, count, encoder.mix, seed)
    conversions = [encoder.to_angles_.levels if levels else encoder.to_angles_ for encoder in encoders]
    parts = [[convert(numbers) for convert in conversions]]
    for block in blocks(len(others), BLOCK_ROWS):
        numbers = columns.read(frame.iloc[others[block]])
        parts.append([convert(numbers) for convert in conversions])
    order = np.argsort(np.concatenate([rows, others]))
    return [np.vstack(of_one_encoder)[order] for of_one_encoder in zip(*parts, strict=True)]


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
