"""Fuse gates into a few layers, which act in place on a block of state vectors (one a row).

Qubit q is bit q of an amplitude's index, as in Qiskit. Each layer can also `undo` itself on the states ψ and
on costates λ, while it adds Re⟨λ|∂ψ/∂angle⟩ to the gradient: the adjoint method of Jones and Gacon (2020).
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import xor
from typing import Any

import numba
import numpy as np

from qlab._base.compiled import compiled
from qlab._base.workers import check_stop
from qlab.quantum.gates import CX, PAULIS, Gate, normalised

BLOCK_AMPLITUDES = 2**15  # half a megabyte of states stays in a core's cache through all layers
NUDGE = 1e-6
Matrix = tuple[complex, complex, complex, complex]


class FusedCircuit:
    def __init__(self, gates: Sequence[Gate], qubits: int) -> None:
        self.qubits = qubits
        kinds: list[type] = []
        members: list[list[Gate]] = []
        last = [0] * qubits
        # Each gate joins the earliest layer of its kind that comes after everything else on its qubits.
        for gate in gates:
            position = max([last[qubit] for qubit in gate.qubits])
            kind = _layer_kind(gate, after_phases=kinds[position : position + 1] == [PhaseLayer])
            while position < len(kinds) and (kinds[position] is not kind or kind is DenseLayer):
                position += 1
            if position == len(kinds):
                kinds.append(kind)
                members.append([])
            members[position].append(gate)
            for qubit in gate.qubits:
                last[qubit] = position
        self.layers = [kind(layer, qubits) for kind, layer in zip(kinds, members, strict=True)]

    def simulate(self, angles: np.ndarray) -> np.ndarray:
        states = np.zeros((len(angles), 2**self.qubits), complex)
        states[:, 0] = 1
        for rows in self._blocks(len(angles)):
            for layer in self.layers:
                check_stop()
                layer.apply(states[rows], angles[rows], fresh=layer is self.layers[0])
        return states

    def gradient(self, states: np.ndarray, costates: np.ndarray, angles: np.ndarray) -> np.ndarray:
        """Re⟨λ|∂ψ/∂angle⟩ for each row and angle. The states and costates are used up."""
        gradient = np.zeros_like(angles)
        for rows in self._blocks(len(angles)):
            for layer in reversed(self.layers):
                check_stop()
                layer.undo(states[rows], costates[rows], angles[rows], gradient[rows])
        return gradient

    def _blocks(self, rows: int) -> list[slice]:
        height = max(1, BLOCK_AMPLITUDES >> self.qubits)
        return [slice(start, start + height) for start in range(0, rows, height)]


def _layer_kind(gate: Gate, after_phases: bool) -> type:
    if (gate.kind == "z" and (after_phases or len(gate.qubits) > 1)) or gate.detail == CX:
        return PhaseLayer
    return LocalLayer if len(gate.qubits) == 1 and gate.kind not in ("other", "amplitudes") else DenseLayer


class LocalLayer:
    """One-qubit gates, multiplied into one 2 × 2 matrix a qubit.

    With the fixed gates beside it, a rotation is cos(w·angle)·even + sin(w·angle)·odd.
    """

    def __init__(self, gates: Sequence[Gate], qubits: int) -> None:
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
        self._gates = np.cumsum([0, *map(len, rotations)]), *map(np.array, fields)

    def apply(self, states: np.ndarray, angles: np.ndarray, fresh: bool) -> None:
        _apply_local(states, angles, fresh, self._gates)

    def undo(
        self, states: np.ndarray, costates: np.ndarray, angles: np.ndarray, gradient: np.ndarray
    ) -> None:
        _undo_local(states, costates, angles, gradient, self._gates)


class PhaseLayer:
    """CX gates and Z rotations. Together they are one diagonal, then one permutation of the amplitudes.

    The diagonal is exp(i·Σ w·angle·(−1)^parity) over terms, each with its own set of qubits (a bit mask).
    """

    def __init__(self, gates: Sequence[Gate], qubits: int) -> None:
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
        self._terms = masks, columns, weights, np.array(butterflies)
        # Where the CX gates send each index with one bit set. Other indices go to XORs of these.
        self._images = np.array(
            [sum((wire >> bit & 1) << qubit for qubit, wire in enumerate(wires)) for bit in range(qubits)]
        )

    def apply(self, states: np.ndarray, angles: np.ndarray, fresh: bool) -> None:
        _apply_phase(states, angles, self._images, self._terms)

    def undo(
        self, states: np.ndarray, costates: np.ndarray, angles: np.ndarray, gradient: np.ndarray
    ) -> None:
        _undo_phase(states, costates, angles, gradient, self._images, self._terms)


class DenseLayer:
    """Any other gate, by its matrix. Its derivatives are central differences of that matrix."""

    def __init__(self, gates: Sequence[Gate], qubits: int) -> None:
        (self._gate,), self._qubits = gates, qubits

    def apply(
        self, states: np.ndarray, angles: np.ndarray, fresh: bool = False, inverse: bool = False
    ) -> None:
        axes = [-1 - qubit for qubit in self._gate.qubits]
        view = np.moveaxis(states.reshape(-1, *[2] * self._qubits), axes, range(-1, -1 - len(axes), -1))
        vectors = view.reshape(len(states), -1, 2 ** len(axes))
        if self._gate.kind == "amplitudes":  # |x⟩⟨0|, without its square matrix
            given, zero = normalised(angles[:, self._gate.columns]), np.eye(1, vectors.shape[2])
            old, new = (given, zero) if inverse else (zero, given)
            images = vectors @ old[:, :, None] * new[:, None]
        else:
            matrices = self._gate.matrices(angles)
            matrices = matrices.conj() if inverse else matrices.mT
            images = vectors.reshape(len(matrices), -1, vectors.shape[2]) @ matrices
        view[...] = images.reshape(view.shape)

    def undo(
        self, states: np.ndarray, costates: np.ndarray, angles: np.ndarray, gradient: np.ndarray
    ) -> None:
        self.apply(states, angles, inverse=True)
        for column in set(self._gate.columns):
            for nudge in (NUDGE, -NUDGE):
                moved = states.copy()
                self.apply(moved, angles + nudge * (np.arange(angles.shape[1]) == column))
                gradient[:, column] += np.vecdot(costates, moved).real / (2 * nudge)
        self.apply(costates, angles, inverse=True)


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
def _apply_local(states: np.ndarray, angles: np.ndarray, fresh: bool, gates: Any) -> None:
    starts, columns, weights, parts = gates
    qubits, spare = len(starts) - 1, np.empty(states.shape[1], np.complex128)
    for row in range(len(states)):
        state = states[row]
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
    masks, columns, weights, butterflies = terms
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
def _apply_phase(states: np.ndarray, angles: np.ndarray, images: np.ndarray, terms: Any) -> None:
    diagonal, destinations = np.empty(states.shape[1], np.complex128), _destinations(images)
    for row in range(len(states)):
        _fill_diagonal(diagonal, angles, row, terms)
        for index in range(len(diagonal)):
            diagonal[index] *= states[row, index]
        for index in range(len(diagonal)):
            states[row, destinations[index]] = diagonal[index]


@compiled(fastmath=True)
def _undo_phase(
    states: np.ndarray,
    costates: np.ndarray,
    angles: np.ndarray,
    gradient: np.ndarray,
    images: np.ndarray,
    terms: Any,
) -> None:
    """The terms' derivatives are the same sparse Walsh product, transposed, of those by each phase."""
    masks, columns, weights, butterflies = terms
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
