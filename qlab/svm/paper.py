"""The preprocessing and splits of "Quantum Computing Methods for Malware Detection"."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler


def paper_encoder(qubits: int) -> Pipeline:
    """Standardise, keep one principal component a qubit, and scale each to [0, 1]."""
    return make_pipeline(
        SimpleImputer(strategy="median", keep_empty_features=True),
        StandardScaler(),
        PCA(qubits, random_state=0),
        MinMaxScaler(),
    )


def class_shortfall(y: ArrayLike, rows: int) -> str | None:
    """Why `rows` balanced rows cannot be drawn from these labels, or None if they can."""
    classes, counts = np.unique(np.asarray(y), return_counts=True)
    if len(classes) < 2:
        return "the labels have only one class"
    needed = -(-rows // len(classes))
    if counts.min() < needed:
        return (
            f"needs {needed:,} rows of each class, and class {classes[counts.argmin()]} has {counts.min():,}"
        )
    return None


def balanced_split(y: ArrayLike, train: int, test: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Positions of training and test rows, with equally many of each class in both. No row repeats."""
    labels = np.asarray(y)
    if reason := class_shortfall(labels, train + test):
        raise ValueError(f"A balanced split of {train:,}/{test:,} is impossible: it {reason}.")
    random, classes = np.random.default_rng(seed), np.unique(labels)
    each = -(-(train + test) // len(classes))
    drawn = [random.permutation(np.flatnonzero(labels == label))[:each] for label in classes]
    in_turns = np.column_stack(drawn).ravel()
    return random.permutation(in_turns[:train]), random.permutation(in_turns[train : train + test])
