import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import QuantumCircuit
from qiskit.circuit import Gate, Parameter, ParameterVector, library
from qiskit.quantum_info import SparsePauliOp, Statevector, random_clifford, random_unitary

from qlab import FidelityKernel, feature_map
from qlab.quantum.maps import ENTANGLEMENTS, MAP_NAMES
from qlab.quantum.states import Simulator

GATES = [gate for gate in library.get_standard_gate_name_mapping().values() if isinstance(gate, Gate)]


def assert_states_match(circuit, rows=3):
    X = np.random.default_rng(0).uniform(0.1, 0.9, (rows, circuit.num_parameters))
    expected = [Statevector(circuit.assign_parameters(row)).data for row in X]
    np.testing.assert_allclose(FidelityKernel(circuit).states(X), expected, atol=1e-10, rtol=0)


def random_expression(random, x, depth=2):
    if depth == 0:
        return x[random.integers(len(x))]
    a, b, c = (
        random_expression(random, x, depth - 1),
        random_expression(random, x, depth - 1),
        random.normal(),
    )
    forms = [
        lambda: a + b, lambda: a - b, lambda: a * b, lambda: c - a, lambda: a - c, lambda: c * a, lambda: -a,
        lambda: a / (2 + b.sin()), lambda: c / (2 + a.cos()), lambda: a**2, lambda: 2 ** a.sin(),
        lambda: (2 + a.sin()) ** b.cos(), lambda: a.sin().exp(), lambda: (2 + a.cos()).log(),
        lambda: (a.sin() / 2).arcsin(), lambda: (a.sin() / 2).arccos(), lambda: a.arctan(),
        lambda: abs(a - c),
        lambda: a.sin().tan(), lambda: (a - c).sign(), lambda: x[0] - a * b, lambda: x[0] / (2 + a.sin()),
    ]  # fmt: skip
    return forms[random.integers(len(forms))]()


@settings(max_examples=150)
@given(st.integers(0, 2**32 - 1))
def test_random_circuits_match_statevector(seed):
    random = np.random.default_rng(seed)
    qubits, x = int(random.integers(1, 6)), ParameterVector("x", 3)
    circuit = QuantumCircuit(qubits, global_phase=x[0] / 3)
    gates = [gate for gate in GATES if gate.num_qubits <= qubits]
    for _ in range(random.integers(1, 25)):
        gate = gates[random.integers(len(gates))]
        if gate.params:
            angles = [random_expression(random, x) if random.random() < 0.7 else 0.7 for _ in gate.params]
            gate = type(gate)(*angles)
        circuit.append(gate, random.permutation(qubits)[: gate.num_qubits].tolist())
    assert_states_match(circuit)


@pytest.mark.parametrize("name", MAP_NAMES)
@pytest.mark.parametrize("entanglement", [*ENTANGLEMENTS, [(0, 2), (3, 1)]])
def test_paper_maps_match_statevector(name, entanglement):
    assert_states_match(feature_map(name, 4, reps=3, entanglement=entanglement))


def test_maps_are_those_of_the_paper():
    row = [0.3, 1.1, 2.0]

    def sines(x):
        return x[0] if len(x) == 1 else np.sin(np.pi - x[0]) * np.sin(np.pi - x[1])

    references = {
        "zz": library.zz_feature_map(3),
        "z": library.z_feature_map(3),
        "pauli": library.pauli_feature_map(3, paulis=["X", "Y", "ZZ"]),
        "zzphi": library.zz_feature_map(3, data_map_func=sines),
    }
    for name, reference in references.items():
        ours = Statevector(feature_map(name, 3).assign_parameters(row))
        assert ours.equiv(Statevector(reference.assign_parameters(row)))


def unusual_operations():
    t = Parameter("t")
    block = QuantumCircuit(2, name="cx", global_phase=t)  # a standard name on another gate
    block.ry(t, 0)
    block.cz(0, 1)
    return [
        block.to_gate(),
        block.to_instruction(),
        block.to_gate().control(1, ctrl_state=0, annotated=False),
        block.to_gate().inverse(),
        library.RYGate(t).control(2, annotated=True),
        library.CXGate(ctrl_state=0),
        library.CRZGate(t, ctrl_state=0),
        library.MCPhaseGate(t, 3),
        library.MCXGate(5),
        library.UnitaryGate(random_unitary(8, seed=1)),
        library.DiagonalGate(np.exp(1j * np.arange(8))),
        library.PermutationGate([2, 0, 1]),
        library.StatePreparation([0.6, 0, 0, 0.8]),
        library.QFTGate(6),
        library.PauliEvolutionGate(SparsePauliOp(["XX", "ZZ", "II"], [1, 0.5, 2]), t),
        library.PauliEvolutionGate(SparsePauliOp(["XI", "ZZ"]), t),
        library.HamiltonianGate(SparsePauliOp(["XI", "ZZ"]).to_matrix(), t),
        random_clifford(2, seed=0),
    ]


@pytest.mark.parametrize("operation", unusual_operations(), ids=lambda operation: operation.name)
def test_unusual_operations(operation):
    circuit = library.real_amplitudes(6, reps=1)
    circuit.barrier()
    circuit.delay(10, 0)
    circuit.append(operation, [4, 1, 5, 0, 3, 2][: operation.num_qubits])
    assert_states_match(circuit)


def test_column_i_binds_parameter_i_beyond_ten():
    assert_states_match(feature_map("zz", 12, entanglement="linear"), rows=10)


def test_one_qubit_maps():
    for name in MAP_NAMES:
        assert_states_match(feature_map(name, 1))


@pytest.mark.parametrize(("name", "layers"), [("zz", 4), ("pauli", 4), ("zzphi", 4), ("z", 1)])
def test_maps_fuse_into_few_layers(name, layers):
    assert len(Simulator(feature_map(name, 7)).vectors[0].layers) == layers


def test_rows_do_not_depend_on_their_batch():
    kernel = FidelityKernel(feature_map("pauli", 6))
    X = np.random.default_rng(0).random((9001, 6))
    picked = [0, 511, 512, 4095, 4096, 9000]
    np.testing.assert_allclose(kernel.states(X)[picked], kernel.states(X[picked]), atol=1e-13)
