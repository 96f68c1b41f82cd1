import pytest

from qlab.pe import write_corpus
from qlab.sources import load_labelled


def test_a_folder_without_labels_serves_only_work_that_needs_none(tmp_path):
    write_corpus(tmp_path, files=12)
    with pytest.raises(ValueError, match="needs both classes"):
        load_labelled(tmp_path / "benign")
    table = load_labelled(tmp_path / "benign", allow_unlabelled=True)
    assert (table.classes, table.X.shape, table.y.tolist()) == (("unlabelled",), (6, 4096), [0] * 6)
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
