"""The projected quantum kernel of Huang et al., "Power of data in quantum machine learning" (2021)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit

from qlab.quantum.gram import gaussian_matrix, row_blocks
from qlab.quantum.kernel import Kernel
from qlab.quantum.shots import sample_tile
from qlab.quantum.states import simulate


def bloch_vectors(states: np.ndarray) -> np.ndarray:
    """⟨X⟩, ⟨Y⟩ and ⟨Z⟩ of each qubit: rows × qubits × 3.

    >>> bloch_vectors(np.array([[0.6, 0.8j]])).round(2).tolist()
    [[[0.0, 0.96, -0.28]]]
    """
    qubits = states.shape[1].bit_length() - 1
    vectors = np.empty((len(states), qubits, 3))
    for qubit in range(qubits):
        split = states.reshape(len(states), 2 ** (qubits - qubit - 1), 2, 2**qubit)
        zero = split[:, :, 0].conj()
        population, coherence = np.einsum("rhl,rhbl->br", zero, split)
        vectors[:, qubit] = np.column_stack([2 * coherence.real, 2 * coherence.imag, 2 * population.real - 1])
    return vectors


class ProjectedKernel(Kernel):
    """k(x, y) = exp(−γ Σ ‖ρ(x) − ρ(y)‖²), summed over each qubit's own density matrix ρ.

    A fidelity compares whole states, and shrinks towards 0 as qubits are added. This looks at one qubit at a
    time, so a device would need three circuits a row, not one a pair. `shots` counts those of each of the
    three. Under one `seed`, a row is measured alike wherever it appears, so the matrix needs no repair.
    """

    gamma: float

    def __init__(
        self,
        circuit: QuantumCircuit,
        *,
        bandwidth: float = 1.0,
        gamma: float = 1.0,
        shots: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(circuit, bandwidth=bandwidth, gamma=gamma, shots=shots, seed=seed)

    def features(self, X: ArrayLike) -> np.ndarray:
        """Three numbers a qubit, whose squared distances are the sum in the exponent."""
        return self._measured(self.states(X))

    def from_states(self, A: Any, B: Any = None, *, exact: np.ndarray | None = None) -> np.ndarray:
        if exact is not None and not self.shots:
            return exact
        left = self._measured(A)
        return gaussian_matrix(left, None if B is None else self._measured(B), self.gamma)

    def state_bytes(self, rows: int) -> int:
        return 8 * 3 * self.circuit.num_qubits * rows

    def _states(self, rows: np.ndarray) -> np.ndarray:
        """The exact ⟨X⟩, ⟨Y⟩ and ⟨Z⟩ of each qubit."""
        qubits = self.circuit.num_qubits
        vectors = np.empty((len(rows), qubits, 3))
        for block in row_blocks(len(rows), 2 * 2**qubits):
            vectors[block] = bloch_vectors(simulate(self._fused, self.bandwidth * rows[block]))
        return vectors.reshape(len(rows), 3 * qubits)

    def _measured(self, expectations: np.ndarray) -> np.ndarray:
        if self.shots:
            chances = np.clip((1 + expectations) / 2, 0, 1)
            row_ids = np.rint(2**24 * chances @ np.sqrt(np.arange(chances.shape[1]) + 2)).astype(np.int64)
            sample_tile(chances, row_ids, 0, self.shots, self._noise_key())
            expectations = 2 * chances - 1
        return expectations / np.sqrt(2)  # ‖ρ − σ‖² is half the squared distance of the Bloch vectors
