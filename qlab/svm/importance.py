"""Which columns and thresholds matter, according to a small forest. Its predictions are never used."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np
from sklearn import config_context

from qlab._base.workers import check_stop
from qlab.svm.folds import stratified_sample

KEPT_COLUMNS = 512
TREES = {"best": 40, "random": 20}
TREE_ROWS = 2000


class Splits(NamedTuple):
    """A forest's splits of the real columns, each with the impurity that it removed, and sums by column."""

    columns: np.ndarray
    thresholds: np.ndarray
    gains: np.ndarray
    importance: np.ndarray
    by_chance: np.ndarray  # the importance of a shuffled copy of the column


def forest_splits(
    columns: np.ndarray, codes: np.ndarray, splitter: str, leaf_rows: int, seed: int | None
) -> Splits:
    """Grow trees on the columns and on shuffled copies of them, which show what chance earns.

    The `splitter` "best" gives a random forest, which is surer of a column's importance. "random" gives
    extremely randomised trees, which are faster and spread their thresholds. They are grown one by one, since
    scikit-learn's forests add more time to a small tree than it takes.
    """
    from sklearn.tree import DecisionTreeClassifier

    random, width = np.random.default_rng(seed), columns.shape[1]
    both = np.hstack([columns, random.permutation(columns)], dtype=np.float32)
    tried = max(1, int(min(0.6 * width, 2 * np.sqrt(2 * width))))
    if splitter == "random":  # one threshold a column is cheap, and often misses a useful column
        tried = max(tried, width // 3)
    grower = DecisionTreeClassifier(splitter=splitter, max_features=tried, min_samples_leaf=leaf_rows)
    grower.random_state = np.random.RandomState(seed)
    found = []
    with warnings.catch_warnings(), config_context(skip_parameter_validation=True):
        warnings.filterwarnings("ignore", "The number of unique classes")  # a small sample of many classes
        for tree_seed in random.integers(2**31, size=TREES[splitter]):
            check_stop()
            rows = stratified_sample(codes, TREE_ROWS, tree_seed)
            repeats = None
            if splitter == "best":  # a bootstrap sample
                repeats = np.bincount(random.integers(len(rows), size=len(rows)), minlength=len(rows))
            tree = grower.fit(both[rows], codes[rows], repeats, check_input=False).tree_
            nodes, impurity = tree.children_left >= 0, tree.impurity * tree.weighted_n_node_samples
            gains = impurity - impurity[tree.children_left] - impurity[tree.children_right]
            found.append((tree.feature[nodes], tree.threshold[nodes], np.maximum(gains[nodes], 0)))
    split, thresholds, gains = map(np.concatenate, zip(*found, strict=True))
    shares = np.bincount(split, gains, 2 * width) / (gains.sum() or 1) + 1e-6  # some tables get no split
    real = split < width
    return Splits(split[real], thresholds[real], gains[real], shares[:width], shares[width:])


def varying_columns(numbers: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.fmin.reduce(numbers) < np.fmax.reduce(numbers))


def most_important(importance: np.ndarray) -> np.ndarray:
    """The places of at most `KEPT_COLUMNS` columns, in their own order."""
    return np.sort(np.argsort(-importance, kind="stable")[:KEPT_COLUMNS])
