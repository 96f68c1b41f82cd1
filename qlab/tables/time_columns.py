"""Which of a log's dates and times says when a call came in."""

import re

import numpy as np
import pandas as pd

from qlab.tables.cells import as_text, listing, matches, sample, squash, words, written
from qlab.tables.dates import ANY_ORDER
from qlab.tables.numbers import number_share
from qlab.tables.times import read_clock, read_joined, read_stamps

Option = dict[str, str]  # the column for "time", and for "date" where the two are apart
_TIME_WORDS = re.compile("date|time|stamp|fecha|hora|hour|dttm|epoch|unix|^(ts|dt|t|when|dia|day)$|(ed|_)at$")
# Words that say nothing about which of a call's moments a column holds.
_PLAIN_WORDS = re.compile(
    "date|time|stamp|fecha|hora|dttm|local|utc|^(ts|dt|tm|of|de|del|la|y|and|at|dia|day)$"
)
# A call's moments by their names, from the best stand-in for its arrival to the worst.
_RECEIVED, _OPENED, _UNSPECIFIED, _UNKNOWN, _HANDLED, _LATER = range(6)
_MOMENTS = (
    (
        _LATER,
        r"clos|clear|cierre|cerrad|\bend|end\b|\bfin|updat|modif|actualiz|resol|complet|\bdue|export|load",
    ),
    (
        _LATER,
        r"scene|transport|hospital|availab|route|control|birth|nacim|edit|hang|disconn|durat|duraci|wait",
    ),
    (_LATER, r"call ?back|hold|talk|travel|total|elapsed|length|ingest|insert|extract"),
    (_RECEIVED, r"receiv|receipt|rece?p|recib|\brecv|\brcvd|queued|\bring|call ?arriv"),
    (_LATER, r"arriv|llegada|respon(?!se$)|espera"),
    (_HANDLED, r"disp|despach|assign|asigna|answer|\bentry|entered|pick|response|watch"),
    (_OPENED, r"call|llamada|crea|alarm|start|inicio|open|apertura|report|aviso|entrada|alta|regist|request"),
    (_UNSPECIFIED, r"^(|incident|incidente|event|evento|suceso)$"),
)
_DATE_PARTS = ("year|ano|anio|any", "month|mes", "day(ofmonth)?|dia(del?mes|mes)?")
_CLOCK_PARTS = ("hour|hora", "min(ute|uto)?", "sec(ond)?|segundo")


def _stem(name: str) -> str:
    return " ".join(filter(None, (_PLAIN_WORDS.sub("", word) for word in words(name))))


def _moment(name: str) -> int:
    return next((rank for rank, pattern in _MOMENTS if re.search(pattern, _stem(name))), _UNKNOWN)


def _time_kinds(column: pd.Series) -> set[str]:
    """What a column could serve as: "moment", "date", "clock", or "coarse" (a moment, if none is finer)."""
    named = bool(_TIME_WORDS.search(squash(column.name)))
    if not named and column.dtype.kind in "biuf":
        return set()
    few = written(sample(column))
    if not named and few.dtype.kind not in "Mm":
        spelt = matches(as_text(few), r"\d:\d\d|\d[-/.]\w+[-/.]\d|\d{8}T\d|\pL.* \d{4}\b")
        if 2 * spelt.sum() <= len(few) or number_share(few) > 0.5:
            return set()
    if few.empty:
        return set()
    stamps = read_stamps(few, ANY_ORDER)
    # 44582 is a spreadsheet's date, and also 04:45:82: only whole numbers that all fit a clock are one.
    numeric_clock = number_share(few) > 0.5 and not re.search("date|fecha|dia|day", squash(column.name))
    if np.isnat(stamps.day).mean() >= 0.5 or numeric_clock:
        unread = np.isnat(read_clock(few).clock).mean()
        if unread < (0.05 if numeric_clock else 0.5):
            return {"clock"}
        if np.isnat(stamps.day).mean() >= 0.5:
            return set()
    clocks = stamps.clock[~np.isnat(stamps.clock)]
    if 2 * len(clocks) < len(few):
        return {"date"}
    # Dates are often saved with midnight, or with local midnight in UTC, which has two values a year.
    if len(np.unique(clocks)) > 2 or (clocks % np.timedelta64(1, "h")).any():
        return {"moment"}
    may_be_moments = few.nunique() < 10 if clocks.any() else few.nunique() == 1 and len(column) < 10
    if may_be_moments:
        return {"date", "moment"}
    return {"date", "coarse"} if clocks.any() and stamps.offset is None else {"date"}


def join_split_times(rows: pd.DataFrame) -> pd.DataFrame:
    """Add a date made of year, month and day columns, and a time made of hour, minute and second."""
    for patterns, between in ((_DATE_PARTS, "-"), (_CLOCK_PARTS, ":")):
        found = [next((name for name in rows if re.fullmatch(part, squash(name))), "") for part in patterns]
        if not all(found if between == "-" else found[:2]):
            continue
        if any(_time_kinds(rows[name]) == {"moment"} for name in rows):
            break
        first, *others = (rows[name].astype("str").str.removesuffix(".0") for name in found if name)
        if not first.str.contains(":").any():
            joined = first.str.cat(others, between)
            rows = rows.assign(**{between.join(filter(None, found)): joined})
    return rows


def time_options(rows: pd.DataFrame, chosen: str | None) -> list[Option]:
    """The equally good ways to get the call's time, using the `chosen` column if there is one."""
    kinds = {name: _time_kinds(rows[name]) for name in rows}
    if chosen and kinds[chosen] <= {"moment"}:
        return [{"time": chosen}]
    if chosen:  # the others can only supply the half that it lacks
        lacking = {"clock"} if "date" in kinds[chosen] else {"date"}
        kinds = {name: kind if name == chosen else kind & lacking for name, kind in kinds.items()}
    moments, dates, clocks, coarse = (
        [name for name in rows if kind in kinds[name]] for kind in ("moment", "date", "clock", "coarse")
    )
    pairs = [{"date": date, "time": clock} for date in dates for clock in clocks]
    pairs = [pair for pair in pairs if _stem(pair["date"]) == _stem(pair["time"])] or pairs
    paired = {pair["date"] for pair in pairs if _moment(pair["time"]) != _LATER}
    for options in (
        [*pairs, *({"time": m} for m in moments if m not in paired)],
        [{"time": c} for c in coarse],
    ):
        usable = [each for each in options if all(n == chosen or _moment(n) < _LATER for n in each.values())]
        if usable:
            return _best(rows, usable)
    raise ValueError(_why_no_time(rows, dates))


def _rank(option: Option) -> tuple[int, bool, bool, bool]:
    """By the name of the time of day. Then one column before two, the call's date, and local before UTC."""
    other_date = "date" in option and _moment(option["date"]) > _UNSPECIFIED
    return _moment(option["time"]), "date" in option, other_date, "utc" in words(option["time"])


def _best(rows: pd.DataFrame, options: list[Option]) -> list[Option]:
    best = [option for option in options if _rank(option) == min(map(_rank, options))]
    plain = [option for option in options if option not in best and not _stem(option["time"])]
    if not plain or _moment(best[0]["time"]) >= _UNSPECIFIED:
        return best
    # Beside "time", "created" may be the call or only its record. A call's arrival is its earliest moment.
    few = rows.iloc[:: len(rows) // 200 + 1]
    named, unnamed = (
        read_joined(few[each["time"]], few.get(each.get("date")), ANY_ORDER).moments
        for each in (best[0], plain[0])
    )
    lead = (unnamed - named) / np.timedelta64(1, "m")  # a minute may be lost to rounding
    return best if (lead <= -1).mean() < 0.05 else plain if (lead >= 1).mean() < 0.05 else [*plain, *best]


def _why_no_time(rows: pd.DataFrame, dates: list[str]) -> str:
    if dates:
        return (
            f"Column {dates[0]!r} holds dates, but no column holds the call's time of day to the minute. "
            'If one does, name both, as in columns={"date": "...", "time": "..."}.'
        )
    named = [name for name in rows if _TIME_WORDS.search(squash(name)) and len(sample(rows[name]))]
    examples = "".join(
        f" Column {name!r} holds {str(sample(rows[name]).iloc[0])[:40]!r}." for name in named[:3]
    )
    return (
        f"No column holds the date and time at which a call came in.{examples} "
        f'Name it, as in columns={{"time": "..."}}, from among {listing(rows.columns, 40)}.'
    )
