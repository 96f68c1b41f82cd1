"""From a fitted classifier to its predictions on measured values."""

import numpy as np
import pandas as pd
import pytest
from qiskit.circuit import ParameterVector
from sklearn.base import clone
from sklearn.datasets import make_blobs, make_moons
from sklearn.exceptions import NotFittedError
from sklearn.svm import SVC

import qlab
from qlab import hardware
from qlab.hardware.planning import PLAIN
from qlab.svm import MeasuredClassifier

X, CODES = make_moons(70, noise=0.15, random_state=0)
Y = np.array(["benign", "attack"])[CODES]
TRAIN, NEW = slice(40), slice(40, None)


def measure(model, folder, X=X, y=Y, **options):
    model.fit(X[TRAIN], y[TRAIN])
    measured = MeasuredClassifier(model, X[TRAIN], y[TRAIN], folder=folder, **{"backend": 0.002} | options)
    measured.submit()
    measured.submit(X[NEW])
    return measured


@pytest.mark.parametrize("method", ["pairs", "states"])
def test_the_refitted_svm_is_scikit_learns_on_the_measured_matrices(folder, method):
    model = qlab.QSVM(bandwidth=0.2, C=10, class_weight={"attack": 3, "benign": 1})
    measured = measure(model, folder, method=method, shots=20_000)
    reference = SVC(kernel="precomputed", C=10, class_weight=model.class_weight)
    reference.fit(measured.collect().train, Y[TRAIN])
    new, entries = measured.collect(X[NEW]), np.zeros((30, 40))
    entries[:, measured.support_] = new.test
    np.testing.assert_allclose(
        measured.decision_function(X[NEW]), reference.decision_function(entries), atol=0.01
    )
    assert measured.score(X[NEW], model.predict(X[NEW])) > 0.9
    assert len(new.plan.method) == (30 * len(reference.support_) if method == "pairs" else 30) < 30 * 40


def test_a_large_penalty_is_lowered_where_it_would_magnify_the_noise_of_pairs(folder, monkeypatch):
    model = qlab.QSVM(bandwidth=0.2, C=1000)
    assert measure(model, folder / "states", method="states").C_ == 1000
    lowered = [measure(model, folder / f"lowered {seed}", seed=seed) for seed in range(3)]
    monkeypatch.setattr("qlab.svm.measured.MOST_SCORE_NOISE", np.inf)
    kept = [measure(model, folder / f"kept {seed}", seed=seed) for seed in range(3)]
    assert all(ours.C_ < theirs.C_ == 1000 for ours, theirs in zip(lowered, kept, strict=True))
    ours, theirs = (np.mean([each.score(X[NEW], Y[NEW]) for each in side]) for side in (lowered, kept))
    assert ours > theirs + 0.1


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (qlab.QSVM("projected", bandwidth=0.3, C=1), None),
        (qlab.QSVM(bandwidth=0.2, C=1, landmarks=8), "pairs"),
        (qlab.QSVM(bandwidth=0.2, C=1, loss="squared"), "states"),
        (qlab.make_classifier(2), "states"),
    ],
)
def test_each_kind_of_model_keeps_its_answers_among_three_classes(folder, model, method):
    rows, y = make_blobs(70, centers=[[0, 0], [2, 0], [0, 2]], cluster_std=0.3, random_state=0)
    measured = measure(model, folder, rows, y, method=method)
    assert measured.score(rows[NEW], model.predict(rows[NEW])) > 0.9


@pytest.mark.parametrize("names", [["benign", "attack"], ["benign", "malware"]])
def test_a_threshold_is_kept(folder, names):
    y = np.array(names)[CODES]
    measured = measure(model := qlab.make_classifier(2, bandwidth=1, C=1), folder, y=y, method="states")
    model.calibration_, model.threshold_ = {"source": "a test"}, 1e6
    assert set(measured.predict(X[NEW])) == set(model.predict(X[NEW])) == {"benign"}


def test_sample_weights_are_kept_and_rows_without_weight_are_not_measured(folder):
    weights = np.arange(40) % 4
    model = qlab.QSVM(bandwidth=0.2, C=10).fit(X[TRAIN], Y[TRAIN], weights)
    options = {"backend": 0.0, "shots": 10**6, "sample_weight": weights}
    measured = MeasuredClassifier(model, X[TRAIN], Y[TRAIN], folder=folder, **options)
    with pytest.raises(ValueError, match="fitted with sample_weight"):
        MeasuredClassifier(model, X[TRAIN], Y[TRAIN], folder=folder)
    with pytest.raises(ValueError, match="40 rows"):
        MeasuredClassifier(model, X[TRAIN], Y[TRAIN], folder=folder, sample_weight=weights[1:])
    assert len(measured.submit().plan.inputs.train) == 30 and weights[measured.support_].all()
    measured.submit(X[40:44])
    np.testing.assert_allclose(
        measured.decision_function(X[40:44]), model.decision_function(X[40:44]), atol=0.15
    )


@pytest.mark.parametrize("method", ["pairs", "states"])
def test_rows_that_were_paid_for_are_found_in_any_order_and_across_runs(folder, method):
    measured = measure(qlab.QSVM(bandwidth=0.2, C=1), folder, method=method)
    measured.submit(more := X[:3] + 0.1)
    scores = np.r_[measured.decision_function(X[NEW]), measured.decision_function(more)]
    chosen = [31, 4, 29, 4, 30]
    np.testing.assert_allclose(measured.decision_function(np.vstack([X[NEW], more])[chosen]), scores[chosen])
    with pytest.raises(hardware.IncompleteRun, match="1 of the 4 rows"):
        measured.predict(np.vstack([more, [9, 9]]))


@pytest.mark.parametrize("options", [{"method": "pairs"}, {"method": "states"}, {"landmarks": 8}])
def test_no_row_is_paid_for_twice(folder, options):
    model = qlab.QSVM(bandwidth=0.2, C=1, landmarks=options.get("landmarks"))
    measured = measure(model, folder, method=options.get("method"))
    mixed = np.vstack([X[50:], X[:2] + 0.1, X[TRAIN]])  # sent but not collected, new, and training rows
    assert measured.plan(X[NEW][::-1]).qpu_seconds == 0 and not measured.submit(X[45:50]).jobs
    sent = measured.submit(mixed)
    np.testing.assert_allclose(sent.plan.inputs.test, model.angles(X[:2] + 0.1))
    assert not measured.submit(mixed).jobs
    exact = model.kernel_(model.angles(mixed), model.angles(X[measured.support_]))
    np.testing.assert_allclose(measured.collect(mixed).test, exact, atol=0.08)
    assert measured.score(mixed, model.predict(mixed)) > 0.9


def test_a_cancelled_run_does_not_hide_the_same_rows_in_a_finished_one(folder):
    measured = measure(qlab.QSVM(bandwidth=0.2, C=1), folder, method="states")
    hardware.cancel(measured.submit(more := np.vstack([X[40:43], [9, 9]])).folder)
    np.testing.assert_allclose(measured.decision_function(X[40:43]), measured.decision_function(X[NEW])[:3])
    with pytest.raises(hardware.IncompleteRun, match=r"(?s)1 of the 4 rows.*1 cancelled"):
        measured.predict(more)
    assert len(measured.submit([[9, 9], [8, 8]]).plan.inputs.test) == 2 == len(measured.predict(more[2:]))


@pytest.mark.parametrize("method", ["pairs", "states"])
def test_a_model_with_landmarks_measures_only_the_pairs_with_those(folder, method):
    model = qlab.QSVM(bandwidth=0.4, C=1, landmarks=8)
    measured = measure(model, folder, method=method, backend=0.0, shots=10**6)
    items = [len(measured.collect(rows).plan.method) for rows in (None, X[NEW])]
    assert items == ([8 * 7 // 2 + 32 * 8, 30 * 8] if method == "pairs" else [40, 30])
    assert measured.support_.tolist() == model.support_.tolist()
    np.testing.assert_allclose(measured.decision_function(X[NEW]), model.decision_function(X[NEW]), atol=0.05)


def test_training_rows_get_the_angles_that_the_model_was_fitted_on(folder):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"size": random.random(200), "host": [f"h{n}" for n in random.integers(40, size=200)]}
    )
    y = table["size"] + table.host.str[1:].astype(int) % 2 > 1
    model = qlab.make_classifier(2, bandwidth=1, C=1).fit(table, y)
    planned = MeasuredClassifier(model, table, y, folder=folder, backend=0.0, method="states").plan().inputs
    np.testing.assert_allclose(planned.train, clone(model.encoder_).fit_transform(table, y))
    assert not np.allclose(planned.train, model.angles(table), atol=1e-3)
    some = MeasuredClassifier(model, table[:50], y[:50], folder=folder, backend=0.0).plan().inputs
    np.testing.assert_allclose(some.train, model.angles(table[:50]))


def test_a_stored_model_with_trained_weights_is_measured(folder, tmp_path):
    x, w = ParameterVector("x", 2), ParameterVector("w", 2)
    circuit = qlab.feature_map("z", 2, reps=1).assign_parameters(x)
    circuit.ry(w[0], 0)
    circuit.rxx(w[1], 0, 1)
    circuit.compose(qlab.feature_map("z", 2, reps=1).assign_parameters(x), inplace=True)
    qlab.make_classifier(feature_map=circuit, weights=w, steps=3).fit(X, Y).save(tmp_path / "model.npz")
    model = qlab.load(tmp_path / "model.npz")
    measured = MeasuredClassifier(model, X, Y, folder=folder, backend=0.002, method="states")
    measured.submit()
    np.testing.assert_allclose(measured.collect().train, model.kernel_(model.angles(X)), atol=0.06)
    assert not measured.submit(X[measured.support_]).jobs  # their states are stored already


def test_only_submit_spends_quota_and_a_later_process_finds_the_runs(ibm, folder):
    model = qlab.QSVM(bandwidth=0.2, C=1).fit(X[:8], Y[:8])

    def opened(rows=X[:8]):
        options = {"backend": "ibm_manila", "method": "states", "shots": 200, "budget_seconds": 20} | PLAIN
        return MeasuredClassifier(model, rows, Y[:8], folder=folder, **options)

    assert opened().plan().jobs == 1
    with pytest.raises(hardware.IncompleteRun, match=r"Only submit\(\) sends"):
        opened().predict(X[NEW])
    opened().submit()
    with pytest.raises(hardware.IncompleteRun, match="1 queued"):
        opened().submit(X[NEW])
    ibm.finish()
    with pytest.raises(hardware.IncompleteRun, match=r"Only submit\(X\) sends"):
        opened().score(X[NEW], Y[NEW])
    with pytest.raises(hardware.BudgetError):
        opened().submit(X[NEW], budget_seconds=3)
    assert len(ibm.jobs) == 1
    opened().submit(X[NEW], budget_seconds=60)
    opened().submit(X[NEW] + 1e-13, budget_seconds=60)
    ibm.finish()
    assert opened().score(X[NEW], model.predict(X[NEW])) > 0.85 and len(ibm.jobs) == 2
    with pytest.raises(ValueError, match="the training rows"):
        opened(X[:8][::-1]).predict(X[NEW])


def test_what_cannot_be_measured_is_refused(folder):
    with pytest.raises(NotFittedError):
        MeasuredClassifier(qlab.QSVM(), X, Y, folder=folder)
    for model in (qlab.QSVM("rbf", bandwidth=1, C=1), SVC()):
        with pytest.raises(ValueError, match="with a quantum kernel"):
            MeasuredClassifier(model.fit(X, Y), X, Y, folder=folder)
    model = qlab.QSVM(bandwidth=1, C=1).fit(X, Y)
    with pytest.raises(ValueError, match="but the model has"):
        MeasuredClassifier(model, X, CODES, folder=folder)
    with pytest.raises(TypeError, match="MeasuredClassifier"):
        hardware.plan(model, X)
