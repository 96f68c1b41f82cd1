"""Which parameters each variable of a live notebook was computed under, whatever order its cells ran in."""

import ast
import dis
import re
from contextlib import suppress
from types import CodeType
from typing import Any, Self

from IPython import get_ipython

from qlab.runs.parameters import checked, declared


class CellHistory:
    """Follows the cells as they run. A variable computed from an outdated one is outdated too."""

    def __init__(self, notebook: str, namespace: dict[str, Any]) -> None:
        self.notebook, self.namespace = notebook, namespace
        self.running = "", 0  # the cell's id, and how many cells ran before it
        self._computed_under: dict[str, dict[str, Any]] = {}
        self._reads: set[str] = set()
        self._writes: set[str] = set()
        self._report: object = None
        if shell := get_ipython():
            shell.events.register("pre_run_cell", self._before)
            shell.events.register("post_run_cell", self._after)
            self._reads, self._writes = reads_and_writes(namespace.get("In", [""])[-1])

    @classmethod
    def of(cls, report: object, notebook: str, namespace: dict[str, Any]) -> Self:
        """The kernel's one history. The `report` follows the parameters by itself, and is never outdated."""
        history: Self = namespace.get("_qlab_cells") or cls(notebook, namespace)
        namespace["_qlab_cells"], history._report = history, report
        return history

    def parameters(self) -> dict[str, Any]:
        """Plain papermill only warns of a misspelt name and keeps `false` as text, so check them here."""
        cells = self.namespace.get("In", [])
        starts = [i for i, cell in enumerate(cells) if re.search(r"^output_dir: str", cell, re.MULTILINE)]
        if not starts:
            return {}
        parameters = declared(cells[starts[-1]])
        injected = "\n".join(cell for cell in cells[starts[-1] + 1 :] if cell.startswith("# Parameters\n"))
        names = [*parameters, *re.findall(r"^(\w+) = ", injected, re.MULTILINE)]
        return checked({name: self.namespace[name] for name in names}, parameters, self.notebook)

    def require_current(self) -> None:
        now = self.parameters()
        if variable := self._outdated(now):
            then = self._computed_under[variable]
            changed = ", ".join(name for name in then | now if then.get(name) != now.get(name))
            raise RuntimeError(
                f"`{variable}` was computed before {changed} changed, so this output would be saved with "
                "settings that it was not made with. Run the cells from the parameters down, in order."
            )

    def _outdated(self, now: dict[str, Any]) -> str | None:
        return next(
            (name for name in sorted(self._reads) if self._computed_under.get(name, now) != now), None
        )

    def _before(self, cell: Any) -> None:
        self.running = cell.cell_id or cell.raw_cell, self.running[1] + 1
        self._reads, self._writes = set(), set()
        with suppress(SyntaxError):
            self._reads, self._writes = reads_and_writes(get_ipython().transform_cell(cell.raw_cell))

    def _after(self, result: Any) -> None:
        with suppress(ValueError, KeyError, SyntaxError):  # bad parameters are reported by the next output
            now = self.parameters()
            if result.success:
                source = self._outdated(now)
                under = self._computed_under[source] if source else now
                self._computed_under |= {
                    name: under
                    for name in self._writes - now.keys()
                    if self.namespace.get(name) is not self._report
                }


def reads_and_writes(cell: str) -> tuple[set[str], set[str]]:
    """The variables that a cell takes from earlier cells, and those that it sets, imports aside.

    >>> reads_and_writes("X = X[:9]; best = [x for x in X]")[0]
    {'X'}
    """
    reads, writes, nested = set(), set(), []
    tree = ast.parse(cell)
    tree.body = [line for line in tree.body if not isinstance(line, ast.Import | ast.ImportFrom)]
    for step in dis.get_instructions(compile(tree, "cell", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)):
        if step.opname in ("STORE_NAME", "STORE_GLOBAL"):
            writes.add(step.argval)
        elif step.opname in ("LOAD_NAME", "LOAD_GLOBAL") and step.argval not in writes:
            reads.add(step.argval)
        elif isinstance(step.argval, CodeType):
            nested.append(step.argval)
    for code in nested:
        nested += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        reads |= {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"} - writes
    return reads, writes
