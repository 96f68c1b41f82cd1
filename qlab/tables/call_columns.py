"""Which column of a call log is which: from a phone system's layout, or from English and Spanish names."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from qlab._base.advice import InputError
from qlab._base.checks import require_choice, suggestion
from qlab.tables.cells import as_text, find_column, listing, matches, sample, squash, without_blanks, words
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
_SETTINGS = ("date_order", "date_format", "crs")  # the keys of `columns` that name no column
_KEYS = ("time", "date", "lon", "lat", *PAIR_ROLES, *_NAMES, *_SETTINGS)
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
_TIME_PARTS = {
    "-": ("year|ano|anio", "month|mes", "day(ofmonth)?|dia"),
    ":": ("hour|hora", "min(ute|uto)?", "sec(ond)?|segundo"),
}
_GIVE_A_FORMAT = {"columns": {"time": "NAME", "date_format": "%d%b%Y:%H:%M:%S"}}
_ASTERISK_FIELDS = (
    "accountcode src dst dcontext clid channel dstchannel lastapp lastdata start answer end duration billsec "
    "disposition amaflags"
)


def check_columns(columns: Mapping[str, str] | None) -> Roles:
    if columns is not None and not isinstance(columns, Mapping):
        raise ValueError('`columns` maps a role to a column, as in {"time": "Received"}.')
    given = {role: str(name or "") for role, name in (columns or {}).items()}
    for role in given.keys() - _KEYS:
        raise ValueError(f"{role!r} is no role of a column. {suggestion(role, _KEYS)}")
    require_choice("date_order", given.get("date_order", "dmy"), ORDERS)
    if "date_format" in given and not ("%" in given["date_format"] and "time" in given):
        raise InputError("A date format needs its column, and the codes of strptime.", _GIVE_A_FORMAT)
    return given


def stays_text(given: Roles, name: str) -> bool:
    """Whether a column may have zeros that a number would lose, as telephone numbers do."""
    names = "|".join([*_NAMES["number"], r"(unique|linked)id|column(2|1[7-9]|2\d)"])
    formatted = ("time", "date") if "date_format" in given else ()
    return name in map(given.get, ("number", *formatted)) or bool(re.fullmatch(names, squash(name)))


def recognise_export(rows: pd.DataFrame) -> tuple[pd.DataFrame, Roles]:
    """The table with derived columns, such as a date from its parts, and a known phone system's roles."""
    if {"column 6", "column 16"} <= set(rows) and _matching_share(rows["column 6"], r"^[A-Za-z]\w+/\S") > 0.5:
        fields = enumerate(_ASTERISK_FIELDS.split(), 1)
        rows = rows.rename(columns={f"column {place}": field for place, field in fields})
    named = {squash(name): name for name in rows}
    if named.keys() >= {"channel", "billsec", "disposition"}:
        return _asterisk(rows, named)
    if "datetimeorigination" in named:
        return _cucm(rows, named)
    if named.keys() & {"seizuredate", "seizuredatetime"}:  # ECaTS, whose other names explain themselves
        return rows, {"date_order": "mdy"}
    for between, patterns in _TIME_PARTS.items():
        parts = _named(rows, *patterns)
        if len(parts) >= (3 if between == "-" else 2) and not _matching_share(rows[parts[0]], ":"):
            rows = rows.assign(**{between.join(parts): _joined(rows, parts, between)})
    return rows, {}


def _asterisk(rows: pd.DataFrame, named: dict[str, str]) -> tuple[pd.DataFrame, Roles]:
    channel = rows[named["channel"]].astype("str")  # such as SIP/trunk-0000002a
    trunk = channel.str.replace(r"^\w+/|-[\da-f]+(;\d)?$", "", regex=True)
    call = channel.where(channel.str.contains(r"-[\da-f]{8}$"))
    # The fields after the 16th depend on cdr.conf. Of uniqueid and linkedid, the later joins more legs.
    for _, cells in rows.filter(regex=r"(?i)^(column (1[7-9]|2\d)|uniqueid|linkedid)$").astype("str").items():
        call = cells.where(cells.str.contains(r"(?:^|-)\d+\.\d+$"), call)
    fields = {"time": "start", "answer": "answer", "abandoned": "disposition"}
    known = {role: named[field] for role, field in fields.items() if field in named}
    return rows.assign(trunk=trunk, call=call), known | {"trunk": "trunk", "id": "call"}


def _cucm(rows: pd.DataFrame, named: dict[str, str]) -> tuple[pd.DataFrame, Roles]:
    fields = {"answer": "datetimeconnect", "end": "datetimedisconnect", "trunk": "origdevicename"}
    known = {role: named[field] for role, field in fields.items() if field in named}
    if "end" in known:
        known["duration"] = ""  # CUCM's own leaves out the wait
    if len(parts := _named(rows, "globalcallidcallmanagerid", "globalcallidcallid")) == 2:
        rows, known["id"] = rows.assign(globalCallID=_joined(rows, parts, "-")), "globalCallID"
    return rows, known | {"time": named["datetimeorigination"], "timezone": "UTC"}


def find_roles(rows: pd.DataFrame, given: Roles) -> Roles:
    """The column of each role. With a "date", "time" is the time of day. An empty name turns a role off."""
    settings = (*_SETTINGS, "timezone")
    roles = {role: find_column(rows, name) for role, name in given.items() if name and role not in settings}
    if not given.keys() & {"lon", "lat", *PAIR_ROLES}:
        roles |= _find_position(rows, projected="crs" in given)
    if ("lon" in roles) != ("lat" in roles) or roles.get("lon", "") == roles.get("lat"):
        advice = ({"columns": {"lon": "NAME", "lat": "NAME"}}, {"columns": {"lat_lon": "NAME"}})
        raise InputError("A position needs two columns, or one of pairs.", *advice)
    if not roles.keys() >= {"time", "date"} and "date_format" not in given:
        chosen = roles.pop("time", None) or roles.pop("date", None)
        roles |= _find_time(rows.drop(columns=list(roles.values())), chosen)
    for role, patterns in _NAMES.items():
        if role in given or (role == "incident" and "id" in given | roles):
            continue
        free = [name for name in rows if name not in roles.values()]
        found = next(filter(None, (_named(free, pattern) for pattern in patterns)), [])
        if role == "abandoned" and not found:
            found = [
                name for name in _named(free, _ANSWERED) if _matching_share(rows[name], f"{YES}|{NO}") == 1
            ]
            found = found or [
                name for name in _named(free, _OUTCOME) if _matching_share(rows[name], ABANDONED_WORDS)
            ]
        if role in ("incident", "trunk", "operator"):  # any will do: a tower serves as well as its sector
            found = found[:1]
        roles |= _only_option(rows, [{role: name} for name in found], role)
    return roles


def _time_kind(column: pd.Series) -> str | None:
    """What a column holds: a "moment", a "date", a "clock" (a time of day), or none of them."""
    name, few = squash(column.name), without_blanks(sample(column))
    spelt = few.dtype.kind in "OM" and _matching_share(few, r"\d:\d\d|\d[-/.]\w+[-/.]\d|\pL.* \d{4}\b")
    if few.empty or not (spelt or re.search(_TIME_WORDS, name)):
        return None
    day, clock, *_ = read_parts(few, ANY_ORDER)
    # 134300 is a time of day unless the name says otherwise, although it would do as a date too.
    may_be_digits = not spelt and not re.search("date|fecha|dia|day", name)
    if may_be_digits and np.isnat(read_clock(few).clock).mean() < 0.05:
        return "clock"
    if np.isnat(day).mean() >= 0.5:
        return "clock" if spelt and np.isnat(clock).mean() < 0.5 else None
    # Dates are often saved with midnight, or with local midnight in UTC, which has two values a year.
    hours = np.unique(clock[~np.isnat(clock)]) / np.timedelta64(1, "h")
    shifted_midnight = len(few) > 20 and len(hours) <= 2 and not (hours % 1).any() and few.nunique() > 2
    return "moment" if hours.any() and not shifted_midnight else "date"


def _find_time(rows: pd.DataFrame, chosen: str | None) -> Roles:
    """The columns of the call's arrival. If the user has `chosen` a date or a clock, find its other half."""
    stem = {name: " ".join(words(re.sub(_PLAIN_WORDS, "", " ".join(words(name))))) for name in rows}
    early = [name for name in rows if name == chosen or not re.search(_LATER_NAMES, stem[name])]
    kinds = {name: _time_kind(rows[name]) for name in early}
    if chosen and kinds[chosen] in ("moment", None):
        return {"time": chosen}
    moments, dates, clocks = (
        [name for name in kinds if kinds[name] == kind] for kind in ("moment", "date", "clock")
    )
    pairs = [
        {"date": date, "time": clock} for date in dates for clock in clocks if chosen in (None, date, clock)
    ]
    pairs = [pair for pair in pairs if stem[pair["date"]] == stem[pair["time"]]] or pairs
    for pattern in _ARRIVAL_NAMES:
        for options in ([{"time": name} for name in moments if not chosen], pairs):
            if best := [option for option in options if re.search(pattern, stem[option["time"]])]:
                # Of equal rank, "time" (qlab's own name for the arrival) wins, and then a local time.
                own = [option for option in best if option["time"] == "time"]
                local = [option for option in best if "utc" not in words(option["time"])]
                return _only_option(rows, own or local or best, "time")
    if dates and rows[dates[0]].nunique() == 1:  # calls at midnight
        return {"time": dates[0]}
    named = [sample(rows[name]) for name in rows if re.search(_TIME_WORDS, squash(name))]
    examples = [f" Column {few.name!r} holds {str(few.iloc[0])[:40]!r}." for few in named if len(few)]
    raise InputError(
        "No column holds the date and time of day at which a call came in, in a spelling such as "
        f"2024-03-01 18:30:00 or 01/03/2024 6:30 PM -05:00.{''.join(examples[:3])} "
        f"The columns are {listing(rows.columns, 40)}.",
        {"columns": {"time": "NAME"}},
        {"columns": {"date": "NAME", "time": "NAME"}},
        _GIVE_A_FORMAT,
    )


def _find_position(rows: pd.DataFrame, projected: bool) -> Roles:
    def pairs(axes: dict[str, str]) -> list[Roles]:
        east, north = (
            [name for name in rows if any(re.fullmatch(axes[axis], word) for word in words(name))]
            for axis in ("lon", "lat")
        )
        filled = {name for name in set(east) ^ set(north) if _matching_share(rows[name], r"\d")}
        return [{"lon": x, "lat": y} for x in east for y in north if {x, y} <= filled]

    options = (pairs(_GRID) if projected else []) or pairs(_DEGREES)
    options = options or [{"position": name} for name in rows if holds_positions(rows[name])] or pairs(_GRID)
    for pattern in _POSITION_NAMES:
        if best := [each for each in options if all(re.search(pattern, squash(n)) for n in each.values())]:
            return _only_option(rows, best, "position")
    return {}


def _only_option(rows: pd.DataFrame, options: list[Roles], what: str) -> Roles:
    """The one option, if any. Several are a question, unless their columns hold the same cells."""
    rivals = [(name, option[role]) for option in options[1:] for role, name in options[0].items()]
    if not all(rows[name].equals(rows[rival]) for name, rival in rivals):
        choices = listing(" with ".join(option.values()) for option in options)
        advice = ({"columns": option} for option in options[:3])
        raise InputError(f"The call's {what} is ambiguous: it may be {choices}.", *advice)
    return options[0] if options else {}


def _named(names: Iterable[str], *patterns: str) -> list[str]:
    return [name for pattern in patterns for name in names if re.fullmatch(pattern, squash(name))]


def _matching_share(column: pd.Series, pattern: str) -> float:
    few = sample(column).astype("str")
    return float(matches(as_text(few), pattern).mean()) if len(few) else 0.0


def _joined(rows: pd.DataFrame, names: list[str], between: str) -> pd.Series:
    first, *others = (rows[name].astype("str").str.removesuffix(".0") for name in names)
    return first.str.cat(others, between)
