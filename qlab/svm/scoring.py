"""Scores of one test fold, and the interval of a paired difference over folds."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit
from sklearn.metrics import auc, roc_curve

from qlab.svm.folds import Fold

FALSE_POSITIVE_RATE = 0.01
SCORES = ["accuracy", "balanced_accuracy", "f1", "roc_auc", "detection_at_1pct"]


def balancing_weights(codes: np.ndarray) -> np.ndarray:
    """A weight for each class code that makes the classes count equally."""
    counts = np.bincount(codes)
    return counts.mean() / np.maximum(counts, 1)


def fold_scores(truth: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """`scores` has one column a class. With two, the last is positive; with more, each in turn, averaged.

    What a fold cannot show, such as a ROC curve without positive rows, is NaN.
    """
    predicted = scores.argmax(axis=1)
    right = predicted == truth
    f1s, areas, detections = [], [], []
    for code in np.unique(truth) if scores.shape[1] > 2 else np.intersect1d(truth, [1]):
        positive = truth == code
        f1s.append(2 * right[positive].sum() / (positive.sum() + (predicted == code).sum()))
        if not positive.all():
            false, true, _ = roc_curve(positive, scores[:, code], drop_intermediate=False)
            areas.append(auc(false, true))
            detections.append(true[false <= FALSE_POSITIVE_RATE].max())
    means = [np.mean(values) if values else np.nan for values in (f1s, areas, detections)]
    return dict(
        zip(
            SCORES,
            [right.mean(), np.average(right, weights=balancing_weights(truth)[truth]), *means],
            strict=True,
        )
    )


def corrected_interval(
    gains: Sequence[np.ndarray],
    weights: Sequence[np.ndarray],
    folds: Sequence[Fold],
    confidence: float = 0.95,
) -> tuple[float, float, float]:
    """The mean over folds of a score, and its interval.

    `gains` and `weights` hold, for each fold, a value for each test row.

    Folds share most of their training rows, so their scores vary less than fresh samples would. Nadeau and
    Bengio (2003) correct Student's 1/k to 1/k + test rows/training rows. A few folds can also agree by luck,
    so the error is never taken to be less than that of sampling the test rows alone.
    """
    shares = [weight / weight.sum() for weight in weights]
    means = np.array([share @ gain for share, gain in zip(shares, gains, strict=True)])
    mean, count = means.mean(), len(folds)
    overlap = sum(len(test) for _, test in folds) / sum(len(train) for train, _ in folds)
    between_folds = (1 / count + overlap) * means.var(ddof=1)
    pulls = np.concatenate(shares) * (np.concatenate(gains) - mean) / count
    between_rows = np.sum(np.bincount(np.concatenate([test for _, test in folds]), pulls) ** 2)
    half = stdtrit(count - 1, (1 + confidence) / 2) * np.sqrt(max(between_folds, between_rows))
    return float(mean), float(max(mean - half, -1)), float(min(mean + half, 1))
