"""What nested progress bars leave in a real kernel, with and without someone at the notebook."""

import subprocess
import sys

import pytest
from jupyter_client.manager import run_kernel

NESTED_BARS = """
from qlab._base.progress import progress
outer, inner = progress(None, "Outer", 2), progress(None, "Inner", 2)
for bar in (inner, outer):
    bar.delay = 0
    bar.disable or bar.refresh()
    bar.close()
"""


@pytest.fixture(scope="module")
def kernel():
    with run_kernel() as client:
        yield client


def outputs(kernel, live):
    messages = []
    reply = kernel.execute_interactive(NESTED_BARS, allow_stdin=live, output_hook=messages.append, timeout=60)
    assert reply["content"]["status"] == "ok"
    return [each["content"] for each in messages if each["content"].keys() & {"text", "data"}]


def test_a_live_notebook_shows_each_bar_and_then_clears_it(kernel):
    shown = outputs(kernel, live=True)
    lines = [(each["transient"]["display_id"], each["data"]["text/plain"]) for each in shown]
    assert [text[:5] for _, text in lines if text] == ["Inner", "Outer"]
    assert list(dict(lines).values()) == ["", ""]


def test_a_headless_run_keeps_bars_out_of_its_output(kernel):
    assert outputs(kernel, live=False) == []


def test_a_process_that_only_starts_kernels_is_not_live():
    code = "import ipykernel; from qlab._base.progress import is_live; assert not is_live()"
    subprocess.run([sys.executable, "-c", code], check=True)
