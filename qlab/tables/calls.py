"""Read a call centre's log, and check a frame of calls."""

import glob
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from qlab._base.advice import InputError
from qlab._base.progress import progress
from qlab._base.storage import content_hash
from qlab.tables.call_cells import CELL_READERS, NO_TIME, parse_calls
from qlab.tables.call_columns import check_columns, stays_text
from qlab.tables.cells import listing, squash
from qlab.tables.files import about_file, is_table, read_rows, stack, with_plain_columns
from qlab.tables.repeats import DUPLICATE, overlap, without
from qlab.tables.zones import check_timezone, is_one_clock, on_clock

Paths = str | Path | Sequence[str | Path]
NO_POSITION = "unusable position"
_RECORDS = r"^cdr_|\.csv[.-]\d+$"  # CUCM's files, and rotated ones such as Master.csv.1
_OFFSET = r":\d\d.*(?:Z|[-+]\d\d:?\d\d)$"


def read_calls(
    path: Paths | pd.DataFrame,
    *,
    columns: Mapping[str, str] | None = None,
    timezone: str | None = None,
    encoding: str | None = None,
    keep_unplaced: bool = True,
) -> pd.DataFrame:
    """One row a call, sorted by `time` (the centre's wall clock, naive), with `lon` and `lat` (or NaN).

    `duration` and `wait` (seconds), `operator`, `id`, `number`, `trunk` and `abandoned` follow where the log
    has them. `path` is a CSV (compressed too), xlsx or Parquet file, or a folder, pattern or list of them,
    or a DataFrame.

    `columns` says what the file leaves open. It maps any of those names, or date, position, lat_lon, lon_lat,
    incident, answer or end, to a column; "date_order" to "dmy", "mdy" or "ymd"; and "crs" to the system of
    map coordinates. Times with an offset are converted to `timezone`.

    `attrs` holds name, origin, sha256, timezone, records, features, the columns used, and dropped rows.
    """
    given = check_columns(columns)
    check_timezone(timezone)
    if isinstance(path, pd.DataFrame):
        if path.empty:
            raise ValueError("The table has no rows.")
        calls = parse_calls(with_plain_columns(path), given, timezone)
        digest = content_hash(calls["time"].to_numpy().view(np.int64), calls[["lon", "lat"]].to_numpy())
        defaults = {"name": "table", "origin": "real", "sha256": digest}
        calls.attrs |= {key: path.attrs.get(key, default) for key, default in defaults.items()}
        if (own_zone := path.attrs.get("timezone")) and zone_of(path) == own_zone:  # read before
            calls["time"] = on_clock(calls["time"], own_zone, timezone or own_zone, stated=True)
            calls.attrs["timezone"] = timezone or own_zone
    else:
        calls = _read_files(_list_files(path), given, timezone, encoding)
    if not keep_unplaced:
        calls = without(calls, {NO_POSITION: calls["lon"].isna().to_numpy()})
    if not calls["time"].is_monotonic_increasing:
        calls = calls.sort_values("time", kind="stable")
    return calls.reset_index(drop=True)


def check_calls(
    calls: pd.DataFrame,
    timezone: str | None = None,
    *,
    stated: bool = True,
    positions: bool = False,
    drop_untimed: bool = False,
) -> pd.DataFrame:
    """A user's calls with the types that `read_calls` gives, and `time` on the wall clock of `timezone`.

    Times of another zone are converted or refused. `stated` is False where `timezone` is only what earlier
    calls carried. `positions` leaves out the calls without one, and `drop_untimed` those without a time,
    which are otherwise an error. Both are counted in `attrs["dropped"]`.
    """
    if not isinstance(calls, pd.DataFrame):
        raise TypeError(f"Calls must be a DataFrame, not {type(calls).__name__}. See qlab.read_calls.")
    if not len(calls):
        calls = calls.assign(time=np.array([], "datetime64[us]"), lon=np.nan, lat=np.nan)
    needed = ["time", "lon", "lat"] if positions or "lon" in calls or "lat" in calls else ["time"]
    if missing := [name for name in needed if name not in calls]:
        raise ValueError(
            f"The calls have no column {missing[0]!r}, only {listing(calls.columns)}. "
            "qlab.read_calls gives time, lon and lat from most exports."
        )
    times = on_clock(_timestamps(calls["time"]), calls.attrs.get("timezone"), timezone, stated)
    time = times.to_numpy("datetime64[us]")
    lon, lat = _floats(calls, "lon"), _floats(calls, "lat")
    placed = (np.abs(lon) <= 180) & (np.abs(lat) <= 90) & ((lon != 0) | (lat != 0))
    typed = {"time": time, "lon": np.where(placed, lon, np.nan), "lat": np.where(placed, lat, np.nan)}
    for name in calls.columns.intersection(["duration", "wait"]):
        seconds = _floats(calls, name)
        typed[name] = np.where(seconds >= 0, seconds, np.nan)
    typed |= {name: read(calls[name]) for name, read in CELL_READERS.items() if name in calls}
    checked = calls.assign(**typed)
    checked.attrs["timezone"] = timezone or calls.attrs.get("timezone")
    if (untimed := np.isnat(time)).any() and not drop_untimed:
        raise ValueError(f"Column 'time' is missing in {untimed.sum():,} of {len(calls):,} calls.")
    if positions and len(calls) and not placed.any():
        raise ValueError(f"This needs positions, and none of the {len(calls):,} calls has one in degrees.")
    return without(checked, {NO_TIME: untimed, NO_POSITION: ~placed & positions})


def zone_of(calls: pd.DataFrame) -> str | None:
    """The zone that the times carry, or that `read_calls` put them in."""
    if not isinstance(calls, pd.DataFrame) or "time" not in calls:
        return None
    zone = getattr(_timestamps(calls["time"].dropna()[:1]).dtype, "tz", None)
    return str(zone) if zone else calls.attrs.get("timezone")


def deduplicate(calls: pd.DataFrame) -> pd.DataFrame:
    """Without the rows that equal an earlier one in every column. In a flood, these may be real calls."""
    return without(calls, {DUPLICATE: calls.duplicated().to_numpy()}).reset_index(drop=True)


def _timestamps(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "M" and not isinstance(column.dtype, pd.ArrowDtype):
        return column
    if column.dtype.kind not in "biuf" or column.isna().all():
        for several_offsets in (False, True):
            with suppress(ValueError, TypeError):
                times = pd.to_datetime(column.astype(object), format="ISO8601", utc=several_offsets)
                if not several_offsets or column.dropna().astype("str").str.contains(_OFFSET).all():
                    return times
    raise ValueError(
        "The column 'time' must hold timestamps, or text like 2024-03-01 18:30:00, "
        "all with a time zone or all without. qlab.read_calls reads other spellings."
    )


def _floats(calls: pd.DataFrame, name: str) -> np.ndarray:
    if name not in calls:
        return np.full(len(calls), np.nan)
    column = calls[name].dt.total_seconds() if calls[name].dtype.kind == "m" else calls[name]
    try:
        return column.to_numpy(float, na_value=np.nan)
    except (ValueError, TypeError) as error:
        raise ValueError(f"The column {name!r} must hold numbers: {error}") from error


def _list_files(path: Paths) -> list[Path]:
    files = []
    for each in [path] if isinstance(path, str | Path) else path:
        if each == "":  # as a path, it would be the current folder
            raise ValueError("The path of the call log is empty.")
        place = Path(each).expanduser()
        if place.is_file():
            files.append(place)
            continue
        inside = place.iterdir() if place.is_dir() else map(Path, glob.glob(str(place)))  # noqa: PTH207
        tables = sorted(
            file for file in inside if file.is_file() and (is_table(file) or re.search(_RECORDS, file.name))
        )
        if not tables:
            raise FileNotFoundError(f"There is no CSV, xlsx or Parquet file at {place}.")
        files += [file for file in tables if file.suffix.lower() not in (".txt", ".json")] or tables  # notes
    if not files:
        raise ValueError("The list of call logs is empty.")
    return list({file.resolve(): file for file in files}.values())


def _read_files(
    paths: list[Path], given: dict[str, str], timezone: str | None, encoding: str | None
) -> pd.DataFrame:
    name = paths[0].name + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
    # Files of one layout are read as one table: a short file then borrows its order of day and month.
    layouts: dict[tuple[object, ...], dict[Path, pd.DataFrame]] = {}
    for file in progress(paths, "Reading files"):
        if len(rows := read_rows(file, encoding=encoding, text=partial(stays_text, given), ragged=True)):
            layout = (*map(squash, rows.columns), *(dtype for dtype in rows.dtypes if dtype.kind == "M"))
            layouts.setdefault(layout, {})[file] = rows
    if not layouts:
        raise ValueError(f"{name} has a header but no rows.")
    parts = []
    for files in layouts.values():
        tables, names = list(files.values()), ", ".join(file.name for file in list(files)[:3])
        with about_file(names):
            parts.append(parse_calls(stack(tables), given, timezone, list(map(len, tables))))
    calls = parts[0] if len(parts) == 1 else _joined(parts, name)
    sources = [rows.attrs for files in layouts.values() for rows in files.values()]
    hashes = sorted(source["sha256"] for source in sources)
    generated = any(source["origin"] == "generated" for source in sources)
    calls.attrs |= {
        "name": name,
        "origin": "generated" if generated else "real",
        "sha256": content_hash(*hashes) if hashes[1:] else hashes[0],
    }
    return calls


def _joined(parts: list[pd.DataFrame], name: str) -> pd.DataFrame:
    """The calls of files with different layouts."""
    if not is_one_clock(*(part.attrs["timezone"] for part in parts)):
        raise InputError(f"The files {name} may be on different clocks.", {"timezone": "America/New_York"})
    calls = pd.concat(parts, ignore_index=True)
    if "abandoned" in calls:
        calls["abandoned"] = calls["abandoned"].eq(True)
    calls.attrs = parts[0].attrs | {
        "records": sum(part.attrs["records"] for part in parts),
        "dropped": sum((Counter(part.attrs["dropped"]) for part in parts), Counter()),
    }
    return without(calls, {DUPLICATE: overlap(calls, list(map(len, parts)))})
