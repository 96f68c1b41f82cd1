"""Which column of a call log is which, from English and Spanish names and from what the cells hold."""

import re
from collections.abc import Mapping

import pandas as pd

from qlab._base.advice import spell
from qlab._base.checks import suggestion
from qlab.tables.cells import as_text, find_column, listing, matches, sample, squash, words
from qlab.tables.dates import ORDERS
from qlab.tables.positions import holds_positions
from qlab.tables.time_columns import time_options

PAIR_ROLES = ("position", "lat_lon", "lon_lat")
ROLES = ("time", "date", "lon", "lat", *PAIR_ROLES, "id", "incident", "duration", "wait", "operator")
SETTINGS = ("date_order", "crs")
_SYNONYMS = {"longitude": "lon", "lng": "lon", "x": "lon", "latitude": "lat", "y": "lat", "call_id": "id"}

_AXES = (
    (r"(gps|geo|inc|call|dec)?lat|.*latitude?", r"(gps|geo|inc|call|dec)?(lon|lng|long)|.*longitude?"),
    (
        r"y|y(coord|pos).*|(coord.*|map|geo|utm|point)y|northing",
        r"x|x(coord|pos).*|(coord.*|map|geo|utm|point)x|easting",
    ),
)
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
            hint = suggestion(key, (*ROLES, *SETTINGS))
            raise ValueError(f"{key!r} is an unknown key for a column's role. {hint}")
        if role == "time" and isinstance(value, list | tuple) and len(value) == 2:
            given["date"], value = value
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
    if not roles.keys() >= {"time", "date"}:
        chosen = roles.pop("time", None) or roles.pop("date", None)
        roles |= _the_only(
            rows, time_options(rows.drop(columns=list(roles.values())), chosen), "The call's time"
        )
    for role, patterns in _NAMES.items():
        if role not in given and not (role == "incident" and ("id" in given or "id" in roles)):
            free = [name for name in rows if name not in roles.values()]
            named = (name for pattern in patterns for name in free if re.fullmatch(pattern, squash(name)))
            if name := next(named, None):
                roles[role] = name
    return roles


def _the_only(rows: pd.DataFrame, options: list[dict[str, str]], what: str) -> dict[str, str]:
    """Several options are one only where they hold the same cells."""
    first, *others = options

    def same(option: dict[str, str]) -> bool:
        return option.keys() == first.keys() and all(rows[option[r]].equals(rows[first[r]]) for r in first)

    if not all(map(same, others)):
        choices = listing(" with ".join(option.values()) for option in (first, *others))
        raise ValueError(
            f"{what} is ambiguous: it may be {choices}. Choose one, as in {spell(columns=first)}."
        )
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
            'Name them, as in columns={"lat": "...", "lon": "..."} or columns={"position": "..."}. '
            "Street addresses must be turned into coordinates first."
        )

    def rank(option: dict[str, str]) -> int:
        name = squash(next(iter(option.values())))
        plain = re.fullmatch(
            "lat(itude?)?|y|position|posici.*n|location|geom(etry)?|coordinates|coordenadas", name
        )
        return 0 if plain else 1 if _OF_THE_CALL.search(name) else 2

    best = min(map(rank, options))
    return _the_only(rows, [option for option in options if rank(option) == best], "The call's position")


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
