"""Samples and cross-validation folds that respect class shares, groups or time order."""

from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

Fold = tuple[np.ndarray, np.ndarray]


def _class_by_class(codes: np.ndarray, seed: int | None) -> np.ndarray:
    shuffled = np.random.default_rng(seed).permutation(len(codes))
    return shuffled[np.argsort(codes[shuffled], kind="stable")]


def stratified_sample(codes: np.ndarray, size: int, seed: int | None) -> np.ndarray:
    """About `size` rows in their original order, with each class's share.

    A rare class keeps more than its share, or a sample of a large table would hold next to none of it.
    """
    if len(codes) <= size:
        return np.arange(len(codes))
    counts = np.bincount(codes)
    wanted = np.maximum(counts * size // len(codes), max(1, size // (10 * len(counts))))
    classes = np.split(_class_by_class(codes, seed), np.cumsum(counts)[:-1])
    return np.sort(np.concatenate([rows[:count] for rows, count in zip(classes, wanted, strict=True)]))


def stratified_folds(codes: np.ndarray, count: int, seed: int | None) -> list[Fold]:
    """(train, test) rows. Unlike scikit-learn's splitter, it accepts classes with fewer rows than folds."""
    rows = _class_by_class(codes, seed)
    tests = [np.sort(rows[start::count]) for start in range(min(count, len(rows)))]
    return [(np.setdiff1d(rows, test), test) for test in tests]


def never_tested(folds: list[Fold]) -> np.ndarray:
    """The rows that train in every fold. What is learnt from their labels cannot leak into a score."""
    return np.setdiff1d(folds[0][0], np.concatenate([test for _, test in folds]))


@dataclass(frozen=True)
class Splitter:
    """Makes the folds of any subset of a table. `groups` and `times` are integer codes, one a row."""

    codes: np.ndarray
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    seed: int | None = 0

    def split(self, rows: np.ndarray, count: int) -> list[Fold]:
        """At most `count` folds, as positions within `rows`."""
        if self.times is not None:
            return _forward_folds(self.times[rows], count)
        if self.groups is not None:
            return _group_folds(self.codes[rows], self.groups[rows], count, self.seed)
        return stratified_folds(self.codes[rows], count, self.seed)


def _group_folds(codes: np.ndarray, groups: np.ndarray, count: int, seed: int | None) -> list[Fold]:
    count = min(count, len(np.unique(groups)), int(np.bincount(codes).max()))
    if count < 2:
        return []
    renamed = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
    # Classes too small for every fold are balanced along with the largest, or the splitter would warn.
    sizes = np.bincount(codes)
    strata = np.where(sizes[codes] < count, sizes.argmax(), codes)
    folds = StratifiedGroupKFold(count).split(strata, strata, renamed)
    return [(train, test) for train, test in folds if len(train) and len(test)]


def _forward_folds(times: np.ndarray, count: int) -> list[Fold]:
    """Each period is tested after training on all earlier ones. Rows of one instant are never parted."""
    instants, sizes = np.unique(times, return_counts=True)
    before = np.cumsum(sizes) - sizes
    period = np.arange(len(instants))
    if len(instants) > count + 1:
        period = np.unique(before * (count + 1) // len(times), return_inverse=True)[1]
    period = period[np.searchsorted(instants, times)]
    return [(np.flatnonzero(period < k), np.flatnonzero(period == k)) for k in range(1, period.max() + 1)]
