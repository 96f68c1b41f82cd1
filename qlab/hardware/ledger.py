"""A run's folder: the plan, the record of its jobs, and the counts that have come back.

plan.npz      written once, before anything is sent
ledger.json   replaced atomically before and after each submission
counts/       one file a chunk
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from qlab._base.progress import progress
from qlab._base.storage import content_hash, read_json, write_json
from qlab.hardware.runplan import Plan

PLAN_FILE, LEDGER_FILE = "plan.npz", "ledger.json"
KIND, VERSION = "qlab hardware ledger", 1

UNSENT = ("PLANNED", "SENDING")  # SENDING: the intent is recorded, and the answer is not
WAITING = ("QUEUED", "RUNNING")
FAILED = ("ERROR", "CANCELLED", "MISSING")  # MISSING: the service no longer has the job or its result
SETTLED = ("COLLECTED", "ERROR", "CANCELLED")


@dataclass
class Job:
    """One attempt at one chunk of the pairs."""

    chunk: int
    attempt: int = 0
    state: str = "PLANNED"
    id: str | None = None
    sent_at: float | None = None
    limit_seconds: int | None = None  # IBM stops the job there
    billed_seconds: float | None = None
    note: str = ""
    duplicates: dict[str, int] = field(default_factory=dict)  # other jobs with its tag, and their cost


class Ledger:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        if not (self.folder / PLAN_FILE).is_file():
            raise FileNotFoundError(
                f"{folder} holds no hardware run: it has no {PLAN_FILE}. Submit one first."
            )
        self.plan = Plan.load(self.folder / PLAN_FILE)
        self.session: str | None = None  # a batch or session that is still open
        self.attempts = [Job(chunk) for chunk in range(self.plan.jobs)]
        if (path := self.folder / LEDGER_FILE).exists():
            self._read(path)
        for job in self.jobs:
            if self.counts_path(job.chunk).exists():
                job.state = "COLLECTED"
            elif job.state == "COLLECTED":
                job.state = "DONE" if job.id else "PLANNED"

    def _read(self, path: Path) -> None:
        try:
            stored = read_json(path, KIND, VERSION)
            if stored["run_id"] != self.plan.run_id:
                raise ValueError(f"{path} belongs to another run.")
            self.session, self.attempts = stored["session"], [Job(**job) for job in stored["jobs"]]
        except (KeyError, TypeError, ValueError) as error:
            cause = error if isinstance(error, ValueError) else f"{path} is damaged."
            raise ValueError(
                f"{cause} (If it is deleted, the jobs are found again by their tags.)"
            ) from error

    @property
    def jobs(self) -> list[Job]:
        """The latest attempt at each chunk."""
        latest = {job.chunk: job for job in sorted(self.attempts, key=lambda job: (job.chunk, job.attempt))}
        return list(latest.values())

    def having(self, *states: str) -> list[Job]:
        return [job for job in self.jobs if job.state in states]

    def attempt(self, chunk: int, attempt: int) -> Job:
        """That attempt, added if it is new."""
        for job in self.attempts:
            if (job.chunk, job.attempt) == (chunk, attempt):
                return job
        self.attempts.append(Job(chunk, attempt))
        return self.attempts[-1]

    @property
    def committed_seconds(self) -> float:
        """What has been billed, plus the estimate of each job sent whose bill is not in."""
        total = 0.0
        for job in self.attempts:
            if job.id is not None:
                # A session bills its wall time, which no job reports, so it counts at its limit.
                known = (
                    job.limit_seconds if self.plan.inputs.options.mode == "session" else job.billed_seconds
                )
                total += (self.plan.seconds(job.chunk) if known is None else known) + sum(
                    job.duplicates.values()
                )
        return total

    def counts_path(self, chunk: int) -> Path:
        return self.folder / "counts" / f"{self.plan.run_id}-{chunk:04}.npz"

    def save(self) -> None:
        jobs = [asdict(job) for job in self.attempts]
        content = {"run_id": self.plan.run_id, "session": self.session, "jobs": jobs}
        write_json(self.folder / LEDGER_FILE, KIND, VERSION, content)


@contextmanager
def locked(folder: Path, patience: int | None = None) -> Iterator[None]:
    """Be the one process that changes this run. The system frees the lock if its holder is killed.

    Raises `Timeout` after `patience` seconds; by default it waits its turn.
    """
    lock = FileLock(folder / ".lock")
    with progress(None, "Waiting for another process that is using this run") as bar:
        for second in count(1):
            try:
                lock.acquire(timeout=1)
                break
            except Timeout:
                if second == patience:
                    raise
                bar.update()
    try:
        yield
    finally:
        lock.release()


def saved_plan(folder: str | Path) -> Plan | None:
    """The plan of the run in `folder`, if there is one. It uses no network."""
    path = Path(folder).expanduser() / PLAN_FILE
    return Plan.load(path) if path.exists() else None


def lasting_folder(*settings: object) -> Path:
    """The same folder for the same settings, from any directory and on any day.

    It is under `QLAB_LEDGERS` or the user's data folder, and never in a cache: paid counts live here.
    """
    home = os.environ.get("QLAB_LEDGERS") or platformdirs.user_data_path("qlab") / "ledgers"
    return Path(home) / content_hash(*settings)[:12]
