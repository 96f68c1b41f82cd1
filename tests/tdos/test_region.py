import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely

from qlab.tables.calls import NO_POSITION
from qlab.tdos.history import generate_calls
from qlab.tdos.region import (
    Region,
    footprint,
    las_palmas,
    load_region,
    positions,
    read_region,
    region_from_calls,
    shift,
    to_metres,
)

NOON = pd.Timestamp("2020-01-01 12:00")
CITIES = {"Sydney": (151.2, -33.9), "Quito": (-78.5, 0.0), "Tromsø": (19.0, 69.6), "Taveuni": (179.99, -16.8)}


def town(centre, count=3000, seed=0):
    lon, lat = shift(*centre, *np.random.default_rng(seed).normal(0, 4000, (2, count)))
    return pd.DataFrame({"time": NOON, "lon": lon, "lat": lat})


def test_las_palmas_has_its_three_islands_and_its_area():
    region = las_palmas()
    # Las Palmas, Puerto del Rosario, Arrecife; then Tenerife and the open sea.
    inside = region.contains([-15.44, -13.87, -13.555, -16.5, -14.9], [28.11, 28.5, 28.97, 28.3, 28.2])
    assert inside.tolist() == [True, True, True, False, False]
    equal_area = geopandas.GeoSeries([region.geometry], crs=4326).to_crs(6933)
    assert region.square_metres == pytest.approx(equal_area.area[0], rel=0.01)


def test_samples_are_even_and_avoid_holes():
    ring = shapely.box(0, 0, 3, 3).difference(shapely.box(1, 1, 2, 2))
    lon, lat = Region(ring, "ring").sample(40_000, np.random.default_rng(0))
    counts = np.histogram2d(lon, lat, 3, [(0, 3), (0, 3)])[0].ravel()
    assert counts[4] == 0
    np.testing.assert_allclose(np.delete(counts, 4), 5000, rtol=0.05)


def test_repair_takes_positions_from_the_same_set_or_else_from_the_region():
    region, rng = Region(shapely.box(0, 0, 1, 1), "box"), np.random.default_rng(0)
    lon, lat = np.array([0.2, 5, 6]), np.array([0.3, 5, 6])
    assert region.repair(lon, lat, rng) == 2
    assert (lon.tolist(), lat.tolist()) == ([0.2] * 3, [0.3] * 3)
    lon, lat = np.full(3, 5.0), np.full(3, 5.0)
    assert region.repair(lon, lat, rng) == 3
    assert region.contains(lon, lat).all()


@pytest.mark.parametrize(
    ("suffix", "crs"), [("shp", 32628), ("gpkg", 3857), ("geojson", 4326), ("parquet", 4083)]
)
def test_a_polygon_file_in_any_system_gives_the_same_region(tmp_path, suffix, crs):
    islands = geopandas.GeoDataFrame(geometry=shapely.get_parts(las_palmas().geometry), crs=4326).to_crs(crs)
    path = tmp_path / f"area.{suffix}"
    islands.to_parquet(path) if suffix == "parquet" else islands.to_file(path)
    assert load_region(path).geometry.symmetric_difference(las_palmas().geometry).area < 1e-6


def test_a_self_crossing_polygon_is_mended(tmp_path):
    bow = shapely.Polygon([(0, 0), (2, 2), (2, 0), (0, 2)])
    geopandas.GeoSeries([bow], crs=4326).to_file(tmp_path / "bow.geojson")
    assert read_region(tmp_path / "bow.geojson").geometry.area == pytest.approx(2)


def test_files_that_give_no_region_say_why(tmp_path):
    geopandas.GeoSeries([shapely.Point(0, 0)], crs=4326).to_file(tmp_path / "points.geojson")
    geopandas.GeoSeries([las_palmas().geometry], crs=4326).to_crs(32628).to_file(tmp_path / "bare.shp")
    (tmp_path / "bare.prj").unlink()
    (tmp_path / "broken.gpkg").write_text("not a database")
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "table.parquet")
    for layer in "ab":
        geopandas.GeoSeries([shapely.box(0, 0, 1, 1)], crs=4326).to_file(tmp_path / "two.gpkg", layer=layer)
    causes = {
        "points.geojson": "no polygons",
        "bare.shp": "not degrees",
        "broken.gpkg": "cannot be read",
        "table.csv": "without shapes",
        "table.parquet": "cannot be read",
        "two.gpkg": "has the layers",
        "absent.shp": "no file",
    }
    for name, cause in causes.items():
        with pytest.raises((ValueError, FileNotFoundError), match=cause):
            read_region(tmp_path / name)
    assert read_region(tmp_path / "two.gpkg", "b").geometry.area == 1
    assert load_region(f"{tmp_path / 'two.gpkg'}|b").geometry.area == 1


@pytest.mark.parametrize("centre", CITIES.values(), ids=CITIES)
def test_the_region_of_the_calls_is_unmoved_by_strays(centre):
    calls = town(centre)
    rng = np.random.default_rng(1)
    scattered = pd.DataFrame({"lon": rng.uniform(-170, 170, 30), "lat": rng.uniform(-80, 80, 30)})
    default_position = pd.DataFrame({"lon": [3.0] * 600, "lat": 40.0})
    clean = region_from_calls(calls)
    dirty = region_from_calls(
        pd.concat([calls, scattered, default_position, calls.assign(lon=np.nan)]).assign(time=NOON)
    )
    assert clean.contains(*positions(calls)).mean() > 0.99
    assert dirty.geometry.symmetric_difference(clean.geometry).area < 0.05 * clean.geometry.area
    assert 100e6 < clean.square_metres < 1000e6


def test_a_second_town_is_no_stray_and_masts_are_a_footprint():
    both = pd.concat([town((10, 50)), town((14, 52), 300)])
    assert footprint(*positions(both)).stray[-300:].mean() < 0.1  # its thinnest edge is lost
    masts = town((10, 50), 30).sample(20_000, replace=True, random_state=0)
    strays = pd.DataFrame({"lon": np.linspace(-100, -20, 15), "lat": 10.0})
    assert footprint(*positions(pd.concat([masts, strays]))).stray.tolist() == [False] * 20_000 + [True] * 15


def test_calls_outside_are_counted_and_a_wrong_region_is_refused():
    calls = pd.DataFrame({"time": NOON, "lon": [-15.44, 1.0, None], "lat": [28.11, 1.0, None]})
    assert las_palmas().keep_inside(calls).attrs["dropped"] == {NO_POSITION: 1, "outside the region": 1}
    with pytest.raises(ValueError, match="None of the 3,000 calls"):
        las_palmas().keep_inside(town(CITIES["Sydney"]))


@pytest.mark.parametrize("centre", CITIES.values(), ids=CITIES)
def test_metres_agree_with_the_geodesic(centre):
    from pyproj import Geod

    lon, lat = shift(*centre, 3000, 4000)
    assert abs(lon) <= 180
    assert Geod(ellps="WGS84").inv(*centre, lon, lat)[2] == pytest.approx(5000, rel=0.01)
    np.testing.assert_allclose(to_metres(lon, lat, centre), [[3000, 4000]])


def test_auto_is_las_palmas_only_for_calls_generated_there():
    assert load_region("auto", generate_calls(days=1)) is las_palmas()
    assert load_region("auto", town(CITIES["Quito"])).contains(*CITIES["Quito"]).all()


def test_montgomery_keeps_its_county_and_loses_its_strays(public_data):
    from qlab.datasets import load_calls

    calls = load_calls("montgomery")
    region = region_from_calls(calls)
    assert 15 <= len(calls) - len(region.keep_inside(calls)) < 100
    assert shapely.box(-75.8, 39.9, -74.9, 40.55).covers(region.geometry)
