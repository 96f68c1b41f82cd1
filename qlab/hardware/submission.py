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
from qlab._base.storage import content_hash
from qlab.hardware import planning
from qlab.hardware.collection import Matrices, Result, Tracker, collect, pause, services
from qlab.hardware.device import backend_name, current_backend, is_device, recalibrated
from qlab.hardware.ledger import (
    FAILED,
    PLAN_FILE,
    UNSENT,
    BudgetError,
    Ledger,
    QpuJob,
    ServiceError,
    Status,
    locked,
    saved_plan,
)
from qlab.hardware.noise import simulate, with_noise
from qlab.hardware.planning import Plan, Request, as_kernel, make_plan, make_request

JOBS_PER_WINDOW, RATE_WINDOW_SECONDS = 5, 61  # IBM takes five submissions a minute
PAUSES_AFTER_429 = (5, 20, 40)  # they outlast a minute in which another program used up the rate
LONGEST_PAUSE_SECONDS = 300  # whatever IBM's Retry-After asks for


def plan(
    circuit: Any,
    X_train: ArrayLike,
    X_test: ArrayLike | None = None,
    *,
    backend: Any = "fake_torino",
    service: Any = None,
    **options: Any,
) -> Plan:
    """What `submit` would run, the least budget that it needs, and each method's price. It spends nothing."""
    kernel, inputs = _request(circuit, X_train, X_test, backend, service, **options)
    backend, instance = current_backend(backend, inputs.width, service)
    chosen = make_plan(kernel.circuit, inputs, backend, instance)
    prices = {inputs.method: chosen.qpu_seconds}
    if other := {"pairs": "states", "states": "pairs"}.get(inputs.method):
        options |= {"method": other, "shots": None, "test_only": inputs.test_only}
        with suppress(ValueError):  # too wide, too many rows or too deep for that method
            request = make_request(kernel, X_train, X_test, inputs.backend, **options)
            prices[other] = make_plan(kernel.circuit, request, backend).qpu_seconds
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
    inputs, it sends only what was never sent. `options` are those of `Request`, and `reference`: the
    folder or result of a run that has measured the states of the training rows already.
    """
    _check_seconds(budget_seconds=budget_seconds, quota_seconds=quota_seconds)
    kernel, inputs = _request(circuit, X_train, X_test, backend, service, **options)
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        if saved_plan(folder) is None:
            backend, instance = current_backend(backend, inputs.width, service)
            planned = make_plan(kernel.circuit, inputs, backend, instance)
            if planned.on_device:  # a refusal leaves the folder free for a smaller run
                _time_limits(planned, list(range(planned.jobs)), 0, budget_seconds)
            else:
                planned = with_noise(planned, backend)
            planned.save(folder / PLAN_FILE)
        ledger = Ledger(folder)
        ledger.plan.require_same(inputs)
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
    qubits = planning.check_qubits(qubits)
    with locked(Ledger(folder).folder):
        ledger = Ledger(folder)
        if not ledger.finished:
            Sender(ledger, service, budget_seconds, quota_seconds, qubits).send_all(retry_failed)
        return Status(ledger)


def noise_name(noise: Any) -> str:
    """Checks that `noise` is no device, and names it. The name of an object holds a hash of its errors."""
    if is_device(noise):
        raise ValueError(
            f"{backend_name(noise)} is a device, and only qlab.hardware.submit can spend quota. "
            "Give a fake backend, an Aer NoiseModel or an error rate."
        )
    backend, _ = current_backend(noise)
    if backend is not noise:
        return backend.name
    times = [(qubit.t1, qubit.t2) for qubit in backend.target.qubit_properties or () if qubit]
    return f"{backend.name} {content_hash(str(backend.target), times)[:10]}"


def noisy_matrices(
    kernel: Any, X_train: ArrayLike, X_test: Any, noise: Any, *, mitigate: bool = True, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The training and test matrices under a model's noise, with no folder and no network.

    They are what `submit` and `collect` would give, except that without `shots` there is no shot noise.
    """
    noise_name(noise)  # it refuses a device
    kernel, inputs = _request(kernel, X_train, X_test, noise, None, **options)
    sampled = options.get("shots") is not None
    backend, _ = current_backend(noise, inputs.width)
    planned = with_noise(make_plan(kernel.circuit, inputs, backend), backend)
    found = Matrices(planned, lambda chunk: (planned, simulate(planned, chunk, sampled)), mitigate)
    return found.train, found.test


def _request(
    circuit: Any, X_train: Any, X_test: Any, backend: Any, service: Any, reference: Any = None, **options: Any
) -> tuple[Any, Request]:
    """The kernel and the request. If only new rows are measured, that holds the training rows' states."""
    kernel = as_kernel(circuit, options.get("method"))
    if reference is not None:
        options |= {"method": options.get("method") or "states", "test_only": True}
    inputs = make_request(kernel, X_train, X_test, backend_name(backend), **options)
    if reference is not None:
        if inputs.method == "pairs":
            raise InputError("A reference holds states, which pairs do not use.", {"method": "states"})
        run = reference if isinstance(reference, Result) else collect(reference, service=service)
        run.plan.require_for(kernel, run.plan.inputs.train, run.plan.inputs.test)
        positions = planning.find_rows(inputs.train, run.plan.inputs.train)
        if positions.min() < 0:
            raise ValueError(f"Row {positions.argmin()} of X_train is not among the reference's rows.")
        inputs.reference = f"the run {run.plan.run_id} on the {run.plan.origin}"
        inputs.known_states = run.states_of_train[positions]
    elif inputs.test_only and inputs.method != "pairs":
        inputs.reference, inputs.known_states = "the exact simulator", np.asarray(kernel.states(inputs.train))
    return kernel, inputs


def _check_seconds(**settings: Any) -> None:
    for name, seconds in settings.items():
        if seconds is not None and (
            isinstance(seconds, bool) or not isinstance(seconds, Real) or not isfinite(seconds) or seconds < 0
        ):
            raise BudgetError(f"{name} must be a finite number of QPU seconds; got {seconds!r}.")


def _time_limits(planned: Plan, chunks: list[int], committed: float, budget: float | None) -> list[int]:
    """Each chunk's share of what is left of the budget. IBM stops a job there, and so holds the run to it."""
    needs = [planned.safe_seconds(chunk) for chunk in chunks]
    total = sum(needs)
    least = ceil(committed + total)
    if budget is not None and budget >= least:
        return [min(int(need * (budget - committed) // total), planning.MAX_JOB_SECONDS) for need in needs]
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
            _time_limits(current, chunks, ledger.spent_seconds(at_most=True), self._budget)
            self.remote.require_quota(sum(map(current.safe_seconds, chunks + queued)), self._quota)
        for job in failed:
            ledger.attempts.append(QpuJob(job.chunk, job.attempt + 1))
        for job in progress(ledger.having("PLANNED"), "Submitting"):
            if ledger.plan.on_device:
                self._send_with_retries(job)
            else:
                job.id, job.state = f"simulated-{job.chunk}-{job.attempt}", "QUEUED"
        ledger.save()

    def _send_with_retries(self, job: QpuJob) -> None:
        """Try again after a 429. The batch or session is closed first, since its clock never stops."""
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
                seconds = min(max(waits.pop(0), error.retry_after), LONGEST_PAUSE_SECONDS)
                pause(seconds, "IBM asks for a pause")

    def _send_group(self) -> None:
        """One job, or in one batch or session as many as can be sent without a pause."""
        ledger, alone = self.ledger, self.ledger.plan.inputs.mode == "job"
        group = ledger.having("PLANNED")[: 1 if alone else JOBS_PER_WINDOW]
        self._wait_for_rate_limit(len(group))
        try:
            for job in group:
                current, unsent = self._checked_placement(), [each.chunk for each in ledger.having("PLANNED")]
                limits = _time_limits(current, unsent, ledger.spent_seconds(at_most=True), self._budget)
                self.remote.require_quota(current.safe_seconds(job.chunk), self._quota)
                if not alone and job is group[0]:
                    ledger.session = self.remote.open_session(sum(limits[: len(group)]))
                job.limit_seconds, job.revision = limits[0], current.revision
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
        """The plan for the next job. It moves to other qubits if the latest calibration shows a fault."""
        current, device = self.ledger.plan_at(self.ledger.revision), recalibrated(self.remote.backend)
        try:
            self.ledger.switch_to(current := planning.recheck_placement(current, device, self._qubits))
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
