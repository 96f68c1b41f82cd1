import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import QuantumCircuit
from qiskit.circuit import Gate, ParameterVector, library
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.algorithms import QSVC
from qiskit_machine_learning.kernels import TrainableFidelityStatevectorKernel
from qiskit_machine_learning.kernels.algorithms import QuantumKernelTrainer
from qiskit_machine_learning.optimizers import COBYLA
from sklearn.base import clone

from qlab import FidelityKernel, train_kernel
from qlab.quantum import TrainableFidelityKernel
from qlab.quantum.diagnostics import centred, centred_alignment, target_alignment

GATES = [gate for gate in library.get_standard_gate_name_mapping().values() if isinstance(gate, Gate)]
x, w = ParameterVector("x", 3), ParameterVector("w", 3)
X = np.random.default_rng(0).uniform(0.1, 0.9, (60, 3))
y = np.where(X[:, 0] > 0.5, "malware", "benign")


def scaled_circuit():
    circuit = QuantumCircuit(3)
    for qubit in range(3):
        circuit.ry(w[qubit] * x[qubit], qubit)
    circuit.cx([0, 1], [1, 2])
    return circuit


def assert_gradient_matches_differences(circuit):
    point, rows = np.array([0.4, 0.7, 0.9]), X[:9, : circuit.num_parameters - 3]
    kernel = TrainableFidelityKernel(circuit, w, initial=point, bandwidth=0.8)
    value, gradient = kernel._alignment(rows, centred(1.0 * (y[:9, None] == y[:9])))

    def at(weights):
        kernel.assign_training_parameters(weights)
        return target_alignment(kernel(rows), y[:9])

    assert value == pytest.approx(at(point), abs=1e-12)
    differences = [(at(point + step) - at(point - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(gradient, differences, atol=1e-7, rtol=1e-5)


@settings(max_examples=80)
@given(st.integers(0, 2**32 - 1))
def test_gradients_of_random_circuits_match_finite_differences(seed):
    random = np.random.default_rng(seed)
    forms = [
        lambda a, b: a, lambda a, b: b, lambda a, b: a * b, lambda a, b: a + b, lambda a, b: b - a * a,
        lambda a, b: b / a, lambda a, b: a / (1 + b), lambda a, b: b**a, lambda a, b: (a - b) ** 2,
        lambda a, b: (a * b).sin() * a.cos(), lambda a, b: (a * b).tan(), lambda a, b: (a * b).arcsin(),
        lambda a, b: (a * b).arccos(), lambda a, b: (a + b).arctan(), lambda a, b: (-a * b).exp(),
        lambda a, b: (a + b).log(), lambda a, b: abs(b - a) * (b - a).sign(), lambda a, b: 0.3,
    ]  # fmt: skip
    qubits = int(random.integers(1, 8))
    circuit = QuantumCircuit(qubits, global_phase=w[0] * x[1])
    for i in range(3):
        circuit.ry(w[i] * x[i], i % qubits)
    gates = [gate for gate in GATES if gate.num_qubits <= qubits]
    for _ in range(random.integers(20)):
        gate = gates[random.integers(len(gates))]
        if gate.params:
            picks = random.integers([len(forms), 3, 3], size=(len(gate.params), 3))
            gate = type(gate)(*[forms[form](w[i], x[j]) for form, i, j in picks.tolist()])
        circuit.append(gate, random.permutation(qubits)[: gate.num_qubits].tolist())
    assert_gradient_matches_differences(circuit)


def test_gradients_pass_through_gates_without_a_definition():
    circuit = QuantumCircuit(2)
    circuit.ry(w[0], 1)
    circuit.append(library.HamiltonianGate(SparsePauliOp(["X", "Z"]).to_matrix(), x[0] * w[1] + x[1]), [0])
    circuit.append(library.HamiltonianGate(SparsePauliOp(["XI", "ZZ"]).to_matrix(), w[2] * x[2]), [1, 0])
    assert_gradient_matches_differences(circuit)


def test_training_finds_the_column_that_matters():
    kernel = train_kernel(scaled_circuit(), w, X, y, steps=30, initial=1)
    assert type(kernel) is FidelityKernel
    assert list(kernel.circuit.parameters) == list(x)
    assert abs(kernel.weights_[0]) > 3 * np.abs(kernel.weights_[1:]).max()
    assert target_alignment(kernel(X), y) == pytest.approx(kernel.history_.max())
    assert kernel.history_.max() > kernel.history_[0] + 0.2


@pytest.mark.parametrize("steps", [0, 1, 2, 7])
def test_steps_bound_the_gradients_and_nothing_gets_worse(steps):
    start = [0.0, 2.0, 1.0]
    kernel = train_kernel(scaled_circuit(), "w", X, y, steps=steps, initial=start, bandwidth=0.5)
    untrained = FidelityKernel(scaled_circuit().assign_parameters({w: start}), bandwidth=0.5)
    assert len(kernel.history_) == steps
    assert target_alignment(kernel(X), y) >= target_alignment(untrained(X), y) - 1e-12


def test_large_tables_train_in_seeded_batches():
    rows = np.random.default_rng(1).random((50_000, 3))
    labels = np.digitize(rows[:, 1], [0.3, 0.6])
    first, second = (train_kernel(scaled_circuit(), w, rows, labels, steps=25, batch_size=100) for _ in "ab")
    assert len(first.history_) == 25
    assert np.array_equal(first.weights_, second.weights_)
    assert abs(first.weights_[1]) > 3 * np.abs(first.weights_[[0, 2]]).max()


@pytest.mark.parametrize("amounts", [X[:, 2], (1000 * X[:, 2]).astype(int)])
def test_amounts_are_a_regression_target(amounts):
    kernel = train_kernel(scaled_circuit(), w, X, amounts, steps=20)
    assert centred_alignment(kernel(X), np.outer(X[:, 2], X[:, 2])) > 0.99


def test_many_unentangled_qubits_train():
    features, scales, circuit = ParameterVector("x", 40), ParameterVector("w", 40), QuantumCircuit(40)
    for qubit in range(40):
        circuit.ry(scales[qubit] * features[qubit], qubit)
    rows = np.random.default_rng(0).random((80, 40))
    kernel = train_kernel(circuit, scales, rows, rows[:, 7] > 0.5, steps=15, initial=0.5)
    assert np.abs(kernel.weights_).argmax() == 7


def test_qiskits_trainer_drives_the_engine():
    results = [
        QuantumKernelTrainer(kernel, optimizer=COBYLA(maxiter=8), initial_point=[1, 1, 1]).fit(X, y)
        for kernel in (
            TrainableFidelityKernel(scaled_circuit(), w),
            TrainableFidelityStatevectorKernel(feature_map=scaled_circuit(), training_parameters=w),
        )
    ]
    np.testing.assert_allclose(results[0].optimal_point, results[1].optimal_point, atol=1e-2)
    trained = results[0].quantum_kernel
    np.testing.assert_allclose(trained.bound()(X), clone(trained)(X), atol=1e-12)
    assert QSVC(quantum_kernel=trained).fit(X, y).score(X, y) > 0.9


def test_bad_input_names_the_cause():
    good = {"circuit": scaled_circuit(), "weights": w, "X": X, "y": y}
    for change, message in [
        ({"weights": ParameterVector("v", 1)}, r"v\[0\] is not a parameter"),
        ({"weights": []}, "some must be weights"),
        ({"weights": ["w", "x"]}, "left for the data"),
        ({"weights": [w[0], w[0]]}, "twice"),
        ({"X": X[:, :2]}, "2 columns.*3 parameters"),
        ({"y": y[:5]}, "60 rows.*5 labels"),
        ({"y": np.ones(60)}, "two classes"),
        ({"y": [None, *y[1:]]}, "no label in row 0"),
        ({"y": [np.inf, *X[1:, 0]]}, "no label in row 0"),
        ({"initial": [1, 2]}, "3 weights"),
        ({"initial": {w[0]: 1}}, "3 weights need a number each; got 1"),
        ({"initial": {"w": [1, 2]}}, "w has 3 weights; got 2"),
        ({"steps": -1}, "steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            train_kernel(**good | change)
    with pytest.raises(ValueError, match="no values yet"):
        TrainableFidelityKernel(scaled_circuit(), w)(X)


def test_a_dict_changes_only_the_weights_that_it_names():
    circuit = QuantumCircuit(1)
    circuit.u(w[0] * x[0], w[1], w[2], 0)
    kernel = TrainableFidelityKernel(circuit, w, initial=1)
    kernel.assign_training_parameters({w[1]: 5})
    assert kernel.parameter_values.tolist() == [1, 5, 1]
    kernel.initial = {"w": 2}
    assert kernel.parameter_values.tolist() == [2, 2, 2]


def test_weights_and_their_values_may_be_spelt_in_many_ways():
    v, circuit, start = ParameterVector("v", 12), scaled_circuit(), np.linspace(0.1, 1.5, 15)
    for i in range(12):
        circuit.rx(v[i], i % 3)
        circuit.cz(i % 3, (i + 1) % 3)
    expected = FidelityKernel(circuit.assign_parameters({v: start[:12], w: start[12:]}))(X)
    for weights, initial in [
        ([v, w], start),
        ([*w, *v], np.roll(start, 3)),
        ({*w, *v}, start),
        (["w", "v"], {v: start[:12], "w": start[12:]}),
        ([weight.name for weight in (*v, *w)], dict(zip((*v, *w), start, strict=True))),
    ]:
        kernel = train_kernel(circuit, weights, X, y, steps=0, initial=initial)
        np.testing.assert_allclose(kernel(X), expected, atol=1e-12)
