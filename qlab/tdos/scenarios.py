"""The reference attack, five more attacks and two benign surges: as whole periods or as timed episodes.

The paper names the variants but its table of them is not in our copy, so their recipes are ours.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from qlab._base.checks import require_count
from qlab.tables.calls import check_calls, zone_of
from qlab.tdos import reference
from qlab.tdos.history import MAX_CALLS, as_generated
from qlab.tdos.reference import (
    DEFAULTS,
    ONE_DAY,
    ONE_HOUR,
    ONE_MINUTE,
    ONE_SECOND,
    AttackSettings,
    whole_days,
)
from qlab.tdos.region import Region, hour_of_day, placed, positions, region_from_calls, shift

CALL_COLUMNS = ("time", "lon", "lat", "duration", "wait", "operator")
RECORDED_CALLS = 2000  # that an episode draws on, so that a long history costs no more
HOTSPOTS = 3
JITTER_HOURS = 3.0
JITTER_OF_DURATION = 0.8  # standard deviation of its logarithm
REPLAY_SECONDS = 120.0
CONGESTED_HOURS = 4
CONGESTED_DURATION, CONGESTED_WAIT = 1.5, 5.0  # times the usual


@dataclass(frozen=True)
class Recipe:
    title: str
    attack: bool
    share: float  # of a whole period's calls; the rest are ordinary
    day_share: float  # of a whole period's days that it touches
    minutes: int  # of one wave, and of an episode
    rate: float  # an episode's extra calls, as a multiple of the mean rate
    metres: float  # how far positions are blurred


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
    share: float | None = None,
    settings: AttackSettings = DEFAULTS,
    seed: int = 0,
) -> pd.DataFrame:
    """A whole period on the days of `baseline`, with as many calls as it has placed ones, sorted by time.

    `injected` marks the calls that are not ordinary, and `delta_t` is the seconds since the call before.
    `attrs["repaired"]` counts the positions that fell outside and were replaced.
    """
    rng, baseline = _rng(kind, seed), _ordinary(baseline)
    days = whole_days(baseline)
    size = len(baseline) if size is None else size
    require_count("size", size, 1, MAX_CALLS)
    share = SCENARIOS[kind].share if share is None else share
    if not 0 < share <= 1:
        raise ValueError(f"share must be above 0 and at most 1; got {share!r}.")
    region = region or region_from_calls(baseline)
    ordinary = region.keep_inside(baseline)

    count = max(1, round(share * size))
    calls = _injected_calls(kind, ordinary, region, days, count, rng, settings).assign(injected=True)
    if count < size:
        rest = _draw(ordinary, size - count, rng).assign(injected=False)
        calls = pd.concat([calls, rest], join="inner")
    calls = _finished(calls, region, rng, zone_of(baseline))
    if "IS_CLUSTER" not in calls:
        calls["IS_CLUSTER"] = reference.find_clusters(calls, region, rng, settings)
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
    """Only the extra calls of one attack or surge from `start`, with the columns that `history` has."""
    rng, logged = _rng(kind, seed), len(history)
    history = _ordinary(history)
    minutes = SCENARIOS[kind].minutes if minutes is None else minutes
    if not 0 < minutes < np.inf:
        raise ValueError(f"minutes must be a positive number; got {minutes!r}.")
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
    """The busiest clock hour's count over the mean count, empty hours of the log's days included."""
    calls = placed(calls)
    return float(24 * len(whole_days(calls)) * calls["time"].dt.floor("h").value_counts().max() / len(calls))


def _rng(kind: str, seed: int) -> np.random.Generator:
    if kind not in SCENARIOS:
        raise ValueError(f"Unknown scenario {kind!r}. Choose from {', '.join(SCENARIOS)}.")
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
        calls = reference.first_stage(region, days, count, rng, settings)
        calls = reference.second_stage(calls, region, rng, settings)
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
        lon, lat = reference.attack_places(region, count, rng, settings)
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
        calls["duration"] = reference.short_durations(count, settings.cluster_seconds, rng)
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
