"""Scores and intervals."""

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
    """Accuracy, the F1 of the `positive` class, and the weighted F1 that the malware paper reports."""
    from sklearn.metrics import f1_score

    return {
        "accuracy": float(np.mean(np.asarray(truth) == np.asarray(predicted))),
        "f1": float(f1_score(truth, predicted, labels=[positive], average="macro", zero_division=0)),
        "f1_weighted": float(f1_score(truth, predicted, average="weighted", zero_division=0)),
    }
