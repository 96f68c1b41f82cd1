"""Train an SVM on a Gram matrix, with the hinge loss, the squared hinge or least squares."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from sklearn import config_context
from sklearn.svm import SVC

from qlab._base.compiled import compiled
from qlab._base.workers import check_stop

Loss = Literal["hinge", "squared_hinge", "squared"]

NEVER = -1e30  # the score of a class that was not trained on
STEPS_PER_ROW = 300  # uncapped, a solver can take minutes over a setting that is hopeless anyway
TOLERANCE = 1e-3  # that of `SVC`
LONG_ROWS, LONG_TOLERANCE = 2500, 0.02  # saves a third of the steps, and moves no score by over about 0.01
UNLIMITED = 1e30


@dataclass
class Solution:
    """A trained SVM, whose outputs are a weighted sum of a row's kernel entries with the `support` rows.

    Two `classes` have one output. More have one for each pair of them if `pairwise`, else one each.
    """

    support: np.ndarray
    weights: np.ndarray
    intercept: np.ndarray
    classes: np.ndarray
    pairwise: bool = False

    def outputs(self, entries: np.ndarray) -> np.ndarray:
        return entries @ self.weights.astype(np.result_type(entries, np.float32), copy=False) + self.intercept

    def class_scores(self, outputs: np.ndarray, count: int) -> np.ndarray:
        """A column for each of `count` class codes, the largest being the prediction."""
        trained = len(self.classes)
        if trained == 2:
            outputs = outputs * [-1, 1]
        elif self.pairwise:  # a class's wins, with its margins to break ties, as in `SVC`
            first, second = (np.eye(trained)[side] for side in np.triu_indices(trained, 1))
            margin = outputs @ (first - second)
            outputs = (outputs >= 0) @ first + (outputs < 0) @ second + margin / (3 * (np.abs(margin) + 1))
        scores = np.full((len(outputs), count), NEVER)
        scores[:, self.classes] = outputs
        return scores

    def decisions(self, outputs: np.ndarray, count: int) -> np.ndarray:
        """scikit-learn's decision function, which for two classes is one number a row."""
        return outputs[:, 0] if count == 2 else self.class_scores(outputs, count)


def winners(decisions: np.ndarray) -> np.ndarray:
    """The class code that each row of a decision function stands for."""
    return (decisions > 0).astype(int) if decisions.ndim == 1 else decisions.argmax(axis=1)


def fit_svm(
    gram: np.ndarray, codes: np.ndarray, penalties: np.ndarray, loss: Loss = "hinge", capped: bool = False
) -> Solution:
    """Train on a Gram matrix. `penalties` is each row's C, above zero.

    If `capped`, `SVC` stops after `STEPS_PER_ROW` iterations a row, with a `ConvergenceWarning`.
    """
    check_stop()
    if loss == "squared":
        return _least_squares(gram, codes, penalties)
    if loss == "squared_hinge":
        return _squared_hinge(gram, codes, penalties)
    # Filling a larger cache, or checking the matrix, would cost as much as the fit.
    svc = SVC(kernel="precomputed", cache_size=10, max_iter=STEPS_PER_ROW * len(codes) if capped else -1)
    with config_context(assume_finite=True, skip_parameter_validation=True):
        svc.fit(gram, codes, penalties)
    # `dual_coef_` packs the weights of all pairs of classes into one array.
    packed, owner = svc.dual_coef_, np.repeat(np.arange(len(svc.classes_)), svc.n_support_)
    pairs = combinations(range(len(svc.classes_)), 2)
    weights = np.column_stack([packed[j - 1] * (owner == i) + packed[i] * (owner == j) for i, j in pairs])
    return Solution(svc.support_, weights, svc.intercept_, svc.classes_, pairwise=True)


def fit_trial(gram: np.ndarray, codes: np.ndarray, penalties: np.ndarray, loss: Loss) -> Solution:
    """`fit_svm` for a search, whose thousands of small fits would take over three times as long by `SVC`."""
    if loss != "hinge":
        return fit_svm(gram, codes, penalties, loss)
    classes, kernel = np.unique(codes), np.ascontiguousarray(gram, np.float32)
    # The one output of two classes speaks for the second; any other speaks for the first of its pair.
    pairs = np.array(list(combinations(classes[::-1] if len(classes) == 2 else classes, 2)))
    weights, intercept = np.zeros((len(codes), len(pairs))), np.zeros(len(pairs))
    check_stop()
    _fit_pairs(kernel, codes, penalties, pairs, weights, intercept)
    return Solution(np.arange(len(codes)), weights, intercept, classes, pairwise=True)


@compiled()
def _fit_pairs(
    kernel: np.ndarray,
    codes: np.ndarray,
    penalties: np.ndarray,
    pairs: np.ndarray,
    weights: np.ndarray,
    intercept: np.ndarray,
) -> None:
    """Fill in an output for each pair of classes. In Python, threads would queue for the GIL between them."""
    for output, (first, second) in enumerate(pairs):
        rows = np.flatnonzero((codes == first) | (codes == second))
        among_rows = kernel if len(pairs) == 1 else submatrix(kernel, rows, rows)
        limits = np.where(codes == first, penalties, -penalties)[rows]
        found, intercept[output] = _optimise(among_rows, limits, np.zeros(len(rows)))
        for place, row in enumerate(rows):
            weights[row, output] = found[place]


def _least_squares(gram: np.ndarray, codes: np.ndarray, penalties: np.ndarray) -> Solution:
    """Kernel ridge regression on labels of ±1. Every row is a support vector."""
    classes, targets = class_targets(codes)
    mean = np.average(targets, axis=0, weights=penalties)
    ridged = np.array(gram, float)
    ridged[np.diag_indices(len(gram))] += 1 / penalties
    weights = cho_solve(cho_factor(ridged.T, overwrite_a=True), targets - mean)
    return Solution(np.arange(len(codes)), weights, mean, classes)


def _squared_hinge(gram: np.ndarray, codes: np.ndarray, penalties: np.ndarray) -> Solution:
    """The loss of `LinearSVC`. Its dual is the hinge's, with a ridge in place of the limit on each weight."""
    classes, targets = class_targets(codes)
    kernel = np.ascontiguousarray(gram, np.float32)
    weights, intercept = np.zeros(targets.shape), np.zeros(targets.shape[1])
    for output, signs in enumerate(targets.T):
        check_stop()
        weights[:, output], intercept[output] = _optimise(kernel, UNLIMITED * signs, 0.5 / penalties)
    support = np.flatnonzero(weights.any(axis=1))
    return Solution(support, weights[support], intercept, classes)


@compiled()
def submatrix(gram: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`gram[np.ix_(rows, columns)]` in 32 bits, in which libsvm also keeps a kernel's entries."""
    part = np.empty((len(rows), len(columns)), np.float32)
    for i, row in enumerate(rows):
        for j, column in enumerate(columns):
            part[i, j] = gram[row, column]
    return part


@compiled(fastmath=True, error_model="numpy")
def _optimise(kernel: np.ndarray, limits: np.ndarray, ridges: np.ndarray) -> tuple[np.ndarray, float]:
    """The dual weights and the intercept, by sequential minimal optimisation (Fan, Chen and Lin 2005).

    A row's weight lies between 0 and its limit, whose sign is its class. Each step moves weight to the row
    with the highest residual (label less output) that has room, from the row where that gains most.
    """
    count = len(limits)
    tolerance = LONG_TOLERANCE if count > LONG_ROWS else TOLERANCE
    residuals, room_up, room_down = np.empty(count), np.empty(count), np.empty(count)
    weights, merits, diagonal = np.zeros(count), np.empty(count, np.float32), np.empty(count, np.float32)
    for t, limit in enumerate(limits):
        residuals[t], diagonal[t] = np.sign(limit), kernel[t, t] + ridges[t]
        room_up[t], room_down[t] = max(limit, 0), max(-limit, 0)
    for _ in range(STEPS_PER_ROW * count):
        for t in range(count):
            merits[t] = residuals[t] if room_up[t] > 0 else NEVER
        i = _argmax(merits)
        top, row_i, violations = residuals[i], kernel[i], 0
        for t in range(count):
            gap = np.float32(top - residuals[t] if room_down[t] > 0 else 0.0)
            curvature = max(diagonal[i] + diagonal[t] - row_i[t] - row_i[t], np.float32(1e-12))
            merits[t] = gap * abs(gap) / curvature
            violations += int(gap > tolerance)
        if not violations:
            break
        j = _argmax(merits)
        step = min(merits[j] / (top - residuals[j]), min(room_up[i], room_down[j]))
        for t, change in (i, step), (j, -step):
            weights[t] += change
            room_up[t] -= change
            room_down[t] += change
            residuals[t] -= change * ridges[t]
        row_j = kernel[j]
        for t in range(count):
            residuals[t] -= step * (np.float64(row_i[t]) - row_j[t])
    for t in range(count):
        merits[t] = -residuals[t] if room_down[t] > 0 else NEVER
    return weights, (top + residuals[_argmax(merits)]) / 2


@compiled()
def _argmax(values: np.ndarray) -> int:
    """`np.argmax` of 32-bit floats, as a maximum of integers, which the compiler vectorises."""
    bits, best = values.view(np.int32), -(2**63)
    for place in range(len(bits)):
        in_order = bits[place] ^ ((bits[place] >> 31) & 0x7FFFFFFF)  # negative floats count downwards
        best = max(best, (in_order << 32) | place)
    return best & 0xFFFFFFFF


def class_targets(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes that occur, and a column of ±1 for each against the rest. Two need only the second."""
    classes = np.unique(codes)
    return classes, np.where(codes[:, None] == (classes[1:] if len(classes) == 2 else classes), 1.0, -1.0)
