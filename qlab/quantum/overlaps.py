"""The inner loops of a kernel matrix: fidelities between two blocks of states.

Numba's own vectorising stores every partial sum back to memory. So these loops use explicit SIMD: `LANES`
numbers are one value, which stays in vector registers. With `load`, `store`, `broadcast`, +, − and ×, a loop
reads like one on plain numbers, and computes `LANES` kernel entries at once, at least twice as quickly.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from qlab._base.compiled import compiled
from qlab._base.workers import check_stop

DEPTH = 256  # amplitudes in one BLAS product, which bounds the copies
SHORT = 32  # amplitudes; up to this, storing BLAS's overlaps costs as much as computing them
CACHED = 128  # runs of lanes that stay in a core's first cache
LANES = 32
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_intrinsic: Any = intrinsic  # its own types would count the `typing` argument, which callers leave out


class _LanesType(types.Type):
    pass


_LANES = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


@compiled()
def empty_lanes(count: int) -> np.ndarray:
    """A `count` × `LANES` array that starts on a cache line, which makes it twice as quick to load."""
    spare = np.empty(count * LANES + 8)
    start = -np.int64(spare.ctypes.data) % 64 // 8
    return spare[start : start + count * LANES].reshape(count, LANES)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    offset = builder.mul(arguments[1], arguments[1].type(LANES))
    return builder.bitcast(builder.gep(array.data, [offset]), _VECTOR.as_pointer())


@_intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """The `index`-th run of `LANES` numbers in a contiguous array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=8)

    return _LANES(array, types.intp), generate


@_intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=8)

    return types.void(array, types.intp, _LANES), generate


@_intrinsic
def broadcast(typing: Any, number: Any) -> Any:
    """The same number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _LANES(types.float64), generate


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @_intrinsic
    def compute(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=["contract"])

        return _LANES(_LANES, _LANES), generate

    overload(operation)(lambda a, b: (lambda a, b: compute(a, b)) if a == b == _LANES else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


def multiply_fidelities(left: np.ndarray, right: np.ndarray, tile: np.ndarray) -> None:
    """Multiply `tile` by each group's fidelities, for states of shape rows × groups × amplitudes."""
    if left.shape[2] == 2:
        _multiply_single_qubits(left, right, tile)
    elif left.shape[2] <= SHORT:
        _multiply_short_vectors(left, right, tile)
    else:
        _multiply_long_vectors(left, right, tile)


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
                    fidelity = broadcast(0.5)
                    for axis in range(3):
                        fidelity = fidelity + broadcast(a[i, q, axis]) * load(b, 3 * q + axis)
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
                    real = imag = broadcast(0.0)
                    for k in range(size):
                        amplitude, place = left[i, np.uint64(first + group), k], 2 * (group * size + k)
                        a_real, a_imag = broadcast(amplitude.real), broadcast(amplitude.imag)
                        b_real, b_imag = load(b, place), load(b, place + 1)
                        real = real + a_real * b_real + a_imag * b_imag
                        imag = imag + a_real * b_imag - a_imag * b_real
                    product = product * (real * real + imag * imag)
                store(tile, i * runs + run, product)


def _multiply_long_vectors(left: np.ndarray, right: np.ndarray, tile: np.ndarray) -> None:
    """By BLAS. Gauss's trick takes three real matrix products for a complex one, which would take four."""
    for group in range(left.shape[1]):
        products = _split(left, group, 0, -1.0) @ _split(right, group, 0, 1.0).mT
        for start in range(DEPTH, left.shape[2], DEPTH):
            check_stop()
            products += _split(left, group, start, -1.0) @ _split(right, group, start, 1.0).mT
        _multiply_square_moduli(products, tile)
        check_stop()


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


@compiled()
def mps_fidelities(
    left: np.ndarray, left_bonds: np.ndarray, right: np.ndarray, right_bonds: np.ndarray
) -> np.ndarray:
    """Contract each left MPS with up to `LANES` right ones at once, without the terms that are zero.

    Diagonal gates leave many: in the linear ZZ map, three quarters of the work.
    """
    area = left_bonds.max() * right_bonds.max()
    environments, half = empty_lanes(2 * area * len(left)), empty_lanes(4 * area)
    ket = empty_lanes(4 * right_bonds.max() ** 2)
    for row in range(len(left)):
        store(environments, 2 * area * row, broadcast(1.0))
        store(environments, 2 * area * row + 1, broadcast(0.0))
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
                real = imag = broadcast(0.0)
                for term in range(half_sums[k, 1], half_sums[k, 2]):
                    i, j = half_terms[np.uint64(term), 0], half_terms[np.uint64(term), 1]
                    e_real, e_imag = load(environments, own + 2 * i), load(environments, own + 2 * i + 1)
                    bra = left[row, np.uint64(bra_start + j)]
                    real = real + broadcast(bra.real) * e_real + broadcast(bra.imag) * e_imag
                    imag = imag + broadcast(bra.real) * e_imag - broadcast(bra.imag) * e_real
                store(half, 2 * half_sums[k, 0], real)
                store(half, 2 * half_sums[k, 0] + 1, imag)
            for k in range(len(sums)):
                real = imag = broadcast(0.0)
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
