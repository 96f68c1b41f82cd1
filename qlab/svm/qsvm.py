"""A support vector classifier on a quantum kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from qlab._base.checks import require_choice, require_count, require_memory
from qlab._base.progress import progress
from qlab.quantum.kernel import Kernel
from qlab.quantum.repair import nearest_psd
from qlab.quantum.resolve import Description, data_width, has_weights, resolve_kernel
from qlab.quantum.trainable import Weights
from qlab.quantum.training import train_kernel
from qlab.svm import tuning
from qlab.svm.cascade import train_in_stages
from qlab.svm.expansion import Expansion, state_blocks
from qlab.svm.folds import TUNING_ROWS, ClassWeight, Splitter, class_weights, encode_labels
from qlab.svm.nystroem import choose_landmarks, fit_on_landmarks, whitening
from qlab.svm.saving import save, storable
from qlab.svm.solvers import Loss, Solution, fit_svm, winners
from qlab.tables.labels import positive_class

Grid = float | Sequence[float] | Literal["auto"]


class Encoded(NamedTuple):
    """A kernel, and some rows in the form in which it takes them."""

    kernel: Any
    inputs: np.ndarray


# Gives some rows, with an encoder and a kernel that have learnt from the labels of a part of them alone.
Encode = Callable[[np.ndarray, np.ndarray], Encoded]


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
        """Store the model for `qlab.load`, in a file that only its owner can read.

        Parameters
        ----------
        path : str or Path
            The file, under any name. It holds arrays and JSON, and no pickle.
        origin : dict, str or Path, optional
            Where the training data came from. It comes back as `origin_`.
        """
        check_is_fitted(self, "origin_")
        if isinstance(origin, Mapping):
            self.origin_ = dict(origin)
        elif origin is not None:
            self.origin_ = {"name": str(origin)}
        save(self, path)


@storable
@dataclass(eq=False, repr=False)
class QSVM(KernelClassifier):
    """An SVM whose columns are a circuit's angles. For raw columns, use `make_classifier`.

    Parameters
    ----------
    feature_map : str, circuit, path, function or kernel
        A name that `qlab.feature_map` knows, "projected" (on the ZZ map), "rbf" (the classical twin), any
        parameterised circuit or a file of one, a function of the number of qubits, or a kernel. A kernel
        keeps its own shots, and its bandwidth unless that is 1.
    reps, entanglement : optional
        Of a named map, as in `qlab.feature_map`.
    weights : parameters or their names, optional
        Those parameters of the circuit that take no data. Each `fit` trains them on its own training rows.
    initial : array-like, optional
        The weights' starting values.
    steps : int
        The most gradients that their training may take.
    bandwidth, C : float, list of float or "auto"
        The factor on the angles, and the penalty on errors. A list or "auto" is searched by three-fold
        cross-validation on at most 2,000 training rows. The malware paper fixes both at 1.
    loss : {"hinge", "squared_hinge", "squared"}
        That of `SVC`, that of `LinearSVC`, or least squares, which keeps every row as a support vector.
        The first is tuned by accuracy, and the others by the Brier score.
    shots : int, optional
        Sample each kernel entry so many times. By default the kernel is exact.
    landmarks : int, optional
        Use Nyström's approximation, from each row's entries with so many landmarks.
    max_rows : int, optional
        With the squared hinge, train in stages that leave out the rows beyond the margin. If more rows than
        this remain, the model is that of a random sample of the table.
    class_weight : dict, "balanced" or "auto", optional
        As in `SVC`. "auto" lifts a class that is outnumbered r to 1 by √(r/3), if r exceeds 3.
    positive : object, optional
        The class to detect, if its name does not say so.
    seed : int, optional
        For folds, samples, shots and the weights' starting values.

    Attributes
    ----------
    kernel_ : Kernel
        The kernel, with the chosen bandwidth and the trained weights.
    bandwidth_, C_, class_weight_
        The settings in use.
    trials_ : DataFrame
        The held-out score of each bandwidth and C.
    support_ : ndarray
        The training rows that a new row is compared with.

    Examples
    --------
    >>> angles = [[0.1, 0.2], [0.2, 0.1], [0.9, 1.0], [1.0, 0.8]]
    >>> QSVM("zz", bandwidth=0.3, C=10).fit(angles, ["a", "a", "b", "b"]).predict([[0.9, 0.9]]).tolist()
    ['b']
    """

    feature_map: Description = "zz"
    _: KW_ONLY
    reps: int | None = None
    entanglement: Any = None
    loss: Loss = "hinge"
    landmarks: int | None = None
    max_rows: int | None = None
    class_weight: ClassWeight = None

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train the weights, choose the bandwidth and C, and train the SVM.

        Parameters
        ----------
        X : array-like
            A row of angles for each sample.
        y : array-like
            Their classes.
        sample_weight : array-like, optional
            Scales each row's C, as in `SVC`, and its part in the score that is tuned.
        """
        angles = validate_data(self, X, dtype=[float, np.float32])
        classes, codes = encode_labels(y, len(angles))
        weights = self._begin(classes, codes, sample_weight)
        rows = np.flatnonzero(weights)
        kernel = self._kernel(angles[rows], codes[rows])

        def encode(tuned: np.ndarray, learning: np.ndarray) -> Encoded:
            if not has_weights(self.weights) or not len(learning):
                return Encoded(kernel, angles[tuned])
            return Encoded(self._kernel(angles[tuned[learning]], codes[tuned[learning]]), angles[tuned])

        def folds() -> Any:
            splitter = Splitter.of(angles, codes, None, None, self.seed)
            return splitter.for_tuning(rows, has_weights(self.weights))

        training = Encoded(kernel, angles[rows])
        self._tune(training, folds, encode, codes, weights)
        self.expansion_ = self._solve(training, codes[rows], weights[rows])
        self.kernel_, self.support_ = self.expansion_.kernel, rows[self.expansion_.solution.support]
        # Finding the class to detect costs as much as a small fit, so `positive_` does it later if it can.
        if isinstance(y, pd.Series) or self.positive is not None:
            self._positive = positive_class(y, self.positive)
        return self

    @property
    def positive_(self) -> Any:
        """The class to detect, or None if neither `positive` nor the names of two classes tell."""
        return positive_class(self.classes_, self._positive)

    @property
    def trials_(self) -> pd.DataFrame:
        """The held-out score of each bandwidth (rows) and C (columns). It is empty if both were given."""
        scores, bandwidths, penalties = self._trials
        index, columns = pd.Index(bandwidths, name="bandwidth"), pd.Index(penalties, name="C")
        return pd.DataFrame(scores, index, columns).sort_index()

    def angles(self, X: Any) -> np.ndarray:
        """The rows as `kernel_` takes them.

        Parameters
        ----------
        X : array-like
            Rows of angles.
        """
        # scikit-learn's checks take longer than one row's prediction; the kernel checks plain arrays itself.
        plain = type(X) is np.ndarray and X.size and X.dtype.kind == "f"
        if plain and hasattr(self, "expansion_") and X.shape[1:] == (self.n_features_in_,):
            return X
        check_is_fitted(self, "expansion_")
        return validate_data(self, X, dtype=float, reset=False)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """With two classes, a number that is above 0 for `classes_[1]`. With more, a column for each class.

        Parameters
        ----------
        X : array-like
            Rows of angles.
        """
        angles = self.angles(X)
        return self.expansion_.solution.decisions(self.expansion_.outputs(angles), len(self.classes_))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The class of each row.

        Parameters
        ----------
        X : array-like
            Rows of angles.
        """
        codes = winners(self.decision_function(X))
        return self.classes_[codes]

    # `make_classifier` runs the next four steps itself, since its angles are learnt from the labels too.

    def _begin(self, classes: np.ndarray, codes: np.ndarray, sample_weight: ArrayLike | None) -> np.ndarray:
        """Check the settings, note the classes, and give each row's weight."""
        require_choice("loss", self.loss, tuning.PENALTIES)
        if self.landmarks is not None:
            require_count("The number of landmarks", self.landmarks)
        if self.max_rows is not None:
            require_count("max_rows", self.max_rows, 10 * len(classes))
            require_choice("loss for max_rows", self.loss, ["squared_hinge"])
        by_class = class_weights(self.class_weight, classes, codes)
        weights = by_class[codes] * _checked_weights(sample_weight, len(codes))
        if weights.min() < 0:
            raise ValueError("sample_weight and class_weight must hold no negative weight.")
        if len(np.unique(codes[weights > 0])) < 2:
            raise ValueError("At most 1 class has rows with a weight above zero; a classifier needs two.")
        self.classes_, self.weighted_ = classes, sample_weight is not None
        self.class_weight_ = dict(zip(classes.tolist(), by_class.tolist(), strict=True))
        self._positive, self.origin_ = None, {}
        return weights

    def _kernel(self, angles: np.ndarray, codes: np.ndarray) -> Any:
        """The kernel for these rows, with its weights trained on them."""
        columns = angles.shape[1]
        kernel = resolve_kernel(
            self.feature_map, columns=columns, reps=self.reps, entanglement=self.entanglement
        )
        if isinstance(kernel, Kernel):
            shots = kernel.shots if self.shots is None else self.shots
            kernel = kernel.replace(shots=shots, seed=self.seed if kernel.seed is None else kernel.seed)
        elif self.shots is not None:
            raise ValueError("The RBF kernel is classical, so it takes no shots.")
        if columns != (width := data_width(kernel, self.weights)):
            problem = f"X has {columns} columns, but the circuit has {width} parameters for data."
            if not isinstance(self.feature_map, str):
                problem += " Those that take no data belong in `weights`."
            raise ValueError(problem)
        if not has_weights(self.weights):
            return kernel
        bandwidth = float(np.median(_candidates(self.bandwidth, "bandwidth") or [kernel.bandwidth]))
        settings: dict[str, Any] = {"steps": self.steps, "initial": self.initial, "seed": self.seed}
        trained = train_kernel(kernel, self.weights, angles, codes, bandwidth=bandwidth, **settings)
        return trained.replace(bandwidth=kernel.bandwidth)

    def _tune(
        self,
        training: Encoded,
        folds: Callable[[], Any],
        encode: Encode,
        codes: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        """Choose `bandwidth_` and `C_`. `folds()` gives what `Splitter.for_tuning` does, if it is needed."""
        self._require_memory(training)
        penalties = _candidates(self.C, "C") or tuning.PENALTIES[self.loss]
        bandwidths = self._bandwidths(training)
        found = tuning.Search(np.full((1, 1), np.nan), 0, penalties[0], np.nan)
        if len(bandwidths) * len(penalties) > 1:
            tuned, inner_folds, learning = folds()
            kernel, inputs = again = encode(tuned, learning)
            landmarks = None
            if self.landmarks is not None and self.landmarks < len(tuned):
                landmarks = choose_landmarks(inputs, self.landmarks, self.seed)
            # The tuning angles have a scale of their own, so what carries over is the place in the grid.
            kernels = [kernel.replace(bandwidth=each).with_scale(inputs) for each in self._bandwidths(again)]
            grams = [partial(self._gram, each, landmarks=landmarks) for each in kernels]
            sample = tuning.TuningSet(inputs, codes[tuned], inner_folds, weights[tuned])
            found = tuning.search(grams, sample, self.loss, penalties)
        self.bandwidth_, self.C_ = bandwidths[found.kernel], found.C
        self._trials = found.scores, bandwidths, penalties

    def _solve(self, training: Encoded, codes: np.ndarray, weights: np.ndarray) -> Expansion:
        """Train with the chosen bandwidth and C. It changes nothing, so folds can share it."""
        inputs = training.inputs
        kernel = training.kernel.replace(bandwidth=self.bandwidth_).with_scale(inputs)

        def train(rows: np.ndarray, penalties: np.ndarray) -> Expansion:
            solution = self._fit_rows(kernel, inputs[rows], codes[rows], penalties)
            support = rows[solution.support]
            return Expansion(kernel, inputs[support], replace(solution, support=support))

        if self.max_rows is None:
            return train(np.arange(len(codes)), self.C_ * weights)
        return train_in_stages(train, inputs, codes, self.C_ * weights, self.max_rows, self.seed)

    def _require_memory(self, training: Encoded) -> None:
        rows, columns = training.inputs.shape
        held = min(rows, self.max_rows or rows, TUNING_ROWS + (self.landmarks or rows))
        matrices = 8 * held**2 * (2 if self.loss == "squared" else 1)
        try:
            require_memory(
                matrices + training.kernel.state_bytes(held), f"{rows:,} rows of {columns} angles", ""
            )
        except MemoryError as error:  # also that of a circuit that is too entangled to simulate
            remedy = "`landmarks=500` copes with many rows, and `make_classifier` with many columns."
            raise MemoryError(f"{str(error).strip()} {remedy}") from None

    def _bandwidths(self, encoded: Encoded) -> list[float]:
        kernel, inputs = encoded
        if given := _candidates(self.bandwidth, "bandwidth"):
            return given
        if kernel.bandwidth != 1:  # the kernel has one of its own
            return [kernel.bandwidth]
        return [*tuning.bandwidth_grid(kernel.replace(shots=None), inputs, self.loss), 1.0]

    def _gram(self, kernel: Any, inputs: np.ndarray, landmarks: np.ndarray | None = None) -> np.ndarray:
        if landmarks is not None:
            features = kernel(inputs, inputs[landmarks]) @ whitening(kernel(inputs[landmarks]))
            return features @ features.T
        # The hinge loss bears the negative eigenvalues of shot noise, but a squared loss would magnify them.
        return nearest_psd(kernel(inputs)) if kernel.shots and self.loss != "hinge" else kernel(inputs)

    def _fit_rows(
        self, kernel: Any, inputs: np.ndarray, codes: np.ndarray, penalties: np.ndarray
    ) -> Solution:
        if self.landmarks is None:
            return fit_svm(self._gram(kernel, inputs), codes, penalties, self.loss)
        landmarks = choose_landmarks(inputs, self.landmarks, self.seed)
        anchors = kernel.states(inputs[landmarks])
        parts = progress(state_blocks(anchors, len(inputs), len(landmarks)), "Comparing with landmarks")
        entries = (kernel.from_states(kernel.states(inputs[rows]), anchors) for rows in parts)
        solution = fit_on_landmarks(entries, kernel.from_states(anchors), codes, penalties, self.loss)
        return replace(solution, support=landmarks)

    @staticmethod
    def _upgrade(attributes: dict[str, Any], version: int) -> dict[str, Any]:
        return attributes | {"weighted_": False}

    def _try_out(self) -> np.ndarray:
        names = getattr(self, "feature_names_in_", None)
        return self.decision_function(pd.DataFrame(self.expansion_.anchors[:1], columns=names))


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
