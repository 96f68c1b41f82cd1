"""Simulate a circuit as a chain, for a block of rows at once.

A gate is a chain of operators, which multiplies the bonds that it crosses by its own. Where that wastes
little, nothing else is done. Otherwise each gate is followed by singular value decompositions, in Hastings'
form (2009), which touches only the qubits under the gate: so time stays linear in the width.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from qlab._base.compiled import compiled
from qlab._base.workers import check_stop
from qlab.quantum.chains import WIDEST_IN_LANES, Chain, chain_multiplications, overlaps
from qlab.quantum.gates import Gate

MAX_BOND = 128  # a fidelity then takes about a millisecond for each qubit
MAX_CROSSINGS = 48  # doublings of one bond; past this, a circuit is not even tried without a cap
TRIAL_QUBITS = 20
ROUNDING = 1e-14


class TooEntangled(MemoryError):
    pass


class ChainCircuit:
    """`gates` on `qubits`, which are listed in the order of the chain."""

    def __init__(self, gates: Sequence[Gate], qubits: Sequence[int], max_bond: int | None) -> None:
        site = {qubit: position for position, qubit in enumerate(qubits)}
        self.qubits, self.max_bond = np.array(qubits), max_bond
        self.gates = [gate._replace(qubits=tuple([site[qubit] for qubit in gate.qubits])) for gate in gates]
        self.crossings = np.zeros(len(qubits) + 1)
        for gate in self.gates:
            for (first, last), rank in zip(pairwise(sorted(gate.qubits)), _ranks(gate), strict=True):
                self.crossings[first + 1 : last + 1] += np.log2(rank)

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
        """The bonds of every row, or None if the chain is compressed and they depend on the row."""
        bonds = np.exp2(self.crossings.clip(max=30)).round().astype(int)
        if bonds.max() > min(WIDEST_IN_LANES, self.max_bond or np.inf):
            return None
        lean = bonds.max() <= 4 or chain_multiplications(bonds) < 4 * chain_multiplications(
            self.generic_bonds
        )
        return bonds if lean else None

    @cached_property
    def _busiest_part(self) -> "ChainCircuit | None":
        """The gates round the bond that most cross, which show in a moment if the whole is too entangled."""
        if self.max_bond or len(self.qubits) < 2 * TRIAL_QUBITS or self.largest_bonds.max() <= MAX_BOND:
            return None
        first = int(np.convolve(self.crossings[1:], np.ones(TRIAL_QUBITS), "valid").argmax())
        part = range(first, first + TRIAL_QUBITS)
        return ChainCircuit([gate for gate in self.gates if all(q in part for q in gate.qubits)], part, None)

    def empty(self, rows: int) -> Chain:
        bonds = np.ones(len(self.crossings), int) if self.fixed_bonds is None else self.fixed_bonds
        return Chain.zeros(self.qubits, bonds, rows)

    def simulate(self, angles: np.ndarray) -> Chain:
        return self._simulate(angles, compress=self.fixed_bonds is None)

    def _simulate(self, angles: np.ndarray, compress: bool) -> Chain:
        if not self.max_bond and self.crossings.max() > MAX_CROSSINGS:
            raise TooEntangled
        if self._busiest_part:
            self._busiest_part._simulate(angles[:1], compress=True)
        rows, sites = len(angles), len(self.qubits)
        tensors = [np.tile(np.array([[[1], [0]]], complex), (rows, 1, 1, 1))] * sites
        schmidt, lost = [np.ones((rows, 1))] * sites, np.zeros((sites, rows))
        for gate in self.gates:
            check_stop()
            operators, span = _operators(gate, angles), range(min(gate.qubits), max(gate.qubits) + 1)
            bond = 1
            for site in span:
                operator = operators.pop(0) if site in gate.qubits else _passing(bond)
                tensors[site], bond = _apply(operator, tensors[site]), operator.shape[4]
            if compress and len(span) > 1:
                self._compress(tensors, schmidt, span, lost)
        if lost.any():
            tensors[0] = tensors[0] / np.sqrt(overlaps(tensors, tensors).real)[:, None, None, None]
        bonds = np.array([1, *[tensor.shape[3] for tensor in tensors]])
        numbers = np.concatenate([tensor.reshape(rows, -1) for tensor in tensors], axis=1)
        # Cuts at one bond can push the state the same way, and those at different bonds hardly do.
        return Chain(self.qubits, bonds, numbers, np.linalg.norm(lost, axis=0).clip(max=1))

    def _compress(
        self, tensors: list[np.ndarray], schmidt: list[np.ndarray], span: range, lost: np.ndarray
    ) -> None:
        """Shrink the bonds in `span`. Tensors are right isometries; `schmidt` weights their left bonds."""
        rows, first = lost.shape[1], span[0]
        lefts = [schmidt[first][:, :, None] * np.eye(tensors[first].shape[1])]
        for tensor in tensors[first : span[-1]]:
            check_stop()
            weighted = lefts[-1] @ tensor.reshape(rows, tensor.shape[1], -1)
            lefts.append(np.linalg.qr(weighted.reshape(rows, -1, tensor.shape[3]), mode="r"))
        for site in span[:0:-1]:
            check_stop()
            matrix, before = tensors[site].reshape(rows, tensors[site].shape[1], -1), tensors[site - 1]
            _, values, basis = np.linalg.svd(lefts.pop() @ matrix, full_matrices=False)
            bond = max(1, np.count_nonzero(values.max(axis=0) > ROUNDING))
            if bond > (self.max_bond or MAX_BOND):
                if not self.max_bond:
                    raise TooEntangled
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
    return (
        list(_split_fixed(gate.detail, order))
        if gate.kind == "matrix"
        else _split(gate.matrices(angles), order)
    )


_PARITY = np.fromfunction(
    lambda _, left, out, in_, right: (out == in_) & (right == (left + in_) % 2), (1, 2, 2, 2, 2)
).astype(complex)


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
        bond = np.count_nonzero(values.max(axis=0) > ROUNDING)
        operators.append(own[:, :, :bond].reshape(rows, -1, 2, 2, bond))
        rest = values[:, :bond, None] * rest[:, :bond]
    return [np.ascontiguousarray(operator) for operator in (*operators, rest.reshape(rows, bond, 2, 2, 1))]


@compiled(fastmath=True)
def _apply(operators: np.ndarray, tensors: np.ndarray) -> np.ndarray:
    rows, left, _, right = tensors.shape
    result = np.zeros((rows, operators.shape[1] * left, 2, operators.shape[4] * right), np.complex128)
    for row in range(rows):
        for own_left, out, in_, own_right in np.ndindex(operators.shape[1:]):
            factor = operators[row % len(operators), own_left, out, in_, own_right]
            for i in range(left if factor != 0 else 0):
                for j in range(right):
                    result[row, own_left * left + i, out, own_right * right + j] += (
                        factor * tensors[row, i, in_, j]
                    )
    return result
