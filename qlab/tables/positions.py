"""Longitudes and latitudes from two columns, or from one column of points."""

import re
from collections.abc import Mapping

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
    without_blanks,
)

PAIR_ROLES = ("position", "lat_lon", "lon_lat")
_NUMBER = r"[-+−]?\d+(?:[.,]\d+)?(?:e[-+]?\d+)?"
_ANGLE = r"""\d[\d.,°º'′’"″” ]*"""
_GAP = r"[\s\pZ]*[\s\pZ,;|/][\s\pZ]*"
_WKT_OR_GEOJSON = (
    rf"(?i)(?:point[\s\pZ(zm]+|coordinates\W*?)(?P<lon>{_NUMBER}){_GAP}(?P<lat>{_NUMBER})[^)\]]*[)\]]"
)
_HEMISPHERES = rf"^\W*(?P<lat>{_ANGLE}[NS]|[NS] ?{_ANGLE})[\s,;]*(?P<lon>{_ANGLE}[EWO]|[EWO] ?{_ANGLE})\W*$"
_BARE_PAIR = rf"""(?i)(?:^|[(\[\n])[\s'"]*(?P<lon>{_NUMBER})[°'"]?{_GAP}['"]?(?P<lat>{_NUMBER})[\s°'")\]]*$"""
_SPELLINGS = (_WKT_OR_GEOJSON, _HEMISPHERES, _BARE_PAIR)
_SEXAGESIMAL = (
    r"(?i)^\s*[-−nsewo]? ?(?P<degrees>[\d.,]+)(?:[°º: ]+(?P<minutes>[\d.,]+)"
    r"""(?:['′’: ]+(?P<seconds>[\d.,]+))?)?[°º'′’"″” ]*[nsewo]?\s*$"""
)


def holds_positions(column: pd.Series) -> bool:
    """Whether a column holds points. Whole numbers, as in "3, 4" or "47,6", do not count."""
    if column.dtype.kind != "O":
        return False
    text = _point_text(without_blanks(sample(column)))
    found = np.any([matches(text, pattern) for pattern in _SPELLINGS], axis=0)
    precise = matches(text, r"(?s)(\d[.,]\d.*){2}|(?i)point|°")
    return bool((found & precise).any() and found.mean() > 0.25 and number_share(text.to_pandas()) < 0.5)


def read_positions(column: Mapping[str, pd.Series], given: Mapping[str, str]) -> tuple[np.ndarray, ...]:
    """Degrees from the columns of the position's roles, with NaN for a placeholder such as (0, 0).

    `given` is what the user said. Raises where the columns as a whole are no degrees, or look swapped.
    """
    if role := next((role for role in PAIR_ROLES if role in column), None):
        lon, lat = _read_points(column[role], "lon_lat" if role == "position" and "crs" in given else role)
        swap = {"lat_lon": str(column[role].name)}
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
            "export. Otherwise name the system of these map coordinates, or do without positions. The cells "
            "cannot show the system, so ask the publisher: it may be, for example, that of web maps "
            "(EPSG:3857), a UTM zone or a State Plane zone.",
            {"columns": {"crs": "EPSG:CODE"}},
            {"columns": {"position": ""}},
        )
    usable = _within(lon, 180) & _within(lat, 90) & ~(_within(lon, 1) & _within(lat, 1))
    usable &= ((lon != 0) | (abs(x) <= 2)) & ((lat != 0) | (abs(y) <= 2))  # in London or Quito, 0 may be true
    lon[~usable] = lat[~usable] = np.nan
    return lon, lat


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


def _point_text(column: pd.Series) -> pa.ChunkedArray:
    if column.dtype == object and isinstance(next(iter(sample(column)), None), bytes):  # as in GeoParquet
        import shapely

        points = shapely.from_wkb(column.to_numpy(object, na_value=None), on_invalid="ignore")
        column = pd.Series(shapely.to_wkt(points, rounding_precision=-1), dtype="str")
    return as_text(column)


def _read_points(column: pd.Series, role: str) -> tuple[np.ndarray, np.ndarray]:
    """Longitudes and latitudes. Unless `role` gives the order, the cells must show it."""
    text = _point_text(column)
    lon, lat = _split_plain_wkt(text)
    for spelling in _SPELLINGS:
        rest = np.flatnonzero(np.isnan(lon + lat))
        parts = extract(text.take(rest), spelling)
        lon[rest], lat[rest] = (_read_degrees(parts[axis].to_pandas()) for axis in ("lon", "lat"))
    bare = rest[~np.isnan(lon + lat)[rest]]
    if not len(bare):
        wrong_way_round = role == "lat_lon" and matches(text, "(?i)point").any()  # WKT can be, too
        return (lat, lon) if wrong_way_round else (lon, lat)
    if role == "lat_lon" or (role == "position" and _latitude_first(str(column.name), lon[bare], lat[bare])):
        lon[bare], lat[bare] = lat[bare], lon[bare]
    return lon, lat


def _split_plain_wkt(text: pa.ChunkedArray) -> list[np.ndarray]:
    """`POINT (x y)`, three times as fast as by a pattern and ten times as fast as by Shapely."""
    parts = pc.split_pattern(pc.ascii_trim(text, "POINT ()"), " ")
    plain = pc.and_(pc.starts_with(text, "POINT"), pc.ends_with(text, ")"))
    parts = pc.if_else(pc.and_(plain, pc.equal(pc.list_value_length(parts), 2)), parts, None)
    return [_read_degrees(pc.list_element(parts, axis).to_pandas()) for axis in (0, 1)]


def _typical(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """The medians of the pairs that are not placeholders, or NaN if there are none."""
    for step in (len(first) // 5000 + 1, 1):
        pairs = np.column_stack([first[::step], second[::step]])
        if len(real := pairs[np.isfinite(pairs).all(axis=1) & (np.abs(pairs) > 1).any(axis=1)]):
            return float(np.median(real[:, 0])), float(np.median(real[:, 1]))
    return np.nan, np.nan


def _is_inhabited(lon: float, lat: float) -> bool:
    """No call centre lies beyond 60° S or 80° N."""
    return abs(lon) <= 180 and -60 <= lat <= 80


def _latitude_first(name: str, firsts: np.ndarray, seconds: np.ndarray) -> bool:
    if named := re.search("(lat.*(?:lon|lng))|(?:lon|lng).*lat", squash(name)):
        return bool(named[1])
    first, second = _typical(firsts, seconds)
    if _is_inhabited(first, second) and _is_inhabited(second, first):
        raise InputError(
            f"The order of the coordinates in column {name!r} is ambiguous: the latitude may be "
            f"{first:.2f} or {second:.2f}.",
            {"columns": {"lat_lon": name}},
            {"columns": {"lon_lat": name}},
        )
    return _is_inhabited(second, first)


def _to_wgs84(x: np.ndarray, y: np.ndarray, crs: str) -> tuple[np.ndarray, np.ndarray]:
    import pyproj

    try:
        transformer = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True)
    except pyproj.exceptions.ProjError:
        raise ValueError(
            f'{crs!r} is not a coordinate system. Give a code, for example "EPSG:3857".'
        ) from None
    return transformer.transform(np.where((x == 0) | (y == 0), np.nan, x), y)
