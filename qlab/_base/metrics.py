"""Scores and intervals."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit


def wilson(successes: int, trials: int, confidence: float = 0.95) -> tuple[float, float]:
    """Wilson score interval for a proportion; (0, 1) when there were no trials."""
    from scipy.stats import binomtest

    if trials == 0:
        return 0.0, 1.0
    low, high = binomtest(int(successes), int(trials)).proportion_ci(confidence, method="wilson")
    return float(low), float(high)


def rate(outcomes: ArrayLike) -> dict[str, float]:
    """The share of true `outcomes` with its 95% Wilson interval. Of no outcomes, the share is NaN."""
    count, total = int(np.sum(np.asarray(outcomes))), np.size(outcomes)
    low, high = wilson(count, total)
    share = count / total if total else np.nan
    return {"count": count, "of": total, "value": share, "low": low, "high": high}


def half_width(values: ArrayLike, confidence: float = 0.95) -> float:
    """Half the width of Student's interval for the mean; NaN for a single value."""
    sample = np.asarray(values, dtype=float)
    if len(sample) < 2:
        return float("nan")
    return float(stdtrit(len(sample) - 1, (1 + confidence) / 2) * sample.std(ddof=1) / np.sqrt(len(sample)))


def classification_scores(truth: ArrayLike, predicted: ArrayLike, positive: object = 1) -> dict[str, float]:
    """Accuracy, balanced accuracy, F1, and the weighted F1 that the malware paper reports.

    F1 is that of the `positive` class or, with None, the mean over the classes. Without such rows it is NaN.
    """
    truth, predicted = np.asarray(truth), np.asarray(predicted)
    classes, counts = np.unique(truth, return_counts=True)
    hits = np.array([np.sum(predicted[truth == label] == label) for label in classes])
    f1 = 2 * hits / (counts + [np.sum(predicted == label) for label in classes])
    return {
        "accuracy": float(hits.sum() / counts.sum()),
        "balanced_accuracy": float(np.mean(hits / counts)),
        "f1": float(f1.mean())
        if positive is None
        else dict(zip(classes, f1, strict=True)).get(positive, np.nan),
        "f1_weighted": float(np.average(f1, weights=counts)),
    }


def balancing_weights(codes: np.ndarray) -> np.ndarray:
    """A weight for each class code that makes the classes count equally."""
    counts = np.bincount(codes)
    return counts.mean() / np.maximum(counts, 1)


def detection(truth: np.ndarray, scores: np.ndarray, false_positive_rate: float) -> np.ndarray:
    """For each row: 1 if it is caught at that rate of false positives, 0 if missed, and NaN if negative.

    `truth` holds class codes, and `scores` a column for each. Of two classes the second is positive; of more,
    each is in turn.
    """
    caught = np.full(len(truth), np.nan)
    for code in _detectable(truth, scores):
        negatives = np.sort(scores[truth != code, code])[::-1]
        allowed = int(false_positive_rate * len(negatives) + 1e-9)
        caught[truth == code] = scores[truth == code, code] > negatives[allowed]
    return caught


def roc_auc(truth: np.ndarray, scores: np.ndarray) -> float:
    """The area under the ROC curve, for the arguments of `detection`. NaN if the rows are of one class."""
    from scipy.stats import rankdata

    areas = []
    for code in _detectable(truth, scores):  # from ranks, in a twentieth of the time of roc_auc_score
        ranks = rankdata(scores[:, code])[truth == code]
        areas.append((ranks.mean() - (len(ranks) + 1) / 2) / (len(truth) - len(ranks)))
    return float(np.mean(areas)) if areas else np.nan


def _detectable(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    present = np.unique(truth)
    return present[:0] if len(present) < 2 else present if scores.shape[1] > 2 else present[1:]


def cross_validation_interval(
    values: Sequence[np.ndarray],
    weights: Sequence[np.ndarray],
    folds: Sequence[tuple[np.ndarray, np.ndarray]],
    groups: np.ndarray | None = None,
    independent: bool = True,
) -> tuple[float, float, float]:
    """The mean over folds of a score, and its 95% interval, from a value and a weight for each test row.

    The variance is that of sampling the rows, where a row counts once however often it is tested, and so
    does a group. Each row also trains the other folds, which adds twice test rows/training rows of it.
    Unless the rows are `independent`, whole folds may differ, and it is at least Nadeau and Bengio's (2003).
    """
    shares = [weight / weight.sum() for weight in weights]
    means = np.array([share @ value for share, value in zip(shares, values, strict=True)])
    mean, count = float(means.mean()), len(folds)
    tested = np.concatenate([test for _, test in folds])
    units = np.unique(tested if groups is None else groups[tested], return_inverse=True)[1]
    share = np.concatenate(shares) / count
    pulls, unit_shares = (
        np.bincount(units, share * (np.concatenate(values) - mean)),
        np.bincount(units, share),
    )
    overlap = len(tested) / sum(len(train) for train, _ in folds) if count > 1 else 0.0
    # As if one row more had gone each way, or models that happen to agree would be known to be equal.
    unseen = 2 * np.sum(np.bincount(tested, share) ** 2) ** 2
    effective_units = max(1 / np.sum(unit_shares**2), 2)
    half = stdtrit(effective_units - 1, 0.975) * np.sqrt((1 + 2 * overlap) * np.sum(pulls**2) + unseen)
    if count > 1:
        half = max(half, half_width(means) * (1 if independent else np.sqrt(1 + count * overlap)))
    return mean, mean - float(half), mean + float(half)
