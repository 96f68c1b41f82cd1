"""Which column of a call log is which: from a phone system's layout, or from English and Spanish names."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from qlab._base.advice import InputError
from qlab._base.checks import suggestion
from qlab.tables.cells import (
    as_text,
    find_column,
    listing,
    matches,
    number_share,
    sample,
    squash,
    words,
    written,
)
from qlab.tables.positions import PAIR_ROLES, holds_positions
from qlab.tables.times import ANY_ORDER, ORDERS, read_clock, read_stamps

Roles = dict[str, str]  # role -> column

_NO = "(id|identifier|identificador|key|number|num|numero|nbr|no|nr|n|ref|reference|codigo|cod)"
_UNIT = "(in|en)?(ms|millis.*|s|secs?|seconds|seg|segundos|mins?|minutes|minutos|hours|horas|h?h?mm?ss?)?"
_CALL = "(de)?(la)?(call|llamada)"
_INCIDENT = "(de|del)?(master|cad)?(incidente?|inc|evento?|evnt|case|expediente|suceso|aviso|cad|cfs)"
# Each role's names, without case or spacing, the likeliest first.
_NAMES = {
    "number": (
        f"(ani|src|cli|clid|msisdn|cpn|callerid|calling(party)?|(caller|calling)?(tele)?phone|telefono){_NO}?",
        f"(caller|llamante){_NO}?|{_NO}(de|del)?(telefono|llamante|origen)|(callback|from|source|a)number|number",
    ),
    "id": (f"{_CALL}{_NO}|{_NO}{_CALL}",),
    "incident": (f"{_INCIDENT}{_NO}|{_NO}{_INCIDENT}", "id|folio|expediente|unique(key|id)|[a-z]*item"),
    "trunk": (f"(trunk(group)?|troncal|(cell)?tower|cell(site|sector)|cellid|esrd|antena)({_NO}|name)?",),
    "duration": (
        f"(call|total)?(duration|dur|duracion)({_CALL}|ofcall)?{_UNIT}|calllength{_UNIT}",
        f"talk(time)?{_UNIT}",
    ),
    "wait": (
        f"(call)?(wait|waiting|(tiempo)?(de)?espera)(time|duration)?{_UNIT}",
        f"(timetoanswer|answerdelay){_UNIT}|answer(s|secs?|seconds)",
        f"(queue|ring)(time|duration|secs?|seconds){_UNIT}",
    ),
    "answer": ("(call|time)?answer(ed)?(date)?(time|at)?",),
    "end": ("(call)?(hangup|disconnect)(ed)?(date)?(time|at)?",),
    "abandoned": ("(is|was|call)?(abandon(ed|ada)?|missed)(call|flag)?",),
    "operator": (
        f"{_NO}?(de|del)?(operator|operadora?|teleoperadora?|calltaker){_NO}?(name)?",
        f"{_NO}?(agente?|dispatcher|telecommunicator|gestor){_NO}?(name)?",
    ),
}
ABANDONED_WORDS = (
    r"(?i)^\s*(aband|hang|hung|no\W?answer|not\Wanswered|unanswered|missed|busy|failed|congestion|perdida)"
)
ROLES = ("time", "date", "lon", "lat", *PAIR_ROLES, *_NAMES)
SETTINGS = ("date_order", "crs")
_SYNONYMS = {
    **{"longitude": "lon", "lng": "lon", "x": "lon", "latitude": "lat", "y": "lat"},
    **{"call_id": "id", "tower": "trunk", "line": "trunk", "caller": "number", "outcome": "abandoned"},
}
_AXES = (  # north and east: in degrees, and on a map's grid
    (r"(gps|geo|inc|call|dec)?lat|.*latitude?", r"(gps|geo|inc|call|dec)?(lon|lng|long)|.*longitude?"),
    (
        r"y|y(coord|pos).*|(coord.*|map|geo|utm|point)y|northing",
        r"x|x(coord|pos).*|(coord.*|map|geo|utm|point)x|easting",
    ),
)
_TIME_WORDS = "date|time|stamp|fecha|hora|hour|dttm|epoch|unix|^(ts|dt|t|when|dia|day)$|(ed|_)at$"
_TIME_LIKE = r"\d:\d\d|\d[-/.]\w+[-/.]\d|\d{8}T\d|\pL.* \d{4}\b"
# Words that say nothing about which of a call's moments a column holds.
_PLAIN_WORDS = "date|time|stamp|fecha|hora|dttm|local|utc|^(ts|dt|tm|of|de|del|la|y|and|at|dia|day)$"
# A call's moments by their names, from the best stand-in for its arrival to the worst.
_RECEIVED, _CALLED, _RECORDED, _UNKNOWN, _HANDLED, _LATER = range(6)
_MOMENTS = (
    (_LATER, r"clos|clear|cierre|cerrad|\bend|end\b|\bfin|updat|modif|actualiz|resol|complet|\bdue|export"),
    (_LATER, r"scene|transport|hospital|availab|route|control|birth|nacim|edit|hang|disconn|durat|duraci"),
    (_LATER, r"call ?back|hold|talk|travel|total|elapsed|length|ingest|insert|extract|load|wait|exit"),
    (_RECEIVED, r"receiv|receipt|rece?p|recib|\brecv|\brcvd|queued|\bring|call ?arriv|seiz"),
    (_LATER, r"arriv|llegada|respon(?!se$)|espera"),
    (_HANDLED, r"disp|despach|assign|asigna|answer|\bentry|entered|pick|response|watch"),
    (_CALLED, r"call|llamada"),
    (_RECORDED, r"crea|alarm|start|inicio|open|apertura|report|aviso|entrada|alta|regist|request"),
    (_RECORDED, r"^(|incidente?|evento?|suceso)$"),
)
_SPLIT_TIMES = {
    "-": ("year|ano|anio|any", "month|mes", "day(ofmonth)?|dia(del?mes|mes)?"),
    ":": ("hour|hora", "min(ute|uto)?", "sec(ond)?|segundo"),
}
_CHANNEL = r"^[A-Za-z]\w+/\S"  # such as SIP/trunk-0000002a
_ASTERISK_FIELDS = (
    "accountcode src dst dcontext clid channel dstchannel lastapp lastdata start answer end duration billsec "
    "disposition amaflags"
)


class Layout(NamedTuple):
    """A table, with what its maker's documentation says about it."""

    rows: pd.DataFrame
    roles: Roles
    timezone: str | None = None  # to keep Unix times in, unless the user names another
    date_order: str | None = None  # where the dates do not show theirs


def check_columns(columns: Mapping[str, str] | None) -> Roles:
    """The user's mapping as role -> column. It may also be written the way `DataFrame.rename` takes it."""
    if columns is not None and not isinstance(columns, Mapping):
        raise ValueError('`columns` maps a role to a column, as in {"time": "Received"}.')
    given = {}
    for key, value in (columns or {}).items():
        if key not in (*ROLES, *SETTINGS, *_SYNONYMS) and value in ROLES:
            key, value = value, key
        if (role := _SYNONYMS.get(key, key)) not in (*ROLES, *SETTINGS):
            raise ValueError(f"{key!r} is no role of a column. {suggestion(key, (*ROLES, *SETTINGS))}")
        if role == "time" and isinstance(value, list | tuple) and len(value) == 2:
            given["date"], value = value
        given[role] = "" if value is None else str(value)
    if given.get("date_order", "dmy") not in ORDERS:
        raise ValueError(f"date_order is one of {listing(ORDERS)}, not {given['date_order']!r}.")
    if given.get("lon") and given["lon"] == given.get("lat"):
        raise InputError("One column cannot be both lon and lat.", {"columns": {"lat_lon": given["lon"]}})
    return given


def stays_text(given: Roles, name: str) -> bool:
    """Whether a column may hold telephone numbers or Asterisk's ids, whose zeros a number would lose."""
    names = "|".join([*_NAMES["number"], r"(unique|linked)id|column(2|1[7-9]|2\d)"])
    return name == given.get("number") or bool(re.fullmatch(names, squash(name)))


def find_layout(rows: pd.DataFrame) -> Layout:
    """Asterisk's Master.csv, Cisco CUCM's call detail records, an ECaTS export, or any other table."""
    if {"column 6", "column 16"} <= set(rows) and _share(rows["column 6"], _CHANNEL) > 0.5:
        fields = enumerate(_ASTERISK_FIELDS.split(), 1)
        rows = rows.rename(columns={f"column {place}": field for place, field in fields})
    named = {squash(name): name for name in rows}

    def present(**fields: str) -> Roles:
        return {role: named[field] for role, field in fields.items() if field in named}

    if named.keys() >= {"channel", "billsec", "disposition"}:
        channel = rows[named["channel"]].astype("str")
        # The fields after the 16th depend on cdr.conf. Of uniqueid and linkedid, the later joins more legs.
        ids = [name for name in rows if re.fullmatch(r"column (1[7-9]|2\d)|uniqueid|linkedid", name.lower())]
        call = channel.where(channel.str.contains(r"-[\da-f]{8}$"))
        for cells in (rows[name].astype("str") for name in ids):
            call = cells.where(cells.str.contains(r"(?:^|-)\d+\.\d+$"), call)
        trunk = channel.str.replace(r"^\w+/|-[\da-f]+(;\d)?$", "", regex=True)
        roles = present(time="calldate") | present(
            time="start", answer="answer", number="src", abandoned="disposition"
        )
        derived = {"trunk": "trunk in channel", "id": "call in channel"}
        return Layout(rows.assign(**dict(zip(derived.values(), (trunk, call), strict=True))), roles | derived)
    if "datetimeorigination" in named:
        roles = present(time="datetimeorigination", answer="datetimeconnect", end="datetimedisconnect")
        roles |= present(number="callingpartynumber", trunk="origdevicename")
        roles |= {"duration": ""} if "end" in roles else {}  # CUCM's own leaves out the wait
        if call := [
            rows[name].astype("str").str.removesuffix(".0")
            for name in present(node="globalcallidcallmanagerid", call="globalcallidcallid").values()
        ][::-1]:
            rows, roles["id"] = rows.assign(globalCallID=call[-1] + "-" + call[0]), "globalCallID"
        return Layout(rows, roles, timezone="UTC")
    if any(name.startswith("seizuredate") for name in named):
        return Layout(rows, {}, date_order="mdy")
    return Layout(_with_split_times_joined(rows), {})


def find_roles(rows: pd.DataFrame, given: Roles) -> Roles:
    """The column of each role. With a "date", "time" is the time of day. An empty name turns a role off."""
    roles = {role: find_column(rows, name) for role, name in given.items() if role in ROLES and name}
    if "" not in map(given.get, ("lon", "lat", *PAIR_ROLES)):
        roles |= _find_position(rows, roles, projected="crs" in given)
    if not roles.keys() >= {"time", "date"}:
        chosen = roles.pop("time", None) or roles.pop("date", None)
        roles |= _find_time(rows.drop(columns=list(roles.values())), chosen)
    for role, patterns in _NAMES.items():
        if role not in given and not (role == "incident" and "id" in {**given, **roles}):
            free = [name for name in rows if name not in roles.values()]
            named = (name for pattern in patterns for name in free if re.fullmatch(pattern, squash(name)))
            if name := next(named, None):
                roles[role] = name
    if "abandoned" not in {**given, **roles}:
        outcomes = (
            name for name in rows if re.fullmatch("(call)?(outcome|disposition|status|result)", squash(name))
        )
        if name := next((name for name in outcomes if _share(rows[name], ABANDONED_WORDS)), None):
            roles["abandoned"] = name
    return roles


def _share(column: pd.Series, pattern: str) -> float:
    return float(matches(as_text(few), pattern).mean()) if len(few := sample(column)) else 0.0


def _the_only(rows: pd.DataFrame, options: list[Roles], what: str) -> Roles:
    """Several options are one only where they hold the same cells."""
    first = options[0]
    if not all(
        each.keys() == first.keys() and all(rows[each[r]].equals(rows[first[r]]) for r in first)
        for each in options[1:]
    ):
        choices = listing(" with ".join(option.values()) for option in options)
        raise InputError(
            f"{what} is ambiguous: it may be {choices}.", *({"columns": each} for each in options[:3])
        )
    return first


def _find_position(rows: pd.DataFrame, roles: Roles, projected: bool) -> Roles:
    if roles.keys() & set(PAIR_ROLES) or roles.keys() >= {"lon", "lat"}:
        return {}
    degrees, grid = (_axis_pairs(rows, *patterns, roles) for patterns in _AXES)
    options = (grid or degrees) if projected else degrees
    if not options and roles.keys() & {"lon", "lat"} and not grid:
        raise InputError("A position needs two columns.", {"columns": {"lon": "NAME", "lat": "NAME"}})
    options = options or [{"position": name} for name in rows if holds_positions(rows[name])] or grid
    plain = "lat(itude?)?|y|position|posicion|location|geom(etry)?|coordinates|coordenadas"
    for pattern in (f"^({plain})$", "call|llama|incid|event|suceso", ""):
        if best := [each for each in options if re.search(pattern, squash(next(iter(each.values()))))]:
            return _the_only(rows, best, "The call's position")
    return {}


def _axis_pairs(rows: pd.DataFrame, north: str, east: str, roles: Roles) -> list[Roles]:
    """Columns for the two axes whose names agree in their other words."""

    def stems(axis: str, pattern: str, other: str) -> dict[str, list[str]]:
        if axis in roles:
            return {roles[axis]: []}
        rests = {name: [word for word in words(name) if not re.fullmatch(pattern, word)] for name in rows}
        return {
            name: rest
            for name, rest in rests.items()
            if rest != words(name)
            and not any(re.fullmatch(other, word) for word in rest)
            and _share(rows[name], r"\d")
        }

    lats, lons = stems("lat", north, east), stems("lon", east, north)
    pairs = [{"lat": lat, "lon": lon} for lat in lats for lon in lons]
    return [pair for pair in pairs if lats[pair["lat"]] == lons[pair["lon"]]] or pairs


def time_kind(column: pd.Series) -> str | None:
    """What a column holds: a "moment", a "date", a "clock" (time of day), or "hourly" (date or moment)."""
    named = re.search(_TIME_WORDS, squash(column.name))
    if not named and (
        column.dtype.kind in "biuf" or (column.dtype.kind == "O" and not _share(column, _TIME_LIKE))
    ):
        return None
    few = written(sample(column))
    numeric = few.dtype.kind not in "Mm" and number_share(few) > 0.5
    if few.empty or (numeric and not named):
        return None
    day, clock, *_ = read_stamps(few, ANY_ORDER)
    # 44582 is a spreadsheet's date, and also 04:45:82: only whole numbers that all fit a clock are one.
    may_be_clock = numeric and not re.search("date|fecha|dia|day", squash(column.name))
    if may_be_clock and np.isnat(read_clock(few).clock).mean() < 0.05:
        return "clock"
    if np.isnat(day).mean() >= 0.5:
        return "clock" if not numeric and np.isnat(read_clock(few).clock).mean() < 0.5 else None
    clocks = clock[~np.isnat(clock)]
    # Dates are often saved with midnight, or with local midnight in UTC, which has two values a year.
    all_day = len(np.unique(clocks)) <= 2 and not (clocks % np.timedelta64(1, "h")).any()
    return "date" if 2 * len(clocks) < len(few) else "hourly" if all_day else "moment"


def _with_split_times_joined(rows: pd.DataFrame) -> pd.DataFrame:
    """Add a date made of year, month and day columns, and a time made of hour, minute and second."""
    for between, patterns in _SPLIT_TIMES.items():
        found = [name for part in patterns for name in rows if re.fullmatch(part, squash(name))]
        enough = len(found) == 3 or (between == ":" and len(found) == 2)
        if enough and not any(time_kind(rows[name]) == "moment" for name in rows):
            first, *others = (rows[name].astype("str").str.removesuffix(".0") for name in found)
            if not first.str.contains(":").any():
                rows = rows.assign(**{between.join(found): first.str.cat(others, between)})
    return rows


def _stem(name: str) -> str:
    return " ".join(filter(None, (re.sub(_PLAIN_WORDS, "", word) for word in words(name))))


def _moment(name: str) -> int:
    return next((rank for rank, pattern in _MOMENTS if re.search(pattern, _stem(name))), _UNKNOWN)


def _find_time(rows: pd.DataFrame, chosen: str | None) -> Roles:
    """The call's arrival. Where a column is `chosen`, the others can only supply the half that it lacks."""
    kinds = {name: time_kind(rows[name]) for name in rows if name == chosen or _moment(name) < _LATER}
    if chosen and kinds[chosen] in ("moment", None):
        return {"time": chosen}
    dates = [name for name in kinds if kinds[name] in ("date", "hourly")]
    pairs = [{"date": date, "time": clock} for date in dates for clock in kinds if kinds[clock] == "clock"]
    pairs = [pair for pair in pairs if not chosen or chosen in pair.values()]
    pairs = [pair for pair in pairs if _stem(pair["date"]) == _stem(pair["time"])] or pairs
    options = pairs + [{"time": name} for name in kinds if kinds[name] == "moment" and not chosen]
    # With nothing finer, a few whole hours are moments. Many midnights are not.
    hourly = [name for name in dates if kinds[name] == "hourly" and chosen in (None, name)]
    options = options or [
        {"time": name}
        for name in hourly
        if rows[name].nunique() == 1 or read_stamps(sample(rows[name]), ANY_ORDER).clock.any()
    ]
    if not options and dates:
        raise InputError(
            f"Column {dates[0]!r} holds dates, but no column holds the call's time of day to the minute.",
            {"columns": {"date": dates[0], "time": "NAME"}},
        )
    if not options:
        named = [sample(rows[name]) for name in rows if re.search(_TIME_WORDS, squash(name))]
        examples = [f" Column {few.name!r} holds {str(few.iloc[0])[:40]!r}." for few in named if len(few)]
        raise InputError(
            f"No column holds the date and time at which a call came in.{''.join(examples[:3])} "
            f"The columns are {listing(rows.columns, 40)}.",
            {"columns": {"time": "NAME"}},
        )

    def rank(option: Roles) -> tuple[int, bool, bool, bool]:
        """By the time's name. Then one column before two, the call's own date, and local before UTC."""
        other_date = _moment(option.get("date", "")) > _RECORDED
        return _moment(option["time"]), "date" in option, other_date, "utc" in words(option["time"])

    best = [option for option in options if rank(option) == min(map(rank, options))]
    if len(best) > 1 and rank(best[0])[:2] == (_RECORDED, False):
        # Beside "time", "created" may be the call or only its record. The call comes first.
        few = rows.iloc[:: len(rows) // 200 + 1]
        stamps = [read_stamps(few[option["time"]], ANY_ORDER) for option in best]
        moments = np.array([each.day + each.clock for each in stamps])
        behind = (moments - np.fmin.reduce(moments) >= np.timedelta64(1, "m")).mean(axis=1)
        best = [option for option, share in zip(best, behind, strict=True) if share < 0.05][:1] or best
    return _the_only(rows, best, "The call's time")
