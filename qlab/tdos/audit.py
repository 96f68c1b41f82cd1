"""The quality and the shape of call logs: Tables 2 and 3 of the TDoS paper."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from qlab.tables.calls import DUPLICATE, NO_POSITION, NO_TIME
from qlab.tdos.footprint import footprint
from qlab.tdos.geo import hours, positions, times


def audit_calls(logs: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """One row for each named result of `read_calls`. Its calls and dropped rows add up to its records."""
    rows = {}
    for name, calls in logs.items():
        dropped = dict(calls.attrs.get("dropped", {}))
        records = len(calls) + sum(dropped.values())
        lon, lat = positions(calls)
        stray = footprint(lon, lat).stray
        rows[name] = {
            "records": records,
            "features": calls.attrs.get("features", calls.shape[1]),
            "duplicates": dropped.pop(DUPLICATE, 0),
            "unusable positions": (unusable := dropped.pop(NO_POSITION, 0)),
            "unusable positions (%)": 100 * unusable / records,
            "unusable times": dropped.pop(NO_TIME, 0),
            "other rows dropped": sum(dropped.values()),
            "calls": len(calls),
            "strays": int(stray.sum()),
            "latitude skew": pd.Series(lat).skew(),
            "skew without strays": pd.Series(lat[~stray]).skew(),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("log")


def describe_calls(periods: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Volume, place and hour of each named table of calls, one column each."""
    columns = {}
    for name, calls in periods.items():
        (lon, lat), hour = positions(calls), hours(calls)
        days = times(calls).astype("datetime64[D]")
        daily = np.bincount((days - days.min()).astype(int))
        columns[name] = {
            "calls": len(calls),
            "calls a day, mean": daily.mean(),
            "calls a day, most": daily.max(),
            "longitude, mean (°)": lon.mean(),
            "longitude, SD (°)": pd.Series(lon).std(),
            "latitude, mean (°)": lat.mean(),
            "latitude, SD (°)": pd.Series(lat).std(),
            "hour, mean": hour.mean(),
            "hour, SD": pd.Series(hour).std(),
            "busiest hour": np.bincount(hour.astype(int)).argmax(),
            **{f"{part}, median (s)": calls[part].median() for part in ("duration", "wait") if part in calls},
        }
    return pd.DataFrame(columns).rename_axis("statistic")
