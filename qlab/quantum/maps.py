"""The four feature maps of "Quantum Computing Methods for Malware Detection"."""

from collections.abc import Sequence
from math import pi

from qiskit import QuantumCircuit
from qiskit.circuit import ParameterExpression
from qiskit.circuit.library import pauli_feature_map

from qlab._base.checks import require_count

PAULI_STRINGS = {"zz": ["Z", "ZZ"], "pauli": ["X", "Y", "ZZ"], "zzphi": ["Z", "ZZ"], "z": ["Z"]}
MAP_NAMES = tuple(PAULI_STRINGS)
ENTANGLEMENTS = ("full", "linear", "reverse_linear", "circular", "pairwise", "sca")


def feature_map(
    name: str, qubits: int, reps: int = 2, entanglement: str | Sequence[Sequence[int]] = "full"
) -> QuantumCircuit:
    """A circuit with one parameter a qubit. `entanglement` is a Qiskit layout name or a list of pairs.

    >>> feature_map("zz", 3).num_parameters
    3
    """
    key = str(name).lower()
    if key not in PAULI_STRINGS:
        raise ValueError(f"Unknown feature map {name!r}. Choose from {', '.join(MAP_NAMES)}.")
    require_count("qubits", qubits)
    require_count("reps", reps)
    return pauli_feature_map(
        int(qubits),
        reps=int(reps),
        entanglement=_layout(entanglement, qubits),
        paulis=[string for string in PAULI_STRINGS[key] if len(string) <= qubits],
        data_map_func=_sine_product if key == "zzphi" else None,
        name=key,
    )


def _layout(
    entanglement: str | Sequence[Sequence[int]], qubits: int
) -> str | dict[int, list[tuple[int, ...]]]:
    if isinstance(entanglement, str):
        if entanglement not in ENTANGLEMENTS:
            raise ValueError(
                f"Unknown entanglement {entanglement!r}. Choose from {', '.join(ENTANGLEMENTS)}."
            )
        return entanglement
    pairs = [tuple(map(int, pair)) for pair in entanglement]
    for pair in pairs:
        if len(pair) != 2 or len(set(pair) & set(range(qubits))) != 2:
            raise ValueError(f"Entanglement {pair} is not a pair of two qubits from 0 to {qubits - 1}.")
    return {1: [(qubit,) for qubit in range(qubits)], 2: pairs}


def _sine_product(features: Sequence[ParameterExpression]) -> ParameterExpression:
    if len(features) == 1:
        return features[0]
    return (pi - features[0]).sin() * (pi - features[1]).sin()
