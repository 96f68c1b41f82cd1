"""A support vector classifier on a quantum kernel."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias, TypeGuard

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from qlab._base.checks import require_count, require_memory, suggestion
from qlab._base.progress import progress
from qlab._base.workers import run_in_threads
from qlab.quantum.gram import gaussian_matrix
from qlab.quantum.kernel import FidelityKernel, Kernel
from qlab.quantum.maps import ALL_MAP_NAMES, feature_map
from qlab.quantum.projected import ProjectedKernel
from qlab.quantum.repair import nearest_psd
from qlab.quantum.states import check_angles
from qlab.quantum.training import TrainableFidelityKernel, Weights, train_kernel
from qlab.svm import tuning
from qlab.svm.expansion import Expansion, state_blocks
from qlab.svm.folds import TUNING_ROWS, ClassWeight, Splitter, class_weights, encode_labels, stratified_sample
from qlab.svm.nystroem import choose_landmarks, fit_on_landmarks, hard_landmarks, whitening, winners
from qlab.svm.tuning import Loss, Solution, TuningSet
from qlab.tables.cells import listing
from qlab.tables.labels import positive_class

KERNEL_NAMES = (*ALL_MAP_NAMES, "projected", "rbf")
SECONDS_PER_TRIAL_ENTRY = 3e-8
THREADED_ROWS = 300  # libsvm releases the GIL, but a smaller fit is mostly Python

Grid = float | Sequence[float] | Literal["auto"]
FeatureMap: TypeAlias = str | QuantumCircuit | Kernel
Encode = Callable[[np.ndarray, np.ndarray], np.ndarray]


class QSVM(ClassifierMixin, BaseEstimator):
    """An SVM whose columns are a circuit's angles. For raw columns, use `make_classifier`.

    feature_map: a name that `qlab.feature_map` knows, "projected" (on the ZZ map), "rbf" (the classical
        twin), any parameterised circuit, or a kernel, whose shots and bandwidth are kept if it has any.
    weights: those parameters of the circuit that take no data, or their names. `train_kernel` trains them on
        the training rows, from `initial` and for at most `steps` gradients.
    bandwidth, C: a number, a list to choose from, or "auto". The choice is made by three-fold
        cross-validation on at most 2,000 training rows. The malware paper fixes both at 1.
    loss: "hinge" as in `SVC`, or "squared" for a least-squares SVM, which keeps every training row and is
        tuned by one less the Brier score.
    shots: None for an exact kernel.
    landmarks: None for the full kernel, or m for Nyström's approximation from N·m entries.
    class_weight: as in `SVC`, or "auto" to lift rare classes. It also weights the accuracy that is tuned.
    positive: the class to detect, if its name does not say so.

    After `fit`: `bandwidth_`, `C_`, `class_weight_`, `positive_`, `kernel_`, `trials_` (the accuracy of each
    setting tried) and `support_` (the training rows that a prediction is compared with).
    """

    def __init__(
        self,
        feature_map: FeatureMap = "zz",
        *,
        reps: int | None = None,
        entanglement: str = "full",
        weights: Weights | None = None,
        initial: ArrayLike | None = None,
        steps: int = 50,
        bandwidth: Grid = "auto",
        C: Grid = "auto",
        loss: Loss = "hinge",
        shots: int | None = None,
        landmarks: int | None = None,
        class_weight: ClassWeight = None,
        positive: object = None,
        seed: int | None = 0,
    ) -> None:
        self.feature_map = feature_map
        self.reps = reps
        self.entanglement = entanglement
        self.weights = weights
        self.initial = initial
        self.steps = steps
        self.bandwidth = bandwidth
        self.C = C
        self.loss = loss
        self.shots = shots
        self.landmarks = landmarks
        self.class_weight = class_weight
        self.positive = positive
        self.seed = seed

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        splitter: Splitter | None = None,
        encode: Encode | None = None,
    ) -> Self:
        """`sample_weight` scales each row's C, as in `SVC`, and its part in the accuracy that is tuned.

        The rest is for angles that were themselves learnt from `y`. To tune on the folds of `splitter`,
        `encode(rows, learning)` gives those rows' angles again, learnt from `rows[learning]` alone.
        """
        if self.loss not in tuning.PENALTIES:
            raise ValueError(f"Unknown loss {self.loss!r}. {suggestion(self.loss, tuning.PENALTIES)}")
        if self.landmarks is not None:
            require_count("The number of landmarks", self.landmarks)
        angles = given = validate_data(self, X, dtype=[float, np.float32])
        classes, codes = encode_labels(y, len(angles))
        weights = class_weights(self.class_weight, classes, codes)
        row_weights = _checked_weights(sample_weight, len(codes))
        rows = np.flatnonzero(row_weights * weights[codes])
        if np.ptp(codes[rows]) == 0:
            raise ValueError("Only 1 class has rows with a weight above zero; a classifier needs two.")
        if len(rows) < len(codes):
            angles = angles[rows]
        untrained = self._kernel(*angles.shape)
        kernel = self._trained(untrained, angles, codes[rows])

        def tuning_set() -> tuple[Any, TuningSet]:
            folding = splitter or Splitter.of(given, codes, None, None, self.seed)
            tuned, folds, learning = folding.for_tuning(rows, bool(encode) or kernel is not untrained)
            again = encode(tuned, learning) if encode else angles[np.searchsorted(rows, tuned)]
            # A thermometer code that is learnt again has a width of its own.
            fresh = untrained if again.shape[1] == angles.shape[1] else self._kernel(*again.shape)
            retrained = self._trained(fresh, again[learning], codes[tuned][learning])
            return retrained, TuningSet(again, codes[tuned], folds, row_weights[tuned])

        self._tune(kernel, angles, weights, tuning_set)
        self.kernel_ = kernel.replace(bandwidth=self.bandwidth_)
        solution = self._solve(angles, codes[rows], weights, row_weights[rows])
        self.expansion_ = Expansion(self.kernel_, angles[solution.support], solution)
        self.support_ = rows[solution.support]
        self.origin_: dict[str, Any] = {}
        self.class_weight_ = dict(zip(classes.tolist(), weights.tolist(), strict=True))
        # Finding the class to detect costs as much as a small fit, so plain labels wait for `positive_`.
        named = isinstance(y, pd.Series) or self.positive is not None
        self.classes_, self._positive = classes, positive_class(y, self.positive) if named else None
        return self

    @property
    def positive_(self) -> Any:
        """The class to detect. Among more than two there is none, unless `positive` names it."""
        return positive_class(self.classes_, self._positive)

    @property
    def trials_(self) -> pd.DataFrame:
        scores, bandwidths, penalties = self._trials
        index, columns = pd.Index(bandwidths, name="bandwidth"), pd.Index(penalties, name="C")
        return pd.DataFrame(scores, index, columns).sort_index()

    def angles(self, X: Any) -> np.ndarray:
        """The rows as `kernel_` takes them."""
        # scikit-learn's checks take longer than one row's prediction; the kernel checks plain arrays itself.
        if (
            type(X) is np.ndarray
            and X.size
            and X.dtype.kind == "f"
            and hasattr(self, "expansion_")
            and X.shape[1:] == (self.n_features_in_,)
            and not hasattr(self, "feature_names_in_")
        ):
            return X
        check_is_fitted(self, "expansion_")
        return validate_data(self, X, dtype=float, reset=False)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Above 0 for `classes_[1]` with two classes; one column a class with more."""
        angles = self.angles(X)
        return self.decide(self.expansion_.outputs(angles))

    def decide(self, outputs: np.ndarray) -> np.ndarray:
        """The decision function, from the outputs of `expansion_`."""
        if len(self.classes_) == 2:
            return outputs[:, 0]
        solution = self.expansion_.solution
        scores = np.full((len(outputs), len(self.classes_)), tuning.NEVER)
        scores[:, solution.classes] = solution.class_scores(outputs)
        return scores

    def predict(self, X: ArrayLike) -> np.ndarray:
        codes = winners(self.decision_function(X))
        return self.classes_[codes]

    def save(self, path: str | Path, origin: Mapping[str, Any] | str | Path | None = None) -> None:
        """Store the model for `qlab.load`. `origin` says where its data came from, and becomes `origin_`."""
        from qlab.svm.saving import save

        check_is_fitted(self, "expansion_")
        save(self, path, origin)

    def _kernel(self, rows: int, columns: int) -> Any:
        """The kernel, once it is known that training on it can fit in memory."""
        kernel = make_kernel(self.feature_map, columns, self.reps, self.entanglement)
        if isinstance(kernel, Kernel):
            kernel = kernel.replace(
                shots=kernel.shots if self.shots is None else self.shots,
                seed=self.seed if kernel.seed is None else kernel.seed,
            )
        elif self.shots is not None:
            raise ValueError("The RBF kernel is classical, so it takes no shots.")
        if columns != (width := data_width(kernel, self.weights)):
            may_hold_weights = columns < width and not isinstance(self.feature_map, str)
            hint = " List those that take no data in `weights`." if may_hold_weights else ""
            which = "parameters besides its weights" if has_weights(self.weights) else "parameters"
            raise ValueError(f"X has {columns} columns, but the circuit has {width} {which}.{hint}")
        rows_held = rows if self.landmarks is None else min(rows, TUNING_ROWS + self.landmarks)
        remedy = "`landmarks=500` copes with many rows, and `make_classifier` with many columns."
        try:
            matrices = 8 * rows_held**2 * (2 if self.loss == "squared" else 1)
            require_memory(matrices + kernel.state_bytes(rows_held), f"{rows:,} rows of {columns} angles", "")
        except MemoryError as error:
            raise MemoryError(f"{str(error).strip()} {remedy}") from None
        return kernel

    def _trained(self, kernel: Any, angles: np.ndarray, codes: np.ndarray) -> Any:
        if not has_weights(self.weights):
            return kernel
        bandwidth = float(np.median(_candidates(self.bandwidth, "bandwidth") or [kernel.bandwidth]))
        train = partial(train_kernel, steps=self.steps, initial=self.initial, seed=self.seed)
        trained: Any = train(kernel.circuit, self.weights, angles, codes, bandwidth=bandwidth)
        bound = kernel.replace(circuit=trained.circuit)
        vars(bound).update(weights_=trained.weights_, history_=trained.history_)
        return bound

    def _tune(
        self,
        kernel: Any,
        angles: np.ndarray,
        weights: np.ndarray,
        tuning_set: Callable[[], tuple[Any, TuningSet]],
    ) -> None:
        penalties = _candidates(self.C, "C") or tuning.PENALTIES[self.loss]
        given = _candidates(self.bandwidth, "bandwidth")
        if not given and kernel.bandwidth != 1:  # the user's kernel has one of its own
            given = [kernel.bandwidth]

        def grid(kernel: Any, rows: np.ndarray) -> list[float]:
            return given or [*tuning.bandwidth_grid(kernel.replace(shots=None), rows, self.loss), 1.0]

        bandwidths = grid(kernel, angles)
        scores = np.full((len(bandwidths), len(penalties)), np.nan)
        row = column = 0
        if scores.size > 1:
            kernel, sample = tuning_set()
            # The tuning angles have a scale of their own, so what carries over is the place in the grid.
            tried, rows, landmarks = grid(kernel, sample.angles), len(sample.codes), None
            if self.landmarks is not None and self.landmarks < rows:
                landmarks = choose_landmarks(sample.angles, self.landmarks, self.seed)

            def score(index: int) -> None:
                gram = self._gram(kernel.replace(bandwidth=tried[index]), sample.angles, landmarks)
                scores[index] = tuning.score_penalties(
                    gram, sample, penalties, weights, loss=self.loss, brier=self.loss == "squared"
                )

            seconds = SECONDS_PER_TRIAL_ENTRY * scores.size * rows**2 if rows > THREADED_ROWS else 0
            run_in_threads(score, range(len(tried)), seconds, "Tuning")
            row, column = tuning.best_trial(scores)
        self.bandwidth_, self.C_ = bandwidths[row], penalties[column]
        self._trials = scores, bandwidths, penalties

    def _gram(self, kernel: Any, angles: np.ndarray, landmarks: np.ndarray | None = None) -> np.ndarray:
        if landmarks is not None:
            features = kernel(angles, angles[landmarks]) @ whitening(kernel(angles[landmarks]))
            return features @ features.T
        # libsvm bears the negative eigenvalues of shot noise, but least squares would magnify them.
        return nearest_psd(kernel(angles)) if kernel.shots and self.loss == "squared" else kernel(angles)

    def _solve(
        self, angles: np.ndarray, codes: np.ndarray, weights: np.ndarray, row_weights: np.ndarray
    ) -> Solution:
        kernel = self.kernel_
        if self.landmarks is None:
            gram = self._gram(kernel, angles)
            return tuning.fit_svm(gram, codes, self.C_, weights, loss=self.loss, row_weights=row_weights)
        landmarks = self._landmarks(angles, codes, weights)
        anchors = kernel.states(angles[landmarks])
        slices = progress(state_blocks(anchors, len(angles), len(landmarks)), "Comparing with landmarks")
        blocks = (kernel.from_states(kernel.states(angles[rows]), anchors) for rows in slices)
        penalties = self.C_ * weights[codes] * row_weights
        solved = fit_on_landmarks(blocks, kernel.from_states(anchors), codes, penalties, self.loss)
        return Solution(landmarks, *solved, np.unique(codes), pairwise=False)

    def _landmarks(self, angles: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """They cover the rows evenly or, for least squares, lie where a model of a small sample errs."""
        count = require_count("The number of landmarks", self.landmarks)
        if self.loss == "hinge":
            return choose_landmarks(angles, count, self.seed)
        sample = stratified_sample(codes, count // 2 + 2, self.seed)
        gram = self._gram(self.kernel_, angles[sample])
        first = tuning.fit_svm(gram, codes[sample], self.C_, weights, loss="squared")
        outputs = Expansion(self.kernel_, angles[sample], first).outputs(angles)
        errors = np.abs(outputs - tuning.class_targets(codes)[1]).sum(axis=1)
        return hard_landmarks(angles, errors, count, self.seed)


@dataclass
class RBFKernel:
    """exp(−‖b·x − b·y‖²), which the Z and packed maps give for near rows: their classical twin."""

    num_features: int
    bandwidth: float = 1.0
    shots: None = None

    def __call__(self, X: ArrayLike, Y: ArrayLike | None = None) -> np.ndarray:
        return self.from_states(self.states(X), None if Y is None else self.states(Y))

    def states(self, X: ArrayLike) -> np.ndarray:
        return self.bandwidth * check_angles(X, self.num_features)

    def from_states(self, A: np.ndarray, B: np.ndarray | None = None) -> np.ndarray:
        return gaussian_matrix(A, B, 1.0)

    def state_bytes(self, rows: int) -> int:
        return 8 * rows * self.num_features

    def replace(self, **settings: Any) -> Self:
        return replace(self, **settings)


def make_kernel(choice: FeatureMap, width: int, reps: int | None = None, entanglement: str = "full") -> Any:
    """The kernel that a name, a circuit or a kernel stands for. A named one takes `width` angles."""
    if isinstance(choice, Kernel):
        return choice.bound() if isinstance(choice, TrainableFidelityKernel) else choice
    if not isinstance(choice, str):
        return FidelityKernel(choice)
    if (name := choice.lower()) not in KERNEL_NAMES:
        raise ValueError(f"Unknown feature map {choice!r}. Choose from {', '.join(KERNEL_NAMES)}.")
    if name == "rbf":
        return RBFKernel(width)
    if name == "projected":
        return ProjectedKernel(feature_map("zz", width, reps, entanglement))
    if name == "packed":  # n qubits take n(n + 1)/2 angles, or about 2n in a chain
        width = int(np.ceil(np.sqrt(2 * width + 0.25) - 0.5)) if entanglement == "full" else (width + 1) // 2
    return FidelityKernel(feature_map(name, width, reps, entanglement))


def has_weights(weights: Weights | None) -> TypeGuard[Weights]:
    return weights is not None and not (isinstance(weights, Sized) and len(weights) == 0)


def data_width(kernel: Any, weights: Weights | None) -> int:
    """How many of the kernel's parameters take data."""
    if not has_weights(weights):
        return int(kernel.num_features)
    if not isinstance(kernel, Kernel):
        raise ValueError("The RBF kernel is classical, so it has no weights to train.")
    return TrainableFidelityKernel(kernel.circuit, weights).num_features


def require_named_weights(circuit: QuantumCircuit, one_family_is_data: bool = False) -> None:
    """Before an encoder fills every parameter with data, refuse a circuit whose names show other kinds."""
    names = [parameter.name for parameter in circuit.parameters]
    families = sorted({re.sub(r"[\[\]_\d]+$", "", name) for name in names})
    several_a_qubit = len(names) > circuit.num_qubits
    advice = (
        f"The circuit has {len(names)} parameters on {circuit.num_qubits} qubits, named "
        f"{listing(families)}, so some may be weights. Pass those as `weights` to a classifier or to "
        "`train_kernel`, or bind them. If all are data, give a classifier weights=[], or make them one "
        "ParameterVector named 'x'."
    )
    if len(families) > 1 and (several_a_qubit or len(families) < len(names)):
        raise ValueError(advice)
    if several_a_qubit and families != ["x"] and not one_family_is_data:
        warnings.warn(f"Every parameter takes data. {advice}", stacklevel=2)


def _checked_weights(sample_weight: ArrayLike | None, rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(rows)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"X has {rows:,} rows, but sample_weight has the shape {weights.shape}.")
    if weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight must hold no negative weight, and one that is not zero.")
    return weights


def _candidates(grid: Grid, name: str) -> list[float]:
    """The values to try; none for "auto"."""
    if isinstance(grid, str) and grid == "auto":
        return []
    values = np.ravel(grid)
    if values.dtype.kind not in "iuf" or not len(values) or not ((values > 0) & (values < np.inf)).all():
        raise ValueError(f'{name} must be a positive number, a list of them or "auto"; got {grid!r}.')
    return values.astype(float).tolist()
