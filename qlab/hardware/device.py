"""Jobs on an IBM device, through `QiskitRuntimeService` and `Sampler`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
from qiskit_ibm_runtime import Batch, Sampler, Session
from qiskit_ibm_runtime.exceptions import IBMRuntimeError, RuntimeInvalidStateError, RuntimeJobNotFound
from qiskit_ibm_runtime.utils.default_session import get_cm_session
from qiskit_ibm_runtime.utils.validations import validate_isa_circuits
from requests.adapters import HTTPAdapter

from qlab.hardware.account import connect, instance_mark, talking_to, without_token
from qlab.hardware.counts import Counts
from qlab.hardware.errors import BudgetError, ServiceError
from qlab.hardware.ledger import WAITING, Job
from qlab.hardware.runplan import Plan


class DeviceJobs:
    def __init__(self, plan: Plan, service: Any = None) -> None:
        self._plan, self._tag = plan, f"qlab-{plan.run_id}"
        self._service = service or connect()
        self._instance = self._paying_instance()
        if service is None and self._service.active_account().get("instance") != self._instance:
            self._service = connect(instance=self._instance)
        self._session: Any = None
        self._listed: dict[str, Any] = {}

    def _paying_instance(self) -> str:
        with talking_to(self._service, "list the account's instances"):
            for instance in self._service.instances():
                if instance_mark(instance["crn"]) == self._plan.instance:
                    return str(instance["crn"])
        raise ServiceError(
            "This run belongs to an IBM instance that the current account cannot use. "
            "Use the account that submitted it."
        )

    @cached_property
    def _backend(self) -> Any:
        """The device, once it is known that a job sent now would be valid and billed as planned."""
        if get_cm_session() is not None:
            raise ValueError(
                "An open Session or Batch would take over these jobs and their billing. "
                "Submit outside its `with` block, and pass mode='batch' or mode='session'."
            )
        with talking_to(self._service, f"use {self._plan.backend}"):
            # Sampler looks the device up by name again, and sends to the first instance that has it.
            backend = self._service.backend(self._plan.backend)
            if backend._instance != self._instance:
                raise ValueError(
                    f"IBM's client would send the jobs to another instance that also has {backend.name}. "
                    "Name the instance when you open the service: QiskitRuntimeService(instance=...)."
                )
            validate_isa_circuits([self._plan.circuit], backend.target)  # the chip may have changed
            backend.check_faulty(self._plan.circuit)
        return backend

    def require_quota(self, seconds: float) -> None:
        """IBM's client only warns when the quota is used up, and lets the job wait for more."""
        with talking_to(self._service, "read the remaining quota"):
            usage = self._backend.service.usage()
        left = 0 if usage.get("usage_limit_reached") else usage.get("usage_remaining_seconds", np.inf)
        if seconds > left:
            raise BudgetError(
                f"The IBM instance has {left:,.0f} QPU seconds of quota left, and the jobs need about "
                f"{seconds:,.0f}. Resume this run when there is more, or plan a smaller one in a new folder."
            )

    def open_session(self, seconds: int) -> str | None:
        mode = self._plan.inputs.options.mode
        if mode == "job":
            return None
        with talking_to(self._service, f"open a {mode} (the Open plan has batches, but no sessions)"):
            # A session bills wall time, so the budget is its lifetime. A batch bills as jobs do.
            self._session = Session(self._backend, seconds) if mode == "session" else Batch(self._backend)
        return self._session.session_id

    def close_session(self, session: str) -> None:
        """It takes no more jobs, and ends when those that it has are done."""
        with talking_to(self._service, "close the batch or session"):
            self._service._get_api_client(self._instance).close_session(session)

    def send(self, job: Job) -> str:
        tags = ["qlab", self._tag, f"{self._tag}-{job.chunk}-{job.attempt}"]
        options = {"max_execution_time": job.limit_seconds, "environment": {"job_tags": tags}}
        pub = self._plan.circuit, self._plan.bindings(job.chunk), self._plan.inputs.options.shots
        with talking_to(self._service, "submit a job"), self._without_repeats():
            return str(Sampler(mode=self._session or self._backend, options=options).run([pub]).job_id())

    @contextmanager
    def _without_repeats(self) -> Iterator[None]:
        """The client posts a job again after a gateway error, although IBM may have accepted the first."""
        http = self._service._get_api_client(self._instance)._session
        adapter = http.get_adapter(f"{http.base_url}/jobs")
        usual, adapter.max_retries = getattr(adapter, "max_retries", None), HTTPAdapter().max_retries
        try:
            yield
        finally:
            adapter.max_retries = usual

    def find(self) -> list[tuple[int, int, str]]:
        """The chunk, attempt and id of every job that IBM has with this run's tag."""
        with talking_to(self._service, "list the run's jobs"):
            jobs = self._service.jobs(limit=None, job_tags=[self._tag], instance=self._instance)
        self._listed = {job.job_id(): job for job in jobs}
        return [
            (int(match[1]), int(match[2]), id)
            for id, job in self._listed.items()
            for tag in job.tags or ()
            if (match := re.fullmatch(rf"{self._tag}-(\d+)-(\d+)", tag))
        ]

    def _remote(self, job: Job) -> Any:
        return self._listed.get(str(job.id)) or self._service.job(job.id)

    def refresh(self, job: Job) -> None:
        with talking_to(self._service, f"read the state of job {job.id}"):
            try:
                remote = self._remote(job)
            except RuntimeJobNotFound:
                job.state, job.note = "MISSING", "IBM no longer has this job."
                return
            state = remote.status()
            job.state = state if state in ("RUNNING", "DONE", "ERROR", "CANCELLED") else "QUEUED"
            job.note = without_token(self._service, remote.error_message()) if state == "ERROR" else ""
        if job.state not in WAITING:
            with suppress(IBMRuntimeError):  # without a bill, the estimate stands
                usage = remote.metrics().get("usage", {})
                if usage.get("status", "pending") != "pending":
                    job.billed_seconds = usage.get("qpu_charge_time_seconds")

    def cancel(self, job: Job) -> None:
        purpose = f"cancel job {job.id}"
        with talking_to(self._service, purpose), suppress(RuntimeInvalidStateError, RuntimeJobNotFound):
            self._remote(job).cancel()  # one that has just finished cannot be cancelled

    def counts(self, job: Job) -> Counts | None:
        """None if the service has no complete result."""
        with talking_to(self._service, f"fetch the result of job {job.id}"):
            try:
                result = self._remote(job).result()
            except ValueError:  # the client cannot decode it
                return None
        tiles, rounds, width = len(self._plan.layout), self._plan.chunks[job.chunk].rounds, self._plan.width
        parts = []
        for tile in range(tiles):
            bits = getattr(result[0].data, f"tile{tile}", None) if result else None
            if bits is None or bits.shape != (rounds,) or not bits.num_shots:
                return None
            seen = np.arange(rounds)[:, None] << width
            for place, byte in enumerate(np.moveaxis(bits.array, -1, 0)[::-1]):
                seen = seen | byte.astype(np.int64) << 8 * place
            distinct, times = np.unique(seen, return_counts=True)
            parts.append(Counts((distinct >> width) * tiles + tile, distinct % 2**width, times))
        return Counts.joined(parts)
