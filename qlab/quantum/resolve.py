"""The one way from a description of a kernel (a name, circuit, file, function or kernel) to the kernel."""

from __future__ import annotations

import io
import re
import runpy
import warnings
from collections.abc import Callable, Collection, Sized
from dataclasses import dataclass, replace
from importlib import import_module
from inspect import getmembers, signature
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit

from qlab._base.checks import suggestion
from qlab._base.storage import decode
from qlab.quantum.gram import gaussian_matrix
from qlab.quantum.kernel import FidelityKernel, Kernel
from qlab.quantum.maps import MAPS, feature_map, plain_name, qubits_for, split_name
from qlab.quantum.projected import ProjectedKernel
from qlab.quantum.states import check_angles
from qlab.quantum.trainable import TRAINED_MARK, CircuitWeights, TrainableFidelityKernel, Weights
from qlab.tables.cells import listing

QUANTUM_NAMES = (*MAPS, "projected")
KERNEL_NAMES = (*QUANTUM_NAMES, "rbf")
USUAL_REPS = 2
CENTRING_ROWS = 9
CIRCUIT_FILES = (".qpy", ".qasm", ".qasm3")


@dataclass
class RBFKernel:
    """The classical twin, exp(−‖b·x − b·y‖²). The Z and packed maps approach it for rows that are close.

    It has the methods of a quantum `Kernel` that a classifier needs.

    Parameters
    ----------
    num_features : int
        The number of columns.
    bandwidth : float
        The factor b, which is the square root of scikit-learn's γ.
    shots : None
        A classical kernel takes none.
    """

    num_features: int
    bandwidth: float = 1.0
    shots: None = None

    def __call__(self, X: ArrayLike, Y: ArrayLike | None = None) -> np.ndarray:
        """The kernel matrix.

        Parameters
        ----------
        X, Y : array-like of shape (rows, num_features)
            The rows to compare. Without `Y`, the matrix is that of `X` with itself.
        """
        return self.from_states(self.states(X), None if Y is None else self.states(Y))

    evaluate = __call__

    def states(self, X: ArrayLike) -> np.ndarray:
        """The rows times the bandwidth.

        Parameters
        ----------
        X : array-like of shape (rows, num_features)
            The rows.
        """
        return self.bandwidth * check_angles(X, self.num_features)

    def from_states(self, A: np.ndarray, B: np.ndarray | None = None) -> np.ndarray:
        """The kernel matrix.

        Parameters
        ----------
        A, B : ndarray
            What `states` gave. Without `B`, the matrix is that of `A` with itself.
        """
        # Far from 0, distances would be lost to rounding. A few rows are enough to find the middle.
        known = A if B is None else B
        centre = np.median(known[:: len(known) // CENTRING_ROWS + 1], axis=0) if len(known) else 0
        return gaussian_matrix(A - centre, None if B is None else B - centre, 1.0)

    def state_bytes(self, rows: int) -> int:
        """The memory that `states` takes.

        Parameters
        ----------
        rows : int
            The number of rows.
        """
        return 8 * rows * self.num_features

    def with_scale(self, X: ArrayLike) -> Self:
        """This kernel, since none of its settings depends on the data.

        Parameters
        ----------
        X : array-like
            The training rows.
        """
        return self

    def replace(self, **settings: Any) -> Self:
        """A copy with other settings.

        Parameters
        ----------
        **settings
            Arguments of the constructor, such as `bandwidth`.
        """
        return replace(self, **settings)


Description: TypeAlias = str | Path | QuantumCircuit | Kernel | RBFKernel | Callable[..., Any]


def resolve_kernel(
    description: Description,
    *,
    columns: int | None = None,
    qubits: int | None = None,
    reps: int | None = None,
    entanglement: Any = None,
) -> Any:
    """Turn a description of a kernel into the kernel. Everything in qlab that takes a kernel calls this.

    Parameters
    ----------
    description : str, path, QuantumCircuit, function or kernel
        - A name that `feature_map` knows, "projected" (on the ZZ map), or "rbf" (the classical twin).
        - A parameterised circuit, or a QPY or OpenQASM 3 file that holds one. It gives a `FidelityKernel`.
        - A function of the number of qubits that gives a circuit or a kernel, or its address as
          "module:function" or "file.py:function". That module is run, so it must be one that you trust.
        - A kernel, which is given back with its own bandwidth and shots. A trainable one has its weights
          bound to their present values.
    columns : int, optional
        If `qubits` is not given, a name gets the fewest qubits that take this many columns, and a function
        is called with it. Check the result's `num_features`: a circuit or a kernel keeps its own width.
    qubits : int, optional
        The width of a name or a function.
    reps, entanglement : optional
        As in `feature_map`. A function gets them if it has arguments of these names. If none is called
        `reps`, its second argument takes the repetitions.

    Returns
    -------
    FidelityKernel, ProjectedKernel or RBFKernel

    Examples
    --------
    >>> resolve_kernel("packed", columns=10).circuit.num_qubits
    4
    """
    if isinstance(description, str) and plain_name(description) in KERNEL_NAMES:
        return _named_kernel(plain_name(description), columns, qubits, reps, entanglement)
    found = load(description, KERNEL_NAMES, "A feature map")
    if len(found) != 1:
        raise ValueError(f"{description} holds {len(found)} circuits. Load it with qiskit.qpy, and pass one.")
    name, source = found[0]
    if is_function(source):
        source = _call(source, name, _width(name, qubits, columns), reps, entanglement)
    if isinstance(source, TrainableFidelityKernel):
        return source.bound()
    if isinstance(source, Kernel | RBFKernel):
        return source
    if isinstance(source, QuantumCircuit):
        return FidelityKernel(source)
    raise ValueError(f"{name} must be or give a circuit or a kernel; got {source!r}.")


def is_function(description: object) -> bool:
    """Whether it makes a circuit or a kernel for any number of qubits."""
    return callable(description) and not isinstance(description, Kernel | RBFKernel)


def settings_taken(description: Any, reps: int | None, entanglement: Any) -> dict[str, Any]:
    """Those of `reps` and `entanglement` that shape a loaded description, with its defaults filled in."""
    settings: dict[str, Any] = {}
    if isinstance(description, str):
        entry = MAPS.get(description, MAPS["zz"])
        settings["reps"] = reps or entry.reps
        if entry.entanglement:
            settings["entanglement"] = entanglement or entry.entanglement
    elif is_function(description):
        if _reps_argument(description, reps):
            settings["reps"] = reps or USUAL_REPS
        if entanglement is not None and "entanglement" in signature(description).parameters:
            settings["entanglement"] = entanglement
    return settings


def _reps_argument(function: Any, reps: int | None) -> str | None:
    """The argument called "reps", or else the second, as in `lambda n, layers`, if it needs a value."""
    arguments = signature(function).parameters
    if "reps" in arguments:
        return "reps"
    for second in list(arguments.values())[1:2]:
        if second.name != "entanglement" and (reps or second.default is second.empty):
            return second.name
    return None


def _call(function: Any, name: str, qubits: int, reps: int | None, entanglement: Any) -> Any:
    settings = settings_taken(function, reps, entanglement)
    if argument := _reps_argument(function, reps):
        settings[argument] = settings.pop("reps")
    try:
        signature(function).bind(qubits, **settings)
    except TypeError as error:
        raise ValueError(f"{name} must take (qubits) or (qubits, reps): {error}.") from None
    return function(qubits, **settings)


def _named_kernel(
    name: str, columns: int | None, qubits: int | None, reps: int | None, entanglement: Any
) -> Kernel | RBFKernel:
    width = _width(name, qubits, columns)
    if name == "rbf":
        return RBFKernel(width)
    if name == "projected":
        return ProjectedKernel(feature_map("zz", width, reps, entanglement))
    if qubits is None:
        width = qubits_for(name, width, entanglement)
    return FidelityKernel(feature_map(name, width, reps, entanglement))


def _width(name: str, qubits: int | None, columns: int | None) -> int:
    if qubits is not None:
        return qubits
    if columns is None:
        raise ValueError(f"{name!r} can be built at any width, so it needs a number of qubits.")
    return columns


def is_trained(kernel: Any) -> bool:
    """Whether its weights were fitted to certain columns, so that no others may be given to it."""
    if not isinstance(kernel, Kernel):
        return False
    return kernel.weights_ is not None or TRAINED_MARK in kernel.circuit.metadata


def load(description: Any, known: Collection[str], what: str) -> list[tuple[str, Any]]:
    """What a file or an address holds, each with a name. A QPY file may hold several circuits.

    An object stands for itself. `known` are the names to suggest, and `what` is the setting, for an error.
    """
    if not isinstance(description, str | Path):
        return [(_name_of(description), description)]
    path = Path(description).expanduser()
    if path.suffix.lower() in CIRCUIT_FILES:
        return [(path.stem, circuit) for circuit in _read_circuits(path)]
    module, _, name = str(description).rpartition(":")
    if not module:
        forms = "built in, a .qpy or .qasm file, or module:function"
        raise ValueError(f"{what} must be {forms}; got {description!r}. {suggestion(description, known)}")
    names = _read_module(module)
    if name not in names:
        raise ValueError(f"{module} has no {name!r}. {suggestion(name, names, 'Check its spelling.')}")
    return [(name, names[name])]


def _name_of(source: Any) -> str:
    if isinstance(source, Kernel):
        source = source.circuit
    if isinstance(source, QuantumCircuit):
        return re.sub(r"^circuit-[\d-]+$", "circuit", source.name)  # Qiskit's number differs from run to run
    return getattr(source, "__name__", type(source).__name__).replace("<lambda>", "function")


def _read_module(module: str) -> dict[str, Any]:
    """A file of the user's is read afresh, so that an edit counts."""
    file = Path(module if module.endswith(".py") else module.replace(".", "/") + ".py").expanduser()
    try:
        return runpy.run_path(str(file)) if file.is_file() else dict(getmembers(import_module(module)))
    except ImportError as error:
        raise ValueError(f"{module} cannot be imported from {Path.cwd()}: {error}.") from error


def _read_circuits(path: Path) -> list[QuantumCircuit]:
    from qiskit import qasm3, qpy

    data = path.read_bytes()
    is_qpy = path.suffix.lower() == ".qpy"
    try:
        return qpy.load(io.BytesIO(data)) if is_qpy else [qasm3.loads(decode(data, path))]
    except Exception as error:  # both parsers raise many kinds
        kind = "QPY" if is_qpy else "OpenQASM 3"
        raise ValueError(f"{path} cannot be read as {kind}: {str(error) or 'a syntax error.'}") from error


def has_weights(weights: Weights | None) -> TypeGuard[Weights]:
    """Whether any weights are named. An empty list says that every parameter takes data."""
    return weights is not None and not (isinstance(weights, Sized) and len(weights) == 0)


def data_width(kernel: Any, weights: Weights | None) -> int:
    """How many of the kernel's parameters take data."""
    if not has_weights(weights):
        return int(kernel.num_features)
    if not isinstance(kernel, Kernel):
        raise ValueError("The RBF kernel is classical, so it has no weights to train.")
    return len(CircuitWeights(kernel.circuit, weights).data_positions)


def require_named_weights(circuit: QuantumCircuit, one_family_is_data: bool = False) -> None:
    """Refuse a circuit whose parameters' names, such as x and θ, suggest that some are weights, not data."""
    names = [parameter.name for parameter in circuit.parameters]
    families = sorted({re.sub(r"[\[\]_\d]+$", "", split_name(name)[0]) for name in names})
    several_a_qubit = len(names) > circuit.num_qubits
    advice = (
        f"The circuit has {len(names)} parameters on {circuit.num_qubits} qubits, named "
        f"{listing(families)}, so some may be weights. Pass those as `weights` to a classifier or to "
        "`train_kernel`, or bind them. If all are data, give a classifier weights=[], or make them one "
        "ParameterVector named 'x'."
    )
    if len(families) > 1 and (several_a_qubit or len(families) < len(names)):
        raise ValueError(advice)
    if several_a_qubit and families != ["x"] and not one_family_is_data:
        warnings.warn(f"Every parameter takes data. {advice}", stacklevel=2)
