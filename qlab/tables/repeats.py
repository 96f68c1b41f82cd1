"""Rows of a call log that are not calls of their own: further rows of one id, and overlaps between files."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from qlab._base.advice import InputError

DUPLICATE, SAME_CALL = "duplicate", "another row of the same call"
LONGEST_PAUSE = pd.Timedelta(hours=6)  # between rows of one call; after a longer one, the id has been reused
MOST_VARIANTS = 10  # an id with this many distinct times, positions or exact copies is a placeholder
_TELEPHONE = r"^\+?[-\s().]*(\d[-\s().]*){7,15}$"
# Not ids: UNSET or 000; 99999; -1; what Excel leaves of a long number; a telephone number as it is dialled.
_NO_ID = r"(?i)^([^1-9]*|\D*9{5,}\D*|-1|[\d.,]+e\+\d+|(sip|tel):.*|\+\d[-\d ()]+|\(?\d{3}\)?[- ]\d{3}-\d{4})$"
# For each kind of id, the columns in which two rows must agree to be one call.
_SHARED_BY_A_CALL = {
    "certain": ("id",),  # from a known phone system
    "id": ("id", "number", "trunk"),
    "incident": ("id", "number", "trunk", "lon", "lat", "time"),  # many people may ring about one
}


def drop_rows(calls: pd.DataFrame, reasons: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """The rows that no reason flags. The others are counted under the first reason that does."""
    dropped, gone = Counter(calls.attrs.get("dropped", {})), np.zeros(len(calls), bool)
    for reason, flags in reasons.items():
        dropped[reason] += int(np.count_nonzero(flags & ~gone))
        gone |= flags
    kept = calls[~gone] if gone.any() else calls.copy(deep=False)
    kept.attrs["dropped"] = dict(+dropped)
    return kept


def holds_telephones(ids: pd.Series, time: np.ndarray, may_be_telephone: bool) -> bool:
    """Whether a column with an id's name holds callers' numbers. Unlike ids, those do not rise with time.

    `may_be_telephone` says that the name has both meanings, as "call number" does.
    """
    rows = pd.DataFrame({"id": ids, "time": time}, copy=False)
    first = rows.iloc[:: len(rows) // 2000 + 1].groupby("id", as_index=False).min()
    if not first["id"].str.match(_TELEPHONE).mean() > 0.5:
        return False
    rising = first.rank().corr().iloc[0, 1] >= 0.8
    if rising and not may_be_telephone:
        return False
    rings_again = rows[ids.duplicated(keep=False)].groupby("id")["time"].nunique().max() > 1
    if rising and rings_again:
        problem = f"Column {ids.name!r} may number the calls or hold the callers' telephone numbers."
        raise InputError(problem, {"columns": {"number": ids.name}}, {"columns": {"id": ids.name}})
    return not rising and (may_be_telephone or rings_again)


def merge_by_id(calls: pd.DataFrame, rows: pd.DataFrame, kind: str) -> pd.DataFrame:
    """One row for each call. `rows` are the table's own, and `kind` is a key of `_SHARED_BY_A_CALL`."""
    ids = calls["id"]
    growth = np.diff(ids.str.len())  # A10 follows A9
    if np.where(growth == 0, ids.array[1:] > ids.array[:-1], growth > 0).all():  # quicker than hashing
        return calls
    if not (shared := ids.duplicated(keep=False) & ids.notna()).any():
        return calls
    never_changes = kind != "certain" and len(ids) > 2 and ids.nunique(dropna=False) == 1
    legs = calls[shared & ~ids.str.match(_NO_ID) & (not never_changes)].sort_values("time", kind="stable")
    copies = rows.loc[legs.index].astype(dict.fromkeys(rows.columns[rows.dtypes == "O"], "str")).duplicated()

    key = legs.groupby([name for name in _SHARED_BY_A_CALL[kind] if name in legs], dropna=False).ngroup()
    pause = legs["time"].groupby(key).diff()
    same_call = pause <= LONGEST_PAUSE
    if kind != "certain":
        variants = copies | ~legs.assign(key=key).duplicated(["key", "time", "lon", "lat"])
        same_call &= variants.groupby(legs["id"]).transform("sum") < MOST_VARIANTS
        # Where ids are mostly reused days later, those that recur within hours are new calls too.
        later = pause > pd.Timedelta(0)
        if 10 * (same_call & later).sum() < (pause > LONGEST_PAUSE).sum():
            same_call &= ~later
    first = legs.index.to_series().groupby([key, (~same_call).groupby(key).cumsum()]).transform("min")

    merged = _merge_legs(legs, first)
    merged["id"] = merged["id"].mask(merged.duplicated(["id", "time"], keep=False))
    calls = calls.assign(id=ids.mask(shared))
    calls.loc[merged.index] = merged
    further = calls.index.isin(legs.index.difference(merged.index))
    calls = drop_rows(calls, {DUPLICATE: further & calls.index.isin(legs.index[copies]), SAME_CALL: further})
    return calls if calls["id"].notna().any() else calls.drop(columns="id")


def _merge_legs(legs: pd.DataFrame, first: pd.Series) -> pd.DataFrame:
    """Each call is its earliest leg (row), completed from the others, and lasting until the last ends."""
    calls = legs.groupby(first).first()
    later = (legs["time"] - legs["time"].groupby(first).transform("min")).dt.total_seconds()
    if "duration" in legs:
        calls["duration"] = (later + legs["duration"]).groupby(first).max()
    if "abandoned" in legs:
        calls["abandoned"] = legs["abandoned"].groupby(first).all()
        if "wait" in legs:  # until the first answer, or else until the caller gave up
            waited = later + legs["wait"]
            answered = waited.mask(legs["abandoned"]).groupby(first).min()
            calls["wait"] = answered.fillna(waited.groupby(first).max())
    return calls


def overlap(calls: pd.DataFrame, file_sizes: Sequence[int]) -> np.ndarray:
    """Flags for the calls that an earlier file lists too. Equal calls pair off one to one."""
    flags = np.zeros(len(calls), bool)
    if len(file_sizes) < 2:
        return flags
    keys = calls.filter(["time", "lon", "lat", "id", "number", "trunk"]).round({"lon": 6, "lat": 6})
    files = [keys.iloc[start:stop] for start, stop in pairwise(np.cumsum([0, *file_sizes]))]
    starts, ends = (
        pd.to_datetime([file["time"].agg(end) for file in files]).to_numpy() for end in ("min", "max")
    )
    for pair in np.argwhere(np.triu((starts[:, None] <= ends) & (ends[:, None] >= starts), 1)):
        old, new = (
            files[each][files[each]["time"].between(max(starts[pair]), min(ends[pair]))] for each in pair
        )
        names = [name for name in keys if name == "time" or (old[name].count() and new[name].count())]
        numbered = [
            part[names].assign(copy=part.groupby(names, dropna=False).cumcount()) for part in (old, new)
        ]
        repeated = new.index[pd.concat(numbered).duplicated().iloc[len(old) :]]
        # Logs of two trunks or centres cover the same hours too, but agree only here and there.
        if 2 * len(repeated) > min(len(old), len(new)):
            flags[repeated] = True
    return flags
