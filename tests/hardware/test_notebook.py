from pathlib import Path

import pandas as pd
import pytest
from hardware.standin import TOKEN

from qlab.pe import write_corpus
from qlab.runs.course import single_job
from qlab.runs.runner import run_one

PROFILES = sorted(Path(__file__).parents[2].glob("params/04_ibm_hardware/*.yaml"))


@pytest.mark.parametrize("profile", PROFILES, ids=lambda path: path.stem)
def test_no_shipped_profile_can_spend_quota(profile):
    job = single_job(str(profile), {})
    settings = {name: declared.default for name, declared in job.notebook.parameters.items()} | job.parameters
    assert settings["backend"].startswith("fake_") and settings["budget_seconds"] is None


def test_submit_and_collect_phases_share_a_ledger_from_any_folder(ibm, tmp_path, monkeypatch):
    monkeypatch.setenv("QLAB_LEDGERS", str(tmp_path / "ledgers"))
    settings = {
        "dataset": str(write_corpus(tmp_path / "files", 18)),
        "backend": "ibm_manila",
        "studies": "false",
    }

    def phase(name, **more):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        outcomes = []
        run_one(single_job("04", settings | {"phase": name, "qubits": "2"} | more), "", outcomes.append)
        (outcome,) = outcomes
        assert outcome.failure is None
        return outcome

    assert "not collected yet" in phase("submit", budget_seconds="70").record["headline"]
    ibm.finish()
    results = pd.read_csv(phase("collect").folder / "results.csv").set_index("matrices")
    assert len(ibm.jobs) == 1 and results.loc["corrected", "backend"] == "device ibm_manila"
    assert 0 < results.loc["corrected", "rmse"] < 0.02
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
