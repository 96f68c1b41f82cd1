"""Run tasks on this machine's cores or on a Dask cluster, through one call."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import joblib

from qlab.limits import available_memory
from qlab.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")


def worker_count(workers: int | None, tasks: int, bytes_per_task: int = 0) -> int:
    """As many workers as the cores, the tasks and the free memory allow, and at most `workers`."""
    if workers is not None and workers < 0:
        raise ValueError(f"workers must be a positive number, or 0 for one a core; got {workers}.")
    fit_in_memory = int(0.8 * available_memory()) // max(bytes_per_task, 1)
    return max(1, min(workers or joblib.cpu_count(), tasks, fit_in_memory))


def run_tasks(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    description: str,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    bytes_per_task: int = 0,
    prefer: Literal["processes", "threads"] = "processes",
) -> Iterator[tuple[int, Result]]:
    """Yield (position, result) as tasks finish, in any order, with progress.

    `scheduler` is the address of a Dask scheduler. Local workers share the cores with BLAS.
    """
    if not items:
        return
    if scheduler:
        finished = _on_cluster(function, items, scheduler)
    else:
        count = worker_count(workers, len(items), bytes_per_task)
        finished = _on_this_machine(function, items, count, prefer)
    yield from progress(finished, description, total=len(items))


def _numbered(function: Callable[[Item], Result], position: int, item: Item) -> tuple[int, Result]:
    return position, function(item)


def _on_this_machine(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int, prefer: str
) -> Iterator[tuple[int, Result]]:
    from threadpoolctl import threadpool_limits

    # joblib limits BLAS in worker processes by itself, but not in threads.
    share = max(1, joblib.cpu_count() // workers) if prefer == "threads" and workers > 1 else None
    pool = joblib.Parallel(workers, prefer=prefer, return_as="generator_unordered", batch_size=1)
    with threadpool_limits(share):
        yield from pool(joblib.delayed(_numbered)(function, *entry) for entry in enumerate(items))


def _on_cluster(
    function: Callable[[Item], Result], items: Sequence[Item], scheduler: str
) -> Iterator[tuple[int, Result]]:
    try:
        from distributed import Client, as_completed
    except ImportError as error:
        raise ImportError('A scheduler needs the cluster extra: pip install ".[cluster]"') from error

    with Client(scheduler, set_as_default=False, timeout=10) as client:
        futures: Any = (client.submit(_numbered, function, *entry, pure=False) for entry in enumerate(items))
        for _, result in as_completed(futures, loop=client.loop, with_results=True):
            yield result
