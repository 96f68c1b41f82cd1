import hashlib
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pandas as pd
import pytest

from qlab import datasets

CONTENT = b"a,b,class\n1,5,0\n2,3,1\n7,4,0\n4,9,1\n"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """ClaMP's entry, pointed at a small file on loopback, with an empty cache."""
    (tmp_path / "table.csv").write_bytes(CONTENT)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/table.csv"
    entry = replace(datasets.DATASETS["clamp"], url=url, sha256=hashlib.sha256(CONTENT).hexdigest())
    monkeypatch.setitem(datasets.DATASETS, "clamp", entry)
    monkeypatch.setenv("QLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("QLAB_DATA", raising=False)
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def test_a_download_is_cached_and_a_damaged_cache_is_fetched_again(server):
    table = datasets.load_table("clamp")
    assert table.y.tolist() == ["benign", "malware"] * 2 and (table.name, table.positive) == (
        "ClaMP",
        "malware",
    )
    datasets.fetch("clamp").write_bytes(b"damaged")
    assert datasets.fetch("clamp").read_bytes() == CONTENT
    stop(server)
    assert datasets.fetch("clamp").read_bytes() == CONTENT


def test_a_wrong_hash_leaves_nothing_behind(server, tmp_path):
    (tmp_path / "table.csv").write_bytes(CONTENT + b"1,1,1\n")
    with pytest.raises(ValueError, match="does not match its SHA-256"):
        datasets.fetch("clamp")
    assert not list((tmp_path / "cache" / "datasets").iterdir())


def test_offline_says_how_to_supply_the_file(server, tmp_path, monkeypatch):
    stop(server)
    monkeypatch.setenv("QLAB_DATA", str(tmp_path))
    with pytest.raises(OSError, match=r"could not be downloaded.*ClaMP_Raw-5184\.csv.*QLAB_DATA"):
        datasets.fetch("clamp")
    with pytest.raises(FileNotFoundError, match="no fixed address"):
        datasets.fetch("seattle")
    (tmp_path / "ClaMP_Raw-5184.csv").write_bytes(b"used as it is")
    assert datasets.fetch("clamp") == tmp_path / "ClaMP_Raw-5184.csv"


def test_misspelt_names_get_the_nearest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "executables").mkdir()
    for typed, meant in {"executable": "executables", "Generated": "generated", "": "clamp"}.items():
        with pytest.raises(FileNotFoundError, match=f"'{meant}'"):
            datasets.load_table(typed)
    with pytest.raises(ValueError, match="is empty"):
        datasets.read_calls("")
    with pytest.raises(FileNotFoundError, match="Did you mean 'montgomery'"):
        datasets.load_calls("montgomry")
    with pytest.raises(FileNotFoundError, match="no file or labelled table called 'seattle'"):
        datasets.load_table("seattle")
    assert "CC BY 4.0" in datasets.credit("ClaMP") and datasets.credit("mine.csv") == ""


@pytest.mark.parametrize("name", ["generated", "clusters"])
def test_generated_tables_are_seeded_and_say_so(name):
    one, again, other = (datasets.load_table(name, rows=20, seed=seed) for seed in (1, 1, 2))
    assert one.sha256 == again.sha256 != other.sha256
    assert one.origin == "generated" and one.y.value_counts().tolist() == [10, 10]
    assert datasets.load_table(name, rows=20, positive=one.classes[0]).positive == one.classes[0]
    with pytest.raises(ValueError, match="group is for reading a file"):
        datasets.load_table(name, rows=20, group="x0")


def test_generated_calls_fill_days_or_years():
    assert datasets.load_calls("generated", days=3, calls_per_day=200)["time"].dt.day.nunique() == 3
    calls = datasets.load_calls("generated", years=[2015], calls_per_year=500)
    assert set(calls["time"].dt.year) == {2015} and calls.attrs["origin"] == "generated"


def test_clamp_equals_a_plain_reading(public_data):
    table = datasets.load_table("clamp")
    plain = pd.read_csv(public_data / "ClaMP_Raw-5184.csv").drop_duplicates()
    assert table.dropped == {"duplicate": 624} and "624 (duplicate)" in table.summary()
    assert (table.y == "malware").tolist() == (plain.pop("class") == 1).tolist()
    np.testing.assert_array_equal(table.X, plain)
    for options in ({"positive": 0}, {"positive": "benign"}, {"negative": "1"}):
        assert datasets.load_table("clamp", **options).positive == "benign"


def test_montgomery_uses_each_calls_own_time(public_data):
    calls = datasets.load_calls("montgomery")
    assert calls.attrs["dropped"] == {"duplicate": 360, "unusable time": 3}
    assert str(calls["time"][0]) == "2015-12-10 14:39:21"  # it was polled at 17:40:00
