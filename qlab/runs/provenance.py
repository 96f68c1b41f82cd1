"""What a result came from."""

import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from qlab._base.provenance import versions
from qlab._base.storage import read_json, write_json
from qlab.runs.folders import PROVENANCE

KIND, VERSION = "qlab run", 1


def start_record(notebook: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "notebook": notebook,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "parameters": dict(parameters),
        "seeds": {name: value for name, value in parameters.items() if "seed" in name},
        "data": [],
        "headline": None,
        "versions": versions(),
        "platform": platform.platform(),
    }


def write_record(folder: Path, record: Mapping[str, Any]) -> None:
    write_json(folder / PROVENANCE, KIND, VERSION, record)


def read_record(folder: Path) -> dict[str, Any]:
    return read_json(folder / PROVENANCE, KIND, VERSION)
