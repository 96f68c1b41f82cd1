import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import QuantumCircuit
from qiskit.circuit import Gate, ParameterVector, library
from qiskit.quantum_info import Pauli, Statevector
from qiskit.transpiler import CouplingMap

from qlab import FidelityKernel, ProjectedKernel, feature_map, train_kernel
from qlab.quantum.diagnostics import target_alignment

GATES = {
    name: gate
    for name, gate in library.get_standard_gate_name_mapping().items()
    if isinstance(gate, Gate) and 0 < gate.num_qubits <= 3
}
# Most gates of a mixed circuit do not commute, so these families put the dropping of gates to the test.
FAMILIES = [
    list(GATES),
    ["cz", "rzz", "cp", "crz", "t", "rz", "ccz", "ry"],
    ["rxx", "ryy", "rzx", "cx", "h", "sx", "s", "x", "rx"],
    ["cx", "cy", "ch", "ecr", "ccx", "rz", "rx", "id"],
]
HEAVY_HEX = sorted({tuple(sorted(edge)) for edge in CouplingMap.from_heavy_hex(7).get_edges()})  # 115 qubits


def rows(count, width):
    return np.random.default_rng(0).uniform(0, 3, (count, width))


def add_gate(circuit, name, qubits, angles):
    gate = GATES[name]
    circuit.append(type(gate)(*angles[: len(gate.params)]) if gate.params else gate, qubits)


def lattice_circuit(layers, coupler="cz"):
    x, circuit = ParameterVector("x", 115), QuantumCircuit(115)
    for _ in range(layers):
        for qubit in range(115):
            circuit.ry(x[qubit], qubit)
        for a, b in HEAVY_HEX:
            add_gate(circuit, coupler, [a, b], [x[a] * x[b]])
    return circuit


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32 - 1))
def test_random_circuits_match_statevector(family, seed):
    random, x = np.random.default_rng(seed), ParameterVector("x", 2)
    qubits = int(random.integers(3, 8))
    circuit = QuantumCircuit(qubits, global_phase=x[0] + x[1])
    for qubit in np.flatnonzero(random.random(qubits) < 0.8).tolist():
        circuit.u(x[0] + qubit, x[1], 0, qubit)
    for name in random.choice(family, random.integers(18)):
        angles = [
            x[random.integers(2)] * random.normal() if random.random() < 0.7 else np.pi / 2 for _ in "abcd"
        ]
        add_gate(circuit, name, random.permutation(qubits)[: GATES[name].num_qubits].tolist(), angles)
    X = rows(2, 2)
    state = Statevector(circuit.assign_parameters(X[1]))
    expected = [state.expectation_value(Pauli(axis), [q]).real for q in range(qubits) for axis in "XYZ"]
    np.testing.assert_allclose(ProjectedKernel(circuit, simulator="cones").states(X)[1], expected, atol=1e-10)


@pytest.mark.parametrize(
    ("layers", "coupler", "widest"), [(2, "cz", 7), (3, "cz", 13), (2, "rzz", 7), (2, "rxx", 7), (2, "cp", 7)]
)
def test_commuting_gates_spread_a_cone_by_one_coupler_a_layer(layers, coupler, widest):
    assert (
        ProjectedKernel(lattice_circuit(layers, coupler)).route == f"115 light cones of up to {widest} qubits"
    )


@pytest.mark.parametrize(("layers", "coupler"), [(3, "cz"), (2, "cx")])
def test_a_whole_chip_matches_quimb(layers, coupler):
    tensor = pytest.importorskip("quimb.tensor")
    circuit, X = lattice_circuit(layers, coupler), rows(70, 115)
    reference = tensor.Circuit(115)
    for step in circuit.assign_parameters(X[69]).data:
        reference.apply_gate(step.name, *step.params, *[circuit.find_bit(q).index for q in step.qubits])
    found = ProjectedKernel(circuit).states(X)[69].reshape(115, 3)
    for qubit in (24, 60):
        density = reference.partial_trace(qubit, optimize="greedy")
        expected = [np.trace(density @ Pauli(axis).to_matrix()).real for axis in "XYZ"]
        np.testing.assert_allclose(found[qubit], expected, atol=1e-10)


def test_each_group_takes_its_own_cheapest_route():
    x, parts = ParameterVector("x", 73), [feature_map("zz", 40, 2, "linear"), feature_map("zz", 3)]
    ladder = QuantumCircuit(30)
    for qubit in range(30):
        ladder.ry(x[43 + qubit], qubit)
    ladder.cx(range(29), range(1, 30))
    circuit = QuantumCircuit(73)
    circuit.compose(parts[0].assign_parameters(x[:40]), range(40), inplace=True)
    circuit.compose(parts[1].assign_parameters(x[40:43]), range(40, 43), inplace=True)
    circuit.compose(ladder, range(43, 73), inplace=True)
    kernel, X = ProjectedKernel(circuit), rows(5, 73)
    assert "vector and" in kernel.route
    assert "light cones" in kernel.route
    np.testing.assert_allclose(kernel.states(X), kernel.replace(simulator="mps").states(X), atol=1e-10)
    assert kernel(X[:0], X).shape == (0, 5)


def test_a_whole_chip_trains():
    circuit, X = lattice_circuit(2), rows(60, 115)
    w, x = ParameterVector("w", 115), circuit.parameters
    circuit = circuit.assign_parameters(
        {column: weight * column for column, weight in zip(x, w, strict=True)}
    )
    y = X[:, 30] > 1.5
    trained = train_kernel(ProjectedKernel(circuit, gamma=0.1), w, X, y, steps=12, initial=0.2)
    assert np.abs(trained.weights_).argmax() == 30
    assert target_alignment(trained(X), y) == pytest.approx(trained.history_.max())


def test_cones_are_refused_where_they_cannot_serve():
    with pytest.raises(ValueError, match="needs a ProjectedKernel"):
        FidelityKernel(feature_map("zz", 3), simulator="cones")
    with pytest.raises(MemoryError, match="light cone is too large"):
        ProjectedKernel(feature_map("zz", 30), simulator="cones")
