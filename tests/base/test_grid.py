import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError
from types import SimpleNamespace

import numpy as np
import pytest

from qlab._base import grid, workers
from qlab._base.grid import run_grid
from qlab._base.storage import cache_folder

computed = []


def total(values, factor, _helper=None):
    if factor < 0:
        raise ValueError("negative")
    computed.append(factor)
    return {"total": float(values.sum() * factor)}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QLAB_CACHE", str(tmp_path))
    computed.clear()


def run(*factors, values=(1.0, 2.0)):
    return run_grid(total, [{"values": np.array(values), "factor": f} for f in factors], workers=1)


def test_cells_before_a_failure_are_kept_and_the_failing_one_is_named():
    with pytest.raises(RuntimeError, match="cell with factor=-1 failed: negative"):
        run(1, 2, -1)
    assert run(3, 2, 1) == ([{"total": 9}, {"total": 6}, {"total": 3}], [1, 2])
    assert computed == [1, 2, 3]


def test_other_data_or_other_code_never_reuses_a_cell(monkeypatch):
    run(1)
    assert run(1, values=(1.0, 2.5)) == ([{"total": 3.5}], [])
    monkeypatch.setattr(grid, "versions", lambda: {"qlab code": "other"})
    assert run(1)[1] == []


def test_an_argument_with_an_underscore_is_no_part_of_a_cells_name():
    cell = {"values": np.ones(2), "factor": 1}
    assert run_grid(total, [cell | {"_helper": object()}]) == ([{"total": 2}], [])
    assert run_grid(total, [cell | {"_helper": object()}]) == ([{"total": 2}], [0])


def test_a_damaged_cell_is_computed_again():
    run(1)
    next(cache_folder("grid").iterdir()).write_text('{"form')
    assert run(1) == ([{"total": 3}], [])


def test_a_cache_that_cannot_be_written_does_not_stop_the_grid(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QLAB_CACHE", str(tmp_path / "file"))
    assert run(1, 2) == ([{"total": 3}, {"total": 6}], [])


def test_without_a_blas_that_reports_threads_every_core_is_used(monkeypatch):
    monkeypatch.setattr(workers, "blas", lambda: SimpleNamespace(lib_controllers=[]))
    monkeypatch.setattr(workers.joblib, "cpu_count", lambda: 10)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert workers.thread_count() == 10


def test_an_interrupt_ends_the_work_inside_other_threads():
    started, ended = threading.Event(), []

    def task(interrupted):
        if interrupted:
            started.wait(30)
            raise KeyboardInterrupt
        try:
            workers.run_in_threads(lambda _: (started.set(), time.sleep(0.01)), range(3000), 1, "")
        except CancelledError:
            ended.append("early")

    with pytest.raises(KeyboardInterrupt):
        list(workers.run_tasks(task, [False, True], "", workers=2, prefer="threads"))
    assert ended == ["early"]


def test_workers_respect_memory(monkeypatch):
    monkeypatch.setattr(workers, "available_memory", lambda: 10**9)
    assert workers.worker_count(8, 100, bytes_per_task=3 * 10**8) == 2
    assert workers.worker_count(8, 3) == 3


def test_importing_aer_first_takes_no_thread_away():
    code = (
        "import qiskit_aer; from qlab._base.workers import *; blas().limit(limits=3); print(thread_count())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "3"


def test_threads_share_the_cores_with_blas():
    both_running = threading.Barrier(2, timeout=30)

    def blas_threads(_):
        both_running.wait()
        return workers.thread_count()

    with workers.blas().limit(limits=4):
        seen = dict(workers.run_tasks(blas_threads, [0, 1], "", workers=2, prefer="threads"))
        assert (seen, workers.thread_count()) == ({0: 2, 1: 2}, 4)
