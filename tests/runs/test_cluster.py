"""A sweep whose process is killed, and one on a real Dask scheduler with two workers on loopback."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pandas as pd
import psutil
import pytest
from runs.gated import CELLS, FREE_CELLS

TESTS = Path(__file__).parent.parent


@contextmanager
def python(folder, *arguments):
    """A process in `folder`, with its own cache there."""
    paths = os.pathsep.join([str(TESTS), str(TESTS.parent)])
    environment = os.environ | {"QLAB_CACHE": str(folder / "cache"), "PYTHONPATH": paths}
    with subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def sweep(folder, scheduler=""):
    return python(folder, "-c", "from runs.gated import main; main()", scheduler)


def kill_at_the_gate(folder, run):
    while not (waiting := list(folder.glob("waiting-*"))):
        assert run.poll() is None, "the sweep ended first"
        time.sleep(0.01)
    psutil.Process(int(waiting[0].name.removeprefix("waiting-"))).kill()


@pytest.fixture(scope="module")
def resumed_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    with sweep(folder) as first:
        kill_at_the_gate(folder, first)
    (folder / "go").touch()
    with sweep(folder) as second:
        assert second.wait() == 0
    return folder


def test_a_killed_sweep_resumes(resumed_run):
    assert (resumed_run / "resumed").read_text() == str(FREE_CELLS)
    assert len(pd.read_csv(resumed_run / "results.csv")) == CELLS


def test_a_cluster_gives_the_local_scores_although_a_worker_is_killed(resumed_run, tmp_path):
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    with ExitStack() as stack:
        scheduler = {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
        cluster = stack.enter_context(distributed.LocalCluster(n_workers=0, **loopback, **scheduler))
        options = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0", "--no-nanny"]
        for _ in range(2):
            worker = ["-m", "dask", "worker", cluster.scheduler_address, "--nthreads=1", *options]
            stack.enter_context(python(tmp_path, *worker))
        run = stack.enter_context(sweep(tmp_path, cluster.scheduler_address))
        kill_at_the_gate(tmp_path, run)
        (tmp_path / "go").touch()
        assert run.wait() == 0
    assert (tmp_path / "results.csv").read_text() == (resumed_run / "results.csv").read_text()
