"""The reference attack of the paper's section 2.2.3, step by step. Every number here is our assumption."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pandas as pd

from qlab._base.checks import require_count
from qlab._base.workers import thread_count
from qlab.tdos.region import POINTS_AT_ONCE, Region, hour_of_day, middle, positions, to_metres

ONE_SECOND = np.timedelta64(1_000_000, "us")
ONE_MINUTE, ONE_HOUR, ONE_DAY = 60 * ONE_SECOND, 3600 * ONE_SECOND, 86_400 * ONE_SECOND
MAX_SUBSAMPLE = 20_000  # DBSCAN holds every pair of neighbours
PLAUSIBLE_SECONDS = (20, 300)


@dataclass(frozen=True)
class AttackSettings:
    centres: int = 12
    centre_share: float = 0.4  # of the calls
    centre_metres: float = 400.0
    spikes_per_week: float = 2.0
    spike_share: float = 0.05  # of the calls
    operators: int = 40
    burst_start: float = 10.0  # hour of the day
    burst_end: float = 12.0
    burst_copies: int = 4  # added for each call in the window
    subsample: int = 4000
    cluster_calls: int = 20  # DBSCAN's min_samples
    cluster_density: float = 4.0  # times that of an even spread, which sets DBSCAN's radius
    cluster_seconds: float = 8.0  # median durations
    other_seconds: float = 45.0
    compression: float = 0.2  # of the gap before a clustered call

    @classmethod
    def changed(cls, changes: Mapping[str, Any]) -> Self:
        """The defaults with `changes`, which may come from a parameter file."""
        names = [field.name for field in fields(cls)]
        if unknown := set(changes) - set(names):
            raise ValueError(
                f"The attack has no setting {', '.join(sorted(unknown))}, only {', '.join(names)}."
            )
        whole = {name: int(value) for name, value in changes.items() if value % 1 == 0}  # 3.0 centres
        return cls(**{**changes, **whole})

    def __post_init__(self) -> None:
        for name in ("centres", "operators", "cluster_calls"):
            require_count(name, getattr(self, name), 1, 100_000)
        require_count("burst_copies", self.burst_copies, 0, 100)
        require_count("subsample", self.subsample, 1, MAX_SUBSAMPLE)
        for name in ("centre_share", "spike_share", "compression"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be from 0 to 1; got {getattr(self, name)!r}.")
        for name, value in vars(self).items():
            if name.endswith(("_metres", "_per_week", "_density", "_seconds")) and not 0 < value < np.inf:
                raise ValueError(f"{name} must be a positive number; got {value!r}.")
        if not 0 <= self.burst_start < self.burst_end <= 24:
            raise ValueError(
                f"The burst must start before it ends, within 0 to 24 hours; "
                f"got {self.burst_start!r} to {self.burst_end!r}."
            )


DEFAULTS = AttackSettings()


def whole_days(calls: pd.DataFrame) -> np.ndarray:
    """The midnight of each day that has a call, so that a gap in a log stays a gap."""
    if len(calls) == 0:
        raise ValueError("There are no calls to build a scenario on.")
    days = pd.unique(calls["time"].to_numpy().view(np.int64) // ONE_DAY.astype(np.int64))
    return np.datetime64(0, "us") + np.sort(days) * ONE_DAY


def short_durations(count: int, median: float | np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.ceil(rng.lognormal(np.log(median), 0.5, count))


def attack_places(
    region: Region, count: int, rng: np.random.Generator, settings: AttackSettings = DEFAULTS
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
    """Calls all through `days`, with spikes at some minutes, plausible durations and balanced operators."""
    moments = rng.choice(days, size) + rng.integers(86_400, size=size) * ONE_SECOND
    spikes = int(np.ceil(settings.spikes_per_week * len(days) / 7))
    minutes = rng.choice(days, spikes) + rng.integers(24 * 60, size=spikes) * ONE_MINUTE
    spiked = round(settings.spike_share * size)
    moments[:spiked] = rng.choice(minutes, spiked) + rng.integers(60, size=spiked) * ONE_SECOND
    lon, lat = attack_places(region, size, rng, settings)
    operators = pd.array([f"OP{number + 1:02d}" for number in range(settings.operators)], dtype="str")
    return pd.DataFrame(
        {
            "time": np.sort(moments),
            "lon": lon,
            "lat": lat,
            "duration": rng.integers(*PLAUSIBLE_SECONDS, size=size).astype(float),
            "operator": operators.take(rng.permutation(size) % settings.operators),
        }
    )


def add_burst(
    calls: pd.DataFrame, rng: np.random.Generator, settings: AttackSettings = DEFAULTS
) -> pd.DataFrame:
    """Listing 1: replicate the calls in the window, in order. Then thin all to the size there was.

    Each copy moves within its minute, so that the paper's duplicate removal would keep it.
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
    return float(
        np.sqrt(settings.cluster_calls * region.square_metres / (settings.cluster_density * np.pi * sampled))
    )


def find_clusters(
    calls: pd.DataFrame, region: Region, rng: np.random.Generator, settings: AttackSettings = DEFAULTS
) -> np.ndarray:
    """Listing 2: DBSCAN on a subsample, and each call takes the flag of its nearest sampled call."""
    from scipy.spatial import KDTree
    from sklearn.cluster import DBSCAN

    lon, lat = positions(calls)
    sampled = rng.choice(len(calls), min(len(calls), settings.subsample), replace=False)
    metres = to_metres(lon, lat, middle(lon[sampled], lat[sampled]))
    radius = cluster_radius(region, len(sampled), settings)
    clustered = DBSCAN(radius, min_samples=settings.cluster_calls).fit_predict(metres[sampled]) >= 0
    tree, blocks = KDTree(metres[sampled]), np.array_split(metres, 1 + len(metres) // POINTS_AT_ONCE)
    return clustered[np.concatenate([tree.query(block, workers=thread_count())[1] for block in blocks])]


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
