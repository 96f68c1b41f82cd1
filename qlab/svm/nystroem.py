"""An SVM from N·m kernel entries instead of N²: every row is compared with m landmarks only.

Nyström's method (Williams and Seeger 2001) turns those entries into m features whose inner products
approximate the kernel. scikit-learn's `Nystroem` inverts every eigenvalue of the landmark matrix, which
magnifies the noise of shots and devices, and its `LinearSVC` copies the features at four times their size.
So both steps are done here, and the tests hold them to scikit-learn's on exact matrices.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from qlab._base.checks import require_count, require_memory, require_number
from qlab._base.progress import progress
from qlab._base.workers import blocks, check_stop
from qlab.svm.folds import encode_labels
from qlab.svm.solvers import Loss, Solution, class_targets, winners

BLOCK_ROWS = 4096
CLUSTERED_ROWS = 20_000
NEWTON_STEPS = 200


def choose_landmarks(X: ArrayLike, count: int, seed: int | None = 0) -> np.ndarray:
    """The positions of distinct rows that cover a table evenly. Choosing them needs no kernel entry.

    Parameters
    ----------
    X : array-like
        Rows of angles.
    count : int
        The most rows to choose.
    seed : int, optional
        For k-means++, which chooses them.

    Examples
    --------
    >>> choose_landmarks([[0.0], [0.0], [1.0]], 5).size
    2
    """
    from sklearn.cluster import kmeans_plusplus

    require_count("The number of landmarks", count)
    points = check_array(X, input_name="X")
    rows = np.random.default_rng(seed).permutation(len(points))[: max(CLUSTERED_ROWS, count)]
    rows = rows[np.unique(points[rows], axis=0, return_index=True)[1]]
    if len(rows) > count:
        rows = rows[kmeans_plusplus(points[rows], count, random_state=seed)[1]]
    return np.unique(rows)


def whitening(among_landmarks: np.ndarray) -> np.ndarray:
    """W such that (rows × landmarks) @ W are the Nyström features.

    A kernel has no negative eigenvalue, so the most negative one measures the noise in the matrix, and
    directions weaker than that are dropped.
    """
    values, vectors = np.linalg.eigh((among_landmarks + among_landmarks.T) / 2)
    kept = values > max(-values[0], 1e-10 * values[-1])
    if not kept.any():
        raise ValueError("The landmark matrix is all noise: no eigenvalue outweighs its most negative one.")
    return vectors[:, kept] / np.sqrt(values[kept])


def fit_on_landmarks(
    entries: Iterable[np.ndarray],
    among_landmarks: np.ndarray,
    codes: np.ndarray,
    penalties: np.ndarray,
    loss: Loss = "hinge",
) -> Solution:
    """Like `fit_svm`, from the rows × landmarks matrix, whose `entries` come in consecutive blocks of rows.

    Of more than two classes, each is set against the rest.
    """
    classes, targets = class_targets(codes)
    whiten = whitening(among_landmarks)
    shape = len(codes), whiten.shape[1] + 1
    require_memory(4 * shape[0] * shape[1], f"Features of {shape[0]:,} rows on {len(whiten):,} landmarks")
    features, start = np.ones(shape, np.float32), 0  # the last column stays 1, for the intercept
    for block in entries:
        check_stop()
        features[start : start + len(block), :-1] = block @ whiten
        start += len(block)
    if loss == "squared":
        mean = np.average(targets, axis=0, weights=penalties)
        solution = np.vstack([_ridge(features[:, :-1], targets - mean, penalties), mean])
    else:
        solution = np.column_stack([_linear_svm(features, signs, penalties) for signs in targets.T])
    return Solution(np.arange(len(whiten)), whiten @ solution[:-1], solution[-1], classes)


def _ridge(features: np.ndarray, targets: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Ridge regression, with its normal equations summed over blocks, as `Ridge` would copy the features."""
    normal, right_side = np.eye(features.shape[1]), np.zeros((features.shape[1], targets.shape[1]))
    for rows in blocks(len(features), BLOCK_ROWS):
        check_stop()
        weighted = features[rows].T * penalties[rows]
        normal += weighted @ features[rows]
        right_side += weighted @ targets[rows]
    return solve(normal, right_side, assume_a="pos")


def _linear_svm(features: np.ndarray, signs: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Minimise |w|²/2 + Σ C·max(0, 1 − margin)² by Newton's method (Keerthi and DeCoste 2005).

    The normal equations change only by the rows that enter or leave the margin, so all the steps together
    cost about as much as two passes over the features.
    """

    def loss(weights: np.ndarray, margins: np.ndarray) -> float:
        return weights @ weights / 2 + penalties @ np.maximum(1 - margins, 0) ** 2

    hessian = np.eye(features.shape[1])
    right_side, weights = np.zeros(len(hessian)), np.zeros(len(hessian))
    margins, counted = np.zeros(len(signs)), np.zeros(len(signs), bool)
    for _ in progress(iter(range(NEWTON_STEPS)), "Solving"):
        check_stop()
        active = margins < 1
        for change, rows in (1, np.flatnonzero(active & ~counted)), (-1, np.flatnonzero(counted & ~active)):
            for span in blocks(len(rows), BLOCK_ROWS):
                block = rows[span]
                root = np.sqrt(2 * penalties[block])
                scaled = features[block] * root[:, None]
                hessian += change * (scaled.T @ scaled)
                right_side += change * (root * signs[block]) @ scaled
        counted = active
        step = solve(hessian, right_side, assume_a="pos", check_finite=False) - weights
        shift = signs * (features @ step.astype(np.float32))
        before = loss(weights, margins)
        lengths = 0.7 ** np.arange(20)
        losses = [loss(weights + length * step, margins + length * shift) for length in lengths]
        length = lengths[np.argmin(losses)]
        weights, margins = weights + length * step, margins + length * shift
        if min(losses) > before * (1 - 1e-7):
            break
    return weights


@dataclass(eq=False, repr=False)
class LandmarkSVC(ClassifierMixin, BaseEstimator):
    """The Nyström SVM on precomputed matrices, exact or noisy, such as those of a hardware run.

    Parameters
    ----------
    C : float
        The penalty on errors, as in `LinearSVC`.

    Examples
    --------
    >>> entries = [[1.0, 0.1], [0.9, 0.2], [0.1, 1.0]]  # the first and the last row are the landmarks
    >>> model = LandmarkSVC().fit(entries, ["a", "a", "b"], among_landmarks=[[1.0, 0.1], [0.1, 1.0]])
    >>> model.predict([[0.1, 0.9]]).tolist()
    ['b']
    """

    C: float = 1.0

    def fit(self, rows_by_landmarks: ArrayLike, y: ArrayLike, among_landmarks: ArrayLike) -> Self:
        """Train on every row's entries with the landmarks.

        Parameters
        ----------
        rows_by_landmarks : array-like
            The kernel between the training rows and the landmarks.
        y : array-like
            The class of each row.
        among_landmarks : array-like
            The kernel among the landmarks.
        """
        square = check_array(among_landmarks, input_name="among_landmarks")
        if square.shape[0] != square.shape[1]:
            raise ValueError(f"The landmarks × landmarks matrix must be square; its shape is {square.shape}.")
        entries = _check_entries(rows_by_landmarks, len(square))
        self.classes_, codes = encode_labels(y, len(entries))
        penalties = np.full(len(codes), require_number("C", self.C))
        parts = (entries[rows] for rows in blocks(len(entries), BLOCK_ROWS))
        self.solution_ = fit_on_landmarks(parts, square, codes, penalties)
        return self

    def decision_function(self, rows_by_landmarks: ArrayLike) -> np.ndarray:
        """With two classes, a number that is above 0 for `classes_[1]`. With more, a column for each class.

        Parameters
        ----------
        rows_by_landmarks : array-like
            The kernel between new rows and the landmarks.
        """
        check_is_fitted(self, "solution_")
        outputs = self.solution_.outputs(_check_entries(rows_by_landmarks, len(self.solution_.support)))
        return self.solution_.decisions(outputs, len(self.classes_))

    def predict(self, rows_by_landmarks: ArrayLike) -> np.ndarray:
        """The class of each row.

        Parameters
        ----------
        rows_by_landmarks : array-like
            The kernel between new rows and the landmarks.
        """
        codes = winners(self.decision_function(rows_by_landmarks))
        return self.classes_[codes]


def _check_entries(matrix: ArrayLike, landmarks: int) -> np.ndarray:
    entries = check_array(matrix, input_name="rows_by_landmarks")
    if entries.shape[1] != landmarks:
        raise ValueError(f"The matrix has {entries.shape[1]} columns, but there are {landmarks} landmarks.")
    return entries
