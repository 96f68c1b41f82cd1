"""Backends by name, and jobs on IBM's devices. The token stays inside IBM's client, and out of every message.

Private names of the client are used in `instance_of` and for `DeviceJobs._api`. Its version is bounded,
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
from qiskit_aer import AerSimulator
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
from qlab.hardware.models import AerModel
from qlab.hardware.planning import DECOUPLING, MAX_JOBS, RETIRED, Plan

LEAST_BUSY = "least_busy"
IBM_STATUSES = {"running": "RUNNING", "completed": "DONE", "failed": "ERROR", "cancelled": "CANCELLED"}
RAN_TOO_LONG = 1305  # IBM's code for a job that it stopped at its time limit
PAID_PLANS = ("paygo", "paid", "subscription")  # only these can be without a limit
PAGE_JOBS, MOST_LISTED = 100, 20 * MAX_JOBS
FAKES = {fake.backend_name: fake for fake in vars(fake_provider).values() if hasattr(fake, "backend_name")}


def get_backend(backend: Any, qubits: int = 1, service: Any = None) -> Any:
    """The backend that a name, a noise model or an error rate stands for.

    Parameters
    ----------
    backend : str, backend, NoiseModel, AerSimulator or float
        As in `submit`. Only `ibm_…` and `least_busy` use the network, so a mistyped model never reaches
        a device.
    qubits : int
        The width that `least_busy` or a bare noise model must have.
    service : QiskitRuntimeService, optional
        Another account than the saved default.

    Examples
    --------
    >>> get_backend("fake_manila").num_qubits
    5
    """
    if isinstance(backend, IBMBackend | FakeBackendV2 | GenericBackendV2):
        return backend
    if isinstance(backend, NoiseModel | AerSimulator | Real):
        return AerModel(backend, qubits)
    if not isinstance(backend, str):
        raise ValueError(
            "backend must be a name such as 'fake_torino', a fake backend, an Aer NoiseModel or "
            "AerSimulator, an error rate or a backend of QiskitRuntimeService; "
            f"got a {type(backend).__name__}. "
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
    if is_device(backend):
        return recalibrated(backend), instance_of(backend)
    return backend, None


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
        self._instance = paying["crn"]
        self._is_paid = paying.get("pricing_type") in PAID_PLANS
        if service is None and self._service.active_account().get("instance") != self._instance:
            self._service = connect(instance=self._instance)
        clients = self._service._get_api_clients()
        if self._instance not in clients:
            clients[self._instance] = self._service._create_new_cloud_api_client(self._instance)
        # For what no public call does: post a job just once, list within bounds, read one instance's usage.
        self._api = clients[self._instance]
        self._session: Any = None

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
            usage = self._api.cloud_usage()
        units = _left(usage, "limit", "ru")
        used_up = 0 if usage.get("usage_limit_reached") or units == 0 else None
        known = [left for left in (_left(usage, "limit", "seconds"), used_up, stated) if left is not None]
        if known and seconds > min(known):
            raise BudgetError(
                f"The IBM instance has {min(known):,.0f} QPU seconds of quota left, and the jobs may need "
                f"{seconds:,.0f}. Resume this run when there is more, or plan a smaller one in a new folder."
            )
        # An allocation that is not set as a limit may be exceeded, so it can only vouch for a run.
        allocated = _left(usage, "allocation", "seconds") or 0
        reports_usage = "usage_consumed_seconds" in usage or "usage_consumed_ru" in usage
        unlimited = self._is_paid and reports_usage and units is None
        if not (known or unlimited or seconds <= allocated):
            raise BudgetError(
                f"IBM reports no limit in seconds for this instance, so it is not known whether "
                f"{seconds:,.0f} QPU seconds are left. Resource units have no fixed rate, and an allocation "
                "may be exceeded. Look at the instance's page, and state how many seconds are left: "
                f"{spell(quota_seconds=int(seconds))} or more lets the jobs go."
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
            "dynamical_decoupling": DECOUPLING | {"enable": plan.inputs.decoupling},
            "twirling": {
                "enable_gates": plan.inputs.twirl_gates,
                "enable_measure": plan.inputs.twirl_measurements,
                "num_randomizations": plan.randomisations,
                "strategy": "active",  # gates on idle qubits would only add errors
            },
        }
        pub = plan.circuit, plan.bindings(job.chunk), plan.shots(job.chunk)
        with talking_to(self._service, "submit a job"), self._without_repeats():
            return str(Sampler(mode=self._session or self.backend, options=options).run([pub]).job_id())

    @contextmanager
    def _without_repeats(self) -> Iterator[None]:
        """The client posts a job again after a gateway error, although IBM may have accepted the first."""
        http = self._api._session
        adapter = http.get_adapter(f"{http.base_url}/jobs")
        usual = getattr(adapter, "max_retries", None)
        adapter.max_retries = HTTPAdapter().max_retries
        try:
            yield
        finally:
            adapter.max_retries = usual

    def find(self) -> list[QpuJob]:
        """Every job that IBM has with this run's tag."""
        return [
            QpuJob(int(match[1]), int(match[2]), "QUEUED", id, revision=match[3])
            for id, tags in self._listing().items()
            for tag in tags
            if (match := re.fullmatch(rf"{self._tag}-(\d+)-(\d+)-?([0-9a-f]*)", tag))
        ]

    def _listing(self) -> dict[str, list[str]]:
        """The tags of each job. It ends at a page without a new job, as the service's count can be wrong."""
        tags: dict[str, list[str]] = {}
        while len(tags) <= MOST_LISTED:
            with talking_to(self._service, "list the run's jobs"):
                page = self._api.jobs_get(limit=PAGE_JOBS, skip=len(tags), job_tags=[self._tag])["jobs"]
            if all(job["id"] in tags for job in page):
                return tags
            tags |= {job["id"]: job.get("tags") or [] for job in page}
        raise ServiceError(f"IBM lists more than {MOST_LISTED:,} jobs of this run, which cannot be right.")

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
        job.state = IBM_STATUSES.get(state["status"].lower(), "QUEUED")
        job.note = ""
        if job.state in ("ERROR", "CANCELLED"):
            job.note = _without_token(self._service, state.get("reason") or "")
            if (state.get("reason_code") or state.get("reasonCode")) == RAN_TOO_LONG:
                job.state = "ERROR"
                job.note += " IBM stopped it at its time limit, so retry it with a larger budget."
        if job.state not in WAITING:
            with suppress(QiskitError):  # without a bill, the estimate stands
                _record_bill(job, self._api.job_metadata(job.id).get("usage") or {})

    def cancel(self, job: QpuJob) -> None:
        purpose = f"cancel job {job.id}"
        with talking_to(self._service, purpose), suppress(RuntimeInvalidStateError, RuntimeJobNotFound):
            self._service.job(job.id).cancel()  # one that has just finished cannot be cancelled

    def counts(self, job: QpuJob, plan: Plan) -> Counts | None:
        """None if the service has no complete result."""
        with talking_to(self._service, f"fetch the result of job {job.id}"):
            try:
                result = self._service.job(job.id).result()
            except ValueError:  # the client cannot decode it
                return None
        tiles, rounds = len(plan.layout), plan.chunks[job.chunk].rounds
        parts = []
        for tile in range(tiles):
            bits = getattr(result[0].data, f"tile{tile}", None) if result else None
            if bits is None or bits.shape != (rounds,) or not bits.num_shots:
                return None
            tally = _count_outcomes(bits) if plan.method.joint else _count_each_qubit(bits)
            parts.append(tally._replace(cell=tally.cell * tiles + tile))
        return Counts.joined(parts)


def _left(usage: dict[str, Any], bound: str, unit: str) -> float | None:
    """What an instance's limit or allocation leaves, in seconds or in resource units, if it has one."""
    total = usage.get(f"usage_{bound}_{unit}")
    return None if total is None else max(total - (usage.get(f"usage_consumed_{unit}") or 0), 0)


def _record_bill(job: QpuJob, usage: dict[str, Any]) -> None:
    if usage.get("status", "pending") == "pending":
        return
    job.billed_units = usage.get("value")
    job.billed_seconds = usage.get("qpu_charge_time_seconds")
    if job.billed_units == 0:  # zero units are zero seconds at any rate
        job.billed_seconds = job.billed_seconds or 0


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
