"""Until plots.monitor imports plots.tdos.call_map."""

from typing import Any

from qlab.plots import tdos
from qlab.tdos.region import region_from_calls


def call_map(ax: Any, calls: Any, **_: Any) -> None:
    tdos.call_map(ax, calls, region_from_calls(calls))
