import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from qlab.svm.folds import Splitter, stratified_folds
from qlab.svm.scoring import corrected_interval, fold_scores

ROWS = np.arange(60)
small_codes = st.lists(st.integers(0, 9), min_size=60, max_size=60).map(np.array)


@given(small_codes)
def test_plain_folds_test_each_row_once_and_share_out_each_class(codes):
    folds = stratified_folds(codes, 5, 0)
    assert sorted(np.concatenate([test for _, test in folds])) == list(ROWS)
    assert all(sorted([*train, *test]) == list(ROWS) for train, test in folds)
    assert np.ptp([np.bincount(codes[test], minlength=10) for _, test in folds], axis=0).max() <= 1


@pytest.mark.filterwarnings("error")
@given(small_codes, small_codes)
def test_no_group_is_on_both_sides(codes, groups):
    folds = Splitter(codes, groups=groups).split(ROWS, 4)
    assert bool(folds) == (len(set(groups)) > 1)
    assert not any(set(groups[train]) & set(groups[test]) for train, test in folds)


@given(small_codes)
def test_training_rows_are_strictly_earlier(times):
    folds = Splitter(ROWS % 2, times=times).split(ROWS, 3)
    assert all(times[train].max() < times[test].min() for train, test in folds)
    assert len(folds) <= 3


def test_periods_are_equally_long():
    folds = Splitter(ROWS % 2, times=ROWS[::-1]).split(ROWS, 5)
    assert [(len(train), len(test)) for train, test in folds] == [(10 * k, 10) for k in range(1, 6)]


@pytest.mark.parametrize("classes", [2, 4])
def test_scores_equal_scikit_learns(classes):
    random = np.random.default_rng(0)
    truth = np.minimum(random.integers(classes + 2, size=900), classes - 1)
    scores = np.eye(classes)[truth] + random.normal(size=(900, classes))
    found, predicted = fold_scores(truth, scores), scores.argmax(axis=1)
    codes = [1] if classes == 2 else range(classes)
    detections = []
    for code in codes:
        negatives = np.sort(scores[truth != code, code])[::-1]
        detections.append(np.mean(scores[truth == code, code] > negatives[len(negatives) // 100]))
    assert found == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(truth, predicted),
            "f1": metrics.f1_score(truth, predicted, labels=codes, average="macro"),
            "roc_auc": np.mean([metrics.roc_auc_score(truth == code, scores[:, code]) for code in codes]),
            "detection_at_1pct": np.mean(detections),
        }
    )


def test_a_fold_of_one_class_has_no_roc_curve():
    found = fold_scores(np.zeros(3, int), np.array([[1, 0]] * 3))
    assert found["accuracy"] == 1
    assert np.isnan([found["f1"], found["roc_auc"], found["detection_at_1pct"]]).all()


def test_interval_is_students_widened_by_nadeau_and_bengio():
    folds, means = stratified_folds(ROWS % 2, 5, 0), np.array([0.1, 0.3, 0.2, 0.0, 0.15])
    mean, low, high = corrected_interval([np.full(12, value) for value in means], np.ones((5, 12)), folds)
    plain = stats.ttest_1samp(means, 0).confidence_interval()
    assert mean == pytest.approx(0.15)
    assert high - low == pytest.approx((plain.high - plain.low) * np.sqrt(1 + 5 / 4))


def test_folds_that_agree_by_luck_are_no_proof():
    one_row_better = [np.eye(12)[0]] * 5
    mean, low, _ = corrected_interval(one_row_better, np.ones((5, 12)), stratified_folds(ROWS % 2, 5, 0))
    assert low < 0 < mean
