"""A fitted classifier whose kernel is measured on a device or a noise model."""

from __future__ import annotations

from contextlib import suppress
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted

from qlab import hardware
from qlab._base.storage import content_hash
from qlab.hardware.ledger import FAILED, PLAN_FILE, UNSENT, Ledger
from qlab.hardware.request import SPENDING_LIMITS, find_rows, same_rows
from qlab.quantum import Kernel
from qlab.svm.folds import encode_labels
from qlab.svm.nystroem import choose_landmarks, fit_on_landmarks
from qlab.svm.qsvm import _checked_weights
from qlab.svm.solvers import Solution, fit_svm, winners

MOST_SCORE_NOISE = 0.5  # in margins


class Piece(NamedTuple):
    """Some of the rows that were asked for, and their positions in the run that measured them."""

    run: hardware.Result
    found: np.ndarray
    positions: np.ndarray


class MeasuredClassifier(ClassifierMixin):
    """Keeps a model's encoder, kernel and C, and fits its SVM again on measured values.

    Only `submit` spends quota, and it pays for each row once. Predicting collects what was submitted.
    A large C magnifies the noise of pairs, so it is lowered where that would swamp the scores: see `C_`.

    Parameters
    ----------
    model : QSVM or QuantumClassifier
        A fitted model with a quantum kernel.
    X, y : array-like or DataFrame, and array-like
        Its training rows and labels, or some of them.
    folder : path
        Where the runs are kept. The same call in a later process finds them again.
    sample_weight : array-like, optional
        The rows' weights. A model does not store them, so one that was fitted with weights needs them here.
    **options
        Keywords of `qlab.hardware.submit`, such as `backend`, `method`, `tiles` and `budget_seconds`.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from qlab import QSVM
    >>> X, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
    >>> model = QSVM("z", reps=1, bandwidth=1, C=1).fit(X, y)
    >>> with TemporaryDirectory() as folder:
    ...     measured = MeasuredClassifier(model, X, y, folder=folder, backend="fake_manila")
    ...     sent = measured.submit(), measured.submit([[0.2], [0.8]])
    ...     measured.predict([[0.2], [0.8]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self, model: Any, X: Any, y: Any, *, folder: str | Path, sample_weight: Any = None, **options: Any
    ) -> None:
        self._svm = getattr(model, "svm_", model)
        check_is_fitted(self._svm)
        if not isinstance(getattr(self._svm, "kernel_", None), Kernel):
            raise ValueError("Only a QSVM or a make_classifier with a quantum kernel can be measured.")
        self.model = model
        self.folder = Path(folder).expanduser()
        self.options = options
        angles = _training_angles(model, X, y)
        self.classes_, codes = encode_labels(y, len(angles))
        if self.classes_.tolist() != model.classes_.tolist():
            raise ValueError(f"y has the classes {self.classes_}, but the model has {model.classes_}.")
        if self._svm.weighted_ and sample_weight is None:
            raise ValueError(
                "The model was fitted with sample_weight, which it does not store. Pass the same "
                "sample_weight here, or the measured model would be another one."
            )
        class_weights = np.array([self._svm.class_weight_[label] for label in self.classes_.tolist()])
        weights = class_weights[codes] * _checked_weights(sample_weight, len(codes))
        self._rows = np.flatnonzero(weights > 0)  # the others need no measuring
        self._angles = angles[self._rows]
        self._codes = codes[self._rows]
        self._weights = weights[self._rows]
        self._compared = np.arange(len(self._rows))  # the rows that the others are compared with
        if self._svm.landmarks is not None:
            self._compared = choose_landmarks(self._angles, self._svm.landmarks, self._svm.seed)

    def plan(self, X_new: Any = None) -> hardware.Plan:
        """The plan and the price of what `submit` would send.

        Parameters
        ----------
        X_new : array-like or DataFrame, optional
            New rows, once the training rows are collected. Without them, the training rows are meant.
        """
        options = {name: value for name, value in self.options.items() if name not in SPENDING_LIMITS}
        _, request = self._request(X_new)
        return hardware.plan(**options | request)

    def submit(self, X_new: Any = None, **limits: float | None) -> hardware.Status:
        """Send the rows that have not been sent yet, and give the status of their run.

        Parameters
        ----------
        X_new : array-like or DataFrame, optional
            New rows, once the training rows are collected. Without them, the training rows are meant. The
            rows of a run that was cancelled, has failed or was not wholly sent count as not sent.
        **limits
            `budget_seconds` and `quota_seconds`, for this call alone.
        """
        folder, request = self._request(X_new)
        return hardware.submit(folder=folder, **self.options | limits | request)

    def collect(self, X_new: Any = None, wait: float = 0) -> hardware.Result:
        """Fetch the run of the training rows, or of new rows.

        Parameters
        ----------
        X_new : array-like or DataFrame, optional
            Rows that `submit` has sent. The result's `test` has a line for each, even if they went in several
            runs. Its status and plan are then those of one run, and of an unfinished one if there is any.
        wait : float
            The most seconds to wait for each run.
        """
        if X_new is None:
            folder, request = self._request(None)
            if hardware.saved_plan(folder) is None:
                raise hardware.IncompleteRun("There is no run of the training rows. Only submit() sends one.")
            return self._collected(folder, request["X_train"], request["X_test"], wait)
        rows = np.asarray(self.model.angles(X_new), float)
        pieces, unfinished = self._find(rows, wait)
        if unfinished:
            return unfinished[0]
        result = copy(pieces[0].run)
        vars(result).update(test=self._joined(pieces, rows), raw_test=self._joined(pieces, rows, "raw_"))
        return result

    @property
    def support_(self) -> np.ndarray:
        """The training rows that a new row is compared with."""
        return self._rows[self._compared[self._solution.support]]

    @cached_property
    def C_(self) -> float:
        """The model's C, halved until the noise of measured pairs moves a score by under half the margin."""
        run, C = self._training, self._svm.C_
        # Landmarks leave the noise out already, and a run of format 1 or 2 must keep its support vectors.
        if self._svm.landmarks is not None or not len(run.plan.inputs.calibration_values):
            return C
        entry_noise = np.sqrt(np.mean((run.train - run.unrepaired_train) ** 2))
        while True:
            weights = fit_svm(run.train, self._codes, C * self._weights, self._svm.loss).weights
            if entry_noise * np.linalg.norm(weights, axis=0).max() < MOST_SCORE_NOISE:
                return C
            C /= 2

    def decision_function(self, X: Any) -> np.ndarray:
        """The SVM's outputs on measured values, in the form of the model's own `decision_function`.

        Parameters
        ----------
        X : array-like or DataFrame
            Any rows that `submit` has sent, in any order. Others raise `IncompleteRun`.
        """
        decisions = self._decisions(X)
        return decisions if self.model is self._svm else self.model._shifted(decisions, self.model.offset_)

    def predict(self, X: Any) -> np.ndarray:
        """The class of each row. A model that has a threshold keeps it.

        Parameters
        ----------
        X : array-like or DataFrame
            Any rows that `submit` has sent, in any order. Others raise `IncompleteRun`.
        """
        decisions = self._decisions(X)
        if self.model is self._svm:
            return self.classes_[winners(decisions)]
        return self.model._predicted(decisions)

    def _decisions(self, X: Any) -> np.ndarray:
        solution = self._solution
        rows = np.asarray(self.model.angles(X), float)
        pieces, unfinished = self._find(rows)
        if unfinished:
            raise _not_measured(pieces, rows, "".join(f"\n{run.folder}: {run}" for run in unfinished))
        outputs = solution.outputs(self._joined(pieces, rows))
        return solution.decisions(outputs, len(self.classes_))

    @cached_property
    def _training(self) -> hardware.Result:
        run = self.collect()
        _ = run.diagonals  # an unfinished run raises here, and so is not remembered
        return run

    @cached_property
    def _solution(self) -> Solution:
        run, loss = self._training, self._svm.loss
        penalties = self.C_ * self._weights
        if self._svm.landmarks is None:
            return fit_svm(run.train, self._codes, penalties, loss)
        return fit_on_landmarks([run.test], run.unrepaired_train, self._codes, penalties, loss)

    @property
    def _support_angles(self) -> np.ndarray:
        return self._angles[self._compared[self._solution.support]]

    def _collected(self, folder: Path, train: np.ndarray, test: Any, wait: float) -> hardware.Result:
        Ledger(folder).plan.require_for(self._svm.kernel_, train, test)
        return hardware.collect(folder, wait=wait, service=self.options.get("service"))

    def _ledgers(self) -> list[Ledger]:
        """The runs of new rows. A folder without a plan is one whose submission was refused."""
        return [Ledger(path.parent) for path in sorted(self.folder.glob(f"new-*/{PLAN_FILE}"))]

    def _find(self, rows: np.ndarray, wait: float = 0) -> tuple[list[Piece], list[hardware.Result]]:
        """The finished runs that have these rows and, if some are still missing, the unfinished ones."""
        missing = np.ones(len(rows), bool)
        pieces, unfinished = [], []
        # The run of exactly these rows comes first, and the training run last.
        ledgers = sorted(self._ledgers(), key=lambda ledger: not same_rows(ledger.plan.inputs.test, rows))
        for ledger in [*ledgers, None]:
            held = ledger.plan.inputs.test if ledger else self._angles
            positions = find_rows(rows, held)
            found = missing & (positions >= 0)
            if not found.any():
                continue
            run = (
                self._collected(ledger.folder, self._support_angles, held, wait) if ledger else self._training
            )
            if run.complete:
                pieces.append(Piece(run, found, positions[found]))
                missing[found] = False
            else:
                unfinished.append(run)
        if missing.any() and not unfinished:
            raise _not_measured(pieces, rows, " Only submit(X) sends them.")
        return pieces, unfinished if missing.any() else []

    def _joined(self, pieces: list[Piece], rows: np.ndarray, prefix: str = "") -> np.ndarray:
        """The entries between the rows and the support vectors: corrected, or with the prefix "raw_"."""
        entries = np.empty((len(rows), len(self.support_)))
        for run, found, positions in pieces:
            if run is self._training and self._svm.landmarks is None:
                entries[found] = getattr(run, f"{prefix}train")[np.ix_(positions, self._solution.support)]
            else:
                entries[found] = getattr(run, f"{prefix}test")[positions]
        return entries

    def _request(self, X_new: Any) -> tuple[Path, dict[str, Any]]:
        """The folder and the arguments of the run that `submit` sends."""
        request = {"circuit": self._svm.kernel_}
        if X_new is None:
            test = None if self._svm.landmarks is None else self._angles
            return self.folder / "train", request | {"X_train": self._angles[self._compared], "X_test": test}
        folder, rows = self._unsent(np.asarray(self.model.angles(X_new), float))
        request |= {"X_train": self._support_angles, "X_test": rows, "test_only": True}
        if self._training.plan.inputs.method != "pairs":
            request["reference"] = self._training
        return folder, request

    def _unsent(self, rows: np.ndarray) -> tuple[Path, np.ndarray]:
        """The rows that no sound run has, and their folder. A call that is repeated finds its own run."""
        ledgers = self._ledgers()
        sound = [ledger.plan.inputs.test for ledger in ledgers if not ledger.having(*UNSENT, *FAILED)]
        fresh = rows[find_rows(rows, np.vstack([self._angles, *sound])) < 0]
        # A hash alone would miss rows whose angles another machine rounds differently.
        for wanted in (rows, fresh):
            for ledger in ledgers:
                if same_rows(ledger.plan.inputs.test, wanted):
                    return ledger.folder, wanted
        return self.folder / f"new-{len(fresh)}-{content_hash(fresh)[:8]}", fresh


def _not_measured(pieces: list[Piece], rows: np.ndarray, advice: str) -> Exception:
    missing = len(rows) - sum(len(piece.positions) for piece in pieces)
    return hardware.IncompleteRun(f"{missing:,} of the {len(rows):,} rows are not measured.{advice}")


def _training_angles(model: Any, X: Any, y: ArrayLike) -> np.ndarray:
    """The angles that the SVM was fitted on. `angles(X)` would leak labels through target encoding."""
    angles = np.asarray(model.angles(X), float)
    if hasattr(model, "encoder_"):
        with suppress(ValueError):  # too few rows to have been the encoder's own
            encoder = clone(model.encoder_)
            cross_fitted = encoder.fit_transform(X, y)
            if same_rows(encoder.transform(X), angles):
                return np.asarray(cross_fitted, float)
    return angles
