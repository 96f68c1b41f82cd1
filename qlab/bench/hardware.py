"""A noisy kernel matrix from a fake backend: qlab's submit and collect against IBM's and Aer's samplers."""

import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
from qiskit.circuit import Delay
from qiskit_aer.noise import NoiseModel, RelaxationNoisePass
from qiskit_aer.noise.device import basic_device_gate_errors, basic_device_readout_errors
from qiskit_aer.primitives import SamplerV2
from qiskit_ibm_runtime import Sampler
from qiskit_ibm_runtime.fake_provider import FakeBoston, FakeManilaV2, FakeTorino

from qlab import hardware
from qlab.bench.timing import Extrapolated, peak_megabytes, time_peers, within_shot_noise
from qlab.hardware import Plan, Result
from qlab.hardware.methods import Counts
from qlab.hardware.models import with_noise
from qlab.hardware.noise import NoisyTile
from qlab.hardware.placement import used_target
from qlab.quantum.maps import feature_map

SHOTS = 1000
# Backend, qubits, training rows, test rows.
CASES = {
    "quick": [(FakeManilaV2, 3, 8, 4)],
    "usual": [(FakeTorino, 4, 20, 10)],
    "large": [(FakeTorino, 4, 64, 32), (FakeTorino, 7, 8, 4)],
}
# Backend, qubits, rows.
STATE_CASES = {
    "quick": (FakeManilaV2, 2, 8),
    "usual": (FakeBoston, 4, 2400),
    "large": (FakeBoston, 4, 24_000),
}
PEER_ROWS = 4


def _zero_shares(sampler: Any, plan: Plan) -> tuple[Plan, np.ndarray]:
    """Peers get qlab's transpiled circuit for nothing, and all the bindings in one PUB, as IBM advises."""
    bits = sampler.run([(plan.circuit, plan.bindings(0)[: len(plan.method)], SHOTS)]).result()[0].data.tile0
    return plan, (bits.array == 0).all(axis=-1).mean(axis=-1)


def _aer_on_active_qubits(backend: Any, plan: Plan) -> SamplerV2:
    """Aer at its best: the noise of the active qubits alone, and a density matrix."""
    qubits, noise = plan.layout[0], NoiseModel()
    cut = used_target(backend.target, plan.circuit, qubits)
    for name, on, error in basic_device_gate_errors(target=cut):
        noise.add_quantum_error(error, name, [qubits[qubit] for qubit in on])
    for (qubit,), error in basic_device_readout_errors(target=cut):
        noise.add_readout_error(error, [qubits[qubit]])
    t1s = [qubit.t1 for qubit in backend.target.qubit_properties]
    t2s = [min(qubit.t2, 2 * qubit.t1) for qubit in backend.target.qubit_properties]
    noise._custom_noise_passes.append(RelaxationNoisePass(t1s, t2s, backend.dt, Delay))
    return SamplerV2(options={"backend_options": {"method": "density_matrix", "noise_model": noise}})


def _agree(result: Result, answer: tuple[Plan, np.ndarray]) -> bool:
    """Whether a peer's shares are what qlab's simulator gives for the circuit that the peer ran."""
    plan, theirs = answer
    blocks = NoisyTile(replace(plan, noise=result.plan.noise), plan.layout[0]).probabilities(plan.bindings(0))
    return within_shot_noise(np.concatenate(list(blocks))[: len(theirs), 0, 0], theirs, SHOTS, slack=2)


def _rows(model: Any, qubits: int, train: int, test: int) -> list[dict[str, Any]]:
    backend = model()
    circuit = feature_map("zz", qubits)
    X_train, X_test = np.split(np.random.default_rng(0).random((train + test, qubits)), [train])
    plan = hardware.plan(circuit, X_train, X_test, backend=backend)
    scheduled = with_noise(plan, backend)

    def ours() -> Result:
        with tempfile.TemporaryDirectory() as folder:
            hardware.submit(circuit, X_train, X_test, backend=backend, shots=SHOTS, folder=folder)
            return hardware.collect(folder)

    peers = {
        # Local mode is spared the idle times, which would make it several times slower.
        "IBM runtime, local mode": lambda: _zero_shares(Sampler(mode=backend), plan),
        "Aer, active qubits only": lambda: _zero_shares(_aer_on_active_qubits(backend, scheduled), scheduled),
    }
    case = f"{train}/{test} rows, {qubits} qubits, {backend.name}"
    rows = time_peers("Noisy kernel matrices", case, ours, peers, _agree, repeats=1)
    megabytes = peak_megabytes(ours)
    return [row | {"qlab_megabytes": megabytes} for row in rows]


def _state_rows(model: Any, qubits: int, count: int) -> list[dict[str, Any]]:
    """Aer only samples a few rows' bases, while qlab also places the circuit and estimates the states."""
    backend = model()
    circuit = feature_map("zz", qubits)
    rows = np.random.default_rng(0).random((count, qubits))
    few = with_noise(hardware.plan(circuit, rows[:PEER_ROWS], backend=backend, method="states"), backend)

    def ours() -> Result:
        with tempfile.TemporaryDirectory() as folder:
            hardware.submit(circuit, rows, backend=backend, method="states", folder=folder)
            return hardware.collect(folder)

    def theirs() -> np.ndarray:
        pub = few.circuit, few.bindings(0), few.shots(0)
        bits = _aer_on_active_qubits(backend, few).run([pub]).result()[0].data.tile0.array[..., 0]
        return bits.astype(np.int64)

    def agree(result: Result, outcomes: np.ndarray) -> bool:
        cells = np.arange(len(outcomes)).repeat(outcomes.shape[1])
        counts = Counts(cells, outcomes.ravel(), np.ones_like(cells))
        states = few.method.estimate(counts, few.chunks[0], few).corrected
        return bool(abs(np.vecdot(states, result.states_of_train[:PEER_ROWS])).min() > 0.99)

    peers = {"Aer, active qubits only": Extrapolated(theirs, count / PEER_ROWS)}
    case = f"{count:,} rows, {qubits} qubits, {backend.name}"
    timed = time_peers("Noisy states of all rows", case, ours, peers, agree, repeats=1)
    return [row | {"qlab_megabytes": peak_megabytes(ours)} for row in timed]


def benchmark(scale: str) -> list[dict[str, Any]]:
    return [row for case in CASES[scale] for row in _rows(*case)] + _state_rows(*STATE_CASES[scale])
