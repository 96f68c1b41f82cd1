import re
import shlex
from contextvars import copy_context

import pandas as pd
import pytest
from typer.testing import CliRunner

from qlab import read_calls
from qlab._base.advice import INTERFACE, spell
from qlab.cli import app
from qlab.runs.parameters import Parameter, checked

WHEN, HERE = ["2022-01-13 10:00", "2022-01-14 11:30"], {"lat": [28.12, 28.13], "lon": [-15.43, -15.44]}
UNCLEAR = [
    {"time": ["01/02/2022 10:00", "02/02/2022 11:30"], **HERE},
    {"time": [f"{moment}Z" for moment in WHEN], **HERE},
    {"time": WHEN, "Posición, GPS": ["(28.12, -15.43)"] * 2},
    {"one of them": WHEN, "another": WHEN[::-1], **HERE},
]


@pytest.mark.parametrize("cells", UNCLEAR)
def test_the_option_that_a_command_suggests_works(cells, tmp_path):
    pd.DataFrame(cells).to_csv(tmp_path / "calls.csv", index=False)
    words = ["alerts", str(tmp_path / "calls.csv")]
    advice = re.search(r'--\w+ ("[^"]+"|[\w/=]+)', CliRunner().invoke(app, words).stderr)[0]
    assert "Read 2 calls" in CliRunner().invoke(app, [*words, *shlex.split(advice)]).stderr


@pytest.mark.parametrize("cells", UNCLEAR)
def test_the_parameter_that_a_failed_run_suggests_works(cells):
    with pytest.raises(ValueError, match="=") as error:
        read_calls(pd.DataFrame(cells))
    context = copy_context()
    context.run(INTERFACE.set, "parameters")
    _, name, value = shlex.split(context.run(spell, **error.value.advice[0]))
    declared = {"columns": Parameter("dict[str, str]", {}, ""), "timezone": Parameter("str", "", "")}
    assert len(read_calls(pd.DataFrame(cells), **checked({name: value}, declared, "08"))) == 2
