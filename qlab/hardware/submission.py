"""Price a run, and send its jobs, each exactly once and within a budget, without waiting for them."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial
from math import ceil, isfinite
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from qlab._base.advice import InputError, spell
from qlab._base.checks import require_memory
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
from qlab.hardware.models import with_noise
from qlab.hardware.noise import simulate
from qlab.hardware.planning import Plan, make_plan
from qlab.hardware.request import OPTIONS, Request, check_qubits, find_rows, kernel_to_measure, make_request

JOBS_PER_WINDOW, RATE_WINDOW_SECONDS = 5, 61  # IBM takes five submissions a minute
PAUSES_AFTER_429 = (5, 20, 40)  # they outlast a minute in which another program used up the rate
LONGEST_PAUSE_SECONDS = 300  # whatever IBM's Retry-After asks for

Function = TypeVar("Function")

OPTIONS_DOC = """
    Other Parameters
    ----------------
    method : {"pairs", "states", "projected"}
        "pairs" measures each entry, and is the default. "states" measures each row's state, on up to
        7 qubits, and computes the overlaps classically. A projected kernel is always measured "projected".
    shots : int
        For each pair, or for each basis of each row. The default is the kernel's own or else 1,000. For
        states it is 8,100 a row up to 4 qubits, and rises to 29,160 at 7.
    tiles : int, default 1
        The most copies of the circuit side by side. Fewer are used if no more fit, or if the next would
        keep under 75% of the best one's signal.
    qubits : list of int
        The physical qubits to choose from. The default is the whole chip.
    rewrite : bool
        Whether to shorten the circuit by exact rewrites, which is the default on a chip. Under a bare noise
        model or an error rate it runs as written, in the model's gates, and no gate is cancelled.
    twirl_gates : bool
        Pauli twirling of the two-qubit gates, against coherent errors. It is on by default on a device.
    twirl_measurements : bool
        Random flips before the readout, which remove its bias. They are on by default on a device.
    decoupling : bool
        Dynamical decoupling of idle qubits, by the XpXm sequence. It is on by default on a device.
    mode : {"job", "batch", "session"}
        IBM's execution mode. A session bills wall time, and is not on the Open plan. There, a batch's jobs
        fail if they are still queued after 10 minutes.
    max_executions : int, default 10,000,000
        The most rounds × shots in one job. With smaller jobs, a failure loses less.
    test_only : bool, default False
        Measure only the test matrix. With states and no `reference`, the training states then come from
        the exact simulator, and the plan says so.
    reference : path or Result
        A run that has measured the states of these training rows. It implies `test_only`.
    seed : int, default 0
        Of a noise model's shots.
"""


def _takes_options(function: Function) -> Function:
    """Add the options that the three calls share to the function's docstring."""
    function.__doc__ = (function.__doc__ or "").rstrip() + "\n" + OPTIONS_DOC
    return function


@_takes_options
def plan(
    circuit: Any,
    X_train: ArrayLike,
    X_test: ArrayLike | None = None,
    *,
    backend: Any = "fake_torino",
    service: Any = None,
    **options: Any,
) -> Plan:
    """Work out what `submit` would run, the least budget for it and the cheapest way. It spends nothing.

    Parameters
    ----------
    circuit : kernel or its description
        A kernel, with its bandwidth and trained weights, or anything else that `resolve_kernel` takes.
    X_train, X_test : array-like
        Rows of angles, with a column for each parameter of the circuit.
    backend : str, backend, NoiseModel, AerSimulator or float
        A chip's noise model such as "fake_boston", a device such as "ibm_fez", "least_busy", the object of
        any of these, an Aer noise model or simulator, or the error rate of a two-qubit gate.
    service : QiskitRuntimeService, optional
        Another account than the saved default.
    **options
        See Other Parameters.

    Examples
    --------
    >>> rows = np.random.default_rng(0).random((20, 2))
    >>> plan("zz", rows, backend="fake_manila").prices
    {'pairs': 72, 'states': 59}
    """
    kernel, inputs = _request(circuit, X_train, X_test, backend, service, **options)
    backend, instance = current_backend(backend, inputs.width, service)
    replan = partial(_replan, kernel, inputs, backend, instance)
    return replace(make_plan(kernel, inputs, backend, instance), replan=replan)


def _replan(kernel: Any, inputs: Request, backend: Any, instance: str | None, **changes: Any) -> Plan:
    options = {name: getattr(inputs, name) for name in OPTIONS} | changes
    request = make_request(kernel, inputs.train, inputs.test, inputs.backend, **options)
    return make_plan(kernel, request, backend, instance)


@_takes_options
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
    """Send the jobs for the training and test matrices, and return without waiting for them.

    Called again with the same inputs, it sends only what was never sent.

    Parameters
    ----------
    circuit : kernel or its description
        A kernel, with its bandwidth and trained weights, or anything else that `resolve_kernel` takes.
    X_train, X_test : array-like
        Rows of angles, with a column for each parameter of the circuit.
    folder : path
        Where the plan, the record of the jobs and their counts are kept. `collect` needs only this.
    backend : str, backend, NoiseModel, AerSimulator or float
        A chip's noise model such as "fake_boston", a device such as "ibm_fez", "least_busy", the object of
        any of these, an Aer noise model or simulator, or the error rate of a two-qubit gate.
    budget_seconds : float, optional
        The most QPU time for the whole run, retries included. A device needs at least the plan's.
    quota_seconds : float, optional
        The QPU time that the instance has left. It is asked for only if IBM does not report that.
    service : QiskitRuntimeService, optional
        Another account than the saved default.
    **options
        See Other Parameters.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     sent = submit("zz", [[0.1, 0.2], [0.4, 0.3]], backend="fake_manila", folder=folder)
    ...     collect(folder).train.shape
    (2, 2)
    """
    _check_seconds(budget_seconds=budget_seconds, quota_seconds=quota_seconds)
    kernel, inputs = _request(circuit, X_train, X_test, backend, service, **options)
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        if saved_plan(folder) is None:
            backend, instance = current_backend(backend, inputs.width, service)
            planned = make_plan(kernel, inputs, backend, instance)
            if planned.on_device:  # a refusal leaves the folder free for a smaller run
                require_memory(8 * inputs.entries, "Collecting the matrices", "Use fewer rows, or landmarks.")
                _time_limits(planned, list(range(planned.jobs)), 0, budget_seconds)
            else:
                planned = with_noise(planned, backend)
            planned.save(folder / PLAN_FILE)
        ledger = Ledger(folder)
        if inputs.backend == ledger.plan.backend:  # it may be the device that least_busy chose
            inputs.backend = ledger.plan.inputs.backend
        ledger.plan.inputs.require_same(inputs)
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
    """Send what an interrupted `submit` did not.

    Parameters
    ----------
    folder : path
        The run's folder.
    retry_failed : bool
        Whether to send failed and cancelled jobs again too.
    budget_seconds : float, optional
        The most QPU time for the whole run, including what its earlier jobs took.
    quota_seconds : float, optional
        The QPU time that the instance has left. It is asked for only if IBM does not report that.
    qubits : list of int, optional
        Other physical qubits to choose from, for when those named at first have failed.
    service : QiskitRuntimeService, optional
        Another account than the saved default.
    """
    _check_seconds(budget_seconds=budget_seconds, quota_seconds=quota_seconds)
    qubits = check_qubits(qubits)
    with locked(Ledger(folder).folder):
        ledger = Ledger(folder)
        if not ledger.finished:
            Sender(ledger, service, budget_seconds, quota_seconds, qubits).send_all(retry_failed)
        return Status(ledger)


def noise_name(noise: Any) -> str:
    """Name a noise model, and refuse a device. The name of an object holds a hash of its errors.

    Parameters
    ----------
    noise : str, fake backend, NoiseModel, AerSimulator or float
        As in `noisy_matrices`.

    Examples
    --------
    >>> noise_name("FakeManilaV2"), noise_name(0.01)
    ('fake_manila', '0.01')
    """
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


@_takes_options
def noisy_matrices(
    kernel: Any, X_train: ArrayLike, X_test: Any, noise: Any, *, mitigate: bool = True, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The training and test matrices under a model's noise, with no folder and no network.

    They are what `submit` and `collect` would give, except that without `shots` there is no shot noise.

    Parameters
    ----------
    kernel : kernel or its description
        A kernel, with its bandwidth and trained weights, or anything else that `resolve_kernel` takes.
    X_train, X_test : array-like
        Rows of angles, with a column for each parameter of the circuit. `X_test` may be None.
    noise : str, fake backend, NoiseModel, AerSimulator or float
        A chip's noise model such as "fake_boston", an Aer noise model or simulator, or the depolarising
        error of each two-qubit gate. One-qubit gates then get a tenth of it.
    mitigate : bool
        Whether to correct the matrices, or to give them as measured.
    **options
        See Other Parameters.

    Examples
    --------
    >>> train, _ = noisy_matrices("zz", [[0.1, 0.2], [0.1, 0.2001]], None, 0.02, mitigate=False)
    >>> bool(0.8 < train[0, 1] < 0.9)
    True
    """
    noise_name(noise)  # it refuses a device
    kernel, inputs = _request(kernel, X_train, X_test, noise, None, **options)
    sampled = options.get("shots") is not None
    backend, _ = current_backend(noise, inputs.width)
    planned = with_noise(make_plan(kernel, inputs, backend), backend)
    found = Matrices(planned, lambda chunk: (planned, simulate(planned, chunk, sampled)), mitigate)
    return found.train, found.test


def _request(
    circuit: Any, X_train: Any, X_test: Any, backend: Any, service: Any, reference: Any = None, **options: Any
) -> tuple[Any, Request]:
    """The kernel and the request. If only new rows are measured, that holds the training rows' states."""
    if reference is None:
        kernel = kernel_to_measure(circuit, X_train, options.get("method"))
        inputs = make_request(kernel, X_train, X_test, backend_name(backend), **options)
        if inputs.test_only and inputs.method != "pairs":
            inputs.reference = "the exact simulator"
            inputs.known_states = np.asarray(kernel.states(inputs.train))
        return kernel, inputs
    if options.get("method") == "pairs":
        raise InputError("A reference holds states, which pairs do not use.", {"method": "states"})
    run = reference if isinstance(reference, Result) else collect(reference, service=service)
    measured = run.plan.inputs
    kernel = kernel_to_measure(circuit, measured.train, options.get("method"))
    run.plan.require_for(kernel, measured.train, measured.test)
    options |= {"method": options.get("method") or "states", "test_only": True}
    inputs = make_request(kernel, X_train, X_test, backend_name(backend), **options)
    positions = find_rows(inputs.train, measured.train)
    if positions.min() < 0:
        raise ValueError(f"Row {positions.argmin()} of X_train is not among the reference's rows.")
    inputs.reference = f"the run {run.plan.run_id} on the {run.plan.origin}"
    inputs.known_states = run.states_of_train[positions]
    return kernel, inputs


def _check_seconds(**settings: Any) -> None:
    for name, seconds in settings.items():
        is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
        if seconds is not None and not (is_number and isfinite(seconds) and seconds >= 0):
            raise BudgetError(f"{name} must be a finite number of QPU seconds; got {seconds!r}.")


def _time_limits(planned: Plan, chunks: list[int], committed: float, budget: float | None) -> list[int]:
    """Each chunk's share of what is left of the budget. IBM stops a job there, and so holds the run to it."""
    needs = [planned.safe_seconds(chunk) for chunk in chunks]
    total = sum(needs)
    least = ceil(committed + total)
    if not chunks:
        return []
    if budget is not None and budget >= least:
        return [min(int(need * (budget - committed) // total), planning.MAX_JOB_SECONDS) for need in needs]
    earlier = f", on top of at most {committed:,.0f} for jobs already sent" if committed else ""
    fault = "A device needs a budget" if budget is None else f"The budget of {budget:g} is too small"
    raise BudgetError(
        f"This would spend about {sum(map(planned.seconds, chunks)):,} QPU seconds on {planned.backend}"
        f"{earlier}. {fault}, so those jobs were not sent. IBM stops a job at its share "
        "of the budget, bills it and returns nothing, so the budget must leave room: pass "
        f"{spell(budget_seconds=least)} or more. More tiles, fewer shots or fewer rows cost less, and "
        "`plan` names the cheapest way."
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
            current = self._checked_placement()
            queued = [job.chunk for job in ledger.having("QUEUED")]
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
        ledger = self.ledger
        alone = ledger.plan.inputs.mode == "job"
        group = ledger.having("PLANNED")[: 1 if alone else JOBS_PER_WINDOW]
        self._wait_for_rate_limit(len(group))
        try:
            for job in group:
                current = self._checked_placement()
                unsent = [each.chunk for each in ledger.having("PLANNED")]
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
        current = self.ledger.plan_at(self.ledger.revision)
        device = recalibrated(self.remote.backend)
        try:
            current = planning.recheck_placement(current, device, self._qubits)
        except ValueError as error:
            raise type(error)(
                f"The run's qubits no longer work well, and no others were found. {error} What was sent is "
                "kept. Resume after the next calibration or, if you named the qubits, with other qubits."
            ) from None
        self.ledger.switch_to(current)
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
