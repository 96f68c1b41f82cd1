"""The named feature maps. A new one is a function that builds its circuit, and an entry in `MAPS`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from math import pi
from typing import Any, NamedTuple

from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterExpression, ParameterVector, ParameterVectorElement
from qiskit.circuit.library import n_local, pauli_feature_map
from qiskit.transpiler import CouplingMap

from qlab._base.checks import require_choice, require_count

ENTANGLEMENTS = ("full", "linear", "reverse_linear", "circular", "pairwise", "sca")
MOST_QUBITS = 5_000
MOST_ROTATIONS = 200_000  # two repetitions on all pairs of 446 qubits

Pairs = list[tuple[int, ...]]
Layout = str | Pairs


def _pauli(qubits: int, reps: int, layout: Layout, strings: list[str], product: Any = None) -> QuantumCircuit:
    singles = [(qubit,) for qubit in range(qubits)]
    return pauli_feature_map(
        qubits,
        reps=reps,
        entanglement=layout if isinstance(layout, str) else {1: singles, 2: layout},
        paulis=[string for string in strings if len(string) <= qubits],
        data_map_func=product,
    )


def _sine_product(features: Sequence[ParameterExpression]) -> ParameterExpression:
    if len(features) == 1:
        return features[0]
    return (pi - features[0]).sin() * (pi - features[1]).sin()


def _packed(qubits: int, reps: int, layout: Layout) -> QuantumCircuit:
    pairs = _pairs(layout, qubits)
    angles = [2 * feature for feature in ParameterVector("x", qubits + len(pairs))]
    return _diagonal_layers(reps, angles[:qubits], pairs, angles[qubits:])


def _iqp(qubits: int, reps: int, layout: Layout) -> QuantumCircuit:
    pairs = _pairs(layout, qubits)
    x = ParameterVector("x", qubits)
    return _diagonal_layers(reps, list(x), pairs, [x[first] * x[second] for first, second in pairs])


def _diagonal_layers(reps: int, angles: list[Any], pairs: Pairs, pair_angles: list[Any]) -> QuantumCircuit:
    circuit = QuantumCircuit(len(angles))
    for _ in range(reps):
        circuit.h(circuit.qubits)
        for qubit, angle in enumerate(angles):
            circuit.rz(angle, qubit)
        for pair, angle in zip(pairs, pair_angles, strict=True):
            circuit.rzz(angle, *pair)
    return circuit


def _hardware_efficient(qubits: int, reps: int, layout: Layout) -> QuantumCircuit:
    x = ParameterVector("x", qubits)
    circuit = QuantumCircuit(qubits)
    for _ in range(reps):
        _graph_layer(circuit, list(x), layout)
    return circuit


def _covariant(qubits: int, reps: int, layout: Layout, angle: float | Parameter = pi / 2) -> QuantumCircuit:
    x = ParameterVector("x", 2 * qubits)
    circuit = QuantumCircuit(qubits)
    for _ in range(reps):
        _graph_layer(circuit, [angle] * qubits, layout)
        for qubit in range(qubits):
            circuit.rz(-2 * x[2 * qubit + 1], qubit)
            circuit.rx(-2 * x[2 * qubit], qubit)
    return circuit


def _graph_layer(circuit: QuantumCircuit, angles: list[Any], layout: Layout) -> None:
    for qubit, angle in enumerate(angles):
        circuit.ry(angle, qubit)
    for pair in _undirected(_pairs(layout, circuit.num_qubits)):  # a second CZ would undo the first
        circuit.cz(*pair)


class NamedMap(NamedTuple):
    """How to build a map from its qubits, repetitions and layout, and the defaults of the last two."""

    build: Callable[..., QuantumCircuit]
    reps: int = 2
    entanglement: str | None = "full"  # None if it entangles nothing
    columns_a_qubit: int = 1
    columns_a_pair: int = 0


MAPS = {
    "zz": NamedMap(partial(_pauli, strings=["Z", "ZZ"])),
    "pauli": NamedMap(partial(_pauli, strings=["X", "Y", "ZZ"])),
    "zzphi": NamedMap(partial(_pauli, strings=["Z", "ZZ"], product=_sine_product)),
    "z": NamedMap(partial(_pauli, strings=["Z"]), entanglement=None),
    "packed": NamedMap(_packed, reps=1, columns_a_pair=1),
    "iqp": NamedMap(_iqp),
    "hardware_efficient": NamedMap(_hardware_efficient, entanglement="linear"),
    "covariant": NamedMap(_covariant, reps=1, entanglement="linear", columns_a_qubit=2),
}
MAP_NAMES = ("zz", "pauli", "zzphi", "z")  # those of "Quantum Computing Methods for Malware Detection"


def feature_map(
    name: str,
    qubits: int,
    reps: int | None = None,
    entanglement: Any = None,
    *,
    angle: float | Parameter | None = None,
) -> QuantumCircuit:
    """Build a named circuit that turns a row of angles into a state.

    Parameters
    ----------
    name : str
        - "zz", "pauli", "zzphi" and "z" are the malware paper's maps, with one column a qubit.
        - "packed" is the ZZ circuit with a column for each qubit and then one for each pair. For nearby rows
          its fidelity is about exp(−‖x − y‖²), much like an RBF kernel.
        - "iqp" repeats H, RZ(xᵢ) and RZZ(xᵢxⱼ), as in Bowles, Ahmed and Schuld (arXiv 2403.07059).
        - "hardware_efficient" repeats RY(xᵢ) on each qubit and CZ on each pair.
        - "covariant" is the map of Glick et al. (arXiv 2105.03406): RY(`angle`) on each qubit and CZ on each
          pair, then RZ(−2x₂ᵢ₊₁) and RX(−2x₂ᵢ) on qubit i. It takes two columns a qubit.
    qubits : int
        At most 5,000. A circuit of more than 200,000 rotations is refused.
    reps : int, optional
        Repetitions. The default is 1 for "packed" and "covariant", and 2 for the others.
    entanglement : str, list of pairs, CouplingMap or backend, optional
        The pairs to entangle: "full", "linear", "reverse_linear", "circular", "pairwise", "sca", or a list.
        Of a coupling map or a backend, each coupler among the first `qubits` qubits is taken once. The
        default is "linear" for "hardware_efficient" and "covariant", and "full" for the others.
    angle : float or Parameter, optional
        For "covariant" alone. The default, π/2, prepares the graph state. A `Parameter` is a weight to train.

    Returns
    -------
    QuantumCircuit
        Column i of the data binds its parameter x[i].

    Examples
    --------
    >>> [feature_map(name, 7).num_parameters for name in ("zz", "covariant", "packed")]
    [7, 14, 28]
    """
    key = require_choice("feature map", plain_name(name), MAPS)
    entry = MAPS[key]
    qubits = require_count("qubits", qubits, most=MOST_QUBITS)
    reps = entry.reps if reps is None else require_count("reps", reps)
    layout = _layout(entry, entanglement, qubits)
    rotations = reps * (qubits + _count_pairs(layout, qubits))
    if rotations > MOST_ROTATIONS:
        raise ValueError(
            f"The {key} map on {qubits:,} qubits would have {rotations:,} rotations, and the limit is "
            f'{MOST_ROTATIONS:,}. Use fewer qubits or reps, or entanglement="linear".'
        )
    if angle is None:
        circuit = entry.build(qubits, reps, layout)
    elif key == "covariant":
        circuit = entry.build(qubits, reps, layout, angle)
    else:
        raise ValueError(f"Only the covariant map takes an angle; {key!r} does not.")
    circuit.name = key
    return circuit


def plain_name(name: object) -> str:
    """A name as the tables here spell it, so that "Hardware-efficient" is found."""
    return re.sub(r"[ -]", "_", str(name).strip().lower())


def qubits_for(name: str, columns: int, entanglement: Any = None) -> int:
    """The fewest qubits on which a named map takes at least this many columns."""
    entry = MAPS[name]
    most = -(-columns // entry.columns_a_qubit)
    if not entry.columns_a_pair:
        return most
    if isinstance(entanglement, Sequence) and not isinstance(entanglement, str):
        return max(columns - len(entanglement), 1)
    for qubits in range(1, most):
        if qubits + _count_pairs(_layout(entry, entanglement, qubits), qubits) >= columns:
            return qubits
    return most


def _layout(entry: NamedMap, entanglement: Any, qubits: int) -> Layout:
    """A checked layout name, or a list of pairs."""
    if hasattr(entanglement, "coupling_map"):
        entanglement = entanglement.coupling_map or "full"  # a simulator couples every pair
    if entanglement is None:
        entanglement = entry.entanglement or "full"
    if isinstance(entanglement, str):
        layout: Layout = require_choice("entanglement", entanglement, ENTANGLEMENTS)
    elif isinstance(entanglement, CouplingMap):
        if qubits > entanglement.size():
            raise ValueError(f"The coupling map has {entanglement.size()} qubits, not {qubits}.")
        layout = sorted(_undirected([pair for pair in entanglement.get_edges() if max(pair) < qubits]))
    else:
        layout = _checked_pairs(entanglement, qubits)
    return layout if entry.entanglement else []


def _checked_pairs(entanglement: Any, qubits: int) -> Pairs:
    try:
        pairs = [tuple(map(int, pair)) for pair in entanglement]
    except (TypeError, ValueError):
        forms = "a name such as 'linear', a list of pairs, a coupling map or a backend"
        raise ValueError(f"entanglement must be {forms}; got {entanglement!r}.") from None
    for pair in pairs:
        if len(pair) != 2 or pair[0] == pair[1] or not all(0 <= qubit < qubits for qubit in pair):
            raise ValueError(f"Entanglement {pair} is not a pair of two qubits from 0 to {qubits - 1}.")
    return pairs


def _undirected(pairs: Pairs) -> Pairs:
    return list(dict.fromkeys(tuple(sorted(pair)) for pair in pairs))


def _count_pairs(layout: Layout, qubits: int) -> int:
    """Without listing them, which is what takes the memory."""
    if not isinstance(layout, str):
        return len(layout)
    if layout == "full":
        return qubits * (qubits - 1) // 2
    closes_a_ring = layout in ("circular", "sca") and qubits > 2
    return qubits if closes_a_ring else qubits - 1


def _pairs(layout: Layout, qubits: int) -> Pairs:
    if not isinstance(layout, str):
        return layout
    if qubits == 1:
        return []
    links = n_local(qubits, [], "cz", layout, reps=1)
    return [tuple(links.find_bit(qubit).index for qubit in link.qubits) for link in links.data]


def split_name(name: str) -> tuple[str, int]:
    """A parameter's family and its number, however it is spelt. The number is −1 if it has none.

    >>> {split_name(name) for name in ("x[10]", "_x_10_", "x_10", "x10")}, split_name("θ")
    ({('x', 10)}, ('θ', -1))
    """
    for spelling in (r"(.+)\[(\d{1,5})\]", r"_(.+)_(\d{1,5})_", r"(.*[^\d_])_?(\d{1,5})"):
        if match := re.fullmatch(spelling, name):
            return match[1], int(match[2])
    return name, -1


def in_column_order(circuit: QuantumCircuit) -> QuantumCircuit:
    """A copy whose `parameters` are in the order of their numbers.

    Qiskit sorts names as text unless they belong to a vector, and OpenQASM has no vectors: x[10] comes back
    as _x_10_, which sorts before _x_2_. Parameters that are out of order so become vectors again.
    """
    places = [split_name(parameter.name) for parameter in circuit.parameters]
    if places == sorted(places) or len(set(places)) < len(places):
        return circuit.copy()
    last_numbers = dict(sorted(places))
    vectors = {family: ParameterVector(family, last + 1) for family, last in last_numbers.items()}
    renamed = {
        parameter: vectors[family][number]
        for parameter, (family, number) in zip(circuit.parameters, places, strict=True)
        if number >= 0 and not isinstance(parameter, ParameterVectorElement)
    }
    ordered = circuit.assign_parameters(renamed)
    ordered.name = circuit.name
    return ordered
