import zipfile

import pytest

from qlab.pe import Corpus, write_corpus
from qlab.sources import load_collection, load_labelled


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
