"""Calls as plain arrays in time order. Times are whole microseconds on the centre's wall clock."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from qlab.tdos.geo import timestamps

MINUTE = 60_000_000
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY


@dataclass(frozen=True)
class Feed:
    time: np.ndarray
    lon: np.ndarray  # NaN, like `lat` and `duration`, where it is unknown
    lat: np.ndarray
    duration: np.ndarray

    @classmethod
    def of(cls, time: Any = (), lon: Any = (), lat: Any = (), duration: Any = ()) -> "Feed":
        return cls(np.array(time, np.int64), *(np.array(column, float) for column in (lon, lat, duration)))

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: Any) -> "Feed":
        return Feed(*(column[rows] for column in vars(self).values()))

    def merged(self, other: "Feed") -> "Feed":
        """Both feeds in time order, with `other` last among equal times."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Feed(*(np.concatenate(pair) for pair in pairs)).in_order()

    def after(self, moment: int) -> "Feed":
        """A copy, so that keeping it does not keep the whole feed in memory."""
        return Feed.of(*vars(self[np.searchsorted(self.time, moment, side="right") :]).values())

    def in_order(self) -> "Feed":
        if (self.time[1:] >= self.time[:-1]).all():
            return self
        return self[np.argsort(self.time, kind="stable")]


def to_feed(calls: pd.DataFrame, timezone: str | None) -> Feed:
    """The rows that have a time. A call without a usable position still counts as a call."""
    if not isinstance(calls, pd.DataFrame):
        raise TypeError(f"Calls must be a DataFrame, not {type(calls).__name__}. See qlab.read_calls.")
    if not len(calls):
        return Feed.of()
    if "time" not in calls or ("lon" in calls) != ("lat" in calls):
        raise ValueError(f"Calls need the columns time, lon and lat, not {list(calls)}. See qlab.read_calls.")
    time = wall_clock(calls["time"], timezone)
    lon, lat, duration = (_numbers(calls, name) for name in ("lon", "lat", "duration"))
    placed = (np.abs(lon) <= 180) & (np.abs(lat) <= 90) & ((lon != 0) | (lat != 0))
    lon, lat = np.where(placed, lon, np.nan), np.where(placed, lat, np.nan)
    feed = Feed(time.view(np.int64), lon, lat, np.where(duration >= 0, duration, np.nan))
    untimed = np.isnat(time)
    return (feed[~untimed] if untimed.any() else feed).in_order()


def wall_clock(times: pd.Series, timezone: str | None) -> np.ndarray:
    times = timestamps(times)
    if isinstance(times.dtype, pd.DatetimeTZDtype):
        if timezone is None:
            raise ValueError(
                "These times carry a time zone and the history did not. Give Monitor(timezone=...)."
            )
        times = times.dt.tz_convert(timezone).dt.tz_localize(None)
    return times.to_numpy("datetime64[us]")


def to_times(microseconds: Any) -> np.ndarray:
    return np.asarray(microseconds, np.int64).view("datetime64[us]")


def _numbers(calls: pd.DataFrame, name: str) -> np.ndarray:
    if name not in calls:
        return np.full(len(calls), np.nan)
    column = calls[name]
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    try:
        return column.to_numpy(float, na_value=np.nan)
    except (ValueError, TypeError) as error:
        raise ValueError(f"The column {name!r} must hold numbers: {error}") from error
