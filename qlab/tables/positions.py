"""Longitudes and latitudes from two columns, or from one column of points."""

import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qlab._base.advice import InputError
from qlab.tables.cells import (
    as_text,
    extract,
    listing,
    matches,
    number_share,
    sample,
    squash,
    to_numbers,
    written,
)

PAIR_ROLES = ("position", "lat_lon", "lon_lat")
INHABITED = (-60, 80)  # latitudes: no call centre lies beyond them
_NUMBER = r"[-+−]?\d+(?:[.,]\d+)?(?:e[-+]?\d+)?"
_ANGLE = r"""\d[\d.,°º'′’"″” ]*"""
_GAP = r"[\s\pZ]*[\s\pZ,;|/][\s\pZ]*"
# The spellings that show their own order (WKT, GeoJSON, hemispheres), and last the bare pair.
_SPELLINGS = (
    rf"(?i)(?:point[\s\pZ(zm]+|coordinates\W*?)(?P<lon>{_NUMBER}){_GAP}(?P<lat>{_NUMBER})[^)\]]*[)\]]",
    rf"^\W*(?P<lat>{_ANGLE}[NS]|[NS] ?{_ANGLE})[\s,;]*(?P<lon>{_ANGLE}[EWO]|[EWO] ?{_ANGLE})\W*$",
    rf"""(?i)(?:^|[(\[\n])[\s'"]*(?P<first>{_NUMBER})[°'"]?{_GAP}['"]?(?P<second>{_NUMBER})[\s°'")\]]*$""",
)
_SEXAGESIMAL = (
    r"(?i)^\s*[-−nsewo]? ?(?P<degrees>[\d.,]+)(?:[°º: ]+(?P<minutes>[\d.,]+)"
    r"""(?:['′’: ]+(?P<seconds>[\d.,]+))?)?[°º'′’"″” ]*[nsewo]?\s*$"""
)


def holds_positions(column: pd.Series) -> bool:
    """Whether most cells hold two coordinates. Whole numbers, as in "3, 4" or "47,6", do not count."""
    if column.dtype.kind != "O":
        return False
    text = as_text(_from_wkb(written(sample(column))))
    found = np.any([matches(text, pattern) for pattern in _SPELLINGS], axis=0)
    precise = matches(text, r"(?s)(\d[.,]\d.*){2}|(?i)point|°")
    return bool(
        (found & precise).any() and 4 * found.sum() > len(text) and number_share(text.to_pandas()) < 0.5
    )


def read_positions(column: Mapping[str, pd.Series], given: Mapping[str, str]) -> tuple[np.ndarray, ...]:
    """Degrees from the columns of the position's roles, with NaN for a placeholder such as (0, 0).

    `given` is what the user said. Raises where the columns as a whole are no degrees, or look swapped.
    """
    if pair := next((role for role in PAIR_ROLES if role in column), None):
        order = pair if pair != "position" else "lon_lat" if "crs" in given else None
        lon, lat = _read_pairs(_from_wkb(column[pair]), order)
        swap = {"lat_lon": str(column[pair].name)}
    else:
        lon, lat = map(to_numbers if "crs" in given else _read_degrees, (column["lon"], column["lat"]))
        swap = {"lon": str(column["lat"].name), "lat": str(column["lon"].name)}
    if "crs" in given:
        lon, lat = _to_wgs84(lon, lat, given["crs"])
    x, y = _typical(lon, lat)
    found = f"The typical position in {listing(swap.values())} is longitude {x:.8g}, latitude {y:.8g}"
    impossible, order_given = abs(x) > 180 or abs(y) > 90, given.keys() & {"lat", "lat_lon", "lon_lat"}
    if _is_inhabited(y, x) and (impossible or not (order_given or _is_inhabited(x, y))):
        raise InputError(f"{found}, so the two look swapped.", {"columns": swap})
    if impossible:
        raise InputError(
            f"{found}, which is not in degrees. If a spreadsheet lost the decimal marks, use the original "
            "export. Otherwise name the system of these map coordinates, or do without positions.",
            {"columns": {"crs": "EPSG:25830"}},
            {"columns": {"position": ""}},
        )
    usable = _within(lon, 180) & _within(lat, 90) & ~(_within(lon, 1) & _within(lat, 1))
    usable &= ((lon != 0) | (abs(x) <= 2)) & ((lat != 0) | (abs(y) <= 2))  # in London or Quito, 0 may be true
    return (lon, lat) if usable.all() else (np.where(usable, lon, np.nan), np.where(usable, lat, np.nan))


def _within(values: np.ndarray, limit: float) -> np.ndarray:
    return (values >= -limit) & (values <= limit)


def _read_degrees(column: pd.Series) -> np.ndarray:
    """Decimal degrees, or degrees, minutes and seconds with a hemisphere."""
    values = to_numbers(column, grouped=False)
    if column.dtype.kind == "O" and len(rest := np.flatnonzero(np.isnan(values) & column.notna())):
        text = as_text(column.iloc[rest])
        parts = extract(text, _SEXAGESIMAL).values()
        degrees, minutes, seconds = (to_numbers(part.to_pandas(), grouped=False) for part in parts)
        size = degrees + np.nan_to_num(minutes) / 60 + np.nan_to_num(seconds) / 3600
        values[rest] = np.where(matches(text, "(?i)[-−swo]"), -size, size)
    return values


def _from_wkb(column: pd.Series) -> pd.Series:
    """GeoParquet keeps its points as bytes."""
    if column.dtype != object or not isinstance(next(iter(sample(column)), None), bytes):
        return column
    import shapely

    points = shapely.from_wkb(column.to_numpy(object, na_value=None), on_invalid="ignore")
    return pd.Series(shapely.to_wkt(points, rounding_precision=-1), dtype="str", name=column.name)


def _read_pairs(column: pd.Series, order: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Longitudes and latitudes. `order`, "lat_lon" or "lon_lat", is needed only for some bare pairs."""
    text = as_text(column)
    found = {axis: np.full(len(text), np.nan) for axis in ("lon", "lat", "first", "second")}
    waiting = np.flatnonzero(np.asarray(text.is_valid()))
    for spelling in (None, *_SPELLINGS):
        cells = text if len(waiting) == len(text) else text.take(waiting)
        parts = extract(cells, spelling) if spelling else _split_wkt(cells)
        values = {axis: _read_degrees(part.to_pandas()) for axis, part in parts.items()}
        done = ~np.isnan(sum(values.values()))
        for axis in values:
            found[axis][waiting[done]] = values[axis][done]
        if not len(waiting := waiting[~done]):
            break
    lon, lat, first, second = found.values()
    if (bare := ~np.isnan(first)).any():
        order = order or _evident_order(str(column.name), *_typical(first, second))
        lat[bare], lon[bare] = (first[bare], second[bare])[:: 1 if order == "lat_lon" else -1]
    elif order == "lat_lon" and matches(as_text(sample(column)), "(?i)point").any():
        return lat, lon  # WKT that was written the wrong way round
    return lon, lat


def _split_wkt(text: pa.ChunkedArray) -> dict[str, pa.ChunkedArray]:
    """Plain `POINT (x y)`, several times faster than by Shapely or by a pattern."""
    parts = pc.split_pattern(pc.ascii_trim(text, "POINT ()"), " ")
    plain = pc.and_(pc.starts_with(text, "POINT"), pc.ends_with(text, ")"))
    parts = pc.if_else(pc.and_(plain, pc.equal(pc.list_value_length(parts), 2)), parts, None)
    return {"lon": pc.list_element(parts, 0), "lat": pc.list_element(parts, 1)}


def _typical(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """The medians, placeholders apart. NaN if there is nothing else."""
    for step in (len(first) // 5000 + 1, 1):
        pairs = np.column_stack([first[::step], second[::step]])
        if len(real := pairs[np.isfinite(pairs).all(axis=1) & (np.abs(pairs) > 1).any(axis=1)]):
            return float(np.median(real[:, 0])), float(np.median(real[:, 1]))
    return np.nan, np.nan


def _is_inhabited(lon: float, lat: float) -> bool:
    return abs(lon) <= 180 and INHABITED[0] <= lat <= INHABITED[1]


def _evident_order(name: str, first: float, second: float) -> str:
    if named := re.search("(lat.*(?:lon|lng))|(?:lon|lng).*lat", squash(name)):
        return "lat_lon" if named[1] else "lon_lat"
    if _is_inhabited(first, second) and _is_inhabited(second, first):
        raise InputError(
            f"The order of the coordinates in column {name!r} is ambiguous: the latitude may be "
            f"{first:.2f} or {second:.2f}.",
            {"columns": {"lat_lon": name}},
            {"columns": {"lon_lat": name}},
        )
    return "lat_lon" if _is_inhabited(second, first) else "lon_lat"


def _to_wgs84(x: np.ndarray, y: np.ndarray, crs: str) -> tuple[np.ndarray, np.ndarray]:
    from pyproj import Transformer
    from pyproj.exceptions import ProjError

    with suppress(ProjError):
        transformer = Transformer.from_crs(crs, "EPSG:4326", always_xy=True)
        return transformer.transform(np.where((x == 0) | (y == 0), np.nan, x), y)
    raise ValueError(f'{crs!r} is not a coordinate system. Give a code such as "EPSG:25830".')
