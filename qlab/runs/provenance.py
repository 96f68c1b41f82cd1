"""What a result came from."""

import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import qlab
from qlab.runs.folders import PROVENANCE
from qlab.storage import content_hash, read_json, write_json

KIND, VERSION = "qlab run", 1
LIBRARIES = (
    "numpy",
    "scipy",
    "pandas",
    "numba",
    "scikit-learn",
    "qiskit",
    "qiskit-aer",
    "qiskit-ibm-runtime",
    "qiskit-machine-learning",
    "pefile",
    "pillow",
    "geopandas",
)


@cache
def versions() -> dict[str, str]:
    """Of Python, the libraries that can change a number, and qlab, with a hash of its code."""
    code = [path.read_text(encoding="utf-8") for path in sorted(Path(qlab.__file__).parent.rglob("*.py"))]
    ours = {"qlab": qlab.__version__, "qlab code": content_hash(code)[:16]}
    return ours | {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}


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


def source_phrase(name: str, origin: str) -> str:
    """A data set's name with its origin, said once: "real data: ClaMP", and "generated data: corpus"."""
    return f"{origin} data: {name.removeprefix('generated ') if origin == 'generated' else name}"
