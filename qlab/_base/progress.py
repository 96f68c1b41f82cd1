"""One progress bar for all long work."""

import io
import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, description: str, total: int | None = None) -> Any:
    """A bar that appears after two seconds and leaves nothing behind.

    It goes to standard error if that is a terminal. At a notebook, standard error would leave a red box.
    """
    place: dict[str, Any] = {"disable": not on_terminal()}
    if is_live():
        place = {"file": _NotebookLine(), "position": 0}
    return tqdm(items, desc=description, total=total, delay=2, mininterval=0.5, leave=False, **place)


def on_terminal() -> bool:
    """Whether standard error reaches a terminal. `qlab run` tells the kernels whose output it passes on."""
    return bool(os.environ.get("QLAB_TERMINAL") or (sys.stderr and sys.stderr.isatty()))


def is_live() -> bool:
    """Whether someone is at the notebook. Headless runners tell the kernel that nobody can answer it."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    kernel = getattr(shell, "kernel", None)
    return bool(kernel and kernel.get_parent().get("content", {}).get("allow_stdin"))


class _NotebookLine(io.TextIOBase):
    """One output of a notebook, which each write replaces."""

    encoding = "utf-8"
    _handle: Any = None

    def write(self, text: str) -> int:
        from IPython.display import display

        line = {"text/plain": text.strip()}
        if self._handle:
            self._handle.update(line, raw=True)
        elif text.strip():
            self._handle = display(line, raw=True, display_id=True)
        return len(text)
