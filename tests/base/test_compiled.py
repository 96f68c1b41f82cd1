"""Numba's cache may be missing, full or damaged. These tests also guard our use of its private parts."""

import errno
import runpy

import pytest
from numba.core import caching

from qlab._base.compiled import compiled

SOURCE = "@compiled()\ndef double(x):\n    return 2 * x\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "loop.py").write_text(SOURCE)
    return lambda: runpy.run_path(str(tmp_path / "loop.py"), {"compiled": compiled}, "runpy")["double"]


def hits_after_a_call(function):
    assert function(4) == 8
    return sum(function.stats.cache_hits.values())


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept", [0, 40])
def test_a_damaged_cache_is_made_again(load, tmp_path, suffix, kept):
    assert [hits_after_a_call(load()) for _ in range(2)] == [0, 1]
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:kept])
    assert [hits_after_a_call(load()) for _ in range(2)] == [0, 1]


@pytest.mark.parametrize("step", ["tempfile.TemporaryFile", "os.replace"], ids=["read-only", "full"])
def test_a_disk_that_takes_no_writes_means_compiling_each_time(load, monkeypatch, step):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(f"{caching.__name__}.{step}", refuse)
    assert [hits_after_a_call(load()) for _ in range(2)] == [0, 0]
