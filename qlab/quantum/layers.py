"""Fused layers of gates, each applied in place to a block of states (one state a row).

Qubit q is bit q of an amplitude's index, as in Qiskit. Angles come from an `AngleTable`.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.quantum_info import Operator

from qlab._base.compiled import compiled
from qlab.quantum.angles import AngleTable

IDENTITY = np.eye(2, dtype=complex)
NO_AXIS = np.zeros((2, 2), dtype=complex)


class LocalLayer:
    """One-qubit gates, multiplied into one 2 × 2 matrix a qubit. Each is cos(θ/2)·even + sin(θ/2)·odd."""

    def __init__(self) -> None:
        self._gates: dict[int, list[tuple[int, np.ndarray, np.ndarray]]] = defaultdict(list)

    def add(self, qubit: int, column: int, even: np.ndarray, odd: np.ndarray) -> None:
        self._gates[qubit].append((column, even, odd))

    def finish(self, on_zero_state: bool) -> None:
        gates = [(qubit, *gate) for qubit in sorted(self._gates) for gate in self._gates[qubit]]
        self._arrays: tuple[Any, ...] = (
            *(np.array(field) for field in zip(*gates, strict=True)),
            on_zero_state,
        )

    def apply(self, states: np.ndarray, angles: np.ndarray) -> None:
        _apply_local(states, angles, *self._arrays)


class PhaseLayer:
    """CX and diagonal gates. Together they are one diagonal, then one permutation of the amplitudes.

    The diagonal is exp(i·Σ θ·(−1)^parity) over terms, each with its own set of qubits (a bit mask).
    """

    def __init__(self, qubits: int) -> None:
        self._wires = [1 << qubit for qubit in range(qubits)]  # the input bits whose parity each holds
        self._terms: list[tuple[int, int, float]] = []

    def add_cx(self, control: int, target: int) -> None:
        self._wires[target] ^= self._wires[control]

    def add_phase(self, qubits: Sequence[int], column: int, weight: float) -> None:
        """Add exp(i·weight·angle·Z…Z) on `qubits`."""
        mask = 0
        for qubit in qubits:
            mask ^= self._wires[qubit]
        self._terms.append((mask, column, weight))

    def finish(self, on_zero_state: bool) -> None:
        terms = sorted([(0, 0, 0.0), *self._terms])
        masks, columns, weights = (np.array(field) for field in zip(*terms, strict=True))
        qubits = range(len(self._wires))
        live, butterflies = set(masks.tolist()), []
        for half in (1 << qubit for qubit in qubits):
            starts = {start & ~half for start in live}
            butterflies += [(start, half, start in live, start + half in live) for start in starts]
            live = starts
        images = [sum((wire >> bit & 1) << q for q, wire in enumerate(self._wires)) for bit in qubits]
        self._arrays = masks, columns, weights, np.array(butterflies), np.array(images)

    def apply(self, states: np.ndarray, angles: np.ndarray) -> None:
        _apply_phase(states, angles, *self._arrays)


class DenseLayer:
    """Any other gate, by its matrix. One with parameters needs a matrix for each row, which is slow."""

    def __init__(self, gate: QuantumCircuit, qubits: Sequence[int], table: AngleTable) -> None:
        self._gate, self._qubits = gate, qubits
        self._columns = [table.column(parameter) for parameter in gate.parameters]

    def finish(self, on_zero_state: bool) -> None:
        self._matrix = None if self._columns else Operator(self._gate).data

    def apply(self, states: np.ndarray, angles: np.ndarray) -> None:
        tensor = states.reshape(len(states), *[2] * (states.shape[1].bit_length() - 1))
        count = len(self._qubits)
        view = np.moveaxis(tensor, [-1 - qubit for qubit in self._qubits], range(-1, -1 - count, -1))
        if self._matrix is not None:
            view[...] = (view.reshape(-1, 2**count) @ self._matrix.T).reshape(view.shape)
            return
        for state, values in zip(view, angles[:, self._columns], strict=True):
            matrix = Operator(self._gate.assign_parameters(values)).data
            state[...] = (state.reshape(-1, 2**count) @ matrix.T).reshape(state.shape)


@compiled(fastmath=True)
def _apply_local(
    states: np.ndarray,
    angles: np.ndarray,
    qubits: np.ndarray,
    columns: np.ndarray,
    even: np.ndarray,
    odd: np.ndarray,
    on_zero_state: bool,
) -> None:
    for row in range(len(states)):
        state = states[row]
        a, b, c, d = 1 + 0j, 0j, 0j, 1 + 0j
        for gate in range(len(qubits)):
            cos, sin = np.cos(angles[row, columns[gate]] / 2), np.sin(angles[row, columns[gate]] / 2)
            e = cos * even[gate, 0, 0] + sin * odd[gate, 0, 0]
            f = cos * even[gate, 0, 1] + sin * odd[gate, 0, 1]
            g = cos * even[gate, 1, 0] + sin * odd[gate, 1, 0]
            h = cos * even[gate, 1, 1] + sin * odd[gate, 1, 1]
            a, b, c, d = e * a + f * c, e * b + f * d, g * a + h * c, g * b + h * d
            if gate + 1 < len(qubits) and qubits[gate + 1] == qubits[gate]:
                continue
            half = 1 << qubits[gate]
            # Starting from |0…0⟩, the amplitudes of higher qubits are still zero.
            for start in range(0, 2 * half if on_zero_state else len(state), 2 * half):
                for step in range(half):
                    i, j = np.uint64(start + step), np.uint64(start + half + step)  # no check for negatives
                    low, high = state[i], state[j]
                    state[i], state[j] = a * low + b * high, c * low + d * high
            a, b, c, d = 1 + 0j, 0j, 0j, 1 + 0j


@compiled(fastmath=True)
def _apply_phase(
    states: np.ndarray,
    angles: np.ndarray,
    masks: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    butterflies: np.ndarray,
    images: np.ndarray,
) -> None:
    """The phases are the Walsh matrix times the terms' angles. Doing that sparse product on
    exp(i·angle), with multiplication for addition, takes one exponential a term, not one an amplitude.
    """
    diagonal = np.empty(states.shape[1], np.complex128)
    destination = np.zeros(states.shape[1], np.uint32)
    for bit in range(len(images)):
        for lower in range(1 << bit):
            destination[(1 << bit) + lower] = destination[lower] ^ images[bit]
    for row in range(len(states)):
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
        for index in range(len(diagonal)):
            diagonal[index] *= states[row, index]
        for index in range(len(diagonal)):
            states[row, destination[index]] = diagonal[index]
