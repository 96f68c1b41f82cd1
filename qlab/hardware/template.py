"""The compute-uncompute circuit of a feature map: P(all zeros) is the kernel entry of two rows."""

from collections import Counter
from collections.abc import Sequence

from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter, ParameterExpression, ParameterVector
from qiskit.transpiler.exceptions import TranspilerError

from qlab.hardware.parity import Gate, diagonal_phases, twine

PHASE_GATES = ("cx", "rz")
INVERSES = {"h": "h", "x": "x", "sx": "sxdg", "sxdg": "sx", "cx": "cx", "rz": "rz"}
Stage = list[Gate]


def simple_gates(circuit: QuantumCircuit) -> list[Gate]:
    """The circuit, up to a global phase, in gates of which only RZ has an angle."""
    try:
        flat = transpile(circuit, basis_gates=list(INVERSES), optimization_level=0)
    except TranspilerError as error:
        raise ValueError(f"The feature map cannot be written in a device's gates: {error}") from error
    return [
        Gate(step.name, tuple(flat.find_bit(qubit).index for qubit in step.qubits), *step.params)
        for step in flat.data
        if step.name in INVERSES
    ]


def templates(circuit: QuantumCircuit) -> list[QuantumCircuit]:
    """Equivalent measured circuits to choose from. Parameter k is column k of two rows, side by side."""
    width, columns = circuit.num_qubits, circuit.num_parameters
    values = ParameterVector("v", 2 * columns)
    stages = _stages(simple_gates(circuit))
    left = [_bound(stage, circuit.parameters, values[:columns]) for stage in stages]
    right = [_bound(stage, circuit.parameters, values[columns:]) for stage in stages]
    middle = [_merged(left.pop(), right.pop(), width)] if stages and _is_phase(stages[-1]) else []
    whole = [*left, *middle, *(_inverse(stage) for stage in reversed(right))]
    found = [_assemble(whole, width, twined=False)]
    if any(twine(stage, width) for stage in whole):
        found.append(_assemble(whole, width, twined=True))
    return found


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
    if diagonal_phases(merged, width) is None:
        merged += [gate for gate in merged[::-1] if gate.name == "cx"]
    return merged


def _without_last_cx(stage: Stage) -> Stage:
    """The block up to its last RZ."""
    return stage[: max((index + 1 for index, gate in enumerate(stage) if gate.name == "rz"), default=0)]


def _assemble(stages: list[Stage], width: int, twined: bool) -> QuantumCircuit:
    # CX leaves |+…+⟩ as it is. So next to the opening and closing layers of H, CX gates can be left out.
    on_plus = len(stages) > 2 and Counter(stages[0]) == Counter(Gate("h", (q,)) for q in range(width))
    circuit, wires = QuantumCircuit(width), list(range(width))
    for index, stage in enumerate(stages):
        gates = [gate._replace(qubits=tuple(wires[qubit] for qubit in gate.qubits)) for gate in stage]
        gates, moved = (twined and twine(gates, width)) or (gates, list(range(width)))
        if on_plus and index == len(stages) - 2:
            gates = _without_last_cx(gates)
        elif on_plus and index == 1 and diagonal_phases(stage, width) is not None:
            gates = _without_last_cx(gates)[::-1]  # run backwards, it ends with each qubit on its own wire
        else:
            wires = [moved[wire] for wire in wires]
        for name, qubits, angle in gates:
            getattr(circuit, name)(*([] if angle is None else [angle]), *qubits)
    circuit.measure_all()
    return circuit
