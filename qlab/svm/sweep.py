"""Untuned SVMs over a grid of sizes, qubits, kernels and settings: the malware paper's, or any other."""

import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.svm import SVC

from qlab import hardware
from qlab._base.checks import require_choice, require_count, require_memory, require_number
from qlab._base.metrics import classification_scores, half_width
from qlab._base.provenance import versions
from qlab._base.storage import cache_folder, content_hash, read_json, write_json
from qlab._base.workers import check_stop, map_tasks, run_tasks
from qlab.quantum import Kernel
from qlab.svm import paper
from qlab.svm.circuits import QUANTUM, as_list, build_kernel, read_sources
from qlab.svm.columns import as_frame
from qlab.svm.folds import Fold, copy_groups
from qlab.svm.paper import balanced_split, classical_kernel, paper_encoder
from qlab.svm.problem import count_columns, read_classes
from qlab.svm.saving import circuit_to_json
from qlab.tables.labels import giveaway_note

SIZE = ["train", "test", "qubits"]
SETTINGS = ["reps", "entanglement", "bandwidth", "noise", "mitigate", "shots", "C"]
SETTINGS += ["column_scaling", "component_scaling"]
CIRCUIT = ["qubits", "reps", "entanglement", "noise"]  # the settings that name a kernel in `not_run`
SCORES = ["accuracy", "f1", "f1_weighted"]
COLUMNS = [*SIZE, "kernel", "model", "seed", *SETTINGS, "features", *SCORES, "backend"]
SHARED_COMPONENTS = 16  # one PCA serves all widths up to this, whichever of them a grid has
SLOW_FIT = 1e8  # C × rows²; beyond it one fit can outlast a stop, and only a process can be ended in mid-fit
MOST_ENTRIES = 2**27  # a gigabyte; beyond it libsvm computes a classical kernel, slowly in little memory
KIND, VERSION = "qlab grid cell", 1

Grid = dict[str, list[Any]]
Row = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Sweep:
    """A *model* is a kernel with the settings that vary in the grid, such as "zz, reps 1, exact"."""

    scores: pd.DataFrame  # one row for each cell; a setting that its kernel does not take is empty
    not_run: pd.DataFrame  # the settings that could not run, with the reason
    resumed: int  # cells that an earlier run had saved
    caption: str  # what must be said beside any of these scores
    notes: list[str]  # how the rows were used

    def table(self, metric: str = "accuracy") -> pd.DataFrame:
        """Means over the seeds with their 95% intervals, in the layout of the paper's Tables 1 and 2."""

        def in_words(values: pd.Series) -> str:
            return f"{values.mean():.3f}" + (f" ± {half_width(values):.3f}" if len(values) > 1 else "")

        by_cell = self.scores.groupby([*SIZE, "model"])[require_choice("metric", metric, SCORES)]
        wide = by_cell.agg(in_words).unstack(fill_value="")
        return wide[self.scores["model"].unique()].rename_axis(columns=None)

    def against(self, rival: str = "rbf", metric: str = "accuracy") -> pd.DataFrame:
        """Each model's score minus the rival's on the same split, averaged over the grid within a seed.

        `rival` is a model or a kernel. A kernel meets each model at the settings that both take, and where
        that leaves several of its own, each gets a row, such as "rbf against zz, reps 1". A model's row is
        empty if the rival never ran on as many qubits.
        """
        require_choice("metric", metric, SCORES)
        require_choice("rival", rival, [*self.scores["kernel"], *self.scores["model"]])
        scores = self.scores.astype({"shots": object, "noise": object})
        quantum = scores["backend"] != "classical"  # for these, no shots or no noise is a choice too
        scores[quantum] = scores[quantum].fillna({"shots": 0, "noise": "none"})
        is_rival = (scores["model"] == rival) | (scores["kernel"] == rival)
        pairs = scores[~is_rival].merge(scores[is_rival], "left", [*SIZE, "seed"], suffixes=("", "_rival"))
        for setting in SETTINGS:
            ours, theirs = pairs[setting], pairs[f"{setting}_rival"]
            if theirs.nunique() > 1:
                pairs = pairs[(ours == theirs) | ours.isna() | theirs.isna()]
        several = pairs.groupby("model")["model_rival"].transform("nunique") > 1
        pairs["model"] = pairs["model"].mask(several, pairs["model"] + " against " + pairs["model_rival"])
        pairs["gap"] = pairs[metric] - pairs[f"{metric}_rival"]
        by_seed = pairs.groupby(["model", "seed"], sort=False)["gap"].mean()
        return by_seed.groupby("model", sort=False).agg(difference="mean", half_width=half_width)

    def __repr__(self) -> str:
        left_out = [f"Not run: {setting}. {reason}" for setting, reason in self.not_run.to_numpy()]
        return "\n".join([self.table().to_string(), self.caption, *self.notes, *left_out])


def sweep(
    X: Any,
    y: ArrayLike,
    *,
    sizes: Sequence[Sequence[int]] = paper.PAPER_SIZES,
    qubits: int | Sequence[int] = paper.PAPER_QUBITS,
    kernels: Any = paper.KERNELS,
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
    grid = {
        "sizes": _values("sizes", sizes, _require_size),
        "qubits": _values("qubits", qubits, require_count),
        "seeds": _values("seeds", seeds, partial(require_count, least=0)),
        "reps": _values("reps", reps, _require_count_or_none),
        "entanglement": _values("entanglement", entanglement),
        "zz_entanglement": _values("zz_entanglement", zz_entanglement),
        "bandwidth": _values("bandwidth", bandwidth, require_number),
        "noise": _values("noise", noise),
        "mitigate": _values("mitigate", mitigate),
        "shots": _values("shots", shots, _require_count_or_none),
        "C": _values("C", C, require_number),
        "column_scaling": _values("column_scaling", column_scaling),
        "component_scaling": _values("component_scaling", component_scaling),
    }
    sources = read_sources(kernels, (*QUANTUM, *paper.CLASSICAL_KERNELS), "kernels")
    frame = as_frame(X)
    codes, _, notes = read_classes(y, len(frame), positive)
    if (codes < 0).any():
        frame, codes = frame[codes >= 0], codes[codes >= 0]
    if giveaway := giveaway_note(frame, codes):
        warnings.warn(giveaway, stacklevel=2)  # a table of scores has no place for it
    if (groups := copy_groups(frame)) is not None:
        notes.append(f"{len(groups) - len(np.unique(groups)):,} rows are copies; copies stay on one side.")

    not_run: dict[str, str] = {}
    splits = _splits(codes, groups, grid["sizes"], grid["seeds"], not_run)
    (train, test, _), fewest_rows = max(splits), splits[min(splits)][0]
    components = min(len(fewest_rows), count_columns(frame.iloc[fewest_rows]))
    variants = _variants(sources, grid, components, not_run)
    _require_some(variants, not_run)
    cell_bytes = max(variant.memory(train, test) for variant in variants)
    require_memory(cell_bytes, f"A cell with {train:,} training rows")

    encodings = list(product(splits.items(), grid["column_scaling"], grid["component_scaling"]))
    encode, pca_bytes = partial(_cells, frame, codes, variants), 24 * train * frame.shape[1]
    encoded = map_tasks(encode, encodings, "PCA", workers=workers, bytes_per_task=pca_bytes)
    cells = [cell for of_one_split in encoded for cell in of_one_split]
    pool = "processes" if max(grid["C"]) * train**2 > SLOW_FIT else "threads"
    rows, resumed = _run(cells, workers=workers, scheduler=scheduler, bytes_per_task=cell_bytes, prefer=pool)
    not_run |= {_name(row, CIRCUIT): row["reason"] for row in rows if "reason" in row}
    rows = [row for row in rows if "reason" not in row]
    _require_some(rows, not_run)

    scores = _tabulate(rows)
    reasons = pd.DataFrame(not_run.items(), columns=["setting", "reason"])
    return Sweep(scores, reasons, resumed, f"{_origin(scores)} {giveaway}".strip(), notes)


class Cell(NamedTuple):
    """One kernel on one split. All shot counts and all C share its simulation.

    A *variant* is a cell that has its kernel and settings, but no `angles` and `labels` yet.
    """

    about: Row  # its columns in the results
    kernel: Kernel | str  # a classical one is a name
    fingerprint: str  # tells its saved scores from those of another kernel of that name
    C: list[float]
    shots: Sequence[int | None] = (None,)
    noise: Any = None
    angles: Sequence[np.ndarray] = ()  # of the training rows, then of the test rows
    labels: Sequence[np.ndarray] = ()

    def memory(self, train: int, test: int) -> int:
        entries = train * (train + test)
        if isinstance(self.kernel, str):
            return 8 * min(entries, MOST_ENTRIES)
        return self.kernel.state_bytes(train + test) + 8 * entries * min(len(self.shots), 2)

    def key(self) -> str:
        """Names the saved scores. It changes with the data, the settings, the code and the libraries."""
        return content_hash(versions(), self._replace(kernel="", noise=None))

    def score(self) -> list[Row]:
        """A row of the results for each shot count and C, or one with the reason why there is none."""
        rows, classes = [], np.concatenate(self.labels).max() + 1
        source = "simulator" if self.noise is None else "noise model"
        try:
            for shots, svm, train, test in self._inputs():
                backend = f"{source}, {shots} shots" if shots else f"{source}, exact"
                measured = {"shots": shots, "backend": backend}
                about = self.about | ({"backend": "classical"} if isinstance(self.kernel, str) else measured)
                for C in self.C:
                    check_stop()
                    with config_context(assume_finite=True):  # checking a matrix costs as much as a fit
                        svm.set_params(C=C).fit(train, self.labels[0])
                        scores = classification_scores(self.labels[1], svm.predict(test), classes)
                    rows.append(about | {"C": C} | scores)
                del train, test  # or they would be held while the next are made
        except ValueError as error:
            if self.noise is None:
                raise ValueError(f"The cell {_name(self.about, SIZE + SETTINGS)} failed: {error}") from error
            return [self.about | {"reason": str(error)}]  # too deep or too wide for that noise
        return rows

    def _inputs(self) -> Iterator[tuple[Any, ...]]:
        """Each shot count, with an untrained SVM and what it is trained and tested on."""
        kernel, (train, test), seed = self.kernel, self.angles, self.about["seed"]
        svm = SVC(kernel="precomputed", cache_size=10)  # filling a larger cache costs more than it saves
        if isinstance(kernel, str) and len(train) * (len(train) + len(test)) > MOST_ENTRIES:
            yield None, SVC(kernel="poly" if kernel == "polynomial" else kernel), train, test
        elif isinstance(kernel, str):  # with the defaults of `SVC`
            gamma = 1.0 if kernel == "linear" or not train.var() else 1 / (train.shape[1] * train.var())
            matrix = partial(classical_kernel, kernel, gamma, 0)
            yield None, svm, matrix(train), matrix(test, train)
        elif self.noise is not None:
            noisy = partial(hardware.noisy_matrices, kernel, train, test, self.noise, seed=seed)
            for shots in self.shots:
                yield shots, svm, *noisy(shots=shots, mitigate=self.about["mitigate"])
        else:
            A, B = kernel.states(train), kernel.states(test)
            # For one shot count, no exact matrix is held beside the sampled one.
            exact = (kernel.from_states(A), kernel.from_states(B, A)) if len(self.shots) > 1 else (None, None)
            for shots in self.shots:
                draw = kernel.replace(shots=shots, seed=seed).from_states
                yield shots, svm, draw(A, exact=exact[0]), draw(B, A, exact=exact[1])


def _values(name: str, given: Any, check: Callable[[str, Any], Any] | None = None) -> list[Any]:
    """A setting as a list without repeats."""
    values: list[Any] = []
    for value in as_list(given):
        value = value.item() if isinstance(value, np.generic) else value
        value = check(name, value) if check else value
        if value not in values:
            values.append(value)
    if not values:
        raise ValueError(f"{name} must list at least one value.")
    return values


def _require_size(name: str, size: Any) -> tuple[int, ...]:
    if np.shape(size) != (2,):
        raise ValueError(f"{name} must be [train, test] pairs, such as [[500, 100]]; one is {size!r}.")
    return tuple(require_count(name, rows, 2) for rows in size)


def _require_count_or_none(name: str, value: Any) -> int | None:
    return None if value is None else require_count(name, value)


def _require_some(found: Any, not_run: dict[str, str]) -> None:
    if not found:
        reasons = " ".join(f"{setting}: {reason}" for setting, reason in not_run.items())
        raise ValueError(f"No cell of the grid can run. {reasons}")


def _splits(
    codes: np.ndarray, groups: Any, sizes: list[Any], seeds: list[int], not_run: dict[str, str]
) -> dict[tuple[int, ...], Fold]:
    """A split for each size and seed, the largest first, so that no core waits for a long cell at the end.

    If every size is too large for the data, the largest that fits is used, with five training rows to one.
    """
    splits: dict[tuple[int, ...], Fold] = {}

    def draw(train: int, test: int) -> None:
        try:
            splits.update({(train, test, s): balanced_split(codes, train, test, s, groups) for s in seeds})
        except ValueError as error:
            not_run[f"{train:,}/{test:,}"] = str(error)

    for size in sorted(sizes):
        draw(*size)
    if not splits:
        counts = np.bincount(codes if groups is None else codes[np.unique(groups, return_index=True)[1]])
        test = max(int(counts.min()) // 6, 1)
        draw(len(counts) * max(int(counts.min()) - test, 1), len(counts) * test)
    _require_some(splits, not_run)
    return dict(sorted(splits.items(), key=lambda item: item[0][:2], reverse=True))


def _variants(sources: dict[str, Any], grid: Grid, components: int, not_run: dict[str, str]) -> list[Cell]:
    """Each kernel with each combination of the settings that it takes. Those too wide go to `not_run`."""
    too_wide = f"It needs more principal components than the data has, which is {components}."
    fillable = [count for count in grid["qubits"] if count <= components] or [components]
    found: dict[str, Cell] = {}  # keyed by settings, so a setting that a kernel ignores adds no variant
    for name, source in sources.items():
        if hasattr(source, "fit"):
            raise ValueError(f"kernels must be kernels; the estimator {name} can join qlab.compare.")
        built_in = isinstance(source, str)
        if built_in:
            not_run |= {f"{count} qubits": too_wide for count in grid["qubits"] if count > components}
        counts = fillable if built_in else grid["qubits"]
        usual = grid["zz_entanglement"] if source in ("zz", "projected") else ["full"]
        for qubits, *shape in product(counts, grid["reps"], grid["entanglement"], usual):
            about: Row = {"kernel": name, "qubits": qubits, "features": qubits}
            if source in paper.CLASSICAL_KERNELS:
                found[str(about)] = Cell(about, source, source, grid["C"])
                continue
            try:
                kernel, settings = build_kernel(source, qubits, *shape)
                about |= settings | {"qubits": kernel.circuit.num_qubits}
                kernel.state_bytes(1)
            except MemoryError as error:  # too entangled to simulate
                not_run[_name(about, CIRCUIT)] = str(error)
                continue
            if kernel.num_features > components and not built_in:
                not_run[_name(about, CIRCUIT)] = too_wide
                continue
            about["features"] = min(kernel.num_features, components)  # the packed map's other angles are 0
            found |= {str(each.about): each for each in _of_one_circuit(about, kernel, grid)}
    return list(found.values())


def _of_one_circuit(about: Row, kernel: Kernel, grid: Grid) -> Iterator[Cell]:
    try:  # QPY's bytes would not do, since they hold random identifiers
        gates = circuit_to_json(kernel.circuit) | {"name": ""}
        fingerprint = content_hash(type(kernel).__name__, kernel.get_params() | {"circuit": gates})
    except ValueError:  # a gate has no standard form, so its cells are never taken for saved ones
        fingerprint = uuid.uuid4().hex
    for bandwidth, noise, mitigate in product(grid["bandwidth"], grid["noise"], grid["mitigate"]):
        settings = about | {"bandwidth": bandwidth, "noise": None}
        if noise is not None:
            settings |= {"noise": hardware.noise_name(noise), "mitigate": mitigate}
        scaled = kernel.replace(bandwidth=bandwidth * kernel.bandwidth)
        yield Cell(settings, scaled, fingerprint, grid["C"], grid["shots"], noise)


def _cells(frame: pd.DataFrame, codes: np.ndarray, variants: list[Cell], encoding: Any) -> list[Cell]:
    """Every variant on one split, under one scaling."""
    ((_, _, seed), (train, test)), columns, components = encoding
    about = {"train": len(train), "test": len(test), "seed": seed}
    about |= {"column_scaling": columns, "component_scaling": components}

    @cache
    def encoded(most: int) -> list[np.ndarray]:
        encoder = paper_encoder(most, columns, components)
        numbers = encoder[0].fit_transform(frame.iloc[train])
        encoder[1].qubits = min(most, *numbers.shape)
        # Rounding keeps a cell's key the same under another number of BLAS threads, in most cases.
        return [encoder[1:].fit_transform(numbers).round(9), encoder.transform(frame.iloc[test]).round(9)]

    cells, labels = [], [codes[train], codes[test]]
    for variant in variants:
        width = variant.about["features"] if isinstance(variant.kernel, str) else variant.kernel.num_features
        fed = [part[:, : variant.about["features"]] for part in encoded(max(SHARED_COMPONENTS, width))]
        angles = [np.pad(part, [(0, 0), (0, width - part.shape[1])]) for part in fed]
        cells.append(variant._replace(about=about | variant.about, angles=angles, labels=labels))
    return cells


def _run(cells: list[Cell], **options: Any) -> tuple[list[Row], int]:
    """The rows of all cells, and how many of them an earlier run had saved. `options` go to `run_tasks`."""
    paths = [cache_folder("grid") / f"{cell.key()}.json" for cell in cells]
    results: dict[int, list[Row]] = {}
    for position, path in enumerate(paths):
        with suppress(OSError, ValueError):  # a missing or damaged cell is computed again
            results[position] = read_json(path, KIND, VERSION)["scores"]
    resumed = sum("reason" not in row for rows in results.values() for row in rows)
    missing = [position for position in range(len(cells)) if position not in results]
    for task, rows in run_tasks(Cell.score, [cells[position] for position in missing], "Grid", **options):
        with suppress(OSError):  # a full disk costs the resuming, not the sweep
            write_json(paths[missing[task]], KIND, VERSION, {"scores": rows})
        results[missing[task]] = rows
    return [row for position in sorted(results) for row in results[position]], resumed


def _tabulate(rows: list[Row]) -> pd.DataFrame:
    """A setting is part of the models' names if any one kernel ran with several values of it."""
    varying = []
    for setting in SETTINGS:
        values = {(row["kernel"], str(row[setting])) for row in rows if setting in row}
        if len(values) > len(dict(values)):
            varying.append(setting)
    scores = pd.DataFrame(row | {"model": _name(row, varying)} for row in rows).reindex(columns=COLUMNS)
    scores["entanglement"] = scores["entanglement"].map(str, "ignore")  # it may be a list of pairs
    # A user's function may give circuits of one width for several qubit counts.
    alike = scores.groupby(["model", *SIZE])["features"].transform("nunique") > 1
    scores.loc[alike, "model"] += ", " + scores["features"].astype(str) + " features"
    return scores.astype({"shots": float}).sort_values(SIZE, kind="stable", ignore_index=True)


def _origin(scores: pd.DataFrame) -> str:
    backends = [backend for backend in scores["backend"].unique() if backend != "classical"]
    origin = f"Quantum kernels: {'; '.join(backends)}." if backends else "Classical kernels only."
    if fed_more := ", ".join(scores.query("features > qubits")["kernel"].unique()):
        origin += f" More than one principal component a qubit went to {fed_more}, which may explain a lead."
    return origin


def _name(row: Row, settings: list[str]) -> str:
    """A row's kernel, with those of these settings that it takes."""
    return ", ".join([row["kernel"], *(_phrase(name, row[name]) for name in settings if name in row)])


def _phrase(setting: str, value: Any) -> str:
    if value is None:
        return "exact" if setting == "shots" else f"no {setting}"
    if setting in ("shots", "qubits"):
        return f"{value:,} {setting}"
    return f"{setting} {value:.10g}" if isinstance(value, float) else f"{setting} {value}"
