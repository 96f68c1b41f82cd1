"""Training and prediction against other libraries' quantum SVMs, and how Nyström's method scales."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from qiskit_machine_learning.algorithms import QSVC
from qiskit_machine_learning.kernels import FidelityStatevectorKernel
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.kernel_approximation import Nystroem
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

from qlab._base.progress import progress
from qlab._base.workers import blocks
from qlab.bench import peers
from qlab.bench.timing import Extrapolated, Yardstick, allocated_bytes, time_peers
from qlab.datasets import generate_table
from qlab.quantum.maps import feature_map
from qlab.svm.classifier import make_classifier
from qlab.svm.encoding import TableEncoder, Width
from qlab.svm.folds import INNER_FOLDS, stratified_folds
from qlab.svm.nystroem import choose_landmarks
from qlab.svm.qsvm import QSVM
from qlab.svm.tuning import PENALTIES
from qlab.tables.labelled import read_table

BANDWIDTH = 0.2
BANDWIDTHS = (0.05, 0.1, 0.2, 0.4, 1.0)
C_GRID = PENALTIES["hinge"]
LANDMARKS = 300
QSVC_ROWS = 200  # it loops over entries in Python, so it runs on small cases only
PEER_LANDMARK_ROWS = 20_000
PEER_SCORED_ROWS = 10_000

# (qubits, rows)
FULL = {
    "quick": [(4, 100)],
    "usual": [(3, 200), (7, 200), (3, 2000), (7, 2000), (12, 500)],
    "large": [(7, 10_000)],
}
TUNED = {"quick": [], "usual": [(7, 1000)], "large": [(7, 2000)]}
NYSTROEM = {"quick": [], "usual": [(7, 20_000)], "large": [(7, 200_000)]}
WHOLE_TABLE = {"quick": [], "usual": [], "large": [(7, 200_000)]}
# Real tables, which are timed where the folder QLAB_DATA has them: each one's file and label.
REAL = {
    "ClaMP": ("ClaMP_Raw-5184.csv", "class"),
    "phishing pages": ("Phishing_Legitimate_full.csv.gz", "phishing"),
    "UNSW-NB15": ("UNSW_NB15_training-set.zip", "label"),
}
# (table, rows)
DETECTOR = {
    "quick": [],
    "usual": [("generated", 1000), ("generated", 10_000), ("ClaMP", 2000), ("phishing pages", 5000)],
    "large": [("generated", 30_000), ("generated", 100_000), ("UNSW-NB15", 10_000), ("UNSW-NB15", 30_000)],
}
SCORED = {
    "quick": [(4, 1000)],
    "usual": [(7, 100_000), ("all", 100_000)],
    "large": [(7, 1_000_000), ("all", 1_000_000)],
}

Rows = list[dict[str, Any]]
States = Callable[[np.ndarray], np.ndarray]


def benchmark(scale: str) -> Rows:
    kinds: dict[Callable[..., Rows], Any] = {
        _full: FULL,
        _tuned: TUNED,
        _nystroem: NYSTROEM,
        _table: WHOLE_TABLE,
        _detector: DETECTOR,
        _scored: SCORED,
    }
    jobs = [partial(measure, *case) for measure, cases in kinds.items() for case in cases[scale]]
    return [row for job in progress(jobs, "SVM benchmarks") for row in job()]


class _PennyLaneSVC:
    """`SVC` on broadcast states. It keeps those of its support vectors, so no row is simulated twice."""

    def __init__(self, states: States, X: np.ndarray, y: np.ndarray) -> None:
        training = states(BANDWIDTH * X)
        self.svm = SVC(kernel="precomputed").fit(peers.fidelities(training, training), y)
        self.states, self.support = states, training[self.svm.support_]

    def predict(self, X: np.ndarray) -> np.ndarray:
        gram = peers.fidelities(self.states(BANDWIDTH * X), self.support)
        return (gram @ self.svm.dual_coef_[0] + self.svm.intercept_ > 0).astype(int)


def _angles(qubits: int, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Training angles, their labels, and as many fresh rows."""
    table = generate_table(2 * rows)
    encoder = TableEncoder(qubits).fit(table.X[: min(rows, 500)], table.y[: min(rows, 500)])
    angles = encoder.transform(table.X)
    return angles[:rows], np.asarray(table.y[:rows]), angles[rows:]


def _alike(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """libsvm stops at a tolerance, so a row on the boundary may fall either way."""
    return bool(np.mean(ours == theirs) >= 0.99)


def _full(qubits: int, rows: int) -> Rows:
    X, y, fresh = _angles(qubits, rows)
    circuit, case = feature_map("zz", qubits), f"zz, {qubits} qubits, {rows:,} rows"
    states, lane = peers.pennylane_states(circuit), "PennyLane + SVC"
    fits: dict[str, Callable[[], Any] | None] = {lane: states and partial(_PennyLaneSVC, states, X, y)}
    if rows <= QSVC_ROWS:
        fits["QSVC"] = lambda: QSVC(
            quantum_kernel=FidelityStatevectorKernel(
                feature_map=circuit, enforce_psd=False, auto_clear_cache=False
            )
        ).fit(BANDWIDTH * X, y)
    models = {name: fit() if fit else None for name, fit in fits.items()}

    def predict(model: Any, angles: np.ndarray) -> np.ndarray:
        return model.predict(BANDWIDTH * angles if isinstance(model, QSVC) else angles)

    def agree(one: Any, other: Any) -> bool:
        return _alike(predict(one, fresh[:20]), predict(other, fresh[:20]))

    ours = partial(QSVM(circuit, bandwidth=BANDWIDTH, C=1).fit, X, y)
    results = time_peers("QSVM fit", case, ours, fits, agree)
    for task, test in ("QSVM predict", fresh), ("QSVM predict one row", fresh[:1]):
        rivals = {name: model and partial(predict, model, test) for name, model in models.items()}
        results += time_peers(task, case, partial(ours().predict, test), rivals, _alike)
    return results


def _tuned(qubits: int, rows: int) -> Rows:
    X, y, _ = _angles(qubits, rows)
    circuit = feature_map("zz", qubits)
    states = peers.pennylane_states(circuit)

    def search(simulate: States) -> np.ndarray:
        grid = GridSearchCV(SVC(kernel="precomputed"), {"C": C_GRID}, cv=stratified_folds(y, INNER_FOLDS, 0))
        grams = [peers.fidelities(*[simulate(bandwidth * X)] * 2) for bandwidth in BANDWIDTHS]
        results = np.array(
            [grid.set_params(refit=False).fit(K, y).cv_results_["mean_test_score"] for K in grams]
        )
        row, column = np.unravel_index(results.argmax(), results.shape)
        SVC(kernel="precomputed", C=C_GRID[column]).fit(grams[row], y)
        return results

    return time_peers(
        "QSVM tune and fit",
        f"zz, {qubits} qubits, {rows:,} rows, {len(BANDWIDTHS) * len(C_GRID)} trials",
        lambda: QSVM(circuit, bandwidth=BANDWIDTHS).fit(X, y).trials_.to_numpy(),
        {"PennyLane + GridSearchCV": states and partial(search, states)},
        partial(np.allclose, atol=0.005),
        repeats=2,
    )


def _nystroem(qubits: int, rows: int) -> Rows:
    X, y, fresh = _angles(qubits, rows)
    circuit, part = feature_map("zz", qubits), min(rows, PEER_LANDMARK_ROWS)
    states = peers.pennylane_states(circuit)
    landmarks = X[choose_landmarks(X, LANDMARKS)]  # the peer gets them free, as its time is multiplied

    def ours(count: int = rows) -> np.ndarray:
        model = QSVM(circuit, bandwidth=BANDWIDTH, C=1, landmarks=LANDMARKS)
        return model.fit(X[:count], y[:count]).predict(fresh[:1000])

    def theirs(simulate: States) -> np.ndarray:
        anchors = simulate(BANDWIDTH * landmarks)
        among = peers.fidelities(anchors, anchors)
        whiten = Nystroem("precomputed", n_components=LANDMARKS).fit(among).normalization_

        def features(angles: np.ndarray) -> np.ndarray:
            states = (simulate(BANDWIDTH * angles[rows]) for rows in blocks(len(angles), 2**20 // LANDMARKS))
            return np.vstack([peers.fidelities(block, anchors) @ whiten.T for block in states])

        return LinearSVC().fit(features(X[:part]), y[:part]).predict(features(fresh[:1000]))

    rivals: dict[str, Any] = {
        "PennyLane + Nystroem + LinearSVC": states and Extrapolated(partial(theirs, states), rows / part),
        "qlab on a tenth of the rows": Yardstick(partial(ours, rows // 10)),
    }
    case = f"zz, {qubits} qubits, {rows:,} rows, {LANDMARKS} landmarks"
    results = time_peers("Nyström fit", case, ours, rivals, _similar_models, repeats=1)
    memory = {"qlab_megabytes": allocated_bytes(ours) / 1e6}
    return [row | memory for row in results]


def _similar_models(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Models of another kind, or trained on other rows, can agree only roughly. Chance is 0.5."""
    return bool(np.mean(ours == theirs) >= 0.75)


def _table(qubits: Width, rows: int) -> Rows:
    table = generate_table(rows + 1000)

    def ours(count: int = rows) -> np.ndarray:
        return make_classifier(qubits).fit(table.X[:count], table.y[:count]).predict(table.X[rows:])

    tenth = {"qlab on a tenth of the rows": Yardstick(partial(ours, rows // 10))}
    results = time_peers(
        "make_classifier fit", f"{qubits} qubits, {rows:,} rows", ours, tenth, _similar_models, 1
    )
    return [results[0] | {"qlab_megabytes": allocated_bytes(ours) / 1e6}]


def _detector(name: str, rows: int) -> Rows:
    """What `qlab train` does, against default boosted trees with a threshold from five folds."""
    if name == "generated":
        table = generate_table(rows + 1000)
    else:
        (file, label), folder = REAL[name], os.environ.get("QLAB_DATA")
        if not folder or not (path := next(Path(folder).expanduser().rglob(file), None)):
            return []
        table = read_table(path, label).deduplicate()
    # The trees take text only as categories, and no empty column.
    cells = table.X.astype(dict.fromkeys(table.text_columns, "category")).dropna(axis=1, how="all")
    cells, rate = cells.sample(rows + 1000, random_state=0), 0.01
    X, fresh = cells[:rows], cells[rows:]
    y = np.asarray(table.y[X.index] == table.positive)

    def ours() -> np.ndarray:
        return make_classifier("all", false_positive_rate=rate).fit(X, y).predict(fresh)

    def trees() -> np.ndarray:
        model = HistGradientBoostingClassifier(random_state=0)
        held_out = cross_val_predict(model, X, y, cv=5, method="decision_function")
        return model.fit(X, y).decision_function(fresh) > np.quantile(held_out[~y], 1 - rate)

    rivals = {"HistGradientBoostingClassifier": trees}
    case = f"{name}, {rows:,} rows of {X.shape[1]} columns"
    results = time_peers("Detector with its threshold", case, ours, rivals, _similar_models, repeats=1)
    return [results[0] | {"qlab_megabytes": allocated_bytes(ours) / 1e6}]


def _scored(qubits: Width, rows: int) -> Rows:
    """All of `detect` from raw columns, against the decision function alone of an RBF `SVC`."""
    training, part = min(2000, rows // 5), min(rows, PEER_SCORED_ROWS)
    table = generate_table(training + rows)
    X, y, fresh = table.X[:training], np.asarray(table.y[:training]), table.X[training:]
    model = make_classifier(qubits, bandwidth=2, C=10).fit(X, y)
    scaler, support = StandardScaler().fit(X), model.svm_.support_
    peer, scaled = SVC().fit(scaler.transform(X), y), scaler.transform(fresh[:part])
    # Its time is proportional to rows × support vectors.
    factor = rows / part * len(support) / len(peer.support_)

    def ours() -> np.ndarray:
        return model.detect(fresh)["flagged"].to_numpy()[:part]

    rivals = {
        "SVC with as many support vectors": Extrapolated(lambda: peer.decision_function(scaled) > 0, factor)
    }
    case = f"{qubits} qubits, {rows:,} rows of {X.shape[1]} columns, {len(support):,} support vectors"
    results = time_peers("Scoring a table", case, ours, rivals, _similar_models, repeats=1)
    return [results[0] | {"qlab_megabytes": allocated_bytes(ours) / 1e6}]
