"""Runs on fake backends."""

import os
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.transpiler import PassManager
from qiskit.transpiler.passes import ALAPScheduleAnalysis, PadDelay
from qiskit_aer import AerSimulator
from qiskit_ibm_runtime.fake_provider import FakeManilaV2
from sklearn.datasets import make_moons
from typer.testing import CliRunner

import qlab
from qlab import hardware
from qlab.bench.hardware import benchmark
from qlab.cli import app
from qlab.cli.hardware import read_angles
from qlab.hardware.models import with_noise
from qlab.hardware.noise import NoisyTile
from qlab.plots import against_exact, chip_layout
from qlab.svm.nystroem import LandmarkSVC, choose_landmarks


def rmse(circuit, train, test, matrices):
    kernel = qlab.FidelityKernel(circuit)
    return np.sqrt(np.mean((np.vstack(matrices) - kernel(np.vstack([train, test]), train)) ** 2))


def run(folder, *problem, backend="fake_manila", **options):
    hardware.submit(*problem, backend=backend, folder=folder, **options)
    return hardware.collect(folder)


@pytest.mark.parametrize("name", ["fake_manila", "fake_cairo", "fake_london"])
def test_noisy_probabilities_equal_aers_density_matrix(name):
    backend = hardware.get_backend(name)
    rows = np.random.default_rng(0).random((2, 3))
    plan = hardware.plan(qlab.feature_map("pauli", 3), rows, backend=backend)
    bound = plan.circuit.assign_parameters(plan.bindings(0)[0])
    if name != "fake_london":  # it has no length for a measurement
        passes = [ALAPScheduleAnalysis(target=backend.target), PadDelay(False, target=backend.target)]
        bound = PassManager(passes).run(bound)
        assert bound.count_ops()["delay"]  # Aer lets those idle qubits relax
    plan = with_noise(plan, backend)
    measures = sorted(
        (bound.find_bit(s.clbits[0]).index, bound.find_bit(s.qubits[0]).index)
        for s in bound.get_instructions("measure")
    )
    bound.remove_final_measurements()
    bound.save_probabilities([qubit for _, qubit in measures])
    expected = (
        AerSimulator.from_backend(backend, method="density_matrix")
        .run(bound)
        .result()
        .data()["probabilities"]
    )
    confusion = np.eye(1)
    for _, qubit in measures:
        error = backend.target["measure"][qubit,].error
        confusion = np.kron([[1 - error, error], [error, 1 - error]], confusion)
    (chances,) = NoisyTile(plan, plan.layout[0]).probabilities(plan.bindings(0))
    np.testing.assert_allclose(chances[0, 0], confusion @ expected, atol=1e-7)


def test_the_benchmark_agrees_with_the_runtimes_local_mode():
    assert [row["peer_time"] for row in benchmark("quick")] == ["measured", "measured", "extrapolated"]


@pytest.mark.parametrize(("span", "tiles", "most"), [(1, 1, 0.016), (1, 6, 0.016), (0.1, 1, 0.03)])
def test_correction_on_torino(torino, folder, span, tiles, most):
    rows = span * np.random.default_rng(3).random((30, 4))
    problem = qlab.feature_map("zz", 4), rows[:20], rows[20:]
    result = run(folder, *problem, backend=torino, tiles=tiles)
    assert "calibrated on pairs of distinct rows" in str(result)
    assert len(result.jobs) == 1 and result.diagonals.shape == (1, tiles) and result.qpu_seconds == 0
    assert rmse(*problem, (result.train, result.test)) < min(
        most, rmse(*problem, (result.raw_train, result.raw_test))
    )
    assert np.array_equal(result.train, result.train.T) and np.linalg.eigvalsh(result.train).min() > -1e-10


def test_the_correction_inverts_depolarising_noise():
    exact = np.linspace(0, 1, 9)
    assert hardware.correct_depolarising(0.6 * exact + 0.4 / 8, 0.65, 3) == pytest.approx(exact)
    with pytest.raises(ValueError, match="pure noise"):
        hardware.correct_depolarising(exact, 1 / 8, 3)


def test_equal_rows_cost_nothing_and_a_square_test_matrix_is_its_own(problem, tmp_path):
    circuit, train, test = problem
    result = run(tmp_path / "a", circuit, train[[0, 1, 0]], np.vstack([train[1], test[:2]]))
    assert len(result.plan.method) == 5 and result.test[0, 1] == 1 == result.raw_train[0, 2]
    assert not np.allclose(result.test, result.test.T, atol=0.1)
    same = run(tmp_path / "b", circuit, train[[0, 0]])
    assert same.complete and not same.jobs and same.test.shape == (0, 2)
    np.testing.assert_allclose(same.train, 1)


def test_test_only_skips_the_pairs_of_training_rows(problem, folder):
    circuit, train, test = problem
    test = np.vstack([test, train[1]])
    result = run(folder, circuit, train, test, test_only=True)
    assert len(result.plan.method) == 9 + 2 and not hasattr(result, "train")
    np.testing.assert_allclose(result.test, qlab.FidelityKernel(circuit)(test, train), atol=0.06)


def test_a_saved_plan_knows_its_rows(problem, folder):
    circuit, train, test = problem
    assert hardware.saved_plan(folder) is None
    run(folder, *problem)
    hardware.saved_plan(folder).require_for(*problem)
    with pytest.raises(ValueError, match="the test rows"):
        hardware.saved_plan(folder).require_for(circuit, train, test[::-1])


def test_a_seed_gives_the_same_shots_and_rounding_is_the_same_input(problem, tmp_path):
    _, train, test = problem
    first = run(tmp_path / "a", *problem)
    again = run(
        tmp_path / "a", qlab.feature_map("zz", 2), train + 1e-14, test.tolist(), backend=FakeManilaV2()
    )
    assert again.plan.run_id == first.plan.run_id
    assert np.array_equal(run(tmp_path / "b", *problem).test, first.test)
    assert not np.array_equal(run(tmp_path / "c", *problem, seed=1).test, first.test)


def test_other_inputs_in_the_same_folder_are_refused(problem, folder):
    circuit, train, test = problem
    run(folder, *problem)
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    for other, options, cause in [
        ((qlab.feature_map("zzphi", 2), train, test), {}, "the circuit"),
        ((qlab.feature_map("zz", 2, reps=3), train, test), {}, "the circuit"),
        ((circuit, train[::-1], test), {}, "the training rows"),
        ((circuit, train, test + 1e-6), {}, "the test rows"),
        (problem, {"shots": 999}, r"shots \(1000 there, 999 here\)"),
        (problem, {"backend": "ibm_fez", "budget_seconds": 600}, "backend"),
    ]:
        with pytest.raises(ValueError, match=f"other inputs.*: {cause}"):
            run(folder, *other, **options)
    assert before == {path: path.read_bytes() for path in folder.rglob("*.*")}


def test_a_changed_model_keeps_its_own_noise(problem, folder):
    backend = FakeManilaV2()
    for properties in backend.target["measure"].values():
        properties.error = 0.2
    assert run(folder, *problem, backend=backend).diagonals[0, 0] == pytest.approx(0.8**2, abs=0.04)


def test_a_circuit_too_wide_to_simulate_can_still_be_priced(folder):
    problem = qlab.feature_map("z", 14), np.eye(14)[:2]
    assert hardware.plan(*problem, backend="fake_guadalupe").jobs == 1
    with pytest.raises(ValueError, match="at most 12 qubits"):
        run(folder, *problem, backend="fake_guadalupe")


def test_landmarks_need_n_times_m_entries(folder):
    X, y = make_moons(300, noise=0.1, random_state=0)
    X, circuit = 2.5 + X / 2, qlab.feature_map("zz", 2)
    landmarks = X[choose_landmarks(X[:200], 12)]
    result = run(folder, circuit, landmarks, X)
    assert len(result.plan.method) == 288 * 12 + 66
    kernel = qlab.FidelityKernel(circuit)
    scores = [
        LandmarkSVC().fit(rows[:200], y[:200], among).score(rows[200:], y[200:])
        for rows, among in [(result.test, result.unrepaired_train), (kernel(X, landmarks), kernel(landmarks))]
    ]
    assert scores[0] > max(scores[1] - 0.06, 0.75)


def test_a_lasting_folder_depends_on_the_settings_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("QLAB_LEDGERS", str(tmp_path))
    assert (
        hardware.lasting_folder("a", 1) == hardware.lasting_folder("a", 1) != hardware.lasting_folder("a", 2)
    )
    assert hardware.lasting_folder("a").parent == tmp_path


def test_the_commands_from_plan_to_matrices(problem, folder, tmp_path, assert_exact):
    def command(*arguments, status=0):
        result = CliRunner().invoke(app, ["hardware", *map(str, arguments)])
        assert result.exit_code == status, result.output
        return result.output

    train, test = tmp_path / "train.csv", tmp_path / "test.csv"
    np.savetxt(train, problem[1], delimiter=",", header="a,b", comments="")
    test.write_text("B;A\n" + "".join(f"{b};{a}\n".replace(".", ",") for a, b in problem[2]))
    request = train, test, "--backend", "fake_manila", "--shots", 4000, "--qubit", 3, "--qubit", 4
    assert "3 4" in command("plan", *request) and not folder.exists()
    assert "holds no hardware run" in command("collect", folder, status=1) and not folder.exists()
    assert "1 queued" in command("submit", folder, *request)
    assert "1 cancelled" in command("cancel", folder)
    assert "--retry-failed" in command("collect", folder, status=3) and not (folder / "matrices.npz").exists()
    assert "1 queued" in command("resume", folder, "--retry-failed")
    assert "DONE" in command("status", folder)
    command("collect", folder)
    result = hardware.collect(folder)
    assert_exact(result)
    assert np.array_equal(np.load(folder / "matrices.npz")["test"], result.test)
    os.link(folder / "plan.npz", folder / "raw_matrices.npz")
    assert "would replace" in command("collect", folder, "--raw", status=1)
    for content, cause in [
        ("a,b\n1,2\n3,\n", "data row 2"),
        ("a,label\n0.5,1\n", "'label'"),
        ("a,c\n1,2\n", "'c'"),
        ("a,b\n1,2\n,\n3,4\n5,6\n", "row 2"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "row 2"),
    ]:
        train.write_text(content)
        assert cause in command("plan", *request, status=1)


@pytest.mark.parametrize("first", ["1,2,3,4", "0.1x,0.2,0.3,0.4", "0.7", ",,,", "nan,0.2,0.3,0.4"])
def test_a_first_row_of_angles_is_not_lost_as_a_header_or_title(tmp_path, first):
    (path := tmp_path / "angles.csv").write_text(f"{first}\n0.1,0.2,0.3,0.4\n0.5,0.6,0.7,0.8\n")
    with pytest.raises(ValueError, match=r"row of angles|(?i:data row 1)"):
        read_angles(path)


@pytest.mark.parametrize("head", ["", "a;b\n", "0;1\n", "My angles\n\na;b\n"])
def test_angles_with_three_decimals_are_not_thousands(tmp_path, head):
    (path := tmp_path / "angles.csv").write_text(f"{head}1,234;2,345\n3,141;1,500\n")
    assert read_angles(path).to_numpy().tolist() == [[1.234, 2.345], [3.141, 1.5]]


def test_a_changed_backend_does_not_reach_runs_that_name_it(problem):
    before = hardware.plan(*problem, backend="fake_manila").survival
    for properties in hardware.get_backend("fake_manila").target["measure"].values():
        properties.error = 0.2
    assert hardware.plan(*problem, backend="fake_manila").survival == before


def test_the_commands_measure_states_and_new_rows_with_a_bandwidth(problem, tmp_path):
    circuit, train, test = problem
    files = tmp_path / "train.csv", tmp_path / "test.csv"
    for path, rows in zip(files, (train, test), strict=True):
        np.savetxt(path, rows, delimiter=",")  # without a header, and no row may become one

    def command(*arguments):
        return CliRunner().invoke(app, ["hardware", *map(str, arguments)]).output

    options = "--backend", "fake_manila", "--bandwidth", 0.5
    assert "with --method pairs --tiles 2" in command("plan", *files, *options, "--method", "states")
    assert "--method projected" in command("plan", *files, *options, "--gamma", 2)
    command("submit", tmp_path / "a", files[0], *options, "--method", "states")
    sent = command("submit", tmp_path / "b", *files, *options, "--reference", tmp_path / "a")
    assert "3 distinct rows" in sent
    command("submit", tmp_path / "c", *files, *options, "--method", "projected", "--gamma", 2, "--test-only")
    fidelity, projected = (hardware.collect(tmp_path / name) for name in "bc")
    assert fidelity.rmse(qlab.FidelityKernel(circuit, bandwidth=0.5))["corrected"] < 0.03
    assert projected.rmse(qlab.ProjectedKernel(circuit, bandwidth=0.5, gamma=2))["corrected"] < 0.1


def test_plots_show_the_plan_and_the_error(torino):
    _, (left, right, older) = plt.subplots(1, 3)
    assert [text.get_text() for text in chip_layout(left, torino, [[80, 81], [5]]).texts] == ["80", "81", "5"]
    assert len(chip_layout(older, GenericBackendV2(4, seed=0), [[0]]).collections[0].get_segments()) == 6
    assert against_exact(right, np.eye(3), {"Raw": np.eye(3) + 0.1}).get_legend_handles_labels()[1] == [
        "Raw, RMSE 0.100"
    ]
    plt.close()


def test_the_package_and_its_commands_import_nothing_heavy():
    script = "import sys, qlab.cli.hardware; sys.exit(bool({'numpy', 'qiskit'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize("name", ["FakeManilaV2", "FakeManila", "fake-manila"])
def test_a_model_may_be_named_by_its_class(name):
    assert isinstance(hardware.get_backend(name), FakeManilaV2)
