"""A detector for raw columns: the table encoder, a QSVM that tunes itself, and a threshold."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import betaincinv
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted, validate_data

from qlab._base.advice import InputError
from qlab._base.checks import require_count, require_number
from qlab._base.progress import progress
from qlab._base.workers import blocks, check_stop, map_tasks
from qlab.quantum.resolve import Description, data_width, require_named_weights, resolve_kernel
from qlab.svm.columns import TableEstimator, as_frame
from qlab.svm.encoding import BLOCK_ROWS, KEPT_COLUMNS, Scaler, TableEncoder, Thermometer, Width, fit_encoders
from qlab.svm.folds import ClassWeight, Fold, Splitter, encode_labels, stratified_sample
from qlab.svm.qsvm import QSVM, KernelClassifier
from qlab.svm.saving import read_model, storable
from qlab.svm.solvers import Loss, winners
from qlab.tables.labels import harmless_class, positive_class

FULL_KERNEL_ROWS = 10_000
AUTO_LANDMARKS = {"hinge": 1000, "squared": 2500}
SCORED_ROWS = 1100  # the most that one thread scores at a time
SHORT_TABLE = 5000  # rows, up to which the threshold gets ten folds, whose models are closer to the final one
ENOUGH_FALSE_POSITIVES = 200  # with so many above the threshold, more folds would hardly move it
ROUNDING = 1e-9  # a row's score can differ by this much between batches, and equal rows must be flagged alike
REFERENCE_ROWS = 1000
FIRST_REFERENCES = 64  # most rows are near one of these, and need no look at the others
FAMILIAR_SHARE = 0.99
LEAST_SPREAD = 0.05  # or a column that hardly varies would outweigh all others


@storable
@dataclass(eq=False, repr=False)
class QuantumClassifier(KernelClassifier, TableEstimator):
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

    qubits: Width = 7
    _: KW_ONLY
    feature_map: Description = "auto"
    loss: Loss | Literal["auto"] = "auto"
    landmarks: int | Literal["auto"] | None = "auto"
    class_weight: ClassWeight = "auto"
    false_positive_rate: float | None = None

    def fit(
        self, X: Any, y: ArrayLike, groups: ArrayLike | None = None, times: ArrayLike | None = None
    ) -> Self:
        """Rows that are held out, for tuning or the threshold, follow `groups` or `times` as in `compare`."""
        frame = as_frame(X)
        validate_data(self, frame, skip_check_array=True)
        classes, codes = encode_labels(y, len(frame))
        splitter = Splitter.of(frame, codes, groups, times, self.seed)
        positive = positive_class(y if isinstance(y, pd.Series) else classes, self.positive)
        benign = classes == harmless_class(classes) if positive is None else classes != positive
        rate = self.false_positive_rate
        folds = [] if rate is None else _threshold_folds(splitter, benign, rate)

        width, svm = self._untrained_svm(len(frame))
        encoder = TableEncoder(width, mix=True, seed=self.seed)
        (angles,) = fit_encoders([encoder], frame, codes, np.arange(len(frame)))

        def encode(rows: np.ndarray, learning: np.ndarray) -> np.ndarray:
            return fit_encoders([clone(encoder)], frame.iloc[rows], codes[rows], learning)[0]

        svm.set_params(positive=positive).fit(angles, classes[codes], splitter=splitter, encode=encode)
        self.encoder_, self.svm_ = encoder, svm
        self.classes_, self.positive_, self.benign_ = classes, positive, benign
        self._learn_what_is_usual(frame, codes)
        self.threshold_, self.origin_ = 0.0, {}
        self.calibration_: dict[str, Any] | None = None
        if rate is not None:
            scores = self._held_out_scores(frame, classes[codes], folds)
            self.threshold_, self.calibration_ = choose_threshold(scores, rate, "held-out rows")
        return self

    def calibrate(self, known_good: Any, false_positive_rate: float = 0.01) -> Self:
        """Set `threshold_` from benign rows of your own, on which the model was not trained."""
        scores = self._scores(self.decision_function(known_good))
        _require_benign_class(self.benign_)
        self.threshold_, self.calibration_ = choose_threshold(scores, false_positive_rate, "known-good rows")
        return self

    def detect(self, X: Any, reasons: int = 0) -> pd.DataFrame:
        """A row for each row of X: its `score`, and whether it is `flagged` and `unfamiliar`.

        A higher score speaks for the class to detect. Of more than two classes, one is also `predicted`.
        `reasons` asks for so many of the columns that raised a flagged row's score most.
        """
        check_is_fitted(self, "threshold_")
        require_count("reasons", reasons, 0)
        frame = as_frame(X)
        parts = self._in_blocks(frame, partial(self._detect, self._decision_on_numbers(), reasons))
        found = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return pd.DataFrame(found, frame.index)

    def decision_function(self, X: Any) -> np.ndarray:
        """As in scikit-learn, so higher for `classes_[1]`, which need not be the class to detect."""
        check_is_fitted(self, "svm_")
        return np.concatenate(self._in_blocks(as_frame(X), self._decision_on_numbers()))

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

    @property
    def kernel_(self) -> Any:
        return self.svm_.kernel_

    def _try_out(self) -> np.ndarray:
        names = getattr(self, "feature_names_in_", range(self.n_features_in_))
        return np.append(self.detect(pd.DataFrame(np.nan, [0], names))["score"], self.threshold_)

    def _untrained_svm(self, rows: int) -> tuple[Width, QSVM]:
        """How many angles to encode, and the SVM that takes them."""
        wide = isinstance(self.qubits, str) and self.qubits.lower() == "all"
        settings = {field.name: getattr(self, field.name) for field in fields(KernelClassifier)}
        svm = QSVM(self.feature_map, class_weight=self.class_weight, **settings)
        svm.loss = ("squared" if wide else "hinge") if self.loss == "auto" else self.loss
        if self.landmarks != "auto":
            svm.landmarks = self.landmarks
        elif rows > FULL_KERNEL_ROWS:
            svm.landmarks = AUTO_LANDMARKS.get(svm.loss)
        name = self.feature_map.lower() if isinstance(self.feature_map, str) else None
        if wide:
            if name is None or name == "packed":
                raise ValueError(
                    'With qubits="all" the table decides the width, so feature_map must name a map with one '
                    'angle a qubit, such as "z" or "zz".'
                )
            svm.feature_map = "z" if name == "auto" else name
            return "all", svm.set_params(reps=1, entanglement="linear")
        qubits = require_count('qubits, if not "all",', self.qubits)
        if name is not None:
            svm.feature_map = "packed" if name == "auto" else name
            return qubits * (qubits + 1) // 2 if svm.feature_map in ("packed", "rbf") else qubits, svm
        kernel = resolve_kernel(self.feature_map, qubits=qubits)
        if self.weights is None:
            require_named_weights(kernel.circuit)
        return data_width(kernel, self.weights), svm

    def _held_out_scores(self, frame: pd.DataFrame, labels: np.ndarray, folds: list[Fold]) -> np.ndarray:
        """Each fold's benign rows, as scored by a model with our settings that never saw them."""
        svm, scores = self.svm_, []
        model = clone(self).set_params(false_positive_rate=None, positive=self.positive_)
        model.set_params(
            bandwidth=svm.bandwidth_, C=svm.C_, landmarks=svm.landmarks, class_weight=svm.class_weight_
        )
        for train, test in progress(folds, "Setting the threshold"):
            model.fit(frame.iloc[train], labels[train])
            scores.append(model._scores(model.decision_function(frame.iloc[test])))
        return np.concatenate(scores)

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
        solution, sums = expansion.solution, None
        if isinstance(code, Thermometer) and self.svm_.feature_map == "z" and not self.kernel_.shots:
            sums = code.z_map_sums(self.kernel_.bandwidth, expansion.anchors, solution.weights)

        def decide(numbers: np.ndarray) -> np.ndarray:
            outputs = sums(code(numbers)) + solution.intercept if sums else expansion.outputs(code(numbers))
            return solution.decisions(outputs, len(self.classes_))

        return decide

    def _in_blocks(self, frame: pd.DataFrame, work: Callable[[np.ndarray], Any]) -> list[Any]:
        """`work` on the numbers of one block of rows after another, on all cores and in flat memory."""
        results = []
        for rows in progress(blocks(len(frame), BLOCK_ROWS), "Scoring"):
            numbers = self.encoder_.columns_.read(frame.iloc[rows])
            parts = np.array_split(numbers, len(numbers) // SCORED_ROWS + 1)
            results += map_tasks(work, parts, "Scoring")
        return results

    def _scores(self, decisions: np.ndarray) -> np.ndarray:
        """The top harmful class's lead over the top benign one. With no benign class, the winner's lead."""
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
        names = np.array(self.encoder_.columns_.names_ or [f"x{i}" for i in range(self.n_features_in_)])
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


def load(path: str | Path) -> Any:
    """The classifier or `QSVM` that `model.save(path)` or `qlab train` stored."""
    return read_model(path)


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
    require_number("The false-positive rate", rate, 0, 1)
    if rows < (needed := ceil(1 / rate - 1e-9)):
        problem = f"A false-positive rate of {100 * rate:g}% needs at least {needed:,} benign rows"
        lowest = [{"false_positive_rate": ceil(1000 / rows) / 1000}] if rows > 1 else []
        raise InputError(f"{problem}, and there are {rows:,}.", *lowest)


def choose_threshold(benign_scores: np.ndarray, rate: float, source: str) -> tuple[float, dict[str, Any]]:
    """The threshold, and the 95% interval of the share of fresh benign rows that will exceed it.

    A fresh row exceeds the k-th highest of n scores with a chance of k/(n + 1), whatever their distribution.
    """
    rows = len(benign_scores)
    require_benign_rows(rows, rate)
    k = rate * (rows + 1)
    low, high = betaincinv(k, rows + 1 - k, [0.025, 0.975]).tolist()
    about = {"false_positive_rate": float(rate), "source": source, "rows": rows, "low": low, "high": high}
    return float(np.quantile(benign_scores, 1 - rate, method="weibull") + ROUNDING), about


@storable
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
