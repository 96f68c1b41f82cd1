import numpy as np
import pytest
from sklearn.datasets import make_blobs
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

import qlab
from qlab.quantum.kernel import FidelityKernel
from qlab.svm.nystroem import LandmarkSVC, choose_landmarks, fit_on_landmarks, whitening


def problem(classes=2, rows=400):
    X, y = make_blobs(rows, 4, centers=classes, cluster_std=5, random_state=0)
    return X / 60, y


@pytest.mark.parametrize("classes", [2, 3])
def test_equals_scikit_learns_nystroem_and_linear_svm(classes):
    X, y = problem(classes)
    kernel, marks = FidelityKernel(qlab.feature_map("zz", 4)), choose_landmarks(X, 25)
    square, tall = kernel(X[marks]), kernel(X, X[marks])
    nystroem = Nystroem("precomputed", n_components=25).fit(square)
    features = tall @ nystroem.normalization_.T
    reference = LinearSVC(C=3, tol=1e-10).fit(features, y).decision_function(features)
    on_matrices = LandmarkSVC(C=3).fit(tall, y, square)
    np.testing.assert_allclose(on_matrices.decision_function(tall), reference, atol=2e-3)
    on_rows = qlab.QSVM(bandwidth=1, C=3, landmarks=25).fit(X, y)
    np.testing.assert_allclose(on_rows.decision_function(X), reference, atol=2e-3)
    assert (on_rows.predict(X) == on_matrices.predict(tall)).all()


def test_training_computes_rows_times_landmarks_entries(monkeypatch):
    sizes, from_states = [], FidelityKernel.from_states

    def counted(*given):
        matrix = from_states(*given)
        sizes.append(matrix.size)
        return matrix

    monkeypatch.setattr(FidelityKernel, "from_states", counted)
    qlab.QSVM(bandwidth=1, C=1, landmarks=20).fit(*problem())
    assert sum(sizes) == 400 * 20 + 20 * 20


def test_shot_noise_is_not_magnified():
    X, y = problem(rows=900)
    marks, scores, ranks = choose_landmarks(X[:300], 120), [], []
    for shots in None, 200:
        kernel = FidelityKernel(qlab.feature_map("zz", 4), bandwidth=0.3, shots=shots, seed=0)
        square, tall = kernel(X[marks]), kernel(X, X[marks])
        scores.append(LandmarkSVC(C=10).fit(tall[:300], y[:300], square).score(tall[300:], y[300:]))
        ranks.append(whitening(square).shape[1])
    assert ranks[1] < ranks[0] / 2
    assert scores[1] > scores[0] - 0.03


def test_landmarks_are_distinct_rows_and_reach_small_clusters():
    X = np.vstack([np.random.default_rng(0).normal(size=(500, 2)), [[100, 100]] * 2])
    assert (choose_landmarks(X, 5) >= 500).sum() == 1
    assert len(choose_landmarks(np.tile(np.eye(3), (10, 1)), 20)) == 3


def test_matrices_of_the_wrong_shape_are_named():
    with pytest.raises(ValueError, match="must be square"):
        LandmarkSVC().fit(np.ones((4, 2)), [0, 1, 0, 1], np.ones((2, 3)))
    with pytest.raises(ValueError, match="3 columns, but there are 2 landmarks"):
        LandmarkSVC().fit(np.ones((4, 3)), [0, 1, 0, 1], np.eye(2))


@pytest.mark.parametrize("noise", [0, 0.05])
def test_least_squares_is_ridge_regression_on_the_whitened_features(noise):
    X, y = make_blobs(200, centers=2, random_state=0)
    entries = np.exp(-(((X[:, None] - X[:40]) ** 2).sum(axis=2)))
    entries += noise * np.random.default_rng(0).normal(size=entries.shape)
    among = (entries[:40] + entries[:40].T) / 2
    solution = fit_on_landmarks([entries], among, y, np.full(200, 5.0), "squared")
    weights, mean = solution.weights, solution.intercept
    features = entries @ whitening(among)
    ridge = Ridge(1 / 5, fit_intercept=False).fit(features, 2 * y - 1 - mean)
    np.testing.assert_allclose(entries @ weights[:, 0], ridge.predict(features), atol=1e-6)
