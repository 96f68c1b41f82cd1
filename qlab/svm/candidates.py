"""The models that `compare` tries, and how the two sides are lined up with equal budgets of tuning trials."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from qiskit import QuantumCircuit
from scipy.spatial.distance import pdist
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import GridSearchCV, ParameterGrid, ParameterSampler, RandomizedSearchCV
from sklearn.utils.validation import has_fit_parameter
from threadpoolctl import threadpool_limits

from qlab._base.workers import check_stop
from qlab.quantum import FidelityKernel, Kernel, ProjectedKernel, feature_map
from qlab.svm import tuning
from qlab.svm.circuits import QUANTUM, as_list, build_kernel, read_sources
from qlab.svm.encoding import THERMOMETER_STEPS, Width
from qlab.svm.paper import classical_kernel
from qlab.svm.problem import Problem
from qlab.svm.tuning import Loss, TuningSet

SIDES = ("quantum", "classical")
CLASSICAL = ("rbf", "linear", "polynomial", "sigmoid", "trees", "rbf wide")
CEILING = "trees on all columns"
FULLY_ENTANGLED = 16  # qubits; beyond them, only circuits of near neighbours can be simulated in good time
TRIALS = 18  # six widths × three C, or six counts × three sizes of trees
RAW_TRIALS = 9  # more, where the columns can be angles as they are
TREE_LEAVES, FEWEST_TREES, MOST_TREES = (4, 12, 31), 3, 60
GAMMA_RANGES = {"linear": (0.005, 0.7), "sigmoid": (0.01, 3), "polynomial": (0.03, 10)}
SEARCHED_COLUMNS = 64
SHOWN_ROWS = 300

# The rows as a model gets them: a number of angles, the thermometer code ("all"), every column on one scale
# ("columns"), or the columns as they are ("raw").
View = int | str
Sources = dict[str, Any]
# Kernels at several widths, each with its setting in words. One is called as kernel(X) or kernel(X, Y).
Widths = list[tuple[str, Callable[..., np.ndarray]]]


class EncodedFold(NamedTuple):
    """One outer fold in one view."""

    sample: TuningSet
    train: np.ndarray
    test: np.ndarray
    codes: np.ndarray  # of the training rows
    weights: np.ndarray  # of the training rows
    classes: int


class Outcome(NamedTuple):
    inner_score: float
    setting: str
    scores: np.ndarray  # a row for each test row, and a column for each class
    matrix: np.ndarray | None = None  # of the `shown_rows`
    qubits: int | None = None


def shown_rows(count: int) -> slice:
    """The training rows whose kernel matrix is kept for the diagnostics."""
    return slice(None, None, ceil(count / SHOWN_ROWS))


@dataclass(eq=False)
class Model:
    name: str
    side: str
    source: Any  # a quantum kernel, a built-in name or an estimator
    view: View
    trials: int = TRIALS
    seed: int | None = 0

    def run(self, fold: dict[View, EncodedFold]) -> Outcome:
        """Tune within the training rows, train on all of them, and score the test rows."""
        raise NotImplementedError

    def _best(self, scores: np.ndarray) -> tuple[float, int, int]:
        """The best score and its place. A grid has rows of three, so up to two spare trials are ignored."""
        scores.flat[: scores.size - self.trials] = -1
        return scores.max(), *tuning.best_trial(scores)


@dataclass(eq=False, kw_only=True)
class KernelModel(Model):
    """An SVM. If it tries the raw columns, they get a third of its trials."""

    tries_raw: bool = False
    # Makes the quantum kernel for a number of qubits, which with the thermometer code differs between folds.
    build: Callable[[int], Kernel] | None = None

    @property
    def loss(self) -> Loss:
        """That of `make_classifier`, except that least squares needs a positive semidefinite kernel."""
        return "squared" if self.view == "all" and self.source != "sigmoid" else "hinge"

    def run(self, fold: dict[View, EncodedFold]) -> Outcome:
        penalties = tuning.PENALTIES[self.loss]
        count = ceil(self.trials / len(penalties))
        counts = {self.view: count - count // 3, "raw": count // 3} if self.tries_raw else {self.view: count}
        places, scores = [], []
        for view in counts:
            kernels = [kernel for _, kernel in self._widths(fold[view].sample.angles, counts[view])]
            places += [(view, place) for place in range(len(kernels))]
            scores.append(tuning.score_grid(kernels, fold[view].sample, penalties, self.loss, capped=True))
        inner_score, row, column = self._best(np.vstack(scores))
        # The tuning angles have a scale of their own, so what carries over is the place in the grid.
        (view, place), C = places[row], penalties[column]
        _, train, test, codes, weights, classes = fold[view]
        width, kernel = self._widths(train, counts[view])[place]
        gram, shown = kernel(train), shown_rows(len(train))
        svm = tuning.fit_svm(gram, codes, C * weights, self.loss, capped=True)
        tested = svm.class_scores(svm.outputs(kernel(test, train[svm.support])), classes)
        setting = f"{width}, C {C:g}" + (", raw columns" if view == "raw" else "")
        qubits = kernel.circuit.num_qubits if isinstance(kernel, Kernel) else None
        return Outcome(inner_score, setting, tested, gram[shown, shown].copy(), qubits)

    def _widths(self, X: np.ndarray, count: int) -> Widths:
        kernel = self.build(X.shape[1]) if self.build else self.source
        if isinstance(kernel, str):
            return _classical_widths(kernel.removesuffix(" wide"), X, count, self.loss)
        if isinstance(kernel, ProjectedKernel):
            return _projected_widths(kernel, X, count)
        # A circuit may have been made for just its own bandwidth. The packed map was not.
        own = [] if self.name == "packed" else [kernel.bandwidth]
        bandwidths = [*_bandwidths(kernel.replace(bandwidth=1.0), X, count - len(own), self.loss), *own]
        return [(f"bandwidth {each:.3g}", kernel.replace(bandwidth=each)) for each in bandwidths]


class UsersEstimator(Model):
    """A scikit-learn classifier is one trial. A grid or random search is one for each of its candidates."""

    def settings(self) -> list[dict[str, Any]]:
        if isinstance(self.source, RandomizedSearchCV):
            search = self.source
            return list(ParameterSampler(search.param_distributions, search.n_iter, random_state=self.seed))
        return list(ParameterGrid(self.source.param_grid if isinstance(self.source, GridSearchCV) else {}))

    def run(self, fold: dict[View, EncodedFold]) -> Outcome:
        sample, train, test, codes, weights, classes = fold[self.view]
        settings = self.settings()
        with threadpool_limits(1, "openmp"):  # the comparison's own threads fill the cores
            scores = tuning.cross_validate(partial(self._predictions, sample), sample)
            inner_score, row, _ = self._best(np.resize(scores, (len(settings), 1)))
            model = self._fitted(settings[row], train, codes, weights)
            tested = _class_scores(model, test, classes)
        setting = ", ".join(f"{name} {value}" for name, value in settings[row].items()) or "as given"
        return Outcome(inner_score, setting, tested)

    def _predictions(self, sample: TuningSet, train: np.ndarray, test: np.ndarray) -> Iterator[np.ndarray]:
        X, codes, _, weights = sample
        for setting in self.settings():
            yield self._fitted(setting, X[train], codes[train], weights[train]).predict(X[test])

    def _fitted(self, setting: dict[str, Any], X: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> Any:
        check_stop()
        model = self._untrained(X).set_params(**clone(setting, safe=False))
        weighted = (weights != 1).any() and has_fit_parameter(model, "sample_weight")
        return model.fit(X, codes, sample_weight=weights) if weighted else model.fit(X, codes)

    def _untrained(self, X: np.ndarray) -> Any:
        is_search = isinstance(self.source, GridSearchCV | RandomizedSearchCV)
        model = clone(self.source.estimator if is_search else self.source)
        unset = [name for name, value in model.get_params().items() if value is None]
        return model.set_params(**{name: self.seed for name in unset if name.endswith("random_state")})


class BoostedTrees(UsersEstimator):
    """Gradient boosting. One fit serves every number of trees, by stopping its predictions early."""

    def settings(self) -> list[dict[str, Any]]:
        return [
            {"max_leaf_nodes": size, "max_iter": count} for size in TREE_LEAVES for count in self._counts()
        ]

    def _counts(self) -> np.ndarray:
        count = ceil(self.trials / len(TREE_LEAVES))
        rising = np.geomspace(FEWEST_TREES, max(MOST_TREES + 1 - count, FEWEST_TREES), count)
        return np.rint(rising).astype(int) + np.arange(count)

    def _predictions(self, sample: TuningSet, train: np.ndarray, test: np.ndarray) -> Iterator[np.ndarray]:
        (X, codes, _, weights), counts = sample, self._counts()
        for size in TREE_LEAVES:
            largest = {"max_leaf_nodes": size, "max_iter": counts[-1]}
            model = self._fitted(largest, X[train], codes[train], weights[train])
            yield from np.array(list(model.staged_predict(X[test])))[counts - 1]

    def _untrained(self, X: np.ndarray) -> Any:
        return HistGradientBoostingClassifier(
            learning_rate=0.2,
            min_samples_leaf=int(np.clip(np.sqrt(len(X)) / 2, 1, 20)),
            l2_regularization=0.1,  # without it, a rare class makes the first steps overshoot
            max_features=min(SEARCHED_COLUMNS / X.shape[1], 1.0),
            max_bins=63 if X.shape[1] > SEARCHED_COLUMNS else 255,
            early_stopping=False,
            random_state=self.seed,
        )


def choose(quantum: Any, classical: Any, also: Any, qubits: Width, columns: int) -> tuple[Sources, Sources]:
    """The quantum and the classical side's sources, by name."""
    if qubits == "all":
        usual_quantum, usual_classical = ["z", "zz"], ["rbf", "trees"]
    else:
        packs = qubits < columns and qubits <= FULLY_ENTANGLED
        usual_quantum = [name for name in QUANTUM if packs or name != "packed"]
        usual_classical = [name for name in CLASSICAL if name != "rbf wide"]  # it joins with the packed map
    ours = read_sources(usual_quantum if quantum is None else quantum, QUANTUM, "quantum")
    theirs = read_sources(usual_classical if classical is None else classical, CLASSICAL, "classical")
    joining = read_sources(also, (*QUANTUM, *CLASSICAL), "also", [*ours, *theirs]) if as_list(also) else {}
    names = [*SIDES, CEILING, *ours, *theirs, *joining]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"Each model needs a name of its own; {min(repeated)!r} is used twice.")
    for name, source in joining.items():
        (theirs if _is_classical(source) else ours)[name] = source
    return ours, theirs


def line_up(
    problem: Problem, ours: Sources, theirs: Sources, qubits: Width, reps: int | None, entanglement: Any
) -> list[Model]:
    """Both sides' models, with equal budgets, and a tuned rival on each quantum model's angles."""
    layout = "linear" if qubits == "all" or qubits > FULLY_ENTANGLED else "full"
    wide = None
    if any(source in ("packed", "rbf wide") for source in (*ours.values(), *theirs.values())):
        if qubits == "all":
            raise ValueError('"packed" and "rbf wide" need a number of qubits, and cannot take "all".')
        wide = feature_map("packed", qubits, entanglement=entanglement or layout).num_parameters
    models: list[Model] = [
        _quantum_model(problem, name, source, qubits, reps, entanglement, layout)
        for name, source in ours.items()
        if not hasattr(source, "fit")
    ]
    # The others get one angle a qubit or, beside the user's circuits alone, as many as the first of those.
    angles = models[0].view if models and not any(source in QUANTUM for source in ours.values()) else qubits
    for side, sources in zip(SIDES, (ours, theirs), strict=True):
        for name, source in sources.items():
            if side == "classical" or hasattr(source, "fit"):
                models.append(_model(problem, name, side, source, wide if source == "rbf wide" else angles))
    rivalled = {wide if source == "rbf wide" else angles for source in theirs.values() if source in CLASSICAL}
    for view in sorted({model.view for model in models if model.side == "quantum"} - rivalled, key=str):
        name = "rbf wide" if view == wide and "packed" in ours else f"rbf on {view} angles"
        models.append(_model(problem, name, "classical", "rbf", view))
    _even_budgets(models, problem.notes)
    return models


def _quantum_model(
    problem: Problem, name: str, source: Any, qubits: Width, reps: int | None, entanglement: Any, layout: str
) -> Model:
    if source == "packed" or (qubits == "all" and reps is None):
        reps = 1

    def build(count: int) -> Kernel:
        return build_kernel(source, count, reps, entanglement, layout)[0]

    kernel = build(THERMOMETER_STEPS if qubits == "all" else qubits)  # about the widest that a fold will need
    if qubits == "all" and not isinstance(source, QuantumCircuit | Kernel):
        if kernel.num_features != THERMOMETER_STEPS:
            raise ValueError(f'With qubits="all", {name!r} must give a circuit with one parameter a qubit.')
        return KernelModel(name, "quantum", kernel, "all", build=build)
    if kernel.num_features > kernel.circuit.num_qubits and source not in QUANTUM:
        problem.notes.append(f"All {kernel.num_features} parameters of {name!r} take data.")
    return _model(problem, name, "quantum", kernel, kernel.num_features)


def _model(problem: Problem, name: str, side: str, source: Any, angles: Any) -> Model:
    seed = problem.splitter.seed
    if hasattr(source, "fit"):
        model = UsersEstimator(name, side, source, angles, seed=seed)
        model.trials = len(model.settings())
        return model
    if source == "trees":
        sees_all = angles == "all" or problem.width <= angles
        return BoostedTrees(name, side, source, "columns" if sees_all else angles, seed=seed)
    if side == "classical" and not isinstance(source, str):
        raise ValueError(f"classical must hold names or scikit-learn classifiers; got {name!r}.")
    tries_raw = problem.raw is not None and problem.raw.shape[1] == angles
    return KernelModel(name, side, source, angles, TRIALS + RAW_TRIALS * tries_raw, tries_raw=tries_raw)


def _even_budgets(models: list[Model], notes: list[str]) -> None:
    """Give both sides as many trials as the one that asks for more. A user's estimator keeps its own."""
    spent = {side: sum(model.trials for model in models if model.side == side) for side in SIDES}
    side = min(SIDES, key=spent.__getitem__)
    if missing := max(spent.values()) - spent[side]:
        flexible = [model for model in models if model.side == side and not hasattr(model.source, "fit")]
        if not flexible:
            notes.append(
                f"The {side} side has fewer trials, since an estimator's settings cannot be added to."
            )
        total = missing + sum(model.trials for model in flexible)
        for position, model in enumerate(flexible):
            model.trials = total // len(flexible) + (position < total % len(flexible))


def _is_classical(source: Any) -> bool:
    """Whether it is such a name, or an estimator with no feature map at any depth of a pipeline or search."""
    if not hasattr(source, "fit"):
        return source in CLASSICAL
    parts = [source, *source.get_params().values()]
    owners = [getattr(part, "__self__", part) for part in parts]  # as in SVC(kernel=kernel.evaluate)
    return all(getattr(owner, "feature_map", "rbf") == "rbf" for owner in owners)


def _class_scores(model: Any, X: np.ndarray, classes: int) -> np.ndarray:
    """A column for each class code. A class that was not trained on never wins."""
    if hasattr(model, "predict_proba"):
        known = model.predict_proba(X)
    elif hasattr(model, "decision_function"):
        known = model.decision_function(X)
    else:
        known = model.predict(X)[:, None] == model.classes_
    scores = np.full((len(X), classes), tuning.NEVER)
    scores[:, model.classes_] = np.column_stack([-known, known]) if known.ndim == 1 else known
    return scores


def _bandwidths(kernel: Callable[..., np.ndarray], X: np.ndarray, count: int, loss: Loss) -> np.ndarray:
    """The classifier's six bandwidths, or `count` of them over the same range."""
    grid = np.log(tuning.bandwidth_grid(kernel, X, loss))
    inset = max(len(grid) / count - 1, 0) / 2
    return np.exp(np.interp(np.linspace(inset, len(grid) - 1 - inset, count), range(len(grid)), grid))


def _projected_widths(kernel: ProjectedKernel, X: np.ndarray, count: int) -> Widths:
    widths: Widths = []
    natural = tuning.natural_bandwidth(FidelityKernel(kernel.circuit), X)
    for bandwidth in *np.geomspace(natural, 3 * natural, (count - 1) // 2), kernel.bandwidth:
        scaled = kernel.replace(bandwidth=bandwidth)
        distances = pdist(scaled.features(X[shown_rows(len(X))]), "sqeuclidean")
        typical = np.median(distances[distances > 1e-12]) if (distances > 1e-12).any() else 1.0
        for gamma in 0.5 / typical, 4 / typical:  # a typical pair of rows at exp(−0.5), and at exp(−4)
            widths.append((f"bandwidth {bandwidth:.3g}, γ {gamma:.3g}", scaled.replace(gamma=gamma)))
    return widths[-count:]


def _classical_widths(name: str, X: np.ndarray, count: int, loss: Loss) -> Widths:
    """Rows are centred. All kernels but RBF depend on scale too, so their rows get a mean length of 1."""
    if name == "rbf":  # the median, since an outlier would move the mean until distances are lost to rounding
        centre, length = np.median(X, axis=0), 1.0
        gammas = _bandwidths(partial(classical_kernel, name, 1, 0), X - centre, count, loss) ** 2
    else:
        centre, length = X.mean(axis=0), np.sqrt(X.var(axis=0).sum()) or 1.0
        gammas = np.geomspace(*GAMMA_RANGES[name], count)

    def kernel(gamma: float, *row_sets: np.ndarray) -> np.ndarray:
        rows = [(each - centre) / length for each in row_sets]
        if name == "polynomial":  # divided by its typical diagonal, so that C means the same for every γ
            return classical_kernel(name, gamma / (1 + gamma), 1 / (1 + gamma), *rows)
        return classical_kernel(name, gamma, -1 if name == "sigmoid" else 0, *rows)

    return [(f"γ {gamma:.3g}", partial(kernel, gamma)) for gamma in gammas]
