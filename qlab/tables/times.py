"""Dates, times and lengths of time, from text, spreadsheet serial numbers, Unix times or typed columns.

A log has far fewer distinct days and times of day than rows, so each is parsed once.
"""

import datetime
import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qlab._base.advice import InputError
from qlab.tables.cells import (
    as_text,
    extract,
    floats,
    matches,
    number_share,
    sample,
    to_numbers,
    words,
    written,
)

ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
ANY_ORDER = "any"  # for asking whether cells are dates at all
YEARS = range(1971, 2200)  # 1900-01-01, 1970-01-01 and 9999-12-31 stand for "unknown"
DAY_SECONDS = 86_400
_SERIALS, _SERIAL_OF_1970 = (29_000, 73_000), 25_569  # a spreadsheet's days, 1979 to 2099
_UNIX_SECONDS = (6e8, 4.1e9)  # 1989 to 2099
_MONTH_NAMES = (
    "january february march april may june july august september october november december",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
)
_MONTHS = {
    name[:length]: number
    for names in _MONTH_NAMES
    for number, name in enumerate(names.split(), 1)
    for length in (3, 4, None)
}
_FILLER = re.compile("de|at|st|nd|rd|th|(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?")
# A cell is cut at its first colon, into a head and a tail.
_HEAD = r"(?s)^\s*(?:(?P<date>.*?)[\s\pZT,@_-]+)??(?P<hour>\d{1,2})$"
_TAIL = (
    r"(?i)^(?P<minute>[0-5]?\d)(?::(?P<second>[0-5]?\d(?:\.\d+)?))?[\s\pZ]*(?:"
    r"(?P<half>[ap])\.?[\s\pZ]?m\.?)?\s*(?P<utc>z|utc|gmt)?"
    r"(?:(?P<sign>[-+−])(?P<zone_hour>[01]?\d):?(?P<zone_minute>[0-5]\d)?)?\s*(?:[a-z]{1,3}[sde]t)?\s*$"
)
_COMPACT = r"^\s*(\d{8})[T _]?(\d\d)(\d\d)(\d\d)"  # 20210313081502
_SECONDS_IN = {r"ms|mill?is\w*": 0.001, r"mins?|minut[eo]s?": 60, r"h|hours?|horas?": 3600}


class DateOrderError(InputError):
    """The dates can be read in more than one order."""


class Stamps(NamedTuple):
    day: np.ndarray  # NaT where a cell has none, like `clock`
    clock: np.ndarray
    offset: np.ndarray | None = None  # seconds ahead of UTC; NaN where a cell has none
    order: str | None = None  # of day and month, where the dates needed one


def read_times(column: pd.Series, order: str | None = None) -> np.ndarray:
    """Moments, dates or months as datetime64[us], in UTC where they have an offset. NaT for other cells."""
    day, clock, offset, _ = read_stamps(column, order)
    times = np.where(np.isnat(clock), day, day + clock)
    return times if offset is None else times - microseconds(np.nan_to_num(offset))


def holds_dates(column: pd.Series) -> bool:
    """Whether most cells are dates, moments or months. Numbers never are."""
    few = written(sample(column))
    if few.dtype.kind != "O" or few.empty or number_share(few) > 0.5:
        return few.dtype.kind == "M"
    return bool(np.isnat(read_stamps(few, ANY_ORDER).day).mean() < 0.5)


def read_stamps(column: pd.Series, order: str | None = None) -> Stamps:
    """What each cell says. `order` is a key of ORDERS; without it, the dates must show their own."""
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        wall = column.dt.tz_localize(None)
        return _split(wall, (wall - column.dt.tz_convert(None)).dt.total_seconds().to_numpy())
    if column.dtype.kind == "M":
        return _split(column)
    if number_share(written(sample(column))) > 0.5:
        if stamps := _from_numbers(to_numbers(column, grouped=False)):
            return stamps
        column = column.astype("str").str.removesuffix(".0").str.zfill(6)  # 050113 has lost its first 0
    text, few = as_text(column), as_text(sample(column))
    if matches(few, r"^\d{4}-\d\d-\d\d[ T]\d\d:[\d:.]+Z?$").all() and len(few):
        in_utc = few[0].as_py().endswith("Z")
        with suppress(pa.ArrowInvalid):
            if pc.min(pc.binary_length(text)).as_py() > len("2000-01-01"):
                moments = text.cast(pa.timestamp("us", "UTC" if in_utc else None))
                return _split(np.asarray(moments), np.zeros(len(text)) if in_utc else None)
    if matches(few, _COMPACT).any():
        text = pc.replace_substring_regex(text, _COMPACT, r"\1 \2:\3:\4")
    return _from_text(text.fill_null("").combine_chunks(), order, column.name)


def read_clock(column: pd.Series) -> Stamps:
    """A column of times of day, also as 1343, 134300 or a spreadsheet's fraction of a day."""
    few = written(sample(column))
    if column.dtype.kind == "m":
        seconds = column.dt.total_seconds().to_numpy()
    elif number_share(few) <= 0.5:
        return read_stamps(column, ANY_ORDER)
    elif np.nanquantile(values := to_numbers(column, grouped=False), 0.99) <= 1 and (values % 1 > 0).any():
        seconds = np.round(values * DAY_SECONDS)
    else:
        digits = few.astype("str").str.strip().str.removesuffix(".0").str.len().max()
        hour, rest = np.divmod(values * (100 if digits <= 4 else 1), 10_000)
        minute, second = np.divmod(rest, 100)
        valid = (minute < 60) & (second < 60) & (values % 1 == 0) & (digits > 2)  # hours alone are too coarse
        seconds = np.where(valid, hour * 3600 + minute * 60 + second, np.nan)
    clock = microseconds(np.where((seconds >= 0) & (seconds <= DAY_SECONDS), seconds, np.nan))
    return Stamps(np.full(len(column), "NaT", "datetime64[us]"), clock)


def read_seconds(column: pd.Series, decimal: str | None = ".") -> np.ndarray:
    """Numbers in the unit that the column's name gives (or seconds), h:mm:ss, m:ss, or "1m 15s"."""
    if column.dtype.kind == "m":
        seconds = column.dt.total_seconds().to_numpy()
    elif column.dtype.kind in "OM" and matches(as_text(sample(column)), r"\d ?[:hmsHMS]").any():
        codes, cells = pd.factorize(column.astype("str").str.strip())
        cells = cells.str.replace(r"^\d{4}-\d\d-\d\d[ T]", "", regex=True)  # a spreadsheet's day of 1899
        cells = cells.str.replace(r"^(\d+):(\d\d)$", r"\1m \2s", regex=True).str.replace(
            r"^([\d.]+)$", r"\1s", regex=True
        )
        seconds = np.append(pd.to_timedelta(cells, errors="coerce").total_seconds(), np.nan)[codes]
    else:
        unit = ["", *words(column.name)][-1]
        seconds = to_numbers(column, decimal)
        seconds *= next((size for name, size in _SECONDS_IN.items() if re.fullmatch(name, unit)), 1)
    usable = (seconds >= 0) & (seconds < np.inf)
    return seconds if usable.all() else np.where(usable, seconds, np.nan)


def microseconds(seconds: np.ndarray) -> np.ndarray:
    return np.round(seconds * 1e6).astype("timedelta64[us]")


def without_placeholders(moments: pd.Series | np.ndarray) -> np.ndarray:
    """As datetime64[us], with NaT outside YEARS."""
    values = np.asarray(moments)
    first, end = np.array([str(YEARS.start), str(YEARS.stop)], values.dtype).view(np.int64)
    unknown = (values.view(np.int64) < first) | (values.view(np.int64) >= end)
    if unknown.any():
        values = np.where(unknown, np.array("NaT", values.dtype), values)
    return values.astype("datetime64[us]")


def _split(moments: pd.Series | np.ndarray, offset: np.ndarray | None = None) -> Stamps:
    """Spreadsheets put a day of 1899 before a bare time, so the clock outlives a placeholder."""
    ticks = np.asarray(moments, "datetime64[us]")
    day = (ticks.view(np.int64) // (DAY_SECONDS * 10**6) * (DAY_SECONDS * 10**6)).view(ticks.dtype)
    return Stamps(without_placeholders(day), ticks - day, offset)


def _from_numbers(values: np.ndarray) -> Stamps | None:
    """The size of the numbers tells a spreadsheet's days from Unix seconds, milliseconds and so on."""
    typical, epoch = np.median(values[values > 0]) if (values > 0).any() else 0, np.datetime64(0, "us")
    if _SERIALS[0] < typical < _SERIALS[1]:
        days = np.where((values > _SERIALS[0]) & (values < _SERIALS[1]), values - _SERIAL_OF_1970, np.nan)
        return _split(epoch + microseconds(np.round(days * DAY_SECONDS)))
    for unit in (1, 1e3, 1e6, 1e9):
        if _UNIX_SECONDS[0] < typical / unit < _UNIX_SECONDS[1]:
            seconds = np.where((values > 0) & (values / unit < _UNIX_SECONDS[1]), values / unit, np.nan)
            return _split(epoch + microseconds(seconds), np.zeros(len(values)))
    return None


def _from_text(text: pa.Array, order: str | None, name: object) -> Stamps:
    halves = pc.split_pattern(text, ":", max_splits=1)
    ends = np.asarray(halves.offsets)
    timed = np.diff(ends) == 2
    heads, tails = (halves.values.take(at).dictionary_encode() for at in (ends[:-1], ends[1:] - 1))
    head_of, tail_of = np.asarray(heads.indices), np.asarray(tails.indices)
    head, tail = extract(heads.dictionary, _HEAD), extract(tails.dictionary, _TAIL)
    has_hour = np.bincount(head_of[timed], minlength=len(heads.dictionary)) > 0
    dates = pc.if_else(has_hour, head["date"], heads.dictionary).fill_null("").dictionary_encode()
    days, order = _read_dates(dates.dictionary.to_pylist(), order, name)

    hour = np.where(has_hour, floats(head["hour"]), np.nan)[head_of]
    morning, afternoon = (matches(tail["half"], letter)[tail_of] for letter in ("[aA]", "[pP]"))
    hour += 12.0 * (afternoon & (hour < 12)) - 12.0 * (morning & (hour == 12))
    past_hour = 60 * floats(tail["minute"]) + np.nan_to_num(floats(tail["second"]))
    seconds = 3600 * hour + past_hour[tail_of]
    seconds[seconds > DAY_SECONDS] = np.nan

    offset = 3600 * floats(tail["zone_hour"]) + 60 * np.nan_to_num(floats(tail["zone_minute"]))
    offset[matches(tail["sign"], "[-−]")] *= -1
    offset[np.isnan(offset) & matches(tail["utc"], ".")] = 0
    offsets = None if np.isnan(offset).all() else offset[tail_of]
    return Stamps(days[np.asarray(dates.indices)][head_of], microseconds(seconds), offsets, order)


def _read_dates(texts: list[str], order: str | None, name: object) -> tuple[np.ndarray, str | None]:
    readings = np.array([*map(_readings, texts)], "datetime64[us]").reshape(-1, len(ORDERS))
    if order == ANY_ORDER:
        return np.fmin.reduce(readings, axis=1), None
    order = order or _evident_order(pd.DataFrame(readings, texts, list(ORDERS)).dropna(how="all"), name)
    return readings[:, list(ORDERS).index(order or "dmy")], order


def _readings(text: str) -> list[datetime.date | None]:
    """The date under each of ORDERS. Most spellings leave no choice, and give one date three times."""
    parts = [word for word in words(text) if not _FILLER.fullmatch(word)]
    if len(parts) == 1 and re.fullmatch(r"\d{6}(\d\d)?", digits := parts[0]):
        year_first = len(digits) == 8 and _date(digits[:4], digits[4:6], digits[6:])
        parts = [digits[:4], digits[4:6], digits[6:]] if year_first else [digits[:2], digits[2:4], digits[4:]]
    if len(parts) == 2 and any(re.fullmatch(r"\d{4}", part) for part in parts):  # a month
        month, year = sorted(parts, key=lambda part: part.isdecimal() and len(part) == 4)
        parts = [year, month, "1"]
    if len(parts) != 3:
        return [None] * 3
    first, second, third = parts
    if len(first) == 4 and first.isdecimal():
        return [_date(first, second, third)] * 3
    if first in _MONTHS or second in _MONTHS:
        return [_date(third, first, second) if first in _MONTHS else _date(third, second, first)] * 3
    padded = len(first) == len(second) == len(third) == 2
    return [_date(third, second, first), _date(third, first, second), _date(*parts) if padded else None]


def _date(year: str, month: str, day: str) -> datetime.date | None:
    try:
        full_year = int(year) if len(year) != 2 else int(year) + (2000 if int(year) < 69 else 1900)
        date = datetime.date(full_year, _MONTHS.get(month) or int(month), int(day))
    except (ValueError, OverflowError):
        return None
    return date if date.year in YEARS else None


def _evident_order(readings: pd.DataFrame, name: object) -> str | None:
    """The one order that fits every date. `readings` has a row for each date and a column for each order."""
    unsure = readings[readings.ne(readings["dmy"], axis=0).any(axis=1)]
    if unsure.empty:
        return None
    # 21/01/22 may start with its year, but not in a column where that "year" changes faster than the other.
    years = {order: unsure[order].dt.year.nunique() for order in ORDERS}
    years = {order: count for order, count in years.items() if unsure[order].notna().all()}
    likely = [order for order in years if years[order] == min(years.values())]
    orders = ["dmy", "mdy"] if "ymd" not in likely else likely if likely == ["ymd"] else list(ORDERS)
    unsure = unsure[orders].dropna(how="all")
    fitting = unsure.dropna(axis=1)
    if fitting.columns.empty:
        day_first, month_first = unsure["mdy"].isna().idxmax(), unsure["dmy"].isna().idxmax()
        raise DateOrderError(
            f"Column {name!r} mixes day-first dates ({day_first!r}) with month-first ones ({month_first!r})."
        )
    if (differs := fitting.nunique(axis=1) > 1).any():
        text = differs.idxmax()
        ways = " or ".join(f"{day:%Y-%m-%d} ({ORDERS[order]})" for order, day in fitting.loc[text].items())
        raise DateOrderError(
            f"The order of day and month in column {name!r} is ambiguous: {text!r} may be {ways}.",
            *({"columns": {"date_order": order}} for order in fitting),
        )
    # A spreadsheet set to the other order swaps the dates that it can read, and leaves the rest as text.
    converted = readings["dmy"][readings.index.str.match(r"\s*\d{4}-")]
    if converted.dt.day.max() <= 12 < fitting.iloc[:, 0].dt.day.min():
        raise ValueError(
            f"Column {name!r} has dates such as {converted.index[0]!r} up to the 12th and text after it, so "
            "a spreadsheet has probably swapped day and month. Use the original export."
        )
    return str(fitting.columns[0])
