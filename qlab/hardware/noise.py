"""The noise simulator: a plan's errors, applied to many rows of values at once.

Aer simulates one binding after another. Here a block of density matrices goes through each gate in one
matrix product. They are held in the Pauli basis, where states and channels are real.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.circuit.library import PauliGate, UnitaryGate, get_standard_gate_name_mapping
from qiskit.quantum_info import PTM, Kraus
from scipy.linalg import expm

from qlab._base.progress import progress
from qlab._base.storage import content_hash
from qlab._base.workers import blocks, check_stop
from qlab.hardware.methods import Counts
from qlab.hardware.placement import steps_on
from qlab.hardware.planning import Plan
from qlab.quantum.gates import AngleTable

BLOCK_VALUES = 2**16  # half a megabyte of states stays in a core's cache
ZERO_STATE = np.array([1.0, 0, 0, 1])  # the expectations of I, X, Y and Z
MEASUREMENT = np.array([[1, 0, 0, 1], [1, 0, 0, -1]]) / 2
EXACT_SHOTS = 1e12  # turns probabilities into counts without shot noise
ERROR_STEPS = {"kraus": lambda *matrices: Kraus(list(matrices)), "pauli": PauliGate, "unitary": UnitaryGate}

_TRANSFER_MATRICES: dict[tuple[Any, ...], np.ndarray] = {}
Group = tuple[int, ...]  # qubits that are read together


def simulate(plan: Plan, chunk: int, shot_noise: bool = True) -> Counts:
    bindings = plan.bindings(chunk)
    shots, tiles = plan.shots(chunk), len(plan.layout)
    parts = []
    # Other rows get other noise under one seed.
    random = np.random.default_rng([plan.inputs.seed, int(content_hash(chunk, bindings.round(6))[:16], 16)])
    with progress(None, f"Simulating {plan.backend}", total=len(bindings) * tiles) as bar:
        for tile, qubits in enumerate(plan.layout):
            first = 0
            for chances in NoisyTile(plan, qubits).probabilities(bindings):
                drawn = random.multinomial(shots, chances) if shot_noise else chances * EXACT_SHOTS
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
    """The part of a plan's circuit that acts on `qubits`, with its noise.

    The gates after the last barrier choose the basis, so a state is simulated once for all its bases. Qubits
    are read in groups: all at once or, for a projected kernel, one by one. A group is traced out once it is
    read, so only a few qubits of a long chain are held at a time.
    """

    def __init__(self, plan: Plan, qubits: Sequence[int]) -> None:
        self._plan = plan
        self._table = AngleTable(plan.circuit.parameters)
        instructions = steps_on(plan.circuit, qubits)
        last_barrier = {
            qubit: index
            for index, (step, on) in enumerate(instructions)
            if step.name == "barrier"
            for qubit in on
        }
        body: list[Step] = []
        self._tails: dict[int, list[Step]] = {qubit: [] for qubit in last_barrier}
        bits: dict[int, int] = {}
        for index, (step, on) in enumerate(instructions):
            if step.name == "barrier" or on[0] in bits:
                continue
            in_tail = index > last_barrier.get(on[0], index)
            self._add(self._tails[on[0]] if in_tail else body, step.operation, list(on))
            if step.clbits:
                bits[on[0]] = plan.circuit.find_bit(step.clbits[0]).index
        measured = sorted(bits, key=bits.__getitem__)
        self._groups: list[Group] = [tuple(measured[::-1])]
        only_routing: list[Group] = []
        if not plan.method.joint:
            self._groups = [(qubit,) for qubit in measured]
            only_routing = [(qubit,) for qubit in qubits if qubit not in bits]
        self._stages = list(_in_stages(body, self._groups + only_routing))
        self.width = max(len(held) for _, held, _ in self._stages)

    def probabilities(self, bindings: np.ndarray) -> Iterator[np.ndarray]:
        """Rounds × groups × outcomes, in blocks. The bindings hold one state's bases, then the next one's."""
        bases = self._plan.method.bases
        angles = self._table.evaluate(bindings[:bases]).T
        identity = np.eye(4)[..., None].repeat(bases, axis=-1)
        effects = {q: _evolve(identity.copy(), [q], tail, angles) for q, tail in self._tails.items()}
        rows = bindings[::bases]
        for block in blocks(len(rows), BLOCK_VALUES // 4**self.width):
            yield self._read(self._table.evaluate(rows[block]).T, effects)

    def _read(self, angles: np.ndarray, effects: dict[int, np.ndarray]) -> np.ndarray:
        states = np.ones(angles.shape[1])
        live: list[int] = []
        read = {}
        for steps, held, group in self._stages:
            for qubit in sorted(held.difference(live)):
                states = np.multiply.outer(ZERO_STATE, states)
                live.insert(0, qubit)
            states = _evolve(states, live, steps, angles)
            states = np.moveaxis(states, [live.index(qubit) for qubit in group], range(len(group)))
            # Index 0 of an axis is the identity, so taking it traces that qubit out.
            if group in self._groups:
                own = states.reshape(4 ** len(group), -1, angles.shape[1])[:, 0]
                read[group] = _outcomes(own, [effects[qubit].transpose(2, 0, 1) for qubit in group])
            states = states[(0,) * len(group)]
            live = [qubit for qubit in live if qubit not in group]
        return np.stack([read[group] for group in self._groups], axis=1)

    def _error(self, gate: str, qubits: list[int]) -> np.ndarray:
        """The error on these qubits, or else the one on all, or else none."""
        noise = self._plan.noise
        none = np.eye(2) if gate == "measure" else np.eye(4 ** len(qubits))
        return noise.get(error_key(gate, qubits), noise.get(gate, none))

    def _add(self, steps: list[Step], operation: Any, qubits: list[int]) -> None:
        """One instruction with its noise. Twirling is taken as the mean over all its random circuits."""
        name, inputs = operation.name, self._plan.inputs
        if name == "delay":
            rates = self._plan.noise.get(error_key(name, qubits), np.zeros((4, 4)))
            _add_matrix(steps, expm(operation.duration * rates), qubits)
        elif name == "measure":
            effect = self._error(name, qubits) @ MEASUREMENT @ self._error("before measure", qubits)
            if inputs.twirl_measurements:  # a bias goes, and only the contrast between 0 and 1 is left
                effect = MEASUREMENT * [1, 0, 0, 2 * effect[0, 3]]
            steps.append(Step(qubits, effect))
        elif inputs.twirl_gates and len(qubits) == 2:
            # A twirled channel keeps only its diagonal. The random Paulis cost each qubit up to two SX gates.
            first, second = (self._error("sx", [qubit]).diagonal() ** 2 for qubit in qubits)
            self._add_gate(steps, operation, qubits)
            _add_matrix(steps, np.diag(self._error(name, qubits).diagonal() * np.kron(second, first)), qubits)
        else:
            self._add_gate(steps, operation, qubits)
            if not self._plan.noise.keys().isdisjoint([name, error_key(name, qubits)]):
                _add_matrix(steps, self._error(name, qubits), qubits)

    def _add_gate(self, steps: list[Step], gate: Any, qubits: list[int]) -> None:
        if not gate.is_parameterized():
            _add_matrix(steps, transfer_matrix(gate.name, gate.params), qubits)
        elif gate.name == "rz":
            steps.append(Step(qubits, self._table.column(gate.params[0])))
        else:  # the U gates of the oldest models
            alone = QuantumCircuit(1).compose(gate)
            for step in transpile(alone, basis_gates=["rz", "sx"], optimization_level=0).data:
                self._add_gate(steps, step.operation, qubits)


def error_key(gate: str, qubits: Sequence[int]) -> str:
    return " ".join([gate, *map(str, qubits)])


def transfer_matrix(name: str, params: Sequence[Any]) -> np.ndarray:
    key = name, *(np.asarray(value).tobytes() for value in params)
    if key not in _TRANSFER_MATRICES:
        make = ERROR_STEPS.get(name) or get_standard_gate_name_mapping()[name].base_class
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
    latest.action = apply_matrix(matrix, tensor, within).reshape(latest.action.shape)


def _in_stages(steps: list[Step], groups: list[Group]) -> Iterator[tuple[list[Step], set[int], Group]]:
    """The steps that finish a group, the qubits that are then held, and that group, until none is left.

    The next group is the one that needs the fewest new qubits, however a chain is numbered or routed.
    """
    held: set[int] = set()
    waiting = list(groups)
    while waiting:
        begun = [group for group in waiting if not held.isdisjoint(group)]
        cones = {group: _light_cone(steps, group) for group in begun or waiting}
        group = min(cones, key=lambda group: len(cones[group][0] - held))
        reached, needed = cones[group]
        yield [step for step in steps if step in needed], held | reached, group
        steps = [step for step in steps if step not in needed]
        held = (held | reached).difference(group)
        waiting.remove(group)


def _light_cone(steps: list[Step], group: Group) -> tuple[set[int], set[Step]]:
    """The qubits and the steps that can affect a group."""
    reached, needed = set(group), set()
    for step in reversed(steps):
        if not reached.isdisjoint(step.qubits):
            reached.update(step.qubits)
            needed.add(step)
    return reached, needed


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
            states = apply_matrix(step.action, states, axes)
    return states


def _outcomes(states: np.ndarray, effects: list[np.ndarray]) -> np.ndarray:
    """Read each axis in turn, the first as the highest bit. An effect is bases × 2 × 4."""
    rows = states.shape[-1]
    chances = states.reshape(1, 1, -1)
    for effect in effects:
        chances = effect[:, None] @ chances.reshape(*chances.shape[:2], 4, -1)
        chances = chances.reshape(len(chances), -1, chances.shape[-1])
    chances = chances.transpose(2, 0, 1).reshape(rows * len(chances), -1).clip(0)
    return chances / chances.sum(axis=1, keepdims=True)


def apply_matrix(matrix: np.ndarray, tensor: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """The matrix on some axes of the tensor. As in Qiskit, its first qubit is the least significant."""
    order = [*axes[::-1], *(axis for axis in range(tensor.ndim) if axis not in axes)]
    moved = tensor.transpose(order)
    product = matrix @ moved.reshape(matrix.shape[1], -1)
    return product.reshape(-1, *moved.shape[1:]).transpose(np.argsort(order))
