"""The folder of a run, its provenance, and the results of many such folders as one table."""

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


def new_folder(parent: Path) -> Path:
    """A new folder in `parent`, named by the time."""
    stamp = datetime.now().strftime("%Y-%m-%d_%H%M%S")
    for attempt in itertools.count(1):
        folder = parent / (stamp if attempt == 1 else f"{stamp}_{attempt}")
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            if not parent.is_dir():
                raise
    return folder


def run_folder(notebook: str, chosen: str | Path = "") -> Path:
    """A new folder under `runs`, or the `chosen` one, with an earlier run's outputs moved to `earlier`."""
    if not chosen:
        return new_folder(Path("runs", notebook))
    folder = Path(chosen).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    taken = [folder / name for name in (RESULTS, TABLES, FIGURES) if (folder / name).exists()]
    if (folder / PROVENANCE).exists():
        earlier = new_folder(folder / "earlier")
        # A notebook without its page is no output of `qlab run`, and may be the one that is running.
        executed = folder.glob(f"{notebook}.*") if (folder / f"{notebook}.html").exists() else ()
        for path in [*taken, *executed, folder / PROVENANCE]:
            path.rename(earlier / path.name)
    elif taken:
        raise FileExistsError(f"{taken[0]} is not from a qlab run. Choose another output folder.")
    return folder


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
    write_json(folder / PROVENANCE, KIND, VERSION, record, private=False)


def read_record(folder: Path) -> dict[str, Any]:
    return read_json(folder / PROVENANCE, KIND, VERSION)


def gather(
    folders: str | Path | Iterable[str | Path] = "runs", notebook: str = "", table: str = ""
) -> "pd.DataFrame":
    """The rows of `results.csv` of every run in or below `folders`, each with its run and its parameters.

    `notebook` keeps the runs of one notebook, by number or name, and `table` takes `tables/<table>.csv`
    instead. A parameter that is a list or a mapping becomes JSON text. One whose name the results use too is
    called "parameter <name>".
    """
    import pandas as pd

    roots = [Path(each).expanduser() for each in ([folders] if isinstance(folders, str | Path) else folders)]
    if missing := [root for root in roots if not root.is_dir()]:
        raise FileNotFoundError(f"There is no folder {missing[0]}.")
    found = {path.resolve(): path.parent for root in roots for path in sorted(root.rglob(PROVENANCE))}
    records = {folder: read_record(folder) for folder in found.values()}
    wanted = str(notebook) and str(notebook).zfill(2)
    file = Path(TABLES, f"{table}.csv") if table else RESULTS
    runs = [folder for folder, record in records.items() if record["notebook"].startswith(wanted)]
    results = {
        run: pd.read_csv(run / file, keep_default_na=False, na_values="")
        for run in runs
        if (run / file).exists()
    }
    if not results:
        raise FileNotFoundError(f"No run in {', '.join(map(str, roots))} has a {file}.")
    if unfinished := [run for run in runs if run not in results]:
        warnings.warn(
            f"Left out for having no {file}: {len(unfinished)} runs, such as {unfinished[0]}.", stacklevel=2
        )

    taken = {"run", "notebook", "started", *(name for rows in results.values() for name in rows)}
    for run, rows in results.items():
        about = {"run": str(run), "notebook": records[run]["notebook"], "started": records[run]["started"]}
        for name, value in records[run]["parameters"].items():
            cell = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
            about[f"parameter {name}" if name in taken else name] = cell
        results[run] = rows.assign(**about)
    return pd.concat(results.values(), ignore_index=True)
