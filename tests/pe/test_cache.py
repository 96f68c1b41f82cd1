"""The cache, resuming, and workers."""

import errno
import os
import shutil

import numpy as np
import pandas as pd
import pytest

import qlab
from qlab._base.storage import cache_folder
from qlab._base.workers import blocks
from qlab.pe import sources
from qlab.pe.features import extract
from qlab.pe.sources import Skip


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("qlab.pe.reader.blocks", lambda count, size: blocks(count, 3))


def assert_same(corpus, expected):
    for part in ("files", "headers", "sections", "skipped"):
        pd.testing.assert_frame_equal(getattr(corpus, part), getattr(expected, part))
    assert (corpus.images == expected.images).all() and (corpus.histograms == expected.histograms).all()


def test_a_second_run_opens_nothing(folder, opened, small_batches):
    (folder / "note").write_text("not a program")
    shutil.copy(folder / "benign/000000", folder / "benign/000001")
    first = qlab.read_pe(folder, workers=2)
    opened.clear()
    assert_same(qlab.read_pe(folder), first)
    assert opened == []
    assert_same(qlab.read_pe(folder, cache=False, workers=1), first)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no POSIX modes")
def test_the_cache_is_for_its_owner_alone(folder):
    qlab.read_pe(folder)
    stored = [cache_folder("pe"), *cache_folder("pe").rglob("*.npz")]
    assert len(stored) > 1 and not any(path.stat().st_mode & 0o077 for path in stored)


def test_a_changed_file_is_read_again_even_with_its_size_and_date_restored(folder, opened):
    first, path = qlab.read_pe(folder), folder / "benign/000000"
    before = path.stat()
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    if os.name == "posix":  # Windows has no change time
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    opened.clear()
    assert qlab.read_pe(folder).files["hash"][0] != first.files["hash"][0]
    assert opened == ["benign/000000"]


def test_an_interrupted_run_resumes(folder, opened, small_batches, monkeypatch):
    def stop_in_third_batch(*arguments):
        if arguments[-1][0].name.startswith("malware"):
            raise KeyboardInterrupt
        return extract(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("qlab.pe.reader.extract", stop_in_third_batch)
        qlab.read_pe(folder, workers=1)
    opened.clear()
    resumed = qlab.read_pe(folder)
    assert len(opened) == 6
    assert_same(resumed, qlab.read_pe(folder, cache=False))


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-50], lambda data: data[:3000] + b"!!" + data[3002:]]
)
def test_a_damaged_batch_is_read_again(folder, opened, small_batches, damage):
    first = qlab.read_pe(folder)
    batch = next(cache_folder("pe").rglob("*.npz"))
    batch.write_bytes(damage(batch.read_bytes()))
    again = qlab.read_pe(folder)
    assert len(opened) == 12 + 3
    assert_same(again, first)


def test_an_unreadable_file_is_tried_again(folder, monkeypatch):
    def refuse(*arguments):
        raise Skip("unreadable", "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(sources, "_read_file", refuse)
        assert len(qlab.read_pe(folder).skipped) == 12
    assert len(qlab.read_pe(folder)) == 12


def test_a_cache_that_cannot_be_written_costs_no_result(folder, monkeypatch):
    monkeypatch.setenv("QLAB_CACHE", str(folder / "benign/000000"))
    with pytest.warns(UserWarning, match="QLAB_CACHE"):
        assert len(qlab.read_pe(folder)) == 12


def test_a_disk_that_fills_up_costs_no_result_and_leaves_no_scrap(folder, small_batches, monkeypatch):
    def fill(path, **arrays):
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", fill)
    with pytest.warns(UserWarning, match="No space") as caught:
        assert_same(qlab.read_pe(folder), qlab.read_pe(folder, cache=False))
    assert len(caught) == 1 and not list(cache_folder("pe").rglob("*.npz"))


def test_a_worker_that_cannot_see_the_corpus_fails_instead_of_skipping_it(tmp_path):
    with pytest.raises(FileNotFoundError, match="cannot see"):
        extract(tmp_path / "not mounted", 64, False, 1, [])


def test_a_cluster_gives_the_local_result_for_a_folder_and_a_zip(folder, tmp_path, opened, small_batches):
    from pe.zips import PASSWORD, contents, write_zip

    distributed = pytest.importorskip("distributed")
    archive = write_zip(tmp_path / "a.zip", contents(folder), "aes")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
    with distributed.LocalCluster(
        n_workers=2, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options
    ) as cluster:
        for path in (folder, archive):
            opened.clear()
            corpus = qlab.read_pe(path, password=PASSWORD, scheduler=cluster.scheduler_address)
            assert len(opened) == 12
            assert_same(corpus, qlab.read_pe(folder, cache=False))
