"""What the user asked for, checked, in a form that a later request can be compared with."""

import re
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qlab._base.checks import require_count
from qlab._base.storage import content_hash
from qlab.hardware.pairs import Pairs

LEAST_BUSY = "least_busy"
MODES = ("job", "batch", "session")
MAX_EXECUTIONS = 10_000_000  # IBM's limit for one job
MAX_ENTRIES = 10_000_000
MAX_QUBITS = 40
ROUNDING = 1e-9  # an encoder fitted again on another machine differs by less


@dataclass(frozen=True)
class Options:
    """How to run. `qubits` limits the choice of physical qubits; `tiles` is the most pairs side by side."""

    shots: int = 1000
    qubits: list[int] | None = None
    tiles: int = 1
    mode: str = "job"
    max_executions: int = MAX_EXECUTIONS
    test_only: bool = False  # for new rows against a model that is trained already
    seed: int = 0  # of a noise model's shots

    def __post_init__(self) -> None:
        for name, least in (("shots", 1), ("tiles", 1), ("max_executions", 1), ("seed", 0)):
            object.__setattr__(self, name, require_count(name, getattr(self, name), least))
        if self.qubits is not None:
            named = [require_count("Each of qubits", qubit, 0) for qubit in np.ravel(self.qubits).tolist()]
            if len(set(named)) < len(named):
                raise ValueError(f"qubits names a qubit twice: {named}.")
            object.__setattr__(self, "qubits", sorted(named))
        if not isinstance(self.test_only, bool):
            raise ValueError(f"test_only must be True or False; got {self.test_only!r}.")
        if self.mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}; got {self.mode!r}.")
        if not 2 * self.shots <= self.max_executions <= MAX_EXECUTIONS:
            raise ValueError(
                f"max_executions must hold one pair and one calibration ({2 * self.shots:,} executions) and "
                f"be within IBM's limit of {MAX_EXECUTIONS:,}; got {self.max_executions:,}."
            )


@dataclass(frozen=True, eq=False)
class Inputs:
    backend: str
    options: Options
    structure: str  # a hash of the circuit's gates
    angles: np.ndarray  # each angle's mean over the rows, with fixed uneven weights
    train: np.ndarray
    test: np.ndarray

    @cached_property
    def pairs(self) -> Pairs:
        return Pairs(self.train, self.test, self.options.test_only)

    def differences(self, other: "Inputs") -> list[str]:
        """What differs besides the backend, in words."""
        found = [
            f"{field.name} ({ours} there, {theirs} here)"
            for field in fields(Options)
            if (ours := getattr(self.options, field.name)) != (theirs := getattr(other.options, field.name))
        ]
        rows = [
            f"the {name} rows"
            for name, ours, theirs in (("training", self.train, other.train), ("test", self.test, other.test))
            if not _same(ours, theirs)
        ]
        if self.structure != other.structure or not (rows or _same(self.angles, other.angles)):
            found.append("the circuit")
        return found + rows


def check_options(**given: Any) -> Options:
    known = [field.name for field in fields(Options)]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(
            f"Unknown option {unknown[0]!r}. The options are {', '.join(known)}, "
            "and `submit` also takes budget_seconds."
        )
    return Options(**given)


def backend_name(backend: Any) -> str:
    if isinstance(backend, str):
        name = backend.strip().lower().replace(" ", "_").replace("-", "_")
        return re.sub(r"^fake_?(.+?)(v2)?$", r"fake_\1", name)  # also the class's name, as in FakeManilaV2
    return str(getattr(backend, "name", ""))


def check_inputs(
    circuit: Any, X_train: ArrayLike, X_test: ArrayLike | None, backend: Any, options: Options
) -> Inputs:
    from qlab.hardware.template import simple_gates
    from qlab.quantum.angles import AngleTable
    from qlab.quantum.states import check_angles, unitary_part

    circuit = unitary_part(circuit)
    if circuit.num_qubits > MAX_QUBITS:
        raise ValueError(f"A hardware run takes at most {MAX_QUBITS} qubits; got {circuit.num_qubits}.")
    if np.size(X_train) == 0:
        raise ValueError("X_train has no rows.")
    columns = circuit.num_parameters
    train = check_angles(X_train, columns, "X_train")
    test = train[:0] if X_test is None or np.size(X_test) == 0 else check_angles(X_test, columns, "X_test")
    if options.test_only and not len(test):
        raise ValueError("test_only needs test rows.")
    if (entries := len(train) * (len(train) - 1) // 2 + len(train) * len(test)) > MAX_ENTRIES:
        raise ValueError(
            f"{len(train):,} training and {len(test):,} test rows need {entries:,} kernel entries, and a run "
            f"takes at most {MAX_ENTRIES:,}. Pass a few landmarks as X_train and all the rows as X_test."
        )
    gates, table = simple_gates(circuit), AngleTable(circuit.parameters)
    used = [table.column(gate.angle) for gate in gates if gate.angle is not None]
    rows = np.vstack([train, test])
    angles = np.zeros(len(used))
    for block in np.array_split(rows, len(rows) // 4096 + 1):
        # This also refuses a row for which an angle is undefined.
        angles += np.average(table.evaluate(block), axis=0, weights=np.sqrt(np.arange(len(block)) + 1))[used]
    structure = content_hash(circuit.num_qubits, [gate[:2] for gate in gates])
    return Inputs(backend_name(backend), options, structure, angles, train.copy(), test.copy())


def _same(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=ROUNDING, atol=ROUNDING)
