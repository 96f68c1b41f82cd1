"""The folder of one run."""

import itertools
from datetime import datetime
from pathlib import Path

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
        for path in [*taken, *folder.glob(f"{notebook}.*"), folder / PROVENANCE]:
            path.rename(earlier / path.name)
    elif taken:
        raise FileExistsError(f"{taken[0]} is not from a qlab run. Choose another output folder.")
    return folder
