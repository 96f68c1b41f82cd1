"""Execute notebooks with papermill, side by side, and keep what a failed or stopped one has done."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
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
from tqdm import tqdm

from qlab._base.progress import on_terminal, progress
from qlab._base.storage import write_text
from qlab._base.workers import run_tasks, thread_count, worker_count
from qlab.runs.course import NotebookJob
from qlab.runs.folders import read_record, run_folder
from qlab.runs.pages import Outcome, markdown, write_index, write_page

NOTEBOOK_BYTES = 3 * 10**9
THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "LOKY_MAX_CPU_COUNT")


class Runner:
    """Runs one notebook into `folder` or, for a `profile`, each into a subfolder under an index page."""

    def __init__(self, jobs: Sequence[NotebookJob], folder: str | Path, profile: str = "") -> None:
        self.jobs, self.folder, self.profile = jobs, folder, profile
        self.outcomes: list[Outcome] = []
        self._stopped = threading.Event()

    def run(self) -> None:
        # In the main thread, nbclient would take Ctrl-C for itself and lose the notebook.
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(self._run_all)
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

    def _run_all(self) -> None:
        together = [job for job in self.jobs if not job.notebook.runs_alone]
        for group in (together, *([job] for job in self.jobs if job.notebook.runs_alone)):
            workers = worker_count(None, len(group), NOTEBOOK_BYTES)
            run = partial(self._run_one, alone=workers == 1)
            for _, outcome in run_tasks(run, group, "Notebooks", workers=workers):
                if outcome:
                    self._report(outcome)

    def _run_one(self, job: NotebookJob, alone: bool) -> Outcome | None:
        if self._stopped.is_set():
            return None
        start, name = time.perf_counter(), job.notebook.name
        out = Path(self.folder, name) if self.profile else self.folder
        if out and (Path(out).expanduser() / f"{name}.ipynb").resolve() == job.notebook.path.resolve():
            raise FileExistsError(f"A run in {out} would overwrite the notebook. Choose another folder.")
        folder = run_folder(name, out)
        environment = {
            "QLAB_INTERFACE": "parameters",
            "QLAB_TERMINAL": "1" if alone and on_terminal() else "",
            "JPY_SESSION_NAME": str(job.notebook.path.absolute()),
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        }
        if not alone:
            environment |= dict.fromkeys(THREAD_LIMITS, str(thread_count()))
        executed, failure = self._execute(job, folder, environment)
        write_text(folder / f"{name}.ipynb", nbformat.writes(executed) + "\n")
        course = [each.notebook.name for each in self.jobs] if self.profile else []
        write_page(folder, job.notebook, executed, course, failure)
        outcome = Outcome(job.notebook, folder, time.perf_counter() - start, failure, {})
        with suppress(FileNotFoundError):
            outcome.record.update(read_record(folder))
        return outcome

    def _execute(
        self, job: NotebookJob, folder: Path, environment: Mapping[str, str]
    ) -> tuple[NotebookNode, str | None]:
        """The executed notebook, and where and why it stopped, if it did."""
        source = nbformat.read(job.notebook.path, as_version=4)
        for cell in source.cells:  # or a run that stops early would show the committed outputs as its own
            if cell.cell_type == "code":
                cell.update(outputs=[], execution_count=None)
        running, cause = {"notebook": source, "cell": source.cells[0]}, None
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
                    # Stopping a kernel interrupts it first, which it would log as an error.
                    extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
                    kernel_manager_class=_this_python(environment),
                    on_notebook_start=running.update,
                    on_cell_start=start_cell,
                )
            except papermill.PapermillExecutionError as error:
                cause = f"{error.ename}: {error.evalue}"
            except DeadKernelError:
                cause = "The kernel died. It may have run out of memory."
            except RuntimeError as error:
                cause = str(error)
        if cause and self._stopped.is_set():
            cause = "Stopped by the user."
        _drop_progress_bars(running["notebook"])
        return running["notebook"], cause and f"{_name_cell(running['notebook'], running['cell'])}\n{cause}"

    def _report(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        if self.profile:
            write_index(Path(self.folder), self.profile, self.outcomes)
        name = outcome.notebook.name
        page = outcome.folder / f"{name}.html"
        if outcome.failure:  # through tqdm, so that the bars of other notebooks move aside
            tqdm.write(f"{name} stopped in {outcome.failure}\nThe run so far: {page}", sys.stderr)
        else:
            headline = markdown(outcome.record.get("headline") or "").striptags()
            tqdm.write(f"{name} ({outcome.seconds:.0f} s): {headline}\n  {page}")


def _this_python(environment: Mapping[str, str]) -> type:
    """A manager that ignores installed kernels, since python3 may be that of another environment."""

    class ThisPython(AsyncKernelManager):
        def __init__(self, **settings: Any) -> None:
            native_only = KernelSpecManager(kernel_dirs=[])
            super().__init__(kernel_spec_manager=native_only, transport_encryption="auto", **settings)

        async def start_kernel(self, **settings: Any) -> None:  # type: ignore[override]
            await super().start_kernel(env={**os.environ, **environment}, **settings)

    return ThisPython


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
