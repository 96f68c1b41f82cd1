"""Aer's noise model of the active qubits, applied to many rows of parameter values at once.

Aer simulates one binding after another. Here a block of density matrices goes through each gate in one
matrix product. They are held in the Pauli basis, where states and channels are real.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.quantum_info import PTM
from qiskit.transpiler import Target

from qlab.hardware.layout import Placement, used_target
from qlab.quantum.angles import AngleTable

MAX_SIMULATED_QUBITS = 12
BLOCK_VALUES = 2**16  # half a megabyte of states stays in a core's cache
ZERO_STATE = np.array([1.0, 0, 0, 1])  # the expectations of I, X, Y and Z
MEASUREMENT = np.array([[1, 0, 0, 1], [1, 0, 0, -1]]) / 2
TRACE = np.array([[1.0, 0, 0, 0]])


def channels(target: Target, placed: Sequence[Placement]) -> dict[str, np.ndarray]:
    """The error that follows each gate, and each readout's confusion matrix, by keys such as 'cz 4 5'."""
    from qiskit_aer.noise.device import basic_device_gate_errors, basic_device_readout_errors

    found = {}
    for placement in placed:
        cut = used_target(target, placement)
        errors = basic_device_gate_errors(target=cut, thermal_relaxation=bool(cut.qubit_properties))
        for name, on, error in errors:
            found[_key(name, [placement.qubits[qubit] for qubit in on])] = _mixture(error)
        for (qubit,), error in basic_device_readout_errors(target=cut):
            found[_key("measure", [placement.qubits[qubit]])] = error.probabilities.T
    return found


def require_simulable(qubits: int) -> None:
    if qubits > MAX_SIMULATED_QUBITS:
        raise ValueError(
            f"A noise model simulates at most {MAX_SIMULATED_QUBITS} qubits, and the circuit uses {qubits}."
        )


class NoisyTile:
    """The part of a transpiled circuit that acts on `qubits`, with its noise."""

    def __init__(
        self, circuit: QuantumCircuit, qubits: Sequence[int], noise: Mapping[str, np.ndarray]
    ) -> None:
        self._width = len(qubits)
        self._table = AngleTable(circuit.parameters)
        self._steps: list[list[Any]] = []  # [axes, a matrix or the column of an RZ angle]
        self._latest: dict[int, list[Any]] = {}
        readout, measured = dict.fromkeys(range(self._width), TRACE), {}
        axis_of = {circuit.qubits[qubit]: axis for axis, qubit in enumerate(qubits)}
        for step in circuit.data:
            if step.qubits[0] not in axis_of or step.name == "barrier":
                continue
            axes = [axis_of[qubit] for qubit in step.qubits]
            error = noise.get(_key(step.name, [qubits[axis] for axis in axes]))
            if step.name == "measure":
                readout[axes[0]] = MEASUREMENT if error is None else error @ MEASUREMENT
                measured[axes[0]] = circuit.find_bit(step.clbits[0]).index
                continue
            self._add_gate(step.operation, axes)
            if error is not None:
                self._add_matrix(error, axes)
        self._steps += [[[axis], matrix] for axis, matrix in readout.items()]
        self._bit_order = sorted(readout, key=lambda axis: -measured.get(axis, -1))

    def probabilities(self, bindings: np.ndarray) -> Iterator[np.ndarray]:
        """For consecutive blocks of rows, the chance of each outcome (rows × 2^measured qubits)."""
        start = reduce(np.multiply.outer, [ZERO_STATE] * self._width)
        block = max(1, BLOCK_VALUES // start.size)
        for first in range(0, len(bindings), block):
            angles = self._table.evaluate(bindings[first : first + block]).T
            cos, sin = np.cos(angles), np.sin(angles)
            states = np.repeat(start[..., None], angles.shape[1], axis=-1)
            for axes, action in self._steps:
                if isinstance(action, int):
                    _, x, y, _ = states.swapaxes(0, axes[0])
                    x[...], y[...] = cos[action] * x - sin[action] * y, sin[action] * x + cos[action] * y
                else:
                    states = _apply(action, states, axes)
            chances = states.transpose(-1, *self._bit_order).reshape(angles.shape[1], -1).clip(0)
            yield chances / chances.sum(axis=1, keepdims=True)

    def _add_gate(self, gate: Any, axes: list[int]) -> None:
        if not gate.is_parameterized():
            self._add_matrix(_transfer_matrix(gate), axes)
        elif gate.name == "rz":
            self._add_step(self._table.column(gate.params[0]), axes)
        else:  # u1, u2 and u3 of the oldest models
            alone = QuantumCircuit(1).compose(gate)
            for step in transpile(alone, basis_gates=["rz", "sx"], optimization_level=0).data:
                self._add_gate(step.operation, axes)

    def _add_matrix(self, matrix: np.ndarray, axes: list[int]) -> None:
        """Multiply it into the latest matrix on these qubits where there is one, to save a pass."""
        latest = self._latest.get(axes[0])
        if (
            latest is None
            or isinstance(latest[1], int)
            or any(self._latest.get(a) is not latest for a in axes)
        ):
            self._add_step(matrix, axes)
            return
        shape = (4,) * len(latest[0]) + (-1,)
        within = [latest[0][::-1].index(axis) for axis in axes]
        latest[1] = _apply(matrix, latest[1].reshape(shape), within).reshape(latest[1].shape)

    def _add_step(self, action: np.ndarray | int, axes: list[int]) -> None:
        self._steps.append([axes, action])
        self._latest |= dict.fromkeys(axes, self._steps[-1])


def _mixture(error: Any) -> np.ndarray:
    """The same as PTM(error), which takes ten times as long because it converts each operation anew."""
    size = 4**error.num_qubits
    total = np.zeros((size, size))
    for chance, circuit in zip(error.probabilities, error.circuits, strict=True):
        term = np.eye(size).reshape(*[4] * error.num_qubits, size)
        for step in circuit.data:
            axes = [error.num_qubits - 1 - circuit.find_bit(qubit).index for qubit in step.qubits]
            term = _apply(_transfer_matrix(step.operation), term, axes)
        total += chance * term.reshape(size, size)
    return total


_KNOWN: dict[tuple[Any, ...], np.ndarray] = {}


def _transfer_matrix(operation: Any) -> np.ndarray:
    key = operation.name, *(np.asarray(value).tobytes() for value in operation.params)
    if key not in _KNOWN:
        _KNOWN[key] = PTM(operation).data.real
    return _KNOWN[key]


def _apply(matrix: np.ndarray, tensor: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """The matrix on some axes of the tensor. As in Qiskit, its first qubit is the least significant."""
    order = [*axes[::-1], *(axis for axis in range(tensor.ndim) if axis not in axes)]
    moved = tensor.transpose(order)
    product = matrix @ moved.reshape(matrix.shape[1], -1)
    return product.reshape(-1, *moved.shape[1:]).transpose(np.argsort(order))


def _key(gate: str, qubits: Sequence[int]) -> str:
    return " ".join([gate, *map(str, qubits)])
