"""The preprocessing and splits of "Quantum Computing Methods for Malware Detection"."""

import warnings
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, QuantileTransformer, StandardScaler

ANGLE_RANGES = {"unit": 1.0, "pi": np.pi, "two_pi": 2 * np.pi}
COLUMN_SCALINGS = ("standard", "quantile", "none")
COMPONENT_SCALINGS = (*ANGLE_RANGES, "standard")


class RankScaler(QuantileTransformer):
    """Takes fewer quantiles for fewer rows, where its parent would warn."""

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return super().fit(X)


class QubitPCA(PCA):
    """In double precision, and with errors that speak of qubits."""

    def fit_transform(self, X: ArrayLike, y: None = None) -> np.ndarray:
        rows, columns = np.shape(X)
        if self.n_components > min(rows, columns):
            raise ValueError(
                f"{self.n_components} qubits need as many columns and training rows, and the data has "
                f"{columns:,} and {rows:,}. Set qubits to at most {min(rows, columns)}."
            )
        # In single precision, the number of BLAS threads would change the angles in their sixth digit.
        return super().fit_transform(np.asarray(X, dtype=float))


def paper_encoder(qubits: int, columns: str = "standard", components: str = "unit") -> Pipeline:
    """Scale the columns, keep one principal component a qubit, and scale those. The paper names no scaling.

    `components` is "unit" for [0, 1], "pi" for [0, π], "two_pi" for [0, 2π], or "standard".
    """
    for what, choice, known in (
        ("column", columns, COLUMN_SCALINGS),
        ("component", components, COMPONENT_SCALINGS),
    ):
        if choice not in known:
            raise ValueError(f"Unknown {what} scaling {choice!r}. Choose from {', '.join(known)}.")
    column_scalers = {
        "standard": StandardScaler(),
        "quantile": RankScaler(n_quantiles=100, random_state=0),
    }
    return make_pipeline(
        SimpleImputer(strategy="median", keep_empty_features=True),
        column_scalers.get(columns, "passthrough"),
        QubitPCA(qubits, random_state=0),
        MinMaxScaler((0, ANGLE_RANGES[components])) if components in ANGLE_RANGES else StandardScaler(),
    )


def resolve_scaling(X: ArrayLike, column_scaling: str = "auto") -> str:
    """The scaling "auto" leaves pixels and byte shares as they are, and ranks other columns."""
    if column_scaling != "auto":
        return column_scaling
    values = np.asarray(X)
    return "none" if np.nanmin(values) >= 0 and np.nanmax(values) <= 1 else "quantile"


def class_shortfall(y: ArrayLike, rows: int) -> str | None:
    """Why `rows` balanced rows cannot be drawn from these labels, or None if they can."""
    classes, counts = np.unique(np.asarray(y), return_counts=True)
    if len(classes) < 2:
        return "the labels have only one class"
    needed = -(-rows // len(classes))
    if counts.min() < needed:
        return f"needs {needed:,} rows of each class, and the smallest class has {counts.min():,}"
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
