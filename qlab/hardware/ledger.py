"""A run's folder: the plan, the record of its jobs, and the counts that have come back.

plan.npz          written once, before anything is sent
plan-<name>.npz   the same chunks on other qubits, if the first ones failed
ledger.json       replaced atomically before and after each submission
counts/           one file a chunk
"""

import os
from collections import Counter
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from itertools import count, groupby, islice
from pathlib import Path

import numpy as np
import platformdirs
from filelock import FileLock, Timeout

from qlab._base.progress import progress
from qlab._base.storage import content_hash, read_arrays, read_json, write_arrays, write_json
from qlab.hardware.methods import Counts
from qlab.hardware.planning import Plan

PLAN_FILE, LEDGER_FILE = "plan.npz", "ledger.json"
KIND, VERSION = "qlab hardware ledger", 2

UNSENT = ("PLANNED", "SENDING")  # SENDING: the intent is recorded, and the answer is not
WAITING = ("QUEUED", "RUNNING")
FAILED = ("MISSING", "ERROR", "CANCELLED")  # MISSING: the service does not give the job or its result
# From the furthest on. Of two jobs for one attempt, the run keeps the one whose state comes first.
JOB_STATES = ("COLLECTED", "DONE", "RUNNING", "QUEUED", "SENDING", "PLANNED", *FAILED)
WORDS = {"SENDING": "unconfirmed", "PLANNED": "not sent", "ERROR": "failed"}


class BudgetError(ValueError):
    """The estimate does not fit the stated budget, or the quota that the account has left."""


class ServiceError(RuntimeError):
    """IBM's service could not be reached, or refused.

    Parameters
    ----------
    message : str
        What went wrong, without the account's token.
    http_status : int or None
        The status of the answer, or None if there was none.
    retry_after : int
        The seconds for which IBM asks to be left alone.
    """

    def __init__(self, message: str, http_status: int | None = None, retry_after: int = 0) -> None:
        super().__init__(message)
        self.http_status, self.retry_after = http_status, retry_after

    @property
    def lasting(self) -> bool:
        """Whether IBM refused the request itself, so that asking again would not help."""
        return self.http_status in range(400, 500) and self.http_status not in (408, 429)


@dataclass
class QpuJob:
    """One job for one chunk. An attempt can have two, if a folder was copied or IBM listed one late."""

    chunk: int
    attempt: int = 0
    state: str = "PLANNED"
    id: str | None = None
    sent_at: float | None = None
    limit_seconds: int | None = None  # IBM stops the job there
    billed_seconds: float | None = None
    billed_units: float | None = None  # IBM's resource units
    note: str = ""
    revision: str = ""  # of the plan that it was sent on


class Ledger:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        if not (self.folder / PLAN_FILE).is_file():
            raise FileNotFoundError(f"{folder} holds no hardware run ({PLAN_FILE}). Submit one first.")
        self.plan = Plan.load(self.folder / PLAN_FILE)
        self._revisions = {"": self.plan}
        self.revision = ""  # of the plan for the jobs still to be sent
        self.session: str | None = None  # a batch or session that is still open
        self.note = ""
        self.attempts = [QpuJob(chunk) for chunk in range(self.plan.jobs)]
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
            duplicates = [  # version 1 kept only their ids and costs, inside the job that it preferred
                QpuJob(job["chunk"], job["attempt"], "CANCELLED", id, limit_seconds=cost, billed_seconds=cost)
                for job in stored["jobs"]
                for id, cost in job.pop("duplicates", {}).items()
            ]
            self.attempts = [QpuJob(**job) for job in stored["jobs"]] + duplicates
            self.session = stored["session"]
            self.revision, self.note = stored.get("revision", ""), stored.get("note", "")  # new in version 2
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = error if isinstance(error, ValueError) else f"{path} is damaged."
            raise ValueError(f"{cause} (Once it is deleted, jobs are found again by their tags.)") from error

    def save(self) -> None:
        stored = {name: getattr(self, name) for name in ("session", "revision", "note")}
        stored |= {"run_id": self.plan.run_id, "jobs": list(map(asdict, self.attempts))}
        write_json(self.folder / LEDGER_FILE, KIND, VERSION, stored)

    @property
    def jobs(self) -> list[QpuJob]:
        """The latest attempt at each chunk. If that was sent twice, the job that is further on."""
        ranked = sorted(self.attempts, key=lambda job: (job.chunk, -job.attempt, JOB_STATES.index(job.state)))
        return [next(jobs) for _, jobs in groupby(ranked, lambda job: job.chunk)]

    @property
    def finished(self) -> bool:
        """Whether there is nothing to ask IBM. A cancelled run may still have a job that is listed late."""
        return len(self.having("COLLECTED")) == self.plan.jobs and self.session is None

    def having(self, *states: str) -> list[QpuJob]:
        return [job for job in self.jobs if job.state in states]

    def plan_at(self, revision: str) -> Plan:
        if revision not in self._revisions:
            if not (path := self.folder / f"plan-{revision}.npz").is_file():
                raise FileNotFoundError(
                    f"Some jobs were placed anew, by {path}, which is missing. "
                    "Restore it from the folder that sent them."
                )
            self._revisions[revision] = Plan.load(path)
        return self._revisions[revision]

    def switch_to(self, plan: Plan) -> None:
        """Send the remaining jobs on this revision."""
        if plan.revision != self.revision:
            plan.save(self.folder / f"plan-{plan.revision}.npz")
            self._revisions[plan.revision] = plan
            self.revision = plan.revision
            self.save()

    def spent_seconds(self, at_most: bool = False) -> float:
        """What has been billed. A job without a bill counts at its estimate or, `at_most`, at its limit."""
        # A session bills its wall time, which no job reports, so its jobs always count at their limits.
        in_session = self.plan.inputs.mode == "session"
        total = 0.0
        for job in (job for job in self.attempts if job.id is not None):
            seconds = None if in_session else job.billed_seconds
            if seconds is None and (at_most or in_session):
                seconds = job.limit_seconds
            total += self.plan_at(job.revision).seconds(job.chunk) if seconds is None else seconds
        return total

    def counts_path(self, chunk: int) -> Path:
        return self.folder / "counts" / f"{self.plan.run_id}-{chunk:04}.npz"

    def save_counts(self, job: QpuJob, counts: Counts) -> None:
        columns = {name: v.astype(np.min_scalar_type(v.max())) for name, v in counts._asdict().items()}
        write_arrays(self.counts_path(job.chunk), VERSION, revision=job.revision, **columns)

    def load_counts(self, chunk: int) -> tuple[Plan, Counts]:
        """The plan that a chunk ran on, and its counts."""
        remedy = "Delete it and collect again, which fetches it anew at no cost."
        stored = read_arrays(self.counts_path(chunk), VERSION, remedy)
        columns = (stored[name].astype(np.int64) for name in Counts._fields)
        return self.plan_at(str(stored.get("revision", ""))), Counts(*columns)


class Status:
    """A run's jobs, and what to do next.

    Parameters
    ----------
    ledger : Ledger
        The contents of the run's folder.

    Attributes
    ----------
    folder, plan
        The run's folder and its `Plan`.
    jobs : list
        The latest attempt at each chunk, with its `state`, `id` and `note`.
    states : Counter
        The number of jobs in each state.
    complete : bool
        Whether all counts are stored.
    qpu_seconds, resource_units : float
        The time billed or expected so far, and what IBM has billed in its own units.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.folder = ledger.folder
        self.plan = ledger.plan
        self.jobs = ledger.jobs
        self._note = ledger.note
        self.qpu_seconds = ledger.spent_seconds() if ledger.plan.on_device else 0.0
        self.resource_units = sum(job.billed_units or 0 for job in ledger.attempts)
        self.states = Counter(job.state for job in self.jobs)
        self.complete = self.states["COLLECTED"] == len(self.jobs)

    def __repr__(self) -> str:
        tally = [f"{self.states[s]} {WORDS.get(s, s.lower())}" for s in JOB_STATES if self.states[s]]
        lines = [f"Jobs on the {self.plan.origin}: {', '.join(tally) or 'none needed'}.", self._note]
        if self.plan.on_device:
            lines.append(f"QPU seconds billed or expected: {self.qpu_seconds:,.0f}.")
        if self.resource_units:
            lines.append(f"Resource units billed: {self.resource_units:.4g}.")
        if moved := sum(bool(job.revision) for job in self.jobs):
            lines.append(f"Placed anew, on other qubits than planned: {moved} of the jobs.")
        lines += [f"Chunk {job.chunk}: {job.note}" for job in self.jobs if job.note]
        for states, advice in (
            (UNSENT, "To send the rest, submit again or use `qlab hardware resume`."),
            (FAILED, "To send only the lost chunks again: `qlab hardware resume --retry-failed`."),
            (("DONE",), "Collect to store the finished jobs."),
            (WAITING, "Collect later; this process need not keep running."),
        ):
            if any(self.states[state] for state in states):
                lines.append(advice)
        return "\n".join(filter(None, lines))


def locked(folder: Path, patience: int | None = None) -> AbstractContextManager:
    """Lock a run against other processes. The system frees the lock if its holder is killed.

    Raises `Timeout` after `patience` seconds; by default it waits its turn.
    """
    lock = FileLock(folder / ".lock")
    for _ in progress(islice(count(), patience), "Waiting for another process that is using this run"):
        with suppress(Timeout):
            return lock.acquire(timeout=1)
    raise Timeout(lock.lock_file)


def saved_plan(folder: str | Path) -> Plan | None:
    """The plan of a stored run, or None if there is none. It uses no network.

    Parameters
    ----------
    folder : path
        The run's folder.
    """
    folder = Path(folder).expanduser()
    if (folder / PLAN_FILE).exists():
        return Plan.load(folder / PLAN_FILE)
    if (folder / LEDGER_FILE).exists():
        raise ValueError(
            f"{folder} has a {LEDGER_FILE} but no {PLAN_FILE}, so its jobs may have been paid for already. "
            f"Restore {PLAN_FILE}, or use a new folder."
        )
    return None


def lasting_folder(*settings: object) -> Path:
    """The same folder for the same settings, from any directory and on any day.

    It is under `QLAB_LEDGERS` or the user's data folder, and never in a cache: paid counts live here.

    Parameters
    ----------
    *settings
        Numbers, text, lists, dictionaries and arrays that tell this run from others.
    """
    home = os.environ.get("QLAB_LEDGERS") or platformdirs.user_data_path("qlab") / "ledgers"
    return Path(home) / content_hash(*settings)[:12]
