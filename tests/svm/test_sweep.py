import numpy as np
import pandas as pd
import pytest
from qiskit.circuit.library import zz_feature_map
from qiskit_machine_learning.kernels import FidelityStatevectorKernel
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC

from qlab.datasets import generate_table, load_table
from qlab.svm.paper import balanced_split, paper_encoder
from qlab.svm.published import published_table
from qlab.svm.sweep import sweep

TABLE = generate_table(300)
X, y = TABLE.X.to_numpy(), TABLE.y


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


def test_intervals_are_students():
    result = sweep(X, y, sizes=[[60, 60]], qubits=[3], kernels=["z", "rbf"], seeds=[0, 1, 2, 3])
    z, rbf = (result.scores.query("kernel == @name")["accuracy"].to_numpy() for name in ("z", "rbf"))
    low, high = stats.ttest_rel(z, rbf).confidence_interval()
    assert result.against("rbf").loc["z"].tolist() == pytest.approx([(low + high) / 2, (high - low) / 2])
    assert result.table()["z"].item() == f"{z.mean():.3f} ± {stats.t.ppf(0.975, 3) * stats.sem(z):.3f}"


def test_what_the_data_cannot_fill_is_reported():
    result = sweep(X, y, sizes=[[40, 20], [500, 100]], qubits=[2, 17], kernels=["rbf"])
    assert result.scores[["train", "qubits"]].to_numpy().tolist() == [[40, 2]]
    assert result.not_run["setting"].tolist() == ["500/100", "17 qubits"]
    with pytest.raises(ValueError, match=r"fills no cell.*only one class"):
        sweep(X, np.zeros(len(X)))


def test_a_table_below_every_size_runs_at_its_own():
    labels = np.repeat(["a", "b", "c"], [12, 30, 18])
    result = sweep(X[:60, :2], labels, sizes=[[500, 100]], qubits=[3], kernels=["zz"])
    assert result.scores[["train", "test", "qubits"]].to_numpy().tolist() == [[30, 6, 2]]
    assert result.not_run["setting"].tolist() == ["500/100", "3 qubits"]


@pytest.mark.parametrize(
    "settings",
    [{"kernels": ["zzz"]}, {"sizes": [40, 20]}, {"qubits": []}, {"seeds": [-1]}, {"shots": 0}],
)
def test_a_bad_grid_is_refused_by_name(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} must"):
        sweep(X, y, **{"sizes": [[40, 20]]} | settings)


def test_the_published_table_has_its_known_corners_and_tally():
    table = published_table()
    assert (table.iloc[0, 0], table.iloc[-1, -1]) == (0.740, 0.608)
    lead = np.sign(table[["zz", "pauli", "zzphi", "z"]].max(axis=1) - table["rbf"])
    assert lead.value_counts().to_dict() == {1: 8, 0: 2, -1: 10}


def test_clamp_fills_three_of_the_papers_sizes(public_data):
    table = load_table("clamp")
    result = sweep(table.X, table.y, qubits=[7], kernels=["zz"])
    assert result.not_run["setting"].tolist() == ["4,000/800", "8,000/1,600"]
    assert result.scores["accuracy"].min() > 0.8


@pytest.mark.parametrize("shape", [(30, 3), (3, 30)])
def test_more_qubits_than_the_data_fills_are_named(shape):
    with pytest.raises(ValueError, match="Set qubits to at most 3"):
        paper_encoder(4).fit(np.random.default_rng(0).random(shape))
