import os

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from qlab._base.metrics import wilson
from qlab._base.storage import (
    atomic_path,
    content_hash,
    decode,
    read_arrays,
    read_json,
    write_arrays,
    write_csv,
    write_json,
)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "a.txt") as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "old"}


def test_another_kind_or_a_newer_version_is_refused(tmp_path):
    write_json(tmp_path / "a.json", "thing", 2, {"n": np.int64(3)})
    assert read_json(tmp_path / "a.json", "thing", 2) == {"format_version": 2, "n": 3}
    with pytest.raises(ValueError, match="format version 2"):
        read_json(tmp_path / "a.json", "thing", 1)
    with pytest.raises(ValueError, match="not a ledger"):
        read_json(tmp_path / "a.json", "ledger", 2)


@pytest.mark.parametrize("dtype", [object, "str", "category"])
def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path, dtype):
    words = pd.Series(["=1+1", "@x", "-a", " +b", "-1.5", "a=b", None], dtype=dtype)
    frame = pd.DataFrame({"=name": words, "n": -1})
    write_csv(tmp_path / "a.csv", frame)
    lines = ["'=name,n", "'=1+1,-1", "'@x,-1", "'-a,-1", "' +b,-1", "-1.5,-1", "a=b,-1", ",-1"]
    assert (tmp_path / "a.csv").read_text().splitlines() == lines
    assert frame["=name"][0] == "=1+1"


def test_a_hash_sees_content_and_not_layout():
    values = np.arange(2000.0).reshape(2, -1)
    assert content_hash({"a": values, "b": 1}) == content_hash({"b": 1, "a": np.asfortranarray(values)})
    changed = np.where(values == 1000, 0, values)
    assert len({content_hash(array) for array in (values, changed, values.reshape(-1, 2))}) == 3


def test_wilson_matches_its_closed_form():
    z = norm.ppf(0.975)
    assert wilson(20, 20) == pytest.approx((20 / (20 + z**2), 1))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no POSIX modes")
def test_saving_keeps_permissions_and_links(tmp_path):
    file, link = tmp_path / "a.json", tmp_path / "link.json"
    file.touch(0o640)
    link.symlink_to(file)
    write_json(link, "thing", 1, {}, private=False)
    assert link.is_symlink()
    assert (file.stat().st_mode & 0o777, read_json(file, "thing", 1)) == (0o640, {"format_version": 1})


def test_arrays_come_back_unless_damaged_or_newer(tmp_path):
    write_arrays(tmp_path / "a.model", 2, x=np.arange(3))
    assert read_arrays(tmp_path / "a.model", 2, "")["x"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="format version 2"):
        read_arrays(tmp_path / "a.model", 1, "")
    (tmp_path / "a.model").write_bytes((tmp_path / "a.model").read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"damaged.* Save it again"):
        read_arrays(tmp_path / "a.model", 2, "Save it again.")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("words", ["lon\n–15.4\n–15.5\n", "año;€\n", "url\ncharset=cp1252 ñ\n", "°±×", "é"])
def test_text_comes_back_from_each_usual_encoding(words, encoding):
    assert decode(words.encode(encoding), "a.csv") == words


def test_minus_signs_are_not_taken_for_windows_1252():
    words = "time,lon\n" + "2022-01-13 10:00,−15.489\n" * 30
    assert decode(words.encode(), "a.csv") == words


def test_no_flipped_bit_gives_other_arrays_or_a_raw_error(tmp_path):
    write_arrays(path := tmp_path / "a.npz", 1, x=np.arange(3))
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            assert read_arrays(path, 1, "").get("x", np.arange(3)).tolist() == [0, 1, 2]
        except ValueError as error:
            assert "damaged" in str(error)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no POSIX modes")
def test_stored_data_is_for_its_owner_alone_even_where_it_replaces_a_shared_file(tmp_path):
    for name in ("state.json", "model.npz"):
        (tmp_path / name).touch(mode=0o644)
    write_json(tmp_path / "state.json", "state", 1, {})
    write_arrays(tmp_path / "model.npz", 1)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
