"""Look for fields that give the label away by themselves."""

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score

from qlab._base.progress import progress

_FOREST_ROWS = 5000  # of each class
_FLAGS = {
    "is a DLL": ("Characteristics", 0x2000),
    "is 64-bit": ("Magic", 0x200),
    "has ASLR": ("DllCharacteristics", 0x40),
}


def with_flags(X: pd.DataFrame) -> pd.DataFrame:
    """`X` and, where it has PE header fields, the yes-or-no facts that are packed into their bits."""
    flags = {
        flag: (X[field] // bit % 2).astype(float)
        for flag, (field, bit) in _FLAGS.items()
        if field in X.columns
    }
    return pd.concat([X.drop(columns=list(flags), errors="ignore"), pd.DataFrame(flags, X.index)], axis=1)


def single_field_accuracy(X: pd.DataFrame, y: np.ndarray, seed: int = 0, bins: int = 16) -> pd.DataFrame:
    """How well each varying field predicts `y` alone, best first. Chance is one over the number of classes.

    The rule cuts the field at training quantiles and gives each bin to the class that favours it most, with
    a bin of its own for empty values. Scores are balanced accuracies on held-out rows, over up to five folds.
    """
    _, y, sizes = np.unique(y, return_inverse=True, return_counts=True)
    folds = _folds(y, seed)
    scores = []
    for field, column in progress(X.items(), "Auditing fields", total=X.shape[1]):
        if column.nunique(dropna=False) < 2:
            continue
        values, correct = column.to_numpy(float), np.zeros(len(y))
        for train, test in folds:
            known = np.sort(values[train][~np.isnan(values[train])])
            edges = np.unique(known[np.arange(1, bins) * len(known) // bins]) if len(known) else known
            # A value on an edge has a bin to itself, since header fields pile up on a few values.
            cell = np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")
            cell[np.isnan(values)] = 2 * bins
            votes = np.bincount(cell[train] * len(sizes) + y[train], minlength=(2 * bins + 1) * len(sizes))
            winner = (votes.reshape(-1, len(sizes)) / np.bincount(y[train])).argmax(axis=1)
            correct[test] = winner[cell[test]] == y[test]
        scores.append((field, np.mean(np.bincount(y, correct) / sizes)))
    frame = pd.DataFrame(scores, columns=["field", "balanced accuracy"])
    return frame.sort_values("balanced accuracy", ascending=False, kind="stable", ignore_index=True)


def all_fields_accuracy(X: pd.DataFrame, y: np.ndarray, seed: int = 0) -> float:
    """The same score for a small forest that sees every field, as a yardstick for the single ones."""
    shuffled = pd.Series(y).sample(frac=1, random_state=seed)
    rows = shuffled.groupby(shuffled).head(_FOREST_ROWS).index.to_numpy()
    values = np.arcsinh(X.iloc[rows].to_numpy(float))  # random cuts would waste themselves on huge values
    forest = ExtraTreesClassifier(30, class_weight="balanced", random_state=seed)
    folds = _folds(y[rows], seed)
    return float(cross_val_score(forest, values, y[rows], cv=folds, scoring="balanced_accuracy").mean())


def _folds(y: np.ndarray, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    sizes = np.unique(y, return_counts=True)[1]
    if len(sizes) < 2 or sizes.min() < 2:
        raise ValueError(f"The audit needs at least 2 rows of each class; the classes have {sizes.tolist()}.")
    return list(StratifiedKFold(min(5, sizes.min()), shuffle=True, random_state=seed).split(y, y))
