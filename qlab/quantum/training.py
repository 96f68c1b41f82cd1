"""Train a circuit's weights so that its kernel matches the labels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector
from qiskit_machine_learning.kernels import TrainableKernel
from scipy.optimize import minimize

from qlab._base.checks import require_count, require_memory
from qlab._base.progress import progress
from qlab._base.workers import blocks, check_stop, limited_blas, run_in_threads
from qlab.quantum.diagnostics import centred
from qlab.quantum.gram import SECONDS_PER_MULTIPLICATION, fidelity_matrix
from qlab.quantum.kernel import FidelityKernel
from qlab.quantum.states import Simulator, States, check_angles

STEPS_A_BATCH = 10
RESTART_SPREAD = 0.7  # radians
TASK_PRODUCTS = 2**30
Weights: TypeAlias = Sequence[Parameter | ParameterVector | str] | Parameter | ParameterVector | str


@dataclass(eq=False, repr=False)
class TrainableFidelityKernel(FidelityKernel, TrainableKernel):
    """A `FidelityKernel` with weights, for qiskit-machine-learning's `QuantumKernelTrainer`.

    `training_parameters` are parameters of the circuit, or their names. Columns bind the others, in order,
    and the bandwidth scales only those. `initial` holds the weights' values, and follows each assignment.
    """

    training_parameters: Any = ()
    initial: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.training_parameters = _find_weights(self.circuit, self.training_parameters)
        positions = {parameter: position for position, parameter in enumerate(self.circuit.parameters)}
        self._weight_positions = [positions.pop(weight) for weight in self.training_parameters]
        self._feature_positions = list(positions.values())
        self._num_features, self._training_parameters = len(positions), self.training_parameters
        if self.initial is not None:
            self.assign_training_parameters(self.initial)

    @property
    def parameter_values(self) -> np.ndarray:
        if self.initial is None:
            raise ValueError("The weights have no values yet. Train them, or pass initial.")
        return self._in_order(self.initial)

    def assign_training_parameters(self, parameter_values: Any) -> None:
        """One number for all weights, one for each in their order, or a dict of those that change.

        A key of the dict may be a whole vector or a name, as in Qiskit's `assign_parameters`.
        """
        self._configure({"initial": self._in_order(parameter_values)})

    def _in_order(self, given: Any) -> np.ndarray:
        count = self.num_training_parameters
        if isinstance(given, Mapping):
            by_weight = {}
            if isinstance(self.initial, np.ndarray):
                by_weight = dict(zip(self.training_parameters, self.initial, strict=True))
            for key, value in given.items():
                weights = _find_weights(self.circuit, key)
                if np.size(value) not in (1, len(weights)):
                    raise ValueError(f"{key} has {len(weights)} weights; got {np.size(value)} numbers.")
                by_weight.update(zip(weights, np.broadcast_to(value, len(weights)), strict=True))
            given = [by_weight.get(weight, np.nan) for weight in self.training_parameters]
        values = np.ravel(given).astype(float) if np.ndim(given) else np.full(count, float(given))
        if len(values) != count or not np.isfinite(values).all():
            raise ValueError(f"The {count} weights need a number each; got {np.isfinite(values).sum()}.")
        return values

    def bound(self) -> FidelityKernel:
        """A plain kernel, whose circuit has the present weights in it."""
        settings = self.get_params()
        del settings["training_parameters"], settings["initial"]
        values = dict(zip(self.training_parameters, self.parameter_values.tolist(), strict=True))
        return FidelityKernel(settings.pop("circuit").assign_parameters(values), **settings)

    def _alignment(self, X: np.ndarray, target: np.ndarray) -> tuple[float, np.ndarray]:
        """The exact kernel's alignment with the centred matrix `target`, and its gradient by the weights."""
        values = self._parameter_values(X)
        states, _ = self._simulator.states(values)
        K = fidelity_matrix(states)
        own = centred(K)
        # np.vdot would wake BLAS threads, which then spin against ours.
        square, product = np.einsum("ij,ij", own, own), np.einsum("ij,ij", own, target)
        target_square = np.einsum("ij,ij", target, target)
        if not square * target_square:
            return 0.0, np.zeros(self.num_training_parameters)
        lengths = np.sqrt(square * target_square)
        # The derivatives by the logarithm of each fidelity, times `lengths`.
        by_log = (target - product / square * own) * K
        gradient = _through_states(self._simulator, values, states, by_log)
        return float(product / lengths), gradient[:, self._weight_positions].sum(axis=0) / lengths

    def _parameter_values(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), self.circuit.num_parameters))
        values[:, self._feature_positions] = self.bandwidth * rows
        values[:, self._weight_positions] = self.parameter_values
        return values


def train_kernel(
    circuit: QuantumCircuit,
    weights: Weights,
    X: ArrayLike,
    y: ArrayLike,
    *,
    steps: int = 50,
    initial: Any = None,
    bandwidth: float = 1.0,
    batch_size: int = 1000,
    seed: int | None = 0,
) -> FidelityKernel:
    """The kernel on the circuit's other parameters, with `weights` trained for centred alignment with `y`.

    weights: parameters of the circuit, or their names; "w" names all of a `ParameterVector("w", n)`.
    y: classes of any kind, or for regression, numbers that are fractional or mostly distinct.
    steps: the gradients that L-BFGS takes. The best weights that it met are kept.
    initial: a number for all weights, one each, or a dict like `{w: [...]}`. By default, random from 0 to 1.
    batch_size: a larger table is trained on a new sample of this many rows every ten steps.

    The result also has `weights_`, and `history_`: the alignment at each step, on that step's rows.
    """
    steps, batch_size = require_count("steps", steps, 0), require_count("batch_size", batch_size, 2)
    kernel = TrainableFidelityKernel(circuit, weights, bandwidth=bandwidth, seed=seed, simulator="vector")
    random = np.random.default_rng(seed)
    start = random.random(kernel.num_training_parameters) if initial is None else initial
    kernel.assign_training_parameters(start)
    rows = check_angles(X, kernel.num_features)
    labels = _checked_labels(y, len(rows))
    size = min(batch_size, len(rows))
    require_memory(
        64 * size**2 + 2 * kernel.state_bytes(size),
        f"Training on {size:,} rows at a time on {circuit.num_qubits} qubits",
        "Use a smaller batch_size or fewer qubits.",
    )
    # Rare classes are drawn more often, or a batch might hold none of them.
    chances = np.ones(len(rows)) if labels.dtype == float else np.bincount(labels)[labels] ** -0.5
    history: list[float] = []
    with progress(None, "Training", steps) as bar, limited_blas():
        while len(history) < steps:
            batch = np.sort(random.choice(len(rows), size, replace=False, p=chances / chances.sum()))
            allowed = steps if size == len(rows) else min(STEPS_A_BATCH, steps - len(history))
            history += _ascend(kernel, rows[batch], labels[batch], allowed, random, bar)
    trained = kernel.replace(simulator="auto").bound()
    vars(trained).update(weights_=kernel.parameter_values, history_=np.array(history))
    return trained


def _ascend(
    kernel: TrainableFidelityKernel,
    X: np.ndarray,
    labels: np.ndarray,
    steps: int,
    random: np.random.Generator,
    bar: Any,
) -> list[float]:
    """Leave the kernel at the best weights that L-BFGS meets in `steps` gradients. Gives the alignments.

    It climbs the logarithm, which is steeper on plateaus. From a local peak, it starts again nearby.
    """
    target = centred(np.outer(labels, labels) if labels.dtype == float else 1.0 * (labels[:, None] == labels))
    points: list[np.ndarray] = []
    alignments: list[float] = []

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        if len(points) == steps:  # SciPy's own limit lets a line search run over
            raise StopIteration
        check_stop()
        points.append(weights.copy())
        kernel.assign_training_parameters(weights)
        alignment, gradient = kernel._alignment(X, target)
        alignments.append(alignment)
        bar.update()
        return -np.log(max(alignment, 1e-12)), -gradient / max(alignment, 1e-12)

    start = kernel.parameter_values
    with suppress(StopIteration):
        while True:
            minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxcor": 30, "ftol": 1e-4})
            start = random.normal(points[np.argmax(alignments)], RESTART_SPREAD)
    kernel.assign_training_parameters(points[np.argmax(alignments)])
    return alignments


def _through_states(simulator: Simulator, values: np.ndarray, states: States, by_log: np.ndarray) -> Any:
    """From a function's derivatives by the logarithm of each fidelity to those by each row's parameters.

    A fidelity is a product of groups' |G|², for G = ⟨ψᵢ|ψⱼ⟩. So row i's costate is 4 Σⱼ by_logᵢⱼ / Gᵢⱼ · ψⱼ.
    """
    angles = simulator.angles.evaluate(values)
    by_angle = np.zeros_like(angles)
    products = states.nbytes // 16  # for each row

    def run(rows: slice) -> None:
        for circuit, factor in zip(simulator.vectors, states.factors, strict=True):
            costates = np.empty_like(factor.numbers[rows])
            for group, vectors in enumerate(factor.vectors()):
                check_stop()
                overlaps = vectors[rows].conj() @ vectors.T
                squares = overlaps.real**2 + overlaps.imag**2
                squares[squares < 1e-14] = np.inf  # a fidelity of 0 has no slope
                costates[:, group] = (overlaps.conj() * (4 * by_log[rows] / squares)) @ vectors
            circuit.add_gradient(factor.numbers[rows].copy(), costates, angles[rows], by_angle[rows])

    tasks = blocks(len(values), min(TASK_PRODUCTS // products, 128, (len(values) + 1) // 2))
    run_in_threads(run, tasks, 16 * len(values) * products * SECONDS_PER_MULTIPLICATION, "Gradient")
    return simulator.angles.gradient(values, by_angle)


def _find_weights(circuit: QuantumCircuit, weights: Weights) -> list[Parameter]:
    """The weights in the order given, or in the circuit's order if they come as a set."""
    parameters, named = list(circuit.parameters), defaultdict(list)
    for parameter in parameters:
        for key in {parameter, parameter.name, parameter.name.partition("[")[0]}:
            named[key].append(parameter)
    found: list[Parameter] = []
    for entry in [weights] if isinstance(weights, Parameter | str) else weights:
        for weight in entry if isinstance(entry, ParameterVector) else [entry]:
            if weight not in named:
                raise ValueError(f"The weight {weight} is not a parameter of the circuit.")
            found += named[weight]
    if isinstance(weights, set | frozenset):
        found.sort(key=parameters.index)
    if len(set(found)) < len(found):
        raise ValueError("A weight is named twice.")
    if not 0 < len(found) < len(parameters):
        raise ValueError(
            f"Of the circuit's {len(parameters)} parameters, some must be weights and some must be "
            f"left for the data; got {len(found)} weights."
        )
    return found


def _checked_labels(y: ArrayLike, rows: int) -> np.ndarray:
    """Whole-number codes for classes, or floats for regression."""
    labels = np.ravel(y)
    if labels.dtype.kind == "f":
        labels = np.where(np.isinf(labels), np.nan, labels)
    if len(labels) != rows:
        raise ValueError(f"X has {rows:,} rows, but y has {len(labels):,} labels.")
    codes, classes = pd.factorize(labels)
    if (codes < 0).any():
        raise ValueError(f"y has no label in row {codes.argmin()}. Drop such rows first.")
    if len(classes) < 2:
        raise ValueError("Training needs at least two classes in y.")
    mostly_distinct = len(classes) > max(20, rows / 2)
    is_amount = labels.dtype.kind in "fiu" and (mostly_distinct or (labels % 1).any())
    return labels.astype(float) if is_amount else codes
