"""Check a user's table and labels, and decide which rows a comparison uses and how it splits them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from qlab._base.advice import spell
from qlab.svm.columns import ColumnEncoder, as_frame
from qlab.svm.folds import Fold, Splitter, copy_groups, one_a_row, stratified_sample
from qlab.tables.cells import find_column
from qlab.tables.labels import against_rest, positive_class, sorted_classes

MOST_CLASSES = 50
MOST_RAW_COLUMNS = 1000  # more are an image, and too large to copy for each fold


@dataclass
class Problem:
    """`rows` (those in use) and `folds` hold positions in `frame`. `notes` tell the user what was decided."""

    frame: pd.DataFrame
    raw: np.ndarray | None  # the columns that vary, if all are numbers without gaps
    codes: np.ndarray
    rows: np.ndarray
    width: int  # columns that vary, once text has become numbers
    splitter: Splitter
    folds: list[Fold]
    units: np.ndarray | None  # rows that share a number here, such as copies, count as one in an interval
    shuffled: bool  # whether the folds are random, and do not follow the user's groups or times
    notes: list[str]


def read_classes(y: Any, rows: int, positive: object) -> tuple[np.ndarray, list[Any], list[str]]:
    """A code for each row (−1 if it is left out), the classes with the positive one last, and notes."""
    labels = _labels(y, "y", rows)
    if positive is not None and labels.nunique() > 2:
        labels = against_rest(labels, positive)
    counts = labels.value_counts()
    if len(counts) > min(MOST_CLASSES, max(rows // 2, 10)):
        raise ValueError(
            f"y has {len(counts):,} different values in {rows:,} rows. Labels may be of at most "
            f"{MOST_CLASSES} classes, and cannot be measurements or names."
        )
    splittable = counts.index[counts > 1]  # a class of one row cannot be on both sides of a split
    classes = sorted_classes(splittable if len(splittable) > 1 else counts.index)
    if len(classes) < 2:
        found = f"only the class {classes[0]!r}" if classes else "no labels"
        raise ValueError(f"y holds {found}; a classifier needs two classes or more.")
    notes = []
    if len(classes) == 2:
        detected = positive_class(labels[labels.isin(classes)], positive)
        classes.sort(key=lambda name: name == detected)
        notes.append(f"The positive class is {classes[1]!r}.")
    codes = pd.Index(classes).get_indexer(labels)
    if left_out := int((codes < 0).sum()):
        notes.append(f"Rows left out for having no label, or a class of their own: {left_out:,}.")
    return codes, classes, notes


def count_columns(frame: pd.DataFrame) -> int:
    """Those that vary, once text has become numbers."""
    if count := ColumnEncoder().fit_transform(frame).shape[1]:
        return count
    raise ValueError("No column tells rows apart: each is constant, empty or text that never repeats.")


def make_problem(
    X: Any,
    y: ArrayLike,
    X_test: Any,
    y_test: ArrayLike | None,
    *,
    groups: ArrayLike | None,
    times: ArrayLike | None,
    positive: object,
    folds: int,
    repeats: int,
    max_rows: int,
    seed: int,
) -> Problem:
    """Test rows, if there are any, follow those of X in the frame, and make the only fold."""
    frame = as_frame(X)
    given, labels = len(frame), _labels(y, "y", len(frame))
    if X_test is not None or y_test is not None:
        frame, labels = _with_test_rows(frame, labels, X_test, y_test)
    codes, classes, notes = read_classes(labels, len(frame), positive)
    labelled = np.flatnonzero(codes >= 0)
    rows = _sample(labelled[labelled < given], codes, max_rows, seed, "rows", notes)
    held_out = _sample(labelled[labelled >= given], codes, max_rows, seed, "test rows", notes)
    used, counts = np.concatenate([rows, held_out]), np.bincount(codes[rows], minlength=len(classes))
    if (counts >= folds).sum() < 2:
        sizes = ", ".join(f"{count} {name!r}" for name, count in zip(classes, counts, strict=True))
        raise ValueError(f"{folds} folds need two classes of at least {folds} rows each; y has {sizes}.")
    width = count_columns(frame.iloc[rows])

    splitter, copies = Splitter.of(frame[:given], codes[:given], groups, times, seed), copy_groups(frame)
    shuffled, units = groups is None and times is None, splitter.groups
    if times is not None:
        notes.append("Each fold is tested after training on earlier rows only.")
    if groups is not None and units is not None:
        notes.append(f"Each of {len(np.unique(units[rows])):,} groups stays within one fold.")
    if len(held_out):
        outer, units = [(rows, held_out)], copies
        notes.append(f"The {len(held_out):,} separate test rows make the only fold.")
    else:
        # Time order and a few groups can be split in one way only, and repeating that would feign evidence.
        seeds = range(repeats * seed, repeats * seed + (repeats if shuffled else 1))
        splits = (split for each in seeds for split in replace(splitter, seed=each).split(rows, folds))
        outer = [(rows[train], rows[test]) for train, test in splits]
    if copies is not None and (repeated := len(used) - len(np.unique(copies[used]))):
        # Groups, times or separate test rows may put copies on both sides. Those in training are dropped.
        outer = [(train[~np.isin(copies[train], copies[test])], test) for train, test in outer]
        notes.append(f"{repeated:,} rows are copies of others; no copy of a test row is trained on.")
    trainable = [fold for fold in outer if len(np.unique(codes[fold[0]])) > 1]
    if len(trainable) < (1 if len(held_out) else 2):
        raise ValueError(
            "Too few folds have two classes to train on. The classes must be spread over several groups, "
            "several periods of time, or several rows that are no copies of test rows."
        )
    if len(trainable) < len(outer):
        notes.append(f"{len(outer) - len(trainable)} folds had one class to train on and were left out.")
    return Problem(
        frame, _raw_columns(frame), codes, used, width, splitter, trainable, units, shuffled, notes
    )


def _with_test_rows(
    frame: pd.DataFrame, labels: pd.Series, X_test: Any, y_test: Any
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
    if not test_labels.isin(labels.dropna().unique()).any():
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
