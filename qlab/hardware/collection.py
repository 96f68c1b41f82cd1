"""Follow a run's jobs, fetch their counts, and build the matrices. Nothing here is billed."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from filelock import Timeout

from qlab._base.advice import spell
from qlab._base.progress import progress
from qlab.hardware.ledger import UNSENT, WAITING, Ledger, QpuJob, ServiceError, Status, locked
from qlab.hardware.methods import Counts, OnlyNoise, Pairs
from qlab.hardware.noise import simulate
from qlab.hardware.planning import Plan
from qlab.hardware.request import kernel_to_measure
from qlab.quantum.repair import denoise, nearest_psd

LOCK_PATIENCE_SECONDS = 3
POLL_SECONDS = 15
LISTING_DELAY_SECONDS = 20  # allowed for an accepted job to show in a search by tag
REQUEST_SECONDS = 900  # the client's time-out for a submission

services: dict[str, Any] = {}  # by run, so that `collect(folder)` asks the service that `submit` was given


class IncompleteRun(RuntimeError, AttributeError):
    """A matrix was asked for before all its jobs were in."""


class Matrices:
    """Kernel matrices from a run's counts. `load` gives the plan that a chunk ran on, and its counts."""

    def __init__(self, plan: Plan, load: Callable[[int], tuple[Plan, Counts]], mitigate: bool) -> None:
        self.plan, self._mitigate = plan, mitigate
        # How much signal each tile kept in each job. For a fidelity kernel it is 1 without noise.
        self.diagonals = np.full((plan.jobs, len(plan.layout)), np.nan)
        raw, corrected = [], []
        for index, chunk in enumerate(progress(plan.chunks, "Reading counts")):
            sent, counts = load(index)
            found = plan.method.estimate(counts, sent.chunks[index], sent)
            if mitigate and (lost := found.quality <= found.noise_floor).any():
                tile = int(lost.argmax())
                raise OnlyNoise(
                    f"{plan.backend} returned only noise on qubits {sent.layout[tile]}: "
                    f"{plan.method.quality} is {found.quality[tile]:.3f}, "
                    f"and random bits give up to {found.noise_floor[tile]:.3f}. "
                    "Use other qubits, a shallower circuit, more shots or another backend. To see what was "
                    f"measured, pass {spell(mitigate=False)}."
                )
            raw.append(found.raw[: chunk.stop - chunk.start])
            corrected.append(found.corrected[: chunk.stop - chunk.start])
            self.diagonals[index, : len(found.quality)] = found.quality
        self._raw = np.concatenate(raw or [np.empty(0)])  # equal rows alone need no job
        self._corrected = np.concatenate(corrected or [np.empty(0)])

    def _matrix(self, test: bool, corrected: bool) -> np.ndarray:
        if not test and self.plan.inputs.test_only:
            raise AttributeError("The run has no training matrix, because it was submitted with test_only.")
        return self.plan.method.matrix(self._corrected if corrected and self._mitigate else self._raw, test)

    @cached_property
    def train(self) -> np.ndarray:
        """Corrected, and positive semidefinite. Only pairs need a repair for that."""
        inputs = self.plan.inputs
        if not self._mitigate or inputs.method != "pairs":
            return self.unrepaired_train
        # Runs that equal rows calibrate, as all did before format 3, keep the matrices that they had.
        repair = denoise if len(inputs.calibration_values) else nearest_psd
        return repair(self.unrepaired_train)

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
        """As measured; test rows × training rows."""
        return self._matrix(test=True, corrected=False)

    @cached_property
    def unrepaired_train(self) -> np.ndarray:
        """Corrected only. With pairs, its negative eigenvalues show how much noise is left."""
        return self._matrix(test=False, corrected=True)

    @property
    def states_of_train(self) -> np.ndarray:
        """Each training row's estimated state vector or, for a projected kernel, its Bloch vectors."""
        if isinstance(self.plan.method, Pairs):
            raise ValueError("The run measured pairs, so it has no states.")
        return self.plan.method.states(self._corrected)

    def rmse(self, kernel: Any) -> dict[str, float]:
        """The root mean square errors of the "raw" and the "corrected" entries, against the exact ones.

        Parameters
        ----------
        kernel : kernel or its description
            The kernel that the run measured. Any other is refused.
        """
        inputs = self.plan.inputs
        kernel = kernel_to_measure(kernel, inputs.train, inputs.method)
        self.plan.require_for(kernel, inputs.train, inputs.test)
        parts = [(inputs.test, self._matrix(True, corrected=False), self._matrix(True, corrected=True))]
        if not inputs.test_only:
            parts.append((inputs.train, self.raw_train, self.train))
        rows, raw, corrected = map(np.vstack, zip(*parts, strict=True))
        exact = kernel.replace(shots=None)(rows, inputs.train)
        errors = {"raw": raw - exact, "corrected": corrected - exact}
        return {name: float(np.sqrt(np.mean(error**2))) for name, error in errors.items()}


class Result(Status, Matrices):
    """A run's status and its matrices, as `collect` gives them.

    Until it is `complete`, asking for a matrix raises `IncompleteRun`.

    Parameters
    ----------
    ledger : Ledger
        The contents of the run's folder.
    mitigate : bool
        Whether `train` and `test` are corrected.

    Attributes
    ----------
    diagonals : ndarray of shape (jobs, tiles)
        The signal that each tile kept in each job: what an entry of 1 reads by the calibration pairs, the
        share of a pure state, or the length of a typical Bloch vector.
    """

    def __init__(self, ledger: Ledger, mitigate: bool) -> None:
        Status.__init__(self, ledger)
        if self.complete:
            Matrices.__init__(self, ledger.plan, ledger.load_counts, mitigate)

    def __repr__(self) -> str:
        if self.complete and self.jobs and self._mitigate and self.plan.calibration:
            return f"{super().__repr__()}\nThe correction was calibrated on {self.plan.calibration}."
        return super().__repr__()

    def __getattr__(self, name: str) -> Any:
        if vars(self).get("complete", True):
            return object.__getattribute__(self, name)  # the usual error
        raise IncompleteRun(f"The matrices are not complete yet. {self!r}")


def status(folder: str | Path, *, service: Any = None) -> Status:
    """Read the state of each job. It fetches no counts.

    Parameters
    ----------
    folder : path
        The run's folder.
    service : QiskitRuntimeService, optional
        Another account than the saved default.
    """
    return Status(_updated(folder, service, fetch=False))


def collect(folder: str | Path, *, wait: float = 0, mitigate: bool = True, service: Any = None) -> Result:
    """Store the counts of finished jobs, and build the matrices once all are in. It never submits.

    With all counts stored, it needs no network and no account.

    Parameters
    ----------
    folder : path
        The run's folder.
    wait : float
        The most seconds to wait for jobs that have not finished. The result's `complete` tells if all did.
    mitigate : bool
        Whether to correct the matrices, or to leave them as they were measured.
    service : QiskitRuntimeService, optional
        Another account than the saved default.
    """
    deadline = time.time() + wait
    ledger = _updated(folder, service, fetch=True)
    while ledger.having(*WAITING) and (left := deadline - time.time()) > 0:
        pause(min(left, POLL_SECONDS), f"Waiting for {len(ledger.having(*WAITING))} jobs")
        ledger = _updated(folder, service, fetch=True)
    return Result(ledger, mitigate)


def cancel(folder: str | Path, *, service: Any = None) -> Status:
    """Stop the jobs that are waiting or running, and hold back those not sent. Finished ones are kept.

    Parameters
    ----------
    folder : path
        The run's folder.
    service : QiskitRuntimeService, optional
        Another account than the saved default.
    """
    with locked(Ledger(folder).folder):
        ledger = Ledger(folder)
        if not ledger.finished:
            tracker = Tracker(ledger, service)
            tracker.close_session()
            tracker.cancel(ledger.attempts)  # first those on record, so that none starts during a search
            tracker.resolve_unconfirmed()
            for job in ledger.having(*UNSENT):
                job.state = "CANCELLED"
            tracker.cancel(ledger.attempts)
        return Status(ledger)


def _updated(folder: str | Path, service: Any, fetch: bool) -> Ledger:
    ledger = Ledger(folder)
    if ledger.finished:
        return ledger
    # A submission to a device can hold the lock for many minutes. The ledger is then returned as it stands.
    simulating = fetch and not ledger.plan.on_device
    try:
        with locked(ledger.folder, None if simulating else LOCK_PATIENCE_SECONDS):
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
    for second in progress(range(ceil(seconds)), reason):
        time.sleep(min(seconds - second, 1))


class SimulatedJobs:
    """`DeviceJobs` for a noise model. Its jobs wait in the ledger, and are simulated when collected."""

    def find(self) -> list[QpuJob]:
        return []

    def refresh(self, job: QpuJob) -> None:
        if job.state in WAITING:
            job.state = "DONE"

    def cancel(self, job: QpuJob) -> None:
        job.state = "CANCELLED"

    def counts(self, job: QpuJob, plan: Plan) -> Counts:
        return simulate(plan, job.chunk)


class Tracker:
    """Updates a ledger from the service that has its jobs. The caller holds the ledger's lock."""

    def __init__(self, ledger: Ledger, service: Any = None) -> None:
        self.ledger = ledger
        self.remote: Any = SimulatedJobs()
        if ledger.plan.on_device:
            from qlab.hardware.device import DeviceJobs  # IBM's client is slow to load

            self.remote = DeviceJobs(ledger.plan, service or services.get(ledger.plan.run_id))

    def adopt_tagged_jobs(self) -> None:
        """Record every job that carries the run's tag, whether or not its submission was seen to succeed."""
        attempts = self.ledger.attempts
        known = {job.id for job in attempts}
        without_id = {(job.chunk, job.attempt): job for job in attempts if job.id is None}
        for found in (job for job in self.remote.find() if job.id not in known):
            if (job := without_id.pop((found.chunk, found.attempt), None)) is None:
                attempts.append(found)
                continue
            job.id, job.revision = found.id, found.revision
            if job.state == "CANCELLED":  # it was called off before IBM listed it
                with _noting_refusal(job):
                    self.remote.cancel(job)
            if job.state != "COLLECTED":
                job.state = "QUEUED"
        self.ledger.save()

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
            billed = job.billed_seconds is not None or job.billed_units is not None
            final = job.state == "COLLECTED" or (job.state in ("ERROR", "CANCELLED") and billed)
            if job.id is not None and not final:
                with _noting_refusal(job):
                    self.remote.refresh(job)
        kept = {job.id for job in self.ledger.jobs}
        self.cancel([job for job in self.ledger.attempts if job.id not in kept])  # duplicates

    def store_counts(self) -> None:
        while finished := self.ledger.having("DONE"):  # if a result is lost, a duplicate's may take its place
            for job in progress(finished, "Collecting"):
                counts = None
                job.note = "The job finished, but IBM returned no complete result."
                with _noting_refusal(job):
                    counts = self.remote.counts(job, self.ledger.plan_at(job.revision))
                if counts is None:
                    job.state = "MISSING"
                else:
                    self.ledger.save_counts(job, counts)
                    job.state, job.note = "COLLECTED", ""
                self.ledger.save()

    def cancel(self, jobs: list[QpuJob]) -> None:
        for job in progress([job for job in jobs if job.state in WAITING], "Cancelling"):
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
