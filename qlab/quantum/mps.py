"""Matrix product states (MPS): one tensor a qubit, of shape rows × left bond × 2 × right bond."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, Self

import numpy as np

from qlab._base.checks import require_memory
from qlab._base.compiled import compiled
from qlab._base.workers import blocks, check_stop
from qlab.quantum.gates import Gate
from qlab.quantum.overlaps import LANES, mps_fidelities

MAX_BOND = 128  # a fidelity then takes about a millisecond for each qubit
# Where gates could double a bond this often, reaching MAX_BOND takes minutes, so we give up at a lower one.
MANY_CROSSINGS, MAX_BOND_OF_MANY_CROSSINGS = 48, 16
TRIAL_QUBITS = 20  # the stretch of a long MPS that is tried first
ROUNDING = 1e-14  # smaller Schmidt values are dropped
# The operator that adds its qubit's bit to a bond of size 2, modulo 2.
_PARITY = np.einsum(
    "lir,oi->loir", [[[1, 0], [0, 1]], [[0, 1], [1, 0]]], np.eye(2, dtype=complex), order="C"
)[None]
WIDEST_IN_LANES = 16  # a wider bond is quicker by BLAS
MULTIPLICATIONS_A_CALL = 2**26  # in each lane; a compiled loop cannot be stopped
_widening = threading.Lock()


def mps_size(bonds: np.ndarray) -> int:
    """The complex numbers in a row's MPS."""
    return int(2 * bonds[:-1] @ bonds[1:])


def mps_multiplications(bonds: np.ndarray) -> float:
    """The real multiplications that a fidelity takes, at most."""
    return float(8.0 * bonds[:-1] * bonds[1:] @ (bonds[:-1] + bonds[1:]))


@dataclass
class MatrixProductStates:
    """`numbers` holds a row's tensors one after another. `error` is how far a cap moved a state, at most."""

    qubits: np.ndarray
    bonds: np.ndarray
    numbers: np.ndarray
    error: float = 0.0

    def __getitem__(self, rows: Any) -> "MatrixProductStates":
        return MatrixProductStates(self.qubits, self.bonds, self.numbers[rows])

    def __setitem__(self, rows: slice, block: Self) -> None:
        """Rows are padded with zeros to the widest bonds that any has."""
        with _widening:
            bonds = np.maximum(self.bonds, block.bonds)
            self.numbers, self.bonds = self._padded(bonds), bonds
            self.numbers[rows] = block._padded(bonds)

    def _padded(self, bonds: np.ndarray) -> np.ndarray:
        if np.array_equal(bonds, self.bonds):
            return self.numbers
        rows, size = len(self.numbers), mps_size(bonds)
        remedy = "Use fewer rows or a shallower circuit, or cap the bond with max_bond."
        require_memory(
            16 * rows * size, f"Matrix product states of bond {bonds.max()} for {rows:,} rows", remedy
        )
        wider = MatrixProductStates(self.qubits, bonds, np.zeros((rows, size), complex))
        for target, tensor in zip(wider.tensors(), self.tensors(), strict=True):
            target[:, : tensor.shape[1], :, : tensor.shape[3]] = tensor
        return wider.numbers

    @property
    def multiplications(self) -> float:
        return mps_multiplications(self.bonds)

    def tensors(self) -> list[np.ndarray]:
        ends = np.cumsum(2 * self.bonds[:-1] * self.bonds[1:]).tolist()
        return [
            self.numbers[:, end - 2 * left * right : end].reshape(-1, left, 2, right)
            for end, (left, right) in zip(ends, pairwise(self.bonds.tolist()), strict=True)
        ]

    def vectors(self) -> list[np.ndarray]:
        vector = np.ones((len(self.numbers), 1, 1))
        for tensor in self.tensors():
            joined = np.einsum("ril,rlsb->rsib", vector, tensor)
            vector = joined.reshape(len(vector), 2 * vector.shape[1], tensor.shape[3])
        return [vector[:, :, 0]]

    def densities(self) -> np.ndarray:
        """The first column of each qubit's density matrix: rows × qubits × 2."""
        tensors, left = self.tensors(), np.ones((len(self.numbers), 1, 1))
        rights, columns = [left], np.empty((len(left), len(tensors), 2), complex)
        for tensor in tensors[:0:-1]:
            mirrored = np.ascontiguousarray(tensor.swapaxes(1, 3))
            rights.append(_transfer(rights[-1], mirrored, mirrored))
        for site, tensor in enumerate(tensors):
            around = left @ tensor[:, :, 0].conj() @ rights.pop().mT
            columns[:, site] = np.einsum("rlsb,rlb->rs", tensor, around)
            left = _transfer(left, tensor, tensor)
        return columns

    def multiply_fidelities(self, other: Self, tile: np.ndarray) -> None:
        """Multiply `tile` by the fidelities between these rows and the other's. Its width is whole lanes."""
        if max(self.bonds.max(), other.bonds.max()) > WIDEST_IN_LANES:
            kets = other.tensors()
            for row in blocks(len(tile), 1):
                tile[row, : len(other.numbers)] *= np.abs(_overlaps(self[row].tensors(), kets)) ** 2
            return
        left, right = np.ascontiguousarray(self.numbers), np.ascontiguousarray(other.numbers)
        for rows in blocks(len(tile), int(np.clip(MULTIPLICATIONS_A_CALL // self.multiplications, 8, 128))):
            for columns in blocks(tile.shape[1], LANES):
                check_stop()
                tile[rows, columns] *= mps_fidelities(left[rows], self.bonds, right[columns], other.bonds)


class TooEntangled(MemoryError):
    """The exact state needs a bond above the limit that this error holds."""


class MPSCircuit:
    """`gates` on `qubits`, which are listed in the order of the MPS.

    A gate is a matrix product operator, which multiplies the bonds that it crosses by its own. Where that
    wastes little, nothing else is done. Otherwise each gate is followed by singular value decompositions, in
    Hastings' form, which touches only the qubits under the gate: so time stays linear in the width.
    """

    def __init__(self, gates: Sequence[Gate], qubits: Sequence[int], max_bond: int | None) -> None:
        site = {qubit: position for position, qubit in enumerate(qubits)}
        self.qubits, self.max_bond = np.array(qubits), max_bond
        self.gates = [gate._replace(qubits=tuple([site[qubit] for qubit in gate.qubits])) for gate in gates]
        self.crossings = np.zeros(len(qubits) + 1)  # how often the gates double each bond
        for gate in self.gates:
            for (first, last), rank in zip(pairwise(sorted(gate.qubits)), _ranks(gate), strict=True):
                self.crossings[first + 1 : last + 1] += np.log2(rank)
        crowded = self.crossings.max() > MANY_CROSSINGS
        self.bond_limit = max_bond or (MAX_BOND_OF_MANY_CROSSINGS if crowded else MAX_BOND)

    @property
    def largest_bonds(self) -> np.ndarray:
        """What the bonds cannot pass, for any angles."""
        cuts = np.arange(len(self.crossings))
        doublings = np.minimum(self.crossings, np.minimum(cuts, cuts[::-1]))
        return np.minimum(np.exp2(doublings.clip(max=100)).round(), self.max_bond or np.inf)

    @cached_property
    def generic_bonds(self) -> np.ndarray:
        """The bonds at random angles, which show what the gates really need."""
        columns = 1 + max((column for gate in self.gates for column in gate.columns), default=0)
        try:
            return self._simulate(np.random.default_rng(0).uniform(1, 2, (1, columns)), compress=True).bonds
        except TooEntangled:
            return self.largest_bonds

    @cached_property
    def fixed_bonds(self) -> np.ndarray | None:
        """The bonds of every row, or None if the MPS is compressed and they depend on the row."""
        bonds = np.exp2(self.crossings.clip(max=30)).round().astype(int)
        if bonds.max() > min(WIDEST_IN_LANES, self.max_bond or np.inf):
            return None
        if bonds.max() > 4 and mps_multiplications(bonds) >= 4 * mps_multiplications(self.generic_bonds):
            return None  # compressing saves more than it costs
        return bonds

    @cached_property
    def _busiest_part(self) -> "MPSCircuit | None":
        """The gates around the most entangled cut, which show at once if the whole is too entangled."""
        if self.max_bond or len(self.qubits) < 2 * TRIAL_QUBITS or self.largest_bonds.max() <= MAX_BOND:
            return None
        first = int(np.convolve(self.crossings[1:], np.ones(TRIAL_QUBITS), "valid").argmax())
        part = range(first, first + TRIAL_QUBITS)
        trial = MPSCircuit([gate for gate in self.gates if all(q in part for q in gate.qubits)], part, None)
        trial.bond_limit = self.bond_limit
        return trial

    def empty(self, rows: int) -> MatrixProductStates:
        bonds = np.ones(len(self.crossings), int) if self.fixed_bonds is None else self.fixed_bonds
        return MatrixProductStates(self.qubits, bonds, np.zeros((rows, mps_size(bonds)), complex))

    def simulate(self, angles: np.ndarray) -> MatrixProductStates:
        return self._simulate(angles, compress=self.fixed_bonds is None)

    def _simulate(self, angles: np.ndarray, compress: bool) -> MatrixProductStates:
        if self._busiest_part:
            self._busiest_part._simulate(angles[:1], compress=True)
        rows, sites = len(angles), len(self.qubits)
        tensors = [np.tile(np.array([[[1], [0]]], complex), (rows, 1, 1, 1))] * sites  # |0⟩ on each
        schmidt = [np.ones((rows, 1))] * sites
        lost = np.zeros((sites, rows))  # the share of the state's length that a cap has cut at each bond
        for gate in self.gates:
            check_stop()
            operators, span = _operators(gate, angles), range(min(gate.qubits), max(gate.qubits) + 1)
            bond = 1
            for site in span:
                operator = operators.pop(0) if site in gate.qubits else _passing(bond)
                tensors[site], bond = _apply(operator, tensors[site]), operator.shape[4]
            if compress and len(span) > 1:
                self._compress(tensors, schmidt, span, lost)
        if lost.any():  # normalise again
            tensors[0] = tensors[0] / np.sqrt(_overlaps(tensors, tensors).real)[:, None, None, None]
        bonds = np.array([1, *[tensor.shape[3] for tensor in tensors]])
        numbers = np.concatenate([tensor.reshape(rows, -1) for tensor in tensors], axis=1)
        # Cuts at one bond can push the state the same way, and those at different bonds hardly do.
        return MatrixProductStates(
            self.qubits, bonds, numbers, min(float(np.linalg.norm(lost, axis=0).max()), 1)
        )

    def _compress(
        self, tensors: list[np.ndarray], schmidt: list[np.ndarray], span: range, lost: np.ndarray
    ) -> None:
        """Shrink the bonds in `span`. Tensors are right isometries; `schmidt` weights their left bonds."""
        rows, first = lost.shape[1], span[0]
        lefts = [schmidt[first][:, :, None] * np.eye(tensors[first].shape[1])]
        for tensor in tensors[first : span[-1]]:  # all that lies left of each site, as a small triangle
            check_stop()
            weighted = lefts[-1] @ tensor.reshape(rows, tensor.shape[1], -1)
            lefts.append(np.linalg.qr(weighted.reshape(rows, -1, tensor.shape[3]), mode="r"))
        for site in span[:0:-1]:
            check_stop()
            matrix, before = tensors[site].reshape(rows, tensors[site].shape[1], -1), tensors[site - 1]
            _, values, basis = np.linalg.svd(lefts.pop() @ matrix, full_matrices=False)
            bond = max(1, int(np.sum(values.max(axis=0) > ROUNDING)))
            if bond > self.bond_limit:
                if not self.max_bond:
                    raise TooEntangled(self.bond_limit)
                bond = self.max_bond
                lost[site] += np.linalg.norm(values[:, bond:], axis=1) / np.linalg.norm(values, axis=1)
            schmidt[site] = values[:, :bond] / np.linalg.norm(values[:, :bond], axis=1, keepdims=True)
            tensors[site] = np.ascontiguousarray(basis[:, :bond]).reshape(rows, bond, 2, -1)
            carried = before.reshape(rows, -1, before.shape[3]) @ (matrix @ basis[:, :bond].conj().mT)
            tensors[site - 1] = carried.reshape(rows, -1, 2, bond)


def _ranks(gate: Gate) -> list[int]:
    """The bonds of the gate's operators, at most."""
    count = len(gate.qubits)
    if gate.kind == "matrix" and count > 1:
        return [operator.shape[4] for operator in _operators(gate, np.empty(0))[:-1]]
    return [2 if gate.kind == "z" else 4 ** min(cut, count - cut) for cut in range(1, count)]


def _operators(gate: Gate, angles: np.ndarray) -> list[np.ndarray]:
    """For each qubit of the gate from left to right: rows (or 1) × left bond × out × in × right bond."""
    if gate.kind == "z":  # the bond carries the parity so far, and the last qubit applies the phase
        turn = np.exp(1j * gate.detail * angles[:, gate.columns[0]])
        last = _PARITY[..., :1] * turn[:, None, None, None, None]
        last += _PARITY[..., 1:] * turn.conj()[:, None, None, None, None]
        first, *others = [*[_PARITY] * (len(gate.qubits) - 1), last]
        return [np.ascontiguousarray(first[:, :1]), *others]
    if len(gate.qubits) == 1:
        return [np.array(gate.matrices(angles)[:, None, :, :, None], order="C")]
    order = tuple(np.argsort(gate.qubits).tolist())
    if gate.kind == "matrix":
        return list(_split_fixed(gate.detail, order))
    return _split(gate.matrices(angles), order)


@lru_cache(maxsize=256)
def _passing(bond: int) -> np.ndarray:
    """The operator on a qubit that a gate only passes over."""
    return np.einsum("lr,oi->loir", np.eye(bond), np.eye(2, dtype=complex), order="C")[None]


@lru_cache(maxsize=256)
def _split_fixed(matrix: bytes, order: tuple[int, ...]) -> list[np.ndarray]:
    return _split(np.frombuffer(matrix, complex).reshape(1, 2 ** len(order), -1), order)


def _split(matrices: np.ndarray, order: tuple[int, ...]) -> list[np.ndarray]:
    """Matrices as operators on single qubits, which are taken in `order`."""
    rows, count, operators, bond = len(matrices), len(order), [], 1
    axes = [axis for qubit in order for axis in (count - qubit, 2 * count - qubit)]
    rest = matrices.reshape(rows, *[2] * 2 * count).transpose(0, *axes)
    for _ in order[:-1]:
        own, values, rest = np.linalg.svd(rest.reshape(rows, 4 * bond, -1), full_matrices=False)
        bond = int(np.sum(values.max(axis=0) > ROUNDING))
        operators.append(own[:, :, :bond].reshape(rows, -1, 2, 2, bond))
        rest = values[:, :bond, None] * rest[:, :bond]
    return [np.ascontiguousarray(operator) for operator in (*operators, rest.reshape(rows, bond, 2, 2, 1))]


@compiled(fastmath=True)
def _apply(operators: np.ndarray, tensors: np.ndarray) -> np.ndarray:
    """One qubit's tensors after its part of a gate, whose bonds multiply their own."""
    rows, left, _, right = tensors.shape
    result = np.zeros((rows, operators.shape[1] * left, 2, operators.shape[4] * right), np.complex128)
    for row in range(rows):
        for own_left, out, in_, own_right in np.ndindex(operators.shape[1:]):
            factor = operators[row % len(operators), own_left, out, in_, own_right]
            if factor == 0:
                continue
            for i in range(left):
                for j in range(right):
                    result[row, own_left * left + i, out, own_right * right + j] += (
                        factor * tensors[row, i, in_, j]
                    )
    return result


def _overlaps(bras: list[np.ndarray], kets: list[np.ndarray]) -> np.ndarray:
    """⟨bra|ket⟩, row by row or for one bra with each ket."""
    environment = np.ones((len(kets[0]), 1, 1))
    for bra, ket in zip(bras, kets, strict=True):
        environment = _transfer(environment, bra, ket)
    return environment[:, 0, 0]


def _transfer(environment: np.ndarray, bra: np.ndarray, ket: np.ndarray) -> np.ndarray:
    """Carry the overlap of two states so far (rows × ket's bond × bra's bond) past one more qubit."""
    check_stop()
    half = environment @ bra.conj().reshape(len(bra), bra.shape[1], -1)
    return ket.reshape(len(ket), -1, ket.shape[3]).mT @ half.reshape(len(ket), -1, bra.shape[3])
