import numpy as np
import pandas as pd
import pytest
from scipy.stats import unitary_group
from sklearn.datasets import load_wine
from typer.testing import CliRunner

import qlab
from qlab.cli import app
from qlab.pe import write_corpus
from qlab.svm import tuning
from qlab.svm.contenders import CEILING, CLASSICAL, QUANTUM
from qlab.svm.scaling import ColumnScaler

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
SMALL = {"quantum": ["z"], "classical": ["trees"], "folds": 3, "repeats": 1}


def easy(rows=90, columns=2):
    X = np.random.default_rng(0).normal(size=(rows, columns))
    return X, (X[:, 0] > 0).astype(int)


@pytest.fixture(scope="module")
def wine():
    X, y = load_wine(return_X_y=True, as_frame=True)
    return qlab.compare(X, y.map(dict(enumerate("abc"))), qubits=3, folds=2, repeats=1)


def test_every_model_gets_the_same_budget(wine):
    table = wine.table
    assert list(table.index) == ["quantum", "classical", *QUANTUM, *CLASSICAL, CEILING]
    assert table["trials"].tolist() == [108, 108] + [18] * 13
    assert table[["accuracy", "f1", "roc_auc"]].min(axis=None) > 0.85
    assert ((table["low"] <= table["accuracy"]) & (table["accuracy"] <= table["high"])).all()
    assert wine.difference == pytest.approx(table["accuracy"].iloc[0] - table["accuracy"].iloc[1])
    assert "108 tuning trials a side" in str(wine)


def test_each_side_picks_by_its_inner_score(wine):
    for (_, side), rows in wine.fold_table[wine.fold_table["side"] != "ceiling"].groupby(["fold", "side"]):
        pick, models = rows[rows["model"] == side].iloc[0], rows[rows["model"] != side]
        best = models.loc[models["inner_score"].idxmax()]
        assert pick["setting"] == f"{best['model']}, {best['setting']}"
        assert pick["roc_auc"] == best["roc_auc"]
        assert models.index[models["picked"]].tolist() == [best.name]


def test_diagnostics_set_each_kernel_beside_rbf_on_its_own_angles(wine):
    table = wine.diagnostics()
    assert set(table.index) == {*QUANTUM, "rbf", "rbf wide"}
    assert table.loc[["rbf", "rbf wide"], "rbf_similarity"].tolist() == pytest.approx([1, 1])
    assert table["label_alignment"].min() > 0.3


def test_labels_made_by_a_circuit_give_quantum():
    random = np.random.default_rng(0)
    X = random.uniform(0, 2 * np.pi, (200, 3))
    states = qlab.FidelityKernel(qlab.feature_map("zz", 3)).states(X)
    parity = np.abs(states @ unitary_group.rvs(8, random_state=0)) ** 2 @ (-1) ** np.arange(8)
    result = qlab.compare(X, parity > np.median(parity), encode=False, repeats=1)
    assert result.verdict == "quantum"
    assert result.fold_table.query("model == 'quantum'")["setting"].str.startswith("zz, bandwidth 1,").all()
    assert "without entanglement" not in result.summary()


def test_a_win_that_needs_no_entanglement_is_called_so():
    X = np.random.default_rng(0).uniform(0, 60, (90, 1))
    result = qlab.compare(X, np.cos(2 * X[:, 0]) > 0, encode=False, reps=1, **SMALL | {"folds": 5})
    assert result.verdict == "quantum"
    assert "without entanglement" in result.summary()


def test_a_case_made_for_trees_gives_classical():
    X = np.random.default_rng(0).random((200, 3))
    result = qlab.compare(X, (12 * X[:, 0]).astype(int) % 2, encode=False, repeats=1)
    assert result.verdict == "classical"
    assert result.table.loc["trees", "picked"] == 5


def test_noise_labels_give_a_tie_at_about_the_nominal_rate(monkeypatch):
    # Fewer trials make thirty runs affordable; the ceiling has no part in the verdict.
    monkeypatch.setattr(tuning, "WIDTH_STEPS", (3.0,))
    monkeypatch.setattr("qlab.svm.contenders.C_GRID", (10.0,))
    monkeypatch.setattr("qlab.svm.contenders.TREE_COUNTS", (1,))
    monkeypatch.setattr("qlab.svm.contenders.TREE_LEAVES", (2,))
    scaled = []
    for seed in range(30):
        random = np.random.default_rng(seed)
        X, y = random.uniform(0, 6, (60, 2)), random.permutation(60) % 2
        result = qlab.compare(
            X, y, encode=False, seed=seed, quantum="z", classical="rbf", repeats=1, workers=1
        )
        scaled.append(result.difference / (result.interval[1] - result.difference))
        assert (result.verdict == "tie") == (abs(scaled[-1]) <= 1)
    assert np.mean(np.abs(scaled) <= 1) >= 0.9
    assert np.std(scaled) > 0.2  # ties must not come from an interval that is far too wide


def test_the_encoder_leaks_into_neither_tuning_nor_testing():
    X, y = np.random.default_rng(0).normal(size=(120, 150)), np.arange(120) % 2
    result = qlab.compare(X, y, 3, **SMALL)
    assert result.fold_table.groupby("model")[["inner_score", "accuracy"]].mean().max(axis=None) < 0.7
    assert "Neither side clearly beats" in result.summary()


def test_test_rows_never_reach_the_encoder(monkeypatch):
    seen, fit_read = [], ColumnScaler.fit_read
    monkeypatch.setattr(
        ColumnScaler, "fit_read", lambda *given: seen.append(given[1].index) or fit_read(*given)
    )
    result = qlab.compare(*easy(), workers=1, **SMALL)
    for (train, _), for_tuning, for_testing in zip(result.folds, seen[::2], seen[1::2], strict=True):
        assert set(for_tuning) < set(for_testing) == set(train)


def test_the_seed_alone_decides_the_result():
    one, same, other = (
        qlab.compare(*easy(), seed=s, workers=w, **SMALL) for s, w in [(0, 1), (0, 2), (1, 1)]
    )
    pd.testing.assert_frame_equal(one.fold_table, same.fold_table)
    assert set(one.folds[0][1]) != set(other.folds[0][1])


def test_groups_and_copies_cannot_be_memorised():
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(50), 3)
    X, y = random.normal(size=(50, 3))[groups], (np.arange(50) % 2)[groups]
    near_copies = X + 1e-6 * random.normal(size=X.shape)
    assert qlab.compare(near_copies, y, **SMALL).table.loc["trees", "accuracy"] > 0.75
    assert qlab.compare(near_copies, y, groups=groups, **SMALL).table["accuracy"].max() < 0.7
    copies = qlab.compare(X, y, **SMALL)
    assert copies.table["accuracy"].max() < 0.7
    assert "100 rows are copies" in copies.summary()


def test_time_order_is_followed_whatever_the_order_of_rows():
    days = pd.Series(pd.date_range("2024-01-01", periods=90)).sample(frac=1, random_state=0)
    result = qlab.compare(*easy(), times=days.astype(str), **SMALL | {"repeats": 3})
    assert len(result.folds) == 3
    assert all(days.iloc[train].max() < days.iloc[test].min() for train, test in result.folds)


def test_imbalance_sampling_and_unlabelled_rows_are_reported():
    X = easy(400)[0]
    y = pd.Series(np.where(X[:, 0] > 1.2, "attack", "normal")).mask(np.arange(400) < 7)
    result = qlab.compare(X, y, max_rows=150, **SMALL)
    assert result.metric == "balanced_accuracy"
    assert result.table.loc["quantum", "f1"] > 0.7
    scores = result.table["balanced_accuracy"]
    assert result.contrast("quantum", "guess")[0] == pytest.approx(scores["quantum"] - 0.5)
    for fact in "positive class is 'attack'", "class of their own: 7", "of the 393 rows":
        assert fact in result.summary()


def test_a_users_circuit_can_stand_for_the_quantum_side():
    circuit = qlab.feature_map("pauli", 2, reps=1).copy("mine")
    assert qlab.compare(*easy(), **SMALL | {"quantum": [circuit]}).table.loc["mine", "accuracy"] > 0.85


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [0, 1]}, "90 rows, but y has 2"),
        ({"y": [1] * 90}, "only the class"),
        ({"y": [0] * 88 + [1] * 2}, "two classes of at least 5 rows"),
        ({"y": np.linspace(0, 1, 90)}, "measurements"),
        ({"X": np.ones((90, 2))}, "No column tells rows apart"),
        ({"X": np.full((90, 2), np.nan), "encode": False}, "NaN"),
        ({"X": easy(90, 30)[0], "encode": False}, "at most 16 qubits"),
        ({"quantum": ["zz"]}, "Equal budgets"),
        ({"quantum": "z", "classical": "forest"}, "Unknown classical model"),
        ({"quantum": ["z", "z"], "classical": ["rbf", "trees"]}, "used twice"),
        ({"quantum": "packed", "classical": "rbf", "encode": False}, "need encode=True"),
        ({"metric": "auc"}, "Unknown metric"),
        ({"folds": 1}, "folds"),
        ({"groups": easy()[1]}, "several groups"),
        ({"groups": "family"}, "one value for each row"),
        ({"times": easy()[1]}, "several periods"),
        ({"times": ["3/4/2024"] * 90}, "year-month-day"),
        ({"times": range(90), "groups": range(90)}, "either groups or time"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        qlab.compare(**dict(zip("Xy", easy(), strict=True)) | change)


def test_the_command_takes_a_folder_of_executables(tmp_path):
    write_corpus(tmp_path / "files", files=40)
    words = ["compare", str(tmp_path / "files"), "--features", "headers", "--folds", "2", "--repeats", "1"]
    result = CliRunner().invoke(app, [*words, "--qubits", "2"])
    assert "From generated data: files (headers).\n\nVerdict: " in result.stdout


def test_the_command_takes_a_csv_to_a_verdict(tmp_path):
    X, y = easy(60)
    rows = pd.DataFrame({"size": X[:, 0], "site": np.arange(60) % 6, "kind": np.where(y, "bad", "good")})
    rows.to_csv(tmp_path / "mine.csv", sep=";", index=False)
    out = tmp_path / "table.csv"
    words = ["compare", str(tmp_path / "mine.csv"), "--label", "kind", "--group", "site", "--folds", "2"]
    result = CliRunner().invoke(app, [*words, "--out", str(out)])
    assert result.stdout.endswith("Verdict: tie\n")
    assert "Each of 6 groups" in result.stdout
    assert pd.read_csv(out, index_col="model").loc["quantum", "accuracy"] > 0.85

    again = CliRunner().invoke(app, [*words, "--out", str(out)])
    assert (again.exit_code, "exists already" in again.stderr) == (1, True)
    misspelt = CliRunner().invoke(app, [*words[:3], "kinds of"])
    assert (misspelt.exit_code, "'kind'" in misspelt.stderr) == (1, True)
