"""A request, and its plan: where the circuit sits, how it is cut into jobs, and what they cost."""

import io
import json
import secrets
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit, qpy
from qiskit.exceptions import QiskitError

from qlab import quantum
from qlab._base.advice import InputError
from qlab._base.checks import require_choice, require_count
from qlab._base.storage import read_arrays, write_arrays
from qlab._base.workers import blocks
from qlab.hardware import circuits, tomography
from qlab.hardware.methods import METHODS, Chunk, Method

VERSION = 2
OPTIONS = ("method", "shots", "qubits", "tiles", "mode", "max_executions", "test_only", "seed")
SPENDING_LIMITS = ("budget_seconds", "quota_seconds")
ARRAYS = ("angles", "train", "test", "known_states")
RETIRED = ("torino", "algiers", "cairo", "kyoto")  # the malware paper's four devices
PAPER_SECONDS_PER_JOB, PAPER_SHOTS = 15, 1000  # in "Quantum Computing Methods for Malware Detection"

# IBM's formula is 2 s a sub-job, and 0.00035 s an execution at the usual delay.
SUB_JOB_SECONDS, USUAL_REP_DELAY, CIRCUIT_ALLOWANCE = 2, 250e-6, 100e-6
# IBM does not say how it splits a job, so a time limit allows a sub-job for every 300 circuits.
ROUNDS_PER_SUB_JOB, OVERRUN = 300, 1.2

# IBM's limits for one job, with the control-system instructions that it counts for each operation.
MAX_EXECUTIONS = 10_000_000
MAX_JOB_SECONDS, MAX_INSTRUCTIONS, MAX_TWO_QUBIT_GATES = 3 * 3600, 26_800_000, 5_000_000
INSTRUCTIONS = {"barrier": 0, "rz": 1, "sx": 2, "x": 2, "measure": 10}
OTHER_INSTRUCTIONS, START_INSTRUCTIONS = 5, 50 + 17  # two-qubit gates; initialisation and a reset

ROUNDING = 1e-9  # an encoder that is fitted again on another machine differs by less

# Our own limits.
MAX_JOBS, MAX_PAIRS = 1000, 10_000_000
MAX_QUBITS = {"pairs": 40, "states": tomography.MAX_QUBITS}
MAX_BOUND_VALUES = 2_000_000  # 16 MB a request
MAX_RESULT_BITS = 200_000_000  # the client decodes each into a byte


@dataclass(eq=False)
class Request:
    """What the user asked for, in a form that can be stored and compared with a later request."""

    backend: str
    width: int
    structure: str  # with `angles`, the circuit's fingerprint
    angles: np.ndarray
    train: np.ndarray
    test: np.ndarray
    bandwidth: float = 1.0
    gamma: float | None = None  # of a projected kernel
    method: str = "pairs"
    shots: int = PAPER_SHOTS  # for each pair, or for each basis of each row
    qubits: list[int] | None = None  # the physical qubits to choose from
    tiles: int = 1  # the most copies side by side
    mode: str = "job"
    max_executions: int = MAX_EXECUTIONS
    test_only: bool = False  # for new rows against a model that is trained already
    seed: int = 0  # of a noise model's shots
    reference: str = ""  # where `known_states` are from
    known_states: np.ndarray = field(default_factory=lambda: np.empty(0))  # of training rows not measured

    def __post_init__(self) -> None:
        for name, least in (("shots", 1), ("tiles", 1), ("seed", 0)):
            setattr(self, name, require_count(name, getattr(self, name), least))
        self.max_executions = require_count("max_executions", self.max_executions, most=MAX_EXECUTIONS)
        self.qubits = check_qubits(self.qubits)
        require_choice("method", self.method, METHODS)
        require_choice("mode", self.mode, ("job", "batch", "session"))
        if not isinstance(self.test_only, bool) or (self.test_only and not len(self.test)):
            raise ValueError(f"test_only must be True or False, and needs test rows; got {self.test_only!r}.")
        if self.width > MAX_QUBITS.get(self.method, self.width):
            raise ValueError(
                f"The method {self.method} takes at most {MAX_QUBITS[self.method]} qubits; got {self.width}. "
                f"Pairs take {MAX_QUBITS['pairs']}, and a projected kernel can be measured at any width."
            )


def check_qubits(qubits: ArrayLike | None) -> list[int] | None:
    if qubits is None:
        return None
    named = [require_count("Each of qubits", qubit, 0) for qubit in np.ravel(qubits).tolist()]
    if len(set(named)) < len(named):
        raise ValueError(f"qubits names a qubit twice: {named}.")
    return sorted(named)


def as_kernel(kernel: Any, method: str | None = None) -> Any:
    """The kernel itself, or that of a circuit at a bandwidth of 1."""
    if hasattr(kernel, "fit"):
        raise TypeError("This takes a kernel or a circuit. For a classifier, use svm.MeasuredClassifier.")
    if isinstance(kernel, quantum.Kernel):
        return kernel
    return quantum.ProjectedKernel(kernel) if method == "projected" else quantum.FidelityKernel(kernel)


def make_request(kernel: Any, X_train: Any, X_test: Any, backend: str, **options: Any) -> Request:
    """An option that is None takes its default, which may follow from the kernel."""
    for name in options:
        require_choice("option", name, (*OPTIONS, *SPENDING_LIMITS, "reference"))
        if name in SPENDING_LIMITS:
            raise ValueError(f"This call spends no quota, so it takes no {name}. Give that to submit.")
    given = {name: value for name, value in options.items() if name in OPTIONS and value is not None}
    method, projected = given.get("method"), isinstance(kernel, quantum.ProjectedKernel)
    if method == ("pairs" if projected else "projected"):
        problem = f"The method {method} does not measure a {type(kernel).__name__}."
        raise InputError(problem, {"method": "states"})
    if method is None or (projected and method == "states"):
        given["method"] = "projected" if projected else "pairs"
    if given["method"] == "states":  # a fidelity kernel's own shots are those of a pair
        given.setdefault("shots", tomography.usual_shots(kernel.circuit.num_qubits))
    given.setdefault("shots", kernel.shots or PAPER_SHOTS)
    return Request(backend, **_describe(kernel, X_train, X_test), **given)


def _describe(kernel: Any, X_train: Any, X_test: Any) -> dict[str, Any]:
    """The fields of a request that say which matrices are wanted."""
    from qlab.quantum.states import check_angles  # it loads the simulators, which collecting does not need

    if np.size(X_train) == 0:
        raise ValueError("X_train has no rows.")
    columns = kernel.num_features
    train = check_angles(X_train, columns, "X_train")
    test = train[:0] if X_test is None or np.size(X_test) == 0 else check_angles(X_test, columns, "X_test")
    structure, angles = circuits.fingerprint(kernel.circuit, kernel.bandwidth * np.vstack([train, test]))
    return {
        "width": kernel.circuit.num_qubits,
        "structure": structure,
        "angles": angles,
        "train": train.copy(),
        "test": test.copy(),
        "bandwidth": float(kernel.bandwidth),
        "gamma": float(kernel.gamma) if isinstance(kernel, quantum.ProjectedKernel) else None,
    }


def same_rows(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=ROUNDING, atol=ROUNDING)


def find_rows(rows: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Each row's position, or -1 if it is absent."""
    from scipy.spatial import KDTree  # slow to load

    distances, positions = KDTree(among).query(rows, p=np.inf)
    return np.where(distances <= ROUNDING * (1 + np.abs(rows).max()), positions, -1)


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Where the circuit runs, in how many jobs and at what cost. `print` it for a summary."""

    inputs: Request
    run_id: str
    backend: str
    instance: str | None  # a hash of the IBM instance that pays; None for a noise model
    layout: list[list[int]]  # the physical qubits of each tile
    survival: list[float]  # each tile's chance of a shot without an error, by the calibration
    depth: int
    two_qubit_gates: int  # on one tile
    seconds_per_execution: float
    qpy: bytes
    readout: list[list[float]] = field(default_factory=list)  # each tile's errors, by the calibration
    chunks: list[Chunk] = field(default_factory=list)
    noise: dict[str, np.ndarray] = field(default_factory=dict)  # of a model: see `noise.with_noise`
    prices: dict[str, int] = field(default_factory=dict)  # QPU seconds by each method, from `hardware.plan`
    revision: str = ""  # set when failed qubits have made a run move to others

    @property
    def on_device(self) -> bool:
        return self.instance is not None

    @property
    def origin(self) -> str:
        return f"device {self.backend}" if self.on_device else f"noise model {self.backend}"

    @cached_property
    def method(self) -> Method:
        return METHODS[self.inputs.method](self.inputs)

    @cached_property
    def circuit(self) -> QuantumCircuit:
        """The transpiled template that every job runs."""
        return qpy.load(io.BytesIO(self.qpy))[0]

    @property
    def jobs(self) -> int:
        return len(self.chunks)

    @property
    def qpu_seconds(self) -> int:
        return sum(map(self.seconds, range(self.jobs)))

    @property
    def budget_seconds(self) -> int:
        """The least budget that `submit` accepts: the estimate, with room for each job to run over."""
        return sum(map(self.safe_seconds, range(self.jobs)))

    @property
    def executions(self) -> int:
        return sum(chunk.rounds * self.shots(index) for index, chunk in enumerate(self.chunks))

    @property
    def paper_jobs(self) -> int:
        """The jobs of the paper's way, which has one for each kernel entry."""
        train, test = len(self.inputs.train), len(self.inputs.test)
        return train * test + (0 if self.inputs.test_only else train * (train - 1) // 2)

    @property
    def paper_seconds(self) -> int:
        return self.paper_jobs * PAPER_SECONDS_PER_JOB

    def shots(self, chunk: int) -> int:
        """The shots asked for, or fewer if the chunk was moved to fewer tiles and would outgrow a job."""
        most = min(MAX_EXECUTIONS, int(MAX_JOB_SECONDS / 2 / self.seconds_per_execution))
        return min(self.inputs.shots, most // self.chunks[chunk].rounds)

    def seconds(self, chunk: int) -> int:
        executions = self.chunks[chunk].rounds * self.shots(chunk)
        return ceil(SUB_JOB_SECONDS + round(executions * self.seconds_per_execution, 6))

    def safe_seconds(self, chunk: int) -> int:
        """The least time limit for a job. IBM bills a job that it stops, and returns nothing of it."""
        sub_jobs = ceil(self.chunks[chunk].rounds / ROUNDS_PER_SUB_JOB)
        return ceil(OVERRUN * self.seconds(chunk)) + SUB_JOB_SECONDS * sub_jobs

    def bindings(self, chunk: int) -> np.ndarray:
        """The job's parameter values: a row for each round, a column for each of `circuit.parameters`."""
        values = self.method.values(self.chunks[chunk], len(self.layout))
        return values.reshape(len(values), -1)[:, [parameter.index for parameter in self.circuit.parameters]]

    def has_rows(self, X_train: np.ndarray, X_test: np.ndarray) -> bool:
        return same_rows(self.inputs.train, X_train) and same_rows(self.inputs.test, X_test)

    def require_for(self, kernel: Any, X_train: ArrayLike, X_test: ArrayLike | None = None) -> None:
        """Refuse unless the run is of this kernel and these rows, so that labels cannot be mismatched."""
        wanted = _describe(as_kernel(kernel, self.inputs.method), X_train, X_test)
        self.require_same(replace(self.inputs, **wanted))

    def require_same(self, given: Request) -> None:
        stored = self.inputs
        found = [
            f"{name} ({getattr(stored, name)} there, {getattr(given, name)} here)"
            for name in ("backend", *OPTIONS, "bandwidth", "gamma", "reference")
            if getattr(stored, name) != getattr(given, name)
            and (name, given.backend) != ("backend", self.backend)  # the device that least_busy chose
        ]
        if not same_rows(stored.train, given.train):
            found.append("the training rows")
        if not same_rows(stored.test, given.test):
            found.append("the test rows")
        if stored.structure != given.structure or not (found or same_rows(stored.angles, given.angles)):
            found.append("the circuit")
        if found:
            raise ValueError(
                f"The stored run has other inputs. They differ in: {'; '.join(found)}. "
                "Nothing was sent or changed. A new run needs a new folder."
            )

    def costs(self) -> dict[str, Any]:
        """A row for a table of results, beside the paper's way of one job an entry."""
        shots = self.inputs.shots if self.inputs.method == "pairs" else PAPER_SHOTS
        one_job = SUB_JOB_SECONDS + shots * self.seconds_per_execution
        return {
            "size": f"{len(self.inputs.train)}/{len(self.inputs.test)}",
            "backend": self.origin,
            "method": self.inputs.method,
            "jobs": self.jobs,
            "qpu_seconds": self.qpu_seconds,
            "paper_jobs": self.paper_jobs,
            "unbatched_seconds": round(self.paper_jobs * one_job),
            "paper_seconds": self.paper_seconds,
            "two_qubit_gates": self.two_qubit_gates,
        }

    def summary(self) -> dict[str, str]:
        inputs, method, retired = self.inputs, self.method, self.backend.removeprefix("fake_") in RETIRED
        items = "distinct pairs at" if inputs.method == "pairs" else f"distinct rows × {method.bases} bases ×"
        prices = "; ".join(f"{name} {seconds:,} s" for name, seconds in self.prices.items())
        cheaper = min(self.prices, key=self.prices.__getitem__, default=None)
        lines = {
            "backend": f"{self.origin}, of a device that IBM has retired" if retired else self.origin,
            "method": f"{inputs.method}, at a bandwidth of {inputs.bandwidth:g}",
            "measured": f"{len(method):,} {items} {inputs.shots:,} shots",
            "training states": inputs.reference and f"not measured, but from {inputs.reference}",
            "physical qubits": " | ".join(" ".join(map(str, tile)) for tile in self.layout),
            "tiles side by side": str(len(self.layout)),
            "depth": str(self.depth),
            "two-qubit gates a tile": str(self.two_qubit_gates),
            "shots free of errors": f"{np.mean(self.survival):.0%}, by the calibration",
            "jobs": f"{self.jobs:,}, in {inputs.mode} mode",
            "estimated QPU time": f"{self.qpu_seconds:,} s",
            "least budget": f"{self.budget_seconds:,} s, with room to run over",
            "by each method": f"{prices}. The cheaper is {cheaper}" if len(self.prices) > 1 else "",
            "one job an entry": f"{self.paper_jobs:,} jobs: {self.costs()['unbatched_seconds']:,} s by the "
            f"same formula, or {self.paper_seconds:,} s at the paper's {PAPER_SECONDS_PER_JOB} s a job",
        }
        return {name: value for name, value in lines.items() if value}

    def __repr__(self) -> str:
        return "\n".join(f"{name:<24}{value}" for name, value in self.summary().items())

    def save(self, path: Path) -> None:
        stored = asdict(self)
        arrays = {name: stored["inputs"].pop(name) for name in ARRAYS}
        arrays |= {"qpy": np.frombuffer(stored.pop("qpy"), np.uint8)}
        arrays |= {f"noise {name}": channel for name, channel in stored.pop("noise").items()}
        write_arrays(path, VERSION, plan=np.array(json.dumps(stored)), **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays = read_arrays(path, VERSION, "Restore it from a copy; at IBM, its jobs carry the tag qlab.")
        stored = json.loads(arrays["plan"].item())
        asked = stored.pop("inputs") | {name: arrays[name] for name in ARRAYS if name in arrays}
        if arrays["format_version"] == 1:
            asked["width"] = stored.pop("width")
        asked |= asked.pop("options", {})  # older plans keep them apart
        return cls(
            inputs=Request(**asked),
            chunks=[Chunk(*chunk) for chunk in stored.pop("chunks")],
            qpy=arrays["qpy"].tobytes(),
            noise={name.removeprefix("noise "): arrays[name] for name in arrays if name.startswith("noise ")},
            **stored,
        )


def make_plan(circuit: QuantumCircuit, inputs: Request, backend: Any, instance: str | None = None) -> Plan:
    method, in_pairs = METHODS[inputs.method](inputs), inputs.method == "pairs"
    if in_pairs and len(method) > MAX_PAIRS:
        raise InputError(
            f"The rows have {len(method):,} pairs, and a run takes at most {MAX_PAIRS:,}. "
            "Use a few landmarks as the training rows, or measure each row once.",
            {"method": "states"},
        )
    templates = circuits.pair_templates(circuit) if in_pairs else circuits.row_templates(circuit)
    placed = _place_tiles(templates, method, backend, inputs.qubits, min(inputs.tiles, len(method)))
    plan = Plan(inputs, secrets.token_hex(5), backend.name, instance, **placed)
    return replace(plan, chunks=cut_into_chunks(method, len(plan.layout), _most_rounds(plan, method)))


def cut_into_chunks(method: Method, tiles: int, most_rounds: int) -> list[Chunk]:
    step = method.capacity(most_rounds) * tiles
    if len(method) > MAX_JOBS * step:
        raise ValueError(
            f"The run would need too many jobs, and the limit is {MAX_JOBS:,}. "
            "Use fewer rows or shots, more tiles, or a higher max_executions."
        )
    spans = [(span.start, span.stop) for span in blocks(len(method), step)]
    return [Chunk(start, stop, min(method.rounds(stop - start, tiles), most_rounds)) for start, stop in spans]


def recheck_placement(plan: Plan, backend: Any, qubits: list[int] | None = None) -> Plan:
    """The plan itself while its tiles still work by the backend's calibration, or its chunks placed anew."""
    method, tiles = plan.method, [circuits.tile_on(plan.circuit, on, backend.target) for on in plan.layout]
    still_good = all(
        method.signal(tile.survival) >= circuits.WORST_TILE * method.signal(planned)
        for tile, planned in zip(tiles, plan.survival, strict=True)
    )
    if still_good and (qubits is None or set().union(*plan.layout) <= set(qubits)):
        return plan
    shortest = min((tile.circuit for tile in tiles), key=lambda tile: (tile.num_qubits, tile.size()))
    placed = _place_tiles([shortest], method, backend, qubits or plan.inputs.qubits, len(tiles))
    chunks = plan.chunks
    if (count := len(placed["layout"])) < len(tiles):
        chunks = [Chunk(start, stop, method.rounds(stop - start, count)) for start, stop, _ in chunks]
    return replace(plan, **placed, chunks=chunks, revision=secrets.token_hex(3))


def _place_tiles(templates: list[Any], method: Method, backend: Any, pool: Any, tiles: int) -> dict[str, Any]:
    """The fields of a plan that follow from the qubits chosen."""
    from qiskit_ibm_runtime.utils.validations import validate_isa_circuits  # slow to load

    placed = circuits.place(templates, backend, pool, tiles, method.signal)
    whole = circuits.side_by_side(placed, backend.target.num_qubits, method.columns)
    validate_isa_circuits([whole], backend.target)
    configuration = backend.configuration() if hasattr(backend, "configuration") else None
    delay, duration = getattr(configuration, "default_rep_delay", None) or USUAL_REP_DELAY, 0.0
    with suppress(QiskitError):  # some models have no gate lengths
        duration = float(whole.estimate_duration(backend.target))
    qpy.dump(whole, serialised := io.BytesIO())
    return {
        "layout": [placement.qubits for placement in placed],
        "survival": [placement.survival for placement in placed],
        "readout": [placement.readout for placement in placed],
        "depth": whole.depth(),
        "two_qubit_gates": max(circuits.two_qubit_gates(placement.circuit) for placement in placed),
        "seconds_per_execution": delay + max(CIRCUIT_ALLOWANCE, duration),
        "qpy": serialised.getvalue(),
    }


def _most_rounds(plan: Plan, method: Method) -> int:
    """The rounds that fit in one job, by IBM's limits and ours on the size of a request and its result."""
    circuit, shots, least = plan.circuit, plan.inputs.shots, method.rounds(1, 1)
    instructions = Counter[Any]()
    for step in circuit.data:
        instructions.update(dict.fromkeys(step.qubits, INSTRUCTIONS.get(step.name, OTHER_INSTRUCTIONS)))
    busiest = START_INSTRUCTIONS + max(instructions.values())
    limits = {
        f"executions (max_executions is {plan.inputs.max_executions:,})": plan.inputs.max_executions // shots,
        "control-system instructions a qubit": MAX_INSTRUCTIONS // busiest,
        "two-qubit gates": MAX_TWO_QUBIT_GATES // max(1, plan.two_qubit_gates * len(plan.layout)),
        "running time": int(MAX_JOB_SECONDS / 2 / plan.seconds_per_execution) // shots,  # with room to spare
    }
    if min(limits.values()) < least:
        raise ValueError(
            f"Even the smallest job, of {least} circuits at {shots:,} shots, would exceed the limit on "
            f"{min(limits, key=limits.__getitem__)}. Use fewer shots or a shorter circuit."
        )
    by_result = MAX_RESULT_BITS // (circuit.num_clbits * shots)
    by_request = MAX_BOUND_VALUES // (circuit.num_parameters or 1)
    return max(least, min(*limits.values(), by_result, by_request))
