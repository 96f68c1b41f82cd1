"""`LANES` numbers that compiled code treats as one value, and so keeps in vector registers.

Numba's own vectorising stores every partial sum back to memory. With `load`, `store`, `spread` and the
operators +, − and ×, a loop reads like one on plain numbers, and computes `LANES` kernel entries at once.
That is about twice as quick on chains, and two to four times on a dozen or more unentangled qubits.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from qlab._base.compiled import compiled

LANES = 32
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_intrinsic: Any = intrinsic  # its own types would count the `typing` argument, which callers leave out


class _LanesType(types.Type):
    pass


_LANES = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


@compiled()
def empty_lanes(count: int) -> np.ndarray:
    """A `count` × `LANES` array that starts on a cache line, which makes it twice as quick to load."""
    spare = np.empty(count * LANES + 8)
    start = -np.int64(spare.ctypes.data) % 64 // 8
    return spare[start : start + count * LANES].reshape(count, LANES)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    offset = builder.mul(arguments[1], arguments[1].type(LANES))
    return builder.bitcast(builder.gep(array.data, [offset]), _VECTOR.as_pointer())


@_intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """The `index`-th run of `LANES` numbers in a contiguous array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=8)

    return _LANES(array, types.intp), generate


@_intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=8)

    return types.void(array, types.intp, _LANES), generate


@_intrinsic
def spread(typing: Any, number: Any) -> Any:
    """The same number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _LANES(types.float64), generate


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @_intrinsic
    def compute(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=["contract"])

        return _LANES(_LANES, _LANES), generate

    overload(operation)(lambda a, b: (lambda a, b: compute(a, b)) if a == b == _LANES else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
