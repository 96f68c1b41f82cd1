import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from pe.zips import PASSWORD, contents, write_zip
from sklearn.ensemble import RandomForestClassifier
from sklearn.svm import SVC

import qlab
from qlab.pe import feature_batches, load_corpus, score_files, write_corpus


def test_scores_belong_to_their_files_and_agree_with_predict(folder):
    table, corpus = load_corpus("generated", 60, seed=1).table("histogram"), qlab.read_pe(folder)
    models = {"svm": SVC(C=100), "forest": RandomForestClassifier(10, random_state=0)}
    for model in models.values():
        model.fit(table.X, table.y)
    scores = score_files(corpus, models, table.X.columns)
    assert scores["svm score"].is_monotonic_decreasing
    scores = scores.sort_index()
    assert scores[["name", "hash"]].equals(corpus.files[["name", "hash"]])
    for name, model in models.items():
        predicted = model.predict(corpus.features("histogram"))
        assert (
            set(predicted) == {"benign", "malware"}
            and (scores[f"{name} flags"] == (predicted == "malware")).all()
        )


@pytest.mark.parametrize(
    "words", [("normal", "attack"), ("benign", "Malicious"), ("benign", "malware"), (False, True)]
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: SVC(C=100),
        lambda: RandomForestClassifier(10, random_state=0),
        lambda: qlab.make_classifier(2, bandwidth=1, C=10),
    ],
    ids=["svm", "forest", "qlab"],
)
def test_flags_follow_the_class_to_detect_whatever_its_name(words, make):
    corpus = load_corpus("generated", 60)
    X, malicious = corpus.features("histogram"), (corpus.files["entropy"] > 6).to_numpy()
    model = make().fit(X, np.where(malicious, words[1], words[0]))
    scores = score_files(corpus, {"model": model}, X.columns).sort_index()
    assert (scores["model flags"] == malicious).mean() > 0.8
    assert scores["model score"][malicious].mean() > 0 > scores["model score"][~malicious].mean()
    if hasattr(model, "detect"):
        with pytest.raises(ValueError, match="fitted to detect"):
            score_files(corpus, {"model": model}, X.columns, positive=words[0])
    else:
        turned = score_files(corpus, {"model": model}, X.columns, positive=words[0]).sort_index()
        assert (turned["model flags"] != scores["model flags"]).all()


@pytest.mark.parametrize("kind", ["images", "histogram", "headers"])
@pytest.mark.parametrize("zipped", [False, True])
def test_batches_give_every_file_in_order_with_its_features_or_its_reason(
    folder, tmp_path, monkeypatch, kind, zipped
):
    monkeypatch.setattr("qlab.pe.corpus.BATCH_FILES", 4)
    corpus = qlab.read_pe(folder, image_size=8)
    expected = corpus.features(kind).set_axis(corpus.files["hash"])
    shutil.copy(folder / "benign/000000", folder / "malware/copy")
    for name in "abcd":  # a whole batch without a usable file
        (folder / name).write_text(name * (name != "a"))
    source = write_zip(tmp_path / "a.zip", contents(folder), "aes") if zipped else folder
    monkeypatch.setenv("QLAB_ZIP_PASSWORD", PASSWORD)
    batches = list(feature_batches(source, expected.columns))
    files, X = map(pd.concat, zip(*batches, strict=True))
    assert len(batches) == 5 and files["name"].tolist() == sorted(contents(folder))
    assert (
        files["skipped"][files["skipped"] != ""].tolist()
        == ["empty: 0 bytes"] + ["not a PE file: no MZ signature"] * 3
    )
    assert X.index.equals(files.index[files["skipped"] == ""])
    np.testing.assert_array_equal(X, expected.loc[files["hash"][X.index]])


def test_batches_hold_no_features_of_earlier_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("qlab.pe.corpus.BATCH_FILES", 10)
    folder = write_corpus(tmp_path / "corpus", 100)
    held = []
    tracemalloc.start()
    for _ in feature_batches(folder, [f"pixel_{i}" for i in range(4096)]):
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[-1] - held[3] < 60 * 2000  # a file's features take 6,000 bytes


def test_nothing_to_score_and_three_classes_are_named(folder, tmp_path):
    corpus = qlab.read_pe(folder)
    X = corpus.features("headers")
    models = {"svm": SVC().fit(X, np.arange(12) % 3)}
    with pytest.raises(ValueError, match="2 classes, and svm has 3"):
        score_files(corpus, models, X.columns)
    (tmp_path / "none").mkdir()
    with pytest.raises(ValueError, match="nothing to score"):
        score_files(qlab.read_pe(tmp_path / "none"), models, X.columns)
