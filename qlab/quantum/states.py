"""Simulate one circuit for many rows of parameter values."""

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from qiskit.circuit import AnnotatedOperation, Gate

from qlab._base.checks import require_memory
from qlab._base.workers import run_in_threads
from qlab.quantum.fusion import NO_EFFECT, FusedCircuit

MAX_QUBITS = 30
BLOCK_AMPLITUDES = 2**15  # half a megabyte of states stays in a core's cache through all layers
ANGLE_ROWS = 4096
SECONDS_PER_AMPLITUDE = 1e-8  # for each layer


def check_angles(X: ArrayLike, width: int, name: str = "X") -> np.ndarray:
    """`X` as a matrix of finite floats with one column a circuit parameter. One flat row is accepted."""
    try:
        if np.iscomplexobj(X):
            raise TypeError("they are complex")
        rows = np.atleast_2d(np.asarray(X, dtype=float))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a dense table of real numbers: {error}") from error
    if rows.ndim > 2:
        raise ValueError(f"{name} must have rows and columns, but has {rows.ndim} dimensions.")
    if rows.shape[1] != width:
        raise ValueError(f"{name} has {rows.shape[1]} columns, but the circuit has {width} parameters.")
    if not np.isfinite(rows).all():
        row, column = np.argwhere(~np.isfinite(rows))[0]
        kind = "NaN" if np.isnan(rows[row, column]) else "infinity"
        raise ValueError(f"{name} holds {kind} in row {row}, column {column}. Fill or drop such cells first.")
    return rows


def unitary_part(circuit: QuantumCircuit) -> QuantumCircuit:
    """A copy of a feature map, once it is known to have parameters and only unitary operations."""
    if not isinstance(circuit, QuantumCircuit):
        raise TypeError(
            f"Expected a Qiskit QuantumCircuit, such as qlab.feature_map('zz', 4); got {circuit!r}."
        )
    _require_unitary(circuit)
    if not circuit.num_parameters or not circuit.num_qubits:
        raise ValueError("The circuit has no parameters on any qubit, so it cannot encode data.")
    return circuit.copy()


def _require_unitary(circuit: QuantumCircuit) -> None:
    for instruction in circuit.data:
        if instruction.is_standard_gate() or instruction.name in NO_EFFECT:
            continue
        operation = instruction.operation
        if instruction.name == "measure":
            raise ValueError(
                "The circuit has measurements, but a feature map must be unitary. "
                "Drop them with circuit.remove_final_measurements()."
            )
        if isinstance(operation, Gate | AnnotatedOperation) or hasattr(operation, "to_matrix"):
            continue
        if getattr(operation, "definition", None) is None:
            raise ValueError(f"The circuit has a {instruction.name!r}, but a feature map must be unitary.")
        _require_unitary(operation.definition)


def state_bytes(rows: int, qubits: int) -> int:
    return 16 * rows * 2**qubits


def simulate(circuit: FusedCircuit, rows: np.ndarray) -> np.ndarray:
    """The state vector for each row of parameter values, in Qiskit's order of amplitudes."""
    require_memory(
        state_bytes(len(rows) + 2, circuit.qubits),
        f"Simulating {len(rows):,} rows on {circuit.qubits} qubits",
    )
    if circuit.qubits > MAX_QUBITS:
        raise ValueError(f"The simulator takes at most {MAX_QUBITS} qubits; got {circuit.qubits}.")
    states = np.empty((len(rows), 2**circuit.qubits), dtype=complex)
    block = max(1, BLOCK_AMPLITUDES >> circuit.qubits)
    span = min(ANGLE_ROWS, 8 * block, max(block, len(rows) // 2 + 1))

    def run(first: int) -> None:
        angles = circuit.angles.evaluate(rows[first : first + span])
        start_amplitudes = np.exp(1j * (angles @ circuit.global_phase))
        for start in range(0, len(angles), block):
            part = slice(start, start + block)
            amplitudes = states[first : first + span][part]
            amplitudes[:] = 0
            amplitudes[:, 0] = start_amplitudes[part]
            for layer in circuit.layers:
                layer.apply(amplitudes, angles[part])

    seconds = states.size * len(circuit.layers) * SECONDS_PER_AMPLITUDE
    run_in_threads(run, range(0, len(rows), span), seconds, "States")
    return states
