import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.svm import SVC

import qlab
from qlab._base.metrics import rate
from qlab.pe import load_corpus, score_files


def test_scores_belong_to_their_files_and_agree_with_predict(folder):
    table, corpus = load_corpus("generated", 60, seed=1).table("histogram"), qlab.read_pe(folder)
    models = {"svm": SVC(C=100), "forest": RandomForestClassifier(10, random_state=0)}
    for model in models.values():
        model.fit(table.X, table.y)
    scores = score_files(corpus, models, table.X.columns)
    assert scores["svm score"].is_monotonic_decreasing
    scores = scores.sort_index()
    assert scores[["name", "hash"]].equals(corpus.files[["name", "hash"]])
    for name, model in models.items():
        predicted = model.predict(corpus.features("histogram"))
        assert set(predicted) == {0, 1} and (scores[f"{name} flags"] == predicted).all()


def test_nothing_to_score_and_three_classes_are_named(folder, tmp_path):
    corpus = qlab.read_pe(folder)
    X = corpus.features("headers")
    models = {"svm": SVC().fit(X, np.arange(12) % 3)}
    with pytest.raises(ValueError, match="2 classes, and svm has 3"):
        score_files(corpus, models, X.columns)
    (tmp_path / "none").mkdir()
    with pytest.raises(ValueError, match="nothing to score"):
        score_files(qlab.read_pe(tmp_path / "none"), models, X.columns)


def test_rates_carry_wilsons_interval():
    none_of_12 = rate([False] * 12)
    assert (none_of_12["value"], none_of_12["high"]) == pytest.approx((0, 1.96**2 / (12 + 1.96**2)), abs=1e-4)
    assert np.isnan(rate([])["value"])
