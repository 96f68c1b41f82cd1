"""Measuring rows instead of pairs: the fidelity kernel from estimated states, and the projected kernel."""

from itertools import pairwise

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.circuit.library import RXGate, RZZGate
from qiskit.quantum_info import DensityMatrix, Statevector, random_density_matrix, random_statevector
from qiskit_aer import AerSimulator
from qiskit_aer import noise as aer

import qlab
from qlab import hardware
from qlab.hardware import methods, tomography
from qlab.hardware.models import with_noise
from qlab.hardware.noise import NoisyTile
from qlab.hardware.planning import PLAIN

ROWS = np.random.default_rng(0).random((60, 4))
KERNEL = qlab.FidelityKernel(qlab.feature_map("zz", 4), bandwidth=0.3)


def rmse(kernel, train, test, matrices):
    return np.sqrt(np.mean((np.vstack(matrices) - kernel(np.vstack([train, test]), train)) ** 2))


def run(folder, *problem, backend="fake_manila", **options):
    hardware.submit(*problem, backend=backend, folder=folder, **options)
    return hardware.collect(folder)


def frequencies(state):
    """Qiskit's probabilities in each basis."""
    found = []
    for basis in tomography.pauli_bases(state.num_qubits):
        turn = QuantumCircuit(state.num_qubits)
        for qubit, axis in enumerate(basis):
            for gate in (["h"], ["sdg", "h"], [])[axis]:
                getattr(turn, gate)(qubit)
        found.append(state.evolve(turn).probabilities())
    return np.array([found], np.float32)


@pytest.mark.parametrize("qubits", [1, 2, 3])
def test_the_linear_estimate_is_the_density_matrix(qubits):
    state = random_density_matrix(2**qubits, seed=0)
    np.testing.assert_allclose(tomography.density_matrices(frequencies(state))[0], state.data, atol=1e-6)


@pytest.mark.parametrize("qubits", [1, 4, 6, 7])
def test_random_and_ghz_states_are_found_from_the_bases_that_are_measured(qubits):
    ghz = np.zeros(2**qubits, complex)
    ghz[[0, -1]] = np.exp([0, 1j]) / 2**0.5  # only correlations of all the qubits show its phase
    for state in (random_statevector(2**qubits, seed=0), Statevector(ghz)):
        seen = frequencies(state)
        (found,), _ = tomography.pure_states(seen, tomography.density_matrices(seen))
        assert abs(np.vdot(found, state.data)) ** 2 > 0.995


def test_the_papers_simulator_size_fits_the_open_plan():
    rows = np.random.default_rng(1).random((2400, 4))
    plan = hardware.plan(KERNEL, rows[:2000], rows[2000:], backend="fake_boston", tiles=18, method="states")
    assert plan.qpu_seconds == plan.prices["states"] < plan.budget_seconds <= 600
    assert plan.prices["pairs"] > 100 * plan.qpu_seconds


def test_few_rows_are_cheaper_as_pairs_and_both_plans_agree(problem, folder):
    pairs, states = (hardware.plan(*problem, backend="fake_manila", method=m) for m in ("pairs", "states"))
    assert pairs.prices == states.prices == {"pairs": pairs.qpu_seconds, "states": states.qpu_seconds}
    assert states.cheapest["method"] == "pairs"
    assert "cheapest" not in str(run(folder, *problem, method="states").plan)  # it priced only its own method


def test_raw_overlaps_do_not_depend_on_their_blocks(problem, folder, monkeypatch):
    circuit, train, test = problem
    whole = run(folder, circuit, train, np.vstack([test, train[1]]), method="states").raw_test
    monkeypatch.setattr(methods, "BLOCK_ROWS", 3)
    np.testing.assert_allclose(hardware.collect(folder).raw_test, whole)
    assert np.argwhere(whole == 1).tolist() == [[3, 1]]


@pytest.mark.parametrize(("bandwidth", "tiles"), [(1, 2), (0.1, 6)])
def test_states_on_boston(folder, bandwidth, tiles):
    problem = KERNEL.replace(bandwidth=bandwidth), ROWS[:40], ROWS[40:]
    result = run(folder, *problem, backend="fake_boston", tiles=tiles, method="states")
    corrected, raw = (result.train, result.test), (result.raw_train, result.raw_test)
    assert rmse(*problem, corrected) < min(0.016, rmse(*problem, raw) / 2)
    assert np.linalg.eigvalsh(result.train).min() > -1e-10 and (np.diag(result.train) == 1).all()


@pytest.mark.parametrize("method", ["pairs", "states"])
def test_a_kernel_brings_its_bandwidth_and_weights(problem, folder, method):
    circuit, train, test = problem
    circuit.ry(weight := Parameter("w"), 0)
    circuit.compose(qlab.feature_map("z", 2).assign_parameters(circuit.parameters[1:]), inplace=True)
    kernel = qlab.FidelityKernel(circuit.assign_parameters({weight: 0.7}), bandwidth=0.3)
    result = run(folder, kernel, train, test, method=method, backend=0.001)
    assert rmse(kernel, train, test, (result.train, result.test)) < 0.02
    for other, cause in [
        (kernel.circuit, r"bandwidth \(0.3 there, 1.0 here\)"),
        (kernel.replace(circuit=circuit.assign_parameters({weight: 0.6})), "the circuit"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run(folder, other, train, test, method=method, backend=0.001)


@pytest.mark.parametrize("kind", [qlab.FidelityKernel, qlab.ProjectedKernel])
def test_a_new_row_costs_one_row(tmp_path, kind):
    kernel, X = kind(qlab.feature_map("zz", 2), bandwidth=0.5), ROWS[:, :2]
    first = run(tmp_path / "train", kernel, X[:30], method="states")
    new = np.vstack([X[50], X[7]])
    for name, options in {"measured": {"reference": first.folder}, "exact": {"test_only": True}}.items():
        result = run(tmp_path / name, kernel, X[29:4:-1], new, method="states", **options)
        assert result.plan.executions * 30 == first.plan.executions and not hasattr(result, "train")
        for matrix in (result.test, result.raw_test):
            np.testing.assert_allclose(matrix, kernel(new, X[29:4:-1]), atol=0.2)
        source = "exact simulator" if name == "exact" else "on the noise model fake_manila"
        assert source in result.plan.summary()["training states"]
    np.testing.assert_allclose(hardware.collect(tmp_path / "measured").test[1], first.train[7, 29:4:-1])
    known = run(tmp_path / "known", kernel, X[:30], X[:2], reference=first)
    assert not known.jobs and np.allclose(known.test, first.train[:2])


def test_a_reference_must_hold_these_rows_of_this_kernel(problem, tmp_path):
    circuit, train, test = problem
    states, pairs = run(tmp_path / "a", *problem, method="states"), run(tmp_path / "b", *problem)
    for arguments, reference, cause in [
        ((circuit, test, train), states, "Row 0 of X_train is not among"),
        ((qlab.FidelityKernel(circuit, bandwidth=2), train, test), states, "bandwidth"),
        ((qlab.ProjectedKernel(circuit), train, test), states, "gamma"),
        (problem, pairs, "measured pairs"),
    ]:
        with pytest.raises(ValueError, match=cause):
            hardware.plan(*arguments, backend="fake_manila", reference=reference)


def test_a_projected_kernel_takes_three_bases_a_row(folder):
    kernel = qlab.ProjectedKernel(qlab.feature_map("zz", 4), bandwidth=0.5, gamma=0.7)
    result = run(folder, kernel, ROWS[:20], ROWS[20:30], backend="fake_guadalupe", tiles=2)
    assert result.plan.executions == 3 * 1000 * 15
    errors = [
        rmse(kernel, ROWS[:20], ROWS[20:30], matrices)
        for matrices in [(result.train, result.test), (result.raw_train, result.raw_test)]
    ]
    assert errors[0] < errors[1] < 0.25 and np.linalg.eigvalsh(result.train).min() > -1e-10


def test_a_projected_kernel_on_a_chain_too_wide_for_a_state_vector(folder):
    circuit, rows = (
        qlab.feature_map("zz", 70, entanglement="linear"),
        np.random.default_rng(0).random((2, 70)),
    )
    result = run(folder, circuit, rows, backend="fake_boston", method="projected", shots=20_000)
    # A qubit's state depends on its neighbours up to two steps away.
    near = qlab.ProjectedKernel(qlab.feature_map("zz", 7, entanglement="linear")).states(rows[:, 30:37])
    np.testing.assert_allclose(result.states_of_train[:, 99:102], near[:, 9:12], atol=0.06)


def test_a_chain_stays_narrow_however_it_is_numbered(folder):
    random = np.random.default_rng(0)
    links = list(pairwise(random.permutation(30).tolist()))
    kernel, rows = qlab.ProjectedKernel(qlab.feature_map("zz", 30, 2, links)), random.random((2, 30))
    result = run(folder, kernel, rows, backend="fake_boston", shots=20_000)
    assert NoisyTile(result.plan, result.plan.layout[0]).width == 4
    np.testing.assert_allclose(result.states_of_train, kernel.states(rows), atol=0.08)


def test_a_qubit_that_only_routes_is_traced_out():
    kernel = qlab.ProjectedKernel(qlab.feature_map("zz", 2))
    plan = hardware.plan(kernel, ROWS[:2, :2], backend=0.0)
    wider = QuantumCircuit(3, 2)
    wider.x(2)
    wider.cx(2, plan.layout[0][0])
    wider.x(plan.layout[0][0])  # together, they change nothing
    vars(plan)["circuit"] = wider.compose(plan.circuit, [0, 1])
    (chances,) = NoisyTile(plan, [0, 1, 2]).probabilities(plan.bindings(0))
    vectors = (chances[..., 0] - chances[..., 1]).reshape(2, 3, 2).swapaxes(1, 2)
    np.testing.assert_allclose(vectors.reshape(2, 6), kernel.states(ROWS[:2, :2]), atol=1e-9)


@pytest.mark.parametrize("method", ["states", "projected"])
def test_rows_survive_the_wire_side_by_side(ibm, folder, method):
    kind = qlab.ProjectedKernel if method == "projected" else qlab.FidelityKernel
    kernel, rows = kind(qlab.feature_map("zz", 3), bandwidth=0.4), ROWS[:3, :3]
    options = {"backend": "ibm_guadalupe", "tiles": 2, "shots": 4000 if method == "projected" else None}
    hardware.submit(kernel, rows, folder=folder, method=method, budget_seconds=60, **options)
    ibm.finish()
    result = hardware.collect(folder)
    np.testing.assert_allclose(result.raw_train, kernel(rows), atol=0.06)
    np.testing.assert_allclose(result.train, kernel(rows), atol=0.08 if method == "projected" else 0.03)


@pytest.mark.parametrize("method", ["states", "projected"])
def test_rows_of_random_bits_are_refused(ibm, send, folder, method):
    send(method=method, max_executions=100_000)
    ibm.spoil = lambda bits: np.random.default_rng(0).random(bits.shape) < 0.5
    ibm.finish()
    with pytest.raises(hardware.OnlyNoise, match="mitigate=False"):
        hardware.collect(folder)


@pytest.mark.parametrize(("method", "most"), [("states", 0.025), ("pairs", 0.04)])
def test_a_readout_that_drifts_during_the_job(ibm, folder, method, most):
    kernel, rows = qlab.FidelityKernel(qlab.feature_map("zz", 3), bandwidth=0.3), ROWS[:8, :3]
    hardware.submit(
        kernel, rows, backend="ibm_manila", folder=folder, method=method, budget_seconds=60, **PLAIN
    )
    random = np.random.default_rng(0)
    ibm.spoil = lambda bits: (
        bits & (random.random(bits.shape) > np.linspace(0, 0.15, len(bits))[:, None, None])
    )
    ibm.finish()
    errors = hardware.collect(folder).rmse(kernel)
    assert errors["corrected"] < min(most, 1.1 * errors["raw"])


def over_rotation(angle):
    model = aer.NoiseModel()
    model.add_all_qubit_quantum_error(aer.coherent_unitary_error(RXGate(angle).to_matrix()), "sx")
    model.add_all_qubit_quantum_error(aer.coherent_unitary_error(RZZGate(angle).to_matrix()), "cz")
    return model


@pytest.mark.parametrize("method", ["pairs", "states"])
def test_over_rotation_is_not_corrected_and_not_made_much_worse(method):
    problem = KERNEL, ROWS[:20], ROWS[20:30]
    small, large, raw = (
        rmse(
            *problem,
            hardware.noisy_matrices(
                *problem, over_rotation(angle), method=method, mitigate=mitigate, rewrite=True
            ),
        )
        for angle, mitigate in [(0.005, True), (0.02, True), (0.02, False)]
    )
    assert small < 0.016 and 2 * small < large < 1.2 * raw


def mixed_model():
    model = over_rotation(0.1)
    model.add_quantum_error(aer.thermal_relaxation_error(1, 1.5, 0.05), "sx", [1], warnings=False)
    model.add_all_qubit_quantum_error(aer.amplitude_damping_error(0.1), "measure")
    return model


@pytest.mark.parametrize("method", ["pairs", "states", "projected"])
def test_an_aer_noise_model_gives_aers_probabilities(method):
    backend = hardware.get_backend(mixed_model(), 3)
    plan = hardware.plan(qlab.feature_map("zz", 3), ROWS[:2, :3], backend=mixed_model(), method=method)
    tile = NoisyTile(with_noise(plan, backend), plan.layout[0])
    (ours,), chosen = tile.probabilities(plan.bindings(0)), plan.method.bases * 2 // 3
    bound = plan.circuit.assign_parameters(plan.bindings(0)[chosen])
    measured = {bound.find_bit(s.clbits[0]).index: s.qubits[0] for s in bound.get_instructions("measure")}
    bound.remove_final_measurements()
    for qubit in bound.qubits:
        bound.append(aer.amplitude_damping_error(0.1), [qubit])
    bound.save_density_matrix([measured[bit] for bit in range(3)])
    simulator = AerSimulator(method="density_matrix", noise_model=mixed_model())
    state = DensityMatrix(simulator.run(bound).result().data()["density_matrix"])
    theirs = (
        [state.probabilities([q]) for q in range(3)] if method == "projected" else [state.probabilities()]
    )
    np.testing.assert_allclose(ours[chosen], theirs, atol=1e-7)


@pytest.mark.parametrize("method", ["pairs", "states", "projected"])
def test_no_noise_and_no_shots_give_the_exact_kernel(problem, method):
    kernel = (qlab.ProjectedKernel if method == "projected" else qlab.FidelityKernel)(
        problem[0], bandwidth=0.6
    )
    matrices = hardware.noisy_matrices(kernel, *problem[1:], 0.0, method=method, mitigate=False)
    assert rmse(kernel, *problem[1:], matrices) < 1e-6


def test_the_noise_axis_is_what_a_run_gives_and_grows_with_the_rate(problem, folder):
    result = run(folder, *problem, seed=3)
    train, test = hardware.noisy_matrices(*problem, "fake_manila", shots=1000, seed=3)
    assert np.array_equal(train, result.train) and np.array_equal(test, result.test)
    kernel = qlab.FidelityKernel(problem[0])
    low, high = (
        rmse(kernel, *problem[1:], hardware.noisy_matrices(*problem, rate, mitigate=False))
        for rate in (0.01, 0.1)
    )
    assert 0 < 5 * low < high


@pytest.mark.parametrize(("one", "two"), [("u3", "cx"), ("h", "ecr"), ("sx", "cz")])
def test_the_circuit_is_written_in_the_gates_that_a_model_makes_noisy(problem, one, two):
    for gate, qubits in (one, 1), (two, 2):
        model = aer.NoiseModel()
        model.add_all_qubit_quantum_error(aer.depolarizing_error(0.05, qubits), gate)
        matrices = hardware.noisy_matrices(*problem, model, mitigate=False)
        assert rmse(qlab.FidelityKernel(problem[0]), *problem[1:], matrices) > 0.01
    model.add_all_qubit_quantum_error(aer.depolarizing_error(0.05, 1), "ry")
    with pytest.raises(ValueError, match="errors on ry"):
        hardware.noise_name(model)


def test_a_noise_model_of_a_whole_chip_is_routed_on_its_couplers():
    model = aer.NoiseModel.from_backend(hardware.get_backend("fake_manila"))
    plan = hardware.plan(KERNEL, ROWS[:2], backend=model)
    used = {
        tuple(plan.circuit.find_bit(q).index for q in s.qubits) for s in plan.circuit.get_instructions("cx")
    }
    assert {abs(a - b) for a, b in used} == {1}


def test_the_noise_axis_never_reaches_a_device(ibm, problem):
    for noise in ("ibm_manila", "Least busy", hardware.get_backend("ibm_manila")):
        ibm.requests.clear()
        with pytest.raises(ValueError, match=r"only qlab\.hardware\.submit"):
            hardware.noisy_matrices(*problem, noise)
        assert not ibm.requests


def test_a_noise_name_follows_the_errors():
    assert [hardware.noise_name(noise) for noise in ("FakeManilaV2", 0.01)] == ["fake_manila", "0.01"]
    first, same, other = (hardware.noise_name(over_rotation(angle)) for angle in (0.1, 0.1, 0.2))
    assert first == same != other
    backend = hardware.get_backend("fake_manila")
    before = hardware.noise_name(backend)
    backend.target["measure"][0,].error = 0.3
    assert hardware.noise_name(backend) != before
