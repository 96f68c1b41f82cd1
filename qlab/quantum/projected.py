"""The projected quantum kernel of Huang et al., "Power of data in quantum machine learning" (2021)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qlab.quantum.gram import gaussian_matrix, sample_tile
from qlab.quantum.kernel import Kernel
from qlab.quantum.states import States


@dataclass(eq=False, repr=False, kw_only=True)
class ProjectedKernel(Kernel):
    """k(x, y) = exp(−γ Σ ‖ρ(x) − ρ(y)‖²), summed over each qubit's own density matrix ρ.

    A fidelity compares whole states, and shrinks towards 0 as qubits are added. This looks at one qubit at a
    time, so a device would need three circuits a row, not one a pair. `shots` counts those of each of the
    three. Under one `seed`, a row is measured alike wherever it appears, so the matrix needs no repair.
    """

    gamma: float = 1.0

    def features(self, X: ArrayLike) -> np.ndarray:
        """Three numbers a qubit, whose squared distances are the sum in the exponent."""
        return self._measured(self.states(X))

    def from_states(self, A: Any, B: Any = None, *, exact: np.ndarray | None = None) -> np.ndarray:
        if exact is not None and not self.shots:
            return exact
        return gaussian_matrix(self._measured(A), None if B is None else self._measured(B), self.gamma)

    def state_bytes(self, rows: int, trial: bool = True) -> int:
        super().state_bytes(1, trial)  # refuses a circuit that is too entangled
        return 8 * 3 * self.circuit.num_qubits * rows

    def _states(self, rows: np.ndarray) -> np.ndarray:
        """The exact ⟨X⟩, ⟨Y⟩ and ⟨Z⟩ of each qubit, without ever holding all the states."""
        self._simulator.require_memory(self._simulator.state_bytes(8), "Simulating a row", 8)
        vectors = np.empty((len(rows), self.circuit.num_qubits, 3))

        def keep(span: slice, block: States) -> None:
            vectors[span] = block.bloch_vectors()

        self._report_truncation(self._simulator.in_blocks(self._parameter_values(rows), keep))
        return vectors.reshape(len(rows), 3 * self.circuit.num_qubits)

    def _one_state(self, row: ArrayLike) -> np.ndarray:
        return self.features(row)  # measured once, or the entries would not fit into one valid matrix

    def _entry(self, first: np.ndarray, second: np.ndarray) -> float:
        return float(np.exp(-self.gamma * np.sum((first - second) ** 2)))

    def _measured(self, expectations: np.ndarray) -> np.ndarray:
        if self.shots:
            chances = np.clip((1 + expectations) / 2, 0, 1)
            # A row's noise follows from its own values, and not from its place.
            row_ids = np.rint(2**24 * chances @ np.sqrt(np.arange(chances.shape[1]) + 2)).astype(np.int64)
            sample_tile(chances, row_ids, 0, self.shots, self._noise_key())
            expectations = 2 * chances - 1
        return expectations / np.sqrt(2)  # ‖ρ − σ‖² is half the squared distance of the Bloch vectors
