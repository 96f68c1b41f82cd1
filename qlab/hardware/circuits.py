"""The circuit that a chip runs: a feature map's measured template, placed on low-error qubits.

A template comes in equivalent forms, which are exact and shorter than the plain circuit. Its parameter with
index k takes column k of the values that the method binds.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np
from qiskit import ClassicalRegister, QuantumCircuit, QuantumRegister, generate_preset_pass_manager, transpile
from qiskit.circuit import ParameterVector
from qiskit.exceptions import QiskitError
from qiskit.transpiler import Target
from qiskit.transpiler.exceptions import TranspilerError

from qlab._base.storage import content_hash
from qlab._base.workers import check_stop
from qlab.hardware.methods import MIN_SIGNAL, OnlyNoise
from qlab.quantum.gates import AngleTable

PHASE_GATES = ("cx", "rz")
INVERSES = {"h": "h", "x": "x", "sx": "sxdg", "sxdg": "sx", "cx": "cx", "rz": "rz"}
# Fractional gates are left out: they are experimental, and take only some angles.
ONE_QUBIT = ("rz", "sx", "x", "u1", "u2", "u3", "u", "p", "h", "measure")
TWO_QUBIT = ("cz", "ecr", "cx")
SEEDS = 6
WORST_TILE = 0.75  # a tile is used while it keeps this share of the best one's signal, and of its own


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
    gates, table = simple_gates(circuit), AngleTable(circuit.parameters)
    used = [table.column(gate.angle) for gate in gates if gate.angle is not None]
    angles = np.zeros(len(used))
    for block in np.array_split(rows, len(rows) // 4096 + 1):
        # This also refuses a row for which an angle is undefined.
        angles += np.average(table.evaluate(block), axis=0, weights=np.sqrt(np.arange(len(block)) + 1))[used]
    return content_hash(circuit.num_qubits, [gate[:2] for gate in gates]), angles


def pair_templates(circuit: QuantumCircuit) -> list[QuantumCircuit]:
    """Compute-uncompute, for two rows side by side. The chance of all zeros is their kernel entry."""
    width, columns = circuit.num_qubits, circuit.num_parameters
    values = ParameterVector("v", 2 * columns)
    left, right = _stages(circuit, values[:columns]), _stages(circuit, values[columns:])
    ends_in_phases = left and left[-1][0].name in PHASE_GATES
    middle = [_merged(left.pop(), right.pop(), width)] if ends_in_phases else []
    whole = [*left, *middle, *(_inverse(stage) for stage in reversed(right))]
    return [form.measure_all(inplace=False) for form, _ in _forms(whole, width, uncomputes=True)]


def row_templates(circuit: QuantumCircuit) -> list[QuantumCircuit]:
    """The map alone, for one row, and after a barrier two angles a qubit that choose its basis."""
    width, columns = circuit.num_qubits, circuit.num_parameters
    values = ParameterVector("v", columns + 2 * width)
    stages = [_in_layers(stage, width) for stage in _stages(circuit, values[:columns])]
    templates = []
    for form, wires in _forms(stages, width, uncomputes=False):
        template = QuantumCircuit(width, width).compose(form)
        template.barrier()
        for qubit, wire in enumerate(wires):
            for angle in values[columns + 2 * qubit :][:2]:
                template.rz(angle, wire)
                template.sx(wire)
            template.measure(wire, qubit)
        templates.append(template)
    return templates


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
    choices = (False, True) if any(_on_a_line(stage, width) for stage in stages) else (False,)
    return [_assemble(stages, width, uncomputes, linear) for linear in choices]


def _assemble(stages: list[Stage], width: int, uncomputes: bool, linear: bool) -> Form:
    # CX leaves |+…+⟩ as it is. So next to the opening and closing layers of H, CX gates can be left out.
    hadamards = Counter(SimpleGate("h", (qubit,)) for qubit in range(width))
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


def _diagonal_phases(block: Sequence[SimpleGate], width: int) -> dict[int, Any] | None:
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
    gates = [SimpleGate("rz", members[mask], phases[mask]) for mask in phases if mask not in pairs]
    while pairs:
        busy, links, turns = 0, [], []
        for mask in list(pairs):
            if not busy & mask:
                busy |= mask
                links.append(SimpleGate("cx", pairs.pop(mask)))
                turns.append(SimpleGate("rz", links[-1].qubits[1:], phases[mask]))
        gates += [*links, *turns, *links]
    return gates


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

    wires, waiting = [1 << qubit for qubit in range(width)], dict(phases)
    gates = [
        SimpleGate("rz", (wire,), waiting.pop(mask)) for wire, mask in enumerate(wires) if mask in waiting
    ]
    for control, target in steps:
        wires[target] ^= wires[control]
        gates.append(SimpleGate("cx", (control, target)))
        if wires[target] in waiting:
            gates.append(SimpleGate("rz", (target,), waiting.pop(wires[target])))
    return gates, [wires.index(1 << qubit) for qubit in range(width)]


class Placement(NamedTuple):
    circuit: QuantumCircuit  # in the chip's gates, on qubits numbered from 0
    qubits: list[int]  # the chip's number for each of them
    survival: float  # the chance that no gate or readout fails
    readout: list[float]  # the error of each measured bit


def _cut_target(target: Target, qubits: Sequence[int], kept_gates: set[tuple[str, Any]]) -> Target:
    """These gates of a chip, as far as `qubits` span them. The qubits are renumbered from 0."""
    number = {qubit: index for index, qubit in enumerate(qubits)}
    known = target.qubit_properties
    cut = Target(num_qubits=len(qubits), qubit_properties=known and [known[qubit] for qubit in qubits])
    for name in (*ONE_QUBIT, *TWO_QUBIT):
        kept = {
            tuple(number[qubit] for qubit in on): properties
            for on, properties in target.get(name, {}).items()
            if (name, on) in kept_gates and all(qubit in number for qubit in on)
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
    return _cut_target(target, qubits, {(step.name, on) for step, on in steps_on(circuit, qubits)})


def place(
    forms: list[QuantumCircuit], backend: Any, pool: Any, tiles: int, signal: Callable[[float], float]
) -> list[Placement]:
    """At most `tiles` placements on the qubits of `pool`, best first, with an idle qubit between any two.

    `signal` gives the share of the ideal signal that a chance of no error leaves.
    """
    target, name = backend.target, backend.name
    if pool and max(pool) >= target.num_qubits:
        raise ValueError(f"{name} has qubits 0 to {target.num_qubits - 1}; got {max(pool)}.")
    basics = [gate for gate in ONE_QUBIT if gate in target]
    named = range(target.num_qubits) if pool is None else pool
    free = [qubit for qubit in named if all(_error(target, gate, (qubit,)) < 1 for gate in basics)]
    couplers = [(gate, on) for gate in TWO_QUBIT for on in target.get(gate, ())]
    tried = list(_placements(forms, target, free, [0]))
    if not tried and couplers and all(_error(target, *coupler) >= 1 for coupler in couplers):
        raise OnlyNoise(f"{name} would return only noise: every two-qubit gate has an error of 1.")
    if not tried:
        where = f"{name} has" if pool is None else f"The qubits {pool} of {name} include"
        raise ValueError(f"{where} no {forms[0].num_qubits} working qubits that are connected.")
    if all(two_qubit_gates(found.circuit) > two_qubit_gates(form) for found, form in tried):
        tried += _placements(forms, target, free, range(1, SEEDS))  # routing depends on luck
    best, form = max(tried, key=lambda attempt: attempt[0].survival)
    if signal(best.survival) < MIN_SIGNAL:
        raise OnlyNoise(
            f"{name} would return only noise: by its calibration, {best.survival:.1%} of shots get through "
            f"the circuit's {two_qubit_gates(best.circuit)} two-qubit gates and readout without an error. "
            "Use fewer qubits, fewer reps, linear entanglement or another backend."
        )
    placed, least = [best], max(WORST_TILE * signal(best.survival), MIN_SIGNAL)
    while len(placed) < tiles:
        taken = set(placed[-1].qubits)
        taken |= {qubit for _, on in couplers if taken.intersection(on) for qubit in on}
        free = [qubit for qubit in free if qubit not in taken]
        found = [placement for placement, _ in _placements([form], target, free, [0])]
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
        own = [values[tile * columns + value.index % columns] for value in placement.circuit.parameters]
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


def _placements(
    forms: Sequence[QuantumCircuit], target: Target, free: Sequence[int], seeds: Sequence[int]
) -> Iterator[tuple[Placement, QuantumCircuit]]:
    if len(free) < forms[0].num_qubits:
        return
    # One kind of two-qubit gate at a time: the transpiler fails on a chip that mixes them.
    for entangler in [gate for gate in TWO_QUBIT if gate in target] or [""]:
        gates = [(name, on) for name in (*ONE_QUBIT, entangler) for on in target.get(name, ())]
        cut = _cut_target(target, free, {gate for gate in gates if _error(target, *gate) < 1})
        for seed in seeds:
            manager = generate_preset_pass_manager(2, target=cut, seed_transpiler=seed)
            for form in forms:
                check_stop()
                with suppress(TranspilerError):  # no connected set of qubits is large enough
                    found = tile_on(manager.run(form), range(len(free)), cut)
                    yield found._replace(qubits=[free[qubit] for qubit in found.qubits]), form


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
