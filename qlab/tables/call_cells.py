"""From the cells of a call log to calls."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qlab._base.advice import InputError
from qlab.tables.call_columns import ABANDONED_WORDS, Layout, Roles, find_layout, find_roles, time_kind
from qlab.tables.cells import (
    NO_VALUE,
    as_text,
    cell_codes,
    decimal_mark,
    listing,
    matches,
    number_share,
    sample,
    squash,
    words,
    written,
)
from qlab.tables.positions import PAIR_ROLES, read_positions
from qlab.tables.repeats import DUPLICATE, fold_ids, holds_telephones, overlap, plainly_distinct, without
from qlab.tables.times import (
    DAY_SECONDS,
    DateOrderError,
    microseconds,
    read_clock,
    read_seconds,
    read_stamps,
    without_placeholders,
)
from qlab.tables.zones import is_place, local_zone

NO_TIME = "unusable time"
COLUMNS = ("time", "lon", "lat", "duration", "wait", "operator", "id", "number", "trunk", "abandoned")
_YES, _NO = r"(?i)^(y|yes|t|true|1|s|s[ií]|x)$", r"(?i)^(n|no|f|false|0)$"
LONGEST_CALL, _SECOND = 6 * 3600, np.timedelta64(1, "s")
_GROUPS = (("date", "time"), ("lon", "lat", *PAIR_ROLES))
_ANSWERED_WORDS = "(?i)answer|agent|complet|connect|atendida"


def parse_calls(
    rows: pd.DataFrame, given: Roles, timezone: str | None, file_sizes: Sequence[int] = ()
) -> pd.DataFrame:
    """The calls of a table, in its order, each with the index of its first row.

    `file_sizes` are the numbers of rows of the files that the table was stacked from.
    """
    layout = find_layout(rows)
    known = {role: name for role, name in layout.roles.items() if name not in given.values()} | given
    roles = find_roles(layout.rows, known)
    column = {role: layout.rows[name] for role, name in roles.items()}
    timing, placing = ([column[role] for role in group if role in column] for group in _GROUPS)
    time, zone, order = _wall_clock(timing, given.get("date_order"), timezone, layout)
    _check_readable(~np.isnat(time), timing, "a date and time")
    lon, lat = read_positions(column, given) if placing else np.full((2, len(rows)), np.nan)
    _check_readable(~np.isnan(lon), placing, "a position", {"columns": {"position": ""}})

    cells = {"time": time, "lon": lon, "lat": lat}
    for role in column.keys() & {"duration", "wait"}:
        cells[role] = read_seconds(
            column[role], decimal_mark(rows) if column[role].dtype.kind == "O" else "."
        )
    kind = "id" if "id" in column else "incident"
    if kind in column:
        cells["id"] = read_names(column.pop(kind))
        either = kind == "id" and "id" not in words(roles[kind])  # as "call number" is
        if kind not in known and holds_telephones(cells["id"], time, either):
            numbers, name = cells.pop("id"), roles.pop(kind)
            if either and "number" not in roles:
                column["number"], roles["number"] = numbers, name
    cells |= {role: read(column[role]) for role, read in CELL_READERS.items() if role in column}
    cells = _from_answer_and_end(cells, column, order, timezone, layout) | cells

    calls = pd.DataFrame({name: cells[name] for name in COLUMNS if name in cells}, rows.index, copy=False)
    dropped = rows.attrs.get("dropped", {})
    calls.attrs = {
        "records": len(rows) + sum(dropped.values()),
        "features": rows.shape[1],
        "columns": roles,
        "date_order": order,
        "timezone": zone,
        "dropped": dropped,
    }
    calls = without(calls, {NO_TIME: np.isnat(time), DUPLICATE: overlap(calls, file_sizes)})
    if "id" not in calls or plainly_distinct(layout.rows[roles[kind]]):
        return calls
    return fold_ids(calls, rows, "certain" if roles[kind] == layout.roles.get("id") else kind)


def read_names(column: pd.Series) -> pd.Series:
    """Text without the spaces around it, and missing for a mark such as N/A."""
    if column.dtype.kind in "iuf":
        with suppress(pa.ArrowInvalid):  # whole numbers, which a missing cell has turned into floats
            return pd.Series(
                pa.array(column).cast(pa.int64()).cast(pa.large_string()), column.index, "str", column.name
            )
    text = pc.ascii_trim_whitespace(as_text(column))
    if pc.any(blank := pc.is_in(pc.ascii_lower(text), pa.array(NO_VALUE, text.type))).as_py():
        text = pc.if_else(blank, None, text)
    return pd.Series(text, column.index, "str", column.name)


def read_categories(column: pd.Series) -> pd.Series:
    """Text with one spelling for each value, whatever its case and spacing."""
    distinct = pd.Series(column.unique()).dropna()
    if column.dtype == "str" and cell_codes(distinct)[1] == distinct.tolist():
        return column
    codes, names = cell_codes(column)
    return pd.Series(pd.array(names, "str").take(codes, allow_fill=True), column.index)


def read_numbers(column: pd.Series) -> pd.Series:
    """Telephone numbers without punctuation. Words, zeros and what Excel leaves of a long one are missing."""
    numbers = read_names(column)
    if not numbers.dropna().str.isdigit().all():
        numbers = numbers.mask(numbers.str.match(r"(?i)^(-1|[\d.,]+e\+\d+)$"))
        numbers = numbers.str.replace(r"^.*<|>$|\.0$|[\s\pZ(),./-]", "", regex=True)
    return numbers.where(numbers.str.contains("[1-9]"))


def read_abandoned(column: pd.Series) -> pd.Series:
    """Yes or no, or outcomes such as HANG and ANSWERED."""
    if column.dtype.kind in "biuf":
        return column.fillna(False).astype(bool)
    codes, outcomes = pd.factorize(read_names(column))
    text = as_text(pd.Series(outcomes))
    abandoned = matches(text, _YES) | matches(text, ABANDONED_WORDS)
    if len(outcomes) and not (abandoned | matches(text, f"{_NO}|{_ANSWERED_WORDS}")).any():
        raise InputError(
            f"Column {column.name!r} holds {listing(outcomes, 5)}, which do not say which calls were "
            "abandoned. Write them as yes and no, or do without.",
            {"columns": {"abandoned": ""}},
        )
    return pd.Series(np.append(abandoned, False)[codes], column.index)


CELL_READERS = {
    "operator": read_categories,
    "id": read_names,
    "number": read_numbers,
    "trunk": read_categories,
    "abandoned": read_abandoned,
}


def _wall_clock(
    timing: list[pd.Series], order: str | None, timezone: str | None, layout: Layout
) -> tuple[np.ndarray, str | None, str | None]:
    """Naive datetime64[us] values, the zone whose clock they are on if that is known, and the dates' order.

    Only times that carry an offset are converted. The others are already the wall clock and are never
    placed in a zone, which is why the hours that a clock change skips or repeats lose no calls.
    """
    first, time = timing[0], timing[-1]  # one column, or a date and a time of day
    in_utc = {"utc", "gmt"} & set(words(time.name))
    if first is time and not in_utc and isinstance(time.dtype, np.dtypes.DateTime64DType):
        return without_placeholders(time), timezone or None, None
    try:
        stamps = read_stamps(first, order)
    except DateOrderError as error:
        if not (layout.date_order and error.advice):
            raise
        stamps = read_stamps(first, layout.date_order)
    _, clock, offset, _ = stamps if first is time else read_clock(time)
    moments = stamps.day + clock
    if timezone and time.dtype.kind == "O":
        _check_zone_letters(time, timezone)
    if offset is None and in_utc:
        offset = np.zeros(len(moments))
    if offset is None or np.isnan(offset).all():
        return moments, timezone or None, stamps.order
    own_zone = getattr(time.dtype, "tz", None)
    if not (timezone := timezone or (str(own_zone) if is_place(own_zone) else layout.timezone)):
        # UTC alone is how databases store any clock, so it does not show the centre's.
        if np.nan_to_num(offset).any() and (zone := local_zone(moments, offset)):
            return moments, zone, stamps.order
        raise InputError(
            f"Column {time.name!r} is in UTC or in several zones, so the centre's own clock is unknown. "
            "Name its time zone, or keep UTC.",
            {"timezone": "America/New_York"},
            {"timezone": "UTC"},
        )
    local = pd.DatetimeIndex(moments - microseconds(offset), tz="UTC").tz_convert(timezone).tz_localize(None)
    return np.where(np.isnan(offset), moments, local.to_numpy()), timezone, stamps.order


def _check_zone_letters(time: pd.Series, timezone: str) -> None:
    """Letters such as CST stand for several offsets, so they can confirm a zone but not be converted."""
    letters = re.findall(
        r"(?m)^[^+\n]*:[\d:.]+ ?(?:[AP]M )?([A-Z]{1,3}[SDE]T)\b", "\n".join(map(str, sample(time)))
    )
    if foreign := set(letters) - {ZoneInfo(timezone).tzname(datetime(2020, month, 15)) for month in (1, 7)}:
        raise ValueError(
            f"Column {time.name!r} is marked {min(foreign)}, which is not the clock of {timezone}. "
            "Leave the time zone out to keep the times as they are written."
        )


def _from_answer_and_end(
    cells: dict[str, Any],
    column: dict[str, pd.Series],
    order: str | None,
    timezone: str | None,
    layout: Layout,
) -> dict[str, np.ndarray]:
    """The duration, the wait and who gave up, from what the log says of the answer and of the hang-up."""

    def seconds_until(later: pd.Series) -> np.ndarray:
        """`later` holds moments, times of day, or lengths of time."""
        filled = later.mask(later.isin([0, "0", "0:00:00", "00:00:00"]))
        kind = "moment" if layout.roles else time_kind(filled)
        if kind not in (None, "clock"):
            seconds = (_wall_clock([filled], order, timezone, layout)[0] - cells["time"]) / _SECOND
            return np.where(seconds >= 0, seconds, np.nan)
        if kind == "clock" and number_share(sample(later)) <= 0.5:
            start = cells["time"] - cells["time"].astype("datetime64[D]")
            seconds = (read_clock(later).clock - start) / _SECOND % DAY_SECONDS
            if 2 * (seconds < LONGEST_CALL).sum() > filled.count():
                return np.where(seconds < LONGEST_CALL, seconds, np.nan)
        return read_seconds(later)

    found = {"duration": seconds_until(column["end"])} if "end" in column else {}
    if "answer" not in column:
        return found
    answer = column["answer"]
    if squash(answer.name).endswith("answered") and matches(as_text(sample(answer)), f"{_YES}|{_NO}").all():
        return found | {"abandoned": matches(as_text(answer), _NO)}
    wait = seconds_until(answer)
    if layout.roles or not np.isnan(wait).all():
        until_hang_up = (found | cells).get("duration", np.nan)
        found |= {"wait": np.where(np.isnan(wait), until_hang_up, wait), "abandoned": np.isnan(wait)}
    return found


def _check_readable(readable: np.ndarray, columns: list[pd.Series], what: str, *way_out: Any) -> None:
    """Where most filled cells cannot be read, the column is at fault. With a `way_out`, it may be empty."""
    if 2 * np.count_nonzero(readable) > len(readable):
        return
    for column in columns:
        failed = written(sample(column[~readable]))
        spelt = matches(as_text(failed), "[2-9]")  # as opposed to placeholders such as 0, -1 and REDACTED
        mostly = len(failed) and spelt.mean() * column[~readable].count() > readable.sum()
        if mostly or not (way_out or readable.any()):
            row = column.index[~readable][0] if failed.empty else failed.index[int(spelt.argmax())]
            cells = " with ".join(f"{str(each[row])[:60]!r} in column {each.name!r}" for each in columns)
            problem = f"Most rows do not hold {what} that can be used: record {row + 1} has {cells}."
            raise InputError(problem, *way_out)
