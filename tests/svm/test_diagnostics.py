import numpy as np
import pytest
from qiskit.quantum_info import Statevector, partial_trace
from scipy.linalg import eigh, sqrtm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import KernelCenterer
from sklearn.svm import SVC

import qlab
from qlab.quantum import diagnostics
from qlab.quantum.projected import ProjectedKernel

X = np.random.default_rng(0).uniform(0, 2 * np.pi, (30, 4))
QUANTUM, CLASSICAL = qlab.FidelityKernel(qlab.feature_map("zz", 4))(X), rbf_kernel(X, gamma=0.2)


@pytest.mark.parametrize(("name", "qubits"), [("zz", 1), ("pauli", 3), ("zzphi", 4)])
def test_projected_kernel_equals_qiskits_partial_traces(name, qubits):
    circuit, rows = qlab.feature_map(name, qubits), X[:6, :qubits]
    states = [Statevector(circuit.assign_parameters(0.7 * row)) for row in rows]
    others = [[other for other in range(qubits) if other != qubit] for qubit in range(qubits)]
    rho = np.array([[partial_trace(state, traced).data for traced in others] for state in states])
    expected = np.exp(-1.5 * (np.abs(rho[:, None] - rho) ** 2).sum(axis=(2, 3, 4)))
    kernel = ProjectedKernel(circuit, bandwidth=0.7, gamma=1.5)
    np.testing.assert_allclose(kernel(rows), expected, atol=1e-10)
    np.testing.assert_allclose(kernel(rows[:2], rows), expected[:2], atol=1e-10)


def test_projected_kernel_serves_svc():
    kernel, y = ProjectedKernel(qlab.feature_map("zz", 4), bandwidth=0.1, gamma=3), X[:, 0] > np.pi
    assert SVC(kernel=kernel, C=100).fit(X, y).score(X, y) == 1


def test_alignment_equals_that_of_scikit_learns_centred_matrices():
    K, L = (KernelCenterer().fit_transform(matrix) for matrix in (QUANTUM, CLASSICAL))
    expected = np.trace(K @ L) / np.sqrt(np.trace(K @ K) * np.trace(L @ L))
    assert diagnostics.centred_alignment(QUANTUM, CLASSICAL) == pytest.approx(expected)
    assert diagnostics.centred_alignment(np.full((30, 30), 0.1), CLASSICAL) == 0


def test_target_alignment_is_that_with_the_outer_product_of_the_signs():
    signs = np.where(X[:, 0] > 1.5, 1, -1)
    expected = diagnostics.centred_alignment(CLASSICAL, np.outer(signs, signs))
    assert diagnostics.target_alignment(CLASSICAL, np.where(signs > 0, "a", "b")) == pytest.approx(expected)


def test_geometric_difference_equals_its_definition():
    root_q, root_c = sqrtm(QUANTUM), sqrtm(CLASSICAL)
    inverse = np.linalg.inv(CLASSICAL + 0.05 * np.eye(30))
    expected = np.sqrt(np.linalg.norm(root_q @ root_c @ inverse @ inverse @ root_c @ root_q, 2))
    assert diagnostics.geometric_difference(3 * CLASSICAL, QUANTUM / 2, 0.05) == pytest.approx(expected)
    assert diagnostics.geometric_difference(QUANTUM, QUANTUM) == pytest.approx(1, abs=0.01)


def test_geometric_difference_bounds_the_ratio_of_model_complexities():
    worst = eigh(np.linalg.inv(CLASSICAL), np.linalg.inv(QUANTUM), eigvals_only=True)[-1]
    assert diagnostics.geometric_difference(CLASSICAL, QUANTUM, 1e-10) ** 2 == pytest.approx(worst)


def test_spectrum_and_rank_of_equal_blocks():
    blocks = np.kron(np.eye(3), np.ones((4, 4)))
    np.testing.assert_allclose(diagnostics.spectrum(blocks), [1 / 3] * 3 + [0] * 9, atol=1e-12)
    assert diagnostics.effective_rank(blocks) == pytest.approx(3)


def test_the_shots_needed_leave_a_tenth_of_the_spread_as_error():
    shots = diagnostics.shots_needed(QUANTUM)
    measured = qlab.FidelityKernel(qlab.feature_map("zz", 4), shots=shots, seed=0)(X)
    error = np.sqrt(np.mean((measured - QUANTUM)[np.triu_indices(30, 1)] ** 2))
    assert error == pytest.approx(diagnostics.shot_error(QUANTUM, shots), rel=0.12)
    assert error == pytest.approx(diagnostics.off_diagonal_spread(QUANTUM) / 10, rel=0.12)
    assert diagnostics.shots_needed(np.ones((3, 3))) == np.inf


def test_concentration_of_product_states_has_a_closed_form():
    # One repetition of the Z map gives Π cos²(x − y), whose moments are (1/2)ⁿ and (3/8)ⁿ.
    angles = np.random.default_rng(0).uniform(0, np.pi, (300, 6))
    table, n = diagnostics.concentration(angles, [2, 6], "z", reps=1), np.array([2, 6])
    np.testing.assert_allclose(table["mean"], 0.5**n, rtol=0.05)
    np.testing.assert_allclose(table["spread"], np.sqrt(0.375**n - 0.25**n), rtol=0.05)


def test_at_twelve_qubits_a_thousand_shots_drown_the_zz_kernel():
    table = diagnostics.concentration(np.random.default_rng(0).uniform(0, 2 * np.pi, (40, 12)), [2, 12])
    assert (table["spread"] > table["shot_error"]).tolist() == [True, False]
    assert table.loc[12, "shots_needed"] > 100_000


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (QUANTUM[:3], "square"),
        (np.triu(QUANTUM), "symmetric"),
        (QUANTUM * np.nan, "NaN"),
        (np.eye(3), "same"),
    ],
)
def test_bad_matrices_are_named(matrix, message):
    with pytest.raises(ValueError, match=message):
        diagnostics.centred_alignment(matrix, CLASSICAL)


def test_concentration_takes_any_description_of_a_kernel():
    kernel = ProjectedKernel(qlab.feature_map("zz", 4), bandwidth=0.2)
    by_name = diagnostics.concentration(X, [4], "projected", bandwidth=0.2)
    assert by_name.equals(diagnostics.concentration(X, kernel=kernel))
    assert by_name.equals(diagnostics.concentration(X, [4], lambda qubits: kernel.replace(shots=5)))
    assert by_name.loc[4, "spread"] == pytest.approx(diagnostics.off_diagonal_spread(kernel(X)))
    measured = kernel.replace(shots=int(by_name.loc[4, "shots_needed"]), seed=5)(X)
    error = np.sqrt(np.mean((measured - kernel(X))[np.triu_indices(30, 1)] ** 2))
    assert error == pytest.approx(by_name.loc[4, "spread"] / 10, rel=0.3)
    assert diagnostics.concentration(X, [2, 4], "rbf")["shot_error"].tolist() == [0, 0]
    with pytest.raises(ValueError, match="has 4 qubits, not 2"):
        diagnostics.concentration(X, [2, 4], kernel)
    with pytest.raises(ValueError, match="3 qubits need 6 columns"):
        diagnostics.concentration(X, [3], "packed")
