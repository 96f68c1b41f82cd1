import numpy as np
import pandas as pd
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import Statevector
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import recall_score
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.utils.estimator_checks import parametrize_with_checks

import qlab
from qlab.svm import classifier, encoding, qsvm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
both_kinds = pytest.mark.parametrize("qubits", [4, "all"])


def held_out(model, X, y):
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.4, stratify=y, random_state=0)
    return model.fit(X_train, y_train).score(X_test, y_test)


@parametrize_with_checks(
    [qlab.make_classifier(3, bandwidth=2, C=10), qlab.make_classifier("all", bandwidth=2, C=10)]
)
def test_scikit_learn_accepts_it(estimator, check):
    check(estimator)


@both_kinds
def test_a_messy_table_is_learnt(qubits):
    random, rows = np.random.default_rng(0), 300
    y = random.integers(2, size=rows)
    X = pd.DataFrame(
        {
            "heavy": np.exp(20 * (5 * y + random.normal(size=rows))),
            "gaps": np.where(random.random(rows) < 0.5, np.nan, 1.0),
            "empty": np.nan,
            "constant": 1,
            "infinite": np.where(random.random(rows) < 0.1, np.inf, random.normal(size=rows)),
            "text": random.choice(["a", "b", None], rows),
            "hash": [f"{row:x}h" for row in range(rows)],
            "date": pd.date_range("2020", periods=rows, tz="UTC"),
            "nullable": pd.array(random.choice([1, 2, None], rows), "Int64"),
        }
    )
    assert held_out(qlab.make_classifier(qubits), X, np.array(["normal", "attack"])[y]) > 0.96


@pytest.mark.parametrize("kind", ["text", "empty cells", "marked numbers", "many words", "date"])
@both_kinds
def test_each_kind_of_column_can_carry_the_signal(kind, qubits):
    random = np.random.default_rng(0)
    y, noise = random.integers(2, size=600), random.random(600)
    column = {
        "text": np.where(y, "tcp", "udp"),
        "empty cells": np.where(y, np.nan, noise),
        "marked numbers": np.where(noise < 0.02, "?", (y + noise).astype(str)),
        "many words": [f"host{number}" for number in 2 * random.integers(30, size=600) + y],
        "date": pd.Timestamp("2020") + pd.to_timedelta(y + noise, "D"),
    }[kind]
    assert held_out(qlab.make_classifier(qubits, C=10), pd.DataFrame({"column": column}), y) > 0.93


def test_several_classes_and_more_angles_than_columns():
    assert held_out(qlab.make_classifier(), *load_wine(return_X_y=True)) > 0.95


def test_one_useful_column_is_not_drowned_by_useless_ones():
    X = np.random.default_rng(0).random((800, 12))
    assert held_out(qlab.make_classifier(), X, (8 * X[:, 0]).astype(int) % 2) > 0.85


def test_a_rare_class_is_detected():
    y = np.arange(2000) % 25 == 0
    X = np.random.default_rng(0).normal(size=(2000, 4)) + 1.2 * y[:, None]
    lifted, plain = (
        recall_score(
            y[600:], qlab.make_classifier(class_weight=weight).fit(X[:600], y[:600]).predict(X[600:])
        )
        for weight in ("auto", None)
    )
    assert lifted > plain + 0.1


def test_tuning_scores_on_noise_are_at_chance_although_the_encoder_reads_labels():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(120, 150)), np.arange(120) % 2
    model = qlab.make_classifier().fit(X, y)
    leaky = qlab.QSVM(model.svm_.feature_map).fit(model.encoder_.transform(X), y)
    assert leaky.trials_.max(axis=None) > 0.72
    assert model.svm_.trials_.max(axis=None) < 0.65


@pytest.mark.parametrize(
    ("X", "y"),
    [
        ([[0.0], [1.0]], np.array([0, 1], object)),
        ([[0], [1], [2], [9], [20]], list("aaabc")),
        ([[1, 1]] * 4 + [[1, 2]], [1, 1, 1, 1, 0]),
    ],
)
@both_kinds
def test_tiny_tables(X, y, qubits):
    assert qlab.make_classifier(qubits).fit(X, y).predict(X[:1]) == y[:1]


def test_a_table_of_constants_and_free_text_is_refused():
    X = pd.DataFrame({"version": 4, "note": [f"seen on day {day}" for day in range(20)]})
    with pytest.raises(ValueError, match=r"constant.*'version'.*free text.*'note'"):
        qlab.make_classifier("all").fit(X, np.arange(20) % 2)


@both_kinds
def test_long_tables_use_samples_blocks_and_landmarks(monkeypatch, qubits):
    monkeypatch.setattr(classifier, "FULL_KERNEL_ROWS", 100)
    monkeypatch.setattr(classifier, "AUTO_LANDMARKS", {"hinge": 60})
    monkeypatch.setattr(classifier, "MOST_ROWS", 60)
    monkeypatch.setattr(encoding, "LEARNING_ROWS", 80)
    monkeypatch.setattr(encoding, "BLOCK_ROWS", 32)
    monkeypatch.setattr(classifier, "BLOCK_ROWS", 32)
    model = qlab.make_classifier(qubits)
    assert held_out(model, *load_wine(return_X_y=True)) > 0.93
    assert 20 < len(model.svm_.support_) <= 60


def test_grid_search_over_maps():
    grid = {"feature_map": ["packed", "z"]}
    search = GridSearchCV(qlab.make_classifier(3, C=10), grid, cv=2).fit(*load_wine(return_X_y=True))
    assert search.cv_results_["mean_test_score"].min() > 0.9


def test_clamp_accuracy_with_the_full_kernel_and_a_fifth_of_its_entries(public_data):
    from qlab.svm.paper import balanced_split

    table, scores = qlab.datasets.load_table("clamp").deduplicate(), []
    for seed in range(2):
        train, test = balanced_split(table.y, 2000, 1000, seed)
        models = (qlab.make_classifier(landmarks=count) for count in (None, 190))
        fitted = (model.fit(table.X.iloc[train], table.y.iloc[train]) for model in models)
        scores.append([model.score(table.X.iloc[test], table.y.iloc[test]) for model in fitted])
    full, landmarks = np.mean(scores, axis=0)
    assert full >= 0.96
    assert landmarks >= full - 0.01


def test_all_columns_match_boosted_trees_on_clamp(public_data):
    table = qlab.datasets.load_table("clamp").deduplicate()
    X, X_test, y, y_test = train_test_split(table.X.dropna(axis=1), table.y, train_size=2000, random_state=0)
    models = qlab.make_classifier("all"), HistGradientBoostingClassifier()
    ours, trees = (model.fit(X, y).score(X_test, y_test) for model in models)
    assert ours > trees - 0.002


@both_kinds
def test_a_table_of_a_few_flags_keeps_its_frequencies(qubits):
    random = np.random.default_rng(0)
    X = random.integers(2, size=(1000, 5))
    y = (X[:, 0] & X[:, 1] | X[:, 2]) ^ (random.random(1000) < 0.06)
    assert held_out(qlab.make_classifier(qubits), X, y) > 0.91


def test_the_closed_form_trains_the_model_that_the_simulator_would():
    X, y = load_wine(return_X_y=True)
    X[::9, 0] = np.nan
    model = qlab.make_classifier("all").fit(X[::2], y[::2])
    simulated = (
        clone(model.svm_).set_params(bandwidth=model.svm_.bandwidth_).fit(model.angles(X[::2]), y[::2])
    )
    expected = simulated.decision_function(model.angles(X))
    np.testing.assert_allclose(model.decision_function(X), expected, atol=5e-3)
    np.testing.assert_allclose(model.svm_.decision_function(model.angles(X)), model.decision_function(X))


def test_the_wide_model_is_its_circuit():
    X = np.random.default_rng(0).integers(4, size=(60, 3))
    model = qlab.make_classifier("all", bandwidth=1.5, C=10).fit(X, X.sum(axis=1) > 4)
    assert model.kernel_.circuit.num_qubits == 9  # three steps in each column
    bound = (model.kernel_.circuit.assign_parameters(1.5 * row) for row in model.angles(X).astype(float))
    states = np.array([Statevector(circuit).data for circuit in bound])
    solution = model.svm_.expansion_.solution
    expected = np.abs(states.conj() @ states[solution.support].T) ** 2 @ solution.weights + solution.intercept
    np.testing.assert_allclose(model.decision_function(X), expected[:, 0], atol=1e-9)


@pytest.mark.parametrize("qubits", [3, "all"])
@pytest.mark.parametrize("feature_map", ["zz", "projected", "rbf"])
def test_other_kernels_and_the_classical_twin(qubits, feature_map):
    X, y = load_wine(return_X_y=True)
    model = qlab.make_classifier(qubits, feature_map=feature_map, C=10)
    assert held_out(model, X[:, [0, 6, 9]], y) > 0.87


def trainable():
    x, w, circuit = ParameterVector("x", 2), ParameterVector("w", 4), QuantumCircuit(2)
    for qubit in range(2):
        circuit.ry(w[qubit] * x[qubit], qubit)
        circuit.rz(w[2 + qubit] + x[qubit], qubit)
    circuit.cx(0, 1)
    return circuit, w


def test_weights_never_silently_become_data():
    X, y = load_wine(return_X_y=True)
    circuit, _ = trainable()
    for feature_map in circuit, qlab.FidelityKernel(circuit):
        with pytest.raises(ValueError, match="some may be weights"):
            qlab.make_classifier(2, feature_map=feature_map).fit(X, y)
    model = qlab.make_classifier(feature_map=qlab.feature_map("packed", 3), bandwidth=1, C=1).fit(X, y)
    assert model.angles(X).shape[1] == 6


def test_a_circuit_with_one_family_of_parameters_takes_data_in_all_and_says_so():
    from qiskit.circuit.library import efficient_su2

    X, y = load_wine(return_X_y=True)
    with pytest.warns(UserWarning, match="Every parameter takes data"):
        model = qlab.make_classifier(feature_map=efficient_su2(2, reps=0), bandwidth=1, C=1).fit(X, y)
    assert model.angles(X).shape[1] == 4


def test_weights_are_trained_on_no_row_that_is_tested(monkeypatch):
    X, y = load_wine(return_X_y=True)
    circuit, w = trainable()
    sizes, train = [], qsvm.train_kernel
    monkeypatch.setattr(
        qsvm,
        "train_kernel",
        lambda *given, **named: sizes.append(len(given[2])) or train(*given, **named),
    )
    model = qlab.make_classifier(feature_map=circuit, weights=w, steps=5)
    assert cross_val_score(model, X, y, cv=2).mean() > 0.85
    assert sizes == [89, 23, 89, 23]  # a training fold, then its quarter that tuning never tests
    assert model.set_params(weights="w").fit(X, y).kernel_.num_features == 2
    assert model.kernel_.history_.max() > model.kernel_.history_[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"qubits": "many"}, 'if not "all", must be a whole number'),
        ({"qubits": 0}, "qubits.* must be"),
        ({"qubits": "all", "feature_map": "packed"}, "one angle a qubit"),
        ({"loss": "log"}, "Unknown loss"),
        ({"positive": 7}, "7"),
        ({"feature_map": "rbf", "shots": 10}, "no shots"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        qlab.make_classifier(**settings).fit(*load_wine(return_X_y=True))
