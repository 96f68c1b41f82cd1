"""Noise models as backends, and the errors that a plan's circuit meets on one."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.transpiler import CouplingMap, PassManager, Target, TranspilerError
from qiskit.transpiler.passes import ALAPScheduleAnalysis, PadDelay
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_aer.noise.device import basic_device_gate_errors, basic_device_readout_errors
from qiskit_ibm_runtime.executor.dynamical_decoupling import generate_dd_pass_manager
from qiskit_ibm_runtime.options_models import DynamicalDecouplingOptions

from qlab._base.advice import InputError
from qlab._base.checks import require_number
from qlab._base.storage import content_hash
from qlab.hardware.circuits import ONE_QUBIT, TWO_QUBIT
from qlab.hardware.noise import NoisyTile, apply_matrix, error_key, transfer_matrix
from qlab.hardware.placement import used_target
from qlab.hardware.planning import DECOUPLING, Plan, serialised

MAX_SIMULATED_QUBITS = 12
ONE_QUBIT_SHARE = 0.1  # of a plain error rate
TURNING_GATES = {"sx", "h", "u", "u2", "u3"}  # any one of them and RZ make every rotation

Error = tuple[str, list[int], dict[str, Any]]  # a gate, its qubits (none for all), and Aer's `to_dict()`


class AerModel:
    """An Aer noise model, an `AerSimulator` or an error rate as a backend.

    The simulator of a chip keeps that chip's gates and couplers. Otherwise the gates are those that the
    model makes noisy, and all qubits are coupled unless the simulator or the model names couplers.
    """

    def __init__(self, noise: Any, width: int) -> None:
        model = _noise_model(noise)
        errors = _errors_of(model)
        self.errors = [error for error in errors if error[0] in (*ONE_QUBIT, *TWO_QUBIT)]
        # Aer adds relaxation to a chip's delays by a pass, which the model's errors do not list.
        self.relaxes = bool(model._custom_noise_passes)
        coupling = getattr(noise, "coupling_map", None)
        self.is_chip = bool(coupling and noise.target.qubit_properties)
        self.name = f"{noise:g}" if isinstance(noise, Real) else f"NoiseModel {content_hash(errors)[:10]}"
        if coupling:
            self.name += f" on {noise.name} {content_hash(str(coupling))[:4]}"
        if self.is_chip:
            self.target = noise.target
        else:
            coupling = coupling or _coupling(self.errors, width)
            gates = _gates_for({name for name, _, _ in errors})
            self.target = Target.from_configuration(gates, coupling.size(), coupling)


def _noise_model(noise: Any) -> NoiseModel:
    if isinstance(noise, AerSimulator):
        return noise.options.noise_model or NoiseModel()
    if isinstance(noise, NoiseModel):
        return noise
    rate = require_number("An error rate", noise, 0, 1, ends=True)
    model = NoiseModel()
    model.add_all_qubit_quantum_error(depolarizing_error(rate, 2), "cz")
    model.add_all_qubit_quantum_error(depolarizing_error(ONE_QUBIT_SHARE * rate, 1), ["sx", "x"])
    return model


def _errors_of(model: NoiseModel) -> list[Error]:
    errors = [
        (name, list(on), error | {"id": None})  # the id is random
        for error in model.to_dict()["errors"]
        for name in error["operations"]
        for on in error.get("gate_qubits", [()])
    ]
    if any(name == "measure" and len(on) > 1 for name, on, _ in errors):
        raise ValueError("The noise model has a readout error on several qubits, which is not simulated.")
    return errors


def _coupling(errors: list[Error], width: int) -> CouplingMap:
    """The pairs among the first qubits that have errors of their own, if those connect them all."""
    named = CouplingMap([on for _, on, _ in errors if len(on) == 2 and max(on) < width])
    if named.size() < max(width, 2) or not named.is_connected():
        return CouplingMap.from_full(max(width, 2))
    return named


def _gates_for(noisy: set[str]) -> list[str]:
    usable = noisy & {*ONE_QUBIT, *TWO_QUBIT}
    missing = [plain for plain, kind in (("sx", TURNING_GATES), ("cx", TWO_QUBIT)) if usable.isdisjoint(kind)]
    if missing and (unused := noisy - usable - {"id", "delay", "reset"}):
        raise ValueError(
            f"The noise model has errors on {', '.join(sorted(unused))}, which a device's circuit does not "
            f"use. Put them on sx and on one of {', '.join(TWO_QUBIT)}."
        )
    return sorted({"rz", "measure", *usable, *missing})


def with_noise(plan: Plan, backend: Any) -> Plan:
    """The plan with its idle times filled in, and a matrix for each error under a key such as 'cz 4 5'."""
    for qubits in plan.layout:
        held = len(qubits) if plan.method.joint else NoisyTile(plan, qubits).width
        if held > MAX_SIMULATED_QUBITS:
            raise ValueError(
                f"A noise model simulates at most {MAX_SIMULATED_QUBITS} qubits at once, and the circuit "
                f"needs {held}. `plan` prices it all the same."
            )
    circuit = _scheduled(plan, backend)
    active = [qubit for qubits in plan.layout for qubit in qubits]
    if isinstance(backend, AerModel):
        errors = [(name, on, error) for name, on, error in backend.errors if set(on) <= set(active)]
    else:
        errors = _calibrated_errors(backend.target, circuit, active)
    noise = dict(_channel(*error) for error in errors)
    if getattr(backend, "relaxes", True):
        noise |= _relaxation(backend.target, active)
    return replace(plan, qpy=serialised(circuit), noise=noise)


def _scheduled(plan: Plan, backend: Any) -> QuantumCircuit:
    """The circuit with each gate as late as it can be, and delays or IBM's decoupling pulses in the gaps."""
    target = backend.target
    if plan.inputs.decoupling:
        manager = generate_dd_pass_manager(backend, DynamicalDecouplingOptions(**DECOUPLING))
    else:
        manager = PassManager([ALAPScheduleAnalysis(target=target), PadDelay(False, target=target)])
    try:
        return manager.run(plan.circuit)
    except TranspilerError:
        if plan.inputs.decoupling:
            problem = f"The noise model {plan.backend} has no gate lengths, so no qubit is ever idle."
            raise InputError(problem, {"decoupling": False}) from None
        return plan.circuit


def _calibrated_errors(target: Target, circuit: QuantumCircuit, qubits: list[int]) -> list[Error]:
    """The errors that Aer derives from a chip's calibration."""
    cut = used_target(target, circuit, qubits)
    found = basic_device_gate_errors(target=cut, thermal_relaxation=bool(cut.qubit_properties))
    found += [("measure", on, error) for on, error in basic_device_readout_errors(target=cut)]
    return [(name, [qubits[qubit] for qubit in on], error.to_dict()) for name, on, error in found]


def _relaxation(target: Target, qubits: list[int]) -> Iterator[tuple[str, np.ndarray]]:
    """For each qubit the matrix G such that a delay of t time steps has the transfer matrix exp(t·G)."""
    for qubit in qubits:
        known = target.qubit_properties and target.qubit_properties[qubit]
        if known and known.t1 and known.t2:
            decay = 1 / known.t1
            dephasing = max(1 / known.t2, decay / 2)  # T₂ cannot exceed 2·T₁
            rates = np.diag([0, -dephasing, -dephasing, -decay])
            rates[3, 0] = decay
            yield error_key("delay", [qubit]), rates * (target.dt or 1)


def _channel(gate: str, qubits: list[int], error: Mapping[str, Any]) -> tuple[str, np.ndarray]:
    """From an Aer error's `to_dict()`: a readout's confusion matrix, or a gate's transfer matrix."""
    if error["type"] == "roerror":
        return error_key(gate, qubits), np.array(error["probabilities"]).T
    width = 2 if gate in TWO_QUBIT else 1
    total = np.zeros((4**width, 4**width))  # PTM(error) takes ten times as long
    for chance, operations in zip(error["probabilities"], error["instructions"], strict=True):
        term = np.eye(4**width).reshape(*[4] * width, -1)
        for step in operations:
            matrix = transfer_matrix(step["name"], step.get("params", ()))
            term = apply_matrix(matrix, term, [width - 1 - qubit for qubit in step["qubits"]])
        total += chance * term.reshape(total.shape)
    return error_key("before measure" if gate == "measure" else gate, qubits), total
