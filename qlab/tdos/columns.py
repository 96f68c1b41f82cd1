"""Which column of a call log is which, from English and Spanish names and from what the cells hold."""

import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches

import numpy as np
import pandas as pd

from qlab.tables.cells import as_text, find_column, listing, matches, sample, squash, words, written
from qlab.tables.dates import ANY_ORDER, ORDERS
from qlab.tables.numbers import number_share
from qlab.tables.times import read_clock, read_stamps
from qlab.tdos.positions import holds_positions

PAIR_ROLES = ("position", "lat_lon", "lon_lat")
ROLES = ("time", "date", "lon", "lat", *PAIR_ROLES, "id", "incident", "duration", "wait", "operator")
SETTINGS = ("date_order", "crs")
_SYNONYMS = {"longitude": "lon", "lng": "lon", "x": "lon", "latitude": "lat", "y": "lat", "call_id": "id"}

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
    (_RECEIVED, r"receiv|receipt|rece?p|recib|\brecv|\brcvd|queued|\bring|call ?arriv"),
    (_LATER, r"arriv|llegada|respon(?!se$)|espera"),
    (_HANDLED, r"disp|despach|assign|asigna|answer|\bentry|entered|pick|response|watch"),
    (_OPENED, r"call|llamada|crea|alarm|start|inicio|open|apertura|report|aviso|entrada|alta|regist|request"),
    (_UNSPECIFIED, r"^(|incident|incidente|event|evento|suceso)$"),
)
_AXES = (
    (r"lat|.*latitude?", r"lon|lng|long|.*longitude?"),
    (
        r"y|y(coord|pos).*|(coord.*|map|geo|utm|point)y|northing",
        r"x|x(coord|pos).*|(coord.*|map|geo|utm|point)x|easting",
    ),
)
_DATE_PARTS = ("year|ano|anio|any", "month|mes", "day(ofmonth)?|dia(del?mes|mes)?")
_CLOCK_PARTS = ("hour|hora", "min(ute|uto)?", "sec(ond)?|segundo")
_OF_THE_CALL = re.compile("call|llama|incid|event|suceso")
_NUMBERED = "(id|identifier|identificador|key|number|num|numero|nbr|no|nr|n|ref|reference|codigo|cod)"
_UNITS = "(in|en)?(ms|millis.*|s|secs?|seconds|seg|segundos|mins?|minutes|minutos|hours|horas|h?h?mm?ss?)?"
_CALL = "(de)?(la)?(call|llamada)"
_INCIDENT = (
    "(de|del)?(master|cad)?(incident|incidente|inc|event|evnt|evento|case|expediente|suceso|aviso|cad|cfs)"
)
# Each role's patterns, the likeliest first. "duraci.*n" also takes an accent that was not saved as UTF-8.
_NAMES = {
    "id": (f"{_CALL}{_NUMBERED}|{_NUMBERED}{_CALL}",),
    "incident": (
        f"{_INCIDENT}{_NUMBERED}|{_NUMBERED}{_INCIDENT}",
        "id|folio|expediente|uniquekey|[a-z]*item",
    ),
    "duration": (
        f"(call)?(duration|dur|duraci.{{1,3}}n|talktime)({_CALL}|ofcall)?{_UNITS}",
        f"calllength{_UNITS}",
    ),
    "wait": (
        f"(call)?(wait|waiting|(tiempo)?(de)?espera)(time|duration)?{_UNITS}",
        f"(queue|ring)(time|duration){_UNITS}|(timetoanswer|answerdelay){_UNITS}",
    ),
    "operator": (
        f"{_NUMBERED}?(de|del)?(operator|operadora?|teleoperadora?|calltaker){_NUMBERED}?(name)?",
        f"{_NUMBERED}?(agente?|dispatcher|telecommunicator|gestor){_NUMBERED}?(name)?",
    ),
}


def check_columns(columns: Mapping[str, str] | None) -> dict[str, str]:
    """The user's mapping as role -> column. It may also be written the way `DataFrame.rename` takes it."""
    if columns is not None and not isinstance(columns, Mapping):
        raise ValueError('`columns` maps a role to a column, as in {"time": "Received"}.')
    given = {}
    for key, value in (columns or {}).items():
        if key not in (*ROLES, *SETTINGS, *_SYNONYMS) and value in ROLES:
            key, value = value, key
        if (role := _SYNONYMS.get(key, key)) not in (*ROLES, *SETTINGS):
            nearest = get_close_matches(str(key).lower(), (*ROLES, *SETTINGS), 1)
            hint = (
                f"Did you mean {nearest[0]!r}?" if nearest else f"It takes {listing(ROLES + SETTINGS, 20)}."
            )
            raise ValueError(f"`columns` has the unknown key {key!r}. {hint}")
        given[role] = "" if value is None else str(value)
    if given.get("date_order", "dmy") not in ORDERS:
        raise ValueError(f"date_order is one of {listing(ORDERS)}, not {given['date_order']!r}.")
    if given.get("lon") and given["lon"] == given.get("lat"):
        raise ValueError('For one column that holds both coordinates, use the key "lat_lon" or "lon_lat".')
    return given


def find_roles(rows: pd.DataFrame, given: Mapping[str, str]) -> dict[str, str]:
    """The column of each role. With a "date", "time" is the time of day. An empty name turns a role off."""
    roles = {role: find_column(rows, name) for role, name in given.items() if role in ROLES and name}
    roles |= _find_position(rows, roles, projected="crs" in given)
    roles |= _find_time(rows.drop(columns=[roles[r] for r in roles if r not in ("time", "date")]), roles)
    for role, patterns in _NAMES.items():
        if role not in given and not (role == "incident" and ("id" in given or "id" in roles)):
            free = [name for name in rows if name not in roles.values()]
            named = (name for pattern in patterns for name in free if re.fullmatch(pattern, squash(name)))
            if name := next(named, None):
                roles[role] = name
    return roles


def _the_only(
    rows: pd.DataFrame, options: Sequence[dict[str, str]], ranks: Iterable[int], what: str
) -> dict[str, str]:
    """The option of the lowest rank. Several are one only where they hold the same cells."""
    ranks = list(ranks)
    first, *others = [option for option, rank in zip(options, ranks, strict=True) if rank == min(ranks)]

    def same(option: dict[str, str]) -> bool:
        return option.keys() == first.keys() and all(rows[option[r]].equals(rows[first[r]]) for r in first)

    if not all(map(same, others)):
        choices = listing(" with ".join(option.values()) for option in (first, *others))
        example = str(first).replace("'", '"')
        raise ValueError(f"{what} is ambiguous: it may be {choices}. Choose one, as in columns={example}.")
    return first


def _find_position(rows: pd.DataFrame, roles: dict[str, str], projected: bool) -> dict[str, str]:
    if roles.keys() & set(PAIR_ROLES) or roles.keys() >= {"lon", "lat"}:
        return {}
    degrees, grid = (_axis_pairs(rows, *patterns, roles) for patterns in _AXES)
    options = (grid or degrees) if projected else degrees
    if not options and not roles.keys() & {"lon", "lat"}:
        options = [{"position": name} for name in rows if holds_positions(rows[name])]
    if not (options := options or grid):
        empty = [name for name in rows if rows[name].isna().all()]
        raise ValueError(
            f"No column holds latitude and longitude; the columns are {listing(rows.columns, 40)}"
            f"{f' (empty: {listing(empty)})' if empty else ''}. "
            'Name them, as in columns={"lat": "...", "lon": "..."} or {"position": "..."}. '
            "Street addresses must be turned into coordinates first."
        )

    def rank(option: dict[str, str]) -> int:
        name = squash(next(iter(option.values())))
        plain = re.fullmatch(
            "lat(itude?)?|y|position|posici.*n|location|geom(etry)?|coordinates|coordenadas", name
        )
        return 0 if plain else 1 if _OF_THE_CALL.search(name) else 2

    return _the_only(rows, options, map(rank, options), "The call's position")


def _axis_pairs(rows: pd.DataFrame, north: str, east: str, roles: dict[str, str]) -> list[dict[str, str]]:
    """Columns for the two axes whose names agree in their other words."""

    def stems(axis: str, pattern: str, other: str) -> dict[str, list[str]]:
        if axis in roles:
            return {roles[axis]: []}
        found = {}
        for name in rows:
            parts = words(name)
            rest = [part for part in parts if not re.fullmatch(pattern, part)]
            names_one_axis = rest != parts and not any(re.fullmatch(other, part) for part in rest)
            if names_one_axis and _has_digits(rows[name]):
                found[name] = rest
        return found

    lats, lons = stems("lat", north, east), stems("lon", east, north)
    pairs = [{"lat": lat, "lon": lon} for lat in lats for lon in lons]
    return [pair for pair in pairs if lats[pair["lat"]] == lons[pair["lon"]]] or pairs


def _has_digits(column: pd.Series) -> bool:
    few = sample(column)
    return not few.empty and (few.dtype.kind in "iuf" or bool(matches(as_text(few), r"\d").any()))


def _stem(name: str) -> str:
    return " ".join(filter(None, (_PLAIN_WORDS.sub("", word) for word in words(name))))


def _moment(name: str) -> int:
    return next((rank for rank, pattern in _MOMENTS if re.search(pattern, _stem(name))), _UNKNOWN)


def _time_kinds(column: pd.Series) -> set[str]:
    """Which of "moment", "date" and "clock" a column could serve as, going by a few of its cells."""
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
        unread = np.isnat(read_clock(few, ANY_ORDER).clock).mean()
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
    return {"date", "moment"} if may_be_moments else {"date"}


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


def _find_time(rows: pd.DataFrame, roles: dict[str, str]) -> dict[str, str]:
    if roles.keys() >= {"time", "date"}:
        return {}
    kinds = {name: _time_kinds(rows[name]) for name in rows}
    moments, dates, clocks = (
        [name for name in rows if kind in kinds[name]] for kind in ("moment", "date", "clock")
    )
    if chosen := roles.pop("time", None) or roles.pop("date", None):
        if not kinds[chosen] or kinds[chosen] == {"moment"}:
            return {"time": chosen}
        moments = [chosen] if chosen in moments else []
        dates, clocks = ([chosen], clocks) if chosen in dates else (dates, [chosen])
    pairs = [{"date": date, "time": clock} for date in dates for clock in clocks]
    pairs = [pair for pair in pairs if _stem(pair["date"]) == _stem(pair["time"])] or pairs
    paired = {pair["date"] for pair in pairs if _moment(pair["time"]) != _LATER}
    options = [*pairs, *({"time": name} for name in moments if name not in paired)]

    def rank(option: dict[str, str]) -> int:
        """By the column that has the time of day. A whole moment goes before an equal pair."""
        date_rank = 0 if "date" not in option else 1 if _moment(option["date"]) <= _UNSPECIFIED else 2
        return 3 * _moment(option["time"]) + date_rank

    options = [option for option in options if chosen or max(map(_moment, option.values())) < _LATER]
    if options:
        return _the_only(rows, options, map(rank, options), "The time of the call")
    if dates:
        raise ValueError(
            f"Column {dates[0]!r} holds dates, but no column holds the call's time of day to the minute. "
            'If one does, name both, as in columns={"date": "...", "time": "..."}.'
        )
    named = [name for name in rows if _TIME_WORDS.search(squash(name)) and len(sample(rows[name]))]
    examples = "".join(
        f" Column {name!r} holds {str(sample(rows[name]).iloc[0])[:40]!r}." for name in named[:3]
    )
    raise ValueError(
        f"No column holds the date and time at which a call came in.{examples} "
        f'Name it, as in columns={{"time": "..."}}; the columns are {listing(rows.columns, 40)}.'
    )
