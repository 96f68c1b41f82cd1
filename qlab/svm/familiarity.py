"""Novelty: whether a row is far from all the training rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from qlab.svm.importance import KEPT_COLUMNS
from qlab.svm.projection import Scaler
from qlab.svm.saving import storable

REFERENCE_ROWS = 1000
FIRST_REFERENCES = 64  # most rows are near one of these, and need no look at the others
FAMILIAR_SHARE = 0.99
LEAST_SPREAD = 0.05  # or a column that hardly varies would outweigh all others
GRAIN = 0.25  # standard deviations, to which the references are rounded, so that they keep no row's values


@storable
@dataclass
class Familiarity:
    """How far a row is from the nearest of a sample of training rows, in standard deviations of rank.

    Every column counts alike, useful or not, since one that was constant in training says most about a new
    kind of row. Beyond a column's range, where ranks stop, the distance goes on growing. An empty cell
    lies below the range.
    """

    scaler: Scaler
    references: np.ndarray
    limit: float

    @classmethod
    def learn(cls, numbers: np.ndarray, columns: np.ndarray, seed: int | None) -> Self:
        """`numbers` is a sample of the training rows. 1% of them lie beyond the limit."""
        columns = columns[:: len(columns) // KEPT_COLUMNS + 1]
        scaler = Scaler.unweighted(numbers, columns, extrapolate=True)
        scaler.weights = 1 / (replace(scaler, empty_rank=0.5)(numbers).std(axis=0) + LEAST_SPREAD)
        points = np.random.default_rng(seed).permutation(pd.DataFrame(scaler(numbers)).drop_duplicates())
        references = (np.round(points[:REFERENCE_ROWS] / GRAIN) * GRAIN).astype(np.float32)
        distances = _squared_distances(points, references)
        np.fill_diagonal(distances, np.inf)  # a reference is not its own neighbour
        nearest = distances.min(axis=0) if len(points) > 1 else len(columns) * GRAIN**2
        return cls(scaler, references, float(np.quantile(nearest, FAMILIAR_SHARE)) * 1.001 + 0.001)

    def unfamiliar(self, numbers: np.ndarray) -> np.ndarray:
        points = self.scaler(numbers)
        far = self._far_from(self.references[:FIRST_REFERENCES], points)
        far[far] = self._far_from(self.references, points[far])
        return far

    def _far_from(self, references: np.ndarray, points: np.ndarray) -> np.ndarray:
        return _squared_distances(points, references).min(axis=0) > self.limit


def _squared_distances(points: np.ndarray, references: np.ndarray) -> np.ndarray:
    """References × points."""
    references = references.astype(float)
    distances = (-2 * references) @ points.T
    distances += np.vecdot(references, references)[:, None]
    distances += np.einsum("ij,ij->i", points, points)
    return distances
