"""Labels as integer codes, and the weight of each class."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

HARMLESS_RATIO = 3

ClassWeight = dict[Any, float] | Literal["auto", "balanced"] | None


def encode_labels(y: ArrayLike, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's position among them."""
    if y is None:
        raise ValueError("Training requires y to be passed, but the target y is None.")
    labels = column_or_1d(y, warn=True)
    if len(labels) != rows:
        raise ValueError(f"X has {rows} rows, but y has {len(labels)} labels.")
    if missing := int(pd.isna(labels).sum()):
        raise ValueError(f"{missing} of {rows} labels are empty (NaN). Drop those rows or label them.")
    if labels.dtype == object and not isinstance(labels[0], str):
        labels = np.array(labels.tolist())
    assert_all_finite(labels, input_name="y")
    check_classification_targets(labels)
    classes, codes = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"y holds 1 class ({classes[0]}); a classifier needs at least two.")
    return classes, codes


def class_weights(choice: ClassWeight, classes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """A weight for each class code.

    Unweighted, an SVM may never predict a rare class; fully balanced, it raises many false alarms. So "auto"
    lifts a class that is outnumbered more than three to one, by the square root of the excess.
    """
    if choice is None:
        return np.ones(len(classes))
    if choice == "auto":
        counts = np.bincount(codes)
        return np.sqrt(np.maximum(counts.max() / (HARMLESS_RATIO * counts), 1))
    return compute_class_weight(choice, classes=classes, y=classes[codes])
