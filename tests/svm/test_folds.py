import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import StratifiedGroupKFold

from qlab.svm.folds import Splitter, class_weights, copy_groups, stratified_folds, stratified_sample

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


def test_many_groups_are_dealt_out_evenly_and_whole():
    groups = np.random.default_rng(0).integers(2000, size=5000)
    folds = Splitter(groups % 2, groups=groups).split(np.arange(5000), 5)
    assert not any(set(groups[train]) & set(groups[test]) for train, test in folds)
    assert all(400 < (groups[test] % 2).sum() < 600 and 900 < len(test) < 1100 for _, test in folds)


@pytest.mark.parametrize("columns", [3, 300])
def test_copies_stay_on_one_side(columns):
    X = np.random.default_rng(0).normal(size=(20, columns))[ROWS % 20]
    folds = Splitter.of(X, ROWS % 2, None, None, 0).split(ROWS, 4)
    assert len(folds) == 4
    assert not any(set(train % 20) & set(test % 20) for train, test in folds)
    assert copy_groups(X[:20]) is None


@pytest.mark.parametrize(("columns", "share"), [(7, 0.5), (25, 0.04)])
def test_rows_that_repeat_by_chance_are_no_copies(columns, share):
    assert copy_groups(np.random.default_rng(0).random((3000, columns)) < share) is None


@pytest.mark.parametrize("order", [{}, {"groups": ROWS // 3}, {"times": ROWS}])
def test_what_learns_from_labels_gets_rows_that_no_tuning_fold_tests(order):
    rows, folds, learning = Splitter(ROWS % 2, **order).for_tuning(ROWS[12:], learns=True)
    assert (len(rows), len(folds), len(learning)) == (48, 3, 12)
    assert not any(np.isin(test, learning).any() for _, test in folds)


def test_a_sample_keeps_enough_of_a_rare_class():
    codes = np.repeat([0, 1, 2], [99_000, 995, 5])
    assert np.bincount(codes[stratified_sample(codes, 3000, 0)]).tolist() == [2970, 100, 5]


def test_auto_weights_lift_only_rare_classes():
    assert class_weights("auto", np.arange(3), np.repeat([0, 1, 2], [120, 40, 10])).tolist() == [1, 1, 2]


def test_groups_of_mixed_classes_share_out_the_rare_one():
    groups = np.repeat(np.arange(12), 5)
    codes = np.isin(ROWS, [4, 9, 34, 59]).astype(int)  # the last row of four groups
    for seed in range(5):
        folds = Splitter(codes, groups=groups, seed=seed).split(ROWS, 4)
        assert [(len(test), codes[test].sum()) for _, test in folds] == [(15, 1)] * 4


@pytest.mark.parametrize("count", [12, 30, 100])
@pytest.mark.parametrize("mixed", [False, True])
def test_uneven_groups_are_balanced_as_well_as_by_scikit_learn(count, mixed):
    def imbalance(folds):
        return np.std([np.bincount(codes[test], minlength=2) / np.bincount(codes) for _, test in folds])

    ours, theirs = [], []
    for seed in range(5):
        random = np.random.default_rng(seed)
        groups = np.repeat(np.arange(count), random.lognormal(4, 1, count).astype(int) + 1)
        attack_share = random.beta(0.6, 1.5, count) if mixed else np.arange(count) % 2
        codes = (random.random(len(groups)) < attack_share[groups]).astype(int)
        ours.append(imbalance(stratified_folds(codes, 5, seed, groups)))
        theirs.append(imbalance(StratifiedGroupKFold(5).split(codes, codes, groups)))
    assert np.mean(ours) <= 1.1 * np.mean(theirs)


def test_single_rows_even_out_a_row_with_many_copies():
    groups = np.concatenate([np.zeros(150, int), np.arange(1, 851)])
    codes = (np.arange(1000) >= 800).astype(int)
    folds = stratified_folds(codes, 5, 0, groups)
    assert [np.bincount(codes[test]).tolist() for _, test in folds] == [[160, 40]] * 5


@pytest.mark.parametrize("order", [{"groups": 0 * ROWS}, {"groups": ROWS % 2}, {"times": 0 * ROWS}])
def test_rows_that_groups_or_times_cannot_split_are_tuned_on_random_folds(order):
    _, folds, learning = Splitter(ROWS % 2, **order).for_tuning(ROWS, learns=True)
    assert [len(test) for _, test in folds] == [15] * 3
    assert len(learning) == 15
