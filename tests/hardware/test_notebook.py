from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import pytest
from hardware.standin import TOKEN

from qlab.pe import write_corpus
from qlab.runs.course import single_job

ROOT = Path(__file__).parents[2]
PROFILES = sorted(ROOT.glob("params/04_ibm_hardware/*.yaml"))


@pytest.mark.parametrize("profile", PROFILES, ids=lambda path: path.stem)
def test_no_shipped_profile_can_spend_quota(profile):
    job = single_job(str(profile), {})
    settings = {name: declared.default for name, declared in job.notebook.parameters.items()} | job.parameters
    assert settings["backend"].startswith("fake_") and settings["budget_seconds"] is None


def run_cells(**parameters):
    """In this process, which is quick and where only loopback can be reached."""
    names = {}
    for cell in nbformat.read(ROOT / "notebooks" / "04_ibm_hardware.ipynb", 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
            if "parameters" in cell.metadata.get("tags", ()):
                names |= parameters
    plt.close("all")
    assert not any(TOKEN in str(names.get(shown)) for shown in ("plan", "sent", "result"))
    return names["report"].folder


def test_submit_and_collect_phases_share_a_ledger_from_any_folder(ibm, tmp_path, monkeypatch):
    monkeypatch.setenv("QLAB_LEDGERS", str(tmp_path / "ledgers"))
    # The notebook's own test draws the figures.
    monkeypatch.setattr(plt.Figure, "savefig", lambda _, path, **options: path.write_bytes(b"no figure"))
    files = str(write_corpus(tmp_path / "files", 18))

    def phase(name, **more):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        with plt.rc_context():
            folder = run_cells(
                dataset=files, backend="ibm_manila", studies=False, phase=name, qubits=2, **more
            )
        return pd.read_csv(folder / "results.csv")

    assert "rmse" not in phase("submit", budget_seconds=80)
    ibm.finish()
    results = phase("collect").set_index("matrices")
    assert len(ibm.jobs) == 1 and results.loc["corrected", "backend"] == "device ibm_manila"
    assert 0 < results.loc["corrected", "rmse"] < 0.02
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
