"""The records of known phone systems, and which rows of a log are the calls to count."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from qlab._base.advice import InputError
from qlab.tables.call_columns import Roles, matching_share, named
from qlab.tables.cells import as_text, find_column, listing, matches, squash

Filter = Mapping[str, str | Sequence[str]]  # column -> values

# The fields of Asterisk's files that have no header: Master.csv, and a dump of the database, as FreePBX has.
_ASTERISK_LAYOUTS = (
    "accountcode src dst dcontext clid channel dstchannel lastapp lastdata start answer end duration billsec "
    "disposition amaflags",
    "calldate clid src dst dcontext channel dstchannel lastapp lastdata duration billsec disposition "
    "amaflags accountcode uniqueid",
)
_DISPOSITIONS = "^(ANSWERED|NO ANSWER|BUSY|FAILED|CONGESTION|CANCEL)"
_UNIQUE_ID = r"(?:^|-)\d+\.\d+$"  # the Unix time at which a channel was created, and a counter
_EXTENSION = r"^\d{2,6}$"
_CISCO_PHONE = "^(SEP[0-9A-F]{12}$|CSF|BOT|TCT|TAB)"
_TIME_PARTS = {
    "-": ("year|ano|anio", "month|mes", "day(ofmonth)?|dia"),
    ":": ("hour|hora", "min(ute|uto)?", "sec(ond)?|segundo"),
}
_DIRECTION_NAMES = "(call)?(direction|dir|type)|(sentido|direccion|tipo)(de)?(la)?(llamada)?|inout"
_INCOMING = r"(?i)^\s*(in|incoming|inbound|entrante|entrada)( calls?)?\s*$"
_NOT_INCOMING = r"(?i)^\s*(out|outgoing|outbound|internal?|saliente|salida)( calls?)?\s*$"


class Export(NamedTuple):
    table: pd.DataFrame  # with derived columns, such as a date from its parts
    roles: Roles  # those that the phone system fixes
    inner_legs: np.ndarray | bool = False  # flags for the rows that are never a call of their own
    created: pd.Series | None = None  # the Unix time at which each row's channel began


def recognise_export(rows: pd.DataFrame) -> Export:
    """Tell a known phone system by its layout. Any other table only gets its split dates joined."""
    rows = _with_asterisk_names(rows)
    names = {squash(name): name for name in rows}
    if names.keys() >= {"channel", "billsec", "disposition"}:
        return _asterisk(rows, names)
    if "datetimeorigination" in names:
        return _cucm(rows, names)
    if names.keys() & {"seizuredate", "seizuredatetime"}:  # ECaTS, whose other names explain themselves
        return Export(rows, {"date_order": "mdy"})
    for between, patterns in _TIME_PARTS.items():
        parts = named(rows, *patterns)
        if len(parts) >= (3 if between == "-" else 2) and not matching_share(rows[parts[0]], ":"):
            rows = rows.assign(**{between.join(parts): _joined(rows, parts, between)})
    return Export(rows, {})


def _with_asterisk_names(rows: pd.DataFrame) -> pd.DataFrame:
    """Name the columns of a file without a header, if its dispositions stand where Asterisk puts them."""
    for layout in _ASTERISK_LAYOUTS:
        numbered = {field: f"column {place}" for place, field in enumerate(layout.split(), 1)}
        if numbered["amaflags"] in rows and matching_share(rows[numbered["disposition"]], _DISPOSITIONS):
            return rows.rename(columns={name: field for field, name in numbered.items()})
    return rows


def _asterisk(rows: pd.DataFrame, names: dict[str, str]) -> Export:
    # Channels are like SIP/trunk-0000002a or DAHDI/i1/2025550142-1, and some are named after the caller.
    channel = rows[names["channel"]].astype("str")
    peer = channel.str.replace(r"^\w+/|/.*|-[\da-f]+(;\d)?$", "", regex=True)
    trunk = without_numbers(peer)
    call = (trunk + channel.str[-9:]).where(channel.str.contains(r"-[\da-f]{8}$"))
    # The fields after the 16th depend on cdr.conf. Of uniqueid and linkedid, the later joins more legs.
    for _, cells in rows.filter(regex=r"(?i)^(column (1[7-9]|2\d)|uniqueid|linkedid)$").astype("str").items():
        call = cells.where(cells.str.contains(_UNIQUE_ID), call)
    created = call.str.replace(r"^.*-|\.\d+$", "", regex=True).where(call.str.contains(_UNIQUE_ID))

    # No one sign will do: a caller can fake a short number, and a gateway can be named like an extension.
    signs = [
        _field_matches(rows, names.get("src"), _EXTENSION),
        _field_matches(rows, names.get("dcontext"), "(?i)internal|outgoing|outbound"),
        matches(as_text(peer), _EXTENSION),
    ]
    direction = _direction(np.sum(signs, axis=0) >= 2, _field_matches(rows, names.get("dst"), _EXTENSION))
    table = rows.assign(trunk=trunk, call=call, direction=rows.get("direction", direction))
    fields = {"calldate": "time", "start": "time", "answer": "answer", "disposition": "abandoned"}
    roles = {role: names[field] for field, role in fields.items() if field in names}
    # A queue rings its agents through Local channels. The caller's own channel has a row for each of them.
    inner_legs = matches(as_text(channel), "^Local/")
    return Export(table, roles | {"trunk": "trunk", "id": "call"}, inner_legs, created.astype(float))


def _cucm(rows: pd.DataFrame, names: dict[str, str]) -> Export:
    fields = {"answer": "datetimeconnect", "end": "datetimedisconnect", "trunk": "origdevicename"}
    roles = {role: names[field] for role, field in fields.items() if field in names}
    if "end" in roles:
        roles["duration"] = ""  # CUCM's own leaves out the wait
    from_phone = _field_matches(rows, names.get("origdevicename"), _CISCO_PHONE)
    to_phone = _field_matches(rows, names.get("destdevicename"), _CISCO_PHONE)
    derived = {"direction": rows.get("direction", _direction(from_phone, to_phone))}
    if len(parts := named(rows, "globalcallidcallmanagerid", "globalcallidcallid")) == 2:
        derived["globalCallID"] = _joined(rows, parts, "-")
        roles["id"] = "globalCallID"
    return Export(rows.assign(**derived), roles | {"time": names["datetimeorigination"], "clock": "utc"})


def _field_matches(rows: pd.DataFrame, name: str | None, pattern: str) -> np.ndarray:
    return matches(as_text(rows[name]), pattern) if name else np.zeros(len(rows), bool)


def _direction(from_inside: np.ndarray, to_inside: np.ndarray) -> pd.api.extensions.ExtensionArray:
    return pd.array(["incoming", "outgoing", "internal"], "str").take(from_inside * (1 + to_inside))


def _joined(rows: pd.DataFrame, names: list[str], between: str) -> pd.Series:
    first, *others = (rows[name].astype("str").str.removesuffix(".0") for name in names)
    return first.str.cat(others, between)


def without_numbers(names: pd.Series) -> pd.Series:
    """Cut what may be a telephone number within a name down to its last four digits."""
    return names.str.replace(r"\+?\d{3,}(\d{4})", r"...\1", regex=True)


def filtered_out(table: pd.DataFrame, where: Filter, without: Filter) -> np.ndarray:
    """Flags for the rows that lack a value of `where`, or have one of `without`."""
    flags = np.zeros(len(table), bool)
    for name, values in where.items():
        flags |= ~_has_value(table[find_column(table, name)], values)
    for name, values in without.items():
        flags |= _has_value(table[find_column(table, name)], values)
    return flags


def _has_value(column: pd.Series, values: str | Sequence[str]) -> np.ndarray:
    """Letter case and outer spaces do not count. `*` stands for any text, and `|` separates values."""
    wanted = "|".join(map(str, np.atleast_1d(values))).replace("[", "[[]").split("|")
    pattern = re.compile("|".join(fnmatch.translate(value.strip()) for value in wanted), re.IGNORECASE)
    codes, cells = pd.factorize(as_text(column).fill_null("").to_pandas())
    return np.array([bool(pattern.match(cell.strip())) for cell in cells], bool)[codes]


def question_of_direction(
    table: pd.DataFrame, counted: np.ndarray, ids: pd.Series | None, where: Filter
) -> InputError | None:
    """The question of which calls to count, if the `counted` rows plainly hold incoming calls and others."""
    for name in named(table, _DIRECTION_NAMES):
        if table[name].dtype.kind != "O" or squash(name) in map(squash, where):
            continue
        cells = as_text(table[name])
        incoming = counted & matches(cells, _INCOMING)
        others = counted & matches(cells, _NOT_INCOMING)
        if ids is not None and others.any():  # an agent's leg of an incoming call is no other call
            others &= ~ids.isin(ids[incoming].dropna()).to_numpy()
        if incoming.any() and others.any():
            return InputError(
                f"The log mixes directions: {incoming.sum():,} rows are incoming calls, and "
                f"{others.sum():,} are {listing(table[name][others].unique())}. Say which to count.",
                {"where": {name: table[name][incoming].iloc[0]}},
                {"where": {name: "*"}},
            )
    return None
