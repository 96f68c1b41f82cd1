"""Backends by name, and jobs on IBM's devices. The token stays inside IBM's client, and out of every message.

Two private names of the client are used, in `instance_of` and `DeviceJobs._api`. Its version is bounded,
and the tests run them against a stand-in service.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from numbers import Real
from typing import Any

import numpy as np
from qiskit.exceptions import QiskitError
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit_aer.noise import NoiseModel
from qiskit_ibm_runtime import Batch, IBMBackend, QiskitRuntimeService, Sampler, Session, fake_provider
from qiskit_ibm_runtime.accounts import AccountNotFoundError
from qiskit_ibm_runtime.exceptions import RuntimeInvalidStateError, RuntimeJobNotFound
from qiskit_ibm_runtime.fake_provider.fake_backend import FakeBackendV2
from qiskit_ibm_runtime.utils.default_session import get_cm_session
from requests import RequestException
from requests.adapters import HTTPAdapter

from qlab._base.advice import spell
from qlab._base.storage import content_hash
from qlab.hardware.ledger import WAITING, BudgetError, QpuJob, ServiceError
from qlab.hardware.methods import Counts
from qlab.hardware.noise import AerModel
from qlab.hardware.planning import RETIRED, Plan

LEAST_BUSY = "least_busy"
IBM_STATUSES = {"running": "RUNNING", "completed": "DONE", "failed": "ERROR", "cancelled": "CANCELLED"}
RAN_TOO_LONG = 1305  # IBM's code for a job that it stopped at its time limit
PAID_PLANS = ("paygo", "paid", "subscription")  # only these can be without a limit
FAKES = {fake.backend_name: fake for fake in vars(fake_provider).values() if hasattr(fake, "backend_name")}


def get_backend(backend: Any, qubits: int = 1, service: Any = None) -> Any:
    """A backend object from `fake_torino`, `ibm_fez`, `least_busy`, an Aer noise model or an error rate.

    Only `ibm_…` and `least_busy` use the network: a mistyped model never reaches a device.
    """
    if isinstance(backend, IBMBackend | FakeBackendV2 | GenericBackendV2):
        return backend
    if isinstance(backend, NoiseModel | Real):
        return AerModel(backend, qubits)
    if not isinstance(backend, str):
        raise ValueError(
            "backend must be a name such as 'fake_torino', a fake backend, an Aer NoiseModel, an error rate "
            f"or a backend of QiskitRuntimeService; got a {type(backend).__name__}. "
            "For shots without device noise, use qlab.FidelityKernel(circuit, shots=...)."
        )
    if (name := backend_name(backend)) in FAKES:
        return FAKES[name]()
    if not is_device(name):
        raise ValueError(
            f"Unknown backend {backend!r}. A device is ibm_<name> or {LEAST_BUSY}; "
            f"the models are {', '.join(sorted(FAKES))}."
        )
    return find_device(name, qubits, service)


def current_backend(backend: Any, qubits: int = 1, service: Any = None) -> tuple[Any, str | None]:
    """A backend to plan on and, for a device, the instance that pays. Do not change it: it may be cached."""
    if isinstance(backend, str) and backend_name(backend) in FAKES:
        return _shared_fake(backend_name(backend)), None
    backend = get_backend(backend, qubits, service)
    return (recalibrated(backend), instance_of(backend)) if is_device(backend) else (backend, None)


@cache
def _shared_fake(name: str) -> Any:
    backend = FAKES[name]()
    _ = backend.target  # slow to parse, so it is done once, before threads share the backend
    return backend


def backend_name(backend: Any) -> str:
    """One spelling for each backend, found without the network."""
    if not isinstance(backend, str):
        return get_backend(backend).name
    name = backend.strip().lower().replace(" ", "_").replace("-", "_")
    return re.sub(r"^fake_?(.+?)(v2)?$", r"fake_\1", name)  # also the class's name, as in FakeManilaV2


def is_device(backend: Any) -> bool:
    name = backend_name(backend) if isinstance(backend, str) else ""
    return isinstance(backend, IBMBackend) or name == LEAST_BUSY or name.startswith("ibm_")


def connect(name: str | None = None, instance: str | None = None) -> Any:
    """The service of the saved account (the default one, or `name`) or of `QISKIT_IBM_TOKEN`."""
    try:
        return QiskitRuntimeService(name=name, instance=instance)
    except AccountNotFoundError:
        raise ServiceError(
            f"No IBM Quantum account{f' named {name!r}' if name else ''} was found. Save one with "
            "QiskitRuntimeService.save_account(...), or set QISKIT_IBM_TOKEN and QISKIT_IBM_INSTANCE."
        ) from None
    except (QiskitError, OSError, ValueError) as error:
        # The client's own words can quote the token, and there is no service yet to say what it is.
        raise ServiceError(
            f"Could not sign in to IBM Quantum ({type(error).__name__}). "
            "Check the network, and the account's token and instance."
        ) from None


def find_device(name: str, qubits: int, service: Any = None) -> Any:
    try:
        service = service or connect()
        with talking_to(service, f"find the backend {name}"):
            return service.least_busy(min_num_qubits=qubits) if name == LEAST_BUSY else service.backend(name)
    except ServiceError as error:
        if (city := name.removeprefix("ibm_")) not in RETIRED:
            raise
        advice = f"Use {LEAST_BUSY} for a current device, or fake_{city} for its noise model."
        raise ServiceError(f"IBM has retired {name}. {advice} ({error})", error.http_status) from None


def recalibrated(backend: Any) -> Any:
    """The backend with today's calibration. Otherwise it keeps the first that it read, however old."""
    with talking_to(backend.service, f"read the calibration of {backend.name}"):
        backend.refresh()
    return backend


def instance_of(backend: Any) -> str:
    """A hash of the instance that pays for a backend's jobs. No public call says which that is."""
    return _instance_hash(backend._instance)


def _instance_hash(crn: str) -> str:
    return content_hash(crn)[:16]  # an instance's name holds the account's number


def _without_token(service: Any, text: str) -> str:
    return text.replace(service.active_account()["token"], "<token>")


@contextmanager
def talking_to(service: Any, purpose: str) -> Iterator[None]:
    """Turn the client's errors into a `ServiceError` that has the HTTP status and not the token."""
    try:
        yield
    except (QiskitError, OSError) as error:
        message = _without_token(service, f"Could not {purpose}: {getattr(error, 'message', error)}")
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, RequestException):
            cause = cause.__context__
        if (response := getattr(cause, "response", None)) is None:
            raise ServiceError(message) from None
        wait = response.headers.get("Retry-After", "")
        raise ServiceError(message, response.status_code, int(wait) if wait.isdecimal() else 0) from None


class DeviceJobs:
    def __init__(self, plan: Plan, service: Any = None) -> None:
        self._plan, self._tag = plan, f"qlab-{plan.run_id}"
        self._service = service or connect()
        with talking_to(self._service, "list the account's instances"):
            instances = {_instance_hash(each["crn"]): each for each in self._service.instances()}
        if (paying := instances.get(str(plan.instance))) is None:
            raise ServiceError(
                "This run belongs to an IBM instance that the current account cannot use. "
                "Use the account that submitted it."
            )
        self._instance, self._is_paid = paying["crn"], paying.get("pricing_type") in PAID_PLANS
        if service is None and self._service.active_account().get("instance") != self._instance:
            self._service = connect(instance=self._instance)
        self._session: Any = None
        self._listed: dict[str, Any] = {}

    @property
    def _api(self) -> Any:
        """For what no public call does: post a job just once, read why it was cancelled, close a session."""
        return self._service._get_api_client(self._instance)

    @cached_property
    def backend(self) -> Any:
        """The device, once it is known that a job sent now would be billed as planned."""
        if get_cm_session() is not None:
            raise ValueError(
                "An open Session or Batch would take over these jobs and their billing. "
                "Submit outside its `with` block, and pass mode='batch' or mode='session'."
            )
        # Sampler looks the device up by name again, and sends to the first instance that has it.
        backend = find_device(self._plan.backend, 1, self._service)
        if instance_of(backend) != self._plan.instance:
            raise ValueError(
                f"IBM's client would send the jobs to another instance that also has {backend.name}. "
                "Name the instance when you open the service: QiskitRuntimeService(instance=...)."
            )
        return backend

    def require_quota(self, seconds: float, stated: float | None) -> None:
        """IBM's client only warns when the quota is used up. `stated` is the user's `quota_seconds`."""
        with talking_to(self._service, "read the remaining quota"):
            usage = self.backend.service.usage()
        seconds_left = [left for left in (usage.get("usage_remaining_seconds"), stated) if left is not None]
        units_left = usage.get("usage_remaining_ru")
        limits = usage.get("usage_limit_seconds"), usage.get("usage_limit_ru")
        if usage.get("usage_limit_reached") or units_left == 0 or 0 in limits:
            seconds_left.append(0)
        reports_usage = "usage_consumed_seconds" in usage or "usage_consumed_ru" in usage
        unlimited = self._is_paid and reports_usage and units_left is None
        if not seconds_left and not unlimited:
            said = f"{units_left:g} resource units, which have no fixed rate," if units_left else "no quota"
            raise BudgetError(
                f"IBM reports {said} for this instance, so it is not known whether {seconds:,.0f} QPU "
                "seconds are left. Look at the instance's page, and state how many are: "
                f"{spell(quota_seconds=int(seconds))} or more lets the jobs go."
            )
        if seconds > (left := min(seconds_left, default=seconds)):
            raise BudgetError(
                f"The IBM instance has {left:,.0f} QPU seconds of quota left, and the jobs may need "
                f"{seconds:,.0f}. Resume this run when there is more, or plan a smaller one in a new folder."
            )

    def open_session(self, seconds: int) -> str | None:
        mode = self._plan.inputs.mode
        with talking_to(self._service, f"open a {mode} (the Open plan has batches, but no sessions)"):
            # A session bills wall time, so its share of the budget is its lifetime. A batch bills as jobs do.
            self._session = Session(self.backend, seconds) if mode == "session" else Batch(self.backend)
        return self._session.session_id

    def close_session(self, session: str) -> None:
        """It takes no more jobs, and ends when those that it has are done."""
        with talking_to(self._service, f"close the {self._plan.inputs.mode} {session}"):
            self._api.close_session(session)

    def send(self, job: QpuJob, plan: Plan) -> str:
        own = f"{self._tag}-{job.chunk}-{job.attempt}-{job.revision}".rstrip("-")
        options = {
            "max_execution_time": job.limit_seconds,
            "environment": {"job_tags": ["qlab", self._tag, own]},
        }
        pub = plan.circuit, plan.bindings(job.chunk), plan.shots(job.chunk)
        with talking_to(self._service, "submit a job"), self._without_repeats():
            return str(Sampler(mode=self._session or self.backend, options=options).run([pub]).job_id())

    @contextmanager
    def _without_repeats(self) -> Iterator[None]:
        """The client posts a job again after a gateway error, although IBM may have accepted the first."""
        http = self._api._session
        adapter = http.get_adapter(f"{http.base_url}/jobs")
        usual, adapter.max_retries = getattr(adapter, "max_retries", None), HTTPAdapter().max_retries
        try:
            yield
        finally:
            adapter.max_retries = usual

    def find(self) -> list[QpuJob]:
        """Every job that IBM has with this run's tag."""
        with talking_to(self._service, "list the run's jobs"):
            jobs = self._service.jobs(limit=None, job_tags=[self._tag], instance=self._instance)
        self._listed = {job.job_id(): job for job in jobs}
        return [
            QpuJob(int(match[1]), int(match[2]), "QUEUED", id, revision=match[3])
            for id, job in self._listed.items()
            for tag in job.tags or ()
            if (match := re.fullmatch(rf"{self._tag}-(\d+)-(\d+)-?([0-9a-f]*)", tag))
        ]

    def _remote(self, job: QpuJob) -> Any:
        return self._listed.get(str(job.id)) or self._service.job(job.id)

    def refresh(self, job: QpuJob) -> None:
        try:
            with talking_to(self._service, f"read the state of job {job.id}"):
                record = self._api.job_get(job.id)
        except ServiceError as error:
            if error.http_status != 404:
                raise
            job.state, job.note = "MISSING", "IBM no longer has this job."
            return
        state = record["state"]
        job.limit_seconds = job.limit_seconds or record.get("cost")  # a job found by its tag has none yet
        job.state, job.note = IBM_STATUSES.get(state["status"].lower(), "QUEUED"), ""
        if job.state in ("ERROR", "CANCELLED"):
            job.note = _without_token(self._service, state.get("reason") or "")
            if (state.get("reason_code") or state.get("reasonCode")) == RAN_TOO_LONG:
                job.state = "ERROR"
                job.note += " IBM stopped it at its time limit, so retry it with a larger budget."
        if job.state not in WAITING:
            with suppress(QiskitError):  # without a bill, the estimate stands
                usage = self._remote(job).metrics().get("usage") or {}
                if usage.get("status", "pending") != "pending":
                    job.billed_units = usage.get("value")
                    job.billed_seconds = usage.get("qpu_charge_time_seconds")
                    if job.billed_units == 0:  # zero units are zero seconds at any rate
                        job.billed_seconds = job.billed_seconds or 0

    def cancel(self, job: QpuJob) -> None:
        purpose = f"cancel job {job.id}"
        with talking_to(self._service, purpose), suppress(RuntimeInvalidStateError, RuntimeJobNotFound):
            self._remote(job).cancel()  # one that has just finished cannot be cancelled

    def counts(self, job: QpuJob, plan: Plan) -> Counts | None:
        """None if the service has no complete result."""
        with talking_to(self._service, f"fetch the result of job {job.id}"):
            try:
                result = self._remote(job).result()
            except ValueError:  # the client cannot decode it
                return None
        tiles, rounds, parts = len(plan.layout), plan.chunks[job.chunk].rounds, []
        for tile in range(tiles):
            bits = getattr(result[0].data, f"tile{tile}", None) if result else None
            if bits is None or bits.shape != (rounds,) or not bits.num_shots:
                return None
            tally = _count_outcomes(bits) if plan.method.joint else _count_each_qubit(bits)
            parts.append(tally._replace(cell=tally.cell * tiles + tile))
        return Counts.joined(parts)


def _count_outcomes(bits: Any) -> Counts:
    """All rounds at once: each shot becomes one integer, with its round above its bits."""
    seen = np.arange(bits.size)[:, None] << bits.num_bits
    for place, byte in enumerate(np.moveaxis(bits.array, -1, 0)[::-1]):
        seen = seen | byte.astype(np.int64) << 8 * place
    distinct, times = np.unique(seen, return_counts=True)
    return Counts(distinct >> bits.num_bits, distinct % 2**bits.num_bits, times)


def _count_each_qubit(bits: Any) -> Counts:
    ones = bits.to_bool_array(order="little").sum(axis=1)
    table = np.stack([bits.num_shots - ones, ones], axis=-1).reshape(len(ones), -1)
    rounds, outcomes = np.nonzero(table)
    return Counts(rounds, outcomes, table[rounds, outcomes])
