"""The paper's detector, QKNN (its equations 6 to 11), and the decision rule that its rivals share."""

from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Self

import numpy as np
import pandas as pd
from scipy.linalg import hadamard
from scipy.ndimage import distance_transform_edt
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from qlab import quantum
from qlab._base.checks import require_choice, require_count, require_number
from qlab._base.compiled import compiled
from qlab._base.workers import blocks, run_in_threads
from qlab.quantum.gram import fidelity_matrix
from qlab.tables.calls import check_calls, zone_of
from qlab.tables.times import check_timezone
from qlab.tdos.region import footprint, hour_of_day, middle, positions, to_metres

THRESHOLD = 2.0
MAX_DICTIONARY = 100_000
MAX_CALIBRATION_CALLS = 50_000_000
BLOCK_CALLS, BLOCK_PRODUCTS = 4096, 10**9  # at most, so that a stop never waits long for a block
SMALLEST_SIDE = 1000.0  # metres
MARGIN = 0.5  # of the side: all positions beyond it are equally far
CELLS_PER_SIDE = 64
REACH = 0.1  # of the side
# The baseline's square takes half a period of each kernel, so that its opposite edges do not meet.
# The circuit turns a qubit by twice the angle.
SPANS = {"quantum": np.pi / 2, "harmonic": np.pi}
KERNELS = tuple(SPANS)
REPS = 3
HADAMARDS = hadamard(8, dtype=complex)  # times √8
WIDTH = 16  # real numbers in a state; a constant, so that the compiler unrolls the products
LANES = 64  # calls that go through the dictionary side by side, in vector registers


class Alerts(pd.DataFrame):
    """A table with one row an alert, which is true if it has any."""

    def __bool__(self) -> bool:
        return not self.empty


class Square:
    """The smallest square round the given positions, with one scale for east and north."""

    def __init__(self, lon: np.ndarray, lat: np.ndarray) -> None:
        self.origin = middle(lon, lat)
        metres = to_metres(lon, lat, self.origin)
        low, high = np.array([(axis.min(), axis.max()) for axis in metres.T]).T
        self.centre = (low + high) / 2
        self.side = max(float((high - low).max()), SMALLEST_SIDE)
        empty = np.ones((round(CELLS_PER_SIDE * (1 + 2 * MARGIN)) + 1,) * 2, dtype=bool)
        empty[self._cells((metres - self.centre) / self.side + 0.5)] = False
        self._nearness = np.clip(2 - distance_transform_edt(empty) / (CELLS_PER_SIDE * REACH), 0, 1)

    def points(self, lon: np.ndarray, lat: np.ndarray, hour: np.ndarray) -> np.ndarray:
        """East and north, from 0 to 1 within the square, and the time of day from 0 to 2π."""
        places = (to_metres(lon, lat, self.origin) - self.centre) / self.side + 0.5
        return np.column_stack([np.clip(places, -MARGIN, 1 + MARGIN), hour * (2 * np.pi / 24)])

    def nearness(self, points: np.ndarray) -> np.ndarray:
        """1 within `REACH` of a fitted position, falling to 0 at twice that distance."""
        return self._nearness[self._cells(points)]

    def _cells(self, points: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(((points[:, :2] + MARGIN) * CELLS_PER_SIDE).astype(np.intp).T)


class Detector(BaseEstimator):
    """Scores calls against a dictionary drawn from a baseline. Higher is more normal.

    Detectors with one seed draw the same dictionary, calibration samples and test samples.
    """

    dictionary_size: int
    k: int
    seed: int
    timezone: str | None
    stable_means_: np.ndarray
    _seconds_per_call = 5e-6  # rough: it decides only whether threads and a progress bar are worth it

    def _learn(self, dictionary: np.ndarray) -> None:
        raise NotImplementedError

    def _score(self, points: np.ndarray, own: np.ndarray) -> np.ndarray:
        """`own` is each call's row in the dictionary, or -1."""
        raise NotImplementedError

    def fit(self, calls: pd.DataFrame, y: None = None) -> Self:
        """Fit the scaling and draw the dictionary.

        Stray positions take no part. Nor do calls without a position, which `unplaced_` counts.

        Parameters
        ----------
        calls : DataFrame
            Calls with `time`, `lon` and `lat`, as `read_calls` gives them.
        y : None
            Not used; scikit-learn passes it.

        Returns
        -------
        self
            The fitted detector.
        """
        require_count("k", self.k)
        require_count("dictionary_size", self.dictionary_size, self.k + 1, MAX_DICTIONARY)
        check_timezone(self.timezone)
        zone = self.timezone or zone_of(calls)
        baseline = check_calls(calls, zone, positions=True)[["time", "lon", "lat"]]
        lon, lat = positions(baseline)
        usable = np.flatnonzero(~footprint(lon, lat).stray)
        # Twice the size is drawn, to leave enough once repeated rows are gone.
        drawn = self._rng(0).choice(usable, min(len(usable), 2 * self.dictionary_size), replace=False)
        dictionary = baseline.iloc[drawn].drop_duplicates(ignore_index=True)[: self.dictionary_size]
        if len(dictionary) <= self.k:
            raise ValueError(
                f"k = {self.k} neighbours need a baseline of at least {self.k + 1} different calls; "
                f"got {len(dictionary)}."
            )
        for name in ("dictionary_", "stable_means_"):  # a calibration belongs to one dictionary
            self.__dict__.pop(name, None)
        self.square_ = Square(lon[usable], lat[usable])
        self._learn(self.square_.points(*positions(dictionary), hour_of_day(dictionary)))
        self.dictionary_, self.timezone_ = dictionary, zone
        self.unplaced_, self._keys = len(calls) - len(baseline), pd.Index(_call_hashes(dictionary))
        return self

    def points(self, calls: pd.DataFrame) -> np.ndarray:
        """Scale the calls that have a position as the baseline was scaled.

        Parameters
        ----------
        calls : DataFrame
            Calls with `time`, `lon` and `lat`, as `read_calls` gives them.

        Returns
        -------
        ndarray of shape (calls, 3)
            East and north, from 0 to 1 within the baseline's square, and the time of day from 0 to 2π.
        """
        calls = self._checked(calls)
        return self.square_.points(*positions(calls), hour_of_day(calls))

    def score_samples(self, calls: pd.DataFrame) -> np.ndarray:
        """Score each call; higher is more normal. A call of the dictionary is not its own neighbour.

        Parameters
        ----------
        calls : DataFrame
            Calls with `time`, `lon` and `lat`, as `read_calls` gives them.

        Returns
        -------
        ndarray
            One score for each call, in their order, and NaN for a call without a position.
        """
        has_positions = "lon" in getattr(calls, "columns", ())
        calls = self._checked(calls, positions=not has_positions)  # a log of times alone is refused
        lon, lat = positions(calls)
        own, hour = self._keys.get_indexer(_call_hashes(calls)), hour_of_day(calls)
        rows, scores = np.flatnonzero(~np.isnan(lon)), np.full(len(calls), np.nan)
        size = int(np.clip(BLOCK_PRODUCTS // (len(self._keys) * (self.k + 2 * WIDTH)), LANES, BLOCK_CALLS))

        def fill(block: np.ndarray) -> None:
            scores[block] = self._score(self.square_.points(lon[block], lat[block], hour[block]), own[block])

        seconds = len(rows) * self._seconds_per_call * max(1, len(self._keys) / 2000)
        run_in_threads(fill, [rows[block] for block in blocks(len(rows), size)], seconds, "Scoring")
        return scores

    def calibrate(self, calls: pd.DataFrame, sample_size: int = 1000, resamples: int = 100) -> Self:
        """Learn how the mean score of a normal sample varies, for the μ and σ of equation 11.

        Parameters
        ----------
        calls : DataFrame
            The baseline. Samples are drawn from its calls outside the dictionary.
        sample_size : int
            The number of calls in a sample, here and in `z_score`.
        resamples : int
            The number of samples.

        Returns
        -------
        self
            The calibrated detector.
        """
        calls = self._checked(calls)
        require_count("resamples", resamples, 2)
        require_count("sample_size", sample_size, 1, MAX_CALIBRATION_CALLS // resamples)
        held_out = np.flatnonzero(self._keys.get_indexer(_call_hashes(calls)) < 0)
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
        """Say how far the mean score of a sample lies below a normal sample's (equation 11).

        Parameters
        ----------
        calls : DataFrame
            The data set to judge, with at least as many positions as the calibrated sample size.
        draw : int
            Another number takes another sample.

        Returns
        -------
        float
            The fall, in standard deviations.
        """
        check_is_fitted(self, "stable_means_", msg="Call %(name)s.fit(baseline).calibrate(baseline) first.")
        calls = self._checked(calls)
        if len(calls) < self.sample_size_:
            raise ValueError(
                f"Calibrated on samples of {self.sample_size_:,} calls, and these are {len(calls):,} with a "
                "position. The mean of a smaller sample varies more, so calibrate with that sample_size."
            )
        sample = calls.iloc[self._rng(2, draw).choice(len(calls), self.sample_size_, replace=False)]
        drop = self.stable_means_.mean() - self.score_samples(sample).mean()
        return float(drop / self.stable_means_.std(ddof=1))

    def alerts(self, calls: pd.DataFrame, threshold: float = THRESHOLD) -> Alerts:
        """Give the paper's decision on a whole data set.

        Parameters
        ----------
        calls : DataFrame
            The data set to judge.
        threshold : float
            The Z above which it is an attack.

        Returns
        -------
        DataFrame
            One row or none, with `raised` and `ended` (both the last call's time), `signal`, `calls` and `z`.
            The table is true if it has a row.
        """
        calls = self._checked(calls)
        z, last = self.z_score(calls), calls["time"].max()
        alert = {"raised": last, "ended": last, "signal": "mean score", "calls": len(calls), "z": z}
        return Alerts(pd.DataFrame([alert]).loc[[z > threshold]])

    def _checked(self, calls: pd.DataFrame, positions: bool = True) -> pd.DataFrame:
        check_is_fitted(self, "dictionary_")
        return check_calls(calls, self.timezone_, stated=self.timezone is not None, positions=positions)

    def _rng(self, *purpose: int) -> np.random.Generator:
        require_count("seed", self.seed, 0)
        return np.random.default_rng([self.seed, *purpose])


def _call_hashes(calls: pd.DataFrame) -> np.ndarray:
    """64 bits a call, by which a call of the dictionary is known again."""
    keys = pd.util.hash_array(calls["time"].to_numpy().view(np.int64))
    for degrees in positions(calls):
        keys = pd.util.hash_array(keys ^ degrees.view(np.uint64))
    return keys


@dataclass(eq=False, repr=False)
class QKNN(Detector):
    """The TDoS paper's detector: quantum-kernel nearest neighbours.

    A call's score is the logarithm of its mean affinity to the k most similar calls in a dictionary of normal
    ones.

    Parameters
    ----------
    kernel : {"quantum", "harmonic"}
        The fidelity of a three-qubit circuit, simulated exactly (equation 6), or the paper's classical kernel
        of sines and cosines (equation 8).
    dictionary_size : int
        The most calls to draw from the baseline, up to 100,000.
    k : int
        The number of neighbours.
    power : float
        The harmonic kernel's P.
    regularisation : float
        The floor λ under each affinity, from 0 to below 1.
    epsilon : float
        The ε that keeps the logarithm finite.
    span : float, optional
        The angle that the baseline's extent is scaled to. The default is half a period of the kernel.
    seed : int
        Seeds the dictionary and all samples.
    timezone : str, optional
        Times that carry a zone are converted to this one. The default is the baseline's own.

    Examples
    --------
    >>> from qlab.tdos import generate_year, make_scenario
    >>> baseline = generate_year(2019, 3000)
    >>> model = QKNN(dictionary_size=500).fit(baseline).calibrate(baseline, sample_size=300)
    >>> bool(model.alerts(make_scenario("distributed", baseline)))
    True
    """

    kernel: str = "quantum"
    dictionary_size: int = 2000
    k: int = 5
    _: KW_ONLY
    power: float = 4
    regularisation: float = 0.01
    epsilon: float = 1e-12
    span: float | None = None
    seed: int = 0
    timezone: str | None = None
    _seconds_per_call = 1.5e-6

    @property
    def exponent(self) -> float:
        """The power that turns a fidelity into this kernel."""
        return self.power if self.kernel == "harmonic" else 1

    def angles(self, calls: pd.DataFrame) -> np.ndarray:
        """Give longitude, latitude and time of day as the three angles that the kernel takes.

        Parameters
        ----------
        calls : DataFrame
            Calls with `time`, `lon` and `lat`, as `read_calls` gives them.

        Returns
        -------
        ndarray of shape (calls, 3)
            The angles of the calls that have a position.
        """
        return self._angles(self.points(calls))

    def states(self, calls: pd.DataFrame) -> np.ndarray:
        """Give each call as a unit vector.

        Parameters
        ----------
        calls : DataFrame
            Calls with `time`, `lon` and `lat`, as `read_calls` gives them.

        Returns
        -------
        ndarray
            For each call that has a position, 8 complex amplitudes or 12 harmonics.
        """
        return self._states(self.points(calls))

    def affinity(self, calls: pd.DataFrame, others: pd.DataFrame | None = None) -> np.ndarray:
        """Compute the kernel matrix of equation 6 or 8.

        Parameters
        ----------
        calls : DataFrame
            Calls with `time`, `lon` and `lat`, as `read_calls` gives them.
        others : DataFrame, optional
            The calls of the columns. The default is `calls` themselves.

        Returns
        -------
        ndarray
            The affinities, from 0 to 1.
        """
        matrix = fidelity_matrix(self.states(calls), None if others is None else self.states(others))
        if self.exponent != 1:
            matrix **= self.exponent
        return matrix

    def _angles(self, points: np.ndarray) -> np.ndarray:
        # Centred on π, where the circuit's pair terms (π − x)(π − y) change most slowly.
        position = np.pi + (points[:, :2] - 0.5) * (self.span or SPANS[self.kernel])
        return np.column_stack([position, points[:, 2]])

    def _states(self, points: np.ndarray) -> np.ndarray:
        angles = self._angles(points)
        return quantum_states(angles) if self.kernel == "quantum" else harmonic_states(angles)

    def _learn(self, dictionary: np.ndarray) -> None:
        require_choice("kernel", self.kernel, KERNELS)
        if not 0 <= self.regularisation < 1:
            raise ValueError(f"regularisation must be at least 0 and below 1; got {self.regularisation!r}.")
        require_number("power", self.power)
        require_number("epsilon", self.epsilon)
        if self.span is not None:
            require_number("span", self.span)
        self._dictionary_states = self._states(dictionary)

    def _score(self, points: np.ndarray, own: np.ndarray) -> np.ndarray:
        highest = highest_fidelities(self._states(points), self._dictionary_states, self.k, own)
        # Both kernels come round again with distance, so affinity is faded out far from the baseline.
        affinity = (highest**self.exponent).mean(axis=1) * self.square_.nearness(points)
        return np.log((1 - self.regularisation) * affinity + self.regularisation + self.epsilon)


@cache
def pauli_kernel(reps: int = REPS) -> "quantum.FidelityKernel":
    """The paper's circuit: Z and ZZ terms on 3 qubits, fully entangled, 3 repetitions."""
    return quantum.FidelityKernel(quantum.feature_map("zz", 3, reps))


def quantum_states(angles: np.ndarray) -> np.ndarray:
    """The states of `pauli_kernel()`, in half its time.

    A repetition is Hadamards and then a diagonal, and the state after the first is that diagonal over √8.
    """
    states = diagonal = pauli_kernel(1).states(angles)
    for _ in range(REPS - 1):
        states = states @ HADAMARDS * diagonal
    return states


def harmonic_states(angles: np.ndarray) -> np.ndarray:
    """Equation 7 over its length, so that equation 8 is the fidelity of these rows to the power P."""
    cos, sin = np.cos(angles), np.sin(angles)
    return np.hstack([cos, sin, cos * cos - sin * sin, 2 * sin * cos]) / np.sqrt(2 * angles.shape[1])


def highest_fidelities(states: np.ndarray, dictionary: np.ndarray, k: int, skip: np.ndarray) -> np.ndarray:
    """The k largest |⟨a|b⟩|² for each row a of `states`, falling, in single precision.

    Rows are 8 complex or up to 16 real numbers. `skip` is a dictionary row for each to leave out, or -1.
    """
    real = _packed(dictionary)
    imaginary = _packed(1j * dictionary) if np.iscomplexobj(dictionary) else np.zeros_like(real)
    found = np.empty((len(states), k))
    _search(_packed(states), skip, real, imaginary, found)
    return found


def _packed(states: np.ndarray) -> np.ndarray:
    numbers = np.ascontiguousarray(states).view(float)
    packed = np.zeros((len(states), WIDTH), dtype=np.float32)
    packed[:, : numbers.shape[1]] = numbers
    return packed


@compiled(fastmath=True)
def _search(
    states: np.ndarray, skip: np.ndarray, real: np.ndarray, imaginary: np.ndarray, found: np.ndarray
) -> None:
    k = found.shape[1]
    columns = np.zeros(WIDTH * LANES, np.float32)
    skipped = np.zeros(LANES, np.int32)
    value = np.empty(LANES, np.float32)
    highest = np.empty(k * LANES, np.float32)
    # Positive floats sort as their bits do. A `max` of floats compiles to a masked store, slow on AMD's AVX2.
    highest_bits, value_bits = highest.view(np.int32), value.view(np.int32)
    for first in range(0, len(states), LANES):
        count = min(LANES, len(states) - first)
        for lane in range(count):
            skipped[lane] = skip[first + lane]
            for i in range(WIDTH):
                columns[i * LANES + lane] = states[first + lane, i]
        highest[:] = 0
        for row in range(len(real)):
            for lane in range(LANES):
                x, y = np.float32(0), np.float32(0)
                for i in range(WIDTH):
                    x += columns[i * LANES + lane] * real[row, i]
                    y += columns[i * LANES + lane] * imaginary[row, i]
                value[lane] = (x * x + y * y) * np.float32(skipped[lane] != np.int32(row))
            # An insertion without a branch: each place keeps the larger value and passes the smaller on.
            for place in range(k):
                for lane in range(LANES):
                    slot = np.uint64(place * LANES + lane)
                    kept, offered = highest_bits[slot], value_bits[lane]
                    highest_bits[slot], value_bits[lane] = max(kept, offered), min(kept, offered)
        for lane in range(count):
            for place in range(k):
                found[first + lane, place] = min(highest[place * LANES + lane], 1.0)
