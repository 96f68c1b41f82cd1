import numpy as np
import pandas as pd
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import Statevector
from sklearn.datasets import make_blobs
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

import qlab
from qlab.quantum.kernel import FidelityKernel
from qlab.svm import solvers
from qlab.svm.folds import stratified_folds
from qlab.svm.tuning import natural_bandwidth


def blobs(classes=2, rows=90, columns=3, spread=2.5):
    X, y = make_blobs(rows, columns, centers=classes, cluster_std=spread, random_state=1)
    return X / 10, y


def qiskit_gram(circuit, X, Y):
    left, right = (np.array([Statevector(circuit.assign_parameters(x)).data for x in Z]) for Z in (X, Y))
    return np.abs(left.conj() @ right.T) ** 2


@parametrize_with_checks(
    [qlab.QSVM(bandwidth=[0.1, 0.3], C=10)],
    # `SVC` fails this one too, as libsvm stops at a tolerance.
    expected_failed_checks=lambda _: {"check_sample_weight_equivalence_on_dense_data": "as in SVC"},
)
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
    assert (model.expansion_.observables is not None) == (columns == 2)
    np.testing.assert_allclose(model.decision_function(X), reference.decision_function(gram), atol=5e-3)
    assert (model.predict(X) == reference.predict(gram)).all()
    np.testing.assert_allclose(model.decision_function(X[:3]), model.decision_function(X)[:3], atol=1e-9)


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_both_hinge_solvers_give_svcs_solution(classes):
    X, y = blobs(classes, 200, spread=6)
    gram, codes = rbf_kernel(X, gamma=3), 2 * y  # a fold may lack some classes
    weights, rows = np.random.default_rng(0).uniform(0.1, 3, 200), np.arange(20, 200)
    entries = gram[:, rows]
    for C in 0.001, 1, 30:
        training = entries[rows], codes[rows], C * weights[rows]
        searched = solvers.fit_trial(*training, "hinge")
        reference = SVC(kernel="precomputed", decision_function_shape="ovo").fit(*training)
        expected, final = reference.decision_function(entries), solvers.fit_svm(*training)
        outputs = final.outputs(entries[:, final.support])
        np.testing.assert_allclose(outputs.squeeze(), expected, atol=1e-9)
        np.testing.assert_allclose(searched.outputs(entries).squeeze(), expected, atol=0.02)
        reference.set_params(decision_function_shape="ovr", break_ties=True)
        assert (final.class_scores(outputs, 2 * classes).argmax(axis=1) == reference.predict(entries)).all()


@pytest.mark.parametrize("classes", [2, 3])
def test_the_squared_hinge_is_linear_svcs_on_a_linear_kernel(classes):
    X, y = blobs(classes, spread=6)
    weights = np.linspace(0.5, 2, 90)
    solution = solvers.fit_svm(X @ X.T, y, 3 * weights, "squared_hinge")
    # With so large a scaling, `LinearSVC` hardly penalises its intercept.
    reference = LinearSVC(C=3, intercept_scaling=300, tol=1e-9, dual=False).fit(X, y, weights)
    found = solution.decisions(solution.outputs(X @ X[solution.support].T), classes)
    np.testing.assert_allclose(found, reference.decision_function(X), atol=5e-3)


def test_stages_give_the_model_of_all_rows_or_of_as_many_as_fit():
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (3000, 2))
    y = np.hypot(*X.T) + random.normal(0, 0.03, 3000) > 0.8
    model = qlab.QSVM("rbf", bandwidth=2, C=3, loss="squared_hinge")
    full = model.fit(X, y).predict(X)
    scores, support = model.decision_function(X), model.support_
    assert len(support) < 1000
    np.testing.assert_allclose(
        model.set_params(max_rows=1500).fit(X, y).decision_function(X), scores, atol=0.03
    )
    assert len(model.set_params(max_rows=300).fit(X, y).support_) <= 300
    assert np.mean(model.predict(X) == full) > 0.98
    np.testing.assert_array_equal(model.expansion_.anchors, X[model.support_])


def test_repeated_rows_take_no_room_in_the_stages():
    random = np.random.default_rng(0)
    X = random.integers(3, size=(2000, 2))
    y = X.sum(axis=1) + random.normal(size=2000) > 2
    model = qlab.QSVM("rbf", bandwidth=1, C=1, loss="squared_hinge")
    expected = model.fit(X, y).decision_function(X)
    np.testing.assert_allclose(
        model.set_params(max_rows=50).fit(X, y).decision_function(X), expected, atol=0.01
    )


def test_a_projected_kernel_is_trained_as_one_and_takes_its_scale_from_the_training_rows(tmp_path):
    X, y = blobs(columns=2, spread=4)
    x, w, circuit = ParameterVector("x", 2), ParameterVector("w", 2), QuantumCircuit(2)
    for qubit in range(2):
        circuit.ry(w[qubit] * x[qubit], qubit)
    circuit.cx(0, 1)
    kernel = qlab.ProjectedKernel(circuit, gamma="scale")
    model = qlab.QSVM(kernel, weights=w, steps=3, bandwidth=1, C=1).fit(X, y)
    expected = qlab.quantum.train_kernel(kernel, w, X, y, steps=3).with_scale(X)
    np.testing.assert_allclose(model.kernel_(X[:9]), expected(X[:9]), atol=1e-12)
    model.save(tmp_path / "model")
    loaded = qlab.load(tmp_path / "model")
    assert loaded.kernel_.gamma == pytest.approx(expected.gamma)
    np.testing.assert_array_equal(loaded.kernel_.weights_, expected.weights_)
    np.testing.assert_allclose(loaded.decision_function(X[:1]), model.decision_function(X)[:1], atol=1e-9)
    with pytest.raises(ValueError, match="trained on other columns"):
        qlab.make_classifier(feature_map=loaded.kernel_).fit(X, y)


def test_tuning_equals_a_grid_search_and_builds_each_matrix_once(monkeypatch):
    X, y = blobs(spread=7)
    built, evaluate = [], FidelityKernel.evaluate
    monkeypatch.setattr(FidelityKernel, "evaluate", lambda *given: built.append(1) or evaluate(*given))
    model = qlab.QSVM(bandwidth=[0.1, 1], C=[0.5, 50]).fit(X, y)
    assert len(built) == 3  # one for each bandwidth, and one to train on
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
    np.testing.assert_allclose(qiskit_gram(qlab.feature_map("packed", 4), X, X), gaussian, atol=1e-3)


def test_identical_rows_predict_the_commoner_class():
    assert qlab.QSVM().fit(np.ones((9, 2)), [0] * 3 + [1] * 6).predict([[1, 1]]) == [1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"C": 0}, "C must be a positive"),
        ({"bandwidth": "wide"}, "bandwidth must be a positive"),
        ({"feature_map": "zzz"}, "Did you mean .zz."),
        ({"feature_map": qlab.feature_map("packed", 3)}, "3 columns, but the circuit has 6"),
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


def test_sample_weight_is_svcs():
    X, y = blobs(spread=6)
    weights = np.random.default_rng(0).integers(4, size=90)
    gram, kept = qlab.FidelityKernel(qlab.feature_map("zz", 3), bandwidth=0.5)(X), weights > 0
    reference = SVC(kernel="precomputed", C=2).fit(gram[kept][:, kept], y[kept], weights[kept])
    model = qlab.QSVM(bandwidth=0.5, C=2).fit(X, y, weights)
    np.testing.assert_allclose(
        model.decision_function(X), reference.decision_function(gram[:, kept]), atol=5e-3
    )
    assert kept[model.support_].all()
    with pytest.raises(ValueError, match="no negative weight"):
        model.fit(X, y, weights - 1)
    with pytest.raises(ValueError, match="no negative weight"):
        model.set_params(class_weight={0: -1}).fit(X, y)


@pytest.mark.parametrize("landmarks", [None, 20])
def test_tuning_follows_sample_weight(landmarks):
    X, y = blobs(spread=0.5)
    noisy = np.where(np.arange(90) < 50, 1 - y, y)
    model = qlab.QSVM(landmarks=landmarks).fit(X, noisy, np.where(noisy == y, 1, 1e-4))
    assert model.score(X, y) == 1
    assert model.trials_.max(axis=None) > 0.99


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("landmarks", [None, 90])
def test_squared_loss_is_kernel_ridge(classes, landmarks):
    X, y = blobs(classes, spread=6)
    weights, targets = np.linspace(0.5, 2, 90), 2 * np.eye(classes)[y] - 1
    mean, gram = np.average(targets, 0, weights), qlab.FidelityKernel(qlab.feature_map("zz", 3))(X)
    expected = (
        KernelRidge(1 / 4, kernel="precomputed").fit(gram, targets - mean, weights).predict(gram) + mean
    )
    model = qlab.QSVM(bandwidth=1, C=4, loss="squared", landmarks=landmarks).fit(X, y, weights)
    np.testing.assert_allclose(
        model.decision_function(X), expected[:, 1] if classes == 2 else expected, atol=1e-5
    )


def test_squared_loss_bears_shot_noise():
    X, y = blobs(spread=1)
    assert qlab.QSVM(loss="squared", shots=100).fit(X[:60], y[:60]).score(X[60:], y[60:]) > 0.9


@pytest.mark.parametrize("kind", [qlab.FidelityKernel, qlab.ProjectedKernel])
def test_takes_either_kernel_with_its_settings(kind):
    X, y = blobs(spread=6)
    kernel = kind(qlab.feature_map("zz", 3), bandwidth=0.4)
    model = qlab.QSVM(kernel, C=2).fit(X, y)
    expected = SVC(kernel=kernel, C=2).fit(X, y).decision_function(X)
    np.testing.assert_allclose(model.decision_function(X), expected, atol=5e-3)
    search = GridSearchCV(qlab.QSVM(kernel, C=2), {"feature_map__bandwidth": [0.2, 30]}, cv=3).fit(X, y)
    assert search.best_estimator_.bandwidth_ == 0.2
    assert kernel.bandwidth == 0.4


def test_the_class_to_detect_follows_names_and_not_their_order():
    X, y = blobs()
    model = qlab.QSVM(bandwidth=1, C=1)
    assert model.fit(X, np.array(["normal", "attack"])[y]).positive_ == "attack"
    assert model.fit(X, pd.Series(y, name="legitimate")).positive_ == 0
    assert model.set_params(positive=0).fit(X, y).positive_ == 0
