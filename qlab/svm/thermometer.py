"""The thermometer code, which gives every column qubits of its own, and its kernel in closed form."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from qlab._base.compiled import compiled
from qlab._base.workers import blocks, run_in_threads
from qlab.svm.importance import forest_splits, most_important, varying_columns
from qlab.svm.projection import rounded
from qlab.svm.saving import storable

THERMOMETER_STEPS = 600  # shared out among the columns; steps at one threshold merge into one qubit
# At this bandwidth of the Z map, a typical pair of training rows has a fidelity of exp(−TYPICAL_DECAY).
BANDWIDTH, TYPICAL_DECAY = 3.0, 3.8
BLOCK_ROWS = 64  # of the matrix, which stay in a core's cache until their exponentials are taken
TILE_ROWS = 2560  # of the other side, which stay in the cache while a block is compared with them
SECONDS_PER_CELL = 3e-11


@storable
@dataclass
class Thermometer:
    """A thermometer code: qubit q turns by `angles[q]` if its column exceeds its threshold, else not at all.

    Two rows then differ on the qubits whose thresholds lie between their values, and each of those multiplies
    the fidelity by a constant. So the kernel falls off exponentially with a weighted distance in every
    column, which lets a model follow sharp steps as trees do.

    The qubits are sorted by column, and then by threshold. A row's *level* in a column is the number of the
    column's qubits that it turns.
    """

    columns: np.ndarray
    thresholds: np.ndarray
    angles: np.ndarray
    empty_is_above: np.ndarray

    def __post_init__(self) -> None:
        """The compiled loop checks no bounds, and these arrays may come from a file."""
        if not len(self.columns) == len(self.thresholds) == len(self.angles) == len(self.empty_is_above):
            raise ValueError("The thermometer's arrays do not fit together.")

    @classmethod
    def learn(cls, numbers: np.ndarray, codes: np.ndarray, seed: int | None) -> Self:
        """Half of the steps are spread evenly over each column's ranks, and half where a forest splits."""
        varying = varying_columns(numbers)
        if not len(varying):  # nothing tells the rows apart, so one qubit never turns
            return cls(np.zeros(0, int), np.zeros(0), np.zeros(0, np.float32), np.zeros(0, bool))
        cells = np.ascontiguousarray(numbers.T[varying], float)
        medians = np.nanmedian(cells, axis=1)
        cells = np.where(np.isnan(cells), medians[:, None], cells)
        values, counts = zip(*map(np.unique_counts, cells), strict=True)
        # Each column has a weight for each gap between two neighbouring values.
        weights = [(count[:-1] + count[1:]) / 2 for count in counts]
        if codes.any():
            places = np.array(list(map(np.searchsorted, values, cells)), np.float32).T
            weights = _forest_weights(places, codes, weights, seed)
        totals = np.array([gaps.sum() for gaps in weights])
        kept, qubits = most_important(totals), []
        for column in kept:
            gaps, shares = _place_steps(weights[column], totals[column] / totals[kept].sum())
            below, above = values[column][gaps] / 2, values[column][gaps + 1] / 2
            thresholds = rounded(below + above, above - below)
            turned = 1 - np.cumsum(counts[column])[gaps] / len(numbers)
            source = np.full(len(gaps), varying[column])
            qubits.append((source, thresholds, medians[column] > thresholds, shares, turned))
        sources, thresholds, empty_is_above, shares, turned = map(np.concatenate, zip(*qubits, strict=True))
        # Two rows differ on a qubit with a chance of 2p(1 − p), and their fidelity then falls by cos².
        decays = TYPICAL_DECAY * shares / (shares @ (2 * turned * (1 - turned)))
        angles = np.arccos(np.exp(-decays / 2)) / BANDWIDTH
        return cls(sources, thresholds, angles.astype(np.float32), empty_is_above)

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        return self.to_angles(self.levels(numbers))

    @cached_property
    def layout(self) -> Any:
        """The columns in use (`values`), each one's first qubit (`indices`), and each qubit's column."""
        return np.unique_all(self.columns)

    def levels(self, numbers: np.ndarray) -> np.ndarray:
        cells = np.ascontiguousarray(numbers.T[self.layout.values], float)
        return _count_turned(cells, self.layout.inverse_indices, self.thresholds, self.empty_is_above).T

    def to_angles(self, levels: np.ndarray) -> np.ndarray:
        if not len(self.columns):
            return np.zeros((len(levels), 1), np.float32)
        column = self.layout.inverse_indices
        return (levels[:, column] > np.arange(len(column)) - self.layout.indices[column]) * self.angles

    def to_levels(self, angles: np.ndarray) -> np.ndarray:
        return np.add.reduceat(angles > 0, self.layout.indices, axis=1, dtype=np.int16)


@compiled()
def _count_turned(
    cells: np.ndarray, columns: np.ndarray, thresholds: np.ndarray, empty_is_above: np.ndarray
) -> np.ndarray:
    """`cells` and the result are columns × rows."""
    levels = np.zeros(cells.shape, np.int16)
    for qubit, column in enumerate(columns):
        threshold, if_empty = thresholds[qubit], empty_is_above[qubit]
        for row in range(cells.shape[1]):
            cell = cells[column, row]
            levels[column, row] += (cell > threshold) | (np.isnan(cell) & if_empty)
    return levels


def _forest_weights(
    places: np.ndarray, codes: np.ndarray, by_rank: list[np.ndarray], seed: int | None
) -> list[np.ndarray]:
    """`places` holds each cell's place among its column's values, so a threshold of k.5 splits gap k."""
    splits = forest_splits(places, codes, "random", 1, seed)
    genuine = np.maximum(1 - splits.by_chance / splits.importance, 0.1)
    starts = np.cumsum([0, *map(len, by_rank)])
    gaps = starts[splits.columns] + splits.thresholds.astype(int)
    # The powers below 1 keep weak columns and late splits in play.
    by_splits = np.bincount(gaps, genuine[splits.columns] * np.sqrt(splits.gains), starts[-1])
    spread = np.concatenate(by_rank) * np.repeat((genuine * splits.importance) ** 0.7, np.diff(starts))
    return np.split(spread / spread.sum() + by_splits / (by_splits.sum() or 1), starts[1:-1])


def _place_steps(weights: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The gaps of one column that get a qubit, and how the column's `share` is divided among them."""
    steps = max(1, round(THERMOMETER_STEPS * share))
    quantiles = weights.sum() * (np.arange(steps) + 0.5) / steps
    gaps, merged = np.unique_counts(np.searchsorted(np.cumsum(weights), quantiles))
    return gaps, merged * share / steps


@dataclass
class ThermometerKernel:
    """The exact fidelity kernel of one layer of the Z map on a thermometer code. It takes rows as levels.

    A qubit that turns in just one of two rows multiplies their fidelity by cos². So the fidelity is
    exp(−Σ |a − b|), where a and b add up −log cos² over the turned qubits of a column. That costs a
    subtraction for each column, where a simulator has to multiply for each qubit.
    """

    code: Thermometer
    bandwidth: float = BANDWIDTH
    precision: type = float
    shots: None = None

    def __call__(self, X: np.ndarray, Y: np.ndarray | None = None) -> np.ndarray:
        return self.from_states(self.states(X), None if Y is None else self.states(Y))

    def states(self, levels: np.ndarray) -> np.ndarray:
        decays = -np.log(np.cos(self.bandwidth * self.code.angles.astype(float)) ** 2)
        running, first = np.append(0, np.cumsum(decays)), self.code.layout.indices
        return (running[first + levels] - running[first]).astype(self.precision, order="C")

    def from_states(self, A: np.ndarray, B: np.ndarray | None = None) -> np.ndarray:
        others = A if B is None else B
        matrix = np.empty((len(A), len(others)), A.dtype)
        columns, totals = np.ascontiguousarray(others.T), others.sum(axis=1)

        def fill(rows: slice) -> None:
            _negative_distances(A[rows], columns, totals, matrix[rows])
            np.exp(matrix[rows], out=matrix[rows])

        run_in_threads(fill, blocks(len(A), BLOCK_ROWS), SECONDS_PER_CELL * len(A) * columns.size, "Kernel")
        return matrix

    def state_bytes(self, rows: int) -> int:
        return 8 * rows * len(self.code.layout.values)

    def replace(self, **settings: Any) -> Self:
        return replace(self, **settings)

    def with_scale(self, levels: np.ndarray) -> Self:
        return self


@compiled(fastmath=True)
def _negative_distances(rows: np.ndarray, others: np.ndarray, totals: np.ndarray, out: np.ndarray) -> None:
    """−Σ |a − b| between `rows` and the columns of `others`, whose sums are `totals`.

    As |a − b| = a + b − 2 min(a, b) and no entry is negative, a row's zeros can be skipped. Most one-hot
    columns are zero.
    """
    places, values = np.zeros(rows.shape[1] + 3, np.int64), np.zeros(rows.shape[1] + 3, rows.dtype)
    for start in range(0, len(totals), TILE_ROWS):
        end = start + TILE_ROWS
        their_totals = totals[start:end]
        for i, row in enumerate(rows):
            values[:], count, total = 0, 0, 0.0
            for k, value in enumerate(row):
                places[count], values[count] = k, value
                count += value > 0
                total += value
            sums = out[i][start:end]
            for j in range(len(sums)):
                sums[j] = -(total + their_totals[j])
            for k in range(0, count, 4):  # four at a time, to save loads and stores
                a, b, c, d = values[k], values[k + 1], values[k + 2], values[k + 3]
                p, q = others[places[k]][start:end], others[places[k + 1]][start:end]
                r, s = others[places[k + 2]][start:end], others[places[k + 3]][start:end]
                for j in range(len(sums)):
                    minima = min(a, p[j]) + min(b, q[j]) + min(c, r[j]) + min(d, s[j])
                    sums[j] += minima + minima
