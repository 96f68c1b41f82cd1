"""Find a backend, and take the errors of a model: a fake backend, an Aer noise model or an error rate."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import permutations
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
from qlab.hardware.collection import estimate_run
from qlab.hardware.device import LEAST_BUSY, find_device
from qlab.hardware.layout import ONE_QUBIT, TWO_QUBIT, tile_on, used_target
from qlab.hardware.noise import MAX_SIMULATED_QUBITS, NoisyTile, error_key, error_matrix, simulate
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


def noise_name(noise: Any) -> str:
    """Checks that `noise` is no device, and names it. The name of an object holds a hash of its errors."""
    if _is_device(noise):
        raise ValueError(
            f"{getattr(noise, 'name', noise)} is a device, and only qlab.hardware.submit can spend quota. "
            "Give a fake backend, an Aer NoiseModel or an error rate."
        )
    backend = get_backend(noise)
    if isinstance(noise, str | Real | NoiseModel):
        return str(backend.name)
    return f"{backend.name} {_calibration_hash(backend.target)}"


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
    options = {"method": method, "shots": 1000 if shots is None else shots, "seed": seed or 0}
    inputs = check_inputs(kernel, X_train, X_test, noise_name(noise), **options)
    backend = get_backend(noise, inputs.width)
    plan = with_noise(make_plan(kernel.circuit, inputs, backend), backend)
    found = estimate_run(plan, lambda chunk: (plan, simulate(plan, chunk, shots is not None)), mitigate)
    values = found.corrected if mitigate else found.raw
    train, test = plan.method.matrix(values, test=False), plan.method.matrix(values, test=True)
    return plan.method.repaired(train) if mitigate else train, test


def with_noise(plan: Plan, backend: Any) -> Plan:
    """The plan with the error after each gate and each readout's confusion matrix, by keys like 'cz 4 5'."""
    noise = {}
    for qubits in plan.layout:
        joint = plan.method.name != "projected"
        held = len(qubits) if joint else NoisyTile(plan.circuit, qubits, {}, joint).width
        if held > MAX_SIMULATED_QUBITS:
            raise ValueError(
                f"A noise model simulates at most {MAX_SIMULATED_QUBITS} qubits at once, and the circuit "
                f"needs {held}. `plan` prices it all the same."
            )
        cut = used_target(backend.target, tile_on(plan.circuit, qubits, backend.target))
        errors = backend.errors_on(cut, qubits) if isinstance(backend, AerModel) else _device_errors(cut)
        for name, on, error in errors:
            physical = [qubits[qubit] for qubit in on]
            if error["type"] == "roerror":
                noise[error_key(name, physical)] = np.array(error["probabilities"]).T
            else:
                key = error_key("before measure" if name == "measure" else name, physical)
                noise[key] = error_matrix(error, len(on))
    return replace(plan, noise=noise)


Errors = Iterator[tuple[str, tuple[int, ...], Mapping[str, Any]]]


def _device_errors(target: Target) -> Errors:
    relaxes = bool(target.qubit_properties)
    for name, on, error in basic_device_gate_errors(target=target, thermal_relaxation=relaxes):
        yield name, on, error.to_dict()
    for on, error in basic_device_readout_errors(target=target):
        yield "measure", on, error.to_dict()


class AerModel:
    """A noise model on its first qubits, in the gates that it makes noisy, so that no error is missed.

    Every pair of qubits is coupled, unless the model's errors on particular pairs connect them all.
    """

    def __init__(self, noise: Any, width: int) -> None:
        model = noise if isinstance(noise, NoiseModel) else _depolarising(noise)
        self._errors = {
            (name, tuple(on), error["type"]): {key: error[key] for key in error if key != "id"}
            for error in model.to_dict()["errors"]
            for name in error["operations"]
            for on in error.get("gate_qubits", [()])
        }
        noisy = {name for name, _, _ in self._errors} - {"id", "delay", "reset"}
        entanglers = [gate for gate in TWO_QUBIT if gate in noisy]
        usable = noisy & {*ONE_QUBIT, *entanglers}
        if noisy - usable and not (entanglers and usable & TURNING_GATES):
            raise ValueError(
                f"The noise model has errors on {', '.join(sorted(noisy - usable))}, which a device's "
                f"circuit does not use. Put them on sx and on one of {', '.join(TWO_QUBIT)}."
            )
        if any(kind == "roerror" and len(on) > 1 for _, on, kind in self._errors):
            raise ValueError("The noise model has a readout error on several qubits, which is not simulated.")
        gates = {
            "rz",
            "measure",
            *usable,
            *(entanglers or ["cx"]),
            *([] if usable & TURNING_GATES else ["sx"]),
        }
        edges = sorted({on for name, on, _ in self._errors if name in entanglers and on and max(on) < width})
        if len({qubit for on in edges for qubit in on}) < width or not CouplingMap(edges).is_connected():
            edges = list(permutations(range(width), 2))
        coupling = CouplingMap(edges or [(0, 1)])
        self.target = Target.from_configuration(sorted(gates), max(width, 2), coupling)
        self.name = (
            f"{noise:g}" if model is not noise else f"NoiseModel {_hash(sorted(self._errors.items()))}"
        )

    def errors_on(self, cut: Target, qubits: list[int]) -> Errors:
        """As in Aer, an error on particular qubits takes the place of one on all."""
        for name in cut.operation_names:
            for on in cut[name]:
                for kind in ("qerror", "roerror"):
                    local = self._errors.get((name, tuple(qubits[qubit] for qubit in on), kind))
                    if error := local or self._errors.get((name, (), kind)):
                        yield name, on, error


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


def _calibration_hash(target: Target) -> str:
    gates = [
        (name, on, getattr(known, "error", None), getattr(known, "duration", None))
        for name in sorted(target.operation_names)
        for on, known in target[name].items()
    ]
    return _hash([gates, [(qubit.t1, qubit.t2) for qubit in target.qubit_properties or () if qubit]])


def _hash(content: Any) -> str:
    return content_hash(content)[:10]
