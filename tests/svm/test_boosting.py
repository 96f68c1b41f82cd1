"""The search's boosted trees are scikit-learn's."""

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

from qlab.svm.boosting import staged_predictions


@pytest.mark.parametrize(
    ("classes", "leaves"), [([0, 1], 5), ([1, 3], 31), ([0, 2, 3, 4], 5), ([0, 1, 2], 31)]
)
def test_each_round_predicts_what_scikit_learn_does(classes, leaves):
    random = np.random.default_rng(leaves)
    X = random.integers(0, [2, 5, 12, 12], (400, 4)).astype(float)  # few values, so all are trained on
    X[:, 0] = 1  # a constant column
    noisy = X[:, 1] * X[:, 2] + random.normal(0, 8, 400)
    codes = np.array(classes)[noisy.argsort().argsort() * len(classes) // 400]
    weights = random.uniform(0.5, 2, 250)  # with equal ones, rounding would choose among tied splits
    settings = {"max_leaf_nodes": leaves, "min_samples_leaf": 7, "l2_regularization": 0.1}
    model = HistGradientBoostingClassifier(learning_rate=0.2, max_iter=12, **settings)
    ours = list(staged_predictions(model, X[:250], codes[:250], weights, X))
    theirs = list(model.fit(X[:250], codes[:250], weights).staged_predict(X))
    assert np.mean(np.equal(ours, theirs)) > 0.99
