"""Untuned SVMs over a grid of sizes, qubits, kernels and settings: the malware paper's, or any other."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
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
from qlab._base.progress import progress
from qlab._base.workers import check_stop
from qlab.quantum import Kernel, ProjectedKernel
from qlab.quantum.shots import check_shots
from qlab.svm.circuits import QUANTUM, Choice, as_list, fingerprint, read_choices
from qlab.svm.columns import ColumnEncoder, as_frame
from qlab.svm.folds import Fold, copy_groups
from qlab.svm.paper import KERNELS, PAPER_QUBITS, PAPER_SIZES, balanced_split, paper_encoder
from qlab.svm.problem import read_classes
from qlab.svm.results import CELL, QUANTUM_SETTINGS, SHARED_SETTINGS, Sweep, setting_phrase
from qlab.tables.labels import giveaway_note

CLASSICAL = {"linear": "linear", "polynomial": "poly", "rbf": "rbf", "sigmoid": "sigmoid"}
SCORES = ["accuracy", "f1", "f1_weighted"]
SHARED_COMPONENTS = 16  # one PCA serves all widths up to this, whichever of them a grid has
# libsvm's cache of kernel rows, in MB. Filling it costs more than reading a precomputed row again.
LIBSVM_CACHE = {"precomputed": 10, "computed": 300}
SLOW_FIT = 1e8  # C × rows²; beyond it one fit can outlast a stop, and only a process can be ended in mid-fit

Grid = dict[str, list[Any]]


class Variant(NamedTuple):
    """A kernel at one width and depth. `features` counts the principal components that it gets."""

    about: dict[str, Any]
    features: int
    kernel: Kernel | None = None


def sweep(
    X: Any,
    y: ArrayLike,
    *,
    sizes: Sequence[Sequence[int]] = PAPER_SIZES,
    qubits: int | Sequence[int] = PAPER_QUBITS,
    kernels: Any = KERNELS,
    seeds: int | Sequence[int] = 0,
    reps: int | Sequence[int] | None = None,
    entanglement: Any = None,
    bandwidth: float | Sequence[float] = 1.0,
    gamma: float | Sequence[float] | None = None,
    shots: int | Sequence[int | None] | None = 1000,
    noise: Any = None,
    mitigate: bool | Sequence[bool] = True,
    C: float | Sequence[float] = 1.0,
    zz_entanglement: Any = "linear",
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
    gamma: of a projected kernel.
    noise: None, a fake backend or its name, an Aer noise model, or the error rate of a two-qubit gate.
    positive: the class whose F1 is given, where the classes' names do not tell.

    Cells are saved as they finish, so the same call resumes. `scheduler` is a Dask scheduler's address.
    """
    grid = _checked_grid(locals())
    choices = read_choices(kernels, (*QUANTUM, *CLASSICAL), "kernels")
    frame = as_frame(X)
    codes, classes, notes = read_classes(y, len(frame), positive)
    if (codes < 0).any():
        frame, codes = frame[codes >= 0], codes[codes >= 0]
    if giveaway := giveaway_note(frame, codes):
        warnings.warn(giveaway, stacklevel=2)  # a table of scores has no place for it
    if (groups := copy_groups(frame)) is not None:
        notes.append(f"{len(groups) - len(np.unique(groups)):,} rows are copies; copies stay on one side.")

    not_run: dict[str, str] = {}
    splits = _splits(codes, groups, grid, not_run)
    trained = [train for train, _ in splits.values()]
    columns = ColumnEncoder().fit_transform(frame.iloc[trained[-1]]).shape[1]
    variants = _variants(choices, grid, min(columns, len(trained[-1])), len(trained[0]), not_run)
    cell_bytes = _cell_bytes(variants, grid, *map(len, next(iter(splits.values()))))

    detected = 1 if len(classes) == 2 else None
    abouts, cells = zip(*_cells(frame, codes, splits, variants, grid, detected), strict=True)
    slow = max(grid["C"]) * len(trained[0]) ** 2 > SLOW_FIT
    options = {"workers": workers, "scheduler": scheduler, "prefer": "processes" if slow else "threads"}
    results, saved = run_grid(score_cells, cells, bytes_per_task=cell_bytes, **options)
    rows = []
    for about, result in zip(abouts, results, strict=True):
        rows += [about | scores for scores in result["scores"]]
        if "reason" in result:
            not_run[f"{_describe(about)}, noise {about['noise']}"] = result["reason"]
    _require_some(rows, not_run)
    order = [*CELL, "kernel", "seed", *QUANTUM_SETTINGS, *SHARED_SETTINGS, "features", *SCORES, "backend"]
    scores = pd.DataFrame(rows).reindex(columns=order).astype({"shots": float})
    return Sweep(
        scores.sort_values(CELL, kind="stable", ignore_index=True),
        pd.DataFrame(not_run.items(), columns=["setting", "reason"]),
        sum(len(results[position]["scores"]) for position in saved),
        notes,
        giveaway,
    )


def score_cells(
    train: np.ndarray,
    train_labels: np.ndarray,
    test: np.ndarray,
    test_labels: np.ndarray,
    positive: int | None,
    C: list[float],
    kernel: Any,
    shots: Sequence[int | None] = (),
    noise: str | None = None,
    mitigate: bool | None = None,
    _kernel: Kernel | None = None,
    _noise: Any = None,
) -> dict[str, Any]:
    """The cells that share one simulation: each shot count, and each C on its matrix.

    `kernel` and `noise` identify the objects `_kernel` and `_noise`, for `run_grid`.
    """

    def scored(name: str, fitted_on: np.ndarray, tested_on: np.ndarray, **about: Any) -> Iterator[dict]:
        cache = LIBSVM_CACHE.get(name, LIBSVM_CACHE["computed"])
        for penalty in C:
            check_stop()
            with config_context(assume_finite=True):  # checking a matrix takes as long as fitting on it
                model = SVC(C=penalty, kernel=name, cache_size=cache).fit(fitted_on, train_labels)
                predicted = model.predict(tested_on)
            yield about | {"C": penalty} | classification_scores(test_labels, predicted, positive)

    if _kernel is None:
        return {"scores": list(scored(CLASSICAL[kernel], train, test, backend="classical"))}
    if noise is None:
        states = _kernel.states(train), _kernel.states(test)
        # With one shot count, the shots are drawn as the matrix is made, which saves a copy of it.
        exact = (
            [_kernel.from_states(states[0]), _kernel.from_states(*states[::-1])] if shots[1:] else [None] * 2
        )

    def matrices(count: int | None) -> tuple[np.ndarray, np.ndarray]:
        if noise is not None:
            options = {"shots": count, "seed": _kernel.seed, "mitigate": mitigate}
            return hardware.noisy_matrices(_kernel, train, test, _noise, **options)
        measure = _kernel.replace(shots=count).from_states
        return measure(states[0], exact=exact[0]), measure(*states[::-1], exact=exact[1])

    scores: list[dict[str, Any]] = []
    try:
        for count in shots:
            backend = f"{'noise model' if noise else 'simulator'}, {f'{count} shots' if count else 'exact'}"
            scores += scored("precomputed", *matrices(count), shots=count, backend=backend)
    except ValueError as error:
        if noise is None:
            raise
        return {"scores": scores, "reason": str(error)}  # too deep or too wide for that noise
    return {"scores": scores}


def _checked_grid(given: dict[str, Any]) -> Grid:
    """Each setting as a list without repeats."""
    grid: Grid = {}
    for name in "sizes", "qubits", "seeds", "zz_entanglement", *QUANTUM_SETTINGS, *SHARED_SETTINGS:
        values = [value.item() if isinstance(value, np.generic) else value for value in as_list(given[name])]
        if not values:
            raise ValueError(f"{name} must list at least one value.")
        if name.endswith("entanglement") and np.ndim(values[0]) == 1:  # one layout, as pairs of qubits
            values = [values]
        key = hardware.noise_name if name == "noise" else repr
        grid[name] = list({None if value is None else key(value): value for value in values}.values())
    if any(np.shape(size) != (2,) for size in grid["sizes"]):
        raise ValueError(f"sizes must be [train, test] pairs, such as [[500, 100]]; got {given['sizes']}.")
    grid["sizes"] = [tuple(require_count("sizes", rows, 2) for rows in size) for size in grid["sizes"]]
    for name, least in ("qubits", 1), ("seeds", 0), ("reps", 1):
        grid[name] = [
            v if v is None and name == "reps" else require_count(name, v, least) for v in grid[name]
        ]
    for name in "C", "bandwidth", "gamma":
        for value in grid[name]:
            if not (type(value) in (int, float) and 0 < value < np.inf) and (name, value) != ("gamma", None):
                raise ValueError(f"{name} must be a positive number, or a list of them; got {value!r}.")
        grid[name] = list(dict.fromkeys(value and float(value) for value in grid[name]))
    for count in grid["shots"]:
        check_shots(count)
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


def _variants(
    choices: list[Choice], grid: Grid, most: int, rows: int, not_run: dict[str, str]
) -> list[Variant]:
    """Those that `most` principal components can feed. If they feed no qubit count, `most` qubits run."""
    too_wide = "It needs {} principal components, and the data has " + f"{most}."
    fed = [count for count in grid["qubits"] if count <= most] or [most] * bool(most)
    variants = []
    for choice in choices:
        if choice.built_in:
            not_run |= {f"{count} qubits": too_wide.format(count) for count in grid["qubits"] if count > most}
        if choice.built_in and choice.source in CLASSICAL:
            variants += [
                Variant({"kernel": choice.name, "qubits": n, "classical": choice.source}, n) for n in fed
            ]
            continue
        if hasattr(choice.source, "fit"):
            raise ValueError(f"kernels must be kernels; the estimator {choice.name} can join qlab.compare.")
        for shape in _shapes(choice, grid | {"qubits": fed} if choice.built_in else grid):
            kernel = choice.kernel(**shape)
            about = {"kernel": choice.name, **shape, "qubits": kernel.circuit.num_qubits}
            if "entanglement" in about:
                about["entanglement"] = str(about["entanglement"])
            try:
                kernel.state_bytes(rows)
            except MemoryError as error:  # too entangled to simulate
                not_run[_describe(about)] = str(error)
                continue
            if kernel.num_features <= most or choice.built_in:  # the packed map's spare rotations rest
                variants.append(Variant(about, min(kernel.num_features, most), kernel))
            else:
                not_run[_describe(about)] = too_wide.format(kernel.num_features)
    _require_some(variants, not_run)
    # A function may give the same width for several qubit counts.
    return list({repr(variant.about): variant for variant in variants}.values())


def _shapes(choice: Choice, grid: Grid) -> Iterator[dict[str, Any]]:
    """The qubits, depths and layouts of a choice, with the defaults filled in."""
    name = choice.source if choice.built_in else ""
    papers = grid["zz_entanglement"] if name in ("zz", "projected") else ["full"]
    values = {
        "qubits": grid["qubits"],
        "reps": [reps or (1 if name == "packed" else 2) for reps in grid["reps"]],
        "entanglement": [each for given in grid["entanglement"] for each in ([given] if given else papers)],
    }
    for combination in itertools.product(*(values[setting] for setting in choice.settings)):
        yield dict(zip(choice.settings, combination, strict=True))


def _cell_bytes(variants: list[Variant], grid: Grid, train: int, test: int) -> int:
    needed = min(LIBSVM_CACHE["computed"] * 2**20, 4 * train**2)
    if kernels := [variant.kernel for variant in variants if variant.kernel]:
        largest = max(kernels, key=lambda kernel: kernel.state_bytes(1))
        needed += 8 * train * (train + test) * min(len(grid["shots"]), 2) + largest.state_bytes(train + test)
        require_memory(
            needed, f"The cell with {train:,} training rows on {largest.circuit.num_qubits} qubits"
        )
    return needed


def _cells(
    frame: pd.DataFrame,
    codes: np.ndarray,
    splits: dict[tuple[int, ...], Fold],
    variants: list[Variant],
    grid: Grid,
    positive: int | None,
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """For each call of `score_cells`: its columns in the results, and its arguments."""
    settings = [list(_settings(variant, grid)) for variant in variants]
    encodings = list(itertools.product(splits, grid["column_scaling"], grid["component_scaling"]))
    for (*size, seed), *scalings in progress(encodings, "PCA"):
        train, test = splits[*size, seed]
        widths = {max(SHARED_COMPONENTS, variant.features) for variant in variants}
        angles = {width: _encode(frame.iloc[train], frame.iloc[test], width, scalings) for width in widths}
        split = dict(
            zip(("train", "test", "seed", *SHARED_SETTINGS[1:]), (*size, seed, *scalings), strict=True)
        )
        for (about, features, kernel), each in zip(variants, settings, strict=True):
            cell = {
                "train_labels": codes[train],
                "test_labels": codes[test],
                "positive": positive,
                "C": grid["C"],
            }
            resting = kernel.num_features - features if kernel else 0
            for name, rows in zip(("train", "test"), angles[max(SHARED_COMPONENTS, features)], strict=True):
                cell[name] = np.pad(rows[:, :features], [(0, 0), (0, resting)])
            for columns, arguments in each:
                if kernel:
                    seeded = arguments["_kernel"].replace(seed=seed)
                    arguments = arguments | {"kernel": [*arguments["kernel"], seed], "_kernel": seeded}
                yield split | about | columns | {"features": features}, cell | arguments


def _settings(variant: Variant, grid: Grid) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The settings that each need a simulation of their own, as columns and as arguments."""
    if (kernel := variant.kernel) is None:
        yield {}, {"kernel": variant.about["classical"]}
        return
    identity = type(kernel).__name__, fingerprint(kernel.circuit)
    gammas = (
        [{"gamma": g or kernel.gamma} for g in grid["gamma"]] if isinstance(kernel, ProjectedKernel) else [{}]
    )
    for bandwidth, gamma, noise in itertools.product(grid["bandwidth"], gammas, grid["noise"]):
        tuned = kernel.replace(bandwidth=bandwidth * kernel.bandwidth, **gamma)
        arguments = {"kernel": [*identity, tuned.bandwidth, gamma], "shots": grid["shots"], "_kernel": tuned}
        for mitigate in [None] if noise is None else grid["mitigate"]:
            noisy = {} if noise is None else {"noise": hardware.noise_name(noise), "mitigate": bool(mitigate)}
            yield {"bandwidth": bandwidth} | gamma | noisy, arguments | noisy | {"_noise": noise}


def _encode(train: pd.DataFrame, test: pd.DataFrame, width: int, scalings: list[str]) -> list[np.ndarray]:
    """`width` angles a row, of which those beyond the rank of these training rows are 0."""
    encoder = paper_encoder(width, *scalings)
    columns = encoder[:2].fit_transform(train)
    encoder[2].n_components = min(width, *columns.shape)
    angles = encoder[2:].fit_transform(columns), encoder.transform(test)
    # Rounding keeps a cell's name the same under another number of BLAS threads, in most cases.
    return [np.pad(part.round(9), [(0, 0), (0, width - part.shape[1])]) for part in angles]


def _require_some(found: Any, not_run: dict[str, str]) -> None:
    if not found:
        reasons = " ".join(f"{setting}: {reason}" for setting, reason in not_run.items())
        raise ValueError(f"No cell of the grid can run. {reasons}")


def _describe(about: dict[str, Any]) -> str:
    shape = [
        setting_phrase(name, about[name]) for name in ("qubits", "reps", "entanglement") if name in about
    ]
    return ", ".join([about["kernel"], *shape])
