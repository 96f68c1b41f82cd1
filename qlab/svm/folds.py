"""Labels as codes, and samples and cross-validation folds that respect classes, copies, groups or time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from qlab._base.compiled import compiled

HARMLESS_RATIO = 3  # of the largest class to another, up to which no class weight is needed
MOST_CLASSES = 50
INNER_FOLDS = 3
TUNING_ROWS = 2000
MANY_COLUMNS = 200  # pandas hashes column by column, which is slow for pixels

ClassWeight = dict[Any, float] | Literal["auto", "balanced"] | None
Fold = tuple[np.ndarray, np.ndarray]


def encode_labels(y: ArrayLike, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's position among them."""
    if y is None:
        raise ValueError("Training requires y to be passed, but the target y is None.")
    labels = column_or_1d(y, warn=True)
    if len(labels) != rows:
        raise ValueError(f"X has {rows} rows, but y has {len(labels)} labels.")
    require_labels(labels)
    if labels.dtype == object and not isinstance(labels[0], str):
        labels = np.array(labels.tolist())
    if labels.dtype.kind not in "biuU":  # these are classes for sure, and the checks would slow a small fit
        assert_all_finite(labels, input_name="y")
        check_classification_targets(labels)
    classes, codes = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"y holds 1 class ({classes[0]}); a classifier needs at least two.")
    return classes, codes


def require_labels(labels: Any) -> None:
    if missing := int(pd.isna(labels).sum()):
        raise ValueError(f"{missing} of {len(labels)} labels are empty (NaN). Drop those rows or label them.")


def too_many_classes(labels: pd.Series) -> bool:
    return labels.nunique() > min(MOST_CLASSES, max(len(labels) // 2, 10))


def are_amounts(labels: pd.Series) -> bool:
    """Whether a target is that of a regression: numbers with fractions, or too many to be classes."""
    if labels.dtype.kind not in "iuf":
        return False
    return too_many_classes(labels) or (labels.nunique() > 2 and bool((labels.dropna() % 1).any()))


def class_weights(choice: ClassWeight, classes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """A weight for each class code.

    Unweighted, an SVM may never predict a rare class; fully balanced, it raises many false alarms. So "auto"
    lifts a class that is outnumbered more than three to one, by the square root of the excess.
    """
    if choice is None:
        return np.ones(len(classes))
    if choice == "auto":
        counts = np.bincount(codes)
        return np.sqrt(np.maximum(counts.max() / (HARMLESS_RATIO * counts), 1))
    return compute_class_weight(choice, classes=classes, y=classes[codes])


def stratified_sample(codes: np.ndarray, size: int, seed: int | None) -> np.ndarray:
    """About `size` rows in their original order, with each class's share.

    A rare class keeps more than its share, or a sample of a large table would hold next to none of it.
    """
    if len(codes) <= size:
        return np.arange(len(codes))
    counts = np.bincount(codes)
    wanted = np.maximum(counts * size // len(codes), max(1, size // (10 * len(counts))))
    shuffled = np.random.default_rng(seed).permutation(len(codes))
    classes = np.split(shuffled[np.argsort(codes[shuffled], kind="stable")], np.cumsum(counts)[:-1])
    return np.sort(np.concatenate([rows[:count] for rows, count in zip(classes, wanted, strict=True)]))


def stratified_folds(
    codes: np.ndarray, count: int, seed: int | None, groups: np.ndarray | None = None
) -> list[Fold]:
    """At most `count` pairs of (train, test) rows. Without `groups`, each row is a group of its own.

    The largest groups are placed first, so that the small ones can even out the folds. scikit-learn's
    splitters refuse classes with fewer rows than folds, and take minutes over many groups.
    """
    members = np.arange(len(codes)) if groups is None else pd.factorize(groups)[0]
    counts = np.zeros((members.max() + 1, codes.max() + 1))
    np.add.at(counts, (members, codes), 1)
    sizes, shares = counts.sum(axis=1), counts / np.maximum(counts.sum(axis=0), 1)
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    order = shuffled[np.lexsort((shares.argmax(axis=1)[shuffled], -sizes[shuffled]))]
    fold = _place_groups(order, sizes, shares, count)[members]
    return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in np.unique(fold) if fold.any()]


@compiled()
def _place_groups(order: np.ndarray, sizes: np.ndarray, shares: np.ndarray, count: int) -> np.ndarray:
    """Each group joins the fold that holds the least of its classes so far, or of equal ones the smallest."""
    folds = np.zeros(len(order), np.int64)
    fold_sizes, fold_shares = np.zeros(count), np.zeros((count, shares.shape[1]))
    for group in order:
        best, least = 0, np.inf
        for fold in range(count):
            overlap = 0.0
            for code in range(shares.shape[1]):
                overlap += fold_shares[fold, code] * shares[group, code]
            if overlap < least or (overlap == least and fold_sizes[fold] < fold_sizes[best]):
                best, least = fold, overlap
        folds[group] = best
        fold_sizes[best] += sizes[group]
        for code in range(shares.shape[1]):
            fold_shares[best, code] += shares[group, code]
    return folds


def copy_groups(X: Any) -> np.ndarray | None:
    """A group number for each row, shared by equal rows: a copy in training gives a test row's answer away.

    None if no row repeats, or if rows would repeat by chance, as in a table of a few yes/no columns. There,
    equal rows are different samples, and how often each occurs is what a model has to learn.

    Parameters
    ----------
    X : DataFrame or array
        The table.

    Examples
    --------
    >>> copy_groups([[1, 2, 3], [1, 2, 3], [4, 5, 6], [7, 8, 9], [0, 0, 0]]).tolist()
    [0, 0, 1, 2, 3]
    """
    frame = pd.DataFrame(X, copy=False)
    if frame.shape[1] > MANY_COLUMNS and all(dtype.kind == "f" for dtype in frame.dtypes.tolist()):
        rows = np.ascontiguousarray(frame.to_numpy())
        groups = pd.factorize(np.array([hash(row.tobytes()) for row in rows]))[0]
    else:
        groups = pd.factorize(pd.util.hash_pandas_object(frame, index=False))[0]
    if groups.max() + 1 == len(frame):
        return None
    copies_by_chance = float(len(frame))  # how many copies a row would have if the columns were independent
    for _, column in frame.items():
        counts = np.bincount(pd.factorize(column)[0] + 1)
        copies_by_chance *= float(counts @ (counts - 1)) / (len(frame) * (len(frame) - 1))
        if copies_by_chance < 0.1:
            return groups
    return None


def without_test_copies(folds: list[Fold], copies: np.ndarray | None) -> list[Fold]:
    """Groups or times may put copies of a row on both sides of a fold. Those in training go."""
    if copies is None:
        return folds
    return [(train[~np.isin(copies[train], copies[test])], test) for train, test in folds]


def group_codes(groups: ArrayLike, rows: int) -> np.ndarray:
    """A row without a group is a group of its own."""
    codes = pd.factorize(one_a_row(groups, "groups", rows))[0]
    return np.where(codes < 0, rows + np.arange(rows), codes)


def time_codes(times: ArrayLike, rows: int) -> np.ndarray:
    """Each row's place in time order."""
    instants = pd.Series(one_a_row(times, "times", rows)).infer_objects()
    if missing := int(instants.isna().sum()):
        raise ValueError(f"{missing:,} of {rows:,} times are empty. Drop those rows or date them.")
    if instants.dtype.kind not in "iufMm":
        try:  # any other spelling would sort wrongly as text, or be ambiguous
            instants = pd.to_datetime(instants, format="ISO8601", utc=True)
        except ValueError:
            raise ValueError("times must be numbers or dates; text must be year-month-day.") from None
    return pd.factorize(instants, sort=True)[0]


def one_a_row(values: Any, name: str, rows: int) -> np.ndarray:
    if values is None or isinstance(values, str):
        raise ValueError(f"{name} must hold one value for each row, such as a column; got {values!r}.")
    column = values.to_numpy() if isinstance(values, pd.Series) else column_or_1d(values)
    if len(column) != rows:
        raise ValueError(f"X has {rows:,} rows, but {name} has {len(column):,} values.")
    return column


@dataclass(frozen=True)
class Splitter:
    """Makes the folds of any subset of a table. `groups` and `times` hold an integer for each row."""

    codes: np.ndarray
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    seed: int | None = 0

    @classmethod
    def of(cls, X: Any, codes: np.ndarray, groups: Any, times: Any, seed: int | None) -> Splitter:
        """Follows the user's groups or times, and otherwise keeps copies of a row together."""
        if groups is not None and times is not None:
            raise ValueError("Folds follow either groups or time order. Give one of them.")
        if times is not None:
            return cls(codes, None, time_codes(times, len(codes)), seed)
        return cls(codes, copy_groups(X) if groups is None else group_codes(groups, len(codes)), None, seed)

    def split(self, rows: np.ndarray, count: int) -> list[Fold]:
        """At most `count` folds, as positions within `rows`."""
        if self.times is not None:
            return _forward_folds(self.times[rows], count)
        groups = None if self.groups is None else self.groups[rows]
        return stratified_folds(self.codes[rows], count, self.seed, groups)

    def group_size(self, rows: np.ndarray) -> float:
        """The size of the group of a typical one of `rows`. So many rows may tell no more than one."""
        return 1.0 if self.groups is None else float(np.bincount(self.groups[rows])[self.groups[rows]].mean())

    def for_tuning(self, rows: np.ndarray, learns: bool) -> tuple[np.ndarray, list[Fold], np.ndarray]:
        """A sample of `rows` to tune on, its folds, and the part of it that no fold tests.

        An encoder or a circuit that `learns` from labels must learn again from that part alone, or its
        knowledge of the tested labels would favour the settings that overfit.
        """
        tuned = rows[stratified_sample(self.codes[rows], TUNING_ROWS, self.seed)]
        spare = learns and self.times is None  # in time order, the first period is never tested anyway
        folds = self.split(tuned, INNER_FOLDS + 1)[1:] if spare else self.split(tuned, INNER_FOLDS)
        usable = any(np.ptp(self.codes[tuned[train]]) for train, _ in folds)
        if not usable and (self.groups is not None or self.times is not None):
            # One group or one month cannot be split. Random folds are then better than no tuning.
            return Splitter(self.codes, seed=self.seed).for_tuning(rows, learns)
        tested = np.concatenate([np.empty(0, int), *(test for _, test in folds)])
        return tuned, folds, np.setdiff1d(np.arange(len(tuned)), tested)


def _forward_folds(times: np.ndarray, count: int) -> list[Fold]:
    """Each period is tested after training on all earlier ones. Rows of one instant are never parted."""
    instants, sizes = np.unique(times, return_counts=True)
    before = np.cumsum(sizes) - sizes
    period = np.arange(len(instants))
    if len(instants) > count + 1:
        period = np.unique(before * (count + 1) // len(times), return_inverse=True)[1]
    period = period[np.searchsorted(instants, times)]
    return [(np.flatnonzero(period < k), np.flatnonzero(period == k)) for k in range(1, period.max() + 1)]
