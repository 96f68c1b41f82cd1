"""The paper's five classical detectors, on QKNN's dictionary and under its decision rule."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.svm import OneClassSVM

from qlab._base.checks import require_choice
from qlab.tdos.qknn import KERNELS, QKNN, Detector

CLASSICAL = ("isolation forest", "one-class svm", "lof", "gaussian mixture", "knn")
DETECTORS = (*KERNELS, *CLASSICAL)
LOF_NEIGHBOURS = 20
MIXTURE_COMPONENTS = 16
CALLS_PER_COMPONENT = 30
SVM_NU = 0.1
SVM_CALLS = 10_000  # libsvm cannot be stopped, and would take minutes on the largest dictionary


@dataclass(eq=False, repr=False)
class Classical(Detector):
    """A scikit-learn model of standardised east and north, and of the time of day as a point on a circle."""

    name: str
    dictionary_size: int = 2000
    k: int = 5
    seed: int = 0
    timezone: str | None = None

    def _learn(self, dictionary: np.ndarray) -> None:
        size = len(dictionary)
        components = min(MIXTURE_COMPONENTS, max(1, size // CALLS_PER_COMPONENT))
        models = {
            "isolation forest": IsolationForest(random_state=self.seed),
            "one-class svm": OneClassSVM(nu=SVM_NU),
            "lof": LocalOutlierFactor(min(LOF_NEIGHBOURS, size - 1), novelty=True),
            "gaussian mixture": GaussianMixture(
                components, reg_covar=1e-4, max_iter=500, random_state=self.seed
            ),
            "knn": NearestNeighbors(n_neighbors=self.k + 1, algorithm="kd_tree"),
        }
        self._mean = dictionary[:, :2].mean(axis=0)
        self._spread = max(float(np.sqrt(dictionary[:, :2].var(axis=0).mean())), 0.01)
        used = SVM_CALLS if self.name == "one-class svm" else size
        self.model_ = models[self.name].fit(self._features(dictionary)[:used])

    def _features(self, points: np.ndarray) -> np.ndarray:
        places = (points[:, :2] - self._mean) / self._spread
        return np.column_stack([places, np.cos(points[:, 2]), np.sin(points[:, 2])])

    def _score(self, points: np.ndarray, own: np.ndarray) -> np.ndarray:
        features, is_new = self._features(points), own < 0
        if self.name == "knn":  # a call of the dictionary finds itself first
            distances, _ = self.model_.kneighbors(features)
            return -np.where(is_new, distances[:, :-1].mean(axis=1), distances[:, 1:].mean(axis=1))
        scores = self.model_.score_samples(features)
        if self.name == "lof":
            return np.where(is_new, scores, self.model_.negative_outlier_factor_[own])
        return scores


def make_detector(
    name: str, dictionary_size: int = 2000, k: int = 5, seed: int = 0, **settings: Any
) -> Detector:
    """Make one of the seven detectors. With one seed, they share their dictionary and their samples.

    Parameters
    ----------
    name : str
        One of `DETECTORS`: "quantum", "harmonic", "isolation forest", "one-class svm", "lof", "gaussian
        mixture" or "knn".
    dictionary_size : int
        The most calls to learn from.
    k : int
        The number of neighbours, for QKNN and "knn".
    seed : int
        Seeds the dictionary, the samples and the model.
    **settings
        `timezone` for any detector, and `power`, `regularisation`, `epsilon` and `span` for `QKNN`.

    Returns
    -------
    Detector
        An unfitted detector with the methods of `QKNN`.
    """
    if require_choice("detector", name, DETECTORS) in KERNELS:
        return QKNN(name, dictionary_size, k, seed=seed, **settings)
    return Classical(name, dictionary_size, k, seed, settings.get("timezone"))
