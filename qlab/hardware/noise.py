"""Noise models: Aer's errors for the active qubits, applied to many rows of values at once.

Aer simulates one binding after another. Here a block of density matrices goes through each gate in one
matrix product. They are held in the Pauli basis, where states and channels are real.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.circuit.library import PauliGate, UnitaryGate, get_standard_gate_name_mapping
from qiskit.quantum_info import PTM, Kraus
from qiskit.transpiler import CouplingMap, Target

from qlab._base.checks import require_number
from qlab._base.progress import progress
from qlab._base.storage import content_hash
from qlab._base.workers import blocks, check_stop
from qlab.hardware.circuits import ONE_QUBIT, TWO_QUBIT, steps_on, used_target
from qlab.hardware.methods import Counts
from qlab.hardware.planning import Plan
from qlab.quantum.gates import AngleTable

MAX_SIMULATED_QUBITS = 12
ONE_QUBIT_SHARE = 0.1  # of a plain error rate
TURNING_GATES = {"sx", "h", "u", "u2", "u3"}  # any one of them and RZ make every rotation
BLOCK_VALUES = 2**16  # half a megabyte of states stays in a core's cache
ZERO_STATE = np.array([1.0, 0, 0, 1])  # the expectations of I, X, Y and Z
MEASUREMENT = np.array([[1, 0, 0, 1], [1, 0, 0, -1]]) / 2
EXACT_SHOTS = 1e12  # turns probabilities into counts without shot noise
ERROR_STEPS = {"kraus": lambda *matrices: Kraus(list(matrices)), "pauli": PauliGate, "unitary": UnitaryGate}

_TRANSFER_MATRICES: dict[tuple[Any, ...], np.ndarray] = {}
Group = tuple[int, ...]  # qubits that are read together


class AerModel:
    """An Aer noise model or an error rate as a backend, in the gates that it makes noisy.

    Every pair of qubits is coupled, unless the model's errors on particular pairs connect them all.
    """

    def __init__(self, noise: Any, width: int) -> None:
        from qiskit_aer.noise import NoiseModel, depolarizing_error  # collecting a run does without Aer

        model = noise
        if not isinstance(noise, NoiseModel):
            rate, model = require_number("An error rate", noise, 0, 1, ends=True), NoiseModel()
            model.add_all_qubit_quantum_error(depolarizing_error(rate, 2), "cz")
            model.add_all_qubit_quantum_error(depolarizing_error(ONE_QUBIT_SHARE * rate, 1), ["sx", "x"])
        errors = [
            (name, list(on), error | {"id": None})  # the id is random
            for error in model.to_dict()["errors"]
            for name in error["operations"]
            for on in error.get("gate_qubits", [()])
        ]
        if any(name == "measure" and len(on) > 1 for name, on, _ in errors):
            raise ValueError("The noise model has a readout error on several qubits, which is not simulated.")
        self.name = f"NoiseModel {content_hash(errors)[:10]}" if model is noise else f"{noise:g}"
        gates = _gates_for({name for name, _, _ in errors})
        self.errors = [(name, on, e) for name, on, e in errors if name in gates and max([0, *on]) < width]
        coupling = CouplingMap([on for _, on, _ in self.errors if len(on) == 2])
        if coupling.size() < max(width, 2) or not coupling.is_connected():
            coupling = CouplingMap.from_full(max(width, 2))
        self.target = Target.from_configuration(gates, coupling.size(), coupling)


def _gates_for(noisy: set[str]) -> list[str]:
    usable = noisy & {*ONE_QUBIT, *TWO_QUBIT}
    missing = [plain for plain, kind in (("sx", TURNING_GATES), ("cx", TWO_QUBIT)) if usable.isdisjoint(kind)]
    if missing and (unused := noisy - usable - {"id", "delay", "reset"}):
        raise ValueError(
            f"The noise model has errors on {', '.join(sorted(unused))}, which a device's circuit does not "
            f"use. Put them on sx and on one of {', '.join(TWO_QUBIT)}."
        )
    return sorted({"rz", "measure", *usable, *missing})


def with_noise(plan: Plan, backend: Any) -> Plan:
    """The plan with a matrix for each error that it meets, under keys such as 'cz 4 5', or 'cz' for all."""
    from qiskit_aer.noise.device import basic_device_gate_errors, basic_device_readout_errors

    errors = backend.errors if isinstance(backend, AerModel) else []
    for qubits in plan.layout:
        held = len(qubits) if plan.method.joint else NoisyTile(plan, qubits).width
        if held > MAX_SIMULATED_QUBITS:
            raise ValueError(
                f"A noise model simulates at most {MAX_SIMULATED_QUBITS} qubits at once, and the circuit "
                f"needs {held}. `plan` prices it all the same."
            )
        if not isinstance(backend, AerModel):
            cut = used_target(backend.target, plan.circuit, qubits)
            found = basic_device_gate_errors(target=cut, thermal_relaxation=bool(cut.qubit_properties))
            found += [("measure", on, error) for on, error in basic_device_readout_errors(target=cut)]
            errors += [(name, [qubits[qubit] for qubit in on], error.to_dict()) for name, on, error in found]
    return replace(plan, noise=dict(_channel(*error) for error in errors))


def _channel(gate: str, qubits: list[int], error: Mapping[str, Any]) -> tuple[str, np.ndarray]:
    """From an Aer error's `to_dict()`: a readout's confusion matrix, or a gate's transfer matrix."""
    if error["type"] == "roerror":
        return _key(gate, qubits), np.array(error["probabilities"]).T
    width = 2 if gate in TWO_QUBIT else 1
    total = np.zeros((4**width, 4**width))  # PTM(error) takes ten times as long
    for chance, operations in zip(error["probabilities"], error["instructions"], strict=True):
        term = np.eye(4**width).reshape(*[4] * width, -1)
        for step in operations:
            matrix = _transfer_matrix(step["name"], step.get("params", ()))
            term = _apply(matrix, term, [width - 1 - qubit for qubit in step["qubits"]])
        total += chance * term.reshape(total.shape)
    return _key("before measure" if gate == "measure" else gate, qubits), total


def simulate(plan: Plan, chunk: int, shot_noise: bool = True) -> Counts:
    bindings, shots, tiles = plan.bindings(chunk), plan.shots(chunk), len(plan.layout)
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

    The gates after the barrier choose the basis, so a state is simulated once for all its bases. Qubits are
    read in groups: all at once or, for a projected kernel, one by one. A group is traced out once it is
    read, so only a few qubits of a long chain are held at a time.
    """

    def __init__(self, plan: Plan, qubits: Sequence[int]) -> None:
        self._table, self._bases, noise = AngleTable(plan.circuit.parameters), plan.method.bases, plan.noise
        self._tails: dict[int, list[Step]] = {}
        body: list[Step] = []
        bits = {}
        for step, touched in steps_on(plan.circuit, qubits):
            on = list(touched)
            steps, error = self._tails.get(on[0], body), noise.get(_key(step.name, on), noise.get(step.name))
            if step.name == "barrier":
                self._tails |= {qubit: [] for qubit in on}
            elif step.name == "measure":
                bits[on[0]] = plan.circuit.find_bit(step.clbits[0]).index
                before = noise.get(_key("before measure", on), noise.get("before measure", np.eye(4)))
                steps.append(Step(on, (MEASUREMENT if error is None else error @ MEASUREMENT) @ before))
            else:
                self._add_gate(steps, step.operation, on)
                if error is not None:
                    _add_matrix(steps, error, on)
        measured = sorted(bits, key=bits.__getitem__)
        one_by_one: list[Group] = [(qubit,) for qubit in measured]
        self._groups = [tuple(measured[::-1])] if plan.method.joint else one_by_one
        only_routing = [(qubit,) for qubit in qubits if qubit not in bits and not plan.method.joint]
        self._stages = list(_in_stages(body, self._groups + only_routing))
        self.width = max(len(held) for _, held, _ in self._stages)

    def probabilities(self, bindings: np.ndarray) -> Iterator[np.ndarray]:
        """Rounds × groups × outcomes, in blocks. The bindings hold one state's bases, then the next one's."""
        angles = self._table.evaluate(bindings[: self._bases]).T
        identity = np.eye(4)[..., None].repeat(self._bases, axis=-1)
        effects = {q: _evolve(identity.copy(), [q], tail, angles) for q, tail in self._tails.items()}
        rows = bindings[:: self._bases]
        for block in blocks(len(rows), BLOCK_VALUES // 4**self.width):
            angles = self._table.evaluate(rows[block]).T
            states, live, read = np.ones(angles.shape[1]), list[int](), {}
            for steps, held, group in self._stages:
                for qubit in sorted(held.difference(live)):
                    states, live = np.multiply.outer(ZERO_STATE, states), [qubit, *live]
                states = _evolve(states, live, steps, angles)
                states = np.moveaxis(states, [live.index(qubit) for qubit in group], range(len(group)))
                # Index 0 of an axis is the identity, so taking it traces that qubit out.
                if group in self._groups:
                    own = states.reshape(4 ** len(group), -1, angles.shape[1])[:, 0]
                    read[group] = _outcomes(own, [effects[qubit].transpose(2, 0, 1) for qubit in group])
                states, live = states[(0,) * len(group)], [qubit for qubit in live if qubit not in group]
            yield np.stack([read[group] for group in self._groups], axis=1)

    def _add_gate(self, steps: list[Step], gate: Any, qubits: list[int]) -> None:
        if not gate.is_parameterized():
            _add_matrix(steps, _transfer_matrix(gate.name, gate.params), qubits)
        elif gate.name == "rz":
            steps.append(Step(qubits, self._table.column(gate.params[0])))
        else:  # the U gates of the oldest models
            alone = QuantumCircuit(1).compose(gate)
            for step in transpile(alone, basis_gates=["rz", "sx"], optimization_level=0).data:
                self._add_gate(steps, step.operation, qubits)


def _key(gate: str, qubits: Sequence[int]) -> str:
    return " ".join([gate, *map(str, qubits)])


def _transfer_matrix(name: str, params: Sequence[Any]) -> np.ndarray:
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
    latest.action = _apply(matrix, tensor, within).reshape(latest.action.shape)


def _in_stages(steps: list[Step], groups: list[Group]) -> Iterator[tuple[list[Step], set[int], Group]]:
    """The steps that finish a group, the qubits that are then held, and that group, until none is left.

    The next group is the one that needs the fewest new qubits, however a chain is numbered or routed.
    """
    held, waiting = set[int](), list(groups)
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
            states = _apply(step.action, states, axes)
    return states


def _outcomes(states: np.ndarray, effects: list[np.ndarray]) -> np.ndarray:
    """Read each axis in turn, the first as the highest bit. An effect is bases × 2 × 4."""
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
