"""Train an SVM on a Gram matrix, with the hinge loss of `SVC` or the squared loss of a least-squares SVM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import numpy as np
from scipy.linalg import cho_solve, solve_triangular
from sklearn import config_context
from sklearn.svm import SVC

from qlab._base.compiled import compiled
from qlab._base.workers import blocks, check_stop

Loss = Literal["hinge", "squared"]

NEVER = -1e30  # the score of a class that was not trained on
STEPS_PER_ROW = 300  # uncapped, a solver can take minutes over a setting that is hopeless anyway
TOLERANCE = 1e-3  # that of `SVC`
ROOM = 1e-11  # a dual weight closer to its bound is at it, but for rounding
CHOLESKY_ROWS = 512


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
        return entries @ self.weights + self.intercept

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
    """`penalties` is each row's C, above zero. The squared loss gives a least-squares SVM (kernel ridge).

    If `capped`, `SVC` stops after `STEPS_PER_ROW` iterations a row, with a `ConvergenceWarning`.
    """
    check_stop()
    if loss == "squared":
        classes, targets = class_targets(codes)
        mean = np.average(targets, axis=0, weights=penalties)
        weights = cho_solve((cholesky(gram, 1 / penalties).T, False), targets - mean, check_finite=False)
        return Solution(np.arange(len(codes)), weights, mean, classes)
    # Filling a larger cache, or checking the matrix, would cost as much as the fit.
    svc = SVC(kernel="precomputed", cache_size=10, max_iter=STEPS_PER_ROW * len(codes) if capped else -1)
    with config_context(assume_finite=True, skip_parameter_validation=True):
        svc.fit(gram, codes, penalties)
    # `dual_coef_` packs the weights of all pairs of classes into one array.
    packed, owner = svc.dual_coef_, np.repeat(np.arange(len(svc.classes_)), svc.n_support_)
    pairs = combinations(range(len(svc.classes_)), 2)
    weights = np.column_stack([packed[j - 1] * (owner == i) + packed[i] * (owner == j) for i, j in pairs])
    return Solution(svc.support_, weights, svc.intercept_, svc.classes_, pairwise=True)


def fit_each_penalty(
    gram: np.ndarray,
    rows: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray,
    penalties: Sequence[float],
    loss: Loss,
) -> list[Solution]:
    """`fit_svm` on some `rows` of a matrix, for each C. All of those rows count as the support.

    A search makes thousands of small fits. For those, the hinge loss has a solver of its own, which starts
    each C from the last one's solution and is several times as fast as `SVC`.
    """
    codes, weights = codes[rows], weights[rows]
    if loss == "squared":
        among_rows = gram[np.ix_(rows, rows)]
        return [fit_svm(among_rows, codes, C * weights, loss) for C in penalties]
    classes = np.unique(codes)
    pairs = [classes[::-1]] if len(classes) == 2 else list(combinations(classes, 2))
    duals = np.zeros((len(penalties), len(rows), len(pairs)))
    intercepts = np.zeros((len(penalties), len(pairs)))
    for output, (first, second) in enumerate(pairs):
        check_stop()
        pair = np.flatnonzero((codes == first) | (codes == second))
        signed = np.where(codes == first, weights, -weights)[pair]
        path = _hinge_path(gram, rows[pair], signed, np.array(penalties, float))
        duals[:, pair, output] = path[:, :-1]
        intercepts[:, output] = path[:, -1]
    support = np.arange(len(rows))
    return [Solution(support, *each, classes, pairwise=True) for each in zip(duals, intercepts, strict=True)]


@compiled()
def _hinge_path(
    gram: np.ndarray, rows: np.ndarray, signed_weights: np.ndarray, penalties: np.ndarray
) -> np.ndarray:
    """For each C, the rows' dual weights and then the intercept. A row's class is the sign of its weight."""
    count = len(rows)
    kernel = np.empty((count, count), np.float32)  # libsvm also keeps its entries in 32 bits
    for i in range(count):
        for j in range(count):
            kernel[i, j] = gram[rows[i], rows[j]]
    path, residuals = np.zeros((len(penalties), count + 1)), np.zeros(count)
    low, high = np.empty(count), np.empty(count)
    for k, C in enumerate(penalties):
        growth = C / penalties[k - 1] if k else 0.0
        for i, weight in enumerate(signed_weights):
            low[i], high[i] = min(C * weight, 0), max(C * weight, 0)
            path[k, i] = growth * path[k - 1, i]
            residuals[i] = growth * residuals[i] + (1 - growth) * np.sign(weight)
        path[k, count] = _minimal_optimisation(kernel, low, high, path[k, :count], residuals)
    return path


@compiled(fastmath=True, error_model="numpy")
def _minimal_optimisation(
    kernel: np.ndarray, low: np.ndarray, high: np.ndarray, duals: np.ndarray, residuals: np.ndarray
) -> float:
    """Sequential minimal optimisation (Fan, Chen and Lin 2005), in place. Returns the intercept.

    Each step moves weight to the row with the highest residual that has room, from the row where that gains
    most. The residuals are the labels less the outputs, and the duals stay between `low` and `high`.
    """
    count = len(duals)
    merits, diagonal = np.empty(count, np.float32), np.empty(count, np.float32)
    for t in range(count):
        diagonal[t] = kernel[t, t]
    for _ in range(STEPS_PER_ROW * count):
        for t in range(count):
            merits[t] = residuals[t] if high[t] - duals[t] > ROOM else NEVER
        i = _argmax(merits)
        top, violations, row_i = residuals[i], 0, kernel[i]
        for t in range(count):
            gap = np.float32(top - residuals[t] if duals[t] - low[t] > ROOM else 0.0)
            curvature = max(diagonal[i] + diagonal[t] - row_i[t] - row_i[t], np.float32(1e-12))
            merits[t] = gap * abs(gap) / curvature
            violations += gap > TOLERANCE
        if not violations:
            break
        j = _argmax(merits)
        step = min(merits[j] / (top - residuals[j]), min(high[i] - duals[i], duals[j] - low[j]))
        duals[i] += step
        duals[j] -= step
        row_j = kernel[j]
        for t in range(count):
            residuals[t] -= step * (np.float64(row_i[t]) - row_j[t])
    bottom = -NEVER
    for t in range(count):
        if duals[t] - low[t] > ROOM:
            bottom = min(bottom, residuals[t])
    return (top + bottom) / 2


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


def cholesky(gram: np.ndarray, ridge: np.ndarray) -> np.ndarray:
    """The lower factor of gram + diag(ridge), in blocks, as one long call of LAPACK could not be stopped."""
    factor = np.zeros_like(gram)
    for block in blocks(len(gram), CHOLESKY_ROWS):
        check_stop()
        start, end = block.start, block.stop
        panel = gram[start:, block] - factor[start:, :start] @ factor[block, :start].T
        factor[block, block] = np.linalg.cholesky(panel[: end - start] + np.diag(ridge[block]))
        factor[end:, block] = solve_triangular(factor[block, block], panel[end - start :].T, lower=True).T
    return factor
