"""Transpile once, cut the pairs into jobs and price them. Nothing is sent."""

import io
import secrets
from typing import Any

from numpy.typing import ArrayLike
from qiskit import QuantumCircuit, qpy
from qiskit.exceptions import QiskitError
from qiskit_ibm_runtime.utils.validations import validate_isa_circuits

from qlab.hardware.account import instance_mark, talking_to
from qlab.hardware.backends import get_backend, is_device
from qlab.hardware.inputs import Inputs, check_inputs, check_options
from qlab.hardware.layout import place, side_by_side, two_qubit_gates
from qlab.hardware.noise import channels
from qlab.hardware.pairs import cut_into_chunks
from qlab.hardware.runplan import JOB_OVERHEAD_SECONDS, MAX_JOB_SECONDS, Chunk, Plan
from qlab.hardware.template import templates

MAX_JOBS = 1000
MAX_BOUND_VALUES = 2_000_000  # 16 MB a request
MAX_RESULT_BITS = 200_000_000  # the client decodes each into a byte
USUAL_REP_DELAY = 250e-6
CIRCUIT_ALLOWANCE = 100e-6  # IBM's quick formula: 0.00035 s an execution, at the usual delay


def plan(
    circuit: QuantumCircuit,
    X_train: ArrayLike,
    X_test: ArrayLike | None = None,
    *,
    backend: Any = "fake_torino",
    service: Any = None,
    **options: Any,
) -> Plan:
    """What `submit` would run with the same arguments, and its price. It spends and writes nothing."""
    inputs = check_inputs(circuit, X_train, X_test, backend, check_options(**options))
    return make_plan(circuit, inputs, get_backend(backend, circuit.num_qubits, service))


def make_plan(circuit: QuantumCircuit, inputs: Inputs, backend: Any) -> Plan:
    options, on_device = inputs.options, is_device(backend)
    if on_device:
        with talking_to(backend.service, f"read the calibration of {backend.name}"):
            backend.properties()
    target = backend.target
    configuration = backend.configuration() if hasattr(backend, "configuration") else None
    if options.shots > (most_shots := getattr(configuration, "max_shots", options.shots)):
        raise ValueError(f"{backend.name} takes at most {most_shots:,} shots; got {options.shots:,}.")
    if options.qubits and options.qubits[-1] >= target.num_qubits:
        raise ValueError(f"{backend.name} has qubits 0 to {target.num_qubits - 1}; got {options.qubits[-1]}.")

    pairs = len(inputs.pairs)
    placed = place(templates(circuit), target, options.qubits, min(options.tiles, pairs), backend.name)
    whole = side_by_side(placed, target.num_qubits, 2 * circuit.num_parameters)
    validate_isa_circuits([whole], target)

    delay = getattr(configuration, "default_rep_delay", None) or USUAL_REP_DELAY
    seconds_per_execution = delay + max(CIRCUIT_ALLOWANCE, _duration(whole, target))
    most_executions = min(
        options.max_executions,
        MAX_RESULT_BITS // whole.num_clbits,
        int((MAX_JOB_SECONDS - JOB_OVERHEAD_SECONDS) / seconds_per_execution / 2),  # room to run over
    )
    most_rounds = min(most_executions // options.shots, MAX_BOUND_VALUES // max(whole.num_parameters, 1))
    chunks = cut_into_chunks(pairs, len(placed), max(most_rounds, 2))
    if len(chunks) > MAX_JOBS:
        raise ValueError(
            f"The run would need {len(chunks):,} jobs, and the limit is {MAX_JOBS:,}. "
            "Use fewer rows or shots, more tiles, or a higher max_executions."
        )
    serialised = io.BytesIO()
    qpy.dump(whole, serialised)
    return Plan(
        inputs=inputs,
        run_id=secrets.token_hex(5),
        backend=backend.name,
        instance=instance_mark(backend._instance) if on_device else None,
        width=circuit.num_qubits,
        layout=[placement.qubits for placement in placed],
        survival=[placement.survival for placement in placed],
        depth=whole.depth(),
        two_qubit_gates=max(two_qubit_gates(placement.circuit) for placement in placed),
        seconds_per_execution=seconds_per_execution,
        chunks=[Chunk(*chunk) for chunk in chunks],
        qpy=serialised.getvalue(),
        noise={} if on_device else channels(target, placed),
    )


def _duration(circuit: QuantumCircuit, target: Any) -> float:
    try:
        return float(circuit.estimate_duration(target))
    except QiskitError:  # some old models have no gate lengths
        return 0.0
