"""Layouts, labels, skipped files and sampling."""

import os
import shutil

import numpy as np
import pandas as pd
import psutil
import pytest

import qlab
from qlab.pe import is_corpus, write_corpus
from qlab.pe.corpus import Reader
from qlab.pe.generated import generate_file

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs pipes, links or raw bytes in names")


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(generate_file(content) if isinstance(content, int) else content)
    return root


def labels(corpus):
    return dict(zip(corpus.files["name"], corpus.files["label"].fillna(-1), strict=True))


def reasons(corpus):
    return dict(zip(corpus.skipped["name"], corpus.skipped["reason"], strict=True))


def test_a_labelled_folder_gives_aligned_results_and_three_tables(folder):
    corpus = qlab.read_pe(str(folder))
    assert corpus.images.shape == (12, 64, 64) and corpus.images.dtype == np.uint8
    assert corpus.files["label"].tolist() == [0] * 6 + [1] * 6
    assert corpus.skipped.empty and corpus.origin == "generated"
    widths = {kind: corpus.table(kind).X.shape for kind in ("images", "histogram", "headers")}
    assert widths == {"images": (12, 4096), "histogram": (12, 256), "headers": (12, 53)}
    assert corpus.table("histogram").X.sum(axis=1).tolist() == pytest.approx([1] * 12)
    assert qlab.read_pe(folder, image_size=16).images.shape == (12, 16, 16)
    with pytest.raises(ValueError, match="Choose from images, histogram, headers"):
        corpus.table("pixels")


@pytest.mark.parametrize(
    "expected",
    [
        {"a": -1, "deep/b.exe": -1, "malware": -1},
        {"Benign/a": 0, "MALWARE/family/b": 1, "loose": -1},
        {"test/goodware/a": 0, "train/malicious/b": 1},
        {"malware/benign/a": 0, "malware/malware/b": 1},
        {"benign/scanner/malware/a": 0, "malware/b": 1},
        {"normal/a": 0, "Attack/b": 1},
    ],
)
def test_labels_come_from_folders(tmp_path, expected):
    write(tmp_path, {name: number for number, name in enumerate(expected)})
    assert labels(qlab.read_pe(tmp_path)) == expected


def test_training_needs_both_classes_and_counts_unlabelled_files(folder):
    with pytest.raises(ValueError, match="benign/ and malware/"):
        qlab.read_pe(folder / "benign").table()
    table = qlab.read_pe(write(folder, {"loose": 99, "benign/empty": b""})).table()
    assert len(table.X) == len(table.y) == 12
    assert table.dropped == {"empty": 1, "no label": 1}


@pytest.mark.parametrize("entry", ["", "samples", "samples.csv"])
@pytest.mark.parametrize(
    "listed",
    [
        "id,md5,list\n1,x,Whitelist\n007,x,Blacklist\n7,x,Whitelist\n9,x,Blacklist\n",
        "id,label\n1.0,0.0\n007,1.0\n7.00,0\n9.0,1\n",
        "\ufeffID;List\r\n1;whitelist \r\n\r\n007;BLACKLIST\r\n7;benign\r\n9;malware\r\n",
    ],
)
def test_the_papers_layout(tmp_path, entry, listed):
    files = {"samples/1": 0, "samples/007": 1, "samples/7.exe": 2, "samples/8": 3}
    corpus = qlab.read_pe(write(tmp_path, files | {"samples.csv": listed.encode()}) / entry)
    found = {name.removeprefix("samples/"): label for name, label in labels(corpus).items()}
    assert found == {"1": 0, "007": 1, "7.exe": 0, "8": -1}
    assert reasons(corpus) == {"9": "missing"}


@pytest.mark.parametrize(
    ("listed", "message"),
    [("id,list\n1,Greylist\n", "id 1 as 'Greylist'"), ("name,kind\n1,Whitelist\n", "columns id and list")],
)
def test_a_bad_list_of_labels_is_named(tmp_path, listed, message):
    with pytest.raises(ValueError, match=message):
        qlab.read_pe(write(tmp_path, {"samples/1": 0, "samples.csv": listed.encode()}))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_a_list_of_labels_as_windows_saves_it(tmp_path, encoding):
    listed = "filename;label\r\ninstalación.exe;Benign\r\ndaño.exe;Malicious\r\n".encode(encoding)
    corpus = qlab.read_pe(write(tmp_path, {"instalación.exe": 0, "daño.exe": 1, "samples.csv": listed}))
    assert labels(corpus) == {"instalación.exe": 0, "daño.exe": 1}


def test_an_unrelated_samples_csv_is_one_more_skipped_file(tmp_path):
    corpus = qlab.read_pe(write(tmp_path, {"a": 0, "docs/samples.csv": b"x,y\n1,2\n"}))
    assert reasons(corpus) == {"docs/samples.csv": "not a PE file"}


def test_labels_from_a_file_elsewhere_and_an_id_under_both_labels(tmp_path):
    write(tmp_path, {"in/a": 0, "in/b": 1, "truth.csv": b"id,label\na,1\nb,0\nb,1\n"})
    corpus = qlab.read_pe(tmp_path / "in", labels=tmp_path / "truth.csv")
    assert (labels(corpus), reasons(corpus)) == ({"a": 1}, {"b": "conflicting labels"})


def test_copies_are_dropped_and_conflicts_reported(tmp_path):
    write(tmp_path, {"a": 0, "benign/a": 0, "benign/b": 0, "benign/c": 1, "malware/c": 1, "malware/d": 2})
    corpus = qlab.read_pe(tmp_path)
    assert labels(corpus) == {"benign/a": 0, "malware/d": 1}
    assert corpus.duplicates["detail"].tolist() == ["same bytes as benign/a"] * 2
    assert corpus.conflicts["name"].tolist() == ["benign/c", "malware/c"]
    assert corpus.conflicts["detail"].iloc[0] == "same bytes as malware/c, labelled malware"
    assert [corpus.content(row) for row in range(2)] == [generate_file(0), generate_file(2)]
    assert corpus.sections["file"].unique().tolist() == [0, 1]


def test_each_bad_file_has_its_reason(tmp_path):
    good = generate_file(0)
    bad = {
        "empty": (b"", "empty"),
        "text": (b"hello" * 300_000, "not a PE file"),
        "dos": (b"MZ" + bytes(200), "not a PE file"),
        "zip": (b"PK\x03\x04" + bytes(50), "not a PE file"),
        "cut": (good[:40], "malformed PE header"),
        "huge": (good + bytes(2_000_000), "too large"),
    }
    write(tmp_path, {"good": good} | {name: content for name, (content, _) in bad.items()})
    for _ in ("read", "cached"):
        corpus = qlab.read_pe(tmp_path, max_bytes=2_000_000)
        assert reasons(corpus) == {name: reason for name, (_, reason) in bad.items()}
        assert len(corpus) == 1 and corpus.listed == 7
    assert len(qlab.read_pe(tmp_path)) == 2


@pytest.mark.parametrize("files", [{}, {"note": b"hello"}])
@pytest.mark.parametrize("sample", [None, 10])
def test_a_folder_without_executables_gives_empty_results(tmp_path, files, sample):
    corpus = qlab.read_pe(write(tmp_path, files), sample=sample)
    assert corpus.images.shape == (0, 64, 64) and len(corpus.skipped) == len(files)
    assert corpus.features("images").empty and corpus.sections.empty and "0 real PE files" in repr(corpus)


@posix_only
def test_pipes_links_and_odd_names_do_not_stop_a_run(tmp_path):
    root = write(tmp_path / "root", {"=1+1": 0, "<b>x\n": 1, os.fsdecode(b"caf\xe9"): 2})
    os.mkfifo(root / "pipe")
    (root / "loop").symlink_to(root)
    (root / "up").symlink_to(tmp_path)
    (root / "itself").symlink_to(root / "itself")
    (root / "dangling").symlink_to(root / "nowhere")
    (root / "benign").symlink_to(write(tmp_path / "elsewhere", {"a": 3}))
    corpus = qlab.read_pe(root)
    assert labels(corpus) == {"=1+1": -1, "<b>x\n": -1, "caf\\xe9": -1, "benign/a": 0}
    assert reasons(corpus) == dict.fromkeys(["pipe", "loop", "up", "itself", "dangling"], "unreadable")
    assert str(tmp_path) not in corpus.skipped.to_csv()


def test_no_file_stays_open(folder):
    write(folder, {f"cut{length}": generate_file(0)[:length] for length in range(0, 400, 10)})
    before = {file.path for file in psutil.Process().open_files()}
    for _ in ("read", "cached"):
        assert len(qlab.read_pe(folder).skipped) > 10
    assert {file.path for file in psutil.Process().open_files()} <= before


def test_a_sample_is_balanced_seeded_and_opens_only_what_it_needs(tmp_path, opened):
    folder = write_corpus(tmp_path / "corpus", 200)
    corpus = qlab.read_pe(folder, sample=20, cache=False)
    assert corpus.files["label"].value_counts().tolist() == [10, 10] and len(opened) == 20
    assert qlab.read_pe(folder, sample=20, seed=1).sha256 != corpus.sha256
    whole = qlab.read_pe(folder)
    opened.clear()
    again = qlab.read_pe(folder, sample=20)
    pd.testing.assert_frame_equal(again.files, corpus.files)
    pd.testing.assert_frame_equal(again.sections, corpus.sections)
    rows = pd.Index(whole.files["name"]).get_indexer(again.files["name"])
    assert (whole.images[rows] == again.images).all() and not opened


@pytest.mark.parametrize(("sample", "each"), [(8, 4), (9, 4), (14, 6), (1000, 6)])
def test_a_sample_makes_up_for_skipped_files_and_stays_balanced(folder, sample, each):
    write(folder, {f"malware/bad{n}": 1 if n % 2 else b"junk" for n in range(20)})
    write(folder, {f"benign/more{n}": 100 + n for n in range(10)})
    corpus = qlab.read_pe(folder, sample=sample)
    assert corpus.files["label"].value_counts().tolist() == [each, each]
    assert all((corpus.histograms.sum(axis=1) == corpus.files["size"]) & ~corpus.files["hash"].duplicated())


def test_a_sample_of_an_unlabelled_folder(folder):
    assert len(qlab.read_pe(folder / "benign", sample=5)) == 5


def test_identity_ignores_names_but_not_labels(folder):
    before = qlab.read_pe(folder).sha256
    shutil.move(folder / "benign/000000", folder / "benign/renamed")
    assert qlab.read_pe(folder).sha256 == before
    shutil.move(folder / "benign/renamed", folder / "malware")
    assert qlab.read_pe(folder).sha256 != before


@pytest.mark.parametrize("option", [{"sample": 1}, {"sample": 2.5}, {"image_size": 0}, {"max_bytes": 2**40}])
def test_bad_options_are_named(folder, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        qlab.read_pe(folder, **option)


@pytest.mark.parametrize("path", ["", "no such folder"])
def test_a_missing_path_is_named(path):
    with pytest.raises(FileNotFoundError, match=repr(path)):
        qlab.read_pe(path)


def test_one_executable_is_a_corpus_and_a_table_is_not(folder):
    assert len(qlab.read_pe(folder / "benign/000000")) == 1
    write(folder, {"table.csv": b"MZ,label\n1,0\n", "book.xlsx": b"PK\x03\x04"})
    found = [is_corpus(folder / name) for name in ("", "benign/000000", "table.csv", "book.xlsx", "clamp")]
    assert found == [True, True, False, False, False]


@posix_only
def test_a_maze_of_links_is_walked_once(tmp_path):
    write(tmp_path, {"30/a": 0})
    for level in range(30):  # 2**30 ways to the one file
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    assert len(qlab.read_pe(tmp_path / "0")) == 1


def test_a_list_that_contradicts_a_folder_is_a_conflict(tmp_path):
    listed = b"id,list\nbenign\\a,Blacklist\nb,Blacklist\n"
    corpus = qlab.read_pe(
        write(tmp_path, {"benign/a": 0, "benign/c": 2, "malware/b": 1, "samples.csv": listed})
    )
    assert labels(corpus) == {"benign/c": 0, "malware/b": 1}
    assert reasons(corpus) == {"benign/a": "conflicting labels"}


def test_a_folder_named_malware_around_a_list_labels_nothing(tmp_path):
    files = {"samples/1": 0, "samples/2": 1, "samples.csv": b"id,list\n1,Whitelist\n"}
    write(tmp_path / "malware", files)
    assert labels(qlab.read_pe(tmp_path)) == {"malware/samples/1": 0, "malware/samples/2": -1}


def test_an_unknown_label_beside_the_files_is_not_taken_for_an_unrelated_table(tmp_path):
    with pytest.raises(ValueError, match="Greylist"):
        qlab.read_pe(write(tmp_path, {"1": 0, "samples.csv": b"id,list\n1,Greylist\n"}))


def test_with_one_class_a_sample_draws_from_all_files(tmp_path):
    write(tmp_path, {"scanner/malware/rules": 9} | {str(number): number for number in range(6)})
    assert len(qlab.read_pe(tmp_path, sample=5)) == 5


def test_a_sample_among_many_other_files_takes_few_rounds(tmp_path, monkeypatch):
    write(tmp_path, {"good": 0} | {f"note{number}": b"x" for number in range(500)})
    rounds, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda self, files: rounds.append(read(self, files)))
    assert len(qlab.read_pe(tmp_path, sample=2)) == 1
    assert len(rounds) < 12


def test_features_follow_the_columns_that_a_model_was_trained_on(folder):
    corpus = qlab.read_pe(folder)
    for kind in ("images", "histogram", "headers"):
        pd.testing.assert_frame_equal(corpus.features_like(corpus.table(kind).X), corpus.features(kind))
    picked = corpus.features_like(["entropy", "e_res", "Magic"])
    assert picked["entropy"].equals(corpus.files["entropy"]) and picked["e_res"].isna().all()
    with pytest.raises(ValueError, match="such as imports"):
        corpus.features_like(["Magic", "imports"])
    with pytest.raises(ValueError, match="same image_size"):
        corpus.features_like(qlab.read_pe(folder, image_size=8).features())


def test_a_mix_of_real_and_generated_files_says_so(folder):
    write(folder, {"unmarked": generate_file(50).replace(b"Generated by", b"Made by hand")})
    corpus = qlab.read_pe(folder)
    assert corpus.origin == "generated" and "1 real and 12 generated PE files" in corpus.summary()


def test_a_closed_folder_is_reported(folder, monkeypatch):
    scandir = os.scandir

    def refuse_malware(path):  # permissions would not stop root
        if str(path).endswith("malware"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse_malware)
    corpus = qlab.read_pe(folder, cache=False)
    assert len(corpus) == 6 and reasons(corpus) == {"malware": "unreadable"}


def test_a_list_of_folders_is_read_with_their_labels(folder):
    corpus = qlab.read_pe([folder / "benign", folder / "malware"], cache=False)
    assert corpus.files.equals(qlab.read_pe(folder, cache=False).files) and len(corpus) == 12


def test_labels_of_false_and_true_are_no_families(tmp_path):
    (tmp_path / "samples").mkdir()
    for number in range(2):
        (tmp_path / "samples" / str(number)).write_bytes(generate_file(number))
    (tmp_path / "samples.csv").write_text("id,label\n0,False\n1,True\n")
    assert qlab.read_pe(tmp_path, cache=False).classes.tolist() == ["benign", "malware"]
