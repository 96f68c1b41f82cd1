"""A trained SVM as a weighted sum of fidelities, evaluated in blocks."""

from itertools import combinations

import numpy as np
from sklearn.svm import SVC

from qlab._base.progress import progress
from qlab.quantum.gram import row_blocks
from qlab.quantum.kernel import FidelityKernel

FEW_ROWS = 8


class Expansion:
    """scores(x) = Σ weights[i] · k(anchor i, x) + intercept, one column an output."""

    def __init__(
        self, kernel: FidelityKernel, anchors: np.ndarray, weights: np.ndarray, intercept: np.ndarray
    ) -> None:
        self.kernel, self.intercept = kernel, intercept
        self.width = max(anchors.shape)
        # Without shots the sum is the expectation of one observable, Σ w |a⟩⟨a|, however many the anchors.
        self.collapsed = kernel.shots is None and anchors.shape[1] * weights.shape[1] < len(anchors)
        if self.collapsed:
            self.observables = np.stack([(anchors.conj().T * column) @ anchors for column in weights.T])
            self.width = anchors.shape[1] * (weights.shape[1] + 1) * 16  # small blocks stay in the cache
        else:
            self.anchors, self.weights = anchors, weights

    def scores(self, angles: np.ndarray) -> np.ndarray:
        blocks = row_blocks(len(angles), self.width)
        if len(blocks) == 1:
            return self._block(angles)
        return np.vstack([self._block(angles[rows]) for rows in progress(blocks, "Predicting")])

    def _block(self, angles: np.ndarray) -> np.ndarray:
        states = self.kernel.states(angles)
        if not self.collapsed:
            return self.kernel.from_states(states, self.anchors) @ self.weights + self.intercept
        if len(states) < FEW_ROWS:  # a matrix product would wake BLAS threads, which can take milliseconds
            images = np.vecdot(self.observables[:, None], states[:, None])
        else:
            images = states @ self.observables
        return np.vecdot(images.view(float), states.view(float)).T + self.intercept


def pair_weights(svm: SVC) -> np.ndarray:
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


def class_scores(pair_scores: np.ndarray, classes: int) -> np.ndarray:
    """Each class's wins against the others, with its summed margin to break ties, as in `SVC`."""
    if classes == 2:
        return np.hstack([-pair_scores, pair_scores])
    first, second = (np.eye(classes)[side] for side in np.triu_indices(classes, 1))
    margin = pair_scores @ (first - second)
    return (pair_scores >= 0) @ first + (pair_scores < 0) @ second + margin / (3 * (np.abs(margin) + 1))
