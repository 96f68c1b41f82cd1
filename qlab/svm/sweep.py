"""The grid of "Quantum Computing Methods for Malware Detection": sizes × qubits × kernels × seeds."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.svm import SVC

from qlab._base.checks import require_memory
from qlab._base.grid import run_grid
from qlab._base.metrics import classification_scores, half_width
from qlab._base.progress import progress
from qlab.quantum.gram import row_blocks
from qlab.quantum.kernel import FidelityKernel
from qlab.quantum.maps import MAP_NAMES, feature_map
from qlab.quantum.shots import check_shots
from qlab.quantum.states import state_bytes
from qlab.svm.paper import balanced_split, class_shortfall, paper_encoder, resolve_scaling

CLASSICAL_KERNELS = {"linear": "linear", "polynomial": "poly", "rbf": "rbf", "sigmoid": "sigmoid"}
KERNELS = (*MAP_NAMES, *CLASSICAL_KERNELS)
PAPER_SIZES = ((500, 100), (1000, 200), (2000, 400), (4000, 800), (8000, 1600))
PAPER_QUBITS = (3, 4, 6, 7)
CELL = ["train", "test", "qubits"]
SHARED_COMPONENTS = 16  # one PCA serves all qubit counts up to this, whichever of them a grid has
SVC_CACHE_BYTES = 200 * 2**20


@dataclass(frozen=True)
class Sweep:
    scores: pd.DataFrame  # one row for each size, qubit count, kernel and seed
    not_run: pd.DataFrame  # the settings that the data cannot fill, with the reason
    resumed: int  # cells that an earlier run had saved

    def summary(self, metric: str = "accuracy") -> pd.DataFrame:
        """The mean over seeds, and half the width of its 95% interval."""
        by_cell = self.scores.groupby([*CELL, "kernel"], sort=False)[metric]
        return by_cell.agg(mean="mean", half_width=half_width).reset_index()

    def table(self, metric: str = "accuracy") -> pd.DataFrame:
        """In the layout of the paper's Tables 1 and 2, as text."""
        summary = self.summary(metric)
        spread = summary["half_width"].map(" ± {:.3f}".format, na_action="ignore").fillna("").astype(str)
        cells = summary.assign(text=summary["mean"].map("{:.3f}".format) + spread)
        wide = cells.pivot(index=CELL, columns="kernel", values="text")
        return wide[summary["kernel"].unique()].rename_axis(columns=None)

    def against(self, rival: str = "rbf", metric: str = "accuracy") -> pd.DataFrame:
        """Each kernel's score minus the rival's on the same split, averaged over the grid within a seed."""
        wide = self.scores.pivot(index=[*CELL, "seed"], columns="kernel", values=metric)
        gaps = wide[self.scores["kernel"].unique()].drop(columns=rival).sub(wide[rival], axis=0)
        by_seed = gaps.groupby("seed").mean()
        return pd.DataFrame({"difference": by_seed.mean(), "half_width": by_seed.apply(half_width)})


def sweep(
    X: ArrayLike,
    y: ArrayLike,
    *,
    sizes: Sequence[Sequence[int]] = PAPER_SIZES,
    qubits: Sequence[int] = PAPER_QUBITS,
    kernels: Sequence[str] = KERNELS,
    seeds: Sequence[int] = (0,),
    reps: int = 2,
    shots: int | None = 1000,
    bandwidth: float = 1.0,
    C: float = 1.0,
    zz_entanglement: str = "linear",
    column_scaling: str = "auto",
    component_scaling: str = "unit",
    workers: int | None = None,
    scheduler: str | None = None,
) -> Sweep:
    """Score untuned SVMs on balanced splits. F1 is that of the last class in sorted order.

    Cells are saved as they finish, so the same call resumes. `scheduler` is a Dask scheduler's address.
    """
    values, labels = np.asarray(X), np.unique(np.asarray(y), return_inverse=True)[1]
    if values.ndim != 2 or len(values) != len(labels):
        raise ValueError(f"X must have one row for each of the {len(labels):,} labels; got {values.shape}.")
    check_shots(shots)
    kernels = list(dict.fromkeys(map(str.lower, kernels)))
    qubits, seeds = list(dict.fromkeys(qubits)), list(dict.fromkeys(seeds))
    _check_grid(sizes, qubits, kernels, seeds)
    sizes, qubits, not_run = _fillable(values, y, list(dict.fromkeys(map(tuple, sizes))), qubits)
    largest = max(train for train, _ in sizes)
    cell_bytes = SVC_CACHE_BYTES
    if set(kernels) & set(MAP_NAMES):
        cell_bytes += 8 * largest**2 + state_bytes(2 * largest, max(qubits))
        require_memory(cell_bytes, f"The cell with {largest:,} training rows on {max(qubits)} qubits")

    cells: list[dict[str, Any]] = []
    for seed, split in _encoded_splits(
        values, labels, sizes, seeds, qubits, column_scaling, component_scaling
    ):
        for width, kernel in itertools.product(qubits, kernels):
            cell: dict[str, Any] = split | {name: split[name][:, :width] for name in ("train", "test")}
            cell |= {"kernel": kernel, "C": C, "seed": seed}
            if kernel in MAP_NAMES:
                entanglement = zz_entanglement if kernel == "zz" else "full"
                cell |= {"reps": reps, "entanglement": entanglement, "bandwidth": bandwidth, "shots": shots}
            cells.append(cell)
    scores, resumed = run_grid(
        score_cell, cells, workers=workers, scheduler=scheduler, bytes_per_task=cell_bytes, prefer="threads"
    )
    return Sweep(pd.DataFrame(scores).sort_values(CELL, kind="stable", ignore_index=True), not_run, resumed)


def score_cell(
    train: np.ndarray,
    train_labels: np.ndarray,
    test: np.ndarray,
    test_labels: np.ndarray,
    kernel: str,
    C: float,
    seed: int,
    reps: int = 2,
    entanglement: str = "full",
    bandwidth: float = 1.0,
    shots: int | None = None,
) -> dict[str, Any]:
    """Train one SVM on encoded rows, one column a qubit, and score it."""
    if kernel in CLASSICAL_KERNELS:
        backend = "classical"
        predicted = SVC(C=C, kernel=CLASSICAL_KERNELS[kernel]).fit(train, train_labels).predict(test)
    else:
        backend = f"simulator, {shots} shots" if shots else "simulator, exact"
        circuit = feature_map(kernel, train.shape[1], reps, entanglement)
        fidelity = FidelityKernel(circuit, bandwidth=bandwidth, shots=shots, seed=seed)
        states = fidelity.states(train)
        model = SVC(C=C, kernel="precomputed").fit(fidelity.from_states(states), train_labels)
        predicted = np.concatenate(
            [
                model.predict(fidelity.from_states(fidelity.states(test[block]), states))
                for block in row_blocks(len(test), len(train))
            ]
        )
    settings = {
        "train": len(train),
        "test": len(test),
        "qubits": train.shape[1],
        "kernel": kernel,
        "seed": seed,
    }
    scores = classification_scores(test_labels, predicted, positive=train_labels.max())
    return settings | scores | {"backend": backend}


def _check_grid(
    sizes: Sequence[Sequence[int]], qubits: list[int], kernels: list[str], seeds: list[int]
) -> None:
    if not sizes or any(np.shape(size) != (2,) or min(size) < 2 for size in sizes):
        raise ValueError(f"sizes must be [train, test] pairs of at least 2 rows each; got {sizes}.")
    if not qubits or min(qubits) < 1:
        raise ValueError(f"qubits must list one or more positive numbers; got {qubits}.")
    if not seeds or min(seeds) < 0:
        raise ValueError(f"seeds must list one or more numbers from 0 up; got {seeds}.")
    if not kernels or not set(kernels) <= set(KERNELS):
        raise ValueError(f"kernels must be among {', '.join(KERNELS)}; got {kernels}.")


def _fillable(
    values: np.ndarray, y: ArrayLike, sizes: list[Any], qubits: list[int]
) -> tuple[list[Any], list[int], pd.DataFrame]:
    """The sizes and qubit counts that the data can fill, and a table of the others.

    Where it fills none of either, the largest that it does fill takes their place.
    """
    shortfalls = {size: class_shortfall(y, sum(size)) for size in sizes}
    reasons = {f"{train:,}/{test:,}": reason for (train, test), reason in shortfalls.items() if reason}
    sizes = [size for size in sizes if not shortfalls[size]] or _largest_size(y)
    most = min([values.shape[1], *(train for train, _ in sizes)])
    reasons |= {
        f"{count} qubits": f"needs {count} principal components, and the data has {most}"
        for count in qubits
        if count > most
    }
    qubits = [count for count in qubits if count <= most] or [most]
    if not sizes or not most:
        listed = "; ".join(f"{setting} {reason}" for setting, reason in reasons.items())
        raise ValueError(f"The data fills no cell of the grid: {listed}.")
    return sizes, qubits, pd.DataFrame(reasons.items(), columns=["setting", "reason"])


def _largest_size(y: ArrayLike) -> list[tuple[int, int]]:
    """The largest balanced split in the paper's five to one, if there is any."""
    counts = np.unique(np.asarray(y), return_counts=True)[1]
    if len(counts) < 2 or (each := int(counts.min())) < 2:
        return []
    test = max(each // 6, 1)
    return [(len(counts) * (each - test), len(counts) * test)]


def _encoded_splits(
    values: np.ndarray,
    labels: np.ndarray,
    sizes: list[Any],
    seeds: list[int],
    qubits: list[int],
    column_scaling: str,
    component_scaling: str,
) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    # Large cells go first, so that no core is left waiting for one at the end.
    for size, seed in progress(list(itertools.product(sorted(sizes, reverse=True), seeds)), "PCA"):
        train, test = balanced_split(labels, size[0], size[1], seed)
        components = min(max(SHARED_COMPONENTS, *qubits), len(train), values.shape[1])
        rows = values[train]
        encoder = paper_encoder(components, resolve_scaling(rows, column_scaling), component_scaling)
        angles = encoder.fit_transform(rows), encoder.transform(values[test])
        # Rounding keeps a cell's name the same under another number of BLAS threads, in most cases.
        train_angles, test_angles = (part.round(9) for part in angles)
        yield (
            seed,
            {
                "train": train_angles,
                "train_labels": labels[train],
                "test": test_angles,
                "test_labels": labels[test],
            },
        )
