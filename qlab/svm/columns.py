"""Turn the columns of any table (numbers, dates, text, empty cells) into one matrix of numbers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.preprocessing import OneHotEncoder, TargetEncoder
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from qlab.svm.folds import one_a_row, require_labels, stratified_folds
from qlab.tables.cells import cell_keys, holds_numbers, listing, squash, to_numbers

ONE_HOT_VALUES = 24
FEW_VALUES = 50  # a numeric target with more values is a measurement
TARGET_BINS = 5
UNNAMED = "position in an array"  # tells an array's columns from a table's that are named by numbers


def as_frame(X: Any) -> pd.DataFrame:
    if not isinstance(X, pd.DataFrame):
        cells = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
        return pd.DataFrame(cells, columns=pd.RangeIndex(cells.shape[1], name=UNNAMED), copy=False)
    if X.empty:
        raise ValueError(f"X is empty: it has {X.shape[0]} rows and {X.shape[1]} columns.")
    return X


def target_codes(y: Any, rows: int) -> np.ndarray:
    """What an encoder may learn from: classes, the quintiles of a regression target, or zeros for no y."""
    if y is None:
        return np.zeros(rows, int)
    target = pd.Series(one_a_row(y, "y", rows)).infer_objects()
    require_labels(target)
    if target.dtype.kind in "iuf" and (target.nunique() > FEW_VALUES or (target % 1).any()):
        target = np.ceil(TARGET_BINS * target.rank(pct=True))
    return pd.factorize(target, sort=True)[0]


class TableEstimator(BaseEstimator):
    """Tells scikit-learn that text and empty cells are welcome."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


@dataclass
class Categories:
    """What a text column becomes. `table` has a row for each of `keys`, and a last one for any other."""

    position: int
    keys: list[str]
    table: np.ndarray

    def rows(self, column: pd.Series) -> np.ndarray:
        codes, keys = cell_keys(column)
        return pd.Index(self.keys).get_indexer([*keys, ""])[codes] % len(self.table)


@dataclass(eq=False, repr=False)
class ColumnEncoder(TransformerMixin, TableEstimator):
    """Learns what each column holds, and treats the next table alike. Labels are optional.

    Numbers stay as they are, dates count seconds, and a column with empty cells (NaN) gains an indicator of
    them. Text is one-hot encoded; with many values and labels, it is target encoded too. Constant columns
    and text that never repeats are left out. Later tables are matched by column name, if both have names.

    >>> week1 = pd.DataFrame({"port": ["80", "80", "dns", "dns", "ssh"], "bytes": [5, 9, 2, 1, 7], "v": 4})
    >>> week2 = pd.DataFrame({"v": 4, "bytes": [3], "port": [80.0]})
    >>> ColumnEncoder().fit(week1).transform(week2).tolist()  # bytes, then port: 80, dns or another
    [[3.0, 1.0, 0.0, 0.0]]
    """

    seed: int | None = 0

    def fit(self, X: Any, y: Any = None) -> Self:
        self.fit_transform(X, y)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        frame = as_frame(X)
        return self._drop_constants(self.fit_read(frame, target_codes(y, len(frame))))

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "varying_")
        return self._drop_constants(self.read(as_frame(X)))

    def fit_read(self, frame: pd.DataFrame, codes: np.ndarray) -> np.ndarray:
        """Like `fit_transform`, on class codes, and with the constant columns still in."""
        validate_data(self, frame, skip_check_array=True)
        self.names_ = _names(frame) if frame.columns.is_unique else []
        kinds = np.array([dtype.kind for dtype in frame.dtypes.tolist()])
        objects = np.flatnonzero(np.isin(kinds, ["O", "S", "U"])).tolist()
        text = [place for place in objects if _holds_text(frame.iloc[:, place])]
        numeric = np.setdiff1d(np.arange(len(kinds)), text)
        numbers = _numbers(frame, numeric, kinds[numeric] == "M")
        finite = np.isfinite(numbers)
        filled = finite.any(axis=0)
        self.numeric_, self.dates_ = numeric[filled], kinds[numeric[filled]] == "M"
        self.low_ = numbers.min(axis=0, where=finite, initial=np.inf)[filled]
        self.high_ = numbers.max(axis=0, where=finite, initial=-np.inf)[filled]
        self.with_gaps_ = np.flatnonzero(~finite.all(axis=0)[filled])
        learnt = [found for place in text if (found := self._learn_text(frame.iloc[:, place], place, codes))]
        self.categories_ = [categories for categories, _ in learnt]
        matrix = self._joined(numbers if filled.all() else numbers[:, filled], [part for _, part in learnt])
        self.varying_ = np.append(self.low_ < self.high_, np.ptp(matrix[:, len(self.low_) :], axis=0) > 0)
        return matrix

    def read(self, frame: pd.DataFrame) -> np.ndarray:
        """Like `transform`, with the constant columns still in."""
        places = self._places(frame)
        parts = [text.table[text.rows(frame.iloc[:, places[text.position]])] for text in self.categories_]
        return self._joined(_numbers(frame, places[self.numeric_], self.dates_), parts)

    @property
    def sources_(self) -> np.ndarray:
        """For each column that `read` gives, the position of the table's column that it comes from."""
        text = [np.full(categories.table.shape[1], categories.position) for categories in self.categories_]
        return np.concatenate([self.numeric_, self.numeric_[self.with_gaps_], *text])

    def _drop_constants(self, matrix: np.ndarray) -> np.ndarray:
        return matrix if self.varying_.all() else matrix[:, self.varying_]

    def _joined(self, numbers: np.ndarray, text: list[np.ndarray]) -> np.ndarray:
        parts = [~np.isfinite(numbers[:, self.with_gaps_]), *text]
        if (infinite := np.isinf(numbers)).any():
            numbers = np.where(infinite, np.clip(numbers, self.low_, self.high_), numbers)
        return np.hstack([numbers, *parts]) if text or len(self.with_gaps_) else numbers

    def _learn_text(
        self, column: pd.Series, place: int, codes: np.ndarray
    ) -> tuple[Categories, np.ndarray] | None:
        """The lookup table, and the training rows' values. None for a column such as a file's hash."""
        cells, keys = cell_keys(column)
        counts = pd.Series(np.array([*keys, ""], object)[cells]).value_counts()
        repeated = sorted(counts.index[counts > 1], key=lambda key: (-counts[key], key))
        if not set(repeated) - {""}:
            return None
        every_row = np.arange(len(repeated) + 1)[:, None]
        common = range(min(len(repeated), ONE_HOT_VALUES))
        one_hot = OneHotEncoder(categories=[[*common, len(repeated)]], handle_unknown="ignore")
        learnt = Categories(place, repeated, one_hot.fit_transform(every_row).toarray())
        rows = learnt.rows(column)
        values = learnt.table[rows]
        if len(repeated) > ONE_HOT_VALUES and codes.any() and np.bincount(codes).min() > 1:
            rates = TargetEncoder().fit(rows[:, None], codes).transform(every_row)
            # A training row's rates come from other folds, or they would carry the row's own label.
            # `TargetEncoder` takes given folds only from scikit-learn 1.9, and its own refuse rare classes.
            held_out = rates[rows]
            for train, test in stratified_folds(codes, 5, self.seed):
                encoder = TargetEncoder().fit(rows[train, None], codes[train])
                held_out[test] = encoder.transform(rows[test, None])
            values, learnt.table = np.hstack([values, held_out]), np.hstack([learnt.table, rates])
        return learnt, values

    def _places(self, frame: pd.DataFrame) -> np.ndarray:
        """Where each training column is in `frame`. Only empty ones and unique text may be absent."""
        given = _names(frame)
        if not given or not self.names_:
            validate_data(self, frame, skip_check_array=True, reset=False)
            return np.arange(self.n_features_in_)
        known, needed = set(self.names_), {self.names_[source] for source in self.sources_}
        respelt = {squash(name): name for name in needed.difference(given)}
        names = pd.Index([name if name in known else respelt.get(squash(name), name) for name in given])
        if missing := sorted(needed.difference(names)):
            raise ValueError(f"Columns that the model was trained on are missing: {listing(missing)}.")
        if repeated := sorted(needed.intersection(names[names.duplicated()])):
            raise ValueError(f"The table has more than one column named {listing(repeated)}.")
        places = {name: place for place, name in enumerate(names.tolist())}
        return np.array([places.get(name, -1) for name in self.names_])


def _names(frame: pd.DataFrame) -> list[str]:
    """The columns' names, even if they are numbers. An array has none."""
    return [] if frame.columns.name == UNNAMED else [str(name) for name in frame.columns.tolist()]


def _numbers(frame: pd.DataFrame, places: np.ndarray, dates: np.ndarray) -> np.ndarray:
    """These columns as floats, with NaN for whatever is no number."""
    if not np.array_equal(places, np.arange(frame.shape[1])):
        frame = frame.iloc[:, places]
    dtypes = set(frame.dtypes.tolist())
    if all(dtype.kind in "biuf" for dtype in dtypes):
        if dtypes in ({np.dtype(np.float32)}, {np.dtype(float)}):
            return frame.to_numpy()  # thousands of pixel columns are neither copied nor widened
        return frame.to_numpy(float, na_value=np.nan)
    numbers = np.column_stack([_parse(frame.iloc[:, place], date) for place, date in enumerate(dates)])
    for place in np.flatnonzero(np.isnan(numbers).all(axis=0)):
        if len(words := cell_keys(frame.iloc[:, place])[1]) > 1:
            raise ValueError(
                f"Column {frame.columns[place]!r} held {'dates' if dates[place] else 'numbers'} in training, "
                f"but holds text such as {min(words)!r} here."
            )
    return numbers


def _parse(column: pd.Series, date: bool) -> np.ndarray:
    if date:
        instants = pd.to_datetime(column, errors="coerce", format="ISO8601", utc=True)
        column = instants - pd.Timestamp(0, tz="UTC")
    return to_numbers(column.dt.total_seconds() if column.dtype.kind == "m" else column)


def _holds_text(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype) or not holds_numbers(column)
