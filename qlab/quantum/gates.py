"""Reduce a Qiskit circuit to the few kinds of gate that the simulators know, and a table of their angles."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import AnnotatedOperation, CircuitInstruction, Parameter, ParameterExpression
from qiskit.circuit import Gate as QiskitGate
from qiskit.circuit.library import HamiltonianGate, PauliEvolutionGate
from qiskit.circuit.parameterexpression import OpCode
from qiskit.quantum_info import Operator

PAULIS = {"x": np.array([[0, 1], [1, 0]]), "y": np.array([[0, -1j], [1j, 0]]), "z": np.diag([1, -1])}
CX = np.eye(4, dtype=complex)[[0, 3, 2, 1]].tobytes()
NO_EFFECT = ("barrier", "delay")
NUDGE = 1e-6  # the step of a central difference of a gate's matrix
WIDEST_MATRIX = 5  # qubits; a wider gate is cheaper by its definition
# Each operation of an expression: its function, and the derivatives of its value v by its operands.
_OPERATIONS: dict[int, tuple[np.ufunc, Callable[..., list[Any]]]] = {
    int(OpCode.ADD): (np.add, lambda v, a, b: [1, 1]),
    int(OpCode.SUB): (np.subtract, lambda v, a, b: [1, -1]),
    int(OpCode.MUL): (np.multiply, lambda v, a, b: [b, a]),
    int(OpCode.DIV): (np.divide, lambda v, a, b: [1 / b, -v / b]),
    int(OpCode.POW): (np.power, lambda v, a, b: [b * a ** (b - 1), v * np.log(a)]),
    int(OpCode.SIN): (np.sin, lambda v, a: [np.cos(a)]),
    int(OpCode.COS): (np.cos, lambda v, a: [-np.sin(a)]),
    int(OpCode.TAN): (np.tan, lambda v, a: [1 + v * v]),
    int(OpCode.ASIN): (np.arcsin, lambda v, a: [1 / np.cos(v)]),
    int(OpCode.ACOS): (np.arccos, lambda v, a: [-1 / np.sin(v)]),
    int(OpCode.ATAN): (np.arctan, lambda v, a: [1 / (1 + a * a)]),
    int(OpCode.EXP): (np.exp, lambda v, a: [v]),
    int(OpCode.LOG): (np.log, lambda v, a: [1 / a]),
    int(OpCode.SIGN): (np.sign, lambda v, a: [0]),
    int(OpCode.ABS): (np.absolute, lambda v, a: [np.sign(a)]),
    int(OpCode.CONJ): (np.conjugate, lambda v, a: [1]),
}
_SWAPPED = {int(OpCode.RSUB): OpCode.SUB, int(OpCode.RDIV): OpCode.DIV, int(OpCode.RPOW): OpCode.POW}


class AngleTable:
    """Numbers the distinct angles of a circuit, and computes them for all rows at once."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        # A node is a parameter, a constant, or (operation, the numbers of its operands...).
        self._nodes: dict[Any, int] = {parameter: position for position, parameter in enumerate(parameters)}
        self._columns: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._columns)

    def column(self, angle: ParameterExpression | float) -> int:
        """Where `evaluate` puts this angle."""
        vars(self).pop("_plan", None)
        return self._columns.setdefault(self._node(angle), len(self._columns))

    def evaluate(self, rows: np.ndarray) -> np.ndarray:
        angles = np.ascontiguousarray(self._values(rows).take(list(self._columns), axis=0).real.T)
        if not np.isfinite(angles).all():
            row = rows[~np.isfinite(angles).all(axis=1)][0]
            raise ValueError(f"A gate angle of the circuit is undefined for the parameter values {row}.")
        return angles

    @np.errstate(all="ignore")
    def gradient(self, rows: np.ndarray, by_angle: np.ndarray) -> np.ndarray:
        """The chain rule: from a function's derivatives by each row's angles to those by its parameters."""
        values = self._values(rows)
        by_node = np.zeros_like(values)
        by_node[list(self._columns)] = by_angle.T
        for node, index in reversed(self._nodes.items()):
            if type(node) is tuple:
                operation, *operands = node
                slopes = _OPERATIONS[operation][1](values[index], *values[operands])
                for operand, slope in zip(operands, slopes, strict=True):
                    by_node[operand] += slope * by_node[index]
        # An infinite slope, as of √(w·x) where x is 0, gives no direction.
        return np.nan_to_num(by_node[: rows.shape[1]].real.T, posinf=0, neginf=0)

    @np.errstate(all="ignore")
    def _values(self, rows: np.ndarray) -> np.ndarray:
        constants, steps = self._plan
        values = constants.repeat(len(rows), axis=1)
        values[: rows.shape[1]] = rows.T
        for function, (targets, *operands) in steps:
            values[targets] = function(*[values[nodes] for nodes in operands])
        return values

    @cached_property
    def _plan(self) -> tuple[np.ndarray, list[Any]]:
        """The constants in their places, and a step for all nodes of one depth and operation."""
        depths, steps = [0] * len(self._nodes), defaultdict(list)
        for node, index in self._nodes.items():
            if type(node) is tuple:
                depths[index] = 1 + max(depths[operand] for operand in node[1:])
                steps[depths[index], node[0]].append((index, *node[1:]))
        constants = np.array([node if isinstance(node, float | complex) else 0.0 for node in self._nodes])
        ordered = [(_OPERATIONS[key[1]][0], list(np.array(steps[key]).T)) for key in sorted(steps)]
        return constants[:, None], ordered

    def _node(self, value: Any) -> int:
        if isinstance(value, Parameter):
            return self._nodes[value]
        if not isinstance(value, ParameterExpression):
            constant = value if isinstance(value, complex) else float(value)
            return self._nodes.setdefault(constant, len(self._nodes))
        # Qiskit's public calls bind one row at a time; its serialiser's postfix form suits arrays.
        stack: list[int] = []
        for step in value._qpy_replay:
            stack.extend(self._node(operand) for operand in (step.lhs, step.rhs) if operand is not None)
            operation = int(step.op)
            if operation in _SWAPPED:
                operation = int(_SWAPPED[operation])
                stack.append(stack.pop(-2))
            count = _OPERATIONS[operation][0].nin
            stack[-count:] = [self._nodes.setdefault((operation, *stack[-count:]), len(self._nodes))]
        return stack[-1]


class Gate(NamedTuple):
    """`columns` are its angles in an `AngleTable`. By kind, `detail` is:

    "x", "y", "z": the weight w of the rotation exp(i·w·angle·P). Only Z…Z spans several qubits.
    "matrix": the bytes of a fixed matrix, so that gates can be compared.
    "other": a function from one row's angles to its matrix, which is slow.
    """

    kind: str
    qubits: tuple[int, ...]
    columns: tuple[int, ...] = ()
    detail: Any = None

    @property
    def matrix(self) -> np.ndarray:
        return np.frombuffer(self.detail, complex).reshape(2 ** len(self.qubits), -1)

    def matrices(self, angles: np.ndarray) -> np.ndarray:
        """The matrix for each row of `angles`, or one for all. A rotation must be on one qubit."""
        if self.kind == "matrix":
            return self.matrix[None]
        values = angles[:, self.columns]
        if self.kind == "other":
            return np.array([self.detail(row) for row in values])
        turn = self.detail * values[:, :, None]
        return np.cos(turn) * np.eye(2) + 1j * np.sin(turn) * PAULIS[self.kind]


class GateList:
    """`gates` act on |0…0⟩ in order, with `angles`; `global_phase` holds a weight for each angle."""

    def __init__(self, circuit: QuantumCircuit) -> None:
        self.angles = AngleTable(circuit.parameters)
        self._one = self.angles.column(1.0)
        self._gates: list[Any] = []  # None where a gate has cancelled
        self._on_qubit: list[list[int]] = [[] for _ in circuit.qubits]  # positions in that list
        self._global_terms: list[tuple[int, float]] = []
        self._add_circuit(circuit, range(circuit.num_qubits))
        columns, weights = zip(*self._global_terms, strict=True)
        self.global_phase = np.bincount(columns, weights, minlength=len(self.angles))
        self.gates = [gate for gate in self._gates if gate]

    def _add_circuit(self, circuit: QuantumCircuit, qubits: Sequence[int]) -> None:
        self._global_terms.append((self.angles.column(circuit.global_phase), 1.0))
        position = dict(zip(circuit.qubits, qubits, strict=True))
        for instruction in circuit.data:
            self._add(instruction, tuple([position[qubit] for qubit in instruction.qubits]))

    def _add(self, instruction: CircuitInstruction, qubits: tuple[int, ...]) -> None:
        # A user's own gate may borrow a standard gate's name.
        name = instruction.name if instruction.is_standard_gate() else None
        if name == "cx":
            self._add_cx(*qubits)
        elif name in ("p", "rz", "rzz") or (name in ("rx", "ry") and instruction.is_parameterized()):
            self._add_rotation(name, qubits, instruction.params[0])
        elif name == "u":
            theta, phi, lam = instruction.params
            for part, angle in (("p", lam), ("ry", theta), ("p", phi)):
                self._add_rotation(part, qubits, angle)
        elif name and qubits and not instruction.is_parameterized() and name != "swap":
            self._add_matrix(instruction.matrix, qubits)
        elif instruction.name == "ParameterizedInitialize":
            raise ValueError(
                "raw_feature_vector is not made of gates, so it cannot be a feature map here. Its kernel is "
                "classical: sklearn.metrics.pairwise.cosine_similarity(X, Y) ** 2."
            )
        elif not (instruction.name in NO_EFFECT and not isinstance(instruction.operation, QiskitGate)):
            self._add_composite(instruction.operation, qubits)

    def _add_composite(self, operation: Any, qubits: tuple[int, ...]) -> None:
        if not (isinstance(operation, QiskitGate | AnnotatedOperation) or hasattr(operation, "to_matrix")):
            if getattr(operation, "definition", None) is None:
                raise ValueError(
                    f"The circuit has a {operation.name!r}, but a feature map must be unitary. "
                    "circuit.remove_final_measurements() drops measurements."
                )
            self._add_circuit(operation.definition, qubits)
            return
        alone = QuantumCircuit(len(qubits))
        alone.append(operation, alone.qubits)
        narrow = 0 < len(qubits) <= WIDEST_MATRIX and operation.name != "swap"
        if (alone.parameters or not narrow) and _definition_is_exact(operation):
            self._add_circuit(operation.definition, qubits)
        elif alone.parameters:
            columns = tuple(map(self.angles.column, alone.parameters))
            self._append(Gate("other", qubits, columns, partial(_bound_matrix, alone)))
        else:
            self._add_matrix(Operator(alone).data, qubits)

    def _add_rotation(self, name: str, qubits: tuple[int, ...], angle: Any) -> None:
        column = self.angles.column(angle)
        if name == "p":
            self._global_terms.append((column, 0.5))
        self._append(Gate("z" if name == "p" else name[-1], qubits, (column,), -0.5))

    def _add_matrix(self, matrix: np.ndarray, qubits: tuple[int, ...]) -> None:
        if len(qubits) == 1 or np.count_nonzero(matrix) > np.count_nonzero(matrix.diagonal()):
            self._append(Gate("matrix", qubits, (), matrix.astype(complex).tobytes()))
            return
        indices, phases = np.arange(len(matrix)), np.angle(matrix.diagonal())
        self._global_terms.append((self._one, phases.mean()))
        for subset in indices[1:]:
            if weight := np.mean(phases * (-1.0) ** np.bitwise_count(indices & subset)):
                turned = tuple(qubit for bit, qubit in enumerate(qubits) if subset >> bit & 1)
                self._append(Gate("z", turned, (self._one,), weight))

    def _add_cx(self, control: int, target: int) -> None:
        """Z rotations between two equal CX are rotations on both qubits, which need half the bond."""
        gate = Gate("matrix", (control, target), (), CX)
        on_control, on_target = self._on_qubit[control], self._on_qubit[target]
        if on_control and self._gates[on_control[-1]] == gate:
            between = on_target[bisect(on_target, on_control[-1]) :]
            if all(self._gates[index].kind == "z" for index in between):
                self._gates[on_control.pop()] = None
                del on_target[-len(between) - 1]
                for index in between:
                    rotation = self._gates[index]
                    self._gates[index] = rotation._replace(qubits=(*rotation.qubits, control))
                on_control += between
                return
        self._append(gate)

    def _append(self, gate: Gate) -> None:
        for qubit in gate.qubits:
            self._on_qubit[qubit].append(len(self._gates))
        self._gates.append(gate)


def _bound_matrix(circuit: QuantumCircuit, values: np.ndarray) -> np.ndarray:
    return np.asarray(Operator(circuit.assign_parameters(values)).data)


def _definition_is_exact(operation: Any) -> bool:
    if isinstance(operation, HamiltonianGate):
        return False
    if isinstance(operation, PauliEvolutionGate):  # defined by a product formula
        parts = operation.operator if isinstance(operation.operator, list) else [operation.operator]
        if not all(hasattr(part, "paulis") for part in parts):
            return False
        paulis = sum((part.paulis for part in parts[1:]), parts[0].paulis)
        return len(paulis.commutes_with_all(paulis)) == len(paulis)
    return getattr(operation, "definition", None) is not None
