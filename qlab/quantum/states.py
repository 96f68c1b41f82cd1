"""Simulate one circuit for many rows, by the cheapest exact route.

Qubits fall into groups that never interact, and a state is the product of theirs. A group is a state vector,
or part of a matrix product state (MPS) where that is cheaper. If only each qubit's own density matrix is
wanted, a group's light cones may be cheaper still.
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
from qlab.quantum.cones import Cone, ConeCircuit, find_cones
from qlab.quantum.gates import Gate, GateList
from qlab.quantum.mps import MPSCircuit, TooEntangled, mps_multiplications, mps_size
from qlab.quantum.vectors import VectorCircuit, Vectors

Route = Literal["auto", "vector", "mps", "chain", "cones"]  # "chain" is another name for "mps"
ALWAYS_WHOLE = 4  # a circuit of up to this many qubits is not split into groups
ALWAYS_VECTOR = 9  # a group of up to this many qubits is a state vector, unless another route is asked for
TRAINED_AS_VECTOR = 14  # up to here, a vector's reverse pass beats an MPS's matrix for each weight
EASY_VECTOR = 20  # a wider group is first simulated once as an MPS, to see what bonds it really needs
WIDEST_VECTOR = 30
TASK_ROWS, TASK_AMPLITUDES = 2048, 2**17  # the most in one thread's task
TASK_NUMBERS_A_QUBIT, FEW_QUBITS = 2**12, 128  # the same on wide routes, counting at least 128 qubits
FEW_AMPLITUDES = 2**14  # not worth cutting into tasks
SECONDS_PER_AMPLITUDE, MPS_LAYERS = 1e-8, 20  # in one layer; an MPS costs about as much as 20
SECONDS_PER_CONE_TERM = 1e-9
# What a qubit's density matrix costs, in such terms: for each amplitude of a vector, for each site of an MPS,
# and for the cube of its bond.
TERMS_AN_AMPLITUDE, TERMS_A_SITE, TERMS_A_CUBED_BOND = 6, 3000, 30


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
        self.factors = factors  # `Vectors`, then any `Densities`, then any `MatrixProductStates`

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
    """A circuit, split into `vectors` (one for each kind of small group), light `cones` and an `mps`.

    If it is `projected`, only `bloch_vectors` is asked for, so light cones may serve.
    """

    def __init__(
        self,
        circuit: QuantumCircuit,
        route: Route = "auto",
        max_bond: int | None = None,
        projected: bool = False,
        for_training: bool = False,
    ) -> None:
        if route == "cones" and not projected:
            raise ValueError('simulator="cones" needs a ProjectedKernel: a fidelity compares whole states.')
        listed = GateList(circuit)
        self.qubits, self.projected = circuit.num_qubits, projected
        self.angles, self._global_phase = listed.angles, listed.global_phase
        alike = defaultdict(list)  # gathers groups with the same gates
        cones: list[Cone] = []
        mps_qubits, mps_gates = [], []
        for qubits, gates, shortest in _groups(listed.gates, self.qubits):
            mps = _best_mps(gates, (qubits, shortest), route, max_bond)
            if mps and projected and (found := _cheaper_cones(gates, qubits, mps, route)):
                cones += found
            elif mps and _is_mps_cheaper(mps, route, for_training):
                mps_qubits += mps.qubits.tolist()
                mps_gates += gates
            else:
                pattern, columns = _pattern(gates, qubits)
                alike[pattern, len(qubits)].append((qubits, columns))
        self.vectors = [
            VectorCircuit(pattern, *map(np.array, zip(*groups, strict=True)))
            for (pattern, _), groups in alike.items()
        ]
        self.cones = ConeCircuit(cones) if cones else None
        self.mps = MPSCircuit(mps_gates, mps_qubits, max_bond) if mps_qubits else None
        self.parts: list[Any] = [part for part in (*self.vectors, self.cones, self.mps) if part]
        self._amplitudes = sum(len(part.qubits) * part.amplitudes for part in self.vectors)

    def __str__(self) -> str:
        sizes = Counter(len(group) for part in self.vectors for group in part.qubits)
        parts = [f"{count:,} × a {size}-qubit vector" for size, count in sorted(sizes.items())]
        if self.cones:
            widest = max(cone.width for cone in self.cones.cones)
            parts.append(f"{len(self.cones.qubits):,} light cones of up to {widest} qubits")
        if self.mps:
            bond = min(self.mps.largest_bonds.max(), self.mps.bond_limit)
            parts.append(f"a {len(self.mps.qubits)}-qubit matrix product state with bonds up to {bond:.0f}")
        return " and ".join(parts)

    def state_bytes(self, rows: int, example: np.ndarray | None = None) -> int:
        """Memory for `rows` states. A compressed MPS is measured on the `example` row, or not counted."""
        numbers = self._amplitudes
        if self.cones:
            numbers += self.cones.entry_count + 2 * len(self.cones.qubits)
        if self.mps and self.mps.fixed_bonds is not None:
            numbers += mps_size(self.mps.fixed_bonds)
        elif self.mps and example is not None:
            return rows * self._block(example[None], rows).nbytes
        return 16 * rows * numbers

    def states(self, rows: np.ndarray) -> tuple[States, float]:
        """The state for each row of parameter values, and the error that `_simulate` gives."""
        self.require_memory(self.state_bytes(len(rows) + 3), f"Simulating {len(rows):,} rows", len(rows))
        if not self.mps and len(rows) * self._amplitudes <= FEW_AMPLITUDES:
            return self._block(rows, len(rows)), 0.0
        states = States([part.empty(len(rows)) for part in self.parts])
        return states, self._simulate(rows, states.__setitem__)

    def bloch_vectors(self, rows: np.ndarray) -> tuple[np.ndarray, float]:
        """⟨X⟩, ⟨Y⟩ and ⟨Z⟩ of each qubit in turn, without ever holding all the states, and the same error."""
        self.require_memory(self.state_bytes(8), "Simulating a row", 8)
        vectors = np.empty((len(rows), self.qubits, 3))

        def keep(span: slice, block: States) -> None:
            vectors[span] = block.bloch_vectors()

        error = self._simulate(rows, keep)
        return vectors.reshape(len(rows), 3 * self.qubits), error

    def in_blocks(self, rows: np.ndarray, work: Callable[[slice], None], label: str) -> None:
        """Call `work` on all cores, for blocks of as many rows as are best simulated together."""
        # Trying the first row alone also refuses a circuit that is too entangled before much is spent on it.
        numbers = self.state_bytes(len(rows), rows[0]) // (16 * len(rows)) if len(rows) > 1 else 1
        most = TASK_AMPLITUDES
        if self.mps or self.cones:
            # Each gate is one call a block, so fewer rows on wider circuits would take quadratic time.
            most = TASK_NUMBERS_A_QUBIT * max(self.qubits, FEW_QUBITS)
        layers = MPS_LAYERS if self.mps else max((len(part.layers) for part in self.vectors), default=0)
        seconds = numbers * layers * SECONDS_PER_AMPLITUDE
        if self.cones:
            seconds += self.cones.cost * SECONDS_PER_CONE_TERM
        spans = blocks(len(rows), min(most // numbers, TASK_ROWS, len(rows) // 2 + 1))
        run_in_threads(work, spans, len(rows) * seconds, label)

    def _simulate(self, rows: np.ndarray, keep: Callable[[slice, States], None]) -> float:
        """Hand each block's states to `keep`.

        Gives an estimate of the largest trace distance from an exact state: 0 unless a cap cut a bond.
        """
        errors = [0.0]

        def simulate(span: slice) -> None:
            block = self._block(rows[span], len(rows))
            if self.mps:
                errors.append(block.factors[-1].error)
            keep(span, block)

        self.in_blocks(rows, simulate, "States")
        return max(errors)

    def _block(self, rows: np.ndarray, total: int) -> States:
        angles = self.angles.evaluate(rows)
        try:
            factors = [part.simulate(angles) for part in self.parts]
        except TooEntangled as error:
            cones = "Its light cones are too large as well. " if self.projected else ""
            raise MemoryError(
                f"The circuit is too entangled to simulate. On {self.qubits:,} qubits, a state vector takes "
                f"{readable_bytes(16 * 2**self.qubits)} and a matrix product state needs a bond above "
                f"{error}. {cones}{_what_fits(total)}"
            ) from None
        if not self.projected:  # the global phase goes to the first vector, or to the first tensor of the MPS
            numbers = factors[0].numbers
            first = numbers[:, 0] if self.vectors else numbers[:, : 2 * factors[0].bonds[1]]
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
        "A ProjectedKernel also takes a few layers on a chip's lattice. "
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


def _best_mps(
    gates: list[Gate], orders: tuple[list[int], ...], route: Route, max_bond: int | None
) -> MPSCircuit | None:
    """A group as an MPS in the best of the orders for its qubits, or None if it is to be a state vector."""
    size = len(orders[0])
    if route == "vector" and size > WIDEST_VECTOR:
        raise MemoryError(
            f"Here {size:,} qubits are entangled, but a state vector takes at most {WIDEST_VECTOR}. "
            'Leave simulator="auto", or entangle smaller groups.'
        )
    if route == "vector" or (route == "auto" and size <= ALWAYS_VECTOR):
        return None
    candidates = [MPSCircuit(gates, order, max_bond) for order in orders]
    return min(candidates, key=lambda mps: (mps.crossings.max(), mps.crossings.sum()))


def _is_mps_cheaper(mps: MPSCircuit, route: Route, for_training: bool) -> bool:
    size = len(mps.qubits)
    if route != "auto" or size > WIDEST_VECTOR:
        return True
    if for_training and size <= TRAINED_AS_VECTOR:
        return False
    bonds = mps.generic_bonds if size > EASY_VECTOR else mps.largest_bonds
    return bool(mps_multiplications(bonds) < 3 * 2**size)


def _cheaper_cones(gates: list[Gate], qubits: list[int], mps: MPSCircuit, route: Route) -> list[Cone] | None:
    """The group's light cones, if they were asked for or cost less than both a state vector and its `mps`."""
    if route == "cones":
        if cones := find_cones(gates, qubits, np.inf):
            return cones
        raise MemoryError(
            'A light cone is too large to simulate. Use fewer layers, or leave simulator="auto".'
        )
    if route != "auto":
        return None
    as_vector = TERMS_AN_AMPLITUDE * len(qubits) * 2.0 ** min(len(qubits), WIDEST_VECTOR)
    as_mps = np.sum(TERMS_A_SITE + TERMS_A_CUBED_BOND * mps.largest_bonds**3)
    return find_cones(gates, qubits, min(as_vector, as_mps))


def _pattern(gates: list[Gate], qubits: list[int]) -> tuple[tuple[Gate, ...], list[int]]:
    """A group's gates with its qubits and angles numbered from 0, and the columns of those angles."""
    place, columns = {qubit: position for position, qubit in enumerate(qubits)}, {0: 0}
    pattern = []
    for kind, own_qubits, own_columns, detail in gates:
        numbered = [columns.setdefault(column, len(columns)) for column in own_columns]
        pattern.append(Gate(kind, tuple([place[qubit] for qubit in own_qubits]), tuple(numbered), detail))
    return tuple(pattern), list(columns)
