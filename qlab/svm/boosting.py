"""scikit-learn's boosted trees, compiled, for the search that chooses their size and number.

A comparison of nine classes grows 30,000 small trees, and scikit-learn's spend most of their time in Python,
on one core. These split on values and not on bins, which is the same up to 255 values a column. The model
that is scored in the end is always scikit-learn's own.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit, softmax

from qlab._base.compiled import compiled
from qlab._base.workers import check_stop
from qlab.svm.solvers import class_targets, winners

LEAST_CURVATURE = 1e-3  # of a leaf, as in scikit-learn


class Growth(NamedTuple):
    """What the trees of one round share."""

    columns: np.ndarray  # columns × rows: the training rows, and then those to predict
    tried: np.ndarray  # for each node in turn, whether it may split on each column
    leaves: int
    leaf_rows: int
    ridge: float


def staged_predictions(
    model: Any, X: np.ndarray, codes: np.ndarray, weights: np.ndarray, unseen: np.ndarray
) -> Iterator[np.ndarray]:
    """The classes that a `HistGradientBoostingClassifier`, fitted to `X`, gives `unseen` after each round."""
    classes, signs = class_targets(codes)
    truth, two_classes = signs.T > 0, len(classes) == 2
    columns = np.vstack([X, unseen]).T.astype(float, order="C")
    order = np.argsort(columns[:, : len(X)]).astype(np.uint32)
    shares = truth @ weights / weights.sum()
    scores = np.outer(logit(shares) if two_classes else np.log(shares), np.ones(columns.shape[1]))
    random = np.random.default_rng(model.random_state)
    for _ in range(model.max_iter):
        check_stop()
        tried = random.random((2 * model.max_leaf_nodes, len(columns))) < model.max_features
        growth = Growth(columns, tried, model.max_leaf_nodes, model.min_samples_leaf, model.l2_regularization)
        known = scores[:, : len(X)]
        chances = expit(known) if two_classes else softmax(known, axis=0)
        slopes, curvatures = weights * (chances - truth), weights * chances * (1 - chances)
        for output in range(len(scores)):
            scores[output] += model.learning_rate * _grow(growth, order, slopes[output], curvatures[output])
        yield classes[winners(scores[0, len(X) :] if two_classes else scores[:, len(X) :].T)]


@compiled(error_model="numpy")
def _grow(growth: Growth, order: np.ndarray, slopes: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
    """Each row's Newton step, from a tree that always splits the leaf that gains most.

    A leaf holds its training rows in the `order` of each column, so no split has to sort them.
    """
    members = [order]
    splits = [_best_split(growth, 0, order, slopes, curvatures)]
    leaf_of = np.zeros(growth.columns.shape[1], np.int64)
    for new in range(1, growth.leaves):
        leaf = splits.index(max(splits))
        gain, column, threshold = splits[leaf]
        if gain <= 0:
            break
        for row, value in enumerate(growth.columns[column]):
            if leaf_of[row] == leaf and value > threshold:
                leaf_of[row] = new
        members[leaf], moved = _divide(members[leaf], leaf_of, new)
        members.append(moved)
        splits[leaf] = _best_split(growth, 2 * new - 1, members[leaf], slopes, curvatures)
        splits.append(_best_split(growth, 2 * new, moved, slopes, curvatures))
    steps = np.array(
        [-slopes[rows[0]].sum() / (curvatures[rows[0]].sum() + growth.ridge) for rows in members]
    )
    return steps[leaf_of]


@compiled(error_model="numpy")
def _best_split(
    growth: Growth, node: int, order: np.ndarray, slopes: np.ndarray, curvatures: np.ndarray
) -> tuple[float, int, float]:
    """The gain, the column and the last value on the left, of a leaf's best split. A gain of 0 is none."""
    slope, curvature = slopes[order[0]].sum(), curvatures[order[0]].sum()
    unsplit = slope**2 / (curvature + growth.ridge)
    best: tuple[float, Any, float] = (0.0, 0, 0.0)
    for column in np.flatnonzero(growth.tried[node]):
        rows, values = order[column], growth.columns[column]
        left_slope = left_curvature = 0.0
        for place in range(len(rows) - growth.leaf_rows):
            left_slope += slopes[rows[place]]
            left_curvature += curvatures[rows[place]]
            right_curvature = curvature - left_curvature
            gain = left_slope**2 / (left_curvature + growth.ridge) - unsplit
            gain += (slope - left_slope) ** 2 / (right_curvature + growth.ridge)
            if gain <= best[0] or place + 1 < growth.leaf_rows:
                continue
            value = values[rows[place]]
            if value < values[rows[place + 1]] and min(left_curvature, right_curvature) >= LEAST_CURVATURE:
                best = (gain, column, value)
    return best


@compiled()
def _divide(order: np.ndarray, leaf_of: np.ndarray, new: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that stay in a leaf and those that went to the `new` one, still in each column's order."""
    stayed, moved = np.empty(order.size, order.dtype), np.empty(order.size, order.dtype)
    count = 0  # of those that moved
    for place, row in enumerate(order.ravel()):
        # Writing to both sides is quicker than a branch that cannot be predicted.
        stayed[place - count] = moved[count] = row
        count += leaf_of[row] == new
    return stayed[: order.size - count].reshape(len(order), -1), moved[:count].reshape(len(order), -1)
