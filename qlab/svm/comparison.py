"""Does a quantum kernel help on this table? Nested cross-validation, with equal budgets for both sides."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_scalar

from qlab._base.checks import require_memory
from qlab._base.workers import run_tasks
from qlab.quantum.states import state_bytes
from qlab.svm import contenders
from qlab.svm.contenders import CEILING, CLASSICAL, QUANTUM, WIDE, BoostedTrees, Fitted, Model
from qlab.svm.encoding import Projection
from qlab.svm.folds import Fold, never_tested, stratified_sample
from qlab.svm.problem import Problem, pose
from qlab.svm.scaling import ColumnScaler
from qlab.svm.scoring import balancing_weights, fold_scores
from qlab.svm.tuning import INNER_FOLDS, TUNING_ROWS, TuningSet, best_trial
from qlab.svm.verdict import SIDES, Comparison

MAX_QUBITS = 16
METRICS = ("accuracy", "balanced_accuracy")

Views = dict[str, np.ndarray]


class EncodedFold(NamedTuple):
    """One outer fold, as every model gets it. The views hold the training rows, then the test rows."""

    tuning: dict[str, TuningSet]
    views: Views
    codes: np.ndarray  # of the training rows


class Outcome(NamedTuple):
    trials: int
    inner_score: float
    fitted: Fitted


def compare(
    X: Any,
    y: ArrayLike,
    qubits: int = 7,
    encode: bool = True,
    seed: int = 0,
    *,
    groups: ArrayLike | None = None,
    times: ArrayLike | None = None,
    positive: object = None,
    metric: str = "auto",
    folds: int = 5,
    repeats: int = 2,
    quantum: Sequence[str | QuantumCircuit] | None = None,
    classical: Sequence[str] | None = None,
    reps: int = 2,
    entanglement: str = "full",
    max_rows: int = 5000,
    workers: int | None = None,
) -> Comparison:
    """Tune quantum and classical models alike, and test each side's pick on rows that it has not seen.

    X may hold numbers, text, dates and empty cells. With `encode=False` its columns are the angles, one a
    qubit. `groups` keeps related rows in one fold, and `times` tests on later rows only; with neither, the
    rows are dealt into folds `repeats` times. `metric="auto"` is accuracy or, if a class has under half of
    an even share, balanced accuracy. `quantum` and `classical` list the models of each side. Of a table
    longer than `max_rows`, a sample is used.
    """
    counts = (
        ("qubits", qubits, 1),
        ("folds", folds, 2),
        ("repeats", repeats, 1),
        ("seed", seed, 0),
        ("max_rows", max_rows, 20),
    )
    for name, value, least in counts:
        check_scalar(value, name, (int, np.integer), min_val=least)
    if metric not in ("auto", *METRICS):
        raise ValueError(f"Unknown metric {metric!r}. Choose from auto, {', '.join(METRICS)}.")
    problem = pose(
        X,
        y,
        encode=encode,
        groups=groups,
        times=times,
        positive=positive,
        folds=folds,
        repeats=repeats,
        max_rows=max_rows,
        seed=seed,
    )
    qubits = min(qubits, problem.width) if encode else problem.frame.shape[1]
    if qubits > MAX_QUBITS:
        cause = "qubits is" if encode else "with encode=False each column is a qubit, and X has"
        raise ValueError(f"A comparison takes at most {MAX_QUBITS} qubits; {cause} {qubits}.")
    task_bytes = 12 * len(problem.rows) ** 2 + state_bytes(len(problem.rows), qubits)
    require_memory(task_bytes, f"Comparing {len(problem.rows):,} rows on {qubits} qubits")

    reduced = encode and problem.width > qubits
    models = _line_up(quantum, classical, qubits, encode, reduced, reps, entanglement, seed)
    codes = problem.codes[problem.rows]
    if metric == "auto":
        metric = "balanced_accuracy" if balancing_weights(codes).max() > 2 else "accuracy"
    weights = _class_weights(metric, codes)

    run = partial(run_tasks, workers=workers, prefer="threads")
    encoded = dict(run(partial(_encode_fold, problem, qubits, encode, seed), problem.folds, "Encoding"))
    # Where no column was dropped, the trees already see them all.
    ceiling = [] if not reduced and "trees" in (model.name for model in models) else [_ceiling(seed)]
    tasks = [(index, model) for index in range(len(encoded)) for model in (*ceiling, *models)]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        finished = dict(
            run(
                lambda task: _try(task[1], encoded[task[0]], weights),
                tasks,
                "Comparing",
                bytes_per_task=task_bytes,
            )
        )
    outcomes: list[dict[str, Outcome]] = [{} for _ in encoded]
    for position, (index, model) in enumerate(tasks):
        outcomes[index][model.name] = finished[position]
    note = (
        f"Exact simulation of {qubits} qubits on {len(problem.rows):,} rows, in {len(encoded)} folds with "
        f"{sum(outcomes[0][model.name].trials for model in models) // 2} tuning trials a side in each."
    )
    return _gather(problem, models, outcomes, metric, [note, *problem.notes])


def _class_weights(metric: str, codes: np.ndarray) -> np.ndarray:
    return balancing_weights(codes) if metric == "balanced_accuracy" else np.ones(codes.max() + 1)


def _ceiling(seed: int) -> Model:
    return BoostedTrees(CEILING, "ceiling", "columns", seed)


def _line_up(
    quantum: Sequence[str | QuantumCircuit] | None,
    classical: Sequence[str] | None,
    qubits: int,
    encode: bool,
    reduced: bool,
    reps: int,
    entanglement: str,
    seed: int,
) -> list[Model]:
    """Both sides' models. Those on the wide encoding join only if the narrow one had to drop something."""
    sides: list[list[Any]] = []
    for chosen, known in (quantum, QUANTUM), (classical, CLASSICAL):
        default = [name for name in known if reduced or name not in WIDE]
        sides.append(default if chosen is None else [chosen] if isinstance(chosen, str) else list(chosen))
    ours = [contenders.quantum_model(choice, qubits, reps, entanglement) for choice in sides[0]]
    theirs = [contenders.classical_model(name, seed) for name in sides[1]]
    if len(ours) != len(theirs) or not ours:
        raise ValueError(
            f"Equal budgets need as many quantum as classical models; got {len(ours)} and {len(theirs)}."
        )
    models: list[Model] = [*ours, *theirs]
    names = [*SIDES, CEILING, "guess", *(model.name for model in models)]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"Each model needs a name of its own; {min(repeated)!r} is used twice.")
    if not encode and any(model.view == "wide" for model in models):
        raise ValueError(f"{' and '.join(WIDE)} need an encoding of their own, so they need encode=True.")
    return models


def _encode_fold(problem: Problem, qubits: int, encode: bool, seed: int, fold: Fold) -> EncodedFold:
    """The encoder learns from labels, so for tuning it learns again, from rows that no inner fold tests."""
    train, test = fold

    def views(rows: np.ndarray, learning: np.ndarray) -> Views:
        frame, codes = problem.frame.iloc[rows], problem.codes[rows][learning]
        if not encode:
            return dict.fromkeys(("angles", "columns"), frame.to_numpy())
        scaler = ColumnScaler()
        learnt = scaler.fit_read(frame.iloc[learning], codes, seed)
        columns = scaler.read(frame)
        columns[learning] = learnt
        angles = Projection(learnt, codes, qubits, False, seed)(columns)
        wide = Projection(learnt, codes, qubits * (qubits + 1) // 2, True, seed)(columns)
        # A column that varies in the table may be constant in this fold; its qubit then rests.
        angles = np.pad(angles, [(0, 0), (0, qubits - angles.shape[1])])
        return {"angles": angles, "wide": wide, "columns": columns if columns.shape[1] else angles}

    tuned = train[stratified_sample(problem.codes[train], TUNING_ROWS, seed)]
    inner = problem.splitter.split(tuned, INNER_FOLDS)
    if encode and problem.splitter.times is None:  # in time order, the first period is never tested anyway
        inner = inner[1:]
    inner_views = views(tuned, never_tested(inner) if inner else np.arange(len(tuned)))
    return EncodedFold(
        {name: TuningSet(view, problem.codes[tuned], inner) for name, view in inner_views.items()},
        views(np.concatenate([train, test]), np.arange(len(train))),
        problem.codes[train],
    )


def _try(model: Model, fold: EncodedFold, weights: np.ndarray) -> Outcome:
    scores = model.tune(fold.tuning[model.view], weights)
    train, test = np.split(fold.views[model.view], [len(fold.codes)])
    return Outcome(scores.size, scores.max(), model.fit(best_trial(scores), train, fold.codes, test, weights))


def _gather(
    problem: Problem,
    models: list[Model],
    outcomes: list[dict[str, Outcome]],
    metric: str,
    notes: list[str],
) -> Comparison:
    records, row_weights = [], []
    right: dict[str, list[np.ndarray]] = {}
    for index, (found, (train, test)) in enumerate(zip(outcomes, problem.folds, strict=True)):
        truth, picks, entries = problem.codes[test], [], []
        for side in SIDES:
            names = [model.name for model in models if model.side == side]
            picks.append(max(names, key=lambda name: found[name].inner_score))
            pick = found[picks[-1]]
            trials = sum(found[name].trials for name in names)
            fitted = pick.fitted._replace(setting=f"{picks[-1]}, {pick.fitted.setting}")
            entries.append((side, side, Outcome(trials, pick.inner_score, fitted)))
        entries += [(model.name, model.side, found[model.name]) for model in models]
        entries.append((CEILING, "ceiling", found[CEILING if CEILING in found else "trees"]))
        for name, side, (trials, inner_score, fitted) in entries:
            right.setdefault(name, []).append(fitted.scores.argmax(axis=1) == truth)
            about = {"fold": index, "model": name, "side": side, "setting": fitted.setting, "trials": trials}
            chosen = {"inner_score": inner_score, "picked": name in (*SIDES, *picks)}
            records.append(about | chosen | fold_scores(truth, fitted.scores))
        row_weights.append(_class_weights(metric, truth)[truth])
        right.setdefault("guess", []).append(truth == np.bincount(problem.codes[train]).argmax())
    last, train = outcomes[-1], problem.folds[-1][0]
    return Comparison(
        pd.DataFrame(records),
        metric,
        notes,
        problem.folds,
        right,
        row_weights,
        {name: fitted.matrix for name, (_, _, fitted) in last.items() if fitted.matrix is not None},
        np.array(problem.classes)[problem.codes[train][contenders.shown_rows(len(train))]],
    )
