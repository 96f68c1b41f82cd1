"""What all detectors share: the dictionary of normal calls, the calibration and the Z-score."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from qlab._base.checks import require_count
from qlab._base.workers import run_in_threads
from qlab.tdos.footprint import footprint
from qlab.tdos.geo import hour_of_day, positions, times
from qlab.tdos.scaling import Square

THRESHOLD = 2.0
MAX_DICTIONARY = 100_000
MAX_CALIBRATION_CALLS = 50_000_000
BLOCK_CALLS = 4096


class Points(NamedTuple):
    """Calls as a detector sees them."""

    places: np.ndarray  # east and north on the baseline's square
    phase: np.ndarray  # time of day, from 0 to 2π


class Detector(BaseEstimator):
    """Scores calls against a dictionary drawn from a baseline. Higher is more normal.

    Detectors with one seed draw the same dictionary, calibration samples and test samples.
    """

    seconds_per_call = 5e-6  # rough: it decides only whether threads and a progress bar are worth it

    def __init__(self, *, dictionary_size: int = 2000, k: int = 5, seed: int = 0) -> None:
        self.dictionary_size, self.k, self.seed = dictionary_size, k, seed

    def _learn(self, dictionary: Points) -> None:
        raise NotImplementedError

    def _score(self, points: Points, own: np.ndarray) -> np.ndarray:
        """`own` is each call's row in the dictionary, or -1."""
        raise NotImplementedError

    def fit(self, calls: pd.DataFrame, y: None = None) -> Self:
        """Fit the scaling and draw the dictionary. Stray positions take part in neither."""
        require_count("k", self.k)
        require_count("dictionary_size", self.dictionary_size, self.k + 1, MAX_DICTIONARY)
        moments, (lon, lat) = times(calls), positions(calls)
        usable = np.flatnonzero(~footprint(lon, lat).stray)
        # Twice the size is drawn, to leave enough once repeated rows are gone.
        drawn = self._rng(0).choice(usable, min(len(usable), 2 * self.dictionary_size), replace=False)
        keys = pd.Index(_identities(moments[drawn], lon[drawn], lat[drawn]))
        rows = drawn[~keys.duplicated()][: self.dictionary_size]
        if len(rows) <= self.k:
            raise ValueError(
                f"k = {self.k} neighbours need a baseline of at least {self.k + 1} different calls; "
                f"got {len(rows)}."
            )
        self.__dict__.pop("stable_means_", None)  # a calibration belongs to one dictionary
        self.square_ = Square(lon[usable], lat[usable])
        self.dictionary_ = pd.DataFrame({"time": moments[rows], "lon": lon[rows], "lat": lat[rows]})
        self._keys = keys.unique()[: self.dictionary_size]
        self._learn(self.points(self.dictionary_))
        return self

    def points(self, calls: pd.DataFrame) -> Points:
        """The calls under the baseline's scaling."""
        self._require("square_", "fit(baseline)")
        return self._points(times(calls), *positions(calls))

    def _points(self, moments: np.ndarray, lon: np.ndarray, lat: np.ndarray) -> Points:
        return Points(self.square_.place(lon, lat), hour_of_day(moments) * (2 * np.pi / 24))

    def score_samples(self, calls: pd.DataFrame) -> np.ndarray:
        """One score a call, in their order. A call of the dictionary is not its own neighbour."""
        self._require("square_", "fit(baseline)")
        columns = times(calls), *positions(calls)
        own = self._keys.get_indexer(_identities(*columns))
        scores = np.empty(len(calls))

        def fill(first: int) -> None:
            block = slice(first, first + BLOCK_CALLS)
            scores[block] = self._score(self._points(*(column[block] for column in columns)), own[block])

        run_in_threads(fill, range(0, len(calls), BLOCK_CALLS), len(calls) * self.seconds_per_call, "Scoring")
        return scores

    def calibrate(self, calls: pd.DataFrame, sample_size: int = 1000, resamples: int = 100) -> Self:
        """Resample the baseline's calls outside the dictionary, for the μ and σ of equation 11."""
        self._require("square_", "fit(baseline)")
        require_count("resamples", resamples, 2)
        require_count("sample_size", sample_size, 1, MAX_CALIBRATION_CALLS // resamples)
        held_out = np.flatnonzero(self._keys.get_indexer(_identities(times(calls), *positions(calls))) < 0)
        if len(held_out) < sample_size:
            raise ValueError(
                f"Samples of {sample_size:,} calls cannot be drawn from the {len(held_out):,} that are "
                "outside the dictionary. Lower sample_size or dictionary_size, or give a longer baseline."
            )
        rows, drawn = np.unique(self._rng(1).choice(held_out, resamples * sample_size), return_inverse=True)
        means = self.score_samples(calls.iloc[rows])[drawn].reshape(resamples, sample_size).mean(axis=1)
        if np.ptp(means) < 1e-12:
            raise ValueError("All calls of the baseline score alike, so there is no spread for a Z-score.")
        self.sample_size_, self.stable_means_ = sample_size, means
        return self

    def z_score(self, calls: pd.DataFrame, draw: int = 0) -> float:
        """Equation 11 for one sample of the calibrated size. Another `draw` takes another sample."""
        self._require("stable_means_", "fit(baseline).calibrate(baseline)")
        if len(calls) < self.sample_size_:
            raise ValueError(
                f"Calibration used samples of {self.sample_size_:,} calls, and these are {len(calls):,}. "
                "The mean of a smaller sample varies more, so calibrate with that sample_size."
            )
        sample = calls.iloc[self._rng(2, draw).choice(len(calls), self.sample_size_, replace=False)]
        drop = self.stable_means_.mean() - self.score_samples(sample).mean()
        return float(drop / self.stable_means_.std(ddof=1))

    def alerts(self, calls: pd.DataFrame, threshold: float = THRESHOLD) -> bool:
        """The paper's decision on a whole data set: Z > threshold."""
        return self.z_score(calls) > threshold

    def _rng(self, *purpose: int) -> np.random.Generator:
        require_count("seed", self.seed, 0)
        return np.random.default_rng([self.seed, *purpose])

    def _require(self, attribute: str, step: str) -> None:
        if not hasattr(self, attribute):
            raise NotFittedError(f"This {type(self).__name__} is not ready: call .{step} first.")


def _identities(moments: np.ndarray, lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """A 64-bit hash a call. Rows with one time and one position are taken for one call."""
    keys = pd.util.hash_array(moments.view(np.int64))
    for degrees in (lon, lat):
        keys = pd.util.hash_array(keys ^ degrees.view(np.uint64))
    return keys
