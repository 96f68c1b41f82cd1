"""State vectors of groups of qubits that do not interact, simulated in a few fused layers.

Qubit q is bit q of an amplitude's index, as in Qiskit. A layer acts in place on a block of states ψ, one a
row. It can also be undone on them and on costates λ, while it adds Re⟨λ|∂ψ/∂angle⟩ to the gradient: the
adjoint method of Jones and Gacon (2020).
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import xor
from typing import Any, Self

import numba
import numpy as np

from qlab._base.compiled import compiled
from qlab._base.workers import blocks, check_stop
from qlab.quantum.gates import CX, NUDGE, PAULIS, Gate
from qlab.quantum.overlaps import multiply_fidelities

BLOCK_AMPLITUDES = 2**15  # half a megabyte of states stays in a core's cache through all layers
Matrix = tuple[complex, complex, complex, complex]


@dataclass
class Vectors:
    """For groups of one size: `qubits` is groups × size, and `numbers` is rows × groups × 2^size."""

    qubits: np.ndarray
    numbers: np.ndarray

    def __getitem__(self, rows: Any) -> "Vectors":
        return Vectors(self.qubits, self.numbers[rows])

    def __setitem__(self, rows: slice, block: Self) -> None:
        self.numbers[rows] = block.numbers

    @property
    def multiplications(self) -> int:
        """The real multiplications that a fidelity takes."""
        return 3 * self.numbers.shape[1] * self.numbers.shape[2]

    def vectors(self) -> list[np.ndarray]:
        return list(self.numbers.swapaxes(0, 1))

    def densities(self) -> np.ndarray:
        """The first column of each qubit's density matrix: rows × qubits × 2."""
        rows, (groups, size) = len(self.numbers), self.qubits.shape
        columns = np.empty((rows * groups, size, 2), complex)
        for qubit in range(size):
            split = self.numbers.reshape(len(columns), 2 ** (size - qubit - 1), 2, 2**qubit)
            columns[:, qubit] = np.einsum("rhl,rhbl->rb", split[:, :, 0].conj(), split)
        return columns.reshape(rows, groups * size, 2)

    def multiply_fidelities(self, other: Self, tile: np.ndarray) -> None:
        """Multiply `tile` by the fidelities between these rows and the other's. Its width is whole lanes."""
        multiply_fidelities(np.ascontiguousarray(self.numbers), np.ascontiguousarray(other.numbers), tile)


class VectorCircuit:
    """The same `gates` on several groups. Each has a row of `qubits`, and of its angles' `columns`."""

    def __init__(self, gates: Sequence[Gate], qubits: np.ndarray, columns: np.ndarray) -> None:
        self.qubits, self.columns, size = qubits, columns, qubits.shape[1]
        self.amplitudes = 2**size
        self.layers = [(kind, _PREPARE[kind](members, size)) for kind, members in _fuse(gates, size)]

    def empty(self, rows: int) -> Vectors:
        return Vectors(self.qubits, np.zeros((rows, len(self.qubits), self.amplitudes), complex))

    def simulate(self, angles: np.ndarray) -> Vectors:
        result = self.empty(len(angles))
        states, own_angles = result.numbers.reshape(-1, self.amplitudes), self._own(angles)
        states[:, 0] = 1
        for rows in blocks(len(states), BLOCK_AMPLITUDES // self.amplitudes):
            for kind, layer in self.layers:
                check_stop()
                _APPLY[kind](states[rows], own_angles[rows], layer)
        return result

    def add_gradient(
        self, states: np.ndarray, costates: np.ndarray, angles: np.ndarray, gradient: np.ndarray
    ) -> None:
        """Add Re⟨λ|∂ψ/∂angle⟩ for each row and angle. The states and costates are overwritten."""
        states, costates = states.reshape(-1, self.amplitudes), costates.reshape(-1, self.amplitudes)
        own_angles = self._own(angles)
        own_gradient = np.zeros_like(own_angles)
        for rows in blocks(len(states), BLOCK_AMPLITUDES // self.amplitudes):
            for kind, layer in reversed(self.layers):
                check_stop()
                _UNDO[kind](states[rows], costates[rows], own_angles[rows], own_gradient[rows], layer)
        np.add.at(gradient.T, self.columns.ravel(), own_gradient.reshape(len(angles), -1).T)

    def add_observable_gradient(
        self, angles: np.ndarray, observables: np.ndarray, gradient: np.ndarray
    ) -> None:
        """Add the derivatives of Σ tr(ρ·O) by each row's angles. `observables` is rows × qubits × 2 × 2."""
        states = self.simulate(angles).numbers
        costates = np.zeros_like(states)
        for bit, qubits in enumerate(self.qubits.T):
            split = states.reshape(*states.shape[:2], -1, 2, 2**bit)
            image = np.einsum("rgab,rghbl->rghal", 2 * observables[:, qubits], split)
            costates += image.reshape(states.shape)
        self.add_gradient(states, costates, angles, gradient)

    def _own(self, angles: np.ndarray) -> np.ndarray:
        """The angles of each group, with one line for each row and group."""
        return angles.take(self.columns, axis=1).reshape(-1, self.columns.shape[1])


def _fuse(gates: Sequence[Gate], qubits: int) -> list[tuple[str, list[Gate]]]:
    """Each gate joins the earliest layer of its kind that comes after everything else on its qubits."""
    layers: list[tuple[str, list[Gate]]] = []
    last = [0] * qubits
    for gate in gates:
        position = max([last[qubit] for qubit in gate.qubits])
        after_phases = bool(layers) and layers[position][0] == "phase"
        if gate.detail == CX or (gate.kind == "z" and (after_phases or len(gate.qubits) > 1)):
            kind = "phase"
        else:
            kind = "local" if len(gate.qubits) == 1 and gate.kind != "other" else "dense"
        while position < len(layers) and (layers[position][0] != kind or kind == "dense"):
            position += 1
        if position == len(layers):
            layers.append((kind, []))
        layers[position][1].append(gate)
        for qubit in gate.qubits:
            last[qubit] = position
    return layers


def _local_layer(gates: Sequence[Gate], qubits: int) -> tuple[np.ndarray, ...]:
    """One-qubit gates, multiplied into one 2 × 2 matrix a qubit.

    With the fixed gates beside it, a rotation is cos(w·angle)·even + sin(w·angle)·odd.
    """
    rotations: list[list[tuple[int, float, np.ndarray]]] = [[] for _ in range(qubits)]
    fixed: dict[int, np.ndarray] = defaultdict(lambda: np.eye(2, dtype=complex))
    for gate in gates:
        if gate.kind == "matrix":
            fixed[gate.qubits[0]] = gate.matrix @ fixed[gate.qubits[0]]
        else:
            parts = np.array([np.eye(2), 1j * PAULIS[gate.kind]]) @ fixed.pop(gate.qubits[0], np.eye(2))
            rotations[gate.qubits[0]].append((gate.columns[0], gate.detail, parts))
    for qubit, own in enumerate(rotations):  # fixed gates at the end join the last rotation
        column, weight, parts = own.pop() if own else (0, 0.0, np.array([np.eye(2), np.eye(2)]))
        own.append((column, weight, fixed[qubit] @ parts))
    fields = zip(*[rotation for own in rotations for rotation in own], strict=True)
    return np.cumsum([0, *map(len, rotations)]), *map(np.array, fields)


@numba.njit(inline="always")
def _times(left: Matrix, right: Matrix) -> Matrix:
    (a, b, c, d), (e, f, g, h) = left, right
    return a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h


@numba.njit(inline="always")
def _adjoint(matrix: Matrix) -> Matrix:
    return np.conj(matrix[0]), np.conj(matrix[2]), np.conj(matrix[1]), np.conj(matrix[3])


@numba.njit(inline="always")
def _mixed(parts: np.ndarray, gate: int, even: float, odd: float) -> Matrix:
    return (
        even * parts[gate, 0, 0, 0] + odd * parts[gate, 1, 0, 0],
        even * parts[gate, 0, 0, 1] + odd * parts[gate, 1, 0, 1],
        even * parts[gate, 0, 1, 0] + odd * parts[gate, 1, 1, 0],
        even * parts[gate, 0, 1, 1] + odd * parts[gate, 1, 1, 1],
    )


@numba.njit(fastmath=True)
def _turn_top_qubit(source: np.ndarray, target: np.ndarray, matrix: Matrix) -> None:
    """Apply a gate to the highest qubit, and make that the lowest. So every gate is one long, even loop."""
    a, b, c, d = matrix
    half = len(source) // 2
    for i in range(half):
        low, high = source[i], source[np.uint64(half + i)]  # unsigned, so there is no check for negatives
        target[np.uint64(2 * i)], target[np.uint64(2 * i + 1)] = a * low + b * high, c * low + d * high


@compiled(fastmath=True)
def _apply_local(states: np.ndarray, angles: np.ndarray, gates: Any) -> None:
    starts, columns, weights, parts = gates
    qubits, spare = len(starts) - 1, np.empty(states.shape[1], np.complex128)
    for row in range(len(states)):
        state = states[row]
        fresh = state[0] == 1 and not state[1:].any()
        for step in range(qubits):
            qubit, matrix = step if fresh else qubits - 1 - step, (1 + 0j, 0j, 0j, 1 + 0j)
            for gate in range(starts[qubit], starts[qubit + 1]):
                turn = weights[gate] * angles[row, columns[gate]]
                matrix = _times(_mixed(parts, gate, np.cos(turn), np.sin(turn)), matrix)
            if fresh:  # from |0…0⟩, the amplitudes of higher qubits are still zero
                for i in range(1 << qubit):
                    state[i], state[np.uint64(i + (1 << qubit))] = matrix[0] * state[i], matrix[2] * state[i]
            elif step % 2:
                _turn_top_qubit(spare, state, matrix)
            else:
                _turn_top_qubit(state, spare, matrix)
        if qubits % 2 and not fresh:
            for i in range(len(state)):
                state[i] = spare[i]


@compiled(fastmath=True)
def _undo_local(
    states: np.ndarray, costates: np.ndarray, angles: np.ndarray, gradient: np.ndarray, gates: Any
) -> None:
    """All the derivatives on one qubit follow from |ψ⟩⟨λ| traced over the others, which is 2 × 2."""
    starts, columns, weights, parts = gates
    spare, half = np.empty((2, states.shape[1]), np.complex128), states.shape[1] // 2
    for row in range(len(states)):
        state, costate, next_state, next_costate = states[row], costates[row], spare[0], spare[1]
        for qubit in range(len(starts) - 2, -1, -1):
            a = b = c = d = 0j
            for i in range(half):
                low, high = state[i], state[np.uint64(half + i)]
                co_low, co_high = np.conj(costate[i]), np.conj(costate[np.uint64(half + i)])
                a, b, c, d = a + low * co_low, b + low * co_high, c + high * co_low, d + high * co_high
            traced, inverse = (a, b, c, d), (1 + 0j, 0j, 0j, 1 + 0j)
            for gate in range(starts[qubit + 1] - 1, starts[qubit] - 1, -1):
                turn = weights[gate] * angles[row, columns[gate]]
                cos, sin = np.cos(turn), np.sin(turn)
                matrix = _mixed(parts, gate, cos, sin)
                traced, inverse = _times(_adjoint(matrix), traced), _times(_adjoint(matrix), inverse)
                slope = _times(_mixed(parts, gate, -sin, cos), traced)
                gradient[row, columns[gate]] += weights[gate] * (slope[0] + slope[3]).real
                traced = _times(traced, matrix)
            _turn_top_qubit(state, next_state, inverse)
            _turn_top_qubit(costate, next_costate, inverse)
            state, costate, next_state, next_costate = next_state, next_costate, state, costate
        for i in range(len(state)):
            states[row, i], costates[row, i] = state[i], costate[i]


def _phase_layer(gates: Sequence[Gate], qubits: int) -> tuple[np.ndarray, ...]:
    """CX gates and Z rotations. Together they are one diagonal, then one permutation of the amplitudes.

    The diagonal is exp(i·Σ w·angle·(−1)^parity) over terms, each with its own set of qubits (a bit mask).
    """
    wires = [1 << qubit for qubit in range(qubits)]  # the input bits whose parity each holds
    terms = [(0, 0, 0.0)]
    for gate in gates:
        if gate.kind == "z":
            terms.append((reduce(xor, [wires[q] for q in gate.qubits]), gate.columns[0], gate.detail))
        else:
            wires[gate.qubits[1]] ^= wires[gate.qubits[0]]
    masks, columns, weights = (np.array(field) for field in zip(*sorted(terms), strict=True))
    # The steps of a fast Walsh transform, without those on blocks that hold no term.
    live, butterflies = set(masks.tolist()), []
    for half in (1 << qubit for qubit in range(qubits)):
        starts = {start & ~half for start in live}
        butterflies += [(start, half, start in live, start + half in live) for start in starts]
        live = starts
    # Where the CX gates send each index with one bit set. Other indices go to XORs of these.
    images = [sum((wire >> bit & 1) << qubit for qubit, wire in enumerate(wires)) for bit in range(qubits)]
    return masks, columns, weights, np.array(butterflies), np.array(images)


@numba.njit
def _destinations(images: np.ndarray) -> np.ndarray:
    destinations = np.zeros(1 << len(images), np.uint32)
    for bit in range(len(images)):
        for lower in range(1 << bit):
            destinations[(1 << bit) + lower] = destinations[lower] ^ images[bit]
    return destinations


@numba.njit(inline="always")
def _fill_diagonal(diagonal: np.ndarray, angles: np.ndarray, row: int, terms: Any) -> None:
    """The phases are the Walsh matrix times the terms' angles. Doing that sparse product on
    exp(i·angle), with multiplication for addition, takes one exponential a term, not one an amplitude.
    """
    masks, columns, weights, butterflies, _ = terms
    phase = 0.0
    for term in range(len(masks)):
        phase += weights[term] * angles[row, columns[term]]
        if term + 1 == len(masks) or masks[term + 1] != masks[term]:
            diagonal[masks[term]] = complex(np.cos(phase), np.sin(phase))
            phase = 0.0
    for k in range(len(butterflies)):
        start, half = butterflies[k, 0], butterflies[k, 1]
        has_low, has_high = butterflies[k, 2], butterflies[k, 3]
        for step in range(half):
            i, j = np.uint64(start + step), np.uint64(start + half + step)
            low = diagonal[i] if has_low else 1 + 0j
            high = diagonal[j] if has_high else 1 + 0j
            diagonal[i], diagonal[j] = low * high, low * high.conjugate()


@compiled(fastmath=True)
def _apply_phase(states: np.ndarray, angles: np.ndarray, terms: Any) -> None:
    diagonal, destinations = np.empty(states.shape[1], np.complex128), _destinations(terms[-1])
    for row in range(len(states)):
        _fill_diagonal(diagonal, angles, row, terms)
        for index in range(len(diagonal)):
            diagonal[index] *= states[row, index]
        for index in range(len(diagonal)):
            states[row, destinations[index]] = diagonal[index]


@compiled(fastmath=True)
def _undo_phase(
    states: np.ndarray, costates: np.ndarray, angles: np.ndarray, gradient: np.ndarray, terms: Any
) -> None:
    """The terms' derivatives are the same sparse Walsh product, transposed, of those by each phase."""
    masks, columns, weights, butterflies, images = terms
    diagonal, state, costate = np.empty((3, states.shape[1]), np.complex128)
    slopes, destinations = np.empty(states.shape[1]), _destinations(images)
    for row in range(len(states)):
        _fill_diagonal(diagonal, angles, row, terms)
        for i in range(len(state)):
            state[i], costate[i] = states[row, destinations[i]], costates[row, destinations[i]]
        for i in range(len(state)):
            slopes[i] = (costate[i] * np.conj(state[i])).imag
            states[row, i] = state[i] * np.conj(diagonal[i])
            costates[row, i] = costate[i] * np.conj(diagonal[i])
        for k in range(len(butterflies) - 1, -1, -1):
            for step in range(butterflies[k, 1]):
                low = np.uint64(butterflies[k, 0] + step)
                high = low + np.uint64(butterflies[k, 1])
                slopes[low], slopes[high] = slopes[low] + slopes[high], slopes[low] - slopes[high]
        for term in range(len(masks)):
            gradient[row, columns[term]] += weights[term] * slopes[masks[term]]


def _apply_dense(states: np.ndarray, angles: np.ndarray, gate: Gate, inverse: bool = False) -> None:
    """Any other gate is a layer of its own, and acts by its matrix."""
    tensor = states.reshape(-1, *[2] * (states.shape[1].bit_length() - 1))
    view = np.moveaxis(tensor, -1 - np.array(gate.qubits), -1 - np.arange(len(gate.qubits)))
    matrices = gate.matrices(angles).conj() if inverse else gate.matrices(angles).mT
    view[...] = (view.reshape(len(matrices), -1, matrices.shape[1]) @ matrices).reshape(view.shape)


def _undo_dense(
    states: np.ndarray, costates: np.ndarray, angles: np.ndarray, gradient: np.ndarray, gate: Gate
) -> None:
    """Its derivatives are central differences of that matrix."""
    _apply_dense(states, angles, gate, inverse=True)
    for column in set(gate.columns):
        for nudge in (NUDGE, -NUDGE):
            moved = states.copy()
            _apply_dense(moved, angles + nudge * (np.arange(angles.shape[1]) == column), gate)
            gradient[:, column] += np.vecdot(costates, moved).real / (2 * nudge)
    _apply_dense(costates, angles, gate, inverse=True)


_PREPARE: dict[str, Any] = {"local": _local_layer, "phase": _phase_layer, "dense": lambda gates, _: gates[0]}
_APPLY: dict[str, Any] = {"local": _apply_local, "phase": _apply_phase, "dense": _apply_dense}
_UNDO: dict[str, Any] = {"local": _undo_local, "phase": _undo_phase, "dense": _undo_dense}
