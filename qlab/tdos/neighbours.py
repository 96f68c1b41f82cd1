"""The k highest fidelities to a dictionary of states, exactly, without computing most of the others.

arccos |⟨a|b⟩| is a distance. Each reference state keeps a list of those nearest to it. A query walks to a
reference close by and reads down its list, until the triangle inequality rules out all that follow.
"""

import numba
import numpy as np

from qlab.progress import progress
from qlab.quantum.gram import fidelity_matrix, row_blocks

LISTED = 256
STARTS = 32  # the walk starts at the best of so many references
STEP = 16  # and looks at so many neighbours for each step
SLACK = 1e-6  # far above the rounding of the bound, so that rounding never ends a search early


class NeighbourIndex:
    """Unit vectors, real or complex, one a row, in random order."""

    def __init__(self, states: np.ndarray) -> None:
        self.states = states
        listed = min(LISTED, len(states))
        self.neighbours = np.empty((len(states), listed), dtype=np.uint32)
        self.fidelities = np.empty((len(states), listed), dtype=np.float32)
        for rows in progress(row_blocks(len(states), 8 * len(states)), "Indexing the dictionary"):
            block = fidelity_matrix(states[rows], states)
            nearest = np.argpartition(block, -listed, axis=1)[:, -listed:]
            values = np.take_along_axis(block, nearest, axis=1)
            order = np.argsort(-values, axis=1)
            self.neighbours[rows] = np.take_along_axis(nearest, order, axis=1)
            self.fidelities[rows] = np.take_along_axis(values, order, axis=1)

    def highest(self, queries: np.ndarray, k: int, skip: np.ndarray) -> np.ndarray:
        """Each query's k highest fidelities, falling. `skip` is a reference for each to leave out, or -1."""
        found = np.zeros((len(queries), k))
        _search(np.ascontiguousarray(queries), skip, self.states, self.neighbours, self.fidelities, found)
        return found


@numba.njit(inline="always", fastmath=True)
def _fidelity(queries: np.ndarray, row: int, states: np.ndarray, other: int) -> float:
    overlap = queries[row, 0].conjugate() * states[other, 0]
    for i in range(1, states.shape[1]):
        overlap += queries[row, i].conjugate() * states[other, i]
    return min(overlap.real**2 + overlap.imag**2, 1.0)


@numba.njit(inline="always", fastmath=True)
def _insert(found: np.ndarray, row: int, value: float) -> None:
    for place in range(found.shape[1]):
        found[row, place], value = max(found[row, place], value), min(found[row, place], value)


@numba.njit(inline="always", fastmath=True)
def _chained(first: float, second: float) -> float:
    """The least fidelity between two states that have these fidelities to a third."""
    cosine = np.sqrt(first * second) - np.sqrt((1 - first) * (1 - second))
    return max(cosine, 0.0) ** 2 - SLACK


@numba.njit(cache=True, nogil=True, fastmath=True)
def _search(
    queries: np.ndarray,
    skip: np.ndarray,
    states: np.ndarray,
    neighbours: np.ndarray,
    fidelities: np.ndarray,
    found: np.ndarray,
) -> None:
    size, listed = neighbours.shape
    last = found.shape[1] - 1
    for row in range(len(queries)):
        centre, closeness = 0, -1.0
        for other in range(min(STARTS, size)):
            value = _fidelity(queries, row, states, other)
            if value > closeness:
                centre, closeness = other, value
        previous = -1
        while centre != previous:
            previous = centre
            for place in range(1, min(STEP, listed)):
                other = neighbours[previous, place]
                value = _fidelity(queries, row, states, other)
                if value > closeness:
                    centre, closeness = other, value

        bound = -1.0
        for place in range(listed):
            if fidelities[centre, place] < bound:
                break
            other = neighbours[centre, place]
            value = _fidelity(queries, row, states, other)
            if value > found[row, last] and other != skip[row]:
                _insert(found, row, value)
                bound = _chained(closeness, found[row, last])
        else:  # the list ran out before the bound was met
            found[row] = 0.0
            for other in range(size):
                value = _fidelity(queries, row, states, other)
                if value > found[row, last] and other != skip[row]:
                    _insert(found, row, value)
