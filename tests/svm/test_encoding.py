from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes, load_wine
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVR
from sklearn.utils.estimator_checks import parametrize_with_checks

import qlab
from qlab.svm import ColumnEncoder, TableEncoder
from qlab.svm.encoding import encode_views
from qlab.svm.projection import Scaler

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def week():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "Src Bytes": random.lognormal(size=80),
            "proto": random.choice(["tcp", "udp", "icmp"], 80),
            "port": random.choice(["80", "443", "dns", "ssh"], 80),
            "urgent": random.random(80) < 0.5,
            "seen": pd.date_range("2024", periods=80),
            "version": 4,
            "hash": [f"{row:x}h" for row in range(80)],
        }
    )


@parametrize_with_checks([ColumnEncoder(), TableEncoder(2)])
def test_scikit_learn_accepts_it(estimator, check):
    check(estimator)


def test_one_hot_columns_are_pandas_dummies_and_useless_columns_go(week):
    expected = pd.get_dummies(week["proto"])[week["proto"].value_counts().index]
    np.testing.assert_array_equal(ColumnEncoder().fit_transform(week[["proto", "version", "hash"]]), expected)


@pytest.mark.parametrize(
    "respell",
    [
        lambda rows: rows.iloc[:, ::-1],
        lambda rows: rows.assign(label="x"),
        lambda rows: rows.drop(columns="hash"),
        lambda rows: rows.rename(columns={"Src Bytes": " src_bytes"}),
        lambda rows: rows.assign(port=80.0),
        lambda rows: rows.assign(port=80),
        lambda rows: rows.assign(proto=rows["proto"].str.upper().astype("category")),
        lambda rows: rows.astype(str),
    ],
)
def test_the_next_file_may_be_spelled_otherwise(week, respell):
    encoder, web = ColumnEncoder().fit(week), (week["port"] == "80").to_numpy()
    np.testing.assert_allclose(encoder.transform(respell(week[web])), encoder.transform(week)[web])


def test_a_new_category_is_none_of_the_old_ones(week):
    assert not ColumnEncoder().fit(week[["proto"]]).transform(week.assign(proto="gre")).any()


def test_unusable_columns_are_named(week):
    encoder = ColumnEncoder().fit(week)
    with pytest.raises(ValueError, match="missing: 'proto', 'urgent'"):
        encoder.transform(week.drop(columns=["proto", "urgent"]))
    with pytest.raises(ValueError, match="'Src Bytes' held numbers"):
        encoder.transform(week.assign(**{"Src Bytes": week["proto"]}))
    with pytest.raises(ValueError, match="more than one column named 'port'"):
        encoder.transform(pd.concat([week, week["port"]], axis=1))


def test_single_precision_arrays_pass_through_and_infinity_counts_as_empty():
    X = np.random.default_rng(0).random((9, 3), np.float32)
    encoder = ColumnEncoder()
    assert np.shares_memory(encoder.fit_transform(X), X)
    np.testing.assert_array_equal(encoder.transform([[np.inf, -np.inf, 2]]), [[np.nan, np.nan, 2]])


@pytest.mark.parametrize("components", [4, "all"])
@pytest.mark.parametrize("labelled", [True, False])
def test_a_row_is_encoded_alike_alone_and_with_unseen_values(components, labelled):
    X, y = load_wine(return_X_y=True, as_frame=True)
    encoder = TableEncoder(components)
    angles = encoder.fit_transform(X.assign(kind=np.resize(["a", "b"], len(X))), y if labelled else None)
    assert angles.min() == 0
    assert angles.max() <= 1 + 1e-12
    np.testing.assert_allclose(encoder.transform(X[:1].assign(kind="a")), angles[:1], atol=1e-12)
    assert np.abs(encoder.transform(X[:1].assign(kind="new", ash=np.nan, hue=1e300))).max() < 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rare_rows", [0, 2])
def test_text_with_many_values_is_target_encoded_without_a_rows_own_label(rare_rows):
    random = np.random.default_rng(0)
    host, y = random.integers(200, size=600), random.integers(2, size=600)
    X = pd.DataFrame({"host": [f"host {number}" for number in host]})
    y[:rare_rows] = 2
    for labels, least, most in (y, -0.2, 0.2), (np.where(y == 2, 2, host % 2), 0.8, 1):
        rates = ColumnEncoder().fit_transform(X, labels)[:, -2 if rare_rows else -1]
        assert least < np.corrcoef(rates, labels == 1)[0, 1] <= most


@pytest.mark.parametrize("components", [2, "all"])
def test_angles_can_come_as_a_table(components, week):
    angles = TableEncoder(components).set_output(transform="pandas").fit(week).transform(week[5:9])
    assert angles.index.tolist() == [5, 6, 7, 8]
    np.testing.assert_array_equal(
        angles["angle1"], TableEncoder(components).fit(week).transform(week[5:9])[:, 1]
    )


def test_a_regression_target_guides_the_encoder():
    kernel = qlab.FidelityKernel(qlab.feature_map("z", 3, reps=1))
    model = make_pipeline(TableEncoder(3), SVR(kernel=kernel, C=100))
    assert cross_val_score(model, *load_diabetes(return_X_y=True), cv=2).mean() > 0.4


def test_a_thermometer_gives_each_column_its_own_qubits_and_most_weight_to_the_step():
    X = np.random.default_rng(0).random((400, 5))
    code = TableEncoder("all").fit(X, X[:, 2] > 0.3).to_angles_
    assert set(code.columns) == set(range(5))
    at_the_step = (code.columns == 2) & (np.abs(code.thresholds - 0.3) < 0.1)
    assert np.sum(code.angles[at_the_step] ** 2) > 0.3 * np.sum(code.angles**2)  # an even share is 0.04
    moved = X.copy()
    moved[:, 0] = 2
    assert set(code.columns[(code(moved) != code(X)).any(axis=0)]) == {0}


def test_views_equal_the_encoder_and_read_only_the_labels_that_they_may():
    X, y = load_wine(return_X_y=True, as_frame=True)
    learning = np.arange(0, len(y), 2)
    views = encode_views(X, np.where(np.arange(len(y)) % 2, 0, y), learning, [3, 20, "all"], 20, 0)
    assert views[20].shape == (len(y), 20)
    for width in 3, "all":
        encoder = TableEncoder(width).fit(X.iloc[learning], y.iloc[learning])
        np.testing.assert_allclose(views[width], encoder.transform(X), atol=1e-12)


def test_the_scaler_interpolates_between_its_knots():
    random = np.random.default_rng(0)
    training = np.column_stack([random.lognormal(size=700), random.integers(0, 3, 700), np.ones(700)])
    fresh = np.vstack([training, random.normal(0, 9, (50, 3)), [[np.nan] * 3, [1e308] * 3]])
    scaler = Scaler.unweighted(training, np.arange(3))
    for column, (start, end) in enumerate(pairwise(scaler.starts)):
        expected = np.interp(fresh[:, column], scaler.knots[start:end], scaler.ranks[start:end])
        expected[np.isnan(fresh[:, column])] = 0.5
        np.testing.assert_allclose(scaler(fresh)[:, column], expected, rtol=0, atol=1e-14)
    with pytest.raises(ValueError, match="sample points"):  # as from a damaged file
        replace(scaler, knots=scaler.knots[:-1])(fresh)


@pytest.mark.parametrize("constant", [0.0, -3.0, 1e18])
def test_any_change_in_a_constant_column_is_far(constant):
    scaler = Scaler.unweighted(np.full((5, 1), constant), np.arange(1), extrapolate=True)
    step = 1 + abs(constant) / 1e6
    assert scaler(constant + np.array([[-step], [0], [step]])).ravel().tolist() == [-9.5, 0.5, 10.5]


def test_columns_named_by_numbers_are_found_by_name_and_an_arrays_by_position():
    X = pd.DataFrame(np.random.default_rng(0).random((9, 3)), columns=[2, 0, 1])
    from_table, from_array = ColumnEncoder().fit(X), ColumnEncoder().fit(X.to_numpy())
    np.testing.assert_array_equal(from_table.transform(X[[0, 1, 2]]), X)
    np.testing.assert_array_equal(from_table.transform(X.to_numpy()), X)
    np.testing.assert_array_equal(from_array.transform(X), X)
    with pytest.raises(ValueError, match="missing: '0'"):
        from_table.transform(X.set_axis([1, 2, 3], axis=1))
