"""Find a backend, and take the errors of a model: a fake backend, an Aer noise model or an error rate."""

from dataclasses import replace
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.transpiler import CouplingMap, Target
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_aer.noise.device import basic_device_gate_errors, basic_device_readout_errors
from qiskit_ibm_runtime import IBMBackend, fake_provider
from qiskit_ibm_runtime.fake_provider.fake_backend import FakeBackendV2

from qlab._base.storage import content_hash
from qlab.hardware.circuits import ONE_QUBIT, TWO_QUBIT, used_target
from qlab.hardware.collection import estimate_run
from qlab.hardware.device import LEAST_BUSY, find_device
from qlab.hardware.noise import MAX_SIMULATED_QUBITS, NoisyTile, channels, simulate
from qlab.hardware.planning import Plan, make_plan
from qlab.hardware.request import as_kernel, check_inputs, plain_name

FAKES = {
    model.backend_name: model
    for model in vars(fake_provider).values()
    if isinstance(model, type) and issubclass(model, FakeBackendV2) and hasattr(model, "backend_name")
}
ONE_QUBIT_SHARE = 0.1  # of a plain error rate
TURNING_GATES = {"sx", "h", "u", "u2", "u3"}  # any one of them and RZ make every rotation


def get_backend(backend: Any, qubits: int = 1, service: Any = None) -> Any:
    """A backend object from `fake_torino`, `ibm_fez`, `least_busy`, an Aer noise model or an error rate.

    Only `ibm_…` and `least_busy` use the network: a mistyped model never reaches a device.
    """
    if isinstance(backend, IBMBackend | FakeBackendV2 | GenericBackendV2):
        return backend
    if isinstance(backend, NoiseModel | Real):
        return AerModel(backend, qubits)
    if not isinstance(backend, str):
        raise ValueError(
            "backend must be a name such as 'fake_torino', a fake backend, an Aer NoiseModel, an error rate "
            f"or a backend of QiskitRuntimeService; got a {type(backend).__name__}. "
            "For shots without device noise, use qlab.FidelityKernel(circuit, shots=...)."
        )
    if (name := plain_name(backend)) in FAKES:
        return FAKES[name]()
    if not _is_device(name):
        raise ValueError(
            f"Unknown backend {backend!r}. A device is ibm_<name> or {LEAST_BUSY}; "
            f"the models are {', '.join(sorted(FAKES))}."
        )
    return find_device(name, qubits, service)


def shared_backend(backend: Any, qubits: int = 1, service: Any = None) -> Any:
    """`get_backend` for callers that only read. Parsing a model's calibration outlasts a small run."""
    if isinstance(backend, str) and plain_name(backend) in FAKES:
        return _shared_fake(plain_name(backend))
    return get_backend(backend, qubits, service)


@cache
def _shared_fake(name: str) -> Any:
    backend = FAKES[name]()
    _ = backend.target  # built now, before threads share it
    return backend


def noise_name(noise: Any) -> str:
    """Checks that `noise` is no device, and names it. The name of an object holds a hash of its errors."""
    if _is_device(noise):
        raise ValueError(
            f"{getattr(noise, 'name', noise)} is a device, and only qlab.hardware.submit can spend quota. "
            "Give a fake backend, an Aer NoiseModel or an error rate."
        )
    backend = shared_backend(noise)
    if isinstance(noise, str | Real | NoiseModel):
        return str(backend.name)
    times = [(qubit.t1, qubit.t2) for qubit in backend.target.qubit_properties or () if qubit]
    return f"{backend.name} {content_hash(str(backend.target), times)[:10]}"


def noisy_matrices(
    kernel: Any,
    X_train: ArrayLike,
    X_test: ArrayLike | None,
    noise: Any,
    *,
    shots: int | None = None,
    seed: int | None = 0,
    method: str | None = None,
    mitigate: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """The training and test matrices under a model's noise, with no folder and no network.

    They are what `submit` and `collect` would give, except that without `shots` there is no shot noise.
    """
    kernel = as_kernel(kernel, method)
    planned_shots = 1000 if shots is None else shots
    inputs = check_inputs(kernel, X_train, X_test, noise_name(noise), method, planned_shots, seed=seed or 0)
    backend = shared_backend(noise, inputs.width)
    plan = with_noise(make_plan(kernel.circuit, inputs, backend), backend)
    found = estimate_run(plan, lambda chunk: (plan, simulate(plan, chunk, shots is not None)), mitigate)
    values = found.corrected if mitigate else found.raw
    train, test = plan.method.matrix(values, test=False), plan.method.matrix(values, test=True)
    return plan.method.repaired(train) if mitigate else train, test


def with_noise(plan: Plan, backend: Any) -> Plan:
    """The plan with the errors of the gates and readouts that it runs."""
    errors = backend.errors if isinstance(backend, AerModel) else []
    for qubits in plan.layout:
        held = len(qubits) if plan.method.joint else NoisyTile(plan.circuit, qubits, {}, joint=False).width
        if held > MAX_SIMULATED_QUBITS:
            raise ValueError(
                f"A noise model simulates at most {MAX_SIMULATED_QUBITS} qubits at once, and the circuit "
                f"needs {held}. `plan` prices it all the same."
            )
        if not isinstance(backend, AerModel):
            cut = used_target(backend.target, plan.circuit, qubits)
            found = basic_device_gate_errors(target=cut, thermal_relaxation=bool(cut.qubit_properties))
            found += [("measure", on, error) for on, error in basic_device_readout_errors(target=cut)]
            errors += [(name, [qubits[qubit] for qubit in on], error.to_dict()) for name, on, error in found]
    return replace(plan, noise=channels(errors))


class AerModel:
    """A noise model on its first qubits, in the gates that it makes noisy, so that no error is missed.

    Every pair of qubits is coupled, unless the model's errors on particular pairs connect them all.
    """

    def __init__(self, noise: Any, width: int) -> None:
        model = noise if isinstance(noise, NoiseModel) else _depolarising(noise)
        errors = [
            (name, list(on), error | {"id": None})  # the id is random
            for error in model.to_dict()["errors"]
            for name in error["operations"]
            for on in error.get("gate_qubits", [()])
        ]
        self.name = f"NoiseModel {content_hash(errors)[:10]}" if model is noise else f"{noise:g}"
        gates = _gates_for({name for name, _, _ in errors})
        self.errors = [
            (name, on, error) for name, on, error in errors if name in gates and max([0, *on]) < width
        ]
        if any(name == "measure" and len(on) > 1 for name, on, _ in errors):
            raise ValueError("The noise model has a readout error on several qubits, which is not simulated.")
        coupling = CouplingMap([on for _, on, _ in self.errors if len(on) == 2])
        if coupling.size() < max(width, 2) or not coupling.is_connected():
            coupling = CouplingMap.from_full(max(width, 2))
        self.target = Target.from_configuration(gates, coupling.size(), coupling)


def _gates_for(noisy: set[str]) -> list[str]:
    usable = noisy & {*ONE_QUBIT, *TWO_QUBIT}
    missing = [plain for plain, kind in (("sx", TURNING_GATES), ("cx", TWO_QUBIT)) if usable.isdisjoint(kind)]
    if missing and (unused := noisy - usable - {"id", "delay", "reset"}):
        raise ValueError(
            f"The noise model has errors on {', '.join(sorted(unused))}, which a device's circuit does not "
            f"use. Put them on sx and on one of {', '.join(TWO_QUBIT)}."
        )
    return sorted({"rz", "measure", *usable, *missing})


def _depolarising(rate: float) -> NoiseModel:
    if isinstance(rate, bool) or not 0 <= rate <= 1:
        raise ValueError(f"An error rate must be from 0 to 1; got {rate!r}.")
    model = NoiseModel()
    model.add_all_qubit_quantum_error(depolarizing_error(float(rate), 2), "cz")
    model.add_all_qubit_quantum_error(depolarizing_error(ONE_QUBIT_SHARE * float(rate), 1), ["sx", "x"])
    return model


def _is_device(backend: Any) -> bool:
    name = plain_name(backend) if isinstance(backend, str) else ""
    return isinstance(backend, IBMBackend) or name == LEAST_BUSY or name.startswith("ibm_")
