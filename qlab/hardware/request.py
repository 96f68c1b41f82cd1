"""What a user asks to have measured: the kernel, the rows and the options, checked and ready to store."""

from dataclasses import dataclass, field
from math import isclose
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from qlab import quantum
from qlab._base.advice import InputError
from qlab._base.checks import require_choice, require_count
from qlab.hardware import tomography
from qlab.hardware.circuits import fingerprint
from qlab.hardware.methods import METHODS

SUPPRESSION = ("twirl_gates", "twirl_measurements", "decoupling")
SWITCHES = ("rewrite", *SUPPRESSION)
OPTIONS = ("method", "shots", "qubits", "tiles", "mode", "max_executions", "test_only", "seed", *SWITCHES)
SPENDING_LIMITS = ("budget_seconds", "quota_seconds")
ARRAYS = ("angles", "train", "test", "known_states", "calibration_pairs", "calibration_values")

PAPER_SHOTS = 1000  # in "Quantum Computing Methods for Malware Detection"
MAX_EXECUTIONS = 10_000_000  # IBM's limit for one job
MAX_QUBITS = {"pairs": 40, "states": tomography.MAX_QUBITS}
ROUNDING = 1e-9  # an encoder that is fitted again on another machine differs by less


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
    # The next four are None until the plan takes the backend's defaults for them.
    rewrite: bool | None = None
    twirl_gates: bool | None = None
    twirl_measurements: bool | None = None
    decoupling: bool | None = None
    reference: str = ""  # where `known_states` are from
    known_states: np.ndarray = field(default_factory=lambda: np.empty(0))  # of training rows not measured
    calibration_pairs: np.ndarray = field(default_factory=lambda: np.empty(0))  # none: equal rows calibrate
    calibration_values: np.ndarray = field(default_factory=lambda: np.empty(0))

    def __post_init__(self) -> None:
        for name, least in (("shots", 1), ("tiles", 1), ("seed", 0)):
            setattr(self, name, require_count(name, getattr(self, name), least))
        self.max_executions = require_count("max_executions", self.max_executions, most=MAX_EXECUTIONS)
        self.qubits = check_qubits(self.qubits)
        require_choice("method", self.method, METHODS)
        require_choice("mode", self.mode, ("job", "batch", "session"))
        for name in ("test_only", *SWITCHES):
            if not isinstance(getattr(self, name), bool | None):
                raise ValueError(f"{name} must be True or False; got {getattr(self, name)!r}.")
        if self.width > MAX_QUBITS.get(self.method, self.width):
            raise ValueError(
                f"The method {self.method} takes at most {MAX_QUBITS[self.method]} qubits; got {self.width}. "
                f"Pairs take {MAX_QUBITS['pairs']}, and a projected kernel can be measured at any width."
            )

    @property
    def entries(self) -> int:
        """The size of the matrices that collecting builds."""
        rows = len(self.test) + (0 if self.test_only else len(self.train))
        return rows * len(self.train)

    def require_same(self, given: Self) -> None:
        """Refuse a later request that differs from this stored one. A switch that it leaves open does not."""
        found = [
            f"{name} ({getattr(self, name)} there, {getattr(given, name)} here)"
            for name in ("backend", *OPTIONS, "bandwidth", "gamma", "reference")
            if not _same_setting(name, getattr(self, name), getattr(given, name))
        ]
        if not same_rows(self.train, given.train):
            found.append("the training rows")
        if not same_rows(self.test, given.test):
            found.append("the test rows")
        if self.structure != given.structure or not (found or same_rows(self.angles, given.angles)):
            found.append("the circuit")
        if found:
            raise ValueError(
                f"The stored run has other inputs. They differ in: {'; '.join(found)}. "
                "Nothing was sent or changed. A new run needs a new folder."
            )


def _same_setting(name: str, stored: Any, given: Any) -> bool:
    if isinstance(stored, float) and isinstance(given, float):
        return isclose(stored, given, rel_tol=ROUNDING)
    return stored == given or (given is None and name in SWITCHES)


def check_qubits(qubits: ArrayLike | None) -> list[int] | None:
    if qubits is None:
        return None
    named = [require_count("Each of qubits", qubit, 0) for qubit in np.ravel(qubits).tolist()]
    if len(set(named)) < len(named):
        raise ValueError(f"qubits names a qubit twice: {named}.")
    return sorted(named)


def kernel_to_measure(description: Any, X_train: Any, method: str | None, **shape: Any) -> Any:
    """The quantum kernel that a description stands for, with a γ of "scale" fixed on the training rows."""
    from qlab.quantum.resolve import resolve_kernel  # it loads the simulators, which collecting does not need
    from qlab.quantum.states import check_angles

    if hasattr(description, "fit"):
        raise TypeError("This takes a kernel or a circuit. For a classifier, use svm.MeasuredClassifier.")
    if np.size(X_train) == 0:
        raise ValueError("X_train has no rows.")
    kernel = resolve_kernel(description, columns=np.shape(np.atleast_2d(X_train))[1], **shape)
    if not isinstance(kernel, quantum.Kernel):
        raise ValueError("The RBF kernel is classical, so there is nothing to measure.")
    only_a_circuit = isinstance(kernel, quantum.FidelityKernel) and not isinstance(
        description, quantum.Kernel
    )
    if method == "projected" and only_a_circuit:
        kernel = quantum.ProjectedKernel(kernel.circuit, bandwidth=kernel.bandwidth)
    return kernel.with_scale(check_angles(X_train, kernel.num_features, "X_train"))


def make_request(kernel: Any, X_train: Any, X_test: Any, backend: str, **options: Any) -> Request:
    """An option that is None takes its default, which may follow from the kernel."""
    for name in options:
        require_choice("option", name, (*OPTIONS, *SPENDING_LIMITS, "reference"))
        if name in SPENDING_LIMITS:
            raise ValueError(f"This call spends no quota, so it takes no {name}. Give that to submit.")
    given = {name: value for name, value in options.items() if name in OPTIONS and value is not None}
    if given.get("test_only") and X_test is None:
        raise ValueError("A run with test_only or a reference needs test rows.")
    given["method"] = _method_for(kernel, given.get("method"))
    if given["method"] == "states":  # a fidelity kernel's own shots are those of a pair
        given.setdefault("shots", tomography.usual_shots(kernel.circuit.num_qubits))
    given.setdefault("shots", kernel.shots or PAPER_SHOTS)
    return Request(backend, **describe(kernel, X_train, X_test), **given)


def _method_for(kernel: Any, asked: str | None) -> str:
    projected = isinstance(kernel, quantum.ProjectedKernel)
    if asked == ("pairs" if projected else "projected"):
        problem = f"The method {asked} does not measure a {type(kernel).__name__}."
        raise InputError(problem, {"method": "states"})
    if projected and asked in (None, "states"):
        return "projected"
    return asked or "pairs"


def describe(kernel: Any, X_train: Any, X_test: Any) -> dict[str, Any]:
    """The fields of a request that say which matrices are wanted."""
    from qlab.quantum.states import check_angles

    train = check_angles(X_train, kernel.num_features, "X_train")
    test = train[:0]
    if X_test is not None and np.size(X_test):
        test = check_angles(X_test, kernel.num_features, "X_test")
    structure, angles = fingerprint(kernel.circuit, kernel.bandwidth * np.vstack([train, test]))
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
