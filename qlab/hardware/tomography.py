"""Estimate a pure state from counts in Pauli bases.

A basis is a row of 0, 1 and 2 for X, Y and Z, and bit q of an outcome is qubit q's. Stored counts depend
on `pauli_bases` and `flipped`, so changing either needs a new format version.
"""

from functools import cache, reduce
from itertools import product

import numpy as np
from scipy.linalg import hadamard
from scipy.sparse import csr_array

from qlab._base.workers import check_stop

MAX_QUBITS = 7
# Qubits 5 and 6 take their basis from the first five's. Any four qubits still see all their 81 bases.
CHECKS = np.array([[1, 1, 1, 1, 1], [0, 1, 1, 2, 2]])
PAULIS = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
EIGENVECTORS = np.array([[[1, 1], [1, -1]], [[1, 1j], [1, -1j]], [[2**0.5, 0], [0, 2**0.5]]]) / 2**0.5
MOST_STEPS, STEP, TOLERANCE = 50, 0.5, 1e-3  # of the likelihood's climb, which mostly takes about six steps
MIN_SHARE, MAX_SHARE = 0.1, 0.98  # with some white noise allowed for, a stray outcome cannot pull far
SHOTS_A_ROW = {4: 8100, 5: 12_150, 6: 19_440, 7: 29_160}  # a wider state has more amplitudes to estimate


@cache
def pauli_bases(qubits: int) -> np.ndarray:
    """All 3ⁿ bases up to five qubits, and above that an orthogonal array of 243."""
    free = np.array(list(product(range(3), repeat=min(qubits, 5))))
    return free if qubits <= 5 else np.hstack([free, free @ CHECKS.T % 3])[:, :qubits]


def flipped(bases: np.ndarray) -> np.ndarray:
    """Where a qubit is read upside down: in half its bases, so that a bias towards 0 or 1 cancels."""
    return (bases.sum(axis=1, keepdims=True) - bases) % 2


def basis_angles(bases: np.ndarray, flips: np.ndarray | int = 0) -> np.ndarray:
    """For each basis, each qubit's a and b such that RZ(a), SX, RZ(b), SX turn its axis to Z."""
    first, second = np.pi * np.array([[0, -0.5, 0], [0.5, 0.5, 1]])[:, bases]
    return np.stack([first, second - np.pi * flips], axis=-1).reshape(len(bases), -1)


def density_matrices(frequencies: np.ndarray) -> np.ndarray:
    """The linear, unbiased estimates from rows × bases × outcomes. They hold all the noise."""
    rows, _, size = frequencies.shape
    qubits = size.bit_length() - 1
    parities = (frequencies @ hadamard(size, np.float32)).reshape(rows, -1)
    tensor = (_averaging(qubits) @ parities.T).reshape(*[4] * qubits, rows)
    for _ in range(qubits):
        tensor = np.tensordot(tensor, PAULIS.astype(np.complex64) / 2, (0, 0))
    order = [0, *range(1, 2 * qubits, 2), *range(2, 2 * qubits + 1, 2)]
    return tensor.transpose(order).reshape(rows, size, size)


def as_real(densities: np.ndarray) -> np.ndarray:
    """Hermitian matrices in half the memory, with Tr(ρσ) as their plain inner product."""
    return densities.real + densities.imag


def pure_states(frequencies: np.ndarray, densities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest pure state of each row, and its share in the linear estimate (1 on an ideal device).

    The climb starts from the top eigenvector, which depolarising noise does not move. Half of the fidelity
    that is missing is put down to flipped bits, and half to white noise: either alone biases close rows.
    """
    rows, bases, size = frequencies.shape
    qubits, outcomes = size.bit_length() - 1, np.arange(size)
    values, vectors = np.linalg.eigh(densities)
    states, fidelity = vectors[..., -1], values[:, -1, None, None].clip(1 / size, 1)
    flip = (1 - fidelity ** (0.5 / qubits)) / 1.5  # flips at a rate e cost a qubit 1.5e of its fidelity
    distances = np.bitwise_count(outcomes[:, None] ^ outcomes)
    confusion = flip**distances * (1 - flip) ** (qubits - distances)
    share = ((np.sqrt(fidelity) * size - 1) / (size - 1)).clip(MIN_SHARE, MAX_SHARE)
    eigenvectors = _eigenvectors(qubits)
    for _ in range(MOST_STEPS):
        check_stop()
        amplitudes = states.conj() @ eigenvectors.T
        ideal = (np.square(amplitudes.real) + np.square(amplitudes.imag)).reshape(frequencies.shape)
        excess = (frequencies / (share * (ideal @ confusion) + (1 - share) / size) - 1) @ confusion
        gradient = (excess.reshape(rows, -1) * amplitudes.conj()) @ eigenvectors
        before, states = states, states + STEP * gradient / (bases * share[:, 0])
        states /= np.linalg.norm(states, axis=1, keepdims=True)
        if np.linalg.norm(states - before, axis=1).max() < TOLERANCE:
            break
    states = states.astype(complex)
    return states / np.linalg.norm(states, axis=1, keepdims=True), (fidelity.ravel() * size - 1) / (size - 1)


def share_by_chance(qubits: int, shots: float) -> float:
    """More than the share that random bits give: 1.5 times the edge of a random matrix's spectrum."""
    variance = np.square(_averaging(qubits).data).sum() * len(pauli_bases(qubits)) / shots
    return float(3 * np.sqrt(variance) / (2**qubits - 1))


@cache
def _averaging(qubits: int) -> csr_array:
    """Takes the parity of each set of qubits in each basis to the mean for each Pauli operator."""
    members = np.arange(2**qubits)[:, None] >> np.arange(qubits) & 1
    operators = (((pauli_bases(qubits) + 1) * 4 ** np.arange(qubits)) @ members.T).ravel()
    weights = (1 / np.bincount(operators)[operators]).astype(np.float32)
    return csr_array((weights, (operators, np.arange(len(operators)))), (4**qubits, len(operators)))


@cache
def _eigenvectors(qubits: int) -> np.ndarray:
    """The state that each outcome of each basis stands for."""
    blocks = [reduce(np.kron, EIGENVECTORS[basis[::-1]]) for basis in pauli_bases(qubits)]
    return np.vstack(blocks, dtype=np.complex64)
