"""Execute notebooks with papermill, side by side, and keep what a failed or stopped one has done."""

import html
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
import papermill
import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode
from tqdm import tqdm

from qlab._base.progress import on_terminal, progress
from qlab._base.storage import write_text
from qlab._base.workers import run_tasks, thread_count, worker_count
from qlab.runs.course import NotebookJob
from qlab.runs.folders import read_record, run_folder
from qlab.runs.pages import Outcome
from qlab.runs.site import Site, write_single_page

NOTEBOOK_BYTES = 3 * 10**9
START_SECONDS = 600  # a kernel on a busy server may be slow; one that dies is noticed at once
THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "LOKY_MAX_CPU_COUNT")
KERNEL_OPTIONS = [
    # Stopping a kernel interrupts it first, which it would log as an error.
    "--IPKernelApp.log_level=CRITICAL",
    # At its usual rate, the garbage collector takes a third of the time that the imports do.
    "--IPKernelApp.exec_lines=__import__('gc').set_threshold(100_000)",
]


class Runner:
    """Runs notebooks and writes their pages, also after a failure or Ctrl-C."""

    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []
        self._stopped = threading.Event()

    def run_single(self, job: NotebookJob, out: str | Path) -> None:
        """Run one notebook into `out`, or into a new folder if that is empty."""
        folder = _prepare(job, out)
        try:
            self._until_interrupted(partial(self._run_one, job, folder, alone=True))
        finally:
            for outcome in self.outcomes:
                write_single_page(outcome)
                print(f"Open {folder / job.notebook.name}.html")

    def run_profile(self, jobs: Sequence[NotebookJob], out: Path) -> None:
        """Run each notebook into a folder of its name in `out`, which becomes a site."""
        runs = [(job, _prepare(job, out / job.notebook.name)) for job in jobs]
        with TemporaryDirectory() as scratch:
            site = Site([job.notebook for job in jobs], Path(scratch), out)
            try:
                self._until_interrupted(partial(self._run_all, runs, site))
            finally:
                site.build(self.outcomes)

    def _run_all(self, runs: Sequence[tuple[NotebookJob, Path]], site: Site) -> None:
        def build_manual() -> None:
            if not self._stopped.is_set():
                with suppress(RuntimeError):  # the notebooks go on, and the last build reports it
                    site.build(self.outcomes)

        together = [(job, folder) for job, folder in runs if not job.notebook.runs_alone]
        workers = worker_count(None, len(together), NOTEBOOK_BYTES)
        tasks: list[Callable[[], None]] = [partial(self._run_one, *run, workers == 1) for run in together]
        tasks.append(build_manual)  # on the first core that has no notebook left to run
        list(run_tasks(lambda task: task(), tasks, "Notebooks and manual", workers=workers))
        for job, folder in runs:
            if job.notebook.runs_alone:
                self._run_one(job, folder, alone=True)

    def _until_interrupted(self, work: Callable[[], None]) -> None:
        """Do `work` in a thread. In the main one, nbclient would take Ctrl-C and lose the notebook."""
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(work)
            try:
                running.result()
            except KeyboardInterrupt:
                self._stopped.set()
                while not running.done():
                    with suppress(KeyboardInterrupt, TimeoutError, psutil.Error):
                        for kernel in psutil.Process().children(recursive=True):
                            kernel.kill()
                        running.exception(timeout=0.1)
                raise

    def _run_one(self, job: NotebookJob, folder: Path, alone: bool) -> None:
        if self._stopped.is_set():
            return
        start = time.perf_counter()
        environment = {
            "QLAB_INTERFACE": "parameters",
            "QLAB_TERMINAL": "1" if alone and on_terminal() else "",
            "JPY_SESSION_NAME": str(job.notebook.path.absolute()),
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",
            "PYDEVD_DISABLE_FILE_VALIDATION": "1",  # or an older ipykernel warns about its debugger
        }
        if not alone:
            environment |= dict.fromkeys(THREAD_LIMITS, str(thread_count()))
        executed, failure = self._execute(job, folder, environment)
        _drop_progress_bars(executed)
        write_text(folder / f"{job.notebook.name}.ipynb", nbformat.writes(executed) + "\n")
        outcome = Outcome(job.notebook, executed, folder, failure, {})
        with suppress(FileNotFoundError):
            outcome.record.update(read_record(folder))
        self.outcomes.append(outcome)
        _announce(outcome, time.perf_counter() - start)

    def _execute(
        self, job: NotebookJob, folder: Path, environment: Mapping[str, str]
    ) -> tuple[NotebookNode, str | None]:
        """The executed notebook, and where and why it stopped, if it did."""
        source = nbformat.read(job.notebook.path, as_version=4)
        for cell in source.cells:  # or a run that stops early would show the committed outputs as its own
            if cell.cell_type == "code":
                cell.update(outputs=[], execution_count=None)
        running = {"notebook": source}
        # Our own check has passed, and papermill's misses some declarations.
        logging.getLogger("papermill").setLevel(logging.CRITICAL)
        with progress(None, job.notebook.name, total=len(source.cells) + 1) as bar:

            def start_cell(cell: NotebookNode, cell_index: int) -> None:
                running["cell"] = cell
                bar.update()

            try:
                papermill.execute_notebook(
                    source,
                    None,
                    job.parameters | {"output_dir": str(folder)},
                    kernel_name="python3",
                    progress_bar=False,
                    stderr_file=sys.stderr,
                    start_timeout=START_SECONDS,
                    extra_arguments=list(KERNEL_OPTIONS),  # nbclient adds to the list
                    kernel_manager_class=_this_python(environment),
                    on_notebook_start=running.update,
                    on_cell_start=start_cell,
                )
                return running["notebook"], None
            except papermill.PapermillExecutionError as error:
                cause = f"{error.ename}: {error.evalue}"
            except DeadKernelError:
                cause = "The kernel died. It may have run out of memory."
            except RuntimeError as error:
                cause = str(error)
        if self._stopped.is_set():
            cause = "Stopped by the user."
        return running["notebook"], f"{_where(running['notebook'], running.get('cell'))}\n{cause}"


def _prepare(job: NotebookJob, out: str | Path) -> Path:
    name = job.notebook.name
    if out and (Path(out).expanduser() / f"{name}.ipynb").resolve() == job.notebook.path.resolve():
        raise FileExistsError(f"A run in {out} would overwrite the notebook. Choose another folder.")
    return run_folder(name, out)


def _announce(outcome: Outcome, seconds: float) -> None:
    """Print through tqdm, so that the bars of other notebooks move aside."""
    if outcome.failure:
        tqdm.write(f"{outcome.notebook.name}: {outcome.failure}", sys.stderr)
    else:
        words = re.sub(r"</?span[^>]*>|[*`]", "", outcome.record.get("headline") or "")
        tqdm.write(f"{outcome.notebook.name} ({seconds:.0f} s): {html.unescape(words)}")


def _this_python(environment: Mapping[str, str]) -> type:
    """A manager that ignores installed kernels, since python3 may be that of another environment."""

    class ThisPython(AsyncKernelManager):
        def __init__(self, **settings: Any) -> None:
            super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **settings)
            self.transport_encryption = "auto"  # an older jupyter-client ignores this

        async def start_kernel(self, **settings: Any) -> None:  # type: ignore[override]
            await super().start_kernel(env={**os.environ, **environment}, **settings)

    return ThisPython


def _where(notebook: NotebookNode, failed: NotebookNode | None) -> str:
    if failed is None:
        return "The kernel did not start, so no cell ran."
    before = notebook.cells[: notebook.cells.index(failed)]
    prose = "\n".join(cell.source for cell in before if cell.cell_type == "markdown")
    heading = ["the start", *re.findall(r"^#+ (.+)", prose, re.MULTILINE)][-1]
    number = 1 + sum(cell.cell_type == "code" for cell in before)
    first_line = failed.source.partition("\n")[0]
    return f"Stopped in cell In [{number}], under “{heading}”: {first_line}"


def _drop_progress_bars(notebook: NotebookNode) -> None:
    for cell in notebook.cells:
        for output in list(cell.get("outputs", ())):
            if output.get("name") == "stderr":
                output.text = re.sub(r"\r(?!\n)[^\r\n]*|\x1b\[A", "", output.text)
                if not output.text.strip():
                    cell.outputs.remove(output)
