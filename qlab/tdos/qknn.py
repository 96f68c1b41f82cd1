"""The paper's detector: local density by kernel nearest neighbours (its equations 6 to 10)."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.linalg import hadamard

from qlab.quantum.gram import fidelity_matrix
from qlab.tdos.detector import Detector, Points
from qlab.tdos.neighbours import highest_fidelities

if TYPE_CHECKING:
    from qlab.quantum.kernel import FidelityKernel

# The baseline's square takes half a period of each kernel, so that its opposite edges do not meet.
# The circuit turns a qubit by twice the angle.
SPANS = {"quantum": np.pi / 2, "harmonic": np.pi}
KERNELS = tuple(SPANS)
REPS = 3
HADAMARDS = hadamard(8, dtype=complex)  # times √8


@cache
def pauli_kernel(reps: int = REPS) -> "FidelityKernel":
    """The paper's circuit: Z and ZZ terms on 3 qubits, fully entangled, 3 repetitions."""
    from qlab.quantum.kernel import FidelityKernel
    from qlab.quantum.maps import feature_map

    return FidelityKernel(feature_map("zz", 3, reps))


def quantum_states(angles: np.ndarray) -> np.ndarray:
    """The states of `pauli_kernel()`, in half its time.

    A repetition is Hadamards and then a diagonal, and the state after the first is that diagonal over √8.
    """
    states = diagonal = pauli_kernel(1).states(angles)
    for _ in range(REPS - 1):
        states = states @ HADAMARDS * diagonal
    return states


def harmonic_states(angles: np.ndarray) -> np.ndarray:
    """Equation 7 over its length, so that equation 8 is the fidelity of these rows to the power P."""
    cos, sin = np.cos(angles), np.sin(angles)
    return np.hstack([cos, sin, cos * cos - sin * sin, 2 * sin * cos]) / np.sqrt(2 * angles.shape[1])


class QKNN(Detector):
    """The log of a call's mean affinity to its k most similar calls in a dictionary of normal ones.

    `kernel` is "quantum" (an exact simulation) or "harmonic". `power` is the harmonic kernel's P,
    `regularisation` is λ, and `span` is the angle that the baseline's extent is scaled to.
    """

    seconds_per_call = 1.5e-6

    def __init__(
        self,
        kernel: str = "quantum",
        dictionary_size: int = 2000,
        k: int = 5,
        *,
        power: float = 4,
        regularisation: float = 0.01,
        epsilon: float = 1e-12,
        span: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(dictionary_size=dictionary_size, k=k, seed=seed)
        self.kernel, self.power, self.span = kernel, power, span
        self.regularisation, self.epsilon = regularisation, epsilon

    @property
    def exponent(self) -> float:
        """The power that turns a fidelity into this kernel."""
        return self.power if self.kernel == "harmonic" else 1

    def angles(self, calls: pd.DataFrame) -> np.ndarray:
        """Longitude, latitude and time of day as the three angles that the kernel takes."""
        return self._angles(self.points(calls))

    def states(self, calls: pd.DataFrame) -> np.ndarray:
        """One unit vector a call: 8 complex amplitudes, or 12 harmonics."""
        return self._states(self.points(calls))

    def affinity(self, calls: pd.DataFrame, others: pd.DataFrame | None = None) -> np.ndarray:
        """The matrix of equation 6 or 8, between `calls` and `others` or among `calls`."""
        matrix = fidelity_matrix(self.states(calls), None if others is None else self.states(others))
        if self.exponent != 1:
            matrix **= self.exponent
        return matrix

    def _angles(self, points: Points) -> np.ndarray:
        # Centred on π, where the circuit's pair terms (π − x)(π − y) change most slowly.
        position = np.pi + (points.places - 0.5) * (self.span or SPANS[self.kernel])
        return np.column_stack([position, points.phase])

    def _states(self, points: Points) -> np.ndarray:
        angles = self._angles(points)
        return quantum_states(angles) if self.kernel == "quantum" else harmonic_states(angles)

    def _learn(self, dictionary: Points) -> None:
        if self.kernel not in KERNELS:
            raise ValueError(f"kernel must be 'quantum' or 'harmonic'; got {self.kernel!r}.")
        if not 0 <= self.regularisation < 1:
            raise ValueError(f"regularisation must be at least 0 and below 1; got {self.regularisation!r}.")
        for name in ("power", "epsilon", "span"):
            if (value := getattr(self, name)) is not None and not 0 < value < np.inf:
                raise ValueError(f"{name} must be a positive number; got {value!r}.")
        self._dictionary_states = self._states(dictionary)

    def _score(self, points: Points, own: np.ndarray) -> np.ndarray:
        highest = highest_fidelities(self._states(points), self._dictionary_states, self.k, own)
        # Both kernels come round again with distance, so affinity is faded out far from the baseline.
        affinity = (highest**self.exponent).mean(axis=1) * self.square_.nearness(points.places)
        return np.log((1 - self.regularisation) * affinity + self.regularisation + self.epsilon)
