"""A support vector classifier on a quantum fidelity kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from qlab._base.checks import require_memory
from qlab._base.progress import progress
from qlab._base.workers import run_in_threads
from qlab.quantum.gram import fidelity_matrix, row_blocks
from qlab.quantum.kernel import FidelityKernel
from qlab.quantum.maps import feature_map
from qlab.quantum.states import check_angles, state_bytes
from qlab.svm import tuning
from qlab.svm.expansion import Expansion, class_scores, pair_weights
from qlab.svm.folds import stratified_folds, stratified_sample
from qlab.svm.labels import ClassWeight, class_weights, encode_labels
from qlab.svm.nystroem import choose_landmarks, fit_on_landmarks, whitening, winners

SECONDS_PER_TRIAL_ENTRY = 3e-8

Grid = float | Sequence[float] | Literal["auto"]


class QSVM(ClassifierMixin, BaseEstimator):
    """An SVM whose columns are a circuit's angles. For raw columns, use `make_classifier`.

    feature_map: "zz", "pauli", "zzphi" or "z" on one qubit a column, or any parameterised circuit.
    bandwidth, C: a number, a list to choose from, or "auto". The choice is made by three-fold
        cross-validation on at most 2,000 training rows. The malware paper fixes both at 1.
    shots: None for exact fidelities.
    landmarks: None for the full kernel, or m for Nyström's approximation from N·m entries.
    class_weight: as in `SVC`, or "auto" to lift rare classes. It also weights the accuracy that is tuned.

    After `fit`: `bandwidth_`, `C_`, `class_weight_`, `kernel_`, `trials_` (the accuracy of each setting
    tried) and `support_` (the training rows that a prediction is compared with).
    """

    def __init__(
        self,
        feature_map: str | QuantumCircuit = "zz",
        *,
        reps: int = 2,
        entanglement: str = "full",
        bandwidth: Grid = "auto",
        C: Grid = "auto",
        shots: int | None = None,
        landmarks: int | None = None,
        class_weight: ClassWeight = None,
        seed: int | None = 0,
    ) -> None:
        self.feature_map = feature_map
        self.reps = reps
        self.entanglement = entanglement
        self.bandwidth = bandwidth
        self.C = C
        self.shots = shots
        self.landmarks = landmarks
        self.class_weight = class_weight
        self.seed = seed

    def fit(
        self, X: ArrayLike, y: ArrayLike, tuning_set: Callable[[], tuning.TuningSet] | None = None
    ) -> Self:
        """`tuning_set` makes other rows to tune on, for angles that were themselves learnt from `y`."""
        angles = validate_data(self, X, dtype=float)
        classes, codes = encode_labels(y, len(angles))
        kernel = FidelityKernel(self._circuit(*angles.shape), shots=self.shots, seed=self.seed)
        check_angles(angles, kernel.num_features)
        weights = class_weights(self.class_weight, classes, codes)
        marks = None if self.landmarks is None else choose_landmarks(angles, self.landmarks, self.seed)

        self._tune(kernel, angles, weights, tuning_set or partial(self._own_tuning_set, angles, codes))
        self.kernel_, kernel.bandwidth = kernel, self.bandwidth_
        if marks is None:
            states = kernel.states(angles)
            svm = tuning.fit_svm(kernel.from_states(states), codes, self.C_, weights)
            self.support_ = svm.support_
            self.expansion_ = Expansion(kernel, states[svm.support_], pair_weights(svm), svm.intercept_)
        else:
            anchors = kernel.states(angles[marks])
            slices = progress(row_blocks(len(angles), max(anchors.shape)), "Comparing with landmarks")
            blocks = (kernel.from_states(kernel.states(angles[rows]), anchors) for rows in slices)
            solution = fit_on_landmarks(blocks, kernel.from_states(anchors), codes, self.C_ * weights[codes])
            self.support_ = marks
            self.expansion_ = Expansion(kernel, anchors, *solution)
        self.class_weight_ = dict(zip(classes.tolist(), weights.tolist(), strict=True))
        self.classes_, self._one_score_a_pair = classes, marks is None
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Positive for `classes_[1]` with two classes; one column a class with more."""
        angles = self._angles(X)
        scores = self.expansion_.scores(angles)
        if len(self.classes_) == 2:
            return scores[:, 0]
        return class_scores(scores, len(self.classes_)) if self._one_score_a_pair else scores

    def predict(self, X: ArrayLike) -> np.ndarray:
        codes = winners(self.decision_function(X))
        return self.classes_[codes]

    def _angles(self, X: Any) -> np.ndarray:
        # scikit-learn's checks take longer than one row's prediction; the kernel checks plain arrays itself.
        if (
            type(X) is np.ndarray
            and X.size
            and X.dtype == float
            and hasattr(self, "expansion_")
            and X.shape[1:] == (self.n_features_in_,)
            and not hasattr(self, "feature_names_in_")
        ):
            return X
        check_is_fitted(self, "expansion_")
        return validate_data(self, X, dtype=float, reset=False)

    def _circuit(self, rows: int, columns: int) -> QuantumCircuit:
        """The feature map, once it is known that training on it can fit in memory."""
        qubits = getattr(self.feature_map, "num_qubits", columns)
        held = rows if self.landmarks is None else min(rows, tuning.TUNING_ROWS + self.landmarks)
        try:
            require_memory(
                8 * held**2 + state_bytes(held, min(qubits, 64)), f"{rows:,} rows on {qubits} qubits"
            )
        except MemoryError as error:
            hint = "`landmarks=500` copes with many rows, and `make_classifier` with many columns."
            raise MemoryError(f"{error} {hint}") from None
        if isinstance(self.feature_map, str):
            return feature_map(self.feature_map, columns, self.reps, self.entanglement)
        return self.feature_map

    def _own_tuning_set(self, angles: np.ndarray, codes: np.ndarray) -> tuning.TuningSet:
        rows = stratified_sample(codes, tuning.TUNING_ROWS, self.seed)
        folds = stratified_folds(codes[rows], tuning.INNER_FOLDS, self.seed)
        return tuning.TuningSet(angles[rows], codes[rows], folds)

    def _tune(
        self,
        kernel: FidelityKernel,
        angles: np.ndarray,
        weights: np.ndarray,
        tuning_set: Callable[[], tuning.TuningSet],
    ) -> None:
        penalties = _candidates(self.C, "C") or tuning.C_GRID
        given = _candidates(self.bandwidth, "bandwidth")

        def grid(rows: np.ndarray) -> list[float]:
            return given or [*tuning.bandwidth_grid(lambda X: fidelity_matrix(kernel.states(X)), rows), 1.0]

        bandwidths = grid(angles)
        scores = np.full((len(bandwidths), len(penalties)), np.nan)
        row = column = 0
        if scores.size > 1:
            rows = tuning_set()
            marks = (
                None if self.landmarks is None else choose_landmarks(rows.angles, self.landmarks, self.seed)
            )
            # The tuning angles have a scale of their own, so what carries over is the place in the grid.
            tried = grid(rows.angles)

            def score(index: int) -> None:
                gram = _gram(kernel, tried[index] * rows.angles, marks)
                scores[index] = tuning.score_penalties(gram, rows, penalties, weights)

            # libsvm releases the GIL, but a small fit is mostly Python.
            seconds = SECONDS_PER_TRIAL_ENTRY * scores.size * len(rows.codes) ** 2 * (len(rows.codes) > 300)
            run_in_threads(score, range(len(tried)), seconds, "Tuning")
            row, column = tuning.best_trial(scores)
        self.bandwidth_, self.C_ = bandwidths[row], penalties[column]
        self._trials = scores, bandwidths, penalties

    @property
    def trials_(self) -> pd.DataFrame:
        scores, bandwidths, penalties = self._trials
        index, columns = pd.Index(bandwidths, name="bandwidth"), pd.Index(penalties, name="C")
        return pd.DataFrame(scores, index, columns).sort_index()


def _gram(kernel: FidelityKernel, angles: np.ndarray, marks: np.ndarray | None) -> np.ndarray:
    if marks is None:
        return kernel(angles)
    features = kernel(angles, angles[marks]) @ whitening(kernel(angles[marks]))
    return features @ features.T


def _candidates(grid: Grid, name: str) -> list[float]:
    """The values to try; none for "auto"."""
    if isinstance(grid, str) and grid == "auto":
        return []
    values = np.ravel(grid)
    if values.dtype.kind not in "iuf" or not len(values) or not ((values > 0) & (values < np.inf)).all():
        raise ValueError(f'{name} must be a positive number, a list of them or "auto"; got {grid!r}.')
    return values.astype(float).tolist()
