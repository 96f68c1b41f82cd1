"""Calls as plain arrays in time order. Times are whole microseconds on the centre's wall clock."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from qlab._base.compiled import compiled

US_A_MINUTE = 60_000_000
HOUR = 60 * US_A_MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
# Fewer calls than this cannot move the clock on, so a mistyped year does not blind the monitor.
STRAY_CALLS = 10
LONGEST_CALL = 8 * HOUR  # a longer call holds its line for this long
MEASURES = ("lon", "lat", "duration", "wait")
HASHED = ("number", "prefix")  # personal data, hashed with a secret key
LINE_DIGITS = 4  # a prefix is a number without its last digits


@dataclass(frozen=True)
class Feed:
    """One array a column. A DataFrame would take longer to slice than a small batch takes to score."""

    time: np.ndarray
    lon: np.ndarray  # NaN, like the next three, where it is unknown
    lat: np.ndarray
    duration: np.ndarray
    wait: np.ndarray
    abandoned: np.ndarray
    number: np.ndarray  # a hash, like the next three, or 0 where it is unknown
    prefix: np.ndarray
    trunk: np.ndarray
    id: np.ndarray
    flags: np.ndarray  # bits: each kind of signal that fired here over a short span, and `signals.REPEAT`

    @classmethod
    def of(cls, time: Any = (), **known: Any) -> "Feed":
        """Columns that are not given are unknown, and take no memory."""
        blanks = {name: np.nan if name in MEASURES else 0 for name in cls.__annotations__}
        columns = {name: np.broadcast_to(blank, len(time)) for name, blank in blanks.items()}
        given = {"time": time, **known}
        return cls(**columns | {name: np.array(given[name], columns[name].dtype) for name in given})

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: Any) -> "Feed":
        return Feed(*(column[rows] for column in vars(self).values()))

    def ends(self) -> np.ndarray:
        """When each call was over. One of unknown duration is over at once."""
        lengths = np.minimum(np.nan_to_num(self.duration) * 1e6, LONGEST_CALL)
        return self.time + lengths.astype(np.int64)

    def minutes_between(self, first: int, until: int, busy: int) -> np.ndarray:
        """Each minute of the gaps before the calls from `first` on, of those that begin with `busy` lines.

        The last gap ends at `until`.
        """
        rows = np.arange(max(first - 1, 0), len(self))
        in_progress = rows + 1 - count_before(np.sort(self.ends(), kind="stable"), self.time[rows])
        gaps = np.clip(np.diff(self.time[rows], append=until), 0, LONGEST_CALL)
        minutes = gaps // US_A_MINUTE * (in_progress >= busy)
        into_gap = 1 + np.arange(minutes.sum()) - np.repeat(np.cumsum(minutes) - minutes, minutes)
        return np.repeat(self.time[rows], minutes) + into_gap * US_A_MINUTE

    def known(self) -> dict[str, np.ndarray]:
        """The columns that hold anything."""
        return {name: column for name, column in vars(self).items() if np.nan_to_num(column).any()}

    def merged(self, *others: "Feed") -> "Feed":
        """A copy of all these feeds in time order, with the `others` last among equal times."""
        columns = zip(*(vars(feed).values() for feed in (self, *others)), strict=True)
        return Feed(*map(np.concatenate, columns)).in_order()

    def since(self, moment: int) -> "Feed":
        """A copy from the start of that moment's hour, which does not keep the whole feed in memory."""
        return Feed.of(**vars(self[np.searchsorted(self.time, moment // HOUR * HOUR) :]))

    def in_order(self) -> "Feed":
        if (self.time[1:] >= self.time[:-1]).all():
            return self
        return self[np.argsort(self.time, kind="stable")]

    def fingerprints(self, timed: bool = True) -> np.ndarray:
        """A hash of each row's id or else all its other cells, and if `timed`, of its time."""
        cells = np.zeros(len(self), np.uint64)
        for column in (self.lon, self.lat, self.duration, self.abandoned, self.number, self.trunk):
            cells = pd.util.hash_array(cells ^ np.nan_to_num(column, nan=-1).view(np.uint64))
        return np.where(self.id != 0, self.id, cells.view(np.int64)) ^ (self.time * timed)


def to_feed(calls: pd.DataFrame, key: str) -> Feed:
    """`calls` have been through `check_calls`."""
    columns = {name: calls[name] for name in (*MEASURES, "abandoned") if name in calls}
    for kind in (*HASHED, "trunk", "id"):
        if kind.replace("prefix", "number") in calls or f"{kind} hash" in calls:
            columns[kind] = hashed(calls, kind, key)
    return Feed.of(to_ticks(calls["time"]), **columns).in_order()


def sources(calls: pd.DataFrame, kind: str) -> pd.Series:
    """Each call's "number", "prefix", "trunk" or "id", as text."""
    texts = calls.get(kind.replace("prefix", "number"), pd.Series(index=calls.index, dtype="str"))
    if kind != "prefix":
        return texts
    return texts.where(texts.str.len() >= LINE_DIGITS + 3).str[:-LINE_DIGITS] + "x" * LINE_DIGITS


def hashed(calls: pd.DataFrame, kind: str, key: str) -> np.ndarray:
    """SipHash of `sources`. Numbers need the secret `key`, or trying them all would undo the hash.

    Calls that were stored without their numbers bring their hashes, in a column such as "number hash".
    """
    if f"{kind} hash" in calls:
        return calls[f"{kind} hash"].to_numpy(np.int64)
    codes, distinct = pd.factorize(sources(calls, kind))
    key = key if kind in HASHED else "0" * len(key)
    hashes = pd.util.hash_array(np.asarray(distinct, object), hash_key=key, categorize=False)
    return np.r_[hashes.view(np.int64), 0][codes]


def masked(number: str) -> str:
    """The last digits of a number or a prefix, and never more than half of them.

    >>> masked("+12105550142"), masked("1210555xxxx"), masked("12175")
    ('…0142', '…555xxxx', '…75')
    """
    digits = len(number.rstrip("x"))
    return number if number.startswith("…") else "…" + number[digits - min(LINE_DIGITS, digits // 2) :]


def to_ticks(times: Any) -> np.ndarray:
    return np.asarray(times, "datetime64[us]").view(np.int64)


def to_times(ticks: Any) -> np.ndarray:
    return np.asarray(ticks, np.int64).view("datetime64[us]")


@compiled()
def count_before(times: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """As `np.searchsorted`, for moments that are sorted too, and several times as fast."""
    counts, count = np.empty(len(moments), np.int64), 0
    for index, moment in enumerate(moments):
        while count < len(times) and times[count] < moment:
            count += 1
        counts[index] = count
    return counts


def runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal values starts, and its length."""
    edges = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1], [True]]))
    return edges[:-1], np.diff(edges)


def within(time: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Whether each time lies in one of the periods, which are rows of start and end."""
    starts, ends = np.sort(periods, axis=0).T
    return np.searchsorted(starts, time, side="right") > np.searchsorted(ends, time)


def covered_time(time: np.ndarray) -> int:
    """The microseconds that sorted times cover, without gaps of over a day."""
    gaps = np.diff(time)
    return int(gaps[gaps <= DAY].sum())
