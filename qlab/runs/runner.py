"""Execute notebooks with papermill, side by side, and keep what a failed or stopped one has done."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import nbformat
import papermill
import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode

from qlab._base.progress import on_terminal, progress
from qlab._base.storage import write_text
from qlab._base.workers import run_tasks, thread_count, worker_count
from qlab.runs.course import NotebookJob
from qlab.runs.folders import read_record, run_folder
from qlab.runs.pages import write_index, write_page

NOTEBOOK_BYTES = 3 * 10**9
STOPPED = "Stopped by the user."


@dataclass
class Outcome:
    job: NotebookJob
    folder: Path
    seconds: float = 0.0
    failure: str | None = None
    record: dict[str, Any] = field(default_factory=dict)


def run_one(job: NotebookJob, out: str | Path, done: Callable[[Outcome], None]) -> None:
    """Run into the folder `out`, or a new one."""
    _until_stopped(lambda stop: done(_run(job, out or job.parameters.get("output_dir", ""), stop)))


def run_profile(
    profile: str, jobs: Sequence[NotebookJob], folder: Path, done: Callable[[Outcome], None]
) -> None:
    """Run as many notebooks at once as cores and memory allow, into subfolders under an index page."""
    names = [job.notebook.name for job in jobs]
    outcomes: dict[str, Outcome] = {}

    def run_all(stop: threading.Event) -> None:
        together = [job for job in jobs if not job.notebook.runs_alone]
        for group in (together, *([job] for job in jobs if job.notebook.runs_alone)):
            workers = worker_count(None, len(group), NOTEBOOK_BYTES)
            run = partial(run_member, stop=stop, alone=workers == 1)
            for _, outcome in run_tasks(run, group, "Notebooks", workers=workers, prefer="threads"):
                if outcome:
                    outcomes[outcome.job.notebook.name] = outcome
                    write_index(folder, profile, [outcomes[name] for name in names if name in outcomes])
                    done(outcome)

    def run_member(job: NotebookJob, stop: threading.Event, alone: bool) -> Outcome | None:
        return None if stop.is_set() else _run(job, folder / job.notebook.name, stop, names, alone)

    _until_stopped(run_all)


def _until_stopped(work: Callable[[threading.Event], None]) -> None:
    """In the main thread, nbclient would take Ctrl-C for itself and lose the notebook."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work, stop)
        try:
            running.result()
        except KeyboardInterrupt:
            stop.set()
            while not running.done():
                with suppress(KeyboardInterrupt, TimeoutError, psutil.Error):
                    for kernel in psutil.Process().children(recursive=True):
                        kernel.kill()
                    running.exception(timeout=0.1)
            raise


def _run(
    job: NotebookJob, out: str | Path, stop: threading.Event, course: Sequence[str] = (), alone: bool = True
) -> Outcome:
    start, name = time.perf_counter(), job.notebook.name
    if out and (Path(out).expanduser() / f"{name}.ipynb").resolve() == job.notebook.path.resolve():
        raise FileExistsError(f"A run in {out} would overwrite the notebook. Choose another folder.")
    folder = run_folder(name, out)
    environment = {"QLAB_INTERFACE": "parameters", "QLAB_TERMINAL": "1" * (alone and on_terminal())}
    if not alone:
        limits = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "LOKY_MAX_CPU_COUNT")
        environment |= dict.fromkeys(limits, str(thread_count()))
    job = NotebookJob(job.notebook, job.parameters | {"output_dir": str(folder)})
    executed, failure = execute(job, environment=environment, stop=stop)
    write_text(folder / f"{name}.ipynb", nbformat.writes(executed) + "\n")
    write_page(folder, job.notebook, executed, course, failure)
    outcome = Outcome(job, folder, time.perf_counter() - start, failure)
    with suppress(FileNotFoundError):
        outcome.record = read_record(folder)
    return outcome


def execute(
    job: NotebookJob,
    cwd: Path | None = None,
    environment: Mapping[str, str] | None = None,
    stop: threading.Event | None = None,
) -> tuple[NotebookNode, str | None]:
    """The executed notebook, and where and why it stopped, if it did."""
    source = nbformat.read(job.notebook.path, as_version=4)
    for cell in source.cells:  # or a run that stops early would show the committed outputs as its own
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    running, cause = {"notebook": source, "cell": source.cells[0]}, None
    # Our own check has passed, and papermill's misses some declarations.
    logging.getLogger("papermill").setLevel(logging.CRITICAL)

    class ThisPython(AsyncKernelManager):
        """Ignores installed kernels, since the one named python3 may belong to another environment."""

        def __init__(self, **settings: Any) -> None:
            native_only = KernelSpecManager(kernel_dirs=[])
            super().__init__(kernel_spec_manager=native_only, transport_encryption="auto", **settings)

        async def start_kernel(self, **settings: Any) -> None:  # type: ignore[override]
            await super().start_kernel(env={**os.environ, **(environment or {})}, **settings)

    with progress(None, job.notebook.name, total=len(source.cells) + 1) as bar:

        def start_cell(cell: NotebookNode, cell_index: int) -> None:
            running["cell"] = cell
            bar.update()

        try:
            papermill.execute_notebook(
                source,
                None,
                job.parameters,
                kernel_name="python3",
                cwd=cwd,
                progress_bar=False,
                stderr_file=sys.stderr,
                # Stopping a kernel interrupts it first, which it would log as an error.
                extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
                kernel_manager_class=ThisPython,
                on_notebook_start=running.update,
                on_cell_start=start_cell,
            )
        except papermill.PapermillExecutionError as error:
            cause = f"{error.ename}: {error.evalue}"
        except RuntimeError as error:
            died = "The kernel died. It may have run out of memory."
            cause = (
                STOPPED
                if stop and stop.is_set()
                else died
                if isinstance(error, DeadKernelError)
                else str(error)
            )
    _drop_progress_bars(running["notebook"])
    return running["notebook"], cause and f"{_name_cell(running['notebook'], running['cell'])}\n{cause}"


def _name_cell(notebook: NotebookNode, failed: NotebookNode) -> str:
    before = notebook.cells[: notebook.cells.index(failed)]
    prose = "\n".join(cell.source for cell in before if cell.cell_type == "markdown")
    heading = ["the start", *re.findall(r"^#+ (.+)", prose, re.MULTILINE)][-1]
    number = 1 + sum(cell.cell_type == "code" for cell in before)
    return f"cell In [{number}], under “{heading}”: {failed.source.splitlines()[0]}"


def _drop_progress_bars(notebook: NotebookNode) -> None:
    for cell in notebook.cells:
        for output in list(cell.get("outputs", ())):
            if output.get("name") == "stderr":
                output.text = re.sub(r"\r(?!\n)[^\r\n]*|\x1b\[A", "", output.text)
                if not output.text.strip():
                    cell.outputs.remove(output)
