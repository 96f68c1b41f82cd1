"""Check a user's table and labels, and decide which rows a comparison uses and how it splits them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from qlab._base.advice import spell
from qlab.svm.columns import ColumnEncoder, as_frame
from qlab.svm.folds import Fold, Splitter, copy_groups, group_codes, one_a_row, stratified_sample, time_codes
from qlab.tables.cells import find_column
from qlab.tables.labels import against_rest, giveaway_note, positive_class, sorted_classes

MOST_CLASSES = 50


@dataclass(frozen=True)
class Problem:
    """`rows` (those in use) and `folds` hold positions in `frame`. `notes` tell the user what was decided."""

    frame: pd.DataFrame
    codes: np.ndarray
    classes: list[Any]
    rows: np.ndarray
    width: int  # columns that vary, once text has become numbers
    splitter: Splitter
    folds: list[Fold]
    shuffled: bool  # whether the folds are random, and do not follow the user's groups or times
    giveaway: str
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
    # A class of one row could not be on both sides of a split.
    classes = sorted_classes(counts.index[counts > int((counts > 1).sum() > 1)])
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
    if groups is not None and times is not None:
        raise ValueError("Folds follow either groups or time order. Give one of them.")
    frame = as_frame(X)
    given, labels = len(frame), _labels(y, "y", len(frame))
    if X_test is not None or y_test is not None:
        frame, labels = _with_test_rows(frame, labels, X_test, y_test)
    codes, classes, notes = read_classes(labels, len(frame), positive)
    rows, held_out = (
        _sample(part[codes[part] >= 0], codes, max_rows, seed, what, notes)
        for part, what in zip(np.split(np.arange(len(frame)), [given]), ("rows", "test rows"), strict=True)
    )
    used = np.concatenate([rows, held_out])
    counts = np.bincount(codes[rows], minlength=len(classes))
    if (counts >= folds).sum() < 2:
        sizes = ", ".join(f"{count} {name!r}" for name, count in zip(classes, counts, strict=True))
        raise ValueError(f"{folds} folds need two classes of at least {folds} rows each; y has {sizes}.")
    width = count_columns(frame.iloc[rows])

    copies = None
    if (found := copy_groups(frame.iloc[used])) is not None:
        copies = len(frame) + np.arange(len(frame))
        copies[used] = found
    if times is not None:
        splitter = Splitter(codes, times=time_codes(times, given), seed=seed)
        notes.append("Each fold is tested after training on earlier rows only.")
    elif groups is not None:
        members = np.append(group_codes(groups, given), -1 - np.arange(len(frame) - given))
        splitter = Splitter(codes, groups=members, seed=seed)
        notes.append(f"Each of {len(np.unique(members[rows])):,} groups stays within one fold.")
    else:
        splitter = Splitter(codes, groups=copies, seed=seed)

    shuffled = groups is None and times is None
    if given < len(frame):
        if not len(held_out):
            raise ValueError("No test row has a label.")
        outer = [(rows, held_out)]
        notes.append(f"The {len(held_out):,} separate test rows make the only fold.")
    else:
        # Time order and a few groups can be split in one way only, and repeating that would feign evidence.
        seeds = range(repeats * seed, repeats * seed + (repeats if shuffled else 1))
        splits = (split for each in seeds for split in replace(splitter, seed=each).split(rows, folds))
        outer = [(rows[train], rows[test]) for train, test in splits]
    if copies is not None:
        # Where the user's groups, times or test rows part two copies, the one in training gives way.
        outer = [(train[~np.isin(copies[train], copies[test])], test) for train, test in outer]
        repeated = len(used) - len(np.unique(copies[used]))
        notes.append(f"{repeated:,} rows are copies of others; no copy of a test row is trained on.")
    trainable = [fold for fold in outer if len(np.unique(codes[fold[0]])) > 1]
    if len(trainable) < (1 if len(held_out) else 2):
        spread = (
            "periods of time" if times is not None else "groups" if groups is not None else "distinct rows"
        )
        raise ValueError(
            f"Too few folds have two classes to train on. The classes must be spread over several {spread}"
            f"{' that are not among the test rows' if len(held_out) else ''}."
        )
    if len(trainable) < len(outer):
        notes.append(f"{len(outer) - len(trainable)} folds had one class to train on and were left out.")
    giveaway = giveaway_note(frame.iloc[rows], codes[rows])
    return Problem(frame, codes, classes, used, width, splitter, trainable, shuffled, giveaway, notes)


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


def _labels(y: Any, name: str, rows: int) -> pd.Series:
    """A Series keeps its name and attributes, which may say which class is the one to detect."""
    values = one_a_row(y, name, rows)
    labels = pd.Series(values, name=getattr(y, "name", None)).infer_objects()
    labels.attrs = getattr(y, "attrs", {})
    return labels
