"""Kernels on hundreds of qubits against NumPy, Aer and quimb."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit_aer import AerSimulator
from qiskit_aer.library import SaveDensityMatrix, SaveMatrixProductState
from sklearn.metrics.pairwise import rbf_kernel

from qlab.bench.kernels import same_kernel
from qlab.bench.timing import Extrapolated, allocated_bytes, time_peers
from qlab.quantum import FidelityKernel, ProjectedKernel, feature_map

# Qubits and rows of the linear ZZ map, of the projected kernel, of the Z map and of Metcalf et al.'s circuit.
SIZES = {
    "quick": ([(30, 40)], (20, 40), (100, 200), None),
    "usual": ([(150, 1000)], (100, 1000), (500, 2000), (165, 640)),
    "large": ([(150, 3200), (1000, 1000)], (1000, 1000), (1000, 10000), (165, 6400)),
}
EINSUM_ROWS, AER_ROWS = 100, 3
QUIMB = "Aer's chains, quimb's overlaps"


def benchmark(scale: str) -> list[dict[str, Any]]:
    linear, projected, product, metcalf = SIZES[scale]
    rows = [row for size in linear for row in _linear_zz(*size, with_quimb=scale != "quick")]
    return rows + _projected(*projected) + _product(*product) + (_metcalf(*metcalf) if metcalf else [])


def metcalf_circuit(qubits: int, gamma: float = 0.1) -> QuantumCircuit:
    """From Metcalf, Andrés-Martínez and Fitzpatrick (arXiv 2411.09336), for rows between 0 and 2."""
    x, circuit = ParameterVector("x", qubits), QuantumCircuit(qubits, name="metcalf")
    circuit.h(range(qubits))
    for _ in range(2):
        for qubit in range(qubits):
            circuit.rz(2 * gamma * x[qubit], qubit)
        for qubit in range(qubits - 1):
            circuit.rxx(np.pi * gamma**2 * (1 - x[qubit]) * (1 - x[qubit + 1]), qubit, qubit + 1)
    return circuit


def _close_rows(rows: int, qubits: int) -> np.ndarray:
    """Rows whose fidelities are far from 0, so that agreeing with a peer means something."""
    return 1 + np.random.default_rng(0).random((rows, qubits)) / (2 * np.sqrt(qubits))


def _linear_zz(qubits: int, rows: int, with_quimb: bool) -> list[dict[str, Any]]:
    circuit, (X, Y) = (
        feature_map("zz", qubits, entanglement="linear"),
        np.split(_close_rows(2 * rows, qubits), 2),
    )
    part = min(rows, EINSUM_ROWS)
    peers = {"NumPy einsum": Extrapolated(partial(_einsum, X[:part], Y[:part]), (rows / part) ** 2)}
    more = {QUIMB: _quimb(circuit, X, Y, rows**2)} if with_quimb else {}
    return _time_fidelities(f"linear zz, {qubits:,} qubits, {rows:,} × {rows:,}", circuit, X, Y, peers | more)


def _product(qubits: int, rows: int) -> list[dict[str, Any]]:
    X, part = _close_rows(rows, qubits), EINSUM_ROWS

    def closed_form() -> np.ndarray:
        product, sides = np.ones((part, rows)), np.dstack([np.cos(X.T), np.sin(X.T)])
        for side in sides:
            product *= side[:part] @ side.T
        return product**2

    peers = {"NumPy, qubit by qubit": Extrapolated(closed_form, rows / part / 2)}  # one triangle would do
    return _time_fidelities(
        f"z, {qubits:,} qubits, {rows:,} × {rows:,}", feature_map("z", qubits, 1), X, None, peers
    )


def _metcalf(qubits: int, rows: int) -> list[dict[str, Any]]:
    circuit, X = metcalf_circuit(qubits), np.random.default_rng(0).uniform(0, 2, (rows, qubits))
    peers = {QUIMB: _quimb(circuit, X, X, rows * (rows - 1) / 2)}
    return _time_fidelities(f"Metcalf et al., {qubits} qubits, {rows:,} × {rows:,}", circuit, X, None, peers)


def _time_fidelities(
    case: str, circuit: QuantumCircuit, X: np.ndarray, Y: Any, peers: Any
) -> list[dict[str, Any]]:
    kernel = FidelityKernel(circuit)
    rows = time_peers("wide kernel matrix", case, partial(kernel, X, Y), peers, same_kernel)
    if len(X) > 2000:  # one more run would take long
        return rows
    peak = allocated_bytes(partial(kernel, X, Y))
    needed = 8 * len(X) ** 2 + kernel.state_bytes(len(X) * (1 if Y is None else 2))
    return [row | {"qlab_megabytes": peak / 1e6, "memory_over_need": peak / needed} for row in rows]


def _projected(qubits: int, rows: int) -> list[dict[str, Any]]:
    circuit, X = feature_map("zz", qubits, entanglement="linear"), _close_rows(rows, qubits)
    saving = circuit.copy()
    for qubit in range(qubits):
        saving.append(SaveDensityMatrix(1, label=str(qubit)), [qubit])

    def aer() -> np.ndarray:
        results = _run_on_aer(saving, X[: 2 * AER_ROWS])
        densities = np.array([[data[str(qubit)].data for qubit in range(qubits)] for data in results])
        return rbf_kernel(densities.reshape(len(results), -1).view(float), gamma=1)

    peers = {"Aer's matrix product state": Extrapolated(aer, rows / (2 * AER_ROWS))}
    case = f"linear zz, {qubits:,} qubits, {rows:,} rows"
    return time_peers("projected kernel", case, partial(ProjectedKernel(circuit), X), peers, same_kernel)


def _einsum(X: np.ndarray, Y: np.ndarray) -> np.ndarray:
    """The linear ZZ map's chain of bond 4 in closed form, contracted for all pairs at once."""

    def tensor(rows: np.ndarray, qubit: int) -> np.ndarray:
        # A bond holds a qubit's bit in each repetition.
        pair = (np.pi - rows[:, qubit - 1]) * (np.pi - rows[:, qubit]) * (qubit > 0)
        phase = np.exp(2j * (rows[:, qubit, None, None] * [0, 1] + pair[:, None, None] * (1 - np.eye(2))))
        full = np.einsum("rat,rbs,ts,su->rabstu", phase, phase, [[0.5, 0.5], [0.5, -0.5]], np.eye(2))
        return full.reshape(-1, 4, 2, 4)

    environment = np.zeros((len(X), len(Y), 4, 4), complex)
    environment[:, :, 0, 0] = 1
    for qubit in range(X.shape[1]):
        half = np.einsum("ijab,iasc->ijbsc", environment, tensor(X, qubit).conj(), optimize=True)
        environment = np.einsum("ijbsc,jbsd->ijcd", half, tensor(Y, qubit), optimize=True)
    return np.abs(environment.sum(axis=(2, 3))) ** 2


def _quimb(circuit: QuantumCircuit, X: np.ndarray, Y: np.ndarray, pairs: float) -> Extrapolated | None:
    """Only the overlaps are timed: Aer's part is a small share of the peer's whole job."""
    if not find_spec("quimb"):
        return None
    from quimb.tensor import MatrixProductState

    def chain(data: dict[str, Any]) -> Any:
        gammas, lambdas = data["matrix_product_state"]
        first, *middle, last = (
            np.array(g) * weights for g, weights in zip(gammas, [*lambdas, 1], strict=True)
        )
        return MatrixProductState([first[:, 0], *middle, last[:, :, 0]], shape="plr")

    saving = circuit.copy()
    saving.append(SaveMatrixProductState(circuit.num_qubits), saving.qubits)
    bras, kets = ([chain(data) for data in _run_on_aer(saving, rows[:AER_ROWS])] for rows in (X, Y))
    return Extrapolated(
        lambda: np.abs([[bra.overlap(ket) for ket in kets] for bra in bras]) ** 2, pairs / AER_ROWS**2
    )


def _run_on_aer(circuit: QuantumCircuit, rows: np.ndarray) -> list[dict[str, Any]]:
    simulator = AerSimulator(method="matrix_product_state", max_parallel_experiments=0)
    result = simulator.run([circuit.assign_parameters(row) for row in rows], shots=1).result()
    return [result.data(index) for index in range(len(rows))]
