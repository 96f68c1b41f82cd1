"""Training a kernel against Adam on PennyLane under `jax.jit`, with its compiling left out."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector

from qlab.bench.timing import Extrapolated, Yardstick, time_peers
from qlab.quantum import FidelityKernel, feature_map, train_kernel

SIZES = {"quick": [], "usual": [(8, 400)], "large": [(12, 200)]}  # JAX compiles for seconds even at toy sizes
LAYERS, STEPS, TIMED_STEPS, LEARNING_RATE = 3, 50, 3, 0.1


def benchmark(scale: str) -> list[dict[str, Any]]:
    rows = [row for size in SIZES[scale] for row in _time_training(*size)]
    return rows if scale == "quick" else rows + _time_covariant(100, 40)


def _time_training(qubits: int, rows: int) -> list[dict[str, Any]]:
    """Both take 50 gradients from the same weights. The row also gives the alignment that each reaches."""
    random = np.random.default_rng(0)
    X, initial = random.uniform(0, np.pi, (rows, qubits)), random.random((LAYERS, qubits, 2))
    y = np.sin(X[:, 0] + X[:, 1]) > np.cos(X[:, 2])
    train = partial(
        train_kernel, reuploading_circuit(qubits), "w", X, y, steps=STEPS, initial=initial.ravel()
    )
    peer, reached = None, np.nan
    if find_spec("jax") and find_spec("pennylane"):
        adam = _adam_on_pennylane(X, y, initial)
        reached = adam(STEPS + 1)[-1]
        peer = Extrapolated(partial(adam, TIMED_STEPS), STEPS / TIMED_STEPS)

    def agree(kernel: Any, alignments: list[float]) -> bool:
        return bool(abs(kernel.history_[0] - alignments[0]) < 1e-8)

    case, peers = f"{qubits} qubits, {rows} rows, {initial.size} weights", {"PennyLane under jax.jit": peer}
    (row,) = time_peers("train a kernel", case, train, peers, agree)
    return [row | {"qlab_alignment": train().history_.max(), "peer_alignment": reached}]


def _time_covariant(qubits: int, rows: int) -> list[dict[str, Any]]:
    """Glick et al.'s angle on a line. No peer trains at this width, so one matrix is the yardstick."""
    random = np.random.default_rng(0)
    y, flips = np.arange(rows) % 2, random.integers(2, size=(rows, qubits))
    beside = np.pad(flips, ((0, 0), (1, 1)))
    about_x, about_z = random.uniform(-np.pi / 4, np.pi / 4, (2, 2, qubits))[:, y]
    about_x = about_x + np.pi / 2 * flips
    about_z = about_z * (-1) ** flips + np.pi / 2 * (beside[:, :-2] ^ beside[:, 2:])
    X = np.dstack([about_x, about_z]).reshape(rows, -1)
    train = partial(train_kernel, feature_map("covariant", qubits, angle=Parameter("θ")), "θ", X, y)
    peers = {"one matrix at π/2": Yardstick(partial(FidelityKernel(feature_map("covariant", qubits)), X))}
    case = f"covariant, {qubits} qubits, {rows} rows"
    return time_peers(
        "train a kernel", case, train, peers, lambda kernel, K: np.allclose(kernel(X), K, atol=0.01)
    )


def reuploading_circuit(qubits: int) -> QuantumCircuit:
    x, w = ParameterVector("x", qubits), iter(ParameterVector("w", 2 * LAYERS * qubits))
    circuit = QuantumCircuit(qubits)
    for _ in range(LAYERS):
        for qubit in range(qubits):
            circuit.ry(next(w) * x[qubit], qubit)
            circuit.rz(next(w), qubit)
        circuit.cz(range(qubits), [*range(1, qubits), 0])
    return circuit


def _adam_on_pennylane(X: np.ndarray, y: np.ndarray, initial: np.ndarray) -> Callable[[int], list[float]]:
    """A function from a count of steps to the alignment before each."""
    import jax
    import pennylane as qml

    qubits, target = X.shape[1], y - y.mean()

    @qml.qnode(qml.device("default.qubit", wires=qubits), interface="jax")
    def states(weights: Any) -> Any:
        for layer in weights:
            for qubit in range(qubits):
                qml.RY(layer[qubit, 0] * X[:, qubit], qubit)
                qml.RZ(layer[qubit, 1], qubit)
            for qubit in range(qubits):
                qml.CZ([qubit, (qubit + 1) % qubits])
        return qml.state()

    @jax.jit
    @jax.value_and_grad
    def alignment(weights: Any) -> Any:
        vectors = states(weights)
        overlaps = vectors.conj() @ vectors.T
        K = overlaps.real**2 + overlaps.imag**2
        K = K - K.mean(axis=0) - K.mean(axis=1, keepdims=True) + K.mean()
        return target @ K @ target / (jax.numpy.linalg.norm(K) * (target @ target))

    def adam(steps: int) -> list[float]:
        weights, mean, square, history = initial, 0.0, 0.0, []
        for step in range(1, steps + 1):
            with jax.enable_x64():
                value, gradient = map(np.asarray, alignment(weights))
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
            weights = weights + LEARNING_RATE * direction
            history.append(float(value))
        return history

    return adam
