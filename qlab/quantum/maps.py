"""The four feature maps of "Quantum Computing Methods for Malware Detection", and the packed map."""

from collections.abc import Sequence
from math import pi

from qiskit import QuantumCircuit
from qiskit.circuit import ParameterExpression, ParameterVector
from qiskit.circuit.library import n_local, pauli_feature_map

from qlab._base.checks import require_choice, require_count

PAULI_STRINGS = {"zz": ["Z", "ZZ"], "pauli": ["X", "Y", "ZZ"], "zzphi": ["Z", "ZZ"], "z": ["Z"]}
MAP_NAMES = tuple(PAULI_STRINGS)  # the paper's
ALL_MAP_NAMES = (*MAP_NAMES, "packed")
ENTANGLEMENTS = ("full", "linear", "reverse_linear", "circular", "pairwise", "sca")


def feature_map(
    name: str, qubits: int, reps: int | None = None, entanglement: str | Sequence[Sequence[int]] = "full"
) -> QuantumCircuit:
    """A named circuit. `entanglement` is a Qiskit layout name or a list of pairs.

    The paper's maps have one parameter a qubit, and two repetitions unless `reps` says otherwise. "packed" is
    one repetition of the ZZ circuit in which every rotation has a parameter of its own: first the qubits,
    then the pairs. For nearby rows its fidelity is about exp(−‖x − y‖²), much like an RBF kernel.

    >>> feature_map("zz", 7).num_parameters, feature_map("packed", 7).num_parameters
    (7, 28)
    """
    key = require_choice("feature map", str(name).lower(), ALL_MAP_NAMES)
    qubits = require_count("qubits", qubits)
    reps = (1 if key == "packed" else 2) if reps is None else require_count("reps", reps)
    layout = _checked_layout(entanglement, qubits)
    if key == "packed":
        return _packed(qubits, reps, layout)
    return pauli_feature_map(
        qubits,
        reps=reps,
        entanglement=layout if isinstance(layout, str) else {1: [(q,) for q in range(qubits)], 2: layout},
        paulis=[string for string in PAULI_STRINGS[key] if len(string) <= qubits],
        data_map_func=_sine_product if key == "zzphi" else None,
        name=key,
    )


def _packed(qubits: int, reps: int, layout: str | list[tuple[int, ...]]) -> QuantumCircuit:
    pairs = _named_pairs(layout, qubits) if isinstance(layout, str) else layout
    features, circuit = ParameterVector("x", qubits + len(pairs)), QuantumCircuit(qubits, name="packed")
    for _ in range(reps):
        circuit.h(range(qubits))
        for qubit in range(qubits):
            circuit.rz(2 * features[qubit], qubit)
        for feature, pair in zip(features[qubits:], pairs, strict=True):
            circuit.rzz(2 * feature, *pair)
    return circuit


def _named_pairs(layout: str, qubits: int) -> list[tuple[int, ...]]:
    if qubits == 1:
        return []
    links = n_local(qubits, [], "cz", layout, reps=1)
    return [tuple(links.find_bit(qubit).index for qubit in link.qubits) for link in links.data]


def _checked_layout(entanglement: str | Sequence[Sequence[int]], qubits: int) -> str | list[tuple[int, ...]]:
    if isinstance(entanglement, str):
        return require_choice("entanglement", entanglement, ENTANGLEMENTS)
    pairs = [tuple(map(int, pair)) for pair in entanglement]
    for pair in pairs:
        if len(pair) != 2 or pair[0] == pair[1] or not all(0 <= qubit < qubits for qubit in pair):
            raise ValueError(f"Entanglement {pair} is not a pair of two qubits from 0 to {qubits - 1}.")
    return pairs


def _sine_product(features: Sequence[ParameterExpression]) -> ParameterExpression:
    if len(features) == 1:
        return features[0]
    return (pi - features[0]).sin() * (pi - features[1]).sin()
