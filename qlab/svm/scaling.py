"""Put the columns of a table on one scale, each as wide as it is useful."""

import numpy as np
import pandas as pd

from qlab.svm.columns import ColumnReader

KEPT_COLUMNS = 512
KNOTS = 256
LIGHT_TAILS = 6  # the middle 98% of a column over its middle half; 3.4 for a normal distribution

Curve = tuple[np.ndarray, np.ndarray]


class ColumnScaler:
    """Learns a rising curve and a weight for each column.

    A value becomes its rank in its column, which tames heavy tails. Ranks would distort a measurement with
    light tails and few ties, so that keeps most of its own shape. A column's variance is then set to its
    importance to a small random forest. The forest gives those weights and nothing else: its predictions
    are not used. Constant columns go, and of very many the 512 most important stay.
    """

    def fit_read(self, frame: pd.DataFrame, codes: np.ndarray, seed: int | None) -> np.ndarray:
        self.reader = ColumnReader()
        numbers = self.reader.fit_read(frame, codes, seed)
        curves = {position: _curve(column) for position, column in enumerate(numbers.T)}
        self.curves = {position: curve for position, curve in curves.items() if len(curve[0]) > 1}
        tamed = self._tame(numbers)
        importance = _importance(tamed, codes, seed) if self.curves else np.empty(0)
        kept = np.sort(np.argsort(-importance, kind="stable")[:KEPT_COLUMNS])
        self.curves = {position: curves[position] for position in np.array(list(self.curves))[kept].tolist()}
        self.weights = np.sqrt(importance[kept]) / tamed[:, kept].std(axis=0)
        return tamed[:, kept] * self.weights

    def read(self, frame: pd.DataFrame) -> np.ndarray:
        return self._tame(self.reader.read(frame)) * self.weights

    def _tame(self, numbers: np.ndarray) -> np.ndarray:
        tamed = np.empty((len(self.curves), len(numbers)))
        for row, (position, curve) in enumerate(self.curves.items()):
            tamed[row] = np.interp(numbers[:, position], *curve)
        tamed[np.isnan(tamed)] = 0.5
        return tamed.T


def _curve(column: np.ndarray) -> Curve:
    """Knots and their images in [0, 1]. Equal values share their middle rank, where a quantile would jump."""
    values = np.sort(column[np.isfinite(column)])
    knots = np.unique(np.concatenate([values[:: len(values) // KNOTS + 1], values[-1:]]))
    if len(knots) < 2:
        return knots, knots
    below, up_to = np.searchsorted(values, knots), np.searchsorted(values, knots, side="right")
    ranks = (below + up_to) / (2 * len(values))
    low, lower_quartile, upper_quartile, high = values[len(values) * np.array([1, 25, 75, 99]) // 100]
    few_ties = (up_to - below).max() <= len(values) / 10
    if few_ties and 0 < high - low <= LIGHT_TAILS * (upper_quartile - lower_quartile):
        return knots, (ranks + 2 * (np.clip(knots, low, high) - low) / (high - low)) / 3
    return knots, ranks


def _importance(columns: np.ndarray, codes: np.ndarray, seed: int | None) -> np.ndarray:
    """A forest credits even a useless column with some importance, and many of them would drown a useful one.

    Shuffled copies measure that credit. It is taken off when a few columns stand out from a useless majority.
    """
    from sklearn.ensemble import RandomForestClassifier

    both = np.hstack([columns, np.random.default_rng(seed).permutation(columns)], dtype=np.float32)
    tried = max(1, int(min(0.3 * both.shape[1], 2 * np.sqrt(both.shape[1]))))
    forest = RandomForestClassifier(40, max_features=tried, min_samples_leaf=3, random_state=seed)
    real, by_chance = np.split(forest.fit(both, codes).feature_importances_, 2)
    if np.median(real - 1.3 * by_chance) < 0 and real.max() > 2 * by_chance.max():
        real = np.maximum(real - by_chance, real / 10)
    return real + 1e-6  # keeps every column alive when the table is too small for a tree to split
