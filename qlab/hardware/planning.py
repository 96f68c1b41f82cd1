"""A request's plan: where the circuit sits, how it is cut into jobs, and what they cost."""

from __future__ import annotations

import io
import json
import secrets
from collections import Counter
from collections.abc import Callable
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

from qlab._base.advice import InputError, spell
from qlab._base.display import as_html
from qlab._base.storage import read_arrays, write_arrays
from qlab._base.workers import blocks
from qlab.hardware import placement
from qlab.hardware.calibration import calibration_pairs
from qlab.hardware.circuits import pair_templates, row_templates
from qlab.hardware.methods import METHODS, Chunk, Method
from qlab.hardware.request import (
    ARRAYS,
    MAX_EXECUTIONS,
    PAPER_SHOTS,
    SUPPRESSION,
    Request,
    describe,
    kernel_to_measure,
    same_rows,
)

VERSION = 3
RETIRED = ("torino", "algiers", "cairo", "kyoto")  # the malware paper's four devices
PLAIN: dict[str, Any] = dict.fromkeys(SUPPRESSION, False)

# IBM's formula is 2 s a sub-job, and 0.00035 s an execution at the usual delay.
SUB_JOB_SECONDS = 2
USUAL_REP_DELAY, CIRCUIT_ALLOWANCE = 250e-6, 100e-6
# IBM does not say how it splits a job, so a time limit allows a sub-job for every 300 circuits.
CIRCUITS_PER_SUB_JOB = 300
OVERRUN = 1.2
# Twirling as in the example of IBM's guide. Qiskit's automatic choice would turn 100 shots into 128.
SHOTS_PER_RANDOMISATION, MOST_RANDOMISATIONS = 100, 32
# A qubit that has not been used yet is in its ground state, and needs no pulses.
DECOUPLING = {"sequence_type": "XpXm", "skip_reset_qubits": True}

# IBM's limits for one job, with the control-system instructions that it counts for each operation.
MAX_JOB_SECONDS = 3 * 3600
MAX_INSTRUCTIONS = 26_800_000
MAX_TWO_QUBIT_GATES = 5_000_000
INSTRUCTIONS = {"barrier": 0, "rz": 1, "sx": 2, "x": 2, "measure": 10}
OTHER_INSTRUCTIONS = 5  # two-qubit gates
START_INSTRUCTIONS = 50 + 17  # initialisation and a reset
LAYER_INSTRUCTIONS = {"twirl_gates": 7, "decoupling": 9}  # the most that each adds to a layer of gates

# Our own limits.
MAX_JOBS = 1000
MAX_PAIRS = 10_000_000
MAX_ENTRIES = 2_500_000_000  # 20 GB
MAX_BOUND_VALUES = 2_000_000  # 16 MB a request
MAX_RESULT_BITS = 200_000_000  # the client decodes each into a byte


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Where a run's circuit sits, in how many jobs it is sent, and at what cost. `plan` makes one.

    Its `jobs`, `qpu_seconds`, `budget_seconds`, `prices` and `cheapest` give the cost, and `circuit` is
    the template that every job runs.

    Parameters
    ----------
    inputs : Request
        The rows (`train`, `test`) and the options, with the backend's defaults filled in.
    run_id : str
        The name by which the run's jobs are tagged.
    backend : str
        The name of the device or the noise model.
    instance : str or None
        A hash of the IBM instance that pays, or None for a noise model.
    layout : list of lists of int
        The physical qubits of each tile.
    survival : list of float
        Each tile's chance of a shot without a gate or readout error, by the backend's calibration.
    depth, two_qubit_gates : int
        The size of one tile's circuit.
    seconds_per_execution : float
        The QPU time of one shot.
    qpy : bytes
        The template, serialised.
    readout : list of lists of float
        The readout errors of each tile.
    chunks : list
        Each job's share of the pairs or rows.
    noise : dict
        For a noise model, the errors that `collect` applies.
    revision : str
        Set when failed qubits have made the run move to others.
    replan : callable or None
        Plans the same rows with other options. A stored plan has none, and so no other prices.
    """

    inputs: Request
    run_id: str
    backend: str
    instance: str | None
    layout: list[list[int]]
    survival: list[float]
    depth: int
    two_qubit_gates: int
    seconds_per_execution: float
    qpy: bytes
    readout: list[list[float]] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    noise: dict[str, np.ndarray] = field(default_factory=dict)
    revision: str = ""
    replan: Callable[..., Plan] | None = None

    @property
    def on_device(self) -> bool:
        """Whether the run spends quota."""
        return self.instance is not None

    @property
    def origin(self) -> str:
        """The backend in words, for a caption."""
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
        """The number of jobs."""
        return len(self.chunks)

    @property
    def qpu_seconds(self) -> int:
        """The estimated QPU time of all jobs."""
        return sum(map(self.seconds, range(self.jobs)))

    @property
    def budget_seconds(self) -> int:
        """The least budget that `submit` accepts: the estimate, with room for each job to run over."""
        return sum(map(self.safe_seconds, range(self.jobs)))

    @property
    def executions(self) -> int:
        """The shots of all jobs together."""
        return sum(chunk.rounds * self.shots(index) for index, chunk in enumerate(self.chunks))

    @property
    def randomisations(self) -> int:
        """The twirled circuits among which each round's shots are shared, or 1 without twirling."""
        if not (self.inputs.twirl_gates or self.inputs.twirl_measurements):
            return 1
        return min(ceil(self.inputs.shots / SHOTS_PER_RANDOMISATION), MOST_RANDOMISATIONS)

    @property
    def paper_jobs(self) -> int:
        """The jobs of the paper's way, which has one for each kernel entry."""
        train, test = len(self.inputs.train), len(self.inputs.test)
        among_train = 0 if self.inputs.test_only else train * (train - 1) // 2
        return among_train + train * test

    @property
    def calibration(self) -> str:
        """What the correction of pairs is calibrated on, in words. It is empty for the other methods."""
        if self.inputs.method != "pairs":
            return ""
        if len(self.inputs.calibration_values):
            return "pairs of distinct rows in each job, whose exact values the simulator computed"
        return "equal rows in each job, which can look better than other pairs"

    @cached_property
    def prices(self) -> dict[str, int]:
        """The QPU seconds by each method that can measure the kernel, on the tiles that were asked for."""
        return {way.inputs.method: way.qpu_seconds for way in self._ways}

    @cached_property
    def cheapest(self) -> dict[str, Any]:
        """The `method` and `tiles` that take the fewest QPU seconds, and those `qpu_seconds`."""
        tiled = [self._replanned(way.inputs.method, self.circuit.num_qubits) for way in self._ways]
        best = min(filter(None, [*self._ways, *tiled]), key=lambda way: way.qpu_seconds)
        return {"method": best.inputs.method, "tiles": len(best.layout), "qpu_seconds": best.qpu_seconds}

    @cached_property
    def _ways(self) -> list[Plan]:
        other_method = {"pairs": "states", "states": "pairs"}.get(self.inputs.method)
        other = self._replanned(other_method, self.inputs.tiles) if other_method else None
        return [self, other] if other else [self]

    def _replanned(self, method: str, tiles: int) -> Plan | None:
        shots = self.inputs.shots if method == self.inputs.method else None
        if self.replan:
            with suppress(ValueError):  # too wide, too many rows or too deep for that method
                return self.replan(method=method, tiles=tiles, shots=shots)
        return None

    def shots(self, chunk: int) -> int:
        """The shots of each round, which are fewer than asked for if a move to fewer tiles has filled a job.

        Parameters
        ----------
        chunk : int
            The job's number.
        """
        executions = min(MAX_EXECUTIONS, int(MAX_JOB_SECONDS / 2 / self.seconds_per_execution))
        most = executions // self.chunks[chunk].rounds
        return min(_whole_shots(self), most - most % self.randomisations)

    def seconds(self, chunk: int) -> int:
        """One job's QPU time, by IBM's formula.

        Parameters
        ----------
        chunk : int
            The job's number.
        """
        executions = self.chunks[chunk].rounds * self.shots(chunk)
        return ceil(SUB_JOB_SECONDS + round(executions * self.seconds_per_execution, 6))

    def safe_seconds(self, chunk: int) -> int:
        """The least time limit for a job. IBM bills a job that it stops, and returns nothing of it.

        Parameters
        ----------
        chunk : int
            The job's number.
        """
        sub_jobs = ceil(self.chunks[chunk].rounds * self.randomisations / CIRCUITS_PER_SUB_JOB)
        return ceil(OVERRUN * self.seconds(chunk)) + SUB_JOB_SECONDS * sub_jobs

    def bindings(self, chunk: int) -> np.ndarray:
        """A job's parameter values: a row for each round, and a column for each of `circuit.parameters`.

        Parameters
        ----------
        chunk : int
            The job's number.
        """
        values = self.method.values(self.chunks[chunk], len(self.layout))
        return values.reshape(len(values), -1)[:, [parameter.index for parameter in self.circuit.parameters]]

    def has_rows(self, X_train: np.ndarray, X_test: np.ndarray) -> bool:
        """Whether the run measures these rows, in this order.

        Parameters
        ----------
        X_train, X_test : ndarray
            Rows of angles.
        """
        return same_rows(self.inputs.train, X_train) and same_rows(self.inputs.test, X_test)

    def require_for(self, kernel: Any, X_train: ArrayLike, X_test: ArrayLike | None = None) -> None:
        """Refuse unless the run is of this kernel and these rows, so that labels cannot be mismatched.

        Parameters
        ----------
        kernel : kernel or its description
            As in `submit`.
        X_train, X_test : array-like
            Rows of angles.
        """
        wanted = describe(kernel_to_measure(kernel, X_train, self.inputs.method), X_train, X_test)
        self.inputs.require_same(replace(self.inputs, **wanted))

    def costs(self) -> dict[str, Any]:
        """A row for a table of results. `unbatched_seconds` prices one job an entry by the same formula."""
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
            "two_qubit_gates": self.two_qubit_gates,
        }

    def summary(self) -> dict[str, str]:
        """The lines that the plan shows, by their headings."""
        inputs, method = self.inputs, self.method
        retired = self.backend.removeprefix("fake_") in RETIRED
        items = "distinct pairs at" if inputs.method == "pairs" else f"distinct rows × {method.bases} bases ×"
        lines = {
            "backend": f"{self.origin}, of a device that IBM has retired" if retired else self.origin,
            "method": f"{inputs.method}, at a bandwidth of {inputs.bandwidth:g}",
            "measured": f"{len(method):,} {items} {inputs.shots:,} shots",
            "calibrated on": self.calibration,
            "training states": inputs.reference and f"not measured, but from {inputs.reference}",
            "circuit": "shortened by exact rewrites" if inputs.rewrite else "as written",
            "physical qubits": " | ".join(" ".join(map(str, tile)) for tile in self.layout),
            "tiles side by side": str(len(self.layout)),
            "depth": str(self.depth),
            "two-qubit gates a tile": str(self.two_qubit_gates),
            "shots free of errors": f"{np.mean(self.survival):.0%}, by the calibration",
            "error suppression": self._suppression(),
            "jobs": f"{self.jobs:,}, in {inputs.mode} mode",
            "estimated QPU time": f"{self.qpu_seconds:,} s",
            "least budget": f"{self.budget_seconds:,} s, with room to run over",
        }
        if self.replan:
            way = dict(self.cheapest)
            lines["by each method"] = "; ".join(f"{name} {price:,} s" for name, price in self.prices.items())
            lines["cheapest way"] = f"{way.pop('qpu_seconds'):,} s, with {spell(**way)}"
        lines["one job an entry"] = f"{self.paper_jobs:,} jobs and {self.costs()['unbatched_seconds']:,} s"
        return {name: value for name, value in lines.items() if value}

    def _suppression(self) -> str:
        used = [name.replace("_", " ") for name in SUPPRESSION if getattr(self.inputs, name)]
        if not used:
            return "none"
        plain = replace(self, inputs=replace(self.inputs, **PLAIN))
        return (
            f"{', '.join(used)}; this adds {self.qpu_seconds - plain.qpu_seconds:,} s to the estimate and "
            f"{self.budget_seconds - plain.budget_seconds:,} s to the least budget"
        )

    def __repr__(self) -> str:
        return "\n".join(f"{name:<24}{value}" for name, value in self.summary().items())

    def _repr_html_(self) -> str:
        import pandas as pd

        return as_html(pd.DataFrame({"": self.summary()}), [])

    def save(self, path: Path) -> None:
        """Store the plan, as `submit` does in a run's folder.

        Parameters
        ----------
        path : Path
            The NPZ file.
        """
        stored = asdict(replace(self, replan=None))
        arrays = {name: stored["inputs"].pop(name) for name in ARRAYS}
        arrays |= {"qpy": np.frombuffer(stored.pop("qpy"), np.uint8)}
        arrays |= {f"noise {name}": channel for name, channel in stored.pop("noise").items()}
        write_arrays(path, VERSION, plan=np.array(json.dumps(stored)), **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a stored plan of any format version. `saved_plan` finds it in a run's folder.

        Parameters
        ----------
        path : Path
            The NPZ file.
        """
        arrays = read_arrays(path, VERSION, "Restore it from a copy; at IBM, its jobs carry the tag qlab.")
        stored = json.loads(arrays["plan"].item())
        asked = stored.pop("inputs") | {name: arrays[name] for name in ARRAYS if name in arrays}
        if arrays["format_version"] == 1:
            asked["width"] = stored.pop("width")
        if arrays["format_version"] <= 2:
            asked |= asked.pop("options", {}) | PLAIN | {"rewrite": True}
            stored.pop("prices", None)
        return cls(
            inputs=Request(**asked),
            chunks=[Chunk(*chunk) for chunk in stored.pop("chunks")],
            qpy=arrays["qpy"].tobytes(),
            noise={name.removeprefix("noise "): arrays[name] for name in arrays if name.startswith("noise ")},
            **stored,
        )


def make_plan(kernel: Any, inputs: Request, backend: Any, instance: str | None = None) -> Plan:
    inputs = _with_defaults(inputs, backend, on_device=instance is not None)
    method = METHODS[inputs.method](inputs)
    _require_size(inputs, method)
    if inputs.method == "pairs":
        templates = pair_templates(kernel.circuit, bool(inputs.rewrite))
        known = calibration_pairs(kernel, method.rows / inputs.bandwidth)
        inputs.calibration_pairs, inputs.calibration_values = known
    else:
        templates = row_templates(kernel.circuit, bool(inputs.rewrite))
    placed = _place_tiles(templates, method, backend, inputs.qubits, min(inputs.tiles, len(method)))
    plan = Plan(inputs, secrets.token_hex(5), backend.name, instance, **placed)
    return replace(plan, chunks=cut_into_chunks(method, len(plan.layout), _most_rounds(plan, method)))


def _with_defaults(inputs: Request, backend: Any, on_device: bool) -> Request:
    """A chip gets the shortest circuit. A bare noise model is for a study of the circuit itself."""
    # IBM's models have none of the errors that suppression acts on, so there it would only add gates.
    defaults: dict[str, Any] = dict.fromkeys(SUPPRESSION, on_device)
    defaults["rewrite"] = getattr(backend, "is_chip", True)
    return replace(inputs, **{name: on for name, on in defaults.items() if getattr(inputs, name) is None})


def _require_size(inputs: Request, method: Method) -> None:
    if inputs.entries > MAX_ENTRIES:
        raise ValueError(
            f"The matrices would have {inputs.entries:,} entries and need {8e-9 * inputs.entries:,.0f} GB. A "
            f"run takes at most {MAX_ENTRIES:,}. Use a few landmarks as the training rows, and all rows as "
            "the test rows."
        )
    if inputs.method == "pairs" and len(method) > MAX_PAIRS:
        raise InputError(
            f"The rows have {len(method):,} pairs, and a run takes at most {MAX_PAIRS:,}. "
            "Use a few landmarks as the training rows, or measure each row once.",
            {"method": "states"},
        )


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
    method = plan.method
    tiles = [placement.tile_on(plan.circuit, on, backend.target) for on in plan.layout]
    still_good = all(
        method.signal(tile.survival) >= placement.WORST_TILE * method.signal(planned)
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


def serialised(circuit: QuantumCircuit) -> bytes:
    file = io.BytesIO()
    qpy.dump(circuit, file)
    return file.getvalue()


def _place_tiles(templates: list[Any], method: Method, backend: Any, pool: Any, tiles: int) -> dict[str, Any]:
    """The fields of a plan that follow from the qubits chosen."""
    from qiskit_ibm_runtime.utils.validations import validate_isa_circuits  # slow to load

    placed = placement.Placer(backend, pool, method.signal, method.inputs.rewrite).place(templates, tiles)
    whole = placement.side_by_side(placed, backend.target.num_qubits, method.columns)
    validate_isa_circuits([whole], backend.target)
    return {
        "layout": [tile.qubits for tile in placed],
        "survival": [tile.survival for tile in placed],
        "readout": [tile.readout for tile in placed],
        "depth": whole.depth(),
        "two_qubit_gates": max(placement.two_qubit_gates(tile.circuit) for tile in placed),
        "seconds_per_execution": _seconds_per_execution(whole, backend),
        "qpy": serialised(whole),
    }


def _seconds_per_execution(circuit: QuantumCircuit, backend: Any) -> float:
    configuration = backend.configuration() if hasattr(backend, "configuration") else None
    delay = getattr(configuration, "default_rep_delay", None) or USUAL_REP_DELAY
    try:
        return delay + max(CIRCUIT_ALLOWANCE, float(circuit.estimate_duration(backend.target)))
    except QiskitError:  # some models have no gate lengths
        return delay + CIRCUIT_ALLOWANCE


def _whole_shots(plan: Plan) -> int:
    """The shots asked for, rounded up so that each twirled circuit gets equally many."""
    return ceil(plan.inputs.shots / plan.randomisations) * plan.randomisations


def _instructions(plan: Plan) -> int:
    """The control-system instructions of one circuit, on its busiest qubit."""
    by_qubit = Counter[Any]()
    for step in plan.circuit.data:
        by_qubit.update(dict.fromkeys(step.qubits, INSTRUCTIONS.get(step.name, OTHER_INSTRUCTIONS)))
    layers = 1 + min(plan.depth, plan.two_qubit_gates)
    added = sum(count for name, count in LAYER_INSTRUCTIONS.items() if getattr(plan.inputs, name))
    return START_INSTRUCTIONS + max(by_qubit.values()) + layers * added


def _most_rounds(plan: Plan, method: Method) -> int:
    """The rounds that fit in one job, by IBM's limits and ours on the size of a request and its result."""
    circuit, shots = plan.circuit, _whole_shots(plan)
    gates = max(1, plan.two_qubit_gates * len(plan.layout))
    limits = {
        f"executions (max_executions is {plan.inputs.max_executions:,})": plan.inputs.max_executions // shots,
        "control-system instructions a qubit": MAX_INSTRUCTIONS // _instructions(plan) // plan.randomisations,
        "two-qubit gates": MAX_TWO_QUBIT_GATES // gates // plan.randomisations,
        "running time": int(MAX_JOB_SECONDS / 2 / plan.seconds_per_execution) // shots,  # with room to spare
    }
    least = method.rounds(1, 1)
    if min(limits.values()) < least:
        raise ValueError(
            f"Even the smallest job, of {least} circuits at {shots:,} shots, would exceed the limit on "
            f"{min(limits, key=limits.__getitem__)}. Use fewer shots or a shorter circuit."
        )
    by_result = MAX_RESULT_BITS // (circuit.num_clbits * shots)
    by_request = MAX_BOUND_VALUES // (circuit.num_parameters or 1)
    return max(least, min(*limits.values(), by_result, by_request))
