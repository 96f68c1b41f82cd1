"""Read a call centre's log, and check a frame of calls."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from qlab._base.advice import InputError
from qlab._base.storage import content_hash
from qlab.tables import cells, times
from qlab.tables.call_files import Paths, by_layout, list_logs, read_logs, stack_files
from qlab.tables.exports import Filter
from qlab.tables.files import about_file, stack, with_plain_columns
from qlab.tables.legs import NO_TIME, READERS, Reading, parse_legs, read_names
from qlab.tables.repeats import DUPLICATE, drop_rows, join_legs, overlap

NO_POSITION = "unusable position"


def read_calls(
    path: Paths | pd.DataFrame,
    *,
    columns: Mapping[str, str] | None = None,
    timezone: str | None = None,
    encoding: str | None = None,
    where: Filter | None = None,
    without: Filter | None = None,
    keep_unplaced: bool = True,
) -> pd.DataFrame:
    """Read a dispatch log or a phone system's records as one row for each call.

    Parameters
    ----------
    path : str, Path, list or DataFrame
        A CSV (compressed too), xlsx or Parquet file; a folder, pattern or list of them; or a table.
    columns : dict, optional
        What the file leaves open. It maps a role to a column, or to "" to do without that role. The roles
        are the result's columns, and ``date``, ``position``, ``lat_lon``, ``lon_lat``, ``incident``,
        ``answer`` and ``end``. Four keys are settings: ``date_order`` is "dmy", "mdy" or "ymd";
        ``date_format`` has the codes of `strptime`; ``clock`` is "utc" or "local", for times that do not
        show which they are; and ``crs`` is the system of map coordinates.
    timezone : str, optional
        The centre's zone, such as "Europe/Madrid". Times in UTC or with an offset are converted to it.
    encoding : str, optional
        Needed for text other than UTF-8, UTF-16 and Windows-1252.
    where : dict, optional
        Keep only the rows that have one of these values in each of these columns, as in
        ``{"direction": "incoming"}``. Letter case does not count, and ``*`` stands for any text. Several
        values are a list, or are separated by ``|``.
    without : dict, optional
        Leave out the rows that have any of these values, as in ``{"type": ["drill", "patrol*"]}``.
    keep_unplaced : bool, default True
        Whether calls without a usable position stay.

    Returns
    -------
    DataFrame
        Sorted by ``time``, which is on the centre's wall clock, with ``lon`` and ``lat`` (or NaN).
        ``duration`` and ``wait`` in seconds, ``operator``, ``id``, ``number``, ``trunk`` and ``abandoned``
        follow where the log has them. `attrs` holds the name, origin, sha256, timezone, date_order, the
        numbers of records and features, the columns used, and the dropped rows by reason.

    Raises
    ------
    InputError
        Where the file can be read in several ways. The message names the option that settles it.

    Examples
    --------
    >>> log = pd.DataFrame({"Received": ["13/03/2021 08:15", "13/03/2021 08:20"], "Type": ["fire", "Drill"]})
    >>> calls = read_calls(log, without={"type": "drill"})
    >>> calls["time"].tolist(), calls.attrs["dropped"]
    ([Timestamp('2021-03-13 08:15:00')], {'filtered out': 1})
    """
    reading = Reading(columns or {}, timezone, encoding, where or {}, without or {})
    if isinstance(path, pd.DataFrame):
        calls = _read_table(path, reading)
    else:
        calls = _read_files(list_logs(path), reading)
    if calls.empty:
        raise ValueError(f"No row of {calls.attrs['name']} is left as a call. Dropped: {_dropped(calls)}.")
    if not keep_unplaced:
        calls = drop_rows(calls, {NO_POSITION: calls["lon"].isna().to_numpy()})
    if not calls["time"].is_monotonic_increasing:
        calls = calls.sort_values("time", kind="stable")
    return calls.reset_index(drop=True)


def _read_table(table: pd.DataFrame, reading: Reading) -> pd.DataFrame:
    if table.empty:
        raise ValueError("The table has no rows.")
    calls = _parse_calls(with_plain_columns(table), np.zeros(len(table), np.int8), reading)
    digest = content_hash(calls["time"].to_numpy().view(np.int64), calls[["lon", "lat"]].to_numpy())
    defaults = {"name": "table", "origin": "real", "sha256": digest}
    calls.attrs |= {key: table.attrs.get(key, default) for key, default in defaults.items()}
    if (own_zone := table.attrs.get("timezone")) and zone_of(table) == own_zone:  # it has been read before
        calls.attrs["timezone"] = zone = reading.timezone or own_zone
        calls["time"] = times.convert_clock(calls["time"], own_zone, zone, stated=True)
    return calls


def _read_files(paths: list[Path], reading: Reading) -> pd.DataFrame:
    name = paths[0].name + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
    tables = read_logs(paths, reading)
    parts = []
    for files in by_layout(tables):
        with about_file(", ".join(file.attrs["name"] for file in files[:3])):
            parts.append(_parse_calls(*stack_files(files), reading))
    if not parts:
        raise ValueError(f"{name} is empty, or has a header but no rows.")
    if not times.share_a_clock(*(part.attrs["timezone"] for part in parts)):
        raise InputError(
            f"The files {name} may be on different clocks. {times.ZONE_HINT}", times.NAME_THE_ZONE
        )
    calls = stack(parts)
    if "abandoned" in calls:  # which some files may lack
        calls["abandoned"] = calls["abandoned"].eq(True)
    hashes = sorted(table.attrs["sha256"] for table in tables if len(table))
    calls.attrs |= {
        "name": name,
        "sha256": content_hash(*hashes) if hashes[1:] else hashes[0],
        "records": sum(part.attrs["records"] for part in parts),
    }
    layouts = np.repeat(np.arange(len(parts), dtype=np.int32), [len(part) for part in parts])
    return drop_rows(calls, {DUPLICATE: overlap(calls, layouts)})


def _parse_calls(rows: pd.DataFrame, files: np.ndarray, reading: Reading) -> pd.DataFrame:
    table, unused, id_kind, _ = parse_legs(rows, reading)
    legs = drop_rows(table, unused)
    return join_legs(legs, rows, files[legs.index], id_kind)


def describe_calls(calls: pd.DataFrame, name: str, unit: str = "calls") -> str:
    """Say what was read from the log `name`: its calls, dates and columns, and what was left out."""
    about, time = calls.attrs, calls["time"]
    sentences = [
        f"Read {len(calls):,} {unit} from {name}, {time.min():%Y-%m-%d %H:%M} to {time.max():%Y-%m-%d %H:%M}."
    ]
    if about.get("origin") == "generated":
        sentences.append("The calls are generated.")
    if roles := about.get("columns"):
        sentences.append(f"Columns: {', '.join(f'{role}={column!r}' for role, column in roles.items())}.")
    if about.get("date_order") in times.ORDERS:
        sentences.append(f"Dates are {times.ORDERS[about['date_order']]}.")
    if about.get("timezone"):
        sentences.append(f"Times are in {about['timezone']}.")
    sentences.append(f"Rows dropped: {_dropped(calls)}.")
    if 0 < (unplaced := calls["lon"].isna().sum()) < len(calls):
        sentences.append(
            f"Calls without a usable position, which count for all but the local signals: {unplaced:,}."
        )
    return " ".join(sentences)


def _dropped(calls: pd.DataFrame) -> str:
    counts = calls.attrs.get("dropped", {})
    return ", ".join(f"{count:,} ({reason})" for reason, count in counts.items() if count) or "none"


def check_calls(
    calls: pd.DataFrame,
    timezone: str | None = None,
    *,
    stated: bool = True,
    positions: bool = False,
    drop_untimed: bool = False,
) -> pd.DataFrame:
    """Give your own frame of calls the types that `read_calls` gives, on the centre's clock.

    Parameters
    ----------
    calls : DataFrame
        With a column ``time``, and any other columns of `read_calls`.
    timezone : str, optional
        The centre's zone. Times of another zone are converted to it, or refused.
    stated : bool, default True
        False where `timezone` came from earlier calls, and not from the user.
    positions : bool, default False
        Whether to leave out the calls without a position.
    drop_untimed : bool, default False
        Whether to leave out the calls without a time, which are otherwise an error.

    Returns
    -------
    DataFrame
        The calls in their order. What was left out is counted in ``attrs["dropped"]``.

    Examples
    --------
    >>> check_calls(pd.DataFrame({"time": ["2024-07-01 12:00Z"]}), "Europe/Madrid")["time"].tolist()
    [Timestamp('2024-07-01 14:00:00')]
    """
    if not isinstance(calls, pd.DataFrame):
        raise TypeError(f"Calls must be a DataFrame, not {type(calls).__name__}. See qlab.read_calls.")
    if not len(calls):
        calls = calls.assign(time=np.array([], "datetime64[us]"), lon=np.nan, lat=np.nan)
    _require_columns(calls, positions)
    time = times.convert_clock(_timestamps(calls["time"]), calls.attrs.get("timezone"), timezone, stated)
    typed = {"time": time.to_numpy("M8[us]"), **_typed_columns(calls)}
    checked = calls.assign(**typed)
    checked.attrs["timezone"] = timezone or calls.attrs.get("timezone")
    untimed, unplaced = np.isnat(typed["time"]), np.isnan(typed["lon"])
    if untimed.any() and not drop_untimed:
        raise ValueError(f"Column 'time' is missing in {untimed.sum():,} of {len(calls):,} calls.")
    if positions and len(calls) and unplaced.all():
        raise ValueError(f"This needs positions, and none of the {len(calls):,} calls has one in degrees.")
    return drop_rows(checked, {NO_TIME: untimed, NO_POSITION: unplaced & positions})


def _require_columns(calls: pd.DataFrame, positions: bool) -> None:
    needed = ["time", "lon", "lat"] if positions or "lon" in calls or "lat" in calls else ["time"]
    if missing := [name for name in needed if name not in calls]:
        raise ValueError(
            f"The calls have no column {missing[0]!r}, only {cells.listing(calls.columns)}. "
            "qlab.read_calls gives time, lon and lat from most exports."
        )


def _typed_columns(calls: pd.DataFrame) -> dict[str, np.ndarray | pd.Series]:
    """The known columns other than the time."""
    lon, lat = _floats(calls, "lon"), _floats(calls, "lat")
    placed = (np.abs(lon) <= 180) & (np.abs(lat) <= 90) & ((lon != 0) | (lat != 0))
    typed = {"lon": np.where(placed, lon, np.nan), "lat": np.where(placed, lat, np.nan)}
    for name in calls.columns.intersection(["duration", "wait"]):
        lengths = calls[name] if calls[name].dtype.kind == "m" else pd.Series(_floats(calls, name))
        typed[name] = times.read_seconds(lengths)
    readers = READERS | {"id": read_names}
    return typed | {name: read(calls[name]) for name, read in readers.items() if name in calls}


def zone_of(calls: pd.DataFrame) -> str | None:
    """The zone that the times carry, or that `read_calls` put them in."""
    if not isinstance(calls, pd.DataFrame) or "time" not in calls:
        return None
    zone = getattr(_timestamps(calls["time"].dropna()[:1]).dtype, "tz", None)
    return str(zone) if zone else calls.attrs.get("timezone")


def deduplicate(calls: pd.DataFrame) -> pd.DataFrame:
    """Remove the rows that equal an earlier one in every column, as the TDoS paper does.

    In a flood, such rows may be real calls, so `read_calls` keeps them.

    Parameters
    ----------
    calls : DataFrame
        As `read_calls` gives them.

    Returns
    -------
    DataFrame
        The other calls. The rows removed are counted in ``attrs["dropped"]``.
    """
    return drop_rows(calls, {DUPLICATE: calls.duplicated().to_numpy()}).reset_index(drop=True)


def _timestamps(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "M" and not isinstance(column.dtype, pd.ArrowDtype):
        return column
    if column.dtype.kind not in "iu":  # 2024 would pass for a year
        with suppress(ValueError):
            return pd.to_datetime(column.astype("str"), format="ISO8601")
    raise ValueError(
        "The column 'time' must hold timestamps, or text like 2024-03-01 18:30:00 with one offset or none. "
        "qlab.read_calls reads other spellings."
    )


def _floats(calls: pd.DataFrame, name: str) -> np.ndarray:
    try:
        return calls[name].to_numpy(float, na_value=np.nan) if name in calls else np.full(len(calls), np.nan)
    except (ValueError, TypeError) as error:
        raise ValueError(f"The column {name!r} must hold numbers: {error}") from error
