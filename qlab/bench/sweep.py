"""The malware paper's whole grid, against the same grid on `FidelityStatevectorKernel`, and shared work."""

import itertools
import os
import tempfile
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd

from qlab.bench.kernels import same_kernel
from qlab.bench.peers import statevector_kernel
from qlab.bench.timing import Extrapolated, Yardstick, peak_megabytes, time_peers
from qlab.datasets import generate_table
from qlab.pe import load_corpus
from qlab.quantum.kernel import FidelityKernel
from qlab.quantum.maps import MAP_NAMES, feature_map
from qlab.svm.paper import KERNELS, PAPER_QUBITS, PAPER_SIZES, paper_encoder
from qlab.svm.sweep import sweep

SHOTS = 1000
SHARED: dict[str, list[Any]] = {"shots": [100, 1000, None], "C": [0.1, 1, 10]}
SHARED_CELL = {"quick": (60, 4), "usual": (2000, 10)}  # training rows and qubits
# Sizes, qubits, and the rows of the peer's smaller cells. The paper's grid has no tenfold version.
GRIDS = {"quick": ([(200, 40)], [3], 30), "usual": (PAPER_SIZES, PAPER_QUBITS, 120)}


def benchmark(scale: str) -> list[dict[str, Any]]:
    """Our side is everything from images to scores. The peer's is only its loop over kernel entries:
    its states are cached beforehand, and it is charged nothing for PCA or SVMs. So the ratio is a floor.
    """
    if scale not in GRIDS:
        return []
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
    return grid + _shared_work(*SHARED_CELL[scale])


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
