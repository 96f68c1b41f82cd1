import numpy as np
import pandas as pd
import pytest
from qiskit.circuit.library import efficient_su2
from qiskit_machine_learning.datasets import ad_hoc_data
from qiskit_machine_learning.utils import algorithm_globals
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from typer.testing import CliRunner

import qlab
from qlab.cli import app
from qlab.pe import write_corpus
from qlab.svm import candidates, comparison, lineup
from qlab.svm.lineup import CEILING, CLASSICAL, STORED

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
QUANTUM = ("zz", "pauli", "zzphi", "z", "projected", "packed")
SMALL = {"quantum": ["z"], "classical": ["trees"], "folds": 3, "repeats": 1}


def easy(rows=90, columns=2):
    X = np.random.default_rng(0).normal(size=(rows, columns))
    return X, (X[:, 0] > 0).astype(int)


@pytest.fixture(scope="module", autouse=True)
def few_trees():
    """Boosting takes most of a small comparison's time, and these tables need little of it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(candidates, "MOST_TREES", 18)
        yield


@pytest.fixture(scope="module")
def wine():
    X, y = load_wine(return_X_y=True, as_frame=True)
    return qlab.compare(X, y.map(dict(enumerate("abc"))), qubits=3, folds=2, repeats=1)


def test_every_model_gets_the_same_budget(wine):
    table = wine.table
    assert list(table.index) == ["quantum", "classical", *QUANTUM, *CLASSICAL, CEILING, STORED]
    assert table["trials"].tolist() == [108, 108] + [18] * 13 + [0]
    assert table[["accuracy", "f1", "roc_auc"]].min(axis=None) > 0.85
    assert ((table["low"] <= table["accuracy"]) & (table["accuracy"] <= table["high"])).all()
    assert wine.difference == pytest.approx(table["accuracy"].iloc[0] - table["accuracy"].iloc[1])
    assert "108 tuning trials a side" in str(wine)


def test_each_side_picks_by_its_inner_score(wine):
    for (_, side), rows in wine.fold_table.query("side in ['quantum', 'classical']").groupby(
        ["fold", "side"]
    ):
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


def test_the_textbook_advantage_is_found_by_default():
    algorithm_globals.random_seed = 1
    X, y, *_ = ad_hoc_data(75, 0, n=2, gap=0.3, one_hot=False)
    result = qlab.compare(X, y, folds=3, repeats=1)
    assert result.verdict == "quantum"
    assert (
        result.fold_table.query("model == 'quantum'")["setting"]
        .str.fullmatch("zz, bandwidth 1, .*raw columns")
        .all()
    )
    assert result.table["trials"].tolist()[:4] == [135, 135, 27, 27]
    assert "without entanglement" not in result.summary()


def test_a_win_that_needs_no_entanglement_is_called_so():
    X = np.random.default_rng(0).uniform(0, 60, (90, 1))
    result = qlab.compare(X, np.cos(2 * X[:, 0]) > 0, encode=False, reps=1, **SMALL | {"folds": 5})
    assert result.verdict == "quantum"
    assert "without entanglement" in result.summary()


def test_a_case_made_for_trees_gives_classical():
    X = np.random.default_rng(0).random((200, 3))
    result = qlab.compare(
        X,
        (12 * X[:, 0]).astype(int) % 2,
        encode=False,
        repeats=1,
        quantum=["zz", "z"],
        classical=["rbf", "trees"],
    )
    assert result.verdict == "classical"
    assert result.table.loc["trees", "picked"] == 5


def test_noise_labels_give_a_tie_at_about_the_nominal_rate(monkeypatch):
    # Fewer trials make forty runs affordable; the ceiling has no part in the verdict.
    monkeypatch.setitem(candidates.tuning.PENALTIES, "hinge", (10.0,))
    monkeypatch.setattr(lineup, "TRIALS", 2)
    monkeypatch.setattr(candidates.BoostedTrees, "run", lambda *_: None)
    scaled = []
    for seed in range(40):
        random = np.random.default_rng(seed)
        X, y = random.uniform(0, 6, (80, 2)), random.permutation(80) % 2
        result = qlab.compare(
            X, y, encode=False, seed=seed, quantum="z", classical="rbf", repeats=1, workers=1
        )
        scaled.append(result.difference / (result.interval[1] - result.difference))
        assert (result.verdict == "tie") == (abs(scaled[-1]) <= 1)
    assert np.mean(np.abs(scaled) <= 1) >= 0.9
    assert np.std(scaled) > 0.3  # a calibrated interval gives 0.5; ties must not come from a far wider one


def test_a_tie_states_the_smallest_difference_that_it_could_have_seen(wine):
    half = wine.interval[1] - wine.difference
    assert wine.verdict == "tie"
    assert f"could have seen is {half:.3f}" in wine.summary()
    assert wine.detectable == pytest.approx(1.43 * half, rel=0.01)


def test_trees_on_all_columns_are_mentioned_when_they_beat_both_sides():
    X = np.random.default_rng(0).random((400, 6))
    y = (X[:, :2] > 0.25).all(axis=1) & (X[:, :2] < 0.9).all(axis=1)
    summary = qlab.compare(X, y, 1, false_positive_rate=0.05, **SMALL).summary()
    assert "beat both sides in accuracy" in summary
    assert "beat both sides in detection at 5% false positives" in summary


def test_the_encoder_leaks_into_neither_tuning_nor_testing():
    X, y = np.random.default_rng(0).normal(size=(120, 150)), np.arange(120) % 2
    result = qlab.compare(X, y, 3, **SMALL)
    assert result.fold_table.groupby("model")[["inner_score", "accuracy"]].mean().max(axis=None) < 0.7
    assert "Neither side clearly beats" in result.summary()


def test_test_rows_never_reach_the_encoder(monkeypatch):
    seen, encode = [], comparison.encode_views

    def watched(frame, codes, learning, *rest):
        seen.append(frame.index[learning])
        return encode(frame, codes, learning, *rest)

    monkeypatch.setattr(comparison, "encode_views", watched)
    result = qlab.compare(*easy(), workers=1, **SMALL)
    for (train, _), for_testing, for_tuning in zip(result.folds, seen[::2], seen[1::2], strict=True):
        assert set(for_tuning) < set(for_testing) == set(train)


def test_the_projected_kernel_gets_widths_at_which_it_can_learn():
    result = qlab.compare(*load_wine(return_X_y=True), 5, quantum="projected", classical="rbf", folds=2)
    assert result.table.loc["projected", "accuracy"] > result.table.loc["rbf", "accuracy"] - 0.04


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


def test_models_are_tuned_even_when_one_group_is_trained_on():
    result = qlab.compare(*easy(columns=3), groups=np.arange(90) % 2, **SMALL | {"classical": "rbf"})
    assert result.verdict == "tie"
    assert result.table["accuracy"].min() > 0.85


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
    assert result.table.loc["classical", "f1"] > 0.7
    scores = result.table["balanced_accuracy"]
    assert result.contrast("quantum", CEILING)[0] == pytest.approx(scores["quantum"] - scores[CEILING])
    assert "Neither side clearly beats" not in result.summary()
    for fact in "positive class is 'attack'", "class of their own: 7", "of the 393 rows":
        assert fact in result.summary()


def test_a_users_circuit_sets_the_width_and_gets_an_even_budget():
    circuit = efficient_su2(2, reps=0, name="mine")  # four parameters
    result = qlab.compare(*easy(columns=9), **SMALL | {"quantum": [circuit], "classical": ["rbf", "linear"]})
    assert result.table["trials"].to_dict() == {
        "quantum": 36,
        "classical": 36,
        "mine": 36,
        "rbf": 18,
        "linear": 18,
        CEILING: 18,
        STORED: 0,
    }
    assert result.table.loc["mine", "accuracy"] > 0.85
    assert "Exact simulation of 2 qubits" in result.summary()
    assert "All 4 parameters of 'mine' take data" in result.summary()


def test_circuits_and_estimators_join_the_others():
    search = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [1, 3, 5, 9]})
    also = {"mine": qlab.feature_map("zz", 3), "knn": search, "logistic": LogisticRegression()}
    table = qlab.compare(*easy(columns=9), 2, also=also, **SMALL).table
    trials = {"z": 21, "mine": 20, "trees": 18, "knn": 4, "logistic": 1, "rbf on 3 angles": 18}
    assert table["trials"].to_dict() == {"quantum": 41, "classical": 41, CEILING: 18, STORED: 0} | trials
    assert table["qubits"][["z", "mine"]].tolist() == [2, 3]
    assert table.loc[["knn", "logistic"], "roc_auc"].min() > 0.9


def test_an_estimator_joins_the_side_of_the_kernel_inside_it():
    kernel, qsvm = qlab.FidelityKernel(qlab.feature_map("z", 2)), qlab.QSVM("z", bandwidth=0.5, C=1)
    quantum = [
        make_pipeline(qsvm),
        GridSearchCV(qsvm, {"C": [1]}),
        SVC(kernel=kernel),
        SVC(kernel=kernel.evaluate),
    ]
    classical = [qlab.QSVM("rbf", bandwidth=1, C=1), "sklearn.linear_model:LogisticRegression"]
    sides = qlab.compare(*easy(), also=quantum + classical, **SMALL).table["side"]
    assert sides[["Pipeline", "GridSearchCV", "SVC", "SVC 2"]].tolist() == ["quantum"] * 4
    assert sides[["QSVM", "LogisticRegression"]].tolist() == ["classical"] * 2


def test_a_circuit_keeps_its_name_unless_a_built_in_model_has_it():
    also = [qlab.feature_map("z", 2, reps=1), qlab.feature_map("zz", 2)]
    assert {"z", "z 2", "zz"} < set(qlab.compare(*easy(), also=also, **SMALL).table.index)


def test_an_untuned_estimator_is_never_the_only_rival():
    result = qlab.compare(*easy(), **SMALL | {"classical": LogisticRegression()})
    assert result.table["trials"][["quantum", "classical", "rbf on 2 angles"]].tolist() == [28, 28, 27]


def test_wide_circuits_are_compared():
    result = qlab.compare(*easy(60, 45), 40, **SMALL | {"quantum": "zz", "classical": "rbf"})
    assert result.table.loc["zz", "qubits"] == 40
    assert result.table.loc["zz", "accuracy"] > 0.8


def test_all_qubits_are_the_classifiers_with_a_twin_and_a_control():
    X, y = easy(columns=4)
    result = qlab.compare(X, y, "all", folds=2, repeats=1)
    assert list(result.models) == ["z", "zz", "rbf", "trees", CEILING, STORED]
    assert result.table["accuracy"].min() > 0.85
    assert result.diagnostics().loc["z", "rbf_similarity"] > 0.99
    assert result.table.loc["z", "qubits"] == result.table.loc[STORED, "qubits"]


def test_the_model_that_train_stores_takes_part():
    X, y = easy(columns=4)
    y, groups = np.array(["normal", "attack"])[y], np.arange(90) % 9
    result = qlab.compare(X, y, seed=3, groups=groups, **SMALL | {"folds": 2})
    for (train, test), outcome in zip(result.folds, result.outcomes[STORED], strict=True):
        model = qlab.make_classifier("all", seed=3).fit(X[train], y[train], groups[train])
        np.testing.assert_allclose(outcome.scores[:, 1], -model.decision_function(X[test]), atol=1e-6)
    assert f"qlab train would store scores {result.table.loc[STORED, 'accuracy']:.3f}" in result.summary()


def test_a_trained_kernel_gets_its_own_columns_and_a_rival_on_them():
    X, y = easy(columns=2)
    circuit = efficient_su2(2, reps=0, name="mine")
    trained = qlab.train_kernel(circuit, circuit.parameters[2:], X, y, steps=2)
    result = qlab.compare(X, y, **SMALL | {"quantum": trained, "classical": "rbf"})
    bandwidth = float(result.outcomes["mine"][-1].setting.split(",")[0].split()[1])
    expected = trained.replace(bandwidth=bandwidth)(X[result.folds[-1][0]])
    np.testing.assert_allclose(result.matrices["mine"], expected)
    assert "rbf_similarity" in result.diagnostics().dropna(axis=1)
    with pytest.raises(ValueError, match="very columns that it was trained on"):
        qlab.compare(*easy(columns=5), also=trained)


def test_detection_is_empty_without_enough_negative_rows_or_a_class_to_detect(wine):
    assert wine.table["detection_at_1pct"].isna().all()
    assert "it needs 100 negative rows" in wine.summary()
    X, y = easy()
    names = np.array(["<cat>", "dog"])[y]
    result = qlab.compare(X, names, encode=False, **SMALL)
    assert result.table["accuracy"].min() > 0.8
    assert result.table["f1"].isna().all()
    assert "positive=&quot;&lt;cat&gt;&quot;" in result._repr_html_()
    with pytest.raises(ValueError, match="which one to detect"):
        qlab.compare(X, names, false_positive_rate=0.1)


def test_a_truncated_kernel_is_never_called_exact():
    kernel = qlab.FidelityKernel(qlab.feature_map("zz", 2), simulator="chain", max_bond=1)
    with pytest.warns(UserWarning, match="max_bond"):
        result = qlab.compare(*easy(30), encode=False, quantum=kernel, classical="rbf", folds=2, repeats=1)
    assert "truncated" in result.caption
    assert "exact" not in f"{result.caption} {result}".lower()


def test_any_model_can_join_on_all_qubits():
    also = {"fixed": qlab.feature_map("zz", 2), "logistic": LogisticRegression(), "sigmoid": "sigmoid"}
    also["function"] = lambda qubits, reps: qlab.feature_map("z", qubits, reps)
    table = qlab.compare(*easy(columns=4), "all", also=also, **SMALL).table
    assert table.loc["function", "qubits"] == table.loc["z", "qubits"] > table.loc["fixed", "qubits"] == 2
    assert table.loc[[*also, "rbf on 2 angles"], "accuracy"].min() > 0.85


def test_a_quantum_side_of_estimators_alone_gets_a_verdict_and_its_smaller_budget_is_said():
    search = GridSearchCV(qlab.QSVM("z", C=1), {"bandwidth": [0.3, 1]})
    result = qlab.compare(*easy(), **SMALL | {"quantum": search})
    assert result.table.loc["quantum", "accuracy"] > 0.85
    assert "2 against 18 tuning trials" in result.summary()
    assert "quantum side has fewer trials" in result.summary()


def test_separate_test_rows_are_the_only_fold_and_their_copies_are_not_trained_on():
    X, y = easy(150)
    X = pd.DataFrame(X, columns=["size", "age"])
    held_out = {"X_test": X[85:][["age", "size"]], "y_test": 1 - y[85:]}
    result = qlab.compare(X[:90], y[:90], **held_out, **SMALL)
    assert [part.tolist() for part in result.folds[0]] == [list(range(85)), list(range(90, 155))]
    assert result.table["accuracy"].max() < 0.15
    assert np.isfinite(result.interval).all()


def test_detection_is_of_the_class_to_detect_and_a_giveaway_is_named():
    X, y = easy()
    X = pd.DataFrame({"noise": X[:, 1], "stamp": y * 1000 + np.arange(90)})
    result = qlab.compare(X, np.array(["normal", "attack"])[y], false_positive_rate=0.1, **SMALL)
    assert "positive class is 'attack'" in result.summary()
    assert result.table.loc["trees", "detection_at_10pct"] > 0.8
    assert "'stamp'" in result.headline()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [0, 1]}, "90 rows, but y has 2"),
        ({"y": [1] * 90}, "only the class"),
        ({"y": [0] * 88 + [1] * 2}, "two classes of at least 5 rows"),
        ({"y": np.linspace(0, 1, 90)}, "measurements"),
        ({"X": np.ones((90, 2))}, "No column tells rows apart"),
        ({"X": np.where(np.eye(90, 2), np.nan, easy()[0]), "encode": False}, "NaN"),
        ({"quantum": qlab.feature_map("zz", 3), "encode": False}, "2 columns, but the circuit"),
        ({"classical": [efficient_su2(2)]}, "names or scikit-learn classifiers"),
        ({"false_positive_rate": 1}, "between 0 and 1"),
        ({"X_test": easy()[0]}, "both X_test and y_test"),
        ({"X_test": easy(9, 3)[0], "y_test": [0] * 9}, "2 columns, but X_test has 3"),
        ({"X_test": easy(9)[0], "y_test": ["no"] * 9}, "test rows have labels such as"),
        ({"quantum": "z", "classical": "forest"}, "classical must be built in"),
        ({"also": "z"}, "used twice"),
        (
            {"quantum": "packed", "classical": "rbf", "encode": False},
            "2 columns, but the circuit 'packed' takes 3",
        ),
        ({"quantum": "packed", "qubits": "all"}, "need a number of qubits"),
        ({"quantum": lambda qubits, reps: efficient_su2(2), "qubits": "all"}, "one parameter a qubit"),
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


def test_the_command_reads_executables_as_train_does(tmp_path):
    write_corpus(tmp_path / "files", files=40)
    words = ["compare", str(tmp_path / "files"), "--folds", "2", "--repeats", "1"]
    result = CliRunner().invoke(app, [*words, "--qubits", "2"])
    assert "From generated data: files (headers).\n\nVerdict: " in result.stdout


def test_the_command_takes_a_csv_to_a_verdict(tmp_path):
    X, y = easy(120)
    rows = pd.DataFrame({"size": X[:, 0], "site": np.arange(120) % 6, "kind": np.where(y, "bad", "good")})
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


def test_the_command_takes_separate_files_of_test_rows_and_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = easy(120)
    rows = pd.DataFrame({"size": X[:, 0] + X[:, 1], "age": X[:, 1]})
    kinds = pd.DataFrame({"label": np.where(y, np.array(["scan", "flood"])[np.arange(120) % 2], "normal")})
    for name, part in {"train": slice(80), "test": slice(80, None)}.items():
        rows[part].to_csv(f"{name}.csv", index=False)
        kinds[part].to_csv(f"{name}_labels.csv", index=False)
    words = "compare train.csv --labels train_labels.csv --test test.csv --test-labels test_labels.csv"
    words += " --negative normal --false-positive-rate 0.1 --out table.csv"
    result = CliRunner().invoke(app, words.split())
    assert "positive class is 'not normal'" in result.stdout
    assert "The 40 separate test rows" in result.stdout
    assert pd.read_csv("table.csv", index_col="model").loc["quantum", "detection_at_10pct"] > 0.8
