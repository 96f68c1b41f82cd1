"""Turn a Qiskit circuit into a few fused layers."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import CircuitInstruction, Gate
from qiskit.circuit.library import HamiltonianGate, PauliEvolutionGate
from qiskit.quantum_info import Operator

from qlab.quantum.angles import AngleTable
from qlab.quantum.layers import IDENTITY, NO_AXIS, DenseLayer, LocalLayer, PhaseLayer

Layer = TypeVar("Layer", LocalLayer, PhaseLayer)

AXES = {
    "rx": -1j * np.array([[0, 1], [1, 0]]),
    "ry": -1j * np.array([[0, -1j], [1j, 0]]),
    "rz": -1j * np.array([[1, 0], [0, -1]]),
}
NO_EFFECT = ("barrier", "delay")
WIDEST_MATRIX = 5  # qubits; a wider gate is cheaper by its definition


class FusedCircuit:
    """`layers` act on |0…0⟩ in order, with `angles`; `global_phase` holds a weight for each angle."""

    def __init__(self, circuit: QuantumCircuit) -> None:
        self.qubits = circuit.num_qubits
        self.angles = AngleTable(circuit.parameters)
        self.layers: list[LocalLayer | PhaseLayer | DenseLayer] = []
        self._zero, self._one = self.angles.column(0.0), self.angles.column(1.0)
        self._last_layer = [0] * self.qubits
        self._global_terms: list[tuple[int, float]] = []
        self._add_circuit(circuit, range(self.qubits))
        for position, layer in enumerate(self.layers):
            layer.finish(on_zero_state=position == 0)
        columns, weights = zip(*self._global_terms, strict=True)
        self.global_phase = np.bincount(columns, weights, minlength=len(self.angles))

    def _add_circuit(self, circuit: QuantumCircuit, qubits: Sequence[int]) -> None:
        self._global_terms.append((self.angles.column(circuit.global_phase), 1.0))
        position = dict(zip(circuit.qubits, qubits, strict=True))
        for instruction in circuit.data:
            self._add(instruction, [position[qubit] for qubit in instruction.qubits])

    def _add(self, instruction: CircuitInstruction, qubits: list[int]) -> None:
        # A user's own gate may borrow a standard gate's name.
        name = instruction.name if instruction.is_standard_gate() else None
        if name == "cx":
            self._layer(PhaseLayer, qubits).add_cx(*qubits)
        elif name in ("p", "rx", "ry", "rz"):
            self._add_rotation(name, qubits[0], instruction.params[0])
        elif name == "u":
            theta, phi, lam = instruction.params
            for part, angle in (("p", lam), ("ry", theta), ("p", phi)):
                self._add_rotation(part, qubits[0], angle)
        elif name and qubits and not instruction.is_parameterized() and name != "swap":
            self._add_matrix(instruction.matrix, qubits)
        elif not (instruction.name in NO_EFFECT and not isinstance(instruction.operation, Gate)):
            self._add_composite(instruction.operation, qubits)

    def _add_composite(self, operation: Any, qubits: list[int]) -> None:
        alone = QuantumCircuit(len(qubits))
        alone.append(operation, alone.qubits)
        narrow = 0 < len(qubits) <= WIDEST_MATRIX
        if narrow and not alone.parameters and operation.name != "swap":
            self._add_matrix(Operator(alone).data, qubits)
        elif _definition_is_exact(operation):
            self._add_circuit(operation.definition, qubits)
        else:
            self._add_dense(alone, qubits)

    def _add_rotation(self, name: str, qubit: int, angle: Any) -> None:
        column = self.angles.column(angle)
        if name == "p":
            name = "rz"
            self._global_terms.append((column, 0.5))
        if name == "rz" and self.layers and isinstance(self.layers[self._last_layer[qubit]], PhaseLayer):
            self._layer(PhaseLayer, [qubit]).add_phase([qubit], column, -0.5)
        else:
            self._layer(LocalLayer, [qubit]).add(qubit, column, IDENTITY, AXES[name])

    def _add_matrix(self, matrix: np.ndarray, qubits: list[int]) -> None:
        if len(qubits) == 1:
            self._layer(LocalLayer, qubits).add(qubits[0], self._zero, np.array(matrix, complex), NO_AXIS)
        elif np.count_nonzero(matrix) == np.count_nonzero(matrix.diagonal()):
            layer, indices = self._layer(PhaseLayer, qubits), np.arange(len(matrix))
            for subset in indices:
                weight = np.mean(np.angle(matrix.diagonal()) * (-1.0) ** np.bitwise_count(indices & subset))
                layer.add_phase([q for bit, q in enumerate(qubits) if subset >> bit & 1], self._one, weight)
        else:
            alone = QuantumCircuit(len(qubits))
            alone.unitary(matrix, alone.qubits)
            self._add_dense(alone, qubits)

    def _add_dense(self, gate: QuantumCircuit, qubits: list[int]) -> None:
        self.layers.append(DenseLayer(gate, qubits, self.angles))
        for qubit in qubits:
            self._last_layer[qubit] = len(self.layers) - 1

    def _layer(self, kind: type[Layer], qubits: list[int]) -> Layer:
        """The earliest layer of this kind that comes after everything else on these qubits."""
        position = max([self._last_layer[qubit] for qubit in qubits])
        while position < len(self.layers) and not isinstance(self.layers[position], kind):
            position += 1
        if position == len(self.layers):
            self.layers.append(LocalLayer() if kind is LocalLayer else PhaseLayer(self.qubits))
        for qubit in qubits:
            self._last_layer[qubit] = position
        layer = self.layers[position]
        assert isinstance(layer, kind)
        return layer


def _definition_is_exact(operation: Any) -> bool:
    if isinstance(operation, HamiltonianGate):
        return False
    if isinstance(operation, PauliEvolutionGate):  # defined by a product formula
        parts = operation.operator if isinstance(operation.operator, list) else [operation.operator]
        if not all(hasattr(part, "paulis") for part in parts):
            return False
        paulis = [pauli for part in parts for pauli in part.paulis]
        return all(first.commutes(second) for first in paulis for second in paulis)
    return getattr(operation, "definition", None) is not None
