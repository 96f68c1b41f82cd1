"""Share the cores between our threads and BLAS."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from qlab.progress import progress

Task = TypeVar("Task")
WORTH_THREADS = 0.004  # seconds of work on one core
WORTH_PROGRESS = 2.0
_cores_taken = threading.Lock()


@cache
def blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def thread_count() -> int:
    """As many threads as BLAS may use, so that the limits of a worker process hold for us too."""
    # The largest, because Aer brings a BLAS of its own that never has more than one thread.
    return max((library.num_threads for library in blas().lib_controllers), default=1)


def run_in_threads(work: Callable[[Task], None], tasks: Sequence[Task], seconds: float, label: str) -> None:
    """Call `work` on each task. `seconds` is a rough cost on one core; `work` should release the GIL."""

    def finish(results: Any) -> None:
        for _ in progress(results, label, len(tasks)) if seconds > WORTH_PROGRESS else results:
            pass

    threads = min(thread_count(), len(tasks)) if seconds > WORTH_THREADS else 1
    if threads <= 1 or not _cores_taken.acquire(blocking=False):
        finish(map(work, tasks))
        return
    try:
        with blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
            finish(pool.map(work, tasks))
    finally:
        _cores_taken.release()
