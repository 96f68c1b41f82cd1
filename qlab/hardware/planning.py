"""A plan: where a run's circuit sits, how it is cut into jobs, and what they cost. Nothing is sent."""

import io
import json
import secrets
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from qlab._base.storage import read_arrays, write_arrays
from qlab.hardware.methods import Chunk, Method
from qlab.hardware.request import MAX_EXECUTIONS, Inputs, Options, as_kernel, check_inputs, same_rows

VERSION = 2
ARRAYS = ("angles", "train", "test", "known_states")
RETIRED = ("torino", "algiers", "cairo", "kyoto")  # the malware paper's four devices
PAPER_SECONDS_PER_JOB = 15  # measured in "Quantum Computing Methods for Malware Detection"
PAPER_SHOTS = 1000

# IBM's formula is 2 s a sub-job, and 0.00035 s an execution at the usual delay.
SUB_JOB_SECONDS, USUAL_REP_DELAY, CIRCUIT_ALLOWANCE = 2, 250e-6, 100e-6
# IBM does not say how it splits a job, so a time limit allows a sub-job for every 300 circuits.
ROUNDS_PER_SUB_JOB, OVERRUN = 300, 1.2

# IBM's limits for one job, with the control-system instructions that it counts for each operation.
MAX_JOB_SECONDS, MAX_INSTRUCTIONS, MAX_TWO_QUBIT_GATES = 3 * 3600, 26_800_000, 5_000_000
INSTRUCTIONS = {"barrier": 0, "rz": 1, "sx": 2, "x": 2, "measure": 10}
OTHER_INSTRUCTIONS, START_INSTRUCTIONS = 5, 50 + 17  # two-qubit gates; initialisation and a reset

# Our own limits.
MAX_JOBS = 1000
MAX_BOUND_VALUES = 2_000_000  # 16 MB a request
MAX_RESULT_BITS = 200_000_000  # the client decodes each into a byte


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Where the circuit runs, in how many jobs and at what cost. `print` it for a summary."""

    inputs: Inputs
    run_id: str
    backend: str
    instance: str | None  # a hash of the IBM instance that pays; None for a noise model
    layout: list[list[int]]  # the physical qubits of each tile
    survival: list[float]  # each tile's chance of a shot without an error, by the calibration
    readout: list[list[float]]  # each tile's readout errors, by the calibration
    depth: int
    two_qubit_gates: int  # on one tile
    seconds_per_execution: float
    qpy: bytes
    chunks: list[Chunk] = field(default_factory=list)
    noise: dict[str, np.ndarray] = field(default_factory=dict)  # of a model: see `noise.channels`
    prices: dict[str, int] = field(default_factory=dict)  # QPU seconds by each method, from `hardware.plan`
    revision: str = ""  # names a placement that took over from the first

    @property
    def on_device(self) -> bool:
        return self.instance is not None

    @property
    def origin(self) -> str:
        return f"device {self.backend}" if self.on_device else f"noise model {self.backend}"

    @property
    def method(self) -> Method:
        return self.inputs.method

    @cached_property
    def circuit(self) -> Any:
        """The transpiled template that every job runs."""
        from qiskit import qpy

        return qpy.load(io.BytesIO(self.qpy))[0]

    @property
    def jobs(self) -> int:
        return len(self.chunks)

    @property
    def executions(self) -> int:
        return sum(self.shots(index) * chunk.rounds for index, chunk in enumerate(self.chunks))

    @property
    def qpu_seconds(self) -> int:
        return sum(map(self.seconds, range(self.jobs)))

    @property
    def budget_seconds(self) -> int:
        """The least budget that `submit` accepts: the estimate, with room for each job to run over."""
        return sum(map(self.safe_seconds, range(self.jobs)))

    @property
    def cheaper(self) -> str | None:
        """None for a submitted run's plan, which has not priced the other method."""
        return min(self.prices, key=self.prices.__getitem__, default=None)

    @property
    def paper_jobs(self) -> int:
        """With one job for each entry above the training diagonal, and for each test entry."""
        train, test = len(self.inputs.train), len(self.inputs.test)
        return train * test + (0 if self.inputs.options.test_only else train * (train - 1) // 2)

    @property
    def unbatched_seconds(self) -> int:
        """One job an entry, priced by the same formula as `qpu_seconds`."""
        shots = self.inputs.options.shots if self.method.name == "pairs" else PAPER_SHOTS
        return round(self.paper_jobs * (SUB_JOB_SECONDS + shots * self.seconds_per_execution))

    @property
    def paper_seconds(self) -> int:
        """One job an entry, at the time that the paper measured for a job."""
        return self.paper_jobs * PAPER_SECONDS_PER_JOB

    def shots(self, chunk: int) -> int:
        """As asked, unless the chunk was placed anew on fewer tiles and would outgrow a job."""
        most = min(MAX_EXECUTIONS, int(MAX_JOB_SECONDS / 2 / self.seconds_per_execution))
        shots = self.inputs.options.shots
        return min(shots, most // self.chunks[chunk].rounds) if self.revision else shots

    def seconds(self, chunk: int) -> int:
        executions = self.chunks[chunk].rounds * self.shots(chunk)
        return ceil(SUB_JOB_SECONDS + round(executions * self.seconds_per_execution, 6))

    def safe_seconds(self, chunk: int) -> int:
        """The least time limit for a job. IBM bills a job that it stops, and returns nothing of it."""
        sub_jobs = ceil(self.chunks[chunk].rounds / ROUNDS_PER_SUB_JOB)
        return ceil(OVERRUN * self.seconds(chunk)) + SUB_JOB_SECONDS * sub_jobs

    def bindings(self, chunk: int) -> np.ndarray:
        """A row a round, with a column for each of `circuit.parameters`."""
        values = self.method.values(self.chunks[chunk], len(self.layout))
        return values.reshape(len(values), -1)[:, [parameter.index for parameter in self.circuit.parameters]]

    def has_rows(self, X_train: np.ndarray, X_test: np.ndarray) -> bool:
        return same_rows(self.inputs.train, X_train) and same_rows(self.inputs.test, X_test)

    def require_for(self, kernel: Any, X_train: ArrayLike, X_test: ArrayLike | None = None) -> None:
        """Refuse unless the run is of this kernel and these rows, so that labels cannot be mismatched."""
        options = asdict(self.inputs.options)
        given = check_inputs(as_kernel(kernel, options["method"]), X_train, X_test, self.backend, **options)
        if differences := self.inputs.differences(replace(given, reference=self.inputs.reference)):
            raise ValueError(
                f"The run was submitted with other inputs. They differ in: {'; '.join(differences)}."
            )

    def costs(self) -> dict[str, Any]:
        """A row for a table of results."""
        size = f"{len(self.inputs.train)}/{len(self.inputs.test)}"
        figures = "jobs", "qpu_seconds", "unbatched_seconds", "paper_seconds", "two_qubit_gates"
        about = {"size": size, "backend": self.origin, "method": self.method.name}
        return about | {name: getattr(self, name) for name in figures}

    def summary(self) -> dict[str, str]:
        inputs, method, retired = self.inputs, self.method, self.backend.removeprefix("fake_") in RETIRED
        items = "distinct pairs at" if method.name == "pairs" else f"distinct rows × {method.bases} bases ×"
        prices = "; ".join(f"{name} {seconds:,} s" for name, seconds in self.prices.items())
        lines = {
            "backend": f"{self.origin}, of a device that IBM has retired" if retired else self.origin,
            "method": f"{method.name}, at a bandwidth of {inputs.bandwidth:g}",
            "measured": f"{len(method):,} {items} {inputs.options.shots:,} shots",
            "training states": inputs.reference and f"not measured, but from {inputs.reference}",
            "physical qubits": " | ".join(" ".join(map(str, tile)) for tile in self.layout),
            "tiles side by side": str(len(self.layout)),
            "depth": str(self.depth),
            "two-qubit gates a tile": str(self.two_qubit_gates),
            "shots free of errors": f"{np.mean(self.survival):.0%}, by the calibration",
            "jobs": f"{self.jobs:,}, in {inputs.options.mode} mode",
            "estimated QPU time": f"{self.qpu_seconds:,} s",
            "least budget": f"{self.budget_seconds:,} s, with room to run over",
            "by each method": f"{prices}. The cheaper is {self.cheaper}" if len(self.prices) > 1 else "",
            "one job an entry": f"{self.paper_jobs:,} jobs: {self.unbatched_seconds:,} s by the same "
            f"formula, or {self.paper_seconds:,} s at the paper's {PAPER_SECONDS_PER_JOB} s a job",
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
        arrays = read_arrays(
            path, VERSION, "Restore it from a copy; at IBM, the run's jobs carry the tag qlab."
        )
        stored = json.loads(arrays["plan"].item())
        asked = stored.pop("inputs") | {name: arrays[name] for name in ARRAYS if name in arrays}
        if arrays["format_version"] == 1:  # only pairs, which do not use the readout errors
            asked["width"] = stored.pop("width")
            stored["readout"] = [[0.0] * asked["width"] for _ in stored["layout"]]
        return cls(
            inputs=Inputs(**asked | {"options": Options(**asked["options"])}),
            chunks=[Chunk(*chunk) for chunk in stored.pop("chunks")],
            qpy=arrays["qpy"].tobytes(),
            noise={name.removeprefix("noise "): arrays[name] for name in arrays if name.startswith("noise ")},
            **stored,
        )


def make_plan(circuit: Any, inputs: Inputs, backend: Any, instance: str | None = None) -> Plan:
    from qlab.hardware.circuits import pair_templates, row_templates

    method, options = inputs.method, inputs.options
    templates = pair_templates(circuit) if method.name == "pairs" else row_templates(circuit)
    placed = _place_tiles(templates, inputs, backend, options.qubits, min(options.tiles, len(method)))
    plan = Plan(inputs, secrets.token_hex(5), backend.name, instance, **placed)
    chunks = list(islice(method.chunks(len(plan.layout), _most_rounds(plan)), MAX_JOBS + 1))
    if len(chunks) > MAX_JOBS:
        raise ValueError(
            f"The run would need too many jobs, and the limit is {MAX_JOBS:,}. "
            "Use fewer rows or shots, more tiles, or a higher max_executions."
        )
    return replace(plan, chunks=chunks)


def recheck_placement(plan: Plan, backend: Any, qubits: list[int] | None = None) -> Plan:
    """The plan itself while its tiles still work by the backend's calibration, or its chunks placed anew."""
    from qlab.hardware.circuits import WORST_TILE, tile_on

    method, tiles = plan.method, [tile_on(plan.circuit, tile, backend.target) for tile in plan.layout]
    still_good = all(
        method.signal(tile.survival) >= WORST_TILE * method.signal(planned)
        for tile, planned in zip(tiles, plan.survival, strict=True)
    )
    if still_good and (qubits is None or set().union(*plan.layout) <= set(qubits)):
        return plan
    shortest = min((tile.circuit for tile in tiles), key=lambda tile: (tile.num_qubits, tile.size()))
    placed = _place_tiles([shortest], plan.inputs, backend, qubits or plan.inputs.options.qubits, len(tiles))
    chunks = plan.chunks
    if (count := len(placed["layout"])) < len(tiles):
        chunks = [Chunk(start, stop, method.rounds(stop - start, count)) for start, stop, _ in chunks]
    return replace(plan, **placed, chunks=chunks, revision=secrets.token_hex(3))


def _place_tiles(templates: list[Any], inputs: Inputs, backend: Any, pool: Any, tiles: int) -> dict[str, Any]:
    """The fields of a plan that follow from the qubits chosen."""
    from qiskit import qpy
    from qiskit.exceptions import QiskitError
    from qiskit_ibm_runtime.utils.validations import validate_isa_circuits

    from qlab.hardware.circuits import place, side_by_side, two_qubit_gates

    placed = place(templates, backend, pool, tiles, inputs.method.signal)
    whole = side_by_side(placed, backend.target.num_qubits, inputs.method.columns)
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
        "two_qubit_gates": max(two_qubit_gates(placement.circuit) for placement in placed),
        "seconds_per_execution": delay + max(CIRCUIT_ALLOWANCE, duration),
        "qpy": serialised.getvalue(),
    }


def _most_rounds(plan: Plan) -> int:
    """As many as IBM's limits for one job allow, and ours on the size of a request and of its result."""
    circuit, options, least = plan.circuit, plan.inputs.options, plan.method.rounds(1, 1)
    instructions = Counter[Any]()
    for step in circuit.data:
        instructions.update(dict.fromkeys(step.qubits, INSTRUCTIONS.get(step.name, OTHER_INSTRUCTIONS)))
    busiest = START_INSTRUCTIONS + max(instructions.values())
    seconds = options.shots * plan.seconds_per_execution
    limits = {
        "executions": options.max_executions // options.shots,
        "control-system instructions a qubit": MAX_INSTRUCTIONS // busiest,
        "two-qubit gates": MAX_TWO_QUBIT_GATES // max(1, plan.two_qubit_gates * len(plan.layout)),
        "running time": int(MAX_JOB_SECONDS / 2 / seconds),  # with room to run over
    }
    if min(limits.values()) < least:
        raise ValueError(
            f"Even the smallest job, of {least} circuits, would exceed IBM's limit on "
            f"{min(limits, key=limits.__getitem__)}. Use a shorter circuit or fewer shots."
        )
    sizes = (
        MAX_RESULT_BITS // (circuit.num_clbits * options.shots),
        MAX_BOUND_VALUES // (circuit.num_parameters or 1),
    )
    return max(least, min(*limits.values(), *sizes))
