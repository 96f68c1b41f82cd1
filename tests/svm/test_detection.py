import numpy as np
import pandas as pd
import pytest
from scipy import stats

import qlab
from qlab.svm.classifier import QuantumClassifier, choose_threshold

SETTINGS = {"bandwidth": 1.5, "C": 10}


def flows(rows, seed=0, names=("normal", "attack")):
    random = np.random.default_rng(seed)
    y = random.integers(len(names), size=rows)
    X = pd.DataFrame(random.normal(size=(rows, 3)), columns=["idle", "packets", "ttl"])
    X["packets"] += 3 * y
    return X.assign(proto=random.choice(["tcp", "udp"], rows), bits=32), np.array(names)[y]


@pytest.fixture(scope="module", params=[3, "all"])
def model(request):
    return qlab.make_classifier(request.param, false_positive_rate=0.05, **SETTINGS).fit(*flows(800))


def test_the_threshold_gives_its_rate_and_its_interval_covers():
    random = np.random.default_rng(0)
    chosen = [choose_threshold(random.random(399), 0.01, "a test") for _ in range(2000)]
    realised, about = 1 - np.array([threshold for threshold, _ in chosen]), chosen[0][1]
    assert realised.mean() == pytest.approx(0.01, abs=4e-4)
    assert np.mean((about["low"] < realised) & (realised < about["high"])) == pytest.approx(0.95, abs=0.015)


def test_fresh_benign_rows_are_flagged_at_the_chosen_rate(model):
    X, y = flows(6000, seed=1)
    found = model.detect(X)
    assert model.calibration_["low"] < found["flagged"][y == "normal"].mean() < model.calibration_["high"]
    assert found["flagged"][y == "attack"].mean() > 0.8
    assert ((model.predict(X) == "attack") == found["flagged"]).all()


@pytest.mark.parametrize("order", ["copies", "groups", "times"])
def test_the_threshold_comes_from_rows_that_their_model_never_saw(order, monkeypatch):
    X, y = flows(100)
    X, y, seen = pd.concat([X, X], ignore_index=True), np.tile(y, 2), []
    decide = QuantumClassifier.decision_function

    def watched(self, rows):
        seen.append((rows.index % 100, self.svm_.expansion_.anchors, self.angles(rows)))
        return decide(self, rows)

    monkeypatch.setattr(QuantumClassifier, "decision_function", watched)
    given = {} if order == "copies" else {order: np.arange(200) % 100}
    qlab.make_classifier(3, false_positive_rate=0.1, loss="squared", **SETTINGS).fit(X, y, **given)
    assert len(seen) == (5 if order == "times" else 10)
    for rows, trained_on, angles in seen:
        assert set(y[rows]) == {"normal"}
        assert np.abs(angles[:, None] - trained_on).sum(axis=2).min() > 1e-6


def test_known_good_rows_set_the_threshold():
    model = qlab.make_classifier(3, **SETTINGS).fit(*flows(200))
    X, y = flows(12_000, seed=2)
    ours = X[y == "normal"].assign(packets=lambda rows: rows["packets"] + 0.5)
    assert (model.threshold_, model.calibration_) == (0, None)
    flagged = model.calibrate(ours[:4000]).detect(ours[4000:])["flagged"]
    low, high = stats.binom.interval(0.99, len(flagged), 0.01)
    assert low <= flagged.sum() <= high
    assert model.calibration_["source"] == "known-good rows"


def test_too_few_benign_rows_are_said_with_the_number_needed():
    X, y = flows(100)
    with pytest.raises(
        qlab.InputError, match=r"1% needs at least 100 benign rows, and there are 44"
    ) as error:
        qlab.make_classifier(false_positive_rate=0.01).fit(X, y)
    model = qlab.make_classifier(3, **SETTINGS, **error.value.advice[0]).fit(X, y)
    with pytest.raises(qlab.InputError, match="at least 1,000 benign rows"):
        model.calibrate(X, 0.001)
    with pytest.raises(ValueError, match="between 0 and 1"):
        model.calibrate(X, 1)


@pytest.mark.parametrize("names", [("normal", "attack"), ("benign", "Malicious"), (0, 1), ("ham", "spam")])
def test_scores_point_at_the_class_to_detect(names):
    X, y = flows(200, names=names)
    for positive, settings in (names[1], {}), (names[0], {"positive": names[0]}):
        model = qlab.make_classifier(3, **SETTINGS, **settings).fit(X, y)
        assert model.positive_ == positive
        assert np.mean(model.detect(X)["flagged"] == (y == positive)) > 0.9


@pytest.mark.parametrize("qubits", [3, "all"])
def test_several_classes(qubits):
    X, y = flows(450, names=("normal", "dos", "probe"))
    model = qlab.make_classifier(qubits, false_positive_rate=0.05, **SETTINGS)
    found = model.fit(X, y).detect(X)
    assert np.mean(found["flagged"] == (y != "normal")) > 0.9
    assert np.mean(found["predicted"] == y) > 0.85
    assert np.mean(model.set_params(positive="probe").fit(X, y).detect(X)["flagged"] == (y == "probe")) > 0.9
    families = np.char.replace(y, "normal", "worm")
    with pytest.raises(qlab.InputError, match="positive="):
        model.set_params(positive=None).fit(X, families)
    assert not model.set_params(false_positive_rate=None).fit(X, families).detect(X)["flagged"].any()


def test_few_fresh_rows_are_unfamiliar(model):
    assert model.detect(flows(2000, seed=3)[0])["unfamiliar"].mean() < 0.03


@pytest.mark.parametrize(
    "change", [{"bits": 64}, {"proto": "gre"}, {"idle": 50.0}, {"ttl": np.nan}, {"ttl": -1e308}]
)
def test_rows_of_a_new_kind_are_unfamiliar(model, change):
    assert model.detect(flows(50, seed=4)[0].assign(**change))["unfamiliar"].all()


def test_later_dates_alone_are_not_unfamiliar():
    X, y = flows(200)
    model = qlab.make_classifier(3, **SETTINGS).fit(X.assign(seen=pd.date_range("2020", periods=200)), y)
    assert model.detect(X.assign(seen=pd.Timestamp("2030")))["unfamiliar"].mean() < 0.03


def test_reasons_name_the_column_that_raised_the_score(model):
    X, _ = flows(200, seed=5)
    found = model.detect(X.set_axis(X.index[::-1]), reasons=2)
    assert found.index.equals(X.index[::-1])
    assert found["reasons"][found["flagged"]].str.startswith("packets").mean() > 0.95
    assert (found["reasons"][~found["flagged"]] == "").all()


def test_a_weighted_class_may_be_absent_from_a_fold_of_the_threshold():
    X = np.random.default_rng(0).normal(size=(60, 2))
    y = np.where(X[:, 0] > 0, "dos", "normal")
    y[np.argmax(X[:, 0])] = "rare"
    model = qlab.make_classifier(2, bandwidth=1, C=1, class_weight={"rare": 5}, false_positive_rate=0.1)
    assert model.fit(X, y).calibration_["rows"] == (y == "normal").sum()
