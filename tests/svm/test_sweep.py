import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit import QuantumCircuit, qasm3, qpy
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import zz_feature_map
from qiskit.transpiler import CouplingMap
from qiskit_machine_learning.kernels import FidelityStatevectorKernel
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.metrics import f1_score, r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, StandardScaler
from sklearn.svm import SVC, SVR

import qlab
from qlab._base.storage import cache_folder
from qlab.datasets import generate_table, load_table
from qlab.quantum import diagnostics
from qlab.svm.cells import Cell
from qlab.svm.paper import balanced_split, paper_encoder, published_scores
from qlab.svm.sweep import sweep

TABLE = generate_table(300)
X, y = TABLE.X.to_numpy(), np.asarray(TABLE.y)
SMALL = {"sizes": [[60, 40]], "qubits": 3}


@pytest.fixture(autouse=True)
def no_saved_cells(tmp_path, monkeypatch):
    monkeypatch.setenv("QLAB_CACHE", str(tmp_path / "cache"))


def ring(qubits, reps):
    circuit, x = QuantumCircuit(qubits), ParameterVector("x", qubits)
    for _ in range(reps):
        for qubit in range(qubits):
            circuit.ry((qubit + 1) * x[qubit], qubit)
        for qubit in range(qubits - 1):
            circuit.cz(qubit, qubit + 1)
    return circuit


def by_hand(kernel, C=1.0, seed=0):
    train, test = balanced_split(y, 60, 40, seed)
    rounding = FunctionTransformer(lambda angles: angles.round(9))  # seeded shots follow the last digit
    model = make_pipeline(paper_encoder(kernel.num_features), rounding, SVC(kernel=kernel, C=C))
    return model.fit(X[train], y[train]).score(X[test], y[test])


def test_a_split_is_balanced_disjoint_and_seeded():
    train, test = balanced_split(y, 100, 40, seed=1)
    assert np.bincount(y[train]).tolist() == [50, 50]
    assert np.bincount(y[test]).tolist() == [20, 20]
    assert len({*train, *test}) == 140
    assert balanced_split(y, 100, 40, seed=1)[0].tolist() == train.tolist()
    assert balanced_split(y, 100, 40, seed=2)[0].tolist() != train.tolist()


def test_pixels_in_single_precision_give_the_angles_of_double():
    pixels = np.random.default_rng(0).random((600, 700), dtype=np.float32)
    single, double = (
        paper_encoder(4, "none").fit(rows).transform(rows) for rows in (pixels, pixels.astype(float))
    )
    assert np.abs(single - double).max() < 1e-12


def test_cells_equal_qiskit_and_scikit_learn_by_hand():
    settings = {
        "sizes": [[80, 60]],
        "qubits": [3, 5],
        "seeds": [4],
        "shots": None,
        "column_scaling": "standard",
    }
    scores = sweep(X, y, kernels=["zz", "polynomial"], **settings).scores.query("qubits == 3")
    train, test = balanced_split(y, 80, 60, 4)
    qiskit = FidelityStatevectorKernel(
        feature_map=zz_feature_map(3, entanglement="linear"), enforce_psd=False
    )
    for row, kernel in zip(scores.itertuples(), [qiskit.evaluate, "poly"], strict=True):
        model = make_pipeline(StandardScaler(), PCA(3), MinMaxScaler(), SVC(kernel=kernel))
        predicted = model.fit(X[train], y[train]).predict(X[test])
        assert row.accuracy == np.mean(predicted == y[test])
        assert row.f1 == pytest.approx(f1_score(y[test], predicted))
        assert row.f1_weighted == pytest.approx(f1_score(y[test], predicted, average="weighted"))


def test_a_cell_does_not_depend_on_the_rest_of_the_grid(tmp_path, monkeypatch):
    whole = sweep(X, y, sizes=[[40, 20], [100, 100]], qubits=[2, 4], seeds=[0, 1], shots=10).scores
    monkeypatch.setenv("QLAB_CACHE", str(tmp_path))
    alone = sweep(X, y, sizes=[[100, 100]], qubits=[2], seeds=[1], shots=10, workers=1)
    assert alone.resumed == 0
    expected = whole.query("train == 100 and qubits == 2 and seed == 1").reset_index(drop=True)
    pd.testing.assert_frame_equal(alone.scores, expected)


def test_intervals_are_students_widened_for_the_rows_that_splits_share():
    result = sweep(X, y, sizes=[[60, 60]], qubits=[3], kernels=["z", "rbf"], seeds=[0, 1, 2, 3])
    z, rbf = (result.scores.query("kernel == @name")["accuracy"].to_numpy() for name in ("z", "rbf"))
    factor = stats.t.ppf(0.975, 3) * np.sqrt(1 / 4 + 60 / 240)  # Nadeau and Bengio's
    expected = [np.mean(z - rbf), factor * np.std(z - rbf, ddof=1)]
    assert result.against("rbf").loc["z"].tolist() == pytest.approx(expected)
    assert result.table()["z"].item() == f"{z.mean():.3f} ± {factor * z.std(ddof=1):.3f}"


def test_what_the_data_cannot_fill_is_reported():
    result = sweep(X, y, sizes=[[40, 20], [500, 100]], qubits=[2, 17], kernels=["rbf"])
    assert result.scores[["train", "qubits"]].to_numpy().tolist() == [[40, 2]]
    assert result.not_run["setting"].tolist() == ["500/100", "17 qubits"]
    with pytest.raises(ValueError, match="only the class"):
        sweep(X, np.zeros(len(X)))


def test_a_table_below_every_size_runs_at_its_own():
    labels = np.repeat(["a", "b", "c"], [12, 30, 18])
    result = sweep(X[:60, :2], labels, sizes=[[500, 100]], qubits=[3], kernels=["zz"])
    assert result.scores[["train", "test", "qubits"]].to_numpy().tolist() == [[30, 6, 2]]
    assert result.not_run["setting"].tolist() == ["500/100", "3 qubits"]


@pytest.mark.parametrize(
    "settings",
    [
        {"kernels": ["zzz"]},
        {"kernels": [3]},
        {"sizes": [40, 20]},
        {"qubits": []},
        {"seeds": [-1]},
        {"shots": [None, 0]},
        {"C": [1, -1]},
        {"bandwidth": "wide"},
        {"reps": [1.5]},
    ],
)
def test_a_bad_grid_is_refused_by_name(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} must"):
        sweep(X, y, **{"sizes": [[40, 20]]} | settings)


def test_the_published_table_has_its_known_corners_and_tally():
    table = published_scores().pivot(index=["train", "qubits"], columns="kernel", values="accuracy")
    assert (table["zz"].iloc[0], table["sigmoid"].iloc[-1]) == (0.740, 0.608)
    lead = np.sign(table[["zz", "pauli", "zzphi", "z"]].max(axis=1) - table["rbf"])
    assert lead.value_counts().to_dict() == {1: 8, 0: 2, -1: 10}


def test_clamp_fills_the_papers_smaller_sizes(public_data):
    table = load_table("clamp")
    result = sweep(table.X, table.y, qubits=[7], kernels=["zz"])
    assert result.not_run["setting"].tolist()[-1] == "8,000/1,600"
    assert result.scores["train"].tolist()[:3] == [500, 1000, 2000]
    assert result.scores["accuracy"].min() > 0.8


@pytest.mark.parametrize("shape", [(30, 3), (3, 30)])
def test_more_qubits_than_the_data_fills_are_named(shape):
    with pytest.raises(ValueError, match="Set qubits to at most 3"):
        paper_encoder(4).fit(np.random.default_rng(0).random(shape))


def test_every_setting_is_a_list_and_a_column_and_no_classical_cell_repeats():
    lists = {"reps": [1, 2], "entanglement": ["linear", "full"], "bandwidth": [0.3, 1], "shots": [None, 20]}
    result = sweep(X, y, kernels=["zz", "z", "rbf"], C=[0.1, 10], **lists, **SMALL)
    assert result.scores["kernel"].value_counts().to_dict() == {"zz": 32, "z": 16, "rbf": 2}
    assert result.scores.query("kernel == 'rbf'")[list(lists)].isna().all(axis=None)
    for row in result.scores.query("kernel == 'zz'").itertuples():
        circuit = qlab.feature_map("zz", 3, int(row.reps), row.entanglement)
        shots = None if np.isnan(row.shots) else int(row.shots)
        kernel = qlab.FidelityKernel(circuit, bandwidth=row.bandwidth, shots=shots, seed=0)
        assert row.accuracy == by_hand(kernel, row.C)
    accuracy = result.scores.set_index("model")["accuracy"]
    assert list(result.table()) == list(accuracy.index)
    model = "z, reps 2, bandwidth 0.3, exact, C 10"
    assert result.against().loc[model, "difference"] == accuracy[model] - accuracy["rbf, C 10"]


def test_classical_kernels_need_no_room_for_a_large_matrix():
    cell = Cell({}, "rbf", "rbf", [1.0])
    assert cell.memory(200_000, 50_000) == 2**30


def test_empty_cells_take_the_training_median():
    rows = np.random.default_rng(0).lognormal(sigma=3, size=(50, 4))
    encoder = paper_encoder(2, "standard").fit(rows)
    assert np.allclose(*encoder.transform([[np.nan, 1, 1, 1], [np.median(rows[:, 0]), 1, 1, 1]]))


@pytest.mark.parametrize("most_entries", [10, 2**27])
def test_classical_kernels_are_scikit_learns_defaults(most_entries, monkeypatch):
    monkeypatch.setattr("qlab.svm.cells.MOST_ENTRIES", most_entries)
    train, test = balanced_split(y, 100, 200, 0)
    scores = sweep(
        X, y, sizes=[[100, 200]], qubits=5, kernels=["linear", "polynomial", "rbf", "sigmoid"]
    ).scores
    for accuracy, name in zip(scores["accuracy"], ["linear", "poly", "rbf", "sigmoid"], strict=True):
        model = make_pipeline(paper_encoder(5), SVC(kernel=name)).fit(X[train], y[train])
        assert accuracy == model.score(X[test], y[test])


def test_shot_counts_share_a_simulation_and_resume(monkeypatch):
    simulated, states = [], qlab.FidelityKernel.states
    monkeypatch.setattr(qlab.FidelityKernel, "states", lambda k, X: simulated.append(len(X)) or states(k, X))
    settings = {"kernels": "zz", "shots": [10, None, 100], "C": [1, 10]} | SMALL
    first, second = sweep(X, y, **settings), sweep(X, y, **settings)
    assert (simulated, first.resumed, second.resumed) == ([60, 40], 0, 6)
    pd.testing.assert_frame_equal(first.scores, second.scores)


def resumed(rows=X, **settings):
    return sweep(rows, y, **{"kernels": ["z", "rbf"], "workers": 1} | SMALL | settings).resumed


def test_cells_before_a_failure_are_kept_and_the_failing_one_is_named():
    undefined = QuantumCircuit(1, name="undefined")
    undefined.ry((ParameterVector("x", 1)[0] - 5).log(), 0)
    with pytest.raises(ValueError, match=r"cell undefined, train 60, test 40, 1 qubits.* failed"):
        resumed(kernels=["z", "rbf", undefined])
    assert resumed(kernels=["linear", "rbf", "z"]) == 2


def test_other_data_or_other_code_never_reuses_a_cell(monkeypatch):
    assert [resumed(), resumed(), resumed(X[::-1]), resumed(C=2)] == [0, 2, 0, 0]
    monkeypatch.setattr("qlab.svm.cells.versions", lambda: {"qlab code": "other"})
    assert resumed() == 0


def test_a_damaged_cell_is_computed_again():
    resumed()
    next(cache_folder("grid").iterdir()).write_text('{"form')
    assert [resumed(), resumed()] == [1, 2]


def test_a_cache_that_cannot_be_written_does_not_stop_the_grid(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QLAB_CACHE", str(tmp_path / "file"))
    assert [resumed(), resumed()] == [0, 0]


def test_projected_and_packed_kernels_equal_their_pipelines():
    scores = sweep(X, y, kernels=["projected", "packed"], shots=None, **SMALL).scores
    linear = qlab.feature_map("zz", 3, entanglement="linear")
    kernels = [qlab.ProjectedKernel(linear)]
    kernels.append(qlab.FidelityKernel(qlab.feature_map("packed", 3)))
    assert scores["accuracy"].tolist() == list(map(by_hand, kernels))
    assert scores["features"].tolist() == [3, 6]


def test_users_circuits_come_as_objects_functions_and_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (tmp_path / "stored.qpy").open("wb") as file:
        qpy.dump(ring(3, 2), file)
    (tmp_path / "text.qasm").write_text(qasm3.dumps(ring(3, 2)), encoding="utf-16")
    (tmp_path / "maps.py").write_text(f"from {__name__} import ring as mine")
    kernels = [ring(3, 2), ring, "stored.qpy", "text.qasm", "maps:mine", f"{__name__}:ring"]
    scores = sweep(X, y, sizes=[[60, 40]], qubits=[2, 3], kernels=kernels, shots=None).scores
    assert scores.query("qubits == 2")["kernel"].tolist() == ["ring", "mine", "ring 2"]
    assert scores.query("qubits == 3")["accuracy"].tolist() == [by_hand(qlab.FidelityKernel(ring(3, 2)))] * 6


@pytest.mark.parametrize(
    ("entry", "message"),
    [("bad.qpy", "as QPY"), ("bad.qasm", "as OpenQASM 3"), ("nowhere:f", "imported"), ("math:sine", "'sin")],
)
def test_a_circuit_that_cannot_be_loaded_is_named(entry, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "bad.qpy", "bad.qasm":
        (tmp_path / name).write_text("not a circuit")
    with pytest.raises(ValueError, match=message):
        sweep(X, y, kernels=[entry], **SMALL)


def test_another_circuit_of_the_same_name_is_not_taken_for_a_saved_cell():
    assert [sweep(X, y, kernels=[ring(3, 1)], **SMALL).resumed for _ in range(2)] == [0, 1]
    wrapped = [QuantumCircuit(3).compose(ring(3, reps).to_gate(label="mine")) for reps in (1, 2)]
    for circuit in wrapped:
        circuit.data[0].operation.name = "mine"
        assert sweep(X, y, kernels={"mine": circuit}, **SMALL).resumed == 0


def test_an_rbf_kernel_is_listed_by_its_name():
    with pytest.raises(ValueError, match='list it as "rbf"'):
        sweep(X, y, kernels=[qlab.quantum.RBFKernel(3)], **SMALL)


def test_weights_are_not_taken_for_data():
    circuit = ring(2, 1)
    circuit.rx(ParameterVector("w", 1)[0], 0)
    with pytest.raises(ValueError, match="weights"):
        sweep(X, y, kernels=[circuit], **SMALL)


def test_wide_circuits_run_and_those_too_entangled_are_reported():
    wide = np.random.default_rng(0).normal(size=(len(y), 45)) + y[:, None]
    settings = {"qubits": 40, "entanglement": ["linear", "full"], "bandwidth": 0.05, "shots": None, "C": 10}
    result = sweep(wide, y, sizes=[[60, 40]], kernels="zz", **settings)
    assert result.scores[["qubits", "entanglement"]].to_numpy().tolist() == [[40, "linear"]]
    assert result.scores["accuracy"].item() > 0.8
    assert result.not_run["setting"].tolist() == ["zz, 40 qubits, reps 2, entanglement full"]


def test_noise_is_an_axis():
    settings = {"sizes": [[20, 10]], "qubits": 2, "kernels": ["zz", "rbf"], "shots": None}
    result = sweep(X, y, noise=[None, 0.0, 0.01, "fake_manila"], **settings)
    assert result.scores["backend"].str.startswith("noise model").tolist() == [False, True, True, True, False]
    assert result.scores["accuracy"][0] == result.scores["accuracy"][1]
    assert "zz, noise fake_manila" in result.table()
    with pytest.raises(ValueError, match="ibm_fez"):
        sweep(X, y, noise="ibm_fez", **settings)


def test_f1_is_that_of_the_class_to_detect_whatever_its_name():
    def f1(labels, **settings):
        return sweep(X, labels, kernels="rbf", **SMALL, **settings).scores["f1"].item()

    words = np.array(["normal", "attack"])[y]
    assert f1(words) == f1(y) == f1(1 - y, positive=0) != f1(words, positive="normal")


def test_text_and_gaps_are_read_and_a_giveaway_is_named():
    table = TABLE.X.assign(
        kind=np.array(["a", "b", "c"])[np.arange(300) % 3], stamp=y * 1000.0 + np.arange(300)
    )
    table.iloc[::7, 0] = np.nan
    with pytest.warns(UserWarning, match="'stamp'"):
        result = sweep(table, y, kernels="rbf", **SMALL)
    assert "'stamp'" in str(result)


def test_copies_cannot_be_memorised():
    random = np.random.default_rng(0)
    copies = np.repeat(np.arange(60), 6)
    rows, labels = random.normal(size=(60, 6))[copies], copies % 2
    result = sweep(rows, labels, sizes=[[240, 120]], qubits=6, kernels="rbf", C=1000, seeds=range(4))
    assert result.scores["accuracy"].mean() < 0.7
    assert "300 rows are copies" in str(result)


@given(st.lists(st.integers(0, 59), min_size=120, max_size=120), st.integers(0, 99))
def test_a_split_with_groups_is_balanced_and_parts_no_group(members, seed):
    labels = np.arange(240) % 2
    groups = np.concatenate([members, 100 + np.arange(120)])
    train, test = balanced_split(labels, 41, 20, seed, groups)
    assert (np.bincount(labels[train]).tolist(), np.bincount(labels[test]).tolist()) == ([21, 20], [10, 10])
    assert not set(groups[train]) & set(groups[test])


def test_fits_that_could_outlast_a_stop_run_in_processes_and_score_the_same(tmp_path, monkeypatch):
    settings = {"kernels": [lambda qubits, reps: ring(qubits, reps), "rbf"], "workers": 2} | SMALL
    in_threads = sweep(X, y, **settings)
    monkeypatch.setenv("QLAB_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr("qlab.svm.sweep.SLOW_FIT", 0)
    pd.testing.assert_frame_equal(sweep(X, y, **settings).scores, in_threads.scores)


def test_a_rival_with_several_settings_gets_a_row_for_each_that_a_model_does_not_take():
    result = sweep(X, y, kernels=["zz", "z", ring(3, 1), "rbf"], reps=[1, 2], shots=[None, 20], **SMALL)
    accuracy, gaps = result.scores.set_index("model")["accuracy"], result.against("zz")["difference"]
    assert len(gaps) == 4 + 4 + 4
    for row, model, rival in [
        ("z, reps 1, exact", "z, reps 1, exact", "zz, reps 1, exact"),
        ("circuit, 20 shots against zz, reps 2, 20 shots", "circuit, 20 shots", "zz, reps 2, 20 shots"),
        ("rbf against zz, reps 1, exact", "rbf", "zz, reps 1, exact"),
    ]:
        assert gaps[row] == accuracy[model] - accuracy[rival]
    with pytest.raises(ValueError, match="f1_weighted"):
        result.table("f1 weighted")


def test_a_circuit_whose_width_the_rival_lacks_has_an_empty_row():
    result = sweep(X, y, kernels=[ring(4, 1), "rbf"], **SMALL)
    assert result.against().loc["circuit"].isna().all()


def test_a_function_keeps_its_own_entanglement_and_takes_reps_by_name():
    def chain(qubits, entanglement="linear", reps=5):
        return zz_feature_map(qubits, reps, entanglement)

    scores = sweep(X, y, kernels=[chain, "zz"], shots=None, entanglement=[None, "full"], **SMALL).scores
    assert scores["entanglement"].fillna("its own").tolist() == ["its own", "full", "linear", "full"]
    assert scores["accuracy"][:2].tolist() == scores["accuracy"][2:].tolist()


def test_circuits_of_one_width_with_other_inputs_stay_apart_and_more_inputs_are_said():
    def two_a_qubit(count, reps):
        circuit = QuantumCircuit((count + 1) // 2)
        for place, angle in enumerate(ParameterVector("x", count)):
            (circuit.rz if place % 2 else circuit.ry)(angle, place // 2)
        return circuit

    result = sweep(X, y, sizes=[[60, 40]], qubits={3, 4}, kernels={"zz": two_a_qubit, "rbf": "rbf"})
    assert list(result.table()) == ["zz, 3 features", "zz, 4 features", "rbf"]
    assert "a qubit went to zz" in result.caption


def test_a_layout_may_be_a_list_of_pairs():
    result = sweep(X, y, kernels="zz", entanglement=[[(0, 1), (1, 2)], "linear"], shots=None, **SMALL)
    assert result.table().shape == (1, 2)
    assert result.scores["accuracy"].nunique() == 1


def test_the_encoder_can_give_a_frame():
    framed = paper_encoder(3).set_output(transform="pandas").fit(TABLE.X).transform(TABLE.X[5:9])
    assert framed.index.tolist() == [5, 6, 7, 8]
    np.testing.assert_allclose(framed, paper_encoder(3).fit(X).transform(X[5:9]))


def test_the_encoder_leaves_its_input_unchanged():
    given = X.copy()
    paper_encoder(3, "none")[:2].fit(given)
    assert np.array_equal(given, X)


ANGLES = np.random.default_rng(0).random((150, 4))
SIDE = ANGLES[:, 0] > ANGLES[:, 1]


def as_given(target=SIDE, rows=ANGLES, **settings):
    split = {"X_test": rows[90:], "y_test": target[90:], "encode": False, "shots": None}
    return sweep(rows[:90], target[:90], **split | settings)


def test_given_angles_and_a_given_split_need_no_sizes_or_qubits():
    result = as_given(kernels=["iqp", "covariant", "packed", "rbf", ring(3, 1)], seeds=[0, 1])
    found = result.scores.query("seed == 0").set_index("kernel")
    assert found["qubits"].to_dict() == {"covariant": 2, "packed": 3, "iqp": 4, "rbf": 4}
    assert found[["train", "test", "features"]].drop_duplicates().to_numpy().tolist() == [[90, 60, 4]]
    assert found["accuracy"]["rbf"] == SVC().fit(ANGLES[:90], SIDE[:90]).score(ANGLES[90:], SIDE[90:])
    assert result.not_run["reason"].tolist() == ["It takes 3 columns, and X has 4."]
    assert "this one split" in result.caption


def test_a_given_split_can_be_encoded_and_sampled_and_loses_its_copies():
    rows = np.vstack([ANGLES[:145], ANGLES[:5]])
    result = as_given(rows=rows, kernels="rbf", encode=True, qubits=2, sizes=[[40, 60], [85, 60], [90, 60]])
    model = make_pipeline(paper_encoder(2), SVC()).fit(rows[5:90], SIDE[5:90])
    assert result.scores["train"].tolist() == [40, 85]
    assert result.scores["accuracy"][1] == model.score(rows[90:], SIDE[90:])
    assert "5 rows are copies" in str(result)


def test_a_trained_kernel_gets_the_columns_that_it_was_trained_on():
    circuit, weights = ring(4, 1), ParameterVector("w", 4)
    for qubit, weight in enumerate(weights):
        circuit.rx(weight * circuit.parameters[-4 + qubit], qubit)
    trained = qlab.train_kernel(circuit, weights, ANGLES[:40], SIDE[:40], steps=3)
    result = sweep(ANGLES, SIDE, kernels=[trained, "rbf"], shots=None, sizes=[[60, 40]], qubits=4)
    train, test = balanced_split(SIDE, 60, 40, 0)
    by_svc = SVC(kernel=trained).fit(ANGLES[train], SIDE[train]).score(ANGLES[test], SIDE[test])
    assert result.scores["accuracy"][0] == by_svc
    assert "got the columns as they are" in result.caption
    with pytest.raises(ValueError, match="very columns that it was trained on"):
        sweep(X, y, kernels=[trained], **SMALL)


def test_an_amount_is_a_regression_in_any_unit():
    amount = np.sin(3 * ANGLES[:, 0]) + ANGLES[:, 1]
    result = as_given(1000 * amount, kernels=["z", "rbf"], diagnostics=True)
    standard = (amount - amount[:90].mean()) / amount[:90].std()
    predicted = SVR().fit(ANGLES[:90], standard[:90]).predict(ANGLES[90:])
    assert result.scores["r2"][1] == pytest.approx(r2_score(standard[90:], predicted), abs=1e-3)
    assert result.scores["rmse"][1] == pytest.approx(
        1000 * amount[90:].std() * (1 - result.scores["r2"][1]) ** 0.5
    )
    assert result.against().loc["z", "difference"] == pytest.approx(-result.scores["r2"].diff()[1])
    assert "accuracy" not in result.scores
    drawn = sweep(ANGLES, amount.round(), kernels="rbf", qubits=4, regression=True).scores
    assert drawn[["train", "test"]].to_numpy().tolist() == [[125, 25]]
    assert drawn["r2"].item() > 0.3
    halves = as_given(np.round(2 * amount) / 2, kernels="rbf")  # few values, but `train_kernel`'s amounts too
    assert "r2" in halves.scores and "R²" in str(halves)
    assert "accuracy" in as_given(SIDE - 0.5, kernels="rbf").scores


def test_a_given_split_that_leaves_nothing_to_train_on_is_refused():
    with pytest.raises(ValueError, match="also in X_test"):
        as_given(X_test=ANGLES[:90], y_test=SIDE[:90])


def test_diagnostics_are_columns():
    scores = as_given(kernels=["zz", "rbf", "linear"], diagnostics=True).scores
    K = qlab.FidelityKernel(qlab.feature_map("zz", 4, entanglement="linear"))(ANGLES[:90])
    assert scores["label_alignment"][0] == pytest.approx(diagnostics.target_alignment(K, SIDE[:90]))
    assert scores["shots_needed"][0] == diagnostics.shots_needed(K)
    assert scores["rbf_similarity"][1] == pytest.approx(1)
    assert np.isnan(scores["spread"][2])


def test_a_truncated_kernel_is_never_called_exact_and_warns_on_resuming():
    kernel = qlab.FidelityKernel(qlab.feature_map("zz", 4), simulator="chain", max_bond=1)
    for saved in 0, 2:
        with pytest.warns(UserWarning, match="max_bond"):
            result = as_given(kernels=[kernel], shots=[None, 10])
        assert result.resumed == saved
        assert "truncated" in result.caption
        assert "exact" not in str(result)


def test_f1_waits_for_the_class_to_detect_and_accuracy_does_not():
    result = as_given(np.where(SIDE, "cat", "dog"), kernels="rbf")
    assert result.scores["accuracy"].item() > 0.8
    with pytest.raises(ValueError, match="positive="):
        result.table("f1")


def test_a_layout_may_be_a_coupling_map_or_one_list_of_pairs():
    layouts = [CouplingMap.from_line(9), [(0, 1), (1, 2), (2, 3)], "linear"]
    found = [as_given(kernels="iqp", entanglement=each, diagnostics=True).scores for each in layouts]
    assert pd.concat(found)["spread"].round(12).nunique() == 1


def test_a_result_fits_a_line_and_keeps_names_as_text():
    result = as_given(kernels={"<b>": "z", "zz": "zz"}, C=[1, 2, 3, 4], bandwidth=[0.5, 1])
    assert max(map(len, repr(result).splitlines())) <= 100
    assert "&lt;b&gt;" in result._repr_html_()
