"""Notebook 03 with a killed kernel, and on a real Dask scheduler with two workers on loopback."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import pandas as pd
import psutil
import pytest

from qlab.datasets import generate_table

CELLS = 2 * 8 * 6


def wait_until(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, "the process ended first"
        assert time.monotonic() < deadline
        time.sleep(0.01)


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            member.kill()
    process.wait()


def saved_cells(folder):
    return len(list(folder.glob("cache/grid/[!.]*.json")))


@pytest.fixture(scope="module")
def start_sweep(tmp_path_factory):
    table, file = generate_table(1200), tmp_path_factory.mktemp("data") / "table.csv"
    table.X.assign(label=table.y).to_csv(file, index=False)
    settings = {"dataset": file, "sizes": "[[1000, 200]]", "qubits": "3,6", "seeds": "0,1,2,3,4,5"}

    def start(folder, **more):
        pairs = [f"-p{name}={value}" for name, value in (settings | more).items()]
        command = [sys.executable, "-m", "qlab", "run", "03", "--out", folder / "out", *pairs]
        return subprocess.Popen(command, cwd=folder, env=os.environ | {"QLAB_CACHE": str(folder / "cache")})

    return start


@pytest.fixture(scope="module")
def resumed_run(start_sweep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    first = start_sweep(folder)
    wait_until(lambda: saved_cells(folder) >= 10, first)
    kill(first)
    saved = saved_cells(folder)
    assert start_sweep(folder).wait() == 0
    return folder / "out", saved


def test_a_killed_sweep_resumes(resumed_run):
    out, saved = resumed_run
    assert saved < CELLS == len(pd.read_csv(out / "results.csv"))
    assert f"of which {saved} had been saved" in (out / "03_qsvm_simulator.html").read_text(encoding="utf-8")


def test_a_cluster_gives_the_local_scores_although_a_worker_is_killed(start_sweep, resumed_run, tmp_path):
    distributed = pytest.importorskip("distributed")
    file = tmp_path / "scheduler.json"
    with ExitStack() as stack:

        def dask(*words):
            options = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *words, *options, f"--scheduler-file={file}"]
            )
            stack.callback(kill, process)
            return process

        wait_until(lambda: file.exists() and file.read_text().endswith("}"), dask("scheduler", "--port=0"))
        address = json.loads(file.read_text())["address"]
        workers = [dask("worker", "--nthreads=1", "--no-nanny") for _ in range(2)]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        run = start_sweep(tmp_path, scheduler=address)
        stack.callback(kill, run)
        wait_until(lambda: saved_cells(tmp_path) >= 10, run)
        kill(workers[0])
        assert saved_cells(tmp_path) < CELLS
        assert run.wait(240) == 0
    assert (tmp_path / "out/results.csv").read_text() == (resumed_run[0] / "results.csv").read_text()
