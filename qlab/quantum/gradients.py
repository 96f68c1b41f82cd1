"""The gradient of any function of a kernel matrix by the circuit's weights."""

from collections.abc import Callable
from functools import partial

import numpy as np

from qlab._base.workers import blocks, check_stop, run_in_threads
from qlab.quantum.gates import PAULIS
from qlab.quantum.gram import SECONDS_PER_MULTIPLICATION, fidelity_matrix, gaussian_matrix
from qlab.quantum.kernel import Kernel
from qlab.quantum.projected import ProjectedKernel, gamma_for
from qlab.quantum.states import Simulator, States
from qlab.quantum.trainable import CircuitWeights

TASK_PRODUCTS = 2**30
STEP = 1e-7  # of a forward difference, whose error is then about as large as that of rounding
# From a matrix to a value, and the value's derivative by each entry.
Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]
# From the derivatives by the logarithm of each entry to those by each row's gate angles.
Backward = Callable[[np.ndarray], np.ndarray]


class Differentiable:
    """A kernel's exact training matrix as a function of its weights."""

    def __init__(self, kernel: Kernel, weights: CircuitWeights) -> None:
        self.kernel, self.weights = kernel, weights
        self.simulator = kernel._new_simulator(for_training=True)

    def loss_and_gradient(self, loss: Loss, X: np.ndarray, values: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss on the rows `X` with the weights at `values`, and its gradient by them.

        State vectors and light cones take one reverse pass. A matrix product state takes one more matrix
        for each weight.
        """
        angles = self.kernel.bandwidth * X
        parameters = self.weights.beside(angles, values)
        K, backward = self._forward(parameters)
        value, by_entry = loss(K)
        if self.simulator.mps:
            moved = (self.weights.beside(angles, each) for each in values + STEP * np.eye(len(values)))
            changes = [np.einsum("ij,ij", self._forward(each)[0] - K, by_entry) for each in moved]
            return value, np.array(changes) / STEP
        by_parameter = self.simulator.angles.gradient(parameters, backward(by_entry * K))
        return value, by_parameter[:, self.weights.positions].sum(axis=0)

    def _forward(self, parameters: np.ndarray) -> tuple[np.ndarray, Backward]:
        check_stop()
        if not isinstance(self.kernel, ProjectedKernel):
            states, _ = self.simulator.states(parameters)
            return fidelity_matrix(states), partial(_through_states, self.simulator, parameters, states)
        bloch, _ = self.simulator.bloch_vectors(parameters)
        setting = self.kernel.gamma
        gamma = gamma_for(setting, bloch, len(self.weights.data_positions)) / 2  # on Bloch vectors

        def backward(by_log: np.ndarray) -> np.ndarray:
            by_bloch = 4 * gamma * (by_log @ bloch - by_log.sum(axis=1, keepdims=True) * bloch)
            if setting == "scale" and bloch.var():  # gamma then shrinks as the vectors spread
                spread = bloch - bloch.mean()
                by_bloch -= np.sum(by_bloch * bloch) / np.sum(spread**2) * spread
            return _through_densities(self.simulator, parameters, by_bloch)

        return gaussian_matrix(bloch, None, gamma), backward


def _through_states(
    simulator: Simulator, parameters: np.ndarray, states: States, by_log: np.ndarray
) -> np.ndarray:
    """A fidelity is the product of |G|² over the groups, for G = ⟨ψᵢ|ψⱼ⟩.

    So in each group, row i's costate is 4 Σⱼ by_logᵢⱼ / Gᵢⱼ · ψⱼ.
    """
    angles = simulator.angles.evaluate(parameters)
    by_angle = np.zeros_like(angles)
    products = states.nbytes // 16  # for each row

    def run(rows: slice) -> None:
        for circuit, factor in zip(simulator.vectors, states.factors, strict=True):
            costates = np.empty_like(factor.numbers[rows])
            for group, vectors in enumerate(factor.vectors()):
                check_stop()
                overlaps = vectors[rows].conj() @ vectors.T
                squares = overlaps.real**2 + overlaps.imag**2
                squares[squares < 1e-14] = np.inf  # a fidelity of 0 has no slope
                costates[:, group] = (overlaps.conj() * (4 * by_log[rows] / squares)) @ vectors
            circuit.add_gradient(factor.numbers[rows].copy(), costates, angles[rows], by_angle[rows])

    tasks = blocks(len(angles), min(TASK_PRODUCTS // products, 128, (len(angles) + 1) // 2))
    run_in_threads(run, tasks, 16 * len(angles) * products * SECONDS_PER_MULTIPLICATION, "Gradient")
    return by_angle


def _through_densities(simulator: Simulator, parameters: np.ndarray, by_bloch: np.ndarray) -> np.ndarray:
    """To first order the loss is Σ tr(ρ·O) over the qubits, where O weights X, Y and Z by `by_bloch`."""
    angles = simulator.angles.evaluate(parameters)
    by_angle = np.zeros_like(angles)
    observables = np.tensordot(by_bloch.reshape(len(angles), -1, 3), list(PAULIS.values()), 1)

    def run(rows: slice) -> None:
        for part in simulator.parts:
            part.add_observable_gradient(angles[rows], observables[rows], by_angle[rows])

    simulator.in_blocks(parameters, run, "Gradient")
    return by_angle
