import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import Statevector
from sklearn.datasets import make_blobs
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

import qlab
from qlab.quantum.kernel import FidelityKernel
from qlab.svm.folds import stratified_folds
from qlab.svm.packed import packed_map
from qlab.svm.tuning import natural_bandwidth


def blobs(classes=2, rows=90, columns=3, spread=2.5):
    X, y = make_blobs(rows, columns, centers=classes, cluster_std=spread, random_state=1)
    return X / 10, y


def qiskit_gram(circuit, X, Y):
    left, right = (np.array([Statevector(circuit.assign_parameters(x)).data for x in Z]) for Z in (X, Y))
    return np.abs(left.conj() @ right.T) ** 2


@parametrize_with_checks([qlab.QSVM(bandwidth=[0.1, 0.3], C=10)])
def test_scikit_learn_accepts_it(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("classes", "columns"), [(2, 2), (2, 7), (4, 2), (4, 5)])
@pytest.mark.parametrize("class_weight", [None, {0: 3.0}])
def test_equals_svc_on_qiskits_kernel(classes, columns, class_weight):
    X, y = blobs(classes, 80, columns, spread=6)
    circuit = qlab.feature_map("zz", columns)
    gram = qiskit_gram(circuit, 0.5 * X, 0.5 * X[:60])
    reference = SVC(kernel="precomputed", C=2, break_ties=True, class_weight=class_weight)
    reference.fit(gram[:60], y[:60])
    model = qlab.QSVM(bandwidth=0.5, C=2, class_weight=class_weight).fit(X[:60], y[:60])
    assert model.expansion_.collapsed == (columns == 2)
    np.testing.assert_allclose(model.decision_function(X), reference.decision_function(gram), atol=5e-3)
    assert (model.predict(X) == reference.predict(gram)).all()
    np.testing.assert_allclose(model.decision_function(X[:3]), model.decision_function(X)[:3], atol=1e-9)


def test_tuning_equals_a_grid_search_and_builds_each_matrix_once(monkeypatch):
    X, y = blobs(spread=7)
    built, evaluate = [], FidelityKernel.evaluate
    monkeypatch.setattr(FidelityKernel, "evaluate", lambda *given: built.append(1) or evaluate(*given))
    model = qlab.QSVM(bandwidth=[0.1, 1], C=[0.5, 50]).fit(X, y)
    assert len(built) == 2
    for bandwidth in 0.1, 1:
        search = GridSearchCV(SVC(kernel="precomputed"), {"C": [0.5, 50]}, cv=stratified_folds(y, 3, 0))
        search.fit(FidelityKernel(qlab.feature_map("zz", 3), bandwidth=bandwidth)(X), y)
        np.testing.assert_allclose(model.trials_.loc[bandwidth], search.cv_results_["mean_test_score"])
    assert model.trials_.loc[model.bandwidth_, model.C_] == model.trials_.max(axis=None)


@pytest.mark.parametrize("names", [(0, 1), (1, 0), ("malware", "benign"), (True, False)])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_separable_data_scores_one_at_any_scale(names, scale):
    X, y = blobs(spread=0.3)
    labels = np.array(names)[y]
    model = qlab.QSVM().fit(scale * X[:60], labels[:60])
    assert model.score(scale * X[60:], labels[60:]) == 1
    assert 1.0 in model.trials_.index


def test_natural_bandwidth_of_a_gaussian():
    X = np.random.default_rng(0).normal(size=(40, 3))
    distances = ((X[:, None] - X) ** 2).sum(axis=2)
    found = natural_bandwidth(lambda Z: np.exp(-((Z[:, None] - Z) ** 2).sum(axis=2)), X)
    assert np.exp(-(found**2) * np.median(distances[np.triu_indices(40, 1)])) == pytest.approx(0.7, abs=1e-3)


def test_own_circuit_and_seeded_shots():
    X, y = blobs(columns=2, spread=1)
    circuit, x = QuantumCircuit(1), ParameterVector("x", 2)
    circuit.ry(x[0], 0)
    circuit.rx(x[1], 0)
    one, same, other = (qlab.QSVM(circuit, shots=500, seed=seed).fit(X, y) for seed in (0, 0, 1))
    assert one.score(X, y) > 0.95
    assert (one.decision_function(X) == same.decision_function(X)).all()
    assert (one.decision_function(X) != other.decision_function(X)).any()


def test_packed_map_is_close_to_a_gaussian_for_near_rows():
    X = np.random.default_rng(0).normal(scale=0.03, size=(5, 10))
    gaussian = np.exp(-((X[:, None] - X) ** 2).sum(axis=2))
    np.testing.assert_allclose(qiskit_gram(packed_map(4), X, X), gaussian, atol=1e-3)


def test_identical_rows_predict_the_commoner_class():
    assert qlab.QSVM().fit(np.ones((9, 2)), [0] * 3 + [1] * 6).predict([[1, 1]]) == [1]


def test_a_saved_model_predicts_alike_in_a_new_process(tmp_path):
    X, y = blobs()
    model = qlab.make_classifier(3).fit(X, y)
    (tmp_path / "model").write_bytes(pickle.dumps((model, X)))
    code = "import pickle; m, X = pickle.load(open('model', 'rb')); print(m.decision_function(X).sum())"
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True)
    assert float(printed.stdout) == pytest.approx(model.decision_function(X).sum())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"C": 0}, "C must be a positive"),
        ({"bandwidth": "wide"}, "bandwidth must be a positive"),
        ({"feature_map": "zzz"}, "Unknown feature map"),
        ({"feature_map": packed_map(3)}, "3 columns, but the circuit has 6"),
        ({"landmarks": 0}, "number of landmarks"),
        ({"class_weight": "even"}, "class_weight"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        qlab.QSVM(**settings).fit(*blobs())


def test_bad_data_is_named():
    X, y = blobs()
    model = qlab.QSVM(bandwidth=1, C=1).fit(X, y)
    with pytest.raises(ValueError, match=r"2 features.*3 features"):
        model.predict(X[:, :2])
    with pytest.raises(ValueError, match="NaN"):
        model.predict(np.full((1, 3), np.nan))
    with pytest.raises(ValueError, match="1 of 90 labels are empty"):
        model.fit(X, pd.Series([None, *y[1:].astype(str)]))
    with pytest.raises(MemoryError, match="make_classifier"):
        model.fit(np.ones((90, 50)), y)
