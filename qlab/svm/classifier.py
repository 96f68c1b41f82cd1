"""A detector for raw columns: the table encoder, a QSVM, and a threshold."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted, validate_data

from qlab._base.advice import spell
from qlab._base.checks import require_count
from qlab._base.progress import progress
from qlab._base.workers import blocks, check_stop, map_tasks, thread_count
from qlab.quantum.maps import MAPS, plain_name
from qlab.quantum.resolve import (
    KERNEL_NAMES,
    Description,
    data_width,
    is_trained,
    require_named_weights,
    resolve_kernel,
)
from qlab.svm.columns import TableEstimator, as_frame, require_usable_column
from qlab.svm.detection import ROUNDING, HeldOut, choose_threshold, describe, require_benign_rows
from qlab.svm.encoding import BLOCK_ROWS, TableEncoder, Width, fit_encoders
from qlab.svm.expansion import Expansion
from qlab.svm.familiarity import REFERENCE_ROWS, Familiarity
from qlab.svm.folds import (
    ClassWeight,
    Fold,
    Splitter,
    copy_groups,
    encode_labels,
    stratified_sample,
    without_test_copies,
)
from qlab.svm.projection import rounded
from qlab.svm.qsvm import QSVM, Encoded, KernelClassifier
from qlab.svm.saving import read_model, storable
from qlab.svm.solvers import Loss, winners
from qlab.svm.thermometer import Thermometer, ThermometerKernel
from qlab.tables.cells import listing
from qlab.tables.labels import benign_classes, positive_class, require_positive

FULL_KERNEL_ROWS = 10_000
AUTO_LANDMARKS = {"hinge": 1000, "squared": 2500}
MOST_ROWS = 9000  # within the margin of the squared hinge; their matrix takes 324 MB
THERMOMETER_C = (0.25, 1.5)  # for noisy labels, and for all others; a higher C ranks the far tail worse
SHORT_TABLE = 8000  # rows, up to which there are six folds, not four, so that their models lack fewer rows
FOLD_ENTRIES = 115_000_000  # of the Gram matrices of the folds that are trained at once
# Folds are scored until so many benign rows lie above the threshold. Its rate then has a standard error of
# a tenth, or of a fifth for a model with so many support vectors that each fold is slow to train.
FALSE_POSITIVES, FALSE_POSITIVES_IF_SLOW, SLOW_SUPPORT = 90, 25, 4000
# The folds' models are not the stored one, so this many of their scores tell as much as one of its own.
FOLD_NOISE = 2
SCORED_ROWS = 1100  # the most that one thread scores at a time


@storable
@dataclass(eq=False, repr=False)
class QuantumClassifier(KernelClassifier, TableEstimator):
    """What `make_classifier` gives: a classifier and detector for a table's raw columns.

    Parameters
    ----------
    qubits, feature_map, false_positive_rate, cross_validate, positive, class_weight, seed
        See `make_classifier`.
    bandwidth, C, loss, landmarks, shots, weights, initial, steps
        See `make_classifier`.

    Attributes
    ----------
    classes_, positive_
        The classes, and the one to detect. That is None unless `positive` or the names of two classes tell.
    benign_ : ndarray of bool
        Which of the classes are not flagged.
    threshold_ : float
        `detect` flags the scores above it.
    calibration_ : dict or None
        The chosen rate, the number and source of the rows that set the threshold, and the 95% interval
        (`low`, `high`) of the true rate.
    encoder_ : TableEncoder
        From columns to angles.
    svm_ : QSVM
        From angles to scores.
    """

    qubits: Width = 7
    _: KW_ONLY
    feature_map: Description = "auto"
    loss: Loss | Literal["auto"] = "auto"
    landmarks: int | Literal["auto"] | None = "auto"
    class_weight: ClassWeight = "auto"
    false_positive_rate: float | None = None
    cross_validate: bool = False

    def fit(
        self, X: Any, y: ArrayLike, groups: ArrayLike | None = None, times: ArrayLike | None = None
    ) -> Self:
        """Train on all rows. With a false-positive rate, also set the threshold and measure the detection.

        Parameters
        ----------
        X : DataFrame or array
            Numbers, text, dates and empty cells.
        y : array-like
            The class of each row.
        groups : array-like, optional
            A value for each row, such as its family or host. A group is held out as a whole.
        times : array-like, optional
            A date or number for each row. Rows are then scored by models of earlier rows only.
        """
        frame = as_frame(X)
        validate_data(self, frame, skip_check_array=True)
        self.classes_, codes = encode_labels(y, len(frame))
        require_usable_column(frame)
        named = y if isinstance(y, pd.Series) else self.classes_
        self.positive_ = positive_class(named, self.positive)
        benign = benign_classes(self.classes_, self.positive_)
        self.benign_ = np.array([label in benign for label in self.classes_.tolist()])
        splitter = Splitter.of(frame, codes, groups, times, self.seed)
        folds = self._held_out_folds(frame, splitter)  # first, since too few rows are an error

        self.encoder_, self.svm_ = self._untrained_parts(len(frame))
        weights = self.svm_._begin(self.classes_, codes, None)
        self._train(frame, splitter, weights)
        self._learn_what_is_usual(frame, codes)
        self.threshold_ = self.offset_ = 0.0
        self.calibration_: dict[str, Any] | None = None
        self.held_out_: HeldOut | None = None
        if folds:
            self._measure(frame, splitter, weights, self._enough_folds(folds, codes), groups is not None)
        self.origin_ = {}
        return self

    def calibrate(self, known_good: Any, false_positive_rate: float = 0.01) -> Self:
        """Set `threshold_` from benign rows of your own.

        Parameters
        ----------
        known_good : DataFrame or array
            Benign rows on which the model was not trained. A rate of 1 in n needs at least n of them.
        false_positive_rate : float
            The share of such rows that may be flagged.
        """
        scores = self._scores(self._unshifted_decisions(known_good))
        self._require_benign_class()
        self.threshold_, self.calibration_ = choose_threshold(scores, false_positive_rate, "known-good rows")
        self.offset_ = self.threshold_
        return self

    def detect(self, X: Any, reasons: int = 0) -> pd.DataFrame:
        """Score and flag new rows.

        Parameters
        ----------
        X : DataFrame or array
            Rows with the training columns. A DataFrame may hold them in any order, and others besides.
        reasons : int
            For each flagged row, name so many of the columns that raised its score most.

        Returns
        -------
        DataFrame
            The `score` of each row, which is higher for the class to detect; whether it is `flagged`; and
            whether it is `unfamiliar`, or far from the training rows. Of more than two classes, one is also
            `predicted`. If none of those is benign, nothing is flagged, and `score` is that class's lead.
        """
        check_is_fitted(self, "threshold_")
        require_count("reasons", reasons, 0)
        if len(self.classes_) == 2:
            self._require_benign_class()
        elif not self.benign_.any():
            warnings.warn(self.summary(), stacklevel=2)
        frame = as_frame(X)
        parts = self._in_blocks(frame, partial(self._detect, self._decision_on_numbers(), reasons))
        found = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return pd.DataFrame(found, frame.index)

    def decision_function(self, X: Any) -> np.ndarray:
        """As in scikit-learn, so above 0 for `classes_[1]`, which need not be the class to detect.

        The threshold is taken off, so that wrappers such as `OneVsRestClassifier` keep it.

        Parameters
        ----------
        X : DataFrame or array
            Rows with the training columns.
        """
        return self._shifted(self._unshifted_decisions(X), self.offset_)

    def predict(self, X: Any) -> np.ndarray:
        """The class of each row. It is a benign one unless `detect` flags the row.

        Parameters
        ----------
        X : DataFrame or array
            Rows with the training columns.
        """
        return self._predicted(self._unshifted_decisions(X))

    def angles(self, X: Any) -> np.ndarray:
        """The rows as `kernel_` takes them.

        Parameters
        ----------
        X : DataFrame or array
            Rows with the training columns.
        """
        check_is_fitted(self, "threshold_")
        return np.asarray(self.encoder_.transform(X))

    def summary(self) -> str:
        """What the model flags, how much it detected on held-out rows, and any warning, in plain words."""
        check_is_fitted(self, "threshold_")
        if not self.benign_.any():
            problem = f"The names {listing(self.classes_, 6)} do not tell which class is benign"
            advice = f"To flag one, train with {spell(positive='CLASS')}."
            return f"{problem}, so the model names a class and flags nothing. {advice}"
        target = repr(str(self.positive_))
        if self.positive_ is None:
            target = f"anything but {listing(self.classes_[self.benign_].astype(str).tolist())}"
        return describe(target, self.threshold_, self.calibration_, self.held_out_)

    @property
    def detection_(self) -> pd.DataFrame | None:
        """The share `detected` on held-out rows and its 95% interval (`low`, `high`), by false-positive rate.

        The rates are 0.1%, 1%, 5% and the chosen one, where there are enough benign rows. It is None for a
        model that was trained without `false_positive_rate` or `cross_validate`.
        """
        return self.held_out_.table() if self.held_out_ else None

    @property
    def kernel_(self) -> Any:
        """The kernel on the `angles`, with its circuit and the chosen bandwidth."""
        return self.svm_.kernel_

    # Training

    def _untrained_parts(self, rows: int) -> tuple[TableEncoder, QSVM]:
        """The encoder and the SVM, with every "auto" but those of the search settled."""
        settings = {field.name: getattr(self, field.name) for field in fields(KernelClassifier)}
        svm = QSVM(self.feature_map, class_weight=self.class_weight, **settings)
        wide = str(self.qubits).lower() == "all"
        width = self._choose_wide_map(svm) if wide else self._choose_narrow_map(svm)
        if self.loss != "auto":
            svm.loss = self.loss
        if self.landmarks != "auto":
            svm.landmarks = self.landmarks
        elif svm.loss == "squared_hinge":
            svm.max_rows = MOST_ROWS
        elif rows > FULL_KERNEL_ROWS:
            svm.landmarks = AUTO_LANDMARKS.get(svm.loss)
        if _has_closed_form(svm, width) and svm.loss == "squared_hinge" and str(self.C) == "auto":
            svm.C = THERMOMETER_C
        return TableEncoder(width, mix=True, seed=self.seed), svm

    def _map_name(self, default: str) -> str | None:
        name = plain_name(self.feature_map) if isinstance(self.feature_map, str) else None
        if name == "auto":
            return default
        return name if name in KERNEL_NAMES else None

    def _choose_wide_map(self, svm: QSVM) -> Width:
        name = self._map_name("z")
        if name is None or (name in MAPS and (MAPS[name].columns_a_pair or MAPS[name].columns_a_qubit > 1)):
            raise ValueError(
                'With qubits="all" the table decides the width, so feature_map must name a map with one '
                'angle a qubit, such as "z" or "zz".'
            )
        svm.set_params(feature_map=name, reps=1, entanglement="linear", loss="squared_hinge")
        return "all"

    def _choose_narrow_map(self, svm: QSVM) -> Width:
        qubits = require_count('qubits, if not "all",', self.qubits)
        name = self._map_name("packed")
        svm.feature_map = name or self.feature_map
        # The classical twin gets the angles of the packed map.
        kernel = resolve_kernel("packed" if name == "rbf" else svm.feature_map, qubits=qubits)
        if is_trained(kernel):
            raise ValueError(
                "This kernel was trained on other columns than the encoder will make. Give it to `QSVM` with "
                "those columns, or give this classifier the untrained circuit and its `weights`."
            )
        if name is None:
            svm.feature_map = kernel
            if self.weights is None and hasattr(kernel, "circuit"):
                require_named_weights(kernel.circuit)
        return data_width(kernel, self.weights)

    def _encode(
        self, encoder: TableEncoder, frame: pd.DataFrame, codes: np.ndarray, learning: Any
    ) -> Encoded:
        """The whole frame, under an encoder and a kernel that learn from the rows `learning` alone."""
        closed_form = _has_closed_form(self.svm_, encoder.components)
        (inputs,) = fit_encoders([encoder], frame, codes, learning, levels=closed_form)
        if closed_form:  # the solver of the squared hinge keeps 32 bits anyway
            fast = self.svm_.loss == "squared_hinge" and self.svm_.landmarks is None
            kernel = ThermometerKernel(encoder.to_angles_, precision=np.float32 if fast else float)
            return Encoded(kernel, inputs)
        return Encoded(self.svm_._kernel(inputs[learning], codes[learning]), inputs)

    def _train(self, frame: pd.DataFrame, splitter: Splitter, weights: np.ndarray) -> None:
        svm, codes, rows = self.svm_, splitter.codes, np.arange(len(frame))
        training = self._encode(self.encoder_, frame, codes, rows)

        def encode(tuned: np.ndarray, learning: np.ndarray) -> Encoded:
            return self._encode(clone(self.encoder_), frame.iloc[tuned], codes[tuned], learning)

        svm._tune(training, partial(splitter.for_tuning, rows, learns=True), encode, codes, weights)
        trained = svm._solve(training, codes, weights)
        if isinstance(trained.kernel, ThermometerKernel):  # the model keeps the circuit that this stands for
            anchors = self.encoder_.to_angles_.to_angles(trained.anchors)
            kernel = svm._kernel(anchors, codes).replace(bandwidth=svm.bandwidth_)
            trained = Expansion(kernel, anchors, trained.solution)
        svm.expansion_, svm.kernel_, svm.support_ = trained, trained.kernel, trained.solution.support
        svm.n_features_in_, svm._positive = trained.anchors.shape[1], self.positive_

    def _learn_what_is_usual(self, frame: pd.DataFrame, codes: np.ndarray) -> None:
        columns, rows = self.encoder_.columns_, stratified_sample(codes, 3 * REFERENCE_ROWS, self.seed)
        numbers = columns.read(frame.iloc[rows])
        is_date = np.isin(columns.sources_, columns.numeric_[columns.dates_])  # every later date is new
        compared = np.flatnonzero(~is_date & ~np.isnan(numbers).all(axis=0))
        self.familiarity_ = Familiarity.learn(numbers, compared, self.seed)
        usual = numbers[self.benign_[codes[rows]]] if self.benign_.any() else numbers
        quantiles = pd.DataFrame(usual).quantile([0.4, 0.5, 0.6], interpolation="lower")
        low, middle, high = quantiles.to_numpy(float)
        self.typical_benign_ = rounded(middle, high / 2 - low / 2)

    # The threshold and the report

    def _require_benign_class(self) -> None:
        if not self.benign_.any():
            require_positive(self.classes_)

    def _held_out_folds(self, frame: pd.DataFrame, splitter: Splitter) -> list[Fold]:
        """The folds that set the threshold and measure the detection. In time order, the later periods."""
        rate = self.false_positive_rate
        if rate is None and not self.cross_validate:
            return []
        self._require_benign_class()
        is_benign = self.benign_[splitter.codes]
        count = 6 if len(is_benign) <= SHORT_TABLE else 4
        if splitter.times is None:
            splits = splitter.split(np.arange(len(is_benign)), count)
        else:
            splits = splitter.split(np.arange(len(is_benign)), 2 * count - 1)
            splits = splits[len(splits) // 2 :]
        splits = without_test_copies(splits[::-1], copy_groups(frame))
        folds = [(train, test) for train, test in splits if 0 < is_benign[train].sum() < len(train)]
        if rate is not None:
            require_benign_rows(sum(int(is_benign[test].sum()) for _, test in folds), rate)
        return folds

    def _enough_folds(self, folds: list[Fold], codes: np.ndarray) -> list[Fold]:
        """The first folds whose benign rows settle the threshold. A long table does not need them all."""
        is_slow = len(self.svm_.support_) > SLOW_SUPPORT
        benign_rows = np.cumsum([self.benign_[codes[test]].sum() for _, test in folds])
        false_positives = benign_rows * min(self.false_positive_rate or 1, 0.01)
        last = np.searchsorted(false_positives, FALSE_POSITIVES_IF_SLOW if is_slow else FALSE_POSITIVES)
        return folds[: last + 1]

    def _measure(
        self, frame: pd.DataFrame, splitter: Splitter, weights: np.ndarray, folds: list[Fold], grouped: bool
    ) -> None:
        """Score each fold by an encoder and an SVM that never saw it, with the settings that were chosen."""
        codes, rate = splitter.codes, self.false_positive_rate

        def score(fold: Fold) -> np.ndarray:
            train, test = fold
            kernel, inputs = self._encode(clone(self.encoder_), frame, codes, train)
            model = self.svm_._solve(Encoded(kernel, inputs[train]), codes[train], weights[train])
            return self._scores(model.solution.decisions(model.outputs(inputs[test]), len(self.classes_)))

        matrix_rows = len(folds[0][0])
        if self.svm_.max_rows:  # the stages leave out most rows that are no support vectors
            matrix_rows = min(matrix_rows, 2 * len(self.svm_.support_))
        workers = int(np.clip(FOLD_ENTRIES // matrix_rows**2, 1, min(thread_count(), 3)))
        scores = np.concatenate(map_tasks(score, folds, "Scoring held-out rows", workers=workers))
        tested = np.concatenate([test for _, test in folds])
        is_benign = self.benign_[codes[tested]]
        group_size = splitter.group_size(tested) if grouped else 1.0
        if rate is not None:
            chosen = choose_threshold(scores[is_benign], rate, "held-out rows", FOLD_NOISE * group_size)
            self.threshold_, self.calibration_ = chosen
            self.offset_ = self.threshold_
        if is_benign.any() and not is_benign.all():
            self.held_out_ = HeldOut.measure(scores[is_benign], scores[~is_benign], rate, group_size)

    # Scoring

    def _decision_on_numbers(self) -> Callable[[np.ndarray], np.ndarray]:
        """The SVM's decision function on the numbers that `ColumnEncoder.read` gives."""
        convert, model = self.encoder_.to_angles_, self.svm_.expansion_
        if isinstance(convert, Thermometer) and _has_closed_form(self.svm_, "all"):
            kernel = ThermometerKernel(convert, self.kernel_.bandwidth)
            model = Expansion(kernel, convert.to_levels(model.anchors), model.solution)
            convert = convert.levels
        return lambda numbers: model.solution.decisions(model.outputs(convert(numbers)), len(self.classes_))

    def _unshifted_decisions(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "threshold_")
        return np.concatenate(self._in_blocks(as_frame(X), self._decision_on_numbers()))

    def _shifted(self, decisions: np.ndarray, offset: float) -> np.ndarray:
        """The decisions, with `offset` in favour of the benign classes."""
        if decisions.ndim == 2:
            return decisions + offset * self.benign_
        return decisions + (offset if self.benign_[1] else -offset)

    def _predicted(self, decisions: np.ndarray) -> np.ndarray:
        offset = self.threshold_ if decisions.ndim == 1 else self.offset_
        return self.classes_[winners(self._shifted(decisions, offset))]

    def _in_blocks(self, frame: pd.DataFrame, work: Callable[[np.ndarray], Any]) -> list[Any]:
        """`work` on the numbers of one block of rows after another, on all cores and in flat memory."""
        results = []
        for rows in progress(blocks(len(frame), BLOCK_ROWS), "Scoring"):
            numbers = self.encoder_.columns_.read(frame.iloc[rows])
            self.encoder_.columns_._warn_of_emptied(numbers)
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
            found["predicted"] = self._predicted(decisions)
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
        for source in np.unique(sources[self.encoder_.to_angles_.columns]):
            check_stop()
            changed = np.where(sources == source, self.typical_benign_, numbers)
            if len(rows := np.flatnonzero((changed != numbers)[:, sources == source].any(axis=1))):
                falls[rows, source] = scores[rows] - self._scores(decide(changed[rows]))
        largest = np.argsort(-falls, axis=1, kind="stable")[:, :count]
        return ["; ".join(names[top[fall[top] > ROUNDING]]) for fall, top in zip(falls, largest, strict=True)]

    # Stored models

    @staticmethod
    def _upgrade(attributes: dict[str, Any], version: int) -> dict[str, Any]:
        """In version 1 the decision function ignored the threshold, and such a model scores as it did."""
        return attributes | {"offset_": 0.0, "held_out_": None}

    def _try_out(self) -> np.ndarray:
        self.summary()
        names = getattr(self, "feature_names_in_", range(self.n_features_in_))
        numbers = self.encoder_.columns_.read(pd.DataFrame(np.nan, [0], names))
        scores = self._detect(self._decision_on_numbers(), 0, numbers)["score"]
        return np.append(scores, [self.threshold_, self.offset_])


def _has_closed_form(svm: QSVM, width: Width) -> bool:
    return width == "all" and svm.feature_map == "z" and not svm.shots and svm.weights is None


def make_classifier(qubits: Width = 7, **settings: Any) -> QuantumClassifier:
    """A scikit-learn classifier and detector for any labelled table.

    It takes numbers, text, dates and empty cells, and any number of classes. Besides `fit`, `predict` and
    `decision_function`, the model has `detect`, `calibrate`, `summary` and `save`.

    Parameters
    ----------
    qubits : int or "all"
        "all" gives every useful column qubits of its own, in a thermometer code. It scores best, trains
        fastest, and is what `qlab train` uses. A number projects the columns onto the angles of an entangled
        circuit with that many qubits, which suits experiments and devices.
    **settings
        Any of the following.

    Other Parameters
    ----------------
    false_positive_rate : float, optional
        Set the threshold so that this share of held-out benign rows exceeds it, such as 0.01, and measure
        the held-out detection. Without it the threshold is 0, which aims at accuracy.
    cross_validate : bool, default False
        Measure the held-out detection even without a rate, as for a model that `calibrate` will follow.
    positive : object, optional
        The class to detect, such as "Tor", if its name does not say so. Accuracy alone needs none.
    class_weight : dict, "balanced", "auto" or None, default "auto"
        As in `SVC`, such as {"attack": 5}. "auto" lifts a class outnumbered r to 1 by √(r/3), if r exceeds 3.
    feature_map : str, circuit, path, function or kernel, default "auto"
        As for `QSVM`, such as "zz". "auto" is "packed" on a number of qubits, and "z" on "all". There it must
        be a name, and the map has one repetition and entangles neighbours only. "rbf" is the classical twin
        of either. A circuit or a kernel sets the width itself.
    bandwidth, C : float, list of float or "auto", default "auto"
        The factor on the angles, and the penalty on errors. A list, such as [1, 10], is searched by
        cross-validation, and so is "auto". For the Z map on "all", whose angles are scaled to the table,
        "auto" is a bandwidth of 3 and a C of 0.25 or 1.5.
    loss : {"auto", "hinge", "squared_hinge", "squared"}, default "auto"
        As for `QSVM`. "auto" is "hinge" on a number of qubits, and "squared_hinge" on "all".
    landmarks : int, "auto" or None, default "auto"
        A number, such as 500, asks for Nyström's approximation, and None for the full kernel. With "auto",
        the squared hinge trains in stages, as under `max_rows=9000` of `QSVM`. The other losses take 1,000
        (hinge) or 2,500 landmarks beyond 10,000 rows.
    shots : int, optional
        Sample each kernel entry so many times, such as 1000. By default the kernel is exact.
    weights : parameters or their names, optional
        Those parameters of your circuit that take no data, such as "w". Each `fit` trains them on its own
        training rows. [] says that all take data.
    initial : array-like, optional
        The weights' starting values.
    steps : int, default 50
        The most gradients that their training may take.
    seed : int or None, default 0
        For the encoder, folds, samples and shots.

    Returns
    -------
    QuantumClassifier
        Not yet trained.

    Examples
    --------
    >>> flows = pd.DataFrame({"packets": range(200), "proto": ["tcp", "udp"] * 100})
    >>> labels = np.where(flows["packets"] < 150, "normal", "attack")
    >>> model = make_classifier("all", false_positive_rate=0.05).fit(flows, labels)
    >>> new = pd.DataFrame({"proto": ["udp", "tcp"], "packets": [20, 180]})
    >>> model.detect(new, reasons=1)[["flagged", "reasons"]].to_numpy().tolist()
    [[False, ''], [True, 'packets']]
    >>> model.detection_.index.tolist()  # 150 benign rows are too few for 0.1%
    [0.01, 0.05]
    >>> make_classifier(3, feature_map="zz", C=[1, 10]).fit(flows, labels).predict(new).tolist()
    ['normal', 'attack']
    """
    return QuantumClassifier(qubits, **settings)


def load(path: str | Path) -> Any:
    """Read the classifier or `QSVM` that `model.save` or `qlab train` stored. Nothing in the file is run.

    Parameters
    ----------
    path : str or Path
        The file, from this release or an earlier one.
    """
    return read_model(path)
