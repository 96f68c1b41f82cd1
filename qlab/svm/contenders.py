"""The models that `compare` tries. Each gets the same number of trials: six shapes × three strengths."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from qiskit import QuantumCircuit
from scipy.spatial.distance import pdist
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel, sigmoid_kernel
from threadpoolctl import ThreadpoolController

from qlab.quantum.kernel import FidelityKernel
from qlab.quantum.maps import MAP_NAMES, feature_map
from qlab.quantum.projected import ProjectedKernel
from qlab.svm import tuning
from qlab.svm.packed import packed_map
from qlab.svm.tuning import C_GRID, TuningSet

QUANTUM = (*MAP_NAMES, "projected", "packed")
CLASSICAL = ("rbf", "linear", "polynomial", "sigmoid", "trees", "rbf wide")
WIDE = ("packed", "rbf wide")
CEILING = "trees on all columns"

TREE_COUNTS = (3, 6, 12, 24, 40, 60)
TREE_LEAVES = (4, 12, 31)
SEARCHED_COLUMNS = 64
SHOWN_ROWS = 300

Kernel = Callable[..., np.ndarray]  # kernel(X) or kernel(X, Y)
Shapes = list[tuple[str, Kernel]]


class Fitted(NamedTuple):
    """`scores` has a row for each test row and a column for each class."""

    scores: np.ndarray
    setting: str
    matrix: np.ndarray | None


def shown_rows(count: int) -> slice:
    """The training rows whose kernel matrix is kept for the diagnostics."""
    return slice(None, None, -(-count // SHOWN_ROWS))


@dataclass(frozen=True)
class KernelModel:
    """An SVM. `view` names the encoding that it is given, and `shapes` makes six kernels to suit the rows."""

    name: str
    side: str
    view: str
    shapes: Callable[[np.ndarray], Shapes]

    def tune(self, rows: TuningSet, weights: np.ndarray) -> np.ndarray:
        grams = (kernel(rows.angles) for _, kernel in self.shapes(rows.angles))
        return np.array(
            [tuning.score_penalties(gram, rows, C_GRID, weights, patient=False) for gram in grams]
        )

    def fit(
        self,
        trial: tuple[int, int],
        train: np.ndarray,
        codes: np.ndarray,
        test: np.ndarray,
        weights: np.ndarray,
    ) -> Fitted:
        (shape, kernel), C = self.shapes(train)[trial[0]], C_GRID[trial[1]]
        gram, shown = kernel(train), shown_rows(len(train))
        svm = tuning.fit_svm(gram, codes, C, weights, patient=False)
        scores = tuning.svm_scores(svm, kernel(test, train), len(weights))
        return Fitted(scores, f"{shape}, C {C:g}", gram[shown, shown].copy())


@dataclass(frozen=True)
class BoostedTrees:
    """Gradient-boosted trees. One fit gives all six numbers of trees."""

    name: str
    side: str
    view: str
    seed: int

    def tune(self, rows: TuningSet, weights: np.ndarray) -> np.ndarray:
        def predict(train: np.ndarray, test: np.ndarray) -> Iterator[np.ndarray]:
            for leaves in TREE_LEAVES:
                model = self._grow(rows.angles[train], rows.codes[train], weights, TREE_COUNTS[-1], leaves)
                stages = list(model.staged_predict(rows.angles[test]))
                yield from (stages[count - 1] for count in TREE_COUNTS)

        with _openmp().limit(limits=1):
            scores = tuning.cross_validate(predict, rows.codes, rows.folds, weights)
        return np.resize(scores, (len(TREE_LEAVES), len(TREE_COUNTS))).T

    def fit(
        self,
        trial: tuple[int, int],
        train: np.ndarray,
        codes: np.ndarray,
        test: np.ndarray,
        weights: np.ndarray,
    ) -> Fitted:
        count, leaves = TREE_COUNTS[trial[0]], TREE_LEAVES[trial[1]]
        scores = np.full((len(test), len(weights)), tuning.NEVER)
        with _openmp().limit(limits=1):
            model = self._grow(train, codes, weights, count, leaves)
            scores[:, model.classes_] = model.predict_proba(test)
        return Fitted(scores, f"{count} trees of {leaves} leaves", None)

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
        return model.fit(X, codes, None if (weights == 1).all() else weights[codes])


Model = KernelModel | BoostedTrees


@cache
def _openmp() -> Any:
    """The comparison's own threads fill the cores, so the trees must not start more."""
    return ThreadpoolController().select(user_api="openmp")


def quantum_model(choice: str | QuantumCircuit, qubits: int, reps: int, entanglement: str) -> KernelModel:
    if isinstance(choice, QuantumCircuit):
        return KernelModel(choice.name, "quantum", "angles", partial(_fidelity_shapes, lambda _: choice))
    if choice not in QUANTUM:
        raise ValueError(f"Unknown quantum model {choice!r}. Choose from {', '.join(QUANTUM)}, or a circuit.")
    if choice == "packed":
        return KernelModel(choice, "quantum", "wide", partial(_packed_shapes, qubits))
    name, shapes = ("zz", _projected_shapes) if choice == "projected" else (choice, _fidelity_shapes)
    circuit = partial(feature_map, name, reps=reps, entanglement=entanglement)
    return KernelModel(choice, "quantum", "angles", partial(shapes, circuit))


def classical_model(name: str, seed: int) -> Model:
    if name not in CLASSICAL:
        raise ValueError(f"Unknown classical model {name!r}. Choose from {', '.join(CLASSICAL)}.")
    if name == "trees":
        return BoostedTrees(name, "classical", "angles", seed)
    shapes = _rbf_shapes if name.startswith("rbf") else partial(_dot_product_shapes, name)
    return KernelModel(name, "classical", "wide" if name in WIDE else "angles", shapes)


def _scaled(kernel: Kernel, bandwidth: float, *row_sets: np.ndarray) -> np.ndarray:
    return kernel(*(bandwidth * rows for rows in row_sets))


def _at_bandwidths(kernel: Kernel, bandwidths: list[float]) -> Shapes:
    return [(f"bandwidth {bandwidth:g}", partial(_scaled, kernel, bandwidth)) for bandwidth in bandwidths]


def _fidelity_shapes(circuit: Callable[[int], QuantumCircuit], X: np.ndarray) -> Shapes:
    kernel = FidelityKernel(circuit(X.shape[1]))
    return _at_bandwidths(kernel, [*tuning.bandwidth_grid(kernel, X)[:-1], 1.0])


def _packed_shapes(qubits: int, X: np.ndarray) -> Shapes:
    kernel = FidelityKernel(packed_map(qubits))
    return _at_bandwidths(kernel, tuning.bandwidth_grid(kernel, X))


def _projected_shapes(circuit: Callable[[int], QuantumCircuit], X: np.ndarray) -> Shapes:
    """Three bandwidths, each with a γ that puts a typical pair of rows at exp(−0.5) and one at exp(−4)."""
    projected = ProjectedKernel(feature_map := circuit(X.shape[1]))
    natural = tuning.natural_bandwidth(FidelityKernel(feature_map), X)

    def kernel(gamma: float, *row_sets: np.ndarray) -> np.ndarray:
        return rbf_kernel(*map(projected.features, row_sets), gamma=gamma)

    shapes: Shapes = []
    for bandwidth in natural, 3 * natural, 1.0:
        distances = pdist(projected.features(bandwidth * X[shown_rows(len(X))]), "sqeuclidean")
        typical = np.median(distances[distances > 1e-12]) if (distances > 1e-12).any() else 1.0
        for gamma in 0.5 / typical, 4 / typical:
            setting = f"bandwidth {bandwidth:.3g}, γ {gamma:.3g}"
            shapes.append((setting, partial(_scaled, partial(kernel, gamma), bandwidth)))
    return shapes


def _rbf_shapes(X: np.ndarray) -> Shapes:
    centre = np.median(X, axis=0)  # distances between far-off rows would be lost to rounding

    def kernel(gamma: float, *row_sets: np.ndarray) -> np.ndarray:
        return rbf_kernel(*(rows - centre for rows in row_sets), gamma=gamma)

    bandwidths = tuning.bandwidth_grid(partial(rbf_kernel, gamma=1), X - centre)
    return [(f"γ {bandwidth**2:.3g}", partial(kernel, bandwidth**2)) for bandwidth in bandwidths]


def _dot_product_shapes(name: str, X: np.ndarray) -> Shapes:
    """These kernels depend on the origin and on scale, so rows are centred and given a mean length of 1."""
    centre, length = X.mean(axis=0), np.sqrt(X.var(axis=0).sum()) or 1.0

    def kernel(gamma: float, *row_sets: np.ndarray) -> np.ndarray:
        rows = [(rows - centre) / length for rows in row_sets]
        if name == "linear":
            return gamma * rows[0] @ rows[-1].T
        if name == "sigmoid":
            return sigmoid_kernel(*rows, gamma=gamma, coef0=-1)
        return polynomial_kernel(*rows, degree=3, gamma=gamma / (1 + gamma), coef0=1 / (1 + gamma))

    gammas = {"linear": (0.005, 0.7), "sigmoid": (0.01, 3), "polynomial": (0.03, 10)}[name]
    return [(f"γ {gamma:.2g}", partial(kernel, gamma)) for gamma in np.geomspace(*gammas, 6)]
