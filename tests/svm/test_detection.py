import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.multiclass import OneVsRestClassifier

import qlab
from qlab.svm import classifier
from qlab.svm.detection import HeldOut, choose_threshold, describe
from qlab.svm.solvers import winners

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


def test_a_threshold_from_folds_has_the_interval_of_half_as_many_rows(model):
    about = model.calibration_
    rank = 0.05 * (about["rows"] / 2 + 1)
    wanted = stats.beta(rank, about["rows"] / 2 + 1 - rank).interval(0.95)
    assert (about["low"], about["high"]) == pytest.approx(wanted)


def test_fresh_benign_rows_are_flagged_at_the_chosen_rate(model):
    X, y = flows(6000, seed=1)
    found = model.detect(X)
    assert model.calibration_["low"] < found["flagged"][y == "normal"].mean() < model.calibration_["high"]
    assert found["flagged"][y == "attack"].mean() > 0.8
    assert ((model.predict(X) == "attack") == found["flagged"]).all()


@pytest.mark.parametrize("order", ["copies", "groups", "times"])
@pytest.mark.parametrize("qubits", [3, "all"])
def test_held_out_rows_are_new_to_both_the_encoder_and_the_svm(order, qubits):
    random = np.random.default_rng(0)
    sample = np.repeat(np.arange(100), 2)  # the labels are noise, so only a leak could predict them
    X, y = random.normal(size=(100, 60))[sample], sample % 2
    given = {} if order == "copies" else {order: sample}
    X = X + bool(given) * random.normal(0, 0.01, X.shape)
    model = qlab.make_classifier(qubits, false_positive_rate=0.1, **SETTINGS).fit(X, y, **given)
    assert model.held_out_.auc < 0.65
    assert model.score(X, y) > 0.5
    assert "near chance" in model.summary()


@pytest.mark.parametrize("order", ["groups", "times"])
def test_copies_in_another_group_or_period_give_no_answer_away(order):
    sample = np.tile(np.arange(100), 2)
    X, y = np.random.default_rng(0).normal(size=(100, 20))[sample], sample % 2
    model = qlab.make_classifier("all", cross_validate=True, C=1).fit(X, y, **{order: np.arange(200) // 5})
    assert model.held_out_.auc < 0.65


@pytest.mark.parametrize(("benign", "rate", "copies"), [(1000, 0.001, 1), (300, 0.01, 1), (300, 0.05, 4)])
def test_the_interval_of_the_detection_covers(benign, rate, copies):
    random, truth, covered = np.random.default_rng(0), stats.norm.sf(stats.norm.isf(rate) - 3), []
    for _ in range(150):
        scores = (np.repeat(random.normal(mean, 1, benign), copies) for mean in (0, 3))
        figures = HeldOut.measure(*scores, None, copies).figures
        _, _, low, high = figures[figures[:, 0] == rate][0]
        covered.append(low <= truth <= high)
    assert 0.9 <= np.mean(covered) < 1


def test_the_summary_gives_what_the_rows_allow_and_is_stored(model, tmp_path):
    X, y = flows(6000, seed=1)
    scores, found = model.detect(X)["score"], model.detection_
    assert found.index.tolist() == [0.01, 0.05]
    for rate, _, low, high in found.itertuples():
        assert low < np.mean(scores[y == "attack"] > scores[y == "normal"].quantile(1 - rate)) < high
    assert "At 0.1% false positives: not known, since it takes 1,000 benign rows" in model.summary()
    assert f"At 5% false positives: {found.loc[0.05, 'detected']:.1%} detected" in model.summary()
    assert "Warning" not in model.summary()
    model.save(tmp_path / "model")
    assert qlab.load(tmp_path / "model").summary() == model.summary()


@pytest.mark.parametrize(
    ("top", "warning"), [(20, "only 2.0%, which is near chance"), (300, "only 30.0%, so most")]
)
def test_a_model_that_ranks_well_but_detects_little_is_said_to(top, warning):
    benign, harmful = np.linspace(0, 1, 500), np.where(np.arange(1000) < top, 2, 0.9)
    threshold, calibration = choose_threshold(benign, 0.01, "held-out rows")
    report = describe("it", threshold, calibration, HeldOut.measure(benign, harmful, 0.01, 1))
    assert warning in report
    assert "few benign rows" in report


@pytest.mark.parametrize("names", [(0, 1), ("normal", "attack"), ("normal", "dos", "probe")])
def test_the_decision_function_carries_the_threshold(names):
    X, y = flows(600, names=names)
    model = qlab.make_classifier("all", false_positive_rate=0.3).fit(X, y)
    flagged, decisions = model.detect(X)["flagged"], model.decision_function(X)
    assert flagged[y == names[0]].mean() > 0.15
    assert ((model.classes_[winners(decisions)] != names[0]) == flagged).all()
    assert ((model.predict(X) != names[0]) == flagged).all()
    if names == (0, 1):
        assert (OneVsRestClassifier(model).fit(X, y).predict(X) == flagged).all()


def test_the_alphabet_never_chooses_the_class_to_flag():
    X, y = flows(100, names=("cat", "dog"))
    model = qlab.make_classifier("all").fit(X, y)
    assert model.score(X, y) > 0.9
    assert "flags nothing" in model.summary()
    for detect in model.detect, model.calibrate, lambda X: model.set_params(cross_validate=True).fit(X, y):
        with pytest.raises(qlab.InputError, match="positive="):
            detect(X)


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
    with pytest.warns(UserWarning, match="flags nothing"):
        assert not model.set_params(false_positive_rate=None).fit(X, families).detect(X)["flagged"].any()


def test_few_fresh_rows_are_unfamiliar(model):
    assert model.detect(flows(2000, seed=3)[0])["unfamiliar"].mean() < 0.03


@pytest.mark.parametrize(
    "change", [{"bits": 64}, {"proto": "gre"}, {"idle": 50.0}, {"ttl": np.nan}, {"ttl": -1e308}]
)
@pytest.mark.filterwarnings("ignore:Columns that were filled")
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


def test_a_column_that_has_gone_blank_is_reported_but_a_few_rows_may_lack_it(model, recwarn):
    X = flows(50, seed=1)[0].assign(packets=np.nan)
    model.detect(X[:3])
    assert not recwarn
    with pytest.warns(UserWarning, match="filled in training are empty.*'packets'"):
        model.detect(X)


def test_a_model_that_is_slow_to_train_scores_fewer_folds_and_widens_its_interval(monkeypatch):
    monkeypatch.setattr(classifier, "FALSE_POSITIVES_IF_SLOW", 0.9)
    model, (X, y) = qlab.make_classifier("all", false_positive_rate=0.05, C=1), flows(600)
    every_fold = model.fit(X, y).calibration_
    monkeypatch.setattr(classifier, "SLOW_SUPPORT", 1)
    some = model.fit(X, y).calibration_
    assert 90 <= some["rows"] < every_fold["rows"] / 2 and every_fold["rows"] == np.sum(y == "normal")
    assert some["low"] < every_fold["low"] and some["high"] > every_fold["high"]
