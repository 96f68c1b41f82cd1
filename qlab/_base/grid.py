"""A grid whose cells are saved as they finish."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from qlab._base.provenance import versions
from qlab._base.storage import cache_folder, content_hash, read_json, write_json
from qlab._base.workers import run_tasks

KIND, VERSION = "qlab grid cell", 1
Scores = Any  # whatever JSON can hold


def run_grid(
    function: Callable[..., Scores], cells: Sequence[Mapping[str, Any]], **options: Any
) -> tuple[list[Scores], list[int]]:
    """`function(**cell)` for each cell, and which were found saved. `options` go to `run_tasks`.

    A saved cell is named by the hash of its arguments (arrays by content), of qlab's code and of the
    libraries' versions, so only the very same computation finds it again. An argument that JSON cannot hold
    has a name that starts with "_", and another argument must then identify it.
    """
    folder, identity = cache_folder("grid"), (function.__module__, function.__qualname__, versions())
    paths = [folder / f"{content_hash(identity, _plain(cell))}.json" for cell in cells]
    results: dict[int, Scores] = {}
    for position, path in enumerate(paths):
        with suppress(OSError, ValueError):  # a missing or damaged cell is computed again
            results[position] = read_json(path, KIND, VERSION)["scores"]
    saved, missing = list(results), [position for position in range(len(cells)) if position not in results]
    work = [cells[position] for position in missing]
    for task, scores in run_tasks(partial(_compute, function), work, "Grid", **options):
        with suppress(OSError):  # a full disk costs the resuming, not the sweep
            write_json(paths[missing[task]], KIND, VERSION, {"scores": scores})
        results[missing[task]] = scores
    return [results[position] for position in range(len(cells))], saved


def _plain(cell: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in cell.items() if not name.startswith("_")}


def _compute(function: Callable[..., Scores], cell: Mapping[str, Any]) -> Scores:
    try:
        return function(**cell)
    except (ValueError, MemoryError) as error:
        settings = [f"{name}={value}" for name, value in _plain(cell).items() if not hasattr(value, "shape")]
        raise RuntimeError(f"The grid cell with {', '.join(settings)} failed: {error}") from error
