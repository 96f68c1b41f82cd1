"""Named data sets: from the folder `QLAB_DATA` if they are there, else downloaded and checked."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qlab._base.checks import suggestion
from qlab._base.progress import progress
from qlab._base.storage import cache_folder, content_hash
from qlab.tables.calls import Paths, deduplicate, read_calls
from qlab.tables.cells import listing
from qlab.tables.files import read_rows
from qlab.tables.labelled import LabelledTable, read_table

__all__ = ["credit", "fetch", "generate_table", "load_calls", "load_table"]

TIMEOUT_SECONDS = 30
_GENERATED = {"table": ["generated", "clusters"], "calls": ["generated"]}
_CLASS_OPTIONS = ("positive", "negative", "unlabelled", "like")


@dataclass(frozen=True)
class Dataset:
    """A public data set: its file, whom to credit, and where it is published."""

    title: str
    kind: str  # "table" or "calls"
    file: str
    credit: str
    url: str = ""  # empty where the publisher has no fixed file to check
    sha256: str = ""


DATASETS = {
    "clamp": Dataset(
        "ClaMP",
        "table",
        "ClaMP_Raw-5184.csv",
        "PE headers collected and labelled by Ajit Kumar, doi:10.17632/xvyv59vwvz.1, CC BY 4.0",
        "https://raw.githubusercontent.com/urwithajit9/ClaMP/e6354465401a68c3398c0425d78fb1e4f1896c0c/"
        "dataset/ClaMP_Raw-5184.csv",
        "3f63b88f9d9563394ece5c28bf90fffede46f241dac0d30e0228bb78febaff37",
    ),
    "montgomery": Dataset(
        "Montgomery County 911",
        "calls",
        "montgomery_911.zip",
        "911 calls from montcoalert.org, by way of Kaggle (mchirico/montcoalert), ODbL",
        "https://raw.githubusercontent.com/GayathriMNV/911_Calls_EDA/"
        "87606efd246f0af3eaf1784d106d0886d5a162f1/911.zip",
        "a6c0b8b1e4e898ce42af9ff74e83dfd00c3a172c0ccd7d72e42f15a723308bba",
    ),
    "seattle": Dataset(
        "Seattle fire dispatches",
        "calls",
        "seattle_fire_2022-01.csv",
        "Fire dispatches published by the City of Seattle, public domain",
    ),
    "san_francisco": Dataset(
        "San Francisco fire calls",
        "calls",
        "sf_fire_2020-04.csv.gz",
        "Fire department calls published by the City of San Francisco, PDDL",
    ),
}


def fetch(name: str) -> Path:
    """Find or download the file of a named data set.

    A file in the folder `QLAB_DATA` is used as it is. Otherwise it is downloaded once to the user's cache (or
    `QLAB_CACHE`), and must match its SHA-256 hash.

    Parameters
    ----------
    name : {"clamp", "montgomery", "seattle", "san_francisco"}
        The data set. The last two have no fixed address, and load only from `QLAB_DATA`.

    Returns
    -------
    Path
    """
    if name not in DATASETS:
        raise ValueError(f"There is no data set {name!r}, only {listing(DATASETS)}.")
    dataset, folder = DATASETS[name], os.environ.get("QLAB_DATA")
    if folder and (local := Path(folder).expanduser() / dataset.file).is_file():
        return local
    by_hand = f"put {dataset.file} in a folder and set QLAB_DATA to that folder"
    if not dataset.url:
        raise FileNotFoundError(
            f"qlab has no fixed address for {dataset.title}. Pass the path of an export from the city's "
            f"open data site, or {by_hand}."
        )
    import pooch

    pooch.get_logger().setLevel("WARNING")  # its notices would put local paths into notebooks
    try:
        with progress(None, f"Downloading {dataset.title}", total=1) as bar:
            downloader = pooch.HTTPDownloader(progressbar=bar, timeout=TIMEOUT_SECONDS)
            cache = cache_folder("datasets")
            return Path(
                pooch.retrieve(dataset.url, dataset.sha256, dataset.file, cache, downloader=downloader)
            )
    except OSError as error:
        raise OSError(
            f"{dataset.title} could not be downloaded from {dataset.url} ({type(error).__name__}). "
            f"To work offline, {by_hand}, or use generated data."
        ) from error
    except ValueError as error:
        raise ValueError(
            f"The download of {dataset.title} does not match its SHA-256 hash and was deleted. "
            f"Try again, or {by_hand}."
        ) from error


def _name(source: object, kind: str) -> str | None:
    """The data set or generated data that `source` names, or None for a path."""
    if not isinstance(source, str):
        return None
    names = [name for name, dataset in DATASETS.items() if dataset.kind == kind]
    if source.lower() in names or source in _GENERATED[kind]:
        return source.lower()
    if not source or (source.isidentifier() and not Path(source).exists()):
        known, here = names + _GENERATED[kind], [path.name for path in Path().iterdir()]
        hint = suggestion(source, here + known, f"Give a path, or one of {listing(known)}.")
        what = "labelled table" if kind == "table" else "call log"
        raise FileNotFoundError(f"There is no file or {what} called {source!r}. {hint}")
    return None


def credit(source: object) -> str:
    """Say who published a named data set, and under which licence.

    Parameters
    ----------
    source : object
        The data set's name. Anything else, such as a path, gives "".
    """
    dataset = DATASETS.get(str(source).lower())
    return dataset.credit if dataset else ""


def generate_table(rows: int = 2000, seed: int = 0) -> LabelledTable:
    """Generate two balanced classes of three clusters each in 5 dimensions, seen through 16 noisy columns.

    It resembles no real data, and exists so that everything runs offline.

    Parameters
    ----------
    rows : int, default 2000
        How many rows to generate.
    seed : int, default 0
        Seeds the clusters and the rows.

    Returns
    -------
    LabelledTable
    """
    random = np.random.default_rng(seed)
    y = random.permutation(np.arange(rows) % 2)
    centres = random.normal(scale=1.2, size=(2, 3, 5))
    hidden = centres[y, random.integers(3, size=rows)] + random.normal(size=(rows, 5))
    values = hidden @ random.normal(size=(5, 16)) + random.normal(size=(rows, 16))
    X = pd.DataFrame(values, columns=[f"x{i}" for i in range(16)])
    return LabelledTable(X, y, "generated clusters", "generated", content_hash(values, y))


def relabelled(table: LabelledTable, options: Mapping[str, Any]) -> LabelledTable:
    """Apply `read_table`'s class options, such as `positive`, to a table. Any other option is an error."""
    given = {name: value for name, value in options.items() if value not in (None, "", (), [])}
    if others := [name for name in given if name not in _CLASS_OPTIONS]:
        raise ValueError(f"{others[0]} is for reading a file of columns, and {table.name} is not one.")
    return table.relabel(**given) if given else table


def load_table(
    source: str | Path, label: str | None = None, rows: int = 2000, seed: int = 0, **options: Any
) -> LabelledTable:
    """Load a named, generated or stored table with its labels.

    Parameters
    ----------
    source : str or Path
        "clamp", which loses its duplicate rows as in the malware paper; "generated", the header fields of
        inert PE files; "clusters", from `generate_table`; or a file that `qlab.read_table` takes.
    label : str, optional
        The label column, where it is not evident.
    rows : int, default 2000
        How many rows to generate. A stored table is read whole.
    seed : int, default 0
        Seeds generated data.
    **options
        Keywords of `qlab.read_table`. Generated data takes `positive`, `negative`, `unlabelled` and `like`.

    Returns
    -------
    LabelledTable

    Examples
    --------
    >>> load_table("clusters", rows=100).X.shape
    (100, 16)
    """
    if not (name := _name(source, "table")):
        return read_table(source, label, **options)
    if name == "clusters":
        return relabelled(generate_table(rows, seed), options)
    if name == "generated":
        from qlab.pe import load_corpus

        return relabelled(load_corpus(name, rows, seed).table("headers"), options)
    about_classes = {key: options.pop(key) for key in _CLASS_OPTIONS if key in options}
    table = replace(read_table(fetch(name), label, **options), name=DATASETS[name].title)
    if table.label == "class":
        words = {"0": "benign", "1": "malware"}
        table = replace(table, y=table.y.astype("str").map(words), positive="malware")
        about_classes = {key: words.get(str(value), value) for key, value in about_classes.items()}
    return relabelled(table.deduplicate(), about_classes)  # as the malware paper does before it splits


def load_calls(
    source: Paths,
    columns: Mapping[str, str] | None = None,
    timezone: str | None = None,
    *,
    years: Iterable[int] | None = None,
    calls_per_year: int = 20_000,
    days: int | None = None,
    calls_per_day: float = 1500,
    seed: int = 0,
    **options: Any,
) -> pd.DataFrame:
    """Load a named, generated or stored call log.

    Parameters
    ----------
    source : str, Path or list of them
        "montgomery", "seattle" or "san_francisco", which lose their duplicate rows; "generated"; or whatever
        `qlab.read_calls` takes. Montgomery's `timeStamp` is the five-minute poll of a feed, which makes false
        bursts, so the named log takes each call's own time from `desc`.
    columns : mapping, optional
        The column for each role, such as `{"time": "Received"}`, where it is not evident.
    timezone : str, optional
        The zone of the call centre's clock, such as "America/New_York".
    years : iterable of int, optional
        The years that generated calls fill, by default 2011 to 2021.
    calls_per_year : int, default 20,000
        How many calls to generate in each of them.
    days : int, optional
        Generate so many days of calls instead of whole years.
    calls_per_day : float, default 1500
        How many calls to generate on an average one of them.
    seed : int, default 0
        Seeds generated calls.
    **options
        Other keywords of `qlab.read_calls`, such as `encoding`.

    Returns
    -------
    pandas.DataFrame
        One row for each call, as `qlab.read_calls` gives.
    """
    if not (name := _name(source, "calls")):
        return read_calls(source, columns=columns, timezone=timezone, **options)
    if name == "generated":
        from qlab.tdos import history

        if days is not None:
            return history.generate_calls("2019-01-07", days, calls_per_day, seed=seed)
        return history.generate_history(history.YEARS if years is None else years, calls_per_year, seed=seed)
    rows = read_rows(fetch(name), encoding=options.pop("encoding", None))
    if name == "montgomery":
        # timeStamp is when the feed was polled, which makes false bursts. The call's own time is in desc.
        rows["time in desc"] = rows["desc"].str.extract(r"(\d{4}-\d\d-\d\d @ \d\d:\d\d:\d\d)")[0]
        del rows["timeStamp"]
    rows.attrs["name"] = DATASETS[name].title
    return read_calls(deduplicate(rows), columns=columns, timezone=timezone, **options)
