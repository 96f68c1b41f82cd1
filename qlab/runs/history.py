"""Whether a kernel has run a notebook's cells once and in order, which alone vouches for its parameters."""

import os
import re
from copy import deepcopy
from pathlib import Path
from typing import Any

from IPython import get_ipython

from qlab.runs.course import Notebook, course_folder
from qlab.runs.parameters import checked, declared

INJECTED = "# Parameters\n"  # papermill's cell starts like this


class CellHistory:
    """Watches the cells that run from now on, and knows the parameters that they started with."""

    def __init__(self, notebook: str, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        ran = _cells_run()
        self.parameters = _parameters(ran, namespace, notebook)
        namespace.update(deepcopy(self.parameters))  # now in their declared types
        self._first = len(ran) - 1
        self._is_injected = any(cell.startswith(INJECTED) for cell in ran)
        self._versions = _saved_versions(notebook)
        self._disturbed = False
        if shell := get_ipython():
            shell.events.register("post_run_cell", self._after_cell)

    @property
    def is_for_other_readers(self) -> bool:
        """Whether a tool such as nbconvert runs the notebook as it is. Only JupyterLab offers a keyboard."""
        request = getattr(get_ipython(), "parent_header", {})
        return not self._is_injected and not request.get("content", {}).get("allow_stdin", True)

    def in_order(self) -> bool:
        """Whether the cells since the parameters are the notebook's own, with none failed or skipped."""
        if self._disturbed or self._parameters_changed():
            return False
        ran = _cells_run()
        versions = list(self._versions)
        if not versions or self._is_injected:
            # The file may be out of reach, so the order in which the cells first ran stands for it.
            versions.append(list(dict.fromkeys(ran)))
        return not ran or any(self._follows(ran, _after_parameters(cells)) for cells in versions)

    def _follows(self, ran: list[str], expected: list[str]) -> bool:
        """Lines the two up at the cell that made the report, which may be the parameters' own."""
        report_cell = ran[self._first]
        offset = expected.index(report_cell) if report_cell in expected else -1
        if offset < 0 and not _declares_parameters(report_cell):
            return False
        since = ran[self._first - offset :]
        return since == expected[: len(since)]

    def _parameters_changed(self) -> bool:
        return repr([self._namespace.get(name) for name in self.parameters]) != repr(
            [*self.parameters.values()]
        )

    def _after_cell(self, result: Any) -> None:
        if not result.success or self._parameters_changed():
            self._disturbed = True


def _cells_run() -> list[str]:
    """The code of each cell that this kernel has run, the running one included."""
    shell = get_ipython()
    cells = shell.history_manager.input_hist_raw if shell else []
    return [cell.strip() for cell in cells if cell.strip()]


def _saved_versions(notebook: str) -> list[list[str]]:
    """The code cells of each file that may be the running notebook."""
    file = f"{notebook}.ipynb"
    opened = Path(os.environ.get("JPY_SESSION_NAME", file))  # set by JupyterLab and by `qlab run`
    paths = [opened, Path(file), course_folder() / "notebooks" / file]
    return [Notebook(path).code for path in paths if path.suffix == ".ipynb" and path.is_file()]


def _declares_parameters(cell: str) -> bool:
    return bool(re.search(r"^output_dir: str", cell, re.MULTILINE))


def _after_parameters(cells: list[str]) -> list[str]:
    """The cells that follow the parameters, or all of them if the notebook has none."""
    last = next((at for at, cell in enumerate(cells) if _declares_parameters(cell)), -1)
    return [cell for cell in cells[last + 1 :] if not cell.startswith(INJECTED)]


def _parameters(ran: list[str], namespace: dict[str, Any], notebook: str) -> dict[str, Any]:
    """Plain papermill only warns of a misspelt name and keeps `false` as text, so check them here."""
    starts = [at for at, cell in enumerate(ran) if _declares_parameters(cell)]
    if not starts:
        return {}
    parameters = declared(ran[starts[-1]])
    injected = "\n".join(cell for cell in ran[starts[-1] :] if cell.startswith(INJECTED))
    names = [*parameters, *re.findall(r"^(?!PAPERMILL_)(\w+) = ", injected, re.MULTILINE)]
    return checked({name: namespace[name] for name in names}, parameters, notebook)
