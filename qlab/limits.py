"""Refuse work that cannot fit, before it starts."""

from contextlib import suppress
from pathlib import Path

import psutil

ALWAYS_FITS = 32 * 2**20  # asking the system costs more than a small request does
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def available_memory() -> int:
    """Bytes that this process may still take. psutil alone would miss a container's limit."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        available = min(available, int(CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return int(available)


def require_memory(n_bytes: float, what: str) -> None:
    if n_bytes > ALWAYS_FITS and n_bytes > (available := available_memory()):
        raise MemoryError(
            f"{what} would need {n_bytes / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is free. "
            "Use fewer rows or fewer qubits."
        )
