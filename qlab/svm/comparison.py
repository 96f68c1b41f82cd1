"""Does a quantum kernel help on this table? Nested cross-validation, with equal budgets for both sides."""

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
from qlab._base.checks import require_choice, require_count, require_memory, require_number
from qlab._base.workers import map_tasks
from qlab.quantum import FidelityKernel, Kernel, diagnostics
from qlab.quantum.states import check_angles
from qlab.svm import candidates
from qlab.svm.candidates import CEILING, SIDES, EncodedFold, Model, Outcome, View
from qlab.svm.encoding import Width, encode_views
from qlab.svm.folds import Fold
from qlab.svm.problem import Problem, make_problem
from qlab.svm.tuning import TuningSet
from qlab.tables.labels import giveaway_note

POWER_80 = (1.96 + 0.84) / 1.96  # the difference found with a power of 80%, over that found with 50%


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """`print` it for the verdict in words and the table.

    The models "quantum" and "classical" stand for whatever that side picked inside each training fold.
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
        return f"Quantum kernels: simulator, exact. {self.giveaway}".strip()

    @cached_property
    def fold_table(self) -> pd.DataFrame:
        """One row for each fold and model: its setting, inner score and test scores."""
        records = []
        for fold, (_, test) in enumerate(self.folds):
            truth, rows = self.problem.codes[test], {}
            for name, model in self.models.items():
                inner_score, setting, scores, _, qubits = self.outcomes[name][fold]
                row = {"fold": fold, "model": name, "side": model.side, "setting": setting}
                row |= {"trials": model.trials, "qubits": qubits, "inner_score": inner_score}
                row |= {"picked": name == self._pick(model.side, fold) and model.side in SIDES}
                row |= metrics.classification_scores(truth, scores.argmax(axis=1), scores.shape[1])
                row["roc_auc"], row[self._detection] = metrics.ranking_scores(
                    truth, scores, self.false_positive_rate
                )
                rows[name] = row
            for side in SIDES:
                picked = rows[self._pick(side, fold)]
                trials = sum(model.trials for model in self.models.values() if model.side == side)
                setting = f"{picked['model']}, {picked['setting']}"
                records.append(picked | {"model": side, "setting": setting, "trials": trials})
            records += rows.values()
        return pd.DataFrame(records).astype({"qubits": "Int64"}).drop(columns="f1_weighted")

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
        """How much better `first` scores than `second` in `metric`, and the ends of the 95% interval."""
        gains = [ours - theirs for ours, theirs in zip(self._right(first), self._right(second), strict=True)]
        mean, low, high = self._interval(gains)
        return mean, max(low, -1.0), min(high, 1.0)

    @property
    def difference(self) -> float:
        return self.contrast()[0]

    @property
    def interval(self) -> tuple[float, float]:
        return self.contrast()[1:]

    @property
    def verdict(self) -> Literal["quantum", "classical", "tie"]:
        low, high = self.interval
        return "quantum" if low > 0 else "classical" if high < 0 else "tie"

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
        train, rows = self.folds[-1][0], {}
        codes = self.problem.codes[train][candidates.shown_rows(len(train))]
        kernels = {self.models[name]: K for name, K in self.matrices.items()}
        rbf_on = {model.view: K for model, K in kernels.items() if model.source in ("rbf", "rbf wide")}
        for model, K in kernels.items():
            if model.side == "quantum" or model.source in ("rbf", "rbf wide"):
                rbf, is_fidelity = rbf_on.get(model.view), isinstance(model.source, FidelityKernel)
                difference = np.nan if rbf is None else diagnostics.geometric_difference(rbf, K)
                rows[model.name] = {
                    "label_alignment": diagnostics.target_alignment(K, codes),
                    "rbf_similarity": np.nan if rbf is None else diagnostics.centred_alignment(K, rbf),
                    "geometric_difference": difference,
                    "effective_rank": diagnostics.effective_rank(K),
                    "spread": diagnostics.off_diagonal_spread(K),
                    "shots_needed": diagnostics.shots_needed(K) if is_fidelity else np.nan,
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
        sentences = []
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

    @property
    def notes(self) -> list[str]:
        """How the rows were used."""
        widths = " and ".join(map(str, sorted(set(self.table["qubits"].dropna()))))
        work = f"Exact simulation of {widths} qubits" if widths else "Your estimators"
        ours, theirs = self.table.loc[list(SIDES), "trials"]
        trials = (
            f"{ours} tuning trials a side" if ours == theirs else f"{ours} against {theirs} tuning trials"
        )
        folds = "1 fold" if len(self.folds) == 1 else f"each of {len(self.folds)} folds"
        notes = [f"{work} on {len(self.problem.rows):,} rows, with {trials} in {folds}.", *self.problem.notes]
        sizes = np.bincount(self.problem.codes[self.folds[0][1]])
        negatives = sizes[0] if len(sizes) <= 2 else sizes.sum() - sizes.max()
        if negatives < (needed := 1 / self.false_positive_rate):
            notes.append(
                f"A test fold has only about {negatives} negative rows, and a false-positive rate of "
                f"{100 * self.false_positive_rate:g}% needs {np.ceil(needed):,.0f}. So detection is measured "
                "at no false positive, and is optimistic."
            )
        return notes

    def summary(self) -> str:
        return "\n".join([self.headline(), *self.caveats(), *self.notes])

    def __repr__(self) -> str:
        rate = f"at {100 * self.false_positive_rate:g}% FP"
        short = {"balanced_accuracy": "balanced", "roc_auc": "AUC", self._detection: rate, "f1": "F1"}
        table = self.table.drop(columns=["low", "high", "qubits"]).rename(columns=short).rename_axis(None)
        return f"{table.to_string(float_format='{:.3f}'.format)}\n\n{self.summary()}"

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
        problem = self.problem
        return metrics.cross_validation_interval(values, weights, self.folds, problem.units, problem.shuffled)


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
    false_positive_rate: float = 0.01,
    folds: int = 5,
    repeats: int = 2,
    quantum: Any = None,
    classical: Any = None,
    also: Any = (),
    reps: int | None = None,
    entanglement: Any = None,
    max_rows: int = 5000,
    workers: int | None = None,
) -> Comparison:
    """Tune quantum and classical models alike, and test each side's pick on rows that it has not seen.

    X may hold numbers, text, dates and empty cells. Where its columns can be a circuit's angles as they are,
    both sides try them too, and with `encode=False` only them.

    qubits: at most so many, or "all" for the encoding, circuit and loss of `make_classifier("all")`.
    X_test, y_test: separate test rows, in place of the folds.
    groups, times: keep related rows in one fold, or test on later rows only. With neither, the rows are
        dealt into folds `repeats` times.
    metric: "auto" is accuracy or, if a class has under half of an even share, balanced accuracy.
    quantum, classical: each side's models: names, whatever `sweep` takes as a kernel, or scikit-learn
        classifiers. Those in `also` join the built-in ones. The side with fewer gets finer grids.
    reps, entanglement: of the built-in maps and of functions. By default 2 and "full", but
        "linear" beyond 16 qubits, and 1 and "linear" on "all".
    max_rows: of a longer table, a sample is used.
    """
    require_count("folds", folds, 2)
    require_count("repeats", repeats)
    require_count("max_rows", max_rows, 20)
    seed = require_count("seed", seed, 0)
    require_choice("metric", metric, ("auto", "accuracy", "balanced_accuracy"))
    rate = require_number("false_positive_rate", false_positive_rate, 0, 1)
    splitting: dict[str, Any] = {"groups": groups, "times": times, "folds": folds, "repeats": repeats}
    problem = make_problem(X, y, X_test, y_test, positive=positive, max_rows=max_rows, seed=seed, **splitting)
    frame, codes = problem.frame.iloc[problem.rows], problem.codes[problem.rows]
    if metric == "auto":
        metric = "balanced_accuracy" if metrics.balancing_weights(codes).max() > 2 else "accuracy"

    if not encode:
        qubits = check_angles(frame, frame.shape[1]).shape[1]
        problem.raw = None  # they are tried in place of the encoding, not beside it
    elif str(qubits).lower() == "all":
        qubits = "all"
    else:
        qubits = min(require_count('qubits, if not "all",', qubits), problem.width)
    ours, theirs = candidates.choose(quantum, classical, also, qubits, problem.width if encode else 0)
    models = candidates.line_up(problem, ours, theirs, qubits, reps, entanglement)
    for model in models:
        if not encode and model.view not in (qubits, "columns"):
            raise ValueError(f"X has {qubits} columns, but the circuit {model.name!r} takes {model.view}.")
    # Trees on all columns are reported beside the verdict. The classical side's may already be just those.
    stand_in = next((model for model in models if model.view == "columns"), None)
    trials = stand_in.trials if stand_in else candidates.TRIALS
    ceiling = candidates.BoostedTrees(CEILING, "ceiling", "trees", "columns", trials, seed=seed)

    states = [model.source.state_bytes(len(frame)) for model in models if isinstance(model.source, Kernel)]
    task_bytes = (20 if qubits == "all" else 12) * len(frame) ** 2 + max(states, default=0)
    require_memory(task_bytes, f"Comparing {len(frame):,} rows", "Use fewer qubits, or a lower max_rows.")
    run = partial(map_tasks, workers=workers)
    widths = {model.view for model in models} - {"columns"} if encode else set()
    encoded = run(partial(_encode_fold, problem, widths, qubits, metric), problem.folds, "Encoding")
    tasks = list(product(models if stand_in else [ceiling, *models], encoded))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        finished = run(lambda task: task[0].run(task[1]), tasks, "Comparing", bytes_per_task=task_bytes)
    outcomes: dict[str, list[Outcome]] = {}
    for (model, _), outcome in zip(tasks, finished, strict=True):
        outcomes.setdefault(model.name, []).append(outcome)
    outcomes[CEILING] = outcomes[(stand_in or ceiling).name]
    by_name = {model.name: model for model in [*models, ceiling]}
    return Comparison(problem, by_name, outcomes, metric, rate, giveaway_note(frame, codes))


def _class_weights(codes: np.ndarray, metric: str) -> np.ndarray:
    return np.ones(codes.max() + 1) if metric == "accuracy" else metrics.balancing_weights(codes)


def _encode_fold(
    problem: Problem, widths: set[Any], qubits: Any, metric: str, fold: Fold
) -> dict[View, EncodedFold]:
    """The encoder learns from labels, so for tuning it learns again, from rows that no inner fold tests."""
    (train, test), codes, splitter = fold, problem.codes, problem.splitter

    def encoded(rows: np.ndarray, learning: np.ndarray) -> dict[Any, np.ndarray]:
        if not widths:
            return dict.fromkeys([qubits, "columns"], check_angles(problem.frame.iloc[rows], qubits))
        unmixed = problem.width if qubits == "all" else qubits
        views = encode_views(problem.frame.iloc[rows], codes[rows], learning, widths, unmixed, splitter.seed)
        return views if problem.raw is None else views | {"raw": problem.raw[rows]}

    tuned, inner, learning = splitter.for_tuning(train, learns=bool(widths))
    weights, classes = _class_weights(codes[train], metric), codes.max() + 1
    final, folds = encoded(np.concatenate([train, test]), np.arange(len(train))), {}
    for view, angles in encoded(tuned, learning).items():
        sample = TuningSet(angles, codes[tuned], inner, weights[codes[tuned]])
        rows = np.split(final[view], [len(train)])
        folds[view] = EncodedFold(sample, rows[0], rows[1], codes[train], weights[codes[train]], classes)
    return folds
