"""From the rows of a call log to typed legs. A call has one leg, or several that `repeats` joins.

A finished log and a live one both come through here.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qlab._base.advice import InputError
from qlab.tables import cells, times
from qlab.tables.call_columns import ABANDONED_WORDS, NO, SETTINGS, YES, Roles, check_columns, find_roles
from qlab.tables.exports import (
    Filter,
    filtered_out,
    question_of_direction,
    recognise_export,
    without_numbers,
)
from qlab.tables.positions import PAIR_ROLES, read_positions
from qlab.tables.repeats import LONGEST_PAUSE, SAME_CALL, holds_telephones

NO_TIME, FILTERED = "unusable time", "filtered out"
COLUMNS = ("time", "lon", "lat", "duration", "wait", "operator", "id", "number", "trunk", "abandoned")
_WIDE_SPACES = "\u00a0\u2000-\u200a\u202f\u3000"
_LEAST_OFFSET = 30 * 60  # seconds: a clock that is this near to UTC is UTC

Columns = Mapping[str, pd.Series]  # role -> cells


@dataclass
class Reading:
    """The options of `read_calls`, checked."""

    columns: Mapping[str, str] = field(default_factory=dict)
    timezone: str | None = None
    encoding: str | None = None
    where: Filter = field(default_factory=dict)
    without: Filter = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.columns = check_columns(self.columns)
        times.check_timezone(self.timezone)
        if not isinstance(self.where, Mapping) or not isinstance(self.without, Mapping):
            raise ValueError('`where` and `without` map a column to its values, as in {"type": "drill"}.')


class Legs(NamedTuple):
    table: pd.DataFrame  # one row for each of the log's, with the columns and `attrs` of `read_calls`
    unused: dict[str, np.ndarray]  # flags for the rows that do not count, by reason
    id_kind: str  # which says how legs with one id are joined
    question: InputError | None  # which directions to count, if that was not asked


def parse_legs(rows: pd.DataFrame, reading: Reading, settled: Roles | None = None, ask: bool = True) -> Legs:
    """Type the rows of a log.

    `settled` are the roles that earlier rows of the same log had. Unless `ask`, it is no error if most rows
    have no time, or if they mix directions.
    """
    export = recognise_export(rows)
    table, given = export.table, reading.columns
    known = _known_roles(table, settled or {}, export.roles, given)
    roles = find_roles(table, known)
    column = {role: table[name] for role, name in roles.items()}

    # Lengths are taken on the log's own clock, since one in UTC has no hour that repeats.
    written_zone = "UTC" if known.get("clock") == "utc" else reading.timezone
    spelling = known.get("date_format") or known.get("date_order")
    written, zone, order = times.read_wall_clock(column["time"], column.get("date"), spelling, written_zone)
    if ask:
        _check_readable(~np.isnat(written), _present(column, "date", "time"), "a date and time")
    found = _read_cells(column, given, rows)
    found = _from_answer_and_end(column, found, written, spelling or order, written_zone, "answer" in known)
    found["time"], zone = _on_centres_clock(
        written, zone, known.get("clock"), export.created, reading.timezone
    )
    id_kind = _add_ids(found, roles, column, known)

    legs = pd.DataFrame({name: found[name] for name in COLUMNS if name in found}, rows.index, copy=False)
    dropped = rows.attrs.get("dropped", {})
    legs.attrs = {
        "origin": rows.attrs.get("origin", "real"),
        "records": len(rows) + sum(dropped.values()),
        "features": rows.shape[1],
        "columns": roles,
        "date_order": order,
        "timezone": zone,
        "dropped": dropped,
    }
    untimed, unwanted = np.isnat(written), filtered_out(table, reading.where, reading.without)
    counted = ~(untimed | unwanted | export.inner_legs)
    question = question_of_direction(table, counted, legs.get("id"), reading.where)
    if ask and question:
        raise question
    unused = {NO_TIME: untimed, SAME_CALL: export.inner_legs & ~untimed, FILTERED: unwanted}
    if roles.get("id", "") == export.roles.get("id"):
        id_kind = "certain"
    return Legs(legs, unused, id_kind, question)


def _known_roles(table: pd.DataFrame, settled: Roles, fixed: Roles, given: Mapping[str, str]) -> Roles:
    """What the user has given wins over what the phone system fixes, and that over what was settled."""
    earlier = {role: name for role, name in settled.items() if name in table or role in SETTINGS}
    return {role: name for role, name in (earlier | fixed).items() if name not in given.values()} | {**given}


def _present(column: Columns, *roles: str) -> list[pd.Series]:
    return [column[role] for role in roles if role in column]


def _read_cells(column: Columns, given: Mapping[str, str], rows: pd.DataFrame) -> dict[str, Any]:
    """The position, and the roles that need only their own column."""
    placing = _present(column, "lon", "lat", *PAIR_ROLES)
    lon, lat = read_positions(column, given) if placing else np.full((2, len(rows)), np.nan)
    _check_readable(~np.isnan(lon), placing, "a position", {"columns": {"position": ""}})
    found = {"lon": lon, "lat": lat}
    found |= {role: read(column[role]) for role, read in READERS.items() if role in column}
    for role in column.keys() & {"duration", "wait"}:
        decimal = cells.decimal_mark(rows) if column[role].dtype.kind == "O" else "."
        found[role] = times.read_seconds(column[role], decimal)
        _check_readable(~np.isnan(found[role]), [column[role]], "a length of time", {"columns": {role: ""}})
    if found.keys() >= {"trunk", "number"}:
        found["trunk"] = _without_callers(found["trunk"], found["number"])
    return found


def _without_callers(trunks: pd.Series, numbers: pd.Series) -> pd.Series:
    """Trunks are shown and stored in full, so one that holds the caller's number must lose it."""
    if not trunks.drop_duplicates().str.contains(r"\d{7}").any():
        return trunks
    pairs = zip(trunks.fillna(""), numbers.fillna("").str[-7:], strict=True)
    holds_caller = np.array([len(digits) == 7 and digits in trunk for trunk, digits in pairs])
    return trunks.mask(holds_caller, without_numbers(trunks))


def _from_answer_and_end(
    column: Columns, found: dict[str, Any], time: np.ndarray, order: str | None, zone: str | None, sure: bool
) -> dict[str, Any]:
    """Add what the times of answer and hang-up show. Unless `sure`, an empty column shows nothing."""
    if "end" in column and "duration" not in found:
        found = found | {"duration": _seconds_until(column["end"], time, order, zone)}
    if "answer" not in column:
        return found
    wait = _seconds_until(column["answer"], time, order, zone)
    unanswered = np.isnan(wait)
    if unanswered.all() and not sure:
        return found
    return {
        "abandoned": unanswered,
        "wait": np.where(unanswered, found.get("duration", np.nan), wait),
    } | found


def _on_centres_clock(
    written: np.ndarray, zone: str | None, clock: str | None, created: pd.Series | None, timezone: str | None
) -> tuple[np.ndarray, str | None]:
    """Convert the times that are known to be in UTC, by the `clock` or by the time in their call's id."""
    if clock == "utc":
        in_utc = np.ones(len(written), bool)
    elif clock is None and created is not None:
        ahead = pd.Series((written - np.datetime64(0, "s")) / times.SECOND, created.index) - created
        # A call's later legs start after its id was made, and a row without an id is like its neighbours.
        in_utc = (ahead.groupby(created).transform("min").ffill().bfill().abs() < _LEAST_OFFSET).to_numpy()
    else:
        return written, zone
    if timezone:
        return np.where(in_utc, times.from_utc(written, timezone), written), timezone
    return written, "UTC" if in_utc.mean() > 0.9 else zone


def _add_ids(found: dict[str, Any], roles: Roles, column: Columns, known: Roles) -> str:
    """Add the ids to `found` and return their role. If they are telephone numbers, correct `roles`."""
    role = "id" if "id" in column else "incident"
    if role not in column:
        return role
    ids = read_names(column[role]).rename(roles[role])
    may_be_telephone = role == "id" and "id" not in cells.words(ids.name)  # "call number"
    if role in known or not holds_telephones(ids, found["time"], may_be_telephone):
        found["id"] = ids
        return role
    del roles[role]
    if may_be_telephone and "number" not in roles:
        roles["number"] = str(ids.name)
        found["number"] = _read_telephones(ids)
    return role


def _seconds_until(later: pd.Series, time: np.ndarray, order: str | None, timezone: str | None) -> np.ndarray:
    """Seconds from arrival to answer or hang-up. `later` holds timestamps, times of day or the seconds."""
    filled = later.mask(later.isin([0, "0", "0:00:00", "00:00:00"]))
    few = cells.without_blanks(cells.sample(filled))
    spelling = order if order and "%" in order else times.ANY_ORDER
    if few.empty or np.isnat(times.read_parts(few, spelling).day).mean() < 0.5:
        seconds = (times.read_wall_clock(filled, None, order, timezone)[0] - time) / times.SECOND
        return np.where(seconds >= 0, seconds, np.nan)
    if cells.number_share(few) <= 0.5:
        lengths = (times.read_clock(later).clock - (time - time.astype("M8[D]"))) % times.DAY
        if 2 * (soon := lengths < LONGEST_PAUSE).sum() > filled.count():
            return np.where(soon, lengths / times.SECOND, np.nan)
    return times.read_seconds(later)


def _check_readable(readable: np.ndarray, columns: list[pd.Series], what: str, *way_out: Any) -> None:
    """Raise if most filled cells are unreadable. `way_out` is advice for doing without an optional column."""
    if 2 * np.count_nonzero(readable) > len(readable):
        return
    for column in columns:
        failed = cells.without_blanks(cells.sample(column[~readable]))
        spelt = cells.matches(cells.as_text(failed), "[2-9]")  # unlike 0, -1 and REDACTED
        mostly = len(failed) and spelt.mean() * column[~readable].count() > readable.sum()
        if mostly or not (way_out or readable.any()):
            row = column.index[~readable][0] if failed.empty else failed.index[int(spelt.argmax())]
            found = " with ".join(f"{str(each[row])[:60]!r} in column {each.name!r}" for each in columns)
            problem = f"Most rows do not hold {what} that can be used: record {row + 1} has {found}."
            raise InputError(problem, *way_out)


def read_names(column: pd.Series) -> pd.Series:
    """Text without the spaces around it, and missing for a mark such as N/A."""
    if column.dtype.kind in "iuf":
        with suppress(pa.ArrowInvalid):  # whole numbers, which a missing cell has turned into floats
            return pd.Series(pa.array(column).cast(pa.int64()).cast(pa.large_string()), column.index, "str")
    text = pc.ascii_trim_whitespace(cells.as_text(column))
    blank = pc.is_in(pc.ascii_lower(text), pa.array(cells.NO_VALUE, text.type))
    return pd.Series(pc.if_else(blank, None, text), column.index, "str")


def _read_categories(column: pd.Series) -> pd.Series:
    """Text with one spelling for each value, whatever its case and spacing."""
    distinct = pd.Series(column.unique()).dropna()
    if column.dtype == "str" and cells.cell_codes(distinct)[1] == distinct.tolist():
        return column
    codes, names = cells.cell_codes(column)
    return pd.Series(pd.array(names, "str").take(codes, allow_fill=True), column.index)


def _read_telephones(column: pd.Series) -> pd.Series:
    """Numbers without punctuation. Words, zeros and what Excel leaves of a long one are missing."""
    numbers = read_names(column)
    if not numbers.dropna().str.isdigit().all():
        numbers = numbers.mask(numbers.str.match(r"(?i)^(-1|[\d.,]+e\+\d+)$"))
        numbers = numbers.str.replace(rf"^.*<|>$|\.0$|[\s{_WIDE_SPACES}(),./-]", "", regex=True)
    return numbers.where(numbers.str.contains("[1-9]"))


def _read_abandoned(column: pd.Series) -> pd.Series:
    """Yes or no, or outcomes such as HANG and ANSWERED."""
    if cells.squash(column.name).endswith("answered"):
        return read_names(column).str.match(NO)
    if column.dtype.kind in "biuf":
        return column.fillna(False).astype(bool)
    codes, outcomes = pd.factorize(read_names(column))
    abandoned = outcomes.str.match(YES) | outcomes.str.match(f"{ABANDONED_WORDS}|cancel|chanunavail")
    answered = outcomes.str.match(NO) | outcomes.str.contains("(?i)answer|agent|complet|connect|atendida")
    if len(outcomes) and not (abandoned | answered).any():
        raise InputError(
            f"Column {column.name!r} holds {cells.listing(outcomes, 5)}, which do not say which calls were "
            "abandoned. Write them as yes and no, or do without.",
            {"columns": {"abandoned": ""}},
        )
    return pd.Series(np.append(abandoned, False)[codes], column.index)


READERS = {
    "operator": _read_categories,
    "number": _read_telephones,
    "trunk": _read_categories,
    "abandoned": _read_abandoned,
}
