import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit.circuit.library import pauli_feature_map
from qiskit.quantum_info import Statevector
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score

from qlab import QKNN, Monitor
from qlab.tdos.baselines import DETECTORS, make_detector
from qlab.tdos.history import generate_year
from qlab.tdos.qknn import KERNELS, highest_fidelities
from qlab.tdos.region import las_palmas, shift, to_metres

both_kernels = pytest.mark.parametrize("kernel", KERNELS)
all_detectors = pytest.mark.parametrize("name", DETECTORS)


@pytest.fixture(scope="module")
def baseline():
    return generate_year(2019, 12_000, steady=True)


@pytest.fixture(scope="module")
def later():
    return generate_year(2020, 12_000, steady=True)


def papers_kernel(kernel, x, y, power):
    if kernel == "harmonic":
        a, b = (np.hstack([np.cos(v), np.sin(v), np.cos(2 * v), np.sin(2 * v)]) for v in (x, y))
        return (a @ b.T / (2 * 3)) ** (2 * power)
    circuit = pauli_feature_map(3, reps=3, paulis=["Z", "ZZ"], entanglement="full")
    a, b = (np.array([Statevector(circuit.assign_parameters(row)).data for row in v]) for v in (x, y))
    return np.abs(a.conj() @ b.T) ** 2


@both_kernels
def test_scores_are_equations_6_to_10(kernel, baseline, later):
    model = QKNN(kernel, 70, 3, power=3, regularisation=0.2, epsilon=0.01).fit(baseline)
    calls = later[::300]
    matrix = papers_kernel(kernel, model.angles(calls), model.angles(model.dictionary_), 3)
    np.testing.assert_allclose(model.affinity(calls, model.dictionary_), matrix, atol=1e-12)
    expected = np.log(np.sort(0.8 * matrix + 0.2)[:, -3:].mean(axis=1) + 0.01)
    np.testing.assert_allclose(model.score_samples(calls), expected, atol=3e-6)


@given(st.integers(0, 150), st.integers(2, 90), st.integers(1, 12), st.booleans())
def test_the_search_equals_a_full_sort(rows, size, k, is_complex):
    rng, k = np.random.default_rng(rows), min(k, size - 1)
    states = (
        rng.normal(size=(rows + size, 16)).view(complex) if is_complex else rng.normal(size=(rows + size, 12))
    )
    states /= np.linalg.norm(states, axis=1, keepdims=True)
    skip = rng.integers(-1, size, rows)
    matrix = np.abs(states[size:].conj() @ states[:size].T) ** 2 * (np.arange(size) != skip[:, None])
    found = highest_fidelities(states[size:], states[:size], k, skip)
    np.testing.assert_allclose(found, np.sort(matrix)[:, ::-1][:, :k], atol=1e-6)


@both_kernels
def test_a_call_is_never_its_own_neighbour_even_if_listed_twice(kernel, baseline):
    calls = baseline[::100]
    model = QKNN(kernel, k=1, regularisation=0).fit(pd.concat([calls, calls]))
    others = model.affinity(model.dictionary_) - np.eye(len(model.dictionary_))
    np.testing.assert_allclose(np.exp(model.score_samples(model.dictionary_)), others.max(axis=1), atol=3e-6)


def test_classical_neighbours_leave_the_call_itself_out(baseline):
    knn = make_detector("knn", 200, k=3).fit(baseline)
    features = knn._features(knn.points(knn.dictionary_))
    distances = np.sort(cdist(features, features))[:, 1:4]
    np.testing.assert_allclose(knn.score_samples(knn.dictionary_), -distances.mean(axis=1))
    lof = make_detector("lof", 200).fit(baseline)
    np.testing.assert_allclose(lof.score_samples(lof.dictionary_), lof.model_.negative_outlier_factor_)


@both_kernels
def test_no_far_position_wraps_round(kernel, baseline):
    strays = baseline[:3].assign(lon=[20.0, 20.1, -60.0], lat=[45.0, 45.1, 10.0])
    model = QKNN(kernel).fit(pd.concat([baseline, strays]))
    lon, lat = (grid.ravel() for grid in np.meshgrid(np.arange(-180, 180, 0.37), np.arange(-12, 80, 4.0)))
    far = pd.DataFrame({"time": baseline["time"][500], "lon": lon, "lat": lat})
    far = pd.concat(
        [far[(abs(lon + 14.6) > 2) | (abs(lat - 28.5) > 2)], strays, strays.assign(lon=-15, lat=29.2)]
    )
    np.testing.assert_allclose(model.score_samples(far), np.log(0.01))
    assert model.score_samples(baseline).min() > np.log(0.01) + 1


@all_detectors
def test_each_detector_prefers_towns_and_scores_each_call_alone(name, baseline, later):
    model = make_detector(name, 500).fit(baseline)
    calls = later[::12]
    lon, lat = las_palmas().sample(len(calls), np.random.default_rng(0))
    scores = model.score_samples(pd.concat([calls, calls.assign(lon=lon, lat=lat)]))
    assert roc_auc_score(np.arange(len(scores)) < len(calls), scores) > 0.55
    np.testing.assert_allclose(model.score_samples(calls[7:8]), scores[7:8], atol=1e-6)
    np.testing.assert_allclose(model.score_samples(calls[::-1]), scores[: len(calls)][::-1], atol=1e-6)
    assert model.score_samples(calls[:0]).shape == (0,)
    pd.testing.assert_frame_equal(model.dictionary_, QKNN("harmonic", 500).fit(baseline).dictionary_)


@pytest.mark.parametrize("centre", [(151.2, -33.9), (-70.6, -33.4), (180, -17)])
def test_scores_do_not_depend_on_where_the_centre_is(centre, baseline, later):
    def moved(calls, origin):
        metres = to_metres(calls["lon"], calls["lat"], (-15.4, 28.1)) / 10
        lon, lat = shift(*origin, *metres.T)
        return calls[["time"]].assign(lon=lon, lat=lat)

    here, there = (QKNN().fit(moved(baseline, at)).score_samples(moved(later, at)) for at in ((0, 0), centre))
    assert there.mean() == pytest.approx(here.mean(), rel=0.15)
    assert np.corrcoef(here, there)[0, 1] > 0.7


def test_times_count_by_the_wall_clock_in_any_unit(baseline):
    model, calls = QKNN("harmonic", 300).fit(baseline), baseline[:200]
    for time in (calls["time"].dt.as_unit("ns"), calls["time"].dt.as_unit("s"), calls["time"].astype(str)):
        np.testing.assert_array_equal(
            model.score_samples(calls.assign(time=time)), model.score_samples(calls)
        )
    evening = calls[:2].assign(time=pd.to_datetime(["2019-01-01 06:00", "2021-05-05 18:00"]))
    np.testing.assert_allclose(model.angles(evening)[:, 2], [np.pi / 2, 3 * np.pi / 2])


def in_zone(calls, zone):
    return calls.assign(time=calls["time"].dt.tz_localize("Asia/Tokyo").dt.tz_convert(zone))


@pytest.mark.parametrize("name", ["quantum", "knn"])
def test_the_same_instants_in_another_zone_get_the_same_z_or_a_refusal(name, baseline, later):
    def calibrated(calls, **settings):
        return make_detector(name, 300, **settings).fit(calls).calibrate(calls, 200)

    naive = calibrated(baseline)
    stated = calibrated(in_zone(baseline, "UTC"), timezone="Asia/Tokyo")
    for model in (calibrated(in_zone(baseline, "Asia/Tokyo")), stated):
        for calls in (later, in_zone(later, "UTC"), in_zone(later, "America/Lima")):
            assert model.z_score(calls) == naive.z_score(later)
    with pytest.raises(ValueError, match="timezone="):
        naive.z_score(in_zone(later, "UTC"))
    with pytest.raises(ValueError, match="timezone="):
        calibrated(in_zone(baseline, "UTC")).z_score(later)


@pytest.mark.parametrize("name", ["harmonic", "lof"])
def test_calls_without_a_position_are_left_out_and_counted(name, baseline):
    known = baseline.index % 3 > 0
    holed, placed = baseline.assign(lat=baseline["lat"].where(known)), baseline[known]
    model, expected = (make_detector(name, 300).fit(calls).calibrate(calls, 200) for calls in (holed, placed))
    scores = model.score_samples(holed)
    assert model.unplaced_ == 4000 and np.isnan(scores).tolist() == (~known).tolist()
    np.testing.assert_array_equal(scores[known], expected.score_samples(placed))
    assert model.z_score(holed) == expected.z_score(placed)
    with pytest.raises(ValueError, match="needs positions"):
        model.fit(holed[~known])
    with pytest.raises(ValueError, match="no column 'lon'"):
        model.score_samples(holed[["time"]])


def test_only_the_harmonic_kernel_is_continuous_at_midnight(baseline):
    before, after = (
        baseline[:200].assign(time=pd.Timestamp(t)) for t in ("2019-01-01 23:59:59", "2019-01-02")
    )
    quantum, harmonic = (np.diag(QKNN(kernel).fit(baseline).affinity(before, after)) for kernel in KERNELS)
    assert harmonic.min() > 0.999 and np.median(quantum) < 0.8


@both_kernels
def test_z_is_standard_on_ordinary_calls_and_high_on_odd_ones(kernel, baseline, later):
    model = QKNN(kernel, 500).fit(baseline).calibrate(baseline, 200, 400)
    z = [model.z_score(later, draw) for draw in range(200)]
    assert abs(np.mean(z)) < 0.5 and 0.8 < np.std(z) < 1.2
    whole = later[:200]
    by_hand = (model.stable_means_.mean() - model.score_samples(whole).mean()) / model.stable_means_.std(
        ddof=1
    )
    assert model.z_score(whole) == pytest.approx(by_hand)
    night = later.assign(time=pd.Timestamp("2020-01-01 04:00"))
    alerts, none = model.alerts(night), model.alerts(night, threshold=1000)
    assert alerts[["calls", "z"]].to_numpy().tolist() == [[len(night), model.z_score(night)]]
    assert alerts and not none and none.empty and list(none) == list(alerts)
    with pytest.raises(ValueError, match="samples of 200 calls, and these are 199"):
        model.z_score(later[:199])
    with pytest.raises(NotFittedError, match="calibrate"):
        model.fit(later).z_score(later)


def test_memory_does_not_grow_with_calls_times_dictionary(baseline):
    model, calls = QKNN().fit(baseline), pd.concat([baseline] * 8)
    model.score_samples(baseline[:1])
    tracemalloc.start()
    model.score_samples(calls)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * len(calls)  # the matrix would take 16,000 bytes a call


def test_it_is_a_scikit_learn_estimator(baseline):
    model = QKNN(dictionary_size=100, seed=5).fit(baseline)
    for copy in (pickle.loads(pickle.dumps(model)), clone(model).fit(baseline)):
        np.testing.assert_array_equal(copy.score_samples(baseline[:50]), model.score_samples(baseline[:50]))
    assert not clone(model).set_params(seed=6).fit(baseline).dictionary_.equals(model.dictionary_)


@all_detectors
def test_a_baseline_at_one_place_works(name, baseline):
    calls = baseline[::40].assign(lon=10.0, lat=50.0)
    assert np.isfinite(make_detector(name).fit(calls).score_samples(baseline[:20])).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel": "rbf"},
        {"k": 0},
        {"dictionary_size": 5},
        {"dictionary_size": 10**7},
        {"power": -1},
        {"span": 0},
        {"regularisation": 1},
        {"seed": -1},
        {"timezone": "Mars/Olympus"},
    ],
)
def test_bad_settings_are_named(settings, baseline):
    with pytest.raises(ValueError, match=next(iter(settings)).replace("timezone", "zone")):
        QKNN(**settings).fit(baseline)


@pytest.mark.parametrize("make", [QKNN, Monitor])
def test_it_fails_like_the_monitor(make, baseline):
    model = clone(make(timezone="Europe/Madrid"))
    with pytest.raises(NotFittedError):
        (model.score_samples if make is QKNN else model.scan)(baseline)
    with pytest.raises(TypeError, match="must be a DataFrame"):
        model.fit(baseline.to_numpy())
    with pytest.raises(ValueError, match="no column 'time'"):
        model.fit(baseline.drop(columns="time"))
    with pytest.raises(ValueError, match="must hold timestamps"):
        model.fit(baseline.assign(time="01/02/2020"))


def test_too_little_data_is_explained(baseline):
    with pytest.raises(NotFittedError, match="fit"):
        QKNN().score_samples(baseline)
    with pytest.raises(ValueError, match="at least 6 different calls; got 1"):
        QKNN().fit(baseline.iloc[[0] * 50])
    with pytest.raises(ValueError, match="no calls"):
        QKNN().fit(baseline[:0])
    with pytest.raises(ValueError, match="outside the dictionary"):
        QKNN().fit(baseline[:500]).calibrate(baseline[:500], 100)
    with pytest.raises(ValueError, match="Unknown detector"):
        make_detector("forest")
