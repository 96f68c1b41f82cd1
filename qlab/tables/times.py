"""Dates with times of day, from text, spreadsheet serial numbers, Unix times or typed columns."""

import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qlab.tables.cells import as_text, extract, floats, matches, sample, written
from qlab.tables.dates import ANY_ORDER, YEARS, read_dates
from qlab.tables.numbers import number_share, to_numbers

DAY_SECONDS = 86_400
_DAY_MICROSECONDS = DAY_SECONDS * 10**6
_SERIAL_OF_1970 = 25_569
_SERIALS = (29_000, 73_000)  # 1979 to 2099
_UNIX_SECONDS = (6e8, 4.1e9)  # 1989 to 2099
_HEAD = r"(?s)^(?:(?P<date>.*?)[\s\pZT,@_-]+)??(?P<hour>\d{1,2})$"
_TAIL = (
    r"(?i)^(?:(?P<minute>[0-5]?\d)(?::(?P<second>[0-5]?\d|60)(?:[.,:](?P<fraction>\d+))?)?[\s\pZ]*"
    r"(?:(?P<half>[ap])\.?[\s\pZ]?m?\.?|h(?:rs?|oras)?\.?)?\s*(?P<zone>z|utc|gmt|[a-z]{1,3}[sde]t|msk)?\s*"
    r"(?:(?P<sign>[-+−])(?P<zone_hour>[01]?\d):?(?P<zone_minute>[0-5]\d)?)?\s*(?:\[.*\]|\(.*\)|[a-z]{3,4})?)?\s*$"
)
_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[APap][Mm])?"
# Rarer spellings, each rewritten as a date followed by a time with colons.
_RESPELLINGS = (
    (r"^\s*(\d{8})[T _-]?(\d\d)(\d\d)(\d\d)", r"\1 \2:\3:\4"),
    (r"^\s*(\d{8})[T _-]?(\d\d)(\d\d)\s*$", r"\1 \2:\3"),
    (r"^([^:]*[ T]\d{1,2})\.(\d\d)\.(\d\d(?:[.,]\d+)?(?: ?[APap][Mm])?)$", r"\1:\2:\3"),
    (r"^([^:]*\d[ T]\d{1,2}|\d{1,2}) ?h ?(\d\d)$", r"\1:\2"),
    (r"^([^:]*\d[ T]\d{1,2})\.(\d\d)$", r"\1:\2"),
    (r"(?i)^((?:[^:]* )?\d{1,2}) ?([ap]\.?m\.?)$", r"\1:00 \2"),
    (rf"^\s*({_CLOCK}),? +(.*\d[-/. ].*\d\d)\s*$", r"\2 \1"),
    (rf"^([A-Za-z, ]+\d{{1,2}}) ({_CLOCK}(?: [A-Z]+| [-+]\d{{4}})?) (\d{{4}})$", r"\1 \3 \2"),
    (r"^(\d{1,2}[-/]?[A-Za-z]{3}[-/]?\d{2,4}):", r"\1 "),
)


@dataclass(frozen=True)
class Stamps:
    """What each cell says: its day and its time of day (NaT if absent), and seconds ahead of UTC (or NaN)."""

    day: np.ndarray
    clock: np.ndarray
    offset: np.ndarray | None = None

    @property
    def moments(self) -> np.ndarray:
        return self.day + self.clock


def read_stamps(column: pd.Series, order: str | None = None) -> Stamps:
    """`order` is a key of `dates.ORDERS`. Without it, the dates must show their own order."""
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        wall = column.dt.tz_localize(None)
        offset = (wall - column.dt.tz_convert(None)).dt.total_seconds()
        return _split(wall.to_numpy("datetime64[us]"), offset.to_numpy())
    if column.dtype.kind == "M":
        return _split(column.to_numpy("datetime64[us]"))
    few = written(sample(column))
    if number_share(few) > 0.5:
        if stamps := _from_numbers(to_numbers(column, grouped=False)):
            return stamps
        column = column.astype("str").str.removesuffix(".0")
        few = sample(column)
    return _from_iso(as_text(column), as_text(few)) or _from_text(column, as_text(few), order)


def read_clock(column: pd.Series) -> Stamps:
    """A column of times of day, also as 1343, 134300, 13.43 or a spreadsheet's fraction of a day."""
    if column.dtype.kind == "m":
        seconds = column.dt.total_seconds().to_numpy()
    elif number_share(few := written(sample(column))) <= 0.5:
        return read_stamps(column, ANY_ORDER)
    else:
        values = to_numbers(column, grouped=False)
        widths = few.astype("str").str.strip().str.removesuffix(".0").str.len()
        largest = np.nanquantile(values, 0.99)
        if largest <= 1 and (values % 1 > 0).any():
            seconds = np.round(values * DAY_SECONDS)
        elif (values % 1 > 0).any():
            # 9.05 is five past nine, unless other cells show that these are decimal hours.
            hour, minute = np.divmod(np.round(values * 100, 6), 100)
            seconds = hour * 3600 + minute * 60 + (np.nan if ((minute >= 60) | (minute % 1 > 0)).any() else 0)
        else:
            hour, rest = np.divmod(values * (100 if widths.max() <= 4 else 1), 10_000)
            minute, second = np.divmod(rest, 100)
            valid = (minute < 60) & (second < 60) & (widths.max() > 2)
            seconds = np.where(valid, hour * 3600 + minute * 60 + second, np.nan)
    clock = microseconds(np.where((seconds >= 0) & (seconds <= DAY_SECONDS), seconds, np.nan))
    return Stamps(np.full(len(column), "NaT", "datetime64[us]"), clock)


def read_joined(time: pd.Series, date: pd.Series | None, order: str | None) -> Stamps:
    """`time` alone or, with a `date`, the day of one column and the time of day of the other."""
    if date is None:
        return read_stamps(time, order)
    clock = read_clock(time)
    return Stamps(read_stamps(date, order).day, clock.clock, clock.offset)


def microseconds(seconds: np.ndarray) -> np.ndarray:
    return np.round(seconds * 1e6).astype("timedelta64[us]")


def _split(moments: np.ndarray, offset: np.ndarray | None = None) -> Stamps:
    day = (moments.view(np.int64) // _DAY_MICROSECONDS * _DAY_MICROSECONDS).view("datetime64[us]")
    clock = moments - day
    first, end = np.array([str(YEARS.start), str(YEARS.stop)], "datetime64[us]").view(np.int64)
    unknown = (moments.view(np.int64) < first) | (moments.view(np.int64) >= end)
    day[unknown] = "NaT"
    return Stamps(day, clock, offset)


def _from_numbers(values: np.ndarray) -> Stamps | None:
    """The size of the numbers tells a spreadsheet's days from Unix seconds, milliseconds and so on."""
    typical, epoch = np.nanmedian(values), np.datetime64(0, "us")
    if _SERIALS[0] < typical < _SERIALS[1]:
        days = np.where((values > _SERIALS[0]) & (values < _SERIALS[1]), values - _SERIAL_OF_1970, np.nan)
        return _split(epoch + microseconds(np.round(days * DAY_SECONDS)))
    for unit in (1, 1e3, 1e6, 1e9):
        if _UNIX_SECONDS[0] < typical / unit < _UNIX_SECONDS[1]:
            seconds = np.where((values > 0) & (values / unit < _UNIX_SECONDS[1]), values / unit, np.nan)
            return _split(epoch + microseconds(seconds), np.zeros(len(values)))
    return None


def _from_iso(text: pa.ChunkedArray, few: pa.ChunkedArray) -> Stamps | None:
    """The fast way, for a column that is ISO 8601 throughout, with offsets of one length or with none."""
    if not len(few) or pc.min(pc.binary_length(text)).as_py() < len("2000-01-01 00:00"):
        return None
    suffix = re.search(r"(?<=:\d\d)[.\d]*(Z|[-+][\d:]+)$", few[0].as_py())
    kind = pa.timestamp("us", "UTC" if suffix else None)
    with suppress(pa.ArrowInvalid):
        few.cast(kind)  # a cast that fails is slow, so a few cells go first
        moments = np.asarray(text.cast(kind))
        if not suffix:
            return _split(moments)
        wall = np.asarray(pc.utf8_slice_codeunits(text, 0, -len(suffix[1])).cast(pa.timestamp("us")))
        offset = (wall - moments) / np.timedelta64(1, "s")
        return None if (offset % 60 > 0).any() else _split(wall, offset)
    return None


def _from_text(column: pd.Series, few: pa.ChunkedArray, order: str | None) -> Stamps:
    """Cut each cell at its first colon. Both halves then repeat often, and each is parsed only once."""
    text = as_text(column).fill_null("")
    for pattern, replacement in _RESPELLINGS:
        if matches(few, pattern).any():
            text = pc.replace_substring_regex(text, pattern, replacement)
    halves = pc.split_pattern(text, ":", max_splits=1).combine_chunks()
    pieces = halves.values.dictionary_encode()
    codes, ends = np.asarray(pieces.indices), np.asarray(halves.offsets)
    timed = np.diff(ends) == 2
    head_of, heads = _used(codes[ends[:-1]] * 2 + timed)
    tail_of, tails = _used(np.where(timed, codes[ends[1:] - 1] + 1, 0))

    head_text = pieces.dictionary.take(heads // 2)
    head = extract(pc.utf8_trim_whitespace(head_text), _HEAD)
    dates = pc.if_else(heads % 2 == 1, head["date"], head_text).dictionary_encode(null_encoding="encode")
    day = read_dates(dates.dictionary.to_pylist(), order, column.name)[np.asarray(dates.indices)]
    tail = extract(pieces.dictionary.take(pa.array(tails - 1, mask=tails == 0)), _TAIL)

    hour = floats(head["hour"])[head_of]
    if tail["half"].null_count < len(tails):
        morning, afternoon = (matches(tail["half"], letter)[tail_of] for letter in ("[aA]", "[pP]"))
        hour += 12.0 * (afternoon & (hour < 12)) - 12.0 * (morning & (hour == 12))
    fraction = floats(tail["fraction"]) / 10.0 ** floats(pc.utf8_length(tail["fraction"]))
    past_hour = 60 * floats(tail["minute"]) + np.nan_to_num(floats(tail["second"])) + np.nan_to_num(fraction)
    seconds = 3600 * hour + past_hour[tail_of]
    seconds[seconds > DAY_SECONDS] = np.nan

    offset = 3600 * floats(tail["zone_hour"]) + 60 * np.nan_to_num(floats(tail["zone_minute"]))
    offset[matches(tail["sign"], "[-−]")] *= -1
    offset[np.isnan(offset) & matches(tail["zone"], "(?i)^(z|utc|gmt)$")] = 0
    return Stamps(day[head_of], microseconds(seconds), None if np.isnan(offset).all() else offset[tail_of])


def _used(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `np.unique` with its inverse first, for small whole numbers and without sorting."""
    present = np.bincount(codes) > 0
    return (np.cumsum(present) - 1)[codes], np.flatnonzero(present)
