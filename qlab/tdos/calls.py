"""Read a call centre's log."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from qlab.tables.files import file_hash, read_rows

Paths = str | Path | Sequence[str | Path]
_NAMES = {
    "time": ["time", "date", "datetime", "timestamp", "received dttm"],
    "lon": ["lon", "lng", "longitude"],
    "lat": ["lat", "latitude"],
    "position": ["position", "location"],
    "id": ["call number"],
    "duration": ["duration"],
    "wait": ["wait"],
    "operator": ["operator"],
}


def clean_calls(
    rows: pd.DataFrame, *, columns: Mapping[str, str] | None = None, timezone: str | None = None
) -> pd.DataFrame:
    """`read_calls` for a table that is already in memory."""
    lower = {str(name).lower(): name for name in rows}
    found = {role: lower[name] for role, names in _NAMES.items() for name in names if name in lower}
    found.update(columns or {})
    calls = pd.DataFrame({role: rows[name] for role, name in found.items()})
    if "lon" not in calls:
        calls[["lat", "lon"]] = calls["position"].str.extract(r"(-?\d+\.\d+), ?(-?\d+\.\d+)").astype(float)
    calls["time"] = pd.to_datetime(calls["time"]).astype("datetime64[us]")
    unique = calls.drop_duplicates("id" if "id" in calls else None)
    usable = unique.dropna(subset=["time", "lon", "lat"]).sort_values("time", ignore_index=True)
    usable = usable.drop(columns=["id", "position"], errors="ignore")
    dropped = {"duplicate": len(calls) - len(unique), "missing position": len(unique) - len(usable)}
    usable.attrs = {"name": "table", "origin": "real", "sha256": "", "dropped": dropped}
    return usable


def read_calls(
    path: Paths, *, columns: Mapping[str, str] | None = None, timezone: str | None = None
) -> pd.DataFrame:
    paths = [Path(path)] if isinstance(path, str | Path) else [Path(each) for each in path]
    calls = clean_calls(pd.concat(map(read_rows, paths), ignore_index=True), columns=columns)
    calls.attrs.update(name=paths[0].name, sha256=file_hash(paths[0]))
    return calls
