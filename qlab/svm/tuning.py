"""The one search for a kernel's width and the SVM's C, by cross-validation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qlab._base.workers import run_in_threads
from qlab.quantum.projected import ProjectedKernel
from qlab.svm.folds import Fold
from qlab.svm.solvers import Loss, fit_trial, submatrix

Gram = Callable[[np.ndarray], np.ndarray]

PENALTIES = {"hinge": (1.0, 10.0, 100.0), "squared_hinge": (1.0, 3.0, 10.0), "squared": (5.0, 15.0, 50.0)}
# Multiples of the natural bandwidth: from a nearly linear kernel to one that sees only close neighbours.
# The squared losses are stable, and gain more from fine steps than from a wide range.
WIDTH_STEPS = {
    "hinge": (0.5, 1.0, 1.8, 3.0, 5.0, 8.0),
    "squared_hinge": (1.0, 1.5, 2.0, 2.5, 3.0, 3.6),
    "squared": (0.9, 1.2, 1.6, 2.0, 2.5, 3.2),
}
NATURAL_SIMILARITY = 0.7
PROBE_ROWS = 48
SECONDS_PER_TRIAL_ENTRY = 1e-8


def natural_bandwidth(gram: Gram, X: np.ndarray) -> float:
    """The least scale of X at which a typical pair of rows has a similarity of 0.7.

    Maps differ tenfold in how fast they separate rows, so a fixed grid would suit some and starve others.
    """
    if isinstance(gram, ProjectedKernel) and gram.gamma == "scale":  # which would undo every change of scale
        gram = gram.replace(gamma=1.0)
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


def bandwidth_grid(gram: Gram, X: np.ndarray, loss: Loss = "hinge", count: int = 6) -> list[float]:
    """`count` rising bandwidths around the natural one. Fewer than six leave out the ends of the range."""
    steps = np.log(WIDTH_STEPS[loss])
    inset = max(len(steps) / count - 1, 0) / 2
    places = np.linspace(inset, len(steps) - 1 - inset, count)
    bandwidths = natural_bandwidth(gram, X) * np.exp(np.interp(places, range(len(steps)), steps))
    return [float(f"{bandwidth:.3g}") for bandwidth in bandwidths]


class TuningSet(NamedTuple):
    """Rows to tune on. Whatever made the `angles` must not have seen the labels that `folds` test."""

    angles: np.ndarray
    codes: np.ndarray
    folds: list[Fold]
    weights: np.ndarray  # of each row, both in training and in the score


class Search(NamedTuple):
    """What `search` found. `scores` has a row for each kernel and a column for each C."""

    scores: np.ndarray
    kernel: int  # the best one's place among those given
    C: float
    accuracy: float  # of the best trial, which can be held against another kind of model's


def search(
    kernels: Sequence[Gram],
    sample: TuningSet,
    loss: Loss = "hinge",
    penalties: Sequence[float] | None = None,
    trials: int | None = None,
) -> Search:
    """Try each kernel with each C on the folds of `sample`. One Gram matrix serves every C and fold.

    The score is the accuracy. With a squared loss it is 1 − the Brier score, which is less noisy.
    If `trials` is less than the size of the grid, its first settings are not counted.
    """
    penalties = penalties or PENALTIES[loss]
    accuracies, scores = np.zeros((2, len(kernels), len(penalties)))

    def try_kernel(row: int) -> None:
        gram = kernels[row](sample.angles)

        def class_scores(train: np.ndarray, test: np.ndarray) -> Iterator[np.ndarray]:
            among_train, entries = submatrix(gram, train, train), submatrix(gram, test, train)
            for C in penalties:
                svm = fit_trial(among_train, sample.codes[train], C * sample.weights[train], loss)
                yield svm.class_scores(svm.outputs(entries[:, svm.support]), sample.codes.max() + 1)

        accuracies[row], brier = np.resize(cross_validate(class_scores, sample, _credit), (2, len(penalties)))
        scores[row] = accuracies[row] if loss == "hinge" else brier

    seconds = SECONDS_PER_TRIAL_ENTRY * scores.size * len(sample.codes) ** 2
    run_in_threads(try_kernel, range(len(kernels)), seconds, "Tuning")
    if trials:
        scores.flat[:-trials] = -1
    row, column = best_trial(scores)
    return Search(scores, row, penalties[column], accuracies[row, column])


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


def _credit(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """For each setting and row: whether the prediction is right, and 1 − its Brier score."""
    errors = np.clip((1 + scores) / 2, 0, 1) - np.eye(scores.shape[-1])[truth]
    return np.stack([scores.argmax(axis=-1) == truth, 1 - np.vecdot(errors, errors) / 2])


def best_trial(scores: np.ndarray) -> tuple[int, int]:
    """Where a grid's best score is. Of tied settings, the middle one is farthest from the worse ones."""
    tied = np.argwhere(scores >= scores.max() - 1e-12)
    row, column = tied[len(tied) // 2]
    return int(row), int(column)
