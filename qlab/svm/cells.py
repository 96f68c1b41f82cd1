"""One cell of a sweep: a kernel on a split. Cells are saved as they finish, so that a sweep resumes."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn import config_context
from sklearn.svm import SVC, SVR

from qlab import hardware
from qlab._base.metrics import classification_scores, regression_scores
from qlab._base.provenance import versions
from qlab._base.storage import cache_folder, content_hash, read_json, write_json
from qlab._base.workers import check_stop, run_tasks
from qlab.quantum import FidelityKernel, Kernel
from qlab.svm.candidates import diagnose, shown_rows
from qlab.svm.paper import classical_kernel
from qlab.svm.saving import circuit_to_json

SIZE = ["train", "test", "qubits"]
SETTINGS = ["reps", "entanglement", "bandwidth", "noise", "mitigate", "shots", "C"]
SETTINGS += ["column_scaling", "component_scaling"]
MOST_ENTRIES = 2**27  # a gigabyte; beyond it libsvm computes a classical kernel, slowly in little memory
KIND, VERSION = "qlab grid cell", 1

Row = dict[str, Any]


class Inputs(NamedTuple):
    """What an SVM is trained and tested on, and what the results say about how that was made."""

    about: Row
    train: np.ndarray
    test: np.ndarray
    kernel: str = "precomputed"  # or the name of one of libsvm's, if these are rows and not matrices


class Cell(NamedTuple):
    """One kernel on one split. All shot counts and all C share its simulation.

    A *variant* is a cell that has its kernel and settings, but no `angles` and `labels` yet.
    """

    about: Row  # its columns in the results
    kernel: Kernel | str  # a name stands for one of `SVC`'s, with its defaults
    fingerprint: str  # tells its saved scores from those of another kernel of that name
    C: list[float]
    shots: Sequence[int | None] = (None,)
    noise: Any = None
    angles: Sequence[np.ndarray] = ()  # of the training rows, then of the test rows
    labels: Sequence[np.ndarray] = ()  # class codes, or floats for a regression
    diagnostics: bool = False

    def memory(self, train: int, test: int) -> int:
        entries = train * (train + test)
        if isinstance(self.kernel, str):
            return 8 * min(entries, MOST_ENTRIES)
        return self.kernel.state_bytes(train + test) + 8 * entries * min(len(self.shots), 2)

    def key(self) -> str:
        """Names the saved scores. It changes with the data, the settings, the code and the libraries."""
        return content_hash(versions(), self._replace(kernel="", noise=None))

    def score(self) -> list[Row]:
        """A row of the results for each shot count and C, or one with the reason why there is none."""
        rows = []
        try:
            for inputs in self._inputs():
                about = self.about | inputs.about | self._diagnosis(inputs)
                rows += [about | {"C": C} | self._fit(inputs, C) for C in self.C]
                del inputs  # or its matrices would be held while the next are made
        except ValueError as error:
            if self.noise is None:
                raise ValueError(
                    f"The cell {name_of(self.about, SIZE + SETTINGS)} failed: {error}"
                ) from error
            return [self.about | {"reason": str(error)}]  # too deep or too wide for that noise
        return rows

    def _fit(self, inputs: Inputs, C: float) -> Row:
        check_stop()
        known, truth = self.labels
        # Filling a larger cache, or checking a matrix, would cost as much as the fit.
        settings = {
            "kernel": inputs.kernel,
            "C": C,
            "cache_size": 10 if inputs.kernel == "precomputed" else 200,
        }
        with config_context(assume_finite=True):
            if known.dtype.kind == "f":  # standardised, so that C means the same in any unit
                mean, scale = known.mean(), known.std() or 1.0
                predicted = SVR(**settings).fit(inputs.train, (known - mean) / scale).predict(inputs.test)
                return regression_scores(truth, mean + scale * predicted)
            predicted = SVC(**settings).fit(inputs.train, known).predict(inputs.test)
        return classification_scores(truth, predicted, max(known.max(), truth.max()) + 1)

    def _diagnosis(self, inputs: Inputs) -> Row:
        """Of the matrix that the SVM gets, beside the grid's RBF kernel on the same angles."""
        if not self.diagnostics or self.kernel in ("linear", "polynomial", "sigmoid"):
            return {}
        train = self.angles[0]
        shown = shown_rows(len(train))
        rbf = classical_kernel("rbf", _usual_gamma(train), 0, train[shown])
        K = rbf if self.kernel == "rbf" else inputs.train[shown, shown]
        fidelities = isinstance(self.kernel, FidelityKernel) and self.noise is None
        return diagnose(K, rbf, self.labels[0][shown], fidelities)

    def _inputs(self) -> Iterator[Inputs]:
        train, test = self.angles
        if isinstance(self.kernel, str):
            yield _classical_inputs(self.kernel, train, test)
        elif self.noise is None:
            yield from self._simulated(self.kernel.replace().with_scale(train))
        else:
            noisy = partial(hardware.noisy_matrices, self.kernel.with_scale(train), train, test, self.noise)
            for shots in self.shots:
                about = {"shots": shots, "backend": f"noise model, {_measured(shots)}"}
                yield Inputs(
                    about, *noisy(shots=shots, mitigate=self.about["mitigate"], seed=self.about["seed"])
                )

    def _simulated(self, kernel: Kernel) -> Iterator[Inputs]:
        A, B = map(kernel.states, self.angles)
        exact_train = exact_test = None
        if len(self.shots) > 1:  # for one shot count, no exact matrix is held beside the sampled one
            exact_train, exact_test = kernel.from_states(A), kernel.from_states(B, A)
        for shots in self.shots:
            about: Row = {"shots": shots, "backend": f"simulator, {_measured(shots)}"}
            if kernel.truncation_error:
                about["backend"] = f"simulator, max_bond {kernel.max_bond}, {shots or 'no'} shots"
                about["truncation_error"] = kernel.truncation_error
            draw = kernel.replace(shots=shots, seed=self.about["seed"]).from_states
            yield Inputs(about, draw(A, exact=exact_train), draw(B, A, exact=exact_test))


def _measured(shots: int | None) -> str:
    return f"{shots} shots" if shots else "exact"


def _usual_gamma(train: np.ndarray) -> float:
    """scikit-learn's "scale"."""
    return float(1 / (train.shape[1] * train.var())) if train.var() else 1.0


def _classical_inputs(name: str, train: np.ndarray, test: np.ndarray) -> Inputs:
    about = {"backend": "classical"}
    if len(train) * (len(train) + len(test)) > MOST_ENTRIES:
        return Inputs(about, train, test, "poly" if name == "polynomial" else name)
    matrix = partial(classical_kernel, name, 1.0 if name == "linear" else _usual_gamma(train), 0)
    return Inputs(about, matrix(train), matrix(test, train))


def fingerprint(kernel: Kernel) -> str:
    """QPY's bytes would not do, since they hold random identifiers."""
    try:
        gates = circuit_to_json(kernel.circuit) | {"name": ""}
    except ValueError:  # a gate has no standard form, so its cells are never taken for saved ones
        return uuid.uuid4().hex
    return content_hash(type(kernel).__name__, kernel.get_params() | {"circuit": gates})


def run_cells(cells: list[Cell], **options: Any) -> tuple[list[Row], int]:
    """The rows of all cells, and how many of them an earlier run had saved. `options` go to `run_tasks`."""
    paths = [cache_folder("grid") / f"{cell.key()}.json" for cell in cells]
    results: dict[int, list[Row]] = {}
    for position, path in enumerate(paths):
        with suppress(OSError, ValueError):  # a missing or damaged cell is computed again
            results[position] = read_json(path, KIND, VERSION)["scores"]
    resumed = sum("reason" not in row for rows in results.values() for row in rows)
    missing = [position for position in range(len(cells)) if position not in results]
    for task, rows in run_tasks(Cell.score, [cells[position] for position in missing], "Grid", **options):
        with suppress(OSError):  # a full disk costs the resuming, not the sweep
            write_json(paths[missing[task]], KIND, VERSION, {"scores": rows})
        results[missing[task]] = rows
    return [row for position in sorted(results) for row in results[position]], resumed


def name_of(row: Row, settings: list[str]) -> str:
    """A row's kernel, with those of these settings that it takes."""
    return ", ".join([row["kernel"], *(_phrase(name, row) for name in settings if name in row)])


def _phrase(setting: str, row: Row) -> str:
    value = row[setting]
    if value is None:
        return "exact" if setting == "shots" and "truncation_error" not in row else f"no {setting}"
    if setting in ("shots", "qubits"):
        return f"{value:,} {setting}"
    return f"{setting} {value:.10g}" if isinstance(value, float) else f"{setting} {value}"
