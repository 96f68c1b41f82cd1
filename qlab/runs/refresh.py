"""Execute notebooks on their defaults and save them in place: `python -m qlab.runs.refresh NOTEBOOK...`."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat

from qlab._base.progress import progress
from qlab._base.storage import write_text
from qlab.runs.course import Notebook, NotebookJob
from qlab.runs.runner import execute


def refresh(path: Path, scratch: Path) -> None:
    executed, failure = execute(NotebookJob(Notebook(path), {}), cwd=scratch)
    if failure:
        raise SystemExit(f"{path.name} failed in {failure}")
    executed.metadata = {key: executed.metadata[key] for key in ("kernelspec", "language_info")}
    for cell in executed.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
    write_text(path, nbformat.writes(nbformat.from_dict(executed)) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["QLAB_CACHE"] = folder  # show what a first run shows
        for name in progress(sys.argv[1:], "Notebooks"):
            refresh(Path(name), Path(folder))
