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
from qlab._base.progress import progress
from qlab._base.workers import cluster
from qlab.quantum.gram import Noise, empty_matrix, fidelity_matrix, sampled_matrix
from qlab.quantum.shots import check_shots
from qlab.quantum.states import Method, Simulator, States, check_angles, unitary_part

REMEMBERED_BYTES = 2**28
CLUSTER_ROWS, CLUSTER_BYTES = 1024, 2**27  # the most in a block of states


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

    def __init__(
        self, circuit: QuantumCircuit, simulator: Method, max_bond: int | None, **settings: Any
    ) -> None:
        if simulator not in get_args(Method):
            raise ValueError(f"Unknown simulator {simulator!r}. {suggestion(simulator, get_args(Method))}")
        if max_bond is not None:
            require_count("max_bond", max_bond)
        super().__init__(feature_map=unitary_part(circuit), enforce_psd=False)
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
        self,
        X: Any = None,
        Y: Any = None,
        *,
        scheduler: str | None = None,
        x_vec: Any = None,
        y_vec: Any = None,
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
        return 1.0 if first is second else self._pair(first, second)

    def states(self, X: ArrayLike) -> Any:
        """What the kernel needs of each row, indexable by rows. Keep it to compare rows many times."""
        return self._states(check_angles(X, self.num_features))

    def from_states(self, A: Any, B: Any = None, *, exact: np.ndarray | None = None) -> np.ndarray:
        """Like `evaluate`, on what `states` gave.

        `exact` is the same matrix without shots, if you have it. The result is the same, only sooner.
        """
        if exact is not None and exact.shape != (shape := (len(A), len(A if B is None else B))):
            raise ValueError(f"These states have a matrix of shape {shape}, but `exact` has {exact.shape}.")
        return self._compare(A, B, exact) if exact is None or self.shots else exact

    def state_bytes(self, rows: int) -> int:
        """The memory that `states` takes for this many rows. Raises if the circuit is too entangled.

        Where bonds depend on the row, they are those of a row of random numbers between 0 and 1.
        """
        example = np.random.default_rng(0).random((1, self.num_features))
        return self._simulator.state_bytes(rows, self._parameter_values(example)[0])

    def _least_bytes(self, rows: int) -> int:
        return self._simulator.state_bytes(rows)

    @abstractmethod
    def _states_and_error(self, rows: np.ndarray) -> tuple[Any, float]: ...

    def _states(self, rows: np.ndarray) -> Any:
        states, error = self._states_and_error(rows)
        self._report_truncation(error)
        return states

    def _tile(self, corner: tuple[int, int], *blocks: tuple[Any, float]) -> tuple[np.ndarray, float]:
        states, errors = zip(*blocks, strict=True)
        return self._compare(*states, corner=corner), max(errors)

    @abstractmethod
    def _compare(
        self, A: Any, B: Any = None, exact: Any = None, corner: tuple[int, int] = (0, 0)
    ) -> np.ndarray:
        """`from_states`, for the part of a larger matrix that starts at `corner`."""

    def _on_cluster(self, X: np.ndarray, Y: np.ndarray | None, scheduler: str) -> np.ndarray:
        """Each block of rows is simulated once, and its states stay on the cluster."""
        kernel, shape = self.replace(seed=self._noise_key()), (len(X), len(X if Y is None else Y))
        height = max(1, min(CLUSTER_ROWS, CLUSTER_BYTES // self.state_bytes(1)))
        result = empty_matrix(shape)
        with cluster(scheduler) as client:
            from distributed import as_completed

            def simulate(rows: np.ndarray) -> dict[int, Any]:
                starts = range(0, len(rows), height)
                return {
                    i: client.submit(kernel._states_and_error, rows[i : i + height], pure=False)
                    for i in starts
                }

            left = simulate(X)
            right = left if Y is None else simulate(Y)
            tiles = {
                client.submit(kernel._tile, (i, j), *([a] if a is b else [a, b]), pure=False): (i, j)
                for i, a in left.items()
                for j, b in right.items()
                if Y is not None or i <= j
            }
            for done in progress(as_completed(tiles, loop=client.loop), "Kernel", len(tiles)):
                (i, j), (tile, error) = tiles.pop(done), done.result()
                result[i : i + height, j : j + height] = tile
                if Y is None:
                    result[j : j + height, i : i + height] = tile.T
                self._report_truncation(error)
        return result

    def _parameter_values(self, rows: np.ndarray) -> np.ndarray:
        return self.bandwidth * rows

    def _remembered_state(self, row: ArrayLike) -> Any:
        """Estimators that ask pair by pair would otherwise simulate each row once for every other."""
        values = np.asarray(row)
        key = self.bandwidth, values.dtype, values.tobytes() if values.dtype != object else tuple(values)
        if (state := self._remembered.get(key)) is None:
            state = self.states(values)
            if len(self._remembered) * (state.nbytes + 1000) > REMEMBERED_BYTES:
                self._remembered.clear()
            self._remembered[key] = state
        return state

    def _pair(self, first: Any, second: Any) -> float:
        return float(self.from_states(first, second)[0, 0])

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
        for name in settings.keys() - known:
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
        self.truncation_error: float = 0.0
        self._remembered: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_remembered": {}}

    def __repr__(self) -> str:
        settings = [
            f"{name}={value}"
            for name, value in self.get_params().items()
            if name != "circuit" and value not in (None, "auto")
        ]
        circuit = f"{self.circuit.name} on {self.circuit.num_qubits} qubits"
        return f"{type(self).__name__}({circuit}, {', '.join(settings)})"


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

    def _compare(
        self, A: Any, B: Any = None, exact: Any = None, corner: tuple[int, int] = (0, 0)
    ) -> np.ndarray:
        noise = Noise(self.shots, self._noise_key(), *corner) if self.shots else None
        return fidelity_matrix(A, B, noise) if exact is None else sampled_matrix(exact, B is None, noise)

    def _states_and_error(self, rows: np.ndarray) -> tuple[States | np.ndarray, float]:
        states = self._simulator.states(self._parameter_values(rows))
        return states, getattr(states, "error", 0.0)

    def _pair(self, first: Any, second: Any) -> float:
        if self.shots or isinstance(first, States):
            return super()._pair(first, second)
        return min(abs(complex(np.vdot(first, second))) ** 2, 1.0)
