"""Train an SVM on a Gram matrix, and choose the kernel's width and C by cross-validation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
from scipy.linalg import cho_solve, solve_triangular
from sklearn import config_context
from sklearn.svm import SVC

from qlab._base.workers import check_stop
from qlab.svm.folds import Fold

Loss = Literal["hinge", "squared"]

C_GRID = (1.0, 10.0, 100.0)
PENALTIES = {"hinge": C_GRID, "squared": (5.0, 15.0, 50.0)}
# Multiples of the natural bandwidth: from a nearly linear kernel to one that sees only close neighbours.
# Least squares is stable, and gains more from fine steps than from a wide range.
WIDTH_STEPS = {"hinge": (0.5, 1.0, 1.8, 3.0, 5.0, 8.0), "squared": (0.9, 1.2, 1.6, 2.0, 2.5, 3.2)}
NATURAL_SIMILARITY = 0.7
PROBE_ROWS = 48
NEVER = -1e30
STEPS_PER_ROW = 300  # libsvm can take minutes over a setting that is hopeless anyway
CHOLESKY_ROWS = 512


class TuningSet(NamedTuple):
    """Rows to tune on. Whatever made the `angles` must not have seen the labels that `folds` test."""

    angles: np.ndarray
    codes: np.ndarray
    folds: list[Fold]
    row_weights: np.ndarray | None = None


class Solution(NamedTuple):
    """outputs = kernel(rows, support) @ weights + intercept.

    Two classes have one output. More have one for each pair of them if `pairwise`, else one each.
    """

    support: np.ndarray
    weights: np.ndarray
    intercept: np.ndarray
    classes: np.ndarray
    pairwise: bool

    def class_scores(self, outputs: np.ndarray) -> np.ndarray:
        """One column a class. Pairs give a class its wins, with its margins to break ties, as in `SVC`."""
        if len(self.classes) == 2:
            return np.hstack([-outputs, outputs])
        if not self.pairwise:
            return outputs
        first, second = (np.eye(len(self.classes))[side] for side in np.triu_indices(len(self.classes), 1))
        margin = outputs @ (first - second)
        return (outputs >= 0) @ first + (outputs < 0) @ second + margin / (3 * (np.abs(margin) + 1))


def natural_bandwidth(gram: Callable[[np.ndarray], np.ndarray], X: np.ndarray) -> float:
    """The least scale of X at which a typical pair of rows has a similarity of 0.7.

    Maps differ tenfold in how fast they separate rows, so a fixed grid would suit some and starve others.
    """
    distinct = np.unique(X[:: len(X) // (20 * PROBE_ROWS) + 1], axis=0)
    if len(distinct) < 2:
        return 1.0
    probe = distinct[:: len(distinct) // PROBE_ROWS + 1]
    pairs = np.triu_indices(len(probe), 1)
    target = -np.log(NATURAL_SIMILARITY)
    scale = 0.01 / np.abs(probe).max()
    for _ in range(40):
        decay = -np.log(max(np.median(gram(scale * probe)[pairs]), 1e-3))
        if decay > target / 2:
            return float(scale * np.sqrt(target / decay))  # the decay grows as the square of the scale
        scale *= np.clip(np.sqrt(target / max(decay, 1e-12)), 1.5, 3)
    return 1.0


def bandwidth_grid(
    gram: Callable[[np.ndarray], np.ndarray], X: np.ndarray, loss: Loss = "hinge"
) -> list[float]:
    """Six rising bandwidths around the natural one."""
    natural = natural_bandwidth(gram, X)
    return [float(f"{natural * step:.3g}") for step in WIDTH_STEPS[loss]]


def fit_svm(
    gram: np.ndarray,
    codes: np.ndarray,
    C: float,
    weights: np.ndarray,
    patient: bool = True,
    *,
    loss: Loss = "hinge",
    row_weights: np.ndarray | None = None,
) -> Solution:
    """`weights` has one entry a class code. The squared loss gives a least-squares SVM, or kernel ridge."""
    check_stop()
    row_weights = weights[codes] * (1 if row_weights is None else row_weights)
    if loss == "squared":
        classes, targets = class_targets(codes)
        mean = np.average(targets, axis=0, weights=row_weights)
        factor = cholesky(gram, 1 / (C * row_weights))
        solved = cho_solve((factor.T, False), targets - mean, check_finite=False)
        return Solution(np.arange(len(codes)), solved, mean, classes, False)
    svm = SVC(kernel="precomputed", C=C, max_iter=-1 if patient else STEPS_PER_ROW * len(codes))
    # The matrix is ours, and checking it again would cost as much as a small fit.
    with config_context(assume_finite=True, skip_parameter_validation=True):
        svm.fit(gram, codes, None if (row_weights == 1).all() else row_weights)
    return Solution(svm.support_, _pair_weights(svm), svm.intercept_, svm.classes_, True)


def class_targets(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes that occur, and a column of ±1 for each against the rest. Two need only the second."""
    classes = np.unique(codes)
    return classes, np.where(codes[:, None] == (classes[1:] if len(classes) == 2 else classes), 1.0, -1.0)


def cholesky(gram: np.ndarray, ridge: np.ndarray) -> np.ndarray:
    """The lower factor of gram + diag(ridge), in blocks, as one long call of LAPACK could not be stopped."""
    factor = np.zeros_like(gram)
    for start in range(0, len(gram), CHOLESKY_ROWS):
        check_stop()
        end = min(start + CHOLESKY_ROWS, len(gram))
        panel = gram[start:, start:end] - factor[start:, :start] @ factor[start:end, :start].T
        corner = np.linalg.cholesky(panel[: end - start] + np.diag(ridge[start:end]))
        factor[start:end, start:end] = corner
        factor[end:, start:end] = solve_triangular(corner, panel[end - start :].T, lower=True).T
    return factor


def _pair_weights(svm: SVC) -> np.ndarray:
    """libsvm's packed coefficients as support vectors × class pairs."""
    if len(svm.classes_) == 2:
        return svm.dual_coef_.T
    owner = np.repeat(np.arange(len(svm.classes_)), svm.n_support_)
    return np.column_stack(
        [
            svm.dual_coef_[second - 1] * (owner == first) + svm.dual_coef_[first] * (owner == second)
            for first, second in combinations(range(len(svm.classes_)), 2)
        ]
    )


def svm_scores(svm: Solution, test_by_train: np.ndarray, classes: int) -> np.ndarray:
    """One column a class code, the largest being the prediction. A class not trained on never wins."""
    scores = np.full((len(test_by_train), classes), NEVER)
    scores[:, svm.classes] = svm.class_scores(test_by_train[:, svm.support] @ svm.weights + svm.intercept)
    return scores


def cross_validate(
    predict: Callable[[np.ndarray, np.ndarray], Iterable[np.ndarray]],
    codes: np.ndarray,
    folds: Sequence[Fold],
    weights: np.ndarray,
    row_weights: np.ndarray | None = None,
    credit: Callable[[np.ndarray, np.ndarray], np.ndarray] = np.equal,
) -> np.ndarray:
    """The held-out accuracy (or other `credit`), weighted by class, of each setting that `predict` tries.

    A fold that trains on one class cannot tell settings apart and is passed over. With no other, all score 0.
    """
    row_weights = weights[codes] * (1 if row_weights is None else row_weights)
    right, tested = np.zeros(1), 0.0
    for train, test in folds:
        if np.ptp(codes[train]):
            right = right + credit(np.array(list(predict(train, test))), codes[test]) @ row_weights[test]
            tested += row_weights[test].sum()
    return right / (tested or 1)


def score_penalties(
    gram: np.ndarray,
    tuning: TuningSet,
    penalties: Sequence[float],
    weights: np.ndarray,
    patient: bool = True,
    *,
    loss: Loss = "hinge",
    brier: bool = False,
) -> np.ndarray:
    """The held-out accuracy of each C. One Gram matrix serves every C and every fold.

    With `brier` it is one less the Brier score, which is less noisy, and needs the squared loss.
    """
    _, codes, folds, row_weights = tuning

    def predict(train: np.ndarray, test: np.ndarray) -> Iterator[np.ndarray]:
        among_train, test_by_train = gram[np.ix_(train, train)], gram[np.ix_(test, train)]
        own = None if row_weights is None else row_weights[train]
        for C in penalties:
            svm = fit_svm(among_train, codes[train], C, weights, patient, loss=loss, row_weights=own)
            scores = svm_scores(svm, test_by_train, len(weights))
            yield scores if brier else scores.argmax(axis=1)

    def one_less_brier(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
        errors = np.clip((1 + scores) / 2, 0, 1) - np.eye(len(weights))[truth]
        return 1 - (errors**2).sum(axis=-1) / 2

    credit = one_less_brier if brier else np.equal
    return cross_validate(predict, codes, folds, weights, row_weights, credit) + np.zeros(len(penalties))


def best_trial(scores: np.ndarray) -> tuple[int, int]:
    """Where a grid's best score is. Of equal ones the middle is safest: the ends border on worse."""
    tied = np.argwhere(scores >= scores.max() - 1e-12)
    row, column = tied[len(tied) // 2]
    return int(row), int(column)
