"""Look at a run, fetch what is done, or stop it."""

import time
from pathlib import Path
from typing import Any

from filelock import Timeout

from qlab._base.progress import progress
from qlab.hardware import tracking
from qlab.hardware.ledger import SETTLED, UNSENT, WAITING, Ledger, locked
from qlab.hardware.results import Result, Status

LOCK_PATIENCE_SECONDS = 3
POLL_SECONDS = 15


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
        tracking.pause(min(left, POLL_SECONDS), f"Waiting for {len(ledger.having(*WAITING))} jobs")
        ledger = _updated(folder, service, fetch=True)
    return Result(ledger, mitigate)


def cancel(folder: str | Path, *, service: Any = None) -> Status:
    """Stop the jobs that are waiting or running, and hold back those not sent. Finished ones are kept."""
    with locked(Ledger(folder).folder):
        ledger = Ledger(folder)
        if not _settled(ledger):
            remote = tracking.jobs_of(ledger.plan, service)
            tracking.close_session(ledger, remote)
            # First those on record, so that they do not start while a doubt is being settled.
            _cancel_waiting(ledger, remote)
            tracking.settle_doubts(ledger, remote)
            for job in ledger.having(*UNSENT):
                job.state = "CANCELLED"
            _cancel_waiting(ledger, remote)
        return Status(ledger)


def _cancel_waiting(ledger: Ledger, remote: tracking.Jobs) -> None:
    for job in progress(ledger.having(*WAITING), "Cancelling"):
        remote.cancel(job)
    tracking.refresh_states(ledger, remote)


def _settled(ledger: Ledger) -> bool:
    return len(ledger.having(*SETTLED)) == ledger.plan.jobs and ledger.session is None


def _updated(folder: str | Path, service: Any, fetch: bool) -> Ledger:
    ledger = Ledger(folder)
    if _settled(ledger):
        return ledger
    try:
        # A submission can hold the lock for many minutes. Its ledger is then the latest word.
        with locked(ledger.folder, None if fetch and not ledger.plan.on_device else LOCK_PATIENCE_SECONDS):
            ledger = Ledger(folder)
            remote = tracking.jobs_of(ledger.plan, service)
            tracking.close_session(ledger, remote)
            tracking.adopt(ledger, remote)
            tracking.refresh_states(ledger, remote)
            if fetch:
                tracking.store_counts(ledger, remote)
            return ledger
    except Timeout:
        return Ledger(folder)
