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
from qlab.quantum.contraction import cached_contraction
from qlab.quantum.gates import PAULIS

LINEAR = {"quick": [(30, 40)], "usual": [(150, 1000)], "large": [(150, 3200), (1000, 1000)]}  # qubits, rows
PROJECTED = {"quick": [(20, 40)], "usual": [(100, 1000)], "large": [(1000, 1000)]}
PRODUCT = {"quick": [(100, 200)], "usual": [(500, 2000)], "large": [(1000, 10000)]}
METCALF = {"quick": [], "usual": [(165, 640)], "large": [(165, 5120)]}  # the last is their training matrix
CHIP = {"quick": [], "usual": [(2, 1000)], "large": [(3, 1000)]}  # layers, rows
EINSUM_ROWS, AER_ROWS, CONE_ROWS = 100, 3, 16
QUIMB = "Aer's matrix product states, quimb's overlaps"


def benchmark(scale: str) -> list[dict[str, Any]]:
    cases: list[Any] = [
        (partial(_linear_zz, with_quimb=scale != "quick"), LINEAR),
        (_projected, PROJECTED),
        (_chip, CHIP),
        (_product, PRODUCT),
        (_metcalf, METCALF),
    ]
    return [row for time_case, sizes in cases for size in sizes[scale] for row in time_case(*size)]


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
    circuit = feature_map("zz", qubits, entanglement="linear")
    X, Y = np.split(_close_rows(2 * rows, qubits), 2)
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


def _chip(layers: int, rows: int) -> list[dict[str, Any]]:
    """Layers of RY and then CZ on every coupler of a 156-qubit chip. qlab's time includes finding the cones.

    The peers are given each qubit's cone ready-made, since neither finds that CZ gates commute.
    """
    from qiskit_ibm_runtime.fake_provider import FakeBoston

    lattice = FakeBoston().coupling_map
    circuit = feature_map("hardware_efficient", lattice.size(), layers, lattice)
    X = np.random.default_rng(0).uniform(0, np.pi, (rows, lattice.size()))
    cones = [_cone(lattice, qubit, layers) for qubit in range(lattice.size())]
    peers = {
        "Aer, cone by cone": Extrapolated(partial(_cones_on_aer, cones, X[:CONE_ROWS]), rows / CONE_ROWS),
        "quimb, cone by cone": None,
    }
    if find_spec("quimb"):
        peers["quimb, cone by cone"] = Extrapolated(_cones_on_quimb(cones, X[:1]), rows)

    def ours() -> np.ndarray:
        cached_contraction.cache_clear()
        return np.asarray(ProjectedKernel(circuit).states(X))

    case = f"{lattice.size()} qubits of a chip, {layers} layers, {rows:,} rows"
    return time_peers("projected features", case, ours, peers, same_kernel)


def _cone(lattice: Any, target: int, layers: int) -> tuple[QuantumCircuit, list[int]]:
    """The circuit that decides the state of `target`, as its qubit 0, and the columns that it takes."""
    distances = lattice.distance_matrix[target]
    qubits = np.argsort(distances)[: np.sum(distances <= layers)].tolist()
    couplers = sorted({tuple(sorted(pair)) for pair in lattice.get_edges()})
    x, circuit = ParameterVector("x", len(qubits)), QuantumCircuit(len(qubits))
    for reach in range(layers, 0, -1):
        for place in np.flatnonzero(distances[qubits] <= reach).tolist():
            circuit.ry(x[place], place)
        for first, second in couplers:
            if min(distances[first], distances[second]) < reach:
                circuit.cz(qubits.index(first), qubits.index(second))
    return circuit, qubits


def _cones_on_aer(cones: list[tuple[QuantumCircuit, list[int]]], X: np.ndarray) -> np.ndarray:
    simulator = AerSimulator(
        method="statevector", runtime_parameter_bind_enable=True, max_parallel_experiments=0
    )
    circuits = [circuit.compose(SaveDensityMatrix(1, label="ρ"), [0]) for circuit, _ in cones]
    bindings = [
        dict(zip(circuit.parameters, X.T[columns].tolist(), strict=True)) for circuit, columns in cones
    ]
    results = simulator.run(circuits, parameter_binds=bindings, shots=1).result()
    densities = [results.data(index)["ρ"].data for index in range(len(cones) * len(X))]
    return _bloch_vectors(np.reshape(densities, (len(cones), len(X), 2, 2)))


def _cones_on_quimb(cones: list[tuple[QuantumCircuit, list[int]]], X: np.ndarray) -> Any:
    """Only the contractions are timed, along paths that were found before."""
    from quimb.tensor import Circuit

    networks = []
    for circuit, columns in cones:
        built = Circuit(circuit.num_qubits)
        for step in circuit.assign_parameters(X[0, columns]).data:
            built.apply_gate(
                step.name, *step.params, *[circuit.find_bit(qubit).index for qubit in step.qubits]
            )
        network = built.get_rdm_lightcone_simplified([0], seq="DR")
        networks.append(
            (network.contract(output_inds=("k0", "b0"), get="expression", optimize="greedy"), network.arrays)
        )
    return lambda: _bloch_vectors(np.array([[contract(*arrays)] for contract, arrays in networks]))


def _bloch_vectors(densities: np.ndarray) -> np.ndarray:
    """From qubits × rows × 2 × 2 to what `ProjectedKernel.states` gives."""
    vectors = np.einsum("qrab,pba->rqp", densities, list(PAULIS.values())).real
    return vectors.reshape(len(vectors), -1)


def _einsum(X: np.ndarray, Y: np.ndarray) -> np.ndarray:
    """The linear ZZ map's matrix product state of bond 4 in closed form, contracted for all pairs at once."""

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

    def state(data: dict[str, Any]) -> Any:
        gammas, lambdas = data["matrix_product_state"]
        first, *middle, last = (
            np.array(g) * weights for g, weights in zip(gammas, [*lambdas, 1], strict=True)
        )
        return MatrixProductState([first[:, 0], *middle, last[:, :, 0]], shape="plr")

    saving = circuit.copy()
    saving.append(SaveMatrixProductState(circuit.num_qubits), saving.qubits)
    bras, kets = ([state(data) for data in _run_on_aer(saving, rows[:AER_ROWS])] for rows in (X, Y))
    return Extrapolated(
        lambda: np.abs([[bra.overlap(ket) for ket in kets] for bra in bras]) ** 2, pairs / AER_ROWS**2
    )


def _run_on_aer(circuit: QuantumCircuit, rows: np.ndarray) -> list[dict[str, Any]]:
    simulator = AerSimulator(method="matrix_product_state", max_parallel_experiments=0)
    result = simulator.run([circuit.assign_parameters(row) for row in rows], shots=1).result()
    return [result.data(index) for index in range(len(rows))]
