"""Longitudes and latitudes from two columns, or from one column of text."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qlab._base.advice import spell
from qlab.tables.cells import as_text, extract, fold, matches, sample, squash, written
from qlab.tables.numbers import to_numbers

INHABITED = (-60, 80)  # latitudes: no call centre lies beyond them
_NUMBER = r"[-+−]?\d+(?:[.,]\d+)?(?:e[-+]?\d+)?"
_ANGLE = r"""\d[\d.,°º'′’"″” ]*"""
_GAP = r"[\s\pZ]*[\s\pZ,;|/][\s\pZ]*"
# The spellings that show their own order, and last the bare pair, which does not.
_SPELLINGS = (
    rf"(?i)point[\s\pZ(zm]+(?P<lon>{_NUMBER}){_GAP}(?P<lat>{_NUMBER})[^)]*\)",
    rf"(?i)coordinates\W*?(?P<lon>{_NUMBER}){_GAP}(?P<lat>{_NUMBER})",
    rf"(?is)\b(?:lat[a-z]*|y)\W+?(?P<lat>{_NUMBER}).*\b(?:lon[a-z]*|lng|x)\W+?(?P<lon>{_NUMBER})",
    rf"(?is)\b(?:lon[a-z]*|lng|x)\W+?(?P<lon>{_NUMBER}).*\b(?:lat[a-z]*|y)\W+?(?P<lat>{_NUMBER})",
    rf"^\W*(?P<lat>{_ANGLE}[NS])[\s,;]*(?P<lon>{_ANGLE}[EWO])\W*$",
    rf"^\W*(?P<lon>{_ANGLE}[EWO])[\s,;]*(?P<lat>{_ANGLE}[NS])\W*$",
    rf"^\W*(?P<lat>[NS] ?{_ANGLE})[\s,;]*(?P<lon>[EWO] ?{_ANGLE})\W*$",
    rf"""(?i)(?:^|[(\[\n])[\s'"]*(?P<first>{_NUMBER})[°'"]?{_GAP}['"]?(?P<second>{_NUMBER})[\s°'")\]]*$""",
)
_SEXAGESIMAL = re.compile(
    r"([-nsewo]?) ?([\d.]+)(?:[°o: ]+([\d.]+)(?:['′’: ]+([\d.]+))?)?[°'′’\"” ]*([nsewo]?)"
)


def holds_positions(column: pd.Series) -> bool:
    """Whether most cells hold two coordinates. Whole numbers, as in "3, 4" or "47,6", do not count."""
    if column.dtype.kind != "O":
        return False
    text = as_text(_from_wkb(written(sample(column))))
    found = np.any([matches(text, pattern) for pattern in _SPELLINGS], axis=0)
    precise = matches(text, r"(?s)(\d[.,]\d.*){2}|(?i)point|°")
    return bool((found & precise).any() and 4 * found.sum() > len(text))


def read_degrees(column: pd.Series) -> np.ndarray:
    """Decimal degrees, or degrees, minutes and seconds with a hemisphere."""
    values = to_numbers(column, grouped=False)
    if column.dtype.kind == "O" and len(rest := np.flatnonzero(np.isnan(values))):
        codes, cells = pd.factorize(column.iloc[rest].astype("str"))
        values[rest] = np.array([*map(_sexagesimal, cells.tolist()), np.nan])[codes]
    return values


def _sexagesimal(cell: str) -> float:
    found = _SEXAGESIMAL.fullmatch(fold(cell.replace("º", "°")).replace(",", ".").replace("−", "-"))
    try:
        before, *parts, after = found.groups("0") if found else ("", "nan", "")
        degrees = sum(float(part) / 60**power for power, part in enumerate(parts))
    except ValueError:
        return np.nan
    return -degrees if set(before + after) & set("-swo") else degrees


def _from_wkb(column: pd.Series) -> pd.Series:
    """GeoParquet keeps its points as bytes."""
    if column.dtype != object or not isinstance(next(iter(sample(column)), None), bytes):
        return column
    import shapely

    points = shapely.from_wkb(column.to_numpy(object, na_value=None), on_invalid="ignore")
    return pd.Series(shapely.to_wkt(points, rounding_precision=-1), dtype="str", name=column.name)


def read_pairs(column: pd.Series, order: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Longitudes and latitudes. `order`, "lat_lon" or "lon_lat", is needed only for some bare pairs."""
    text = as_text(_from_wkb(column))
    found = {axis: np.full(len(text), np.nan) for axis in ("lon", "lat", "first", "second")}
    waiting = np.flatnonzero(np.asarray(text.is_valid()))
    for spelling in (None, *_SPELLINGS):
        if not len(waiting):
            break
        cells = text if len(waiting) == len(text) else text.take(waiting)
        parts = extract(cells, spelling) if spelling else dict(_split_plain(cells))
        values = {axis: read_degrees(part.to_pandas()) for axis, part in parts.items()}
        done = ~np.isnan(sum(values.values()))
        for axis in values:
            found[axis][waiting[done]] = values[axis][done]
        waiting = waiting[~done]
    lon, lat, first, second = found.values()
    if (bare := ~np.isnan(first)).any():
        order = order or _evident_order(column, first, second)
        lat[bare], lon[bare] = (first[bare], second[bare])[:: 1 if order == "lat_lon" else -1]
    elif order == "lat_lon" and matches(as_text(sample(column)), _SPELLINGS[0]).any():
        return lat, lon  # WKT that was written the wrong way round
    return lon, lat


def _split_plain(text: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """The two commonest spellings, `POINT (x y)` and `(a, b)`, at a fraction of the cost of a pattern."""
    wkt = pc.and_(pc.starts_with(text, "POINT"), pc.ends_with(text, ")"))
    is_wkt = pc.mean(wkt).as_py() > 0.5
    parts = pc.split_pattern(pc.ascii_trim(text, "POINT ()" if is_wkt else "()[] "), " " if is_wkt else ",")
    usable = pc.and_(
        pc.equal(pc.list_value_length(parts), 2), wkt if is_wkt else pc.match_substring(text, ".")
    )
    if not is_wkt:
        usable = pc.and_(usable, pc.invert(pc.match_substring_regex(text, "[NSEWOnswo]")))
    parts = parts if pc.all(usable).as_py() else pc.if_else(usable, parts, None)
    for index, axis in enumerate(("lon", "lat") if is_wkt else ("first", "second")):
        yield axis, pc.ascii_ltrim(pc.list_element(parts, index), " ")


def _typical(first: np.ndarray, second: np.ndarray) -> tuple[float, float] | None:
    """The medians, placeholders apart."""
    for step in (len(first) // 5000 + 1, 1):
        pairs = np.column_stack([first[::step], second[::step]])
        real = pairs[np.isfinite(pairs).all(axis=1) & (np.abs(pairs) > 1).any(axis=1)]
        if len(real):
            return float(np.median(real[:, 0])), float(np.median(real[:, 1]))
    return None


def _within(values: np.ndarray, limit: float) -> np.ndarray:
    return (values >= -limit) & (values <= limit)


def _is_inhabited(lon: float, lat: float) -> bool:
    return abs(lon) <= 180 and INHABITED[0] <= lat <= INHABITED[1]


def _evident_order(column: pd.Series, first: np.ndarray, second: np.ndarray) -> str:
    if named := re.search("(lat.*(?:lon|lng))|(?:lon|lng).*lat", squash(column.name)):
        return "lat_lon" if named[1] else "lon_lat"
    if (typical := _typical(first, second)) is None:
        return "lon_lat"
    if _is_inhabited(*typical) and _is_inhabited(*typical[::-1]):
        raise ValueError(
            f"The order of the coordinates in column {column.name!r} is ambiguous: the latitude may be "
            f"{typical[0]:.2f} or {typical[1]:.2f}. If latitude comes first, pass "
            f"{spell(columns={'lat_lon': str(column.name)})}; "
            f"if longitude does, {spell(columns={'lon_lat': str(column.name)})}."
        )
    return "lat_lon" if _is_inhabited(*typical[::-1]) else "lon_lat"


def to_wgs84(x: np.ndarray, y: np.ndarray, crs: str) -> tuple[np.ndarray, np.ndarray]:
    from pyproj import Transformer
    from pyproj.exceptions import ProjError

    try:
        transformer = Transformer.from_crs(crs, "EPSG:4326", always_xy=True)
    except ProjError:
        raise ValueError(f'{crs!r} is not a coordinate system. Give a code such as "EPSG:25830".') from None
    return transformer.transform(np.where((x == 0) | (y == 0), np.nan, x), y)


def usable_positions(lon: np.ndarray, lat: np.ndarray, where: str, *, trusted: bool) -> np.ndarray:
    """Flags for the positions that are neither missing, impossible nor a placeholder such as (0, 0).

    Raises where the columns as a whole are no degrees or, unless `trusted`, where they look swapped.
    """
    if (typical := _typical(lon, lat)) is None:
        return np.zeros(len(lon), bool)
    found = f"The typical position in {where} is longitude {typical[0]:.8g}, latitude {typical[1]:.8g}"
    possible = abs(typical[0]) <= 180 and abs(typical[1]) <= 90
    if _is_inhabited(*typical[::-1]) and not (possible if trusted else _is_inhabited(*typical)):
        raise ValueError(
            f'{found}, so the two look swapped. Name them, as in columns={{"lon": "...", "lat": "..."}}, '
            'or one column that starts with the latitude, as in columns={"lat_lon": "..."}.'
        )
    if not possible:
        raise ValueError(
            f"{found}, which is not in degrees. For map coordinates, name their system, as in "
            'columns={"crs": "EPSG:25830"}. If a spreadsheet lost the decimal marks, use the original export.'
        )
    usable = _within(lon, 180) & _within(lat, 90) & ~(_within(lon, 1) & _within(lat, 1))
    for values, centre in zip((lon, lat), typical, strict=True):
        if abs(centre) > 2:  # in London or Quito, a zero may be true
            usable &= values != 0
    return usable
