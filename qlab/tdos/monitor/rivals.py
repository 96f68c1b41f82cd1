"""Other detectors as alarms on a stream, to compare with the monitor at the same number of alerts.

Their thresholds are set on the very traffic that they are tested on, which can only favour them.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from qlab.tdos.geo import times
from qlab.tdos.monitor.episodes import QUIET
from qlab.tdos.monitor.trials import Alarm


def score_alarm(detector: Any, traffic: pd.DataFrame, alerts: int, sample_size: int = 20) -> Alarm:
    """The paper's rule on a stream: a fitted detector's mean score of the last calls is too low."""
    return _alarm(detector.score_samples, lambda scores: -scores.rolling(sample_size).mean(), traffic, alerts)


def count_alarm(traffic: pd.DataFrame, alerts: int, minutes: int = 15) -> Alarm:
    """More than a fixed number of calls in the last minutes."""
    return _alarm(
        lambda calls: np.ones(len(calls)), lambda ones: ones.rolling(f"{minutes}min").sum(), traffic, alerts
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
    value: Callable[[pd.DataFrame], np.ndarray],
    statistic: Callable[[pd.Series], pd.Series],
    traffic: pd.DataFrame,
    alerts: int,
) -> Alarm:
    ordinary = pd.Series(value(traffic), times(traffic)).sort_index(kind="stable")
    threshold = threshold_for(statistic(ordinary), alerts)

    def alarm(extra: pd.DataFrame) -> np.ndarray:
        mixed = pd.concat([ordinary, pd.Series(value(extra), times(extra))]) if len(extra) else ordinary
        return episode_starts(statistic(mixed.sort_index(kind="stable")), threshold)

    return alarm
