import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from sklearn.metrics import recall_score
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.utils.estimator_checks import parametrize_with_checks

import qlab
from qlab.svm import classifier, encoding
from qlab.svm.encoding import TableEncoder
from qlab.svm.folds import never_tested, stratified_sample
from qlab.svm.labels import class_weights

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def held_out(model, X, y):
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.4, stratify=y, random_state=0)
    return model.fit(X_train, y_train).score(X_test, y_test)


@parametrize_with_checks([qlab.make_classifier(3, bandwidth=2, C=10), TableEncoder(2)])
def test_scikit_learn_accepts_it(estimator, check):
    check(estimator)


def test_a_messy_table_is_learnt():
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
    assert held_out(qlab.make_classifier(), X, np.array(["normal", "attack"])[y]) > 0.96


@pytest.mark.parametrize("kind", ["text", "empty cells", "marked numbers", "many words", "date"])
def test_each_kind_of_column_can_carry_the_signal(kind):
    random = np.random.default_rng(0)
    y, noise = random.integers(2, size=600), random.random(600)
    column = {
        "text": np.where(y, "tcp", "udp"),
        "empty cells": np.where(y, np.nan, noise),
        "marked numbers": np.where(noise < 0.02, "?", (y + noise).astype(str)),
        "many words": [f"host{number}" for number in 2 * random.integers(30, size=600) + y],
        "date": pd.Timestamp("2020") + pd.to_timedelta(y + noise, "D"),
    }[kind]
    assert held_out(qlab.make_classifier(3), pd.DataFrame({"column": column}), y) > 0.93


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
    codes = np.repeat([0, 1, 2], [120, 40, 10])
    assert class_weights("auto", np.arange(3), codes).tolist() == [1, 1, 2]


def test_tuning_scores_on_noise_are_at_chance_although_the_encoder_reads_labels():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(120, 150)), np.arange(120) % 2
    model = qlab.make_classifier().fit(X, y)
    leaky = qlab.QSVM(model.svm_.feature_map).fit(model.encoder_.transform(X), y)
    assert leaky.trials_.max(axis=None) > 0.72
    assert model.svm_.trials_.max(axis=None) < 0.65


def test_the_tuning_encoder_sees_no_label_that_is_tested(monkeypatch):
    seen, learn = [], TableEncoder.learn_from
    monkeypatch.setattr(TableEncoder, "learn_from", lambda *given: seen.append(given[3]) or learn(*given))
    X, y = load_wine(return_X_y=True)
    folds = qlab.make_classifier()._tuning_set(X, y, 5).folds
    assert len(folds) == 3
    assert len(never_tested(folds)) > 40
    assert not any(np.isin(test, seen[0]).any() for _, test in folds)


@pytest.mark.parametrize(
    ("X", "y"),
    [
        ([[0.0], [1.0]], np.array([0, 1], object)),
        ([[0], [1], [2], [9], [20]], list("aaabc")),
        ([[1, 1]] * 4, [1, 1, 1, 0]),
    ],
)
def test_tiny_and_constant_tables(X, y):
    assert qlab.make_classifier().fit(X, y).predict(X[:1]) == y[:1]


def test_long_tables_use_samples_blocks_and_landmarks(monkeypatch):
    monkeypatch.setattr(classifier, "FULL_KERNEL_ROWS", 100)
    monkeypatch.setattr(classifier, "AUTO_LANDMARKS", 40)
    monkeypatch.setattr(encoding, "LEARNING_ROWS", 80)
    monkeypatch.setattr(encoding, "BLOCK_ROWS", 32)
    model = qlab.make_classifier()
    assert held_out(model, *load_wine(return_X_y=True)) > 0.93
    assert len(model.svm_.support_) == 40


def test_a_sample_keeps_enough_of_a_rare_class():
    codes = np.repeat([0, 1, 2], [99_000, 995, 5])
    assert np.bincount(codes[stratified_sample(codes, 3000, 0)]).tolist() == [2970, 100, 5]


def test_a_row_is_encoded_alike_alone_and_with_unseen_values():
    X, y = load_wine(return_X_y=True, as_frame=True)
    encoder = TableEncoder(4)
    angles = encoder.fit_transform(X.assign(kind=np.resize(["a", "b"], len(X))), y)
    assert (angles.min(), angles.max()) == pytest.approx((0, 1))
    np.testing.assert_allclose(encoder.transform(X[:1].assign(kind="a")), angles[:1], atol=1e-12)
    assert np.abs(encoder.transform(X[:1].assign(kind="new", ash=np.nan, hue=1e300))).max() < 2
    with pytest.raises(ValueError, match="'ash' held numbers"):
        encoder.transform(X[:2].assign(kind="a", ash=["low", "high"]))


def test_grid_search_over_maps():
    grid = {"feature_map": ["packed", "z"]}
    search = GridSearchCV(qlab.make_classifier(3, C=10), grid, cv=2).fit(*load_wine(return_X_y=True))
    assert search.cv_results_["mean_test_score"].min() > 0.9


def test_clamp_accuracy_with_the_full_kernel_and_a_fifth_of_its_entries(public_data):
    from qlab.svm.paper import balanced_split

    table, scores = qlab.datasets.load_table("clamp"), []
    for seed in range(2):
        train, test = balanced_split(table.y, 2000, 1000, seed)
        models = (qlab.make_classifier(landmarks=count) for count in (None, 190))
        fitted = (model.fit(table.X.iloc[train], table.y[train]) for model in models)
        scores.append([model.score(table.X.iloc[test], table.y[test]) for model in fitted])
    full, landmarks = np.mean(scores, axis=0)
    assert full >= 0.96
    assert landmarks >= full - 0.01
