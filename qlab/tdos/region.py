"""The area that a call centre serves: shipped, read from a polygon file, or drawn round its calls."""

import json
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from numpy.typing import ArrayLike

from qlab.tdos.footprint import footprint
from qlab.tdos.geo import METRES_PER_DEGREE, positions, shift

SCATTER_TRIES = 8


@dataclass(frozen=True)
class Region:
    """Polygons in degrees of longitude and latitude (WGS 84)."""

    geometry: shapely.Geometry
    name: str
    credit: str = ""

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """West, south, east and north."""
        return self.geometry.bounds

    def contains(self, lon: ArrayLike, lat: ArrayLike) -> np.ndarray:
        """One flag a position; the border counts as inside."""
        shapely.prepare(self.geometry)
        return shapely.intersects_xy(self.geometry, lon, lat)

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
        """The calls inside, with the others counted in `attrs["dropped"]`."""
        inside = self.contains(*positions(calls))
        if not inside.any():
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
    feature = json.loads(files("qlab.tdos").joinpath("las_palmas.geojson").read_text(encoding="utf-8"))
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
    found = footprint(*positions(calls))
    column, row = found.cells.T
    grown = shapely.union_all(shapely.box(column - 1, row - 1, column + 2, row + 2))
    closed = grown.buffer(-1, join_style="mitre").simplify(0)
    return Region(
        shapely.transform(closed, lambda cells: cells * found.cell_degrees), "the area of the calls"
    )


def load_region(source: str | Path, calls: pd.DataFrame | None = None) -> Region:
    """`source` is "las_palmas", "data" (drawn round `calls`) or a polygon file, as "file" or "file|layer"."""
    if source == "las_palmas":
        return las_palmas()
    if source != "data":
        path, _, layer = str(source).partition("|")
        return read_region(path, layer or None)
    if calls is None:
        raise ValueError('The region "data" is drawn round the calls, so pass them too.')
    return region_from_calls(calls)
