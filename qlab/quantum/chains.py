"""Matrix product states, or chains: one tensor a qubit, of shape rows × left bond × 2 × right bond."""

import threading
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numba
import numpy as np

from qlab._base.checks import require_memory
from qlab._base.compiled import compiled
from qlab._base.workers import check_stop
from qlab.quantum.lanes import LANES, empty_lanes, load, spread, store

WIDEST_IN_LANES = 16  # a wider bond is quicker by BLAS
MULTIPLICATIONS_A_CALL = 2**26  # in each lane; a compiled loop cannot be stopped
_widening = threading.Lock()


def chain_size(bonds: np.ndarray) -> int:
    """The complex numbers in a row's chain."""
    return int(2 * bonds[:-1] @ bonds[1:])


def chain_multiplications(bonds: np.ndarray) -> float:
    """The real multiplications that a fidelity takes, at most."""
    return float(8.0 * bonds[:-1] * bonds[1:] @ (bonds[:-1] + bonds[1:]))


@dataclass
class Chain:
    """`numbers` holds a row's tensors one after another. `errors` is how far a cap moved each row's state."""

    qubits: np.ndarray
    bonds: np.ndarray
    numbers: np.ndarray
    errors: np.ndarray

    @classmethod
    def zeros(cls, qubits: np.ndarray, bonds: np.ndarray, rows: int) -> Self:
        require_memory(
            16 * rows * chain_size(bonds),
            f"Chains of bond {bonds.max()} for {rows:,} rows on {len(qubits):,} qubits",
            "Use fewer rows or a shallower circuit, or cap the bond with max_bond.",
        )
        return cls(qubits, bonds, np.zeros((rows, chain_size(bonds)), complex), np.zeros(rows))

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> "Chain":
        return Chain(self.qubits, self.bonds, self.numbers[rows], self.errors[rows])

    def __setitem__(self, rows: slice, block: Self) -> None:
        """Rows are padded with zeros to the widest bonds that any has."""
        with _widening:
            if (block.bonds > self.bonds).any():
                wider = self.zeros(self.qubits, np.maximum(self.bonds, block.bonds), len(self))
                wider._copy(slice(None), self)
                vars(self).update(vars(wider))
            self._copy(rows, block)

    def _copy(self, rows: slice, block: Self) -> None:
        self.errors[rows] = block.errors
        for mine, theirs in zip(self.tensors(), block.tensors(), strict=True):
            mine[rows, : theirs.shape[1], :, : theirs.shape[3]] = theirs

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes

    @property
    def multiplications(self) -> float:
        return chain_multiplications(self.bonds)

    def tensors(self) -> list[np.ndarray]:
        ends = np.cumsum(2 * self.bonds[:-1] * self.bonds[1:]).tolist()
        return [
            self.numbers[:, end - 2 * left * right : end].reshape(len(self), left, 2, right)
            for end, (left, right) in zip(ends, pairwise(self.bonds.tolist()), strict=True)
        ]

    def vectors(self) -> list[np.ndarray]:
        vector = np.ones((len(self), 1, 1))
        for tensor in self.tensors():
            joined = np.einsum("ril,rlsb->rsib", vector, tensor)
            vector = joined.reshape(len(self), 2 * vector.shape[1], tensor.shape[3])
        return [vector[:, :, 0]]

    def densities(self) -> np.ndarray:
        """The first column of each qubit's density matrix: rows × qubits × 2."""
        tensors, left = self.tensors(), np.ones((len(self), 1, 1))
        rights, columns = [left], np.empty((len(self), len(tensors), 2), complex)
        for tensor in tensors[:0:-1]:
            mirrored = np.ascontiguousarray(tensor.swapaxes(1, 3))
            rights.append(transfer(rights[-1], mirrored, mirrored))
        for site, tensor in enumerate(tensors):
            around = left @ tensor[:, :, 0].conj() @ rights.pop().mT
            columns[:, site] = np.einsum("rlsb,rlb->rs", tensor, around)
            left = transfer(left, tensor, tensor)
        return columns

    def multiply_fidelities(self, other: Self, tile: np.ndarray) -> None:
        """Multiply `tile` by the fidelities between these rows and the other's. Its width is whole lanes."""
        if max(self.bonds.max(), other.bonds.max()) > WIDEST_IN_LANES:
            kets = other.tensors()
            for row in range(len(self)):
                tile[row, : len(other)] *= np.abs(overlaps(self[row : row + 1].tensors(), kets)) ** 2
            return
        height = int(np.clip(MULTIPLICATIONS_A_CALL // self.multiplications, 8, 128))
        for row in range(0, len(self), height):
            for column in range(0, len(other), LANES):
                check_stop()
                left = np.ascontiguousarray(self.numbers[row : row + height])
                right = np.ascontiguousarray(other.numbers[column : column + LANES])
                fidelities = _fidelities(left, self.bonds, right, other.bonds)
                tile[row : row + height, column : column + LANES] *= fidelities


def overlaps(bras: list[np.ndarray], kets: list[np.ndarray]) -> np.ndarray:
    """⟨bra|ket⟩, row by row or for one bra with each ket."""
    environment = np.ones((len(kets[0]), 1, 1))
    for bra, ket in zip(bras, kets, strict=True):
        environment = transfer(environment, bra, ket)
    return environment[:, 0, 0]


def transfer(environment: np.ndarray, bra: np.ndarray, ket: np.ndarray) -> np.ndarray:
    """Carry the overlap of two chains so far (rows × ket's bond × bra's bond) past one more qubit."""
    check_stop()
    half = environment @ bra.conj().reshape(len(bra), bra.shape[1], -1)
    return ket.reshape(len(ket), -1, ket.shape[3]).mT @ half.reshape(len(ket), -1, bra.shape[3])


@compiled()
def _fidelities(left: np.ndarray, left_bonds: np.ndarray, right: np.ndarray, right_bonds: np.ndarray) -> Any:
    """`transfer` for each left row with up to `LANES` right rows at once, without the terms that are zero.

    Diagonal gates leave many: in the linear ZZ map, three quarters of the work.
    """
    area = left_bonds.max() * right_bonds.max()
    environments, half = empty_lanes(2 * area * len(left)), empty_lanes(4 * area)
    ket = empty_lanes(4 * right_bonds.max() ** 2)
    for row in range(len(left)):
        store(environments, 2 * area * row, spread(1.0))
        store(environments, 2 * area * row + 1, spread(0.0))
    live, bra_start, ket_start = np.ones((1, 1), np.bool_), 0, 0
    for site in range(len(left_bonds) - 1):
        bra_live = _nonzero(left, bra_start, left_bonds[site], 2 * left_bonds[site + 1])
        ket_live = _nonzero(right, ket_start, 2 * right_bonds[site], right_bonds[site + 1])
        for lane in range(LANES):
            numbers = right[min(lane, len(right) - 1), ket_start:]
            for k in range(ket_live.size):
                ket[2 * k, lane], ket[2 * k + 1, lane] = numbers[k].real, numbers[k].imag
        half_sums, half_terms, half_live = _sparse_product(live, bra_live)
        sums, terms, live = _sparse_product(half_live.reshape(len(ket_live), -1), ket_live)
        for row in range(len(left)):
            own = 2 * area * row
            for k in range(len(half_sums)):
                real = imag = spread(0.0)
                for term in range(half_sums[k, 1], half_sums[k, 2]):
                    i, j = half_terms[np.uint64(term), 0], half_terms[np.uint64(term), 1]
                    e_real, e_imag = load(environments, own + 2 * i), load(environments, own + 2 * i + 1)
                    bra = left[row, np.uint64(bra_start + j)]
                    real = real + spread(bra.real) * e_real + spread(bra.imag) * e_imag
                    imag = imag + spread(bra.real) * e_imag - spread(bra.imag) * e_real
                store(half, 2 * half_sums[k, 0], real)
                store(half, 2 * half_sums[k, 0] + 1, imag)
            for k in range(len(sums)):
                real = imag = spread(0.0)
                for term in range(sums[k, 1], sums[k, 2]):
                    i, j = terms[np.uint64(term), 0], terms[np.uint64(term), 1]
                    h_real, h_imag = load(half, 2 * i), load(half, 2 * i + 1)
                    k_real, k_imag = load(ket, 2 * j), load(ket, 2 * j + 1)
                    real = real + h_real * k_real - h_imag * k_imag
                    imag = imag + h_real * k_imag + h_imag * k_real
                store(environments, own + 2 * sums[k, 0], real)
                store(environments, own + 2 * sums[k, 0] + 1, imag)
        bra_start, ket_start = bra_start + bra_live.size, ket_start + ket_live.size
    fidelities = np.zeros((len(left), LANES))
    for row in range(len(left) if live[0, 0] else 0):
        real, imag = load(environments, 2 * area * row), load(environments, 2 * area * row + 1)
        store(fidelities, row, real * real + imag * imag)
    return fidelities


@numba.njit
def _nonzero(numbers: np.ndarray, start: int, height: int, width: int) -> np.ndarray:
    """Which entries of a tensor, seen as a matrix, are not zero in some row."""
    live = np.zeros(height * width, np.bool_)
    for row in range(len(numbers)):
        for k in range(len(live)):
            number = numbers[row, np.uint64(start + k)]
            live[k] |= (number.real != 0) | (number.imag != 0)
    return live.reshape(height, width)


@numba.njit
def _sparse_product(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The work in firstᵀ × second, given which entries are not zero, by flat index.

    A sum is (its entry, its first term, the end of its terms), and a term is an entry of each matrix.
    """
    height, width = first.shape[1], second.shape[1]
    sums, terms = np.empty((height * width, 3), np.int32), np.empty((first.size * width, 2), np.int32)
    live, sum_count, term_count = np.zeros((height, width), np.bool_), 0, 0
    for i in range(height):
        for j in range(width):
            start = term_count
            for k in range(len(first)):
                terms[term_count, 0], terms[term_count, 1] = k * height + i, k * width + j
                term_count += first[k, i] & second[k, j]
            live[i, j] = term_count > start
            sums[sum_count, 0], sums[sum_count, 1], sums[sum_count, 2] = i * width + j, start, term_count
            sum_count += live[i, j]
    return sums[:sum_count], terms, live
