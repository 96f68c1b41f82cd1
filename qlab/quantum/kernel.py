"""The fidelity kernel of any parameterised circuit."""

from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from qiskit_machine_learning.kernels import BaseKernel

from qlab._base.checks import require_memory
from qlab._base.storage import content_hash
from qlab.quantum.fusion import FusedCircuit
from qlab.quantum.gram import fidelity_matrix
from qlab.quantum.shots import check_shots
from qlab.quantum.states import check_angles, simulate, state_bytes, unitary_part


class FidelityKernel(BaseKernel):
    """k(x, y) = |⟨ψ(b·x)|ψ(b·y)⟩|², where ψ is the circuit's state and b the bandwidth.

    Column i binds `circuit.parameters[i]`. With `shots`, each entry is a binomial frequency, and the
    same `seed` and input give the same matrix. A noisy matrix is never repaired here: see `nearest_psd`.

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
        if not isinstance(bandwidth, Real) or not 0 < float(bandwidth) < np.inf:
            raise ValueError(f"bandwidth must be a positive number; got {bandwidth!r}.")
        if seed is not None and not isinstance(seed, Integral):
            raise ValueError(f"seed must be None or a whole number; got {seed!r}.")
        check_shots(shots)
        super().__init__(feature_map=unitary_part(circuit), enforce_psd=False)
        self.bandwidth: float = bandwidth
        self.shots: int | None = shots
        self.seed: int | None = seed
        self._fused: FusedCircuit = FusedCircuit(self.feature_map)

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
        qubits = self._fused.qubits
        require_memory(
            8 * len(left) * len(right) + state_bytes(len(left) + (0 if symmetric else len(right)), qubits),
            f"A {len(left):,} × {len(right):,} kernel matrix on {qubits} qubits",
        )
        return self.from_states(self._simulate(left), None if symmetric else self._simulate(right))

    def __call__(self, X: ArrayLike, Y: ArrayLike | None = None) -> np.ndarray:
        return self.evaluate(X, Y)

    def states(self, X: ArrayLike) -> np.ndarray:
        """One state vector a row. Keep them to compare the same rows many times."""
        return self._simulate(check_angles(X, self.num_features))

    def _simulate(self, rows: np.ndarray) -> np.ndarray:
        return simulate(self._fused, self.bandwidth * rows)

    def from_states(self, A: np.ndarray, B: np.ndarray | None = None) -> np.ndarray:
        """Like `evaluate`, on what `states` gave."""
        if self.shots is None:
            return fidelity_matrix(A, B)
        return fidelity_matrix(A, B, int(self.shots), self._noise_key(A, B))

    def _noise_key(self, A: np.ndarray, B: np.ndarray | None) -> int:
        if self.seed is None:
            return int(np.random.default_rng().integers(2**63))
        # Other states must get other noise under one seed, while rounding errors must not matter.
        marks = [np.rint(1e4 * S.sum(axis=1).real).astype(np.int64) for S in (A, B) if S is not None]
        return int(content_hash(int(self.seed), *marks)[:16], 16)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings, open to scikit-learn's grid search as `kernel__bandwidth` and so on."""
        return {
            "circuit": self.feature_map,
            "bandwidth": self.bandwidth,
            "shots": self.shots,
            "seed": self.seed,
        }

    def set_params(self, **settings: Any) -> Self:
        FidelityKernel.__init__(self, **self.get_params() | settings)
        return self

    def __sklearn_clone__(self) -> Self:
        return type(self)(**self.get_params())

    def __repr__(self) -> str:
        return (
            f"FidelityKernel({self.feature_map.name} on {self._fused.qubits} qubits, "
            f"bandwidth={self.bandwidth}, shots={self.shots}, seed={self.seed})"
        )
