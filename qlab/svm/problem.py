"""Check a user's table and labels, and decide which rows an experiment uses and how it splits them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from qlab._base.advice import spell
from qlab.quantum.states import check_angles
from qlab.svm.columns import ColumnEncoder, as_frame, require_usable_column
from qlab.svm.folds import (
    MOST_CLASSES,
    Fold,
    Splitter,
    are_amounts,
    copy_groups,
    one_a_row,
    stratified_sample,
    too_many_classes,
    without_test_copies,
)
from qlab.tables.cells import find_column
from qlab.tables.labels import against_rest, positive_class, sorted_classes

MOST_RAW_COLUMNS = 1000  # more are an image, and too large to copy for each fold


@dataclass
class Labelled:
    """A table and its target. Separate test rows, if there are any, follow the first `given` rows."""

    frame: pd.DataFrame
    given: int
    target: np.ndarray  # class codes, with the class to detect last, or the amounts of a regression
    classes: list[Any]  # empty for a regression
    positive: Any  # None unless there are two classes, and the caller or their names tell
    usable: np.ndarray  # the positions of the rows that have a target
    notes: list[str]  # tell the user what was decided

    @property
    def has_test_rows(self) -> bool:
        return self.given < len(self.frame)

    @property
    def lacks_positive(self) -> bool:
        return len(self.classes) == 2 and self.positive is None

    def given_split(self) -> Fold:
        return self.usable[self.usable < self.given], self.usable[self.usable >= self.given]


@dataclass
class Problem:
    """What a comparison works on. `rows` (those in use) and `folds` hold positions in the table."""

    data: Labelled
    raw: np.ndarray | None  # the columns that vary, if all are numbers without gaps
    rows: np.ndarray
    width: int  # columns that vary, once text has become numbers
    splitter: Splitter
    folds: list[Fold]
    units: np.ndarray | None  # rows that share a number here, such as copies, count as one in an interval
    follows: dict[str, np.ndarray]  # the user's "groups" or "times"; empty if the folds are random

    @property
    def codes(self) -> np.ndarray:
        return self.data.target


def read_labelled(
    X: Any, y: Any, X_test: Any, y_test: Any, positive: object, regression: bool | None = False
) -> Labelled:
    """With `regression` None, numbers that do not look like classes make it one."""
    frame = as_frame(X)
    given = len(frame)
    labels = _labels(y, "y", given)
    if regression is None:
        regression = positive is None and are_amounts(labels)
    if X_test is not None or y_test is not None:
        frame, labels = _with_test_rows(frame, labels, X_test, y_test, regression)
    classes: list[Any] = []
    if regression:
        target, positive = _amounts(labels), None
        usable = np.flatnonzero(np.isfinite(target))
    else:
        target, classes, positive = _classes(labels, positive)
        usable = np.flatnonzero(target >= 0)
    notes = [] if positive is None else [f"The positive class is {positive!r}."]
    if regression:
        notes.append("y is an amount, so the scores are those of a regression: R² unless you ask for RMSE.")
    if left_out := len(frame) - len(usable):
        notes.append(f"Rows left out for having no label, or a class of their own: {left_out:,}.")
    return Labelled(frame, given, target, classes, positive, usable, notes)


def _amounts(labels: pd.Series) -> np.ndarray:
    if labels.dtype.kind not in "biuf" or labels.nunique() < 2:
        raise ValueError("For a regression, y must hold numbers that are not all equal.")
    return labels.to_numpy(float, na_value=np.nan)


def _classes(labels: pd.Series, positive: object) -> tuple[np.ndarray, list[Any], Any]:
    """A code for each row (−1 if it is left out), the classes with the one to detect last, and that one."""
    if positive is not None and labels.nunique() > 2:
        labels = against_rest(labels, positive)
    counts = labels.value_counts()
    if too_many_classes(labels):
        raise ValueError(
            f"y has {len(counts):,} different values in {len(labels):,} rows. Labels may be of at most "
            f"{MOST_CLASSES} classes, and cannot be measurements or names."
        )
    splittable = counts.index[counts > 1]  # a class of one row cannot be on both sides of a split
    classes = sorted_classes(splittable if len(splittable) > 1 else counts.index)
    if len(classes) < 2:
        found = f"only the class {classes[0]!r}" if classes else "no labels"
        raise ValueError(f"y holds {found}; a classifier needs two classes or more.")
    detected = positive_class(labels[labels.isin(classes)], positive)
    classes.sort(key=lambda name: name == detected)
    return pd.Index(classes).get_indexer(labels), classes, detected


def trained_columns(frame: pd.DataFrame, kernel: Any, name: str) -> np.ndarray:
    """The table as it is, for a kernel whose weights would mean nothing on any encoding of it."""
    try:
        return check_angles(frame, kernel.num_features)
    except ValueError as error:
        raise ValueError(
            f"The kernel {name!r} is trained, so X must hold the very columns that it was trained on. {error}"
        ) from None


def without_copies(folds: list[Fold], copies: np.ndarray | None, notes: list[str]) -> list[Fold]:
    """Groups, times or separate test rows may put copies of a row on both sides. Those in training go."""
    if copies is None:
        return folds
    used = np.unique(np.concatenate([rows for fold in folds for rows in fold]))
    if repeated := len(used) - len(np.unique(copies[used])):
        notes.append(f"{repeated:,} rows are copies of others; no copy of a test row is trained on.")
    return without_test_copies(folds, copies)


def count_columns(frame: pd.DataFrame) -> int:
    """Those that vary, once text has become numbers."""
    require_usable_column(frame)
    return max(int(ColumnEncoder().fit_transform(frame).shape[1]), 1)


def make_problem(
    data: Labelled, groups: Any, times: Any, folds: int, repeats: int, max_rows: int, seed: int
) -> Problem:
    """Separate test rows, if there are any, make the only fold."""
    frame, codes, notes = data.frame, data.target, data.notes
    rows, held_out = data.given_split()
    rows = _sample(rows, codes, max_rows, seed, "rows", notes)
    held_out = _sample(held_out, codes, max_rows, seed, "test rows", notes)
    _require_two_classes(data, rows, folds)
    width = count_columns(frame.iloc[rows])

    splitter = Splitter.of(frame[: data.given], codes[: data.given], groups, times, seed)
    copies, units, follows = copy_groups(frame), splitter.groups, {}
    if splitter.times is not None:
        follows["times"] = splitter.times
        notes.append("Each fold is tested after training on earlier rows only.")
    elif groups is not None and units is not None:
        follows["groups"] = units
        notes.append(f"Each of {len(np.unique(units[rows])):,} groups stays within one fold.")
    if len(held_out):
        outer, units = [(rows, held_out)], copies
        notes.append(f"The {len(held_out):,} separate test rows make the only fold.")
    else:
        # Time order and a few groups can be split in one way only, and repeating that would feign evidence.
        seeds = range(repeats * seed, repeats * seed + (1 if follows else repeats))
        splits = (split for each in seeds for split in replace(splitter, seed=each).split(rows, folds))
        outer = [(rows[train], rows[test]) for train, test in splits]
    outer = _trainable(without_copies(outer, copies, notes), data)
    used = np.concatenate([rows, held_out])
    return Problem(data, _raw_columns(frame), used, width, splitter, outer, units, follows)


def _require_two_classes(data: Labelled, rows: np.ndarray, folds: int) -> None:
    counts = np.bincount(data.target[rows], minlength=len(data.classes))
    if (counts >= folds).sum() < 2:
        sizes = ", ".join(f"{count} {name!r}" for name, count in zip(data.classes, counts, strict=True))
        raise ValueError(f"{folds} folds need two classes of at least {folds} rows each; y has {sizes}.")


def _trainable(folds: list[Fold], data: Labelled) -> list[Fold]:
    kept = [fold for fold in folds if len(np.unique(data.target[fold[0]])) > 1]
    if len(kept) < (1 if data.has_test_rows else 2):
        raise ValueError(
            "Too few folds have two classes to train on. The classes must be spread over several groups, "
            "several periods of time, or several rows that are no copies of test rows."
        )
    if len(kept) < len(folds):
        data.notes.append(f"{len(folds) - len(kept)} folds had one class to train on and were left out.")
    return kept


def _with_test_rows(
    frame: pd.DataFrame, labels: pd.Series, X_test: Any, y_test: Any, regression: bool
) -> tuple[pd.DataFrame, pd.Series]:
    if X_test is None or y_test is None:
        raise ValueError("Separate test rows need both X_test and y_test.")
    test = as_frame(X_test)
    if all(isinstance(name, str) for name in (*frame, *test)):
        try:
            test = test[[find_column(test, name) for name in frame]]
        except ValueError as error:
            raise ValueError(f"The test rows: {error}") from None
    if test.shape[1] != frame.shape[1]:
        raise ValueError(f"X has {frame.shape[1]} columns, but X_test has {test.shape[1]}.")
    test_labels = _labels(y_test, "y_test", len(test)).rename(labels.name)
    if not regression and not test_labels.isin(labels.dropna().unique()).any():
        found, known = (part.dropna().unique()[:5].tolist() for part in (test_labels, labels))
        raise ValueError(f"The test rows have labels such as {found}, but those for training are {known}.")
    test_labels.attrs = labels.attrs
    frames = [frame, test.set_axis(frame.columns, axis=1)]
    return pd.concat(frames, ignore_index=True), pd.concat([labels, test_labels], ignore_index=True)


def _sample(
    rows: np.ndarray, codes: np.ndarray, most: int, seed: int, what: str, notes: list[str]
) -> np.ndarray:
    if len(rows) <= most:
        return rows
    sample = rows[stratified_sample(codes[rows], most, seed)]
    everything = spell(max_rows=len(rows))
    notes.append(f"A sample of {len(sample):,} of the {len(rows):,} {what} was used; {everything} takes all.")
    if (np.bincount(codes[sample]) > 1 + np.bincount(codes[rows]) * most / len(rows)).any():
        notes.append("Rare classes have more than their share of it, which flatters F1.")
    return sample


def _raw_columns(frame: pd.DataFrame) -> np.ndarray | None:
    if frame.shape[1] > MOST_RAW_COLUMNS or any(dtype.kind not in "biuf" for dtype in frame.dtypes):
        return None
    values = frame.to_numpy(float, na_value=np.nan)
    return values[:, np.ptp(values, axis=0) > 0] if np.isfinite(values).all() else None


def _labels(y: Any, name: str, rows: int) -> pd.Series:
    """A Series keeps its name and attributes, which may say which class is the one to detect."""
    values = one_a_row(y, name, rows)
    labels = pd.Series(values, name=getattr(y, "name", None)).infer_objects()
    labels.attrs = getattr(y, "attrs", {})
    return labels
