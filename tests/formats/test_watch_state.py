"""A watch as format 3 wrote it, between two legs of a call. The files are never made again."""

import json
import shutil
from pathlib import Path

from typer.testing import CliRunner

import qlab
from qlab.cli import app


def test_format_3_joins_a_further_leg_to_its_stored_one(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "v3" / "watch", tmp_path / "moved")
    log, state = folder / "cdr.csv", folder / "monitor.json"
    status = CliRunner().invoke(app, ["watch", "--state", str(state), "--status"])
    assert json.loads(status.stdout)["last_call"] == "2021-03-09T01:00:00"
    assert qlab.Monitor.load(state).stream_.recent.abandoned[-1]
    with log.open("ab") as file:
        file.write(b'1,1,1615251609,"5550100199",1615251612,1615251660,"carrier"\n')
    assert CliRunner().invoke(app, ["watch", str(log), "--state", str(state), "--once"]).exit_code == 0
    monitor = qlab.Monitor.load(state)
    call = monitor.stream_.recent[-1:]
    assert (monitor.counts["calls"], call.abandoned[0], call.duration[0], call.wait[0]) == (1, 0, 60, 12)
