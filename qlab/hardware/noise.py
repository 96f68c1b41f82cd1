"""Jobs on a noise model: Aer's errors for the active qubits, applied to many rows of values at once.

Aer simulates one binding after another. Here a block of density matrices goes through each gate in one
matrix product. They are held in the Pauli basis, where states and channels are real.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.circuit.library import PauliGate, UnitaryGate, get_standard_gate_name_mapping
from qiskit.quantum_info import PTM, Kraus

from qlab._base.progress import progress
from qlab._base.storage import content_hash
from qlab._base.workers import check_stop
from qlab.hardware.circuits import TWO_QUBIT, steps_on
from qlab.hardware.ledger import WAITING, QpuJob
from qlab.hardware.methods import Counts
from qlab.hardware.planning import Plan
from qlab.quantum.gates import AngleTable

MAX_SIMULATED_QUBITS = 12
BLOCK_VALUES = 2**16  # half a megabyte of states stays in a core's cache
ZERO_STATE = np.array([1.0, 0, 0, 1])  # the expectations of I, X, Y and Z
MEASUREMENT = np.array([[1, 0, 0, 1], [1, 0, 0, -1]]) / 2
TRACE = np.array([[[1.0, 0, 0, 0]]])
EXACT_SHOTS = 1e12  # turns probabilities into counts without shot noise


class SimulatedJobs:
    """Stands for `DeviceJobs`. Jobs wait in the ledger like any others, and run when collected."""

    def find(self) -> list[QpuJob]:
        return []

    def refresh(self, job: QpuJob) -> None:
        if job.state in WAITING:
            job.state = "DONE"

    def cancel(self, job: QpuJob) -> None:
        job.state = "CANCELLED"

    def counts(self, job: QpuJob, plan: Plan) -> Counts | None:
        return simulate(plan, job.chunk)


def simulate(plan: Plan, chunk: int, shot_noise: bool = True) -> Counts:
    bindings, tiles, options = plan.bindings(chunk), len(plan.layout), plan.inputs.options
    parts = []
    # Other rows get other noise under one seed.
    random = np.random.default_rng([options.seed, int(content_hash(chunk, bindings.round(6))[:16], 16)])
    with progress(None, f"Simulating {plan.backend}", total=len(bindings) * tiles) as bar:
        for tile, qubits in enumerate(plan.layout):
            first, simulator = 0, NoisyTile(plan.circuit, qubits, plan.noise, plan.method.joint)
            for chances in simulator.probabilities(bindings, plan.method.bases):
                drawn = random.multinomial(options.shots, chances) if shot_noise else chances * EXACT_SHOTS
                drawn = drawn.reshape(len(drawn), -1)
                rounds, outcomes = np.nonzero(drawn)
                parts.append(Counts((first + rounds) * tiles + tile, outcomes, drawn[rounds, outcomes]))
                first += len(drawn)
                bar.update(len(drawn))
    return Counts.joined(parts)


@dataclass(eq=False)
class Step:
    qubits: list[int]
    action: np.ndarray | int  # a transfer matrix, or the column of an RZ angle


class NoisyTile:
    """The part of a transpiled circuit that acts on `qubits`, with its noise.

    The gates after the barrier choose the basis, so a state is simulated once for all its bases. Unless
    outcomes are `joint`, each qubit is read and dropped after its last gate, which keeps a chain narrow.
    """

    def __init__(
        self,
        circuit: QuantumCircuit,
        qubits: Sequence[int],
        noise: Mapping[str, np.ndarray],
        joint: bool = True,
    ) -> None:
        self._table, self._joint = AngleTable(circuit.parameters), joint
        self._tails: dict[int, list[Step]] = {}
        body: list[Step] = []
        bits = {}
        for step, touched in steps_on(circuit, qubits):
            on = list(touched)
            if step.name == "barrier":
                self._tails |= {qubit: [] for qubit in on}
                continue
            steps, error = self._tails.get(on[0], body), noise.get(_key(step.name, on), noise.get(step.name))
            if step.name == "measure":
                bits[on[0]] = circuit.find_bit(step.clbits[0]).index
                before = noise.get(_key("before measure", on), noise.get("before measure", np.eye(4)))
                steps.append(Step(on, (MEASUREMENT if error is None else error @ MEASUREMENT) @ before))
                continue
            self._add_gate(steps, step.operation, on)
            if error is not None:
                _add_matrix(steps, error, on)
        self._measured = sorted(bits, key=bits.__getitem__)
        self._stages = [(body, list(qubits))] if joint else list(_one_qubit_at_a_time(body, qubits))
        self.width = max(len(held) for _, held in self._stages)

    def probabilities(self, bindings: np.ndarray, bases: int = 1) -> Iterator[np.ndarray]:
        """For consecutive blocks of rounds: rounds × outcomes, or rounds × qubits × 2 if not joint.

        The bindings are those of one state in its `bases`, then those of the next.
        """
        angles = self._table.evaluate(bindings[:bases]).T
        identity = np.eye(4)[..., None].repeat(bases, axis=-1)
        effects = {q: _evolve(identity.copy(), [q], self._tails[q], angles) for q in self._measured}
        effects = {qubit: effect.transpose(2, 0, 1) for qubit, effect in effects.items()}  # bases × 2 × 4
        block, rows = max(1, BLOCK_VALUES // 4**self.width), bindings[::bases]
        for first in range(0, len(rows), block):
            angles = self._table.evaluate(rows[first : first + block]).T
            yield self._joint_outcomes(angles, effects) if self._joint else self._marginals(angles, effects)

    def _joint_outcomes(self, angles: np.ndarray, effects: dict[int, np.ndarray]) -> np.ndarray:
        ((steps, qubits),) = self._stages
        order = [qubit for qubit in qubits if qubit not in effects] + self._measured[::-1]
        states = reduce(np.multiply.outer, [ZERO_STATE] * len(order) + [np.ones(angles.shape[1])])
        return _outcomes(
            _evolve(states, order, steps, angles), [effects.get(qubit, TRACE) for qubit in order]
        )

    def _marginals(self, angles: np.ndarray, effects: dict[int, np.ndarray]) -> np.ndarray:
        states, live, read = np.ones(angles.shape[1]), list[int](), {}
        for steps, (finished, *others) in self._stages:
            for qubit in sorted({finished, *others} - set(live)):
                states, live = np.multiply.outer(ZERO_STATE, states), [qubit, *live]
            states = np.moveaxis(_evolve(states, live, steps, angles), live.index(finished), 0)
            # Index 0 of an axis is the identity, so taking it traces that qubit out.
            own = states.reshape(4, -1, angles.shape[1])[:, 0]
            read[finished] = _outcomes(own, [effects.get(finished, TRACE)])
            states = states[0]
            live.remove(finished)
        return np.stack([read[qubit] for qubit in self._measured], axis=1)

    def _add_gate(self, steps: list[Step], gate: Any, qubits: list[int]) -> None:
        if not gate.is_parameterized():
            _add_matrix(steps, _transfer_matrix(gate.name, gate.params), qubits)
        elif gate.name == "rz":
            steps.append(Step(qubits, self._table.column(gate.params[0])))
        else:  # the U gates of the oldest models
            alone = QuantumCircuit(1).compose(gate)
            for step in transpile(alone, basis_gates=["rz", "sx"], optimization_level=0).data:
                self._add_gate(steps, step.operation, qubits)


def channels(errors: Iterable[tuple[str, list[int], Mapping[str, Any]]]) -> dict[str, np.ndarray]:
    """From each gate, its qubits and an Aer error's `to_dict()`: matrices, by keys such as 'cz 4 5'.

    A key without qubits is for all. A readout has its confusion matrix, and a gate its transfer matrix.
    """
    found = {}
    for gate, qubits, error in errors:
        if error["type"] == "roerror":
            found[_key(gate, qubits)] = np.array(error["probabilities"]).T
            continue
        width = 2 if gate in TWO_QUBIT else 1
        total = np.zeros((4**width, 4**width))  # PTM(error) takes ten times as long
        for chance, operations in zip(error["probabilities"], error["instructions"], strict=True):
            term = np.eye(4**width).reshape(*[4] * width, -1)
            for step in operations:
                matrix = _transfer_matrix(step["name"], step.get("params", ()))
                term = _apply(matrix, term, [width - 1 - qubit for qubit in step["qubits"]])
            total += chance * term.reshape(total.shape)
        found[_key("before measure" if gate == "measure" else gate, qubits)] = total
    return found


def _key(gate: str, qubits: Sequence[int]) -> str:
    return " ".join([gate, *map(str, qubits)])


_TRANSFER_MATRICES: dict[tuple[Any, ...], np.ndarray] = {}


def _transfer_matrix(name: str, params: Sequence[Any]) -> np.ndarray:
    key = name, *(np.asarray(value).tobytes() for value in params)
    if key not in _TRANSFER_MATRICES:
        special: dict[str, Any] = {
            "kraus": lambda *ops: Kraus(list(ops)),
            "pauli": PauliGate,
            "unitary": UnitaryGate,
        }
        make = special.get(name) or get_standard_gate_name_mapping()[name].base_class
        _TRANSFER_MATRICES[key] = PTM(make(*params)).data.real
    return _TRANSFER_MATRICES[key]


def _add_matrix(steps: list[Step], matrix: np.ndarray, qubits: list[int]) -> None:
    """Multiply it into the latest matrix on these qubits where there is one, to save a pass."""
    latest = next((step for step in reversed(steps) if not set(qubits).isdisjoint(step.qubits)), None)
    if latest is None or isinstance(latest.action, int) or not set(qubits) <= set(latest.qubits):
        steps.append(Step(qubits, matrix))
        return
    tensor = latest.action.reshape(*[4] * len(latest.qubits), -1)
    within = [latest.qubits[::-1].index(qubit) for qubit in qubits]
    latest.action = _apply(matrix, tensor, within).reshape(latest.action.shape)


def _one_qubit_at_a_time(steps: list[Step], qubits: Sequence[int]) -> Iterator[tuple[list[Step], list[int]]]:
    """The steps that finish each qubit, and the few qubits that are then held, that one first."""

    def light_cone(qubit: int) -> tuple[set[int], list[Step], int]:
        reached, needed = {qubit}, []
        for step in reversed(steps):
            if not reached.isdisjoint(step.qubits):
                reached.update(step.qubits)
                needed.append(step)
        return reached, needed[::-1], qubit

    unfinished, live = set(qubits), set[int]()
    while unfinished:
        cones = map(light_cone, sorted(live or unfinished))
        reached, needed, qubit = min(cones, key=lambda cone: len(cone[0] - live))
        yield needed, [qubit, *(live | reached) - {qubit}]
        done = set(needed)
        steps, live = [step for step in steps if step not in done], (live | reached) - {qubit}
        unfinished.remove(qubit)


def _evolve(states: np.ndarray, live: list[int], steps: list[Step], angles: np.ndarray) -> np.ndarray:
    """`states` has an axis for each of the `live` qubits, and the rows last."""
    for step in steps:
        check_stop()
        axes = [live.index(qubit) for qubit in step.qubits]
        if isinstance(step.action, int):
            cos, sin = np.cos(angles[step.action]), np.sin(angles[step.action])
            _, x, y, _ = states.swapaxes(0, axes[0])
            x[...], y[...] = cos * x - sin * y, sin * x + cos * y
        else:
            states = _apply(step.action, states, axes)
    return states


def _outcomes(states: np.ndarray, effects: list[np.ndarray]) -> np.ndarray:
    """Read each axis in turn, the first as the highest bit: (rows × bases) × outcomes."""
    rows, chances = states.shape[-1], states.reshape(1, 1, -1)
    for effect in effects:
        chances = effect[:, None] @ chances.reshape(*chances.shape[:2], 4, -1)
        chances = chances.reshape(len(chances), -1, chances.shape[-1])
    chances = chances.transpose(2, 0, 1).reshape(rows * len(chances), -1).clip(0)
    return chances / chances.sum(axis=1, keepdims=True)


def _apply(matrix: np.ndarray, tensor: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """The matrix on some axes of the tensor. As in Qiskit, its first qubit is the least significant."""
    order = [*axes[::-1], *(axis for axis in range(tensor.ndim) if axis not in axes)]
    moved = tensor.transpose(order)
    product = matrix @ moved.reshape(matrix.shape[1], -1)
    return product.reshape(-1, *moved.shape[1:]).transpose(np.argsort(order))
