"""Turn the columns of any table (numbers, dates, text, empty cells) into one matrix of numbers."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.model_selection import KFold
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from qlab.svm.folds import are_amounts, one_a_row, require_labels
from qlab.tables.cells import FLAG_LETTERS, cell_keys, holds_numbers, listing, matching_columns
from qlab.tables.typed import ColumnType, numeric_facts, read_as, unreadable_cells

ONE_HOT_VALUES = 24
TARGET_BINS = 5
FEW_ROWS = 20  # up to so many may all lack a value by chance
FREE_TEXT_SHARE = 0.8  # a column is free text if more of its cells than this occur only once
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
    if are_amounts(target):
        target = np.ceil(TARGET_BINS * target.rank(pct=True))
    return pd.factorize(target, sort=True)[0]


def require_usable_column(frame: pd.DataFrame) -> None:
    """Refuse a table from which nothing can be learnt, and say why."""
    causes: dict[str, list[str]] = {"constant or empty": [], "free text, which seldom repeats": []}
    constant, free_text = causes.values()
    for name, column in frame.items():
        if column.dtype.kind == "O" and _holds_text(column):
            counts = np.bincount(cell_keys(column)[0] + 1)
            if np.sum(counts[1:] == 1) > FREE_TEXT_SHARE * len(column):
                free_text.append(name)
                continue
            varies = np.count_nonzero(counts) > 1
        else:
            varies = column.nunique(dropna=False) > 1
        if varies:
            return
        constant.append(name)
    said = "; ".join(f"{cause}: {listing(names, 6)}" for cause, names in causes.items() if names)
    raise ValueError(f"No column tells rows apart ({said}). A model needs numbers or categories that vary.")


class TableEstimator(BaseEstimator):
    """Tells scikit-learn that text and empty cells are welcome."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


@dataclass
class Categories:
    """What a text column becomes. `table` has a row for each of `hashes`, and a last one for any other.

    Categories may be names or addresses, so only their hashes are stored.
    """

    position: int
    hashes: list[str]
    table: np.ndarray

    def __post_init__(self) -> None:
        self.commonest: list[str] = []  # names the output's columns. It is no field, so it is never stored.
        self._places = {digest: place for place, digest in enumerate(self.hashes)}
        flags = {_hash(key): answer for key, answer in (FLAG_LETTERS | {"1": "1", "0": "0"}).items()}
        if self._places.keys() <= {*flags, _hash("")}:  # then Y, T, yes, true and 1 are one category
            answers = {flags.get(digest): place for digest, place in self._places.items()}
            alike = {digest: answers[answer] for digest, answer in flags.items() if answer in answers}
            self._places = alike | self._places

    @staticmethod
    def _upgrade(attributes: dict[str, Any], version: int) -> dict[str, Any]:
        """Version 1 held the categories as text."""
        if "keys" in attributes:
            attributes["hashes"] = list(map(_hash, attributes.pop("keys")))
        return attributes

    def encode(self, column: pd.Series) -> np.ndarray:
        cells, keys = cell_keys(column)
        rows = np.array([self._places.get(_hash(key), -1) for key in [*keys, ""]])
        return self.table[rows[cells]]

    def output_names(self, column: str) -> list[str]:
        one_hot = min(len(self.hashes), ONE_HOT_VALUES)
        values = self.commonest or [f"category {rank + 1}" for rank in range(one_hot)]
        rates = [f"(class rate {index + 1})" for index in range(self.table.shape[1] - one_hot - 1)]
        return [f"{column}_{value or '(empty)'}" for value in [*values, "(other)", *rates]]


@dataclass(eq=False, repr=False)
class ColumnEncoder(TransformerMixin, TableEstimator):
    """Turn any table into a matrix of numbers, and read later tables with the types of the first.

    Numbers stay as they are, and dates count seconds. A column with empty or infinite cells has NaN there,
    and gains an indicator of them. The 24 commonest values of a text column are one-hot encoded; with more
    values and with labels, it is target encoded too. Constant columns and text that never repeats are left
    out.

    Later tables are matched by column name, if both have names. Cells that do not fit their column's type
    count as empty, with a warning, and a column that is mostly such cells is an error.

    Parameters
    ----------
    seed : int or None, default 0
        Seeds the folds of the target encoding.

    Examples
    --------
    >>> week1 = pd.DataFrame({"port": ["80", "80", "dns", "dns", "ssh"], "bytes": [5, 9, 2, 1, 7], "v": 4})
    >>> week2 = pd.DataFrame({"v": 4, "bytes": [3], "port": [80.0]})
    >>> ColumnEncoder().set_output(transform="pandas").fit(week1).transform(week2)
       bytes  port_80  port_dns  port_(other)
    0    3.0      1.0       0.0           0.0
    """

    seed: int | None = 0

    def fit(self, X: Any, y: ArrayLike | None = None) -> Self:
        """Learn what each column holds.

        Parameters
        ----------
        X : pandas.DataFrame or array-like
            The training rows.
        y : array-like, optional
            Classes or a regression target, for the target encoding.
        """
        frame = as_frame(X)
        self.fit_read(frame, target_codes(y, len(frame)))
        return self

    def fit_transform(self, X: Any, y: ArrayLike | None = None) -> np.ndarray:
        """Fit, and return the training rows as numbers. No row's target encoding uses its own label.

        Parameters
        ----------
        X : pandas.DataFrame or array-like
            The training rows.
        y : array-like, optional
            Classes or a regression target, for the target encoding.
        """
        frame = as_frame(X)
        return self._drop_constants(self.fit_read(frame, target_codes(y, len(frame))))

    def transform(self, X: Any) -> np.ndarray:
        """Return later rows as numbers.

        Parameters
        ----------
        X : pandas.DataFrame or array-like
            Rows with the training columns, in any order and spelling. Other columns are ignored.
        """
        check_is_fitted(self, "varying_")
        return self._drop_constants(self.read(as_frame(X)))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Name the columns that `transform` gives.

        Parameters
        ----------
        input_features : array-like of str, optional
            The names of the training columns, if they had none.
        """
        given = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        gaps = [f"{name}_(empty)" for name in given[self.numeric_[self.with_gaps_]]]
        text = [name for each in self.categories_ for name in each.output_names(given[each.position])]
        return np.array([*given[self.numeric_], *gaps, *text], object)[self.varying_]

    def fit_read(self, frame: pd.DataFrame, codes: np.ndarray) -> np.ndarray:
        """Do as `fit_transform`, but leave the constant columns in.

        Parameters
        ----------
        frame : pandas.DataFrame
            The training rows.
        codes : numpy.ndarray
            Each row's class, counted from 0.
        """
        validate_data(self, frame, skip_check_array=True)
        self.names_ = _names(frame) if frame.columns.is_unique else []
        kinds = np.array([dtype.kind for dtype in frame.dtypes.tolist()])
        objects = np.flatnonzero(np.isin(kinds, ["O", "S", "U"])).tolist()
        text = [place for place in objects if _holds_text(frame.iloc[:, place])]
        numeric = np.setdiff1d(np.arange(len(kinds)), text)
        numbers, varying = self._learn_numbers(frame, numeric, kinds[numeric] == "M")
        learnt = [found for place in text if (found := self._learn_text(frame.iloc[:, place], place, codes))]
        self.categories_ = [categories for categories, _ in learnt]
        matrix = self._joined(numbers, [part for _, part in learnt])
        self.varying_ = np.append(varying, np.ptp(matrix[:, len(varying) :], axis=0) > 0)
        return matrix

    def read(self, frame: pd.DataFrame) -> np.ndarray:
        """Do as `transform`, but leave the constant columns in.

        Parameters
        ----------
        frame : pandas.DataFrame
            Rows with the training columns.
        """
        places = self._places(frame)
        parts = [each.encode(frame.iloc[:, places[each.position]]) for each in self.categories_]
        return self._joined(_numbers(frame, places[self.numeric_], self.dates_, self._type), parts)

    @property
    def sources_(self) -> np.ndarray:
        """For each column that `read` gives, the position of the table's column that it comes from."""
        text = [np.full(categories.table.shape[1], categories.position) for categories in self.categories_]
        return np.concatenate([self.numeric_, self.numeric_[self.with_gaps_], *text])

    @property
    def types_(self) -> dict[str, ColumnType]:
        """The type of each named column that a later table must have, for `qlab.tables.read_batches`."""
        types = {place: self._type(index) for index, place in enumerate(self.numeric_.tolist())}
        for each in self.categories_:
            types[each.position] = ColumnType("text", often_empty=_hash("") in each.hashes)
        return {name: types[place] for place, name in enumerate(self.names_) if place in types}

    @staticmethod
    def _upgrade(attributes: dict[str, Any], version: int) -> dict[str, Any]:
        """Version 1 knew less of its columns, and took an infinity for the extreme of training."""
        gaps = np.isin(np.arange(len(attributes["numeric_"])), attributes["with_gaps_"])
        return {"whole_": np.zeros_like(gaps), "often_empty_": gaps, "clips_infinity_": True} | attributes

    def _type(self, index: int) -> ColumnType:
        facts = (fact[index] for fact in (self.low_, self.high_, self.whole_, self.often_empty_))
        return ColumnType("date" if self.dates_[index] else "number", *facts)

    def _warn_of_emptied(self, numbers: np.ndarray) -> None:
        """A column that a later export leaves blank is as good as missing. `numbers` come from `read`."""
        emptied = np.isnan(numbers[:, : len(self.numeric_)]).all(axis=0) & ~self.often_empty_
        if len(numbers) > FEW_ROWS and emptied.any():
            names = listing(self.names_[place] if self.names_ else place for place in self.numeric_[emptied])
            problem = f"Columns that were filled in training are empty in all of a batch of rows: {names}."
            warnings.warn(f"{problem} Their scores deserve little trust.", stacklevel=2)

    def _drop_constants(self, matrix: np.ndarray) -> np.ndarray:
        return matrix if self.varying_.all() else matrix[:, self.varying_]

    def _joined(self, numbers: np.ndarray, text: list[np.ndarray]) -> np.ndarray:
        parts = [~np.isfinite(numbers[:, self.with_gaps_]), *text]
        if (infinite := np.isinf(numbers)).any():
            stand_in = np.clip(numbers, self.low_, self.high_) if self.clips_infinity_ else np.nan
            numbers = np.where(infinite, stand_in, numbers)
        return np.hstack([numbers, *parts]) if text or len(self.with_gaps_) else numbers

    def _learn_numbers(
        self, frame: pd.DataFrame, places: np.ndarray, dates: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The columns at `places` that are not empty, and whether each of them varies."""
        numbers = _numbers(frame, places, dates, lambda _: ColumnType("number", often_empty=True))
        low, high, whole, often_empty = numeric_facts(numbers)
        if not (filled := low <= high).all():
            numbers = numbers[:, filled]
        self.numeric_, self.dates_ = places[filled], dates[filled]
        self.low_, self.high_ = -_rounded_up(-low[filled]), _rounded_up(high[filled])
        self.whole_, self.often_empty_ = whole[filled], often_empty[filled]
        self.with_gaps_ = np.flatnonzero(~np.isfinite(numbers).all(axis=0))
        self.clips_infinity_ = False
        return numbers, (low < high)[filled]

    def _learn_text(
        self, column: pd.Series, place: int, codes: np.ndarray
    ) -> tuple[Categories, np.ndarray] | None:
        """The lookup table, and the training rows' values. None for a column such as a file's hash."""
        cells, keys = cell_keys(column)
        keys.append("")  # of empty cells, whose code is -1
        counts = np.bincount(cells % len(keys), minlength=len(keys))
        repeated = sorted(np.flatnonzero(counts > 1), key=lambda code: (-counts[code], keys[code]))
        if not any(keys[code] for code in repeated):
            return None
        row_of = np.full(len(keys), len(repeated))
        row_of[repeated] = np.arange(len(repeated))
        rows = row_of[cells]
        table = np.eye(len(repeated) + 1, min(len(repeated), ONE_HOT_VALUES))
        table = np.column_stack([table, np.arange(len(table)) == len(repeated)])
        values = table[rows]
        if len(repeated) > ONE_HOT_VALUES and codes.any():
            rates = TargetEncoder(cv=KFold(5, shuffle=True, random_state=self.seed))
            values = np.hstack(
                [values, rates.set_output(transform="default").fit_transform(rows[:, None], codes)]
            )
            table = np.hstack([table, rates.transform(np.arange(len(table))[:, None])])
        learnt = Categories(place, [_hash(keys[code]) for code in repeated], table)
        learnt.commonest = [keys[code] for code in repeated[:ONE_HOT_VALUES]]
        return learnt, values

    def _places(self, frame: pd.DataFrame) -> np.ndarray:
        """Where each training column is in `frame`. Only empty ones and unique text may be absent."""
        given = _names(frame)
        if not given or not self.names_:
            validate_data(self, frame, skip_check_array=True, reset=False)
        if not given or not self.names_ or given == self.names_:
            return np.arange(self.n_features_in_)
        needed = {self.names_[source] for source in self.sources_.tolist()}
        unused = set(self.names_) - needed
        found = matching_columns([name for name in given if name not in unused], needed)
        if missing := sorted(needed.difference(found.values())):
            raise ValueError(f"Columns that the model was trained on are missing: {listing(missing)}.")
        places = {found[name]: place for place, name in enumerate(given) if name in found}
        return np.array([places.get(name, -1) for name in self.names_])


def _hash(key: str) -> str:
    return hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8, person=b"qlab").hexdigest()


def _rounded_up(values: np.ndarray) -> np.ndarray:
    """To two digits, so that a stored model holds no row's exact value."""
    with np.errstate(over="ignore"):
        step = 10.0 ** (np.floor(np.log10(np.maximum(np.abs(values.astype(float)), 1e-300))) - 1)
        return np.ceil(values / step) * step


def _names(frame: pd.DataFrame) -> list[str]:
    """The columns' names, even if they are numbers. An array has none."""
    return [] if frame.columns.name == UNNAMED else [str(name) for name in frame.columns.tolist()]


def _numbers(
    frame: pd.DataFrame, places: np.ndarray, dates: np.ndarray, type_at: Callable[[int], ColumnType]
) -> np.ndarray:
    """The columns at `places` as floats. Only those that are not plain numbers go through their type."""
    if not np.array_equal(places, np.arange(frame.shape[1])):
        frame = frame.iloc[:, places]
    dtypes = frame.dtypes.tolist()
    if set(dtypes) in ({np.dtype(np.float32)}, {np.dtype(float)}) and not dates.any():
        return frame.to_numpy()  # thousands of pixel columns are neither copied nor widened
    plain = np.array([dtype.kind in "biuf" for dtype in dtypes], bool) & ~dates
    if plain.all():
        return frame.to_numpy(float, na_value=np.nan)
    numbers = np.empty(frame.shape, order="F")
    numbers[:, plain] = frame.iloc[:, plain].to_numpy(float, na_value=np.nan)
    for index in np.flatnonzero(~plain).tolist():
        expected = type_at(index)._replace(kind="date") if dates[index] else type_at(index)
        numbers[:, index] = _as_numbers(frame.iloc[:, index], expected)
    return numbers


def _as_numbers(column: pd.Series, expected: ColumnType) -> pd.Series:
    values = read_as(column, expected)
    if lost := unreadable_cells(column, values):
        problem = (
            f"Column {column.name!r} has cells that are no {expected.kind}s, such as {listing(lost[:1])}."
        )
        warnings.warn(f"{problem} They count as empty.", stacklevel=2)
    return (values - pd.Timestamp(0)).dt.total_seconds() if expected.kind == "date" else values


def _holds_text(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype) or not holds_numbers(column)
