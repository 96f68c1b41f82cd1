"""Other libraries' routes to a fidelity kernel matrix, each set up the fastest way that its docs offer."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
from qiskit import QuantumCircuit, transpile

from qlab.quantum.gates import AngleTable

Kernel = Callable[[np.ndarray, np.ndarray | None], np.ndarray]
_PENNYLANE_GATES = {"h": "Hadamard", "cx": "CNOT", "cz": "CZ", "p": "PhaseShift", "rzz": "IsingZZ"}


def pennylane(circuit: QuantumCircuit, shots: int | None = None) -> Kernel | None:
    """`default.qubit` with all rows broadcast through one circuit, then NumPy."""
    states = pennylane_states(circuit)
    return states and _from_states(states, shots)


def pennylane_states(circuit: QuantumCircuit) -> Callable[[np.ndarray], np.ndarray] | None:
    if not find_spec("pennylane"):
        return None
    import pennylane as qml

    table, gates = AngleTable(circuit.parameters), []
    for name, wires, angles in _with_zz_gates(circuit):
        gate = (
            qml.adjoint(qml.SX) if name == "sxdg" else getattr(qml, _PENNYLANE_GATES.get(name, name.upper()))
        )
        gates.append((gate, wires, [table.column(angle) for angle in angles]))

    @qml.qnode(qml.device("default.qubit", wires=circuit.num_qubits), diff_method=None)
    def states(angles: np.ndarray) -> Any:
        for gate, wires, columns in gates:
            gate(*angles[columns], wires=wires)
        return qml.state()

    return lambda rows: states(table.evaluate(rows).T).reshape(len(rows), -1)


def aer(circuit: QuantumCircuit, shots: int | None = None) -> Kernel:
    """One job with every row bound at run time, then NumPy."""
    from qiskit_aer import AerSimulator

    simulator = AerSimulator(
        method="statevector", runtime_parameter_bind_enable=True, max_parallel_experiments=0
    )
    saving = transpile(circuit, simulator, optimization_level=0)
    saving.save_statevector()

    def states(rows: np.ndarray) -> np.ndarray:
        bindings = dict(zip(circuit.parameters, rows.T.tolist(), strict=True))
        result = simulator.run(saving, parameter_binds=[bindings], shots=1).result()
        return np.array([np.asarray(experiment.data.statevector) for experiment in result.results])

    return _from_states(states, shots)


def squlearn(circuit: QuantumCircuit, shots: int | None = None) -> Kernel | None:
    """Its `FidelityKernel` on Qulacs, which has no shots, so NumPy draws them."""
    if not (find_spec("squlearn") and find_spec("qulacs")):
        return None
    with warnings.catch_warnings(action="ignore"):
        from squlearn import Executor
        from squlearn.encoding_circuit import QiskitEncodingCircuit
        from squlearn.kernel import FidelityKernel

    encoding = QiskitEncodingCircuit(
        transpile(circuit, basis_gates=["h", "rx", "ry", "rz", "cx"], optimization_level=0)
    )

    def evaluate(X: np.ndarray, Y: np.ndarray | None) -> np.ndarray:
        # A new kernel each time, since an old one remembers the states of the last repeat.
        with warnings.catch_warnings(action="ignore"):
            matrix = FidelityKernel(encoding, Executor("qulacs")).evaluate(X, Y)
        return _with_shots(matrix, shots, Y is None)

    return evaluate


def statevector_kernel(circuit: QuantumCircuit, shots: int | None = None, **options: Any) -> Kernel:
    """Give Qiskit's `FidelityStatevectorKernel` as a function of two tables, for use as a peer.

    Its repair of the matrix is switched off, since that is slow and, with shots, wrong.

    Parameters
    ----------
    circuit : QuantumCircuit
        The feature map.
    shots : int, optional
        The shots for each entry. The default is an exact kernel.
    **options
        Further keywords of Qiskit's class, such as `cache_size`.
    """
    from qiskit_machine_learning.kernels import FidelityStatevectorKernel

    kernel = FidelityStatevectorKernel(feature_map=circuit, shots=shots, enforce_psd=False, **options)
    return lambda X, Y: np.asarray(kernel.evaluate(X, Y))


def quantum_kernel(circuit: QuantumCircuit, shots: int | None = None) -> Kernel:
    """One compute-uncompute circuit for each pair of rows."""
    from qiskit_machine_learning.kernels import FidelityQuantumKernel

    kernel = FidelityQuantumKernel(feature_map=circuit, enforce_psd=False)
    return lambda X, Y: _with_shots(kernel.evaluate(X, Y), shots, Y is None)


def fidelities(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """From states to a kernel matrix, as one would write it in NumPy."""
    return np.abs(left.conj() @ right.T) ** 2


def _from_states(states: Callable[[np.ndarray], np.ndarray], shots: int | None) -> Kernel:
    def evaluate(X: np.ndarray, Y: np.ndarray | None) -> np.ndarray:
        left = states(X)
        right = left if Y is None else states(Y)
        return _with_shots(fidelities(left, right), shots, Y is None)

    return evaluate


def _with_shots(matrix: np.ndarray, shots: int | None, symmetric: bool) -> np.ndarray:
    if not shots:
        return matrix
    random = np.random.default_rng(0)
    if not symmetric:
        return random.binomial(shots, matrix.clip(0, 1)) / shots
    upper = random.binomial(shots, np.triu(matrix, 1).clip(0, 1)) / shots
    return upper + upper.T + np.eye(len(matrix))


def _with_zz_gates(circuit: QuantumCircuit) -> list[tuple[str, list[int], list[Any]]]:
    """The circuit's gates, with each CX, phase, CX as one ZZ rotation, as PennyLane's templates have it."""
    gates: list[tuple[str, list[int], list[Any]]] = []
    for instruction in circuit.data:
        wires = [circuit.find_bit(qubit).index for qubit in instruction.qubits]
        gates.append((instruction.name, wires, instruction.params))
        if [gate[:2] for gate in gates[-3:]] == [("cx", wires), ("p", wires[1:]), ("cx", wires)]:
            gates[-3:] = [("rzz", wires, gates[-2][2])]
    return gates
