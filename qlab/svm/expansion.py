"""Score new rows with a trained SVM, in blocks that keep memory flat."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from qlab._base.progress import progress
from qlab._base.workers import blocks
from qlab.quantum.kernel import FidelityKernel
from qlab.svm.saving import storable
from qlab.svm.solvers import Solution

BLOCK_ENTRIES = 2**23
FEW_ROWS = 8


@storable
@dataclass
class Expansion:
    """Scores new rows: a weighted sum of their kernel entries with `anchors`, the support vectors' angles."""

    kernel: Any
    anchors: np.ndarray
    solution: Solution

    @cached_property
    def _states(self) -> Any:
        return self.kernel.states(self.anchors)

    @cached_property
    def observables(self) -> np.ndarray | None:
        """For each output, Σ w |a⟩⟨a| over the anchors, whose expectation is the weighted sum of fidelities.

        None if the kernel is of another kind, or if comparing with each anchor is cheaper.
        """
        states, weights = self._states, self.solution.weights
        vectors = isinstance(self.kernel, FidelityKernel) and isinstance(states, np.ndarray)
        if not vectors or self.kernel.shots or states.shape[1] * weights.shape[1] >= len(states):
            return None
        return np.stack([(states.conj().T * column) @ states for column in weights.T])

    def outputs(self, angles: np.ndarray) -> np.ndarray:
        # The factor 32 keeps blocks small enough for their products with the observables to stay in cache.
        width = len(self.anchors) if self.observables is None else 32 * self.observables[:, 0].size
        if len(angles) <= FEW_ROWS or len(parts := state_blocks(self._states, len(angles), width)) == 1:
            return self._outputs(angles)
        return np.vstack([self._outputs(angles[rows]) for rows in progress(parts, "Predicting")])

    def _outputs(self, angles: np.ndarray) -> np.ndarray:
        states = self.kernel.states(angles)
        if self.observables is None:
            return self.solution.outputs(self.kernel.from_states(states, self._states))
        if len(states) < FEW_ROWS:  # a matrix product would wake BLAS threads, which can take milliseconds
            images = np.vecdot(self.observables[:, None], states[:, None])
        else:
            images = states @ self.observables
        return np.vecdot(images.view(float), states.view(float)).T + self.solution.intercept


def state_blocks(like: Any, rows: int, width: int) -> list[slice]:
    """Slices small enough to hold, for each row, a state like those in `like` or `width` kernel entries."""
    return blocks(rows, BLOCK_ENTRIES // max(width, like.nbytes // (16 * len(like))))
