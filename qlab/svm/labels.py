"""Labels as integer codes, and samples and folds that keep the class shares."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

Fold = tuple[np.ndarray, np.ndarray]


def encode_labels(y: ArrayLike, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's position among them."""
    if y is None:
        raise ValueError("Training requires y to be passed, but the target y is None.")
    labels = column_or_1d(y, warn=True)
    if len(labels) != rows:
        raise ValueError(f"X has {rows} rows, but y has {len(labels)} labels.")
    if missing := int(pd.isna(labels).sum()):
        raise ValueError(f"{missing} of {rows} labels are empty (NaN). Drop those rows or label them.")
    assert_all_finite(labels, input_name="y")
    check_classification_targets(labels)
    classes, codes = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"y holds 1 class ({classes[0]}); a classifier needs at least two.")
    return classes, codes


def _class_by_class(codes: np.ndarray, seed: int | None) -> np.ndarray:
    shuffled = np.random.default_rng(seed).permutation(len(codes))
    return shuffled[np.argsort(codes[shuffled], kind="stable")]


def stratified_sample(codes: np.ndarray, size: int, seed: int | None) -> np.ndarray:
    """About `size` rows in their original order, with each class's share and none left out."""
    if len(codes) <= size:
        return np.arange(len(codes))
    rows = _class_by_class(codes, seed)
    first_of_class = np.unique(codes[rows], return_index=True)[1]
    return np.sort(rows[np.union1d(np.arange(size) * len(rows) // size, first_of_class)])


def stratified_folds(codes: np.ndarray, count: int, seed: int | None) -> list[Fold]:
    """(train, test) rows. Unlike scikit-learn's splitter, it accepts classes with fewer rows than folds."""
    rows = _class_by_class(codes, seed)
    tests = [np.sort(rows[start::count]) for start in range(min(count, len(rows)))]
    return [(np.setdiff1d(rows, test), test) for test in tests]
