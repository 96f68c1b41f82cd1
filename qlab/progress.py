"""One progress bar for all long work."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, description: str, total: int | None = None) -> Any:
    """A bar on standard error that appears after two seconds and leaves nothing behind."""
    return tqdm(items, desc=description, total=total, delay=2, mininterval=0.5, leave=False)
