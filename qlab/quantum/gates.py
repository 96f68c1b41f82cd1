"""Reduce a Qiskit circuit to the few kinds of gate that the simulators know, and a table of their angles."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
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
AMPLITUDES = "ParameterizedInitialize"  # the one operation of `raw_feature_vector`
WIDEST_MATRIX = 5  # qubits; a wider gate is cheaper by its definition
# In the order of Qiskit's stack: a reversed operation finds its operands swapped.
_OPERATIONS = {
    int(OpCode.ADD): (np.add, False),
    int(OpCode.SUB): (np.subtract, False),
    int(OpCode.RSUB): (np.subtract, True),
    int(OpCode.MUL): (np.multiply, False),
    int(OpCode.DIV): (np.divide, False),
    int(OpCode.RDIV): (np.divide, True),
    int(OpCode.POW): (np.power, False),
    int(OpCode.RPOW): (np.power, True),
    int(OpCode.SIN): (np.sin, False),
    int(OpCode.COS): (np.cos, False),
    int(OpCode.TAN): (np.tan, False),
    int(OpCode.ASIN): (np.arcsin, False),
    int(OpCode.ACOS): (np.arccos, False),
    int(OpCode.ATAN): (np.arctan, False),
    int(OpCode.EXP): (np.exp, False),
    int(OpCode.LOG): (np.log, False),
    int(OpCode.SIGN): (np.sign, False),
    int(OpCode.ABS): (np.absolute, False),
    int(OpCode.CONJ): (np.conjugate, False),
}
# The derivatives of each operation's value v by its operands.
_DERIVATIVES: dict[np.ufunc, Callable[..., tuple[Any, ...]]] = {
    np.add: lambda v, a, b: (1, 1),
    np.subtract: lambda v, a, b: (1, -1),
    np.multiply: lambda v, a, b: (b, a),
    np.divide: lambda v, a, b: (1 / b, -v / b),
    np.power: lambda v, a, b: (b * a ** (b - 1), v * np.log(a)),
    np.sin: lambda v, a: (np.cos(a),),
    np.cos: lambda v, a: (-np.sin(a),),
    np.tan: lambda v, a: (1 + v * v,),
    np.arcsin: lambda v, a: (1 / np.cos(v),),
    np.arccos: lambda v, a: (-1 / np.sin(v),),
    np.arctan: lambda v, a: (1 / (1 + a * a),),
    np.exp: lambda v, a: (v,),
    np.log: lambda v, a: (1 / a,),
    np.sign: lambda v, a: (0,),
    np.absolute: lambda v, a: (np.sign(a),),
    np.conjugate: lambda v, a: (1,),
}


class AngleTable:
    """Numbers the distinct angles of a circuit, and computes them from rows of parameter values."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._inputs = {parameter: position for position, parameter in enumerate(parameters)}
        self._nodes: dict[Any, int] = {}  # a constant, or (function, operand nodes...), after the inputs
        self._columns: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._columns)

    def column(self, angle: ParameterExpression | float) -> int:
        """Where `evaluate` puts this angle."""
        vars(self).pop("_plan", None)
        return self._columns.setdefault(self._node(angle), len(self._columns))

    def evaluate(self, rows: np.ndarray) -> np.ndarray:
        angles = np.ascontiguousarray(self._values(rows)[self._plan.outputs].real.T)
        if not np.isfinite(angles).all():
            row = rows[~np.isfinite(angles).all(axis=1)][0]
            raise ValueError(f"A gate angle of the circuit is undefined for the parameter values {row}.")
        return angles

    def gradient(self, rows: np.ndarray, by_angle: np.ndarray) -> np.ndarray:
        """The chain rule: from a function's derivatives by each row's angles to those by its parameters."""
        values = self._values(rows)
        by_node = np.zeros_like(values)
        by_node[self._plan.outputs] = by_angle.T
        with np.errstate(all="ignore"):
            for node, index in reversed(self._nodes.items()):
                if type(node) is tuple:
                    slopes = _DERIVATIVES[node[0]](values[index], *[values[i] for i in node[1:]])
                    for operand, slope in zip(node[1:], slopes, strict=True):
                        by_node[operand] += slope * by_node[index]
        # An infinite slope, as of √(w·x) where x is 0, gives no direction.
        return np.nan_to_num(by_node[: len(self._inputs)].real.T, posinf=0, neginf=0)

    def _values(self, rows: np.ndarray) -> np.ndarray:
        plan = self._plan
        values = np.empty((len(self._inputs) + len(self._nodes), len(rows)), plan.constants.dtype)
        values[: len(self._inputs)], values[plan.constant_nodes] = rows.T, plan.constants
        with np.errstate(all="ignore"):
            for function, (targets, *operands) in plan.steps:
                values[targets] = function(*[values[nodes] for nodes in operands])
        return values

    @cached_property
    def _plan(self) -> SimpleNamespace:
        """Nodes of one depth and function make one step, so that a wider circuit takes no more steps."""
        depths, steps, constants = [0] * len(self._inputs), defaultdict(list), {}
        for node, index in self._nodes.items():
            if type(node) is tuple:
                depths.append(1 + max(depths[operand] for operand in node[1:]))
                steps[depths[-1], node[0]].append((index, *node[1:]))
            else:
                depths.append(0)
                constants[index] = node
        return SimpleNamespace(
            constant_nodes=np.array(list(constants), int),
            constants=np.array(list(constants.values()))[:, None],
            steps=[(key[1], list(np.array(steps[key]).T)) for key in sorted(steps, key=lambda key: key[0])],
            outputs=np.array(list(self._columns), int),
        )

    def _intern(self, node: Any) -> int:
        return self._nodes.setdefault(node, len(self._inputs) + len(self._nodes))

    def _node(self, value: Any) -> int:
        if isinstance(value, Parameter):
            return self._inputs[value]
        if not isinstance(value, ParameterExpression):
            return self._intern(value if isinstance(value, complex) else float(value))
        # Qiskit's public calls bind one row at a time; its serialiser's postfix form suits arrays.
        stack: list[int] = []
        for step in value._qpy_replay:
            stack.extend(self._node(operand) for operand in (step.lhs, step.rhs) if operand is not None)
            function, swapped = _OPERATIONS[int(step.op)]
            operands = stack[-function.nin :]
            stack[-function.nin :] = [self._intern((function, *(operands[::-1] if swapped else operands)))]
        return stack[-1]


class Gate(NamedTuple):
    """`columns` are its angles in an `AngleTable`. By kind, `detail` is:

    "x", "y", "z": the weight w of the rotation exp(i·w·angle·P). Only Z…Z spans several qubits.
    "matrix": the bytes of a fixed matrix, so that gates can be compared.
    "other": an `OtherGate`, which needs a matrix for each row and so is slow.
    "amplitudes": nothing. Fresh qubits take the angles, normalised, as their state.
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
            return np.array([Operator(self.detail.circuit.assign_parameters(row)).data for row in values])
        if self.kind == "amplitudes":
            return normalised(values)[:, :, None] * (np.arange(values.shape[1]) == 0).astype(complex)
        turn = self.detail * values[:, :, None]
        return np.cos(turn) * np.eye(2) + 1j * np.sin(turn) * PAULIS[self.kind]


@dataclass(eq=False)
class OtherGate:
    circuit: QuantumCircuit  # which cannot be hashed itself


def normalised(amplitudes: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(amplitudes, axis=1, keepdims=True)
    if not lengths.all():
        raise ValueError("A row of zeros cannot be the amplitudes of a state. Add a constant column.")
    return amplitudes / lengths


class GateList:
    """`gates` act on |0…0⟩ in order, with `angles`; `global_phase` holds a weight for each angle."""

    def __init__(self, circuit: QuantumCircuit) -> None:
        self.angles = AngleTable(circuit.parameters)
        self._one = self.angles.column(1.0)
        self._gates: dict[int, Gate] = {}
        self._count = 0
        self._on_qubit: list[list[int]] = [[] for _ in circuit.qubits]
        self._global_terms: list[tuple[int, float]] = []
        self._add_circuit(circuit, range(circuit.num_qubits))
        columns, weights = zip(*self._global_terms, strict=True)
        self.global_phase = np.bincount(columns, weights, minlength=len(self.angles))
        self.gates = list(self._gates.values())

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
        elif name in ("p", "rx", "ry", "rz", "rzz"):
            self._add_rotation(name, qubits, instruction.params[0])
        elif name == "u":
            theta, phi, lam = instruction.params
            for part, angle in (("p", lam), ("ry", theta), ("p", phi)):
                self._add_rotation(part, qubits, angle)
        elif name and qubits and not instruction.is_parameterized() and name != "swap":
            self._add_matrix(instruction.matrix, qubits)
        elif instruction.name == AMPLITUDES:
            if any(self._on_qubit[qubit] for qubit in qubits):
                raise ValueError("raw_feature_vector resets its qubits, so it must come first on them.")
            self._append(Gate("amplitudes", qubits, tuple(map(self.angles.column, instruction.params))))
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
            self._append(Gate("other", qubits, columns, OtherGate(alone)))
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
                del self._gates[on_control.pop()], on_target[-len(between) - 1]
                for index in between:
                    rotation = self._gates[index]
                    self._gates[index] = rotation._replace(qubits=(*rotation.qubits, control))
                on_control += between
                return
        self._append(gate)

    def _append(self, gate: Gate) -> None:
        self._count += 1
        self._gates[self._count] = gate
        for qubit in gate.qubits:
            self._on_qubit[qubit].append(self._count)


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
