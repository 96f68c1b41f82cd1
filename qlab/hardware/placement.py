"""A template on a chip: transpiled to its gates, on its low-error qubits, in tiles side by side."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

from qiskit import ClassicalRegister, QuantumCircuit, QuantumRegister, generate_preset_pass_manager
from qiskit.circuit import ParameterVector
from qiskit.transpiler import PassManager, Target
from qiskit.transpiler.exceptions import TranspilerError
from qiskit.transpiler.passes import TwoQubitPeepholeOptimization

from qlab._base.workers import check_stop
from qlab.hardware.circuits import ONE_QUBIT, TWO_QUBIT
from qlab.hardware.methods import MIN_SIGNAL, OnlyNoise

SEEDS = 6
WORST_TILE = 0.75  # a tile is used while it keeps this share of the best one's signal, and of its own


class Placement(NamedTuple):
    circuit: QuantumCircuit  # in the chip's gates, on qubits numbered from 0
    qubits: list[int]  # the chip's number for each of them
    survival: float  # the chance that no gate or readout fails
    readout: list[float]  # the error of each measured bit


class Placer:
    """Places templates on the working qubits of `pool`. Without `rewrite`, no gate is merged or cancelled.

    `signal` gives the share of the ideal signal that a chance of no error leaves.
    """

    def __init__(
        self, backend: Any, pool: list[int] | None, signal: Callable[[float], float], rewrite: bool | None
    ) -> None:
        target = backend.target
        if pool and max(pool) >= target.num_qubits:
            raise ValueError(f"{backend.name} has qubits 0 to {target.num_qubits - 1}; got {max(pool)}.")
        self._target, self._name = target, backend.name
        self._pool, self._signal, self._rewrite = pool, signal, rewrite
        self._couplers = [(gate, on) for gate in TWO_QUBIT for on in target.get(gate, ())]
        basics = [gate for gate in ONE_QUBIT if gate in target]
        named = range(target.num_qubits) if pool is None else pool
        self._free = [qubit for qubit in named if all(_error(target, gate, (qubit,)) < 1 for gate in basics)]

    def place(self, forms: list[QuantumCircuit], tiles: int) -> list[Placement]:
        """At most `tiles` placements of the best form, best first, with an idle qubit between any two."""
        best, form = self._first_tile(forms)
        least = max(WORST_TILE * self._signal(best.survival), MIN_SIGNAL)
        placed = [best]
        while len(placed) < tiles:
            self._take(set(placed[-1].qubits))
            following, _ = max(self._attempts([form], [0]), key=_merit, default=(None, None))
            if following is None or self._signal(following.survival) < least:
                break
            placed.append(following)
        return placed

    def _take(self, qubits: set[int]) -> None:
        neighbours = {qubit for _, on in self._couplers if qubits.intersection(on) for qubit in on}
        self._free = [qubit for qubit in self._free if qubit not in qubits | neighbours]

    def _first_tile(self, forms: list[QuantumCircuit]) -> tuple[Placement, QuantumCircuit]:
        tried = list(self._attempts(forms, [0]))
        if not tried:
            raise self._no_room(forms[0].num_qubits)
        if all(two_qubit_gates(found.circuit) > form.num_nonlocal_gates() for found, form in tried):
            tried += self._attempts(forms, range(1, SEEDS))  # routing depends on luck
        best, form = max(tried, key=_merit)
        if self._signal(best.survival) < MIN_SIGNAL:
            raise OnlyNoise(
                f"{self._name} would return only noise: by its calibration, {best.survival:.1%} of shots get "
                f"through the circuit's {two_qubit_gates(best.circuit)} two-qubit gates and readout without "
                "an error. Use fewer qubits, fewer reps, linear entanglement or another backend."
            )
        return best, form

    def _no_room(self, width: int) -> ValueError:
        name = self._name
        if self._couplers and all(_error(self._target, *coupler) >= 1 for coupler in self._couplers):
            return OnlyNoise(f"{name} would return only noise: every two-qubit gate has an error of 1.")
        where = f"{name} has" if self._pool is None else f"The qubits {self._pool} of {name} include"
        return ValueError(f"{where} no {width} working qubits that are connected.")

    def _attempts(
        self, forms: Sequence[QuantumCircuit], seeds: Sequence[int]
    ) -> Iterator[tuple[Placement, QuantumCircuit]]:
        target, free = self._target, self._free
        if len(free) < forms[0].num_qubits:
            return
        # One kind of two-qubit gate at a time: the transpiler fails on a chip that mixes them.
        for entangler in [gate for gate in TWO_QUBIT if gate in target] or [""]:
            gates = [(name, on) for name in (*ONE_QUBIT, entangler) for on in target.get(name, ())]
            cut = _cut_target(target, free, {gate for gate in gates if _error(target, *gate) < 1})
            for seed in seeds:
                transpiler = self._transpiler(cut, seed)
                for form in forms:
                    check_stop()
                    with suppress(TranspilerError):  # no connected set of qubits is large enough
                        found = tile_on(transpiler.run(form), range(len(free)), cut)
                        yield found._replace(qubits=[free[qubit] for qubit in found.qubits]), form

    def _transpiler(self, target: Target, seed: int) -> Any:
        manager = generate_preset_pass_manager(2, target=target, seed_transpiler=seed)
        if self._rewrite:
            # A block of Clifford gates has many decompositions, and the peephole pass picks one by the last
            # bit of a sine, which differs between systems. Without it, a seed gives one circuit everywhere.
            passes = manager.optimization.to_flow_controller().tasks
            kept = [each for each in passes if not isinstance(each, TwoQubitPeepholeOptimization)]
            manager.optimization = PassManager(kept)
        else:  # the qubits are still chosen by their errors
            manager.init = generate_preset_pass_manager(0, target=target).init
            manager.optimization = None
        return manager


def _merit(attempt: tuple[Placement, QuantumCircuit]) -> float:
    return attempt[0].survival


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


def steps_on(circuit: QuantumCircuit, qubits: Sequence[int]) -> list[tuple[Any, tuple[int, ...]]]:
    """The instructions of one tile of a chip's circuit, each with the numbers of its qubits."""
    number = {circuit.qubits[qubit]: qubit for qubit in qubits}
    own = [step for step in circuit.data if step.qubits[0] in number]
    return [(step, tuple(number[qubit] for qubit in step.qubits)) for step in own]


def used_target(target: Target, circuit: QuantumCircuit, qubits: Sequence[int]) -> Target:
    """Only the gates that a chip's circuit runs on these qubits, which are renumbered from 0."""
    return _cut_target(target, qubits, {(step.name, on) for step, on in steps_on(circuit, qubits)})


def two_qubit_gates(circuit: QuantumCircuit) -> int:
    return sum(count for name, count in circuit.count_ops().items() if name in TWO_QUBIT)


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


def _error(target: Target, gate: str, qubits: tuple[int, ...]) -> float:
    """1 for a gate that the chip does not have, which is how a target shows a faulty one."""
    if qubits not in target.get(gate, ()):
        return 1.0
    return getattr(target[gate][qubits], "error", None) or 0.0
