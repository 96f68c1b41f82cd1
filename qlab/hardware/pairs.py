"""Which pairs of rows are measured, and in which job, round and tile."""

from functools import cached_property
from math import ceil

import numpy as np

MOST_CALIBRATIONS = 10


class Pairs:
    """Each unordered pair of distinct rows that a matrix needs, once."""

    def __init__(self, train: np.ndarray, test: np.ndarray, test_only: bool = False) -> None:
        rows = np.vstack([train, test])
        _, first, group = np.unique(rows, axis=0, return_index=True, return_inverse=True)
        # Numbered by first appearance, so that the training rows come first.
        number = np.argsort(np.argsort(first))[group.ravel()]
        self.rows = rows[np.sort(first)]
        self._train, self._test = number[: len(train)], number[len(train) :]
        self._columns = int(self._train.max()) + 1
        self._wanted = np.isin(np.arange(len(self.rows)), self._test) | (not test_only)

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def indices(self) -> np.ndarray:
        needed = np.tri(len(self.rows), self._columns, -1, bool)
        return np.argwhere(needed & (self._wanted[:, None] | self._wanted[: self._columns]))

    def schedule(self, start: int, stop: int, tiles: int, rounds: int) -> np.ndarray:
        """Row numbers (rounds × tiles × 2): pairs `start` to `stop`, then rows paired with themselves."""
        spare = rounds * tiles - (stop - start)
        equal = np.linspace(0, len(self.rows), spare, endpoint=False).astype(int)
        return np.vstack([self.indices[start:stop], np.column_stack([equal, equal])]).reshape(-1, tiles, 2)

    def matrices(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The training and test matrices from one value a pair. Equal rows give exactly 1."""
        distinct = np.ones((len(self.rows), self._columns))
        below, beside = self.indices.T
        distinct[below, beside] = values
        mirrored = below < self._columns
        distinct[beside[mirrored], below[mirrored]] = values[mirrored]
        return distinct[np.ix_(self._train, self._train)], distinct[np.ix_(self._test, self._train)]


def cut_into_chunks(pairs: int, tiles: int, most_rounds: int) -> list[tuple[int, int, int]]:
    """(start, stop, rounds) of each job. Each has its own calibration, since jobs can run hours apart."""
    step = (most_rounds - min(MOST_CALIBRATIONS, ceil(most_rounds / 5))) * tiles
    chunks = []
    for start in range(0, pairs, step):
        stop = min(start + step, pairs)
        working = ceil((stop - start) / tiles)
        chunks.append((start, stop, min(most_rounds, working + min(MOST_CALIBRATIONS, ceil(working / 4)))))
    return chunks
