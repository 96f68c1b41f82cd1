import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score

from qlab.tables import giveaways, single_column_accuracy
from qlab.tables.labels import benign_classes, harmless_class, positive_class, require_positive, verdict


def test_the_class_to_detect_goes_by_words_and_never_by_order():
    for pair in [
        (0, 1),
        (False, True),
        ("normal", "attack"),
        ("benign", "Malicious"),
        ("normal", "not normal"),
    ]:
        assert positive_class(pair) == positive_class(pd.Series(pair[::-1])) == pair[1]
    assert harmless_class(["dos", "Normal", "probe"]) == "Normal" and harmless_class(["a", "b c"]) is None
    assert list(map(verdict, ["Whitelist", "MALWARE", "ransomware"])) == [0, 1, None]


@pytest.mark.parametrize(
    "classes",
    [("B", "S"), (1, 2), ("dos", "phishing"), ("benign", "normal"), ("benign", "No Label"), tuple("abc")],
)
def test_names_that_do_not_tell_are_a_question(classes):
    assert positive_class(classes) is None and benign_classes(classes) == []
    with pytest.raises(ValueError, match=r"which one to detect\. Pass positive="):
        require_positive(classes)
    assert require_positive(classes, str(classes[0]).upper()) == classes[0]
    assert set(benign_classes(classes, classes[0])) == set(classes[1:])


def test_a_denial_counts_only_for_the_word_that_it_denies():
    assert benign_classes(["BENIGN", "DDoS", "No Label"]) == ["BENIGN"]
    assert benign_classes(["no attack", "scan", "normal web"]) == ["no attack", "normal web"]
    assert (
        positive_class(["Non-Tor", "Tor"]) == "Tor" and positive_class(["not Emotet", "Emotet"]) == "Emotet"
    )


def test_single_columns_score_as_their_best_rule_does():
    random = np.random.default_rng(0)
    y = (random.random(4000) < 0.2).astype(int)  # unbalanced: plain accuracy would give noise 80%
    X = pd.DataFrame(
        {
            "leak": y * 1e19,
            "empty for one class": np.where(y, np.nan, 1.0),
            "two ranges": random.random(4000) + np.where(y, 1, random.choice([0, 2], 4000)),
            "noisy flag": y ^ (random.random(4000) < 0.25),
            "shifted": random.normal(size=4000) + 2 * y,
            "noise": random.permutation(4000),
            "hash": [f"{label}-{row}" for row, label in enumerate(y)],
            "constant": 1.0,
        }
    )
    scores = single_column_accuracy(X, y)
    assert scores["leak"] == scores["empty for one class"] == 1 and "constant" not in scores
    assert scores["noisy flag"] == pytest.approx(balanced_accuracy_score(y, X["noisy flag"]), abs=0.02)
    assert scores["shifted"] == pytest.approx(balanced_accuracy_score(y, X["shifted"] > 1), abs=0.02)
    assert scores[["noise", "hash"]].tolist() == pytest.approx([0.5, 0.5], abs=0.04)
    assert set(giveaways(X, y)) == {"leak", "empty for one class", "two ranges"}
    assert list(giveaways(X[["noise", "leak"]].to_numpy(), y)) == [1]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "once", [(0, 1), (1, 0), (0.6, 0.6)], ids=["in one class", "in the other", "in both"]
)
def test_text_that_occurs_once_does_not_hide_a_giveaway(seed, once):
    random = np.random.default_rng(seed)
    y = random.integers(2, size=2000)
    is_single, own = random.random(2000) < np.take(once, y), [f"sample {row}" for row in range(2000)]
    family = random.integers(100, size=2000)
    X = pd.DataFrame(
        {
            "leak": np.where(is_single, own, [f"family {number}" for number in 2 * family + y]),
            "noise": np.where(random.random(2000) < 0.6, own, [f"host {number}" for number in family]),
            "size": random.random(2000),
        }
    )
    assert list(giveaways(X, y)) == ["leak"]


def test_too_few_rows_give_nothing_away():
    assert giveaways(np.eye(6), [0, 1] * 3) == {}
    with pytest.raises(ValueError, match="at least 2 rows of each class"):
        single_column_accuracy(np.eye(3), [0, 0, 1])


def test_copies_of_rows_are_no_giveaway_but_a_flag_among_flags_is():
    random = np.random.default_rng(0)
    assert giveaways(np.tile(random.random((60, 6)), (6, 1)), np.tile(random.integers(2, size=60), 6)) == {}
    flags = random.integers(2, size=(300, 3))
    assert giveaways(flags, flags[:, 1]) == {1: 1}
