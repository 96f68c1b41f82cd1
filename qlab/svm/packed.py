"""A feature map with several features to a qubit."""

from itertools import combinations

from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector


def packed_map(qubits: int) -> QuantumCircuit:
    """One layer of the fully entangled ZZ circuit in which every rotation has a feature of its own.

    n qubits take n(n + 1)/2 features: 28 on 7 qubits, for the gates of one ZZ repetition. For nearby rows
    the fidelity is about exp(-|x - x'|²), so on most tables it behaves much like an RBF kernel.
    """
    pairs = list(combinations(range(qubits), 2))
    features = ParameterVector("x", qubits + len(pairs))
    circuit = QuantumCircuit(qubits, name="packed")
    circuit.h(range(qubits))
    for qubit in range(qubits):
        circuit.rz(2 * features[qubit], qubit)
    for feature, pair in zip(features[qubits:], pairs, strict=True):
        circuit.rzz(2 * feature, *pair)
    return circuit
