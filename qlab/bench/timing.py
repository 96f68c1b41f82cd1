"""Time qlab against peers on the same input, after checking that they agree."""

import threading
import time
import tracemalloc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

PATIENCE_SECONDS = 1.0


@dataclass(frozen=True)
class Extrapolated:
    """A peer too slow for the whole job: `run` does a part, and its time is multiplied by `factor`."""

    run: Callable[[], Any]
    factor: float


@dataclass(frozen=True)
class Yardstick:
    """No rival, but a measure to hold our time against: a part of the job, or another job of ours."""

    run: Callable[[], Any]


def best_time(run: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """Time a call after a warm-up, and keep the least of its times.

    Parameters
    ----------
    run : callable
        The call, without arguments.
    repeats : int
        How often to time it. A call that takes over a second is repeated once.

    Returns
    -------
    seconds : float
        The least time.
    answer : object
        What the call returned.
    """
    times: list[float] = []
    answer = None
    while len(times) < 2 or (len(times) <= repeats and min(times) < PATIENCE_SECONDS):
        answer = None  # free the last answer, so that each repeat allocates alike
        start = time.perf_counter()
        answer = run()
        times.append(time.perf_counter() - start)
    return min(times), answer


def peak_megabytes(run: Callable[[], Any]) -> float:
    """The most that resident memory rose during `run`, worker processes included."""
    process = psutil.Process()

    def resident() -> int:
        total = 0
        for member in (process, *process.children(recursive=True)):
            try:
                total += member.memory_info().rss
            except psutil.NoSuchProcess:
                continue
        return total

    readings = [resident()]
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(0.005):
            readings.append(resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        answer = run()
        readings.append(resident())
        del answer
    finally:
        finished.set()
        watcher.join()
    return (max(readings) - readings[0]) / 1e6


def allocated_bytes(run: Callable[[], Any]) -> int:
    """The peak of traced allocations, which see the small and reused blocks that resident memory hides."""
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def within_shot_noise(ours: np.ndarray, theirs: np.ndarray, shots: int, slack: float) -> bool:
    """Whether the squared gaps average under `slack` times those of two independent binomial samples."""
    mean = (ours + theirs) / 2
    return bool(np.mean((ours - theirs) ** 2) < slack * np.mean(2 * mean * (1 - mean) / shots))


def time_peers(
    task: str,
    case: str,
    ours: Callable[[], Any],
    peers: Mapping[str, Callable[[], Any] | Extrapolated | Yardstick | None],
    agree: Callable[[Any, Any], bool],
    repeats: int = 3,
) -> list[dict[str, Any]]:
    """One row a peer, with `ratio` = its time over ours. A peer given as None is shown as absent.

    `agree(our_answer, their_answer)` must hold; an extrapolated peer's answer covers only its part.
    """
    our_seconds, our_answer = best_time(ours, repeats)
    rows = []
    for name, peer in peers.items():
        seconds, note = float("nan"), "absent"
        if peer is not None:
            factor = peer.factor if isinstance(peer, Extrapolated) else 1.0
            seconds, their_answer = best_time(peer if callable(peer) else peer.run, repeats)
            if not agree(our_answer, their_answer):
                raise AssertionError(f"{name} and qlab disagree on {task}, {case}.")
            seconds, note = seconds * factor, "measured" if factor == 1 else "extrapolated"
            note = "yardstick" if isinstance(peer, Yardstick) else note
            del their_answer
        rows.append(
            {
                "task": task,
                "case": case,
                "peer": name,
                "qlab_seconds": our_seconds,
                "peer_seconds": seconds,
                "ratio": seconds / our_seconds,
                "peer_time": note,
            }
        )
    return rows
