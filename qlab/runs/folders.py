"""The folder of a run, its provenance, and the results of many such folders as one table."""

from __future__ import annotations

import itertools
import json
import platform
import warnings
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qlab._base.provenance import versions
from qlab._base.storage import read_json, write_json

if TYPE_CHECKING:
    import pandas as pd

KIND, VERSION = "qlab run", 1
PROVENANCE, RESULTS, TABLES, FIGURES = "provenance.json", "results.csv", "tables", "figures"


def new_folder(parent: Path, suffix: str = "") -> Path:
    """Make a new folder, named by the time.

    Parameters
    ----------
    parent : Path
        The folder to make it in, which need not exist yet.
    suffix : str
        What follows the time in its name.

    Returns
    -------
    Path
        A folder that did not exist before, even if other runs start in the same second.
    """
    stamp = datetime.now().strftime("%Y-%m-%d_%H%M%S")
    parent.mkdir(parents=True, exist_ok=True)
    folder = parent / f"{stamp}{suffix}"
    for attempt in itertools.count(2):
        try:
            folder.mkdir()
            break
        except FileExistsError:
            folder = parent / f"{stamp}{suffix}_{attempt}"
    return folder


def run_folder(notebook: str, chosen: str | Path = "") -> Path:
    """A new folder under `runs`, or the `chosen` one, with an earlier run's outputs moved to `earlier`."""
    if not chosen:
        return new_folder(Path("runs", notebook))
    folder = Path(chosen).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    outputs = {RESULTS, TABLES, FIGURES, PROVENANCE}
    if (folder / PROVENANCE).exists():
        outputs.update(Path(file).parts[0] for file in read_record(folder).get("files", ()))
        # A notebook without its page is no output of `qlab run`, and may be the one that is running.
        if (folder / f"{notebook}.html").exists():
            outputs.update([f"{notebook}.html", f"{notebook}.ipynb"])
    taken = [path for path in sorted(folder.iterdir()) if path.name in outputs]
    if not taken:
        return folder
    if folder / PROVENANCE not in taken:
        raise FileExistsError(f"{taken[0]} is not from a qlab run. Choose another output folder.")
    earlier = new_folder(folder / "earlier")
    for path in taken:
        path.rename(earlier / path.name)
    return folder


def start_record(notebook: str, parameters: Mapping[str, Any], by_hand: bool = False) -> dict[str, Any]:
    settings = {name: value for name, value in parameters.items() if name != "output_dir"}
    return {
        "notebook": notebook,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "by_hand": by_hand,
        "parameters": settings,
        "seeds": {name: value for name, value in settings.items() if "seed" in name},
        "data": [],
        "files": [],
        "headline": None,
        "versions": versions(),
        "platform": platform.platform(),
    }


def write_record(folder: Path, record: Mapping[str, Any]) -> None:
    write_json(folder / PROVENANCE, KIND, VERSION, record, private=False)


def read_record(folder: Path) -> dict[str, Any]:
    return read_json(folder / PROVENANCE, KIND, VERSION)


def gather(
    folders: str | Path | Iterable[str | Path] = "runs", notebook: str = "", table: str = ""
) -> pd.DataFrame:
    """Read the results of many runs as one table.

    Parameters
    ----------
    folders : path, or list of paths
        Every run in or below these is read.
    notebook : str
        Keep only the runs of this notebook, by number or name.
    table : str
        Read `tables/<table>.csv` of each run, in place of its `results.csv`.

    Returns
    -------
    DataFrame
        Each row also has its run's folder (`run`), `notebook`, `started`, `by_hand` and parameters. A run by
        hand has no parameters. A list or a mapping becomes JSON text, and a parameter whose name the results
        use too is called `parameter <name>`. Runs without the file are left out, with a warning.
    """
    import pandas as pd

    roots = [folders] if isinstance(folders, str | Path) else list(folders)
    records = _find_runs(roots, notebook)
    file = Path(TABLES, f"{table}.csv") if table else RESULTS
    finished = [run for run in records if (run / file).exists()]
    if not finished:
        raise FileNotFoundError(f"No run in {', '.join(map(str, roots))} has a {file}.")
    if unfinished := [run for run in records if run not in finished]:
        warnings.warn(
            f"Left out for having no {file}: {len(unfinished)} runs, such as {unfinished[0]}.", stacklevel=2
        )

    results = {run: pd.read_csv(run / file, keep_default_na=False, na_values="") for run in finished}
    columns = set().union(*results.values())
    labelled = [rows.assign(**_about(run, records[run], columns)) for run, rows in results.items()]
    return pd.concat(labelled, ignore_index=True)


def _find_runs(roots: Iterable[str | Path], notebook: str) -> dict[Path, dict[str, Any]]:
    """The provenance of each run by its folder, once even if the roots overlap."""
    found: dict[Path, Path] = {}
    for root in roots:
        folder = Path(root).expanduser()
        if not folder.is_dir():
            raise FileNotFoundError(f"There is no folder {folder}.")
        found |= {path.resolve(): path.parent for path in sorted(folder.rglob(PROVENANCE))}
    records = {folder: read_record(folder) for folder in found.values()}
    wanted = str(notebook).zfill(2) if notebook != "" else ""
    return {folder: record for folder, record in records.items() if record["notebook"].startswith(wanted)}


def _about(run: Path, record: Mapping[str, Any], columns: set[str]) -> dict[str, Any]:
    """The cells that say which run a row is from, under names that `columns` does not have."""
    about = {
        "run": str(run),
        "notebook": record["notebook"],
        "started": record["started"],
        "by_hand": record.get("by_hand", False),
    }
    for name, value in record["parameters"].items():
        column = f"parameter {name}" if name in columns or name in about else name
        about[column] = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
    return about
