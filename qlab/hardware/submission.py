"""Price a run, and send its jobs, each exactly once and within a budget, without waiting for them."""

import time
from contextlib import suppress
from dataclasses import replace
from math import ceil, isfinite
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qlab._base.advice import InputError, spell
from qlab._base.progress import progress
from qlab.hardware.collection import Result, Tracker, collect, pause, services
from qlab.hardware.ledger import (
    FAILED,
    PLAN_FILE,
    UNSENT,
    BudgetError,
    Ledger,
    QpuJob,
    ServiceError,
    Status,
    holds_run,
    locked,
)
from qlab.hardware.planning import MAX_JOB_SECONDS, Plan, make_plan, recheck_placement
from qlab.hardware.request import Inputs, Options, as_kernel, check_inputs, find_rows, plain_name

JOBS_PER_WINDOW, RATE_WINDOW_SECONDS = 5, 61  # IBM takes five submissions a minute
PAUSES_AFTER_429 = (5, 20, 40)  # they outlast a minute in which another program used up the rate
LONGEST_PAUSE_SECONDS = 300


def plan(
    circuit: Any,
    X_train: ArrayLike,
    X_test: ArrayLike | None = None,
    *,
    backend: Any = "fake_torino",
    service: Any = None,
    **options: Any,
) -> Plan:
    """What `submit` would run with the same arguments, and the price by each method. It spends nothing."""
    kernel, inputs = _request(circuit, X_train, X_test, backend, service, **options)
    backend, instance = _current_backend(backend, inputs, service)
    chosen = make_plan(kernel.circuit, inputs, backend, instance)
    prices = {chosen.method.name: chosen.qpu_seconds}
    if other := {"pairs": "states", "states": "pairs"}.get(chosen.method.name):
        with suppress(ValueError):  # too wide, too many rows or too deep for that method
            prices[other] = make_plan(kernel.circuit, inputs.measured_by(other), backend).qpu_seconds
    return replace(chosen, prices=prices)


def submit(
    circuit: Any,
    X_train: ArrayLike,
    X_test: ArrayLike | None = None,
    *,
    folder: str | Path,
    backend: Any = "fake_torino",
    budget_seconds: float | None = None,
    quota_seconds: float | None = None,
    service: Any = None,
    **options: Any,
) -> Status:
    """Send the jobs for the training and test matrices, and record them in `folder`.

    `circuit` is a kernel, whose bandwidth and trained weights are used, or a bare feature map. A device
    needs `budget_seconds`, the most QPU time that the whole run may take. Called again with the same
    inputs, it sends only what was never sent. `options` are those of `Options`, and `reference`: the
    folder or result of a run that has measured the states of the training rows already.
    """
    _check_seconds(budget_seconds=budget_seconds, quota_seconds=quota_seconds)
    kernel, inputs = _request(circuit, X_train, X_test, backend, service, **options)
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        if not holds_run(folder):
            backend = _save_plan(folder, kernel.circuit, inputs, backend, service, budget_seconds)
        ledger = Ledger(folder)
        _require_same(ledger, inputs)
        if service := getattr(backend, "service", service):
            services[ledger.plan.run_id] = service
        if ledger.having(*UNSENT) or ledger.session:
            Sender(ledger, service, budget_seconds, quota_seconds).send_all()
        return Status(ledger)


def resume(
    folder: str | Path,
    *,
    retry_failed: bool = False,
    budget_seconds: float | None = None,
    quota_seconds: float | None = None,
    qubits: list[int] | None = None,
    service: Any = None,
) -> Status:
    """Send what an interrupted `submit` did not, and with `retry_failed` the failed or cancelled chunks.

    `budget_seconds` is for the whole run, so it includes what earlier jobs took. `qubits` are other
    physical qubits to choose from, for when those named at first have failed.
    """
    _check_seconds(budget_seconds=budget_seconds, quota_seconds=quota_seconds)
    qubits = Options(qubits=qubits).qubits
    with locked(Ledger(folder).folder):
        ledger = Ledger(folder)
        if len(ledger.having("COLLECTED")) < ledger.plan.jobs:
            Sender(ledger, service, budget_seconds, quota_seconds, qubits).send_all(retry_failed)
        return Status(ledger)


def _request(
    circuit: Any, X_train: Any, X_test: Any, backend: Any, service: Any, reference: Any = None, **options: Any
) -> tuple[Any, Inputs]:
    kernel = as_kernel(circuit, options.get("method"))
    if reference is not None:
        options |= {"method": options.get("method") or "states", "test_only": True}
    if not isinstance(backend, str):
        from qlab.hardware.backends import get_backend

        backend = get_backend(backend).name
    else:
        backend = plain_name(backend)
    inputs = check_inputs(kernel, X_train, X_test, backend, **options)
    if reference is not None:
        run = reference if isinstance(reference, Result) else collect(reference, service=service)
        source = f"the run {run.plan.run_id} on the {run.plan.origin}"
        states = _stored_states(run, kernel, inputs)
    elif inputs.options.test_only and inputs.options.method != "pairs":
        source, states = "the exact simulator", np.asarray(kernel.states(inputs.train))
    else:
        return kernel, inputs
    return kernel, replace(inputs, reference=source, known_states=states)


def _stored_states(run: Result, kernel: Any, inputs: Inputs) -> np.ndarray:
    if inputs.options.method == "pairs":
        raise InputError("A reference holds states, which pairs do not use.", {"method": "states"})
    states, measured = run.states_of_train, run.plan.inputs
    run.plan.require_for(kernel, measured.train, measured.test)
    positions = find_rows(inputs.train, measured.train)
    if positions.min() < 0:
        raise ValueError(
            f"Row {positions.argmin()} of X_train is not among the training rows in {run.folder}."
        )
    return states[positions]


def _current_backend(backend: Any, inputs: Inputs, service: Any) -> tuple[Any, str | None]:
    """The backend object and, for a device, the instance that pays."""
    from qlab.hardware.backends import IBMBackend, shared_backend
    from qlab.hardware.device import instance_of, recalibrated

    backend = shared_backend(backend, inputs.width, service)
    if isinstance(backend, IBMBackend):
        return recalibrated(backend), instance_of(backend)
    return backend, None


def _save_plan(
    folder: Path, circuit: Any, inputs: Inputs, backend: Any, service: Any, budget: float | None
) -> Any:
    """Write the plan, unless it is refused: the folder then stays free for a smaller one."""
    from qlab.hardware.backends import with_noise

    backend, instance = _current_backend(backend, inputs, service)
    planned = make_plan(circuit, inputs, backend, instance)
    if planned.on_device:
        _allowance(planned, list(range(planned.jobs)), 0, budget)
    else:
        planned = with_noise(planned, backend)
    planned.save(folder / PLAN_FILE)
    return backend


def _require_same(ledger: Ledger, inputs: Inputs) -> None:
    stored = ledger.plan
    differences = stored.inputs.differences(inputs)
    if inputs.backend not in (stored.inputs.backend, stored.backend):
        differences.insert(0, f"backend ({stored.backend} there, {inputs.backend} here)")
    if differences:
        raise ValueError(
            f"{ledger.folder} holds a run with other inputs. They differ in: {'; '.join(differences)}. "
            "Nothing was sent or changed. Use a new folder."
        )


def _check_seconds(**settings: Any) -> None:
    for name, seconds in settings.items():
        if seconds is not None and (
            isinstance(seconds, bool) or not isinstance(seconds, Real) or not isfinite(seconds) or seconds < 0
        ):
            raise BudgetError(f"{name} must be a finite number of QPU seconds; got {seconds!r}.")


def _allowance(planned: Plan, chunks: list[int], committed: float, budget: float | None) -> float:
    """What the jobs for these chunks may take between them, if the budget leaves each room to run over."""
    least = ceil(committed + sum(map(planned.safe_seconds, chunks)))
    if budget is not None and budget >= least:
        return budget - committed
    earlier = f", on top of at most {committed:,.0f} for jobs already sent" if committed else ""
    fault = "A device needs a budget" if budget is None else f"The budget of {budget:g} is too small"
    raise BudgetError(
        f"This would spend about {sum(map(planned.seconds, chunks)):,} QPU seconds on {planned.backend}"
        f"{earlier}. {fault}, so those jobs were not sent. IBM stops a job at its share "
        "of the budget, bills it and returns nothing, so the budget must leave room: pass "
        f"{spell(budget_seconds=least)} or more. More tiles, fewer shots or fewer rows cost less, and "
        "`plan` prices the other method."
    )


class Sender(Tracker):
    """The only code that spends quota."""

    def __init__(
        self, ledger: Ledger, service: Any, budget: float | None, quota: float | None, qubits: Any = None
    ) -> None:
        super().__init__(ledger, service)
        self._budget, self._quota, self._qubits = budget, quota, qubits

    def send_all(self, retry_failed: bool = False) -> None:
        ledger = self.ledger
        self.close_session()
        self.resolve_unconfirmed()
        self.refresh_states()
        if retry_failed and ledger.plan.on_device:
            self.store_counts()  # a result that was missing may be there now
        failed = ledger.having(*FAILED) if retry_failed else []
        chunks = [job.chunk for job in ledger.having("PLANNED") + failed]
        if chunks and ledger.plan.on_device:
            current, queued = self._checked_placement(), [job.chunk for job in ledger.having("QUEUED")]
            _allowance(current, chunks, ledger.spent_seconds(at_most=True), self._budget)
            self.remote.require_quota(sum(map(current.safe_seconds, chunks + queued)), self._quota)
        for job in failed:
            ledger.attempt(job.chunk, job.attempt + 1)
        for job in progress(ledger.having("PLANNED"), "Submitting"):
            if ledger.plan.on_device:
                self._send_with_retries(job)
            else:
                job.id, job.state = f"simulated-{job.chunk}-{job.attempt}", "QUEUED"
        ledger.save()

    def _send_with_retries(self, job: QpuJob) -> None:
        """Every pause falls outside a batch or session, whose clock never stops."""
        waits = list(PAUSES_AFTER_429)
        while job.state == "PLANNED":  # it may have gone with the group of an earlier job
            try:
                self._send_group()
            except ServiceError as error:
                if error.http_status != 429 or not waits:
                    sent = sum(other.id is not None for other in self.ledger.jobs)
                    raise ServiceError(
                        f"{error}\n{sent} of {self.ledger.plan.jobs} jobs are known to be sent. "
                        "Submit again, or resume, to send the rest: none will be sent twice.",
                        error.http_status,
                    ) from None
                wait = waits.pop(0)
                pause(min(error.retry_after or wait, LONGEST_PAUSE_SECONDS), "IBM asks for a pause")

    def _send_group(self) -> None:
        """One job, or in one batch or session as many as can be sent without a pause."""
        ledger, alone = self.ledger, self.ledger.plan.inputs.options.mode == "job"
        group = ledger.having("PLANNED")[: 1 if alone else JOBS_PER_WINDOW]
        self._wait_for_rate_limit(len(group))
        try:
            for job in group:
                current, unsent = self._checked_placement(), [each.chunk for each in ledger.having("PLANNED")]
                allowance = _allowance(current, unsent, ledger.spent_seconds(at_most=True), self._budget)
                self.remote.require_quota(current.safe_seconds(job.chunk), self._quota)
                # Each job's time limit is its share of the budget, so IBM itself holds the run to it.
                needs = {chunk: current.safe_seconds(chunk) for chunk in unsent}
                total = sum(needs.values())
                if not alone and job is group[0]:
                    together = sum(needs[each.chunk] for each in group)
                    ledger.session = self.remote.open_session(int(together * allowance // total))
                job.limit_seconds = min(int(needs[job.chunk] * allowance // total), MAX_JOB_SECONDS)
                job.revision = current.revision
                self._send(job, current)
        finally:
            self.close_session()

    def _wait_for_rate_limit(self, jobs: int) -> None:
        """Wait until so many jobs can be sent at once."""
        newest_first = sorted((job.sent_at for job in self.ledger.attempts if job.sent_at), reverse=True)
        if in_the_way := newest_first[JOBS_PER_WINDOW - jobs :]:
            seconds = np.clip(in_the_way[0] + RATE_WINDOW_SECONDS - time.time(), 0, RATE_WINDOW_SECONDS)
            pause(float(seconds), f"Keeping to {JOBS_PER_WINDOW} submissions a minute")

    def _checked_placement(self) -> Plan:
        """The plan for the next job: on other qubits, if the calibration has turned against the last ones."""
        current, device = self.ledger.plan_at(self.ledger.revision), self.remote.device_now()
        try:
            self.ledger.switch_to(current := recheck_placement(current, device, self._qubits))
        except ValueError as error:
            raise type(error)(
                f"The run's qubits no longer work well, and no others were found. {error} What was sent is "
                "kept. Resume after the next calibration or, if you named the qubits, with other qubits."
            ) from None
        return current

    def _send(self, job: QpuJob, current: Plan) -> None:
        job.state, job.sent_at = "SENDING", time.time()
        self.ledger.save()
        try:
            job.id = self.remote.send(job, current)
        except ServiceError as error:
            # Only a refusal proves that no job was made. After any other failure, it stays unconfirmed.
            if error.lasting or error.http_status == 429:
                job.state, job.sent_at = "PLANNED", None
                self.ledger.save()
            raise
        job.state, job.sent_at = "QUEUED", time.time()
        self.ledger.save()
