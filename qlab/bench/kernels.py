"""Kernel matrices against other libraries and against bare BLAS."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from scipy.linalg.blas import zherk

from qlab._base.progress import progress
from qlab.bench import peers
from qlab.bench.timing import Extrapolated, Yardstick, allocated_bytes, time_peers, within_shot_noise
from qlab.quantum.kernel import FidelityKernel
from qlab.quantum.maps import feature_map

PEERS: dict[str, Callable[..., peers.Kernel | None]] = {
    "PennyLane": peers.pennylane,
    "Aer": peers.aer,
    "sQUlearn": peers.squlearn,
    "FidelityStatevectorKernel": peers.statevector_kernel,
    "FidelityQuantumKernel": peers.quantum_kernel,
}
BATCHED = ("PennyLane", "Aer")  # the others loop over entries in Python, so they get small cases only
BLAS = "BLAS zherk alone"
PAIRWISE_ROWS = 6


@dataclass(frozen=True)
class Case:
    circuit: str
    qubits: int
    rows: int
    test_rows: int | None = None
    shots: int | None = None
    rivals: tuple[str, ...] = BATCHED

    def __str__(self) -> str:
        noise = f"{self.shots:,} shots" if self.shots else "exact"
        return (
            f"{self.circuit}, {self.qubits} qubits, {self.test_rows or self.rows:,} × {self.rows:,}, {noise}"
        )


EVERY_PEER = tuple(PEERS)
CASES = {
    "quick": [Case("zz", 4, 60, rivals=EVERY_PEER), Case("zz", 7, 400, shots=1000), Case("own", 5, 300, 1)],
    "usual": [
        Case("zz", 2, 200, rivals=EVERY_PEER),
        Case("zz", 7, 500, rivals=EVERY_PEER),
        Case("zz", 4, 200, 50, 1000, rivals=EVERY_PEER),
        Case("zz", 3, 8000),
        Case("zz", 7, 4000, rivals=(*BATCHED, BLAS)),
        Case("zz", 7, 8000, rivals=(*BATCHED, BLAS)),
        Case("zz", 10, 4000, rivals=(*BATCHED, BLAS)),
        Case("zz", 12, 1000),
        Case("zz", 16, 100),
        *(Case(name, 7, 2000) for name in ("pauli", "zzphi", "z", "own")),
        Case("zz", 3, 4000, shots=1000),
        Case("zz", 7, 4000, shots=1000),
        Case("zz", 7, 4000, 800),
        Case("z", 4, 4000),
        *(Case("z", qubits, 4000, 2000, rivals=("PennyLane",)) for qubits in (7, 9, 12)),
        Case("zz", 7, 4000, 800, 1000),
        Case("zz", 7, 2000, 1),
        Case("zz", 7, 1, 1, rivals=EVERY_PEER),
    ],
    "large": [
        Case("zz", 7, 20000, rivals=("PennyLane",)),  # SciPy's threaded zherk crashes at this size
        Case("zz", 7, 8000, 40000, rivals=("PennyLane",)),
    ],
}


def benchmark(scale: str) -> list[dict[str, Any]]:
    return [row for case in progress(CASES[scale], "Kernels") for row in time_case(case)]


def time_case(case: Case) -> list[dict[str, Any]]:
    circuit = own_circuit(case.qubits) if case.circuit == "own" else feature_map(case.circuit, case.qubits)
    random = np.random.default_rng(0)
    train = random.random((case.rows, case.qubits))
    X, Y = (random.random((case.test_rows, case.qubits)), train) if case.test_rows else (train, None)
    kernel = FidelityKernel(circuit, shots=case.shots, seed=0)
    ours = partial(kernel.evaluate, X, Y)

    rivals: dict[str, Any] = {}
    for name in case.rivals:
        if name == BLAS:
            rivals[name] = Yardstick(partial(zherk, 1.0, kernel.states(X).T, trans=2))
        elif (peer := PEERS[name](circuit, case.shots)) is None:
            rivals[name] = None
        elif name == "FidelityQuantumKernel":
            part = X[:PAIRWISE_ROWS], None if Y is None else Y[:PAIRWISE_ROWS]
            rivals[name] = Extrapolated(partial(peer, *part), _pairs(X, Y) / _pairs(*part))
        else:
            rivals[name] = partial(peer, X, Y)
    rows = time_peers("kernel matrix", str(case), ours, rivals, partial(same_kernel, shots=case.shots))
    peak = allocated_bytes(ours)
    needed = 8 * len(X) * len(train) + kernel.state_bytes(case.rows + (case.test_rows or 0))
    return [row | {"qlab_megabytes": peak / 1e6, "memory_over_need": peak / needed} for row in rows]


def own_circuit(qubits: int) -> QuantumCircuit:
    """A user's kind of circuit: data re-uploaded three times between rings of CX gates."""
    x, circuit = ParameterVector("x", qubits), QuantumCircuit(qubits)
    for layer in range(3):
        for qubit in range(qubits):
            circuit.ry(x[qubit], qubit)
            circuit.rz(x[qubit] * x[(qubit + layer) % qubits], qubit)
        for qubit in range(qubits):
            circuit.cx(qubit, (qubit + 1) % qubits)
    return circuit


def same_kernel(ours: np.ndarray, theirs: np.ndarray, shots: int | None = None) -> bool:
    """Whether the first 500 rows agree: exactly, or as two independent binomial samples do."""
    theirs = theirs[:500]
    ours = ours[: len(theirs), : theirs.shape[1]]
    if np.iscomplexobj(theirs):  # BLAS gives the overlaps of one triangle
        ours, theirs = np.triu(ours), np.abs(np.triu(theirs)) ** 2
    if not shots:
        return bool(np.abs(ours - theirs).max() < 1e-8)
    return within_shot_noise(ours, theirs, shots, slack=2.5)


def _pairs(X: np.ndarray, Y: np.ndarray | None) -> float:
    return len(X) * (len(X) - 1) / 2 if Y is None else len(X) * len(Y)
