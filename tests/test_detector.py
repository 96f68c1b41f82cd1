"""`qlab train` and `qlab score`."""

import io

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import qlab
from qlab.cli import app
from qlab.pe import write_corpus
from qlab.tables import files


def run(*arguments, fails=False):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == int(fails), result.output
    return result


def scores(*arguments):
    return pd.read_csv(io.StringIO(run("score", *arguments).stdout))


def flows(rows, seed):
    random = np.random.default_rng(seed)
    kind = random.choice(["normal", "normal", "scan", "flood"], rows)
    rate = random.normal(size=rows) + 4.0 * (kind != "normal")
    port = random.choice(["80", "443", "dns", "other"], rows)
    return pd.DataFrame({"id": np.arange(rows), "rate": rate.round(4), "port": port, "label": kind})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    flows(250, 0).to_csv(folder / "train.csv", index=False)
    flows(600, 1).to_csv(folder / "test.csv", index=False)
    result = run("train", folder / "train.csv", "--out", folder / "model", "--test", folder / "test.csv")
    return folder, result.stdout


def test_train_detects_any_attack_at_one_percent_and_reports_its_test(trained):
    folder, said = trained
    model, test = qlab.load(folder / "model"), flows(600, 1)
    assert model.positive_ == "not normal" and model.calibration_["false_positive_rate"] == 0.01
    assert model.origin_["sha256"] == qlab.read_table(folder / "train.csv").sha256
    flagged, normal = scores(folder / "model", folder / "test.csv")["flagged"], test["label"] == "normal"
    assert flagged[normal].mean() < model.calibration_["high"] and flagged[~normal].mean() > 0.5
    assert (
        f"False positives: {flagged[normal].mean():.1%} ({flagged[normal].sum()} of {normal.sum()};" in said
    )
    assert model.summary() in said
    assert f"Detected: {flagged[~normal].mean():.1%}" in said


@pytest.mark.parametrize(("qubits", "feature_map"), [("All", "z"), ("2", "packed")])
def test_train_takes_qubits_as_compare_does(tmp_path, qubits, feature_map):
    flows(40, 0).to_csv(tmp_path / "few.csv", index=False)
    run("train", tmp_path / "few.csv", "--out", tmp_path / "model", "--qubits", qubits)
    assert qlab.load(tmp_path / "model").svm_.feature_map == feature_map


def test_every_row_is_scored_in_order_whatever_the_columns_and_batches(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BATCH_BYTES", 900)
    model, later = trained[0] / "model", flows(200, 2).sort_values("port")  # some batches hold only 80
    later = later.assign(id="=" + later["id"].astype(str))
    lines = later[["port", "id", "rate"]].rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",")
    lines = lines.splitlines()
    lines[150], lines[160] = ";;", "1;2;3;4"
    (tmp_path / "later.csv").write_text("\n".join(lines))
    found, expected = scores(model, tmp_path / "later.csv", "--reasons", 1), qlab.load(model).detect(later)
    assert found["row"].tolist() == list(range(1, 201)) and found["ID"][0] == "'" + later["id"].iloc[0]
    assert found["skipped"].dropna().to_dict() == {149: "empty", 159: "more cells than the header"}
    usable = found["skipped"].isna().to_numpy()
    np.testing.assert_allclose(found["score"][usable], expected["score"][usable], atol=1e-6)
    assert found["flagged"][usable].tolist() == expected["flagged"][usable].tolist()
    assert found["score"][~usable].isna().all() and found["reasons"].mode()[0] == "rate"


def test_the_model_and_not_the_batch_decides_what_is_text(tmp_path):
    random = np.random.default_rng(0)
    port = random.choice(["22", "80", "443", "dns", "icmp"], 300)
    frame = pd.DataFrame({"port": port, "size": random.normal(size=300), "label": port == "dns"})
    qlab.make_classifier("all", bandwidth=1, C=1).fit(frame[["port", "size"]], frame["label"]).save(
        tmp_path / "model"
    )
    later = pd.DataFrame(
        {"port": ["dns", *["22", "80", "443"] * 5], "size": [*"01234567890123", "bad", "odd"]}
    )
    later.to_csv(tmp_path / "later.csv", index=False)
    result = run("score", tmp_path / "model", tmp_path / "later.csv")
    with pytest.warns(UserWarning, match="'size' has cells that are no numbers"):
        expected = qlab.load(tmp_path / "model").detect(later)["score"]
    np.testing.assert_allclose(pd.read_csv(io.StringIO(result.stdout))["score"], expected)
    assert "count as empty: 2 in 'size'" in result.stderr


def test_a_model_of_arrays_scores_columns_by_place(tmp_path):
    X = np.random.default_rng(0).normal(size=(60, 3))
    model = qlab.make_classifier(2, bandwidth=1, C=1).fit(X, X[:, 0] > 0)
    model.save(tmp_path / "model")
    np.savez(tmp_path / "later.npz", X=X, y=X[:, 0] > 0)
    np.testing.assert_allclose(
        scores(tmp_path / "model", tmp_path / "later.npz")["score"], model.detect(X)["score"]
    )


def test_a_missing_column_is_named_and_no_rows_give_a_header(trained, tmp_path):
    model, path = trained[0] / "model", tmp_path / "later.csv"
    flows(5, 2).drop(columns="port").to_csv(path, index=False)
    result = run("score", model, path, fails=True)
    assert "'port'" in result.stderr and not result.stdout
    path.write_text("rate,port\n")
    assert run("score", model, path).stdout == "row,score,flagged,unfamiliar,skipped\n"


def test_a_rate_that_the_rows_cannot_give_is_said_and_nothing_is_overwritten(trained, tmp_path):
    table, out = tmp_path / "few.csv", tmp_path / "model"
    flows(60, 0).assign(rate=0, copy=lambda rows: rows["label"] == "normal").to_csv(table, index=False)
    result = run("train", table, "--out", out, "--false-positive-rate", 0.001, fails=True)
    assert "1,000 benign rows" in result.stderr and not out.exists()
    assert "needs at least 100 benign rows" in run("train", table, "--out", out).stdout
    assert "'copy' alone gives the label away" in run("score", out, table).stderr
    assert "exists already" in run("train", table, "--out", out, fails=True).stderr


def test_executables_with_a_threshold_from_known_good_files(tmp_path):
    write_corpus(tmp_path / "train", files=40)
    write_corpus(tmp_path / "own", files=20, seed=1)
    own = tmp_path / "own" / "benign"
    (own / "notes.txt").write_text("No executable.")
    options = "--out", tmp_path / "model", "--known-good", own, "--false-positive-rate", 0.2
    assert "10 known-good rows" in run("train", tmp_path / "train", *options).stdout
    found = scores(tmp_path / "model", own).set_index("name")
    assert len(found) == 11 and found["skipped"].dropna().index.tolist() == ["notes.txt"]
    assert found["flagged"].sum() <= 2


def test_a_stored_qsvm_is_refused_with_what_to_do(tmp_path):
    qlab.QSVM("z", bandwidth=1, C=1).fit([[0.0], [1.0]], [0, 1]).save(tmp_path / "angles.qlab")
    result = CliRunner().invoke(app, ["score", str(tmp_path / "angles.qlab"), "rows.csv"])
    assert (result.exit_code, "make_classifier" in result.stderr) == (1, True)


def test_scores_go_to_a_file_whole_or_not_at_all_and_never_replace_an_input(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BATCH_BYTES", 1000)
    model, later, out = trained[0] / "model", tmp_path / "later.csv", tmp_path / "scores.csv"
    rows = flows(60, 2).assign(url="http://例え.example/ñ")
    rows.to_csv(later, index=False)
    assert not run("score", model, later, "--out", out).stdout
    written = out.read_bytes()
    assert written.decode() == run("score", model, later).stdout and "例え" in pd.read_csv(out)["url"][59]
    assert "exists already" in run("score", model, later, "--out", out, fails=True).stderr
    misnamed = out.with_suffix(".parquet")
    assert "writes a CSV" in run("score", model, later, "--out", misnamed, fails=True).stderr
    assert not misnamed.exists()
    rows.assign(rate=[1.5] * 30 + ["error"] * 30).to_csv(later, index=False)
    assert "'rate'" in run("score", model, later, "--out", out, "--overwrite", fails=True).stderr
    assert out.read_bytes() == written and sorted(tmp_path.iterdir()) == [later, out]
    for victim in model, later:
        assert (
            "would replace" in run("score", model, later, "--out", victim, "--overwrite", fails=True).stderr
        )
    for option in "--test", "--known-good", "--labels", "--test-labels":
        result = run("train", later, option, out, "--out", out, "--overwrite", fails=True)
        assert "would replace" in result.stderr


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": ["up", "down"] * 15}, "--positive down or --positive up"),
        ({"label": [-1, 0, 1] * 10}, "--unlabelled -1"),
        ({"rate": 1, "port": [f"note {row}" for row in range(30)]}, "free text"),
    ],
)
def test_train_stores_nothing_where_it_would_have_to_guess_or_cannot_learn(tmp_path, columns, message):
    flows(30, 0).assign(**columns).to_csv(table := tmp_path / "table.csv", index=False)
    assert message in run("train", table, "--out", tmp_path / "model", fails=True).stderr
    assert list(tmp_path.iterdir()) == [table]


def test_a_model_holds_no_category_nor_extreme_value_and_no_known_good_row_trains_it(tmp_path):
    rows = flows(80, 0).assign(owner=[f"user{row % 30}@example.org" for row in range(80)])
    rows.loc[70, "rate"] = 123.4567
    rows.to_csv(table := tmp_path / "table.csv", index=False)
    rows[rows["label"] == "normal"][:10].to_csv(own := tmp_path / "own.csv", index=False)
    said = run("train", table, "--out", tmp_path / "model", "--known-good", own).stdout
    assert "70 rows" in said and "10 (copies of known-good rows)" in said
    with np.load(tmp_path / "model") as stored:
        assert not any(b"example.org" in array.tobytes() for array in stored.values())
    assert qlab.load(tmp_path / "model").encoder_.columns_.high_.tolist() == [130]


@pytest.mark.filterwarnings("error")
def test_families_are_named_and_the_commands_say_once_that_nothing_is_flagged(tmp_path):
    for name, seed in ("a.csv", 0), ("b.csv", 1):
        flows(40, seed).replace("normal", "worm").to_csv(tmp_path / name, index=False)
    said = run("train", tmp_path / "a.csv", "--out", tmp_path / "model", "--test", tmp_path / "b.csv").stdout
    scored = run("score", tmp_path / "model", tmp_path / "b.csv")
    assert said.count("flags nothing") == scored.stderr.count("flags nothing") == 1
    assert "worm" in set(pd.read_csv(io.StringIO(scored.stdout))["predicted"])


def test_a_column_that_has_gone_blank_is_named_in_a_plain_note(trained, tmp_path):
    flows(50, 2).assign(rate="n/a").to_csv(tmp_path / "blank.csv", index=False)
    said = run("score", trained[0] / "model", tmp_path / "blank.csv").stderr
    assert "\nColumns that were filled in training are empty" in said and "'rate'" in said
    assert "The classes 'flood', 'scan' are set together against 'normal'" in trained[1]
