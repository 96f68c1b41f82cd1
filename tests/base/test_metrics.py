import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.model_selection import KFold

from qlab._base.metrics import classification_scores, cross_validation_interval, ranking_scores, wilson

FOLDS = list(KFold(5).split(np.arange(60)))
ONES = np.ones((5, 12))


@pytest.mark.parametrize("classes", [2, 4])
def test_scores_equal_scikit_learns(classes):
    random = np.random.default_rng(0)
    truth = np.minimum(random.integers(classes + 2, size=900), classes - 1)
    scores = (np.eye(classes)[truth] + random.normal(size=(900, classes))).round(1)  # with ties
    predicted, codes = scores.argmax(axis=1), [1] if classes == 2 else range(classes)
    assert classification_scores(truth, predicted, classes) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(truth, predicted),
            "f1": metrics.f1_score(truth, predicted, labels=codes, average="macro"),
            "f1_weighted": metrics.f1_score(truth, predicted, average="weighted"),
        }
    )
    areas = [metrics.roc_auc_score(truth == code, scores[:, code]) for code in codes]
    caught = []
    for code in codes:
        negatives = np.sort(scores[truth != code, code])[::-1]
        caught.append(np.mean(scores[truth == code, code] > negatives[int(0.05 * len(negatives))]))
    assert ranking_scores(truth, scores, 0.05) == pytest.approx([np.mean(areas), np.mean(caught)])


def test_no_detection_is_given_for_a_rate_that_the_rows_cannot_show():
    truth = np.arange(200) >= 100
    scores = np.column_stack([np.zeros(200), np.arange(200)])
    assert ranking_scores(truth, scores, 0.01) == [1, 1]
    assert np.isnan(ranking_scores(truth[1:], scores[1:], 0.01)[1])


def test_rates_carry_wilsons_interval():
    assert wilson(0, 12) == pytest.approx((0, 1.96**2 / (12 + 1.96**2)), abs=1e-4)
    assert wilson(0, 0) == (0, 1)


def test_rows_of_one_class_have_no_roc_curve():
    truth, scores = np.zeros(3, int), np.array([[1, 0]] * 3)
    found = classification_scores(truth, truth, 2)
    assert found["accuracy"] == 1
    assert np.isnan([found["f1"], *ranking_scores(truth, scores, 0.01)]).all()


def test_dependent_rows_get_nadeau_and_bengios_interval():
    means = np.array([0.1, 0.3, 0.2, 0.0, 0.15])
    mean, low, high = cross_validation_interval(means[:, None] * ONES, ONES, FOLDS, independent=False)
    plain = stats.ttest_1samp(means, 0).confidence_interval()
    assert mean == pytest.approx(0.15)
    assert high - low == pytest.approx((plain.high - plain.low) * np.sqrt(1 + 5 / 4))


def test_one_test_set_gets_the_paired_interval():
    gains = np.random.default_rng(0).integers(-1, 2, size=500)
    ends = cross_validation_interval([gains], [np.ones(500)], [(np.arange(500, 600), np.arange(500))])[1:]
    assert ends == pytest.approx(stats.ttest_1samp(gains, 0).confidence_interval(), abs=3e-4)


def test_repeats_and_copies_of_the_same_rows_are_no_new_evidence():
    gains = np.tile([1.0, 0, -1, 1], (5, 3))
    once = cross_validation_interval(gains, ONES, FOLDS)
    assert cross_validation_interval([*gains] * 2, [*ONES] * 2, FOLDS * 2) == pytest.approx(once)
    gains.sort()
    assert cross_validation_interval(gains, ONES, FOLDS, np.arange(60) // 3)[1] < 1.5 * once[1]


def test_folds_that_agree_by_luck_are_no_proof():
    mean, low, _ = cross_validation_interval([np.eye(12)[0]] * 5, ONES, FOLDS)
    assert low < 0 < mean
    assert cross_validation_interval(0 * ONES, ONES, FOLDS)[2] > 2 / 60
