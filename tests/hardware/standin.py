"""A stand-in for IBM's service on loopback, which the real client classes talk to over HTTP."""

import base64
import json
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlparse

import numpy as np
from ibm_quantum_schemas.common import CompressedTensorModel
from qiskit_aer.primitives import SamplerV2
from qiskit_ibm_runtime.fake_provider import FakeGuadalupeV2, FakeManilaV2
from qiskit_ibm_runtime.fake_provider.executor.broadcast_sample import broadcast_sample
from qiskit_ibm_runtime.quantum_program.params_converters import QUANTUM_PROGRAM_PARAMS_CONVERTERS

TOKEN = "made-up-token-7f3a9c"
INSTANCES = [f"crn:v1:bluemix:public:quantum-computing:us-east:a/acc0unt:{name}::" for name in ("one", "two")]
CHIPS = {"ibm_manila": (FakeManilaV2, 9), "ibm_guadalupe": (FakeGuadalupeV2, 2)}  # and the queue's length
BILL, SECONDS_A_UNIT = 2, 50
INSTRUCTIONS = {"rz": 1, "sx": 2, "x": 2, "cx": 5, "cz": 5, "ecr": 5, "measure": 10, "barrier": 0, "delay": 1}


def loopback_only(resolve=socket.getaddrinfo):
    def guarded(host, *arguments, **keywords):
        if host != "127.0.0.1":
            raise AssertionError(f"The test tried to reach {host}.")
        return resolve(host, *arguments, **keywords)

    return guarded


class StandIn:
    def __init__(self):
        self.reset(time)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.standin = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {
            "QISKIT_IBM_TOKEN": TOKEN,
            "QISKIT_IBM_INSTANCE": INSTANCES[0],
            "QISKIT_IBM_URL": f"{address}/experimental",  # the client takes such an address as it is
            "IAM_URL": address,
            "GLOBAL_SEARCH_URL": address,
            "GLOBAL_CATALOG_URL": address,
            "USAGE_DATA_OPT_OUT": "True",
            "no_proxy": "*",
        }

    def reset(self, clock):
        self.clock, self.jobs, self.sessions, self.requests = clock, {}, {}, []
        self.usage = {"usage_limit_seconds": 600, "usage_consumed_seconds": 0}
        self.answers = []  # for the coming submissions: None, or (HTTP status, whether the job is made)
        self.on_accept = lambda: None
        self.listing_delay, self.refused_for_rate = 0, 0
        self.retry_after = None  # the header of a 429
        self.spoil = lambda bits: bits
        self.noise = None  # an Aer model
        self.miscount = 0  # added to the number of jobs that a listing says there are
        self.pricing, self.bills_in_seconds = "free", True
        self.faulty_qubits, self.dead_couplers = set(), set()  # marked as out of order; with an error of 1
        self.refusals = {}  # a lasting HTTP status, by method and path
        self.most_instructions = None  # for each qubit in a job
        self.batch_seconds = 600  # the Open plan's

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def finish(self, *ids, status="Completed", reason=None):
        for id in ids or [id for id, job in self.jobs.items() if job["state"]["status"] == "Queued"]:
            self.jobs[id]["state"] = {"status": status, "reason": reason}

    def run(self, seconds_for):
        """Each queued job takes `seconds_for(circuits, shots)`, and is stopped at its time limit."""
        for id, job in self.jobs.items():
            program = self.program(id)
            if seconds_for(program.items[0].size(), program.shots) > job["cost"]:
                job["state"] = {"status": "Cancelled", "reason": "Ran too long", "reason_code": 1305}
        self.finish()

    def qubits_used(self, id):
        circuit = self.program(id).items[0].circuit
        return {
            circuit.find_bit(qubit).index
            for step in circuit.data
            for qubit in step.qubits
            if step.name != "delay"
        }

    def states(self):
        return [job["state"]["status"] for job in self.jobs.values()]

    def program(self, id):
        converter = QUANTUM_PROGRAM_PARAMS_CONVERTERS["v2.0"]
        return converter.decoder(converter.model.model_validate(self.jobs[id]["params"]))[0]

    def answer(self, method, parts, query, body, instance):
        self.requests.append((method, *parts))
        if status := self.refusals.get((method, *parts)):
            return status, {"error": {"message": "Not allowed", "code": status}}
        match method, parts:
            case "POST", ["identity", "token"]:
                claims = json.dumps({"iat": int(time.time()), "exp": int(time.time()) + 3600}).encode()
                return 200, {"access_token": f"e30.{base64.urlsafe_b64encode(claims).decode()}.c2ln"}
            case "POST", ["v3", "resources", "search"]:
                found = {"service_plan_unique_id": "plan", "doc": {"extensions": {"a": 1}}, "tags": []}
                return 200, {"items": [found | {"crn": crn, "name": crn[-5:-2]} for crn in INSTANCES]}
            case "GET", ["plan"]:
                return 200, {"metadata": {"pricing": {"type": self.pricing}}}
            case "GET", ["instances", "usage"]:
                return 200, self.usage
            case "GET", ["backends"]:
                online = {"status": {"name": "online"}, "qubits": 5}
                return 200, {
                    "devices": [online | {"name": n, "queue_length": c[1]} for n, c in CHIPS.items()]
                }
            case "GET", ["backends", _, "status"]:
                return 200, {"state": True, "status": "active"}
            case "GET", ["backends", name, part]:
                chip = CHIPS[name][0]
                file = chip.conf_filename if part == "configuration" else chip.props_filename
                stored = json.loads(Path(chip.dirname, file).read_text()) | {"backend_name": name}
                return 200, stored if part == "configuration" else self._with_faults(stored)
            case "POST", ["sessions"]:
                self.sessions[id := f"session{len(self.sessions)}"] = json.loads(body) | {
                    "accepting_jobs": True
                }
                return 200, {"id": id}
            case "PATCH", ["sessions", id]:
                self.sessions[id] |= json.loads(body)
                return 200, {}
            case "POST", ["jobs"]:
                return self._submit(json.loads(body), instance)
            case "GET", ["jobs"]:
                return self._search(query, instance)
            case _, ["jobs", id, *rest] if id in self.jobs and self.jobs[id]["instance"] == instance:
                return self._job(id, rest)
        return 404, {"error": {"message": "Not found", "code": 404}}

    def _with_faults(self, properties):
        for qubit in self.faulty_qubits:
            entries = properties["qubits"][qubit]
            entries.append(entries[0] | {"name": "operational", "unit": "", "value": 0})
        for gate in properties["gates"]:
            for entry in gate["parameters"]:
                if entry["name"] == "gate_error" and tuple(sorted(gate["qubits"])) in self.dead_couplers:
                    entry["value"] = 1
        return properties

    def _validate(self, id):
        """Fail a job that IBM's validation would, or one that comes after its batch's or session's end."""
        job = self.jobs[id]
        if session := self.sessions.get(job.get("session_id")):
            started = session.setdefault("started", self.clock.time())  # the queue is empty
            if self.clock.time() - started > (session.get("max_ttl") or self.batch_seconds):
                self.finish(id, status="Failed", reason="The session has ended")
        if self.most_instructions:
            (item,) = self.program(id).items
            busiest = max(
                sum(INSTRUCTIONS[step.name] for step in item.circuit.data if qubit in step.qubits)
                for qubit in item.circuit.qubits
            )
            if (busiest + 50 + 17) * item.size() > self.most_instructions:
                self.finish(id, status="Failed", reason="Too many instructions")

    def _submit(self, job, instance):
        status, made = (self.answers.pop(0) if self.answers else None) or (200, True)
        if sum(self.clock.time() - other["at"] < 60 for other in self.jobs.values()) >= 5:
            self.refused_for_rate += 1
            status, made = 429, False
        if made:
            id = f"job{sum(request == ('POST', 'jobs') for request in self.requests)}"
            queued = {"id": id, "state": {"status": "Queued"}, "program": {"id": job["program_id"]}}
            self.jobs[id] = job | queued | {"instance": instance, "at": self.clock.time()}
            self._validate(id)
            self.on_accept()
        if status == 200:
            return 200, {"id": id, "backend": job["backend"]}
        return status, {"error": {"message": f"Refused for key {TOKEN}", "code": status}}

    def _search(self, query, instance):
        found = [
            _without_inputs(job)
            for job in list(self.jobs.values())[::-1]
            if job["instance"] == instance
            and set(query["tags"]) <= set(job["tags"])
            and self.clock.time() - job["at"] >= self.listing_delay
        ]
        start = int(query.get("offset", [0])[0])
        return 200, {
            "jobs": found[start : start + min(10, int(query["limit"][0]))],
            "count": len(found) + self.miscount,
        }

    def _job(self, id, rest):
        job = self.jobs[id]
        status = job["state"]["status"]
        match rest:
            case ["cancel"]:
                if status not in ("Queued", "Running"):
                    return 409, {}
                self.finish(id, status="Cancelled")
            case ["metrics"]:
                seconds = BILL * (status != "Cancelled")
                bill = {"status": "complete", "unit": "resource_units", "value": seconds / SECONDS_A_UNIT}
                if self.bills_in_seconds:
                    bill["qpu_charge_time_seconds"] = seconds
                return 200, {"usage": bill}
            case ["results"]:
                return 200, self._results(id) if status == "Completed" and not job.get("empty") else None
        return 200, _without_inputs(job)

    def _results(self, id):
        """What was sent is decoded and run on Aer, without noise unless `noise` or `spoil` adds it."""
        program = self.program(id)
        (item,) = program.items
        flips = {}
        if hasattr(item, "samplex"):  # twirled, so the service draws the random circuits
            item.samplex.finalize()
            flips = broadcast_sample(
                item.samplex, item.samplex_arguments, item.shape, np.random.default_rng(0)
            )
        values = flips.pop("parameter_values") if flips else item.circuit_arguments
        sampler = SamplerV2(seed=1, options={"backend_options": {"noise_model": self.noise}})
        data = sampler.run([(item.circuit, values, program.shots)]).result()[0].data
        bits = {name: self.spoil(array.to_bool_array(order="little")) for name, array in data.items()} | flips
        tensors = {
            n: CompressedTensorModel.from_numpy(np.ascontiguousarray(b)).model_dump() for n, b in bits.items()
        }
        return {
            "schema_version": "v2.0",
            "data": [{"results": tensors, "metadata": {}}],
            "metadata": {"chunk_timing": []},
            "passthrough_data": program.passthrough_data,
            "semantic_role": program._semantic_role,
        }


def _without_inputs(job):
    return {name: value for name, value in job.items() if name != "params"}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # a connection for each request would take most of the tests' time
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # the client may have been killed
            super().handle()

    def respond(self):
        address = urlparse(self.path)
        parts = address.path.removeprefix("/experimental").strip("/").split("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.standin.answer(
            self.command, parts, parse_qs(address.query), body, self.headers.get("Service-CRN")
        )
        if status == 0:  # the connection drops without an answer
            self.close_connection = True
            return
        content = b"" if answer is None else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        if status == 429 and self.server.standin.retry_after:
            self.send_header("Retry-After", self.server.standin.retry_after)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PATCH = respond

    def log_message(self, *arguments):
        pass
