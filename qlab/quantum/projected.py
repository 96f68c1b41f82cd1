"""The projected quantum kernel of Huang et al., "Power of data in quantum machine learning" (2021)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from qlab.quantum.gram import gaussian_matrix, sample_tile
from qlab.quantum.kernel import Kernel

LEAST_VARIANCE = 1e-20  # less is rounding


@dataclass(eq=False, repr=False, kw_only=True)
class ProjectedKernel(Kernel):
    """k(x, y) = exp(−γ Σ ‖ρ(b·x) − ρ(b·y)‖²), summed over each qubit's own density matrix ρ.

    A fidelity compares whole states, and shrinks towards 0 as qubits are added. This kernel looks at one
    qubit at a time. So a device needs three circuits a row, not one a pair, and the simulator needs only
    each qubit's light cone, which makes a few layers on a whole chip quick and exact.

    Parameters
    ----------
    circuit : QuantumCircuit
        A parameterised unitary circuit. Column i binds ``kernel.circuit.parameters[i]``.
    bandwidth : float
        The factor b on every column.
    shots : int, optional
        How often a row is measured in each of three bases. By default the kernel is exact. Under one `seed`,
        a row is measured alike wherever it appears, so the matrix needs no repair.
    seed : int, optional
        Fixes the shots.
    simulator : {"auto", "vector", "mps", "cones"}
        "auto" takes the cheapest exact route, which `route` names. The others insist on state vectors, a
        matrix product state (also called "chain") or light cones.
    max_bond : int, optional
        A cap on the bonds of a matrix product state, as for `FidelityKernel`.
    gamma : float or "scale"
        The factor γ. "scale" is 1 / (columns × the variance of the training rows' exact `features`), as in
        Bowles, Ahmed and Schuld (2024). In ``kernel(X, Y)`` the training rows are `Y`, which is how
        scikit-learn passes them. `with_scale` fixes the number for good.

    Examples
    --------
    >>> from qlab import feature_map
    >>> kernel = ProjectedKernel(feature_map("zz", 100, entanglement="linear"), gamma="scale")
    >>> kernel.route
    '100 light cones of up to 5 qubits'
    >>> kernel(np.random.default_rng(0).random((20, 100))).shape
    (20, 20)
    """

    gamma: float | Literal["scale"] = 1.0
    _projected = True

    def features(self, X: ArrayLike) -> np.ndarray:
        """Return the numbers whose squared distances are the sum in the exponent.

        Parameters
        ----------
        X : array-like of shape (rows, columns)
            The rows.

        Returns
        -------
        ndarray of shape (rows, 3 × qubits)
            ⟨X⟩, ⟨Y⟩ and ⟨Z⟩ of each qubit in turn, over √2, with any shots.
        """
        return self._measured(self.states(X))

    def with_scale(self, X: ArrayLike) -> Self:
        if self.gamma != "scale":
            return self
        return self.replace(gamma=gamma_for("scale", self.states(X), self.num_features))

    def from_states(self, A: Any, B: Any = None, *, exact: np.ndarray | None = None) -> np.ndarray:
        if exact is not None and not self.shots:
            return exact
        gamma = gamma_for(self.gamma, A if B is None else B, self.num_features)
        return gaussian_matrix(self._measured(A), None if B is None else self._measured(B), gamma)

    def state_bytes(self, rows: int, trial: bool = True) -> int:
        super().state_bytes(1, trial)  # refuses a circuit that is too entangled
        return 8 * 3 * self.circuit.num_qubits * rows

    def _states(self, rows: np.ndarray) -> np.ndarray:
        vectors, error = self._simulator.bloch_vectors(self._parameter_values(rows))
        self._report_truncation(error)
        return vectors

    def _one_state(self, row: ArrayLike) -> np.ndarray:
        return self.features(row)  # measured once, or the entries would not fit into one valid matrix

    def _entry(self, first: np.ndarray, second: np.ndarray) -> float:
        if self.gamma == "scale":
            raise ValueError(
                'gamma="scale" needs all the training rows, but the kernel was asked for one pair. '
                "Use kernel.with_scale(X_train) in its place."
            )
        return float(np.exp(-self.gamma * np.sum((first - second) ** 2)))

    def _measured(self, expectations: np.ndarray) -> np.ndarray:
        if self.shots:
            chances = np.clip((1 + expectations) / 2, 0, 1)
            # A row's noise follows from its own values, and not from its place.
            row_ids = np.rint(2**24 * chances @ np.sqrt(np.arange(chances.shape[1]) + 2)).astype(np.int64)
            sample_tile(chances, row_ids, 0, self.shots, self._noise_key())
            expectations = 2 * chances - 1
        return expectations / np.sqrt(2)  # ‖ρ − σ‖² is half the squared distance of the Bloch vectors


def gamma_for(setting: float | Literal["scale"], bloch: np.ndarray, columns: int) -> float:
    """The number that a setting stands for, given the training rows' ⟨X⟩, ⟨Y⟩ and ⟨Z⟩."""
    if setting != "scale":
        return setting
    variance = bloch.var() / 2 if bloch.size else 0.0  # of the features
    return float(1 / (columns * variance)) if variance > LEAST_VARIANCE else 1.0
