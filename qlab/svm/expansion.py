"""A trained SVM as a weighted sum of kernel entries, and two exact short cuts to that sum."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from qlab._base.compiled import compiled
from qlab._base.progress import progress
from qlab.quantum.gram import row_blocks
from qlab.quantum.kernel import FidelityKernel
from qlab.svm.tuning import Solution

FEW_ROWS = 8
LANES = 128  # support vectors side by side, whose columns then stay in a core's cache
LARGEST_EXPONENT = 300


def state_blocks(like: Any, rows: int, width: int) -> list[slice]:
    """Slices of rows that take little memory, as states `like` these and as `width` numbers each."""
    return row_blocks(rows, max(width, like.nbytes // (16 * len(like))))


@dataclass
class Expansion:
    """A trained SVM as a weighted sum of kernel entries with the angles of its support vectors."""

    kernel: Any
    anchors: np.ndarray
    solution: Solution

    @cached_property
    def _states(self) -> Any:
        return self.kernel.states(self.anchors)

    @cached_property
    def observables(self) -> np.ndarray | None:
        """Exact fidelities sum to the expectation of one observable, Σ w |a⟩⟨a|, which may be the smaller."""
        states, weights = self._states, self.solution.weights
        vectors = isinstance(self.kernel, FidelityKernel) and isinstance(states, np.ndarray)
        if not vectors or self.kernel.shots or states.shape[1] * weights.shape[1] >= len(states):
            return None
        return np.stack([(states.conj().T * column) @ states for column in weights.T])

    def outputs(self, angles: np.ndarray) -> np.ndarray:
        # Overstating a row's size gives small blocks, whose products with the observables stay in the cache.
        width = len(self.anchors) if self.observables is None else 32 * self.observables[:, 0].size
        blocks = state_blocks(self._states, len(angles), width) if len(angles) > FEW_ROWS else [slice(None)]
        if len(blocks) == 1:
            return self._sums(angles) + self.solution.intercept
        sums = [self._sums(angles[rows]) for rows in progress(blocks, "Predicting")]
        return np.vstack(sums) + self.solution.intercept

    def on_thermometer(self, columns: np.ndarray, turns: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """`outputs` for the exact Z map on a thermometer code, at the cost of its columns, not its qubits.

        A qubit that turns in just one of two rows multiplies their fidelity by cos². So the fidelity is
        exp(−Σ |a − b|), where a and b add up −log cos² over the turned qubits of a column. As
        |a − b| = a + b − 2 min(a, b), it is also a product of minima, with no exponential for each pair.
        """
        lengths = -np.log(np.cos(self.kernel.bandwidth * turns.astype(float)) ** 2)
        if not 0 < lengths.sum() < LARGEST_EXPONENT:
            return self.outputs
        places = np.unique(columns, return_inverse=True)[1]
        padded_columns = places.max() // 4 * 4 + 4  # the compiled loop takes four at a time
        add_up = np.eye(padded_columns)[places] * lengths[:, None]
        padding = [(0, -len(self.anchors) % LANES), (0, 0)]
        anchors = np.pad((self.anchors > 0) @ add_up, padding)
        weights = np.pad(self.solution.weights, padding) * np.exp(-anchors.sum(axis=1, keepdims=True))
        lanes = [part.reshape(-1, LANES, part.shape[1]).mT.copy() for part in (np.exp(2 * anchors), weights)]

        def outputs(angles: np.ndarray) -> np.ndarray:
            rows = (angles > 0).astype(float) @ add_up
            sums = _sum_products_of_minima(np.exp(2 * rows), *lanes)
            return sums * np.exp(-rows.sum(axis=1, keepdims=True)) + self.solution.intercept

        return outputs

    def _sums(self, angles: np.ndarray) -> np.ndarray:
        states = self.kernel.states(angles)
        if self.observables is None:
            return self.kernel.from_states(states, self._states) @ self.solution.weights
        if len(states) < FEW_ROWS:  # a matrix product would wake BLAS threads, which can take milliseconds
            images = np.vecdot(self.observables[:, None], states[:, None])
        else:
            images = states @ self.observables
        return np.vecdot(images.view(float), states.view(float)).T


@compiled(fastmath=True)
def _sum_products_of_minima(rows: np.ndarray, anchors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`anchors` is blocks × columns × lanes, in fours of columns, and `weights` blocks × outputs × lanes."""
    sums, products = np.zeros((len(rows), weights.shape[1])), np.empty(LANES)
    for block in range(len(anchors)):
        for i in range(len(rows)):
            products[:] = 1.0
            for k in range(0, rows.shape[1], 4):
                a, b, c, d = rows[i, k], rows[i, k + 1], rows[i, k + 2], rows[i, k + 3]
                for j in range(LANES):
                    first = min(a, anchors[block, k, j]) * min(b, anchors[block, k + 1, j])
                    products[j] *= first * min(c, anchors[block, k + 2, j]) * min(d, anchors[block, k + 3, j])
            for output in range(weights.shape[1]):
                total = 0.0
                for j in range(LANES):
                    total += products[j] * weights[block, output, j]
                sums[i, output] += total
    return sums
