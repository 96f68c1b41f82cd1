"""A fitted classifier whose kernel is measured on a device or a noise model."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted

from qlab import hardware
from qlab._base.storage import content_hash
from qlab.hardware.planning import SPENDING_LIMITS, find_rows, same_rows
from qlab.quantum import Kernel
from qlab.svm.folds import encode_labels
from qlab.svm.nystroem import choose_landmarks, fit_on_landmarks
from qlab.svm.tuning import Solution, fit_svm, winners


class MeasuredClassifier(ClassifierMixin):
    """Keeps a model's encoder, kernel and C, and fits its SVM again on measured values.

    `model` is a fitted `QSVM` or `make_classifier`, and X and y are its training rows or some of them.
    A model does not keep its `sample_weight`, so give that again. `options` are those of `hardware.submit`.
    Only `submit` spends quota: predicting collects what was submitted. The runs are kept under `folder`,
    so the same line in a later process finds them again.
    """

    def __init__(
        self, model: Any, X: Any, y: Any, *, folder: str | Path, sample_weight: Any = None, **options: Any
    ) -> None:
        self._svm = getattr(model, "svm_", model)
        check_is_fitted(self._svm)
        if not isinstance(getattr(self._svm, "kernel_", None), Kernel):
            raise ValueError("Only a QSVM or a make_classifier with a quantum kernel can be measured.")
        self.model, self.folder, self.options = model, Path(folder).expanduser(), options
        angles = _training_angles(model, X, y)
        self.classes_, codes = encode_labels(y, len(angles))
        if self.classes_.tolist() != model.classes_.tolist():
            raise ValueError(f"y has the classes {self.classes_}, but the model has {model.classes_}.")
        class_weights = np.array([self._svm.class_weight_[label] for label in self.classes_.tolist()])
        weights = class_weights[codes] * (1 if sample_weight is None else np.asarray(sample_weight))
        self._rows = rows = np.flatnonzero(weights > 0)  # the others need no measuring
        self._angles, self._codes, self._weights = angles[rows], codes[rows], weights[rows]
        self._compared = np.arange(len(rows))  # the rows that the others are compared with
        if self._svm.landmarks is not None:
            self._compared = choose_landmarks(self._angles, self._svm.landmarks, self._svm.seed)

    def plan(self, X_new: Any = None) -> hardware.Plan:
        """The price of the training rows or, once those are collected, of new rows."""
        options = {name: value for name, value in self.options.items() if name not in SPENDING_LIMITS}
        return hardware.plan(**options | self._request(X_new)[1])

    def submit(self, X_new: Any = None, **limits: float | None) -> hardware.Status:
        """Send the training rows or, once those are collected, new rows. Each call has its own budget."""
        folder, request = self._request(X_new)
        return hardware.submit(folder=folder, **self.options | limits | request)

    def collect(self, X_new: Any = None, wait: float = 0) -> hardware.Result:
        """The run of the training rows, or of these new rows."""
        folder, request = self._request(X_new)
        if (saved := hardware.saved_plan(folder)) is None:
            rows, call = ("the training rows", "submit()") if X_new is None else ("these rows", "submit(X)")
            raise hardware.IncompleteRun(f"There is no run of {rows}. Only {call} sends one.")
        saved.require_for(request["circuit"], request["X_train"], request["X_test"])
        return hardware.collect(folder, wait=wait, service=self.options.get("service"))

    @property
    def support_(self) -> np.ndarray:
        """The training rows that a new row is compared with."""
        return self._rows[self._compared[self._refitted[1].support]]

    def decision_function(self, X: Any) -> np.ndarray:
        """As in scikit-learn, for any rows that `submit` has sent, in any order."""
        solution = self._refitted[1]
        return solution.decisions(solution.outputs(self._test_matrix(X)), len(self.classes_))

    def predict(self, X: Any) -> np.ndarray:
        """A model of two classes that has a threshold keeps it."""
        scores = self.decision_function(X)
        if getattr(self.model, "calibration_", None) and scores.ndim == 1:
            scores = scores - self.model.threshold_ * (1 if self.model.benign_[0] else -1)
        return self.classes_[winners(scores)]

    @cached_property
    def _refitted(self) -> tuple[hardware.Result, Solution]:
        run, penalties, loss = self.collect(), self._svm.C_ * self._weights, self._svm.loss
        if self._svm.landmarks is None:
            return run, fit_svm(run.train, self._codes, penalties, loss)
        return run, fit_on_landmarks([run.test], run.unrepaired_train, self._codes, penalties, loss)

    def _test_matrix(self, X: Any) -> np.ndarray:
        """Each row's entries, from the run of just these rows or else from any finished run that has it."""
        own, request = self._request(X)
        rows, waiting = request["X_test"], ""
        entries = np.full((len(rows), len(self.support_)), np.nan)
        for folder in sorted(self.folder.glob("new-*"), key=lambda folder: (folder != own, folder)):
            if not (unknown := np.isnan(entries[:, 0])).any():
                break
            if (saved := hardware.saved_plan(folder)) is None:  # its submission was refused
                continue
            positions = find_rows(rows, saved.inputs.test)
            if (found := unknown & (positions >= 0)).any():
                saved.require_for(request["circuit"], request["X_train"], saved.inputs.test)
                run = hardware.collect(folder, service=self.options.get("service"))
                if run.complete:
                    entries[found] = run.test[positions[found]]
                else:
                    waiting += f"\n{folder}: {run}"
        if missing := np.isnan(entries[:, 0]).sum():
            advice = waiting or " Only submit(X) sends them."
            raise hardware.IncompleteRun(f"{missing:,} of the {len(rows):,} rows are not measured.{advice}")
        return entries

    def _request(self, X_new: Any) -> tuple[Path, dict[str, Any]]:
        """The folder and the arguments of a run."""
        train = self._angles[self._compared]
        request = {"circuit": self._svm.kernel_, "X_train": train, "X_test": None}
        if X_new is None:
            if self._svm.landmarks is not None:
                request["X_test"] = self._angles
            return self.folder / "train", request
        (run, solution), new = self._refitted, np.asarray(self.model.angles(X_new), float)
        request |= {"X_train": train[solution.support], "X_test": new, "test_only": True}
        if run.plan.inputs.method != "pairs":
            request["reference"] = run
        # A hash alone would miss rows whose angles another machine rounds differently.
        for folder in self.folder.glob(f"new-{len(new)}-*"):
            if (saved := hardware.saved_plan(folder)) and same_rows(saved.inputs.test, new):
                return folder, request
        return self.folder / f"new-{len(new)}-{content_hash(new)[:8]}", request


def _training_angles(model: Any, X: Any, y: ArrayLike) -> np.ndarray:
    """The angles that the SVM was fitted on. `angles(X)` would leak labels through target encoding."""
    angles = np.asarray(model.angles(X), float)
    if hasattr(model, "encoder_"):
        with suppress(ValueError):  # too few rows to have been the encoder's own
            cross_fitted = (encoder := clone(model.encoder_)).fit_transform(X, y)
            if same_rows(encoder.transform(X), angles):
                return np.asarray(cross_fitted, float)
    return angles
