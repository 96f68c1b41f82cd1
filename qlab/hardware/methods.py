"""Three ways to measure a kernel: what each round of a job runs, and how its counts become matrices.

An *item* is a pair of rows, or one row. A *round* is one binding of the chip's circuit, with an item on
each tile, and a *cell* is one tile in one round.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from math import ceil, comb
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array, eye_array

from qlab._base.progress import progress
from qlab._base.workers import blocks
from qlab.hardware import tomography
from qlab.hardware.calibration import MOST_CALIBRATIONS, correct_depolarising, fit_diagonal

MIN_SIGNAL = 0.02  # below this share of the ideal signal, a correction would magnify noise 50 times
MIN_STANDARD_ERRORS = 3
BLOCK_OUTCOMES, BLOCK_ROWS = 2**20, 128  # small enough for a stop between blocks


class OnlyNoise(ValueError):
    """The backend cannot tell equal rows from different ones."""


class Chunk(NamedTuple):
    """One job's items, and the rounds that they take."""

    start: int
    stop: int
    rounds: int


class Counts(NamedTuple):
    """Outcome `outcome[k]` came `times[k]` times in `cell[k]`, which is round × tiles + tile."""

    cell: np.ndarray
    outcome: np.ndarray
    times: np.ndarray

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))


class Estimate(NamedTuple):
    """One job's estimates. Frequencies use the shots that came back, which need not be those asked for."""

    raw: np.ndarray  # of each item, as measured; spare tiles add some at the end
    corrected: np.ndarray
    quality: np.ndarray  # the signal that each tile kept, as each method's `quality` describes
    noise_floor: np.ndarray  # the highest `quality` that random bits would give


class _Distinct:
    """The distinct rows of a request. Equal rows are measured once, and their entry is 1."""

    bases = 1  # rounds for each item
    joint = True  # whether an outcome has all the qubits' bits, or one qubit's

    def __init__(self, inputs: Any) -> None:
        self.inputs, self.width = inputs, inputs.width
        rows = np.vstack([inputs.train, inputs.test])
        _, first, group = np.unique(rows, axis=0, return_index=True, return_inverse=True)
        # Numbered by first appearance, so that the training rows come first.
        number = np.argsort(np.argsort(first))[group.ravel()]
        self._first = np.sort(first)
        self.rows = inputs.bandwidth * rows[self._first]
        self._train, self._test = np.split(number, [len(inputs.train)])
        self._distinct_train = int(self._train.max()) + 1

    def signal(self, survival: float) -> float:
        """The share of the ideal signal that is left, if this share of shots has no error."""
        return survival


class Pairs(_Distinct):
    """Compute-uncompute on each pair. Jobs run hours apart, so each has calibration pairs of its own."""

    quality = "the diagonal by the calibration pairs"

    def __init__(self, inputs: Any) -> None:
        super().__init__(inputs)
        self.columns = 2 * self.rows.shape[1]  # the template's parameters
        # The rows that meet every training row.
        self._wanted = np.unique(self._test) if inputs.test_only else np.arange(len(self.rows))

    def __len__(self) -> int:
        train = self._distinct_train
        unwanted = len(self.rows) - len(self._wanted)
        return comb(train, 2) - comb(unwanted, 2) + (len(self.rows) - train) * train

    @cached_property
    def indices(self) -> np.ndarray:
        """The later and the earlier row of each pair, in ascending order. Stored counts depend on it."""
        row, column = self._wanted[:, None], np.arange(self._distinct_train)
        keys = np.maximum(row, column) * len(column) + np.minimum(row, column)
        return np.column_stack(np.divmod(np.unique(keys[row != column]), len(column)))

    def rounds(self, items: int, tiles: int) -> int:
        working = ceil(items / tiles)
        return working + min(MOST_CALIBRATIONS, ceil(working / 4))

    def capacity(self, most_rounds: int) -> int:
        """The items that one tile takes in a job of at most so many rounds."""
        return most_rounds - min(MOST_CALIBRATIONS, ceil(most_rounds / 5))

    def values(self, chunk: Chunk, tiles: int) -> np.ndarray:
        """The template's parameter values, rounds × tiles × columns."""
        measured = self.rows[self.indices[chunk.start : chunk.stop]]
        known, _ = self._calibration(chunk, tiles)
        return np.concatenate([measured, known]).reshape(chunk.rounds, tiles, -1)

    def _calibration(self, chunk: Chunk, tiles: int) -> tuple[np.ndarray, np.ndarray]:
        """The pair of rows in each cell that the chunk's own pairs leave free, and its exact value."""
        spare = chunk.rounds * tiles - (chunk.stop - chunk.start)
        pairs, exact = self.inputs.calibration_pairs, self.inputs.calibration_values
        if not len(exact):
            equal = np.linspace(0, len(self.rows), spare, endpoint=False).astype(int)
            return self.rows[np.column_stack([equal, equal])], np.ones(spare)
        turn = np.arange(spare) // tiles % len(exact)  # each tile meets the pairs one after another
        return self.inputs.bandwidth * pairs[turn], exact[turn]

    def estimate(self, counts: Counts, chunk: Chunk, plan: Any) -> Estimate:
        tiles, uniform = len(plan.layout), 2.0**-self.width
        shots = np.bincount(counts.cell, counts.times)
        measured = np.bincount(counts.cell, counts.times * (counts.outcome == 0)) / shots
        _, exact = self._calibration(chunk, tiles)
        cells, calibrating = np.split(np.arange(len(shots)), [chunk.stop - chunk.start])
        diagonals, by_chance = np.empty((2, tiles))
        for tile in range(tiles):
            own = calibrating % tiles == tile
            diagonals[tile] = fit_diagonal(measured[calibrating[own]], exact[own], self.width)
            leverage = shots[calibrating[own]] @ (exact[own] - uniform) ** 2
            by_chance[tile] = MIN_STANDARD_ERRORS * np.sqrt(uniform * (1 - uniform) / leverage)
        noise_floor = uniform + (1 - uniform) * np.maximum(MIN_SIGNAL, by_chance)
        usable = np.maximum(diagonals, noise_floor)
        corrected = correct_depolarising(measured[cells], usable[cells % tiles], self.width)
        return Estimate(measured[cells], corrected, diagonals, noise_floor)

    def matrix(self, values: np.ndarray, test: bool) -> np.ndarray:
        """The training or the test matrix, from the estimated values of all items."""
        lower = csr_array((values, self.indices.T), (len(self.rows), len(self.rows)))
        whole = (lower + lower.T + eye_array(len(self.rows)))[:, : self._distinct_train]
        return whole[self._test if test else self._train].toarray()[:, self._train]


class _Rows(_Distinct):
    """Each row's state is measured in some bases, and the estimates are compared classically."""

    def __init__(self, inputs: Any, angles: np.ndarray) -> None:
        super().__init__(inputs)
        self._angles, self.bases = angles, len(angles)
        self.columns = self.rows.shape[1] + 2 * self.width
        self._known = self._distinct_train if inputs.test_only else 0  # the rows that need no measuring

    def __len__(self) -> int:
        return len(self.rows) - self._known

    def rounds(self, items: int, tiles: int) -> int:
        return ceil(items / tiles) * self.bases

    def capacity(self, most_rounds: int) -> int:
        return most_rounds // self.bases

    def values(self, chunk: Chunk, tiles: int) -> np.ndarray:
        own = self.rows[self._known :][chunk.start : chunk.stop]
        rows = np.resize(own, (chunk.rounds // self.bases, tiles, own.shape[1]))  # spare tiles repeat rows
        angles = np.tile(self._angles[:, None], (len(rows), tiles, 1))
        return np.concatenate([rows.repeat(self.bases, axis=0), angles], axis=-1)

    def _tables(self, counts: Counts, chunk: Chunk, tiles: int, outcomes: int) -> Iterator[np.ndarray]:
        """The counts as rows × bases × outcomes, for consecutive blocks of rows."""
        table = csr_array((counts.times, (counts.cell, counts.outcome)), (chunk.rounds * tiles, outcomes))
        by_row = np.arange(table.shape[0]).reshape(-1, self.bases, tiles).swapaxes(1, 2)
        cells = by_row.reshape(-1, self.bases)
        height = BLOCK_OUTCOMES // (self.bases * outcomes)
        for block in progress(blocks(len(cells), height), "Estimating states"):
            yield table[cells[block].ravel()].toarray().reshape(-1, self.bases, outcomes)

    def states(self, values: np.ndarray, test: bool = False) -> np.ndarray:
        """The state of each training or test row."""
        if self._known:
            known = self.inputs.known_states[self._first[: self._known]]
            if values.ndim > known.ndim:  # pure states, beside raw density matrices
                known = tomography.as_real(known[:, :, None] * known[:, None].conj())
            values = np.concatenate([known, values.reshape(-1, *known.shape[1:])])
        return values[self._test if test else self._train]


class States(_Rows):
    quality = "the share of a pure state in what was measured"

    def __init__(self, inputs: Any) -> None:
        bases = tomography.pauli_bases(inputs.width)
        self._flips = tomography.flipped(bases)
        super().__init__(inputs, tomography.basis_angles(bases, self._flips))

    def estimate(self, counts: Counts, chunk: Chunk, plan: Any) -> Estimate:
        size, tiles = 2**self.width, len(plan.layout)
        parts = []
        upright = np.arange(size) ^ (self._flips @ 2 ** np.arange(self.width))[:, None]
        for table in self._tables(counts, chunk, tiles, size):
            seen = np.take_along_axis(table, upright[None], axis=-1)
            frequencies = (seen / seen.sum(axis=-1, keepdims=True)).astype(np.float32)
            densities = tomography.density_matrices(frequencies)
            parts.append((tomography.as_real(densities), *tomography.pure_states(frequencies, densities)))
        raw, states, shares = map(np.concatenate, zip(*parts, strict=True))
        by_chance = tomography.share_by_chance(self.width, counts.times.sum() / len(raw), len(raw) // tiles)
        noise_floor = np.full(tiles, max(MIN_SIGNAL, by_chance))
        return Estimate(raw, states, shares.reshape(-1, tiles).mean(axis=0), noise_floor)

    def matrix(self, values: np.ndarray, test: bool) -> np.ndarray:
        from qlab.quantum.gram import empty_matrix, fidelity_matrix  # slow to load

        left, right = self.states(values, test), self.states(values)
        if left.ndim == 2:
            return fidelity_matrix(left, right if test else None)
        # Raw estimates are density matrices, and Tr(ρσ) is their inner product.
        left, right = (part.reshape(-1, 4**self.width).astype(float) for part in (left, right))
        overlaps = empty_matrix((len(left), len(right)))
        rows = self._test if test else self._train
        for block in progress(blocks(len(left), BLOCK_ROWS), "Raw overlaps"):
            overlaps[block] = np.where(rows[block, None] == self._train, 1.0, left[block] @ right.T)
        return overlaps


class Projected(_Rows):
    """All qubits in X, in Y and in Z. Outcome 2q + b says that qubit q read b, so any width fits."""

    quality = "the length of a typical Bloch vector"
    joint = False

    def __init__(self, inputs: Any) -> None:
        super().__init__(inputs, tomography.basis_angles(np.arange(3)[:, None].repeat(inputs.width, axis=1)))

    def signal(self, survival: float) -> float:
        return float(survival ** min(1, 2 / self.width))  # an error spoils its neighbours, not the whole shot

    def estimate(self, counts: Counts, chunk: Chunk, plan: Any) -> Estimate:
        tiles = len(plan.layout)
        table = np.concatenate(list(self._tables(counts, chunk, tiles, 2 * self.width))).astype(float)
        zeros, ones = table[..., ::2].swapaxes(1, 2), table[..., 1::2].swapaxes(1, 2)
        vectors = ((zeros - ones) / (zeros + ones)).reshape(-1, tiles, self.width, 3)
        squares = np.sum(vectors**2, axis=-1).mean(axis=(0, 2))
        # Entanglement shortens the vectors too, so only a whole job of shot noise is refused.
        by_chance = 3 / np.mean(zeros + ones) * (1 + MIN_STANDARD_ERRORS * np.sqrt(2 / vectors.size))
        noise_floor = np.full(tiles, np.sqrt(by_chance) if squares.mean() <= by_chance else 0.0)
        corrected = vectors / (1 - 2 * np.array(plan.readout)[..., None]).clip(MIN_SIGNAL)
        corrected /= np.linalg.norm(corrected, axis=-1, keepdims=True).clip(1)
        flat = len(table), -1
        return Estimate(vectors.reshape(flat), corrected.reshape(flat), np.sqrt(squares), noise_floor)

    def matrix(self, values: np.ndarray, test: bool) -> np.ndarray:
        from qlab.quantum.gram import gaussian_matrix  # slow to load

        left = self.states(values, test)
        right = self.states(values) if test else None
        return gaussian_matrix(left, right, self.inputs.gamma / 2)  # ‖ρ − σ‖² is half the Bloch vectors'


Method = Pairs | States | Projected
METHODS: dict[str, type[Method]] = {"pairs": Pairs, "states": States, "projected": Projected}
