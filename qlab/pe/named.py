"""A corpus from a notebook's `dataset` parameter: a name or a path."""

import zipfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qlab._base.checks import require_count
from qlab.pe.corpus import Corpus, first_bytes, read_pe
from qlab.pe.generated import Generated
from qlab.pe.headers import archive_kind
from qlab.pe.labels import LIST_NAME

GENERATED_FILES = 2000
_WITH_LAUNCHERS = ("distlib", "pip", "setuptools", "debugpy")


def load_corpus(
    source: str | Path, sample: int | None = None, seed: int = 0, *, flaws: bool = False, **options: Any
) -> Corpus:
    """`source` is "generated", "launchers" or a path; `options` are those of `read_pe`.

    The generated corpus is made in memory, with `sample` files. `flaws` adds copies and broken files to it.
    """
    if source == "generated":
        files = GENERATED_FILES if sample is None else sample
        require_count("sample", files, 2, 10**6)
        return read_pe(Generated(files - files % 2, seed, flaws), **options)
    if source == "launchers":
        launchers = read_pe(installed_launchers(), sample=sample, seed=seed, **options)
        return replace(launchers, name="installed launchers")
    return read_pe(source, sample=sample, seed=seed, **options)


def installed_launchers() -> list[Path]:
    """Real benign files that need no download: the Windows programs that Python's packaging tools ship."""
    specs = filter(None, map(find_spec, _WITH_LAUNCHERS))
    folders = [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]
    return sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in (".exe", ".dll"))


def is_corpus(path: str | Path) -> bool:
    """Whether `path` is for `load_corpus` (a name, a folder, an archive or an executable), not a table."""
    if path in ("generated", "launchers"):
        return True
    path = Path(path).expanduser()
    if path.name.lower() == LIST_NAME:
        return (path.parent / "samples").is_dir()
    start = first_bytes(path)
    if archive_kind(start) == "zip":
        return not _is_zipped_table(path)
    return path.is_dir() or archive_kind(start) is not None or (start[:2] == b"MZ" and path.suffix != ".csv")


def _is_zipped_table(path: Path) -> bool:
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xlsb", ".ods"):
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    except zipfile.BadZipFile:
        return False  # read_pe says what is wrong with it
    return all(name.lower().endswith((".csv", ".tsv", ".txt", "/")) for name in names)
