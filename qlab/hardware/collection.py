"""Bring a ledger into line with what the service holds, and build the matrices. Nothing here is billed."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import Timeout

from qlab._base.advice import spell
from qlab._base.progress import progress
from qlab.hardware.ledger import SETTLED, UNSENT, WAITING, Ledger, QpuJob, ServiceError, Status, locked
from qlab.hardware.methods import Counts, Estimate, OnlyNoise
from qlab.hardware.planning import Plan
from qlab.hardware.request import as_kernel

LOCK_PATIENCE_SECONDS = 3
POLL_SECONDS = 15
LISTING_DELAY_SECONDS = 20  # allowed for an accepted job to show in a search by tag
REQUEST_SECONDS = 900  # the client's time-out for a submission
STAGES = {"DONE": 3, "RUNNING": 2, "QUEUED": 1}

services: dict[str, Any] = {}  # by run, so that `collect(folder)` asks the service that `submit` was given


class IncompleteRun(RuntimeError, AttributeError):
    """A matrix was asked for before all its jobs were in."""


class Result(Status):
    """The matrices of a complete run. Until `complete`, asking for one raises `IncompleteRun`."""

    def __init__(self, ledger: Ledger, mitigate: bool) -> None:
        super().__init__(ledger)
        self._mitigate = mitigate
        self._estimated = estimate_run(self.plan, ledger.load_counts, mitigate) if self.complete else None

    @property
    def _estimate(self) -> Estimate:
        if self._estimated is None:
            raise IncompleteRun(f"The matrices are not complete yet. {self!r}")
        return self._estimated

    def _matrix(self, test: bool, corrected: bool) -> np.ndarray:
        values = self._estimate.corrected if corrected and self._mitigate else self._estimate.raw
        if not test and self.plan.inputs.options.test_only:
            raise AttributeError("The run has no training matrix, because it was submitted with test_only.")
        return self.plan.method.matrix(values, test)

    @cached_property
    def train(self) -> np.ndarray:
        """Corrected, and positive semidefinite."""
        return self.plan.method.repaired(self.unrepaired_train) if self._mitigate else self.unrepaired_train

    @cached_property
    def test(self) -> np.ndarray:
        """Corrected; test rows × training rows."""
        return self._matrix(test=True, corrected=True)

    @cached_property
    def raw_train(self) -> np.ndarray:
        """As measured. Equal rows count as 1, as they do in Qiskit."""
        return self._matrix(test=False, corrected=False)

    @cached_property
    def raw_test(self) -> np.ndarray:
        return self._matrix(test=True, corrected=False)

    @cached_property
    def unrepaired_train(self) -> np.ndarray:
        """Corrected only. With pairs, its negative eigenvalues show how much noise is left."""
        return self._matrix(test=False, corrected=True)

    @property
    def diagonals(self) -> np.ndarray:
        """How much signal each tile kept (jobs × tiles). For a fidelity kernel it is 1 without noise."""
        return self._estimate.quality

    @property
    def states_of_train(self) -> np.ndarray:
        """Each training row's estimated state vector or, for a projected kernel, its Bloch vectors."""
        if not hasattr(self.plan.method, "states"):
            raise ValueError(f"The run in {self.folder} measured pairs, so it has no states.")
        return self.plan.method.states(self._estimate.corrected)

    def rmse(self, kernel: Any) -> dict[str, float]:
        """How far the raw and the corrected entries are from the exact simulator's, for the run's kernel."""
        inputs, with_train = self.plan.inputs, not self.plan.inputs.options.test_only
        self.plan.require_for(kernel, inputs.train, inputs.test)
        rows = np.vstack([inputs.train, inputs.test]) if with_train else inputs.test
        exact = as_kernel(kernel, inputs.options.method).replace(shots=None)(rows, inputs.train)
        raw = np.vstack([self.raw_train, self.raw_test]) if with_train else self.raw_test
        corrected = np.vstack([self.train, self.test]) if with_train else self.test
        errors = {"raw": raw - exact, "corrected": corrected - exact}
        return {name: float(np.sqrt(np.mean(error**2))) for name, error in errors.items()}

    @property
    def matrices(self) -> dict[str, np.ndarray]:
        training = () if self.plan.inputs.options.test_only else ("train", "raw_train", "unrepaired_train")
        return {name: getattr(self, name) for name in (*training, "test", "raw_test", "diagonals")}


def estimate_run(plan: Plan, load: Callable[[int], tuple[Plan, Counts]], mitigate: bool) -> Estimate:
    """All jobs' estimates, with a row of `quality` a job. `load` gives a chunk's plan and counts."""
    raw, corrected, quality = [], [], np.full((plan.jobs, len(plan.layout)), np.nan)
    for chunk in progress(range(plan.jobs), "Reading counts"):
        sent, counts = load(chunk)
        found = plan.method.estimate(counts, sent.chunks[chunk], np.array(sent.readout))
        if mitigate and (lost := found.quality <= found.noise_floor).any():
            tile = int(lost.argmax())
            raise OnlyNoise(
                f"{plan.backend} returned only noise on qubits {sent.layout[tile]}: {plan.method.quality} is "
                f"{found.quality[tile]:.3f}, and random bits give up to {found.noise_floor[tile]:.3f}. "
                "Use other qubits, a shallower circuit, more shots or another backend. To see what was "
                f"measured, pass {spell(mitigate=False)}."
            )
        raw.append(found.raw)
        corrected.append(found.corrected)
        quality[chunk, : len(found.quality)] = found.quality
    nothing = np.empty(0)  # equal rows alone need no job
    return Estimate(
        np.concatenate(raw or [nothing]), np.concatenate(corrected or [nothing]), quality, nothing
    )


def status(folder: str | Path, *, service: Any = None) -> Status:
    """The state of each job now."""
    return Status(_updated(folder, service, fetch=False))


def collect(folder: str | Path, *, wait: float = 0, mitigate: bool = True, service: Any = None) -> Result:
    """Store the counts of finished jobs, and build the matrices once all are in. It never submits.

    It returns at once, or after at most `wait` seconds; `.complete` tells which. With all counts stored,
    it needs no network and no account. `mitigate=False` leaves the matrices as they were measured.
    """
    deadline = time.time() + wait
    ledger = _updated(folder, service, fetch=True)
    while ledger.having(*WAITING) and (left := deadline - time.time()) > 0:
        pause(min(left, POLL_SECONDS), f"Waiting for {len(ledger.having(*WAITING))} jobs")
        ledger = _updated(folder, service, fetch=True)
    return Result(ledger, mitigate)


def cancel(folder: str | Path, *, service: Any = None) -> Status:
    """Stop the jobs that are waiting or running, and hold back those not sent. Finished ones are kept."""
    with locked(Ledger(folder).folder):
        ledger = Ledger(folder)
        if not _settled(ledger):
            tracker = Tracker(ledger, service)
            tracker.close_session()
            tracker.cancel_waiting()  # first those on record, so that they do not start during a search
            tracker.resolve_unconfirmed()
            for job in ledger.having(*UNSENT):
                job.state = "CANCELLED"
            tracker.cancel_waiting()
        return Status(ledger)


def _settled(ledger: Ledger) -> bool:
    return len(ledger.having(*SETTLED)) == ledger.plan.jobs and ledger.session is None


def _updated(folder: str | Path, service: Any, fetch: bool) -> Ledger:
    ledger = Ledger(folder)
    if _settled(ledger):
        return ledger
    try:
        # A submission can hold the lock for many minutes. Its ledger is then the latest word.
        with locked(ledger.folder, None if fetch and not ledger.plan.on_device else LOCK_PATIENCE_SECONDS):
            tracker = Tracker(Ledger(folder), service)
            tracker.close_session()
            tracker.adopt_tagged_jobs()
            tracker.refresh_states()
            if fetch:
                tracker.store_counts()
            return tracker.ledger
    except Timeout:
        return Ledger(folder)


def pause(seconds: float, reason: str) -> None:
    end = time.time() + seconds
    with progress(None, reason, total=round(seconds)) as bar:
        while (left := end - time.time()) > 0:
            time.sleep(min(left, 1))
            bar.update(min(1, bar.total - bar.n))


class Tracker:
    """A ledger, whose lock the caller holds, and the service that has its jobs."""

    def __init__(self, ledger: Ledger, service: Any = None) -> None:
        self.ledger = ledger
        if ledger.plan.on_device:
            from qlab.hardware.device import DeviceJobs

            self.remote: Any = DeviceJobs(ledger.plan, service or services.get(ledger.plan.run_id))
        else:
            from qlab.hardware.noise import SimulatedJobs

            self.remote = SimulatedJobs()

    def adopt_tagged_jobs(self) -> None:
        """Record every job that carries the run's tag, whether or not its submission was seen to succeed."""
        for found in self.remote.find():
            job = self.ledger.attempt(found.chunk, found.attempt)
            if job.id is None:
                job.id, job.revision = found.id, found.revision
                if job.state == "CANCELLED":  # it was called off before IBM listed it
                    with _noting_refusal(job):
                        self.remote.cancel(job)
                if job.state != "COLLECTED":
                    job.state = "QUEUED"
            elif found.id not in (job.id, *job.duplicates):
                with _noting_refusal(job):
                    self._drop_duplicate(job, found)
        self.ledger.save()

    def _drop_duplicate(self, job: QpuJob, duplicate: QpuJob) -> None:
        """Keep whichever is further on. A copied folder or a very late listing can send a job twice."""
        self.remote.refresh(duplicate)
        if job.state != "COLLECTED":
            self.remote.refresh(job)
            if STAGES.get(duplicate.state, 0) > STAGES.get(job.state, 0):
                job.id, duplicate.id, job.state, duplicate.state = (
                    duplicate.id,
                    job.id,
                    duplicate.state,
                    job.state,
                )
                job.revision = duplicate.revision
        if duplicate.state in WAITING:
            self.remote.cancel(duplicate)
        has_run = duplicate.state in ("RUNNING", "DONE")
        job.duplicates[str(duplicate.id)] = self.ledger.plan.seconds(job.chunk) if has_run else 0

    def resolve_unconfirmed(self) -> None:
        """Decide whether each interrupted submission arrived."""
        self.adopt_tagged_jobs()
        ages = [time.time() - (job.sent_at or 0) for job in self.ledger.having("SENDING")]
        if self.ledger.plan.on_device and ages and min(ages) < REQUEST_SECONDS + LISTING_DELAY_SECONDS:
            pause(LISTING_DELAY_SECONDS, "Checking whether an interrupted submission arrived")
            self.adopt_tagged_jobs()
        for job in self.ledger.having("SENDING"):
            job.state = "PLANNED"
        self.ledger.save()

    def refresh_states(self) -> None:
        for job in progress(self.ledger.attempts, "Reading job states"):
            awaits_bill = job.state != "COLLECTED" and job.billed_seconds is None and job.billed_units is None
            if job.id is not None and (job.state not in SETTLED or awaits_bill):
                with _noting_refusal(job):
                    self.remote.refresh(job)
        self.ledger.save()

    def store_counts(self) -> None:
        for job in progress(self.ledger.having("DONE"), "Collecting"):
            counts, job.note = None, "The job finished, but IBM returned no complete result."
            with _noting_refusal(job):
                counts = self.remote.counts(job, self.ledger.plan_at(job.revision))
            if counts is None:
                job.state = "MISSING"
            else:
                self.ledger.save_counts(job, counts)
                job.state, job.note = "COLLECTED", ""
            self.ledger.save()

    def cancel_waiting(self) -> None:
        for job in progress(self.ledger.having(*WAITING), "Cancelling"):
            with _noting_refusal(job):
                self.remote.cancel(job)
                self.remote.refresh(job)
        self.ledger.save()

    def close_session(self) -> None:
        """An open session is billed while it idles, so one that a killed process left is closed at once."""
        if self.ledger.session is not None:
            with _noting_refusal(self.ledger):
                self.remote.close_session(self.ledger.session)
            self.ledger.session = None
            self.ledger.save()


@contextmanager
def _noting_refusal(subject: QpuJob | Ledger) -> Iterator[None]:
    """A lasting refusal about one job or session is shown with the run's status, and stops nothing else."""
    try:
        yield
    except ServiceError as error:
        if not error.lasting:
            raise
        subject.note = str(error)
