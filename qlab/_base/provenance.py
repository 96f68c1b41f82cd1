"""What a result came from: the code, the libraries and the data."""

import platform
from functools import cache
from importlib.metadata import version
from pathlib import Path

import qlab
from qlab._base.storage import content_hash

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


def source_phrase(name: str, origin: str) -> str:
    """A data set's name with its origin, said once: "real data: ClaMP", and "generated data: corpus"."""
    return f"{origin} data: {name.removeprefix('generated ') if origin == 'generated' else name}"
