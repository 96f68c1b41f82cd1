"""Hardware runs as each format version wrote them, stopped halfway. They are never made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hardware.conftest import ibm, no_account_and_no_network, server  # noqa: F401

import qlab
from qlab import hardware

X, CIRCUIT = np.arange(10).reshape(5, 2) / 10, qlab.feature_map("zz", 2)
MANY = np.arange(28).reshape(14, 2) / 100
PAIRS = {"backend": "fake_manila", "tiles": 2, "max_executions": 40_000}


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(Path(__file__).parent / name, tmp_path / "run")


@pytest.mark.parametrize("fault", [False, True])
def test_a_partly_paid_run_of_version_1_is_resumed_even_after_a_fault(ibm, stored, fault):  # noqa: F811
    folder = stored("v1/hardware_device")
    before = (folder / "plan.npz").read_bytes()
    ibm.dead_couplers = {tuple(hardware.saved_plan(folder).layout[0])} if fault else set()
    sent = hardware.resume(folder, budget_seconds=100)
    assert sent.states == {"COLLECTED": 1, "QUEUED": 2} and len(ibm.jobs) == 2
    assert ("Placed anew" in str(sent)) == fault
    ibm.finish()
    result = hardware.collect(folder)
    result.plan.require_for(CIRCUIT, X[:3], X[3:])
    assert result.rmse(CIRCUIT)["corrected"] < 0.03 and (folder / "plan.npz").read_bytes() == before


def test_the_duplicates_in_a_ledger_of_version_1_still_count_against_the_budget(ibm, stored):  # noqa: F811
    path = stored("v1/hardware_device") / "ledger.json"
    ledger, alone = json.loads(path.read_text()), hardware.status(path.parent).qpu_seconds
    ledger["jobs"][0]["duplicates"] = {"has-run": 90, "never-ran": 0}
    path.write_text(json.dumps(ledger))
    assert hardware.status(path.parent).qpu_seconds == alone + 90
    with pytest.raises(hardware.BudgetError):
        hardware.resume(path.parent, budget_seconds=100)
    assert hardware.resume(path.parent, budget_seconds=200).states == {"COLLECTED": 1, "QUEUED": 2}


def test_states_of_version_2_on_two_placements_are_resumed(ibm, stored):  # noqa: F811
    folder, kernel = stored("v2/hardware_states"), qlab.FidelityKernel(CIRCUIT, bandwidth=0.5)
    options = {"backend": "ibm_manila", "method": "states", "max_executions": 17_000, "budget_seconds": 100}
    hardware.submit(kernel, X[:3], X[3:], folder=folder, **options)
    ibm.finish()
    result = hardware.collect(folder)
    assert len(ibm.jobs) == 1
    np.testing.assert_allclose(np.vstack([result.train, result.test]), kernel(X, X[:3]), atol=0.03)


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_half_simulated_pairs_on_two_tiles_collect_to_the_matrices_of_their_release(stored, version):
    folder = stored(f"{version}/hardware_pairs")
    hardware.submit(CIRCUIT, MANY[:12], MANY[12:], folder=folder, **PAIRS)
    result = hardware.collect(folder)
    assert np.linalg.eigvalsh(result.unrepaired_train)[0] < -0.01  # so the repair is held too
    for name, matrix in np.load(folder / "expected.npz").items():
        np.testing.assert_allclose(getattr(result, name), matrix, atol=1e-12, err_msg=name)


def test_a_projected_kernel_of_version_2_is_collected(stored):
    result = hardware.collect(stored("v2/hardware_projected"))
    np.testing.assert_allclose(result.test[0], [0.00307231, 0.00581473, 0.381932], atol=1e-6)
    assert result.rmse(qlab.ProjectedKernel(CIRCUIT, bandwidth=0.5, gamma=2))["corrected"] < 0.03
