"""Run tasks on this machine's cores or on a Dask cluster, through one call."""

from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, Literal, TypeVar

import joblib

from qlab.limits import available_memory
from qlab.progress import progress
from qlab.quantum.threads import blas, thread_count

Item = TypeVar("Item")
Result = TypeVar("Result")


def worker_count(workers: int | None, tasks: int, bytes_per_task: int = 0) -> int:
    """As many workers as the cores, the tasks and the free memory allow, and at most `workers`."""
    if workers is not None and workers < 0:
        raise ValueError(f"workers must be a positive number, or 0 for one a core; got {workers}.")
    fit_in_memory = int(0.8 * available_memory()) // bytes_per_task if bytes_per_task else tasks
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
        finished = (_in_threads if prefer == "threads" else _in_processes)(function, items, count)
    yield from progress(finished, description, total=len(items))


def _numbered(function: Callable[[Item], Result], position: int, item: Item) -> tuple[int, Result]:
    return position, function(item)


def _in_processes(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int
) -> Iterator[tuple[int, Result]]:
    pool = joblib.Parallel(workers, return_as="generator_unordered", batch_size=1)
    yield from pool(joblib.delayed(_numbered)(function, *entry) for entry in enumerate(items))


def _in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int
) -> Iterator[tuple[int, Result]]:
    if workers == 1:
        yield from enumerate(map(function, items))
        return
    # joblib polls its threads every 10 ms, and limits BLAS only in processes.
    pool = futures.ThreadPoolExecutor(workers)
    with blas().limit(limits=max(1, thread_count() // workers)):
        try:
            positions = {pool.submit(function, item): position for position, item in enumerate(items)}
            for done in futures.as_completed(positions):
                yield positions.pop(done), done.result()
        finally:
            pool.shutdown(cancel_futures=True)


def _on_cluster(
    function: Callable[[Item], Result], items: Sequence[Item], scheduler: str
) -> Iterator[tuple[int, Result]]:
    try:
        from distributed import Client, as_completed
    except ImportError as error:
        raise ImportError('A scheduler needs the cluster extra: pip install ".[cluster]"') from error

    with Client(scheduler, set_as_default=False, timeout=10) as client:
        tasks: Any = (client.submit(_numbered, function, *entry, pure=False) for entry in enumerate(items))
        for _, result in as_completed(tasks, loop=client.loop, with_results=True):
            yield result
