"""Does a quantum kernel help on this table? Nested cross-validation, with equal budgets for both sides."""

import warnings
from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from qlab._base.checks import require_count, require_memory
from qlab._base.metrics import balancing_weights
from qlab._base.workers import run_tasks
from qlab.quantum.states import check_angles
from qlab.svm import candidates
from qlab.svm.candidates import BoostedTrees, EncodedFold, KernelModel, Model, Outcome, UsersEstimator
from qlab.svm.circuits import QUANTUM, Choice, as_list, read_choices
from qlab.svm.encoding import encode_views
from qlab.svm.folds import Fold
from qlab.svm.problem import Problem, make_problem
from qlab.svm.results import CEILING, SIDES, Comparison
from qlab.svm.tuning import TuningSet

CLASSICAL = ("rbf", "linear", "polynomial", "sigmoid", "trees", "rbf wide")
WIDE = ("packed", "rbf wide")
RBF = partial(candidates.classical_widths, "rbf")
MOST_RAW_COLUMNS = 2000
METRICS = ("accuracy", "balanced_accuracy")
FULLY_ENTANGLED = 16  # qubits; beyond them, only circuits of near neighbours can be simulated in good time

Views = dict[str, tuple[Any, bool]]  # for each name: the number of angles, and whether they are mixed


def compare(
    X: Any,
    y: ArrayLike,
    qubits: int | Literal["all"] = 7,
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
    both sides try them too, and with `encode=False` only them. `qubits="all"` leaves no column out.

    X_test, y_test: separate test rows, in place of the folds.
    groups, times: keep related rows in one fold, or test on later rows only. With neither, the rows are
        dealt into folds `repeats` times.
    metric: "auto" is accuracy or, if a class has under half of an even share, balanced accuracy.
    quantum, classical: each side's models: names, whatever `sweep` takes as a kernel, or scikit-learn
        classifiers. Those in `also` join the built-in ones. The side with fewer gets finer grids.
    reps, entanglement: of the built-in maps and of functions. By default 2 and "full"; beyond 16 qubits
        2 and "linear", and with `qubits="all"` 1 and "linear".
    max_rows: of a longer table, a sample is used.
    """
    for name, value, least in ("folds", folds, 2), ("repeats", repeats, 1), ("max_rows", max_rows, 20):
        require_count(name, value, least)
    seed = require_count("seed", seed, 0)
    if qubits != "all":
        require_count("qubits", qubits)
    if metric not in ("auto", *METRICS):
        raise ValueError(f"Unknown metric {metric!r}. Choose from auto, {', '.join(METRICS)}.")
    if not (isinstance(false_positive_rate, Real) and 0 < false_positive_rate < 1):
        raise ValueError(
            f"false_positive_rate must be between 0 and 1, as 0.01 is; got {false_positive_rate!r}."
        )
    splitting: dict[str, Any] = {"groups": groups, "times": times, "folds": folds, "repeats": repeats}
    problem = make_problem(X, y, X_test, y_test, positive=positive, max_rows=max_rows, seed=seed, **splitting)
    raw = _raw_columns(problem, encode)
    if raw is not None and not encode:
        qubits = raw.shape[1]
    elif qubits != "all":
        qubits = min(qubits, problem.width)
    is_wide = qubits == "all" or qubits > FULLY_ENTANGLED
    shape = {
        "qubits": qubits,
        "reps": (1 if qubits == "all" else 2) if reps is None else reps,
        "entanglement": entanglement or ("linear" if is_wide else "full"),
    }
    sides = _choose(quantum, classical, also, qubits, packs=not is_wide and encode and problem.width > qubits)
    models, views = _line_up(*sides, shape, problem, raw, encode, seed)
    models = _even_budgets(models, problem.notes)

    codes = problem.codes[problem.rows]
    if metric == "auto":
        metric = "balanced_accuracy" if balancing_weights(codes).max() > 2 else "accuracy"
    run = partial(run_tasks, workers=workers, prefer="threads")
    encoded = dict(run(partial(_encode_fold, problem, views, raw, metric), problem.folds, "Encoding"))
    for model in models:
        if qubits == "all" and isinstance(model, KernelModel) and model.view == "angles":
            # The all-columns classifier is trained by least squares, which needs a valid kernel.
            model.loss = "hinge" if model.name == "sigmoid" else "squared"
            if model.side == "quantum":
                model.qubits = max(fold.train["angles"].shape[1] for fold in encoded.values())

    # Where the classical side's trees see every column, they are the ceiling too.
    ceiling = BoostedTrees(CEILING, "ceiling", "columns" if encode else "raw", seed)
    stand_in = next((m for m in models if isinstance(m, BoostedTrees) and m.view == ceiling.view), ceiling)
    tried = [ceiling, *models] if stand_in is ceiling else models
    tasks = [(model, encoded[fold]) for model in tried for fold in range(len(encoded))]
    task_bytes = 12 * len(codes) ** 2 + max(model.state_bytes for model in models)
    require_memory(task_bytes, f"Comparing {len(codes):,} rows", "Use fewer qubits, or a lower max_rows.")
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        finished = dict(run(lambda task: task[0].run(task[1]), tasks, "Comparing", bytes_per_task=task_bytes))
    outcomes: dict[str, list[Outcome]] = {model.name: [] for model in tried}
    for position, (model, _) in enumerate(tasks):
        outcomes[model.name].append(finished[position])
    outcomes[CEILING], ceiling.trials = outcomes[stand_in.name], stand_in.trials
    return _gather(problem, [*models, ceiling], outcomes, metric, float(false_positive_rate))


def _raw_columns(problem: Problem, encode: bool) -> np.ndarray | None:
    """The columns that vary, if all are numbers without gaps. With `encode=False` all columns must be."""
    frame = problem.frame
    if not encode:
        return check_angles(frame, frame.shape[1])
    if any(dtype.kind not in "biuf" for dtype in frame.dtypes) or frame.shape[1] > MOST_RAW_COLUMNS:
        return None
    values = frame.to_numpy(float, na_value=np.nan)
    return values[:, np.ptp(values, axis=0) > 0] if np.isfinite(values).all() else None


def _choose(quantum: Any, classical: Any, also: Any, qubits: Any, packs: bool) -> tuple[list[Choice], ...]:
    """Each side's choices. The packed map and its twin join where one angle a qubit would drop something."""
    if quantum is None:
        quantum = ["z", "zz"] if qubits == "all" else [name for name in QUANTUM if packs or name != "packed"]
    ours = read_choices(quantum, QUANTUM, "quantum")
    if classical is None:
        packed = any(choice.built_in and choice.source == "packed" for choice in ours)
        classical = (
            ["rbf", "trees"] if qubits == "all" else [n for n in CLASSICAL if packed or n != "rbf wide"]
        )
    theirs = read_choices(classical, CLASSICAL, "classical")
    if isinstance(also, Mapping) or as_list(also):
        for choice in read_choices(also, (*QUANTUM, *CLASSICAL), "also"):
            is_ours = not hasattr(choice.source, "fit") or type(choice.source).__module__.startswith("qlab.")
            (ours if (choice.source in QUANTUM if choice.built_in else is_ours) else theirs).append(choice)
    names = [*SIDES, CEILING, "guess", *(choice.name for choice in ours + theirs)]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"Each model needs a name of its own; {min(repeated)!r} is used twice.")
    return ours, theirs


def _line_up(
    quantum: list[Choice],
    classical: list[Choice],
    shape: dict[str, Any],
    problem: Problem,
    raw: np.ndarray | None,
    encode: bool,
    seed: int,
) -> tuple[list[Model], Views]:
    """The models, and the views that they need. What a user's circuit sees, an RBF kernel sees too."""
    qubits, all_columns = shape["qubits"], shape["qubits"] == "all"
    if (all_columns or not encode) and any(c.built_in and c.source in WIDE for c in quantum + classical):
        raise ValueError(f"{' and '.join(WIDE)} need encode=True and a number of qubits.")
    kernels = {
        choice.name: choice.kernel(
            **shape | ({"reps": 1} if choice.built_in and choice.source in WIDE else {})
        )
        for choice in quantum
        if not hasattr(choice.source, "fit") and not (all_columns and choice.settings)
    }
    shared = qubits  # the number of angles that the classical side gets
    if encode and not all_columns and kernels and not any(choice.built_in for choice in quantum):
        shared = next(iter(kernels.values())).num_features
    main = "angles" if encode else "raw"
    views: Views = {main: (shared, not all_columns and shared > problem.width)} if encode else {}
    raw_width = raw.shape[1] if raw is not None and encode else None

    models: list[Model] = []
    twins: dict[str, Model] = {}
    for choice in quantum + classical:
        name, source, side = choice.name, choice.source, SIDES[not any(choice is each for each in quantum)]
        view, angles = main, kernels[name].num_features if name in kernels else shared
        if choice.built_in and source in WIDE:
            angles = kernels["packed"].num_features if "packed" in kernels else qubits * (qubits + 1) // 2
            view, views["wide"] = "wide", (angles, True)
        elif angles != shared:
            if not encode:
                raise ValueError(f"X has {shared} columns, but the circuit {name!r} has {angles} parameters.")
            view = f"{angles} angles"
            views[view] = angles, angles > problem.width
            problem.notes.append(f"All {angles} parameters of {name!r} take data.")
            twins[view] = KernelModel(f"rbf on {view}", "classical", view, RBF, angles == raw_width)
        if hasattr(source, "fit"):
            models.append(UsersEstimator(name, side, view, source, seed))
        elif side == "quantum" and name in kernels:
            kernel = kernels[name]
            widths = partial(candidates.quantum_widths, kernel)
            size = {"qubits": kernel.circuit.num_qubits, "state_bytes": kernel.state_bytes(len(problem.rows))}
            models.append(KernelModel(name, side, view, widths, angles == raw_width, **size))
        elif side == "quantum":
            models.append(KernelModel(name, side, view, partial(_on_every_angle, choice, shape)))
        elif not choice.built_in:
            raise ValueError(f"classical must hold names or scikit-learn classifiers; {name!r} is neither.")
        elif source == "trees":
            sees_all = encode and (all_columns or problem.width <= shared)
            models.append(BoostedTrees(name, side, "columns" if sees_all else view, seed))
        else:
            widths = partial(candidates.classical_widths, source.removesuffix(" wide"))
            models.append(KernelModel(name, side, view, widths, angles == raw_width))
    return [*models, *twins.values()], views


def _on_every_angle(choice: Choice, shape: dict[str, Any], X: np.ndarray, *grid: Any) -> candidates.Widths:
    """With `qubits="all"`, the number of qubits follows each fold's encoding."""
    return candidates.quantum_widths(choice.kernel(**shape | {"qubits": X.shape[1]}), X, *grid)


def _even_budgets(models: list[Model], notes: list[str]) -> list[Model]:
    """Give both sides as many trials as the one that asks for more. A user's estimator keeps its own."""
    spent = {side: sum(model.trials for model in models if model.side == side) for side in SIDES}
    side = min(SIDES, key=spent.__getitem__)
    if not (missing := max(spent.values()) - spent[side]):
        return models
    flexible = [model for model in models if model.side == side and not isinstance(model, UsersEstimator)]
    if flexible:
        total = missing + sum(model.trials for model in flexible)
        for position, model in enumerate(flexible):
            model.trials = total // len(flexible) + (position < total % len(flexible))
        return models
    if side == "quantum":
        raise ValueError("Equal budgets need a kernel on the quantum side, beside its estimators.")
    # A verdict of "quantum" against an untuned rival would mean little.
    notes.append("The classical side had too few settings to try, so an RBF kernel joined it.")
    rival = next(model for model in models if model.side == "quantum")
    return _even_budgets(
        [*models, KernelModel("rbf", side, rival.view, RBF, getattr(rival, "raw", False))], notes
    )


def _encode_fold(
    problem: Problem, views: Views, raw: np.ndarray | None, metric: str, fold: Fold
) -> EncodedFold:
    """The encoder learns from labels, so for tuning it learns again, from rows that no inner fold tests."""
    (train, test), codes = fold, problem.codes

    def encoded(rows: np.ndarray, learning: np.ndarray) -> dict[str, np.ndarray]:
        seed = problem.splitter.seed
        found = encode_views(problem.frame.iloc[rows], codes[rows], learning, views, seed) if views else {}
        return found if raw is None else found | {"raw": raw[rows]}

    tuned, inner, learning = problem.splitter.for_tuning(train, learns=bool(views))
    both = encoded(np.concatenate([train, test]), np.arange(len(train)))
    weights = np.ones(len(problem.classes))
    if metric == "balanced_accuracy":
        weights[: codes[train].max() + 1] = balancing_weights(codes[train])
    return EncodedFold(
        {name: TuningSet(view, codes[tuned], inner) for name, view in encoded(tuned, learning).items()},
        {name: view[: len(train)] for name, view in both.items()},
        {name: view[len(train) :] for name, view in both.items()},
        codes[train],
        weights,
    )


def _gather(
    problem: Problem, models: list[Model], outcomes: dict[str, list[Outcome]], metric: str, rate: float
) -> Comparison:
    """Add each side's pick and the guess to the outcomes, and say how the run went."""
    picks, sides, folds = {}, [], range(len(problem.folds))
    for side in SIDES:
        own = [model for model in models if model.side == side]
        picks[side] = [
            max(own, key=lambda model: outcomes[model.name][fold].inner_score).name for fold in folds
        ]
        picked = [(name, outcomes[name][fold]) for fold, name in enumerate(picks[side])]
        outcomes[side] = [found._replace(setting=f"{name}, {found.setting}") for name, found in picked]
        widths = [model.qubits for model in own if model.qubits and model.name in picks[side]]
        sides.append(
            Model(side, side, "", trials=sum(m.trials for m in own), qubits=max(widths, default=None))
        )
    counts = [np.bincount(problem.codes[train], minlength=len(problem.classes)) for train, _ in problem.folds]
    tested = [problem.codes[test] for _, test in problem.folds]
    outcomes["guess"] = [Outcome(0, "", np.tile(counts[fold], (len(tested[fold]), 1))) for fold in folds]

    widths = sorted({model.qubits for model in models if model.qubits})
    qubits = f"{' and '.join(map(str, widths))} qubits " if widths else "the circuits "
    notes = [
        f"Exact simulation of {qubits}on {len(problem.rows):,} rows, in {len(folds)} "
        f"fold{'s' * (len(folds) > 1)} with {sides[0].trials} tuning trials a side in each.",
        *problem.notes,
    ]
    sizes = [np.bincount(codes) for codes in tested]
    negatives = int(np.median([n[0] if len(problem.classes) == 2 else n.sum() - n.max() for n in sizes]))
    if negatives * rate < 1:
        notes.append(
            f"A test fold has only about {negatives} negative rows, and {100 * rate:g}% false positives need "
            f"{np.ceil(1 / rate):,.0f}. So detection is measured at no false positive, and is optimistic."
        )
    listed = sorted(models, key=lambda model: (*SIDES, "ceiling").index(model.side))
    return Comparison(problem, {m.name: m for m in (*sides, *listed)}, outcomes, picks, metric, rate, notes)
