"""One folder a family, of executables or of their pictures."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from pe.zips import write_zip
from PIL import Image, ImageOps

import qlab
from qlab.pe import feature_batches, full_image, is_corpus
from qlab.pe.generated import generate_file


def png(picture):
    saved = io.BytesIO()
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(saved, "PNG")
    return saved.getvalue()


def write(root, names, **others):
    """A distinct sample under each name: a picture where it ends in .png, and otherwise an executable."""
    files = {name: generate_file(number) for number, name in enumerate(names)}
    files = {
        name: png(full_image(data)) if name.lower().endswith(".png") else data for name, data in files.items()
    }
    for name, data in (files | others).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return files | others


@pytest.mark.parametrize("suffix", ["", ".PNG"])
@pytest.mark.parametrize(
    "expected",
    [
        {"Allaple.A/1": "Allaple.A", "VB.AT/1": "VB.AT", "VB.AT/old/2": "VB.AT"},
        {"set/imgs/benign/1": "benign", "set/imgs/ransomware/1": "ransomware", "set/imgs/worm/1": "worm"},
        {"test/bot/1": "bot", "test/worm/1": "worm", "train/bot/1": "bot", "train/worm/1": "worm"},
        {"malware/bot/1": "bot", "malware/worm/1": "worm"},
        {"benign/1": "benign", "malware/bot/1": "malware", "malware/worm/1": "malware"},
    ],
)
def test_folders_name_the_classes_on_disk_and_in_a_zip(tmp_path, expected, suffix):
    files = write(tmp_path / "set", [name + suffix for name in expected], **{"docs/readme.txt": b"Words."})
    for source in (tmp_path / "set", write_zip(tmp_path / "set.zip", files)):
        table = qlab.read_pe(source).table(None)
        assert is_corpus(source) and table.y.tolist() == list(expected.values())
        assert table.X.shape[1] == (4096 if suffix else 53) and sum(table.dropped.values()) == 1


def test_a_picture_has_the_features_of_its_executable(tmp_path, opened):
    write(tmp_path / "files", ["a/1", "b/1"])
    write(tmp_path / "pictures", ["a/1.png", "b/1.png"])
    files, pictures = qlab.read_pe(tmp_path / "files"), qlab.read_pe(tmp_path / "pictures")
    assert (pictures.images == files.images).all() and (pictures.histograms == files.histograms).all()
    assert "2 generated pictures (a: 1, b: 1)" in pictures.summary()
    assert pictures.content(1) == (tmp_path / "pictures/b/1.png").read_bytes()
    assert len(qlab.read_pe(tmp_path / "pictures")) == 2 and len(opened) == 4
    ((_, X),) = feature_batches(tmp_path / "pictures", files.features())
    pd.testing.assert_frame_equal(X, files.features(), check_index_type=False)
    with pytest.raises(ValueError, match=r'no headers\. Pass features="images"'):
        pictures.table("headers")


@pytest.mark.parametrize("shape", [(64, 64), (20, 90), (700, 333), (1, 1)])
def test_grey_is_read_alike_however_it_was_saved(tmp_path, shape):
    levels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    grey = Image.fromarray(levels)
    saved = {f"{mode}.png": png(grey.convert(mode)) for mode in ("L", "LA", "P", "RGB", "RGBA")}
    write(tmp_path, [], **saved, **{"16.png": png(levels.astype(np.uint16) * 257)})
    images = qlab.read_pe(tmp_path).images.astype(int)
    assert len(images) == 6 and np.abs(images - ImageOps.pad(grey, (64, 64), Image.Resampling.BOX)).max() <= 1


def test_bad_pictures_are_skipped_with_their_reasons(tmp_path):
    good = png(full_image(generate_file(9)))
    bad = {
        "cut.png": good[:900],
        "head.png": good[:20],
        "huge.png": png(np.zeros((2000, 2000), np.uint8)),
        "text.png": b"x",
    }
    write(tmp_path, ["good.png"], **bad)
    reasons = qlab.read_pe(tmp_path, max_bytes=10**6).skipped["reason"].tolist()
    assert reasons == ["unreadable", "unreadable", "too large", "not a PNG picture"]
    assert len(qlab.read_pe(tmp_path)) == 2


def test_pictures_beside_an_executable_are_its_icons(tmp_path):
    write(tmp_path, ["icons/1.png", "icons/2.png", "program"])
    corpus = qlab.read_pe(tmp_path)
    assert corpus.files["name"].tolist() == ["program"] and set(corpus.skipped["reason"]) == {"not a PE file"}


def test_a_file_in_two_families_is_kept_but_not_trained_on(tmp_path):
    write(tmp_path, ["bot/1", "bot/2", "worm/1", "worm/2", "loose"])
    shutil.copy(tmp_path / "bot/1", tmp_path / "worm/3")
    shutil.copy(tmp_path / "bot/2", tmp_path / "bot/3")
    corpus = qlab.read_pe(tmp_path)
    table = corpus.table("histogram")
    assert len(corpus) == 5 and table.y.tolist() == ["bot", "worm", "worm"]
    assert table.dropped == {"duplicate": 2, "no label": 2}


def test_a_list_can_name_families(tmp_path):
    write(tmp_path, ["in/a", "in/b", "in/c", "in/d"], **{"truth.csv": b"Id,Class\na,1\nb,2\nc,9\n"})
    table = qlab.read_pe(tmp_path / "in", labels=tmp_path / "truth.csv").table()
    assert table.y.tolist() == ["1", "2", "9"] and table.dropped == {"no label": 1}
