import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import QuantumCircuit, qasm3
from qiskit.circuit import Gate, Parameter, ParameterVector, library
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.algorithms import QSVC
from qiskit_machine_learning.kernels import TrainableFidelityStatevectorKernel
from qiskit_machine_learning.kernels.algorithms import QuantumKernelTrainer
from qiskit_machine_learning.optimizers import COBYLA
from sklearn.base import clone

from qlab import FidelityKernel, ProjectedKernel, feature_map, train_kernel
from qlab.quantum import TrainableFidelityKernel
from qlab.quantum.diagnostics import centred, centred_alignment, target_alignment
from qlab.quantum.gradients import Differentiable
from qlab.quantum.trainable import CircuitWeights
from qlab.quantum.training import alignment_loss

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


ROUTES = [
    FidelityKernel,
    partial(FidelityKernel, simulator="mps"),
    partial(ProjectedKernel, gamma=0.7),
    partial(ProjectedKernel, gamma="scale"),
    partial(ProjectedKernel, gamma="scale", simulator="cones"),
    partial(ProjectedKernel, gamma="scale", simulator="mps"),
]


def assert_gradient_matches_differences(circuit, route):
    point, rows = np.array([0.4, 0.7, 0.9]), X[:9, : circuit.num_parameters - 3]
    kernel = route(circuit, bandwidth=0.8)
    loss = partial(alignment_loss, centred(1.0 * (y[:9, None] == y[:9])))
    model = Differentiable(kernel, CircuitWeights(circuit, w))
    value, gradient = model.loss_and_gradient(loss, rows, point)

    def at(weights):
        bound = kernel.replace(circuit=circuit.assign_parameters({w: weights}), simulator="vector")
        return -np.log(target_alignment(bound(rows), y[:9]))

    assert value == pytest.approx(at(point), abs=1e-10)
    differences = [(at(point + step) - at(point - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    tolerance = 1e-4 if kernel.simulator == "mps" else 1e-6  # its gradient is a forward difference
    np.testing.assert_allclose(gradient, differences, atol=tolerance, rtol=10 * tolerance)


@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=10)
@given(seed=st.integers(0, 2**32 - 1))
def test_gradients_of_random_circuits_match_finite_differences(route, seed):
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
    assert_gradient_matches_differences(circuit, route)


@pytest.mark.parametrize("route", ROUTES)
def test_gradients_pass_through_gates_without_a_definition(route):
    circuit = QuantumCircuit(2)
    circuit.ry(w[0], 1)
    circuit.append(library.HamiltonianGate(SparsePauliOp(["X", "Z"]).to_matrix(), x[0] * w[1] + x[1]), [0])
    circuit.append(library.HamiltonianGate(SparsePauliOp(["XI", "ZZ"]).to_matrix(), w[2] * x[2]), [1, 0])
    assert_gradient_matches_differences(circuit, route)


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
        ({"y": None}, "needs the labels"),
        ({"circuit": "rbf"}, "classical"),
        ({"loss": "hinge"}, "must be a function"),
        ({"loss": lambda K: K.sum()}, r"a number and its gradient.*\(60, 60\)"),
        ({"loss": lambda K: (np.nan, K)}, "NaN"),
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


def test_the_kernel_that_was_asked_for_is_trained_and_keeps_its_settings():
    asked = ProjectedKernel(scaled_circuit(), bandwidth=0.7, gamma="scale", shots=100, seed=3)
    trained = train_kernel(asked, w, X, y, steps=12, initial=1)
    assert type(trained) is ProjectedKernel
    assert trained.get_params() | {"circuit": None} == asked.get_params() | {"circuit": None}
    assert target_alignment(trained.replace(shots=None)(X), y) == pytest.approx(trained.history_.max())
    assert trained.history_.max() > trained.history_[0] + 0.1
    assert asked.weights_ is None


def test_a_trained_kernel_stays_marked_until_it_gets_another_circuit():
    trained = train_kernel(scaled_circuit(), w, X, y, steps=2)
    copies = clone(trained), trained.replace(simulator="mps"), pickle.loads(pickle.dumps(trained))
    assert all(np.array_equal(each.weights_, trained.weights_) for each in copies)
    assert trained.replace(circuit=feature_map("z", 3)).weights_ is None


@pytest.mark.parametrize("kind", [FidelityKernel, ProjectedKernel])
def test_a_loss_of_ones_own_recovers_the_weights_behind_a_matrix(kind):
    wanted = kind(scaled_circuit().assign_parameters({w: [1.5, 0.8, 2.0]}))(X)

    def distance(K):
        K -= wanted  # in place, and with one triangle only
        return np.sum(np.triu(K) ** 2), 2 * np.triu(K)

    trained = train_kernel(kind(scaled_circuit()), w, X, loss=distance, initial=1, batch_size=10)
    np.testing.assert_allclose(trained(X), wanted, atol=1e-3)
    assert trained.history_.min() == pytest.approx(distance(trained(X))[0], abs=1e-9)


def test_the_covariant_kernel_finds_its_angle_on_a_wide_line():
    qubits, random = 40, np.random.default_rng(0)
    # A stabiliser of the line's graph state has X on some qubits, and Z beside each. A class is its coset.
    flips = random.integers(2, size=(20, qubits))
    padded = np.pad(flips, ((0, 0), (1, 1)))
    labels = np.arange(20) % 2
    about_x, about_z = random.uniform(-np.pi / 4, np.pi / 4, (2, 2, qubits))[:, labels]
    about_x = about_x + np.pi / 2 * flips
    about_z = about_z * (-1) ** flips + np.pi / 2 * (padded[:, :-2] ^ padded[:, 2:])
    rows = np.dstack([about_x, about_z]).reshape(20, -1)
    circuit = feature_map("covariant", qubits, angle=Parameter("θ"))
    trained = train_kernel(circuit, "θ", rows, labels, steps=25)
    assert "matrix product state" in trained.route
    assert abs(np.cos(trained.weights_[0])) < 0.01
    assert trained.history_.max() > 0.99


def test_a_circuit_from_openqasm_keeps_the_order_of_its_columns_and_weights():
    features, scales, circuit = ParameterVector("x", 12), ParameterVector("w", 12), QuantumCircuit(3)
    for i in range(12):
        circuit.ry(scales[i] * features[i], i % 3)
        circuit.cx(i % 3, (i + 1) % 3)
    loaded, rows = qasm3.loads(qasm3.dumps(circuit)), np.random.default_rng(0).random((60, 24))
    np.testing.assert_allclose(FidelityKernel(loaded)(rows), FidelityKernel(circuit)(rows), atol=1e-12)
    start = np.linspace(1, 2, 12)
    expected = FidelityKernel(circuit.assign_parameters({scales: start}))(rows[:, :12])
    names = [f"_w_{i}_" for i in range(12)]
    for weights in ("w", names, [loaded.get_parameter(name) for name in names]):
        trained = train_kernel(loaded, weights, rows[:, :12], y, steps=0, initial=start)
        np.testing.assert_allclose(trained(rows[:, :12]), expected, atol=1e-12)
