"""What makes scores usable: a threshold for a false-positive rate, a mark on unfamiliar rows, and reasons."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy.special import betaincinv

from qlab._base.advice import InputError
from qlab._base.workers import check_stop
from qlab.svm.columns import ColumnEncoder
from qlab.svm.encoding import KEPT_COLUMNS, Scaler

ROUNDING = 1e-9  # a row's score can differ by this much between batches, and equal rows must be flagged alike
REFERENCE_ROWS = 1000
FIRST_REFERENCES = 64  # most rows are near one of these, and need no look at the others
FAMILIAR_SHARE = 0.99
LEAST_SPREAD = 0.05  # or a column that hardly varies would outweigh all others


def require_benign_rows(rows: int, rate: float) -> None:
    """A rate of 1 in n cannot be read from fewer than n rows."""
    if not (isinstance(rate, Real) and 0 < float(rate) < 1):
        raise ValueError(f"The false-positive rate must lie between 0 and 1, as 0.01 for 1%; got {rate!r}.")
    if rows < (needed := ceil(1 / rate - 1e-9)):
        advice = (
            [{"false_positive_rate": ceil(1000 / rows) / 1000 if rows < 1000 else 0.001}] if rows > 1 else []
        )
        raise InputError(
            f"A false-positive rate of {100 * rate:g}% needs at least {needed:,} benign rows, "
            f"and there are {rows:,}.",
            *advice,
        )


def choose_threshold(benign_scores: np.ndarray, rate: float) -> tuple[float, dict[str, Any]]:
    """The threshold, and the 95% interval of the share of fresh benign rows that will exceed it.

    A fresh row exceeds the k-th highest of n scores with a chance of k/(n + 1), whatever their distribution.
    """
    rows = len(benign_scores)
    require_benign_rows(rows, rate)
    k = min(int(rate * (rows + 1) + 1e-9), rows)
    low, high = betaincinv(k, rows + 1 - k, [0.025, 0.975]).tolist()
    about = {"false_positive_rate": float(rate), "rows": rows, "low": low, "high": high}
    return float(np.sort(benign_scores)[-k] + ROUNDING), about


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
        """`numbers` is a shuffled sample of the training rows. 1% of them lie beyond the limit."""
        scaler = Scaler.unweighted(numbers, columns[:: len(columns) // KEPT_COLUMNS + 1])
        scaler.weights = 1 / (scaler(numbers).std(axis=0) + LEAST_SPREAD)
        learnt = cls(scaler, np.empty(0), 0.0)
        points = np.random.default_rng(seed).permutation(np.unique(learnt._points(numbers), axis=0))
        learnt.references = points[:REFERENCE_ROWS].astype(np.float32)
        distances = _squared_distances(points, learnt.references)
        np.fill_diagonal(distances, np.inf)  # a reference is not its own neighbour
        nearest = distances.min(axis=1) if len(points) > 1 else [0.0]
        learnt.limit = float(np.quantile(nearest, FAMILIAR_SHARE)) * 1.001 + 0.001
        return learnt

    def unfamiliar(self, numbers: np.ndarray) -> np.ndarray:
        points, far = self._points(numbers), np.ones(len(numbers), bool)
        for references in np.split(self.references, [FIRST_REFERENCES]):
            far[far] = _squared_distances(points[far], references).min(axis=1, initial=np.inf) > self.limit
        return far

    def _points(self, numbers: np.ndarray) -> np.ndarray:
        values = numbers[:, self.scaler.columns]
        low, high = (np.array([knots[end] for knots in self.scaler.knots]) for end in (0, -1))
        with np.errstate(over="ignore"):
            beyond = (values - np.clip(values, low, high)) / np.where(high > low, high - low, ROUNDING)
        return self.scaler(numbers) + np.nan_to_num(np.clip(beyond, -10, 10), nan=-1) * self.scaler.weights


def _squared_distances(points: np.ndarray, references: np.ndarray) -> np.ndarray:
    references = references.astype(float)
    lengths = np.vecdot(points, points)[:, None] + np.vecdot(references, references)
    return lengths - 2 * points @ references.T


def name_reasons(
    score: Callable[[np.ndarray], np.ndarray],
    numbers: np.ndarray,
    typical: np.ndarray,
    columns: ColumnEncoder,
    count: int,
) -> list[str]:
    """For each row, the columns whose `typical` value, put in alone, would lower its score the most."""
    scores, sources, names = score(numbers), columns.sources_, columns.names_
    falls = np.zeros((len(numbers), len(names)))
    for source in np.unique(sources):
        check_stop()
        own = sources == source
        if len(rows := np.flatnonzero((numbers[:, own] != typical[own]).any(axis=1))):
            falls[rows, source] = scores[rows] - score(np.where(own, typical, numbers[rows]))
    largest = np.argsort(-falls, axis=1, kind="stable")[:, :count]
    return ["; ".join(names[top[fall[top] > ROUNDING]]) for fall, top in zip(falls, largest, strict=True)]
