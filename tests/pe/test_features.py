"""Features against pefile, Pillow, hashlib and NumPy."""

import hashlib
import struct
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pefile
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import qlab
from qlab.pe.corpus import installed_launchers
from qlab.pe.features import (
    EMPTY_IN_CLAMP,
    FIELDS,
    byte_image,
    full_image,
    histogram_and_entropies,
    nataraj_width,
    with_flags,
)
from qlab.pe.generated import generate_file, inert_file


def pefile_fields(pe):
    found = vars(pe.DOS_HEADER) | vars(pe.FILE_HEADER) | {"BaseOfData": 0} | vars(pe.OPTIONAL_HEADER)
    return {name: found[name] for name in FIELDS}


def our_fields(corpus, row):
    return {name: int(corpus.headers[name].iloc[row]) for name in FIELDS}


def test_every_feature_equals_its_reference_on_generated_and_real_files(folder):
    corpus = qlab.read_pe([*folder.glob("*/*"), *installed_launchers()])
    assert set(corpus.headers["Magic"]) == {0x10B, 0x20B}
    for row, file in enumerate(corpus.files.itertuples()):
        data = corpus.content(row)
        pe = pefile.PE(data=data, fast_load=True)
        assert (file.hash, file.size, file.truncated) == (hashlib.sha256(data).hexdigest(), len(data), False)
        assert our_fields(corpus, row) == pefile_fields(pe)
        year = datetime.fromtimestamp(pe.FILE_HEADER.TimeDateStamp, UTC).year
        assert corpus.headers["CreationYear"][row] == year
        sections = corpus.sections[corpus.sections["file"] == row]
        assert sections["name"].tolist() == [s.Name.rstrip(b"\0").decode() for s in pe.sections]
        assert sections["entropy"].tolist() == pytest.approx([s.get_entropy() for s in pe.sections])
        assert file.max_section_entropy == sections["entropy"].max()
        assert file.entropy == pytest.approx(pe.sections[0].entropy_H(data))
        assert (corpus.histograms[row] == np.bincount(np.frombuffer(data, np.uint8), minlength=256)).all()
        assert (corpus.images[row] == byte_image(data, 64, nataraj_width(len(data)))).all()


@pytest.mark.parametrize(
    ("kilobytes", "below", "above"),
    [
        (10, 32, 64),
        (30, 64, 128),
        (60, 128, 256),
        (100, 256, 384),
        (200, 384, 512),
        (500, 512, 768),
        (1000, 768, 1024),
    ],
)
def test_widths_follow_nataraj(kilobytes, below, above):
    assert (nataraj_width(kilobytes * 1024 - 1), nataraj_width(kilobytes * 1024)) == (below, above)


@pytest.mark.parametrize("size", [16, 50, 64, 224])
def test_image_equals_pillows_padded_box_resize(size):
    rng = np.random.default_rng(size)
    for length in np.geomspace(100, 3e6, 60).astype(int):
        data = rng.bytes(length)
        expected = ImageOps.pad(Image.fromarray(full_image(data)), (size, size), Image.Resampling.BOX)
        assert (
            np.abs(byte_image(data, size, nataraj_width(length)).astype(int) - np.asarray(expected)).max()
            <= 1
        ), length


def test_a_very_tall_picture_keeps_one_column():
    image = byte_image(b"\xff" * 1024 * 5000, 2, 1024)
    assert image.sum(axis=0).tolist() == [510, 0]


@given(st.binary(min_size=1, max_size=300), st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300))))
def test_entropy_of_overlapping_spans(data, pairs):
    spans = [tuple(sorted(min(edge, len(data)) for edge in pair)) for pair in pairs]
    histogram, entropies = histogram_and_entropies(data, spans)
    assert histogram.tolist() == [data.count(byte) for byte in range(256)]
    expected = [pefile.SectionStructure.entropy_H(None, data[start:end]) for start, end in spans]
    assert entropies == pytest.approx(expected)


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 12)):
        start = rng.integers(700)
        data[start : start + 4] = [rng.bytes(4), b"\xff" * 4, bytes(4), b""][rng.integers(4)]
    return bytes(data[: int(2 ** rng.uniform(0, 14))] if rng.random() < 0.4 else data)


def test_mutated_files_are_kept_as_pefile_reads_them_or_skipped_with_a_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(pefile.gc, "collect", lambda: 0)  # pefile collects for each file that it rejects
    rng = np.random.default_rng(0)
    files = {f"{number:04d}": mutate(generate_file(number), rng) for number in range(1000)}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)

    corpus = qlab.read_pe(tmp_path)

    assert sorted([*corpus.files["name"], *corpus.skipped["name"]]) == list(files)
    assert len(corpus) > 300 and len(corpus.skipped) > 100
    assert corpus.sections["entropy"].between(0, 8).all()
    assert np.isfinite(corpus.features("headers").to_numpy()).all()
    ours = dict(zip(corpus.files["name"], corpus.headers[list(FIELDS)].to_dict("records"), strict=True))
    for name in files.keys() - set(corpus.duplicates["name"]):
        try:
            expected = pefile_fields(pefile.PE(data=files[name], fast_load=True))
        except pefile.PEFormatError:
            assert name not in ours or corpus.files.set_index("name")["truncated"][name]
        else:
            assert ours[name] == expected


def test_a_file_cut_to_2000_bytes_is_kept_and_marked(tmp_path):
    (tmp_path / "cut").write_bytes(generate_file(0)[:2000])
    (tmp_path / "whole").write_bytes(generate_file(0))
    assert qlab.read_pe(tmp_path).files["truncated"].tolist() == [True, False]


def test_a_table_of_65535_overlapping_sections_is_read_up_to_pefiles_limit(tmp_path):
    data = bytearray(inert_file([(b".text", b"")], {"NumberOfSections": 65535}, False, False)[:376])
    for number in range(65535):
        data += struct.pack("<8s4I16x", b"s", 0, 0, 2**21 - number, 512 * (number % 100))
    (tmp_path / "many").write_bytes(data)
    assert len(qlab.read_pe(tmp_path).sections) == pefile.MAX_SECTIONS


def test_extreme_fields_keep_their_values(tmp_path):
    fields = {"ImageBase": 0xFFFFF80000000000, "TimeDateStamp": 2**32 - 1}
    (tmp_path / "driver").write_bytes(inert_file([(b"\xff=1", b"x")], fields, True, False))
    corpus = qlab.read_pe(tmp_path)
    assert int(corpus.headers["ImageBase"][0]) == 0xFFFFF80000000000
    assert corpus.headers["CreationYear"][0] == 2106
    assert corpus.sections["name"][0] == "\\xff=1"


def test_a_model_trained_on_clamp_scores_a_folder(folder, public_data):
    from sklearn.tree import DecisionTreeClassifier

    clamp = pd.read_csv(public_data / "ClaMP_Raw-5184.csv")
    labels, corpus = clamp.pop("class"), qlab.read_pe(folder)
    assert tuple(clamp.columns[clamp.isna().all()]) == EMPTY_IN_CLAMP
    flags = with_flags(clamp)
    assert ((1 - flags["is a DLL"]) == labels).mean() == pytest.approx(0.78, abs=0.005)
    assert flags["is 64-bit"][labels == 1].sum() == 0
    assert list(corpus.table("headers").X) == list(clamp.dropna(axis=1, how="all"))
    assert len(DecisionTreeClassifier().fit(clamp, labels).predict(corpus.features_like(clamp))) == 12
