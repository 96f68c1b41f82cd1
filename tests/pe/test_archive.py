"""Zips: passwords, bombs and damage."""

import shutil
import subprocess
import tracemalloc
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pytest
import pyzipper
from pe.zips import PASSWORD, contents, patch_directory, write_zip

import qlab
from qlab._base.storage import cache_folder
from qlab.pe import is_corpus
from qlab.pe.generated import generate_file


@pytest.mark.parametrize(
    ("cipher", "compression"),
    [
        (None, zipfile.ZIP_STORED),
        (None, zipfile.ZIP_BZIP2),
        ("zipcrypto", zipfile.ZIP_DEFLATED),
        ("aes", zipfile.ZIP_DEFLATED),
        ("aes", zipfile.ZIP_LZMA),
    ],
)
def test_a_zip_reads_like_its_folder(folder, tmp_path, cipher, compression):
    path = write_zip(tmp_path / "no extension", contents(folder), cipher, compression)
    zipped, unpacked = qlab.read_pe(path, password=PASSWORD), qlab.read_pe(folder)
    pd.testing.assert_frame_equal(zipped.files, unpacked.files)
    assert (zipped.images == unpacked.images).all() and is_corpus(path)


def test_the_papers_zip_is_read_without_unpacking(tmp_path, monkeypatch):
    files = {f"set/samples/{number}": generate_file(number) for number in range(2)}
    files |= {"set/samples/": b"", "set/samples.csv": b"id,list\n0,Whitelist\n1,Blacklist\n"}
    path = write_zip(tmp_path / "set.zip", files, "aes")
    monkeypatch.setenv("QLAB_ZIP_PASSWORD", PASSWORD)
    monkeypatch.setenv("QLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))  # any temporary file would fail
    corpus = qlab.read_pe(path)
    assert corpus.files["label"].tolist() == [0, 1] and corpus.skipped.empty
    assert contents(tmp_path).keys() == {"set.zip"}
    assert "ssword 1" not in repr(corpus) + repr(vars(corpus))


@pytest.mark.parametrize("cipher", ["zipcrypto", "aes"])
def test_a_missing_or_wrong_password_is_named(tmp_path, cipher):
    path = write_zip(tmp_path / "a.zip", {str(n): generate_file(n)[:2000] for n in range(9)}, cipher)
    assert len(qlab.read_pe(path, password=PASSWORD.encode())) == 9
    with pytest.raises(ValueError, match=r"needs a password.*QLAB_ZIP_PASSWORD"):
        qlab.read_pe(path)
    for attempt in range(300 if cipher == "zipcrypto" else 1):  # some pass one member's check byte
        with pytest.raises(ValueError, match="is wrong") as refusal:
            qlab.read_pe(path, password=f"secret{attempt}")
        assert "secret" not in str(refusal.value)


def test_a_second_run_opens_no_member_and_a_new_zip_is_read_again(folder, tmp_path, opened):
    path = write_zip(tmp_path / "a.zip", contents(folder))
    first, second = qlab.read_pe(path), qlab.read_pe(path)
    assert second.sha256 == first.sha256 and len(opened) == 12
    write_zip(path, {"benign/000000": generate_file(77)})
    assert qlab.read_pe(path).files["hash"][0] not in set(first.files["hash"])


@pytest.mark.parametrize("cipher", ["zipcrypto", "aes"])
def test_an_encrypted_zip_leaves_no_cache_and_older_caches_go(folder, tmp_path, cipher):
    (cache_folder("pe") / "v2-0123").mkdir()
    (cache_folder("pe") / "v2-0123" / "batch-1.npz").write_bytes(b"bytes of a sample")
    assert len(qlab.read_pe(write_zip(tmp_path / "a.zip", contents(folder), cipher), password=PASSWORD)) == 12
    assert list(cache_folder("pe").iterdir()) == []


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_member_that_expands_too_far_is_skipped_in_little_memory(tmp_path, compression):
    files = {"big": b"MZ" + bytes(50_000_000), "good": generate_file(0)}
    path = write_zip(tmp_path / "a.zip", files, compression=compression)
    assert qlab.read_pe(path, max_bytes=10**6).skipped["reason"].tolist() == ["too large"]

    patch_directory(path, 24, (5000).to_bytes(4, "little"))  # now the zip understates the size
    tracemalloc.start()
    corpus = qlab.read_pe(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (corpus.files["name"].tolist(), corpus.skipped["name"].tolist()) == (["good"], ["big"])
    assert peak < 45_000_000


def test_an_unsupported_compression_says_what_to_do(tmp_path):
    path = write_zip(tmp_path / "a.zip", {"a": generate_file(0), "b": generate_file(1)})
    patch_directory(path, 10, b"\x09\0")
    assert "type 9; zip it again" in qlab.read_pe(path).skipped["detail"][0]


def test_odd_member_names_are_only_names(tmp_path):
    files = {"../../up": generate_file(0), "benign\\a": generate_file(1), "benign/a": generate_file(2)}
    corpus = qlab.read_pe(write_zip(tmp_path / "a.zip", files))
    assert corpus.files["name"].tolist() == ["../../up", "benign/a", "benign/a"]


@pytest.mark.parametrize("cipher", [None, "zipcrypto", "aes"])
def test_damage_never_changes_a_file_silently(tmp_path, cipher):
    files = {str(number): generate_file(number)[:1500] for number in range(3)}
    path = write_zip(tmp_path / "a.zip", files, cipher)
    whole, true = path.read_bytes(), set(qlab.read_pe(path, password=PASSWORD).files["hash"])
    rng, skipped = np.random.default_rng(0), 0
    for place in [*rng.integers(len(whole), size=30), *rng.integers(-230, 0, size=50)]:
        damaged = bytearray(whole)
        damaged[place] ^= rng.integers(1, 256)
        path.write_bytes(damaged)
        try:
            corpus = qlab.read_pe(path, password=PASSWORD, cache=False)
        except ValueError as error:
            assert "a.zip" in str(error)
        else:
            assert set(corpus.files["hash"]) <= true
            skipped += len(corpus.skipped)
    assert skipped > 10


def test_a_7z_and_a_cut_zip_get_advice(tmp_path):
    (tmp_path / "a.zip").write_bytes(b"7z\xbc\xaf\x27\x1c" + bytes(40))
    with pytest.raises(ValueError, match=r"7z archive.*7z x"):
        qlab.read_pe(tmp_path / "a.zip")
    path = write_zip(tmp_path / "b.zip", {"a": generate_file(0)})
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="incomplete zip"):
        qlab.read_pe(path)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([], False),
        (["README.md"], False),
        (
            ["set/README", "set/LICENSE", "set/paper.pdf", "set/figure.png", "__MACOSX/set/._figure.png"],
            False,
        ),
        (["README", "program"], True),
        (["worm/1.png", "trojan/1.png"], True),
    ],
)
def test_a_zip_with_a_table_is_a_corpus_only_if_it_has_samples(tmp_path, others, expected):
    files = {name: generate_file(0) if name == "program" else b"Some words." for name in others}
    assert is_corpus(write_zip(tmp_path / "a.zip", files | {"set/table.csv": b"a,b\n1,2\n"})) == expected


@pytest.mark.parametrize(("encoding", "form"), [("utf-8", "NFC"), ("utf-8", "NFD"), ("cp437", "NFC")])
def test_names_without_the_utf8_flag_keep_their_labels(tmp_path, encoding, form):
    raw = unicodedata.normalize(form, "año").encode(encoding)
    stand_in = "#" * len(raw)
    files = {f"samples/{stand_in}": generate_file(1), "samples.csv": "id,list\naño,Blacklist\n".encode()}
    path = write_zip(tmp_path / "a.zip", files)
    path.write_bytes(path.read_bytes().replace(f"samples/{stand_in}".encode(), b"samples/" + raw))
    corpus = qlab.read_pe(path)
    assert (
        corpus.files[["name", "label"]].to_numpy().tolist() == [["samples/año", 1]] and corpus.skipped.empty
    )


def test_every_part_of_a_split_zip_is_named_as_such(tmp_path):
    whole = write_zip(tmp_path / "whole.zip", {"a": generate_file(0)}).read_bytes()
    last = whole[2000:-18] + b"\x01\0\x01\0" + whole[-14:]  # the end record says "disk 1"
    parts = {
        "a.z01": b"PK\x07\x08" + whole[:2000],
        "a.zip": last,
        "b.zip.001": whole[:2000],
        "b.zip.002": whole[2000:],
    }
    for name, content in parts.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match="one part of a split zip"):
            qlab.read_pe(tmp_path / name)
        assert is_corpus(tmp_path / name)


@pytest.mark.parametrize("bits", [128, 192, 256])
@pytest.mark.parametrize("version", [1, 2])
def test_every_strength_and_version_of_aes(tmp_path, bits, version):
    with pyzipper.AESZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.setpassword(b"infected")
        archive.setencryption(pyzipper.WZ_AES, nbits=bits, force_wz_aes_version=version)
        archive.writestr("a", generate_file(0))
    assert qlab.read_pe(tmp_path / "a.zip", password="infected").content(0) == generate_file(0)


@pytest.mark.skipif(not shutil.which("zip"), reason="needs Info-ZIP")
@pytest.mark.parametrize("options", [["-P", "infected"], ["-P", "infected", "-fz", "-0"], ["-fd"]])
def test_zips_that_info_zip_wrote(folder, tmp_path, options):
    subprocess.run(["zip", "-qr", *options, tmp_path / "a.zip", "."], cwd=folder, check=True)
    assert qlab.read_pe(tmp_path / "a.zip", password="infected").sha256 == qlab.read_pe(folder).sha256
