"""The paper's five classical detectors, on QKNN's dictionary and under its decision rule."""

from typing import Any

import numpy as np

from qlab.tdos.detector import Detector, Points
from qlab.tdos.qknn import KERNELS, QKNN

LOF_NEIGHBOURS = 20
MIXTURE_COMPONENTS = 16
CALLS_PER_COMPONENT = 30
SVM_NU = 0.1


class Classical(Detector):
    """Sees standardised east and north, and the time of day as a point on a circle."""

    def _learn(self, dictionary: Points) -> None:
        self._mean = dictionary.places.mean(axis=0)
        self._spread = max(float(np.sqrt(dictionary.places.var(axis=0).mean())), 0.01)
        self.model_ = self._model(len(dictionary.phase)).fit(self._features(dictionary))

    def _features(self, points: Points) -> np.ndarray:
        places = (points.places - self._mean) / self._spread
        return np.column_stack([places, np.cos(points.phase), np.sin(points.phase)])

    def _model(self, size: int) -> Any:
        raise NotImplementedError

    def _score(self, points: Points, own: np.ndarray) -> np.ndarray:
        return self.model_.score_samples(self._features(points))


class Forest(Classical):
    def _model(self, size: int) -> Any:
        from sklearn.ensemble import IsolationForest

        return IsolationForest(random_state=self.seed)


class OneClass(Classical):
    def _model(self, size: int) -> Any:
        from sklearn.svm import OneClassSVM

        return OneClassSVM(nu=SVM_NU)


class Mixture(Classical):
    def _model(self, size: int) -> Any:
        from sklearn.mixture import GaussianMixture

        components = min(MIXTURE_COMPONENTS, max(1, size // CALLS_PER_COMPONENT))
        return GaussianMixture(components, reg_covar=1e-4, max_iter=500, random_state=self.seed)


class LocalOutliers(Classical):
    def _model(self, size: int) -> Any:
        from sklearn.neighbors import LocalOutlierFactor

        return LocalOutlierFactor(min(LOF_NEIGHBOURS, size - 1), novelty=True)

    def _score(self, points: Points, own: np.ndarray) -> np.ndarray:
        return np.where(own < 0, super()._score(points, own), self.model_.negative_outlier_factor_[own])


class Neighbours(Classical):
    """Minus the mean distance to the k nearest calls."""

    def _model(self, size: int) -> Any:
        from sklearn.neighbors import NearestNeighbors

        return NearestNeighbors(n_neighbors=self.k + 1, algorithm="kd_tree")

    def _score(self, points: Points, own: np.ndarray) -> np.ndarray:
        distances, _ = self.model_.kneighbors(self._features(points))
        return -np.where(own < 0, distances[:, :-1].mean(axis=1), distances[:, 1:].mean(axis=1))


CLASSICAL = {
    "isolation forest": Forest,
    "one-class svm": OneClass,
    "lof": LocalOutliers,
    "gaussian mixture": Mixture,
    "knn": Neighbours,
}
DETECTORS = (*KERNELS, *CLASSICAL)


def make_detector(
    name: str, dictionary_size: int = 2000, k: int = 5, seed: int = 0, **kernel_settings: Any
) -> Detector:
    """An unfitted detector by its name in `DETECTORS`. Further keywords reach QKNN alone."""
    if name in KERNELS:
        return QKNN(name, dictionary_size, k, seed=seed, **kernel_settings)
    if name not in CLASSICAL:
        raise ValueError(f"Unknown detector {name!r}. Choose from {', '.join(DETECTORS)}.")
    return CLASSICAL[name](dictionary_size=dictionary_size, k=k, seed=seed)
