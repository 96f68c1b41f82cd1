"""Execute a notebook with papermill, and save it with its HTML."""

import logging
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode

from qlab._base.progress import progress
from qlab._base.storage import write_text
from qlab.runs.folders import run_folder
from qlab.runs.jobs import Job
from qlab.runs.pages import notebook_page
from qlab.runs.provenance import read_record


@dataclass(frozen=True)
class Outcome:
    job: Job
    folder: Path
    seconds: float
    failure: str | None
    record: dict[str, Any]


def run(job: Job, out: str | Path = "") -> Outcome:
    """Run into the folder `out`, or a new one. A failed notebook is saved too, up to its failing cell."""
    start, name = time.perf_counter(), job.notebook.name
    folder = run_folder(name, out or job.parameters.get("output_dir", ""))
    if (folder / f"{name}.ipynb").resolve() == job.notebook.path.resolve():
        raise FileExistsError(f"A run in {folder} would overwrite the notebook. Choose another folder.")
    executed, failure = execute(Job(job.notebook, job.parameters | {"output_dir": str(folder)}))
    write_text(folder / f"{name}.ipynb", nbformat.writes(executed) + "\n")
    write_text(folder / f"{name}.html", notebook_page(executed, name))
    try:
        record = read_record(folder)
    except FileNotFoundError:
        record = {}
    return Outcome(job, folder, time.perf_counter() - start, failure, record)


def execute(job: Job, cwd: Path | None = None) -> tuple[NotebookNode, str | None]:
    """The executed notebook, and where and why it stopped, if it did."""
    source = nbformat.read(job.notebook.path, as_version=4)
    running, cause = {"notebook": source, "cell": source.cells[0]}, None
    # Our own check has passed, and papermill's misses some declarations.
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    with progress(None, job.notebook.name, total=len(source.cells) + 1) as bar:
        bar.disable = not sys.stderr.isatty()  # a log gets only the bars of long work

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
                kernel_manager_class=_ThisPython,
                on_notebook_start=running.update,
                on_cell_start=start_cell,
            )
        except papermill.PapermillExecutionError as error:
            cause = f"{error.ename}: {error.evalue}"
        except DeadKernelError:
            cause = "The kernel died. It may have run out of memory."
    _drop_progress_bars(running["notebook"])
    return running["notebook"], cause and f"{_name_cell(running['notebook'], running['cell'])}\n{cause}"


class _ThisPython(AsyncKernelManager):
    """Ignores installed kernels, since the one named python3 may belong to another environment."""

    def __init__(self, **settings: Any) -> None:
        native_only = KernelSpecManager(kernel_dirs=[])
        super().__init__(kernel_spec_manager=native_only, transport_encryption="auto", **settings)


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
