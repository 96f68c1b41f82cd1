"""Where calls come from: distances, stray positions, and the polygons that a centre serves."""

import json
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from numpy.typing import ArrayLike

from qlab._base.workers import blocks
from qlab.tables.calls import check_calls, zone_of

METRES_PER_DEGREE = 111_195.0
LAS_PALMAS_CALLS = "Las Palmas calls"
SCATTER_TRIES = 8
POINTS_AT_ONCE = 500_000  # a library's loop over points cannot be stopped, so each gets under a second's work
SURVEYED_CALLS = 50_000  # enough to fix the centre and the size of an area
SMALLEST_RADIUS = 0.001  # degrees: about 100 m
LINK_CELLS = 3  # cells this near each other are one patch
NEAR_RADII = 6  # of the circle that holds nine tenths of the calls
NEAR_SHARE = 0.001
FAR_SHARE = 0.05
FAR_PLACES = 5
OUTSKIRT_CELLS = 7


def placed(calls: pd.DataFrame) -> pd.DataFrame:
    """The calls that have a position, on their own wall clock. `attrs["dropped"]` counts the others."""
    return check_calls(calls, zone_of(calls), positions=True)


def positions(calls: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return calls["lon"].to_numpy(), calls["lat"].to_numpy()


def hour_of_day(calls: pd.DataFrame) -> np.ndarray:
    """Hours since midnight, in [0, 24), of checked calls."""
    return calls["time"].to_numpy().view(np.int64) % 86_400_000_000 / 3_600_000_000


def wrap(lon: ArrayLike) -> np.ndarray:
    """Longitudes brought back within ±180, for an area that lies across that meridian."""
    return lon - 360 * np.rint(np.divide(lon, 360))


def middle(lon: np.ndarray, lat: np.ndarray) -> tuple[float, float]:
    """A median position. It is never an average, which across the 180th meridian would be far away."""
    return float(np.quantile(lon, 0.5, method="lower")), float(np.quantile(lat, 0.5, method="lower"))


def to_metres(lon: ArrayLike, lat: ArrayLike, origin: tuple[float, float]) -> np.ndarray:
    """Metres east and north of `origin`, one row a point, on a flat map that is true at the origin."""
    east = wrap(np.subtract(lon, origin[0])) * np.cos(np.radians(origin[1]))
    return np.column_stack([east, np.subtract(lat, origin[1])]) * METRES_PER_DEGREE


def shift(lon: ArrayLike, lat: ArrayLike, east: ArrayLike, north: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The positions moved by so many metres."""
    return (
        wrap(lon + np.divide(east, METRES_PER_DEGREE * np.cos(np.radians(lat)))),
        np.asarray(lat) + np.divide(north, METRES_PER_DEGREE),
    )


class Footprint(NamedTuple):
    cell_degrees: float
    cells: np.ndarray  # (column, row) of each occupied cell that is not stray
    stray: np.ndarray  # one flag a call


def footprint(lon: np.ndarray, lat: np.ndarray) -> Footprint:
    """Find the area that calls come from, and the stray positions outside it.

    Occupied grid cells are joined into patches. A patch near the centre needs 0.1% of the calls. A remote one
    needs 5% of the distinct positions, so a second town counts and a default position, however often it is
    repeated, does not. Thin outskirts count with the patch beside them.

    Parameters
    ----------
    lon, lat : ndarray
        The positions, in degrees.

    Returns
    -------
    Footprint
        The side of a cell in degrees, the cells of the area, and for each call whether it is `stray`.
    """
    from scipy.spatial import KDTree
    from sklearn.cluster import DBSCAN

    if len(lon) == 0:
        raise ValueError("There are no calls, so there is no area that they come from.")
    survey = np.arange(0, len(lon), -(-len(lon) // SURVEYED_CALLS))
    places, first, repeats = np.unique(lon[survey] + 1j * lat[survey], return_index=True, return_counts=True)
    # By the root of its calls, neither one much-used default position nor a few single strays weigh much.
    quantile = partial(np.quantile, weights=np.sqrt(repeats), method="inverted_cdf")
    centre = quantile(places.real, 0.5), quantile(places.imag, 0.5)

    def degrees_away(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
        return np.hypot(wrap(lon - centre[0]), lat - centre[1])

    radius = max(quantile(degrees_away(places.real, places.imag), 0.9), SMALLEST_RADIUS)
    # A power of two on a fixed grid: a few more points almost never change the cells.
    size = 2.0 ** np.round(np.log2(radius * max(1 / 32, 2 / np.sqrt(len(places)))))

    cell_of_call, corners = pd.factorize(np.floor(lon / size) + 1j * np.floor(lat / size))
    cells = np.column_stack([corners.real, corners.imag])
    patch_of_cell = DBSCAN(LINK_CELLS, min_samples=1, metric="chebyshev").fit_predict(cells)
    patch = patch_of_cell[cell_of_call]

    near_cell = degrees_away(*(cells.T + 0.5) * size) <= NEAR_RADII * radius
    near = np.bincount(patch_of_cell, near_cell) > 0
    distinct = np.bincount(patch[survey[first]], minlength=len(near))
    kept = near & (np.bincount(patch) >= max(2, NEAR_SHARE * len(lon)))
    kept |= distinct >= max(FAR_PLACES, FAR_SHARE * len(places))
    if not kept.any():
        kept[:] = True
    gaps, _ = KDTree(cells[kept[patch_of_cell]]).query(cells, distance_upper_bound=OUTSKIRT_CELLS)
    served = np.isfinite(gaps)
    return Footprint(float(size), cells[served], ~served[cell_of_call])


@dataclass(frozen=True)
class Region:
    """Polygons in degrees of longitude and latitude (WGS 84)."""

    geometry: shapely.Geometry
    name: str
    credit: str = ""

    def contains(self, lon: ArrayLike, lat: ArrayLike) -> np.ndarray:
        """One flag a position; the border counts as inside."""
        shapely.prepare(self.geometry)
        lon, lat = np.atleast_1d(lon, lat)
        inside = np.empty(len(lon), bool)
        for rows in blocks(len(lon), POINTS_AT_ONCE):
            inside[rows] = shapely.intersects_xy(self.geometry, lon[rows], lat[rows])
        return inside

    @cached_property
    def _triangles(self) -> tuple[np.ndarray, np.ndarray]:
        """Corners (triangle, 3, 2) and each triangle's square metres."""
        triangles = shapely.get_parts(shapely.constrained_delaunay_triangles(self.geometry))
        corners = shapely.get_coordinates(triangles).reshape(-1, 4, 2)[:, :3]
        ground = shapely.area(triangles) * np.cos(np.radians(corners[:, :, 1].mean(axis=1)))
        return corners, ground * METRES_PER_DEGREE**2

    @property
    def square_metres(self) -> float:
        return float(self._triangles[1].sum())

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Positions spread evenly. Drawing from triangles rejects nothing, however thin the islands."""
        corners, ground = self._triangles
        chosen = rng.choice(len(ground), count, p=ground / ground.sum())
        reach, side = np.sqrt(rng.random(count)), rng.random(count)
        weights = (1 - reach, reach * side, reach * (1 - side))
        lon, lat = (sum(w * corners[chosen, i, axis] for i, w in enumerate(weights)) for axis in (0, 1))
        return np.asarray(lon), np.asarray(lat)

    def scatter(
        self, lon: ArrayLike, lat: ArrayLike, metres: ArrayLike, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gaussian steps of `metres` that end inside. A point that finds no such step stays where it is."""
        lon, lat = np.array(lon, dtype=float), np.array(lat, dtype=float)
        spread = np.broadcast_to(metres, lon.shape)
        waiting = np.arange(len(lon))
        for _ in range(SCATTER_TRIES):
            steps = rng.normal(size=(2, len(waiting))) * spread[waiting]
            new_lon, new_lat = shift(lon[waiting], lat[waiting], *steps)
            inside = self.contains(new_lon, new_lat)
            lon[waiting[inside]], lat[waiting[inside]] = new_lon[inside], new_lat[inside]
            waiting = waiting[~inside]
        return lon, lat

    def repair(self, lon: np.ndarray, lat: np.ndarray, rng: np.random.Generator) -> int:
        """Replace, in place, each outside position by an inside one of the same set, and count them.

        This is the paper's Listing 4. A set with no inside position is spread over the region.
        """
        inside = self.contains(lon, lat)
        outside = np.flatnonzero(~inside)
        if inside.any():
            donors = rng.choice(np.flatnonzero(inside), len(outside))
            lon[outside], lat[outside] = lon[donors], lat[donors]
        else:
            lon[outside], lat[outside] = self.sample(len(outside), rng)
        return len(outside)

    def keep_inside(self, calls: pd.DataFrame) -> pd.DataFrame:
        """The calls inside. Those outside and those without a position are counted in `attrs["dropped"]`."""
        calls = placed(calls)
        inside = self.contains(*positions(calls))
        if len(calls) and not inside.any():
            raise ValueError(
                f"None of the {len(calls):,} calls is inside the region {self.name!r}. "
                'Give the polygons of the area that they come from, or the region "data".'
            )
        kept = calls[inside].reset_index(drop=True)
        dropped = {**calls.attrs.get("dropped", {}), "outside the region": len(calls) - len(kept)}
        kept.attrs = {**calls.attrs, "dropped": dropped}
        return kept


@cache
def las_palmas() -> Region:
    """The paper's province: Gran Canaria, Fuerteventura, Lanzarote and their islets."""
    feature = json.loads(Path(__file__).with_name("las_palmas.geojson").read_text(encoding="utf-8"))
    about = feature["properties"]
    return Region(shapely.geometry.shape(feature["geometry"]), about["name"], about["credit"])


def read_region(path: str | Path, layer: str | None = None) -> Region:
    """The union of the polygons in any file that GeoPandas reads, in any coordinate system."""
    import geopandas

    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(
            f'There is no file {path}. A region is "las_palmas", "data" or a polygon file.'
        )
    try:
        is_parquet = path.suffix.lower() in (".parquet", ".geoparquet")
        layers = [] if is_parquet else geopandas.list_layers(path).dropna()["name"].tolist()
        chosen = layer or next(iter(layers), None)
        shapes = geopandas.read_parquet(path) if is_parquet else geopandas.read_file(path, layer=chosen)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path.name} cannot be read as a file of polygons: {error}") from error
    if layer is None and len(layers) > 1:
        raise ValueError(f'{path.name} has the layers {layers}. Choose one, as in "{path.name}|{layers[0]}".')
    if not isinstance(shapes, geopandas.GeoDataFrame):
        raise ValueError(f"{path.name} is a table without shapes; a region needs polygons.")
    if shapes.crs is not None:
        shapes = shapes.to_crs(4326)
    parts = shapes.geometry.force_2d().make_valid().explode().explode()  # collections may hold multipolygons
    geometry = parts[parts.geom_type == "Polygon"].union_all()
    if geometry.is_empty:
        raise ValueError(f"{path.name} holds no polygons, so it encloses no area.")
    if not shapely.box(-180, -90, 180, 90).covers(geometry):
        raise ValueError(
            f"The coordinates in {path.name} are not degrees, and it does not name their system. "
            "Save it with its coordinate system (a shapefile keeps that in its .prj file)."
        )
    return Region(geometry, path.stem)


def region_from_calls(calls: pd.DataFrame) -> Region:
    """The grid cells that the calls come from, strays apart, with the narrow gaps between them filled."""
    found = footprint(*positions(placed(calls)))
    column, row = found.cells.T
    grown = shapely.union_all(shapely.box(column - 1, row - 1, column + 2, row + 2))
    closed = grown.buffer(-1, join_style="mitre").simplify(0)
    degrees = shapely.transform(closed, lambda cells: cells * found.cell_degrees)
    return Region(degrees, "the area of the calls")


def load_region(source: str | Path, calls: pd.DataFrame | None = None) -> Region:
    """Give the polygons that a call centre serves.

    Parameters
    ----------
    source : str or Path
        "las_palmas" for the paper's province, "data" for an area drawn round the calls, or a file of
        polygons, as "file" or "file|layer". "auto" is "las_palmas" for calls that were generated there, and
        "data" for any others.
    calls : DataFrame, optional
        The calls, which "data" and "auto" need.

    Returns
    -------
    Region
        The polygons, with `contains(lon, lat)` and `keep_inside(calls)`.

    Examples
    --------
    >>> load_region("las_palmas").contains(-15.44, 28.11).tolist()
    [True]
    """
    is_generated = calls is not None and calls.attrs.get("name") == LAS_PALMAS_CALLS
    if source == "las_palmas" or (source == "auto" and is_generated):
        return las_palmas()
    if source not in ("auto", "data"):
        path, _, layer = str(source).partition("|")
        return read_region(path, layer or None)
    if calls is None:
        raise ValueError('The region "data" is drawn round the calls, so pass them too.')
    return region_from_calls(calls)
