"""The correction of pairs, on a device's counts and on a stand-in whose equal rows flatter it."""

from types import SimpleNamespace

import numpy as np
import pytest

import qlab
from qlab import hardware
from qlab.hardware import calibration
from qlab.hardware.collection import Matrices
from qlab.hardware.methods import Chunk, Counts, Pairs
from qlab.hardware.planning import PLAIN
from qlab.hardware.request import Request
from qlab.quantum import denoise, nearest_psd


def collected(measured, exact, known):
    """What `collect` makes of a 3-qubit matrix at 175 shots, with the pairs `known` as its calibration."""
    rows = np.arange(len(measured), dtype=float)[:, None]
    inputs = Request("", 3, "", np.empty(0), rows, rows[:0])
    inputs.calibration_pairs, inputs.calibration_values = rows[known], exact[*known.T]
    pairs = Pairs(inputs)
    zeros = np.rint(175 * measured[*np.vstack([pairs.indices, known]).T])
    cells = np.arange(len(zeros))
    counts = Counts(
        cells.repeat(2), np.tile([0, 1], len(cells)), np.column_stack([zeros, 175 - zeros]).ravel()
    )
    chunks = [Chunk(0, len(pairs), len(cells))]
    plan = SimpleNamespace(inputs=inputs, method=pairs, chunks=chunks, jobs=1, layout=[[0, 1, 2]])
    return Matrices(plan, lambda _: (plan, counts), mitigate=True).train


@pytest.mark.parametrize(("count", "high"), [(calibration.MOST_CALIBRATIONS, True), (20, False)])
def test_the_matrix_that_hubregtsen_et_al_measured_on_an_ionq_device(public_data, count, high):
    stored = np.load(public_data / "ionq_kernel.npz")
    measured, exact = stored["measured"], stored["exact"]
    pairs = np.column_stack(np.tril_indices(len(exact), -1))
    least = 1 / 8 + calibration.LEAST_HEIGHT * 7 / 8 if high else 0
    errors = []
    for seed in range(30):
        known = np.random.default_rng(seed).choice(np.flatnonzero(exact[*pairs.T] >= least), count, False)
        error = collected(measured, exact, pairs[known]) - exact
        errors.append(np.sqrt(np.mean(error[*np.delete(pairs, known, axis=0).T] ** 2)))
    print(f"RMSE over 30 draws of {count} pairs: {np.mean(errors):.4f}, at worst {max(errors):.4f}")
    assert np.mean(errors) < 0.11 < 0.16 < np.sqrt(np.mean((measured - exact)[*pairs.T] ** 2))


def test_a_device_on_which_only_equal_rows_are_spared(ibm, folder):
    kernel, rows = (
        qlab.FidelityKernel(qlab.feature_map("zz", 3)),
        np.random.default_rng(0).random((7, 3)) / 3,
    )
    hardware.submit(kernel, rows, backend="ibm_manila", folder=folder, budget_seconds=60, **PLAIN)
    random = np.random.default_rng(0)

    def spoil(bits):
        lost = (random.random((*bits.shape[:2], 1)) < 0.45) & bits.any(axis=(1, 2), keepdims=True)
        return np.where(lost, random.random(bits.shape) < 0.5, bits)

    ibm.spoil = spoil
    ibm.finish()
    result = hardware.collect(folder)
    assert result.diagonals[0, 0] == pytest.approx(0.55 + 0.45 / 8, abs=0.02)
    assert result.rmse(kernel)["corrected"] < 0.03 < 0.1 < result.rmse(kernel)["raw"]


@pytest.mark.parametrize(("qubits", "bandwidth"), [(1, 1), (4, 0.05), (4, 5), (12, 1)])
def test_calibration_pairs_are_distinct_high_and_exact(qubits, bandwidth):
    circuit = qlab.feature_map("zz", qubits, entanglement="linear")
    rows = np.random.default_rng(0).random((6, qubits))
    kernel = qlab.FidelityKernel(circuit, bandwidth=bandwidth)
    pairs, values = calibration.calibration_pairs(kernel.replace(shots=10), rows)
    np.testing.assert_allclose(values, np.diag(kernel(pairs[:, 0], pairs[:, 1])), atol=1e-9)
    assert (pairs[:, 0] != pairs[:, 1]).any(axis=1).all() and values.min() > 0.7


def test_a_circuit_that_cannot_be_simulated_is_calibrated_on_equal_rows(problem, folder, monkeypatch):
    monkeypatch.setattr(calibration, "LARGEST_STATE_BYTES", 0)
    hardware.submit(*problem, backend="fake_manila", folder=folder)
    result = hardware.collect(folder)
    assert "calibrated on equal rows" in str(result) and result.rmse(problem[0])["corrected"] < 0.03


def test_denoising_beats_the_nearest_matrix_and_keeps_a_valid_one():
    random = np.random.default_rng(0)
    exact = qlab.FidelityKernel(qlab.feature_map("zz", 2))(random.random((80, 2)))
    noise = np.triu(random.normal(0, 0.05, exact.shape), 1)
    noisy = exact + noise + noise.T
    assert np.linalg.norm(denoise(noisy) - exact) < 0.85 * np.linalg.norm(nearest_psd(noisy) - exact)
    np.testing.assert_allclose(denoise(exact), exact, atol=1e-9)
