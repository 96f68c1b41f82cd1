"""A detector for raw columns: the table encoder, a QSVM that tunes itself, and a threshold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import betaincinv
from sklearn.base import ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted

from qlab._base.advice import InputError
from qlab._base.checks import require_count
from qlab._base.progress import progress
from qlab._base.workers import check_stop, run_tasks, thread_count
from qlab.quantum.training import Weights
from qlab.svm.columns import TableEstimator, as_frame
from qlab.svm.encoding import KEPT_COLUMNS, Scaler, TableEncoder, Thermometer, Width, row_batches
from qlab.svm.folds import ClassWeight, Fold, Splitter, encode_labels, stratified_sample
from qlab.svm.nystroem import winners
from qlab.svm.qsvm import (
    QSVM,
    FeatureMap,
    Grid,
    data_width,
    make_kernel,
    require_named_weights,
)
from qlab.svm.tuning import Loss
from qlab.tables.labels import harmless_class, positive_class

FULL_KERNEL_ROWS = 10_000
AUTO_LANDMARKS = {"hinge": 1000, "squared": 2500}
SCORED_ROWS = 1100
SHORT_TABLE = 5000  # rows; up to here, ten folds are cheap, and their models are more like the final one
ENOUGH_FALSE_POSITIVES = 200  # with so many above the threshold, more folds would hardly move it
ROUNDING = 1e-9  # a row's score can differ by this much between batches, and equal rows must be flagged alike
REFERENCE_ROWS = 1000
FIRST_REFERENCES = 64  # most rows are near one of these, and need no look at the others
FAMILIAR_SHARE = 0.99
LEAST_SPREAD = 0.05  # or a column that hardly varies would outweigh all others


class QuantumClassifier(ClassifierMixin, TableEstimator):
    """Takes numbers, text, dates and empty cells, and any labels. After `fit`, see `encoder_` and `svm_`.

    qubits: a number, onto which the columns are projected, or "all", which gives every useful column
        qubits of its own (see `Thermometer`).
    feature_map: as for `QSVM`. "auto" is "packed" on a number of qubits and "z" on "all", where a named map
        has one repetition and entangles neighbours only. "rbf" is the classical twin of either.
    loss: "auto" is "hinge" on a number of qubits and "squared" on "all".
    landmarks: "auto" uses the full kernel up to 10,000 rows, and Nyström's approximation above that.
    false_positive_rate: if given, `threshold_` is set so that this share of held-out benign rows exceeds it.
        Otherwise the threshold is 0, which aims at accuracy.

    The other settings are those of `QSVM`.
    """

    def __init__(
        self,
        qubits: Width = 7,
        *,
        feature_map: FeatureMap = "auto",
        weights: Weights | None = None,
        initial: ArrayLike | None = None,
        steps: int = 50,
        bandwidth: Grid = "auto",
        C: Grid = "auto",
        loss: Loss | Literal["auto"] = "auto",
        shots: int | None = None,
        landmarks: int | Literal["auto"] | None = "auto",
        class_weight: ClassWeight = "auto",
        positive: object = None,
        false_positive_rate: float | None = None,
        seed: int | None = 0,
    ) -> None:
        self.qubits = qubits
        self.feature_map = feature_map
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
        self.false_positive_rate = false_positive_rate
        self.seed = seed

    def fit(
        self, X: Any, y: ArrayLike, groups: ArrayLike | None = None, times: ArrayLike | None = None
    ) -> Self:
        """Rows that are held out, for tuning or the threshold, follow `groups` or `times` as in `compare`."""
        frame = as_frame(X)
        classes, codes = encode_labels(y, len(frame))
        labels = y if isinstance(y, pd.Series) else pd.Series(classes[codes])
        splitter = Splitter.of(frame, codes, groups, times, self.seed)
        positive = positive_class(labels, self.positive)
        benign = classes == harmless_class(classes) if positive is None else classes != positive
        rate = self.false_positive_rate
        folds = [] if rate is None else _threshold_folds(splitter, benign, rate)

        self._fit_scores(frame, labels, splitter)
        self.positive_, self.benign_ = positive, benign
        self._learn_what_is_usual(frame, codes)
        self.threshold_ = 0.0
        self.calibration_: dict[str, Any] | None = None
        self.origin_: dict[str, Any] = {}
        if rate is not None:
            self._set_threshold(self._held_out_scores(frame, labels, codes, folds), "held-out rows", rate)
        return self

    def calibrate(self, known_good: Any, false_positive_rate: float = 0.01) -> Self:
        """Set `threshold_` from benign rows of your own, on which the model was not trained."""
        scores = self._scores(self.decision_function(known_good))
        self._set_threshold(scores, "known-good rows", false_positive_rate)
        return self

    def detect(self, X: Any, reasons: int = 0) -> pd.DataFrame:
        """A row for each row of X: its `score`, and whether it is `flagged` and `unfamiliar`.

        A higher score speaks for the class to detect. Of more than two classes, one is also `predicted`.
        `reasons` asks for so many of the columns that raised a flagged row's score most.
        """
        check_is_fitted(self, "threshold_")
        require_count("reasons", reasons, 0)
        frame = as_frame(X)
        blocks = self._in_blocks(frame, partial(self._detect, self._decision_on_numbers(), reasons))
        found = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
        return pd.DataFrame(found, frame.index)

    def decision_function(self, X: Any) -> np.ndarray:
        """As in scikit-learn, so higher for `classes_[1]`, which need not be the class to detect."""
        check_is_fitted(self, "svm_")
        return np.concatenate(self._in_blocks(X, self._decision_on_numbers()))

    def predict(self, X: Any) -> np.ndarray:
        """With two classes, the class to detect is predicted for the rows that `detect` flags."""
        decisions = self.decision_function(X)
        if self.calibration_ and len(self.classes_) == 2:
            flagged = self._scores(decisions) > self.threshold_
            return self.classes_[(flagged == self.benign_[0]).astype(int)]
        return self.classes_[winners(decisions)]

    def angles(self, X: Any) -> np.ndarray:
        """The rows as `kernel_` takes them."""
        check_is_fitted(self, "svm_")
        return self.encoder_.transform(X)

    def save(self, path: str | Path, origin: Mapping[str, Any] | str | Path | None = None) -> None:
        """Store the model for `qlab.load`. `origin` says where its data came from, and becomes `origin_`."""
        from qlab.svm.saving import save

        check_is_fitted(self, "threshold_")
        save(self, path, origin)

    feature_names_in_ = property(lambda self: self.encoder_.feature_names_in_)
    n_features_in_ = property(lambda self: self.encoder_.n_features_in_)
    classes_ = property(lambda self: self.svm_.classes_)
    kernel_ = property(lambda self: self.svm_.kernel_)
    C_ = property(lambda self: self.svm_.C_)
    class_weight_ = property(lambda self: self.svm_.class_weight_)

    def _fit_scores(self, frame: pd.DataFrame, labels: pd.Series, splitter: Splitter) -> None:
        codes = splitter.codes
        width, circuit = self._circuit()
        encoder = TableEncoder(width, mix=True, seed=self.seed)
        angles = encoder.learn_from(frame, codes, np.arange(len(frame)))

        def encode(rows: np.ndarray, learning: np.ndarray) -> np.ndarray:
            return clone(encoder).learn_from(frame.iloc[rows], codes[rows], learning)

        loss = ("squared" if width == "all" else "hinge") if self.loss == "auto" else self.loss
        landmarks = self.landmarks
        if landmarks == "auto":
            landmarks = AUTO_LANDMARKS.get(loss) if len(frame) > FULL_KERNEL_ROWS else None
        shared = "weights", "initial", "steps", "bandwidth", "C", "shots", "class_weight", "positive", "seed"
        settings = circuit | {name: getattr(self, name) for name in shared}
        svm = QSVM(loss=loss, landmarks=landmarks, **settings)
        self.svm_ = svm.fit(angles, labels, splitter=splitter, encode=encode)
        self.encoder_ = encoder

    def _circuit(self) -> tuple[Width, dict[str, Any]]:
        """How many angles to encode, and the settings by which `QSVM` builds a circuit for them."""
        choice = self.feature_map
        if isinstance(self.qubits, str):
            if self.qubits.lower() != "all":
                raise ValueError(f'qubits must be a whole number or "all"; got {self.qubits!r}.')
            if not isinstance(choice, str) or choice.lower() == "packed":
                raise ValueError(
                    'With qubits="all" the table decides the width, so feature_map must name a map with one '
                    'angle a qubit, such as "z" or "zz".'
                )
            name = "z" if choice == "auto" else choice.lower()
            return "all", {"feature_map": name, "reps": 1, "entanglement": "linear"}
        width = require_count("qubits", self.qubits)
        if isinstance(choice, str):
            choice = "packed" if choice == "auto" else choice.lower()
            return width * (width + 1) // 2 if choice in ("packed", "rbf") else width, {"feature_map": choice}
        kernel = make_kernel(choice, width)
        if self.weights is None:
            require_named_weights(kernel.circuit)
        return data_width(kernel, self.weights), {"feature_map": choice}

    def _held_out_scores(
        self, frame: pd.DataFrame, labels: pd.Series, codes: np.ndarray, folds: list[Fold]
    ) -> np.ndarray:
        """Each fold's benign rows, as scored by a model with our settings that never saw them."""
        scores = []
        settings = {"bandwidth": self.svm_.bandwidth_, "C": self.C_, "landmarks": self.svm_.landmarks}
        if isinstance(self.class_weight, dict):  # a partial one is refused in a fold that lacks its class
            settings["class_weight"] = self.class_weight_
        for train, test in progress(folds, "Setting the threshold"):
            model = clone(self).set_params(**settings)
            own_codes = np.unique(codes[train], return_inverse=True)[1]
            model._fit_scores(frame.iloc[train], labels.iloc[train], Splitter(own_codes))
            model.benign_ = self.benign_[np.unique(codes[train])]
            scores.append(model._scores(model.decision_function(frame.iloc[test])))
        return np.concatenate(scores)

    def _set_threshold(self, scores: np.ndarray, source: str, rate: float) -> None:
        _require_benign_class(self.benign_)
        self.threshold_, about = choose_threshold(scores, rate)
        self.calibration_ = about | {"source": source}

    def _learn_what_is_usual(self, frame: pd.DataFrame, codes: np.ndarray) -> None:
        columns, rows = self.encoder_.columns_, stratified_sample(codes, 3 * REFERENCE_ROWS, self.seed)
        numbers = columns.read(frame.iloc[rows])
        is_date = np.isin(columns.sources_, columns.numeric_[columns.dates_])  # every later date is new
        compared = np.flatnonzero(~is_date & ~np.isnan(numbers).all(axis=0))
        self.familiarity_ = Familiarity.learn(numbers, compared, self.seed)
        usual = numbers[self.benign_[codes[rows]]] if self.benign_.any() else numbers
        self.typical_benign_ = pd.DataFrame(usual).quantile(0.5, interpolation="lower").to_numpy(float)

    def _decision_on_numbers(self) -> Callable[[np.ndarray], np.ndarray]:
        """The decision function on the numbers that `ColumnEncoder.read` gives."""
        code, expansion = self.encoder_.to_angles_, self.svm_.expansion_
        outputs: Callable[[np.ndarray], np.ndarray] = expansion.outputs
        if isinstance(code, Thermometer) and self.svm_.feature_map == "z" and not self.kernel_.shots:
            outputs = expansion.on_thermometer(code.columns, code.angles)
        return lambda numbers: self.svm_.decide(outputs(code(numbers)))

    def _in_blocks(self, X: Any, work: Callable[[np.ndarray], Any]) -> list[Any]:
        """`work` on the numbers of one block of rows after another, on all cores and in flat memory."""
        results: list[Any] = []
        for batch in progress(row_batches(as_frame(X)), "Scoring"):
            numbers = self.encoder_.columns_.read(batch)
            blocks = np.array_split(numbers, len(numbers) // SCORED_ROWS + 1)
            if len(blocks) == 1:  # starting threads would take longer than a few rows do
                results.append(work(numbers))
            else:
                done = dict(run_tasks(work, blocks, "Scoring", workers=thread_count(), prefer="threads"))
                results += [done[place] for place in range(len(blocks))]
        return results

    def _scores(self, decisions: np.ndarray) -> np.ndarray:
        """The best harmful class's lead over the best benign one; with none benign, over the runner-up."""
        if decisions.ndim == 1:
            return decisions if self.benign_[0] else -decisions
        if not self.benign_.any():
            return np.ptp(np.sort(decisions, axis=1)[:, -2:], axis=1)
        return decisions[:, ~self.benign_].max(axis=1) - decisions[:, self.benign_].max(axis=1)

    def _detect(self, decide: Callable[..., Any], reasons: int, numbers: np.ndarray) -> dict[str, np.ndarray]:
        decisions = decide(numbers)
        scores = self._scores(decisions)
        flagged = (scores > self.threshold_) & self.benign_.any()
        found = {"score": scores, "flagged": flagged, "unfamiliar": self.familiarity_.unfamiliar(numbers)}
        if len(self.classes_) > 2:
            found["predicted"] = self.classes_[winners(decisions)]
        if reasons:
            found["reasons"] = np.full(len(numbers), "", object)
        if reasons and flagged.any():
            found["reasons"][flagged] = self._reasons(decide, numbers[flagged], reasons)
        return found

    def _reasons(self, decide: Callable[..., Any], numbers: np.ndarray, count: int) -> list[str]:
        """For each row, the columns whose typical benign value, put in alone, would lower its score most."""
        names = getattr(self, "feature_names_in_", np.array([f"x{i}" for i in range(self.n_features_in_)]))
        scores, falls = self._scores(decide(numbers)), np.zeros((len(numbers), len(names)))
        sources = self.encoder_.columns_.sources_
        for source in np.unique(sources):
            check_stop()
            changed = np.where(sources == source, self.typical_benign_, numbers)
            if len(rows := np.flatnonzero((changed != numbers)[:, sources == source].any(axis=1))):
                falls[rows, source] = scores[rows] - self._scores(decide(changed[rows]))
        largest = np.argsort(-falls, axis=1, kind="stable")[:, :count]
        return ["; ".join(names[top[fall[top] > ROUNDING]]) for fall, top in zip(falls, largest, strict=True)]


def make_classifier(qubits: Width = 7, **settings: Any) -> QuantumClassifier:
    """A scikit-learn classifier for any labelled table; `QuantumClassifier` lists the settings."""
    return QuantumClassifier(qubits, **settings)


def _threshold_folds(splitter: Splitter, benign: np.ndarray, rate: float) -> list[Fold]:
    """Training rows, and the benign rows held out from them. In time order, the later periods."""
    _require_benign_class(benign)
    is_benign, folds, held_out = benign[splitter.codes], [], 0
    splits = splitter.split(np.arange(len(is_benign)), 10 if len(is_benign) <= SHORT_TABLE else 5)
    if splitter.times is not None:
        splits = splits[len(splits) // 2 :]
    for train, test in reversed(splits):
        if is_benign[test].any() and len(set(is_benign[train])) == 2:
            folds.append((train, test[is_benign[test]]))
            held_out += int(is_benign[test].sum())
            if held_out * rate >= ENOUGH_FALSE_POSITIVES:
                break
    require_benign_rows(held_out, rate)
    return folds


def _require_benign_class(benign: np.ndarray) -> None:
    if not benign.any():
        raise InputError(
            "A false-positive rate needs a class to detect, or a benign one.", {"positive": "CLASS"}
        )


def require_benign_rows(rows: int, rate: float) -> None:
    """A rate of 1 in n cannot be read from fewer than n rows."""
    if not (isinstance(rate, Real) and 0 < float(rate) < 1):
        raise ValueError(f"The false-positive rate must lie between 0 and 1, as 0.01 for 1%; got {rate!r}.")
    if rows < (needed := ceil(1 / rate - 1e-9)):
        problem = f"A false-positive rate of {100 * rate:g}% needs at least {needed:,} benign rows"
        lowest = [{"false_positive_rate": ceil(1000 / rows) / 1000}] if rows > 1 else []
        raise InputError(f"{problem}, and there are {rows:,}.", *lowest)


def choose_threshold(benign_scores: np.ndarray, rate: float) -> tuple[float, dict[str, Any]]:
    """The threshold, and the 95% interval of the share of fresh benign rows that will exceed it.

    A fresh row exceeds the k-th highest of n scores with a chance of k/(n + 1), whatever their distribution.
    """
    rows = len(benign_scores)
    require_benign_rows(rows, rate)
    k = rate * (rows + 1)
    low, high = betaincinv(k, rows + 1 - k, [0.025, 0.975]).tolist()
    about = {"false_positive_rate": float(rate), "rows": rows, "low": low, "high": high}
    return float(np.quantile(benign_scores, 1 - rate, method="weibull") + ROUNDING), about


@dataclass
class Familiarity:
    """How far a row is from the nearest of a sample of training rows, in standard deviations of rank.

    Every column counts alike, useful or not, since one that was constant in training says most about a new
    kind of row. Beyond a column's range, where ranks stop, the distance goes on growing. An empty cell
    lies below the range.
    """

    scaler: Scaler
    references: np.ndarray
    limit: float

    @classmethod
    def learn(cls, numbers: np.ndarray, columns: np.ndarray, seed: int | None) -> Self:
        """`numbers` is a sample of the training rows. 1% of them lie beyond the limit."""
        columns = columns[:: len(columns) // KEPT_COLUMNS + 1]
        scaler = Scaler.unweighted(numbers, columns, extrapolate=True)
        scaler.weights = 1 / (replace(scaler, empty_rank=0.5)(numbers).std(axis=0) + LEAST_SPREAD)
        points = np.random.default_rng(seed).permutation(np.unique(scaler(numbers), axis=0))
        references = points[:REFERENCE_ROWS].astype(np.float32)
        distances = _squared_distances(points, references)
        np.fill_diagonal(distances, np.inf)  # a reference is not its own neighbour
        nearest = distances.min(axis=0) if len(points) > 1 else [0.0]
        return cls(scaler, references, float(np.quantile(nearest, FAMILIAR_SHARE)) * 1.001 + 0.001)

    def unfamiliar(self, numbers: np.ndarray) -> np.ndarray:
        points = self.scaler(numbers)
        far = self._far_from(self.references[:FIRST_REFERENCES], points)
        far[far] = self._far_from(self.references, points[far])
        return far

    def _far_from(self, references: np.ndarray, points: np.ndarray) -> np.ndarray:
        return _squared_distances(points, references).min(axis=0) > self.limit


def _squared_distances(points: np.ndarray, references: np.ndarray) -> np.ndarray:
    """References × points."""
    references = references.astype(float)
    distances = (-2 * references) @ points.T
    distances += np.vecdot(references, references)[:, None]
    distances += np.einsum("ij,ij->i", points, points)
    return distances
