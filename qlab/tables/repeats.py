"""Rows of a call log that are not calls of their own: further rows of one id, and overlaps between files."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from qlab._base.advice import InputError

DUPLICATE, SAME_CALL = "duplicate", "another row of the same call"
LONGEST_PAUSE = pd.Timedelta(hours=6)  # between rows of one call; after it, an id has been used again
MOST_VARIANTS = 10  # so many times, positions or exact copies under one id show that it is none
_TELEPHONE = r"^\+?[-\s().]*(\d[-\s().]*){7,15}$"
# UNSET or 000; 99999; -1; what Excel leaves of a long number; a telephone number as it is dialled.
_NO_ID = r"(?i)^([^1-9]*|\D*9{5,}\D*|-1|[\d.,]+e\+\d+|(sip|tel):.*|\+\d[-\d ()]+|\(?\d{3}\)?[- ]\d{3}-\d{4})$"
_SHARED_BY_A_CALL = {
    "certain": ("id",),
    "id": ("id", "number", "trunk"),
    "incident": ("id", "number", "trunk", "lon", "lat", "time"),
}


def without(calls: pd.DataFrame, reasons: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """The rows that no reason flags. The others are counted under the first reason that does."""
    dropped, gone = Counter(calls.attrs.get("dropped", {})), np.zeros(len(calls), bool)
    for reason, flags in reasons.items():
        dropped[reason] += int(np.count_nonzero(flags & ~gone))
        gone |= flags
    kept = calls[~gone] if gone.any() else calls.copy(deep=False)
    kept.attrs["dropped"] = dict(+dropped)
    return kept


def holds_telephones(ids: pd.Series, time: np.ndarray, either: bool) -> bool:
    """Whether "ids" are callers' numbers, which do not rise with time. `either`: the name may mean both."""
    rows = pd.DataFrame({"id": ids, "time": time}, copy=False)
    rows = rows.dropna() if ids.hasnans or np.isnat(time).any() else rows
    few = rows.iloc[:: len(rows) // 2000 + 1]
    if not few["id"].str.match(_TELEPHONE).mean() > 0.5:
        return False
    first = few.groupby("id")["time"].min().reset_index()
    rising = first.rank().corr().iloc[0, 1] >= 0.8
    if rising and not either:
        return False
    repeated = rows[:0] if plainly_distinct(rows["id"]) else rows[rows["id"].duplicated(keep=False)]
    times = repeated.groupby("id")["time"].nunique().max()
    if either and times > 1 and len(first) < MOST_VARIANTS:  # so few values may rise by chance
        return True
    if either and times > 1 and rising:
        raise InputError(
            f"Column {ids.name!r} may number the calls or hold the callers' telephone numbers: "
            f"one value comes with {times} different times.",
            {"columns": {"number": str(ids.name)}},
            {"columns": {"id": str(ids.name)}},
        )
    return not rising and (either or times > 1 or (len(first) == 1 and len(rows) > 2))


def plainly_distinct(ids: pd.Series) -> bool:
    """Whether ids are distinct numbers, or text that counts up. Hashing takes longer than reading them."""
    if ids.dtype.kind in "iuf":
        ordered = np.sort(ids.to_numpy(float, na_value=np.nan))
        return not (ordered[1:] == ordered[:-1]).any()
    if ids.dtype != "str":
        return False
    growth = np.diff(ids.str.len())  # A10 follows A9
    return bool(np.where(growth == 0, ids.array[1:] > ids.array[:-1], growth > 0).all())


def fold_ids(calls: pd.DataFrame, rows: pd.DataFrame, kind: str) -> pd.DataFrame:
    """One row for each call. `rows` are the table's own, and `kind` is as for `_first_rows`."""
    ids = calls["id"]
    if not (shared := ids.duplicated(keep=False) & ids.notna()).any():
        return calls
    never_changes = kind != "certain" and len(ids) > 2 and ids.nunique(dropna=False) == 1
    placeholder = ids[shared].str.match(_NO_ID) | never_changes
    legs = calls.loc[placeholder.index[~placeholder]]
    copies = (
        rows.loc[legs.index].astype({name: "str" for name in rows if rows[name].dtype == object}).duplicated()
    )
    first = _first_rows(legs, copies, kind)
    folded = _fold(legs, first)
    folded["id"] = folded["id"].mask(folded.duplicated(["id", "time"], keep=False))
    calls = calls.assign(id=ids.mask(shared))
    calls.loc[folded.index] = folded
    later = (first != first.index).reindex(calls.index, fill_value=False).to_numpy()
    calls = without(calls, {DUPLICATE: later & calls.index.isin(copies.index[copies]), SAME_CALL: later})
    return calls if calls["id"].notna().any() else calls.drop(columns="id")


def _first_rows(calls: pd.DataFrame, copies: pd.Series, kind: str) -> pd.Series:
    """For each of `calls`, which share their ids, the label of its call's first row in the table.

    `copies` flags the exact copies of earlier rows. `kind` is "certain" for a phone system's own ids, "id"
    for others, and "incident" where many people may ring about one thing, so that only one time is one call.
    """
    keys = [name for name in _SHARED_BY_A_CALL[kind] if name in calls]
    rows = calls.assign(copy=copies, key=calls.groupby(keys, dropna=False, sort=False).ngroup())
    rows = rows.sort_values(["key", "time"], kind="stable")
    pause = rows["time"].diff().where(rows["key"].diff() == 0)
    same_call = pause <= LONGEST_PAUSE
    if kind != "certain":
        variant = rows["copy"] | ~rows.duplicated(["key", "time", "lon", "lat"])
        same_call &= variant.groupby(rows["id"]).transform("sum") < MOST_VARIANTS
        # Where ids mostly come round again days later, the few that do so within hours are new calls too.
        later = pause > pd.Timedelta(0)
        if 10 * (same_call & later).sum() < (pause > LONGEST_PAUSE).sum():
            same_call &= ~later
    run = (~same_call).cumsum()
    return rows.index.to_series().groupby(run).transform("min").sort_index()


def _fold(legs: pd.DataFrame, first: pd.Series) -> pd.DataFrame:
    """One row for each call: its earliest, completed from the others, and lasting until the last ends."""
    legs = legs.sort_values("time", kind="stable")
    calls = legs.groupby(first).first()
    later = (legs["time"] - legs["time"].groupby(first).transform("min")).dt.total_seconds()
    if "duration" in legs:
        calls["duration"] = (later + legs["duration"]).groupby(first).max()
    if "abandoned" in legs:
        calls["abandoned"] = legs["abandoned"].groupby(first).all()
        if "wait" in legs:  # until the first answer, or else until the caller gave up
            waited = later + legs["wait"]
            calls["wait"] = (
                waited.mask(legs["abandoned"]).groupby(first).min().fillna(waited.groupby(first).max())
            )
    return calls


def overlap(calls: pd.DataFrame, file_sizes: Sequence[int]) -> np.ndarray:
    """Flags for the calls that an earlier file lists too. Each call there answers for one here."""
    flags = np.zeros(len(calls), bool)
    if len(file_sizes) < 2:
        return flags
    file = np.repeat(np.arange(len(file_sizes)), file_sizes)
    spans = calls["time"].groupby(file).agg(["min", "max"])
    members = calls.groupby(file).indices
    for here in spans.index:
        shared = (
            (spans.index < here) & (spans["min"] <= spans["max"][here]) & (spans["max"] >= spans["min"][here])
        )
        for there in spans.index[shared]:
            start, end = spans["min"][[here, there]].max(), spans["max"][[here, there]].min()
            old, new = (
                members[each][calls["time"].iloc[members[each]].between(start, end)] for each in (there, here)
            )
            repeated = _repeats(calls.iloc[new], calls.iloc[old])
            # Logs of two trunks or centres cover the same hours too, but agree only here and there.
            if 2 * repeated.sum() > min(len(old), len(new)):
                flags[new[repeated]] = True
    return flags


def _repeats(new: pd.DataFrame, old: pd.DataFrame) -> np.ndarray:
    """Flags for the rows of `new` that `old` has too, going by the columns that both fill."""
    names = ["time", "lon", "lat", "id", "number", "trunk"]
    names = [name for name in names if all(name in rows and rows[name].notna().any() for rows in (old, new))]
    if not names:
        return np.zeros(len(new), bool)
    keys = [rows[names].round({"lon": 6, "lat": 6}) for rows in (old, new)]
    numbered = [key.assign(copy=key.groupby(names, dropna=False).cumcount()) for key in keys]
    return pd.concat(numbered).duplicated().to_numpy()[len(old) :]
