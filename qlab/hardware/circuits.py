"""The circuit that a chip runs: a feature map's measured template, placed on low-error qubits.

A template comes in equivalent forms, which are exact and shorter than the plain circuit. Its parameter with
index k takes column k of the values that the method binds.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

from qiskit import ClassicalRegister, QuantumCircuit, QuantumRegister, generate_preset_pass_manager, transpile
from qiskit.circuit import Parameter, ParameterExpression, ParameterVector
from qiskit.exceptions import QiskitError
from qiskit.transpiler import Target
from qiskit.transpiler.exceptions import TranspilerError

from qlab._base.workers import check_stop
from qlab.hardware.methods import MIN_SIGNAL, OnlyNoise

PHASE_GATES = ("cx", "rz")
INVERSES = {"h": "h", "x": "x", "sx": "sxdg", "sxdg": "sx", "cx": "cx", "rz": "rz"}
# Fractional gates are left out: they are experimental, and take only some angles.
ONE_QUBIT = ("rz", "sx", "x", "u1", "u2", "u3", "u", "p", "h", "measure")
TWO_QUBIT = ("cz", "ecr", "cx")
SEEDS = 6
WORST_TILE = 0.75  # a tile is used while it keeps this share of the best one's signal, and of its own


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
        if level % 2 != (gate.name in PHASE_GATES):  # the odd levels hold the phase gates
            level += 1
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
    on_plus = len(stages) > (2 if uncomputes else 1) and Counter(stages[0]) == hadamards
    circuit, wires = QuantumCircuit(width), list(range(width))
    for index, stage in enumerate(stages):
        gates = [gate._replace(qubits=tuple(wires[qubit] for qubit in gate.qubits)) for gate in stage]
        moved = list(range(width))
        if linear and (on_line := _on_a_line(gates, width)):
            gates, moved = on_line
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
    members = {mask: tuple(qubit for qubit in range(width) if mask >> qubit & 1) for mask in phases}
    pairs = {mask: qubits for mask, qubits in members.items() if len(qubits) > 1}
    cx_gates = sum(gate.name == "cx" for gate in block)
    if not pairs or 2 * len(pairs) > cx_gates or max(map(len, pairs.values())) > 2:
        return block
    gates = [Gate("rz", members[mask], phases[mask]) for mask in phases if mask not in pairs]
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


@dataclass(frozen=True)
class Placement:
    circuit: QuantumCircuit  # in the chip's gates, on qubits numbered from 0
    qubits: list[int]  # the chip's number for each of them
    survival: float  # the chance that no gate or readout fails
    readout: list[float]  # the error of each measured bit


def _cut_target(
    target: Target, qubits: Sequence[int], keep: Callable[[str, tuple[int, ...]], bool]
) -> Target:
    """The part of a chip that `qubits` span, renumbered from 0."""
    number = {qubit: index for index, qubit in enumerate(qubits)}
    known = target.qubit_properties
    cut = Target(num_qubits=len(qubits), qubit_properties=known and [known[qubit] for qubit in qubits])
    for name in (*ONE_QUBIT, *TWO_QUBIT):
        kept = {
            tuple(number[qubit] for qubit in on): properties
            for on, properties in target.get(name, {}).items()
            if all(qubit in number for qubit in on) and keep(name, on)
        }
        if kept:
            cut.add_instruction(target.operation_from_name(name), kept)
    return cut


def steps_on(circuit: QuantumCircuit, qubits: Sequence[int]) -> list[tuple[Any, tuple[int, ...]]]:
    """The instructions of one tile of a chip's circuit, each with the numbers of its qubits."""
    number = {circuit.qubits[qubit]: qubit for qubit in qubits}
    own = [step for step in circuit.data if step.qubits[0] in number]
    return [(step, tuple(number[qubit] for qubit in step.qubits)) for step in own]


def used_target(target: Target, circuit: QuantumCircuit, qubits: Sequence[int]) -> Target:
    """Only the gates that a chip's circuit runs on these qubits, which are renumbered from 0."""
    used = {(step.name, on) for step, on in steps_on(circuit, qubits)}
    return _cut_target(target, qubits, lambda name, on: (name, on) in used)


def place(
    candidates: Sequence[QuantumCircuit],
    backend: Any,
    pool: Sequence[int] | None,
    tiles: int,
    signal: Callable[[float], float],
) -> list[Placement]:
    """At most `tiles` placements, best first, with an idle qubit between any two.

    `signal` gives the share of the ideal signal that a chance of no error leaves.
    """
    target, name, width = backend.target, backend.name, candidates[0].num_qubits
    if pool and max(pool) >= target.num_qubits:
        raise ValueError(f"{name} has qubits 0 to {target.num_qubits - 1}; got {max(pool)}.")
    basics = [gate for gate in ONE_QUBIT if gate in target]
    free = [
        qubit
        for qubit in (range(target.num_qubits) if pool is None else pool)
        if all(_error(target, gate, (qubit,)) < 1 for gate in basics)
    ]
    tried = list(_placements(candidates, target, free, [0]))
    if not tried:
        raise _why_unplaceable(target, pool, width, name)
    if all(two_qubit_gates(found.circuit) > two_qubit_gates(source) for found, source in tried):
        tried += _placements(candidates, target, free, range(1, SEEDS))  # routing depends on luck
    best, template = max(tried, key=lambda attempt: attempt[0].survival)
    if signal(best.survival) < MIN_SIGNAL:
        raise OnlyNoise(
            f"{name} would return only noise: by its calibration, {best.survival:.1%} of shots get through "
            f"the circuit's {two_qubit_gates(best.circuit)} two-qubit gates and readout without an error. "
            "Use fewer qubits, fewer reps, linear entanglement or another backend."
        )
    placed, least = [best], max(WORST_TILE * signal(best.survival), MIN_SIGNAL)
    edges = [on for gate in TWO_QUBIT if gate in target for on in target[gate]]
    while len(placed) < tiles:
        taken = set(placed[-1].qubits)
        taken |= {qubit for edge in edges if taken.intersection(edge) for qubit in edge}
        free = [qubit for qubit in free if qubit not in taken]
        found = [placement for placement, _ in _placements([template], target, free, [0])]
        following = max(found, key=lambda placement: placement.survival, default=None)
        if following is None or signal(following.survival) < least:
            break
        placed.append(following)
    return placed


def side_by_side(placed: Sequence[Placement], chip_qubits: int, columns: int) -> QuantumCircuit:
    """One circuit for the whole chip. Tile t has register `tile<t>` and the t-th run of parameters."""
    values = ParameterVector("v", len(placed) * columns)
    whole = QuantumCircuit(QuantumRegister(chip_qubits, "q"), name="fidelity")
    for tile, placement in enumerate(placed):
        register = ClassicalRegister(placement.circuit.num_clbits, f"tile{tile}")
        whole.add_register(register)
        own = [
            values[tile * columns + parameter.index % columns] for parameter in placement.circuit.parameters
        ]
        whole.compose(placement.circuit.assign_parameters(own), placement.qubits, register, inplace=True)
    whole.global_phase = 0
    return whole


def two_qubit_gates(circuit: QuantumCircuit) -> int:
    return sum(count for name, count in circuit.count_ops().items() if name in TWO_QUBIT)


def _error(target: Target, gate: str, qubits: tuple[int, ...]) -> float:
    """1 for a gate that the chip does not have, which is how a target shows a faulty one."""
    if qubits not in target.get(gate, ()):
        return 1.0
    return getattr(target[gate][qubits], "error", None) or 0.0


def _usable(target: Target, entangler: str, gate: str, qubits: tuple[int, ...]) -> bool:
    return gate in (*ONE_QUBIT, entangler) and _error(target, gate, qubits) < 1


def _placements(
    candidates: Sequence[QuantumCircuit], target: Target, free: Sequence[int], seeds: Sequence[int]
) -> Iterator[tuple[Placement, QuantumCircuit]]:
    if len(free) < candidates[0].num_qubits:
        return
    # One kind of two-qubit gate at a time: the transpiler fails on a chip that mixes them.
    for entangler in [gate for gate in TWO_QUBIT if gate in target] or [""]:
        cut = _cut_target(target, free, partial(_usable, target, entangler))
        for seed in seeds:
            manager = generate_preset_pass_manager(2, target=cut, seed_transpiler=seed)
            for candidate in candidates:
                check_stop()
                with suppress(TranspilerError):  # no connected set of qubits is large enough
                    found = tile_on(manager.run(candidate), range(len(free)), cut)
                    yield replace(found, qubits=[free[qubit] for qubit in found.qubits]), candidate


def tile_on(circuit: QuantumCircuit, qubits: Sequence[int], target: Target) -> Placement:
    """What a chip's circuit does on some of its qubits, and how well by the target's calibration."""
    steps = steps_on(circuit, qubits)
    active = sorted({qubit for _, on in steps for qubit in on})
    measured = sorted((circuit.find_bit(step.clbits[0]).index, on) for step, on in steps if step.clbits)
    part = QuantumCircuit(len(active), len(measured))
    for step, on in steps:
        bits = [circuit.find_bit(bit).index - measured[0][0] for bit in step.clbits]
        part.append(step.operation, [active.index(qubit) for qubit in on], bits, copy=False)
    survival = prod(1 - _error(target, step.name, on) for step, on in steps if step.name != "barrier")
    return Placement(part, active, survival, [_error(target, "measure", on) for _, on in measured])


def _why_unplaceable(target: Target, pool: Sequence[int] | None, width: int, name: str) -> ValueError:
    errors = [_error(target, gate, on) for gate in TWO_QUBIT if gate in target for on in target[gate]]
    if errors and min(errors) >= 1:
        return OnlyNoise(
            f"{name} would return only noise: its calibration gives every two-qubit gate an error of 1. "
            "Choose another backend."
        )
    where = f"{name} has" if pool is None else f"The qubits {list(pool)} of {name} include"
    return ValueError(f"{where} no {width} working qubits that are connected by working gates.")
