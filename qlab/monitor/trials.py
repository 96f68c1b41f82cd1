"""Mix attacks into real or generated traffic, and count those that raise an alert in time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from qlab._base.metrics import wilson
from qlab._base.progress import progress
from qlab.monitor.feed import HOUR, WEEK, to_times
from qlab.monitor.monitor import Monitor
from qlab.tdos.geo import shift, times

GRACE_MINUTES = 5
SPACING = 19 * HOUR  # between the attacks of one replay: far apart, and moving round the clock
MARGIN = 6 * HOUR  # at both ends of the log; a longer silence is a gap in it

Alarm = Callable[[pd.DataFrame], np.ndarray]  # from extra calls to the times of all the alerts then raised


@dataclass(frozen=True)
class Attack:
    minutes: float
    make: Callable[[np.ndarray, np.random.Generator], pd.DataFrame]  # the extra calls for these starts


def split(calls: pd.DataFrame, share: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The first `share` of a log in time order, and the rest."""
    if not 0 < share < 1:
        raise ValueError(f"The history's share of the log must be above 0 and below 1; got {share!r}.")
    cut = int(share * len(calls))
    return calls.iloc[:cut], calls.iloc[cut:]


def flood(source: pd.DataFrame, calls: int, minutes: float, metres: float | None = None) -> Attack:
    """Copies of random calls of `source` at random times, so that only their number gives them away.

    With `metres`, they lie round the place of one call, with that standard deviation on each axis.
    """

    def make(starts: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
        extra = source.iloc[rng.integers(len(source), size=calls * len(starts))]
        seconds = rng.integers(round(minutes * 60), size=len(extra)).astype("timedelta64[s]")
        extra = extra.assign(time=np.repeat(starts, calls) + seconds)
        if metres is None:
            return extra
        centres = np.repeat(extra[["lon", "lat"]].to_numpy()[::calls], calls, axis=0)
        lon, lat = shift(*centres.T, *rng.normal(0, metres, (2, len(extra))))
        return extra.assign(lon=lon, lat=lat)

    return Attack(minutes, make)


def scenario(kind: str, history: pd.DataFrame, minutes: float | None = None) -> Attack:
    """One of the paper's kinds of attack or surge, as a timed episode."""
    from qlab.tdos.region import region_from_calls
    from qlab.tdos.scenarios import SCENARIOS, make_episode

    region, length = region_from_calls(history), minutes or SCENARIOS[kind].minutes

    def make(starts: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
        return pd.concat(
            make_episode(kind, history, start, minutes=length, region=region, seed=int(rng.integers(2**31)))
            for start in starts
        )

    return Attack(length, make)


def monitor_alarm(monitor: Monitor, traffic: pd.DataFrame) -> Alarm:
    columns = traffic.columns.intersection(["time", "lon", "lat", "duration"])
    return lambda extra: monitor.scan(pd.concat([traffic[columns], extra[columns]]))["raised"].to_numpy()


def delays(
    alarms: Mapping[str, Alarm], traffic: pd.DataFrame, attack: Attack, trials: int, seed: int = 0
) -> pd.DataFrame:
    """Minutes from the start of each attack to its alert, a column an alarm; NaN where it was missed.

    An attack is caught if an alert is raised between its start and five minutes after its end. The whole
    of `traffic` is replayed each time, so an episode that is already open can hide an attack, as in use.
    """
    rng = np.random.default_rng(seed)
    parts = []
    for starts in progress(_replays(times(traffic).view(np.int64), trials, rng), "Replaying attacks"):
        extra = attack.make(starts, rng)
        found = {}
        for name, alarm in alarms.items():
            raised = np.append(alarm(extra), np.datetime64("9999", "us"))
            found[name] = (raised[np.searchsorted(raised, starts)] - starts) / np.timedelta64(1, "m")
        parts.append(pd.DataFrame(found, pd.Index(starts, name="start")))
    waited = pd.concat(parts)
    return waited.where(waited <= attack.minutes + GRACE_MINUTES)


def summary(waited: pd.DataFrame) -> pd.DataFrame:
    """For each column of `delays`: the share caught with its 95% Wilson interval, and the median delay."""
    rows = {
        name: (len(each), each.notna().mean(), *wilson(each.count(), len(each)), each.dropna().median())
        for name, each in waited.items()
    }
    columns = ["trials", "caught", "low", "high", "median_delay_min"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("detector")


def weeks(traffic: pd.DataFrame) -> float:
    """The length of a log, without its gaps."""
    return float(np.minimum(np.diff(np.sort(times(traffic).view(np.int64))), MARGIN).sum() / WEEK)


def weekly_rate(alerts: int, weeks: float) -> tuple[float, float, float]:
    """Alerts a week with a 95% Wilson interval, taking each hour as a trial."""
    hours = max(round(weeks * 168), alerts)
    low, high = wilson(alerts, hours)
    return alerts / weeks, 168 * low, 168 * high


def _replays(time: np.ndarray, trials: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Starts for each replay of the log, `trials` in all."""
    time = np.sort(time)
    if trials < 1 or weeks(pd.DataFrame({"time": to_times(time)})) * WEEK < 2 * (SPACING + MARGIN):
        raise ValueError(f"Trials need at least 3 days of traffic and one attack; got trials={trials}.")
    replays: list[np.ndarray] = []
    while (wanted := trials - sum(map(len, replays))) > 0:
        starts = np.arange(time[0] + MARGIN + rng.integers(SPACING), time[-1] - MARGIN, SPACING)
        starts = starts[starts - time[np.searchsorted(time, starts) - 1] < MARGIN]
        replays.append(to_times(np.sort(rng.permutation(starts)[:wanted])))
    return [starts for starts in replays if len(starts)]
