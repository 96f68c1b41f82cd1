"""Does a quantum kernel help on this table? Nested cross-validation, with equal budgets for both sides."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from qlab._base import metrics
from qlab._base.advice import spell
from qlab._base.checks import require_choice, require_count, require_memory, require_number
from qlab._base.display import as_html
from qlab._base.workers import map_tasks
from qlab.quantum import FidelityKernel, Kernel
from qlab.quantum.states import check_angles
from qlab.svm.candidates import EncodedFold, Model, Outcome, View, diagnose, shown_rows
from qlab.svm.encoding import Width, encode_views
from qlab.svm.folds import Fold
from qlab.svm.lineup import CEILING, SIDES, STORED, LineUp
from qlab.svm.problem import Problem, make_problem, read_labelled
from qlab.svm.tuning import TuningSet
from qlab.tables.labels import giveaway_note, harmless_class, require_positive

USUAL_RATE = 0.01
POWER_80 = (1.96 + 0.84) / 1.96  # the difference found with a power of 80%, over that found with 50%


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `compare` found. Print it for the table and the verdict in words.

    The models "quantum" and "classical" stand for whatever that side picked inside each training fold.
    "trees on all columns" and "qlab train", the model that this command stores, stand beside the verdict.
    """

    problem: Problem
    models: dict[str, Model]
    outcomes: dict[str, list[Outcome]]  # of each model in each fold
    metric: str  # the column that tuning maximised and the verdict rests on
    false_positive_rate: float
    giveaway: str  # names a column that alone gives the label away, if there is one

    @property
    def folds(self) -> list[Fold]:
        """Positions in the X that was given. Separate test rows are counted on from its last."""
        return self.problem.folds

    @property
    def caption(self) -> str:
        """What must be said beside any of these scores."""
        return f"Quantum kernels: simulator, {self.simulation}. {self.giveaway}".strip()

    @property
    def simulation(self) -> str:
        """The word "exact", or how far a kernel's `max_bond` has moved its states."""
        error = max(outcome.truncation_error for folds in self.outcomes.values() for outcome in folds)
        return f"truncated by about {error:.1g} in trace distance" if error else "exact"

    @cached_property
    def fold_table(self) -> pd.DataFrame:
        """One row for each fold and model: its setting, inner score and test scores."""
        records = []
        for fold in range(len(self.folds)):
            rows = {name: self._record(model, fold) for name, model in self.models.items()}
            for side in SIDES:
                picked = rows[self._pick(side, fold)]
                picked["picked"] = True
                trials = sum(model.trials for model in self.models.values() if model.side == side)
                setting = f"{picked['model']}, {picked['setting']}"
                records.append(picked | {"model": side, "setting": setting, "trials": trials})
            records += rows.values()
        table = pd.DataFrame(records).astype({"qubits": "Int64"}).drop(columns="f1_weighted")
        if self.problem.data.lacks_positive:
            table[["f1", self._detection]] = np.nan
        return table

    def _record(self, model: Model, fold: int) -> dict[str, Any]:
        outcome = self.outcomes[model.name][fold]
        truth, scores = self.problem.codes[self.folds[fold][1]], outcome.scores
        area, detected = metrics.ranking_scores(truth, scores, self.false_positive_rate)
        return {
            "fold": fold,
            "model": model.name,
            "side": model.side,
            "setting": outcome.setting,
            "trials": model.trials,
            "qubits": outcome.qubits,
            "inner_score": outcome.inner_score,
            "picked": False,
            **metrics.classification_scores(truth, scores.argmax(axis=1), scores.shape[1]),
            "roc_auc": area,
            self._detection: detected,
        }

    @cached_property
    def table(self) -> pd.DataFrame:
        """Means over the test folds. `low` and `high` bound `metric`; `picked` counts folds."""
        by_model = self.fold_table.groupby("model", sort=False)
        table = by_model[["accuracy", "balanced_accuracy", "f1", "roc_auc", self._detection]].mean()
        table.insert(0, "side", by_model["side"].first())
        table[["low", "high"]] = np.clip(
            [self._interval(self._right(name))[1:] for name in table.index], 0, 1
        )
        return table.join(by_model.agg({"trials": "first", "picked": "sum", "qubits": "max"}))

    def contrast(self, first: str = "quantum", second: str = "classical") -> tuple[float, float, float]:
        """How much better one model scores than another in `metric`, on the same test rows.

        Parameters
        ----------
        first, second : str
            Any two rows of `table`.

        Returns
        -------
        difference, low, high : float
            The difference, and the ends of its 95% interval.
        """
        gains = [ours - theirs for ours, theirs in zip(self._right(first), self._right(second), strict=True)]
        mean, low, high = self._interval(gains)
        return mean, max(low, -1.0), min(high, 1.0)

    @property
    def difference(self) -> float:
        """The quantum side's `metric` minus the classical side's."""
        return self.contrast()[0]

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `difference`."""
        return self.contrast()[1:]

    @property
    def verdict(self) -> Literal["quantum", "classical", "tie"]:
        """The side that is ahead, or "tie" if `interval` holds 0."""
        low, high = self.interval
        if low > 0:
            return "quantum"
        return "classical" if high < 0 else "tie"

    @property
    def detectable(self) -> float:
        """The smallest true difference that a run like this finds four times in five."""
        mean, low, high = self.contrast()
        return POWER_80 * max(high - mean, mean - low)

    @property
    def matrices(self) -> dict[str, np.ndarray]:
        """Each tuned kernel on at most 300 training rows of the last fold."""
        return {name: last.matrix for name, (*_, last) in self.outcomes.items() if last.matrix is not None}

    def diagnostics(self) -> pd.DataFrame:
        """How each tuned quantum kernel sees the rows, beside the tuned RBF kernel on the same angles."""
        train = self.folds[-1][0]
        codes = self.problem.codes[train][shown_rows(len(train))]
        kernels = {self.models[name]: K for name, K in self.matrices.items()}
        rbf_on = {model.view: K for model, K in kernels.items() if model.source == "rbf"}
        rows = {
            model.name: diagnose(K, rbf_on.get(model.view), codes, isinstance(model.source, FidelityKernel))
            for model, K in kernels.items()
            if model.side == "quantum" or model.source == "rbf"
        }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")

    def headline(self) -> str:
        """The verdict in a sentence, and the column that makes it worthless, if there is one."""
        quantum, classical = self.table.loc[list(SIDES), self.metric]
        mean, low, high = self.contrast()
        opening = "A tie" if self.verdict == "tie" else f"The {self.verdict} side wins"
        return (
            f"{opening}: {self.metric.replace('_', ' ')} is {quantum:.3f} for quantum kernels and "
            f"{classical:.3f} for classical models, a difference of {mean:+.3f} (95% interval {low:+.3f} to "
            f"{high:+.3f}). {self.giveaway}"
        ).strip()

    def caveats(self) -> list[str]:
        """What the verdict alone would hide."""
        sentences = [self._about_the_stored_model()] if STORED in self.models else []
        if self.verdict == "tie":
            smallest = self.detectable / POWER_80
            sentences.append(
                f"The smallest difference that this run could have seen is {smallest:.3f}. It would find a "
                f"true one of that size half the time, and one of {self.detectable:.3f} four times in five."
            )
        if self.verdict == "quantum" and "z" in self.models and self.contrast("quantum", "z")[1] <= 0:
            sentences.append("The Z map does about as well without entanglement, by a classical formula.")
        counts = np.bincount(self.problem.codes[self.problem.rows])
        guess = counts.max() / counts.sum() if self.metric == "accuracy" else 1 / len(counts)
        if self.table.loc[list(SIDES), "low"].max() <= guess:
            sentences.append("Neither side clearly beats always guessing the commonest class.")
        detection = f"detection at {100 * self.false_positive_rate:g}% false positives"
        for column, words in (self.metric, self.metric.replace("_", " ")), (self._detection, detection):
            trees, quantum, classical = self.table.loc[[CEILING, *SIDES], column]
            if trees > max(quantum, classical):
                sentences.append(
                    f"On average, boosted {CEILING} beat both sides in {words}: {trees:.3f} against "
                    f"{quantum:.3f} (quantum) and {classical:.3f} (classical)."
                )
        return sentences

    def _about_the_stored_model(self) -> str:
        mean, low, high = self.contrast(STORED, CEILING)
        sentence = (
            f"The model that qlab train would store scores {self.table.loc[STORED, self.metric]:.3f}, "
            f"which is {mean:+.3f} against boosted {CEILING} "
            f"(95% interval {low:+.3f} to {high:+.3f})."
        )
        classes = self.problem.data.classes
        if len(classes) > 2 and (harmless := harmless_class(classes)) is not None:
            sentence += (
                f" Here it tells all classes apart; the command sets them together against {harmless!r}, "
                "which qlab compare judges if you name it with --negative."
            )
        return sentence

    @property
    def notes(self) -> list[str]:
        """How the rows were used, and why a column of the table is empty."""
        on_the_sides = self.table[self.table["side"].isin(SIDES)]
        widths = " and ".join(map(str, sorted(set(on_the_sides["qubits"].dropna()))))
        kind = "Exact" if self.simulation == "exact" else "Truncated"
        work = f"{kind} simulation of {widths} qubits" if widths else "Your estimators"
        ours, theirs = self.table.loc[list(SIDES), "trials"]
        trials = (
            f"{ours} tuning trials a side" if ours == theirs else f"{ours} against {theirs} tuning trials"
        )
        folds = "1 fold" if len(self.folds) == 1 else f"each of {len(self.folds)} folds"
        notes = [f"{work} on {len(self.problem.rows):,} rows, with {trials} in {folds}."]
        notes += self.problem.data.notes
        if len(self.folds) == 1:
            notes.append("The intervals cover the choice of test rows alone, for the models as trained.")
        return notes + self._why_detection_is_empty()

    def _why_detection_is_empty(self) -> list[str]:
        if self.problem.data.lacks_positive:
            ways = " or ".join(spell(positive=label) for label in self.problem.data.classes)
            return [f"The classes' names do not tell which to detect. For F1 and detection, pass {ways}."]
        empty = self.fold_table.query("model == 'quantum'")[self._detection].isna().sum()
        if not empty:
            return []
        return [
            f"Detection at {100 * self.false_positive_rate:g}% false positives is left out in {empty} of "
            f"{len(self.folds)} test folds: it needs {np.ceil(1 / self.false_positive_rate):,.0f} negative "
            "rows in a fold, and a positive one. Use more rows or a higher rate."
        ]

    def summary(self) -> str:
        """The headline, the caveats and the notes, each on a line."""
        return "\n".join([self.headline(), *self.caveats(), *self.notes])

    def _short_table(self) -> pd.DataFrame:
        rate = f"at {100 * self.false_positive_rate:g}% FP"
        short = {"balanced_accuracy": "balanced", "roc_auc": "AUC", self._detection: rate, "f1": "F1"}
        table = self.table.drop(columns=["low", "high", "qubits"]).dropna(axis=1, how="all")
        return table.rename(columns=short).rename_axis(None)

    def __repr__(self) -> str:
        return f"{self._short_table().to_string(float_format='{:.3f}'.format)}\n\n{self.summary()}"

    def _repr_html_(self) -> str:
        return as_html(self._short_table(), self.summary().splitlines())

    @property
    def _detection(self) -> str:
        return f"detection_at_{100 * self.false_positive_rate:g}pct"

    def _pick(self, side: str, fold: int) -> str:
        names = [name for name, model in self.models.items() if model.side == side]
        return max(names, key=lambda name: self.outcomes[name][fold].inner_score)

    def _right(self, name: str) -> list[np.ndarray]:
        """For each fold, 1 for the test rows that a model got right, and 0 for the others."""
        require_choice("model", name, [*SIDES, *self.models])
        right = []
        for fold, (_, test) in enumerate(self.folds):
            scores = self.outcomes[self._pick(name, fold) if name in SIDES else name][fold].scores
            right.append(1.0 * (scores.argmax(axis=1) == self.problem.codes[test]))
        return right

    def _interval(self, values: list[np.ndarray]) -> tuple[float, float, float]:
        tested = [self.problem.codes[test] for _, test in self.folds]
        weights = [_class_weights(codes, self.metric)[codes] for codes in tested]
        independent = not self.problem.follows
        return metrics.cross_validation_interval(values, weights, self.folds, self.problem.units, independent)


def compare(
    X: Any,
    y: ArrayLike,
    qubits: Width = 7,
    encode: bool = True,
    seed: int = 0,
    *,
    X_test: Any = None,
    y_test: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    times: ArrayLike | None = None,
    positive: object = None,
    metric: str = "auto",
    false_positive_rate: float | None = None,
    folds: int = 5,
    repeats: int = 1,
    quantum: Any = None,
    classical: Any = None,
    also: Any = (),
    reps: int | None = None,
    entanglement: Any = None,
    max_rows: int = 5000,
    workers: int | None = None,
) -> Comparison:
    """Tune quantum and classical models alike, and test each side's pick on rows that it has not seen.

    Parameters
    ----------
    X : DataFrame or array-like
        Numbers, text, dates and empty cells. Where the columns can be a circuit's angles as they are, both
        sides try them too.
    y : array-like
        The class of each row. There may be at most 50 classes.
    qubits : int or "all"
        At most so many. "all" gives both sides the thermometer code of `make_classifier("all")`.
    encode : bool
        If False, the columns are the angles, and nothing else is tried.
    seed : int
        Decides the folds and the encoding, and so the whole result.
    X_test, y_test : array-like, optional
        Separate test rows, which take the place of the folds. Columns are matched by name.
    groups : array-like, optional
        A value for each row. A group stays within one fold, inner folds included.
    times : array-like, optional
        A number or a date for each row. Each period is tested after training on the earlier ones.
    positive : object, optional
        The class to detect, if the names do not tell. Among several, it is set against all others. Without
        one, F1 and detection are left empty.
    metric : {"auto", "accuracy", "balanced_accuracy"}
        What is tuned and judged. "auto" is accuracy unless a class has under half of an even share.
    false_positive_rate : float, optional
        The rate at which detection is measured; 0.01 by default. A rate of 1 in n needs n negative rows in
        a test fold.
    folds : int
        The number of outer folds.
    repeats : int
        How often the rows are dealt into folds. Two take twice as long, and narrow the intervals by a tenth
        to a quarter. Groups and times are dealt once.
    quantum, classical : list or dict, optional
        Each side's models, in place of the built-in ones: names, whatever `resolve_kernel` takes, or
        scikit-learn classifiers and searches. A dict names them. The side with fewer gets finer grids.
    also : list or dict
        Models that join the built-in ones. An estimator with a quantum kernel inside joins the quantum side.
    reps, entanglement : optional
        As in `feature_map`, for the named maps and for functions. Beyond 16 qubits the default is "linear",
        and on "all" also one repetition.
    max_rows : int
        Of a longer table, a sample of this size is used.
    workers : int, optional
        Threads; one a core by default.

    Returns
    -------
    Comparison
        With `verdict`, `difference`, `interval`, `table`, `fold_table`, `contrast()` and `diagnostics()`.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(60, 2))
    >>> compare(X, X[:, 0] > X[:, 1], encode=False, quantum="zz", classical="rbf", folds=2).verdict
    'tie'
    """
    require_count("folds", folds, 2)
    require_count("repeats", repeats)
    require_count("max_rows", max_rows, 20)
    seed = require_count("seed", seed, 0)
    require_choice("metric", metric, ("auto", "accuracy", "balanced_accuracy"))
    data = read_labelled(X, y, X_test, y_test, positive)
    rate = USUAL_RATE
    if false_positive_rate is not None:
        rate = require_number("false_positive_rate", false_positive_rate, 0, 1)
        if data.lacks_positive:
            require_positive(data.classes)
    problem = make_problem(data, groups, times, folds, repeats, max_rows, seed)
    frame, codes = data.frame.iloc[problem.rows], problem.codes[problem.rows]
    if metric == "auto":
        metric = "balanced_accuracy" if metrics.balancing_weights(codes).max() > 2 else "accuracy"

    if not encode:
        qubits = check_angles(frame, frame.shape[1]).shape[1]
    elif str(qubits).lower() == "all":
        qubits = "all"
    else:
        qubits = min(require_count('qubits, if not "all",', qubits), problem.width)
    line_up = LineUp(problem, qubits, encode, reps, entanglement)
    models = line_up.models(quantum, classical, also)
    outcomes = _run(models, line_up, metric, workers)
    by_name = {model.name: model for model in models}
    return Comparison(problem, by_name, outcomes, metric, rate, giveaway_note(frame, codes))


def _run(models: list[Model], line_up: LineUp, metric: str, workers: int | None) -> dict[str, list[Outcome]]:
    """The outcome of each model in each fold."""
    folds, rows = line_up.problem.folds, len(line_up.problem.rows)
    states = [model.source.state_bytes(rows) for model in models if isinstance(model.source, Kernel)]
    task_bytes = (20 if line_up.qubits == "all" else 12) * rows**2 + max(states, default=0)
    require_memory(task_bytes, f"Comparing {rows:,} rows", "Use fewer qubits, or a lower max_rows.")

    encode = partial(_encode_fold, line_up, {model.view for model in models}, metric)
    encoded = map_tasks(encode, folds, "Encoding", workers=workers)
    # The classical side's trees may see all columns already, and then stand in for the ceiling.
    ceiling = next(model for model in models if model.view == "columns")
    distinct = [model for model in models if model.name != CEILING or model is ceiling]
    tasks = list(product(range(len(folds)), distinct))

    def run(task: tuple[int, Model]) -> Outcome:
        fold, model = task
        return model.run(folds[fold], encoded[fold])

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        finished = map_tasks(run, tasks, "Comparing", workers=workers, bytes_per_task=task_bytes)
    outcomes = {model.name: finished[place :: len(distinct)] for place, model in enumerate(distinct)}
    return outcomes | {CEILING: outcomes[ceiling.name]}


def _class_weights(codes: np.ndarray, metric: str) -> np.ndarray:
    return np.ones(codes.max() + 1) if metric == "accuracy" else metrics.balancing_weights(codes)


def _encode_fold(line_up: LineUp, wanted: set[View], metric: str, fold: Fold) -> dict[View, EncodedFold]:
    """The encoder learns from labels, so for tuning it learns again, from rows that no inner fold tests."""
    train, test = fold
    codes = line_up.problem.codes
    weights = _class_weights(codes[train], metric)
    tuned, inner, learning = line_up.problem.splitter.for_tuning(train, learns=line_up.encode)
    final = _views(line_up, wanted, np.concatenate([train, test]), np.arange(len(train)))
    encoded = {}
    for view, angles in _views(line_up, wanted, tuned, learning).items():
        sample = TuningSet(angles, codes[tuned], inner, weights[codes[tuned]])
        training, testing = np.split(final[view], [len(train)])
        encoded[view] = EncodedFold(
            sample, training, testing, codes[train], weights[codes[train]], codes.max() + 1
        )
    return encoded


def _views(line_up: LineUp, wanted: set[View], rows: np.ndarray, learning: np.ndarray) -> dict[Any, Any]:
    """These rows in each view, with whatever is learnt coming from `rows[learning]` alone."""
    problem, frame = line_up.problem, line_up.problem.data.frame.iloc[rows]
    if not line_up.encode:
        return dict.fromkeys(wanted, frame.to_numpy(float))
    widths: set[Any] = wanted - {"columns", "given", "table"}
    unmixed = problem.width if line_up.qubits == "all" else line_up.qubits
    views = encode_views(frame, problem.codes[rows], learning, widths, unmixed, problem.splitter.seed)
    if problem.raw is not None:
        views["raw"] = problem.raw[rows]
    if "given" in wanted:
        views["given"] = frame.to_numpy(float)
    return views
