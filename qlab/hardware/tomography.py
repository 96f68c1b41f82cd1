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
MOST_STEPS, TOLERANCE = 40, 3e-4  # of the gradient ascent, which mostly ends within ten steps
USUAL_STEP, LONGEST_STEP = 0.5, 10
MIN_SHARE, MAX_SHARE = 0.1, 0.98  # with some white noise allowed for, a stray outcome cannot pull far
SHOTS_A_ROW = {4: 8100, 5: 12_150, 6: 19_440, 7: 29_160}  # a wider state has more amplitudes to estimate


@cache
def pauli_bases(qubits: int) -> np.ndarray:
    """All 3ⁿ bases up to five qubits, and above that an orthogonal array of 243."""
    free = np.array(list(product(range(3), repeat=min(qubits, 5))))
    return free if qubits <= 5 else np.hstack([free, free @ CHECKS.T % 3])[:, :qubits]


def usual_shots(qubits: int) -> int:
    """For each basis."""
    return SHOTS_A_ROW[min(max(qubits, 4), MAX_QUBITS)] // len(pauli_bases(qubits))


def flipped(bases: np.ndarray) -> np.ndarray:
    """Where a qubit is read upside down: in half its bases, so that a bias towards 0 or 1 cancels."""
    return (bases.sum(axis=1, keepdims=True) - bases) % 2


def basis_angles(bases: np.ndarray, flips: np.ndarray | int = 0) -> np.ndarray:
    """For each basis, each qubit's a and b such that RZ(a), SX, RZ(b), SX turn its axis to Z."""
    first, second = np.pi * np.array([[0, -0.5, 0], [0.5, 0.5, 1]])[:, bases]
    return np.stack([first, second - np.pi * flips], axis=-1).reshape(len(bases), -1)


def density_matrices(frequencies: np.ndarray) -> np.ndarray:
    """The linear estimates from rows × bases × outcomes. They hold all the noise, and 0 where unseen."""
    rows, _, size = frequencies.shape
    qubits = size.bit_length() - 1
    tensor = _expectations(frequencies).reshape(*[4] * qubits, rows)
    for _ in range(qubits):
        tensor = np.tensordot(tensor, PAULIS.astype(np.complex64) / 2, (0, 0))
    order = [0, *range(1, 2 * qubits, 2), *range(2, 2 * qubits + 1, 2)]
    return tensor.transpose(order).reshape(rows, size, size)


def as_real(densities: np.ndarray) -> np.ndarray:
    """Hermitian matrices in half the memory, with Tr(ρσ) as their plain inner product."""
    return densities.real + densities.imag


def pure_states(frequencies: np.ndarray, densities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest pure state of each row, and its share in the linear estimate (1 on an ideal device).

    Gradient ascent starts from the top eigenvector, which depolarising noise does not move. Half of the
    missing fidelity is put down to flipped bits, and half to white noise: either alone biases close rows.
    """
    rows, bases, size = frequencies.shape
    qubits, outcomes = size.bit_length() - 1, np.arange(size)
    states, eigenvectors = np.linalg.eigh(densities)[1][..., -1], _eigenvectors(qubits)
    pure = _expectations(abs(states.conj() @ eigenvectors.T).reshape(frequencies.shape) ** 2)[1:]
    shares = (pure * _expectations(frequencies)[1:]).sum(axis=0) / np.square(pure).sum(axis=0)

    # The noise that the likelihood allows for.
    fidelity = (1 + (size - 1) * shares.clip(0, 1)[:, None, None]) / size
    flip = (1 - fidelity ** (0.5 / qubits)) / 1.5  # flips at a rate e cost a qubit 1.5e of its fidelity
    distances = np.bitwise_count(outcomes[:, None] ^ outcomes)
    confusion = flip**distances * (1 - flip) ** (qubits - distances)
    share = ((np.sqrt(fidelity) * size - 1) / (size - 1)).clip(MIN_SHARE, MAX_SHARE)

    moved, earlier = np.zeros_like(states), np.zeros_like(states)  # the last step, and its gradient
    for _ in range(MOST_STEPS):
        check_stop()
        amplitudes = states.conj() @ eigenvectors.T
        ideal = (np.square(amplitudes.real) + np.square(amplitudes.imag)).reshape(frequencies.shape)
        excess = (frequencies / (share * (ideal @ confusion) + (1 - share) / size) - 1) @ confusion
        gradient = (excess.reshape(rows, -1) * amplitudes.conj()) @ eigenvectors / (bases * share[:, 0])
        gradient -= np.vecdot(states, gradient)[:, None] * states
        if not (climbing := np.linalg.norm(gradient, axis=1) > TOLERANCE).any():
            break
        # Barzilai and Borwein's step, since what few bases see, such as a GHZ state's phase, moves slowly.
        change = earlier - gradient
        step = np.vecdot(moved, change).real / np.vecdot(change, change).real.clip(1e-20)
        moved, earlier = (climbing * step.clip(USUAL_STEP, LONGEST_STEP))[:, None] * gradient, gradient
        states = (states + moved) / np.linalg.norm(states + moved, axis=1, keepdims=True)
    states = states.astype(complex)
    return states / np.linalg.norm(states, axis=1, keepdims=True), shares


def share_by_chance(qubits: int, shots: float, rows: float) -> float:
    """More than the mean share of so many rows of random bits, by the edge of a random matrix's spectrum."""
    averaging = _averaging(qubits)
    variance = np.square(averaging.data).sum() * len(pauli_bases(qubits)) / shots
    seen = np.count_nonzero(averaging.sum(axis=1)) / 4**qubits
    return float((2 + 1 / np.sqrt(rows)) * np.sqrt(variance) / (2**qubits - 1) / seen)


def _expectations(frequencies: np.ndarray) -> np.ndarray:
    """Pauli operators × rows, the identity first."""
    rows, _, size = frequencies.shape
    return _averaging(size.bit_length() - 1) @ (frequencies @ hadamard(size, np.float32)).reshape(rows, -1).T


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
