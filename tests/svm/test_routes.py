"""The same kernel on the same rows gives the same numbers, whichever way it is reached."""

import numpy as np
import pandas as pd
import pytest
from qiskit import QuantumCircuit, qasm3, qpy
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import Statevector
from qiskit_aer import AerSimulator
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC
from typer.testing import CliRunner

import qlab
from qlab import hardware
from qlab.cli import app
from qlab.quantum import diagnostics, resolve_kernel


def random_circuit(random, columns):
    circuit, x = QuantumCircuit(3), ParameterVector("x", columns)
    for column in random.permutation(columns):
        first, second = random.permutation(3)[:2].tolist()
        getattr(circuit, random.choice(["rx", "ry"]))(random.uniform(0.5, 2) * x[column], first)
        circuit.cx(first, second)
    return circuit


@pytest.fixture(params=["name", "circuit", "file", "function", "kernel", "trained"])
def case(request, tmp_path, monkeypatch):
    """A description, the circuit that it stands for, and rows: 40 to train on and 30 to test."""
    monkeypatch.setenv("QLAB_CACHE", str(tmp_path))
    random = np.random.default_rng(request.param_index)
    columns = 11 if request.param == "file" else 3
    X = random.random((70, columns))
    y = X[:, 0] + random.normal(0, 0.2, 70) > X[:, -1]
    circuit = qlab.feature_map("iqp", 3) if request.param == "name" else random_circuit(random, columns)
    (tmp_path / "map.qasm").write_text(qasm3.dumps(circuit))
    if request.param == "trained":
        whole = random_circuit(random, 5)
        trained = qlab.train_kernel(whole, whole.parameters[3:], X[:40], y[:40], steps=2)
        return trained, trained.circuit, X, y
    descriptions = {
        "name": "iqp",
        "circuit": circuit,
        "file": str(tmp_path / "map.qasm"),
        "function": lambda qubits: circuit,
        "kernel": qlab.FidelityKernel(circuit),
    }
    return descriptions[request.param], circuit, X, y


def by_qiskit(circuit, X):
    states = np.array([Statevector(circuit.assign_parameters(row)).data for row in X])
    return np.abs(states.conj() @ states.T) ** 2


def by_svc(circuit, X, y, bandwidth, C):
    K = by_qiskit(circuit, bandwidth * X)
    return SVC(kernel="precomputed", C=C).fit(K[:40, :40], y[:40]).decision_function(K[40:, :40])


def test_every_route_gives_the_numbers_of_qiskit_and_svc(case, tmp_path):
    description, circuit, X, y = case
    K, decisions = by_qiskit(circuit, X), by_svc(circuit, X, y, 1, 3)
    split = {"encode": False, "X_test": X[40:], "y_test": y[40:]}

    kernel = resolve_kernel(description, columns=X.shape[1])
    for model in SVC(kernel=kernel, C=3), qlab.QSVM(description, bandwidth=1, C=3):
        np.testing.assert_allclose(model.fit(X[:40], y[:40]).decision_function(X[40:]), decisions, atol=0.01)

    grid = qlab.sweep(X[:40], y[:40], kernels=[description], shots=None, C=3, diagnostics=True, **split)
    assert grid.scores["accuracy"].item() == np.mean((decisions > 0) == y[40:])
    assert grid.scores["spread"].item() == pytest.approx(diagnostics.off_diagonal_spread(K[:40, :40]))

    measured = hardware.noisy_matrices(kernel, X[:5], X[5:8], 0.0)
    np.testing.assert_allclose(np.vstack(measured), K[:8, :5], atol=1e-5)

    shots = {"backend": AerSimulator(), "shots": 10**6, "folder": tmp_path / "run"}
    hardware.submit(description, X[:5], X[5:8], **shots)
    run = hardware.collect(tmp_path / "run")
    np.testing.assert_allclose(np.vstack([run.train, run.test]), K[:8, :5], atol=0.003)  # six standard errors

    result = qlab.compare(X[:40], y[:40], quantum={"it": description}, classical="rbf", **split)
    (outcome,) = result.outcomes["it"]
    bandwidth, C = (float(part.split()[1]) for part in outcome.setting.split(","))
    np.testing.assert_allclose(outcome.scores[:, 1], by_svc(circuit, X, y, bandwidth, C), atol=0.01)


def test_the_classifier_uses_the_kernel_on_its_own_angles(case):
    description, circuit, X, y = case
    if getattr(description, "weights_", None) is not None:  # it was trained on the columns, not on angles
        with pytest.raises(ValueError, match="trained on other columns"):
            qlab.make_classifier(3, feature_map=description).fit(X, y)
        return
    model = qlab.make_classifier(3, feature_map=description, bandwidth=0.7, C=3).fit(X[:40], y[:40])
    expected = by_svc(circuit, model.angles(X), y, 0.7, 3)
    np.testing.assert_allclose(model.decision_function(X[40:]), expected, atol=0.01)


def test_a_trained_circuit_keeps_its_columns_in_another_kernel_and_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("QLAB_CACHE", str(tmp_path))
    random = np.random.default_rng(0)
    X, whole = random.random((70, 3)), random_circuit(random, 5)
    y = X[:, 0] > X[:, 1]
    circuit = qlab.train_kernel(whole, whole.parameters[3:], X[:40], y[:40], steps=2).circuit
    with (tmp_path / "trained.qpy").open("wb") as file:
        qpy.dump(circuit, file)
    projected = qlab.ProjectedKernel(circuit)
    kernels = [circuit, tmp_path / "trained.qpy", projected]
    grid = qlab.sweep(X[:40], y[:40], X_test=X[40:], y_test=y[40:], kernels=kernels, shots=None)
    by_hand = [SVC(kernel=kernel) for kernel in (*[qlab.FidelityKernel(circuit)] * 2, projected)]
    assert grid.scores["accuracy"].tolist() == [
        svc.fit(X[:40], y[:40]).score(X[40:], y[40:]) for svc in by_hand
    ]
    assert not grid.scores["encoded"].any() and not whole.metadata


def test_the_one_rbf_kernel_is_scikit_learns_also_far_from_the_origin():
    X = np.random.default_rng(0).random((30, 3))
    kernel, far = resolve_kernel("rbf", columns=3).replace(bandwidth=2), X + 1.7e9  # such as Unix times
    np.testing.assert_allclose(kernel(far), rbf_kernel(X, gamma=4), atol=1e-5)
    np.testing.assert_allclose(kernel(far[:4], far), rbf_kernel(X[:4], X, gamma=4), atol=1e-5)


def test_the_command_gives_the_numbers_of_the_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.random((40, 2)).round(3), columns=["a", "b"])
    y, circuit = (X["a"] > X["b"]).astype(int), random_circuit(random, 2)
    X.assign(label=y).to_csv("rows.csv", index=False)
    (tmp_path / "map.qasm").write_text(qasm3.dumps(circuit))
    words = "compare rows.csv --also map.qasm --folds 2 --repeats 1 --out table.csv"
    assert CliRunner().invoke(app, words.split()).exit_code == 0
    called = qlab.compare(X, y, also={"map": circuit}, folds=2, repeats=1).table["roc_auc"]
    pd.testing.assert_series_equal(pd.read_csv("table.csv", index_col="model")["roc_auc"], called)
