"""Evaluate a circuit's parameter expressions for all rows at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from qiskit.circuit import Parameter, ParameterExpression
from qiskit.circuit.parameterexpression import OpCode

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
        return self._columns.setdefault(self._node(angle), len(self._columns))

    def evaluate(self, rows: np.ndarray) -> np.ndarray:
        values: list[Any] = list(rows.T)
        angles = np.empty((len(self._columns), len(rows)))
        with np.errstate(all="ignore"):
            for node in self._nodes:
                values.append(node[0](*[values[i] for i in node[1:]]) if type(node) is tuple else node)
        for node, column in self._columns.items():
            angles[column] = values[node].real
        if not np.isfinite(angles).all():
            row = rows[~np.isfinite(angles).all(axis=0)][0]
            raise ValueError(f"A gate angle of the circuit is undefined for the parameter values {row}.")
        return np.ascontiguousarray(angles.T)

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
