"""Contract a small tensor network for many rows at once, and differentiate the result.

Every index takes the values 0 and 1, and may belong to any number of tensors. All tensors lie in one table of
`values`, which has a line for each entry and a column for each row of data. NumPy's `einsum` would need one
call for each of the many tiny products; here the whole network is one compiled loop.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numba
import numpy as np

from qlab._base.compiled import compiled

STEP_COST = 8  # starting a product takes about as long as this many of its terms
RESULT = -1  # stands among the holders of an open index, so that the index is never summed


class Tensor(NamedTuple):
    """The line of its first entry, and for each of its indices, how many lines further the value 1 lies."""

    start: int
    strides: tuple[tuple[int, int], ...]


class TooCostly(Exception):
    """The contraction would pass its limit."""


class Contraction:
    """A plan that multiplies two tensors at a time, until only the two `open_indices` are left.

    It always sums next the index that meets the fewest others. `lines` is the height of the table of values,
    `cost` counts multiplications, and `result` holds the lines of the 2 × 2 matrix that is left.
    """

    def __init__(self, tensors: Iterable[Tensor], lines: int, open_indices: tuple[int, int], limit: float):
        self.lines, self.cost, self._limit = lines, 0, limit
        self._table: list[list[int]] = []  # for each product: three starts, then three strides an index
        self._ends = [0]
        self._tensors: dict[int, dict[int, int]] = {}  # the strides of those that are left, by their starts
        self._holders = defaultdict(set, {index: {RESULT} for index in open_indices})
        for tensor in tensors:
            self._add(tensor.start, dict(tensor.strides))
        degrees = {index: self._degree(index) for index in self._holders if index not in open_indices}
        while degrees:
            index = min(degrees, key=degrees.__getitem__)
            del degrees[index]
            if self._holders[index]:  # or else it was summed along with another
                product = self._multiply_all(self._holders[index])
                degrees.update(
                    {each: self._degree(each) for each in self._tensors[product] if each in degrees}
                )
        last = self._multiply_all(self._tensors)
        down, across = (self._tensors[last][index] for index in open_indices)
        self.result = last + np.array([[0, across], [down, down + across]])
        self._steps = np.array(self._table), np.array(self._ends)
        del self._table, self._tensors, self._holders

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        """The whole table of values, from its first lines, which hold the given tensors."""
        values = np.zeros((self.lines, inputs.shape[1]), complex)
        values[: len(inputs)] = inputs
        _forward(values, *self._steps)
        return values

    def backward(self, values: np.ndarray, by_result: np.ndarray) -> np.ndarray:
        """A function's derivatives by all the values, from those by the result."""
        slopes = np.zeros_like(values)
        slopes[self.result] = by_result
        _backward(values, slopes, *self._steps)
        return slopes

    def _add(self, start: int, strides: dict[int, int]) -> None:
        self._tensors[start] = strides
        for index in strides:
            self._holders[index].add(start)

    def _degree(self, index: int) -> int:
        return len(set().union(*[self._tensors[holder] for holder in self._holders[index]]))

    def _multiply_all(self, starts: Iterable[int]) -> int:
        """Small tensors go first, so that few products have the full size."""
        product, *others = sorted(starts, key=lambda start: (len(self._tensors[start]), start))
        for other in others:
            product = self._multiply(product, other)
        return product

    def _multiply(self, first: int, second: int) -> int:
        """Plan one product, summed over the indices that no other tensor has. Gives its start."""
        left, right = self._tensors.pop(first), self._tensors.pop(second)
        indices = left | right
        self.cost += 2 ** len(indices) + STEP_COST
        if self.cost > self._limit:
            raise TooCostly
        strides: dict[int, int] = {}
        for index in indices:
            self._holders[index] -= {first, second}
            if self._holders[index]:
                strides[index] = 2 ** len(strides)
        start = self.lines
        self.lines += 2 ** len(strides)
        self._add(start, strides)
        self._table.append([start, first, second])
        self._table += [[tensor.get(index, 0) for tensor in (strides, left, right)] for index in indices]
        self._ends.append(len(self._table))
        return start


cached_contraction = lru_cache(maxsize=256)(Contraction)  # many cones of a lattice have one shape


@numba.njit(inline="always")
def _next_lines(strides: np.ndarray, term: int, out: int, left: int, right: int) -> tuple[int, int, int]:
    """Count from `term` to the next in binary, and move along the three tensors with each bit that flips."""
    for bit in range(len(strides)):
        sign = -1 if term >> bit & 1 else 1
        out += sign * strides[bit, 0]
        left += sign * strides[bit, 1]
        right += sign * strides[bit, 2]
        if sign == 1:
            break
    return out, left, right


@compiled(fastmath=True)
def _forward(values: np.ndarray, table: np.ndarray, ends: np.ndarray) -> None:
    for step in range(len(ends) - 1):
        out, left, right = table[ends[step]]
        strides = table[ends[step] + 1 : ends[step + 1]]
        for term in range(1 << len(strides)):
            for row in range(values.shape[1]):
                values[out, row] += values[left, row] * values[right, row]
            out, left, right = _next_lines(strides, term, out, left, right)


@compiled(fastmath=True)
def _backward(values: np.ndarray, slopes: np.ndarray, table: np.ndarray, ends: np.ndarray) -> None:
    for step in range(len(ends) - 2, -1, -1):
        out, left, right = table[ends[step]]
        strides = table[ends[step] + 1 : ends[step + 1]]
        for term in range(1 << len(strides)):
            for row in range(values.shape[1]):
                slopes[left, row] += slopes[out, row] * values[right, row]
                slopes[right, row] += slopes[out, row] * values[left, row]
            out, left, right = _next_lines(strides, term, out, left, right)
