"""Run tasks on this machine's cores or on a Dask cluster, and stop them when the user says so."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from typing import Any, Literal, TypeVar

import joblib
from joblib.externals.loky import ProcessPoolExecutor
from threadpoolctl import ThreadpoolController

from qlab._base.limits import allowed_cores, available_memory
from qlab._base.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")
Finished = Generator[tuple[int, Result], None, None]
WORTH_THREADS, WORTH_PROGRESS = 0.004, 2.0  # seconds of work on one core
_blas_limited = threading.Lock()
_this_thread = threading.local()


@cache
def blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def thread_count() -> int:
    """The allowed cores, or fewer if BLAS is held to fewer, so that a worker process's share holds for us."""
    if share := getattr(_this_thread, "share", 0):
        return int(share)
    # Aer brings a BLAS of its own without threads, and Apple's Accelerate reports nothing.
    threaded = [lib for lib in blas().lib_controllers if getattr(lib, "threading_layer", "") != "disabled"]
    counts = [library.num_threads for library in threaded]
    if not counts and (limit := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        counts = [int(limit)]
    return max(1, min(max(counts, default=allowed_cores()), allowed_cores()))


@contextmanager
def limited_blas(threads: int = 1) -> Iterator[None]:
    """Hold BLAS to so many threads, but not our own pools. After each call its threads spin against ours."""
    with ExitStack() as cleanup:
        cleanup.callback(setattr, _this_thread, "share", getattr(_this_thread, "share", 0))
        _this_thread.share = thread_count()
        # The limit is the whole process's, so two at once would restore it wrongly.
        if _blas_limited.acquire(blocking=False):
            cleanup.callback(_blas_limited.release)
            cleanup.enter_context(blas().limit(limits=threads))
        yield


def check_stop() -> None:
    """Ends a worker thread's task once its pool is stopped. Only the main thread gets Ctrl-C itself."""
    if any(stop.is_set() for stop in getattr(_this_thread, "stops", ())):
        raise futures.CancelledError


def run_in_threads(work: Callable[[Item], None], tasks: Sequence[Item], seconds: float, label: str) -> None:
    """Call `work` on each task. `seconds` is a rough cost on one core; `work` should release the GIL.

    A stop waits for the tasks under way, so keep each under a second.
    """
    threads = min(thread_count(), len(tasks)) if seconds > WORTH_THREADS else 1
    with closing(_in_threads(work, tasks, threads)) as finished:
        for _ in progress(finished, label, len(tasks)) if seconds > WORTH_PROGRESS else finished:
            pass


def run_in_process(function: Callable[[Item], Result], item: Item) -> Result:
    """One long call that nothing interrupts, in a process that a stop can end."""
    if multiprocessing.current_process().daemon:  # which may have no children
        return function(item)
    pool = ProcessPoolExecutor(1)
    try:
        task = pool.submit(function, item)
        while not futures.wait([task], timeout=0.1).done:
            check_stop()
        return task.result()
    finally:
        pool.shutdown(kill_workers=True)


def worker_count(workers: int | None, tasks: int, bytes_per_task: int = 0) -> int:
    """As many workers as the cores, the tasks and the free memory allow, and at most `workers`."""
    if workers is not None and workers < 0:
        raise ValueError(f"workers must be a positive number, or 0 for one a core; got {workers}.")
    fit_in_memory = int(0.8 * available_memory()) // bytes_per_task if bytes_per_task else tasks
    return max(1, min(workers or thread_count(), tasks, fit_in_memory))


def run_tasks(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    description: str,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    bytes_per_task: int = 0,
    prefer: Literal["processes", "threads"] = "threads",
) -> Iterator[tuple[int, Result]]:
    """Yield (position, result) as tasks finish, in any order, with progress.

    `scheduler` is the address of a Dask scheduler. Local workers share the cores with BLAS. Processes are
    for long calls into a library, which a stop could not end in a thread.
    """
    if not items:
        return
    if scheduler:
        finished = _on_cluster(function, items, scheduler)
    else:
        count = worker_count(workers, len(items), bytes_per_task)
        finished = (_in_threads if prefer == "threads" else _in_processes)(function, items, count)
    with closing(finished):
        yield from progress(finished, description, total=len(items))


def map_tasks(
    function: Callable[[Item], Result], items: Sequence[Item], description: str, **options: Any
) -> list[Result]:
    """The results of `run_tasks`, in the order of the items."""
    finished = dict(run_tasks(function, items, description, **options))
    return [finished[position] for position in range(len(items))]


def blocks(count: int, size: int) -> list[slice]:
    """Slices that cut `count` rows into runs of `size`, or of one row if that is less."""
    return [slice(start, min(start + max(size, 1), count)) for start in range(0, count, max(size, 1))]


def _numbered(function: Callable[[Item], Result], position: int, item: Item) -> tuple[int, Result]:
    return position, function(item)


def _in_processes(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int
) -> Finished[Result]:
    pool = joblib.Parallel(workers, return_as="generator_unordered", batch_size=1)
    yield from pool(joblib.delayed(_numbered)(function, *entry) for entry in enumerate(items))


def _in_threads(function: Callable[[Item], Result], items: Sequence[Item], workers: int) -> Finished[Result]:
    if workers <= 1:
        for position, item in enumerate(items):
            check_stop()
            yield position, function(item)
        return
    stop, share = threading.Event(), max(1, thread_count() // workers)
    state = {"stops": (*getattr(_this_thread, "stops", ()), stop), "share": share}
    with ExitStack() as cleanup:
        cleanup.enter_context(limited_blas(share))
        # joblib polls its threads every 10 ms, and limits BLAS only in processes.
        pool = futures.ThreadPoolExecutor(workers, initializer=lambda: vars(_this_thread).update(state))
        cleanup.callback(pool.shutdown, cancel_futures=True)
        cleanup.callback(stop.set)
        positions = {pool.submit(function, item): position for position, item in enumerate(items)}
        for done in futures.as_completed(positions):
            check_stop()
            yield positions.pop(done), done.result()


def cluster(scheduler: str) -> Any:
    """A client of the Dask scheduler at this address."""
    try:
        from distributed import Client
    except ImportError as error:
        raise ImportError('A scheduler needs the cluster extra: pip install ".[cluster]"') from error
    return Client(scheduler, set_as_default=False, timeout=10)


def _on_cluster(
    function: Callable[[Item], Result], items: Sequence[Item], scheduler: str
) -> Finished[Result]:
    with cluster(scheduler) as client:
        from distributed import as_completed

        tasks: Any = (client.submit(_numbered, function, *entry, pure=False) for entry in enumerate(items))
        for _, result in as_completed(tasks, loop=client.loop, with_results=True):
            yield result
