"""Untuned SVMs over a grid of sizes, qubits, kernels and settings: the malware paper's, or any other."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.svm import SVC

from qlab import hardware
from qlab._base.checks import require_count, require_memory
from qlab._base.grid import run_grid
from qlab._base.metrics import classification_scores
from qlab._base.workers import check_stop, run_tasks
from qlab.quantum import Kernel
from qlab.quantum.gram import gaussian_matrix
from qlab.svm.circuits import QUANTUM, Choice, as_list, fingerprint, read_choices
from qlab.svm.columns import as_frame
from qlab.svm.folds import Fold, copy_groups
from qlab.svm.paper import KERNELS, PAPER_QUBITS, PAPER_SIZES, balanced_split, paper_encoder
from qlab.svm.problem import count_columns, read_classes
from qlab.svm.results import CELL, SCORES, SETTINGS, Sweep, setting_phrase
from qlab.tables.labels import giveaway_note

CLASSICAL = {"linear": "linear", "polynomial": "poly", "rbf": "rbf", "sigmoid": "sigmoid"}  # SVC's names
COLUMNS = [*CELL, "kernel", "seed", *SETTINGS, "features", *SCORES, "backend"]
SHARED_COMPONENTS = 16  # one PCA serves all widths up to this, whichever of them a grid has
PRECOMPUTED_ROWS = 10_000  # beyond them libsvm computes a classical kernel, slowly but in little memory
SLOW_FIT = 1e8  # C × rows²; beyond it one fit can outlast a stop, and only a process can be ended in mid-fit

Grid = dict[str, list[Any]]


class Variant(NamedTuple):
    """A kernel with the settings that need a simulation of their own."""

    about: dict[str, Any]  # its columns in the results
    kernel: Kernel | str
    identity: str  # tells its saved cells from those of another kernel of that name
    noise: Any = None


def sweep(
    X: Any,
    y: ArrayLike,
    *,
    sizes: Sequence[Sequence[int]] = PAPER_SIZES,
    qubits: int | Sequence[int] = PAPER_QUBITS,
    kernels: Any = KERNELS,
    seeds: int | Sequence[int] = 0,
    reps: int | Sequence[int] | None = None,
    entanglement: str | Sequence[str] | None = None,
    bandwidth: float | Sequence[float] = 1.0,
    shots: int | Sequence[int | None] | None = 1000,
    noise: Any = None,
    mitigate: bool | Sequence[bool] = True,
    C: float | Sequence[float] = 1.0,
    zz_entanglement: str | Sequence[str] = "linear",
    column_scaling: str | Sequence[str] = "auto",
    component_scaling: str | Sequence[str] = "unit",
    positive: object = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Sweep:
    """Score untuned SVMs on balanced splits. Each setting may be a list, and is a column of `.scores`.

    kernels: built-in names (the paper's eight, "projected" and "packed"), circuits, kernels, functions
        (qubits, reps) that give either, QPY or OpenQASM 3 files, or "module:function". A mapping names them.
    reps: None is 2, and 1 for "packed".
    entanglement: None is the paper's, `zz_entanglement` for the ZZ circuit and "full" for the others.
        A function keeps its own default.
    noise: None, a fake backend or its name, an Aer noise model, or the error rate of a two-qubit gate.
    positive: the class whose F1 is given, where the classes' names do not tell.

    Cells are saved as they finish, so the same call resumes. `scheduler` is a Dask scheduler's address.
    """
    grid = _checked_grid(locals())
    choices = read_choices(kernels, (*QUANTUM, *CLASSICAL), "kernels")
    frame = as_frame(X)
    codes, _, notes = read_classes(y, len(frame), positive)
    if (codes < 0).any():
        frame, codes = frame[codes >= 0], codes[codes >= 0]
    if giveaway := giveaway_note(frame, codes):
        warnings.warn(giveaway, stacklevel=2)  # a table of scores has no place for it
    if (groups := copy_groups(frame)) is not None:
        notes.append(f"{len(groups) - len(np.unique(groups)):,} rows are copies; copies stay on one side.")

    not_run: dict[str, str] = {}
    splits = _splits(codes, groups, grid, not_run)
    (train, test, _), fewest_rows = max(splits), splits[min(splits)][0]
    components = min(len(fewest_rows), count_columns(frame.iloc[fewest_rows]))
    variants = [each for choice in choices for each in _variants(choice, grid, components, not_run)]
    _require_some(variants, not_run)
    cell_bytes, pca_bytes = _cell_bytes(variants, grid, train, test), 24 * train * frame.shape[1]

    encodings = list(itertools.product(splits, grid["column_scaling"], grid["component_scaling"]))
    prepare = partial(_cells, frame, codes, splits, variants, grid)
    encoded = run_tasks(
        prepare, encodings, "PCA", workers=workers, bytes_per_task=pca_bytes, prefer="threads"
    )
    cells = [cell for _, of_one_split in sorted(encoded) for cell in of_one_split]
    prefer = "processes" if max(grid["C"]) * train**2 > SLOW_FIT else "threads"
    results, saved = run_grid(
        score_cells, cells, workers=workers, scheduler=scheduler, bytes_per_task=cell_bytes, prefer=prefer
    )
    rows = [row for result in results for row in result if "reason" not in row]
    not_run |= {_describe(row): row["reason"] for result in results for row in result if "reason" in row}
    _require_some(rows, not_run)
    scores = pd.DataFrame(rows).reindex(columns=COLUMNS).astype({"shots": float})
    return Sweep(
        scores=scores.sort_values(CELL, kind="stable", ignore_index=True),
        not_run=pd.DataFrame(not_run.items(), columns=["setting", "reason"]),
        resumed=sum("reason" not in row for position in saved for row in results[position]),
        notes=notes,
        giveaway=giveaway,
    )


def score_cells(
    about: dict[str, Any],
    identity: str,
    C: list[float],
    shots: list[int | None],
    _variant: Variant,
    **split: np.ndarray,
) -> list[dict[str, Any]]:
    """The rows of the results that share one simulation: each shot count, and each C on its matrix."""
    rows, positive = [], 1 if split["train_labels"].max() == 1 else None
    source = "simulator" if _variant.noise is None else "noise model"
    matrices = _matrices(_variant, split["train"], split["test"], shots, about["seed"])
    try:
        for count, model, train, test in matrices:
            backend = f"{source}, {count} shots" if count else f"{source}, exact"
            for penalty in C:
                check_stop()
                with config_context(assume_finite=True):  # checking a matrix takes as long as fitting on it
                    predicted = model.set_params(C=penalty).fit(train, split["train_labels"]).predict(test)
                scores = classification_scores(split["test_labels"], predicted, positive)
                rows.append({"backend": backend, "shots": count, "C": penalty} | about | scores)
            del train, test  # or they would be held while the next are made
    except ValueError as error:
        if _variant.noise is None:
            raise
        rows.append(about | {"reason": str(error)})  # too deep or too wide for that noise
    return rows


def _matrices(
    variant: Variant, train: np.ndarray, test: np.ndarray, shots: list[int | None], seed: int
) -> Iterator[tuple[int | None, SVC, np.ndarray, np.ndarray]]:
    """Each shot count with an SVM, and what it trains and tests on."""
    kernel = variant.kernel
    model = SVC(kernel="precomputed", cache_size=10)  # filling a larger cache costs more than it saves
    if isinstance(kernel, str) and len(train) > PRECOMPUTED_ROWS:
        yield None, SVC(kernel=CLASSICAL[kernel]), train, test
    elif isinstance(kernel, str):
        yield None, model, _classical_matrix(kernel, train, train), _classical_matrix(kernel, test, train)
    elif variant.noise is not None:
        for count in shots:
            options = {"shots": count, "seed": seed, "mitigate": variant.about["mitigate"]}
            noisy_train, noisy_test = hardware.noisy_matrices(kernel, train, test, variant.noise, **options)
            yield count, model, noisy_train, noisy_test
    else:
        trained, tested = kernel.states(train), kernel.states(test)
        exact_train = exact_test = None  # for one shot count, no exact matrix is held beside the sampled one
        if len(shots) > 1:
            exact_train, exact_test = kernel.from_states(trained), kernel.from_states(tested, trained)
        for count in shots:
            draw = kernel.replace(shots=count, seed=seed).from_states
            yield count, model, draw(trained, exact=exact_train), draw(tested, trained, exact=exact_test)


def _classical_matrix(name: str, rows: np.ndarray, train: np.ndarray) -> np.ndarray:
    """`SVC`'s default kernels. libsvm works entry by entry, and takes up to three times as long."""
    gamma = 1.0 if name == "linear" or not train.var() else 1 / (train.shape[1] * train.var())
    if name == "rbf":
        return gaussian_matrix(rows, None if rows is train else train, gamma)
    matrix = (gamma * rows) @ train.T
    if name == "sigmoid":
        np.tanh(matrix, out=matrix)
    elif name == "polynomial":
        for row in matrix:
            row *= row * row
    return matrix


def _checked_grid(given: dict[str, Any]) -> Grid:
    """Each setting as a list without repeats."""
    grid: Grid = {}
    for name in "sizes", "qubits", "seeds", "zz_entanglement", *SETTINGS:
        values = [value.item() if isinstance(value, np.generic) else value for value in as_list(given[name])]
        if not values:
            raise ValueError(f"{name} must list at least one value.")
        key = hardware.noise_name if name == "noise" else repr
        grid[name] = list({None if value is None else key(value): value for value in values}.values())
    if any(np.shape(size) != (2,) for size in grid["sizes"]):
        raise ValueError(f"sizes must be [train, test] pairs, such as [[500, 100]]; got {given['sizes']}.")
    grid["sizes"] = [tuple(require_count("sizes", rows, 2) for rows in size) for size in grid["sizes"]]
    for name, least in ("qubits", 1), ("seeds", 0), ("reps", 1), ("shots", 1):
        for value in grid[name]:
            if value is not None or name in ("qubits", "seeds"):
                require_count(name, value, least)
    for name in "C", "bandwidth":
        if not all(type(value) in (int, float) and 0 < value < np.inf for value in grid[name]):
            raise ValueError(f"{name} must be a positive number, or a list of them; got {given[name]!r}.")
        grid[name] = list(dict.fromkeys(map(float, grid[name])))
    return grid


def _splits(
    codes: np.ndarray, groups: np.ndarray | None, grid: Grid, not_run: dict[str, str]
) -> dict[tuple[int, ...], Fold]:
    """A split for each size and seed, the largest first, so that no core waits for a long cell at the end.

    Where the data fills no size, the largest that it does fill, in the paper's five to one, takes its place.
    """

    def draw(sizes: list[tuple[int, int]]) -> dict[tuple[int, ...], Fold]:
        splits: dict[tuple[int, ...], Fold] = {}
        for train, test in sizes:
            try:
                seeds = grid["seeds"]
                splits |= {(train, test, s): balanced_split(codes, train, test, s, groups) for s in seeds}
            except ValueError as error:
                not_run[f"{train:,}/{test:,}"] = str(error)
        return dict(sorted(splits.items(), key=lambda item: item[0][:2], reverse=True))

    if splits := draw(grid["sizes"]):
        return splits
    counts = np.bincount(codes if groups is None else codes[np.unique(groups, return_index=True)[1]])
    test = max(int(counts.min()) // 6, 1)
    splits = draw([(len(counts) * max(int(counts.min()) - test, 1), len(counts) * test)])
    _require_some(splits, not_run)
    return splits


def _variants(choice: Choice, grid: Grid, components: int, not_run: dict[str, str]) -> Iterator[Variant]:
    """Those that the data's principal `components` can feed. If they feed no qubit count, that many run."""
    too_wide = f"It needs more principal components than the data has, which is {components}."
    if choice.is_estimator:
        raise ValueError(f"kernels must be kernels; the estimator {choice.name} can join qlab.compare.")
    if choice.built_in:
        not_run |= {f"{count} qubits": too_wide for count in grid["qubits"] if count > components}
        grid = grid | {"qubits": [count for count in grid["qubits"] if count <= components] or [components]}
    if choice.is_one_of(CLASSICAL):
        for count in grid["qubits"]:
            about = {"kernel": choice.name, "qubits": count, "features": count, "backend": "classical"}
            yield Variant(about, choice.source, choice.source)
        return
    seen = []  # a function may give the same circuit for several qubit counts
    for shape in _shapes(choice, grid):
        about = {"kernel": choice.name, **shape}
        if "entanglement" in about:
            about["entanglement"] = str(about["entanglement"])  # it may be a list of pairs
        try:
            kernel = choice.kernel(**shape)
            about["qubits"] = kernel.circuit.num_qubits
            kernel.state_bytes(1)
        except MemoryError as error:  # too entangled to simulate
            not_run[_describe(about)] = str(error)
            continue
        about["features"] = min(kernel.num_features, components)  # the packed map's spare rotations stay at 0
        if kernel.num_features > components and not choice.built_in:
            not_run[_describe(about)] = too_wide
        elif about not in seen:
            seen.append(about)
            yield from _measurements(about, kernel, grid)


def _measurements(about: dict[str, Any], kernel: Kernel, grid: Grid) -> Iterator[Variant]:
    """One circuit at each bandwidth and under each noise."""
    identity = fingerprint(kernel)
    for bandwidth, noise in itertools.product(grid["bandwidth"], grid["noise"]):
        scaled = kernel.replace(bandwidth=bandwidth * kernel.bandwidth)
        settings = about | {"bandwidth": bandwidth}
        if noise is None:
            yield Variant(settings, scaled, identity)
        else:
            settings["noise"] = hardware.noise_name(noise)
            for mitigate in grid["mitigate"]:
                yield Variant(settings | {"mitigate": mitigate}, scaled, identity, noise)


def _shapes(choice: Choice, grid: Grid) -> Iterator[dict[str, Any]]:
    """The qubits, depths and layouts of a choice, with the defaults filled in."""
    is_zz = choice.is_one_of(["zz", "projected"])
    defaults = grid["zz_entanglement"] if is_zz else [choice.own_entanglement or "full"]
    values = {
        "qubits": grid["qubits"],
        "reps": [reps or (1 if choice.is_one_of(["packed"]) else 2) for reps in grid["reps"]],
        "entanglement": [each for given in grid["entanglement"] for each in ([given] if given else defaults)],
    }
    for combination in itertools.product(*(values[setting] for setting in choice.settings)):
        yield dict(zip(choice.settings, combination, strict=True))


def _cell_bytes(variants: list[Variant], grid: Grid, train: int, test: int) -> int:
    matrices = 8 * train * (train + test)
    needed = min(matrices, 8 * PRECOMPUTED_ROWS**2)
    for variant in variants:
        if isinstance(variant.kernel, Kernel):
            held = matrices * min(len(grid["shots"]), 2) + variant.kernel.state_bytes(train + test)
            require_memory(held, f"The cell with {train:,} training rows on {variant.about['qubits']} qubits")
            needed = max(needed, held)
    return needed


def _cells(
    frame: pd.DataFrame,
    codes: np.ndarray,
    splits: dict[tuple[int, ...], Fold],
    variants: list[Variant],
    grid: Grid,
    encoding: tuple[tuple[int, ...], str, str],
) -> list[dict[str, Any]]:
    """The arguments of `score_cells` for each variant, on one split with one scaling."""
    split, column_scaling, component_scaling = encoding
    train, test = splits[split]
    shared: dict[str, Any] = {"train": len(train), "test": len(test), "seed": split[-1]}
    shared |= {"column_scaling": column_scaling, "component_scaling": component_scaling}
    encode = cache(partial(_encode, frame.iloc[train], frame.iloc[test], column_scaling, component_scaling))
    cells = []
    for variant in variants:
        about = shared | variant.about
        cell = {"about": about, "identity": variant.identity, "C": grid["C"], "_variant": variant}
        cell["shots"] = [] if isinstance(variant.kernel, str) else grid["shots"]
        width = getattr(variant.kernel, "num_features", about["features"])
        for side, angles in zip(("train", "test"), encode(max(SHARED_COMPONENTS, width)), strict=True):
            fed = angles[:, : about["features"]]
            cell[side] = np.pad(fed, [(0, 0), (0, width - fed.shape[1])])
        cells.append(cell | {"train_labels": codes[train], "test_labels": codes[test]})
    return cells


def _encode(
    train: pd.DataFrame, test: pd.DataFrame, columns: str, components: str, most: int
) -> list[np.ndarray]:
    """At most `most` angles for each row of both sides."""
    encoder = paper_encoder(most, columns, components)
    scaled = encoder[:2].fit_transform(train)
    check_stop()
    encoder[2].n_components = min(most, *scaled.shape)
    # Rounding keeps a cell's name the same under another number of BLAS threads, in most cases.
    return [encoder[2:].fit_transform(scaled).round(9), encoder.transform(test).round(9)]


def _require_some(found: Any, not_run: dict[str, str]) -> None:
    if not found:
        reasons = " ".join(f"{setting}: {reason}" for setting, reason in not_run.items())
        raise ValueError(f"No cell of the grid can run. {reasons}")


def _describe(about: dict[str, Any]) -> str:
    settings = [name for name in ("qubits", "reps", "entanglement", "noise") if name in about]
    return ", ".join([about["kernel"], *(setting_phrase(name, about[name]) for name in settings)])
