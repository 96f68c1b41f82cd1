"""Find a backend by name, and tell a device from a model of one."""

from typing import Any

from qiskit.providers.fake_provider import GenericBackendV2
from qiskit_ibm_runtime import IBMBackend, fake_provider
from qiskit_ibm_runtime.fake_provider.fake_backend import FakeBackendV2

from qlab.hardware.account import connect, talking_to
from qlab.hardware.inputs import LEAST_BUSY, backend_name

FAKES = {
    model.backend_name: model
    for model in vars(fake_provider).values()
    if isinstance(model, type) and issubclass(model, FakeBackendV2) and hasattr(model, "backend_name")
}


def get_backend(backend: Any, qubits: int = 1, service: Any = None) -> Any:
    """A backend object from `fake_torino`, `ibm_fez`, `least_busy` and the like, or the object given.

    Only `ibm_…` and `least_busy` use the network: a mistyped model never reaches a device.
    """
    if isinstance(backend, IBMBackend | FakeBackendV2 | GenericBackendV2):
        return backend
    if not isinstance(backend, str):
        raise ValueError(
            "backend must be a name such as 'fake_torino', a fake backend, or a backend of "
            f"QiskitRuntimeService; got a {type(backend).__name__}. "
            "For shots without device noise, use qlab.FidelityKernel(circuit, shots=...)."
        )
    name = backend_name(backend)
    if name in FAKES:
        return FAKES[name]()
    if name != LEAST_BUSY and not name.startswith("ibm_"):
        raise ValueError(
            f"Unknown backend {backend!r}. A device is ibm_<name> or {LEAST_BUSY}; "
            f"the models are {', '.join(sorted(FAKES))}."
        )
    service = service or connect()
    with talking_to(service, f"find the backend {name}"):
        return service.least_busy(min_num_qubits=qubits) if name == LEAST_BUSY else service.backend(name)


def is_device(backend: Any) -> bool:
    return isinstance(backend, IBMBackend)
