"""What every quantum kernel can do, and the fidelity kernel of any parameterised circuit."""

import secrets
from abc import abstractmethod
from copy import copy
from inspect import signature
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from qiskit_machine_learning.kernels import BaseKernel

from qlab._base.checks import require_memory, suggestion
from qlab.quantum.fusion import FusedCircuit
from qlab.quantum.gram import fidelity_matrix, sampled_matrix
from qlab.quantum.shots import check_shots
from qlab.quantum.states import check_angles, simulate, state_bytes, unitary_part


class Kernel(BaseKernel):
    """A circuit that turns each row into a state, and a way to compare two states.

    Column i binds `circuit.parameters[i]`, after it is multiplied by the bandwidth. The constructor's
    arguments are attributes, and are open to scikit-learn's grid search as `kernel__bandwidth` and so on.
    """

    bandwidth: float
    shots: int | None
    seed: int | None

    def __init__(self, circuit: QuantumCircuit, **settings: Any) -> None:
        super().__init__(feature_map=unitary_part(circuit), enforce_psd=False)
        self._fused = FusedCircuit(self.circuit)
        self._configure(settings)

    @property
    def circuit(self) -> QuantumCircuit:
        return self.feature_map

    def evaluate(  # type: ignore[override]
        self, X: Any = None, Y: Any = None, *, x_vec: Any = None, y_vec: Any = None
    ) -> np.ndarray:
        """The matrix between the rows of `X` and of `Y`, or the symmetric training matrix of `X`.

        `x_vec` and `y_vec` are qiskit-machine-learning's names for the two.
        """
        X, Y = x_vec if X is None else X, y_vec if Y is None else Y
        left = check_angles(X, self.num_features)
        right = left if Y is None else check_angles(Y, self.num_features, "Y")
        # scikit-learn asks for a training matrix by passing the same rows twice.
        symmetric = Y is None or np.array_equal(left, right)
        require_memory(
            8 * len(left) * len(right) + self.state_bytes(len(left) + (0 if symmetric else len(right))),
            f"A {len(left):,} × {len(right):,} kernel matrix on {self.circuit.num_qubits} qubits",
        )
        return self.from_states(self._states(left), None if symmetric else self._states(right))

    def __call__(self, X: ArrayLike, Y: ArrayLike | None = None) -> Any:
        """`evaluate`, but a number for two flat rows, which is how `KernelRidge` and `KernelPCA` ask."""
        matrix = self.evaluate(X, Y)
        return float(matrix[0, 0]) if np.ndim(X) == 1 and Y is not None and np.ndim(Y) == 1 else matrix

    def states(self, X: ArrayLike) -> Any:
        """What the kernel needs of each row, indexable by rows. Keep it to compare rows many times."""
        return self._states(check_angles(X, self.num_features))

    @abstractmethod
    def from_states(self, A: Any, B: Any = None, *, exact: np.ndarray | None = None) -> np.ndarray:
        """Like `evaluate`, on what `states` gave.

        `exact` is the same matrix without shots, if you have it. The result is the same, only sooner.
        """

    @abstractmethod
    def state_bytes(self, rows: int) -> int:
        """The memory that `states` takes for this many rows."""

    @abstractmethod
    def _states(self, rows: np.ndarray) -> Any: ...

    def _noise_key(self) -> int:
        return secrets.randbits(64) if self.seed is None else int(self.seed) % 2**64

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in signature(type(self)).parameters}

    def set_params(self, **settings: Any) -> Self:
        known = self.get_params()
        for name in settings.keys() - known:
            raise ValueError(f"{type(self).__name__} has no setting {name!r}. {suggestion(name, known)}")
        if "circuit" in settings:
            vars(self).update(vars(type(self)(**known | settings)))
        else:
            self._configure(settings)
        return self

    def replace(self, **settings: Any) -> Self:
        """A copy with other settings. It is instant, because the circuit is not analysed again."""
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

    def __repr__(self) -> str:
        settings = [f"{name}={value}" for name, value in self.get_params().items() if name != "circuit"]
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
    ) -> None:
        super().__init__(circuit, bandwidth=bandwidth, shots=shots, seed=seed)

    def from_states(self, A: Any, B: Any = None, *, exact: np.ndarray | None = None) -> np.ndarray:
        if exact is None:
            return fidelity_matrix(A, B, self.shots, self._noise_key())
        if exact.shape != (shape := (len(A), len(A if B is None else B))):
            raise ValueError(f"These states have a matrix of shape {shape}, but `exact` has {exact.shape}.")
        return sampled_matrix(exact, B is None, self.shots, self._noise_key()) if self.shots else exact

    def state_bytes(self, rows: int) -> int:
        return state_bytes(rows, self._fused.qubits)

    def _states(self, rows: np.ndarray) -> Any:
        return simulate(self._fused, self.bandwidth * rows)
