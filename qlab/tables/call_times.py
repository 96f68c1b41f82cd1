"""A call's time on the centre's wall clock, and its lengths of time in seconds."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from qlab.tables.cells import as_text, extract, floats, matches, sample, squash, words
from qlab.tables.dates import DateOrderError
from qlab.tables.numbers import to_numbers
from qlab.tables.times import microseconds, read_joined

_SECONDS_IN = {
    r"ms|millis\w*|miliseg\w*": 0.001,
    r"s|secs?|seconds?|segs?|segundos?": 1.0,
    r"mins?|minutes?|minutos?": 60.0,
    r"h|hours?|horas?": 3600.0,
}
# Spreadsheets and databases put a day of 1899 or 1900 before a bare length of time.
_LENGTH = (
    r"(?i)^\s*(?:(?P<day>\d+) days?,? |(?:1899|1900|1970)-\d\d-\d\d[ T]|PT)?"
    r"(?:(?P<hour>\d+) ?[:h] ?)??(?:(?P<minute>\d+) ?(?::|min|m) ?)?"
    r"(?:(?P<second>\d+(?:\.\d+)?) ?(?:s|secs?|seg|seconds)?)?\s*$"
)


def check_timezone(timezone: str | None) -> ZoneInfo | None:
    if not timezone:
        return None
    try:
        return ZoneInfo(str(timezone))
    except (KeyError, ValueError, OSError):
        # The zone whose name merely looks nearest, US/Eastern for Seattle, would shift every call.
        wanted = squash(timezone)
        known = [name for name in available_timezones() if wanted in map(squash, (name, name.split("/")[-1]))]
        hint = f"Did you mean {min(known)!r}?" if known else "Give a name such as 'Atlantic/Canary'."
        raise ValueError(f"There is no time zone {timezone!r}. {hint}") from None


def wall_clock(
    time: pd.Series, date: pd.Series | None, order: str | None, zone: ZoneInfo | None
) -> np.ndarray:
    """Naive datetime64[us] values, with NaT for a cell that is no time.

    Only times that carry an offset are converted. The others are already the wall clock and are never
    placed in a zone, which is why the hours that a clock change skips or repeats lose no calls.
    """
    try:
        stamps = read_joined(time, date, order)
    except DateOrderError as error:
        raise ValueError(
            f'{error} Pass columns={{"date_order": "dmy"}}, or the same with mdy or ymd.'
        ) from None
    if zone and time.dtype.kind == "O":
        _check_zone_letters(time, zone)
    moments, offset = stamps.moments, stamps.offset
    if offset is None and {"utc", "gmt"} & set(words(time.name)):
        offset = np.zeros(len(moments))
    if offset is None or np.isnan(offset).all():
        return moments
    if zone is None:
        # One offset, or two an hour apart, is a local clock. UTC alone is how databases store any clock.
        has_place = "/" in str(getattr(time.dtype, "tz", "")).removeprefix("Etc/")
        if not has_place and (
            not np.nan_to_num(offset).any() or np.nanmax(offset) - np.nanmin(offset) > 3600
        ):
            raise ValueError(
                f"Column {time.name!r} is in UTC or in several zones, so the centre's own clock is unknown. "
                'Name its time zone, as in timezone="America/New_York" (or "UTC" to keep UTC).'
            )
        return moments
    local = pd.DatetimeIndex(moments - microseconds(offset), tz="UTC").tz_convert(zone).tz_localize(None)
    return np.where(np.isnan(offset), moments, local.to_numpy())


def _check_zone_letters(time: pd.Series, zone: ZoneInfo) -> None:
    """Letters such as CST stand for several offsets, so they can confirm a zone but not be converted."""
    letters = extract(as_text(sample(time)), r"^[^+]*:[\d:.]+ ?(?:[AP]M )?(?P<zone>[A-Z]{1,3}[SDE]T)\b")[
        "zone"
    ]
    own = {zone.tzname(datetime(2020, month, 15)) for month in (1, 7)}
    if foreign := set(letters.drop_null().to_pylist()) - own:
        raise ValueError(
            f"Column {time.name!r} is marked {min(foreign)}, which is not the clock of {zone.key}. "
            "Leave the time zone out to keep the times as they are written."
        )


def read_seconds(column: pd.Series, decimal: str | None) -> np.ndarray:
    """Numbers in the unit that the column's name gives (or seconds), h:mm:ss, m:ss, or "1m 15s"."""
    if column.dtype.kind == "m":
        seconds = column.dt.total_seconds().to_numpy()
    elif column.dtype.kind in "OM" and matches(as_text(sample(column)), r"\d ?[:hmsHMS]").any():
        codes, cells = pd.factorize(column.astype("str"))
        parts = np.array([floats(part) for part in extract(as_text(pd.Series(cells)), _LENGTH).values()])
        lengths = np.where(np.isnan(parts).all(axis=0), np.nan, [86_400, 3600, 60, 1] @ np.nan_to_num(parts))
        seconds = np.append(lengths, np.nan)[codes]
    else:
        units = (
            size for unit, size in _SECONDS_IN.items() if re.fullmatch(unit, ["", *words(column.name)][-1])
        )
        seconds = to_numbers(column, decimal) * next(units, 1.0)
    return np.where((seconds >= 0) & (seconds < np.inf), seconds, np.nan)
