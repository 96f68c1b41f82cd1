"""Positions on a unit square that is fitted to a baseline."""

import numpy as np
from scipy.ndimage import distance_transform_edt

from qlab.tdos.geo import middle, to_metres

SMALLEST_SIDE = 1000.0  # metres
MARGIN = 0.5  # of the side: all positions beyond it are equally far
CELLS_PER_SIDE = 64
REACH = 0.1  # of the side


class Square:
    """The smallest square round the given positions, with one scale for east and north."""

    def __init__(self, lon: np.ndarray, lat: np.ndarray) -> None:
        self.origin = middle(lon, lat)
        east, north = to_metres(lon, lat, self.origin).T
        low, high = np.array([east.min(), north.min()]), np.array([east.max(), north.max()])
        self.centre = (low + high) / 2
        self.side = max(float((high - low).max()), SMALLEST_SIDE)
        empty = np.ones((round(CELLS_PER_SIDE * (1 + 2 * MARGIN)) + 1,) * 2, dtype=bool)
        empty[_cells(self.place(lon, lat))] = False
        self._nearness = np.clip(2 - distance_transform_edt(empty) / (CELLS_PER_SIDE * REACH), 0, 1)

    def place(self, lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
        """East and north, one row a position, from 0 to 1 within the square."""
        places = (to_metres(lon, lat, self.origin) - self.centre) / self.side + 0.5
        return np.clip(places, -MARGIN, 1 + MARGIN)

    def nearness(self, places: np.ndarray) -> np.ndarray:
        """1 within `REACH` of a fitted position, falling to 0 at twice that distance."""
        return self._nearness[_cells(places)]


def _cells(places: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(((places + MARGIN) * CELLS_PER_SIDE).astype(np.intp).T)
