import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import QuantumCircuit
from qiskit.circuit import Gate, Parameter, ParameterVector, library
from qiskit.quantum_info import SparsePauliOp, Statevector, partial_trace, random_unitary
from qiskit_aer import AerSimulator
from threadpoolctl import threadpool_limits

from qlab import FidelityKernel, ProjectedKernel, feature_map

GATES = [
    gate
    for gate in library.get_standard_gate_name_mapping().values()
    if isinstance(gate, Gate) and 0 < gate.num_qubits <= 3
]


def rows(count, width, seed=0):
    return np.random.default_rng(seed).random((count, width))


def near_neighbour_circuit(random, qubits, gates):
    x = ParameterVector("x", 4)
    circuit = QuantumCircuit(qubits, global_phase=sum(x))
    for qubit in range(qubits):
        circuit.ry(random.normal() * x[qubit % 4] + 1, qubit)
    for _ in range(gates):
        gate = GATES[random.integers(len(GATES))]
        if gate.params:
            angles = [
                x[random.integers(4)] * random.normal() if random.random() < 0.7 else 0.7 for _ in gate.params
            ]
            gate = type(gate)(*angles)
        circuit.append(
            gate, (random.integers(qubits - 2) + random.permutation(3)[: gate.num_qubits]).tolist()
        )
    return circuit


def vectors(circuit, X):
    return np.array([Statevector(circuit.assign_parameters(row)).data for row in X])


def fidelities(A, B):
    return np.abs(A.conj() @ B.T) ** 2


def aer_chains(circuit, X):
    """Each row as a list of tensors, 2 × left bond × right bond."""
    simulator = AerSimulator(method="matrix_product_state", matrix_product_state_truncation_threshold=1e-28)
    for row in X:
        bound = circuit.assign_parameters(row)
        bound.save_matrix_product_state()
        gammas, lambdas = simulator.run(bound, shots=1).result().data()["matrix_product_state"]
        yield [np.array(gamma) * weights for gamma, weights in zip(gammas, [*lambdas, 1], strict=True)]


def chain_fidelity(first, second):
    environment = np.ones((1, 1))
    for bra, ket in zip(first, second, strict=True):
        environment = (bra.conj().mT @ environment @ ket).sum(axis=0)
    return abs(environment[0, 0]) ** 2


@settings(max_examples=30)
@given(st.integers(0, 2**32 - 1), st.sampled_from(["auto", "mps"]))
def test_random_near_neighbour_circuits_match_statevector(seed, simulator):
    random = np.random.default_rng(seed)
    circuit = near_neighbour_circuit(random, int(random.integers(3, 11)), int(random.integers(25)))
    X, kernel = rows(3, 4), FidelityKernel(circuit, simulator=simulator)
    expected = vectors(circuit, X)
    np.testing.assert_allclose(kernel.states(X), expected, atol=1e-10, rtol=0)
    np.testing.assert_allclose(kernel(X[:1], X), fidelities(expected[:1], expected), atol=1e-10, rtol=0)
    state, qubit = Statevector(expected[0]), int(random.integers(circuit.num_qubits))
    density = partial_trace(state, [q for q in range(circuit.num_qubits) if q != qubit])
    bloch = [density.expectation_value(SparsePauliOp(axis)).real for axis in "XYZ"]
    found = ProjectedKernel(circuit, simulator=simulator).states(X)[0, 3 * qubit : 3 * qubit + 3]
    np.testing.assert_allclose(found, bloch, atol=1e-10, rtol=0)


def test_gates_without_a_definition_in_a_chain():
    circuit = QuantumCircuit(6).compose(library.real_amplitudes(2, reps=1), [4, 1])
    circuit.h([0, 2])
    circuit.cx(2, 3)
    circuit.append(library.HamiltonianGate(SparsePauliOp(["XI", "ZZ"]).to_matrix(), Parameter("t")), [1, 0])
    circuit.append(library.UnitaryGate(random_unitary(8, seed=1)), [5, 2, 4])
    X = rows(3, 5)
    found = FidelityKernel(circuit, simulator="chain").states(X)
    np.testing.assert_allclose(found, vectors(circuit, X), atol=1e-10)


@pytest.mark.parametrize(
    "circuit",
    [
        feature_map("zz", 60, entanglement="linear"),
        feature_map("zz", 50, reps=3, entanglement="pairwise"),
        feature_map("zzphi", 50, entanglement="circular"),
        library.real_amplitudes(50, reps=2),
    ],
)
def test_wide_circuits_match_aer(circuit):
    X = 1 + 0.05 * rows(3, circuit.num_parameters)
    chains = list(aer_chains(circuit, X))
    expected = [[chain_fidelity(first, second) for second in chains] for first in chains]
    assert 1e-3 < expected[0][1] < 0.999
    np.testing.assert_allclose(FidelityKernel(circuit)(X), expected, atol=1e-9, rtol=0)


def test_unentangled_qubits_match_the_closed_form():
    X, Y = 0.05 * rows(70, 1000), 0.05 * rows(40, 1000, seed=1)
    expected = np.prod(np.cos(X[:, None] - Y) ** 2, axis=2)
    np.testing.assert_allclose(FidelityKernel(feature_map("z", 1000, reps=1))(X, Y), expected, atol=1e-11)


def test_a_product_of_mixed_groups_is_the_product_of_their_kernels():
    sizes, layouts = [1, 2, 2, 3, 6, 1, 14, 7, 2, 12], ["full"] * 6 + ["linear", "full", "full", "linear"]
    order, x = np.random.default_rng(0).permutation(50), ParameterVector("x", 50)
    circuit, X, expected = QuantumCircuit(50), 0.03 * rows(70, 50), 1
    for group, layout in zip(np.split(order, np.cumsum(sizes)[:-1]), layouts, strict=True):
        part = feature_map("zz", len(group), entanglement=layout)
        circuit.compose(part.assign_parameters([x[q] for q in group]), group.tolist(), inplace=True)
        expected = expected * FidelityKernel(part, simulator="vector")(X[:, group])
    kernel = FidelityKernel(circuit)
    assert "3 × a 2-qubit vector" in kernel.route
    assert "a 26-qubit matrix product state with bonds up to 4" in kernel.route
    np.testing.assert_allclose(kernel(X), expected, atol=1e-12)


@pytest.mark.parametrize(("name", "reps"), [("z", 2), ("zz", 2), ("zz", 5)])
def test_states_are_indexed_by_rows_and_compared_across_calls(name, reps):
    circuit, X = feature_map(name, 10, reps, "linear"), 0.2 * rows(70, 10)
    kernel = FidelityKernel(circuit, simulator="auto" if name == "z" else "chain")
    states, full = kernel.states(X), FidelityKernel(circuit, simulator="vector")(X)
    picked, mask = [3, 0, 69], X[:, 0] > 0.1
    np.testing.assert_allclose(
        kernel.from_states(states[picked], states[mask]), full[picked][:, mask], atol=1e-10
    )
    np.testing.assert_allclose(kernel.from_states(kernel.states(X[5]), states), full[5:6], atol=1e-10)
    np.testing.assert_allclose(kernel.from_states(np.asarray(states[:2]), states), full[:2], atol=1e-10)
    np.testing.assert_allclose(states[4], vectors(circuit, X[4:5])[0], atol=1e-10)
    assert kernel(X[:0], X).shape == (0, 70)
    assert kernel.state_bytes(70) == pytest.approx(states.nbytes, rel=0.2)


def test_rows_with_different_bonds_share_one_array():
    circuit = QuantumCircuit(8)
    x = Parameter("x")
    for layer in range(5):
        circuit.h(range(8))
        for qubit in range(7):
            circuit.rzz(x * (1 + layer), qubit, qubit + 1)
    X = np.append(np.zeros(100), rows(40, 1))[:, None]
    found = FidelityKernel(circuit, simulator="chain")(X)
    np.testing.assert_allclose(found, FidelityKernel(circuit)(X), atol=1e-10)


@pytest.mark.parametrize("kind", [FidelityKernel, ProjectedKernel])
@pytest.mark.parametrize("max_bond", [1, 2, 4])
def test_a_capped_bond_tells_its_error(kind, max_bond):
    circuit, X = feature_map("zz", 10, reps=4, entanglement="linear"), np.pi + 0.4 * rows(12, 10)
    kernel = kind(circuit, simulator="chain", max_bond=max_bond)
    with pytest.warns(UserWarning, match=f"max_bond={max_bond} moved a state"):
        states = kernel.states(X)
    if kind is FidelityKernel:
        assert states.factors[0].bonds.max() == max_bond
        distance = np.sqrt(1 - fidelities(np.asarray(states), vectors(circuit, X)).diagonal()).max()
        assert kernel.truncation_error / 10 < distance < 1.1 * kernel.truncation_error
        np.testing.assert_allclose(np.linalg.norm(states, axis=1), 1)
    assert 0 < np.abs(kernel.from_states(states) - kind(circuit)(X)).max() < 2 * kernel.truncation_error
    roomy = kernel.replace(max_bond=16)
    np.testing.assert_allclose(roomy(X), kind(circuit)(X), atol=1e-10)
    assert roomy.truncation_error == 0


GRID = [(q, q + step) for step in (1, 7) for q in range(49 - step)]


@pytest.mark.parametrize(
    ("kind", "layout"), [(FidelityKernel, "full"), (FidelityKernel, GRID), (ProjectedKernel, "full")]
)
def test_too_much_entanglement_is_refused_with_what_would_fit(kind, layout):
    kernel = kind(feature_map("zz", 49, entanglement=layout))
    with pytest.raises(
        MemoryError, match=r"too entangled.*9\.0 PB.*fits up to \d+ qubits for 1,000 rows.*linear.*max_bond"
    ):
        kernel(rows(1000, 49))


def test_memory_is_the_result_and_the_matrix_product_states():
    kernel, X = FidelityKernel(feature_map("zz", 40, entanglement="linear")), rows(1200, 40)
    kernel(X[:3])
    tracemalloc.start()
    with threadpool_limits(1):
        kernel(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * (8 * 1200**2 + 16 * 1200 * 40 * 32)


def test_many_gates_across_a_bond_are_simulated_if_they_entangle_little():
    x, circuit, X = ParameterVector("x", 60), QuantumCircuit(60), 0.3 * rows(4, 60)
    for qubit in range(60):
        circuit.ry(x[qubit], qubit)
    circuit.cx(0, range(1, 60))  # the same for every row, so it leaves the fidelities as they were
    expected = np.prod(np.cos((X[:, None] - X) / 2) ** 2, axis=2)
    np.testing.assert_allclose(FidelityKernel(circuit)(X), expected, atol=1e-10)


def test_factored_states_stand_in_for_the_array_of_vectors():
    kernel, X = FidelityKernel(feature_map("z", 6)), rows(5, 6)
    states = kernel.states(X)
    np.testing.assert_allclose(abs(states.conj() @ states.T) ** 2, kernel(X), atol=1e-12)
    np.testing.assert_allclose(states[:, 3], vectors(kernel.circuit, X)[:, 3], atol=1e-12)
    np.testing.assert_allclose((abs(states) ** 2).sum(axis=1), 1)
