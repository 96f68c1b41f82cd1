"""Mix attacks into real or generated traffic, and count those that the monitor and its rivals catch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from qlab._base.checks import require_choice, require_count
from qlab._base.metrics import wilson
from qlab._base.progress import progress
from qlab.monitor.episodes import QUIET
from qlab.monitor.feed import DAY, HOUR, US_A_MINUTE, covered_time, to_ticks, to_times
from qlab.monitor.monitor import Monitor
from qlab.tables.calls import check_calls, zone_of
from qlab.tdos.region import region_from_calls, shift
from qlab.tdos.scenarios import SCENARIOS, make_episode

GRACE_MINUTES = 5
SPACING = 19 * HOUR  # between the short attacks of one replay: far apart, and moving round the clock
EDGE = 6 * HOUR  # at both ends of the log; a longer silence is a gap in it
CUSUM_MINUTES = 5
PULSES, PULSE_SHARE = 6, 0.25
# When each call of an attack comes, as a part of its length, for a uniform random number.
SHAPES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "steady": lambda u: u,
    "ramp": np.sqrt,
    "pulses": lambda u: (u * PULSES // 1 + u * PULSES % 1 * PULSE_SHARE) / PULSES,
}

Alarm = Callable[[pd.DataFrame], np.ndarray]  # from extra calls to the times of all the alerts then raised


@dataclass(frozen=True)
class Attack:
    """Extra calls to mix into traffic.

    Parameters
    ----------
    minutes : float
        How long it lasts.
    make : callable
        Takes an array of starts and a random generator, and gives the calls of an attack at each start.
    """

    minutes: float
    make: Callable[[np.ndarray, np.random.Generator], pd.DataFrame]

    @classmethod
    def flood(
        cls,
        source: pd.DataFrame,
        calls: int,
        minutes: float,
        metres: float | None = None,
        shape: str = "steady",
    ) -> Attack:
        """Copies of random calls of `source`, without their numbers: only their count gives them away.

        Parameters
        ----------
        source : DataFrame
            The calls to copy.
        calls : int
            How many come in one attack.
        minutes : float
            How long it lasts.
        metres : float, optional
            Gathers the calls round the place of one, with this standard deviation on each axis.
        shape : {"steady", "ramp", "pulses"}
            How they are spread in time: evenly, at a rate that grows from nothing, or in six pulses.
        """
        require_count("calls", calls)
        require_choice("shape", shape, SHAPES)
        source = check_calls(source, zone_of(source), positions=metres is not None)
        source = source.drop(columns=["id", "number"], errors="ignore")

        def make(starts: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
            extra = source.iloc[rng.integers(len(source), size=calls * len(starts))]
            seconds = (SHAPES[shape](rng.random(len(extra))) * minutes * 60).astype("timedelta64[s]")
            extra = extra.assign(time=np.repeat(starts, calls) + seconds)
            if metres is None:
                return extra
            centres = np.repeat(extra[["lon", "lat"]].to_numpy()[::calls], calls, axis=0)
            lon, lat = shift(*centres.T, *rng.normal(0, metres, (2, len(extra))))
            return extra.assign(lon=lon, lat=lat)

        return cls(minutes, make)

    @classmethod
    def replay(cls, calls: pd.DataFrame) -> Attack:
        """Your own calls, recorded or made up, moved so that the first comes at each start.

        Parameters
        ----------
        calls : DataFrame
            The calls of one attack.
        """
        calls = check_calls(calls, zone_of(calls)).drop(columns="id", errors="ignore")
        if not len(calls):
            raise ValueError("An attack needs at least one call.")
        offsets = calls["time"] - calls["time"].min()
        minutes = offsets.max() / pd.Timedelta(minutes=1)
        return cls(minutes, lambda starts, _: pd.concat(calls.assign(time=offsets + at) for at in starts))

    @classmethod
    def scenario(cls, kind: str, history: pd.DataFrame) -> Attack:
        """One of the paper's kinds of attack or surge, as a timed episode.

        Parameters
        ----------
        kind : str
            A key of `qlab.tdos.SCENARIOS`.
        history : DataFrame
            Ordinary calls with positions, which give the episode its region and its size.
        """
        region = region_from_calls(history)

        def make(starts: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
            seeds = rng.integers(2**31, size=len(starts)).tolist()
            episodes = zip(starts, seeds, strict=True)
            return pd.concat(
                make_episode(kind, history, at, region=region, seed=seed) for at, seed in episodes
            )

        return cls(SCENARIOS[kind].minutes, make)


def split(calls: pd.DataFrame, share: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Cut a log by time into a history and the rest.

    Parameters
    ----------
    calls : DataFrame
        The log.
    share : float
        The history's share of the calls, between 0 and 1.
    """
    if not 0 < share < 1:
        raise ValueError(f"The history's share of the log must be above 0 and below 1; got {share!r}.")
    calls, cut = calls.sort_values("time", kind="stable"), int(share * len(calls))
    return calls.iloc[:cut], calls.iloc[cut:]


def trial(
    detectors: Mapping[str, Monitor | Alarm],
    traffic: pd.DataFrame,
    attack: Attack | pd.DataFrame,
    trials: int = 100,
    seed: int = 0,
) -> pd.DataFrame:
    """Minutes from the start of each attack to its alert, a column a detector; NaN where it was missed.

    An attack is caught if an alert is raised between its start and five minutes after its end. The whole
    of `traffic` is replayed each time, so an episode that is already open can hide an attack, as in use.

    Parameters
    ----------
    detectors : mapping
        By name: fitted monitors, or what `rival` gives.
    traffic : DataFrame
        At least three days of ordinary calls, which no detector has learnt from.
    attack : Attack or DataFrame
        A frame of calls is moved to each start.
    trials : int
        How many attacks to try. They start at all times of day, at least 19 hours apart.
    seed : int
        Of their starts and their calls.
    """
    attack = attack if isinstance(attack, Attack) else Attack.replay(attack)
    traffic, rng, parts = check_calls(traffic, zone_of(traffic)), np.random.default_rng(seed), []
    replays = _replays(np.sort(to_ticks(traffic["time"])), attack, require_count("trials", trials), rng)
    for starts in progress(replays, "Replaying attacks"):
        extra, found = attack.make(starts, rng), {}
        mixed = pd.concat([traffic, extra])
        mixed.attrs = traffic.attrs
        for name, detector in detectors.items():
            if isinstance(detector, Monitor):
                alerts = detector.scan(mixed)
                raised = alerts["raised"].to_numpy()[alerts["kind"] == "surge"]
            else:
                raised = detector(extra)
            raised = np.append(raised, np.datetime64("9999", "us"))
            found[name] = (raised[np.searchsorted(raised, starts)] - starts) / np.timedelta64(1, "m")
        parts.append(pd.DataFrame(found, pd.Index(starts, name="start")))
    delays = pd.concat(parts)
    return delays.where(delays <= attack.minutes + GRACE_MINUTES)


def caught(delays: pd.DataFrame) -> pd.DataFrame:
    """Give each detector's share caught, with its 95% Wilson interval, and its median delay.

    Parameters
    ----------
    delays : DataFrame
        From `trial`.

    Examples
    --------
    >>> caught(pd.DataFrame({"monitor": [2.0, 4.0, None, 3.0]})).loc["monitor"].round(2).tolist()
    [4.0, 0.75, 0.3, 0.95, 3.0]
    """
    rows = {
        name: (len(each), each.notna().mean(), *wilson(each.count(), len(each)), each.dropna().median())
        for name, each in delays.items()
    }
    columns = ["trials", "caught", "low", "high", "median_delay_min"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("detector")


def rival(kind: Any, history: pd.DataFrame, traffic: pd.DataFrame, alerts: int) -> Alarm:
    """Another detector, with the lowest threshold that gives at most so many `alerts` on `traffic`.

    Setting the threshold on the test traffic itself can only favour it.

    Parameters
    ----------
    kind : {"cusum", "count"} or detector
        Page's CUSUM for a doubling, the calls of the last 15 minutes, or the paper's Z of a fitted detector
        with `score_samples`.
    history : DataFrame
        The calls from which the CUSUM's expected counts are learnt.
    traffic : DataFrame
        The calls that `trial` will be given.
    alerts : int
        How many it may raise on them.
    """

    def values(calls: pd.DataFrame) -> pd.Series:
        scores = 1.0 if isinstance(kind, str) else kind.score_samples(calls)
        return pd.Series(scores, check_calls(calls, zone_of(calls))["time"]).dropna()

    def statistic(values: pd.Series) -> pd.Series:
        if cusum:
            return cusum(values)
        return values.rolling("15min").sum() if kind == "count" else rolling_z(values, ordinary.to_numpy())

    if isinstance(kind, str):
        require_choice("rival", kind, ("cusum", "count"))
    cusum = _cusum(history, traffic) if kind == "cusum" else None
    ordinary = values(traffic).sort_index(kind="stable")
    threshold = _threshold_for(statistic(ordinary), alerts)

    def alarm(extra: pd.DataFrame) -> np.ndarray:
        mixed = pd.concat([ordinary, values(extra)]).sort_index(kind="stable") if len(extra) else ordinary
        return _episode_starts(statistic(mixed), threshold)

    return alarm


def rolling_z(scores: pd.Series, usual: np.ndarray, minutes: int = 15) -> pd.Series:
    """The paper's Z on a stream: standard errors by which the latest mean score is below the usual.

    Parameters
    ----------
    scores : Series
        A score for each call, indexed by its time.
    usual : ndarray
        The scores of ordinary calls.
    minutes : int
        The span of the latest mean.
    """
    latest = scores.rolling(f"{minutes}min")
    return (usual.mean() - latest.mean()) * np.sqrt(latest.count()) / (usual.std() or 1)


def _cusum(history: pd.DataFrame, traffic: pd.DataFrame) -> Callable[[pd.Series], pd.Series]:
    """Page's CUSUM for a doubling of negative binomial counts, round the monitor's own expected counts."""
    monitor = Monitor(watch="volume").fit(history)
    past, steps = (monitor.timeline(calls, CUSUM_MINUTES) for calls in (history, traffic))
    running = past["observed"].rolling("6h", center=True).sum() > 0
    seen, usual = past[running].to_numpy().T
    size = (usual**2).sum() / max(((seen - usual) ** 2 - usual).sum(), 1e-6)
    mean, ends = steps["expected"].to_numpy(), steps.index + pd.Timedelta(minutes=CUSUM_MINUTES)
    spread = np.log((size + 2 * mean) / (size + mean))

    def statistic(ones: pd.Series) -> pd.Series:
        counts = np.diff(ones.index.searchsorted(ends), prepend=0)
        sums = np.cumsum(counts * np.log(2) - (counts + size) * spread)
        return pd.Series(sums - np.minimum.accumulate(np.minimum(sums, 0)), ends)  # never below zero

    return statistic


def _threshold_for(statistic: pd.Series, alerts: int) -> float:
    """The lowest threshold at which a statistic, indexed by time, gives at most so many episodes."""
    # Only a value that tops the quiet span before it can start an episode, so only those are tried.
    quiet = statistic.rolling(pd.Timedelta(QUIET, "us"), closed="both").max()
    values = np.unique(statistic[statistic == quiet])[::-1]
    lowest = values[0]
    for threshold in values:
        # A surge may break into several episodes at one height and be whole lower down, so go on a little.
        if (episodes := len(_episode_starts(statistic, threshold))) > 2 * alerts + 10:
            break
        lowest = threshold if episodes <= alerts else lowest
    return float(lowest)


def _episode_starts(statistic: pd.Series, threshold: float) -> np.ndarray:
    firing = statistic.index.to_numpy("datetime64[us]")[statistic.to_numpy() > threshold]
    return firing[np.r_[True, np.diff(firing.view(np.int64)) > QUIET][: len(firing)]]


def _replays(time: np.ndarray, attack: Attack, trials: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Starts for each replay of the log, `trials` in all, where the log runs before and after each."""
    length = round(attack.minutes * US_A_MINUTE)
    spacing, empty = SPACING + 2 * length // HOUR * 2 * HOUR, 0  # an odd number of hours
    replays: list[np.ndarray] = []
    while (wanted := trials - sum(map(len, replays))) > 0:
        if covered_time(time) < 3 * DAY or empty > 100:
            raise ValueError("Trials need at least 3 days of traffic, and stretches longer than the attack.")
        starts = np.arange(time[0] + EDGE + rng.integers(spacing), time[-1] - EDGE - length, spacing)
        before, after = time[np.searchsorted(time, starts) - 1], time[np.searchsorted(time, starts + length)]
        starts = starts[(starts - before < EDGE) & (after - starts - length < EDGE)]
        replays.append(to_times(np.sort(rng.permutation(starts)[:wanted])))
        empty += not len(starts)
    return [starts for starts in replays if len(starts)]
