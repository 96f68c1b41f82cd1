"""Simulate one circuit for many rows, by the cheapest exact route.

Qubits fall into groups that never interact, and a state is the product of theirs. A group is a state vector,
or part of a matrix product state (a chain) where that is cheaper.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from scipy.linalg import khatri_rao
from scipy.sparse import csgraph, csr_array

from qlab._base.checks import ALWAYS_FITS, available_memory, readable_bytes, require_memory
from qlab._base.workers import blocks, run_in_threads
from qlab.quantum.chains import ChainCircuit, TooEntangled, chain_multiplications, chain_size
from qlab.quantum.gates import Gate, GateList
from qlab.quantum.vectors import VectorCircuit, Vectors

Route = Literal["auto", "vector", "chain"]
ALWAYS_WHOLE = 4  # a circuit of up to this many qubits is not split into groups
ALWAYS_VECTOR = 9  # a group of up to this many qubits is never a chain
EASY_VECTOR = 20  # a wider group is first simulated once as a chain, to see what bonds it really needs
WIDEST_VECTOR = 30
TASK_ROWS, TASK_AMPLITUDES = 2048, 2**17  # the most in one thread's task
TASK_NUMBERS_A_QUBIT, SHORT_CHAIN = 2**12, 128  # the same for a chain, counted as at least 128 qubits long
FEW_AMPLITUDES = 2**14  # not worth cutting into tasks
SECONDS_PER_AMPLITUDE, CHAIN_LAYERS = 1e-8, 20  # in one layer; a chain costs about as much as 20


def check_angles(X: ArrayLike, width: int, name: str = "X") -> np.ndarray:
    """`X` as a matrix of finite floats with one column a circuit parameter. One flat row is accepted."""
    try:
        if np.iscomplexobj(X):
            raise TypeError("they are complex")
        rows = np.atleast_2d(np.asarray(X, dtype=float))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a dense table of real numbers: {error}") from error
    if rows.ndim > 2:
        raise ValueError(f"{name} must have rows and columns, but has {rows.ndim} dimensions.")
    if rows.shape[1] != width:
        raise ValueError(
            f"{name} has {rows.shape[1]} columns, but the circuit has {width} parameters for data."
        )
    if not np.isfinite(rows).all():
        row, column = np.argwhere(~np.isfinite(rows))[0]
        kind = "NaN" if np.isnan(rows[row, column]) else "infinity"
        raise ValueError(f"{name} holds {kind} in row {row}, column {column}. Fill or drop such cells first.")
    return rows


class States(NDArrayOperatorsMixin):
    """Some rows' states, as tensor products. Indexing rows keeps that form; other uses get full vectors."""

    ndim, dtype = 2, np.dtype(complex)
    __array_ufunc__: Any  # left unset, so that NumPy's operators convert through `__array__`

    def __init__(self, factors: Sequence[Any]) -> None:
        self.factors = factors  # `Vectors`, and last at most one `Chain`

    @classmethod
    def of_vectors(cls, vectors: ArrayLike) -> "States":
        amplitudes = np.ascontiguousarray(vectors, dtype=complex)
        qubits = np.arange(amplitudes.shape[1].bit_length() - 1)
        return cls([Vectors(qubits[None], amplitudes[:, None])])

    def __len__(self) -> int:
        return len(self.factors[0].numbers)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, int | np.integer):
            return np.asarray(self[[rows]])[0]
        if isinstance(rows, tuple):
            return np.asarray(self)[rows]
        return States([factor[rows] for factor in self.factors])

    def __setitem__(self, rows: slice, block: "States") -> None:
        for factor, part in zip(self.factors, block.factors, strict=True):
            factor[rows] = part

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        rows, order = len(self), self._qubit_order()
        require_memory(48 * rows * 2 ** len(order), f"{rows:,} full vectors on {len(order):,} qubits")
        product = np.ones((rows, 1))
        for factor in self.factors:
            for vector in factor.vectors():
                product = khatri_rao(vector.T, product.T).T  # each row's Kronecker product
        tensor = product.reshape(rows, *[2] * len(order))
        return np.moveaxis(tensor, -1 - np.arange(len(order)), -1 - order).reshape(self.shape)

    def conj(self) -> np.ndarray:
        return np.conj(self)

    @property
    def T(self) -> np.ndarray:
        return np.asarray(self).T

    @property
    def shape(self) -> tuple[int, int]:
        """That of the full state vectors."""
        return len(self), 2 ** len(self._qubit_order())

    @property
    def nbytes(self) -> int:
        return sum(factor.numbers.nbytes for factor in self.factors)

    def bloch_vectors(self) -> np.ndarray:
        """⟨X⟩, ⟨Y⟩ and ⟨Z⟩ of each qubit: rows × qubits × 3.

        >>> States.of_vectors([[0.6, 0.8j]]).bloch_vectors().round(2).tolist()
        [[[0.0, 0.96, -0.28]]]
        """
        columns = np.hstack([factor.densities() for factor in self.factors])[:, self._qubit_order().argsort()]
        population, coherence = columns[..., 0].real, columns[..., 1]
        return np.dstack([2 * coherence.real, 2 * coherence.imag, 2 * population - 1])

    def _qubit_order(self) -> np.ndarray:
        return np.concatenate([factor.qubits.ravel() for factor in self.factors])


class Simulator:
    """A circuit, split into `vectors` (one for each kind of small group) and at most one `chain`."""

    def __init__(self, circuit: QuantumCircuit, route: Route = "auto", max_bond: int | None = None) -> None:
        listed = GateList(circuit)
        self.qubits, self.angles, self._global_phase = circuit.num_qubits, listed.angles, listed.global_phase
        alike, chained, chain_gates = defaultdict(list), [], []  # `alike` gathers groups with the same gates
        for qubits, gates, shortest in _groups(listed.gates, self.qubits):
            if order := _chain_order(gates, (qubits, shortest), route, max_bond):
                chained += order
                chain_gates += gates
            else:
                pattern, columns = _pattern(gates, qubits)
                alike[pattern, len(qubits)].append((qubits, columns))
        self.vectors = [
            VectorCircuit(pattern, *map(np.array, zip(*groups, strict=True)))
            for (pattern, _), groups in alike.items()
        ]
        self.chain = ChainCircuit(chain_gates, chained, max_bond) if chained else None
        self._parts: list[Any] = [*self.vectors, *([self.chain] if self.chain else [])]
        self._amplitudes = sum(len(part.qubits) * part.amplitudes for part in self.vectors)

    def __str__(self) -> str:
        sizes = Counter(len(group) for part in self.vectors for group in part.qubits)
        parts = [f"{count:,} × a {size}-qubit vector" for size, count in sorted(sizes.items())]
        if self.chain:
            bond = min(self.chain.largest_bonds.max(), self.chain.bond_limit)
            parts.append(f"a {len(self.chain.qubits)}-qubit chain with bonds up to {bond:.0f}")
        return " and ".join(parts)

    def state_bytes(self, rows: int, example: np.ndarray | None = None) -> int:
        """Memory for `rows` states. A compressed chain is measured on the `example` row, or not counted."""
        numbers = self._amplitudes
        if self.chain and self.chain.fixed_bonds is not None:
            numbers += chain_size(self.chain.fixed_bonds)
        elif self.chain and example is not None:
            return rows * self._block(example[None], rows).nbytes
        return 16 * rows * numbers

    def states(self, rows: np.ndarray) -> tuple[States, float]:
        """The state for each row of parameter values, and the error that `in_blocks` gives."""
        self.require_memory(self.state_bytes(len(rows) + 3), f"Simulating {len(rows):,} rows", len(rows))
        if not self.chain and len(rows) * self._amplitudes <= FEW_AMPLITUDES:
            return self._block(rows, len(rows)), 0.0
        states = States([part.empty(len(rows)) for part in self._parts])
        return states, self.in_blocks(rows, states.__setitem__)

    def in_blocks(self, rows: np.ndarray, keep: Callable[[slice, States], None]) -> float:
        """Simulate a block of rows at a time, on all cores, and hand each to `keep`.

        Gives an estimate of the largest trace distance from an exact state: 0 unless a cap cut a bond.
        """
        # Trying the first row alone also refuses a circuit that is too entangled before much is spent on it.
        numbers = self.state_bytes(len(rows), rows[0]) // (16 * len(rows)) if len(rows) > 1 else 1
        # Each gate of a chain is one call a block, so fewer rows on longer chains would take quadratic time.
        most = TASK_NUMBERS_A_QUBIT * max(self.qubits, SHORT_CHAIN) if self.chain else TASK_AMPLITUDES
        spans = blocks(len(rows), min(most // numbers, TASK_ROWS, len(rows) // 2 + 1))
        layers = CHAIN_LAYERS if self.chain else max(len(part.layers) for part in self.vectors)
        errors = [0.0]

        def simulate(span: slice) -> None:
            block = self._block(rows[span], len(rows))
            errors.append(block.factors[-1].error if self.chain else 0.0)
            keep(span, block)

        run_in_threads(simulate, spans, len(rows) * numbers * layers * SECONDS_PER_AMPLITUDE, "States")
        return max(errors)

    def _block(self, rows: np.ndarray, total: int) -> States:
        angles = self.angles.evaluate(rows)
        try:
            factors = [part.simulate(angles) for part in self._parts]
        except TooEntangled as error:
            raise MemoryError(
                f"The circuit is too entangled to simulate. On {self.qubits:,} qubits, a state vector takes "
                f"{readable_bytes(16 * 2**self.qubits)} and a chain needs a bond above {error}. "
                + _what_fits(total)
            ) from None
        # The global phase goes to the first group's vector, or to the chain's first tensor.
        first = factors[0].numbers[:, 0] if self.vectors else factors[0].numbers[:, : 2 * factors[0].bonds[1]]
        first *= np.exp(1j * (angles @ self._global_phase))[:, None]
        return States(factors)

    def require_memory(self, n_bytes: int, what: str, rows: int) -> None:
        if n_bytes > ALWAYS_FITS:
            remedy = _what_fits(rows) if 2 * self.state_bytes(rows) > n_bytes else "Use fewer rows."
            require_memory(n_bytes, f"{what} on {self.qubits:,} qubits", remedy)


def _what_fits(rows: int) -> str:
    qubits = min(WIDEST_VECTOR, max(1, available_memory() // (16 * (rows + 3))).bit_length() - 1)
    return (
        f"Any circuit fits up to {qubits} qubits for {rows:,} {'row' if rows == 1 else 'rows'}, and a few "
        'layers of gates between neighbours (entanglement="linear") fit on hundreds. '
        "max_bond sets another limit, and cuts the states to it with a stated error."
    )


def _groups(gates: list[Gate], qubits: int) -> list[tuple[list[int], list[Gate], list[int]]]:
    """For each group that never meets another: its qubits, its gates, and an order with short links."""
    if qubits <= ALWAYS_WHOLE:
        return [(list(range(qubits)), gates, list(range(qubits)))]
    links = [link for gate in gates for link in pairwise(sorted(gate.qubits))]
    graph = csr_array((np.ones(len(links)), np.array(links, np.int32).reshape(-1, 2).T), (qubits, qubits))
    count, labels = csgraph.connected_components(graph, directed=False)
    groups: list[tuple[list[int], list[Gate], list[int]]] = [([], [], []) for _ in range(count)]
    for qubit, reordered in enumerate(csgraph.reverse_cuthill_mckee(graph).tolist()):
        groups[labels[qubit]][0].append(qubit)
        groups[labels[reordered]][2].append(reordered)
    for gate in gates:
        groups[labels[gate.qubits[0]]][1].append(gate)
    return groups


def _chain_order(
    gates: list[Gate], orders: tuple[list[int], ...], route: Route, max_bond: int | None
) -> list[int] | None:
    """The best of the orders for a group's qubits in a chain, or None if a state vector is cheaper."""
    size = len(orders[0])
    if route == "vector" and size > WIDEST_VECTOR:
        raise MemoryError(
            f"Here {size:,} qubits are entangled, but state vectors, which training needs, take at most "
            f"{WIDEST_VECTOR}. Entangle smaller groups."
        )
    if route == "vector" or (route == "auto" and size <= ALWAYS_VECTOR):
        return None
    chains = [ChainCircuit(gates, order, max_bond) for order in orders]
    chain = min(chains, key=lambda chain: (chain.crossings.max(), chain.crossings.sum()))
    if route == "chain" or size > WIDEST_VECTOR:
        return chain.qubits.tolist()
    bonds = chain.generic_bonds if size > EASY_VECTOR else chain.largest_bonds
    return chain.qubits.tolist() if chain_multiplications(bonds) < 3 * 2**size else None


def _pattern(gates: list[Gate], qubits: list[int]) -> tuple[tuple[Gate, ...], list[int]]:
    """A group's gates with its qubits and angles numbered from 0, and the columns of those angles."""
    place, columns = {qubit: position for position, qubit in enumerate(qubits)}, {0: 0}
    pattern = []
    for kind, own_qubits, own_columns, detail in gates:
        numbered = [columns.setdefault(column, len(columns)) for column in own_columns]
        pattern.append(Gate(kind, tuple([place[qubit] for qubit in own_qubits]), tuple(numbered), detail))
    return tuple(pattern), list(columns)
