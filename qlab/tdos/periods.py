"""Cut a log into years, or into shorter periods that take their place, and choose the baselines."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from qlab.tdos.geo import times

UNITS = ("year", "month", "week", "day")
PAPER_BASELINES = ("2018", "2019", "2021")
FEWEST_PERIODS = 4  # three baselines and a normal case
FEWEST_CALLS = 0.1  # of the median period's


def split_periods(calls: pd.DataFrame, unit: str = "auto") -> dict[str, pd.DataFrame]:
    """The calls of each period, oldest first. "auto" takes the longest unit that gives four periods.

    A period is left out if it has calls on under half of its days, or a tenth of the usual number.
    """
    if unit not in ("auto", *UNITS):
        raise ValueError(f"The period must be auto, {', '.join(UNITS)}; got {unit!r}.")
    moments = times(calls)
    if len(moments) == 0:
        raise ValueError("There are no calls to cut into periods.")
    if (moments[1:] < moments[:-1]).any():
        order = np.argsort(moments, kind="stable")
        calls, moments = calls.iloc[order], moments[order]
    days = pd.unique(moments.astype("datetime64[D]").view(np.int64)).view("datetime64[D]")
    for candidate in UNITS if unit == "auto" else [unit]:
        starts, ends = _limits(days, candidate)
        first, last = (np.searchsorted(moments, edge.astype(moments.dtype)) for edge in (starts, ends))
        covered = 2 * (np.searchsorted(days, ends) - np.searchsorted(days, starts))
        kept = covered >= (ends.astype(days.dtype) - starts).astype(int)
        if kept.any():
            kept &= last - first >= FEWEST_CALLS * np.median((last - first)[kept])
        if kept.sum() >= (FEWEST_PERIODS if unit == "auto" else 1):
            return {str(starts[i]): calls.iloc[first[i] : last[i]] for i in np.flatnonzero(kept)}
    wanted = f"{FEWEST_PERIODS} days" if unit == "auto" else f"half a {unit}"
    raise ValueError(f"The log has calls on {len(days):,} days; periods to compare need at least {wanted}.")


def _limits(days: np.ndarray, unit: str) -> tuple[np.ndarray, np.ndarray]:
    if unit == "week":  # counted from the first two days in a row, so that any month holds four
        first = days[np.argmax(np.diff(days, append=days[-1]) == np.timedelta64(1, "D"))]
        starts = np.unique(days - (days - first) % np.timedelta64(7, "D"))
        return starts, starts + np.timedelta64(7, "D")
    code = unit[0].upper()
    starts = np.unique(days.astype(f"datetime64[{code}]"))
    return starts, starts + np.array(1, f"timedelta64[{code}]")


def choose_baselines(periods: Mapping[str, pd.DataFrame], chosen: Sequence[object] = ()) -> list[str]:
    """The `chosen` periods, checked. Without any: the paper's years, or periods placed like them.

    Of 2011–2021 it took the last year and the third and fourth from the end.
    """
    labels = list(periods)
    names = list(dict.fromkeys(map(str, chosen)))
    if unknown := [name for name in names if name not in periods]:
        raise ValueError(f"The log has no period {', '.join(unknown)}. Its periods are {', '.join(labels)}.")
    if names:
        return names
    if set(PAPER_BASELINES) <= set(labels):
        return list(PAPER_BASELINES)
    return [labels[-4], labels[-3], labels[-1]] if len(labels) >= FEWEST_PERIODS else labels[:1]


def reference_period(baselines: Sequence[str]) -> str:
    """The baseline that scenarios are built on: the middle one, as 2019 is in the paper."""
    return baselines[len(baselines) // 2]
