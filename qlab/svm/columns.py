"""Turn the columns of any table (numbers, dates, flags, text) into one matrix of numbers."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import check_array

from qlab.svm.folds import stratified_folds

FLAGGED_LEVELS = 24
NUMERIC_SHARE = 0.9


def as_frame(X: Any) -> pd.DataFrame:
    if not isinstance(X, pd.DataFrame):
        return pd.DataFrame(check_array(X, dtype=None, ensure_all_finite=False, input_name="X"), copy=False)
    if X.empty:
        raise ValueError(f"X is empty: it has {X.shape[0]} rows and {X.shape[1]} columns.")
    return X


def _parse(column: pd.Series) -> np.ndarray:
    """The column as floats, with NaN for whatever is not a number. Times count seconds."""
    if types.is_datetime64_any_dtype(column):
        column = column - pd.Timestamp(0, tz=column.dt.tz)
    if types.is_timedelta64_dtype(column):
        column = column.dt.total_seconds()
    if not types.is_numeric_dtype(column):
        column = pd.to_numeric(column.astype(object), errors="coerce")
    return column.to_numpy(float, na_value=np.nan)


def _words(column: pd.Series) -> np.ndarray:
    return np.array(["" if pd.isna(cell) is True else str(cell).strip() for cell in column.tolist()], object)


def _holds_text(column: pd.Series) -> bool:
    """Numbers with one marker such as "?" among them, or with a few stray words, are still numbers."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    if column.dtype.kind in "biufMm":
        return False
    parsed = ~np.isnan(_parse(column))
    words = _words(column)
    others = words[~parsed & (words != "")]
    return not parsed.any() or (len(set(others)) > 1 and parsed.sum() < NUMERIC_SHARE * (words != "").sum())


class ColumnReader:
    """Learns what each column holds.

    Numbers stay as they are, and a column with empty cells gains a flag for them. A text column becomes
    a flag for each common value and, when it has more values than that, the class rates of each value.
    """

    def fit_read(self, frame: pd.DataFrame, codes: np.ndarray, seed: int | None) -> np.ndarray:
        text = np.array([_holds_text(column) for _, column in frame.items()])
        self.numeric = np.flatnonzero(~text)
        self.gappy = np.flatnonzero(np.isnan(self._numbers(frame)).any(axis=0))
        self.levels: dict[int, np.ndarray] = {}
        self.rates: dict[int, TargetEncoder] = {}
        held_out_rates = {}
        for position in np.flatnonzero(text).tolist():
            words = _words(frame.iloc[:, position])
            counts = pd.Series(words).value_counts()
            repeated = counts.index[counts > 1]  # a value seen once, such as a file's hash, teaches nothing
            self.levels[position] = repeated[:FLAGGED_LEVELS].to_numpy(object)
            if len(repeated) > FLAGGED_LEVELS and np.bincount(codes).min() > 1:
                # A training row's rate comes from other folds, or it would carry the row's own label.
                self.rates[position] = TargetEncoder(cv=stratified_folds(codes, 5, seed))
                held_out_rates[position] = self.rates[position].fit_transform(words[:, None], codes)
        return self.read(frame, held_out_rates)

    def read(self, frame: pd.DataFrame, rates: dict[int, np.ndarray] | None = None) -> np.ndarray:
        numbers = self._numbers(frame)
        parts = [numbers, np.isnan(numbers[:, self.gappy])]
        for position, levels in self.levels.items():
            words = _words(frame.iloc[:, position])[:, None]
            parts.append(words == levels)
            if position in self.rates:
                parts.append(rates[position] if rates else self.rates[position].transform(words))
        return np.hstack(parts)

    def _numbers(self, frame: pd.DataFrame) -> np.ndarray:
        if len(self.numeric) < frame.shape[1]:
            frame = frame.iloc[:, self.numeric]
        if all(dtype.kind in "biuf" for dtype in frame.dtypes.tolist()):
            return frame.to_numpy(float, na_value=np.nan)
        numbers = np.column_stack([_parse(column) for _, column in frame.items()])
        for position in np.flatnonzero(np.isnan(numbers).all(axis=0)):
            if len(words := set(_words(frame.iloc[:, position])) - {""}) > 1:
                raise ValueError(
                    f"Column {frame.columns[position]!r} held numbers in training, "
                    f"but holds text such as {min(words)!r} here."
                )
        return numbers
