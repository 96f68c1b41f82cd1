"""Train an SVM on a Gram matrix, and choose the kernel's width and C by cross-validation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
from scipy.linalg import cho_solve, solve_triangular
from sklearn.svm import _libsvm

from qlab._base.workers import blocks, check_stop, run_in_threads
from qlab.svm.folds import Fold

Loss = Literal["hinge", "squared"]
Gram = Callable[[np.ndarray], np.ndarray]

PENALTIES = {"hinge": (1.0, 10.0, 100.0), "squared": (5.0, 15.0, 50.0)}
# Multiples of the natural bandwidth: from a nearly linear kernel to one that sees only close neighbours.
# Least squares is stable, and gains more from fine steps than from a wide range.
WIDTH_STEPS = {"hinge": (0.5, 1.0, 1.8, 3.0, 5.0, 8.0), "squared": (0.9, 1.2, 1.6, 2.0, 2.5, 3.2)}
NATURAL_SIMILARITY = 0.7
PROBE_ROWS = 48
NEVER = -1e30  # the score of a class that was not trained on
STEPS_PER_ROW = 300  # uncapped, libsvm can take minutes over a setting that is hopeless anyway
CHOLESKY_ROWS = 512
SECONDS_PER_TRIAL_ENTRY = 3e-8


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
        trained, scores = len(self.classes), np.full((len(outputs), count), NEVER)
        if trained == 2:
            outputs = np.hstack([-outputs, outputs])
        elif self.pairwise:  # a class's wins, with its margins to break ties, as in `SVC`
            first, second = (np.eye(trained)[side] for side in np.triu_indices(trained, 1))
            margin = outputs @ (first - second)
            outputs = (outputs >= 0) @ first + (outputs < 0) @ second + margin / (3 * (np.abs(margin) + 1))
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

    If `capped`, libsvm stops after `STEPS_PER_ROW` iterations a row, converged or not.
    """
    check_stop()
    if loss == "squared":
        classes, targets = class_targets(codes)
        mean = np.average(targets, axis=0, weights=penalties)
        weights = cho_solve((cholesky(gram, 1 / penalties).T, False), targets - mean, check_finite=False)
        return Solution(np.arange(len(codes)), weights, mean, classes)
    # This is the solver of `SVC`, whose checks take five times as long as a fit of 150 rows does.
    _libsvm.set_verbosity_wrap(0)
    support, _, sizes, packed, intercept, *_ = _libsvm.fit(
        np.ascontiguousarray(gram, float),
        codes.astype(float),
        kernel="precomputed",
        sample_weight=penalties.astype(float),
        max_iter=STEPS_PER_ROW * len(codes) if capped else -1,
    )
    # libsvm packs the weights of all pairs of classes into one array, laid out as `SVC.dual_coef_`.
    owner = np.repeat(np.arange(len(sizes)), sizes)
    pairs = combinations(range(len(sizes)), 2)
    weights = np.column_stack([packed[j - 1] * (owner == i) + packed[i] * (owner == j) for i, j in pairs])
    sign = -1 if len(sizes) == 2 else 1  # libsvm's outputs speak for the first class of a pair
    return Solution(support, sign * weights, sign * intercept, np.unique(codes), pairwise=True)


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


def natural_bandwidth(gram: Gram, X: np.ndarray) -> float:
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


def bandwidth_grid(gram: Gram, X: np.ndarray, loss: Loss = "hinge") -> list[float]:
    """Six rising bandwidths around the natural one."""
    natural = natural_bandwidth(gram, X)
    return [float(f"{natural * step:.3g}") for step in WIDTH_STEPS[loss]]


class TuningSet(NamedTuple):
    """Rows to tune on. Whatever made the `angles` must not have seen the labels that `folds` test."""

    angles: np.ndarray
    codes: np.ndarray
    folds: list[Fold]
    weights: np.ndarray  # of each row, both in training and in the score


def cross_validate(
    predict: Callable[[np.ndarray, np.ndarray], Iterable[np.ndarray]],
    sample: TuningSet,
    credit: Callable[[np.ndarray, np.ndarray], np.ndarray] = np.equal,
) -> np.ndarray:
    """The held-out accuracy (or other `credit`) of each setting that `predict(train, test)` tries.

    A fold that trains on one class cannot tell settings apart and is passed over. With no other, all score 0.
    """
    _, codes, folds, weights = sample
    right, tested = np.zeros(1), 0.0
    for train, test in folds:
        if np.ptp(codes[train]):
            right = right + credit(np.array(list(predict(train, test))), codes[test]) @ weights[test]
            tested += weights[test].sum()
    return right / (tested or 1)


def score_grid(
    kernels: Sequence[Gram],
    sample: TuningSet,
    penalties: Sequence[float],
    loss: Loss = "hinge",
    *,
    capped: bool = False,
    brier: bool = False,
) -> np.ndarray:
    """The held-out accuracy of each kernel (rows) with each C. One Gram matrix serves every C and fold.

    With `brier` it is one less the Brier score, which is less noisy, and needs the squared loss.
    """
    angles, codes, _, weights = sample
    scores = np.zeros((len(kernels), len(penalties)))

    def score(row: int) -> None:
        gram = kernels[row](angles)

        def predict(train: np.ndarray, test: np.ndarray) -> Iterator[np.ndarray]:
            among_train, test_by_train = gram[np.ix_(train, train)], gram[np.ix_(test, train)]
            for C in penalties:
                svm = fit_svm(among_train, codes[train], C * weights[train], loss, capped)
                found = svm.class_scores(svm.outputs(test_by_train[:, svm.support]), codes.max() + 1)
                yield found if brier else found.argmax(axis=1)

        scores[row] = cross_validate(predict, sample, _one_less_brier if brier else np.equal)

    seconds = SECONDS_PER_TRIAL_ENTRY * scores.size * len(codes) ** 2
    run_in_threads(score, range(len(kernels)), seconds, "Tuning")
    return scores


def _one_less_brier(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    errors = np.clip((1 + scores) / 2, 0, 1) - np.eye(scores.shape[-1])[truth]
    return 1 - (errors**2).sum(axis=-1) / 2


def best_trial(scores: np.ndarray) -> tuple[int, int]:
    """Where a grid's best score is. Of tied settings, the middle one is farthest from the worse ones."""
    tied = np.argwhere(scores >= scores.max() - 1e-12)
    row, column = tied[len(tied) // 2]
    return int(row), int(column)
