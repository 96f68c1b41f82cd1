import zipfile

import numpy as np
import pandas as pd
import pytest

from qlab.pe import Corpus, write_corpus
from qlab.sources import load_batches, load_collection, load_labelled
from qlab.tables.typed import types_of


def test_a_folder_without_labels_serves_only_work_that_needs_none(tmp_path):
    write_corpus(tmp_path, files=12)
    with pytest.raises(ValueError, match="needs both classes"):
        load_labelled(tmp_path / "benign")
    table = load_labelled(tmp_path / "benign", allow_unlabelled=True)
    assert (table.classes, table.X.shape) == (("unlabelled",), (6, 4096))
    assert load_labelled(tmp_path, allow_unlabelled=True).classes == ("benign", "malware")


def test_labels_go_by_their_everyday_names(tmp_path):
    write_corpus(tmp_path, files=12)
    (tmp_path / "benign").rename(tmp_path / "Clean")
    by_folder = load_labelled(tmp_path)
    (tmp_path / "samples").mkdir()
    lines = ["File name,Class"]
    for number, file in enumerate(sorted(tmp_path.glob("*/*"))):
        lines.append(f"{number}.exe,{file.parent.name}")
        file.rename(tmp_path / "samples" / f"{number}.exe")
    (tmp_path / "samples.csv").write_text("\n".join(lines))
    assert load_labelled(tmp_path).sha256 == by_folder.sha256


def test_a_zip_of_a_table_and_a_readme_is_a_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("data/a.csv", "size,label\n1,0\n2,1\n")
        archive.writestr("data/README.md", "Two rows.")
    assert load_collection(tmp_path / "a.zip", flaws=True).y.tolist() == [0, 1]
    assert isinstance(load_collection("generated", sample=4), Corpus)


def test_a_test_file_is_read_like_its_training_file(tmp_path):
    (tmp_path / "train.csv").write_text("size,kind\n1,normal\n2,scan\n3,flood\n")
    (tmp_path / "test.csv").write_text("Kind,size\nworm,4\nNORMAL,5\n")
    table = load_labelled(tmp_path / "train.csv", "kind", negative="normal", test=tmp_path / "test.csv")
    assert table.test.y.tolist() == ["not normal", "normal"] and table.test.positive == "not normal"


def test_no_test_row_is_trained_on_and_the_copies_are_counted(tmp_path):
    rows = pd.DataFrame({"size": np.arange(60) * 1.5, "kind": [*"abcde", "80"] * 10, "label": [0, 0, 1] * 20})
    rows[:40].to_csv(train := tmp_path / "train.csv")
    rows[30:][::-1].rename(columns=str.upper).to_csv(test := tmp_path / "test.csv", index=False)
    table = load_labelled(train, test=test)
    assert table.X["size"].tolist() == rows["size"][:30].tolist() and len(table.test.y) == 30
    assert "10 (copies of test rows)" in table.summary()
    with pytest.raises(ValueError, match=r"40 of the 40 rows .* are copies of test rows"):
        load_labelled(train, test=train)


@pytest.mark.parametrize("rows", [None, 12])
def test_a_test_folder_inside_the_training_folder_is_kept_out(tmp_path, rows):
    write_corpus(tmp_path, files=12)
    alone = load_labelled(tmp_path, features="histogram")
    write_corpus(tmp_path / "test", files=8, seed=1)
    table = load_labelled(tmp_path, features="histogram", rows=rows, test=tmp_path / "test")
    assert table.sha256 == alone.sha256 and len(table.test.y) == 8
    assert table.dropped == {"in the test folder": 8}


def test_embers_records_give_the_histograms_of_their_files(tmp_path):
    corpus = load_collection("generated", sample=8)
    records = pd.DataFrame(
        {
            "sha256": corpus.files["hash"],
            "appeared": "2018-01",
            "label": [-1, *corpus.files["label"][1:]],
            "avclass": "zbot",
            "histogram": corpus.histograms.tolist(),
            "general": [{"size": size} for size in corpus.files["size"]],
        }
    )
    records.to_json(path := tmp_path / "train_features_0.jsonl", orient="records", lines=True)
    table, expected = load_labelled(path), corpus.features("histogram")
    pd.testing.assert_frame_equal(table.X, expected[1:].reset_index(drop=True))
    assert table.dropped == {"no label": 1} and table.positive == 1
    assert list(load_labelled(path, features=None).X)[-2:] == ["histogram.255", "general.size"]
    ((about, X),) = load_batches(path, types_of(table.X))
    pd.testing.assert_frame_equal(X, expected)
    assert about["sha256"].tolist() == records["sha256"].tolist()
