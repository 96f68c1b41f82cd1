"""What the user asked for, checked, in a form that a later request can be compared with."""

import re
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qlab._base.advice import InputError
from qlab._base.checks import require_count
from qlab._base.storage import content_hash
from qlab.hardware import tomography
from qlab.hardware.methods import METHODS, Method

MODES = ("job", "batch", "session")
MAX_EXECUTIONS = 10_000_000  # IBM's limit for one job
MAX_PAIRS = 10_000_000
MAX_QUBITS = {"pairs": 40, "states": tomography.MAX_QUBITS}
ROUNDING = 1e-9  # an encoder fitted again on another machine differs by less
NOT_ANGLES = ("label", "class", "target", "id", "index", "unnamed: 0")


@dataclass(frozen=True)
class Options:
    """How to run. `qubits` limits the choice of physical qubits; `tiles` is the most copies side by side."""

    method: str = "pairs"
    shots: int = 1000  # for each pair, or for each basis of each row
    qubits: list[int] | None = None
    tiles: int = 1
    mode: str = "job"
    max_executions: int = MAX_EXECUTIONS
    test_only: bool = False  # for new rows against a model that is trained already
    seed: int = 0  # of a noise model's shots

    def __post_init__(self) -> None:
        for name, least in (("shots", 1), ("tiles", 1), ("max_executions", 1), ("seed", 0)):
            object.__setattr__(self, name, require_count(name, getattr(self, name), least))
        require_count("max_executions", self.max_executions, most=MAX_EXECUTIONS)
        if self.qubits is not None:
            named = [require_count("Each of qubits", qubit, 0) for qubit in np.ravel(self.qubits).tolist()]
            if len(set(named)) < len(named):
                raise ValueError(f"qubits names a qubit twice: {named}.")
            object.__setattr__(self, "qubits", sorted(named))
        if not isinstance(self.test_only, bool):
            raise ValueError(f"test_only must be True or False; got {self.test_only!r}.")
        for name, known in (("mode", MODES), ("method", tuple(METHODS))):
            if getattr(self, name) not in known:
                raise ValueError(f"{name} must be one of {', '.join(known)}; got {getattr(self, name)!r}.")


@dataclass(frozen=True, eq=False)
class Inputs:
    backend: str
    options: Options
    width: int
    structure: str  # with `angles`, the circuit's fingerprint
    angles: np.ndarray
    train: np.ndarray
    test: np.ndarray
    bandwidth: float = 1.0
    gamma: float | None = None  # of a projected kernel
    reference: str = ""  # where `known_states` are from
    known_states: np.ndarray = field(default_factory=lambda: np.empty(0))  # of training rows not measured

    @cached_property
    def method(self) -> Method:
        return METHODS[self.options.method](self)

    def measured_by(self, method: str, shots: int | None = None) -> "Inputs":
        """The same request by that method, with its default shots unless given, if it is within limits."""
        if self.width > MAX_QUBITS.get(method, self.width):
            problem = f"The method {method} takes at most {MAX_QUBITS[method]} qubits; got {self.width}."
            if self.width <= MAX_QUBITS["pairs"]:
                raise InputError(problem, {"method": "pairs"})
            raise ValueError(f"{problem} A projected kernel can be measured at any width.")
        chosen = METHODS[method](self)
        options = replace(self.options, method=method, shots=chosen.default_shots if shots is None else shots)
        if method == "pairs" and len(chosen) > MAX_PAIRS:
            raise InputError(
                f"{len(self.train):,} training and {len(self.test):,} test rows have {len(chosen):,} pairs, "
                f"and a run takes at most {MAX_PAIRS:,}. Use a few landmarks as the training rows, "
                "or measure each row once.",
                {"method": "states"},
            )
        if (least := chosen.rounds(1, 1) * options.shots) > options.max_executions:
            item = "one pair and one calibration" if method == "pairs" else f"one row's {chosen.bases} bases"
            raise ValueError(
                f"A job must hold {item}, which at {options.shots:,} shots are {least:,} executions, but "
                f"max_executions is {options.max_executions:,}. IBM's limit is {MAX_EXECUTIONS:,}."
            )
        return replace(self, options=options)

    def _settings(self) -> dict[str, Any]:
        return asdict(self.options) | {
            "bandwidth": self.bandwidth,
            "gamma": self.gamma,
            "reference": self.reference,
        }

    def differences(self, other: "Inputs") -> list[str]:
        """What differs besides the backend, in words."""
        ours, theirs = self._settings(), other._settings()
        found = [
            f"{name} ({ours[name]} there, {theirs[name]} here)" for name in ours if ours[name] != theirs[name]
        ]
        rows = [
            f"the {name} rows"
            for name, ours, theirs in (("training", self.train, other.train), ("test", self.test, other.test))
            if not same_rows(ours, theirs)
        ]
        comparable = not rows and self.bandwidth == other.bandwidth
        if self.structure != other.structure or (comparable and not same_rows(self.angles, other.angles)):
            found.append("the circuit")
        return found + rows


def as_kernel(kernel: Any, method: str | None = None) -> Any:
    """The kernel itself, or that of a circuit at a bandwidth of 1."""
    from qlab.quantum import FidelityKernel, Kernel, ProjectedKernel

    if hasattr(kernel, "fit"):
        raise TypeError(
            "This takes a kernel or a circuit. For a classifier, use qlab.svm.MeasuredClassifier."
        )
    if isinstance(kernel, Kernel):
        return kernel
    return ProjectedKernel(kernel) if method == "projected" else FidelityKernel(kernel)


def check_inputs(
    kernel: Any,
    X_train: ArrayLike,
    X_test: ArrayLike | None,
    backend: str,
    method: str | None = None,
    shots: int | None = None,
    **given: Any,
) -> Inputs:
    from qlab.quantum import ProjectedKernel
    from qlab.quantum.states import check_angles

    known = [each.name for each in fields(Options)]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(
            f"Unknown option {unknown[0]!r}. The options are {', '.join(known)} and reference, "
            "and `submit` also takes budget_seconds and quota_seconds."
        )
    options, projected = Options(method or "pairs", **given), isinstance(kernel, ProjectedKernel)
    if method == ("pairs" if projected else "projected"):
        problem = f"The method {method} does not measure a {type(kernel).__name__}."
        raise InputError(problem, {"method": "states"})
    method = "projected" if projected else options.method
    if shots is None and method != "states":  # a fidelity kernel's own shots are those of a pair
        shots = kernel.shots

    circuit, columns = kernel.circuit, kernel.num_features
    if np.size(X_train) == 0:
        raise ValueError("X_train has no rows.")
    train = check_angles(X_train, columns, "X_train").copy()
    test = train[:0] if X_test is None or np.size(X_test) == 0 else check_angles(X_test, columns, "X_test")
    if options.test_only and not len(test):
        raise ValueError("test_only needs test rows.")
    inputs = Inputs(
        backend,
        options,
        circuit.num_qubits,
        *_fingerprint(circuit, kernel.bandwidth * np.vstack([train, test])),
        train,
        test.copy(),
        bandwidth=float(kernel.bandwidth),
        gamma=float(kernel.gamma) if projected else None,
    )
    return inputs.measured_by(method, shots)


def _fingerprint(circuit: Any, rows: np.ndarray) -> tuple[str, np.ndarray]:
    """A hash of the gates, and a weighted mean of each gate's angle. Together they tell circuits apart."""
    from qlab.hardware.circuits import simple_gates
    from qlab.quantum.gates import AngleTable

    gates, table = simple_gates(circuit), AngleTable(circuit.parameters)
    used = [table.column(gate.angle) for gate in gates if gate.angle is not None]
    angles = np.zeros(len(used))
    for block in np.array_split(rows, len(rows) // 4096 + 1):
        # This also refuses a row for which an angle is undefined.
        angles += np.average(table.evaluate(block), axis=0, weights=np.sqrt(np.arange(len(block)) + 1))[used]
    return content_hash(circuit.num_qubits, [gate[:2] for gate in gates]), angles


def plain_name(backend: str) -> str:
    name = backend.strip().lower().replace(" ", "_").replace("-", "_")
    return re.sub(r"^fake_?(.+?)(v2)?$", r"fake_\1", name)  # also the class's name, as in FakeManilaV2


def same_rows(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=ROUNDING, atol=ROUNDING)


def find_rows(rows: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Each row's position, or -1 if it is absent."""
    from scipy.spatial import KDTree

    distances, positions = KDTree(among).query(rows, p=np.inf)
    return np.where(distances <= ROUNDING * (1 + np.abs(rows).max()), positions, -1)


def read_angles(
    train: Path, test: Path | None, encoding: str | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Two tables that hold only angles, with the test columns in the training columns' order."""
    first = _columns_of_angles(train, encoding)
    second = None if test is None else _columns_of_angles(test, encoding)
    if test and second and sorted(first) != sorted(second):
        raise ValueError(f"{train.name} has the columns {list(first)}, but {test.name} has {list(second)}.")
    X_test = np.column_stack([second[name] for name in first]) if second else None
    return np.column_stack(list(first.values())), X_test


def _columns_of_angles(path: Path, encoding: str | None) -> dict[str, np.ndarray]:
    from qlab.tables.cells import fold, to_numbers
    from qlab.tables.files import read_rows

    # No row may be left out: the matrices must line up with labels that are kept elsewhere.
    rows = read_rows(path, encoding=encoding, skipped="raise")
    if rows.empty:
        raise ValueError(f"{path.name} has no rows.")
    columns: dict[str, np.ndarray] = {}
    for name, cells in rows.items():
        if fold(name) in (*NOT_ANGLES, *columns):
            raise ValueError(f"{path.name}: column {name!r} would become a qubit. Keep only the angles.")
        columns[fold(name)] = angles = to_numbers(cells, grouped=False)
        if len(bad := np.flatnonzero(~np.isfinite(angles))):
            cell = str(cells.iloc[bad[0]])[:60]
            fault = "is empty" if cells.isna().iloc[bad[0]] else f"holds {cell!r}, which is no angle"
            raise ValueError(f"{path.name}: column {name!r} of data row {bad[0] + 1} {fault}.")
    names = rows.columns.to_series()
    # pandas heads an array's columns with 0, 1, 2. Any other number there may be an angle.
    if np.isfinite(to_numbers(names)).any() and list(names) != [str(n) for n in range(len(names))]:
        raise ValueError(
            f"{path.name} begins with {', '.join(names)[:60]}, which may be a header or a row of angles. "
            "Put a row of names, such as x0, x1, above the angles."
        )
    return columns
