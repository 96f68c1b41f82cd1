"""Calendar dates in English or Spanish, with the order of day and month taken from the whole column."""

import datetime
import re

import numpy as np

from qlab.tables.cells import words

ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
ANY_ORDER = "any"  # for asking whether cells are dates at all
YEARS = range(1971, 2200)  # 1900-01-01, 1970-01-01 and 9999-12-31 stand for "unknown"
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
    r"de|del|of|at|a|las?|st|nd|rd|th|[年月日]|(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?"
    r"|lun(es)?|martes|mie(rcoles)?|jue(ves)?|vie(rnes)?|sab(ado)?|dom(ingo)?"
)


class DateOrderError(ValueError):
    """The dates can be read in more than one order. Callers add how their user can settle it."""


def read_dates(texts: list[str | None], order: str | None, name: object) -> np.ndarray:
    """The distinct `texts` as datetime64[us], with NaT for what is no date."""
    readings = np.array([_readings(text or "") for text in texts], "datetime64[D]").reshape(-1, len(ORDERS))
    if order == ANY_ORDER:
        dates = np.fmin.reduce(readings, axis=1)
    else:
        dates = readings[:, list(ORDERS).index(order) if order else _evident_order(readings, texts, name)]
    return dates.astype("datetime64[us]")


def _readings(text: str) -> list[datetime.date | None]:
    """The date under each of ORDERS. Most spellings leave no choice, and give one date three times."""
    parts = [word for word in words(text) if not _FILLER.fullmatch(word)]
    if len(parts) == 1 and len(digits := parts[0]) == 8 and digits.isdecimal():
        year_first = _date(digits[:4], digits[4:6], digits[6:])
        parts = [digits[:4], digits[4:6], digits[6:]] if year_first else [digits[:2], digits[2:4], digits[4:]]
    if len(parts) == 4 and parts[0] == "mar":  # Tuesday in Spanish
        del parts[0]
    if len(parts) != 3:
        return [None] * 3
    first, second, third = parts
    if len(first) == 4 and first.isdecimal():
        return [_date(first, second, third)] * 3
    if first in _MONTHS:
        return [_date(third, first, second)] * 3
    if second in _MONTHS:
        return [_date(third, second, first)] * 3
    padded = len(first) == len(second) == len(third) == 2
    return [_date(third, second, first), _date(third, first, second), _date(*parts) if padded else None]


def _date(year: str, month: str, day: str) -> datetime.date | None:
    try:
        full_year = int(year) if len(year) != 2 else int(year) + (2000 if int(year) < 69 else 1900)
        date = datetime.date(full_year, _MONTHS.get(month) or int(month), int(day))
    except (ValueError, OverflowError):
        return None
    return date if date.year in YEARS else None


def _evident_order(readings: np.ndarray, texts: list[str | None], name: object) -> int:
    readable = ~np.isnat(readings)
    open_rows = readable.any(axis=1) & ~(readings == readings[:, :1]).all(axis=1)
    if not open_rows.any():
        return 0
    # 21/01/22 may start with its year, but not in a column where that "year" changes faster than the other.
    years = [len(np.unique(readings[readable[:, i], i].astype("datetime64[Y]"))) for i in range(3)]
    if not readable[open_rows, 2].all() or years[2] > max(years[:2]):
        orders = [0, 1]
    else:
        orders = [2] if years[2] < max(years[:2]) else [0, 1, 2]
    open_rows &= readable[:, orders].any(axis=1)
    fitting = [order for order in orders if readable[open_rows, order].all()]
    if not fitting:
        day_first, month_first = (texts[np.argmax(open_rows & ~readable[:, order])] for order in (1, 0))
        raise DateOrderError(
            f"Column {name!r} mixes day-first dates ({day_first!r}) with month-first ones ({month_first!r})."
        )
    differs = open_rows & (readings[:, fitting] != readings[:, fitting[:1]]).any(axis=1)
    if differs.any():
        row = int(differs.argmax())
        options = " or ".join(f"{readings[row, i]} ({list(ORDERS.values())[i]})" for i in fitting)
        raise DateOrderError(
            f"The order of day and month in column {name!r} is ambiguous: {texts[row]!r} may be {options}."
        )
    _check_half_converted(readings[:, fitting[0]], open_rows, texts, name)
    return fitting[0]


def _check_half_converted(
    dates: np.ndarray, as_text: np.ndarray, texts: list[str | None], name: object
) -> None:
    """A spreadsheet set to the other order swaps the dates that it can read, and leaves the rest as text."""
    day = (dates - dates.astype("datetime64[M]")).astype(int) + 1
    converted = np.array([bool(re.match(r"\s*\d{4}-", text or "")) for text in texts]) & ~np.isnat(dates)
    if converted.any() and (day[converted] <= 12).all() and (day[as_text] > 12).all():
        months = dates.astype("datetime64[M]")
        if set(months[converted].tolist()) - set(months[as_text].tolist()):
            raise ValueError(
                f"Column {name!r} has dates such as {texts[converted.argmax()]!r} up to the 12th and text "
                f"such as {texts[as_text.argmax()]!r} after it, so a spreadsheet has probably swapped day "
                "and month in the first kind. Use the original export."
            )
