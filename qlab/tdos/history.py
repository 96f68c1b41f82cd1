"""Generated emergency calls for the province of Las Palmas, standing in for the paper's private records.

The towns are real, with rough positions and sizes. Every rate, rhythm and duration is our assumption.
"""

import calendar
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa

from qlab._base.checks import require_count
from qlab._base.progress import progress
from qlab._base.storage import content_hash
from qlab.tdos.region import LAS_PALMAS_CALLS, las_palmas, positions

YEARS = tuple(range(2011, 2022))
MAX_CALLS = 20_000_000
MAX_DAYS = 36_600
OPERATORS = 40

# Longitude, latitude, thousands of people, spread in metres, and whether it is a resort.
TOWNS = {
    "Las Palmas de Gran Canaria": (-15.440, 28.112, 380, 2200, False),
    "Telde": (-15.417, 27.995, 100, 2000, False),
    "Vecindario": (-15.445, 27.846, 70, 1500, False),
    "Ingenio and Agüimes": (-15.440, 27.912, 60, 1800, False),
    "Maspalomas": (-15.586, 27.765, 90, 1800, True),
    "Puerto Rico": (-15.705, 27.795, 30, 1500, True),
    "Arucas": (-15.523, 28.119, 45, 1800, False),
    "Gáldar and Guía": (-15.645, 28.142, 45, 1800, False),
    "Santa Brígida": (-15.500, 28.033, 35, 2500, False),
    "Teror": (-15.548, 28.059, 20, 2000, False),
    "La Aldea": (-15.781, 27.984, 8, 1000, False),
    "Arrecife": (-13.555, 28.968, 80, 1500, False),
    "Puerto del Carmen": (-13.660, 28.930, 35, 1500, True),
    "Costa Teguise": (-13.505, 29.003, 25, 1300, True),
    "Playa Blanca": (-13.828, 28.870, 25, 1300, True),
    "Puerto del Rosario": (-13.868, 28.502, 40, 1400, False),
    "Corralejo": (-13.872, 28.725, 35, 1300, True),
    "Caleta de Fuste": (-13.866, 28.398, 15, 1100, True),
    "Gran Tarajal": (-14.021, 28.220, 15, 1100, False),
    "Morro Jable": (-14.345, 28.060, 25, 1400, True),
}
COUNTRYSIDE_SHARE = 0.04
# Relative rates from midnight, and from Monday.
DAY_RHYTHM = (
    *(70, 56, 46, 39, 35, 35, 42, 60, 88, 114, 128, 134),
    *(134, 130, 124, 122, 124, 128, 132, 136, 136, 126, 108, 88),
)
WEEK_RHYTHM = (1.0, 0.96, 0.96, 0.97, 1.03, 1.08, 1.05)
NIGHT_ENDS = 6
RESORT_NIGHT_FACTOR = 1.5
WEEKEND_NIGHT_FACTOR = 1.3
SEASON_SWING = 0.05
DAY_NOISE = 0.06
TOWN_DRIFT = 0.04  # of a town's log weight, each year
BURSTS_PER_DAY = 0.1
BURST_HOURS_OF_TRAFFIC = 0.5  # the median burst holds as many calls as this much ordinary time
BURST_MINUTES = 20
BURST_METRES = 600
# The paper's audit gives 94 duplicates in 552,082 records at most, and these shares of unusable positions.
DUPLICATE_SHARE = 94 / 552_082
UNUSABLE_SHARES = {2015: 0.00000132, 2018: 0.00037691, 2021: 0.03572728}
BAD_POSITIONS = ("", "POINT EMPTY", "POINT (0 0)", "POINT (-15.43", "unknown")
OUTLIER_SHARE = 0.00005


def generate_calls(
    start: str | pd.Timestamp = "2019-01-01",
    days: int = 365,
    calls_per_day: float = 1500,
    *,
    steady: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """Generate clean emergency calls in Las Palmas for a run of whole days.

    Parameters
    ----------
    start : str or Timestamp
        The first day.
    days : int
        The number of days.
    calls_per_day : float
        The mean number of calls.
    steady : bool
        Whether to give Poisson traffic on the daily and weekly rhythm alone, without bursts, seasons, busy
        days or drift.
    seed : int
        The same seed gives the same calls.

    Returns
    -------
    DataFrame
        The calls in time order, with `time`, `lon`, `lat`, `duration`, `wait` and `operator`.

    Examples
    --------
    >>> generate_calls("2024-03-01", days=2)["time"].dt.day.unique().tolist()
    [1, 2]
    """
    require_count("days", days, 1, MAX_DAYS)
    _check_size(days * calls_per_day)
    first = pd.Timestamp(start).tz_localize(None).normalize()
    rng = np.random.default_rng([seed, first.toordinal()])
    return _traffic(first, days, rng.poisson(days * calls_per_day), steady, seed, rng)


def generate_year(year: int, calls: int = 550_000, *, steady: bool = False, seed: int = 0) -> pd.DataFrame:
    """Generate one clean year of emergency calls in Las Palmas.

    Parameters
    ----------
    year : int
        The year.
    calls : int
        The number of calls in 2020, the largest year. Each year away from it has 2% fewer.
    steady : bool
        Whether to give Poisson traffic on the daily and weekly rhythm alone, without bursts, seasons, busy
        days or drift.
    seed : int
        The same seed gives the same calls.

    Returns
    -------
    DataFrame
        The calls in time order, with `time`, `lon`, `lat`, `duration`, `wait` and `operator`.
    """
    _check_size(calls)
    size = calls if steady else round(calls * 0.98 ** abs(year - 2020))
    rng = np.random.default_rng([seed, year])
    return _traffic(pd.Timestamp(year, 1, 1), 365 + calendar.isleap(year), size, steady, seed, rng)


def generate_history(
    years: Iterable[int] = YEARS, calls: int = 550_000, *, steady: bool = False, seed: int = 0
) -> pd.DataFrame:
    """Generate several years of `generate_year` in one table.

    Parameters
    ----------
    years : iterable of int
        The years. The default is the paper's, 2011 to 2021.
    calls : int
        The number of calls in 2020, the largest year. Each year away from it has 2% fewer.
    steady : bool
        Whether to give Poisson traffic on the daily and weekly rhythm alone, without bursts, seasons, busy
        days or drift.
    seed : int
        The same seed gives the same calls.

    Returns
    -------
    DataFrame
        The calls in time order, with `time`, `lon`, `lat`, `duration`, `wait` and `operator`.
    """
    years = sorted(set(years))
    _check_size(calls * len(years))
    parts = [
        generate_year(year, calls, steady=steady, seed=seed) for year in progress(years, "Generating years")
    ]
    return as_generated(pd.concat(parts, ignore_index=True))


def raw_year(year: int, calls: int = 550_000, *, seed: int = 0) -> pd.DataFrame:
    """Generate a year as a six-column export, with duplicates, unusable positions and far outliers.

    Parameters
    ----------
    year : int
        The year.
    calls : int
        The number of calls in 2020, the largest year. Each year away from it has 2% fewer.
    seed : int
        The same seed gives the same calls.

    Returns
    -------
    DataFrame
        The records. `attrs["dirt"]` counts each kind of fault. Every year has a duplicate and an outlier,
        however small it is.
    """
    clean = generate_year(year, calls, seed=seed)
    rng = np.random.default_rng([seed, year, 1])
    size = len(clean)
    dirt = {
        "duplicates": int(np.ceil(size * DUPLICATE_SHARE * rng.random())),
        "unusable positions": int(np.ceil(size * UNUSABLE_SHARES.get(year, 0))),
        "far outliers": int(np.ceil(size * OUTLIER_SHARE * rng.random())),
    }
    ends = np.cumsum(list(dirt.values()))
    repeated, unusable, far, _ = np.split(rng.permutation(size), ends)

    lon, lat = clean["lon"].to_numpy(copy=True), clean["lat"].to_numpy(copy=True)
    # A year's outliers lie on one side, so latitude skew changes sign between years, as in the paper.
    lat[far] += rng.choice([-1, 1]) * rng.uniform(8, 25, len(far))
    lon[far] += rng.uniform(0, 12, len(far))
    position = "POINT (" + _text(lon.round(6)) + " " + _text(lat.round(6)) + ")"
    position.iloc[unusable] = rng.choice(BAD_POSITIONS, len(unusable))
    records = pd.DataFrame(
        {
            "ID": year * 10**8 + np.arange(size),
            "DATE": _text(clean["time"].to_numpy("datetime64[s]")),
            "POSITION": position,
            "DURATION": clean["duration"].astype(int),
            "WAIT": clean["wait"].astype(int),
            "OPERATOR": clean["operator"],
        }
    )
    records = records.iloc[np.sort(np.r_[np.arange(size), repeated])].reset_index(drop=True)
    records.attrs = {**clean.attrs, "dirt": dirt}
    return records


def _text(values: np.ndarray) -> pd.Series:
    return pd.Series(pa.array(values).cast(pa.string()), dtype="str")


def _check_size(calls: float) -> None:
    if not 1 <= calls <= MAX_CALLS:
        raise ValueError(f"Generate between 1 and {MAX_CALLS:,} calls at a time, not {calls:,.0f}.")


def as_generated(calls: pd.DataFrame, name: str = LAS_PALMAS_CALLS) -> pd.DataFrame:
    """The calls, with the `attrs` that say where they came from."""
    digest = content_hash(calls["time"].to_numpy().view(np.int64), *positions(calls))
    calls.attrs = {"dropped": {}} | calls.attrs | {"name": name, "origin": "generated", "sha256": digest}
    return calls


def operator_names(count: int) -> pd.api.extensions.ExtensionArray:
    return pd.array([f"OP{number + 1:02d}" for number in range(count)], dtype="str")


def _hourly_rates(slots: pd.DatetimeIndex, steady: bool, rng: np.random.Generator) -> np.ndarray:
    hour, weekday = slots.hour.to_numpy(), slots.day_of_week.to_numpy()
    rates = np.take(DAY_RHYTHM, hour) * np.take(WEEK_RHYTHM, weekday)
    rates[(weekday >= 5) & (hour < NIGHT_ENDS)] *= WEEKEND_NIGHT_FACTOR
    if not steady:
        rates *= 1 + SEASON_SWING * np.cos(2 * np.pi * slots.day_of_year.to_numpy() / 365)
        rates *= np.repeat(rng.lognormal(0, DAY_NOISE, len(slots) // 24), 24)
    return rates / rates.mean()


def _town_shares(year: int, night: bool, steady: bool, seed: int) -> np.ndarray:
    _, _, people, _, resort = np.array(list(TOWNS.values())).T
    weights = people * np.where(night & (resort > 0), RESORT_NIGHT_FACTOR, 1)
    if not steady:
        # One random walk for each seed, so that near years resemble each other more than far ones.
        walk = np.random.default_rng([seed, 0, int(year > YEARS[0])])
        steps = walk.normal(0, TOWN_DRIFT, (abs(year - YEARS[0]), len(TOWNS)))
        weights *= np.exp(steps.sum(axis=0))
    return weights / weights.sum()


def _traffic(
    first: pd.Timestamp, days: int, size: int, steady: bool, seed: int, rng: np.random.Generator
) -> pd.DataFrame:
    region = las_palmas()
    slots = pd.date_range(first, periods=24 * days, freq="h", unit="us")
    rates = _hourly_rates(slots, steady, rng)
    slot = np.repeat(np.arange(len(slots)), rng.multinomial(size, rates / rates.sum()))
    seconds = slot * 3600 + rng.integers(0, 3600, size)

    town = np.empty(size, dtype=int)
    period = (2 * slots.year.to_numpy() + (slots.hour < NIGHT_ENDS))[slot]
    for key in pd.unique(period):
        rows = period == key
        town[rows] = rng.choice(len(TOWNS), rows.sum(), p=_town_shares(key // 2, key % 2 == 1, steady, seed))
    lon, lat, _, spread, _ = (values[town] for values in np.array(list(TOWNS.values())).T)
    lon, lat = region.scatter(lon, lat, spread * rng.lognormal(0, 0.35, size), rng)
    rural = np.flatnonzero(rng.random(size) < COUNTRYSIDE_SHARE)
    lon[rural], lat[rural] = region.sample(len(rural), rng)

    if not steady and size:
        # A burst is one incident that many people report: calls are moved to just after it, and near it.
        incidents = rng.integers(0, size, rng.poisson(BURSTS_PER_DAY * days))
        typical = BURST_HOURS_OF_TRAFFIC * size / len(slots)
        incident = np.repeat(incidents, rng.poisson(typical * rng.lognormal(0, 0.7, len(incidents))))[:size]
        moved = rng.choice(size, len(incident), replace=False)
        delay = rng.exponential(60 * BURST_MINUTES, len(moved)).astype(int)
        seconds[moved] = np.minimum(seconds[incident] + delay, 3600 * len(slots) - 1)
        lon[moved], lat[moved] = region.scatter(lon[incident], lat[incident], BURST_METRES, rng)

    order = np.argsort(seconds, kind="stable")
    seconds = seconds[order]
    slot = seconds // 3600
    load = np.bincount(slot, minlength=len(slots))[slot] / max(size / len(slots), 1)
    calls = {
        "time": slots[0].to_datetime64() + seconds.astype("timedelta64[s]"),
        "lon": lon[order],
        "lat": lat[order],
        "duration": np.ceil(rng.lognormal(np.log(75), 0.7, size)),
        "wait": np.round(rng.exponential(2 + 3 * load)),
        "operator": operator_names(OPERATORS).take(rng.integers(0, OPERATORS, size)),
    }
    return as_generated(pd.DataFrame(calls))
