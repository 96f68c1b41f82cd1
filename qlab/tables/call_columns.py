"""Which column of a call log is which: from its English or Spanish name, checked by its cells."""

import re
from collections.abc import Iterable, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from qlab._base.advice import InputError
from qlab._base.checks import require_choice, suggestion
from qlab.tables.cells import (
    SAMPLE_CELLS,
    as_text,
    find_column,
    listing,
    matches,
    sample,
    squash,
    without_blanks,
    words,
)
from qlab.tables.positions import PAIR_ROLES, holds_positions
from qlab.tables.times import ANY_ORDER, ORDERS, read_clock, read_parts

Roles = dict[str, str]  # role -> column

_NUMBER = "(id|identifier|identificador|key|number|num|numero|nbr|no|nr|n|ref|reference|codigo)"
_UNIT = "(in|en)?(ms|millis.*|s|secs?|seconds|seg|segundos|mins?|minutes|minutos|hours|horas|h?h?mm?ss?)?"
_CALL = "(de)?(la)?(call|llamada)"
_INCIDENT = "(de|del)?(master|cad)?(incidente?|inc|evento?|evnt|case|expediente|suceso|aviso|cad|cfs)"
# Each role's names, without case or spacing, the likeliest first.
_NAMES = {
    "number": (
        f"(ani|src|cli|msisdn){_NUMBER}?|(caller|calling(party)?){_NUMBER}",
        f"((caller)?(tele)?phone|telefono){_NUMBER}?|{_NUMBER}(de|del)?(telefono|llamante|origen)",
        "caller|calling(party)?|llamante|from|(callback|from|source)?number",
    ),
    "id": (f"{_CALL}id|id{_CALL}", f"{_CALL}{_NUMBER}|{_NUMBER}{_CALL}"),
    "incident": (f"{_INCIDENT}{_NUMBER}|{_NUMBER}{_INCIDENT}", "id|folio|expediente|unique(key|id)"),
    "trunk": (
        f"(trunk|troncal)({_NUMBER}|name)?",
        f"(trunkgroup|(cell)?tower|cell(site|sector|id)|esrd|antena)({_NUMBER}|name)?",
    ),
    "duration": (
        f"(call|total)?(duration|dur|duracion)({_CALL})?{_UNIT}",
        f"(talk(time)?|calllength){_UNIT}",
    ),
    "wait": (
        f"(call)?(wait|waiting|(tiempo)?(de)?espera)(time|duration)?{_UNIT}",
        f"(timetoanswer|answerdelay){_UNIT}|answersec(ond)?s",
        f"(queue|ring)(time|duration|secs?|seconds){_UNIT}",
    ),
    "end": ("(call)?(hangup|disconnect)(ed)?(date)?(time|at)?",),
    "abandoned": ("(is|was|call)?(abandon(ed|ada)?|missed)(call|flag)?",),
    "answer": ("(call|time)?answer(ed)?(date)?(time|at)?",),
    "operator": (f"{_NUMBER}?(de|del)?(operator|operadora?|calltaker|agente?|dispatcher){_NUMBER}?(name)?",),
}
_ANSWERED, _OUTCOME = "(is|was|call)?answered", "(call)?(outcome|disposition|status)"
SETTINGS = ("date_order", "date_format", "clock", "crs")  # the keys of `columns` that name no column
_KEYS = ("time", "date", "lon", "lat", *PAIR_ROLES, *_NAMES, *SETTINGS)
YES, NO = r"(?i)^(y|yes|t|true|1|s|s[ií]|x)$", r"(?i)^(n|no|f|false|0)$"
ABANDONED_WORDS = r"(?i)^\s*(aband|hang|hung|not?\W?answer|unanswered|missed|busy|failed|congestion|perdida)"

# Patterns for any one word of a name, as in `caller_lat`.
_DEGREES = {"lon": "(gps|geo)?(lon|lng|long)|.*longitude?", "lat": "(gps|geo)?lat|.*latitude?"}
_GRID = {"lon": "x|xcoord.*|(map|geo|utm)x|easting", "lat": "y|ycoord.*|(map|geo|utm)y|northing"}
_POSITION_NAMES = ("^(lat|lon|lng|long|x|y|l[a-z]+itude?|position|location)$", "call|llama|incid|event", "")

_TIME_WORDS = "date|time|stamp|fecha|hora|hour|dttm|epoch|unix|^(ts|dt|t|when|dia|day)$|(ed|_)at$"
_PLAIN_WORDS = r"date|time|stamp|fecha|hora|dttm|local|utc|\b(ts|dt|tm|of|de|del|la|y|and|at|dia|day)\b"
# Without _PLAIN_WORDS, a name says which moment of the call it is. Those for the arrival, the best first:
_ARRIVAL_NAMES = (
    r"receiv|rece?p|recib|\brecv|\brcvd|queued|seiz|^call arriv",
    "call|llamada",
    "crea|alarm|start|inicio|open|apertura|report|aviso|regist|^(|incidente?|evento?|suceso)$",
    "",
)
_LATER_NAMES = (
    r"clos|clear|cierre|\bend|\bfin|updat|modif|resol|complet|\bdue|export|load|exit|hang|disconn|birth|scene"
    r"|(?<!^call )arriv|llegada|call ?back|answer|hold|talk|durat|duraci|wait|espera|travel|total|elapsed"
    "|route|transport|hospital|availab"
)
_GIVE_A_FORMAT = {"columns": {"time": "NAME", "date_format": "FORMAT"}}
_FORMAT_EXAMPLE = "A format has the codes of strptime; for example, %d%b%Y:%H:%M:%S reads 18JAN2024:14:03:07."


class _Spread(NamedTuple):
    """How many of a sample's rows have a time, and over how many hours of the day and days they lie."""

    filled: int
    hours: int
    days: int


def check_columns(columns: Mapping[str, str] | None) -> Roles:
    if columns is not None and not isinstance(columns, Mapping):
        raise ValueError('`columns` maps a role to a column, as in {"time": "Received"}.')
    given = {role: str(name or "") for role, name in (columns or {}).items()}
    for role in given.keys() - _KEYS:
        raise ValueError(f"{role!r} is no role of a column. {suggestion(role, _KEYS)}")
    require_choice("date_order", given.get("date_order", "dmy"), ORDERS)
    require_choice("clock", given.get("clock", "local"), ("local", "utc"))
    if "date_format" in given and not ("%" in given["date_format"] and "time" in given):
        raise InputError(f"A date format needs its column. {_FORMAT_EXAMPLE}", _GIVE_A_FORMAT)
    return given


def stays_text(given: Mapping[str, str], name: str) -> bool:
    """Whether a column may have zeros that a number would lose, as telephone numbers do."""
    names = "|".join([*_NAMES["number"], r"(unique|linked)id|column([23]|1[5-9]|2\d)"])
    formatted = ("time", "date") if "date_format" in given else ()
    return name in map(given.get, ("number", *formatted)) or bool(re.fullmatch(names, squash(name)))


def find_roles(rows: pd.DataFrame, given: Roles) -> Roles:
    """The column of each role. With a "date", "time" is the time of day. An empty name turns a role off."""
    roles = {role: find_column(rows, name) for role, name in given.items() if name and role not in SETTINGS}
    if not given.keys() & {"lon", "lat", *PAIR_ROLES}:
        roles |= _find_position(rows, projected="crs" in given)
    if ("lon" in roles) != ("lat" in roles) or roles.get("lon", "") == roles.get("lat"):
        advice = ({"columns": {"lon": "NAME", "lat": "NAME"}}, {"columns": {"lat_lon": "NAME"}})
        raise InputError("A position needs two columns, or one of pairs.", *advice)
    if not roles.keys() >= {"time", "date"} and "date_format" not in given:
        chosen = roles.pop("time", None) or roles.pop("date", None)
        roles |= _find_time(rows.drop(columns=list(roles.values())), chosen)
    return _with_other_roles(rows, roles, given)


def _with_other_roles(rows: pd.DataFrame, roles: Roles, given: Roles) -> Roles:
    for role in _NAMES:
        if role in given or (role == "incident" and "id" in given | roles):
            continue
        free = [name for name in rows if name not in roles.values()]
        found = _likeliest_names(free, role)
        if role == "abandoned" and not found:
            found = _outcomes(rows, free)
        roles = roles | _only_option(rows, [{role: name} for name in found], role)
    return roles


def _likeliest_names(names: list[str], role: str) -> list[str]:
    any_will_do = role in ("incident", "trunk", "operator")  # a tower serves as well as its sector
    for pattern in _NAMES[role]:
        if found := named(names, pattern):
            return found[:1] if any_will_do else found
    return []


def _outcomes(rows: pd.DataFrame, names: list[str]) -> list[str]:
    """The columns whose cells show that they say which calls were answered."""
    flags = [name for name in named(names, _ANSWERED) if matching_share(rows[name], f"{YES}|{NO}") == 1]
    return flags or [name for name in named(names, _OUTCOME) if matching_share(rows[name], ABANDONED_WORDS)]


def _find_time(rows: pd.DataFrame, chosen: str | None) -> Roles:
    """The columns of the call's arrival. If the user has `chosen` a date or a clock, find its other half."""
    early = [name for name in rows if name == chosen or not re.search(_LATER_NAMES, _stem(name))]
    kinds = {name: _time_kind(rows[name]) for name in early}
    if chosen and kinds[chosen] in ("moment", None):
        return {"time": chosen}
    dates = [name for name in kinds if kinds[name] == "date"]
    options = sorted(_time_options(kinds, chosen), key=_arrival_rank)
    if not options:
        if dates and rows[dates[0]].nunique() == 1:  # calls at midnight
            return {"time": dates[0]}
        raise _no_time(rows)
    best = _only_option(rows, [o for o in options if _arrival_rank(o) == _arrival_rank(options[0])], "time")
    if not chosen:
        _check_against_cells(rows, best, options[1:], dates)
    return best


def _stem(name: str) -> str:
    """The words of a name that say which moment of the call it is."""
    return " ".join(words(re.sub(_PLAIN_WORDS, "", " ".join(words(name)))))


def _time_kind(column: pd.Series) -> str | None:
    """What a column holds: a "moment", a "date", a "clock" (a time of day), or none of them."""
    name, few = squash(column.name), without_blanks(sample(column))
    spelt = few.dtype.kind in "OM" and matching_share(few, r"\d:\d\d|\d[-/.]\w+[-/.]\d|\pL.* \d{4}\b")
    if few.empty or not (spelt or re.search(_TIME_WORDS, name)):
        return None
    day, clock, *_ = read_parts(few, ANY_ORDER)
    # 134300 is a time of day unless the name says otherwise, although it would do as a date too.
    may_be_digits = not spelt and not re.search("date|fecha|dia|day", name)
    if may_be_digits and np.isnat(read_clock(few).clock).mean() < 0.05:
        return "clock"
    if np.isnat(day).mean() >= 0.5:
        return "clock" if spelt and np.isnat(clock).mean() < 0.5 else None
    return "date" if _is_midnight(clock, few) else "moment"


def _is_midnight(clock: np.ndarray, cells: pd.Series) -> bool:
    """Dates are often saved with midnight, or with local midnight in UTC, which has two values a year."""
    hours = np.unique(clock[~np.isnat(clock)]) / np.timedelta64(1, "h")
    shifted = len(cells) > 20 and len(hours) <= 2 and not (hours % 1).any() and cells.nunique() > 2
    return shifted or not hours.any()


def _time_options(kinds: Mapping[str, str | None], chosen: str | None) -> list[Roles]:
    """Each column of moments, and each date with its time of day."""
    pairs = [
        {"date": date, "time": clock}
        for date, clock in product(kinds, kinds)
        if (kinds[date], kinds[clock]) == ("date", "clock") and chosen in (None, date, clock)
    ]
    alike = [pair for pair in pairs if _stem(pair["date"]) == _stem(pair["time"])]
    moments = [{"time": name} for name in kinds if kinds[name] == "moment" and not chosen]
    return moments + (alike or pairs)


def _arrival_rank(option: Roles) -> tuple[int, ...]:
    """The lowest is the likeliest. After the name, one column wins, then "time", then a local time."""
    name = option["time"]
    by_name = next(rank for rank, pattern in enumerate(_ARRIVAL_NAMES) if re.search(pattern, _stem(name)))
    return by_name, len(option), name != "time", "utc" in words(name)


def _check_against_cells(rows: pd.DataFrame, best: Roles, rivals: list[Roles], dates: list[str]) -> None:
    """Ask if the likeliest name is often empty where another is not, or is the stamp of a bulk load."""
    witnesses = rivals + [{"date": name} for name in dates if name not in best.values()]
    if not witnesses:
        return
    few = rows.iloc[:: max(len(rows) // SAMPLE_CELLS, 1)]
    own = _spread(few, best)
    for witness in witnesses:
        other = _spread(few, witness)
        if other.filled - own.filled >= max(len(few) / 10, 3):
            doubt = f"has no time in {1 - own.filled / len(few):.0%} of the rows"
        elif 4 * own.hours <= other.hours or (own.hours <= 2 and 4 * own.days <= other.days):
            doubt = "crowds the calls into a few moments, as the stamp of a database's load does"
        else:
            continue
        raise InputError(
            f"By its name, {_spelt(best)!r} is the call's time, but unlike {_spelt(witness)!r} it {doubt}.",
            {"columns": {"time": "NAME"} | witness},
            {"columns": best},
        )


def _spread(few: pd.DataFrame, option: Roles) -> _Spread:
    day, clock, *_ = read_parts(few[option.get("date") or option["time"]], ANY_ORDER)
    days = pd.Series(day).nunique()
    if "time" not in option:
        return _Spread(0, 0, days)
    if "date" in option:
        clock = read_clock(few[option["time"]]).clock
    moments = pd.Series(day + clock)
    return _Spread(moments.count(), moments.dt.hour.nunique(), days)


def _no_time(rows: pd.DataFrame) -> InputError:
    likely = [sample(rows[name]) for name in rows if re.search(_TIME_WORDS, squash(name))]
    cells = [f" Column {few.name!r} holds {str(few.iloc[0])[:40]!r}." for few in likely if len(few)]
    return InputError(
        "No column holds the date and time of day at which a call came in, in a spelling such as "
        f"2024-03-01 18:30:00 or 01/03/2024 6:30 PM -05:00.{''.join(cells[:3])} "
        f"The columns are {listing(rows.columns, 40)}. {_FORMAT_EXAMPLE}",
        {"columns": {"time": "NAME"}},
        {"columns": {"date": "NAME", "time": "NAME"}},
        _GIVE_A_FORMAT,
    )


def _find_position(rows: pd.DataFrame, projected: bool) -> Roles:
    grid = _axis_pairs(rows, _GRID)
    options = grid if projected and grid else _axis_pairs(rows, _DEGREES)
    options = options or [{"position": name} for name in rows if holds_positions(rows[name])] or grid
    for pattern in _POSITION_NAMES:
        if best := [each for each in options if all(re.search(pattern, squash(n)) for n in each.values())]:
            return _only_option(rows, best, "position")
    return {}


def _axis_pairs(rows: pd.DataFrame, axes: dict[str, str]) -> list[Roles]:
    """Each filled column that is named for the first axis, with each that is named for the second."""

    def named_for(axis: str) -> list[str]:
        return [name for name in rows if any(re.fullmatch(axes[axis], word) for word in words(name))]

    east, north = named_for("lon"), named_for("lat")
    filled = {name for name in set(east) ^ set(north) if matching_share(rows[name], r"\d")}
    return [{"lon": x, "lat": y} for x, y in product(east, north) if {x, y} <= filled]


def _only_option(rows: pd.DataFrame, options: list[Roles], what: str) -> Roles:
    """The one option, if any. Several are a question, unless their columns hold the same cells."""
    rivals = [(name, option[role]) for option in options[1:] for role, name in options[0].items()]
    if not all(rows[name].equals(rows[rival]) for name, rival in rivals):
        choices = listing(map(_spelt, options))
        advice = ({"columns": option} for option in options[:3])
        raise InputError(f"The call's {what} is ambiguous: it may be {choices}.", *advice)
    return options[0] if options else {}


def _spelt(option: Roles) -> str:
    return " with ".join(option.values())


def named(names: Iterable[str], *patterns: str) -> list[str]:
    """The names that fit each pattern in turn, whatever their case and spacing."""
    plain = {name: squash(name) for name in names}
    return [name for pattern in patterns for name in plain if re.fullmatch(pattern, plain[name])]


def matching_share(column: pd.Series, pattern: str) -> float:
    """The share of a few filled cells in which the pattern is found."""
    few = sample(column).astype("str")
    return float(matches(as_text(few), pattern).mean()) if len(few) else 0.0
