"""The templates that measure a feature map: one for a pair of rows, and one for a single row.

A template is the circuit as written, or comes in rewritten forms, which are exact and shorter. Its parameter
with index k takes column k of the values that the method binds.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import ParameterVector
from qiskit.exceptions import QiskitError

from qlab._base.storage import content_hash
from qlab.quantum.gates import AngleTable

PHASE_GATES = ("cx", "rz")
INVERSES = {"h": "h", "x": "x", "sx": "sxdg", "sxdg": "sx", "cx": "cx", "rz": "rz"}
# Fractional gates are left out: they are experimental, and take only some angles.
ONE_QUBIT = ("rz", "sx", "x", "u1", "u2", "u3", "u", "p", "h", "measure")
TWO_QUBIT = ("cz", "ecr", "cx")


class SimpleGate(NamedTuple):
    name: str
    qubits: tuple[int, ...]
    angle: Any = None


Stage = list[SimpleGate]
Form = tuple[QuantumCircuit, list[int]]  # with the wire on which each qubit ends


def simple_gates(circuit: QuantumCircuit) -> list[SimpleGate]:
    """The circuit, up to a global phase, in gates of which only RZ has an angle."""
    try:
        flat = transpile(circuit, basis_gates=list(INVERSES), optimization_level=0)
    except QiskitError as error:
        raise ValueError(f"The feature map cannot be written in a device's gates: {error}") from error
    return [
        SimpleGate(step.name, tuple(flat.find_bit(qubit).index for qubit in step.qubits), *step.params)
        for step in flat.data
        if step.name in INVERSES
    ]


def fingerprint(circuit: QuantumCircuit, rows: np.ndarray) -> tuple[str, np.ndarray]:
    """A hash of the gates, and a weighted mean of each gate's angle. Stored runs are recognised by these."""
    gates = simple_gates(circuit)
    table = AngleTable(circuit.parameters)
    used = [table.column(gate.angle) for gate in gates if gate.angle is not None]
    angles = np.zeros(len(used))
    for block in np.array_split(rows, len(rows) // 4096 + 1):
        # This also refuses a row for which an angle is undefined.
        angles += np.average(table.evaluate(block), axis=0, weights=np.sqrt(np.arange(len(block)) + 1))[used]
    return content_hash(circuit.num_qubits, [gate[:2] for gate in gates]), angles


def pair_templates(circuit: QuantumCircuit, rewrite: bool = True) -> list[QuantumCircuit]:
    """Compute-uncompute, for two rows side by side. The chance of all zeros is their kernel entry."""
    width, columns = circuit.num_qubits, circuit.num_parameters
    values = ParameterVector("v", 2 * columns)
    if not rewrite:
        undoing = _as_written(circuit, values[columns:]).inverse()
        return [_as_written(circuit, values[:columns]).compose(undoing).measure_all(inplace=False)]
    left = _stages(circuit, values[:columns])
    right = _stages(circuit, values[columns:])
    if left and left[-1][0].name in PHASE_GATES:
        left.append(_merged(left.pop(), right.pop(), width))
    whole = [*left, *(_inverse(stage) for stage in reversed(right))]
    return [form.measure_all(inplace=False) for form, _ in _forms(whole, width, uncomputes=True)]


def row_templates(circuit: QuantumCircuit, rewrite: bool = True) -> list[QuantumCircuit]:
    """The map alone, for one row, and after a barrier two angles a qubit that choose its basis."""
    width, columns = circuit.num_qubits, circuit.num_parameters
    values = ParameterVector("v", columns + 2 * width)
    if rewrite:
        stages = [_in_layers(stage, width) for stage in _stages(circuit, values[:columns])]
        forms = _forms(stages, width, uncomputes=False)
    else:
        forms = [(_as_written(circuit, values[:columns]), list(range(width)))]
    return [_with_bases(form, wires, values[columns:]) for form, wires in forms]


def _as_written(circuit: QuantumCircuit, values: Sequence[Any]) -> QuantumCircuit:
    """The circuit's own gates, without the classical registers that it may carry."""
    plain = QuantumCircuit(circuit.qubits)
    for step in circuit.assign_parameters(values).data:
        if step.name not in ("measure", "delay"):
            plain.append(step)
    return plain


def _with_bases(form: QuantumCircuit, wires: list[int], angles: Sequence[Any]) -> QuantumCircuit:
    template = QuantumCircuit(len(wires), len(wires)).compose(form)
    template.barrier()
    for qubit, wire in enumerate(wires):
        for angle in angles[2 * qubit : 2 * qubit + 2]:
            template.rz(angle, wire)
            template.sx(wire)
        template.measure(wire, qubit)
    return template


def _stages(circuit: QuantumCircuit, values: Sequence[Any]) -> list[Stage]:
    """Blocks of CX and RZ alternating with blocks of other gates, each gate as early as it can be."""
    stages: dict[int, Stage] = {}
    reached: dict[int, int] = {}
    for gate in simple_gates(circuit.assign_parameters(values)):
        level = max(reached.get(qubit, 0) for qubit in gate.qubits)
        if level % 2 != (gate.name in PHASE_GATES):  # the odd levels hold the phase gates
            level += 1
        stages.setdefault(level, []).append(gate)
        reached |= dict.fromkeys(gate.qubits, level)
    return [stages[level] for level in sorted(stages)]


def _inverse(stage: Stage) -> Stage:
    return [
        SimpleGate(INVERSES[name], on, None if angle is None else -angle) for name, on, angle in stage[::-1]
    ]


def _merged(left: Stage, right: Stage, width: int) -> Stage:
    """A block followed by its inverse at another row is one block with the difference of the angles."""
    merged = [
        ours if ours.angle is None else ours._replace(angle=ours.angle - theirs.angle)
        for ours, theirs in zip(left, right, strict=True)
    ]
    if _diagonal_phases(merged, width) is None:
        merged += [gate for gate in merged[::-1] if gate.name == "cx"]
    return merged


def _without_last_cx(stage: Stage) -> Stage:
    """The block up to its last RZ."""
    return stage[: max((index + 1 for index, gate in enumerate(stage) if gate.name == "rz"), default=0)]


def _forms(stages: list[Stage], width: int, uncomputes: bool) -> list[Form]:
    """The circuit as it is and, if that differs, on a line."""
    forms = [_assemble(stages, width, uncomputes, linear=False)]
    if any(_on_a_line(stage, width) for stage in stages):
        forms.append(_assemble(stages, width, uncomputes, linear=True))
    return forms


def _beside_hadamards(stages: list[Stage], width: int, uncomputes: bool) -> tuple[int | None, int | None]:
    """The stage after an opening layer of H and the one before a closing layer, if they can be shortened.

    CX leaves |+…+⟩ as it is, so CX gates that touch such a layer can be left out.
    """
    hadamards = Counter(SimpleGate("h", (qubit,)) for qubit in range(width))
    outer_layers = 2 if uncomputes else 1
    if len(stages) <= outer_layers or Counter(stages[0]) != hadamards:
        return None, None
    opening = None if _diagonal_phases(stages[1], width) is None else 1
    closing = len(stages) - 2 if uncomputes else None
    return opening, closing


def _assemble(stages: list[Stage], width: int, uncomputes: bool, linear: bool) -> Form:
    opening, closing = _beside_hadamards(stages, width, uncomputes)
    circuit = QuantumCircuit(width)
    wires = list(range(width))
    for index, stage in enumerate(stages):
        gates = [gate._replace(qubits=tuple(wires[qubit] for qubit in gate.qubits)) for gate in stage]
        moved = list(range(width))
        if linear and (on_line := _on_a_line(gates, width)):
            gates, moved = on_line
        if index == closing:
            gates = _without_last_cx(gates)
        elif index == opening:
            gates = _without_last_cx(gates)[::-1]  # run backwards, it ends with each qubit on its own wire
        else:
            wires = [moved[wire] for wire in wires]
        for name, qubits, angle in gates:
            angles = [] if angle is None else [angle]
            getattr(circuit, name)(*angles, *qubits)
    return circuit, wires


def _diagonal_phases(block: Sequence[SimpleGate], width: int) -> dict[int, Any] | None:
    """The angle on each parity, or None if the block has other gates or its CX gates do not cancel.

    After some CX gates each wire holds the parity of a set of inputs, written here as a bit mask. An RZ on
    that wire is a phase on that parity, wherever and whenever it is applied.
    """
    inputs = [1 << qubit for qubit in range(width)]
    wires = list(inputs)
    phases: dict[int, Any] = {}
    for name, qubits, angle in block:
        mask = wires[qubits[0]]
        if name == "cx":
            wires[qubits[1]] ^= mask
        elif name == "rz":
            phases[mask] = phases[mask] + angle if mask in phases else angle
        else:
            return None
    return phases if wires == inputs else None


def _in_layers(block: Stage, width: int) -> Stage:
    """The block with its couplings side by side. Qiskit's ladder along a chain is as deep as it is long."""
    phases = _diagonal_phases(block, width) or {}
    members = {mask: tuple(qubit for qubit in range(width) if mask >> qubit & 1) for mask in phases}
    pairs = {mask: qubits for mask, qubits in members.items() if len(qubits) > 1}
    cx_gates = sum(gate.name == "cx" for gate in block)
    if not pairs or 2 * len(pairs) > cx_gates or max(map(len, pairs.values())) > 2:
        return block
    gates = [SimpleGate("rz", members[mask], phases[mask]) for mask in phases if mask not in pairs]
    while pairs:
        gates += _take_layer(pairs, phases)
    return gates


def _take_layer(pairs: dict[int, tuple[int, ...]], phases: dict[int, Any]) -> Stage:
    """The gates of couplings that share no qubit, which are removed from `pairs`."""
    busy = 0
    links, turns = [], []
    for mask in list(pairs):
        if not busy & mask:
            busy |= mask
            links.append(SimpleGate("cx", pairs.pop(mask)))
            turns.append(SimpleGate("rz", links[-1].qubits[1:], phases[mask]))
    return [*links, *turns, *links]


def _on_a_line(block: Sequence[SimpleGate], width: int) -> tuple[list[SimpleGate], list[int]] | None:
    """The block from width² − 2 CX gates between neighbours, and the wire on which each input ends.

    Two CX gates in opposite directions move an input one step along the line and leave its parity with
    the neighbour behind, so no SWAP is needed. None unless the block is diagonal, has no parity of more
    than two qubits, and couples more pairs than a line has.
    """
    phases = _diagonal_phases(block, width) or {}
    sizes = [mask.bit_count() for mask in phases]
    if sizes.count(2) < width or max(sizes) > 2:
        return None
    steps = []
    for length in range(width - 1, 0, -1):
        for wire in range(length):
            steps += [(wire + 1, wire), (wire, wire + 1)]
    steps.pop()  # the last pair has been seen, and decoding works from here too
    steps += [(wire + 1, wire) for wire in range(width - 2, -1, -1)]

    wires = [1 << qubit for qubit in range(width)]
    waiting = dict(phases)
    gates = [
        SimpleGate("rz", (wire,), waiting.pop(mask)) for wire, mask in enumerate(wires) if mask in waiting
    ]
    for control, target in steps:
        wires[target] ^= wires[control]
        gates.append(SimpleGate("cx", (control, target)))
        if wires[target] in waiting:
            gates.append(SimpleGate("rz", (target,), waiting.pop(wires[target])))
    return gates, [wires.index(1 << qubit) for qubit in range(width)]
