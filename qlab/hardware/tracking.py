"""Bring a ledger into line with what the service holds."""

import time
from collections import defaultdict
from typing import TYPE_CHECKING, Any, TypeAlias

from qlab._base.progress import progress
from qlab.hardware.ledger import SETTLED, WAITING, Job, Ledger
from qlab.hardware.runplan import Plan

if TYPE_CHECKING:
    from qlab.hardware.device import DeviceJobs
    from qlab.hardware.simulated import SimulatedJobs

Jobs: TypeAlias = "DeviceJobs | SimulatedJobs"

LISTING_DELAY_SECONDS = 20  # allowed for an accepted job to show in a search by tag
REQUEST_SECONDS = 900  # the client's time-out for a submission
HEADWAY = {"DONE": 3, "RUNNING": 2, "QUEUED": 1}

_services: dict[str, Any] = {}  # by run, so that `collect(folder)` asks the service that `submit` was given


def remember(plan: Plan, service: Any) -> None:
    if service is not None:
        _services[plan.run_id] = service


def jobs_of(plan: Plan, service: Any = None) -> Jobs:
    if not plan.on_device:
        from qlab.hardware.simulated import SimulatedJobs

        return SimulatedJobs(plan)
    from qlab.hardware.device import DeviceJobs

    return DeviceJobs(plan, service or _services.get(plan.run_id))


def pause(seconds: float, reason: str) -> None:
    end = time.time() + seconds
    with progress(None, reason, total=round(seconds)) as bar:
        while (left := end - time.time()) > 0:
            time.sleep(min(left, 1))
            bar.update(min(1, bar.total - bar.n))


def adopt(ledger: Ledger, remote: Jobs) -> None:
    """Record every job that carries the run's tag, whether or not its submission was seen to succeed."""
    found = defaultdict(list)
    for chunk, attempt, id in remote.find():
        found[chunk, attempt].append(id)
    for (chunk, attempt), ids in found.items():
        job = ledger.attempt(chunk, attempt)
        if job.id is None:
            job.id = ids[0]
            if job.state == "CANCELLED":  # it was called off before IBM listed it
                remote.cancel(job)
            if job.state != "COLLECTED":
                job.state = "QUEUED"
        for id in ids:
            if id != job.id and id not in job.duplicates:
                _drop_duplicate(job, Job(chunk, attempt, id=id), ledger.plan, remote)
    ledger.save()


def _drop_duplicate(job: Job, twin: Job, plan: Plan, remote: Jobs) -> None:
    """Keep whichever is further on. Twins need two copies of a folder, or a very late listing."""
    remote.refresh(twin)
    if job.state != "COLLECTED":
        remote.refresh(job)
        if HEADWAY.get(twin.state, 0) > HEADWAY.get(job.state, 0):
            job.id, twin.id, job.state, twin.state = twin.id, job.id, twin.state, job.state
    if twin.state in WAITING:
        remote.cancel(twin)
    job.duplicates[str(twin.id)] = plan.seconds(job.chunk) if twin.state in ("RUNNING", "DONE") else 0


def settle_doubts(ledger: Ledger, remote: Jobs) -> None:
    """Decide whether each interrupted submission arrived."""
    adopt(ledger, remote)
    ages = [time.time() - (job.sent_at or 0) for job in ledger.having("SENDING")]
    if ledger.plan.on_device and ages and min(ages) < REQUEST_SECONDS + LISTING_DELAY_SECONDS:
        pause(LISTING_DELAY_SECONDS, "Checking whether an interrupted submission arrived")
        adopt(ledger, remote)
    for job in ledger.having("SENDING"):
        job.state = "PLANNED"
    ledger.save()


def refresh_states(ledger: Ledger, remote: Jobs) -> None:
    for job in progress(ledger.attempts, "Reading job states"):
        awaits_bill = job.state != "COLLECTED" and job.billed_seconds is None
        if job.id is not None and (job.state not in SETTLED or awaits_bill):
            remote.refresh(job)
    ledger.save()


def store_counts(ledger: Ledger, remote: Jobs) -> None:
    for job in progress(ledger.having("DONE"), "Collecting"):
        if (counts := remote.counts(job)) is None:
            job.state, job.note = "MISSING", "The job finished, but IBM returned no complete result."
        else:
            counts.save(ledger.counts_path(job.chunk))
            job.state = "COLLECTED"
        ledger.save()


def close_session(ledger: Ledger, remote: Jobs) -> None:
    """An open session is billed while it idles, so one that a killed process left is closed at once."""
    if ledger.session is not None:
        remote.close_session(ledger.session)
        ledger.session = None
        ledger.save()
