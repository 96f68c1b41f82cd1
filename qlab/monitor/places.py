"""Where calls come from, and how much company a call has among the calls just before it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from qlab.monitor.feed import Feed
from qlab.monitor.loops import sum_affinity
from qlab.monitor.stencil import CELLS_A_RADIUS, REACH
from qlab.tdos.geo import to_metres

ROW = 2**24  # a cell is one integer, east * ROW + north


@dataclass(frozen=True)
class PlaceMap:
    """Calls of the history in each occupied cell of a grid. It is sparse, so a stray point costs nothing."""

    radius: float  # metres
    origin: np.ndarray
    stencil: np.ndarray
    cells: np.ndarray
    counts: np.ndarray

    @classmethod
    def fit(cls, placed: Feed, radius: float, stencil: np.ndarray) -> "PlaceMap":
        origin = np.median([placed.lon, placed.lat], axis=1)
        east, north = _grid(placed, origin, radius)
        return cls(radius, origin, stencil, *np.unique(east * ROW + north, return_counts=True))

    def company(self, placed: Feed, earlier: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the last calls: the summed affinity to so many `earlier` ones, and to the whole history."""
        east, north = _grid(placed, self.origin, self.radius)
        known, sums = self._smoothed
        cells = (east * ROW + north)[len(placed) - len(earlier) :]
        company = sum_affinity(placed.time, placed.lon + 1j * placed.lat, east, north, earlier, self.stencil)
        return company, sums[known.get_indexer(cells)]

    def near_last(self, placed: Feed) -> tuple[Feed, float]:
        """The calls within the kernel's reach of the last one, and the history's share of calls there."""
        east, north = _grid(placed, self.origin, self.radius)
        across, up = np.nonzero(self.stencil[0])
        reached = (east[-1] + across - REACH) * ROW + north[-1] + up - REACH
        found = np.minimum(np.searchsorted(self.cells, reached), len(self.cells) - 1)
        share = self.counts[found] @ (self.cells[found] == reached) / self.counts.sum()
        return placed[np.hypot(east - east[-1], north - north[-1]) <= REACH], share

    @cached_property
    def _smoothed(self) -> tuple[pd.Index, np.ndarray]:
        """Cells within reach of the history, and their sums. A last 0 answers for all other cells."""
        flat = self.stencil.mean(axis=0)
        east, north = np.nonzero(flat)
        cell, known = pd.factorize((self.cells - ((east - REACH) * ROW + north - REACH)[:, None]).ravel())
        return pd.Index(known), np.bincount(
            cell, np.outer(flat[east, north], self.counts).ravel(), len(known) + 1
        )


def _grid(placed: Feed, origin: np.ndarray, radius: float) -> np.ndarray:
    metres = to_metres(placed.lon, placed.lat, tuple(origin)).T
    return np.rint(metres * (CELLS_A_RADIUS / radius)).astype(np.int64, order="C")
