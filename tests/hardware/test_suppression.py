"""Twirling and decoupling, and noise studies of the circuit as written."""

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import RZZGate
from qiskit_aer import AerSimulator
from qiskit_aer import noise as aer

import qlab
from qlab import hardware
from qlab.hardware import models

ROWS = 0.3 * np.random.default_rng(0).random((16, 4))


def rmse(kernel, noise, **options):
    rows = ROWS[:, : kernel.num_features]
    train, _ = hardware.noisy_matrices(kernel, rows, None, noise, **options)
    return np.sqrt(np.mean((train - kernel(rows)) ** 2))


def coherent(angle, gate="cz", misread=0.0):
    model = aer.NoiseModel()
    model.add_all_qubit_quantum_error(aer.coherent_unitary_error(RZZGate(angle).to_matrix()), gate)
    model.add_all_qubit_readout_error([[1, 0], [misread, 1 - misread]])
    return model


@pytest.mark.parametrize(("method", "shots"), [("pairs", 1000), ("states", 100)])
def test_twirling_halves_what_a_coherent_error_leaves(method, shots):
    kernel = qlab.FidelityKernel(qlab.feature_map("zz", 4))
    plain, twirled = (
        rmse(kernel, coherent(0.1), method=method, shots=shots, rewrite=True, twirl_gates=on)
        for on in (False, True)
    )
    assert twirled < plain / 2


def test_the_simulated_twirling_is_what_ibms_client_and_aer_give(ibm, folder):
    circuit, rows = qlab.feature_map("zz", 2), ROWS[:3, :2]
    ibm.noise = coherent(0.3, "cx", misread=0.15)
    options = {"twirl_gates": True, "twirl_measurements": True, "rewrite": True, "shots": 3200}
    sent = hardware.submit(circuit, rows, backend="ibm_manila", folder=folder, budget_seconds=60, shots=3200)
    ibm.finish()
    theirs = hardware.collect(folder, mitigate=False).train
    ours, untwirled = (
        hardware.noisy_matrices(circuit, rows, None, ibm.noise, mitigate=False, **options | more)[0]
        for more in ({}, {"twirl_gates": False, "twirl_measurements": False})
    )
    assert sent.plan.randomisations == 32
    assert abs(ours - theirs).max() < 0.05 < 0.1 < abs(untwirled - theirs).max()


def test_a_device_gets_suppression_by_default_and_the_plan_has_its_cost(ibm, folder):
    problem = qlab.feature_map("zz", 3), ROWS[:12, :3]
    sent = hardware.submit(*problem, backend="ibm_manila", folder=folder, budget_seconds=60, shots=1001)
    program = ibm.program("job1")
    (item,) = program.items
    assert item.size() * program.shots == sent.plan.executions == 76 * 11 * 91
    assert item.circuit.count_ops()["x"] and "measurement_flips.tile0" in str(item.samplex.outputs())
    assert "decoupling; this adds 0 s to the estimate and 4 s to the least budget" in str(sent.plan)
    assert "error suppression       none" in str(hardware.plan(*problem, backend="fake_manila"))
    with pytest.raises(ValueError, match=r"decoupling \(True there, False here\)"):
        hardware.submit(*problem, backend="ibm_manila", folder=folder, shots=1001, decoupling=False)


def test_decoupling_echoes_a_steady_detuning_of_idle_qubits(monkeypatch):
    relaxation = models._relaxation

    def detuned(target, qubits):
        turn = np.zeros((4, 4))
        turn[2, 1] = 2 * np.pi * 20e3 * target.dt
        return [(key, rates + turn - turn.T) for key, rates in relaxation(target, qubits)]

    monkeypatch.setattr(models, "_relaxation", detuned)
    kernel = qlab.FidelityKernel(qlab.feature_map("zz", 4))
    plain, decoupled = (rmse(kernel, "fake_manila", decoupling=on) for on in (False, True))
    assert decoupled < 0.7 * plain


def ansatz(layers):
    x, circuit = ParameterVector("x", 3), QuantumCircuit(3)
    for _ in range(layers):
        for qubit in range(3):
            circuit.ry(x[qubit], qubit)
        circuit.barrier()
        circuit.cx([0, 1], [1, 2])
    return circuit


@pytest.mark.parametrize("layers", [1, 2])
def test_under_a_users_model_the_circuit_runs_as_written(layers):
    model = aer.NoiseModel()
    model.add_all_qubit_quantum_error(aer.depolarizing_error(0.05, 2), "cx")
    circuit, rows = ansatz(layers), ROWS[:2, :3]
    pair = circuit.assign_parameters(rows[1]).compose(circuit.assign_parameters(rows[0]).inverse())
    pair.save_probabilities()
    theirs = AerSimulator(method="density_matrix", noise_model=model).run(pair).result().data()
    for noise in (model, AerSimulator(noise_model=model)):
        ours, _ = hardware.noisy_matrices(circuit, rows, None, noise, mitigate=False)
        assert ours[0, 1] == pytest.approx(theirs["probabilities"][0], abs=1e-7)
    gates = [hardware.plan(circuit, rows, backend=0.01, rewrite=on).two_qubit_gates for on in (None, True)]
    assert gates == [4 * layers, 4 * layers - 4]


@pytest.mark.parametrize("method", ["states", "projected"])
def test_rows_as_written_may_have_barriers_and_be_routed(method):
    kernel = (qlab.FidelityKernel if method == "states" else qlab.ProjectedKernel)(ansatz(2))
    line = AerSimulator(coupling_map=[[0, 2], [2, 0], [2, 1], [1, 2], [1, 3], [3, 1]])
    assert rmse(kernel, line, method=method, mitigate=False) < 1e-6


def test_the_simulator_of_a_chip_is_that_chip(problem, folder):
    chip = hardware.get_backend("fake_manila")
    hardware.submit(*problem, backend=AerSimulator.from_backend(chip), folder=folder)
    theirs, _ = hardware.noisy_matrices(*problem, chip, shots=1000, mitigate=False)
    np.testing.assert_allclose(hardware.collect(folder).raw_train, theirs, atol=0.003)
