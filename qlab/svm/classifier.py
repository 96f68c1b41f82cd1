"""A classifier from raw columns: the table encoder, then a QSVM that tunes itself."""

from functools import partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_scalar
from sklearn.utils.validation import check_is_fitted

from qlab.quantum.maps import feature_map
from qlab.svm.columns import as_frame
from qlab.svm.encoding import TableEncoder
from qlab.svm.folds import never_tested, stratified_folds, stratified_sample
from qlab.svm.labels import ClassWeight, encode_labels
from qlab.svm.packed import packed_map
from qlab.svm.qsvm import QSVM, Grid
from qlab.svm.tuning import INNER_FOLDS, TUNING_ROWS, TuningSet

FULL_KERNEL_ROWS = 10_000
AUTO_LANDMARKS = 1000


class QuantumClassifier(ClassifierMixin, BaseEstimator):
    """Takes numbers, text, dates and empty cells, and any labels. After `fit`, see `encoder_` and `svm_`.

    `feature_map` is "packed" (n(n + 1)/2 angles on n qubits), one of the paper's maps (n angles) or a
    circuit. `landmarks="auto"` uses the full kernel up to 10,000 rows and 1,000 landmarks above that. The
    other settings are those of `QSVM`.
    """

    def __init__(
        self,
        qubits: int = 7,
        *,
        feature_map: str | QuantumCircuit = "packed",
        bandwidth: Grid = "auto",
        C: Grid = "auto",
        shots: int | None = None,
        landmarks: int | Literal["auto"] | None = "auto",
        class_weight: ClassWeight = "auto",
        seed: int | None = 0,
    ) -> None:
        self.qubits = qubits
        self.feature_map = feature_map
        self.bandwidth = bandwidth
        self.C = C
        self.shots = shots
        self.landmarks = landmarks
        self.class_weight = class_weight
        self.seed = seed

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def fit(self, X: Any, y: ArrayLike) -> Self:
        check_scalar(self.qubits, "qubits", (int, np.integer), min_val=1)
        circuit = self.feature_map
        if isinstance(circuit, str):
            circuit = packed_map(self.qubits) if circuit == "packed" else feature_map(circuit, self.qubits)
        encoder = TableEncoder(circuit.num_parameters, mix=True, seed=self.seed)
        angles = encoder.fit_transform(X, y)
        landmarks = self.landmarks
        if landmarks == "auto":
            landmarks = AUTO_LANDMARKS if len(angles) > FULL_KERNEL_ROWS else None
        self.svm_ = QSVM(
            circuit,
            bandwidth=self.bandwidth,
            C=self.C,
            shots=self.shots,
            landmarks=landmarks,
            class_weight=self.class_weight,
            seed=self.seed,
        ).fit(angles, y, partial(self._tuning_set, X, y, circuit.num_parameters))
        self.encoder_, self.classes_, self.n_features_in_ = (
            encoder,
            self.svm_.classes_,
            encoder.n_features_in_,
        )
        return self

    def _tuning_set(self, X: Any, y: ArrayLike, components: int) -> TuningSet:
        """Angles from a second encoder, which learns only from rows that no tuning fold tests."""
        frame = as_frame(X)
        codes = encode_labels(y, len(frame))[1]
        rows = stratified_sample(codes, TUNING_ROWS, self.seed)
        folds = stratified_folds(codes[rows], INNER_FOLDS + 1, self.seed)[1:]
        encoder = TableEncoder(components, mix=True, seed=self.seed)
        angles = encoder.learn_from(frame.iloc[rows], codes[rows], never_tested(folds))
        return TuningSet(angles, codes[rows], folds)

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.encoder_.feature_names_in_

    def decision_function(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "svm_")
        return self.svm_.decision_function(self.encoder_.transform(X))

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "svm_")
        return self.svm_.predict(self.encoder_.transform(X))


def make_classifier(qubits: int = 7, **settings: Any) -> QuantumClassifier:
    """A scikit-learn classifier for any labelled table; `QuantumClassifier` lists the settings."""
    return QuantumClassifier(qubits, **settings)
