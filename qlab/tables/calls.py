"""Read a call centre's log."""

import glob
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from qlab._base.advice import InputError
from qlab._base.progress import progress
from qlab._base.storage import content_hash
from qlab.tables.call_columns import PAIR_ROLES, check_columns, find_roles
from qlab.tables.call_times import check_timezone, read_seconds, wall_clock
from qlab.tables.cells import as_text, cell_codes, listing, matches, sample, squash, written
from qlab.tables.files import file_hash, is_table, origin, read_rows, stack, total_dropped, with_plain_columns
from qlab.tables.numbers import decimal_mark, to_numbers
from qlab.tables.positions import read_degrees, read_pairs, to_wgs84, usable_positions
from qlab.tables.repeats import already_in, duplicates, later_rows
from qlab.tables.time_columns import join_split_times

Paths = str | Path | Sequence[str | Path]
DUPLICATE, NO_TIME, NO_POSITION = "duplicate", "unusable time", "unusable position"
SAME_CALL = "another row of the same call"
# Rows of one call id fold across a gap of hours, but no more, since centres reuse their numbers. Many people
# may ring about one incident, so its rows fold only where they have the same time.
FOLDING_GAPS = {"id": np.timedelta64(6, "h"), "incident": np.timedelta64(0, "h")}


def read_calls(
    path: Paths | pd.DataFrame,
    *,
    columns: Mapping[str, str] | None = None,
    timezone: str | None = None,
    keep_unplaced: bool = False,
) -> pd.DataFrame:
    """One row a call, sorted by `time` (the centre's wall clock, naive), with `lon` and `lat`.

    `duration` and `wait` (seconds) and `operator` follow where the log has them. `path` is a CSV
    (compressed too), xlsx or Parquet file, or a folder, pattern or list of them, or a DataFrame.

    `columns` says what the file leaves open. It maps time, date, lon, lat, position, lat_lon, lon_lat, id,
    incident, duration, wait or operator to a column, "date_order" to "dmy", "mdy" or "ymd", and "crs" to the
    system of map coordinates. Times with an offset are converted to `timezone`. With `keep_unplaced`, a call
    without a usable position stays, with NaN for it.

    `attrs` holds name, origin, sha256, timezone, records, features, the columns used, and dropped rows.
    """
    if isinstance(path, pd.DataFrame):
        return clean_calls(path, columns=columns, timezone=timezone, keep_unplaced=keep_unplaced)
    given, zone, paths = check_columns(columns), check_timezone(timezone), _list_files(path)
    name = paths[0].name + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.map(file_hash, paths)
        # Files of one layout are read as one table: a short file then borrows its order of day and month.
        layouts: dict[tuple[object, ...], dict[Path, pd.DataFrame]] = {}
        for file in progress(paths, "Reading files"):
            rows = read_rows(file)
            if len(rows):
                layout = (*map(squash, rows.columns), *(dtype for dtype in rows.dtypes if dtype.kind == "M"))
                layouts.setdefault(layout, {})[file] = rows
        if not layouts:
            raise ValueError(f"{name} has a header but no rows.")
        parts = []
        for files in layouts.values():
            try:
                parts.append(_clean(stack(list(files.values())), given, zone, keep_unplaced))
            except ValueError as error:
                raise ValueError(f"{', '.join(file.name for file in list(files)[:3])}: {error}") from None
        hashes = list(hashing)
    calls = _merge(parts)
    calls.attrs.update(
        name=name,
        origin=origin(rows for files in layouts.values() for rows in files.values()),
        sha256=content_hash(*sorted(hashes)) if hashes[1:] else hashes[0],
    )
    return calls


def clean_calls(
    rows: pd.DataFrame,
    *,
    columns: Mapping[str, str] | None = None,
    timezone: str | None = None,
    keep_unplaced: bool = False,
) -> pd.DataFrame:
    """`read_calls` for a table that is already in memory. Its name, origin and sha256 are kept."""
    if rows.empty:
        raise ValueError("The table has no rows.")
    given, zone = check_columns(columns), check_timezone(timezone)
    calls = _merge([_clean(with_plain_columns(rows), given, zone, keep_unplaced)])
    digest = content_hash(calls["time"].to_numpy().view(np.int64), calls[["lon", "lat"]].to_numpy())
    defaults = {"name": "table", "origin": "real", "sha256": digest}
    calls.attrs.update({key: rows.attrs.get(key, default) for key, default in defaults.items()})
    return calls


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
    time = _on_clock(_timestamps(calls["time"]), calls.attrs.get("timezone"), timezone, stated)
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
    return _without(checked, {NO_TIME: untimed, NO_POSITION: ~placed & positions})


def zone_of(calls: pd.DataFrame) -> str | None:
    """The zone that the times carry, or that `read_calls` put them in."""
    if not isinstance(calls, pd.DataFrame) or "time" not in calls:
        return None
    zone = getattr(_timestamps(calls["time"].dropna()[:1]).dtype, "tz", None)
    return str(zone) if zone else calls.attrs.get("timezone")


def deduplicate(calls: pd.DataFrame) -> pd.DataFrame:
    """Without the rows that equal an earlier one in every column. In a flood, these may be real calls."""
    return _without(calls, {DUPLICATE: calls.duplicated().to_numpy()}).reset_index(drop=True)


def _without(calls: pd.DataFrame, reasons: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """The rows that no reason flags. The others are counted under the first reason that does."""
    dropped, gone = Counter(calls.attrs.get("dropped", {})), np.zeros(len(calls), bool)
    for reason, flags in reasons.items():
        dropped[reason] += int(np.count_nonzero(flags & ~gone))
        gone |= flags
    kept = calls[~gone] if gone.any() else calls.copy(deep=False)
    kept.attrs["dropped"] = dict(+dropped)
    return kept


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


def _on_clock(times: pd.Series, own_zone: str | None, timezone: str | None, stated: bool) -> np.ndarray:
    if times.dt.tz is None and own_zone and timezone and own_zone != timezone:
        summer = np.ones(len(times), bool)  # for the hour that the clock repeats
        times = times.dt.tz_localize(own_zone, ambiguous=summer, nonexistent="shift_forward")
    if times.dt.tz is not None:
        if timezone is None:
            raise InputError(
                f"These times carry a time zone ({times.dt.tz}), and the history did not. "
                "The centre's zone is needed to compare them.",
                {"timezone": "America/New_York"},
            )
        times = times.dt.tz_convert(timezone).dt.tz_localize(None)
    elif timezone and not (stated or own_zone or is_place(timezone)) and times.notna().any():
        raise InputError(
            f"The history was in {timezone}, and these times carry no time zone, so they may be on another "
            "clock. Give them their zone, or name the clock that they are on.",
            {"timezone": "America/New_York"},
            {"timezone": "UTC"},
        )
    return times.to_numpy("datetime64[us]")


def _floats(calls: pd.DataFrame, name: str) -> np.ndarray:
    if name not in calls:
        return np.full(len(calls), np.nan)
    column = calls[name].dt.total_seconds() if calls[name].dtype.kind == "m" else calls[name]
    try:
        return column.to_numpy(float, na_value=np.nan)
    except (ValueError, TypeError) as error:
        raise ValueError(f"The column {name!r} must hold numbers: {error}") from error


def is_place(timezone: object) -> bool:
    """Whether a zone is somewhere's own clock, unlike UTC or a bare offset."""
    return "/" in str(timezone).removeprefix("Etc/")


def read_names(column: pd.Series) -> pd.Series:
    return column.astype("str").str.strip().str.removesuffix(".0").replace("", None)


def read_numbers(column: pd.Series) -> pd.Series:
    numbers = read_names(column).str.replace(r"[\s()./-]", "", regex=True)
    return numbers.where(numbers.str.contains("[1-9]"))


CELL_READERS = {
    "id": read_names,
    "number": read_numbers,
    "trunk": read_names,
    "abandoned": lambda column: column.fillna(False).astype(bool),
}
_OFFSET = r":\d\d.*(?:Z|[-+]\d\d:?\d\d)$"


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
        tables = sorted(file for file in inside if file.is_file() and is_table(file))
        if not tables:
            raise FileNotFoundError(f"There is no CSV, xlsx or Parquet file at {place}.")
        files += [file for file in tables if file.suffix.lower() != ".txt"] or tables  # .txt: a read-me
    if not files:
        raise ValueError("The list of call logs is empty.")
    return list({file.resolve(): file for file in files}.values())


def _clean(
    rows: pd.DataFrame, given: dict[str, str], zone: ZoneInfo | None, keep_unplaced: bool
) -> pd.DataFrame:
    """The usable and distinct rows of one table, in its own order and with their ids."""
    features, rows = rows.shape[1], join_split_times(rows)
    roles = find_roles(rows, given)
    column = {role: rows[name] for role, name in roles.items()}
    with ThreadPoolExecutor(1) as pool:
        timing = pool.submit(wall_clock, column["time"], column.get("date"), given.get("date_order"), zone)
        lon, lat, placed = _positions(column, given)
        repeats = pool.submit(lambda: duplicates(rows, timing.result(), lon, lat))
        extras = _extras(rows, column)
        time, distinct = timing.result(), ~repeats.result()
    timed = ~np.isnat(time)
    _check_readable(timed, [column[role] for role in ("date", "time") if role in column], "a date and time")
    _check_readable(placed, [column[r] for r in ("lon", "lat", *PAIR_ROLES) if r in column], "a position")
    if keep_unplaced:
        lon, lat, placed = np.where(placed, lon, np.nan), np.where(placed, lat, np.nan), np.ones_like(placed)

    counts = {DUPLICATE: ~distinct, NO_TIME: distinct & ~timed, NO_POSITION: distinct & timed & ~placed}
    calls = pd.DataFrame({"time": time, "lon": lon, "lat": lat, **extras}, copy=False)
    if not (kept := distinct & timed & placed).all():
        calls = calls[kept]
    if calls.empty:
        raise ValueError("No row has both a usable time and a usable position.")
    earlier = Counter(rows.attrs.get("dropped", {}))
    calls.attrs = {
        "records": len(rows) + earlier.total(),
        "features": features,
        "columns": roles,
        "timezone": zone.key if zone else None,
        "dropped": dict(
            earlier + Counter({reason: int(np.count_nonzero(flags)) for reason, flags in counts.items()})
        ),
    }
    return calls


def _positions(
    column: dict[str, pd.Series], given: dict[str, str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    pair = next((role for role in PAIR_ROLES if role in column), None)
    if pair:
        lon, lat = read_pairs(
            column[pair], pair if pair != "position" else "lon_lat" if "crs" in given else None
        )
    else:
        read = to_numbers if "crs" in given else read_degrees
        lon, lat = read(column["lon"]), read(column["lat"])
    if "crs" in given:
        lon, lat = to_wgs84(lon, lat, given["crs"])
    where = listing(column[role].name for role in ([pair] if pair else ["lon", "lat"]))
    return (
        lon,
        lat,
        usable_positions(lon, lat, where, trusted=bool(given.keys() & {"lat", "lat_lon", "lon_lat"})),
    )


def _extras(rows: pd.DataFrame, column: dict[str, pd.Series]) -> dict[str, object]:
    extras: dict[str, object] = {}
    if lengths := [role for role in ("duration", "wait") if role in column]:
        decimal = decimal_mark(rows) if any(column[role].dtype.kind == "O" for role in lengths) else None
        extras = {role: read_seconds(column[role], decimal) for role in lengths}
    if "operator" in column:
        codes, names = cell_codes(column["operator"])
        extras["operator"] = pd.array(names, "str").take(codes, allow_fill=True)
    return extras | {role: column[role].array for role in FOLDING_GAPS if role in column}


def _check_readable(readable: np.ndarray, columns: list[pd.Series], what: str) -> None:
    """Where most of the filled cells cannot be read, the fault is in the column and not in some rows."""
    if 2 * np.count_nonzero(readable) > len(readable):
        return
    for column in columns:
        failed = written(sample(column[~readable]))
        spelt = matches(as_text(failed), "[2-9]")  # as opposed to placeholders such as 0, -1 and REDACTED
        if not readable.any() or (len(failed) and spelt.mean() * column[~readable].count() > readable.sum()):
            row = column.index[~readable][0] if failed.empty else failed.index[int(spelt.argmax())]
            cells = " with ".join(f"{str(each[row])[:60]!r} in column {each.name!r}" for each in columns)
            raise ValueError(f"Most rows do not hold {what} that can be used: record {row + 1} has {cells}.")


def _merge(parts: list[pd.DataFrame]) -> pd.DataFrame:
    about = {**parts[0].attrs, "records": sum(part.attrs["records"] for part in parts)}
    dropped = Counter(total_dropped(parts))
    calls = parts[0]
    for part in parts[1:]:
        fresh = part[~already_in(calls, part)]
        dropped[DUPLICATE] += len(part) - len(fresh)
        calls = pd.concat([calls, fresh], ignore_index=True)
    for role, gap in FOLDING_GAPS.items():
        if role in calls:
            later = later_rows(calls.pop(role), calls["time"].to_numpy(), gap)
            dropped[SAME_CALL] += int(later.sum())
            calls = calls[~later] if later.any() else calls
    if not calls["time"].is_monotonic_increasing:
        calls = calls.take(_time_order(calls["time"].to_numpy()))
    calls = calls.reset_index(drop=True)
    calls.attrs = {**about, "dropped": dict(+dropped)}
    return calls


def _time_order(time: np.ndarray) -> np.ndarray:
    """A stable argsort. Whole seconds leave room for the row number, and plain sorting is far quicker."""
    ticks = (time - time.min()).view(np.int64)
    seconds = ticks // 10**6
    if (seconds * 10**6 != ticks).any():
        return np.argsort(ticks, kind="stable")
    return np.sort(seconds << 30 | np.arange(len(time))) & (2**30 - 1)
