"""Scores and intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit


def wilson(successes: int, trials: int) -> tuple[float, float]:
    """The 95% Wilson interval for a proportion; (0, 1) when there were no trials."""
    from scipy.stats import binomtest

    if trials == 0:
        return 0.0, 1.0
    low, high = binomtest(int(successes), int(trials)).proportion_ci(method="wilson")
    return float(low), float(high)


def half_width(values: ArrayLike, overlap: float = 0.0) -> float:
    """Half the width of Student's 95% interval for the mean; NaN for a single value.

    Scores on splits of one table share rows, and so vary less than scores on fresh tables would. `overlap`,
    the test rows over the table's other rows, allows for that as Nadeau and Bengio (2003) do.
    """
    sample = np.asarray(values, dtype=float)
    if len(sample) < 2:
        return float("nan")
    return float(stdtrit(len(sample) - 1, 0.975) * sample.std(ddof=1) * np.sqrt(1 / len(sample) + overlap))


def mean_scores(scores: Any, keys: list[str], metric: str) -> Any:
    """The `mean` and `half_width` of each group of a DataFrame's rows, which may have an `overlap` column."""
    overlap = scores.get("overlap", 0 * scores[metric])
    groups = scores.groupby(keys, sort=False)[metric]
    return groups.agg(mean="mean", half_width=lambda values: half_width(values, overlap[values.index].mean()))


def regression_scores(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """R², and the root mean square error in the target's units."""
    from sklearn.metrics import r2_score, root_mean_squared_error

    return {"r2": float(r2_score(truth, predicted)), "rmse": float(root_mean_squared_error(truth, predicted))}


def classification_scores(truth: np.ndarray, predicted: np.ndarray, classes: int) -> dict[str, float]:
    """Accuracy and F1 from class codes.

    Of two classes, F1 is that of code 1, and NaN if no row has it. Of more, it is their mean.
    """
    confusion = np.bincount(classes * truth + predicted, minlength=classes**2).reshape(classes, classes)
    hits, counts = confusion.diagonal(), confusion.sum(axis=1)
    present = counts > 0
    f1 = 2 * hits / np.where(present, counts + confusion.sum(axis=0), np.nan)
    return {
        "accuracy": float(hits.sum() / counts.sum()),
        "balanced_accuracy": float(np.mean(hits[present] / counts[present])),
        "f1": float(f1[1] if classes == 2 else np.nanmean(f1)),
        "f1_weighted": float(np.nansum(f1 * counts) / counts.sum()),  # which the malware paper reports
    }


def roc_area(sorted_negatives: np.ndarray, positives: np.ndarray) -> float:
    """The chance that a positive row scores above a negative one, with ties as halves."""
    beaten = np.searchsorted(sorted_negatives, positives)
    beaten_or_tied = np.searchsorted(sorted_negatives, positives, side="right")
    return float(np.mean(beaten + beaten_or_tied) / (2 * len(sorted_negatives)))


def ranking_scores(truth: np.ndarray, scores: np.ndarray, false_positive_rate: float) -> list[float]:
    """The area under the ROC curve, and the share detected at that rate. NaN if the rows are of one class.

    `scores` has a column for each class code. Of two classes the second is positive; of more, each in turn.
    A rate of 1 in n cannot be read from fewer than n negative rows, so the share is then NaN too.
    """
    present, found = np.unique(truth), []
    if len(present) < 2:
        return [np.nan, np.nan]
    for code in present if scores.shape[1] > 2 else [1]:
        positives, negatives = scores[truth == code, code], np.sort(scores[truth != code, code])
        allowed = int(false_positive_rate * len(negatives) + 1e-9)
        detected = np.mean(positives > negatives[-1 - allowed]) if 0 < allowed < len(negatives) else np.nan
        found.append([roc_area(negatives, positives), detected])
    return np.mean(found, axis=0).tolist()


def balancing_weights(codes: np.ndarray) -> np.ndarray:
    """A weight for each class code that makes the classes count equally."""
    counts = np.bincount(codes)
    return counts.mean() / np.maximum(counts, 1)


def cross_validation_interval(
    values: Sequence[np.ndarray],
    weights: Sequence[np.ndarray],
    folds: Sequence[tuple[np.ndarray, np.ndarray]],
    groups: np.ndarray | None = None,
    independent: bool = True,
) -> tuple[float, float, float]:
    """The mean over folds of a score, and its 95% interval, from a value and a weight for each test row.

    The variance is that of sampling the rows. A row or a group counts once, however often it is tested. As
    each row also trains the other folds, the variance is multiplied by 1 + 2 × test rows/training rows.
    Unless the rows are `independent`, whole folds may differ, and the interval is at least Nadeau and
    Bengio's (2003) over the folds.
    """
    shares = [weight / weight.sum() for weight in weights]
    means = np.array([share @ value for share, value in zip(shares, values, strict=True)])
    mean, count = float(means.mean()), len(folds)
    tested = np.concatenate([test for _, test in folds])
    units = np.unique(tested if groups is None else groups[tested], return_inverse=True)[1]
    share = np.concatenate(shares) / count
    deviations = np.bincount(units, share * (np.concatenate(values) - mean))
    overlap = len(tested) / sum(len(train) for train, _ in folds) if count > 1 else 0.0
    # One more win and one more loss, so that two models that agree on every row get no interval of width 0.
    floor = 2 * np.sum(np.bincount(tested, share) ** 2) ** 2
    effective_units = max(1 / np.sum(np.bincount(units, share) ** 2), 2)
    half = stdtrit(effective_units - 1, 0.975) * np.sqrt((1 + 2 * overlap) * np.sum(deviations**2) + floor)
    if count > 1 and not independent:
        half = max(half, half_width(means, overlap))
    return mean, mean - float(half), mean + float(half)
