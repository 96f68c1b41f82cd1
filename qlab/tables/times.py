"""Dates, times and lengths of time as people write them, and the clock that they are on.

A log has far fewer distinct days and times of day than rows, so each is parsed once. That is several times
as fast as `pandas.to_datetime`, and Arrow's `strptime` takes no fractions of a second.

A log's zone is a name, None if nothing shows it, or the local offsets that its file had. An offset alone
would not tell another zone from the same one in summer, so each is kept with a time at which it held.
"""

import datetime
import re
from contextlib import suppress
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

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
    without_blanks,
    words,
)

ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
ANY_ORDER = "any"  # for asking whether cells are dates at all
SECOND, DAY = np.timedelta64(1_000_000, "us"), np.timedelta64(86_400_000_000, "us")
NAME_THE_ZONE = {"timezone": "America/New_York"}
ZONE_HINT = "Name the centre's own time zone; New York is only an example."
_YEARS = range(1971, 2200)  # 1900-01-01, 1970-01-01 and 9999-12-31 stand for "unknown"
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
_FILLER = re.compile(
    "del?|a|las?|at|st|nd|rd|th|(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?"
    "|lunes|martes|miercoles|jueves|viernes|sabado|domingo"
)
# A cell before and after its first colon, as in "13/01/2022 1" and "43:05 PM -05:00".
_HEAD = r"(?s)^\s*(?:(?P<date>.*?)[\s\pZT,@_-]+)??(?P<hour>\d{1,2})$"
_TAIL = (
    r"(?i)^(?P<minute>[0-5]?\d)(?::(?P<second>[0-5]?\d(?:[.,]\d+)?))?[\s\pZ]*"
    r"(?:(?P<half>[ap])\.?[\s\pZ]?m\.?|h)?\s*(?P<utc>z|utc|gmt)?"
    r"(?:(?P<sign>[-+−])(?P<zone_hour>[01]?\d):?(?P<zone_minute>[0-5]\d)?(?: ?[\[(].*)?)?"
    r"\s*(?:[a-z]{1,3}[sde]t)?\s*$"
)
_COMPACT = r"^\s*(\d{8})[T _]?(\d\d)(\d\d)(\d\d)"  # 20210313081502
_SECONDS_IN = {r"ms|mill?is\w*": 0.001, r"mins?|minut[eo]s?": 60, r"h|hours?|horas?": 3600}


class TimeParts(NamedTuple):
    day: np.ndarray  # NaT where a cell has none, like `clock`
    clock: np.ndarray
    offset: np.ndarray | None = None  # ahead of UTC, or None if no cell has one
    order: str | None = None  # of day and month, where the dates needed one


def read_times(column: pd.Series) -> np.ndarray:
    """Moments, dates or months as datetime64[us], in UTC where they have an offset. NaT for other cells."""
    day, clock, offset, _ = read_parts(column)
    times = np.where(np.isnat(clock), day, day + clock)
    return times if offset is None else np.where(np.isnat(offset), times, times - offset)


def holds_dates(column: pd.Series) -> bool:
    """Whether most cells are dates, moments or months. Numbers never are."""
    few = without_blanks(sample(column))
    if few.dtype.kind != "O" or few.empty or number_share(few) > 0.5:
        return few.dtype.kind == "M"
    return bool(np.isnat(read_parts(few, ANY_ORDER).day).mean() < 0.5)


def read_parts(column: pd.Series, order: str | None = None) -> TimeParts:
    """`order` is a key of ORDERS or a `strptime` format. Without it, the dates must show their own order."""
    if order and "%" in order and column.dtype.kind != "M":
        cells = as_text(column).to_pandas().str.strip()
        column = pd.to_datetime(cells, format=order, errors="coerce", utc="%z" in order)
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        wall = column.dt.tz_localize(None)
        return _from_timestamps(wall, (wall - column.dt.tz_convert(None)).to_numpy("timedelta64[us]"))
    if column.dtype.kind == "M":
        return _from_timestamps(column)
    if number_share(without_blanks(sample(column))) > 0.5:
        if parts := _from_numbers(to_numbers(column, grouped=False)):
            return parts
        column = column.astype("str").str.removesuffix(".0")
        column = column.mask(column.str.len() % 2 == 1, "0" + column)  # 050113 as a number is 50113
    text, few = as_text(column), as_text(sample(column))
    if len(few) and matches(few, r"^\d{4}-\d\d-\d\d[ T]\d\d:[\d:.]+Z?$").all():
        in_utc = few[0].as_py().endswith("Z")
        with suppress(pa.ArrowInvalid):
            if pc.min(pc.binary_length(text)).as_py() > len("2000-01-01"):  # Arrow would make it midnight
                moments = np.asarray(text.cast(pa.timestamp("us", "UTC" if in_utc else None)))
                return _from_timestamps(moments, np.zeros(len(text), SECOND.dtype) if in_utc else None)
    if matches(few, _COMPACT).any():
        text = pc.replace_substring_regex(text, _COMPACT, r"\1 \2:\3:\4")
    return _from_text(text.fill_null("").combine_chunks(), order, column.name)


def read_clock(column: pd.Series) -> TimeParts:
    """A column of times of day, also as 1343, 134300 or a spreadsheet's fraction of a day, but not 13."""
    if number_share(without_blanks(sample(column))) > 0.5:
        days = to_numbers(column, grouped=False)
        if np.nanquantile(days, 0.99) <= 1 and (days % 1 > 0).any():
            seconds = np.where((days >= 0) & (days <= 1), np.round(days * (DAY / SECOND)), np.nan)
            return TimeParts(np.full(len(column), "NaT", "datetime64[us]"), _timedeltas(seconds))
        text = column.astype("str").str.extract(r"^\s*(\d+)(?:\.0)?\s*$")[0]
        digits = text.str.len().max()
        text = text.str.zfill(4) + "00" if digits <= 4 else text.str.zfill(6)
        text = text.where(text.notna() & (2 < digits <= 6))
        column = text.str.replace(r"(..)(..)(..)", r"\1:\2:\3", regex=True)
    return read_parts(column, ANY_ORDER)


def read_seconds(column: pd.Series, decimal: str | None = ".") -> np.ndarray:
    """Numbers in the unit that the column's name gives (or seconds), h:mm:ss, m:ss, or "1m 15s"."""
    if column.dtype.kind == "m":
        seconds = column.to_numpy() / SECOND
    elif column.dtype.kind in "OM" and matches(as_text(sample(column)), r"\d ?[:hmsHMS]").any():
        codes, cells = pd.factorize(column.astype("str").str.strip())
        cells = cells.str.replace(r"^\d{4}-\d\d-\d\d[ T]", "", regex=True)  # a spreadsheet's day of 1899
        cells = cells.str.replace(r"^(\d+):([\d.]+)$", r"\1m \2s", regex=True)
        cells = cells.str.replace(r"^([\d.]+)$|([\d.]+) ?(?:secs|seg\w*)$", r"\1\2s", regex=True)
        seconds = np.append(pd.to_timedelta(cells, errors="coerce").total_seconds(), np.nan)[codes]
    else:
        seconds = to_numbers(column, decimal)
        for unit, size in _SECONDS_IN.items():
            if re.search(rf"\b({unit})$", " ".join(words(column.name))):
                seconds *= size
    seconds[(seconds < 0) | (seconds == np.inf)] = np.nan
    return seconds


def _timedeltas(seconds: np.ndarray) -> np.ndarray:
    return np.round(np.clip(seconds, -1e12, 1e12) * 1e6).astype(SECOND.dtype)  # a stray number may overflow


def _without_placeholders(moments: pd.Series | np.ndarray) -> np.ndarray:
    """As datetime64[us], with NaT outside `_YEARS`."""
    values = np.array(moments, "datetime64[us]")
    first, end = np.array([str(_YEARS.start), str(_YEARS.stop)], values.dtype).view(np.int64)
    values[(values.view(np.int64) < first) | (values.view(np.int64) >= end)] = "NaT"
    return values


def _from_timestamps(moments: pd.Series | np.ndarray, offset: np.ndarray | None = None) -> TimeParts:
    """A placeholder day keeps its time of day, since spreadsheets date bare times to 1899."""
    moments = np.asarray(moments, "datetime64[us]")
    day = pd.DatetimeIndex(moments).floor("D").to_numpy()
    return TimeParts(_without_placeholders(day), moments - day, offset)


def _from_numbers(values: np.ndarray) -> TimeParts | None:
    """The size of the numbers tells a spreadsheet's days from Unix seconds, milliseconds and so on."""
    typical = np.median(values[values > 0]) if (values > 0).any() else 0
    if 29_000 < typical < 73_000:  # 1979 to 2099
        return _from_timestamps(np.datetime64("1899-12-30") + _timedeltas(np.round(values * (DAY / SECOND))))
    for per_second in (1, 1e3, 1e6, 1e9):
        if 6e8 < typical / per_second < 4.1e9:  # 1989 to 2099
            moments = np.datetime64(0, "us") + _timedeltas(values / per_second)
            return _from_timestamps(moments, np.zeros(len(values), SECOND.dtype))
    return None


def _from_text(text: pa.Array, order: str | None, name: object) -> TimeParts:
    """Each cell is cut at its first colon, and only the distinct heads and tails are parsed."""
    halves = pc.split_pattern(text, ":", max_splits=1)
    ends = np.asarray(halves.offsets)
    heads, tails = (halves.values.take(at).dictionary_encode() for at in (ends[:-1], ends[1:] - 1))
    head_of, tail_of = np.asarray(heads.indices), np.asarray(tails.indices)
    head, tail = extract(heads.dictionary, _HEAD), extract(tails.dictionary, _TAIL)
    has_hour = np.bincount(head_of[np.diff(ends) == 2], minlength=len(heads.dictionary)) > 0
    dates = pc.if_else(has_hour, head["date"], heads.dictionary).fill_null("").dictionary_encode()
    days, order = _read_dates(dates.dictionary.to_pylist(), order, name)

    hour = np.where(has_hour, floats(head["hour"]), np.nan)[head_of]
    morning, afternoon = (matches(tail["half"], letter)[tail_of] for letter in ("[aA]", "[pP]"))
    hour += 12.0 * (afternoon & (hour < 12)) - 12.0 * (morning & (hour == 12))
    second = floats(pc.replace_substring(tail["second"], ",", "."))
    past_hour = 60 * floats(tail["minute"]) + np.nan_to_num(second)
    seconds = 3600 * hour + past_hour[tail_of]
    seconds[seconds > DAY / SECOND] = np.nan

    offset = 3600 * floats(tail["zone_hour"]) + 60 * np.nan_to_num(floats(tail["zone_minute"]))
    offset[matches(tail["sign"], "[-−]")] *= -1
    offset[np.isnan(offset) & matches(tail["utc"], ".")] = 0
    offsets = None if np.isnan(offset).all() else _timedeltas(offset)[tail_of]
    return TimeParts(days[np.asarray(dates.indices)][head_of], _timedeltas(seconds), offsets, order)


def _read_dates(texts: list[str], order: str | None, name: object) -> tuple[np.ndarray, str | None]:
    """The days, in the one order that fits them all. Most spellings leave no choice, and need no order."""
    parts = [_date_parts(text) for text in texts]
    readings = {each: [_date(three, each) for three in parts] for each in ORDERS}
    days = pd.DataFrame(readings, texts, dtype="datetime64[us]")
    unsure = days[days.ne(days["dmy"], axis=0).any(axis=1)].dropna(how="all")
    if order == ANY_ORDER or unsure.empty:
        return days.min(axis=1).to_numpy(), order
    unsure = unsure if order == "ymd" else _without_unlikely_years(unsure)
    fitting = unsure.dropna(axis=1)
    if order and (order in fitting or fitting.empty):
        return days[order].to_numpy(), order
    if fitting.empty:
        examples = f"{unsure['mdy'].isna().idxmax()!r} and {unsure['dmy'].isna().idxmax()!r}"
        raise ValueError(f"Column {name!r} mixes day-first and month-first dates, such as {examples}.")
    order = _only_order(fitting, order, name)
    # A spreadsheet set to the other order swaps the dates that it can read, and leaves the rest as text.
    converted = days["dmy"][days.index.str.match(r"\s*\d{4}-")]
    if converted.dt.day.max() <= 12 < fitting[order].dt.day.min():
        raise ValueError(
            f"Column {name!r} has dates such as {converted.index[0]!r} up to the 12th and text after it, so "
            "a spreadsheet has probably swapped day and month. Use the original export."
        )
    return days[order].to_numpy(), order


def _without_unlikely_years(readings: pd.DataFrame) -> pd.DataFrame:
    """21/01/22 may start with its year, unless the first number takes more values than the last."""
    years = {each: readings[each].dt.year.nunique() for each in ORDERS}
    if years["ymd"] > max(years["dmy"], years["mdy"]) > 0:
        return readings.drop(columns="ymd").dropna(how="all")
    return readings


def _only_order(fitting: pd.DataFrame, unfitting: str | None, name: object) -> str:
    """Ask if the orders that fit give different days, or the user gave an `unfitting` one."""
    differs = fitting.ne(fitting.iloc[:, 0], axis=0).any(axis=1)
    if not unfitting and not differs.any():
        return fitting.columns[0]
    text = differs.idxmax()
    ways = " or ".join(f"{day:%Y-%m-%d} ({ORDERS[each]})" for each, day in fitting.loc[text].items())
    fault = f"not {ORDERS[unfitting]}" if unfitting else "ambiguous"
    advice = ({"columns": {"date_order": each}} for each in fitting)
    raise InputError(f"The dates in column {name!r} are {fault}: {text!r} may be {ways}.", *advice)


def _date_parts(text: str) -> list[str]:
    """Day, month and year as they were written. A month alone gets its first day."""
    parts = [word for word in words(text) if not _FILLER.fullmatch(word)]
    for layout in (r"(\d\d)(\d\d)((?:19|20)?\d\d)", r"(\d{4})(\d\d)(\d\d)"):  # no month is 19 or 20
        if compact := re.fullmatch(layout, " ".join(parts)):
            return list(compact.groups())
    years = [part for part in parts if re.fullmatch(r"\d{4}", part)]
    return [*years, *set(parts) - set(years), "1"] if years and len(parts) == 2 else parts


def _date(parts: list[str], order: str) -> datetime.date | None:
    """A year in front, or a month's name, settles the order."""
    if len(parts) != 3:
        return None
    if len(parts[0]) == 4 and parts[0].isdecimal():
        order = "ymd"
    elif parts[0] in _MONTHS or parts[1] in _MONTHS:
        order = "mdy" if parts[0] in _MONTHS else "dmy"
    year, month, day = (parts[order.index(letter)] for letter in "ymd")
    try:
        century = 0 if len(year) != 2 else 2000 if int(year) < 69 else 1900
        date = datetime.date(century + int(year), _MONTHS.get(month) or int(month), int(day))
    except (ValueError, OverflowError):
        return None
    return date if date.year in _YEARS else None


def read_wall_clock(
    time: pd.Series, date: pd.Series | None, order: str | None, timezone: str | None
) -> tuple[np.ndarray, str | None, str | None]:
    """Naive datetime64[us] values, the zone whose clock they are on if that is known, and the dates' order.

    With a `date`, `time` is the time of day. Only times that carry an offset are converted. The others are
    never placed in a zone, which is why the hours that a clock change skips or repeats lose no calls.
    """
    in_utc = {"utc", "gmt"} & set(words(time.name))
    if date is None and not in_utc and isinstance(time.dtype, np.dtypes.DateTime64DType):
        return _without_placeholders(time), timezone, None
    parts = read_parts(time if date is None else date, order)
    _, clock, offset, _ = parts if date is None else read_clock(time)
    moments = parts.day + clock
    if timezone and offset is None and time.dtype.kind == "O":
        _check_zone_letters(time, timezone)
    if offset is None and in_utc:
        offset = np.zeros(len(moments), SECOND.dtype)
    if offset is None or np.isnat(offset).all():
        return moments, timezone, parts.order
    return *_without_offsets(moments, offset, time, timezone), parts.order


def _without_offsets(
    moments: np.ndarray, offset: np.ndarray, column: pd.Series, timezone: str | None
) -> tuple[np.ndarray, str]:
    """The moments on the clock of `timezone` or, without one, on the local clock that their offsets show."""
    if not timezone and is_place(getattr(column.dtype, "tz", None)):
        timezone = str(column.dt.tz)
    if timezone:
        return np.where(np.isnat(offset), moments, from_utc(moments - offset, timezone)), timezone
    examples = pd.Series(moments).groupby(offset).first().dropna()
    zone = " and ".join(f"{at:%Y-%m-%d %H:%M} {datetime.timezone(ahead)}" for ahead, at in examples.items())
    # UTC alone is how databases store any clock, so it does not show the centre's.
    if (examples.index == pd.Timedelta(0)).all() or not share_a_clock(zone):
        raise InputError(
            f"Column {column.name!r} is in UTC or in several zones, so the centre's clock is unknown. "
            f"{ZONE_HINT}",
            NAME_THE_ZONE,
            {"timezone": "UTC"},
        )
    return moments, zone


def from_utc(moments: np.ndarray, timezone: str) -> np.ndarray:
    """Naive times in UTC as naive times on the clock of `timezone`."""
    return pd.DatetimeIndex(moments, tz="UTC").tz_convert(timezone).tz_localize(None).to_numpy()


def _check_zone_letters(time: pd.Series, timezone: str) -> None:
    """Letters such as CST stand for several offsets, so they can confirm a zone but cannot be converted."""
    letters = extract(as_text(sample(time)), r":[\d:.,]+ ?(?:[AP]M )?(?P<zone>[A-Z]{1,3}[SDE]T)\b")["zone"]
    own = {pd.Timestamp(2020, month, 15, tz=timezone).tzname() for month in (1, 7)}
    if foreign := set(letters.drop_null().to_pylist()) - own:
        raise ValueError(
            f"Column {time.name!r} is marked {min(foreign)}, which is not the clock of {timezone}. "
            "Leave the time zone out to keep the times as they are written."
        )


def convert_clock(times: pd.Series, own_zone: str | None, zone: str | None, stated: bool) -> pd.Series:
    """Naive times on the clock of `zone`, or an error where that cannot be known.

    `own_zone` is the zone of naive `times`. `stated` is False where `zone` came from a history.
    """
    if times.dt.tz is not None:
        own_zone = str(times.dt.tz)
    elif times.isna().all() or _is_on_clock(own_zone, zone, stated):
        return times
    # Offsets do not say when a clock changes, so nothing is converted from or to them.
    if not own_zone or not zone or _offsets(own_zone) or _offsets(zone):
        own = f"carry a time zone ({own_zone})" if own_zone else "carry no time zone"
        history = f"was in {zone}" if zone else "did not"
        raise InputError(
            f"These times {own}, and the history {history}, so they may be on different clocks. "
            f"{ZONE_HINT} Give it both to read the calls and to fit.",
            NAME_THE_ZONE,
        )
    if times.dt.tz is None:
        summer = np.ones(len(times), bool)  # for the hour that the clock repeats
        times = times.dt.tz_localize(own_zone, ambiguous=summer, nonexistent="shift_forward")
    return times.dt.tz_convert(zone).dt.tz_localize(None)


def _is_on_clock(own_zone: str | None, zone: str | None, stated: bool) -> bool:
    """Whether naive times need no converting. Those of no known zone are taken as local, never as UTC."""
    if own_zone is None:
        return stated or zone is None or is_place(zone) or bool(_offsets(zone))
    if zone is None:
        return stated or not _offsets(own_zone)
    return share_a_clock(own_zone, zone)


def share_a_clock(*zones: str | None) -> bool:
    """Whether the zones are all the same, or one place's clock fits every offset that they show."""
    examples = [example for zone in zones for example in _offsets(zone)]
    names = {zone for zone in zones if not _offsets(zone)}
    if not examples or len(names) > 1 or None in names:
        return len(set(zones)) == 1
    return any(
        all(example.astimezone(place).utcoffset() == example.utcoffset() for example in examples)
        for place in [pd.Timestamp(0, tz=name).tzinfo for name in names] or _all_places()
    )


def check_timezone(name: str | None) -> None:
    try:
        ZoneInfo(str(name or "UTC"))
    except (KeyError, ValueError, OSError):
        raise ValueError(
            f"There is no time zone {name!r}. Give a name, for example 'Europe/Madrid'."
        ) from None


def is_place(zone: object) -> bool:
    """Whether a zone is somewhere's own clock, unlike UTC or a bare offset."""
    return "/" in str(zone).removeprefix("Etc/")


def _offsets(zone: str | None) -> list[datetime.datetime]:
    """The examples in a zone such as "2024-01-18 14:00 UTC-05:00 and 2024-04-02 09:30 UTC-04:00"."""
    found = re.findall(r"(\S+ \S+) UTC(\S*)", zone or "")
    return [datetime.datetime.fromisoformat(moment + (offset or "Z")) for moment, offset in found]


@cache
def _all_places() -> list[ZoneInfo]:
    return [ZoneInfo(name) for name in available_timezones()]
