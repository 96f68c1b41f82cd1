"""QKNN and scenario generation against plain NumPy, pandas and Shapely; the TDoS paper's Tables 10–12."""

import platform
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import psutil
import shapely

from qlab._base.workers import thread_count
from qlab.bench.timing import Extrapolated, Yardstick, allocated_bytes, best_time, time_peers
from qlab.tdos.history import generate_year
from qlab.tdos.qknn import KERNELS, QKNN, harmonic_states, pauli_kernel
from qlab.tdos.region import METRES_PER_DEGREE, Region, las_palmas, middle, to_metres
from qlab.tdos.scenarios import DEFAULTS, cluster_radius, make_scenario

CALLS = {"quick": 5000, "usual": 550_000, "large": 5_500_000}
GRAM_SIZES = (50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000)
PUBLISHED = "published figures, from the authors' private records and their own computer"
PEER_BLOCK = 128  # rows; as fast as any from 16 to 8,192, as a block then stays in the cache


def benchmark(scale: str) -> list[dict[str, Any]]:
    """In the task "quantum against harmonic" both sides are qlab, and the aim is a ratio of 1 / 1.5."""
    size, repeats = CALLS[scale], 3 if scale == "usual" else 1
    year, baseline = generate_year(2020, size), generate_year(2019, min(size, 50_000))
    case = f"{size:,} calls"
    rows, scoring = [], {}
    for kernel in KERNELS:
        model = QKNN(kernel).fit(baseline)
        ours = scoring[kernel] = partial(model.score_samples, year)
        part = year[: CALLS["usual"]]  # the peer's time is linear in the calls, and long
        peer = Extrapolated(partial(_blocked_numpy, model, part), len(year) / len(part))
        timed = time_peers(
            "QKNN scoring", f"{case}, {kernel}", ours, {"blocked NumPy": peer}, _same_scores, repeats
        )
        rows += _with_memory(timed, ours)
    rows += time_peers(
        "QKNN, quantum against harmonic",
        case,
        scoring["quantum"],
        {"qlab's harmonic kernel": Yardstick(scoring["harmonic"])},
        lambda quantum, harmonic: np.corrcoef(quantum, harmonic)[0, 1] > 0,
        repeats,
    )
    region = las_palmas()
    generate = partial(make_scenario, "reference", baseline, region, size=size)
    plain = {"pandas, Shapely and scikit-learn": partial(_plain_attack, region, size)}
    return rows + _with_memory(
        time_peers("Reference attack", case, generate, plain, _alike, repeats), generate
    )


def _with_memory(rows: list[dict[str, Any]], run: Callable[[], Any]) -> list[dict[str, Any]]:
    return [row | {"qlab_megabytes": allocated_bytes(run) / 1e6} for row in rows]


def _same_scores(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return bool(np.allclose(ours[: len(theirs)], theirs, rtol=0, atol=1e-5))


def _highest(fidelities: np.ndarray, k: int) -> np.ndarray:
    fidelities.partition(-k, axis=1)
    return fidelities[:, -k:].copy()


def _scores(model: QKNN, calls: pd.DataFrame, highest: np.ndarray) -> np.ndarray:
    """Equations 8 to 10. The power is taken after the selection, which saves the peer most of its cost."""
    mean = (highest**model.exponent).mean(axis=1) * model.square_.nearness(model.points(calls))
    return np.log((1 - model.regularisation) * mean + model.regularisation + model.epsilon)


def _fidelities(states: np.ndarray, adjoint: np.ndarray) -> np.ndarray:
    overlaps = states @ adjoint
    return (
        overlaps.real**2 + overlaps.imag**2
        if np.iscomplexobj(overlaps)
        else np.square(overlaps, out=overlaps)
    )


def _blocked_numpy(model: QKNN, calls: pd.DataFrame) -> np.ndarray:
    """The peer is lent qlab's states, and does the products and the selection."""
    states, adjoint = model.states(calls), model.states(model.dictionary_).conj().T.copy()
    blocks = (states[first : first + PEER_BLOCK] for first in range(0, len(states), PEER_BLOCK))
    highest = [_highest(_fidelities(block, adjoint), model.k) for block in blocks]
    return _scores(model, calls, np.concatenate(highest))


def _plain_attack(region: Region, size: int) -> pd.DataFrame:
    """Section 2.2.3 with the libraries' own vectorised calls, and no loop over points."""
    from sklearn.cluster import DBSCAN
    from sklearn.neighbors import KNeighborsClassifier

    rng, settings = np.random.default_rng(0), DEFAULTS
    area, corners = region.geometry, np.reshape(region.geometry.bounds, (2, 2))
    shapely.prepare(area)
    tries = round(1.2 * size * area.envelope.area / area.area)
    # Rejection is faster than GeoPandas' sample_points.
    points = rng.uniform(corners[0], corners[1], (tries, 2))
    calls = pd.DataFrame(points[shapely.contains_xy(area, points)][:size], columns=["lon", "lat"])
    gathered = rng.random(size) < settings.centre_share
    centres = calls.to_numpy()[rng.integers(settings.centres, size=gathered.sum())]
    calls[gathered] = rng.normal(centres, settings.centre_metres / METRES_PER_DEGREE)
    seconds = rng.integers(365 * 86_400, size=size)
    spiked = rng.random(size) < settings.spike_share
    seconds[spiked] = rng.choice(seconds[:105] // 60 * 60, spiked.sum()) + rng.integers(60, size=spiked.sum())
    calls["time"] = pd.Timestamp("2019") + pd.to_timedelta(seconds, unit="s")
    calls["operator"] = np.resize([f"OP{number:02d}" for number in range(settings.operators)], size)

    burst = calls[calls["time"].dt.hour.between(settings.burst_start, settings.burst_end, inclusive="left")]
    calls = pd.concat([calls, *[burst] * settings.burst_copies]).sample(size, random_state=0)
    calls = calls.sort_values("time", ignore_index=True)
    metres = to_metres(calls["lon"], calls["lat"], middle(calls["lon"].to_numpy(), calls["lat"].to_numpy()))
    sampled = metres[rng.choice(size, settings.subsample, replace=False)]
    found = DBSCAN(cluster_radius(region, len(sampled)), min_samples=settings.cluster_calls).fit(sampled)
    clustered = KNeighborsClassifier(1, n_jobs=-1).fit(sampled, found.labels_ >= 0).predict(metres)
    calls["IS_CLUSTER"] = clustered
    medians = np.where(clustered, settings.cluster_seconds, settings.other_seconds)
    calls["duration"] = np.ceil(rng.lognormal(np.log(medians), 0.5))
    calls["delta_t"] = calls["time"].diff().dt.total_seconds() * np.where(clustered, settings.compression, 1)

    inside = shapely.contains_xy(area, calls["lon"], calls["lat"])
    donors = calls.loc[inside, ["lon", "lat"]].sample((~inside).sum(), replace=True, random_state=0)
    calls.loc[~inside, ["lon", "lat"]] = donors.to_numpy()
    return calls


def _alike(ours: pd.DataFrame, theirs: pd.DataFrame) -> bool:
    """Two random draws cannot be equal, so their sizes, bursts and cluster shares are compared."""
    ours_shares, their_shares = (
        [np.mean(calls["time"].dt.hour // 2 == 5), calls["IS_CLUSTER"].mean()] for calls in (ours, theirs)
    )
    return len(ours) == len(theirs) and bool(np.allclose(ours_shares, their_shares, atol=0.05))


def settings_table() -> pd.DataFrame:
    """Table 10: the platform and the settings behind the two tables that follow."""
    model = QKNN()
    settings = {
        "system": f"{platform.system()} on {platform.machine()}",
        "cores, threads used": f"{psutil.cpu_count()}, {thread_count()}",
        "memory (GB)": round(psutil.virtual_memory().total / 1e9),
        "Python": platform.python_version(),
        **{name: version(name) for name in ("qiskit", "qiskit-machine-learning", "numpy", "numba")},
        "circuit": "Z and ZZ terms, 3 qubits, 3 repetitions, simulated exactly",
        "k, P, λ": f"{model.k}, {model.power}, {model.regularisation}",
    }
    return pd.Series(settings, name="value", dtype=str).rename_axis("setting").to_frame()


def published_times() -> pd.DataFrame:
    """The paper's section 4.7: seconds for one data set, on the authors' computer."""
    rows = [
        ("quantum, by Qiskit", "any", 35.0, 36.0),
        ("harmonic", "scenario", 0.52, 0.52),
        ("harmonic", "historical year", 1.19, 2.78),
    ]
    return pd.DataFrame(rows, columns=["kernel", "data set", "from (s)", "to (s)"])


def dataset_times(sample_size: int = 1000, dictionary_size: int = 2000, repeats: int = 3) -> pd.DataFrame:
    """Time the scoring of one data set's sample by every route, as in the TDoS paper's Table 11.

    The dictionary's states are made anew each time, and all routes must give the same scores.

    Parameters
    ----------
    sample_size : int
        The number of calls to score.
    dictionary_size : int
        The number of calls to compare them with.
    repeats : int
        How often each is timed.

    Returns
    -------
    DataFrame
        The seconds of each route. `times_harmonic` compares it with the harmonic kernel done in the same
        style: qlab with qlab, and Qiskit with NumPy.
    """
    from qiskit.quantum_info import Statevector
    from qiskit_machine_learning.kernels import FidelityStatevectorKernel

    baseline = generate_year(2019, 2 * dictionary_size)
    circuit = pauli_kernel().circuit
    quantum, harmonic = (QKNN(kernel, dictionary_size).fit(baseline) for kernel in KERNELS)

    def one_by_one(angles: np.ndarray) -> np.ndarray:
        return np.array([Statevector(circuit.assign_parameters(row)).data for row in angles])

    def by_matrix(model: QKNN, states: Callable[[np.ndarray], np.ndarray], calls: pd.DataFrame) -> np.ndarray:
        dictionary = states(model.angles(model.dictionary_))
        matrix = _fidelities(states(model.angles(calls)), dictionary.conj().T)
        return _scores(model, calls, _highest(matrix, model.k))

    def by_qlab(model: QKNN, calls: pd.DataFrame) -> np.ndarray:
        model.states(model.dictionary_)
        return model.score_samples(calls)

    def pair_by_pair(calls: pd.DataFrame) -> np.ndarray:
        kernel = FidelityStatevectorKernel(feature_map=circuit, enforce_psd=False)
        matrix = kernel.evaluate(quantum.angles(calls), quantum.angles(quantum.dictionary_))
        return _scores(quantum, calls, _highest(matrix, quantum.k))

    routes: dict[tuple[str, str], Callable[[pd.DataFrame], np.ndarray]] = {
        ("harmonic", "NumPy"): partial(by_matrix, harmonic, harmonic_states),
        ("quantum", "Qiskit Statevector, a call at a time"): partial(by_matrix, quantum, one_by_one),
        ("quantum", "Qiskit FidelityStatevectorKernel"): pair_by_pair,
        ("harmonic", "qlab"): partial(by_qlab, harmonic),
        ("quantum", "qlab"): partial(by_qlab, quantum),
    }
    data_sets = {
        "historical year": generate_year(2020, sample_size),
        "reference attack": make_scenario("reference", baseline, las_palmas(), size=sample_size),
    }
    rows = []
    for name, calls in data_sets.items():
        for (kernel, route), run in routes.items():
            job = partial(run, calls)
            seconds, scores = _once(job) if "Qiskit" in route else best_time(job, repeats)
            if not _same_scores((quantum if kernel == "quantum" else harmonic).score_samples(calls), scores):
                raise AssertionError(f"{route} and qlab disagree on the {kernel} scores.")
            if kernel == "harmonic":
                yardstick = seconds
            rows.append((name, kernel, route, seconds, seconds / yardstick))
    return pd.DataFrame(rows, columns=["data_set", "kernel", "route", "seconds", "times_harmonic"])


def _once(run: Callable[[], Any]) -> tuple[float, Any]:
    """For a Python loop of seconds, which a warm-up would not change."""
    start = time.perf_counter()
    answer = run()
    return time.perf_counter() - start, answer


def gram_scaling(sizes: Sequence[int] = GRAM_SIZES, repeats: int = 3) -> pd.DataFrame:
    """Time the N × N matrix of each kernel, as in the TDoS paper's Table 12, beside QKNN, which needs none.

    Parameters
    ----------
    sizes : sequence of int
        The values of N.
    repeats : int
        How often each is timed.

    Returns
    -------
    DataFrame
        The seconds and the measured peaks of memory. `matrix_mib` is 8 N² bytes in the paper's unit.
    """
    year = generate_year(2020, 2 * max(sizes))
    rows = []
    for kernel in KERNELS:
        for size in sizes:
            model = QKNN(kernel, size).fit(year)
            gram, scores = (partial(run, model.dictionary_) for run in (model.affinity, model.score_samples))
            rows.append(
                {
                    "kernel": kernel,
                    "N": size,
                    "pairs": size**2,
                    "matrix_mib": 8 * size**2 / 2**20,
                    "gram_seconds": best_time(gram, repeats)[0],
                    "gram_peak_mib": allocated_bytes(gram) / 2**20,
                    "qknn_seconds": best_time(scores, repeats)[0],
                    "qknn_peak_mib": allocated_bytes(scores) / 2**20,
                }
            )
    return pd.DataFrame(rows)
