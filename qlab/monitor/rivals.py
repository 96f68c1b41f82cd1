"""Other detectors as alarms on a stream, to compare with the monitor at the same number of alerts.

Their thresholds are set on the very traffic that they are tested on, which can only favour them.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from qlab.monitor.episodes import QUIET
from qlab.monitor.trials import Alarm
from qlab.tdos.geo import times


def rolling_z(scores: pd.Series, usual: np.ndarray, minutes: int = 15) -> pd.Series:
    """The paper's Z on a stream: standard errors by which the latest mean score is below the usual."""
    latest = scores.rolling(f"{minutes}min")
    return (usual.mean() - latest.mean()) * np.sqrt(latest.count()) / (usual.std() or 1)


def score_alarm(detector: Any, traffic: pd.DataFrame, alerts: int) -> Alarm:
    """A fitted detector's `rolling_z` is too high."""
    usual = detector.score_samples(traffic)
    return _alarm(usual, detector.score_samples, lambda scores: rolling_z(scores, usual), traffic, alerts)


def count_alarm(traffic: pd.DataFrame, alerts: int, minutes: int = 15) -> Alarm:
    """More than a fixed number of calls in the last minutes."""
    return _alarm(
        np.ones(len(traffic)),
        lambda calls: np.ones(len(calls)),
        lambda ones: ones.rolling(f"{minutes}min").sum(),
        traffic,
        alerts,
    )


def threshold_for(statistic: pd.Series, alerts: int) -> float:
    """The lowest threshold down to which a statistic, indexed by time, gives at most so many episodes."""
    # Only a value that tops the quiet span before it can start an episode, so only those are tried.
    quiet = statistic.rolling(pd.Timedelta(QUIET, "us"), closed="both").max()
    values = np.unique(statistic[statistic == quiet])[::-1]
    for threshold, lower in pairwise(values):
        if len(episode_starts(statistic, lower)) > alerts:
            return float(threshold)
    return float(values[-1])


def episode_starts(statistic: pd.Series, threshold: float) -> np.ndarray:
    firing = statistic.index.to_numpy("datetime64[us]")[statistic.to_numpy() > threshold]
    return firing[np.r_[True, np.diff(firing.view(np.int64)) > QUIET][: len(firing)]]


def _alarm(
    values: np.ndarray,
    value: Callable[[pd.DataFrame], np.ndarray],
    statistic: Callable[[pd.Series], pd.Series],
    traffic: pd.DataFrame,
    alerts: int,
) -> Alarm:
    """`values` are those of `traffic`, and `value` gives those of extra calls."""
    ordinary = pd.Series(values, times(traffic)).sort_index(kind="stable")
    threshold = threshold_for(statistic(ordinary), alerts)

    def alarm(extra: pd.DataFrame) -> np.ndarray:
        mixed = pd.concat([ordinary, pd.Series(value(extra), times(extra))]) if len(extra) else ordinary
        return episode_starts(statistic(mixed.sort_index(kind="stable")), threshold)

    return alarm
