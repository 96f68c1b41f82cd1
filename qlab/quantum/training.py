"""Train a circuit's weights so that its kernel matches the labels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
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
from qlab._base.workers import check_stop, limited_blas, run_in_threads
from qlab.quantum.diagnostics import centred
from qlab.quantum.gram import SECONDS_PER_MULTIPLICATION, fidelity_matrix
from qlab.quantum.kernel import FidelityKernel
from qlab.quantum.states import Method, Simulator, States, check_angles

STEPS_A_BATCH = 10
RESTART_SPREAD = 0.7  # radians
TASK_PRODUCTS = 2**30
Weights: TypeAlias = Sequence[Parameter | ParameterVector | str] | Parameter | ParameterVector | str


class TrainableFidelityKernel(FidelityKernel, TrainableKernel):
    """A `FidelityKernel` with weights, for qiskit-machine-learning's `QuantumKernelTrainer`.

    `training_parameters` are parameters of the circuit, or their names. Columns bind the others, in order,
    and the bandwidth scales only those. `initial` holds the weights' values, and follows each assignment.
    """

    def __init__(
        self,
        circuit: QuantumCircuit,
        training_parameters: Weights,
        *,
        initial: Any = None,
        bandwidth: float = 1.0,
        shots: int | None = None,
        seed: int | None = None,
        simulator: Method = "auto",
        max_bond: int | None = None,
    ) -> None:
        super().__init__(
            circuit, bandwidth=bandwidth, shots=shots, seed=seed, simulator=simulator, max_bond=max_bond
        )
        positions = {parameter: position for position, parameter in enumerate(self.circuit.parameters)}
        self._weights = _find_weights(self.circuit, training_parameters)
        self._weight_positions = [positions.pop(weight) for weight in self._weights]
        self._feature_positions = list(positions.values())
        self.initial = initial

    @property
    def num_features(self) -> int:
        return len(self._feature_positions)

    @property
    def training_parameters(self) -> list[Parameter]:
        return self._weights

    @property
    def num_training_parameters(self) -> int:
        return len(self._weights)

    @property
    def parameter_values(self) -> np.ndarray:
        if self.initial is None:
            raise ValueError("The weights have no values yet. Train them, or pass initial.")
        given = self.initial
        if isinstance(given, Mapping):
            by_weight = self._by_weight(given)
            given = [by_weight.get(weight, np.nan) for weight in self._weights]
        values = np.ravel(given).astype(float)
        if np.ndim(given) == 0:
            values = values.repeat(len(self._weights))
        if len(values) != len(self._weights) or not np.isfinite(values).all():
            raise ValueError(
                f"The {len(self._weights)} weights need a number each; got {np.isfinite(values).sum()}."
            )
        return values

    def assign_training_parameters(self, parameter_values: Any) -> None:
        if isinstance(parameter_values, Mapping) and self.initial is not None:
            present = dict(zip(self._weights, self.parameter_values, strict=True))
            parameter_values = present | self._by_weight(parameter_values)
        self._configure({"initial": copy(parameter_values)})

    def _by_weight(self, values: Mapping[Any, Any]) -> dict[Parameter, float]:
        """A key may stand for a whole vector, as in Qiskit's `assign_parameters`."""
        by_weight: dict[Parameter, float] = {}
        for key, value in values.items():
            weights = _find_weights(self.circuit, key)
            by_weight.update(zip(weights, np.broadcast_to(value, len(weights)), strict=True))
        return by_weight

    def bound(self) -> FidelityKernel:
        """A plain kernel, whose circuit has the present weights in it."""
        settings = self.get_params()
        del settings["training_parameters"], settings["initial"]
        values = dict(zip(self._weights, self.parameter_values.tolist(), strict=True))
        return FidelityKernel(settings.pop("circuit").assign_parameters(values), **settings)

    def _alignment(self, X: np.ndarray, target: np.ndarray) -> tuple[float, np.ndarray]:
        """The exact kernel's alignment with the centred matrix `target`, and its gradient by the weights."""
        values = self._parameter_values(X)
        states = self._simulator.states(values)
        K = fidelity_matrix(states)
        own = centred(K)
        # np.vdot would wake BLAS threads, which then spin against ours.
        square, product = np.einsum("ij,ij", own, own), np.einsum("ij,ij", own, target)
        target_square = np.einsum("ij,ij", target, target)
        if not square * target_square:
            return 0.0, np.zeros(len(self._weights))
        lengths = np.sqrt(square * target_square)
        # The derivatives by the logarithm of each fidelity, times `lengths`.
        by_log = (target - product / square * own) * K
        factors = (states if isinstance(states, States) else States.of_vectors(states)).factors
        gradient = _through_states(self._simulator, values, factors, by_log)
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
    initial: a number for all weights, one each, or a dict. By default they are random, between 0 and 1.
    batch_size: a larger table is trained on a new sample of this many rows every ten steps.

    The result also has `weights_`, and `history_`: the alignment at each step, on that step's rows.
    """
    steps, batch_size = require_count("steps", steps, 0), require_count("batch_size", batch_size, 2)
    kernel = TrainableFidelityKernel(circuit, weights, bandwidth=bandwidth, seed=seed, simulator="vector")
    random = np.random.default_rng(seed)
    kernel.initial = random.random(kernel.num_training_parameters) if initial is None else initial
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


def _through_states(
    simulator: Simulator, values: np.ndarray, factors: Sequence[Any], by_log: np.ndarray
) -> np.ndarray:
    """From a function's derivatives by the logarithm of each fidelity to those by each row's parameters.

    A fidelity is a product of groups' |G|², for G = ⟨ψᵢ|ψⱼ⟩. So row i's costate is 4 Σⱼ by_logᵢⱼ / Gᵢⱼ · ψⱼ.
    """
    angles = simulator.angles.evaluate(values)
    by_angle = np.zeros_like(angles)
    products = len(values) * sum(factor.amplitudes[0].size for factor in factors)
    height = max(1, min(TASK_PRODUCTS // products, 128, (len(values) + 1) // 2))

    def run(first: int) -> None:
        rows = slice(first, first + height)
        for circuit, factor in zip(simulator.vectors, factors, strict=True):
            states = factor.amplitudes[rows].copy()
            costates = np.empty_like(states)
            for group, vectors in enumerate(factor.vectors()):
                check_stop()
                overlaps = states[:, group].conj() @ vectors.T
                squares = overlaps.real**2 + overlaps.imag**2
                squares[squares < 1e-14] = np.inf  # a fidelity of 0 has no slope
                costates[:, group] = (overlaps.conj() * (4 * by_log[rows] / squares)) @ vectors
            flat, own_angles = (-1, states.shape[2]), circuit.own_angles(angles[rows])
            own = circuit.fused.gradient(states.reshape(flat), costates.reshape(flat), own_angles)
            np.add.at(by_angle[rows].T, circuit.columns.ravel(), own.reshape(len(states), -1).T)

    seconds = 16 * len(values) * products * SECONDS_PER_MULTIPLICATION
    run_in_threads(run, range(0, len(values), height), seconds, "Gradient")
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
