"""The malware paper's whole grid, against the same grid on `FidelityStatevectorKernel`, and `compare`."""

import itertools
import os
import tempfile
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from qlab.bench.kernels import same_kernel
from qlab.bench.peers import statevector_kernel
from qlab.bench.timing import Extrapolated, Yardstick, peak_megabytes, time_peers
from qlab.datasets import generate_table
from qlab.pe import load_corpus
from qlab.quantum.kernel import FidelityKernel
from qlab.quantum.maps import MAP_NAMES, feature_map
from qlab.svm.comparison import compare
from qlab.svm.paper import KERNELS, PAPER_QUBITS, PAPER_SIZES, paper_encoder
from qlab.svm.sweep import sweep

SHOTS = 1000
SHARED: dict[str, list[Any]] = {"shots": [100, 1000, None], "C": [0.1, 1, 10]}
SHARED_CELLS = {"quick": [(60, 4)], "usual": [(2000, 10)], "large": []}  # training rows and qubits
# Sizes, qubits, and the rows of the peer's smaller cells. The paper's whole grid is the large scale.
GRIDS = {
    "quick": ([(200, 40)], [3], 30),
    "usual": (PAPER_SIZES[:3], PAPER_QUBITS, 60),
    "large": (PAPER_SIZES, PAPER_QUBITS, 120),
}
# Rows, columns, classes and trials.
COMPARED = {"quick": [], "usual": [(400, 3, 2, 270)], "large": [(500, 20, 9, 216)]}


def benchmark(scale: str) -> list[dict[str, Any]]:
    """Our side is everything from images to scores. The peer's is only its loop over kernel entries:
    its states are cached beforehand, and it is charged nothing for PCA or SVMs. So the ratio is a floor.
    """
    sizes, qubits, part = GRIDS[scale]
    table = load_corpus("generated", max(map(sum, sizes))).table("images")
    peaks = []

    def ours() -> None:
        peaks.append(
            peak_megabytes(partial(_afresh, table.X, table.y, sizes=sizes, qubits=qubits, shots=SHOTS))
        )

    angles = paper_encoder(max(qubits), "none").fit_transform(table.X[: 2 * part])
    cells = [
        (
            feature_map(name, width, entanglement="linear" if name == "zz" else "full"),
            *np.split(angles[:, :width], 2),
        )
        for name in MAP_NAMES
        for width in qubits
    ]
    kernels = [statevector_kernel(circuit, SHOTS, auto_clear_cache=False) for circuit, _, _ in cells]

    def theirs() -> list[np.ndarray]:
        return [kernel(test, train) for kernel, (_, test, train) in zip(kernels, cells, strict=True)]

    def agree(_: None, matrices: list[np.ndarray]) -> bool:
        expected = [
            FidelityKernel(circuit, shots=SHOTS, seed=0)(test, train) for circuit, test, train in cells
        ]
        return all(map(partial(same_kernel, shots=SHOTS), expected, matrices))

    entries = sum(train * (train - 1 + test) for train, test in sizes)
    case = f"{len(sizes) * len(qubits) * len(KERNELS)} cells, {SHOTS:,} shots"
    peer = {"FidelityStatevectorKernel": Extrapolated(theirs, entries / part**2)}
    grid = [
        row | {"qlab_megabytes": max(peaks)}
        for row in time_peers("simulator grid", case, ours, peer, agree, 1)
    ]
    compared = [row for case in COMPARED[scale] for row in _compare(*case)]
    return grid + [row for cell in SHARED_CELLS[scale] for row in _shared_work(*cell)] + compared


def _compare(rows: int, columns: int, classes: int, trials: int) -> list[dict[str, Any]]:
    """The peer is scikit-learn's nested search for one RBF kernel, scaled to as many trials as ours.

    It is charged nothing for circuits, encoders or trees, so the ratio is a floor.
    """
    shape = {"n_informative": min(columns, 8), "n_redundant": 0, "n_clusters_per_class": 1}
    X, y = make_classification(rows, columns, n_classes=classes, flip_y=0.2, random_state=0, **shape)
    grid = {"svc__gamma": np.geomspace(0.05, 12, 6) / columns, "svc__C": [1, 10, 100]}
    search = GridSearchCV(make_pipeline(StandardScaler(), SVC()), grid, cv=3)

    def ours() -> float:
        table = compare(X, y).table
        if table.loc[["quantum", "classical"], "trials"].sum() != trials:
            raise AssertionError(f"The peer is charged for {trials} trials, and compare made another number.")
        return float(table.loc["classical", "accuracy"])

    def agree(accuracy: float, by_fold: np.ndarray) -> bool:
        return bool(accuracy > by_fold.mean() - 0.05)

    peer = {"GridSearchCV": Extrapolated(partial(cross_val_score, search, X, y), trials / 18)}
    return time_peers("compare", f"{rows} rows, {columns} columns, {classes} classes", ours, peer, agree, 1)


def _shared_work(rows: int, qubits: int) -> list[dict[str, Any]]:
    """Lists of shot counts and of C in one call, against a call for each pair."""
    table = generate_table(2 * rows)
    run = partial(_afresh, table.X, table.y, sizes=[[rows, rows // 5]], qubits=qubits, kernels="zz")

    def one_by_one() -> pd.DataFrame:
        return pd.concat(run(shots=shots, C=C) for shots, C in itertools.product(*SHARED.values()))

    def agree(together: pd.DataFrame, apart: pd.DataFrame) -> bool:
        return np.array_equal(together["accuracy"], apart["accuracy"])

    case = f"3 shot counts × 3 C, {qubits} qubits, {rows:,} rows"
    peer = {"qlab, cell by cell": Yardstick(one_by_one)}
    return time_peers("shared work", case, partial(run, **SHARED), peer, agree, 1)


def _afresh(*data: Any, **settings: Any) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as no_saved_cells, patch.dict(os.environ, QLAB_CACHE=no_saved_cells):
        return sweep(*data, **settings).scores
