"""Choose a kernel's width and the SVM's C by cross-validation on one Gram matrix a width."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from sklearn import config_context
from sklearn.svm import SVC

from qlab.svm.labels import Fold

C_GRID = (1.0, 10.0, 100.0)
INNER_FOLDS = 3
# Multiples of the natural bandwidth: from a nearly linear kernel to one that sees only close neighbours.
WIDTH_STEPS = (0.5, 1.0, 1.8, 3.0, 5.0)
NATURAL_SIMILARITY = 0.7
PROBE_ROWS = 48

ClassWeight = Mapping[int, float] | None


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
    """Five bandwidths around the natural one, and 1, which leaves the angles as they are."""
    natural = natural_bandwidth(gram, X)
    around = [float(f"{natural * step:.2g}") for step in WIDTH_STEPS]
    return sorted([*around, 1.0 if 1.0 not in around else 1.3])


def fit_svm(gram: np.ndarray, codes: np.ndarray, C: float, class_weight: ClassWeight = None) -> SVC:
    # The matrix is ours, and checking it again would cost as much as a small fit.
    with config_context(assume_finite=True, skip_parameter_validation=True):
        return SVC(kernel="precomputed", C=C, class_weight=class_weight, break_ties=True).fit(gram, codes)


def cross_validate(
    gram: np.ndarray,
    codes: np.ndarray,
    folds: Sequence[Fold],
    penalties: Sequence[float],
    class_weight: ClassWeight = None,
) -> np.ndarray:
    """The held-out accuracy for each C in `penalties`, weighted by `class_weight`."""
    weights = np.ones(len(codes)) if class_weight is None else np.array([class_weight[c] for c in codes])
    right = np.zeros(len(penalties))
    for train, test in folds:
        present = np.unique(codes[train]).tolist()
        if len(present) < 2:
            right += weights[test] @ (codes[test] == present[0])
            continue
        among_train, test_by_train = gram[np.ix_(train, train)], gram[np.ix_(test, train)]
        fold_weight = None if class_weight is None else {code: class_weight[code] for code in present}
        for index, C in enumerate(penalties):
            svm = fit_svm(among_train, codes[train], C, fold_weight)
            with config_context(assume_finite=True):
                right[index] += weights[test] @ (svm.predict(test_by_train) == codes[test])
    return right / sum(weights[test].sum() for _, test in folds)


def best_trial(scores: np.ndarray) -> tuple[int, int]:
    """Where a grid's best score is. Of equal ones the middle is safest: the ends border on worse."""
    tied = np.argwhere(scores >= scores.max() - 1e-12)
    row, column = tied[len(tied) // 2]
    return int(row), int(column)
