"""The measured circuits of a feature map, in forms that are exact and shorter than the plain ones.

Each function gives equivalent templates for the transpiler to choose from. A template's parameter with
index k takes column k of the values that the method binds.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter, ParameterExpression, ParameterVector
from qiskit.exceptions import QiskitError

PHASE_GATES = ("cx", "rz")
INVERSES = {"h": "h", "x": "x", "sx": "sxdg", "sxdg": "sx", "cx": "cx", "rz": "rz"}


class Gate(NamedTuple):
    name: str
    qubits: tuple[int, ...]
    angle: Any = None


Stage = list[Gate]


def simple_gates(circuit: QuantumCircuit) -> list[Gate]:
    """The circuit, up to a global phase, in gates of which only RZ has an angle."""
    try:
        flat = transpile(circuit, basis_gates=list(INVERSES), optimization_level=0)
    except QiskitError as error:
        raise ValueError(f"The feature map cannot be written in a device's gates: {error}") from error
    return [
        Gate(step.name, tuple(flat.find_bit(qubit).index for qubit in step.qubits), *step.params)
        for step in flat.data
        if step.name in INVERSES
    ]


def pair_templates(circuit: QuantumCircuit) -> list[QuantumCircuit]:
    """Compute-uncompute, for two rows side by side. The chance of all zeros is their kernel entry."""
    width, columns = circuit.num_qubits, circuit.num_parameters
    values = ParameterVector("v", 2 * columns)
    stages = _stages(simple_gates(circuit))
    left = [_bound(stage, circuit.parameters, values[:columns]) for stage in stages]
    right = [_bound(stage, circuit.parameters, values[columns:]) for stage in stages]
    middle = [_merged(left.pop(), right.pop(), width)] if stages and _is_phase(stages[-1]) else []
    whole = [*left, *middle, *(_inverse(stage) for stage in reversed(right))]
    return [form.measure_all(inplace=False) for form, _ in _forms(whole, width, uncomputes=True)]


def row_templates(circuit: QuantumCircuit) -> list[QuantumCircuit]:
    """The map alone, for one row, and after a barrier two angles a qubit that choose its basis."""
    width, columns = circuit.num_qubits, circuit.num_parameters
    values = ParameterVector("v", columns + 2 * width)
    stages = [_bound(stage, circuit.parameters, values[:columns]) for stage in _stages(simple_gates(circuit))]
    templates = []
    for form, wires in _forms([_in_layers(stage, width) for stage in stages], width, uncomputes=False):
        template = QuantumCircuit(width, width).compose(form)
        template.barrier()
        for qubit, wire in enumerate(wires):
            for angle in values[columns + 2 * qubit :][:2]:
                template.rz(angle, wire)
                template.sx(wire)
            template.measure(wire, qubit)
        templates.append(template)
    return templates


def _is_phase(stage: Stage) -> bool:
    return stage[0].name in PHASE_GATES


def _stages(gates: Sequence[Gate]) -> list[Stage]:
    """Blocks of CX and RZ alternating with blocks of other gates, each gate as early as it can be."""
    stages: dict[int, Stage] = {}
    reached: dict[int, int] = {}
    for gate in gates:
        level = max(reached.get(qubit, 0) for qubit in gate.qubits)
        level += level % 2 != (gate.name in PHASE_GATES)
        stages.setdefault(level, []).append(gate)
        reached |= dict.fromkeys(gate.qubits, level)
    return [stages[level] for level in sorted(stages)]


def _bound(stage: Stage, old: Sequence[Parameter], new: Sequence[Parameter]) -> Stage:
    renamed = dict(zip(old, new, strict=True))
    return [
        gate._replace(angle=gate.angle.subs({p: renamed[p] for p in gate.angle.parameters}))
        if isinstance(gate.angle, ParameterExpression)
        else gate
        for gate in stage
    ]


def _inverse(stage: Stage) -> Stage:
    return [Gate(INVERSES[name], on, None if angle is None else -angle) for name, on, angle in stage[::-1]]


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


def _forms(stages: list[Stage], width: int, uncomputes: bool) -> list[tuple[QuantumCircuit, list[int]]]:
    """The circuit as it is and, if that differs, on a line; each with the wire on which each qubit ends."""
    choices = (False, True) if any(_on_a_line(stage, width) for stage in stages) else (False,)
    return [_assemble(stages, width, uncomputes, linear) for linear in choices]


def _assemble(
    stages: list[Stage], width: int, uncomputes: bool, linear: bool
) -> tuple[QuantumCircuit, list[int]]:
    # CX leaves |+…+⟩ as it is. So next to the opening and closing layers of H, CX gates can be left out.
    hadamards = Counter(Gate("h", (qubit,)) for qubit in range(width))
    on_plus = len(stages) > 1 + uncomputes and Counter(stages[0]) == hadamards
    circuit, wires = QuantumCircuit(width), list(range(width))
    for index, stage in enumerate(stages):
        gates = [gate._replace(qubits=tuple(wires[qubit] for qubit in gate.qubits)) for gate in stage]
        gates, moved = (linear and _on_a_line(gates, width)) or (gates, list(range(width)))
        if on_plus and uncomputes and index == len(stages) - 2:
            gates = _without_last_cx(gates)
        elif on_plus and index == 1 and _diagonal_phases(stage, width) is not None:
            gates = _without_last_cx(gates)[::-1]  # run backwards, it ends with each qubit on its own wire
        else:
            wires = [moved[wire] for wire in wires]
        for name, qubits, angle in gates:
            getattr(circuit, name)(*([] if angle is None else [angle]), *qubits)
    return circuit, wires


def _diagonal_phases(block: Sequence[Gate], width: int) -> dict[int, Any] | None:
    """The angle on each parity, or None if the block has other gates or its CX gates do not cancel.

    After some CX gates each wire holds the parity of a set of inputs, written here as a bit mask. An RZ on
    that wire is a phase on that parity, wherever and whenever it is applied.
    """
    inputs = [1 << qubit for qubit in range(width)]
    wires, phases = list(inputs), dict[int, Any]()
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
    pairs = {
        mask: ((mask & -mask).bit_length() - 1, mask.bit_length() - 1) for mask in phases if mask & mask - 1
    }
    cx_gates = sum(gate.name == "cx" for gate in block)
    if not pairs or 2 * len(pairs) > cx_gates or any(mask.bit_count() > 2 for mask in pairs):
        return block
    gates = [Gate("rz", (mask.bit_length() - 1,), phases[mask]) for mask in phases if mask not in pairs]
    while pairs:
        busy, links, turns = 0, [], []
        for mask in list(pairs):
            if not busy & mask:
                busy |= mask
                links.append(Gate("cx", pairs.pop(mask)))
                turns.append(Gate("rz", links[-1].qubits[1:], phases[mask]))
        gates += [*links, *turns, *links]
    return gates


def _on_a_line(block: Sequence[Gate], width: int) -> tuple[list[Gate], list[int]] | None:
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

    wires, waiting = [1 << qubit for qubit in range(width)], dict(phases)
    gates = [Gate("rz", (wire,), waiting.pop(mask)) for wire, mask in enumerate(wires) if mask in waiting]
    for control, target in steps:
        wires[target] ^= wires[control]
        gates.append(Gate("cx", (control, target)))
        if wires[target] in waiting:
            gates.append(Gate("rz", (target,), waiting.pop(wires[target])))
    return gates, [wires.index(1 << qubit) for qubit in range(width)]
