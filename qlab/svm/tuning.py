"""Choose a kernel's width and the SVM's C by cross-validation on one Gram matrix a width."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from sklearn import config_context
from sklearn.svm import SVC

from qlab.svm.expansion import class_scores, pair_weights
from qlab.svm.folds import Fold

C_GRID = (1.0, 10.0, 100.0)
INNER_FOLDS = 3
TUNING_ROWS = 2000
# Multiples of the natural bandwidth: from a nearly linear kernel to one that sees only close neighbours.
WIDTH_STEPS = (0.5, 1.0, 1.8, 3.0, 5.0, 8.0)
NATURAL_SIMILARITY = 0.7
PROBE_ROWS = 48
NEVER = -1e30
STEPS_PER_ROW = 300  # libsvm can take minutes over a setting that is hopeless anyway


class TuningSet(NamedTuple):
    """Rows to tune on. Whatever made the `angles` must not have seen the labels that `folds` test."""

    angles: np.ndarray
    codes: np.ndarray
    folds: list[Fold]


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


def bandwidth_grid(gram: Callable[[np.ndarray], np.ndarray], X: np.ndarray) -> list[float]:
    """Six rising bandwidths around the natural one."""
    natural = natural_bandwidth(gram, X)
    return [float(f"{natural * step:.3g}") for step in WIDTH_STEPS]


def fit_svm(gram: np.ndarray, codes: np.ndarray, C: float, weights: np.ndarray, patient: bool = True) -> SVC:
    """`weights` has one entry a class code."""
    class_weight = None if (weights == 1).all() else {code: weights[code] for code in np.unique(codes)}
    steps = -1 if patient else STEPS_PER_ROW * len(codes)
    # The matrix is ours, and checking it again would cost as much as a small fit.
    with config_context(assume_finite=True, skip_parameter_validation=True):
        return SVC(kernel="precomputed", C=C, class_weight=class_weight, max_iter=steps).fit(gram, codes)


def svm_scores(svm: SVC, test_by_train: np.ndarray, classes: int) -> np.ndarray:
    """One column a class code, the largest being the prediction. A class not trained on never wins."""
    pairs = test_by_train[:, svm.support_] @ pair_weights(svm) + svm.intercept_
    scores = np.full((len(pairs), classes), NEVER)
    scores[:, svm.classes_] = class_scores(pairs, len(svm.classes_))
    return scores


def cross_validate(
    predict: Callable[[np.ndarray, np.ndarray], Iterable[np.ndarray]],
    codes: np.ndarray,
    folds: Sequence[Fold],
    weights: np.ndarray,
) -> np.ndarray:
    """The held-out accuracy, weighted by class, of each setting that `predict(train, test)` tries.

    A fold that trains on one class cannot tell settings apart and is passed over. With no other, all score 0.
    """
    right, tested = np.zeros(1), 0.0
    for train, test in folds:
        if np.ptp(codes[train]):
            right = right + (np.array(list(predict(train, test))) == codes[test]) @ weights[codes[test]]
            tested += weights[codes[test]].sum()
    return right / (tested or 1)


def score_penalties(
    gram: np.ndarray, tuning: TuningSet, penalties: Sequence[float], weights: np.ndarray, patient: bool = True
) -> np.ndarray:
    """The held-out accuracy of each C. One Gram matrix serves every C and every fold."""

    def predict(train: np.ndarray, test: np.ndarray) -> Iterator[np.ndarray]:
        among_train, test_by_train = gram[np.ix_(train, train)], gram[np.ix_(test, train)]
        for C in penalties:
            svm = fit_svm(among_train, tuning.codes[train], C, weights, patient)
            yield svm_scores(svm, test_by_train, len(weights)).argmax(axis=1)

    return cross_validate(predict, tuning.codes, tuning.folds, weights) + np.zeros(len(penalties))


def best_trial(scores: np.ndarray) -> tuple[int, int]:
    """Where a grid's best score is. Of equal ones the middle is safest: the ends border on worse."""
    tied = np.argwhere(scores >= scores.max() - 1e-12)
    row, column = tied[len(tied) // 2]
    return int(row), int(column)
