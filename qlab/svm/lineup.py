"""Line up the two sides of a comparison: which models take part, on which angles, with how many trials."""

from dataclasses import dataclass
from typing import Any

from qlab.quantum import Kernel, feature_map
from qlab.quantum.maps import MAP_NAMES
from qlab.quantum.resolve import QUANTUM_NAMES, is_function, is_trained
from qlab.svm.candidates import TRIALS, BoostedTrees, KernelModel, Model, StoredModel, UsersEstimator, View
from qlab.svm.encoding import Width
from qlab.svm.listed import as_list, exact_kernel, is_estimator, read_listed
from qlab.svm.problem import Problem, trained_columns
from qlab.svm.thermometer import THERMOMETER_STEPS

SIDES = ("quantum", "classical")
CLASSICAL = ("rbf", "linear", "polynomial", "sigmoid", "trees", "rbf wide")
CEILING = "trees on all columns"
STORED = "qlab train"
FULLY_ENTANGLED = 16  # qubits; beyond them, only circuits of near neighbours can be simulated in good time
RAW_TRIALS = 9  # more, where the columns can be angles as they are

Sources = dict[str, Any]


@dataclass
class LineUp:
    """The settings of `compare` that shape its models."""

    problem: Problem
    qubits: Width
    encode: bool
    reps: int | None
    entanglement: Any

    def models(self, quantum: Any, classical: Any, also: Any) -> list[Model]:
        """Both sides' models, with equal budgets, and then those that are reported beside the verdict."""
        ours, theirs = self._sources(quantum, classical, also)
        if self.qubits == "all" and ("packed" in ours.values() or "rbf wide" in theirs.values()):
            raise ValueError('"packed" and "rbf wide" need a number of qubits, and cannot take "all".')
        models = [self._circuit(name, source) for name, source in ours.items() if not is_estimator(source)]
        # The others get one angle a qubit or, beside the user's circuits alone, as many as the first of them.
        angles: View = self.qubits
        if models and not any(source in QUANTUM_NAMES for source in ours.values()):
            angles = models[0].view
        models += [
            self._model(name, "quantum", ours[name], angles) for name in ours if is_estimator(ours[name])
        ]
        for name, source in theirs.items():
            models.append(self._model(name, "classical", source, angles))
        models += self._missing_rivals(models, angles)
        _even_budgets(models, self.problem.data.notes)
        return models + self._references(models)

    def _sources(self, quantum: Any, classical: Any, also: Any) -> tuple[Sources, Sources]:
        usual_quantum, usual_classical = self._usual_names()
        ours = read_listed(usual_quantum if quantum is None else quantum, QUANTUM_NAMES, "quantum")
        theirs = read_listed(usual_classical if classical is None else classical, CLASSICAL, "classical")
        joining = {}
        if as_list(also):
            joining = read_listed(also, (*QUANTUM_NAMES, *CLASSICAL), "also", [*ours, *theirs])
        names = [*SIDES, CEILING, STORED, *ours, *theirs, *joining]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"Each model needs a name of its own; {min(repeated)!r} is used twice.")
        for name, source in joining.items():
            side = theirs if _is_classical(source) else ours
            side[name] = source
        return ours, theirs

    def _usual_names(self) -> tuple[list[str], list[str]]:
        if self.qubits == "all":
            return ["z", "zz"], ["rbf", "trees"]
        quantum = [*MAP_NAMES, "projected"]
        if self.encode and self.qubits < self.problem.width and self.qubits <= FULLY_ENTANGLED:
            quantum.append("packed")
        return quantum, [name for name in CLASSICAL if name != "rbf wide"]  # that joins with the packed map

    def _layout(self, source: Any) -> Any:
        is_wide = self.qubits == "all" or self.qubits > FULLY_ENTANGLED
        if self.entanglement is None and is_wide and isinstance(source, str):
            return "linear"
        return self.entanglement

    def _circuit(self, name: str, source: Any) -> Model:
        reps = self.reps
        if source == "packed" or (self.qubits == "all" and reps is None):
            reps = 1

        def build(width: int) -> Kernel:
            size = {"qubits" if self.encode else "columns": width}
            return exact_kernel(source, reps=reps, entanglement=self._layout(source), **size)

        kernel = build(THERMOMETER_STEPS if self.qubits == "all" else self.qubits)  # about a fold's widest
        if is_trained(kernel):
            trained_columns(self.problem.data.frame, kernel, name)
            self.problem.data.notes.append(f"{name!r} is trained, so it gets the columns as they are.")
            return KernelModel(name, "quantum", kernel, "given" if self.encode else self.qubits)
        if self.qubits == "all" and (isinstance(source, str) or is_function(source)):
            if kernel.num_features != THERMOMETER_STEPS:
                raise ValueError(
                    f'With qubits="all", {name!r} must give a circuit with one parameter a qubit.'
                )
            return KernelModel(name, "quantum", kernel, "all", build=build)
        return self._fixed_circuit(name, source, kernel)

    def _fixed_circuit(self, name: str, source: Any, kernel: Kernel) -> Model:
        angles = kernel.num_features
        if not self.encode and angles != self.qubits:
            raise ValueError(f"X has {self.qubits} columns, but the circuit {name!r} takes {angles}.")
        if angles > kernel.circuit.num_qubits and source not in QUANTUM_NAMES:
            self.problem.data.notes.append(f"All {angles} parameters of {name!r} take data.")
        return self._svm(name, "quantum", kernel, angles)

    def _model(self, name: str, side: str, source: Any, angles: View) -> Model:
        """An estimator, or a classical model of ours."""
        seed = self.problem.splitter.seed
        if is_estimator(source):
            model = UsersEstimator(name, side, source, angles, seed=seed)
            model.trials = len(model.settings())
            return model
        if source == "trees":
            sees_all = isinstance(angles, str) or self.problem.width <= angles
            return BoostedTrees(name, side, source, "columns" if sees_all else angles, seed=seed)
        if not isinstance(source, str):
            raise ValueError(f"classical must hold names or scikit-learn classifiers; got {name!r}.")
        if source == "rbf wide" and self.encode:
            angles = feature_map("packed", int(self.qubits), 1, self._layout("packed")).num_parameters
        return self._svm(name, side, source.removesuffix(" wide"), angles)

    def _svm(self, name: str, side: str, source: Any, angles: View) -> Model:
        raw = self.problem.raw
        tries_raw = self.encode and raw is not None and raw.shape[1] == angles
        return KernelModel(name, side, source, angles, TRIALS + RAW_TRIALS * tries_raw, tries_raw=tries_raw)

    def _missing_rivals(self, models: list[Model], angles: View) -> list[Model]:
        """A tuned RBF kernel on any angles that a quantum model gets, and no classical model of ours."""
        rivalled = {model.view for model in models if model.source in CLASSICAL}
        if any(model.source == "trees" for model in models):
            rivalled.add(angles)
        rivals = []
        for model in models:
            if model.side == "quantum" and model.view not in rivalled:
                rivalled.add(model.view)
                name = "rbf wide" if model.name == "packed" else f"rbf on {model.view} angles"
                rivals.append(self._svm(name, "classical", "rbf", model.view))
        return rivals

    def _references(self, models: list[Model]) -> list[Model]:
        """What one would use in practice. The classical side's trees may already be the ceiling's."""
        seed = self.problem.splitter.seed
        trials = next((model.trials for model in models if model.view == "columns"), TRIALS)
        references: list[Model] = [BoostedTrees(CEILING, "ceiling", "trees", "columns", trials, seed)]
        if self.encode:
            references.append(StoredModel(STORED, "stored", self.problem, "table", 0, seed))
        return references


def _even_budgets(models: list[Model], notes: list[str]) -> None:
    """Give both sides as many trials as the one that asks for more. A user's estimator keeps its own."""
    spent = {side: sum(model.trials for model in models if model.side == side) for side in SIDES}
    side = min(SIDES, key=spent.__getitem__)
    missing = max(spent.values()) - spent[side]
    if not missing:
        return
    flexible = [model for model in models if model.side == side and not is_estimator(model.source)]
    if not flexible:
        notes.append(f"The {side} side has fewer trials, since an estimator's settings cannot be added to.")
    total = missing + sum(model.trials for model in flexible)
    for position, model in enumerate(flexible):
        model.trials = total // len(flexible) + (position < total % len(flexible))


def _is_classical(source: Any) -> bool:
    """Whether it is such a name, or an estimator with no feature map at any depth of a pipeline or search."""
    if not is_estimator(source):
        return source in CLASSICAL
    parts = [source, *source.get_params().values()]
    owners = [getattr(part, "__self__", part) for part in parts]  # as in SVC(kernel=kernel.evaluate)
    return all(getattr(owner, "feature_map", "rbf") == "rbf" for owner in owners)
