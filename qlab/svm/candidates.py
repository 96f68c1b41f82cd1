"""The kinds of model that `compare` tries. Each tunes itself within a fold's training rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import GridSearchCV, ParameterGrid, ParameterSampler, RandomizedSearchCV
from sklearn.utils.validation import has_fit_parameter
from threadpoolctl import threadpool_limits

from qlab._base.workers import check_stop
from qlab.quantum import Kernel, ProjectedKernel, RBFKernel, diagnostics
from qlab.svm import tuning
from qlab.svm.boosting import staged_predictions
from qlab.svm.classifier import make_classifier
from qlab.svm.folds import Fold
from qlab.svm.paper import classical_kernel
from qlab.svm.solvers import NEVER, Loss, fit_svm
from qlab.svm.tuning import TuningSet

TRIALS = 18  # six widths × three C, or nine counts × two sizes of trees
TREE_LEAVES, FEWEST_TREES, MOST_TREES = (5, 31), 3, 60
GAMMA_RANGES = {"linear": (0.005, 0.7), "sigmoid": (0.01, 3), "polynomial": (0.03, 10)}
SEARCHED_COLUMNS = 64
SHOWN_ROWS = 300

# The rows as a model gets them: a number of angles, the thermometer code ("all"), every column on one scale
# ("columns"), the columns that vary ("raw"), all columns as they are ("given"), or the user's "table".
View = int | str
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
    truncation_error: float = 0.0


def shown_rows(count: int) -> slice:
    """The training rows whose kernel matrix is kept for the diagnostics."""
    return slice(None, None, ceil(count / SHOWN_ROWS))


def diagnose(K: np.ndarray, rbf: np.ndarray | None, target: np.ndarray, fidelities: bool) -> dict[str, float]:
    """The diagnostics of a training matrix, beside the RBF kernel's matrix on the same angles."""
    ideal = np.outer(target, target) if target.dtype.kind == "f" else target[:, None] == target
    return {
        "label_alignment": diagnostics.centred_alignment(K, ideal),
        "rbf_similarity": np.nan if rbf is None else diagnostics.centred_alignment(K, rbf),
        "geometric_difference": np.nan if rbf is None else diagnostics.geometric_difference(rbf, K),
        "effective_rank": diagnostics.effective_rank(K),
        "spread": diagnostics.off_diagonal_spread(K),
        "shots_needed": diagnostics.shots_needed(K) if fidelities else np.nan,
    }


@dataclass(eq=False)
class Model:
    name: str
    side: str
    source: Any  # a quantum kernel, a built-in name or an estimator
    view: View
    trials: int = TRIALS
    seed: int | None = 0

    def run(self, rows: Fold, views: dict[View, EncodedFold]) -> Outcome:
        """Tune within the training rows, train on all of them, and score the test rows."""
        raise NotImplementedError


class StoredModel(Model):
    """The classifier that `qlab train` stores, fitted as it is there. Its `source` is the `Problem`."""

    def run(self, rows: Fold, views: dict[View, EncodedFold]) -> Outcome:
        data, (train, test) = self.source.data, rows
        follows = {name: values[train] for name, values in self.source.follows.items()}
        labels = pd.Index(data.classes)
        model = make_classifier("all", positive=data.positive, seed=self.seed)
        model.fit(data.frame.iloc[train], labels[data.target[train]].to_numpy(), **follows)
        decisions = model.decision_function(data.frame.iloc[test])
        scores = _by_class(decisions, labels.get_indexer(model.classes_), len(labels))
        setting = f"bandwidth {model.svm_.bandwidth_:.3g}, C {model.svm_.C_:g}"
        return Outcome(np.nan, setting, scores, qubits=model.kernel_.circuit.num_qubits)


@dataclass(eq=False, kw_only=True)
class KernelModel(Model):
    """An SVM. If it tries the raw columns, they get a third of its trials."""

    tries_raw: bool = False
    # Makes the quantum kernel for a number of qubits, which with the thermometer code differs between folds.
    build: Callable[[int], Kernel] | None = None

    @property
    def loss(self) -> Loss:
        """That of `make_classifier`, except that the squared hinge needs a positive semidefinite kernel."""
        return "squared_hinge" if self.view == "all" and self.source != "sigmoid" else "hinge"

    def run(self, rows: Fold, views: dict[View, EncodedFold]) -> Outcome:
        budgets = self._budgets()
        searches = {view: self._search(views[view].sample, trials) for view, trials in budgets.items()}
        view = max(searches, key=lambda view: searches[view].accuracy)
        best = searches[view]
        _, train, test, codes, weights, classes = views[view]
        # The tuning angles have a scale of their own, so what carries over is the place in the grid.
        width, kernel = self._widths(train, budgets[view])[best.kernel]
        gram = kernel(train)
        svm = fit_svm(gram, codes, best.C * weights, self.loss, capped=True)
        scores = svm.class_scores(svm.outputs(kernel(test, train[svm.support])), classes)
        setting = f"{width}, C {best.C:g}" + (", raw columns" if view == "raw" else "")
        shown = shown_rows(len(train))
        outcome = Outcome(best.accuracy, setting, scores, gram[shown, shown].copy())
        if isinstance(kernel, Kernel):
            return outcome._replace(
                qubits=kernel.circuit.num_qubits, truncation_error=kernel.truncation_error
            )
        return outcome

    def _budgets(self) -> dict[View, int]:
        if not self.tries_raw:
            return {self.view: self.trials}
        return {self.view: self.trials - self.trials // 3, "raw": self.trials // 3}

    def _search(self, sample: TuningSet, trials: int) -> tuning.Search:
        kernels = [kernel for _, kernel in self._widths(sample.angles, trials)]
        return tuning.search(kernels, sample, self.loss, trials=trials)

    def _widths(self, X: np.ndarray, trials: int) -> Widths:
        count = ceil(trials / len(tuning.PENALTIES[self.loss]))
        kernel = self.build(X.shape[1]) if self.build else self.source
        if kernel == "rbf":
            kernel = RBFKernel(X.shape[1])
        if isinstance(kernel, str):
            return _classical_widths(kernel, X, count)
        if isinstance(kernel, ProjectedKernel):
            return _projected_widths(kernel, X, count)
        # A circuit may have been made for just its own bandwidth. The packed map and its twin were not.
        own = [] if self.name == "packed" or self.source == "rbf" else [kernel.bandwidth]
        natural = tuning.bandwidth_grid(kernel.replace(bandwidth=1.0), X, self.loss, count - len(own))
        return [(f"bandwidth {each:.3g}", kernel.replace(bandwidth=each)) for each in [*natural, *own]]


class UsersEstimator(Model):
    """A scikit-learn classifier is one trial. A grid or random search is one for each of its candidates."""

    def settings(self) -> list[dict[str, Any]]:
        if isinstance(self.source, RandomizedSearchCV):
            search = self.source
            return list(ParameterSampler(search.param_distributions, search.n_iter, random_state=self.seed))
        return list(ParameterGrid(self.source.param_grid if isinstance(self.source, GridSearchCV) else {}))

    def run(self, rows: Fold, views: dict[View, EncodedFold]) -> Outcome:
        sample, train, test, codes, weights, classes = views[self.view]
        settings = self.settings()
        with threadpool_limits(1, "openmp"):  # the comparison's own threads fill the cores
            accuracies = tuning.cross_validate(partial(self._predictions, sample), sample)
            accuracies = np.resize(accuracies, (len(settings), 1))
            accuracies[: -self.trials] = -1  # a grid of trees may have a setting to spare
            best, _ = tuning.best_trial(accuracies)
            model = self._fitted(settings[best], train, codes, weights)
            scores = _by_class(_ranking(model, test), model.classes_, classes)
        setting = ", ".join(f"{name} {value}" for name, value in settings[best].items()) or "as given"
        return Outcome(accuracies.max(), setting, scores)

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
            largest = self._untrained(X[train]).set_params(max_leaf_nodes=size, max_iter=counts[-1])
            by_round = staged_predictions(largest, X[train], codes[train], weights[train], X[test])
            yield from np.array(list(by_round))[counts - 1]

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


def _ranking(model: Any, X: np.ndarray) -> np.ndarray:
    """The finest scores that a scikit-learn classifier gives."""
    if hasattr(model, "predict_proba"):
        return model.predict_proba(X)
    if hasattr(model, "decision_function"):
        return model.decision_function(X)
    return model.predict(X)[:, None] == model.classes_


def _by_class(known: np.ndarray, codes: np.ndarray, classes: int) -> np.ndarray:
    """A column for each class, from scores for the `codes` that were trained on. No other ever wins."""
    scores = np.full((len(known), classes), NEVER)
    scores[:, codes] = np.column_stack([-known, known]) if known.ndim == 1 else known
    return scores


def _projected_widths(kernel: ProjectedKernel, X: np.ndarray, count: int) -> Widths:
    widths: Widths = []
    # Without entanglement, γ = 0.5 makes it fall off as the fidelity does. With it, the Bloch vectors are
    # short, and differ that much only when they are nearly random. So the grid lies below this bandwidth.
    natural = tuning.natural_bandwidth(kernel.replace(bandwidth=1.0, gamma=0.5), X)
    for bandwidth in *np.geomspace(natural / 6, natural, (count - 1) // 2), kernel.bandwidth:
        scaled = kernel.replace(bandwidth=bandwidth)
        distances = pdist(scaled.features(X[shown_rows(len(X))]), "sqeuclidean")
        typical = np.median(distances[distances > 1e-12]) if (distances > 1e-12).any() else 1.0
        for gamma in 0.5 / typical, 4 / typical:  # a typical pair of rows at exp(−0.5), and at exp(−4)
            widths.append((f"bandwidth {bandwidth:.3g}, γ {gamma:.3g}", scaled.replace(gamma=gamma)))
    return widths[-count:]


def _classical_widths(name: str, X: np.ndarray, count: int) -> Widths:
    """These kernels depend on origin and scale, so rows are centred and get a mean length of 1."""
    centre = X.mean(axis=0)
    length = np.sqrt(X.var(axis=0).sum()) or 1.0

    def kernel(gamma: float, *row_sets: np.ndarray) -> np.ndarray:
        rows = [(each - centre) / length for each in row_sets]
        if name == "polynomial":  # divided by its typical diagonal, so that C means the same for every γ
            return classical_kernel(name, gamma / (1 + gamma), 1 / (1 + gamma), *rows)
        return classical_kernel(name, gamma, -1 if name == "sigmoid" else 0, *rows)

    return [(f"γ {gamma:.3g}", partial(kernel, gamma)) for gamma in np.geomspace(*GAMMA_RANGES[name], count)]
