"""Untuned SVMs over a grid of sizes, qubits, kernels and settings: the malware paper's, or any other."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from qiskit.transpiler import CouplingMap

from qlab import hardware
from qlab._base.checks import require_choice, require_count, require_memory, require_number
from qlab._base.display import as_html
from qlab._base.metrics import mean_scores
from qlab._base.storage import content_hash
from qlab._base.workers import map_tasks
from qlab.quantum import Kernel
from qlab.quantum.resolve import QUANTUM_NAMES, is_trained, settings_taken
from qlab.quantum.states import check_angles
from qlab.svm import paper
from qlab.svm.cells import SETTINGS, SIZE, Cell, Row, fingerprint, name_of, run_cells
from qlab.svm.folds import Fold, copy_groups
from qlab.svm.listed import as_list, exact_kernel, is_estimator, read_listed
from qlab.svm.problem import Labelled, count_columns, read_labelled, trained_columns, without_copies
from qlab.tables.labels import giveaway_note, require_positive

CIRCUIT = ["qubits", "reps", "entanglement", "noise"]  # the settings that name a kernel in `not_run`
SCORES = ["accuracy", "f1", "f1_weighted", "r2", "rmse"]
SHARED_COMPONENTS = 16  # one PCA serves all widths up to this, whichever of them a grid has
SLOW_FIT = 1e8  # C × rows²; beyond it one fit can outlast a stop, and only a process can be ended in mid-fit
LINE = 100  # characters

Grid = dict[str, list[Any]]
Splits = dict[tuple[int, int, int], Fold]  # by training rows, test rows and seed


@dataclass(frozen=True, repr=False)
class Sweep:
    """What `sweep` found. A *model* is a kernel with the settings that vary, such as "zz, reps 1, exact".

    Beside its settings and scores, a row of `scores` has `features` (the angles that it was fed), `encoded`
    (whether those were principal components), `backend`, and the `overlap` that widens the intervals.
    """

    scores: pd.DataFrame  # one row for each cell; a setting that its kernel does not take is empty
    not_run: pd.DataFrame  # the settings that could not run, with the reason
    resumed: int  # cells that an earlier run had saved
    caption: str  # what must be said beside any of these scores
    notes: list[str]  # how the rows were used
    classes: list[Any]

    def means(self, metric: str | None = None) -> pd.DataFrame:
        """Each model's mean over the seeds at each size, with half the width of its 95% interval.

        Parameters
        ----------
        metric : str, optional
            "accuracy" (the default), "f1" or "f1_weighted"; of a regression, "r2" (the default) or "rmse".
        """
        return mean_scores(self.scores, [*SIZE, "model"], self._metric(metric))

    def table(self, metric: str | None = None) -> pd.DataFrame:
        """The `means` as text, such as "0.812 ± 0.040", in the layout of the paper's Tables 1 and 2.

        Parameters
        ----------
        metric : str, optional
            As in `means`.
        """
        means = self.means(metric)
        margins = means["half_width"].map(" ± {:.3f}".format).where(means["half_width"].notna(), "")
        wide = (means["mean"].map("{:.3f}".format) + margins).unstack(fill_value="")
        return wide[self.scores["model"].unique()].rename_axis(columns=None)

    def against(self, rival: str = "rbf", metric: str | None = None) -> pd.DataFrame:
        """Each model's score minus the rival's on the same split, averaged over the grid within a seed.

        Parameters
        ----------
        rival : str
            A model or a kernel. A kernel meets each model at the settings that both take. Where that leaves
            several of its own, each gets a row, such as "rbf against zz, reps 1".
        metric : str, optional
            As in `means`.

        Returns
        -------
        DataFrame
            The `difference`, and the `half_width` of its 95% interval. A model's row is empty if the rival
            never ran on as many qubits.
        """
        metric = self._metric(metric)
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
        by_seed = pairs.groupby(["model", "seed"], sort=False)[["gap", "overlap"]].mean().reset_index()
        return mean_scores(by_seed, ["model"], "gap").rename(columns={"mean": "difference"})

    def _metric(self, metric: str | None) -> str:
        known = [name for name in SCORES if name in self.scores]
        if metric == "f1" and len(self.classes) == 2 and self.scores["f1"].isna().all():
            require_positive(self.classes)
        return known[0] if metric is None else require_choice("metric", metric, known)

    def _sentences(self) -> list[str]:
        left_out = [f"Not run: {setting}. {reason}" for setting, reason in self.not_run.to_numpy()]
        return [self.caption, *self.notes, *left_out]

    def __repr__(self) -> str:
        """The first layout whose lines are short enough not to wrap."""
        table = self.table()
        one_a_line = table.stack().rename(self._metric(None)).to_frame()
        for layout in table, table.T, one_a_line[one_a_line.iloc[:, 0] != ""]:
            text = layout.to_string()
            if text.index("\n") <= LINE:
                break
        return "\n".join([text, *self._sentences()])

    def _repr_html_(self) -> str:
        return as_html(self.table(), self._sentences())


def sweep(
    X: Any,
    y: ArrayLike,
    *,
    sizes: Sequence[Sequence[int]] | None = None,
    qubits: int | Sequence[int] | None = None,
    kernels: Any = paper.KERNELS,
    seeds: int | Sequence[int] = 0,
    encode: bool = True,
    X_test: Any = None,
    y_test: ArrayLike | None = None,
    reps: int | Sequence[int] | None = None,
    entanglement: Any = None,
    bandwidth: float | Sequence[float] = 1.0,
    shots: int | Sequence[int | None] | None = 1000,
    noise: Any = None,
    mitigate: bool | Sequence[bool] = True,
    C: float | Sequence[float] = 1.0,
    zz_entanglement: str | Sequence[str] = "linear",
    column_scaling: str | Sequence[str] = "auto",
    component_scaling: str | Sequence[str] = "unit",
    positive: object = None,
    regression: bool | None = None,
    diagnostics: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Sweep:
    """Score an untuned SVM for each combination of size, width, kernel, setting and seed.

    The defaults are the malware paper's grid. Each setting from `qubits` to `component_scaling` may be a
    list, but for `encode` and the test rows. Cells are saved as they finish, so the same call resumes.

    Parameters
    ----------
    X : DataFrame or array-like
        Numbers, text, dates and empty cells.
    y : array-like
        The class of each row, or the amount to predict.
    sizes : list of [train, test], optional
        Rows to draw, equally many of each class. The default is the paper's five sizes or, with `X_test`,
        all rows. With `X_test`, a size takes a sample of each side.
    qubits : int or list, optional
        Widths of the named maps and of functions. The default is 3, 4, 6 and 7 or, without `encode`, as many
        as the columns need. Classical kernels get one principal component a qubit.
    kernels : list or dict
        Whatever `resolve_kernel` takes, and "linear", "polynomial" and "sigmoid". A dict names them. The four
        classical names have the defaults of scikit-learn's `SVC`. A trained kernel always gets the columns
        as they are.
    seeds : int or list
        Each draws its own split and shots.
    encode : bool
        Whether to reduce the columns to principal components. If False, they are the angles.
    X_test, y_test : array-like, optional
        Separate test rows. Columns are matched by name, and no copy of a test row is trained on.
    reps : int or list, optional
        As in `feature_map`, for the named maps and for functions.
    entanglement : layout or list, optional
        As in `feature_map`. By default each map or function keeps its own, but see `zz_entanglement`.
    bandwidth : float or list
        Multiplies a quantum kernel's angles, on top of a kernel object's own bandwidth.
    shots : int, None or list
        For each entry of a quantum kernel, in place of a kernel object's own. None is no shot noise.
    noise : optional
        A fake backend or its name, an Aer noise model or simulator, or the error rate of a two-qubit gate.
    mitigate : bool or list
        Whether the errors of `noise` are corrected.
    C : float or list
        The SVM's penalty.
    zz_entanglement : str or list
        The default layout of "zz" and "projected". The paper's is "linear".
    column_scaling, component_scaling : str or list
        Before and after PCA: see `paper_encoder`.
    positive : object, optional
        The class whose F1 is given, if the names do not tell. Without one, `f1` is left empty.
    regression : bool, optional
        Whether `y` is an amount, which an `SVR` learns in standardised form. By default it is one if it
        holds more different numbers than 50 or than half the rows, or more than two, of which some are
        fractions.
    diagnostics : bool
        Add the columns of `Comparison.diagnostics` for each quantum or RBF kernel, on at most 300 rows.
    workers : int, optional
        Threads; one a core by default.
    scheduler : str, optional
        The address of a Dask scheduler, whose workers then run the cells.

    Returns
    -------
    Sweep
        With `scores`, `table()`, `means()`, `against()`, `not_run`, `caption` and `notes`.

    Examples
    --------
    >>> X = np.random.default_rng(0).random((60, 2))
    >>> y = X[:, 0] > X[:, 1]
    >>> split = {"X_test": X[40:], "y_test": y[40:]}
    >>> sweep(X[:40], y[:40], encode=False, kernels=["iqp", "rbf"], **split).scores[["kernel", "qubits"]]
      kernel  qubits
    0    iqp       2
    1    rbf       2
    """
    if qubits is None and encode:
        qubits = paper.PAPER_QUBITS
    grid = {
        "qubits": _values("qubits", qubits, _require_count_or_none if not encode else require_count),
        "seeds": _values("seeds", seeds, partial(require_count, least=0)),
        "reps": _values("reps", reps, _require_count_or_none),
        "entanglement": _values("entanglement", [entanglement] if _is_pairs(entanglement) else entanglement),
        "zz_entanglement": _values("zz_entanglement", zz_entanglement),
        "bandwidth": _values("bandwidth", bandwidth, require_number),
        "noise": _values("noise", noise),
        "mitigate": _values("mitigate", mitigate),
        "shots": _values("shots", shots, _require_count_or_none),
        "C": _values("C", C, require_number),
        "column_scaling": _values("column_scaling", column_scaling),
        "component_scaling": _values("component_scaling", component_scaling),
    }
    sources = read_listed(kernels, (*QUANTUM_NAMES, *paper.CLASSICAL_KERNELS), "kernels")
    data = read_labelled(X, y, X_test, y_test, positive, regression)
    plan = _Plan(data, grid, encode, diagnostics, {})
    splits = plan.splits(sizes)
    variants = plan.variants(sources, splits[min(splits)][0])
    train, test, _ = max(splits)
    cell_bytes = max(variant.memory(train, test) for variant in variants)
    require_memory(cell_bytes, f"A cell with {train:,} training rows")
    giveaway = giveaway_note(data.frame.iloc[data.usable], data.target[data.usable]) if data.classes else ""
    if giveaway:
        warnings.warn(giveaway, stacklevel=2)  # a table of scores has no place for it

    pca_bytes = 24 * train * data.frame.shape[1]
    of_split = partial(plan.cells, variants)
    encoded = map_tasks(of_split, list(splits.items()), "PCA", workers=workers, bytes_per_task=pca_bytes)
    cells = [cell for of_one_split in encoded for cell in of_one_split]
    pool = "processes" if max(grid["C"]) * train**2 > SLOW_FIT else "threads"
    rows, resumed = run_cells(
        cells, workers=workers, scheduler=scheduler, bytes_per_task=cell_bytes, prefer=pool
    )

    scores = plan.tabulate(rows)
    if truncation := _truncation(scores):
        warnings.warn(truncation, stacklevel=2)  # also for cells that an earlier run had saved
    caption = " ".join(filter(None, [*plan.origin(scores), truncation, giveaway]))
    not_run = pd.DataFrame(plan.not_run.items(), columns=["setting", "reason"])
    return Sweep(scores, not_run, resumed, caption, data.notes, data.classes)


@dataclass
class _Plan:
    """The steps from a table and a grid to cells, and from their rows to the table of scores."""

    data: Labelled
    grid: Grid
    encode: bool
    diagnostics: bool
    not_run: dict[str, str]  # the settings that could not run, with the reason

    def splits(self, sizes: Any) -> Splits:
        """A split for each size and seed, the largest first, so that no core waits for a long last cell."""
        copies = copy_groups(self.data.frame)
        if self.data.has_test_rows:
            (whole,) = without_copies([self.data.given_split()], copies, self.data.notes)
            if not len(whole[0]):
                raise ValueError("Every row of X is also in X_test, so none is left to train on.")
            draw = partial(self._sample_of, whole)
            largest = len(whole[0]), len(whole[1])
            sizes = [largest] if sizes is None else sizes
        else:
            copies = None if copies is None else copies[self.data.usable]
            if copies is not None:
                repeated = len(copies) - len(np.unique(copies))
                self.data.notes.append(f"{repeated:,} rows are copies; copies stay on one side.")
            draw = partial(self._balanced_split, copies)
            largest = self._largest_size(copies)
        asked = _values("sizes", paper.PAPER_SIZES if sizes is None else sizes, _require_size)
        splits = self._draw(draw, asked) or self._draw(draw, [largest])
        self._require_some(splits)
        return dict(sorted(splits.items(), key=lambda item: item[0][:2], reverse=True))

    def _draw(self, draw: Callable[[int, int, int], Fold], sizes: list[Any]) -> Splits:
        splits: Splits = {}
        for train, test in sorted(sizes):
            try:
                splits |= {(train, test, seed): draw(train, test, seed) for seed in self.grid["seeds"]}
            except ValueError as error:
                self.not_run[f"{train:,}/{test:,}"] = str(error)
        return splits

    @property
    def _strata(self) -> np.ndarray:
        """Of the usable rows: their classes, or one stratum for a regression."""
        usable = self.data.usable
        return self.data.target[usable] if self.data.classes else np.zeros(len(usable), int)

    def _balanced_split(self, copies: np.ndarray | None, train: int, test: int, seed: int) -> Fold:
        training, testing = paper.draw_split(self._strata, train, test, seed, copies)
        return self.data.usable[training], self.data.usable[testing]

    def _largest_size(self, copies: np.ndarray | None) -> tuple[int, int]:
        """Five training rows to one, for data that fills no size."""
        distinct = slice(None) if copies is None else np.unique(copies, return_index=True)[1]
        counts = np.bincount(self._strata[distinct])
        test = max(int(counts.min()) // 6, 1)
        return len(counts) * max(int(counts.min()) - test, 1), len(counts) * test

    def _sample_of(self, whole: Fold, train: int, test: int, seed: int) -> Fold:
        if train > len(whole[0]) or test > len(whole[1]):
            raise ValueError(
                f"The split has {len(whole[0]):,} rows to train on and {len(whole[1]):,} to test."
            )
        random = np.random.default_rng(seed)
        return np.sort(random.choice(whole[0], train, False)), np.sort(random.choice(whole[1], test, False))

    def variants(self, sources: dict[str, Any], fewest_rows: np.ndarray) -> list[Cell]:
        """Each kernel with each combination of the settings that it takes."""
        frame = self.data.frame
        if self.encode:
            available = min(len(fewest_rows), count_columns(frame.iloc[fewest_rows]))
        else:
            available = check_angles(frame.iloc[self.data.usable], frame.shape[1]).shape[1]
        found: dict[str, Cell] = {}  # keyed by settings, so a setting that a kernel ignores adds no variant
        for name, source in sources.items():
            if is_estimator(source):
                raise ValueError(f"kernels must be kernels; the estimator {name} can join qlab.compare.")
            shapes = product(self._widths(source, available), self.grid["reps"], self._layouts(source))
            for shape in shapes:
                found |= {
                    str(each.about): each for each in self._of_one_shape(name, source, available, *shape)
                }
        self._require_some(found)
        return list(found.values())

    def _widths(self, source: Any, available: int) -> list[int | None]:
        """A name runs on the widths that the data fills or, if none, on the largest that it does."""
        counts = self.grid["qubits"]
        if not isinstance(source, str) or not self.encode:
            return counts
        self.not_run |= {f"{count} qubits": _too_wide(available) for count in counts if count > available}
        return [count for count in counts if count <= available] or [available]

    def _layouts(self, source: Any) -> list[Any]:
        usual = self.grid["zz_entanglement"] if source in ("zz", "projected") else [None]
        return [each for given in self.grid["entanglement"] for each in (usual if given is None else [given])]

    def _of_one_shape(
        self, name: str, source: Any, available: int, qubits: int | None, reps: int | None, layout: Any
    ) -> Iterator[Cell]:
        width = qubits if self.encode else available
        about: Row = {
            "kernel": name,
            "qubits": qubits or available,
            "features": width,
            "encoded": self.encode,
        }
        if source in paper.CLASSICAL_KERNELS:
            yield Cell(about, source, source, self.grid["C"])
            return
        about |= settings_taken(source, reps, _layout_name(layout))
        try:
            kernel = exact_kernel(source, qubits=qubits, columns=available, reps=reps, entanglement=layout)
            about["qubits"] = kernel.circuit.num_qubits
            kernel.state_bytes(1)
        except MemoryError as error:  # too entangled to simulate
            self.not_run[name_of(about, CIRCUIT)] = str(error)
            return
        if is_trained(kernel):
            available = trained_columns(self.data.frame.iloc[self.data.usable], kernel, name).shape[1]
            about["encoded"] = False
        about["features"] = min(kernel.num_features, available)  # a named map's other angles rest at 0
        if reason := self._misfit(source, kernel.num_features, available):
            self.not_run[name_of(about, CIRCUIT)] = reason
        else:
            yield from self._measured(about, kernel)

    def _misfit(self, source: Any, takes: int, available: int) -> str:
        """Why a kernel cannot run on the data, if it cannot."""
        too_many = takes > available and not isinstance(source, str)
        if self.encode:
            return _too_wide(available) if too_many else ""
        return f"It takes {takes} columns, and X has {available}." if too_many or takes < available else ""

    def _measured(self, about: Row, kernel: Kernel) -> Iterator[Cell]:
        grid, identity = self.grid, fingerprint(kernel)
        for bandwidth, noise, mitigate in product(grid["bandwidth"], grid["noise"], grid["mitigate"]):
            settings = about | {"bandwidth": bandwidth, "noise": None}
            if noise is not None:
                settings |= {"noise": hardware.noise_name(noise), "mitigate": mitigate}
            scaled = kernel.replace(bandwidth=bandwidth * kernel.bandwidth)
            yield Cell(settings, scaled, identity, grid["C"], grid["shots"], noise)

    def cells(self, variants: list[Cell], split: tuple[tuple[int, int, int], Fold]) -> list[Cell]:
        """Every variant on one split, under each scaling if it takes principal components."""
        (_, _, seed), (train, test) = split
        sides = self.data.frame.iloc[train], self.data.frame.iloc[test]
        components = cache(partial(_principal_components, *sides))
        labels = [self.data.target[train], self.data.target[test]]
        scalings = list(product(self.grid["column_scaling"], self.grid["component_scaling"]))
        cells = []
        for variant in variants:
            fed = variant.about["features"]
            width = fed if isinstance(variant.kernel, str) else variant.kernel.num_features
            for before, after in scalings if variant.about["encoded"] else scalings[:1]:
                about = {"train": len(train), "test": len(test), "seed": seed} | variant.about
                if variant.about["encoded"]:
                    about |= {"column_scaling": before, "component_scaling": after}
                    numbers = components(max(SHARED_COMPONENTS, width), before, after)
                else:
                    numbers = [side.to_numpy(float) for side in sides]
                angles = [
                    np.pad(part[:, :fed], [(0, 0), (0, width - part[:, :fed].shape[1])]) for part in numbers
                ]
                cells.append(
                    variant._replace(about=about, angles=angles, labels=labels, diagnostics=self.diagnostics)
                )
        return cells

    def tabulate(self, rows: list[Row]) -> pd.DataFrame:
        """The table of scores. Rows that give a reason in their place go to `not_run`."""
        self.not_run |= {name_of(row, CIRCUIT): row["reason"] for row in rows if "reason" in row}
        rows = [row for row in rows if "reason" not in row]
        self._require_some(rows)
        varying = _varying_settings(rows)
        found = pd.DataFrame(row | {"model": name_of(row, varying)} for row in rows)
        first = [*SIZE, "kernel", "model", "seed", *SETTINGS, "features"]
        first += [*found.columns.intersection(SCORES), "backend"]
        scores = found.reindex(columns=[*first, *found.columns.difference(first, sort=False)])
        scores["overlap"] = 0.0 if self.data.has_test_rows else self._overlap(scores["test"])
        if self.data.lacks_positive:
            scores["f1"] = np.nan
        # A user's function may give circuits of one width for several qubit counts.
        alike = scores.groupby(["model", *SIZE])["features"].transform("nunique") > 1
        scores.loc[alike, "model"] += ", " + scores["features"].astype(str) + " features"
        return scores.astype({"shots": float}).sort_values(SIZE, kind="stable", ignore_index=True)

    def _overlap(self, test: pd.Series) -> pd.Series:
        """The test rows over the other rows that a balanced split can draw from."""
        counts = np.bincount(self._strata)
        return test / (len(counts) * counts.min() - test)

    def origin(self, scores: pd.DataFrame) -> Iterator[str]:
        """The sentences of the caption."""
        backends = [backend for backend in scores["backend"].unique() if backend != "classical"]
        yield f"Quantum kernels: {'; '.join(backends)}." if backends else "Classical kernels only."
        if fed_more := ", ".join(scores.query("encoded and features > qubits")["kernel"].unique()):
            yield f"More than one principal component a qubit went to {fed_more}, which may explain a lead."
        if scores["encoded"].nunique() > 1:
            trained = ", ".join(scores.query("not encoded")["kernel"].unique())
            yield (
                f"Trained kernels ({trained}) got the columns as they are, and the others principal "
                "components; encode=False gives all the same."
            )
        if self.data.has_test_rows and len(self.grid["seeds"]) > 1:
            yield "The intervals cover the seeds on this one split, and not the choice of its rows."

    def _require_some(self, found: Any) -> None:
        if not found:
            reasons = " ".join(f"{setting}: {reason}" for setting, reason in self.not_run.items())
            raise ValueError(f"No cell of the grid can run. {reasons}")


def _principal_components(
    train: pd.DataFrame, test: pd.DataFrame, most: int, before: str, after: str
) -> list[np.ndarray]:
    encoder = paper.paper_encoder(most, before, after)
    numbers = encoder[0].fit_transform(train)
    encoder[1].qubits = min(most, *numbers.shape)
    # Rounding keeps a cell's key the same under another number of BLAS threads, in most cases.
    return [
        np.asarray(part).round(9) for part in (encoder[1:].fit_transform(numbers), encoder.transform(test))
    ]


def _too_wide(components: int) -> str:
    return f"It needs more principal components than the data has, which is {components}."


def _truncation(scores: pd.DataFrame) -> str:
    if "truncation_error" not in scores:
        return ""
    kernels = ", ".join(scores.dropna(subset="truncation_error")["kernel"].unique())
    error = scores["truncation_error"].max()
    return f"max_bond truncated the states of {kernels} by up to about {error:.1g} in trace distance."


def _varying_settings(rows: list[Row]) -> list[str]:
    """A setting is part of the models' names if any one kernel ran with several values of it."""
    varying = []
    for setting in SETTINGS:
        values = {(row["kernel"], str(row[setting])) for row in rows if setting in row}
        if len(values) > len(dict(values)):
            varying.append(setting)
    return varying


def _is_pairs(entanglement: Any) -> bool:
    """Whether it is one layout, given as a list of pairs, and not a list of layouts."""
    entries = as_list(entanglement)
    return bool(entries) and all(isinstance(qubit, Integral) for entry in entries for qubit in as_list(entry))


def _layout_name(layout: Any) -> str | None:
    if layout is None:
        return None
    if isinstance(layout, CouplingMap):
        return f"coupling map {content_hash(str(layout))[:6]}"
    return str(getattr(layout, "name", layout))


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
