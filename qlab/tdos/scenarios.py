"""The reference attack, five more attacks and two benign surges: as whole periods or as timed episodes.

The paper names the variants, but its tables are not in our copy, so every recipe and number here is ours.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field
from pydantic.dataclasses import dataclass

from qlab._base.checks import require_choice, require_count, require_number
from qlab._base.workers import blocks, thread_count
from qlab.tables.calls import check_calls, zone_of
from qlab.tdos.history import MAX_CALLS, as_generated, operator_names
from qlab.tdos.region import (
    POINTS_AT_ONCE,
    Region,
    hour_of_day,
    middle,
    placed,
    positions,
    region_from_calls,
    shift,
    to_metres,
)

ONE_SECOND = np.timedelta64(1_000_000, "us")
ONE_MINUTE, ONE_HOUR, ONE_DAY = 60 * ONE_SECOND, 3600 * ONE_SECOND, 86_400 * ONE_SECOND
PLAUSIBLE_SECONDS = (20, 300)
CALL_COLUMNS = ("time", "lon", "lat", "duration", "wait", "operator")
RECORDED_CALLS = 2000  # that an episode draws on, so that a long history costs no more
HOTSPOTS = 3
JITTER_HOURS = 3.0
JITTER_OF_DURATION = 0.8  # standard deviation of its logarithm
REPLAY_SECONDS = 120.0
CONGESTED_HOURS = 4
CONGESTED_DURATION, CONGESTED_WAIT = 1.5, 5.0  # times the usual


@dataclass(frozen=True, config={"extra": "forbid", "allow_inf_nan": False})
class AttackSettings:
    """The settings of the reference attack, from the paper's section 2.2.3.

    Parameters
    ----------
    centres : int
        The number of random places round which calls gather.
    centre_share : float
        The share of the calls that gather there.
    centre_metres : float
        How far they are spread round a centre.
    spikes_per_week : float
        How often a minute holds a spike of calls.
    spike_share : float
        The share of the calls that come in spikes.
    operators : int
        The number of operators.
    burst_start, burst_end : float
        The hours of the day between which calls are copied.
    burst_copies : int
        The copies that are added for each call in those hours.
    subsample : int
        The most calls that DBSCAN sees, since it holds every pair of neighbours.
    cluster_calls : int
        DBSCAN's `min_samples`.
    cluster_density : float
        How many times denser than an even spread a cluster is. It sets DBSCAN's radius.
    cluster_seconds, other_seconds : float
        The median durations of clustered and of other calls.
    compression : float
        The share that remains of the gap before a clustered call.
    """

    centres: int = Field(default=12, ge=1, le=100_000)
    centre_share: float = Field(default=0.4, ge=0, le=1)
    centre_metres: float = Field(default=400.0, gt=0)
    spikes_per_week: float = Field(default=2.0, gt=0)
    spike_share: float = Field(default=0.05, ge=0, le=1)
    operators: int = Field(default=40, ge=1, le=100_000)
    burst_start: float = Field(default=10.0, ge=0)
    burst_end: float = Field(default=12.0, le=24)
    burst_copies: int = Field(default=4, ge=0, le=100)
    subsample: int = Field(default=4000, ge=1, le=20_000)
    cluster_calls: int = Field(default=20, ge=1)
    cluster_density: float = Field(default=4.0, gt=0)
    cluster_seconds: float = Field(default=8.0, gt=0)
    other_seconds: float = Field(default=45.0, gt=0)
    compression: float = Field(default=0.2, ge=0, le=1)

    def __post_init__(self) -> None:
        if self.burst_start >= self.burst_end:
            raise ValueError("The burst must start before it ends. Change burst_start or burst_end.")


class Recipe(NamedTuple):
    title: str
    attack: bool
    share: float  # of a whole period's calls; the rest are ordinary
    day_share: float  # of a whole period's days that it touches
    minutes: int  # of one wave, and of an episode
    rate: float  # an episode's extra calls, as a multiple of the mean rate
    metres: float  # how far positions are blurred


DEFAULTS = AttackSettings()
SCENARIOS = {
    "reference": Recipe("Reference TDoS", True, 1.0, 1.0, 120, 4, 0),
    "concentrated": Recipe("Concentrated TDoS", True, 0.6, 0.25, 30, 8, 300),
    "distributed": Recipe("Distributed TDoS", True, 0.6, 0.25, 30, 8, 0),
    "low_intensity": Recipe("Low-intensity TDoS", True, 0.15, 1.0, 240, 0.75, 0),
    "adaptive_jitter": Recipe("Adaptive jitter", True, 1.0, 1.0, 60, 4, 1500),
    "replay_mimicry": Recipe("Replay mimicry", True, 0.6, 0.25, 60, 4, 30),
    "flash_crowd": Recipe("Flash crowd", False, 0.3, 0.05, 60, 6, 800),
    "congestion": Recipe("Congestion", False, 0.3, 0.5, 180, 1.5, 100),
}


def make_scenario(
    kind: str,
    baseline: pd.DataFrame,
    region: Region | None = None,
    *,
    size: int | None = None,
    settings: AttackSettings = DEFAULTS,
    seed: int = 0,
) -> pd.DataFrame:
    """Generate a whole period of calls with an attack or a benign surge in it.

    Parameters
    ----------
    kind : str
        A key of `SCENARIOS`, such as "reference", "distributed" or "flash_crowd".
    baseline : DataFrame
        Ordinary calls, whose days the period takes.
    region : Region, optional
        The area that the calls stay in. By default it is drawn round the given calls.
    size : int, optional
        The number of calls. The default is that of the baseline's calls with a position.
    settings : AttackSettings
        The settings of the reference attack.
    seed : int
        The same seed gives the same calls.

    Returns
    -------
    DataFrame
        The calls in time order. `injected` marks those that are not ordinary, and `delta_t` is the seconds
        since the call before. `attrs["repaired"]` counts the positions that fell outside the region and were
        replaced.
    """
    rng, baseline = _rng(kind, seed), _ordinary(baseline)
    days = whole_days(baseline)
    size = require_count("size", len(baseline) if size is None else size, 1, MAX_CALLS)
    region = region or region_from_calls(baseline)
    ordinary = region.keep_inside(baseline)

    count = max(1, round(SCENARIOS[kind].share * size))
    calls = _injected_calls(kind, ordinary, region, days, count, rng, settings).assign(injected=True)
    if count < size:
        rest = _draw(ordinary, size - count, rng).assign(injected=False)
        calls = pd.concat([calls, rest], join="inner")
    calls = _finished(calls, region, rng, zone_of(baseline))
    if "IS_CLUSTER" not in calls:
        calls["IS_CLUSTER"] = find_clusters(calls, region, rng, settings)
    moments = calls["time"].to_numpy()
    calls["hour"] = hour_of_day(calls).astype(np.int8)
    calls["delta_t"] = np.diff(moments, prepend=moments[:1]) / ONE_SECOND
    return as_generated(calls, SCENARIOS[kind].title)


def make_episode(
    kind: str,
    history: pd.DataFrame,
    start: str | pd.Timestamp,
    *,
    calls: int | None = None,
    minutes: float | None = None,
    region: Region | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Generate only the extra calls of one attack or surge, to add to a log.

    Parameters
    ----------
    kind : str
        A key of `SCENARIOS`, such as "reference", "distributed" or "flash_crowd".
    history : DataFrame
        Ordinary calls, whose columns the extra ones get.
    start : str or Timestamp
        When the episode begins.
    calls : int, optional
        The number of extra calls. The default is the kind's own multiple of the history's mean rate.
    minutes : float, optional
        How long it lasts. The default is the kind's own length.
    region : Region, optional
        The area that the calls stay in. By default it is drawn round the given calls.
    seed : int
        The same seed gives the same calls.

    Returns
    -------
    DataFrame
        The extra calls in time order.
    """
    rng, logged = _rng(kind, seed), len(history)
    history = _ordinary(history)
    minutes = require_number("minutes", SCENARIOS[kind].minutes if minutes is None else minutes)
    days = whole_days(history)
    if calls is None:
        usual = logged / len(days) * minutes / (24 * 60)
        calls = max(1, round(SCENARIOS[kind].rate * usual))
    require_count("calls", calls, 1, MAX_CALLS)
    region = region or region_from_calls(history)
    recorded = _draw(history, min(len(history), max(calls, RECORDED_CALLS)), rng)
    ordinary = region.keep_inside(recorded)
    extra = _extra_calls(kind, ordinary, region, np.zeros(calls, dtype=int), rng, DEFAULTS)
    start, zone = pd.Timestamp(start), zone_of(history)
    if start.tz and zone:
        start = check_calls(pd.DataFrame({"time": [start]}), zone)["time"][0]
    first = np.datetime64(start.tz_localize(None), "us")
    extra["time"] = first + _progress_of_wave(kind, calls, rng) * minutes * ONE_MINUTE
    return _finished(extra, region, rng, zone)


def burstiness(calls: pd.DataFrame) -> float:
    """Give the busiest clock hour's count over the mean count, with the empty hours of the log's days.

    Parameters
    ----------
    calls : DataFrame
        Calls with `time`, `lon` and `lat`, as `read_calls` gives them.

    Returns
    -------
    float
        The ratio, which is 1 for perfectly even traffic.
    """
    calls = placed(calls)
    return float(24 * len(whole_days(calls)) * calls["time"].dt.floor("h").value_counts().max() / len(calls))


def whole_days(calls: pd.DataFrame) -> np.ndarray:
    """The midnight of each day that has a call, so that a gap in a log stays a gap."""
    if len(calls) == 0:
        raise ValueError("There are no calls to build a scenario on.")
    days = pd.unique(calls["time"].to_numpy().view(np.int64) // ONE_DAY.astype(np.int64))
    return np.datetime64(0, "us") + np.sort(days) * ONE_DAY


def short_durations(count: int, median: float | np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.ceil(rng.lognormal(np.log(median), 0.5, count))


def attack_places(
    region: Region, count: int, rng: np.random.Generator, settings: AttackSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Positions spread evenly in the polygons, with a share of them gathered round random centres."""
    lon, lat = region.sample(count, rng)
    gathered = np.flatnonzero(rng.random(count) < settings.centre_share)
    centres = np.array(region.sample(settings.centres, rng))
    centres = centres[:, rng.integers(settings.centres, size=len(gathered))]
    lon[gathered], lat[gathered] = region.scatter(centres[0], centres[1], settings.centre_metres, rng)
    return lon, lat


def first_stage(
    region: Region, days: np.ndarray, size: int, rng: np.random.Generator, settings: AttackSettings = DEFAULTS
) -> pd.DataFrame:
    """Generate the first stage of the reference attack: calls all day, with spikes at some minutes.

    Parameters
    ----------
    region : Region
        The area, from `load_region`.
    days : ndarray of datetime64
        The midnights of the days to fill.
    size : int
        The number of calls.
    rng : numpy.random.Generator
        The source of randomness.
    settings : AttackSettings
        The settings of the reference attack.

    Returns
    -------
    DataFrame
        The calls in time order, with plausible durations and balanced operators.
    """
    moments = rng.choice(days, size) + rng.integers(86_400, size=size) * ONE_SECOND
    spikes = int(np.ceil(settings.spikes_per_week * len(days) / 7))
    minutes = rng.choice(days, spikes) + rng.integers(24 * 60, size=spikes) * ONE_MINUTE
    spiked = round(settings.spike_share * size)
    moments[:spiked] = rng.choice(minutes, spiked) + rng.integers(60, size=spiked) * ONE_SECOND
    lon, lat = attack_places(region, size, rng, settings)
    return pd.DataFrame(
        {
            "time": np.sort(moments),
            "lon": lon,
            "lat": lat,
            "duration": rng.integers(*PLAUSIBLE_SECONDS, size=size).astype(float),
            "operator": operator_names(settings.operators).take(rng.permutation(size) % settings.operators),
        }
    )


def add_burst(
    calls: pd.DataFrame, rng: np.random.Generator, settings: AttackSettings = DEFAULTS
) -> pd.DataFrame:
    """Copy the calls in the burst's hours, as in the paper's Listing 1, and thin all to the number there was.

    Each copy moves within its minute, so that the paper's removal of duplicates would keep it.

    Parameters
    ----------
    calls : DataFrame
        Calls with `time`, `lon` and `lat`, as `read_calls` gives them.
    rng : numpy.random.Generator
        The source of randomness.
    settings : AttackSettings
        The settings of the reference attack.

    Returns
    -------
    DataFrame
        The calls in time order.
    """
    hour = hour_of_day(calls)
    inside = (settings.burst_start <= hour) & (hour < settings.burst_end)
    rows = np.repeat(np.arange(len(calls)), 1 + settings.burst_copies * inside)
    rows = rows[np.sort(rng.choice(len(rows), len(calls), replace=False))]
    moments = calls["time"].to_numpy()[rows]
    copies = np.flatnonzero(np.diff(rows) == 0) + 1
    moments[copies] = moments[copies].astype("datetime64[m]") + rng.random(len(copies)) * ONE_MINUTE
    return calls.iloc[rows].assign(time=moments).sort_values("time", kind="stable", ignore_index=True)


def cluster_radius(region: Region, sampled: int, settings: AttackSettings = DEFAULTS) -> float:
    """DBSCAN's eps in metres. It follows the area, so that a city and a province are judged alike."""
    calls_per_square_metre = settings.cluster_density * sampled / region.square_metres
    return float(np.sqrt(settings.cluster_calls / (np.pi * calls_per_square_metre)))


def find_clusters(
    calls: pd.DataFrame, region: Region, rng: np.random.Generator, settings: AttackSettings = DEFAULTS
) -> np.ndarray:
    """Mark the calls in dense places, as in the paper's Listing 2.

    DBSCAN runs on a subsample, and each call takes the flag of its nearest sampled call.

    Parameters
    ----------
    calls : DataFrame
        Calls with `time`, `lon` and `lat`, as `read_calls` gives them.
    region : Region
        The area, from `load_region`.
    rng : numpy.random.Generator
        The source of randomness.
    settings : AttackSettings
        The settings of the reference attack.

    Returns
    -------
    ndarray of bool
        For each call, whether it is in a cluster.
    """
    from scipy.spatial import KDTree
    from sklearn.cluster import DBSCAN

    lon, lat = positions(calls)
    sampled = rng.choice(len(calls), min(len(calls), settings.subsample), replace=False)
    metres = to_metres(lon, lat, middle(lon[sampled], lat[sampled]))
    radius = cluster_radius(region, len(sampled), settings)
    clustered = DBSCAN(radius, min_samples=settings.cluster_calls).fit_predict(metres[sampled]) >= 0
    tree = KDTree(metres[sampled])
    nearest = [
        tree.query(metres[rows], workers=thread_count())[1] for rows in blocks(len(lon), POINTS_AT_ONCE)
    ]
    return clustered[np.concatenate(nearest)]


def compress_gaps(moments: np.ndarray, clustered: np.ndarray, compression: float) -> np.ndarray:
    """Sorted times with the gap before each clustered call shrunk. No call leaves its clock hour."""
    hour = moments.astype("datetime64[h]")
    opens_hour = np.r_[True, hour[1:] != hour[:-1]]
    gaps = np.diff(moments, prepend=moments[:1])
    saved = np.cumsum(gaps * ((1 - compression) * (clustered & ~opens_hour)))
    return moments - (saved - saved[opens_hour][np.cumsum(opens_hour) - 1])


def second_stage(
    calls: pd.DataFrame, region: Region, rng: np.random.Generator, settings: AttackSettings = DEFAULTS
) -> pd.DataFrame:
    """The burst, IS_CLUSTER, durations by cluster, and compressed gaps."""
    calls = add_burst(calls, rng, settings)
    clustered = find_clusters(calls, region, rng, settings)
    moments = compress_gaps(calls["time"].to_numpy(), clustered, settings.compression)
    medians = np.where(clustered, settings.cluster_seconds, settings.other_seconds)
    return calls.assign(
        time=moments, duration=short_durations(len(calls), medians, rng), IS_CLUSTER=clustered
    )


def _rng(kind: str, seed: int) -> np.random.Generator:
    require_choice("scenario", kind, SCENARIOS)
    require_count("seed", seed, 0)
    return np.random.default_rng([seed, *kind.encode()])


def _ordinary(calls: pd.DataFrame) -> pd.DataFrame:
    """What a scenario may copy: placed calls, without the ids and numbers that belong to one call alone."""
    return placed(calls).filter(CALL_COLUMNS)


def _draw(calls: pd.DataFrame, count: int, rng: np.random.Generator) -> pd.DataFrame:
    return calls.iloc[rng.choice(len(calls), count, replace=count > len(calls))].reset_index(drop=True)


def _injected_calls(
    kind: str,
    ordinary: pd.DataFrame,
    region: Region,
    days: np.ndarray,
    count: int,
    rng: np.random.Generator,
    settings: AttackSettings,
) -> pd.DataFrame:
    """The injected calls of a whole period: one wave on each day that it touches."""
    if kind in ("reference", "adaptive_jitter"):
        calls = first_stage(region, days, count, rng, settings)
        calls = second_stage(calls, region, rng, settings)
        if kind == "reference":
            return calls
        calls["time"] = _blurred_clock(
            calls["time"].to_numpy("datetime64[D]"), calls, JITTER_HOURS * ONE_HOUR, rng
        )
        return _blurred(kind, calls.drop(columns="IS_CLUSTER"), rng)

    recipe = SCENARIOS[kind]
    touched = rng.choice(days, int(np.ceil(recipe.day_share * len(days))), replace=False)
    wave = rng.integers(len(touched), size=count)
    if kind == "congestion":
        hour = hour_of_day(ordinary).astype(int)
        ordinary = ordinary[np.isin(hour, np.argsort(np.bincount(hour), kind="stable")[-CONGESTED_HOURS:])]
    calls = _extra_calls(kind, ordinary, region, wave, rng, settings)
    if kind in ("replay_mimicry", "congestion"):
        return calls.assign(time=_blurred_clock(touched[wave], calls, REPLAY_SECONDS * ONE_SECOND, rng))
    starts = touched + rng.integers(24 * 60 - recipe.minutes + 1, size=len(touched)) * ONE_MINUTE
    return calls.assign(time=starts[wave] + _progress_of_wave(kind, count, rng) * recipe.minutes * ONE_MINUTE)


def _extra_calls(
    kind: str,
    ordinary: pd.DataFrame,
    region: Region,
    wave: np.ndarray,
    rng: np.random.Generator,
    settings: AttackSettings,
) -> pd.DataFrame:
    """Recorded calls, with the places and durations of this kind. `wave` numbers each call's wave."""
    count = len(wave)
    calls = _draw(ordinary, count, rng)
    lon, lat = positions(calls)
    if kind in ("reference", "adaptive_jitter"):
        lon, lat = attack_places(region, count, rng, settings)
    elif kind in ("distributed", "low_intensity"):
        lon, lat = region.sample(count, rng)
    elif kind == "concentrated":
        lon, lat = np.array(region.sample(HOTSPOTS, rng))[:, rng.integers(HOTSPOTS, size=count)]
    elif kind == "flash_crowd":  # each wave is an incident, where someone once called from
        lon, lat = (degrees[wave % count] for degrees in (lon, lat))
    calls["lon"], calls["lat"] = lon, lat

    if kind == "congestion":
        for name, factor in (("duration", CONGESTED_DURATION), ("wait", CONGESTED_WAIT)):
            if name in calls:
                calls[name] = calls[name] * factor
    elif "duration" in calls and SCENARIOS[kind].attack and kind != "replay_mimicry":
        calls["duration"] = short_durations(count, settings.cluster_seconds, rng)
    return _blurred(kind, calls, rng)


def _blurred(kind: str, calls: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Listing 3 in space. Some positions land outside the region, and are repaired later."""
    if metres := SCENARIOS[kind].metres:
        calls["lon"], calls["lat"] = shift(*positions(calls), *rng.normal(0, metres, (2, len(calls))))
    if kind == "adaptive_jitter" and "duration" in calls:
        calls["duration"] = np.ceil(calls["duration"] * rng.lognormal(0, JITTER_OF_DURATION, len(calls)))
    return calls


def _blurred_clock(
    midnights: np.ndarray, calls: pd.DataFrame, spread: np.timedelta64, rng: np.random.Generator
) -> np.ndarray:
    """The calls' times of day, blurred round the clock, on the given days."""
    return midnights + (hour_of_day(calls) * ONE_HOUR + rng.normal(size=len(calls)) * spread) % ONE_DAY


def _progress_of_wave(kind: str, count: int, rng: np.random.Generator) -> np.ndarray:
    """How far through its wave each call comes, in [0, 1). A crowd rises fast and fades."""
    return rng.beta(1.3, 4, count) if kind == "flash_crowd" else rng.random(count)


def _finished(
    calls: pd.DataFrame, region: Region, rng: np.random.Generator, zone: str | None
) -> pd.DataFrame:
    calls = calls.iloc[np.argsort(calls["time"].to_numpy().view(np.int64))].reset_index(drop=True)
    lon, lat = (degrees.copy() for degrees in positions(calls))
    repaired = region.repair(lon, lat, rng)
    calls = calls.assign(lon=lon, lat=lat)
    calls.attrs = {"origin": "generated", "repaired": repaired, "format_version": 1, "timezone": zone}
    return calls
