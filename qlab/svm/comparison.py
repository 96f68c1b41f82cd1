"""Does a quantum kernel help on this table? Nested cross-validation, with equal budgets for both sides."""

import warnings
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from qlab._base.checks import require_count, require_memory
from qlab._base.metrics import balancing_weights
from qlab._base.workers import run_tasks
from qlab.quantum import Kernel, feature_map
from qlab.quantum.states import check_angles
from qlab.svm.candidates import (
    BoostedTrees,
    EncodedFold,
    KernelModel,
    Model,
    Outcome,
    UsersEstimator,
    Widths,
    classical_widths,
    quantum_widths,
)
from qlab.svm.circuits import QUANTUM, Choice, as_list, read_choices
from qlab.svm.encoding import encode_views
from qlab.svm.folds import Fold
from qlab.svm.problem import Problem, make_problem
from qlab.svm.results import CEILING, SIDES, Comparison
from qlab.svm.tuning import Loss, TuningSet

CLASSICAL = ("rbf", "linear", "polynomial", "sigmoid", "trees", "rbf wide")
WIDE = ("packed", "rbf wide")
RBF = partial(classical_widths, "rbf")
MOST_RAW_COLUMNS = 1000  # more are an image, and too large to copy for each fold
METRICS = ("accuracy", "balanced_accuracy")
FULLY_ENTANGLED = 16  # qubits; beyond them, only circuits of near neighbours can be simulated in good time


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
    line_up = LineUp(problem, qubits, encode, reps, entanglement, seed)
    models = _even_budgets(line_up.models(*line_up.choose(quantum, classical, also)), problem.notes)
    if metric == "auto":
        rare = balancing_weights(problem.codes[problem.rows]).max() > 2
        metric = "balanced_accuracy" if rare else "accuracy"

    run = partial(run_tasks, workers=workers, prefer="threads")
    encoded = dict(run(partial(_encode_fold, line_up, metric), problem.folds, "Encoding"))
    # Where the classical side's trees see every column, they are the ceiling too.
    ceiling = BoostedTrees(CEILING, "ceiling", "columns" if encode else "raw", seed)
    stand_in = next((m for m in models if isinstance(m, BoostedTrees) and m.view == ceiling.view), ceiling)
    tried = [ceiling, *models] if stand_in is ceiling else models
    tasks = [(model, encoded[fold]) for model in tried for fold in range(len(encoded))]
    rows = len(problem.rows)
    task_bytes = 12 * rows**2 + max(model.state_bytes for model in models)
    require_memory(task_bytes, f"Comparing {rows:,} rows", "Use fewer qubits, or a lower max_rows.")
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        finished = dict(run(lambda task: task[0].run(task[1]), tasks, "Comparing", bytes_per_task=task_bytes))
    outcomes: dict[str, list[Outcome]] = {model.name: [] for model in tried}
    for position, (model, fold) in enumerate(tasks):
        outcomes[model.name].append(finished[position])
        if isinstance(model, KernelModel) and model.side == "quantum" and qubits == "all":
            model.qubits = model.qubits or fold.train[model.view].shape[1]
    outcomes[CEILING], ceiling.trials = outcomes[stand_in.name], stand_in.trials
    return _gather(problem, [*models, ceiling], outcomes, metric, float(false_positive_rate))


class LineUp:
    """Makes the models of both sides, and notes the encodings (views) that they need."""

    def __init__(
        self, problem: Problem, qubits: Any, encode: bool, reps: int | None, entanglement: Any, seed: int
    ) -> None:
        self.problem, self.encode, self.seed = problem, encode, seed
        self.all_columns = encode and qubits == "all"
        self.raw = (
            _raw_columns(problem.frame) if encode else check_angles(problem.frame, problem.frame.shape[1])
        )
        if not self.all_columns:
            qubits = min(qubits, problem.width) if encode else problem.frame.shape[1]
        self.is_wide = self.all_columns or qubits > FULLY_ENTANGLED
        self.qubits, self.reps = qubits, (1 if self.all_columns else 2) if reps is None else reps
        self.given_entanglement = entanglement
        self.entanglement = entanglement or ("linear" if self.is_wide else "full")
        self.angles = qubits  # how many the classical side gets
        self.views: dict[str, tuple[Any, bool]] = {}  # the number of angles, and whether they are mixed

    def choose(self, quantum: Any, classical: Any, also: Any) -> tuple[list[Choice], list[Choice]]:
        """The packed map and its twin join by default where one angle a qubit would drop something."""
        packs = self.encode and not self.is_wide and self.problem.width > self.qubits
        if quantum is None:
            quantum = ["z", "zz"] if self.all_columns else QUANTUM if packs else QUANTUM[:-1]
        ours = read_choices(quantum, QUANTUM, "quantum")
        if classical is None:
            packs = any(choice.is_one_of(WIDE) for choice in ours)
            classical = ["rbf", "trees"] if self.all_columns else CLASSICAL if packs else CLASSICAL[:-1]
        theirs = read_choices(classical, CLASSICAL, "classical")
        taken = [choice.name for choice in ours + theirs]
        for choice in read_choices(also, (*QUANTUM, *CLASSICAL), "also", taken) if as_list(also) else ():
            (theirs if choice.is_classical or choice.is_one_of(CLASSICAL) else ours).append(choice)
        names = [*SIDES, CEILING, "guess", *(choice.name for choice in ours + theirs)]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"Each model needs a name of its own; {min(repeated)!r} is used twice.")
        return ours, theirs

    def models(self, quantum: list[Choice], classical: list[Choice]) -> list[Model]:
        """Whatever a user's circuit sees, the classical side sees too."""
        first = quantum[0]
        if self.encode and not (self.all_columns or first.is_estimator or any(c.built_in for c in quantum)):
            self.angles = self._kernel(first, self.qubits).num_features
        ours = [self._quantum(choice) for choice in quantum]
        theirs = [self._classical(choice) for choice in classical]
        for view, (angles, _) in self.views.items():
            if view not in ("angles", "wide"):
                theirs.append(KernelModel(f"rbf on {view}", "classical", view, RBF, self._raw_fits(angles)))
        return ours + theirs

    def _quantum(self, choice: Choice) -> Model:
        if choice.is_estimator:
            return UsersEstimator(
                choice.name, "quantum", self._view(choice, self.angles), choice.source, self.seed
            )
        if self.all_columns and choice.settings:  # the number of qubits then follows each fold's encoding

            def widths(X: np.ndarray, count: int, loss: Loss) -> Widths:
                return quantum_widths(self._kernel(choice, X.shape[1]), X, count, loss)

            return KernelModel(choice.name, "quantum", self._view(choice, "all"), widths, loss="squared")
        kernel = self._kernel(choice, self.qubits)
        angles, qubits = kernel.num_features, kernel.circuit.num_qubits
        if angles > qubits and not choice.built_in:
            self.problem.notes.append(f"All {angles} parameters of {choice.name!r} take data.")
        return KernelModel(
            choice.name,
            "quantum",
            self._view(choice, angles),
            partial(quantum_widths, kernel, own=not choice.is_one_of(WIDE)),
            self._raw_fits(angles),
            qubits=qubits,
            state_bytes=kernel.state_bytes(len(self.problem.rows)),
        )

    def _classical(self, choice: Choice) -> Model:
        angles = self.angles
        if choice.is_one_of(WIDE) and not self.all_columns:
            angles = feature_map("packed", self.qubits, entanglement=self.entanglement).num_parameters
        view = self._view(choice, angles)
        if choice.is_estimator:
            return UsersEstimator(choice.name, "classical", view, choice.source, self.seed)
        if not choice.built_in:
            raise ValueError(f"classical must hold names or scikit-learn classifiers; got {choice.name!r}.")
        if choice.source == "trees":
            sees_all = self.encode and (self.all_columns or self.problem.width <= angles)
            return BoostedTrees(choice.name, "classical", "columns" if sees_all else view, self.seed)
        # The all-columns classifier is trained by least squares, which needs a valid kernel.
        loss: Loss = "squared" if self.all_columns and choice.source != "sigmoid" else "hinge"
        widths = partial(classical_widths, choice.source.removesuffix(" wide"))
        return KernelModel(choice.name, "classical", view, widths, self._raw_fits(angles), loss)

    def _kernel(self, choice: Choice, qubits: int) -> Kernel:
        entanglement = self.given_entanglement or choice.own_entanglement or self.entanglement
        return choice.kernel(qubits, 1 if choice.is_one_of(WIDE) else self.reps, entanglement)

    def _view(self, choice: Choice, angles: Any) -> str:
        """The name of the encoding that gives this many angles."""
        if choice.is_one_of(WIDE) and (self.all_columns or not self.encode):
            raise ValueError(f"{' and '.join(WIDE)} need encode=True and a number of qubits.")
        if not self.encode:
            if angles != self.angles:
                raise ValueError(
                    f"X has {self.angles} columns, but the circuit {choice.name!r} takes {angles}."
                )
            return "raw"
        view = "wide" if choice.is_one_of(WIDE) else "angles" if angles == self.angles else f"{angles} angles"
        self.views[view] = angles, view == "wide" or (angles != "all" and angles > self.problem.width)
        return view

    def _raw_fits(self, angles: Any) -> bool:
        return self.encode and self.raw is not None and self.raw.shape[1] == angles


def _raw_columns(frame: pd.DataFrame) -> np.ndarray | None:
    """The columns that vary, if all are numbers without gaps."""
    if frame.shape[1] > MOST_RAW_COLUMNS or any(dtype.kind not in "biuf" for dtype in frame.dtypes):
        return None
    values = frame.to_numpy(float, na_value=np.nan)
    return values[:, np.ptp(values, axis=0) > 0] if np.isfinite(values).all() else None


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


def _encode_fold(line_up: LineUp, metric: str, fold: Fold) -> EncodedFold:
    """The encoder learns from labels, so for tuning it learns again, from rows that no inner fold tests."""
    problem, views, raw, seed = line_up.problem, line_up.views, line_up.raw, line_up.seed
    (train, test), codes = fold, problem.codes

    def encoded(rows: np.ndarray, learning: np.ndarray) -> dict[str, np.ndarray]:
        found = encode_views(problem.frame.iloc[rows], codes[rows], learning, views, seed) if views else {}
        return found if raw is None else found | {"raw": raw[rows]}

    tuned, inner, learning = problem.splitter.for_tuning(train, learns=bool(views))
    both = encoded(np.concatenate([train, test]), np.arange(len(train)))
    weights = np.ones(len(problem.classes))
    if metric == "balanced_accuracy":
        weights[: codes[train].max() + 1] = balancing_weights(codes[train])
    return EncodedFold(
        {
            name: TuningSet(view, codes[tuned], inner, weights[codes[tuned]])
            for name, view in encoded(tuned, learning).items()
        },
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
