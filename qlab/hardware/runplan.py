"""A plan: everything about a run that is fixed before the first job is sent."""

import io
import json
import zipfile
import zlib
from dataclasses import asdict, dataclass
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from qlab._base.storage import atomic_path
from qlab.hardware.inputs import Inputs, Options, check_inputs
from qlab.hardware.pairs import Pairs

FORMAT_VERSION = 1
JOB_OVERHEAD_SECONDS = 2
MAX_JOB_SECONDS = 3 * 3600
PAPER_SECONDS_PER_JOB = 15  # measured in "Quantum Computing Methods for Malware Detection"


class Chunk(NamedTuple):
    start: int
    stop: int
    rounds: int


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Where the circuit runs, in how many jobs and at what cost. `print` it for a summary."""

    inputs: Inputs
    run_id: str
    backend: str
    instance: str | None  # a hash of the IBM instance that pays; None for a noise model
    width: int
    layout: list[list[int]]  # the physical qubits of each tile
    survival: list[float]  # each tile's chance of a shot without an error, by the calibration
    depth: int
    two_qubit_gates: int  # for one entry
    seconds_per_execution: float
    chunks: list[Chunk]
    qpy: bytes
    noise: dict[str, np.ndarray]  # of a model: see `noise.channels`

    @property
    def on_device(self) -> bool:
        return self.instance is not None

    @property
    def origin(self) -> str:
        return f"device {self.backend}" if self.on_device else f"noise model {self.backend}"

    @property
    def pairs(self) -> Pairs:
        return self.inputs.pairs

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
        return self.inputs.options.shots * sum(chunk.rounds for chunk in self.chunks)

    @property
    def qpu_seconds(self) -> int:
        return sum(self.seconds(chunk) for chunk in range(self.jobs))

    @property
    def paper_jobs(self) -> int:
        """With one job for each entry above the training diagonal, and for each test entry."""
        train, test = len(self.inputs.train), len(self.inputs.test)
        return train * test + (0 if self.inputs.options.test_only else train * (train - 1) // 2)

    @property
    def paper_seconds(self) -> int:
        return self.paper_jobs * PAPER_SECONDS_PER_JOB

    def seconds(self, chunk: int) -> int:
        executions = self.chunks[chunk].rounds * self.inputs.options.shots
        return ceil(JOB_OVERHEAD_SECONDS + round(executions * self.seconds_per_execution, 6))

    def schedule(self, chunk: int) -> np.ndarray:
        start, stop, rounds = self.chunks[chunk]
        return self.pairs.schedule(start, stop, len(self.layout), rounds)

    def bindings(self, chunk: int) -> np.ndarray:
        """A row a round, with a column for each of `circuit.parameters`."""
        values = self.pairs.rows[self.schedule(chunk)].reshape(self.chunks[chunk].rounds, -1)
        return values[:, [parameter.index for parameter in self.circuit.parameters]]

    def require_for(self, circuit: Any, X_train: ArrayLike, X_test: ArrayLike | None = None) -> None:
        """Refuse unless the run is of this circuit and these rows, so that labels cannot be mismatched."""
        given = check_inputs(circuit, X_train, X_test, self.backend, self.inputs.options)
        if differences := self.inputs.differences(given):
            raise ValueError(
                f"The run was submitted with other inputs. They differ in: {'; '.join(differences)}."
            )

    def summary(self) -> dict[str, str]:
        options = self.inputs.options
        return {
            "backend": self.origin,
            "physical qubits": " | ".join(" ".join(map(str, tile)) for tile in self.layout),
            "pairs side by side": str(len(self.layout)),
            "depth": str(self.depth),
            "two-qubit gates an entry": str(self.two_qubit_gates),
            "shots free of errors": f"{np.mean(self.survival):.0%}, by the calibration",
            "distinct pairs": f"{len(self.pairs):,}, at {options.shots:,} shots",
            "jobs": f"{self.jobs:,}, in {options.mode} mode",
            "estimated QPU time": f"{self.qpu_seconds:,} s",
            "one job an entry": f"{self.paper_jobs:,} jobs and {self.paper_seconds:,} s, as in the paper",
        }

    def __repr__(self) -> str:
        return "\n".join(f"{name:<26}{value}" for name, value in self.summary().items())

    def save(self, path: Path) -> None:
        stored = asdict(self)
        arrays = {name: stored["inputs"].pop(name) for name in ("angles", "train", "test")}
        arrays |= {"qpy": np.frombuffer(stored.pop("qpy"), np.uint8)}
        arrays |= {f"noise {name}": channel for name, channel in stored.pop("noise").items()}
        save_arrays(path, plan=np.array(json.dumps(stored)), **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays = load_arrays(path, "Restore it from a copy; at IBM, the run's jobs carry the tag qlab.")
        stored = json.loads(arrays["plan"].item())
        asked = stored.pop("inputs") | {name: arrays[name] for name in ("angles", "train", "test")}
        return cls(
            inputs=Inputs(**asked | {"options": Options(**asked["options"])}),
            chunks=[Chunk(*chunk) for chunk in stored.pop("chunks")],
            qpy=arrays["qpy"].tobytes(),
            noise={name.removeprefix("noise "): arrays[name] for name in arrays if name.startswith("noise ")},
            **stored,
        )


def save_arrays(path: Path, **arrays: Any) -> None:
    with atomic_path(path) as scratch:
        np.savez_compressed(scratch, format_version=FORMAT_VERSION, **arrays)


def load_arrays(path: Path, remedy: str) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.load(file) as stored:
            arrays = dict(stored)
        found = arrays.pop("format_version")
    except (ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged. {remedy}") from error
    if found != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {found}; this qlab reads {FORMAT_VERSION}. Upgrade qlab."
        )
    return arrays
