"""Rows of a call log that are not calls of their own: further rows of one id, and overlaps between files."""

from collections import Counter
from collections.abc import Mapping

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


def real_ids(ids: pd.Series, kind: str) -> pd.Series:
    """The ids without placeholders. A known phone system writes none, though its serials may be all zeros."""
    return ids if kind == "certain" else ids.mask(ids.str.match(_NO_ID))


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


def join_legs(legs: pd.DataFrame, rows: pd.DataFrame, files: np.ndarray, id_kind: str) -> pd.DataFrame:
    """One row for each call, with the index of its first leg.

    `rows` tell exact copies: they are the log's own rows, or hashes of them. `files` numbers each leg's file,
    and `id_kind` is a key of `_SHARED_BY_A_CALL`.
    """
    legs = drop_rows(legs, {DUPLICATE: overlap(legs, files, legs=True)})
    return _merge_by_id(legs, rows, id_kind) if "id" in legs else legs


def _merge_by_id(calls: pd.DataFrame, rows: pd.DataFrame, kind: str) -> pd.DataFrame:
    ids = calls["id"]
    growth = np.diff(ids.str.len())  # A10 follows A9
    if np.where(growth == 0, ids.array[1:] > ids.array[:-1], growth > 0).all():  # quicker than hashing
        return calls
    if not (shared := ids.duplicated(keep=False) & ids.notna()).any():
        return calls
    never_changes = kind != "certain" and len(ids) > 2 and ids.nunique(dropna=False) == 1
    legs = calls[shared & real_ids(ids, kind).notna() & (not never_changes)].sort_values(
        "time", kind="stable"
    )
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


def overlap(calls: pd.DataFrame, files: np.ndarray, legs: bool = False) -> np.ndarray:
    """Flags for the rows that a file of a lower number lists too. Equal rows pair off one to one.

    The `legs` of one call share all that identifies it, so their outcomes must agree as well.
    """
    flags = np.zeros(len(calls), bool)
    if (files == files[:1]).all():
        return flags
    outcome = ["duration", "abandoned"] if legs and "id" in calls else []
    keys = calls.filter(["time", "lon", "lat", "id", "number", "trunk", *outcome]).round({"lon": 6, "lat": 6})
    time = calls["time"].to_numpy()
    by_time = np.argsort(time, kind="stable")
    ordered = time[by_time]
    for file, new in sorted(pd.Series(files).groupby(files).indices.items()):
        during = by_time[
            ordered.searchsorted(time[new].min()) : ordered.searchsorted(time[new].max(), "right")
        ]
        old = during[(files[during] < file) & ~flags[during]]
        if not len(old):
            continue
        new = new[(time[new] >= time[old[0]]) & (time[new] <= time[old[-1]])]
        if 2 * np.isin(time[new], time[old]).sum() > min(len(old), len(new)):  # which is quick to rule out
            flags[new] = _repeated(keys.iloc[old], keys.iloc[new])
    return flags


def _repeated(old: pd.DataFrame, new: pd.DataFrame) -> np.ndarray:
    """Which `new` rows are among the `old` ones of the same hours, if enough are to rule out chance."""
    in_both = (old.count() > 0) & (new.count() > 0)
    old_keys = pd.util.hash_pandas_object(old.loc[:, in_both], index=False)
    new_keys = pd.util.hash_pandas_object(new.loc[:, in_both], index=False)
    repeated = among(new_keys.to_numpy(), old_keys.to_numpy())
    if max(old_keys.duplicated().mean(), new_keys.duplicated().mean()) < 0.1:
        # Logs of two trunks or centres cover the same hours too, but agree only here and there.
        # And one equal time, with nothing else to compare, is no evidence.
        least = max(min(len(old), len(new)) / 2, in_both.sum() == 1)
        return repeated & (repeated.sum() > least)
    # Where calls look alike, as in a flood timed to the minute, nearly all rows of both files must agree.
    # The first and the last time do not count, since either file may have only some of their calls.
    first, last = old["time"].min(), old["time"].max()
    old_inside = old["time"].between(first, last, "neither").to_numpy()
    new_inside = new["time"].between(first, last, "neither").to_numpy()
    return repeated & (repeated[new_inside].sum() > 0.75 * max(old_inside.sum(), new_inside.sum()))


def among(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """As `np.isin`, but for multisets: each entry of `known` matches one value at most."""
    known = np.sort(known)
    copies = np.searchsorted(known, values, side="right") - np.searchsorted(known, values)
    return pd.Series(values).groupby(values).cumcount().to_numpy() < copies
