"""The generated corpus is valid, inert, seeded and not too easy."""

import numpy as np
import pefile
import pytest
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.model_selection import cross_val_score

import qlab
from qlab.pe import load_corpus, write_corpus
from qlab.pe.generated import OVERLAP, generate_file
from qlab.tables import single_column_accuracy


@pytest.fixture(scope="module")
def corpus():
    return load_corpus("generated", 1500)


def test_files_are_valid_and_inert():
    kinds = set()
    for number in range(40):
        pe = pefile.PE(data=generate_file(number, seed=3))
        kinds.add(pe.PE_TYPE)
        assert [warning for warning in pe.get_warnings() if not warning.startswith("Byte 0x")] == []
        assert not any(section.IMAGE_SCN_MEM_EXECUTE for section in pe.sections)
        assert not any(directory.Size for directory in pe.OPTIONAL_HEADER.DATA_DIRECTORY)
        assert pe.get_data(pe.OPTIONAL_HEADER.AddressOfEntryPoint, 64) == b"\xcc" * 64
    assert kinds == {0x10B, 0x20B}


def test_memory_and_disk_agree_and_the_seed_decides(tmp_path):
    on_disk = qlab.read_pe(write_corpus(tmp_path, 10, seed=5))
    assert (
        on_disk.sha256 == load_corpus("generated", 10, seed=5).sha256 != load_corpus("generated", 10).sha256
    )
    assert on_disk.origin == on_disk.table().origin == "generated"
    with pytest.raises(FileExistsError, match="not empty"):
        write_corpus(tmp_path)


def test_it_has_exactly_the_files_asked_for(corpus):
    assert corpus.files["label"].value_counts().tolist() == [750, 750] and corpus.skipped.empty


def test_flaws_are_all_found():
    flawed = load_corpus("generated", 10, flaws=True)
    assert flawed.files["hash"].tolist() == load_corpus("generated", 10).files["hash"].tolist()
    assert flawed.skipped["reason"].value_counts().to_dict() == {
        "duplicate": 3,
        "conflicting labels": 2,
        "empty": 1,
        "malformed PE header": 1,
        "not a PE file": 1,
    }


def test_classes_can_be_learnt_but_overlap(corpus):
    X = np.hstack(
        [corpus.features("headers"), corpus.features("histogram").iloc[:, ::8], corpus.images[:, ::4, 32]]
    )
    forest = ExtraTreesClassifier(50, random_state=0)
    assert 0.7 < cross_val_score(forest, X, corpus.table().y, cv=3).mean() < 1 - OVERLAP + 0.03


def test_no_single_field_gives_the_label_away(corpus):
    fields = corpus.features("headers").join(corpus.files[["size", "entropy", "max_section_entropy"]])
    assert single_column_accuracy(fields, corpus.table().y).max() < 0.72


def test_launchers_are_real_files():
    assert load_corpus("launchers").origin == "real"
