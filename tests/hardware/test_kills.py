"""A submission that dies at any point, or races another, loses no job and pays for none twice."""

import os
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from hardware.standin import TOKEN
from qiskit_ibm_runtime import QiskitRuntimeService
from requests.adapters import HTTPAdapter

from qlab import hardware
from qlab.hardware import collection
from qlab.hardware.ledger import Ledger, locked

GUARDED_COMMAND = """
import socket
from hardware.standin import loopback_only
socket.getaddrinfo = loopback_only()
from qlab.cli import app
app()
"""


class Killed(BaseException):
    pass


def dies_at(point, action, monkeypatch):
    """Run `action`; from its `point`-th effect on, no file is replaced and no request goes or returns."""
    effects = count()
    replace, transmit = Path.replace, HTTPAdapter.send

    def step():
        if next(effects) >= point:
            raise Killed

    def mortal_replace(*arguments):
        step()
        return replace(*arguments)

    def mortal_send(adapter, request, **keywords):
        matters = request.method != "GET" or request.url.endswith("results")
        matters and step()
        response = transmit(adapter, request, **keywords)
        matters and step()
        return response

    with monkeypatch.context() as patch, suppress(Killed):
        patch.setattr(Path, "replace", mortal_replace)
        patch.setattr(HTTPAdapter, "send", mortal_send)
        action()
        return False
    return True


@pytest.mark.parametrize("mode", ["job", "session"])
def test_a_kill_at_every_point_of_submitting(ibm, send, tmp_path, monkeypatch, mode):
    backend = QiskitRuntimeService().backend("ibm_manila")
    jobs_at_death = set()
    for point in count():
        ibm.reset(ibm.clock)
        ibm.listing_delay = 10
        settings = {"backend": backend, "mode": mode, "max_executions": 8000, "folder": tmp_path / str(point)}
        if not dies_at(point, lambda settings=settings: send(**settings), monkeypatch):
            break
        jobs_at_death.add(len(ibm.jobs))
        assert [job.id for job in send(**settings).jobs] == list(ibm.jobs), point
        assert len(ibm.jobs) == 2
        used = {job.get("session_id") for job in ibm.jobs.values()} - {None}
        assert not any(ibm.sessions[session]["accepting_jobs"] for session in used)
    assert jobs_at_death == {0, 1, 2}


def test_a_kill_at_every_point_of_placing_states_anew(ibm, send, tmp_path, monkeypatch, assert_exact):
    backend = QiskitRuntimeService().backend("ibm_manila")
    for point in count():
        ibm.reset(ibm.clock)
        ibm.listing_delay = 10
        ibm.on_accept = lambda: ibm.dead_couplers.add(tuple(sorted(ibm.qubits_used("job1"))))
        folder = tmp_path / str(point)
        settings = {"backend": backend, "method": "states", "max_executions": 25_000, "folder": folder}
        died = dies_at(point, lambda settings=settings: send(**settings), monkeypatch)
        assert [job.id for job in send(**settings).jobs] == list(ibm.jobs) == ["job1", "job2"], point
        assert ibm.qubits_used("job1") != ibm.qubits_used("job2")
        ledger = Ledger(folder)
        for job in ledger.jobs:  # its counts will be read by the placement that it ran on
            assert ibm.qubits_used(job.id) == set(*ledger.plan_at(job.revision).layout), point
        if not died:
            break
    ibm.finish()
    assert point > 10
    assert_exact(hardware.collect(folder))


def test_a_kill_at_every_point_of_collecting_and_retrying(ibm, send, tmp_path, monkeypatch, assert_exact):
    backend = QiskitRuntimeService().backend("ibm_manila")
    for point in count():
        ibm.reset(ibm.clock)
        folder = send(backend=backend, max_executions=8000, folder=tmp_path / str(point)).folder
        ibm.finish("job1", status="Failed", reason="Out of luck")
        ibm.finish()

        def recover(folder=folder):
            hardware.collect(folder)
            hardware.resume(folder, retry_failed=True, budget_seconds=100)

        died = dies_at(point, recover, monkeypatch)
        recover()
        assert len(ibm.jobs) == 3, point
        if not died:
            break
    ibm.finish()
    assert point > 10
    assert_exact(hardware.collect(folder))


@pytest.fixture
def start(ibm, problem, folder, tmp_path):
    """Start `qlab hardware submit` in a process of its own."""
    files = [tmp_path / "train.csv", tmp_path / "test.csv"]
    for path, rows in zip(files, problem[1:], strict=True):
        np.savetxt(path, rows, delimiter=",", header="a,b", comments="")
    options = ["--backend", "ibm_manila", "--budget-seconds", "100", "--max-executions", "5000"]
    options += ["--no-twirl-gates", "--no-twirl-measurements", "--no-decoupling"]
    command = [sys.executable, "-c", GUARDED_COMMAND, "hardware", "submit", folder, *files, *options]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))}
    return lambda: subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def test_a_process_killed_between_acceptance_and_the_record(ibm, start, send, folder, assert_exact):
    process = start()
    ibm.on_accept = lambda: len(ibm.jobs) == 2 and (process.kill(), process.wait())
    process.communicate()
    assert len(ibm.jobs) == 2 and '"SENDING"' in (folder / "ledger.json").read_text()
    assert [job.id for job in send().jobs] == ["job1", "job2", "job3"] == list(ibm.jobs)
    ibm.finish()
    assert_exact(hardware.collect(folder))


def test_two_processes_on_one_folder_submit_once(ibm, start, send):
    process = start()
    first_accepted = threading.Event()
    ibm.on_accept = first_accepted.set
    assert first_accepted.wait(300)
    assert send().states == {"QUEUED": 3}  # while the other process has two jobs still to send
    output = process.communicate()[0].decode()
    assert "3 queued" in output and TOKEN not in output, output
    assert len(ibm.jobs) == 3


def test_collecting_does_not_wait_for_a_long_submission(ibm, send, folder, monkeypatch):
    send()
    monkeypatch.setattr(collection, "LOCK_PATIENCE_SECONDS", 1)
    with locked(folder):
        assert hardware.collect(folder).states == {"QUEUED": 3}


def test_a_damaged_ledger_or_lost_plan_sends_nothing(ibm, send, folder):
    send()
    (folder / "ledger.json").write_text('{"format": "qlab hardw')
    with pytest.raises(ValueError, match="found again by their tags"):
        send()
    (folder / "plan.npz").unlink()
    with pytest.raises(ValueError, match="paid for already"):
        send()
    assert len(ibm.jobs) == 3
