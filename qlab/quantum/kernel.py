"""What every quantum kernel can do, and the fidelity kernel of any parameterised circuit."""

from __future__ import annotations

import secrets
import warnings
from abc import abstractmethod
from copy import copy
from dataclasses import KW_ONLY, dataclass, fields, replace
from itertools import product
from numbers import Integral
from typing import Any, ClassVar, Self, get_args

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from qiskit_machine_learning.kernels import BaseKernel

from qlab._base.checks import require_choice, require_count, require_number
from qlab._base.workers import blocks, run_tasks
from qlab.quantum.gram import MAX_SHOTS, empty_matrix, fidelity_matrix, sampled_matrix
from qlab.quantum.maps import in_column_order
from qlab.quantum.states import Route, Simulator, States, check_angles

REMEMBERED_BYTES = 2**28
CLUSTER_ROWS = 2048
INSTANT_SETTINGS = {"bandwidth", "gamma", "shots", "seed"}  # these need no new analysis of the circuit


@dataclass(eq=False, repr=False)
class Kernel(BaseKernel):
    """A circuit that turns each row into a state, and a way to compare two states.

    This is the base of `FidelityKernel` and `ProjectedKernel`. The constructor's arguments are attributes.
    They may be assigned, and are open to scikit-learn's grid search as ``kernel__bandwidth`` and so on.

    Parameters
    ----------
    circuit : QuantumCircuit
        A parameterised unitary circuit. Column i binds ``kernel.circuit.parameters[i]``. Numbered parameters
        are in the order of their numbers, also where Qiskit would put ``_x_10_`` before ``_x_2_``.
    bandwidth : float
        The factor on every column.
    shots : int, optional
        The measurements behind each number, up to 10⁹. By default the kernel is exact.
    seed : int, optional
        Fixes the shots.
    simulator : str
        "auto" takes the cheapest exact route, which `route` names. Each kind of kernel lists the others.
    max_bond : int, optional
        A cap on the bonds of a matrix product state. By default, states are exact.

    Attributes
    ----------
    truncation_error : float
        An estimate of the largest trace distance by which `max_bond` has moved a state so far.
    weights_, history_ : ndarray or None
        What `train_kernel` found, and its progress. Copies keep them, unless they get another circuit.
    """

    circuit: QuantumCircuit
    _: KW_ONLY
    bandwidth: float = 1.0
    shots: int | None = None
    seed: int | None = None
    simulator: Route = "auto"
    max_bond: int | None = None
    _projected: ClassVar[bool] = False

    def __post_init__(self) -> None:
        circuit = self.circuit
        if not isinstance(circuit, QuantumCircuit):
            raise TypeError(f"Expected a QuantumCircuit, such as qlab.feature_map('zz', 4); got {circuit!r}.")
        if not circuit.num_parameters or not circuit.num_qubits:
            raise ValueError("The circuit has no parameters on any qubit, so it cannot encode data.")
        require_choice("simulator", self.simulator, get_args(Route))
        if self.max_bond is not None:
            require_count("max_bond", self.max_bond)
        self.circuit = in_column_order(circuit)
        super().__init__(feature_map=self.circuit, enforce_psd=False)
        self._configure(self.get_params())
        self.weights_: np.ndarray | None = None
        self.history_: np.ndarray | None = None
        self._analysed_size = self._circuit_size()
        self._simulator = self._new_simulator()

    def __setattr__(self, name: str, value: Any) -> None:
        if "_simulator" in vars(self) and name in self.get_params():
            self.set_params(**{name: value})
        else:
            super().__setattr__(name, value)

    @property
    def route(self) -> str:
        """How the states are simulated, in words."""
        self._follow_circuit()
        return str(self._simulator)

    def evaluate(  # type: ignore[override]
        self, X: Any = None, Y: Any = None, *, scheduler: str = "", x_vec: Any = None, y_vec: Any = None
    ) -> np.ndarray:
        """Compute the kernel matrix.

        Parameters
        ----------
        X : array-like of shape (rows, columns)
            The rows of the matrix.
        Y : array-like of shape (other rows, columns), optional
            The columns of the matrix, usually the training rows. If it is absent or equals `X`, the result
            is a training matrix: symmetric, with a diagonal of 1.
        scheduler : str, optional
            The address of a Dask scheduler, whose workers then simulate and compare the rows.
        x_vec, y_vec : array-like, optional
            qiskit-machine-learning's names for `X` and `Y`.

        Returns
        -------
        ndarray of shape (rows, other rows)
        """
        self._follow_circuit()
        if Y is None:
            Y = y_vec
        left = check_angles(x_vec if X is None else X, self.num_features)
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
        self._follow_circuit()
        first, second = self._remembered_state(X), self._remembered_state(Y)
        return 1.0 if first is second else self._entry(first, second)

    def states(self, X: ArrayLike) -> Any:
        """Simulate rows once, to compare them many times with `from_states`.

        Parameters
        ----------
        X : array-like of shape (rows, columns)
            The rows.

        Returns
        -------
        array-like, indexable by rows
            For a `FidelityKernel`, an array of state vectors if one vector holds every qubit, as it always
            does up to 4 qubits. Otherwise a compact form, which ``np.asarray`` turns into that array. For a
            `ProjectedKernel`, the exact ⟨X⟩, ⟨Y⟩ and ⟨Z⟩ of each qubit in turn.
        """
        self._follow_circuit()
        return self._states(check_angles(X, self.num_features))

    @abstractmethod
    def from_states(self, A: Any, B: Any = None, *, exact: np.ndarray | None = None) -> np.ndarray:
        """Compute the matrix that `evaluate` would, from what `states` gave.

        Parameters
        ----------
        A, B : array-like
            The states of `X` and of `Y`. Without `B`, the result is the training matrix of `A`.
        exact : ndarray, optional
            The same matrix without shots, if you have it. The result is the same, only sooner.
        """

    def with_scale(self, X: ArrayLike) -> Self:
        """Return the kernel with ``gamma="scale"`` fixed to a number. Any other kernel returns itself.

        Parameters
        ----------
        X : array-like of shape (rows, columns)
            The training rows. Set the bandwidth first, since the scale depends on it.
        """
        return self

    def state_bytes(self, rows: int, trial: bool = True) -> int:
        """Return the memory that `states` takes.

        Parameters
        ----------
        rows : int
            The number of rows.
        trial : bool
            The size of a compressed matrix product state depends on the data. If true, one random row is
            simulated to measure it, which raises if the circuit is too entangled. If not, it is left out.
        """
        if not trial:
            return self._simulator.state_bytes(rows)
        example = np.random.default_rng(0).random((1, self.num_features))
        return self._simulator.state_bytes(rows, self._parameter_values(example)[0])

    def _new_simulator(self, for_training: bool = False) -> Simulator:
        return Simulator(self.circuit, self.simulator, self.max_bond, self._projected, for_training)

    def _circuit_size(self) -> tuple[int, int]:
        return len(self.circuit.data), self.circuit.num_parameters

    def _follow_circuit(self) -> None:
        """Analyse the circuit again if gates were added to it, or parameters bound, in place."""
        if self._circuit_size() != self._analysed_size:
            self.set_params(circuit=self.circuit)

    @abstractmethod
    def _states(self, rows: np.ndarray) -> Any: ...

    def _on_cluster(self, X: np.ndarray, Y: np.ndarray | None, scheduler: str) -> np.ndarray:
        """Workers simulate the rows of their own tiles, since sending states would take about as long."""
        right = X if Y is None else Y
        result = empty_matrix((len(X), len(right)))
        pairs = product(blocks(len(X), CLUSTER_ROWS), blocks(len(right), CLUSTER_ROWS))
        tiles = [(rows, columns) for rows, columns in pairs if Y is not None or columns.start >= rows.start]
        inputs = [(X[rows], right[columns]) for rows, columns in tiles]
        work = self.with_scale(right).replace(seed=self._noise_key())._tile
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
        key = np.asarray(row, dtype=complex).tobytes()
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
        """Return the constructor's arguments.

        Parameters
        ----------
        deep : bool
            Ignored, since a kernel holds no estimators.
        """
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **settings: Any) -> Self:
        """Change settings in place, as assigning them does, and return the kernel.

        Parameters
        ----------
        **settings
            Any of the constructor's arguments.
        """
        for name in settings:
            require_choice("setting", name, self.get_params())
        if settings.keys() <= INSTANT_SETTINGS:
            self._configure(settings)
            return self
        rebuilt = replace(self, **settings)
        if "circuit" not in settings:
            rebuilt.weights_, rebuilt.history_ = self.weights_, self.history_
        self.__dict__ = vars(rebuilt)
        return self

    def replace(self, **settings: Any) -> Self:
        """Return a copy with other settings. It is instant unless the circuit must be analysed again.

        Parameters
        ----------
        **settings
            Any of the constructor's arguments.
        """
        return copy(self).set_params(**settings)

    def __sklearn_clone__(self) -> Self:
        return self.replace()

    def _configure(self, settings: dict[str, Any]) -> None:
        """Take settings that need no new analysis of the circuit, and forget the results of earlier ones."""
        if "bandwidth" in settings:
            require_number("bandwidth", settings["bandwidth"])
        if settings.get("gamma", "scale") != "scale":
            require_number('gamma, unless it is "scale",', settings["gamma"])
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
        gamma = f", gamma={self.gamma!r}" if hasattr(self, "gamma") else ""
        return f"{type(self).__name__}({circuit}, bandwidth={self.bandwidth}, shots={self.shots}{gamma})"


class FidelityKernel(Kernel):
    """`k(x, y) = |⟨ψ(b·x)|ψ(b·y)⟩|²`, where ψ is the circuit's state and b the bandwidth.

    Parameters
    ----------
    circuit : QuantumCircuit
        A parameterised unitary circuit. Column i binds ``kernel.circuit.parameters[i]``.
    bandwidth : float
        The factor b on every column.
    shots : int, optional
        If given, each entry is a binomial frequency of this many shots, up to 10⁹. A noisy matrix is never
        repaired here: see `nearest_psd`.
    seed : int, optional
        The same seed and input give the same noisy matrix, on any number of threads.
    simulator : {"auto", "vector", "mps"}
        "auto" takes the cheapest exact route, which `route` names. The others insist on state vectors or on
        a matrix product state (also called "chain").
    max_bond : int, optional
        A cap on the bonds of a matrix product state. By default states are exact, and a circuit that needs a
        bond above 128 is refused; above 16, if its gates could double one bond more than 48 times. If the
        cap cuts anything, a warning gives the error, and `truncation_error` keeps the largest.

    Examples
    --------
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
