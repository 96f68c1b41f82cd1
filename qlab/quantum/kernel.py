"""What every quantum kernel can do, and the fidelity kernel of any parameterised circuit."""

import secrets
import warnings
from abc import abstractmethod
from copy import copy
from dataclasses import KW_ONLY, dataclass, fields, replace
from itertools import product
from numbers import Integral
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from qiskit_machine_learning.kernels import BaseKernel

from qlab._base.checks import require_choice, require_count, require_number
from qlab._base.workers import blocks, run_tasks
from qlab.quantum.gram import MAX_SHOTS, empty_matrix, fidelity_matrix, sampled_matrix
from qlab.quantum.states import Route, Simulator, States, check_angles

REMEMBERED_BYTES = 2**28
CLUSTER_ROWS = 2048


@dataclass(eq=False, repr=False)
class Kernel(BaseKernel):
    """A circuit that turns each row into a state, and a way to compare two states.

    Column i binds `circuit.parameters[i]`, after it is multiplied by the bandwidth. The constructor's
    arguments are attributes, and are open to scikit-learn's grid search as `kernel__bandwidth` and so on.

    simulator: "auto" picks the cheapest exact route, which `route` names. "vector" and "chain" insist on one.
    max_bond: None for exact states, or a cap on the bonds of a chain. A warning then gives the error, and
        `truncation_error` keeps it: an estimate of the largest trace distance from an exact state so far.
    """

    circuit: QuantumCircuit
    _: KW_ONLY
    bandwidth: float = 1.0
    shots: int | None = None
    seed: int | None = None
    simulator: Route = "auto"
    max_bond: int | None = None

    def __post_init__(self) -> None:
        circuit = self.circuit
        if not isinstance(circuit, QuantumCircuit):
            raise TypeError(f"Expected a QuantumCircuit, such as qlab.feature_map('zz', 4); got {circuit!r}.")
        if not circuit.num_parameters or not circuit.num_qubits:
            raise ValueError("The circuit has no parameters on any qubit, so it cannot encode data.")
        require_choice("simulator", self.simulator, get_args(Route))
        if self.max_bond is not None:
            require_count("max_bond", self.max_bond)
        self.circuit = circuit.copy()
        super().__init__(feature_map=self.circuit, enforce_psd=False)
        self._configure(self.get_params())
        self._simulator = Simulator(self.circuit, self.simulator, self.max_bond)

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
        needed = 8 * len(left) * len(right) + self.state_bytes(rows, trial=False)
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

    def state_bytes(self, rows: int, trial: bool = True) -> int:
        """The memory that `states` takes for this many rows.

        The size of a compressed chain depends on the data. With `trial`, one random row is simulated to
        measure it, which raises if the circuit is too entangled. Without, such a chain is not counted.
        """
        if not trial:
            return self._simulator.state_bytes(rows)
        example = np.random.default_rng(0).random((1, self.num_features))
        return self._simulator.state_bytes(rows, self._parameter_values(example)[0])

    @abstractmethod
    def _states(self, rows: np.ndarray) -> Any: ...

    def _on_cluster(self, X: np.ndarray, Y: np.ndarray | None, scheduler: str) -> np.ndarray:
        """Workers simulate the rows of their own tiles, since sending states would take about as long."""
        right = X if Y is None else Y
        result = empty_matrix((len(X), len(right)))
        pairs = product(blocks(len(X), CLUSTER_ROWS), blocks(len(right), CLUSTER_ROWS))
        tiles = [(rows, columns) for rows, columns in pairs if Y is not None or columns.start >= rows.start]
        inputs = [(X[rows], right[columns]) for rows, columns in tiles]
        work = self.replace(seed=self._noise_key())._tile
        for position, (tile, error) in run_tasks(work, inputs, "Kernel", scheduler=scheduler):
            result[tiles[position]] = tile
            if Y is None:
                result.T[tiles[position]] = tile
            self._report_truncation(error)
        return result

    def _tile(self, inputs: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, float]:
        return self.evaluate(*inputs), self.truncation_error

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
            self.truncation_error: float = float(error)
            warnings.warn(
                f"max_bond={self.max_bond} moved a state by about {error:.1g} in trace distance, so a "
                f"fidelity may be off by {min(2 * error, 1):.1g}.",
                stacklevel=4,
            )

    def _noise_key(self) -> int:
        return secrets.randbits(64) if self.seed is None else int(self.seed) % 2**64

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **settings: Any) -> Self:
        for name in settings:
            require_choice("setting", name, self.get_params())
        if settings.keys() <= {"bandwidth", "gamma", "shots", "seed"}:
            self._configure(settings)
        else:
            self.__dict__ = vars(replace(self, **settings))
        return self

    def replace(self, **settings: Any) -> Self:
        """A copy with other settings. It is instant unless the circuit must be analysed again."""
        return copy(self).set_params(**settings)

    def __sklearn_clone__(self) -> Self:
        return self.replace()

    def _configure(self, settings: dict[str, Any]) -> None:
        """Take settings that need no new analysis of the circuit, and forget the results of earlier ones."""
        for name in settings.keys() & {"bandwidth", "gamma"}:
            require_number(name, settings[name])
        if settings.get("shots") is not None:
            require_count("shots", settings["shots"], 1, MAX_SHOTS)
        if not isinstance(settings.get("seed"), Integral | None):
            raise ValueError(f"seed must be None or a whole number; got {settings['seed']!r}.")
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

    def from_states(self, A: Any, B: Any = None, *, exact: np.ndarray | None = None) -> np.ndarray:
        if exact is None:
            return fidelity_matrix(A, B, self.shots, self._noise_key())
        return sampled_matrix(exact, B is None, self.shots, self._noise_key()) if self.shots else exact

    def _states(self, rows: np.ndarray) -> States | np.ndarray:
        """A plain array if one state vector holds every qubit."""
        states, error = self._simulator.states(self._parameter_values(rows))
        self._report_truncation(error)
        first = states.factors[0]
        return first.numbers[:, 0] if first.qubits.shape == (1, self.circuit.num_qubits) else states

    def _on_cluster(self, X: np.ndarray, Y: np.ndarray | None, scheduler: str) -> np.ndarray:
        """An entry's noise depends on its place in the whole matrix, so shots are drawn here."""
        if not self.shots:
            return super()._on_cluster(X, Y, scheduler)
        return self.from_states(X, Y, exact=self.replace(shots=None)._on_cluster(X, Y, scheduler))

    def _entry(self, first: Any, second: Any) -> float:
        if self.shots or isinstance(first, States):
            return float(self.from_states(first, second)[0, 0])
        return min(abs(complex(np.vdot(first, second))) ** 2, 1.0)
