import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector
from qiskit.circuit.library import HamiltonianGate, PauliEvolutionGate, zz_feature_map
from qiskit.quantum_info import SparsePauliOp, random_unitary
from qiskit.transpiler import CouplingMap
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import qlab

STORED = Path(__file__).parent / "v1"


def table():
    random = np.random.default_rng(0)
    y = np.arange(60) % 2
    X = pd.DataFrame(
        {
            "bytes": np.where(random.random(60) < 0.1, np.nan, random.lognormal(2 * y)),
            "proto": random.choice(["tcp", "udp"], 60),
            "host": [f"h{row % 30}" for row in range(60)],
            "seen": pd.date_range("2024", periods=60),
        }
    )
    return X, np.array(["normal", "attack"])[y]


def formulas():
    a, b, circuit = Parameter("rate of 'a'"), Parameter("b"), QuantumCircuit(2)
    circuit.ry(-((a + 2) ** 2) / 3 + (b - a).sin() * 1e-3, 0)
    circuit.barrier()
    circuit.crx(2 ** (-b) - (a / (b + 5)).arctan().exp() + abs(a - 0.5), 0, 1)
    circuit.u(-(a**2), 1 / (3 + b), (a + 3).log() - (b / 9).arcsin() * (a / 9).arccos().tan().cos(), 1)
    circuit.rx(1 - (a - (b - 0.1)) / ((a + 2) * (b + 2)), 0)
    return circuit


def composite():
    circuit = QuantumCircuit(2)
    circuit.append(zz_feature_map(2).to_gate(), [1, 0])
    circuit.unitary(random_unitary(4, seed=0), [0, 1])
    circuit.ch(0, 1, ctrl_state=0)
    circuit.append(PauliEvolutionGate(SparsePauliOp("XY"), circuit.parameters[0]), [0, 1])
    return circuit


def with_weights():
    x, w, circuit = ParameterVector("x", 12), ParameterVector("w", 2), QuantumCircuit(2)
    for place, feature in enumerate(x):
        (circuit.ry if place % 4 < 2 else circuit.rz)(w[place % 2] * feature, place % 2)
    return {"feature_map": circuit, "weights": w, "steps": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {"qubits": 3, "false_positive_rate": 0.1, "class_weight": {"attack": 2}},
        {"qubits": "all"},
        {"qubits": "all", "feature_map": "rbf", "landmarks": 20},
        {"qubits": 2, "feature_map": "zzphi", "shots": 100},
        {"feature_map": qlab.ProjectedKernel(qlab.feature_map("zz", 2), gamma=2)},
        {"feature_map": formulas()},
        {"feature_map": composite()},
        with_weights(),
    ],
)
def test_a_loaded_model_scores_alike(settings, tmp_path):
    X, y = table()
    model = qlab.make_classifier(bandwidth=[1, 2], C=10, **settings).fit(X, y)
    model.save(tmp_path / "model.qlab", origin={"name": "flows", "rows": np.int64(60)})
    loaded = qlab.load(tmp_path / "model.qlab")
    pd.testing.assert_frame_equal(loaded.detect(X, 2), model.detect(X, 2), rtol=0, atol=1e-10)
    assert (loaded.positive_, loaded.origin_) == ("attack", {"name": "flows", "rows": 60})
    assert (loaded.predict(X) == model.predict(X)).all()
    assert clone(loaded).fit(X, y).svm_.trials_.shape == loaded.svm_.trials_.shape
    with np.load(tmp_path / "model.qlab", allow_pickle=False) as stored:
        assert not any(stored[name].dtype.kind == "c" for name in stored)


@pytest.mark.parametrize(
    ("settings", "columns"),
    [
        ({"reps": 1, "entanglement": "linear"}, 3),
        ({"feature_map": "projected", "shots": 100, "landmarks": 10}, 2),
        ({"feature_map": qlab.quantum.TrainableFidelityKernel(formulas(), "b", initial=0.4)}, 1),
        (with_weights() | {"weights": np.array(["w"])}, 12),
    ],
)
@pytest.mark.parametrize("named", [False, True])
def test_a_bare_qsvm_is_stored_too(settings, columns, named, tmp_path):
    X = np.random.default_rng(0).random((30, columns))
    X = pd.DataFrame(X).add_prefix("angle") if named else X
    model = qlab.QSVM(bandwidth=1, C=pd.Series([1, 10]), **settings).fit(X, np.arange(30) % 3)
    model.save(tmp_path / "model", origin=Path("week1.csv"))
    loaded = qlab.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.decision_function(X), model.decision_function(X), rtol=0, atol=1e-10)
    assert loaded.origin_ == {"name": "week1.csv"}
    with pytest.raises(NotFittedError):
        clone(model).save(tmp_path / "model")


def test_scores_are_equal_in_a_new_process(tmp_path):
    X = np.random.default_rng(0).normal(size=(60, 4))
    model = qlab.make_classifier(3, bandwidth=1, C=1).fit(X, np.arange(60) % 3)
    model.save(tmp_path / "model")
    (tmp_path / "pickled").write_bytes(pickle.dumps(model))
    code = (
        "import pickle, qlab; models = qlab.load('model'), pickle.load(open('pickled', 'rb')); "
        f"print([model.decision_function({X[:5].tolist()}).tolist() for model in models])"
    )
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True)
    expected = [model.decision_function(X[:5])] * 2
    np.testing.assert_allclose(json.loads(printed.stdout), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", ["projection", "thermometer"])
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_each_version_still_gives_its_scores(version, name):
    rows = pd.read_csv(STORED.parent / version / "model_scores.csv")
    model = qlab.load(STORED.parent / version / f"model_{name}.qlab")
    offset = model.threshold_ if version == "v2" else 0
    np.testing.assert_allclose(model.decision_function(rows), offset - rows[name], atol=1e-9)
    assert ((model.predict(rows) == "attack") == (rows[name] > model.threshold_)).all()
    assert ("not measured" in model.summary()) == (version == "v1")
    np.testing.assert_allclose(model.detect(rows)["score"], rows[name], atol=1e-9)
    assert (model.positive_, model.calibration_["rows"], model.origin_["origin"]) == (
        "attack",
        30,
        "generated",
    )


@pytest.mark.parametrize("qubits", [3, "all"])
def test_a_file_holds_no_value_of_a_training_row(qubits, tmp_path):
    random = np.random.default_rng(0)
    X = pd.DataFrame({"pay": random.lognormal(10, 1, 201).round(2), "weight": random.normal(70, 9, 201)})
    qlab.make_classifier(qubits, bandwidth=2, C=1).fit(X, X["pay"] > 3e4).save(tmp_path / "model")
    with np.load(tmp_path / "model") as stored:
        numbers = np.concatenate([stored[name].ravel() for name in stored if stored[name].dtype.kind == "f"])
    assert not np.isclose(numbers[:, None], X.to_numpy().ravel(), rtol=1e-7, atol=0).any()
    references = qlab.load(tmp_path / "model").familiarity_.references
    assert len(np.unique(references[:, 0])) < 20


def test_a_function_or_a_coupling_map_is_stored_as_the_kernel_that_it_gave(tmp_path):
    X = np.random.default_rng(0).random((20, 3))
    for settings in {"feature_map": lambda n: zz_feature_map(n)}, {"entanglement": CouplingMap.from_line(3)}:
        model = qlab.QSVM(bandwidth=0.5, C=1, **settings).fit(X, np.arange(20) % 2)
        model.save(tmp_path / "model")
        again = clone(qlab.load(tmp_path / "model")).fit(X, np.arange(20) % 2)
        np.testing.assert_allclose(again.decision_function(X), model.decision_function(X), atol=1e-6)


def rewritten(path, old="", new="", **arrays):
    with np.load(STORED / "model_projection.qlab") as stored:
        text = stored["json"].tobytes().decode()
        assert old in text
        content = dict(stored) | {"json": np.frombuffer(text.replace(old, new).encode(), np.uint8)} | arrays
    with path.open("wb") as file:
        np.savez(file, **content)
    return path


@pytest.mark.parametrize(
    "change",
    [
        {"old": '"Scaler"', "new": '"Popen"'},
        {"old": '"2*x[0]"', "new": '"print(1)"'},
        {"old": '"2*x[0]"', "new": '"x.__class__"'},
        {"old": '"2*x[0]"', "new": '"9**9**9**9"'},
        {"old": '"2*x[0]"', "new": '"2*"'},
        {"old": '"rzz"', "new": '"measure"'},
        {"old": '"origin_"', "new": '"predict"'},
        {"old": '"threshold_"', "new": '"other_"'},
        {"old": '"qubits": 2', "new": '"qubits": 1000000000'},
        {"array_0": np.array([{}], object)},
        {"json": np.zeros(3)},
    ],
)
def test_a_file_that_is_no_model_is_refused(change, tmp_path):
    with pytest.raises(ValueError, match="damaged"):
        qlab.load(rewritten(tmp_path / "model", **change))


def test_cut_flipped_newer_and_missing_files(tmp_path):
    path, whole = tmp_path / "model", (STORED / "model_projection.qlab").read_bytes()
    for broken in b"", b"a,b\n1,2\n", whole[:-40], whole[:400] + bytes(20) + whole[420:]:
        path.write_bytes(broken)
        with pytest.raises(ValueError, match="damaged"):
            qlab.load(path)
    with pytest.raises(ValueError, match=r"version 3.*Upgrade qlab"):
        qlab.load(rewritten(path, format_version=3))
    with pytest.raises(FileNotFoundError):
        qlab.load(tmp_path / "absent")
    with pytest.raises(NotFittedError):
        qlab.make_classifier().save(path)


def test_a_circuit_without_gates_is_refused_and_leaves_no_file(tmp_path):
    circuit = QuantumCircuit(1)
    circuit.append(HamiltonianGate(SparsePauliOp(["X", "Z"]).to_matrix(), Parameter("t")), [0])
    model = qlab.make_classifier(feature_map=circuit, weights=[], bandwidth=1, C=1).fit(*table())
    with pytest.raises(ValueError, match="standard gates"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
