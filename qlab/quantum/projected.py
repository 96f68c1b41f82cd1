"""The projected quantum kernel of Huang et al., "Power of data in quantum machine learning" (2021)."""

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from sklearn.metrics.pairwise import rbf_kernel

from qlab._base.checks import require_memory
from qlab.quantum.gram import row_blocks
from qlab.quantum.kernel import FidelityKernel
from qlab.quantum.states import check_angles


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


class ProjectedKernel:
    """k(x, y) = exp(−γ Σ ‖ρ(x) − ρ(y)‖²), summed over each qubit's own density matrix ρ.

    A fidelity compares whole states, and shrinks towards 0 as qubits are added. This looks at one qubit at a
    time, so a device would need three circuits a row, not one a pair. It can be the kernel of `SVC`.
    """

    def __init__(self, circuit: QuantumCircuit, *, bandwidth: float = 1.0, gamma: float = 1.0) -> None:
        if not 0 < gamma < np.inf:
            raise ValueError(f"gamma must be a positive number; got {gamma!r}.")
        self._simulator, self.gamma = FidelityKernel(circuit, bandwidth=bandwidth), gamma

    def features(self, X: ArrayLike) -> np.ndarray:
        """Three numbers a qubit, whose squared distances are the sum in the exponent."""
        angles = check_angles(X, self._simulator.num_features)
        qubits = self._simulator.feature_map.num_qubits
        features = np.empty((len(angles), 3 * qubits))
        for rows in row_blocks(len(angles), 2 * 2**qubits):
            features[rows] = bloch_vectors(self._simulator.states(angles[rows])).reshape(-1, 3 * qubits)
        return features / np.sqrt(2)  # ‖ρ − σ‖² is half the squared distance of the Bloch vectors

    def evaluate(self, X: ArrayLike, Y: ArrayLike | None = None) -> np.ndarray:
        left = self.features(X)
        right = left if Y is None else self.features(Y)
        require_memory(8 * len(left) * len(right), f"A {len(left):,} × {len(right):,} kernel matrix")
        return rbf_kernel(left, right, self.gamma)

    __call__ = evaluate
