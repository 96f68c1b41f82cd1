"""What every quantum kernel can do, and the fidelity kernel of any parameterised circuit."""

import secrets
import warnings
from abc import abstractmethod
from copy import copy
from inspect import signature
from numbers import Integral, Real
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from qiskit_machine_learning.kernels import BaseKernel

from qlab._base.checks import require_count, suggestion
from qlab._base.workers import run_tasks
from qlab.quantum.gram import empty_matrix, fidelity_matrix, sampled_matrix
from qlab.quantum.shots import check_shots
from qlab.quantum.states import Method, Simulator, States, check_angles

REMEMBERED_BYTES = 2**28
CLUSTER_ROWS = 2048


class Kernel(BaseKernel):
    """A circuit that turns each row into a state, and a way to compare two states.

    Column i binds `circuit.parameters[i]`, after it is multiplied by the bandwidth. The constructor's
    arguments are attributes, and are open to scikit-learn's grid search as `kernel__bandwidth` and so on.

    simulator: "auto" picks the cheapest exact route, which `route` names. "vector" and "chain" insist on one.
    max_bond: None for exact states, or a cap on the bonds of a chain. A warning then gives the error, and
        `truncation_error` keeps it: an estimate of the largest trace distance from an exact state so far.
    """

    bandwidth: float
    shots: int | None
    seed: int | None
    truncation_error: float

    def __init__(
        self, circuit: QuantumCircuit, simulator: Method, max_bond: int | None, **settings: Any
    ) -> None:
        if simulator not in get_args(Method):
            raise ValueError(f"Unknown simulator {simulator!r}. {suggestion(simulator, get_args(Method))}")
        if max_bond is not None:
            require_count("max_bond", max_bond)
        if not isinstance(circuit, QuantumCircuit):
            raise TypeError(f"Expected a QuantumCircuit, such as qlab.feature_map('zz', 4); got {circuit!r}.")
        if not circuit.num_parameters or not circuit.num_qubits:
            raise ValueError("The circuit has no parameters on any qubit, so it cannot encode data.")
        super().__init__(feature_map=circuit.copy(), enforce_psd=False)
        self.simulator, self.max_bond = simulator, max_bond
        self._configure(settings)
        self._simulator = Simulator(self.circuit, simulator, max_bond)

    @property
    def circuit(self) -> QuantumCircuit:
        return self.feature_map

    @property
    def route(self) -> str:
        """How the states are held, in words."""
        return str(self._simulator)

    def evaluate(  # type: ignore[override]
        self, X: Any = None, Y: Any = None, *, scheduler: str = "", x_vec: Any = None, y_vec: Any = None
    ) -> np.ndarray:
        """The matrix between the rows of `X` and of `Y`, or the symmetric training matrix of `X`.

        `scheduler` is the address of a Dask scheduler, whose workers then simulate and compare the rows.
        `x_vec` and `y_vec` are qiskit-machine-learning's names for the two.
        """
        X, Y = x_vec if X is None else X, y_vec if Y is None else Y
        left = check_angles(X, self.num_features)
        right = left if Y is None else check_angles(Y, self.num_features, "Y")
        # scikit-learn asks for a training matrix by passing the same rows twice.
        symmetric = Y is None or np.array_equal(left, right)
        if scheduler:
            return self._on_cluster(left, None if symmetric else right, scheduler)
        rows = len(left) + (0 if symmetric else len(right))
        needed = 8 * len(left) * len(right) + self._least_bytes(rows)
        self._simulator.require_memory(needed, f"A {len(left):,} × {len(right):,} kernel matrix", rows)
        return self.from_states(self._states(left), None if symmetric else self._states(right))

    def __call__(self, X: ArrayLike, Y: ArrayLike | None = None) -> Any:
        """`evaluate`, but a number for two flat rows, which is how `KernelRidge` and `KernelPCA` ask."""
        if Y is None or np.ndim(X) != 1 or np.ndim(Y) != 1:
            return self.evaluate(X, Y)
        first, second = self._remembered_state(X), self._remembered_state(Y)
        return 1.0 if first is second else self._entry(first, second)

    def states(self, X: ArrayLike) -> Any:
        """What the kernel needs of each row, indexable by rows. Keep it to compare rows many times."""
        return self._states(check_angles(X, self.num_features))

    @abstractmethod
    def from_states(self, A: Any, B: Any = None, *, exact: np.ndarray | None = None) -> np.ndarray:
        """Like `evaluate`, on what `states` gave.

        `exact` is the same matrix without shots, if you have it. The result is the same, only sooner.
        """

    def state_bytes(self, rows: int) -> int:
        """The memory that `states` takes for this many rows. Raises if the circuit is too entangled.

        Where bonds depend on the row, they are those of a row of random numbers between 0 and 1.
        """
        example = np.random.default_rng(0).random((1, self.num_features))
        return self._simulator.state_bytes(rows, self._parameter_values(example)[0])

    def _least_bytes(self, rows: int) -> int:
        """Like `state_bytes`, but without simulating: bonds that depend on the row are left out."""
        return self._simulator.state_bytes(rows)

    @abstractmethod
    def _states(self, rows: np.ndarray) -> Any: ...

    def _on_cluster(self, X: np.ndarray, Y: np.ndarray | None, scheduler: str) -> np.ndarray:
        """Workers simulate the rows of their own tiles, since sending states would take about as long."""
        right, side = X if Y is None else Y, CLUSTER_ROWS
        result = empty_matrix((len(X), len(right)))
        corners = [
            (i, j) for i in range(0, len(X), side) for j in range(i if Y is None else 0, len(right), side)
        ]
        blocks = [(X[i : i + side], right[j : j + side]) for i, j in corners]
        work = self.replace(seed=self._noise_key())._tile
        for position, (tile, error) in run_tasks(work, blocks, "Kernel", scheduler=scheduler):
            i, j = corners[position]
            result[i : i + side, j : j + side] = tile
            if Y is None:
                result[j : j + side, i : i + side] = tile.T
            self._report_truncation(error)
        return result

    def _tile(self, blocks: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, float]:
        return self.evaluate(*blocks), self.truncation_error

    def _parameter_values(self, rows: np.ndarray) -> np.ndarray:
        return self.bandwidth * rows

    def _remembered_state(self, row: ArrayLike) -> Any:
        """Estimators that ask pair by pair would otherwise simulate each row once for every other."""
        key = self.bandwidth, self.shots, self.seed, np.asarray(row, dtype=complex).tobytes()
        if (state := self._remembered.get(key)) is None:
            state = self._one_state(row)
            if len(self._remembered) * (state.nbytes + 1000) > REMEMBERED_BYTES:
                self._remembered.clear()
            self._remembered[key] = state
        return state

    def _one_state(self, row: ArrayLike) -> Any:
        return self.states(row)

    @abstractmethod
    def _entry(self, first: Any, second: Any) -> float:
        """The kernel between two results of `_one_state`."""

    def _report_truncation(self, error: float) -> None:
        if error > max(self.truncation_error, 1e-12):
            self.truncation_error = float(error)
            warnings.warn(
                f"max_bond={self.max_bond} moved a state by about {error:.1g} in trace distance, so a "
                f"fidelity may be off by {min(2 * error, 1):.1g}.",
                stacklevel=4,
            )

    def _noise_key(self) -> int:
        return secrets.randbits(64) if self.seed is None else int(self.seed) % 2**64

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in signature(type(self)).parameters}

    def set_params(self, **settings: Any) -> Self:
        known = self.get_params()
        if unknown := settings.keys() - known:
            name = unknown.pop()
            raise ValueError(f"{type(self).__name__} has no setting {name!r}. {suggestion(name, known)}")
        if settings.keys() <= {"bandwidth", "gamma", "shots", "seed"}:
            self._configure(settings)
        else:
            self.__dict__ = vars(type(self)(**known | settings))
        return self

    def replace(self, **settings: Any) -> Self:
        """A copy with other settings. It is instant unless the circuit must be analysed again."""
        return copy(self).set_params(**settings)

    def __sklearn_clone__(self) -> Self:
        return self.replace()

    def _configure(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if name in ("bandwidth", "gamma") and not (isinstance(value, Real) and 0 < float(value) < np.inf):
                raise ValueError(f"{name} must be a positive number; got {value!r}.")
            if name == "seed" and not isinstance(value, Integral | None):
                raise ValueError(f"seed must be None or a whole number; got {value!r}.")
        check_shots(settings.get("shots"))
        vars(self).update(settings)
        self.truncation_error = 0.0
        self._remembered: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_remembered": {}}

    def __repr__(self) -> str:
        circuit = f"{self.circuit.name} on {self.circuit.num_qubits} qubits"
        return f"{type(self).__name__}({circuit}, bandwidth={self.bandwidth}, shots={self.shots})"


class FidelityKernel(Kernel):
    """k(x, y) = |⟨ψ(b·x)|ψ(b·y)⟩|², where ψ is the circuit's state and b the bandwidth.

    With `shots`, each entry is a binomial frequency, and the same `seed` and input give the same matrix.
    A noisy matrix is never repaired here: see `nearest_psd`.

    >>> from qlab import feature_map
    >>> FidelityKernel(feature_map("z", 1, reps=1)).evaluate([[0.0], [np.pi / 4]]).round(2).tolist()
    [[1.0, 0.5], [0.5, 1.0]]
    """

    def __init__(
        self,
        circuit: QuantumCircuit,
        *,
        bandwidth: float = 1.0,
        shots: int | None = None,
        seed: int | None = None,
        simulator: Method = "auto",
        max_bond: int | None = None,
    ) -> None:
        super().__init__(circuit, simulator, max_bond, bandwidth=bandwidth, shots=shots, seed=seed)

    def from_states(self, A: Any, B: Any = None, *, exact: np.ndarray | None = None) -> np.ndarray:
        if exact is None:
            return fidelity_matrix(A, B, self.shots, self._noise_key())
        return sampled_matrix(exact, B is None, self.shots, self._noise_key()) if self.shots else exact

    def _states(self, rows: np.ndarray) -> States | np.ndarray:
        states = self._simulator.states(self._parameter_values(rows))
        self._report_truncation(getattr(states, "error", 0.0))
        return states

    def _on_cluster(self, X: np.ndarray, Y: np.ndarray | None, scheduler: str) -> np.ndarray:
        """An entry's noise depends on its place in the whole matrix, so shots are drawn here."""
        if not self.shots:
            return super()._on_cluster(X, Y, scheduler)
        return self.from_states(X, Y, exact=self.replace(shots=None)._on_cluster(X, Y, scheduler))

    def _entry(self, first: Any, second: Any) -> float:
        if self.shots or isinstance(first, States):
            return float(self.from_states(first, second)[0, 0])
        return min(abs(complex(np.vdot(first, second))) ** 2, 1.0)
