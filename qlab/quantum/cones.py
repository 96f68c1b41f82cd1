"""Each qubit's density matrix from its light cone: the gates that can have changed it.

A cone is not simulated as a state vector. Its gates and their conjugates form a tensor network, in which the
other qubits are traced out early. On a sparse lattice that takes far fewer operations than a vector would.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import numpy as np

from qlab._base.workers import blocks, check_stop
from qlab.quantum.contraction import Contraction, Tensor, TooCostly, cached_contraction
from qlab.quantum.gates import NUDGE, PAULIS, Gate

MOST_GATES, MOST_MULTIPLICATIONS = 2000, 2**23  # in one cone; the second takes about 10 ms a row
CACHED_VALUES, FEWEST_ROWS = 2**15, 4  # rows are contracted together while their values fit a core's cache
ROUNDING = 1e-14
IDENTITY = np.eye(2, dtype=complex).tobytes()
ANY = "any"  # in place of "x", "y" or "z": no single Pauli axis


class Cone(NamedTuple):
    """The `gates` that reach `qubit`, in order, the number of qubits under them, and their contraction."""

    qubit: int
    gates: list[Gate]
    width: int
    contraction: Contraction


def find_cones(gates: list[Gate], qubits: Sequence[int], budget: float) -> list[Cone] | None:
    """The cone of each qubit, or None if they would take more than `budget` multiplications a row."""
    on_qubit = defaultdict(list)
    for position, gate in enumerate(gates):
        for qubit in gate.qubits:
            on_qubit[qubit].append(position)
    # A cone may take twice its share. Giving up there, in a shuffled order, keeps a hopeless search short.
    limit = min(2 * budget / len(qubits), MOST_MULTIPLICATIONS)
    shuffled = np.random.default_rng(0).permutation(qubits).tolist()
    try:
        cones = [_plan(qubit, _gates_that_reach(qubit, gates, on_qubit), limit) for qubit in shuffled]
    except TooCostly:
        return None
    return cones if sum(cone.contraction.cost for cone in cones) <= budget else None


def _gates_that_reach(target: int, gates: list[Gate], on_qubit: dict[int, list[int]]) -> list[Gate]:
    """Follow a measurement of `target` back in time, and keep the gates that do not commute with it.

    On each qubit that it has spread to, it is either diagonal along one Pauli axis, or anything. A gate that
    is diagonal along the same axes changes nothing, so a layer of CZ spreads it by only one coupler.
    """
    check_stop()
    measured = {target: ANY}
    waiting = [-position for position in reversed(on_qubit[target])]  # a heap, with the latest gate on top
    seen, kept = set(), []
    while waiting:
        position = -heappop(waiting)
        if position in seen:
            continue
        seen.add(position)
        gate = gates[position]
        axes = dict(zip(gate.qubits, _axes(gate), strict=True))
        if all(measured[qubit] == axes[qubit] != ANY for qubit in axes if qubit in measured):
            continue
        kept.append(gate)
        if len(kept) > MOST_GATES:
            raise TooCostly
        for qubit, axis in axes.items():
            if qubit not in measured:
                measured[qubit] = axis
                for earlier in on_qubit[qubit][: bisect_left(on_qubit[qubit], position)]:
                    heappush(waiting, -earlier)
            elif gate.kind == "matrix" and len(axes) == 1:
                measured[qubit] = _axis_before(gate.detail, measured[qubit])
            elif measured[qubit] != axis:
                measured[qubit] = ANY
    return kept[::-1]


def _axes(gate: Gate) -> tuple[str, ...]:
    """For each qubit of the gate, the Pauli matrix that commutes with it. CX has Z and X."""
    if gate.kind != "matrix":
        return (gate.kind if gate.kind in PAULIS else ANY,) * len(gate.qubits)
    return _matrix_axes(gate.detail, len(gate.qubits))


@lru_cache(maxsize=256)
def _matrix_axes(detail: bytes, qubits: int) -> tuple[str, ...]:
    matrix = np.frombuffer(detail, complex).reshape(2**qubits, -1)
    axes = [ANY] * qubits
    for bit in range(qubits):
        for axis, pauli in PAULIS.items():
            wide = np.kron(np.eye(2 ** (qubits - 1 - bit)), np.kron(pauli, np.eye(2**bit)))
            if np.abs(wide @ matrix - matrix @ wide).max() < ROUNDING:
                axes[bit] = axis
    return tuple(axes)


@lru_cache(maxsize=256)
def _axis_before(detail: bytes, axis: str) -> str:
    """The axis that a fixed one-qubit gate turns into `axis`. It shows that RXX gates commute, as RZZ do."""
    if axis == ANY:
        return ANY
    matrix = np.frombuffer(detail, complex).reshape(2, 2)
    before = matrix.conj().T @ PAULIS[axis] @ matrix
    parts = [name for name, pauli in PAULIS.items() if abs(np.vdot(pauli, before)) > ROUNDING]
    return parts[0] if len(parts) == 1 else ANY


def _plan(target: int, gates: list[Gate], limit: float) -> Cone:
    """The network of the cone's gates and their conjugates, with all qubits but `target` traced out."""
    gates = [*gates, Gate("matrix", (target,), (), IDENTITY)]  # gives the target an index of its own
    wires: dict[int, int] = {}  # each qubit's latest index; one that has none is still in |0⟩
    new_indices, kets, lines = count(1), [], 0
    for position, gate in enumerate(gates, 1):
        strides: Counter[int] = Counter()
        for bit, (qubit, axis) in enumerate(zip(gate.qubits, _axes(gate), strict=True)):
            if qubit in wires:
                strides[wires[qubit]] += 2**bit
            if axis != "z" or position == len(gates):  # a diagonal gate leaves the index as it is
                wires[qubit] = next(new_indices)
            if qubit in wires and gate.kind != "z":
                strides[wires[qubit]] += 2 ** (len(gate.qubits) + bit)
        kets.append(Tensor(lines, tuple(strides.items())))
        lines += _entry_count(gate)
    if lines > limit:
        raise TooCostly
    # The conjugates have the negated indices, but share those that are traced out.
    traced = set(wires.values()) - {wires[target]}
    bras = [
        Tensor(lines + start, tuple([(i if i in traced else -i, stride) for i, stride in strides]))
        for start, strides in kets
    ]
    contraction = cached_contraction((*kets, *bras), 2 * lines, (wires[target], -wires[target]), limit)
    return Cone(target, gates, len({qubit for gate in gates for qubit in gate.qubits}), contraction)


def _entry_count(gate: Gate) -> int:
    return int((2 if gate.kind == "z" else 4) ** len(gate.qubits))


def _entries(gate: Gate, angles: np.ndarray) -> np.ndarray:
    """The gate's matrix, or the diagonal of a Z rotation, as entries × rows."""
    if gate.kind == "z":
        signs = (-1.0) ** np.bitwise_count(np.arange(_entry_count(gate)))
        return np.exp(1j * gate.detail * np.outer(signs, angles[:, gate.columns[0]]))
    return gate.matrices(angles).reshape(-1, _entry_count(gate)).T


@dataclass
class Densities:
    """For some `qubits`, `numbers` holds the first column of each density matrix: rows × qubits × 2."""

    qubits: np.ndarray
    numbers: np.ndarray

    def densities(self) -> np.ndarray:
        return self.numbers


class ConeCircuit:
    """Computes the density matrices of some qubits from their `cones`, and differentiates them."""

    def __init__(self, cones: Sequence[Cone]) -> None:
        self.cones = cones
        self.qubits = np.array([cone.qubit for cone in cones])
        self.cost = sum(cone.contraction.cost for cone in cones)
        self.entry_count = 0
        self._lines: dict[Gate, range] = {}  # of each distinct gate in the table of entries
        self._cone_lines = [
            np.array([line for gate in cone.gates for line in self._lines_of(gate)]) for cone in cones
        ]

    def simulate(self, angles: np.ndarray) -> Densities:
        columns = np.empty((len(angles), len(self.cones), 2), complex)
        for place, rows, values in self._contract(angles):
            columns[rows, place] = values[self.cones[place].contraction.result[:, 0]].T
        return Densities(self.qubits, columns)

    def add_observable_gradient(
        self, angles: np.ndarray, observables: np.ndarray, gradient: np.ndarray
    ) -> None:
        """Add the derivatives of Σ tr(ρ·O) by each row's angles. `observables` is rows × qubits × 2 × 2."""
        by_entry = np.zeros((self.entry_count, len(angles)), complex)
        for place, rows, values in self._contract(angles):
            cone, lines = self.cones[place], self._cone_lines[place]
            slopes = cone.contraction.backward(values, observables[rows, cone.qubit].T)
            # The conjugates add as much again, since ρ and O are Hermitian.
            np.add.at(by_entry[:, rows], lines, 2 * slopes[: len(lines)])
        for gate, lines_of_gate in self._lines.items():
            # On its own angles alone, so that moving one does not copy them all.
            own = angles[:, gate.columns]
            alone = gate._replace(columns=tuple(range(len(gate.columns))))
            for column, nudge in zip(gate.columns, NUDGE * np.eye(len(gate.columns)), strict=True):
                slope = (_entries(alone, own + nudge) - _entries(alone, own - nudge)) / (2 * NUDGE)
                gradient[:, column] += (by_entry[lines_of_gate] * slope).real.sum(axis=0)

    def _lines_of(self, gate: Gate) -> range:
        """Gates that differ only in their qubits share their entries."""
        key = gate._replace(qubits=tuple(range(len(gate.qubits))))
        if key not in self._lines:
            self._lines[key] = range(self.entry_count, self.entry_count + _entry_count(gate))
            self.entry_count += _entry_count(gate)
        return self._lines[key]

    def _contract(self, angles: np.ndarray) -> Iterator[tuple[int, slice, np.ndarray]]:
        """For each cone and each block of rows: the cone's place, the rows, and the table of values."""
        entries = np.empty((self.entry_count, len(angles)), complex)
        for gate, lines in self._lines.items():
            entries[lines.start : lines.stop] = _entries(gate, angles)
        for place, cone in enumerate(self.cones):
            kets = entries[self._cone_lines[place]]
            inputs = np.vstack([kets, kets.conj()])
            for rows in blocks(len(angles), max(CACHED_VALUES // cone.contraction.lines, FEWEST_ROWS)):
                check_stop()
                yield place, rows, cone.contraction.forward(inputs[:, rows])
