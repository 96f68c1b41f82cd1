"""Place the template on low-error qubits of a chip, once or several times side by side."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

from qiskit import ClassicalRegister, QuantumCircuit, QuantumRegister, generate_preset_pass_manager
from qiskit.circuit import ParameterVector
from qiskit.transpiler import Target
from qiskit.transpiler.exceptions import TranspilerError

from qlab._base.workers import check_stop
from qlab.hardware.methods import MIN_SIGNAL, OnlyNoise

# Fractional gates are left out: they are experimental, and take only some angles.
ONE_QUBIT = ("rz", "sx", "x", "u1", "u2", "u3", "u", "p", "h", "measure")
TWO_QUBIT = ("cz", "ecr", "cx")
SEEDS = 6
WORST_TILE = 0.75  # a tile is used while it keeps this share of the best one's signal, and of its own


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


def used_target(target: Target, placement: Placement) -> Target:
    """Only the gates that a placement runs, numbered as in its circuit."""
    circuit, qubits = placement.circuit, placement.qubits
    used = {
        (step.name, tuple(qubits[circuit.find_bit(q).index] for q in step.qubits)) for step in circuit.data
    }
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
    number = {circuit.qubits[qubit]: qubit for qubit in qubits}
    steps = [(step, tuple(map(number.get, step.qubits))) for step in circuit.data if step.qubits[0] in number]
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
