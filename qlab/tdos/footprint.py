"""Where a centre's calls really come from, with stray positions told apart."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from qlab.tdos.geo import wrap

SURVEYED_CALLS = 50_000  # enough to fix the centre and the size of an area
SMALLEST_RADIUS = 0.001  # degrees: about 100 m
LINK_CELLS = 3
NEAR_RADII = 6
NEAR_SHARE = 0.001
FAR_SHARE = 0.05
FAR_PLACES = 5
OUTSKIRT_CELLS = 7


@dataclass(frozen=True)
class Footprint:
    cell_degrees: float
    cells: np.ndarray  # (column, row) of each occupied cell that is not stray
    stray: np.ndarray  # one flag a call


def footprint(lon: np.ndarray, lat: np.ndarray) -> Footprint:
    """Join occupied grid cells into patches, and call the small or remote patches stray.

    A patch near the centre needs 0.1% of the calls. A remote one needs 5% of the distinct positions, so a
    second town counts and a default position, however often it is repeated, does not. Thin outskirts count
    with the patch beside them.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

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

    rows = int(360 / size) + 4
    cell_of_call, keys = pd.factorize(
        np.floor(lon / size).astype(np.int64) * rows + np.floor(lat / size).astype(np.int64) + rows // 2
    )
    cells = np.column_stack([keys // rows, keys % rows - rows // 2])
    links = KDTree(cells).query_pairs(LINK_CELLS, p=np.inf, output_type="ndarray")
    graph = coo_array((np.ones(len(links)), tuple(links.T)), shape=(len(cells), len(cells)))
    count, patch_of_cell = connected_components(graph, directed=False)
    patch = patch_of_cell[cell_of_call]

    near_cell = degrees_away(*(cells.T + 0.5) * size) <= NEAR_RADII * radius
    near = np.bincount(patch_of_cell, near_cell, count) > 0
    calls = np.bincount(patch, minlength=count)
    distinct = np.bincount(patch[survey[first]], minlength=count)
    kept = near & (calls >= max(2, NEAR_SHARE * len(lon)))
    kept |= distinct >= max(FAR_PLACES, FAR_SHARE * len(places))
    if not kept.any():
        kept[:] = True
    gaps, _ = KDTree(cells[kept[patch_of_cell]]).query(cells, distance_upper_bound=OUTSKIRT_CELLS)
    served = np.isfinite(gaps)
    return Footprint(float(size), cells[served], ~served[cell_of_call])
