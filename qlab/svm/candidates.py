"""The models that `compare` tries. Each can spend a given number of tuning trials."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import pdist
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics.pairwise import polynomial_kernel, sigmoid_kernel
from sklearn.model_selection import GridSearchCV, ParameterGrid, ParameterSampler, RandomizedSearchCV
from sklearn.utils.validation import has_fit_parameter
from threadpoolctl import ThreadpoolController

from qlab._base.workers import check_stop
from qlab.quantum import FidelityKernel, Kernel, ProjectedKernel
from qlab.svm import tuning
from qlab.svm.qsvm import RBFKernel
from qlab.svm.tuning import Loss, TuningSet

TRIALS = 18  # six widths × three C, or six counts × three sizes of trees
RAW_TRIALS = 9  # more, where the columns can be angles as they are
TREE_LEAVES, FEWEST_TREES, MOST_TREES = (4, 12, 31), 3, 60
GAMMA_RANGES = {"linear": (0.005, 0.7), "sigmoid": (0.01, 3), "polynomial": (0.03, 10)}
SEARCHED_COLUMNS = 64
SHOWN_ROWS = 300

# Kernels at several widths, each with its setting in words. One is called as kernel(X) or kernel(X, Y).
Widths = list[tuple[str, Callable[..., np.ndarray]]]


class EncodedFold(NamedTuple):
    """One outer fold. A *view* is one encoding of its rows, by name: "angles", "raw", "wide" and so on."""

    tuning: dict[str, TuningSet]
    train: dict[str, np.ndarray]
    test: dict[str, np.ndarray]
    codes: np.ndarray  # of the training rows
    weights: np.ndarray  # of each class


class Outcome(NamedTuple):
    inner_score: float
    setting: str
    scores: np.ndarray  # a row for each test row, and a column for each class
    matrix: np.ndarray | None = None


def shown_rows(count: int) -> slice:
    """The training rows whose kernel matrix is kept for the diagnostics."""
    return slice(None, None, -(-count // SHOWN_ROWS))


@dataclass
class Model:
    name: str
    side: str
    view: str
    trials: int = field(default=TRIALS, kw_only=True)
    qubits: int | None = field(default=None, kw_only=True)
    state_bytes: int = field(default=0, kw_only=True)

    def run(self, fold: EncodedFold) -> Outcome:
        """Tune within the training rows, train on all of them, and score the test rows."""
        raise NotImplementedError

    def _best(self, scores: np.ndarray) -> tuple[float, int, int]:
        """A grid comes in rows of three, so up to two of its first trials are over the budget."""
        scores.flat[: scores.size - self.trials] = -1
        return scores.max(), *tuning.best_trial(scores)


@dataclass
class KernelModel(Model):
    """An SVM. `widths(X, count, loss)` makes kernels for the rows. With `raw`, a third get raw columns."""

    widths: Callable[[np.ndarray, int, Loss], Widths]
    raw: bool = False
    loss: Loss = "hinge"

    def __post_init__(self) -> None:
        self.trials += RAW_TRIALS * self.raw

    def run(self, fold: EncodedFold) -> Outcome:
        penalties, loss = tuning.PENALTIES[self.loss], self.loss
        count = -(-self.trials // len(penalties))
        counts = {self.view: count - count // 3, "raw": count // 3} if self.raw else {self.view: count}
        places, scores = [], []
        for view in counts:
            rows = fold.tuning[view]
            kernels = [kernel for _, kernel in self.widths(rows.angles, counts[view], loss)]
            places += [(view, place) for place in range(len(kernels))]
            scores += list(tuning.score_grid(kernels, rows, penalties, loss, patient=False))
        inner_score, row, column = self._best(np.array(scores))
        # The tuning angles have a scale of their own, so what carries over is the place in the grid.
        (view, place), C = places[row], penalties[column]
        train = fold.train[view]
        width, kernel = self.widths(train, counts[view], loss)[place]
        gram, shown = kernel(train), shown_rows(len(train))
        svm = tuning.fit_svm(gram, fold.codes, C * fold.weights[fold.codes], loss, patient=False)
        outputs = svm.outputs(kernel(fold.test[view], train)[:, svm.support])
        tested = svm.class_scores(outputs, len(fold.weights))
        setting = f"{width}, C {C:g}" + (", raw columns" if self.raw and view == "raw" else "")
        return Outcome(inner_score, setting, tested, gram[shown, shown].copy())


@dataclass
class BoostedTrees(Model):
    """One fit gives every number of trees. Raw columns have the encoded ones' order, so would add nothing."""

    seed: int

    def run(self, fold: EncodedFold) -> Outcome:
        count, rows = -(-self.trials // len(TREE_LEAVES)), fold.tuning[self.view]
        rising = np.geomspace(FEWEST_TREES, max(MOST_TREES + 1 - count, FEWEST_TREES), count)
        trees = np.rint(rising).astype(int) + np.arange(count)

        def predict(train: np.ndarray, test: np.ndarray) -> Iterator[np.ndarray]:
            for leaves in TREE_LEAVES:
                model = self._grow(rows.angles[train], rows.codes[train], fold.weights, trees[-1], leaves)
                yield from np.array(list(model.staged_predict(rows.angles[test])))[trees - 1]

        with _openmp().limit(limits=1):
            scores = tuning.cross_validate(predict, rows)
            inner_score, row, column = self._best(np.resize(scores, (len(TREE_LEAVES), count)).T)
            model = self._grow(
                fold.train[self.view], fold.codes, fold.weights, trees[row], TREE_LEAVES[column]
            )
            tested = _class_scores(model, fold.test[self.view], len(fold.weights))
        return Outcome(inner_score, f"{trees[row]} trees of {TREE_LEAVES[column]} leaves", tested)

    def _grow(self, X: np.ndarray, codes: np.ndarray, weights: np.ndarray, count: int, leaves: int) -> Any:
        many_columns = X.shape[1] > SEARCHED_COLUMNS
        model = HistGradientBoostingClassifier(
            learning_rate=0.2,
            max_iter=count,
            max_leaf_nodes=leaves,
            min_samples_leaf=int(np.clip(np.sqrt(len(X)) / 2, 1, 20)),
            l2_regularization=0.1,  # without it, a rare class makes the first steps overshoot
            max_features=SEARCHED_COLUMNS / X.shape[1] if many_columns else 1.0,
            max_bins=63 if many_columns else 255,
            early_stopping=False,
            random_state=self.seed,
        )
        return _fit(model, X, codes, weights)


@dataclass
class UsersEstimator(Model):
    """A scikit-learn classifier is one trial. A grid or random search is one for each of its candidates."""

    estimator: Any
    seed: int

    def __post_init__(self) -> None:
        given = self.estimator
        self.settings: list[dict[str, Any]] = [{}]
        if isinstance(given, GridSearchCV):
            self.estimator, self.settings = given.estimator, list(ParameterGrid(given.param_grid))
        elif isinstance(given, RandomizedSearchCV):
            drawn = ParameterSampler(given.param_distributions, given.n_iter, random_state=self.seed)
            self.estimator, self.settings = given.estimator, list(drawn)
        unseeded = [name for name, value in self.estimator.get_params().items() if value is None]
        seeds = {name: self.seed for name in unseeded if name.endswith("random_state")}
        self.estimator, self.trials = clone(self.estimator).set_params(**seeds), len(self.settings)

    def run(self, fold: EncodedFold) -> Outcome:
        rows = fold.tuning[self.view]

        def fitted(setting: dict[str, Any], X: np.ndarray, codes: np.ndarray) -> Any:
            return _fit(
                clone(self.estimator).set_params(**clone(setting, safe=False)), X, codes, fold.weights
            )

        def predict(train: np.ndarray, test: np.ndarray) -> Iterator[np.ndarray]:
            for setting in self.settings:
                yield fitted(setting, rows.angles[train], rows.codes[train]).predict(rows.angles[test])

        scores = tuning.cross_validate(predict, rows)
        inner_score, row, _ = self._best(np.resize(scores, (self.trials, 1)))
        model = fitted(self.settings[row], fold.train[self.view], fold.codes)
        setting = ", ".join(f"{name} {value}" for name, value in self.settings[row].items()) or "as given"
        return Outcome(inner_score, setting, _class_scores(model, fold.test[self.view], len(fold.weights)))


def _fit(model: Any, X: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> Any:
    check_stop()
    weighted = (weights != 1).any() and has_fit_parameter(model, "sample_weight")
    return model.fit(X, codes, **{"sample_weight": weights[codes]} if weighted else {})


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


@cache
def _openmp() -> Any:
    """The comparison's own threads fill the cores, so the trees must not start more."""
    return ThreadpoolController().select(user_api="openmp")


def _bandwidths(kernel: Callable[..., np.ndarray], X: np.ndarray, count: int, loss: Loss) -> np.ndarray:
    """The classifier's six bandwidths, or `count` of them over the same range."""
    grid = np.log(tuning.bandwidth_grid(kernel, X, loss))
    inset = max(len(grid) / count - 1, 0) / 2
    return np.exp(np.interp(np.linspace(inset, len(grid) - 1 - inset, count), range(len(grid)), grid))


def quantum_widths(kernel: Kernel, X: np.ndarray, count: int, loss: Loss, own: bool = True) -> Widths:
    """With `own`, the kernel's bandwidth is among them: a circuit may have been made for just that one."""
    if not isinstance(kernel, ProjectedKernel):
        bandwidths = list(_bandwidths(kernel.replace(bandwidth=1.0), X, count - own, loss))
        if own:
            bandwidths.append(kernel.bandwidth)
        return [(f"bandwidth {each:.3g}", kernel.replace(bandwidth=each)) for each in bandwidths]
    widths: Widths = []
    natural = tuning.natural_bandwidth(FidelityKernel(kernel.circuit), X)
    for bandwidth in *np.geomspace(natural, 3 * natural, (count - 1) // 2), kernel.bandwidth:
        scaled = kernel.replace(bandwidth=bandwidth)
        distances = pdist(scaled.features(X[shown_rows(len(X))]), "sqeuclidean")
        typical = np.median(distances[distances > 1e-12]) if (distances > 1e-12).any() else 1.0
        for gamma in 0.5 / typical, 4 / typical:  # a typical pair of rows at exp(−0.5), and at exp(−4)
            widths.append((f"bandwidth {bandwidth:.3g}, γ {gamma:.3g}", scaled.replace(gamma=gamma)))
    return widths[-count:]


def classical_widths(name: str, X: np.ndarray, count: int, loss: Loss) -> Widths:
    """All but RBF depend on the origin and on scale, so rows are centred and given a mean length of 1."""
    median, length = np.median(X, axis=0), np.sqrt(X.var(axis=0).sum()) or 1.0

    def kernel(gamma: float, *row_sets: np.ndarray) -> np.ndarray:
        if name == "rbf":  # distances between far-off rows would be lost to rounding
            return RBFKernel(X.shape[1], np.sqrt(gamma))(*(rows - median for rows in row_sets))
        rows = [(rows - X.mean(axis=0)) / length for rows in row_sets]
        if name == "linear":
            return gamma * rows[0] @ rows[-1].T
        if name == "sigmoid":
            return sigmoid_kernel(*rows, gamma=gamma, coef0=-1)
        return polynomial_kernel(*rows, degree=3, gamma=gamma / (1 + gamma), coef0=1 / (1 + gamma))

    if name == "rbf":
        gammas = _bandwidths(RBFKernel(X.shape[1]), X - median, count, loss) ** 2
    else:
        gammas = np.geomspace(*GAMMA_RANGES[name], count)
    return [(f"γ {gamma:.3g}", partial(kernel, gamma)) for gamma in gammas]
