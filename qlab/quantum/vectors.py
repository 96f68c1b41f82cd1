"""State vectors of groups of qubits that do not interact, and their fidelities."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numba
import numpy as np

from qlab._base.compiled import compiled
from qlab._base.workers import check_stop
from qlab.quantum.lanes import LANES, empty_lanes, load, spread, store

SHORT = 32  # amplitudes; up to this, storing BLAS's overlaps costs as much as computing them
DEPTH = 256  # amplitudes in one BLAS product, which bounds the copies
CACHED = 128  # runs of lanes that stay in a core's first cache


@dataclass
class Vectors:
    """For groups of one size: `qubits` is groups × size, and `amplitudes` is rows × groups × 2^size."""

    qubits: np.ndarray
    amplitudes: np.ndarray

    def __len__(self) -> int:
        return len(self.amplitudes)

    def __getitem__(self, rows: Any) -> "Vectors":
        return Vectors(self.qubits, self.amplitudes[rows])

    def __setitem__(self, rows: slice, block: Self) -> None:
        self.amplitudes[rows] = block.amplitudes

    @property
    def nbytes(self) -> int:
        return self.amplitudes.nbytes

    @property
    def multiplications(self) -> int:
        """The real ones that a fidelity takes."""
        return 3 * math.prod(self.amplitudes.shape[1:])

    def vectors(self) -> list[np.ndarray]:
        return list(self.amplitudes.swapaxes(0, 1))

    def densities(self) -> np.ndarray:
        """The first column of each qubit's density matrix: rows × qubits × 2."""
        groups, size = self.qubits.shape
        columns = np.empty((len(self) * groups, size, 2), complex)
        for qubit in range(size):
            split = self.amplitudes.reshape(len(columns), 2 ** (size - qubit - 1), 2, 2**qubit)
            columns[:, qubit] = np.einsum("rhl,rhbl->rb", split[:, :, 0].conj(), split)
        return columns.reshape(len(self), groups * size, 2)

    def multiply_fidelities(self, other: Self, tile: np.ndarray) -> None:
        """Multiply `tile` by the fidelities between these rows and the other's. Its width is whole lanes."""
        left, right = np.ascontiguousarray(self.amplitudes), np.ascontiguousarray(other.amplitudes)
        if left.shape[2] == 2:
            _multiply_single_qubits(left, right, tile)
        elif left.shape[2] <= SHORT:
            _multiply_short_vectors(left, right, tile)
        else:
            for group in range(left.shape[1]):
                _multiply_square_moduli(_products(left, right, group), tile)


@numba.njit(inline="always")
def _bloch_vector(zero: complex, one: complex) -> tuple[float, float, float]:
    coherence = 2 * np.conj(zero) * one
    return coherence.real, coherence.imag, 2 * (zero.real**2 + zero.imag**2) - 1


@compiled(fastmath=True)
def _multiply_single_qubits(left: np.ndarray, right: np.ndarray, tile: np.ndarray) -> None:
    """The fidelity of two qubits is (1 + a·b) / 2 for their Bloch vectors: three multiplications."""
    chunk, runs = CACHED // 3, tile.shape[1] // LANES
    a, b = np.empty((len(left), chunk, 3)), empty_lanes(3 * chunk)
    for first in range(0, left.shape[1], chunk):
        count = min(chunk, left.shape[1] - first)
        for i in range(len(left)):
            for q in range(count):
                x, y, z = _bloch_vector(left[i, first + q, 0], left[i, first + q, 1])
                a[i, q, 0], a[i, q, 1], a[i, q, 2] = x / 2, y / 2, z / 2
        for run in range(runs):
            for lane in range(LANES):
                j = min(run * LANES + lane, len(right) - 1)
                for q in range(count):
                    x, y, z = _bloch_vector(right[j, first + q, 0], right[j, first + q, 1])
                    b[3 * q, lane], b[3 * q + 1, lane], b[3 * q + 2, lane] = x, y, z
            for i in range(len(left)):
                product = load(tile, i * runs + run)
                for q in range(count):
                    fidelity = spread(0.5)
                    for axis in range(3):
                        fidelity = fidelity + spread(a[i, q, axis]) * load(b, 3 * q + axis)
                    product = product * fidelity
                store(tile, i * runs + run, product)


@compiled()
def _multiply_short_vectors(left: np.ndarray, right: np.ndarray, tile: np.ndarray) -> None:
    size, runs = left.shape[2], tile.shape[1] // LANES
    chunk, b = CACHED // (2 * size), empty_lanes(CACHED)
    for first in range(0, left.shape[1], chunk):
        count = min(chunk, left.shape[1] - first)
        for run in range(runs):
            for lane in range(LANES):
                j = min(run * LANES + lane, len(right) - 1)
                for group in range(count):
                    for k in range(size):
                        amplitude, place = right[j, first + group, k], 2 * (group * size + k)
                        b[place, lane], b[place + 1, lane] = amplitude.real, amplitude.imag
            for i in range(len(left)):
                product = load(tile, i * runs + run)
                for group in range(count):
                    real = imag = spread(0.0)
                    for k in range(size):
                        amplitude, place = left[i, np.uint64(first + group), k], 2 * (group * size + k)
                        a_real, a_imag = spread(amplitude.real), spread(amplitude.imag)
                        b_real, b_imag = load(b, place), load(b, place + 1)
                        real = real + a_real * b_real + a_imag * b_imag
                        imag = imag + a_real * b_imag - a_imag * b_real
                    product = product * (real * real + imag * imag)
                store(tile, i * runs + run, product)


def _products(left: np.ndarray, right: np.ndarray, group: int) -> np.ndarray:
    """Three real matrix products, from which Gauss's trick gives the complex one that would take four."""

    def part(start: int) -> np.ndarray:
        check_stop()
        return _split(left, group, start, -1.0) @ _split(right, group, start, 1.0).mT

    products = part(0)
    for start in range(DEPTH, left.shape[2], DEPTH):
        products += part(start)
    return products


@compiled(fastmath=True)
def _split(states: np.ndarray, group: int, start: int, sign: float) -> np.ndarray:
    """For the amplitudes from `start`: the real parts, the imaginary ones, and their sums or differences."""
    parts = np.empty((3, len(states), min(DEPTH, states.shape[2] - start)))
    for i in range(len(states)):
        source, real, imaginary, mixed = states[i, group, start:], parts[0, i], parts[1, i], parts[2, i]
        for k in range(len(real)):
            real[k], imaginary[k] = source[k].real, source[k].imag
            mixed[k] = source[k].real + sign * source[k].imag
    return parts


@compiled(fastmath=True)
def _multiply_square_moduli(products: np.ndarray, tile: np.ndarray) -> None:
    for i in range(products.shape[1]):
        reals, imaginaries, mixed, target = products[0, i], products[1, i], products[2, i], tile[i]
        for j in range(len(reals)):
            real, imaginary = reals[j] + imaginaries[j], mixed[j] - reals[j] + imaginaries[j]
            target[j] *= real * real + imaginary * imaginary
