"""Evaluate a circuit's parameter expressions for all rows at once, and differentiate them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from types import SimpleNamespace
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
