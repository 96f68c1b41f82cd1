"""Checked columns of a table of calls, and geometry at the scale of a province."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

METRES_PER_DEGREE = 111_195.0
DAY_MICROSECONDS = 86_400_000_000


def _column(calls: pd.DataFrame, name: str) -> pd.Series:
    if not isinstance(calls, pd.DataFrame):
        raise TypeError(f"Calls must be a DataFrame with time, lon and lat; got {type(calls).__name__}.")
    if name not in calls:
        raise ValueError(
            f"The calls have no column {name!r}, only {list(calls.columns)}. "
            "qlab.read_calls gives time, lon and lat from most exports."
        )
    return calls[name]


def _degrees(calls: pd.DataFrame, name: str, limit: int) -> np.ndarray:
    column = _column(calls, name)
    try:
        values = column.to_numpy(dtype=float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Column {name!r} must hold degrees as numbers: {error}") from error
    if bad := np.count_nonzero(~(np.abs(values) <= limit)):
        raise ValueError(
            f"Column {name!r} is missing or beyond ±{limit} degrees in {bad:,} of {len(values):,} calls. "
            "qlab.read_calls drops such rows and counts them."
        )
    return values


def positions(calls: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Longitudes and latitudes in degrees, or an error that says what is wrong with them."""
    return _degrees(calls, "lon", 180), _degrees(calls, "lat", 90)


def timestamps(column: pd.Series) -> pd.Series:
    """A column of times, which may still be ISO 8601 text."""
    if column.dtype.kind == "M":
        return column
    try:
        if column.dtype.kind in "iuf" and column.notna().any():
            raise ValueError("it holds numbers")
        return pd.to_datetime(column, format="ISO8601")
    except (ValueError, TypeError) as error:
        raise ValueError(
            "The column 'time' must hold timestamps, or text like 2024-03-01 18:30:00. "
            "qlab.read_calls reads other spellings."
        ) from error


def times(calls: pd.DataFrame) -> np.ndarray:
    """Wall-clock times as datetime64[us]. Times with a zone keep that zone's clock."""
    column = timestamps(_column(calls, "time"))
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        column = column.dt.tz_localize(None)
    values = column.to_numpy(dtype="datetime64[us]")
    if bad := np.count_nonzero(np.isnat(values)):
        raise ValueError(f"Column 'time' is missing in {bad:,} of {len(values):,} calls.")
    return values


def hour_of_day(moments: np.ndarray) -> np.ndarray:
    """Hours since midnight, in [0, 24), of datetime64[us] values."""
    return moments.view(np.int64) % DAY_MICROSECONDS / (DAY_MICROSECONDS / 24)


def hours(calls: pd.DataFrame) -> np.ndarray:
    return hour_of_day(times(calls))


def wrap(lon: ArrayLike) -> np.ndarray:
    """Longitudes brought back within ±180, for an area that lies across that meridian."""
    return lon - 360 * np.rint(np.divide(lon, 360))


def middle(lon: np.ndarray, lat: np.ndarray) -> tuple[float, float]:
    """A median position. It is never an average, which across the 180th meridian would be far away."""
    return float(np.quantile(lon, 0.5, method="lower")), float(np.quantile(lat, 0.5, method="lower"))


def to_metres(lon: ArrayLike, lat: ArrayLike, origin: tuple[float, float]) -> np.ndarray:
    """Metres east and north of `origin`, one row a point, on a flat map that is true at the origin."""
    east = wrap(np.subtract(lon, origin[0])) * np.cos(np.radians(origin[1]))
    return np.column_stack([east, np.subtract(lat, origin[1])]) * METRES_PER_DEGREE


def shift(lon: ArrayLike, lat: ArrayLike, east: ArrayLike, north: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The positions moved by so many metres."""
    return (
        wrap(lon + np.divide(east, METRES_PER_DEGREE * np.cos(np.radians(lat)))),
        np.asarray(lat) + np.divide(north, METRES_PER_DEGREE),
    )
