"""Send a run's jobs, each exactly once and within a budget, without waiting for them."""

import time
from math import isfinite
from numbers import Real
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from qlab._base.progress import progress
from qlab.hardware import tracking
from qlab.hardware.errors import BudgetError, ServiceError
from qlab.hardware.inputs import Inputs, check_inputs, check_options
from qlab.hardware.ledger import FAILED, LEDGER_FILE, PLAN_FILE, UNSENT, Job, Ledger, locked
from qlab.hardware.results import Status
from qlab.hardware.runplan import MAX_JOB_SECONDS, Plan

JOBS_PER_MINUTE = 5
MINUTE = 61
PAUSES_AFTER_429 = (5, 20, 40)  # they outlast a minute in which another program used up the rate


def submit(
    circuit: Any,
    X_train: ArrayLike,
    X_test: ArrayLike | None = None,
    *,
    folder: str | Path,
    backend: Any = "fake_torino",
    shots: int = 1000,
    budget_seconds: float | None = None,
    service: Any = None,
    **options: Any,
) -> Status:
    """Send the jobs for the training and test matrices, and record them in `folder`.

    A device needs `budget_seconds`, the most QPU time that the whole run may take. Called again with
    the same inputs, it sends only what was never sent. `options` are those of `Options`.
    """
    _check_budget(budget_seconds)
    inputs = check_inputs(circuit, X_train, X_test, backend, check_options(shots=shots, **options))
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        if not (folder / PLAN_FILE).exists():
            backend = _begin(folder, circuit, inputs, backend, service, budget_seconds)
        ledger = Ledger(folder)
        _require_same(ledger, inputs)
        tracking.remember(ledger.plan, getattr(backend, "service", service))
        if ledger.having(*UNSENT) or ledger.session:
            _send_unsent(ledger, tracking.jobs_of(ledger.plan), budget_seconds)
        return Status(ledger)


def resume(
    folder: str | Path,
    *,
    retry_failed: bool = False,
    budget_seconds: float | None = None,
    service: Any = None,
) -> Status:
    """Send what an interrupted `submit` did not, and with `retry_failed` the failed or cancelled chunks.

    `budget_seconds` is for the whole run, so it includes what earlier jobs took.
    """
    _check_budget(budget_seconds)
    with locked(Ledger(folder).folder):
        ledger = Ledger(folder)
        if len(ledger.having("COLLECTED")) < ledger.plan.jobs:
            _send_unsent(ledger, tracking.jobs_of(ledger.plan, service), budget_seconds, retry_failed)
        return Status(ledger)


def _begin(
    folder: Path, circuit: Any, inputs: Inputs, backend: Any, service: Any, budget: float | None
) -> Any:
    """Write the plan, unless it is refused: the folder then stays free for a smaller one."""
    from qlab.hardware.backends import get_backend
    from qlab.hardware.noise import require_simulable
    from qlab.hardware.planning import make_plan

    if (folder / LEDGER_FILE).exists():
        raise ValueError(
            f"{folder} has a {LEDGER_FILE} but no {PLAN_FILE}, so its jobs may have been paid for already. "
            f"Restore {PLAN_FILE}, or use a new folder."
        )
    backend = get_backend(backend, circuit.num_qubits, service)
    plan = make_plan(circuit, inputs, backend)
    if plan.on_device:
        _allowance(plan, plan.qpu_seconds, 0, budget)
    else:
        require_simulable(max(map(len, plan.layout)))
    plan.save(folder / PLAN_FILE)
    return backend


def _require_same(ledger: Ledger, inputs: Inputs) -> None:
    plan = ledger.plan
    differences = plan.inputs.differences(inputs)
    if inputs.backend not in (plan.inputs.backend, plan.backend):
        differences.insert(0, f"backend ({plan.backend} there, {inputs.backend} here)")
    if differences:
        raise ValueError(
            f"{ledger.folder} holds a run with other inputs. They differ in: {'; '.join(differences)}. "
            "Nothing was sent or changed. Use a new folder."
        )


def _check_budget(budget: Any) -> None:
    if budget is not None and (
        isinstance(budget, bool) or not isinstance(budget, Real) or not isfinite(budget) or budget < 0
    ):
        raise BudgetError(f"budget_seconds must be a finite number of QPU seconds; got {budget!r}.")


def _allowance(plan: Plan, needed: int, committed: float, budget: float | None) -> float:
    """What the jobs still to be sent may take between them."""
    if not plan.on_device:
        return needed
    earlier = f", on top of {committed:,.0f} for jobs already sent" if committed else ""
    price = f"about {needed:,} QPU seconds on {plan.backend}{earlier}"
    if budget is None:
        raise BudgetError(
            f"This would spend {price}. Nothing was sent. To allow it, state budget_seconds "
            "(--budget-seconds): the most that the whole run may take."
        )
    if needed + committed > budget:
        raise BudgetError(
            f"This would spend {price}, which is over the budget of {budget:g}. Nothing was sent. "
            "Raise the budget, or use more tiles, fewer shots or fewer rows."
        )
    return budget - committed


def _send_unsent(ledger: Ledger, remote: tracking.Jobs, budget: float | None, retry: bool = False) -> None:
    plan = ledger.plan
    tracking.close_session(ledger, remote)
    tracking.settle_doubts(ledger, remote)
    tracking.refresh_states(ledger, remote)
    if retry and plan.on_device:
        tracking.store_counts(ledger, remote)  # a result that was missing may be there now
    failed = ledger.having(*FAILED) if retry else []
    needed = sum(plan.seconds(job.chunk) for job in ledger.having("PLANNED") + failed)
    if not needed:
        return
    allowance = _allowance(plan, needed, ledger.committed_seconds, budget)
    remote.require_quota(needed + sum(plan.seconds(job.chunk) for job in ledger.having("QUEUED")))
    for job in failed:
        ledger.attempt(job.chunk, job.attempt + 1)
    ledger.session = remote.open_session(int(allowance))
    ledger.save()
    try:
        for job in progress(ledger.having("PLANNED"), "Submitting"):
            # The limits add up to the allowance, so IBM itself holds the run to its budget.
            job.limit_seconds = min(int(plan.seconds(job.chunk) * allowance // needed), MAX_JOB_SECONDS)
            _send_patiently(ledger, remote, job)
    finally:
        tracking.close_session(ledger, remote)


def _send_patiently(ledger: Ledger, remote: tracking.Jobs, job: Job) -> None:
    recent = sorted(other.sent_at for other in ledger.attempts if other.sent_at)[-JOBS_PER_MINUTE:]
    if ledger.plan.on_device and len(recent) == JOBS_PER_MINUTE:
        early = min(recent[0] + MINUTE - time.time(), MINUTE)
        tracking.pause(max(early, 0), f"Keeping to {JOBS_PER_MINUTE} submissions a minute")
    for wait in (*PAUSES_AFTER_429, None):
        try:
            return _send(ledger, remote, job)
        except ServiceError as error:
            if error.http_status != 429 or wait is None:
                sent = sum(other.id is not None for other in ledger.jobs)
                raise ServiceError(
                    f"{error}\n{sent} of {ledger.plan.jobs} jobs are known to be sent. "
                    "Submit again, or resume, to send the rest: none will be sent twice.",
                    error.http_status,
                ) from None
            tracking.pause(min(error.retry_after or wait, 5 * MINUTE), "IBM asks for a pause")
    return None


def _send(ledger: Ledger, remote: tracking.Jobs, job: Job) -> None:
    remote.require_quota(ledger.plan.seconds(job.chunk))
    job.state, job.sent_at = "SENDING", time.time()
    ledger.save()
    try:
        job.id = remote.send(job)
    except ServiceError as error:
        # Only a refusal proves that no job was made. After any other failure the doubt stays on record.
        if error.http_status is not None and 400 <= error.http_status < 500 and error.http_status != 408:
            job.state, job.sent_at = "PLANNED", None
            ledger.save()
        raise
    job.state, job.sent_at = "QUEUED", time.time()
    ledger.save()
