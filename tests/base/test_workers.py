import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError
from types import SimpleNamespace

import pytest

from qlab._base import workers


def test_without_a_blas_that_reports_threads_every_core_is_used(monkeypatch):
    monkeypatch.setattr(workers, "blas", lambda: SimpleNamespace(lib_controllers=[]))
    monkeypatch.setattr(workers, "allowed_cores", lambda: 10)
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
        list(workers.run_tasks(task, [False, True], "", workers=2))
    assert ended == ["early"]


def test_workers_respect_memory(monkeypatch):
    monkeypatch.setattr(workers, "available_memory", lambda: 10**9)
    assert workers.worker_count(8, 100, bytes_per_task=3 * 10**8) == 2
    assert workers.worker_count(8, 3) == 3


def test_importing_aer_first_takes_no_thread_away():
    code = (
        "import qiskit_aer; from qlab._base import workers; workers.allowed_cores = lambda: 8;"
        "workers.blas().limit(limits=3); print(workers.thread_count())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "3"


def test_no_more_threads_start_than_cores_are_allowed(monkeypatch):
    monkeypatch.setattr(workers, "allowed_cores", lambda: 1)
    with workers.blas().limit(limits=8):
        used = workers.map_tasks(lambda _: threading.get_ident(), range(20), "")
        workers.run_in_threads(lambda _: used.append(threading.get_ident()), range(20), 1, "")
    assert set(used) == {threading.get_ident()}


def test_threads_share_the_cores_with_blas(monkeypatch):
    monkeypatch.setattr(workers, "allowed_cores", lambda: 4)
    both_running = threading.Barrier(2, timeout=30)

    def blas_threads(_):
        both_running.wait()
        return workers.thread_count()

    with workers.blas().limit(limits=4):
        seen = dict(workers.run_tasks(blas_threads, [0, 1], "", workers=2))
        assert (seen, workers.thread_count()) == ({0: 2, 1: 2}, 4)
