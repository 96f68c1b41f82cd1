"""Read a call centre's log, and check a frame of calls."""

import glob
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qlab._base.advice import InputError
from qlab._base.progress import progress
from qlab._base.storage import content_hash
from qlab.tables import cells, times
from qlab.tables.call_columns import (
    ABANDONED_WORDS,
    NO,
    YES,
    Roles,
    check_columns,
    find_roles,
    recognise_export,
    stays_text,
)
from qlab.tables.files import about_file, is_table, read_rows, stack, with_plain_columns
from qlab.tables.positions import PAIR_ROLES, read_positions
from qlab.tables.repeats import DUPLICATE, LONGEST_PAUSE, drop_rows, holds_telephones, merge_by_id, overlap

Paths = str | Path | Sequence[str | Path]
NO_TIME, NO_POSITION = "unusable time", "unusable position"
COLUMNS = ("time", "lon", "lat", "duration", "wait", "operator", "id", "number", "trunk", "abandoned")
_RECORDS = r"^cdr_|\.csv[.-]\d+$"  # CUCM's files, and rotated ones such as Master.csv.1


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
    incident, answer or end, to a column; "date_order" to "dmy", "mdy" or "ymd"; "date_format" to a
    `strptime` format; and "crs" to the system of map coordinates. Times with an offset are converted to
    `timezone`.

    `attrs` holds name, origin, sha256, timezone, records, features, the columns used, and dropped rows.
    """
    given = check_columns(columns)
    times.check_timezone(timezone)
    if isinstance(path, pd.DataFrame):
        if path.empty:
            raise ValueError("The table has no rows.")
        calls = parse_calls(with_plain_columns(path), given, timezone)
        digest = content_hash(calls["time"].to_numpy().view(np.int64), calls[["lon", "lat"]].to_numpy())
        defaults = {"name": "table", "origin": "real", "sha256": digest}
        calls.attrs |= {key: path.attrs.get(key, default) for key, default in defaults.items()}
        if (own_zone := path.attrs.get("timezone")) and zone_of(path) == own_zone:  # read before
            calls["time"] = times.convert_clock(calls["time"], own_zone, timezone or own_zone, stated=True)
            calls.attrs["timezone"] = timezone or own_zone
    else:
        calls = _read_files(_list_files(path), given, timezone, encoding)
    if not keep_unplaced:
        calls = drop_rows(calls, {NO_POSITION: calls["lon"].isna().to_numpy()})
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

    Times of another zone are converted or refused. `stated` is False where `timezone` came from earlier
    calls and not from the user. `positions` leaves out the calls without one, and `drop_untimed` those
    without a time, which are otherwise an error. Both are counted in `attrs["dropped"]`.
    """
    if not isinstance(calls, pd.DataFrame):
        raise TypeError(f"Calls must be a DataFrame, not {type(calls).__name__}. See qlab.read_calls.")
    if not len(calls):
        calls = calls.assign(time=np.array([], "datetime64[us]"), lon=np.nan, lat=np.nan)
    needed = ["time", "lon", "lat"] if positions or "lon" in calls or "lat" in calls else ["time"]
    if missing := [name for name in needed if name not in calls]:
        raise ValueError(
            f"The calls have no column {missing[0]!r}, only {cells.listing(calls.columns)}. "
            "qlab.read_calls gives time, lon and lat from most exports."
        )
    time = times.convert_clock(_timestamps(calls["time"]), calls.attrs.get("timezone"), timezone, stated)
    lon, lat = _floats(calls, "lon"), _floats(calls, "lat")
    placed = (np.abs(lon) <= 180) & (np.abs(lat) <= 90) & ((lon != 0) | (lat != 0))
    typed = {
        "time": time.to_numpy("M8[us]"),
        "lon": np.where(placed, lon, np.nan),
        "lat": np.where(placed, lat, np.nan),
    }
    for name in calls.columns.intersection(["duration", "wait"]):
        lengths = calls[name] if calls[name].dtype.kind == "m" else pd.Series(_floats(calls, name))
        typed[name] = times.read_seconds(lengths)
    readers = _READERS | {"id": _read_names}
    typed |= {name: read(calls[name]) for name, read in readers.items() if name in calls}
    checked = calls.assign(**typed)
    checked.attrs["timezone"] = timezone or calls.attrs.get("timezone")
    if (untimed := np.isnat(typed["time"])).any() and not drop_untimed:
        raise ValueError(f"Column 'time' is missing in {untimed.sum():,} of {len(calls):,} calls.")
    if positions and len(calls) and not placed.any():
        raise ValueError(f"This needs positions, and none of the {len(calls):,} calls has one in degrees.")
    return drop_rows(checked, {NO_TIME: untimed, NO_POSITION: ~placed & positions})


def zone_of(calls: pd.DataFrame) -> str | None:
    """The zone that the times carry, or that `read_calls` put them in."""
    if not isinstance(calls, pd.DataFrame) or "time" not in calls:
        return None
    zone = getattr(_timestamps(calls["time"].dropna()[:1]).dtype, "tz", None)
    return str(zone) if zone else calls.attrs.get("timezone")


def deduplicate(calls: pd.DataFrame) -> pd.DataFrame:
    """Without the rows that equal an earlier one in every column. In a flood, these may be real calls."""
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
        # Beside other tables, text and JSON files are notes.
        files += [file for file in tables if file.suffix.lower() not in (".txt", ".json")] or tables
    if not files:
        raise ValueError("The list of call logs is empty.")
    return list({file.resolve(): file for file in files}.values())


def _read_files(paths: list[Path], given: Roles, timezone: str | None, encoding: str | None) -> pd.DataFrame:
    name = paths[0].name + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
    # Files of one layout are parsed together, since a short one may not show its order of day and month.
    layouts: dict[tuple[object, ...], list[pd.DataFrame]] = {}
    for file in progress(paths, "Reading files"):
        if len(rows := read_rows(file, encoding=encoding, text=partial(stays_text, given), ragged=True)):
            dates = [dtype for dtype in rows.dtypes if dtype.kind == "M"]
            layouts.setdefault((*map(cells.squash, rows.columns), *dates), []).append(rows)
    if not layouts:
        raise ValueError(f"{name} has a header but no rows.")
    parts = []
    for files in layouts.values():
        with about_file(", ".join(file.attrs["name"] for file in files[:3])):
            parts.append(parse_calls(stack(files), given, timezone, list(map(len, files))))
    if not times.share_a_clock(*(part.attrs["timezone"] for part in parts)):
        raise InputError(f"The files {name} may be on different clocks.", times.NAME_THE_ZONE)
    calls = stack(parts)
    if "abandoned" in calls:  # which some files may lack
        calls["abandoned"] = calls["abandoned"].eq(True)
    hashes = sorted(file.attrs["sha256"] for files in layouts.values() for file in files)
    calls.attrs |= {
        "name": name,
        "sha256": content_hash(*hashes) if hashes[1:] else hashes[0],
        "records": sum(part.attrs["records"] for part in parts),
    }
    return drop_rows(calls, {DUPLICATE: overlap(calls, list(map(len, parts)))})


def parse_calls(
    rows: pd.DataFrame, given: Roles, timezone: str | None, file_sizes: Sequence[int] = ()
) -> pd.DataFrame:
    """The calls of a table, in its order, each with the index of its first row.

    `file_sizes` are the numbers of rows of the files that the table was stacked from.
    """
    table, export = recognise_export(rows)
    known = {role: name for role, name in export.items() if name not in given.values()} | given
    roles = find_roles(table, known)
    column = {role: table[name] for role, name in roles.items()}
    date_format, timezone = known.get("date_format"), timezone or known.get("timezone")
    order = date_format or known.get("date_order")
    time, zone, order = times.read_wall_clock(column["time"], column.get("date"), order, timezone)
    timing = [column[role] for role in ("date", "time") if role in column]
    _check_readable(~np.isnat(time), timing, "a date and time")
    placing = [column[role] for role in ("lon", "lat", *PAIR_ROLES) if role in column]
    lon, lat = read_positions(column, given) if placing else np.full((2, len(rows)), np.nan)
    _check_readable(~np.isnan(lon), placing, "a position", {"columns": {"position": ""}})

    found = {"time": time, "lon": lon, "lat": lat}
    found |= {role: read(column[role]) for role, read in _READERS.items() if role in column}
    for role in column.keys() & {"duration", "wait"}:
        decimal = cells.decimal_mark(rows) if column[role].dtype.kind == "O" else "."
        found[role] = times.read_seconds(column[role], decimal)
        _check_readable(~np.isnan(found[role]), [column[role]], "a length of time", {"columns": {role: ""}})
    if "end" in column:
        found.setdefault("duration", _seconds_until(column["end"], time, date_format or order, timezone))
    if "answer" in column:
        wait = _seconds_until(column["answer"], time, date_format or order, timezone)
        if "answer" in known or not np.isnan(wait).all():
            found.setdefault("abandoned", np.isnan(wait))
            found.setdefault("wait", np.where(np.isnan(wait), found.get("duration", np.nan), wait))
    kind = "id" if "id" in column else "incident"
    if kind in column:
        ids = _read_names(column[kind]).rename(roles[kind])
        may_be_telephone = kind == "id" and "id" not in cells.words(ids.name)  # "call number"
        if kind in known or not holds_telephones(ids, time, may_be_telephone):
            found["id"] = ids
        elif may_be_telephone and "number" not in roles:
            found["number"], roles["number"] = _read_telephones(ids), roles.pop(kind)
        else:
            del roles[kind]

    calls = pd.DataFrame({name: found[name] for name in COLUMNS if name in found}, rows.index, copy=False)
    dropped = rows.attrs.get("dropped", {})
    calls.attrs = {
        "origin": rows.attrs.get("origin", "real"),
        "records": len(rows) + sum(dropped.values()),
        "features": rows.shape[1],
        "columns": roles,
        "date_order": order,
        "timezone": zone,
        "dropped": dropped,
    }
    calls = drop_rows(calls, {NO_TIME: np.isnat(time), DUPLICATE: overlap(calls, file_sizes)})
    if "id" not in calls:
        return calls
    return merge_by_id(calls, rows, "certain" if roles[kind] == export.get("id") else kind)


def _seconds_until(later: pd.Series, time: np.ndarray, order: str | None, timezone: str | None) -> np.ndarray:
    """Seconds from arrival to answer or hang-up. `later` holds timestamps, times of day or the seconds."""
    filled = later.mask(later.isin([0, "0", "0:00:00", "00:00:00"]))
    few = cells.without_blanks(cells.sample(filled))
    spelling = order if order and "%" in order else times.ANY_ORDER
    if few.empty or np.isnat(times.read_parts(few, spelling).day).mean() < 0.5:
        seconds = (times.read_wall_clock(filled, None, order, timezone)[0] - time) / times.SECOND
        return np.where(seconds >= 0, seconds, np.nan)
    if cells.number_share(few) <= 0.5:
        lengths = (times.read_clock(later).clock - (time - time.astype("M8[D]"))) % times.DAY
        if 2 * (soon := lengths < LONGEST_PAUSE).sum() > filled.count():
            return np.where(soon, lengths / times.SECOND, np.nan)
    return times.read_seconds(later)


def _check_readable(readable: np.ndarray, columns: list[pd.Series], what: str, *way_out: Any) -> None:
    """Raise if most filled cells are unreadable. `way_out` is advice for doing without an optional column."""
    if 2 * np.count_nonzero(readable) > len(readable):
        return
    for column in columns:
        failed = cells.without_blanks(cells.sample(column[~readable]))
        spelt = cells.matches(cells.as_text(failed), "[2-9]")  # unlike 0, -1 and REDACTED
        mostly = len(failed) and spelt.mean() * column[~readable].count() > readable.sum()
        if mostly or not (way_out or readable.any()):
            row = column.index[~readable][0] if failed.empty else failed.index[int(spelt.argmax())]
            found = " with ".join(f"{str(each[row])[:60]!r} in column {each.name!r}" for each in columns)
            problem = f"Most rows do not hold {what} that can be used: record {row + 1} has {found}."
            raise InputError(problem, *way_out)


def _read_names(column: pd.Series) -> pd.Series:
    """Text without the spaces around it, and missing for a mark such as N/A."""
    if column.dtype.kind in "iuf":
        with suppress(pa.ArrowInvalid):  # whole numbers, which a missing cell has turned into floats
            return pd.Series(pa.array(column).cast(pa.int64()).cast(pa.large_string()), column.index, "str")
    text = pc.ascii_trim_whitespace(cells.as_text(column))
    blank = pc.is_in(pc.ascii_lower(text), pa.array(cells.NO_VALUE, text.type))
    return pd.Series(pc.if_else(blank, None, text), column.index, "str")


def _read_categories(column: pd.Series) -> pd.Series:
    """Text with one spelling for each value, whatever its case and spacing."""
    distinct = pd.Series(column.unique()).dropna()
    if column.dtype == "str" and cells.cell_codes(distinct)[1] == distinct.tolist():
        return column
    codes, names = cells.cell_codes(column)
    return pd.Series(pd.array(names, "str").take(codes, allow_fill=True), column.index)


def _read_telephones(column: pd.Series) -> pd.Series:
    """Numbers without punctuation. Words, zeros and what Excel leaves of a long one are missing."""
    numbers = _read_names(column)
    if not numbers.dropna().str.isdigit().all():
        numbers = numbers.mask(numbers.str.match(r"(?i)^(-1|[\d.,]+e\+\d+)$"))
        numbers = numbers.str.replace(r"^.*<|>$|\.0$|[\s\pZ(),./-]", "", regex=True)
    return numbers.where(numbers.str.contains("[1-9]"))


def _read_abandoned(column: pd.Series) -> pd.Series:
    """Yes or no, or outcomes such as HANG and ANSWERED."""
    if cells.squash(column.name).endswith("answered"):
        return _read_names(column).str.match(NO)
    if column.dtype.kind in "biuf":
        return column.fillna(False).astype(bool)
    codes, outcomes = pd.factorize(_read_names(column))
    abandoned = outcomes.str.match(YES) | outcomes.str.match(ABANDONED_WORDS)
    answered = outcomes.str.match(NO) | outcomes.str.contains("(?i)answer|agent|complet|connect|atendida")
    if len(outcomes) and not (abandoned | answered).any():
        raise InputError(
            f"Column {column.name!r} holds {cells.listing(outcomes, 5)}, which do not say which calls were "
            "abandoned. Write them as yes and no, or do without.",
            {"columns": {"abandoned": ""}},
        )
    return pd.Series(np.append(abandoned, False)[codes], column.index)


_READERS = {
    "operator": _read_categories,
    "number": _read_telephones,
    "trunk": _read_categories,
    "abandoned": _read_abandoned,
}
