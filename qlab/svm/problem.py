"""Check a user's table, and decide which of its rows a comparison uses and how it splits them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils import column_or_1d

from qlab.quantum.states import check_angles
from qlab.svm.columns import ColumnReader, as_frame
from qlab.svm.folds import Fold, Splitter, stratified_sample
from qlab.tables.labels import read_labels

MOST_CLASSES = 50


@dataclass(frozen=True)
class Problem:
    """`folds` hold positions in `frame`. `notes` tell the user what was decided."""

    frame: pd.DataFrame
    codes: np.ndarray
    classes: tuple[str, ...]
    rows: np.ndarray  # those in use
    width: int  # columns that vary, once text has become numbers
    splitter: Splitter
    folds: list[Fold]
    notes: list[str]


def pose(
    X: Any,
    y: ArrayLike,
    *,
    encode: bool,
    groups: ArrayLike | None,
    times: ArrayLike | None,
    positive: object,
    folds: int,
    repeats: int,
    max_rows: int,
    seed: int,
) -> Problem:
    frame = as_frame(X)
    if not encode:
        frame = pd.DataFrame(check_angles(frame, frame.shape[1]))
    if groups is not None and times is not None:
        raise ValueError("Folds follow either groups or time order. Give one of them.")
    labels = pd.Series(_one_a_row(y, "y", len(frame)), name=getattr(y, "name", None) or "y")
    codes, classes = read_labels(labels, positive)
    if len(classes) > MOST_CLASSES:
        raise ValueError(f"A comparison takes at most {MOST_CLASSES} classes; y has {len(classes)}.")

    notes = [f"The positive class is {classes[1]!r}."] if len(classes) == 2 else []
    rows = np.flatnonzero(codes >= 0)
    if len(rows) < len(frame):
        notes.append(
            f"Rows left out for having no label, or a class of their own: {len(frame) - len(rows):,}."
        )
    if len(rows) > max_rows:
        sample = rows[stratified_sample(codes[rows], max_rows, seed)]
        notes.append(
            f"A sample of {len(sample):,} of the {len(rows):,} rows was used; max_rows={len(rows)} takes all."
        )
        if (np.bincount(codes[sample]) > 1 + np.bincount(codes[rows]) * max_rows / len(rows)).any():
            notes.append("Rare classes have more than their share of it, which flatters F1.")
        rows = sample
    counts = np.bincount(codes[rows], minlength=len(classes))
    if (counts >= folds).sum() < 2:
        sizes = ", ".join(f"{count} {name!r}" for name, count in zip(classes, counts, strict=True))
        raise ValueError(f"{folds} folds need two classes of at least {folds} rows each; y has {sizes}.")

    numbers = pd.DataFrame(ColumnReader().fit_read(frame.iloc[rows], codes[rows], seed))
    levels = numbers.nunique()
    if not (levels > 1).any():
        raise ValueError("No column tells rows apart: each is constant, empty or text that never repeats.")

    if times is not None:
        splitter = Splitter(codes, times=_in_order(times, len(frame)), seed=seed)
        notes.append("Each fold is tested after training on earlier rows only.")
    elif groups is not None:
        members = _as_groups(groups, len(frame))
        splitter = Splitter(codes, groups=members, seed=seed)
        notes.append(f"Each of {len(np.unique(members[rows])):,} groups stays within one fold.")
    else:
        splitter = Splitter(codes, groups=_copies(frame, rows, levels, notes), seed=seed)
    # Time order and a few groups can be split in one way only, and repeating that would feign evidence.
    shuffles = range(repeats if groups is None and times is None else 1)
    splits = [replace(splitter, seed=repeats * seed + shuffle).split(rows, folds) for shuffle in shuffles]
    outer = [(rows[train], rows[test]) for split in splits for train, test in split]
    trainable = [fold for fold in outer if np.ptp(codes[fold[0]])]
    if len(trainable) < 2:
        raise ValueError(
            "Fewer than two folds have two classes to train on. The classes must be spread over several "
            f"{'groups' if times is None else 'periods of time'}."
        )
    if len(trainable) < len(outer):
        notes.append(f"{len(outer) - len(trainable)} folds had one class to train on and were left out.")
    if (negatives := (counts[0] if len(classes) == 2 else len(rows) - counts.max()) // folds) < 100:
        notes.append(
            f"A test fold has only about {negatives} negative rows, so detection at 1% false positives is "
            "measured at no false positive, and is optimistic."
        )
    return Problem(frame, codes, classes, rows, int((levels > 1).sum()), splitter, trainable, notes)


def _one_a_row(values: Any, name: str, rows: int) -> np.ndarray:
    if values is None or isinstance(values, str):
        raise ValueError(f"{name} must hold one value for each row, such as a column; got {values!r}.")
    column = values.to_numpy() if isinstance(values, pd.Series) else column_or_1d(values)
    if len(column) != rows:
        raise ValueError(f"X has {rows:,} rows, but {name} has {len(column):,} values.")
    return column


def _as_groups(groups: ArrayLike, rows: int) -> np.ndarray:
    """A row without a group is a group of its own."""
    codes = pd.factorize(_one_a_row(groups, "groups", rows))[0]
    return np.where(codes < 0, rows + np.arange(rows), codes)


def _in_order(times: ArrayLike, rows: int) -> np.ndarray:
    instants = pd.Series(_one_a_row(times, "times", rows)).infer_objects()
    if missing := int(instants.isna().sum()):
        raise ValueError(f"{missing:,} of {rows:,} times are empty. Drop those rows or date them.")
    if instants.dtype.kind not in "iufMm":
        try:  # any other spelling would sort wrongly as text, or be ambiguous
            instants = pd.to_datetime(instants, format="ISO8601", utc=True)
        except ValueError:
            raise ValueError("times must be numbers or dates; text must be year-month-day.") from None
    return pd.factorize(instants, sort=True)[0]


def _copies(frame: pd.DataFrame, rows: np.ndarray, levels: pd.Series, notes: list[str]) -> np.ndarray | None:
    """Groups that keep copies of a row in one fold, where a copy in training would give the answer away.

    In a table of a few flags, rows repeat by nature and no such groups are made.
    """
    groups = np.zeros(len(frame), int)
    groups[rows] = pd.factorize(pd.util.hash_pandas_object(frame.iloc[rows], index=False))[0]
    repeats = len(rows) - groups.max() - 1
    if not repeats or np.log(levels.clip(lower=1)).sum() < np.log(10 * len(rows)):
        return None
    notes.append(f"{repeats:,} rows are copies of others; copies stay within one fold.")
    return groups
