import numpy as np
import pandas as pd
import pytest
import shapely

from qlab.tdos import scenarios
from qlab.tdos.history import generate_calls
from qlab.tdos.region import Region, hour_of_day, las_palmas, positions, region_from_calls, to_metres
from qlab.tdos.scenarios import SCENARIOS, AttackSettings, burstiness, make_episode, make_scenario

all_kinds = pytest.mark.parametrize("kind", SCENARIOS)


@pytest.fixture(scope="module")
def ordinary():
    return generate_calls("2019-03-01", 28, 300, steady=True)


@pytest.fixture(scope="module")
def made(ordinary):
    return {kind: make_scenario(kind, ordinary, las_palmas()) for kind in SCENARIOS}


@pytest.fixture(scope="module")
def southern(ordinary):
    """Another hemisphere, no durations, a time zone, a gap of a week and strays."""
    calls = ordinary[["time"]].assign(lon=151 + ordinary["lon"] / 10, lat=-30 - ordinary["lat"] / 10)
    calls = calls[calls["time"].dt.day // 7 != 2]
    calls.loc[calls.index[::400], ["lon", "lat"]] = 1.0
    return calls.assign(time=calls["time"].dt.tz_localize("Australia/Brisbane"))


@all_kinds
def test_scenarios_are_seeded_sorted_whole_and_inside(kind, ordinary, made):
    calls = made[kind]
    pd.testing.assert_frame_equal(calls, make_scenario(kind, ordinary, las_palmas()))
    assert calls.attrs["sha256"] != make_scenario(kind, ordinary, las_palmas(), seed=1).attrs["sha256"]
    assert len(calls) == len(ordinary) and calls.attrs["origin"] == "generated"
    assert not calls.isna().any(axis=None) and not calls.duplicated(["time", "lon", "lat"]).any()
    assert las_palmas().contains(*positions(calls)).all()
    assert calls["injected"].mean() == pytest.approx(SCENARIOS[kind].share, abs=0.001)
    assert calls["delta_t"].min() >= 0
    np.testing.assert_allclose(calls["delta_t"][1:], calls["time"].diff().dt.total_seconds()[1:])
    np.testing.assert_array_equal(calls["hour"], calls["time"].dt.hour)


@all_kinds
def test_any_centres_log_serves(kind, southern):
    region = region_from_calls(southern)
    for size in (1, 900):
        calls = make_scenario(kind, southern, size=size)
        assert len(calls) == size and region.contains(*positions(calls)).all()
        assert not calls.isna().any(axis=None)
        assert set(calls["time"].dt.date) <= set(southern["time"].dt.date)
    episode = make_episode(kind, southern, "2019-04-01 23:50", calls=40, minutes=15, region=region)
    assert list(episode) == ["time", "lon", "lat"] and len(episode) == 40
    assert episode["time"].is_monotonic_increasing and region.contains(*positions(episode)).all()
    assert episode["time"].between("2019-04-01 23:50", "2019-04-02 00:05", inclusive="left").all()


@all_kinds
def test_calls_without_a_position_are_not_copied(kind, ordinary, made):
    holed = pd.concat([ordinary, ordinary[::2].assign(lon=np.nan, lat=np.nan)])
    pd.testing.assert_frame_equal(make_scenario(kind, holed, las_palmas()), made[kind])
    assert not make_episode(kind, holed, "2019-04-01").isna().any(axis=None)


def test_an_episode_starts_at_the_instant_given_in_any_zone(southern):
    episode = make_episode("distributed", southern, "2019-04-01 00:00Z", minutes=1)
    assert (episode["time"].dt.hour == 10).all() and episode.attrs["timezone"] == "Australia/Brisbane"


def test_the_first_stage_has_spikes_and_balanced_operators(ordinary):
    calls = scenarios.first_stage(
        las_palmas(), scenarios.whole_days(ordinary), 8000, np.random.default_rng(0)
    )
    assert calls["operator"].value_counts().tolist() == [200] * 40
    assert calls["time"].dt.floor("min").value_counts()[:8].sum() == pytest.approx(400, abs=10)


def test_the_reference_attack_has_the_papers_marks(made):
    calls = made["reference"]
    assert calls["hour"].isin([10, 11]).mean() == pytest.approx(10 / 32, abs=0.05)
    assert 0.4 <= calls["IS_CLUSTER"].mean() < 0.5
    medians = calls.groupby("IS_CLUSTER")[["duration", "delta_t"]].median()
    assert medians["duration"].tolist() == pytest.approx([45, 8], abs=2)
    assert medians["delta_t"][True] < medians["delta_t"][False] / 2


def test_gaps_shrink_before_clustered_calls_within_each_hour():
    start = np.datetime64("2020-01-01", "us")
    moments = start + np.array([0, 10, 20, 30, 70, 80]) * scenarios.ONE_MINUTE
    compressed = scenarios.compress_gaps(moments, np.array([1, 1, 0, 1, 1, 1], dtype=bool), 0.5)
    assert ((compressed - start) / scenarios.ONE_MINUTE).tolist() == [0, 5, 15, 20, 70, 75]


@pytest.mark.parametrize("side", [0.05, 2.0])
def test_a_planted_cluster_is_found_at_any_scale(side):
    region, rng = Region(shapely.box(0, 0, side, side), "box"), np.random.default_rng(0)
    lon, lat = np.hstack([region.sample(9000, rng), rng.normal(side / 2, side / 300, (2, 1000))])
    flags = scenarios.find_clusters(pd.DataFrame({"lon": lon, "lat": lat}), region, rng)
    assert flags[9000:].all() and flags[:9000].mean() < 0.02


def test_each_variant_has_its_own_mark(ordinary, made):
    injected = {kind: calls[calls["injected"]] for kind, calls in made.items()}

    def crowding(calls):
        cells = pd.DataFrame(to_metres(*positions(calls), (-15, 28)) // 3000)
        return cells.value_counts(normalize=True)[:12].sum()

    assert crowding(injected["concentrated"]) > 0.95 and crowding(injected["distributed"]) < 0.1
    assert (
        burstiness(made["low_intensity"]) < 1.5 * burstiness(ordinary) < burstiness(made["distributed"]) / 5
    )
    assert injected["adaptive_jitter"]["hour"].isin([10, 11]).mean() < 0.2
    assert made["adaptive_jitter"].attrs["repaired"] > 0
    replayed = injected["replay_mimicry"]
    assert crowding(replayed) == pytest.approx(crowding(ordinary), abs=0.03)
    assert np.mean(hour_of_day(replayed) < 6) == pytest.approx(np.mean(hour_of_day(ordinary) < 6), abs=0.02)
    assert replayed["time"].dt.date.nunique() == 7
    assert injected["congestion"]["wait"].mean() > 4 * ordinary["wait"].mean()
    for kind in ("replay_mimicry", "flash_crowd"):
        assert injected[kind]["duration"].median() == pytest.approx(ordinary["duration"].median(), rel=0.1)
    for kind in ("concentrated", "distributed", "low_intensity"):
        assert injected[kind]["duration"].median() < 10


def test_a_crowd_gathers_at_a_real_place_and_fades(southern):
    many_strays = pd.concat([southern, southern.assign(lon=1.0, lat=1.0)])
    region = region_from_calls(southern)
    for seed in range(6):
        crowd = make_episode("flash_crowd", many_strays, "2019-04-01", calls=200, region=region, seed=seed)
        assert to_metres(*positions(crowd), (149.5, -32.8)).std(axis=0).max() < 1000
        assert np.mean(crowd["time"] < np.datetime64("2019-04-01T00:30")) > 0.8


def test_an_episode_is_sized_by_the_mean_rate(ordinary):
    episode = make_episode("distributed", ordinary, "2019-04-01", region=las_palmas())
    assert len(episode) == pytest.approx(8 * 300 / 48, abs=2) and list(episode) == list(ordinary)


def test_burstiness_counts_empty_hours():
    time = pd.to_datetime(["2020-01-01 10:05"] * 3 + ["2020-01-02 04:00"])
    calls = pd.DataFrame({"time": time, "lon": [-15.44, -15.44, -15.44, -14.9], "lat": 28.11})
    assert burstiness(calls) == 3 / (4 / 48)


def test_settings_from_a_parameter_file_may_be_floats(ordinary):
    settings = AttackSettings(centres=3.0, burst_copies=0.0, centre_share=0.5)
    calls = make_scenario("reference", ordinary, las_palmas(), settings=settings)
    assert calls["hour"].isin([10, 11]).mean() == pytest.approx(2 / 24, abs=0.03)


def test_bad_requests_are_named(ordinary):
    requests = {
        "Unknown scenario": lambda: make_scenario("flood", ordinary),
        "no calls": lambda: make_scenario("reference", ordinary[:0]),
        "size": lambda: make_scenario("reference", ordinary, size=10**9),
        "minutes": lambda: make_episode("distributed", ordinary, "2019", minutes=0),
        "centers": lambda: AttackSettings(centers=3),
        "start before it ends": lambda: AttackSettings(burst_start=13),
        "compression": lambda: AttackSettings(compression=2),
    }
    for cause, request in requests.items():
        with pytest.raises(ValueError, match=cause):
            request()
