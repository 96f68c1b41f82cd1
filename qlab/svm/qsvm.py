"""A support vector classifier on a quantum kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from qlab._base.checks import require_choice, require_count, require_memory
from qlab._base.progress import progress
from qlab._base.workers import blocks
from qlab.quantum.kernel import FidelityKernel, Kernel
from qlab.quantum.repair import nearest_psd
from qlab.quantum.resolve import Description, data_width, has_weights, resolve_kernel
from qlab.quantum.resolve import require_named_weights as require_named_weights
from qlab.quantum.training import Weights, train_kernel
from qlab.svm import tuning
from qlab.svm.folds import TUNING_ROWS, ClassWeight, Splitter, class_weights, encode_labels, stratified_sample
from qlab.svm.nystroem import choose_landmarks, fit_on_landmarks, hard_landmarks, whitening
from qlab.svm.saving import save, storable
from qlab.svm.solvers import Loss, Solution, class_targets, fit_svm, winners
from qlab.svm.tuning import TuningSet
from qlab.tables.labels import positive_class

BLOCK_ENTRIES = 2**23
FEW_ROWS = 8

Grid = float | Sequence[float] | Literal["auto"]
Encode = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(eq=False, repr=False, kw_only=True)
class KernelClassifier(ClassifierMixin, BaseEstimator):
    """The settings that `QSVM` and `make_classifier` share, with the same defaults."""

    weights: Weights | None = None
    initial: ArrayLike | None = None
    steps: int = 50
    bandwidth: Grid = "auto"
    C: Grid = "auto"
    shots: int | None = None
    positive: object = None
    seed: int | None = 0

    def save(self, path: str | Path, origin: Mapping[str, Any] | str | Path | None = None) -> None:
        """Store the model for `qlab.load`. `origin` says where its data came from, and becomes `origin_`."""
        check_is_fitted(self, "origin_")
        if origin is not None:
            self.origin_: dict[str, Any] = (
                dict(origin) if isinstance(origin, Mapping) else {"name": str(origin)}
            )
        save(self, path)


@storable
@dataclass(eq=False, repr=False)
class QSVM(KernelClassifier):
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

    feature_map: Description = "zz"
    _: KW_ONLY
    reps: int | None = None
    entanglement: Any = None
    loss: Loss = "hinge"
    landmarks: int | None = None
    class_weight: ClassWeight = None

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

        `make_classifier` passes the other two, since its angles were learnt from `y`. `splitter` makes the
        tuning folds, and `encode(rows, learning)` encodes `rows` again, learning from `rows[learning]` alone.
        """
        require_choice("loss", self.loss, tuning.PENALTIES)
        if self.landmarks is not None:
            require_count("The number of landmarks", self.landmarks)
        angles = validate_data(self, X, dtype=[float, np.float32])
        classes, codes = encode_labels(y, len(angles))
        by_class = class_weights(self.class_weight, classes, codes)
        weights = by_class[codes] * _checked_weights(sample_weight, len(codes))
        if weights.min() < 0:
            raise ValueError("sample_weight and class_weight must hold no negative weight.")
        if len(np.unique(codes[weights > 0])) < 2:
            raise ValueError("At most 1 class has rows with a weight above zero; a classifier needs two.")
        rows = np.flatnonzero(weights)
        training = angles if weights.all() else angles[rows]
        kernel = self._kernel(training, codes[rows])

        def tuning_set() -> tuple[Any, TuningSet]:
            folding = splitter or Splitter.of(angles, codes, None, None, self.seed)
            tuned, folds, learning = folding.for_tuning(rows, bool(encode) or has_weights(self.weights))
            again = encode(tuned, learning) if encode else angles[tuned]
            sample = TuningSet(again, codes[tuned], folds, weights[tuned])
            return self._kernel(again[learning], sample.codes[learning]) if len(learning) else kernel, sample

        self._tune(kernel, training, tuning_set)
        self.kernel_ = kernel.replace(bandwidth=self.bandwidth_)
        solution = self._solve(training, codes[rows], self.C_ * weights[rows])
        self.expansion_ = Expansion(self.kernel_, training[solution.support], solution)
        self.classes_, self.support_ = classes, rows[solution.support]
        self.class_weight_ = dict(zip(classes.tolist(), by_class.tolist(), strict=True))
        # Finding the class to detect costs as much as a small fit, so `positive_` does it later if it can.
        named = isinstance(y, pd.Series) or self.positive is not None
        self._positive = positive_class(y, self.positive) if named else None
        self.weighted_ = sample_weight is not None
        self.origin_ = {}
        return self

    @staticmethod
    def _upgrade(attributes: dict[str, Any], version: int) -> dict[str, Any]:
        return attributes | {"weighted_": False}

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
        plain = type(X) is np.ndarray and X.size and X.dtype.kind == "f"
        if plain and hasattr(self, "expansion_") and X.shape[1:] == (self.n_features_in_,):
            return X
        check_is_fitted(self, "expansion_")
        return validate_data(self, X, dtype=float, reset=False)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Above 0 for `classes_[1]` with two classes; one column a class with more."""
        angles = self.angles(X)
        return self.expansion_.solution.decisions(self.expansion_.outputs(angles), len(self.classes_))

    def predict(self, X: ArrayLike) -> np.ndarray:
        codes = winners(self.decision_function(X))
        return self.classes_[codes]

    def _try_out(self) -> np.ndarray:
        names = getattr(self, "feature_names_in_", None)
        return self.decision_function(pd.DataFrame(self.expansion_.anchors[:1], columns=names))

    def _kernel(self, angles: np.ndarray, codes: np.ndarray) -> Any:
        """The kernel for these rows, with its weights trained on them."""
        rows, columns = angles.shape
        kernel = resolve_kernel(
            self.feature_map, columns=columns, reps=self.reps, entanglement=self.entanglement
        )
        if isinstance(kernel, Kernel):
            kernel = kernel.replace(
                shots=kernel.shots if self.shots is None else self.shots,
                seed=self.seed if kernel.seed is None else kernel.seed,
            )
        elif self.shots is not None:
            raise ValueError("The RBF kernel is classical, so it takes no shots.")
        if columns != (width := data_width(kernel, self.weights)):
            hint = (
                "" if isinstance(self.feature_map, str) else " Those that take no data belong in `weights`."
            )
            raise ValueError(
                f"X has {columns} columns, but the circuit has {width} parameters for data.{hint}"
            )
        held = rows if self.landmarks is None else min(rows, TUNING_ROWS + self.landmarks)
        matrices = 8 * held**2 * (2 if self.loss == "squared" else 1)
        try:
            require_memory(matrices + kernel.state_bytes(held), f"{rows:,} rows of {columns} angles", "")
        except MemoryError as error:
            remedy = "`landmarks=500` copes with many rows, and `make_classifier` with many columns."
            raise MemoryError(f"{str(error).strip()} {remedy}") from None
        if not has_weights(self.weights):
            return kernel
        bandwidth = float(np.median(_candidates(self.bandwidth, "bandwidth") or [kernel.bandwidth]))
        train = partial(train_kernel, steps=self.steps, initial=self.initial, seed=self.seed)
        trained: Any = train(kernel.circuit, self.weights, angles, codes, bandwidth=bandwidth)
        bound = kernel.replace(circuit=trained.circuit)
        vars(bound).update(weights_=trained.weights_, history_=trained.history_)
        return bound

    def _tune(self, kernel: Any, angles: np.ndarray, tuning_set: Callable[[], tuple[Any, TuningSet]]) -> None:
        penalties = _candidates(self.C, "C") or tuning.PENALTIES[self.loss]
        given = _candidates(self.bandwidth, "bandwidth")
        if not given and kernel.bandwidth != 1:  # the user's kernel has one of its own
            given = [kernel.bandwidth]

        def grid(kernel: Any, rows: np.ndarray) -> list[float]:
            return given or [*tuning.bandwidth_grid(kernel.replace(shots=None), rows, self.loss), 1.0]

        bandwidths = grid(kernel, angles)
        scores = np.full((len(bandwidths), len(penalties)), np.nan)
        if scores.size > 1:
            kernel, sample = tuning_set()
            landmarks = None
            if self.landmarks is not None and self.landmarks < len(sample.codes):
                landmarks = choose_landmarks(sample.angles, self.landmarks, self.seed)
            # The tuning angles have a scale of their own, so what carries over is the place in the grid.
            kernels = [kernel.replace(bandwidth=each) for each in grid(kernel, sample.angles)]
            grams = [partial(self._gram, each, landmarks=landmarks) for each in kernels]
            scores = tuning.search(grams, sample, self.loss, penalties).scores
        row, column = tuning.best_trial(scores) if scores.size > 1 else (0, 0)
        self.bandwidth_, self.C_ = bandwidths[row], penalties[column]
        self._trials = scores, bandwidths, penalties

    def _gram(self, kernel: Any, angles: np.ndarray, landmarks: np.ndarray | None = None) -> np.ndarray:
        if landmarks is not None:
            features = kernel(angles, angles[landmarks]) @ whitening(kernel(angles[landmarks]))
            return features @ features.T
        # libsvm bears the negative eigenvalues of shot noise, but least squares would magnify them.
        return nearest_psd(kernel(angles)) if kernel.shots and self.loss == "squared" else kernel(angles)

    def _solve(self, angles: np.ndarray, codes: np.ndarray, penalties: np.ndarray) -> Solution:
        kernel = self.kernel_
        if self.landmarks is None:
            return fit_svm(self._gram(kernel, angles), codes, penalties, self.loss)
        if self.loss == "hinge":
            landmarks = choose_landmarks(angles, self.landmarks, self.seed)
        else:  # least squares gains from landmarks where a model of a small sample errs
            sample = stratified_sample(codes, self.landmarks // 2 + 2, self.seed)
            first = fit_svm(self._gram(kernel, angles[sample]), codes[sample], penalties[sample], "squared")
            errors = Expansion(kernel, angles[sample], first).outputs(angles) - class_targets(codes)[1]
            landmarks = hard_landmarks(angles, np.abs(errors).sum(axis=1), self.landmarks, self.seed)
        anchors = kernel.states(angles[landmarks])
        parts = progress(_state_blocks(anchors, len(angles), len(landmarks)), "Comparing with landmarks")
        entries = (kernel.from_states(kernel.states(angles[rows]), anchors) for rows in parts)
        solution = fit_on_landmarks(entries, kernel.from_states(anchors), codes, penalties, self.loss)
        return replace(solution, support=landmarks)


@storable
@dataclass
class Expansion:
    """Scores new rows: a weighted sum of their kernel entries with `anchors`, the support vectors' angles."""

    kernel: Any
    anchors: np.ndarray
    solution: Solution

    @cached_property
    def _states(self) -> Any:
        return self.kernel.states(self.anchors)

    @cached_property
    def observables(self) -> np.ndarray | None:
        """For each output, Σ w |a⟩⟨a| over the anchors, whose expectation is the weighted sum of fidelities.

        None if the kernel is of another kind, or if comparing with each anchor is cheaper.
        """
        states, weights = self._states, self.solution.weights
        vectors = isinstance(self.kernel, FidelityKernel) and isinstance(states, np.ndarray)
        if not vectors or self.kernel.shots or states.shape[1] * weights.shape[1] >= len(states):
            return None
        return np.stack([(states.conj().T * column) @ states for column in weights.T])

    def outputs(self, angles: np.ndarray) -> np.ndarray:
        # The factor 32 keeps blocks small enough for their products with the observables to stay in cache.
        width = len(self.anchors) if self.observables is None else 32 * self.observables[:, 0].size
        if len(angles) <= FEW_ROWS or len(parts := _state_blocks(self._states, len(angles), width)) == 1:
            return self._outputs(angles)
        return np.vstack([self._outputs(angles[rows]) for rows in progress(parts, "Predicting")])

    def _outputs(self, angles: np.ndarray) -> np.ndarray:
        states = self.kernel.states(angles)
        if self.observables is None:
            return self.solution.outputs(self.kernel.from_states(states, self._states))
        if len(states) < FEW_ROWS:  # a matrix product would wake BLAS threads, which can take milliseconds
            images = np.vecdot(self.observables[:, None], states[:, None])
        else:
            images = states @ self.observables
        return np.vecdot(images.view(float), states.view(float)).T + self.solution.intercept


def _state_blocks(like: Any, rows: int, width: int) -> list[slice]:
    """Slices small enough to hold, for each row, a state like those in `like` or `width` kernel entries."""
    return blocks(rows, BLOCK_ENTRIES // max(width, like.nbytes // (16 * len(like))))


def _checked_weights(sample_weight: ArrayLike | None, rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(rows)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"X has {rows:,} rows, but sample_weight has the shape {weights.shape}.")
    return weights


def _candidates(grid: Grid, name: str) -> list[float]:
    """The values to try; none for "auto"."""
    if isinstance(grid, str) and grid == "auto":
        return []
    values = np.ravel(grid)
    if values.dtype.kind not in "iuf" or not len(values) or not ((values > 0) & (values < np.inf)).all():
        raise ValueError(f'{name} must be a positive number, a list of them or "auto"; got {grid!r}.')
    return values.astype(float).tolist()
