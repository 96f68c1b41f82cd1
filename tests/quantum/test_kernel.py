import multiprocessing
import pickle
import subprocess
import sys
import tracemalloc
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit_machine_learning.algorithms import QSVC
from qiskit_machine_learning.circuit.library import raw_feature_vector
from qiskit_machine_learning.kernels import BaseKernel, FidelityStatevectorKernel
from scipy import stats
from sklearn.base import clone
from sklearn.decomposition import KernelPCA
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC, SVR, OneClassSVM
from threadpoolctl import threadpool_limits

from qlab import FidelityKernel, ProjectedKernel, feature_map
from qlab.quantum.gram import fidelity_matrix, sample_tile
from qlab.quantum.repair import nearest_psd, stoppable


def rows(count, width, seed=0):
    return np.random.default_rng(seed).random((count, width))


def test_matches_qiskit_machine_learning():
    circuit, X, Y = feature_map("pauli", 3), rows(12, 3), rows(12, 3, seed=1)
    reference, kernel = FidelityStatevectorKernel(feature_map=circuit), FidelityKernel(circuit, bandwidth=0.4)
    assert isinstance(kernel, BaseKernel)
    np.testing.assert_allclose(kernel(X), reference.evaluate(0.4 * X), atol=1e-10)
    np.testing.assert_allclose(kernel(X, Y), reference.evaluate(0.4 * X, 0.4 * Y), atol=1e-10)


@pytest.mark.parametrize(
    ("left", "right", "qubits"), [(1, 3000, 3), (2500, 2, 2), (2307, 2201, 3), (300, 2100, 5), (130, 70, 11)]
)
def test_tiles_cover_the_matrix(left, right, qubits):
    kernel = FidelityKernel(feature_map("zz", qubits), bandwidth=0.1)
    A, B = kernel.states(rows(left, qubits)), kernel.states(rows(right, qubits, seed=1))
    assert np.abs(fidelity_matrix(A, B) - np.abs(A.conj() @ B.T) ** 2).max() < 1e-12
    square = fidelity_matrix(A)
    assert np.abs(square - np.abs(A.conj() @ A.T) ** 2).max() < 1e-12
    assert np.array_equal(square, square.T)


@pytest.mark.parametrize("shots", [None, 100])
def test_duplicate_and_empty_input(shots):
    kernel, X = FidelityKernel(feature_map("zz", 3), shots=shots, seed=0), rows(5, 3)
    np.testing.assert_allclose(kernel(np.ones((70, 3))), 1)
    assert kernel(X[2], X)[0, 2] == pytest.approx(1)
    assert kernel(X[:0], X).shape == (0, 5)
    assert kernel(X, X[:0]).shape == (5, 0)


def test_circuits_built_in_a_loop_keep_their_own_results():
    for scale in (1.0, 1.0 + 1e-7, 2.0):
        circuit = QuantumCircuit(1)
        circuit.ry(scale * Parameter("x"), 0)
        assert FidelityKernel(circuit)([[0]], [[1]])[0, 0] == pytest.approx(np.cos(scale / 2) ** 2, abs=1e-12)


def test_shot_matrix_is_symmetric_seeded_and_within_shot_noise():
    circuit, X = feature_map("zz", 3), rows(600, 3)
    exact, kernel = FidelityKernel(circuit)(X), FidelityKernel(circuit, shots=1000, seed=5)
    noisy = kernel(X)
    assert np.array_equal(noisy, noisy.T)
    assert np.all(noisy.diagonal() == 1)
    assert np.allclose(noisy * 1000, np.rint(noisy * 1000))
    assert np.mean((noisy - exact) ** 2) == pytest.approx(np.mean(exact * (1 - exact)) / 1000, rel=0.02)
    with threadpool_limits(1):
        assert np.array_equal(noisy, kernel(X, X))
    assert not np.array_equal(noisy, kernel.set_params(seed=6)(X))
    assert not np.array_equal(kernel.set_params(seed=None)(X), kernel(X))


def test_noise_is_independent_between_entries_and_calls():
    circuit, X, Y = feature_map("zz", 2), rows(300, 2), rows(300, 2, seed=1)
    exact, noisy = FidelityKernel(circuit), FidelityKernel(circuit, shots=1000, seed=0)
    first, second = (noisy(A, Y) - exact(A, Y) for A in (X, X + 0.001))
    for a, b in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02


@pytest.mark.parametrize("shots", [1, 7, 40, 1000, 100_000])
@pytest.mark.parametrize("p", [0.0003, 0.0159, 0.0161, 0.2, 0.5, 0.93])
def test_shots_are_binomial(shots, p):
    tile = np.full((600, 600), p)
    sample_tile(tile, np.arange(600), 0, shots, key=shots)
    observed = np.bincount(np.rint(tile.ravel() * shots).astype(int), minlength=shots + 1)
    expected = stats.binom.pmf(np.arange(shots + 1), shots, p) * tile.size
    rare = expected < 10
    observed, expected = (np.append(counts[~rare], counts[rare].sum()) for counts in (observed, expected))
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-4


def test_works_in_qsvc_svc_and_grid_search():
    X = np.vstack([rows(15, 2) * 0.2, rows(15, 2, seed=1) * 0.2 + 0.8])
    y = np.repeat(["benign", "malware"], 15)
    kernel = FidelityKernel(feature_map("zz", 2), bandwidth=0.3)
    assert clone(QSVC(quantum_kernel=kernel)).fit(X, y).score(X, y) == 1
    search = GridSearchCV(SVC(kernel=kernel), {"kernel__bandwidth": [1e-9, 0.3]}, cv=3).fit(X, y)
    assert search.best_score_ == 1
    assert kernel.bandwidth == 0.3


def test_takes_the_base_class_keywords():
    kernel, X, Y = FidelityKernel(feature_map("zz", 2)), rows(3, 2), rows(4, 2, seed=1)
    assert np.array_equal(kernel.evaluate(x_vec=X, y_vec=Y), kernel.evaluate(X=X, Y=Y))
    assert kernel.evaluate(x_vec=X).shape == (3, 3)


def test_reloads_in_a_new_process():
    kernel, X = FidelityKernel(feature_map("zzphi", 3), shots=50, seed=1), rows(4, 3)
    code = "import pickle, sys; kernel, X = pickle.load(sys.stdin.buffer); print(kernel(X).tolist())"
    child = subprocess.run([sys.executable, "-c", code], input=pickle.dumps((kernel, X)), capture_output=True)
    assert child.stdout.decode().strip() == str(kernel(X).tolist())


@pytest.mark.parametrize(("count", "qubits"), [(2500, 7), (1000, 12)])
def test_memory_is_the_result_and_the_states(count, qubits):
    kernel, X = FidelityKernel(feature_map("zz", qubits)), rows(count, qubits)
    kernel(X[:3])
    tracemalloc.start()
    with threadpool_limits(2):
        kernel(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * (8 * count**2 + 16 * count * 2**qubits)


def test_bad_input_names_the_cause():
    kernel = FidelityKernel(feature_map("zz", 3))
    for X, message in [
        (rows(2, 4), "4 columns.*3 parameters"),
        ([[0, np.nan, 0]], "NaN in row 0, column 1"),
        ([[0, 0, np.inf]], "infinity"),
        ([["a", "b", "c"]], "real numbers"),
        (rows(2, 3) * 1j, "complex"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernel(X)
    with pytest.raises(MemoryError, match=r"8\.0 TB"):
        kernel(np.zeros((1_000_000, 3)))
    with pytest.raises(MemoryError, match="40 qubits"):
        FidelityKernel(feature_map("zz", 40))(rows(2, 40))
    for settings in ({"shots": 0}, {"shots": 1.5}, {"bandwidth": np.nan}, {"seed": "a"}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            FidelityKernel(feature_map("z", 1), **settings)
    for name, advice in [("zzz", "Did you mean 'zz'"), ("other", "zz, pauli")]:
        with pytest.raises(ValueError, match=advice):
            feature_map(name, 2)


def test_circuits_that_are_not_feature_maps_are_refused():
    measured, reset, undefined = feature_map("zz", 2), feature_map("zz", 2), QuantumCircuit(1)
    measured.measure_all()
    reset.initialize([0, 1], 0)
    undefined.rx(Parameter("x").log(), 0)
    for circuit, message in [
        (measured, "measurements"),
        (reset, "reset"),
        (QuantumCircuit(2), "no parameters"),
    ]:
        with pytest.raises(ValueError, match=message):
            FidelityKernel(circuit)
    with pytest.raises(ValueError, match="undefined"):
        FidelityKernel(undefined)([[-1.0]])


def test_repair_clips_negative_eigenvalues_only():
    noisy = FidelityKernel(feature_map("zz", 2), shots=50, seed=0)(rows(40, 2))
    values = np.linalg.eigvalsh(noisy)
    assert values.min() < -0.1
    np.testing.assert_allclose(np.linalg.eigvalsh(nearest_psd(noisy)), values.clip(0), atol=1e-10)
    with pytest.raises(ValueError, match="not symmetric"):
        nearest_psd(rows(4, 4))


BOTH = pytest.mark.parametrize("kind", [FidelityKernel, ProjectedKernel])


@BOTH
@pytest.mark.parametrize("width", [2, 6, 14])
@pytest.mark.parametrize(
    "model", [SVR(), OneClassSVM(), KernelRidge(), KernelPCA(2)], ids=lambda m: type(m).__name__
)
def test_estimators_give_what_they_give_on_the_matrix(kind, width, model):
    kernel = kind(feature_map("z" if width == 6 else "zz", width, entanglement="linear"), bandwidth=0.1)
    X, new, y = rows(12, width), rows(3, width, seed=1), rows(12, 1).ravel()
    direct = clone(model).set_params(kernel=kernel).fit(X, y)
    precomputed = clone(model).set_params(kernel="precomputed").fit(kernel(X), y)
    method = "transform" if isinstance(model, KernelPCA) else "predict"
    expected = getattr(precomputed, method)(kernel(new, X))
    np.testing.assert_allclose(getattr(direct, method)(new), expected, atol=1e-8)


@BOTH
def test_settings_change_the_result_and_leave_the_original(kind):
    circuit, other, X = feature_map("zz", 2), feature_map("pauli", 2), rows(4, 2)
    kernel = kind(circuit)
    before = kernel(X[0], X[1])
    assert clone(kernel).set_params(bandwidth=0.3)(X[0], X[1]) == pytest.approx(kind(circuit)(0.3 * X)[0, 1])
    assert kernel.replace(circuit=other)(X[0], X[1]) == pytest.approx(kind(other)(X)[0, 1])
    assert kernel(X[0], X[1]) == before == pytest.approx(kernel(X)[0, 1])
    with pytest.raises(ValueError, match="Did you mean 'bandwidth'"):
        kernel.set_params(bandwith=1)
    search = GridSearchCV(SVC(kernel=kernel), {"kernel__bandwidth": [1e-9, 0.3]}, cv=2)
    assert search.fit(np.vstack([0.2 * X, 0.2 * X + 0.8]), [0] * 4 + [1] * 4).best_score_ == 1


@BOTH
@pytest.mark.parametrize("shots", [100, 5000])
def test_shots_drawn_from_the_exact_matrix_are_the_same(kind, shots):
    exact, X, Y = kind(feature_map("zz", 3)), rows(300, 3), rows(70, 3, seed=1)
    noisy, A, B = exact.replace(shots=shots, seed=2), exact.states(X), exact.states(Y)
    assert np.array_equal(noisy.from_states(A, exact=exact(X)), noisy(X))
    assert np.array_equal(noisy.from_states(B, A, exact=exact(Y, X)), noisy(Y, X))
    assert 0.1 < (noisy(X) - exact(X)).std() * np.sqrt(shots) < 1


def test_a_projected_row_is_measured_alike_wherever_it_appears():
    exact, X = ProjectedKernel(feature_map("zz", 3)), rows(2000, 3)
    noisy = exact.replace(shots=200, seed=0)
    assert np.array_equal(noisy.features(X[::-1])[::-1], noisy.features(X))
    variance = np.mean(1 - exact.states(X) ** 2) / 200 / 2
    assert np.mean((noisy.features(X) - exact.features(X)) ** 2) == pytest.approx(variance, rel=0.05)


def test_raw_feature_vector_is_refused_with_its_classical_form():
    late = QuantumCircuit(1)
    late.h(0)
    for circuit in (raw_feature_vector(16), late.compose(raw_feature_vector(2))):
        with pytest.raises(ValueError, match=r"raw_feature_vector.*cosine_similarity"):
            FidelityKernel(circuit)


@pytest.mark.parametrize(("layout", "features"), [("full", 15), ("linear", 9), ([(0, 4)], 6)])
def test_the_packed_map_is_gaussian_for_nearby_rows(layout, features):
    X = 0.01 * rows(5, features)
    kernel = FidelityKernel(feature_map("packed", 5, entanglement=layout))
    np.testing.assert_allclose(kernel(X), rbf_kernel(X, gamma=1), atol=1e-5)


def test_a_cluster_gives_the_same_matrix(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("qlab.quantum.kernel.CLUSTER_ROWS", 40)
    circuit, X, Y = (
        feature_map("zz", 14, entanglement="linear"),
        0.1 * rows(90, 14),
        0.1 * rows(50, 14, seed=1),
    )
    with distributed.LocalCluster(
        n_workers=1,
        processes=False,
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        for kind, shots, columns in [
            (FidelityKernel, None, Y),
            (FidelityKernel, 50, None),
            (ProjectedKernel, 50, Y),
        ]:
            kernel = kind(circuit, shots=shots, seed=1)
            found = kernel.evaluate(X, columns, scheduler=cluster.scheduler_address)
            np.testing.assert_allclose(found, kernel(X, columns), atol=1e-12)


def test_a_projected_row_is_measured_once_when_asked_for_pair_by_pair():
    kernel, X = ProjectedKernel(feature_map("zz", 3), bandwidth=0.3, shots=50), rows(30, 3)
    assert np.linalg.eigvalsh([[kernel(a, b) for b in X] for a in X]).min() > -1e-10
    seeded = kernel.replace(seed=1)
    assert seeded(X[0], X[1]) == pytest.approx(seeded(X)[0, 1])


def test_a_large_repair_runs_in_a_process_that_ends_with_it(monkeypatch):
    monkeypatch.setattr("qlab.quantum.repair.QUICK_ROWS", 1)
    before = set(multiprocessing.active_children())
    np.testing.assert_allclose(nearest_psd([[1, 2], [2, 1]]), 1.5)
    monkeypatch.setattr("qlab._base.workers.check_stop", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        stoppable(partial(np.linalg.matrix_power, n=2**10_000), np.eye(1000))
    assert set(multiprocessing.active_children()) <= before


@BOTH
def test_assigning_a_setting_changes_the_numbers(kind):
    circuit, X = feature_map("zz", 3), rows(4, 3)
    changes = {"circuit": feature_map("pauli", 3), "bandwidth": 0.3, "seed": 1, "shots": 50}
    kernel = kind(circuit)
    for count, (name, value) in enumerate(changes.items(), 1):
        kernel(X[0], X[1])  # a remembered row must not outlive the change
        setattr(kernel, name, value)
        fresh = kind(**dict(list(changes.items())[:count]))
        assert np.array_equal(kernel(X), fresh(X))
        assert kernel(X[0], X[1]) == fresh(X[0], X[1])
    kernel.simulator = "chain"
    assert "matrix product state" in kernel.route
    with pytest.raises(ValueError, match="bandwidth"):
        kernel.bandwidth = -1
    assert kernel.bandwidth == 0.3


def test_gates_added_in_place_change_the_numbers():
    kernel, X = ProjectedKernel(feature_map("z", 2)), rows(4, 2)
    before = kernel(X)
    kernel.circuit.cx(0, 1)
    np.testing.assert_allclose(kernel(X), ProjectedKernel(kernel.circuit)(X))
    assert not np.allclose(kernel(X), before)


@pytest.mark.parametrize("shots", [None, 200])
def test_gamma_scale_comes_from_the_training_rows_by_every_route(shots):
    kernel = ProjectedKernel(feature_map("packed", 3), bandwidth=0.5, gamma="scale", shots=shots, seed=0)
    X, new, y = rows(20, 6), 3 * rows(5, 6, seed=1), np.arange(20) % 2
    fixed = kernel.with_scale(X)
    assert fixed.gamma == pytest.approx(1 / (6 * kernel.replace(shots=None).features(X).var()))
    expected = rbf_kernel(kernel.features(new), kernel.features(X), gamma=fixed.gamma)
    for found in (kernel(new, X), fixed(new, X), kernel.from_states(kernel.states(new), kernel.states(X))):
        np.testing.assert_allclose(found, expected, atol=1e-12)
    scores = [SVC(kernel=each).fit(X, y).decision_function(new) for each in (kernel, fixed)]
    np.testing.assert_allclose(*scores, atol=1e-12)
    with pytest.raises(ValueError, match="with_scale"):
        KernelRidge(kernel=kernel).fit(X, y)
    with pytest.raises(ValueError, match="gamma"):
        kernel.replace(gamma="auto")
