"""From scores on history to thresholds that share one false-alarm budget.

A few weeks hold too few alarms to count, so thresholds come from the many smaller peaks. By chance alone,
the peaks of a log-likelihood ratio become e times rarer with each unit of score. Storms lie far above.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qlab.monitor.rhythm import SLOTS
from qlab.monitor.signals import Signal

PEAKS_A_WEEK = 10  # where the fitted tail starts
LEAST_PEAKS = 40
LEAST_RANK = 20  # higher peaks are too few to say where the tail lies
CENSOR_SCALES = 3  # a peak farther out than this counts as only so far
SURGE_WEEKS = 20  # a day is a real surge if chance would take this long to equal it
SURGE_SHARE = 0.2  # of days, at most, are set aside
EVIDENCE = 3  # standard errors by which the peaks must contradict the scale that theory gives
# Calls that come in clumps, as those from one place do, have a longer tail than their variance tells.
CLUMPED_SCALE = 1.2
LEAST_THRESHOLD = 1.0


@dataclass(frozen=True)
class Tail:
    score: float  # ordinary traffic passes this once a week,
    scale: float  # and e times less often for each `scale` more

    def at(self, per_week: float) -> float:
        return float(self.score - self.scale * np.log(per_week))


def surge_days(signals: Sequence[Signal], best: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """The days that chance does not explain. They are no false alarms, and must not raise the thresholds.

    `best` is the highest score by (signal, day, half hour), and `covered` marks the half hours with a feed.
    """
    surge = np.zeros(len(covered), bool)
    scales = [CLUMPED_SCALE if signal.places else 1 for signal in signals]
    for _ in range(3):
        weeks = covered[~surge].sum() / SLOTS
        # Storms still bend the tail here, so only its foot is read.
        feet = [_peaks(scores[~surge], weeks, PEAKS_A_WEEK) for scores in best]
        limits = [
            peaks[-1] + scale * np.log(len(peaks) / weeks * SURGE_WEEKS * len(best))
            for peaks, scale in zip(feet, scales, strict=True)
        ]
        beyond = (best.max(axis=2).T - limits).max(axis=1)
        surge = beyond > max(0, np.quantile(beyond, 1 - SURGE_SHARE))
    return surge


def thresholds(
    signals: Sequence[Signal], best: np.ndarray, covered: np.ndarray, per_week: float
) -> np.ndarray:
    """One for each signal, so that together they raise `per_week` alerts, split by their shares."""
    weeks = covered.sum() / SLOTS
    tails = [_tail(scores, weeks, _least_scale(signal)) for signal, scores in zip(signals, best, strict=True)]
    zero = np.array([tail.at(signal.share * per_week) for signal, tail in zip(signals, tails, strict=True)])
    scale = np.array([tail.scale for tail in tails])
    # Signals often fire together, so the budget is set on the highest of them, on a common scale.
    together = _tail(((best.T - zero) / scale).T.max(axis=0), weeks, 1, per_week)
    return np.maximum(zero + scale * together.at(per_week), LEAST_THRESHOLD)


def _least_scale(signal: Signal) -> float:
    return CLUMPED_SCALE if signal.places else min(signal.dispersion, CLUMPED_SCALE)


def _tail(scores: np.ndarray, weeks: float, least_scale: float, wanted: float = 0) -> Tail:
    """An exponential tail through the highest peaks, of the least scale unless they show a larger one."""
    # A budget that is large enough to count is read from the ranks on both sides of it.
    peaks = _peaks(scores, weeks, max(PEAKS_A_WEEK, 1.4 * wanted))
    count = len(peaks) - 1
    if count < 1:
        return Tail(float(scores.max()), least_scale)
    excess = peaks[:count] - peaks[count]
    limit = CENSOR_SCALES * max(np.median(excess) / np.log(2), least_scale / 2)
    scale = np.minimum(excess, limit).sum() / np.count_nonzero(excess <= limit)
    # A scale read from so few peaks is noisy, and its error would be multiplied far out in the tail.
    difference = np.log(max(scale / least_scale, 1))
    trusted = 1 - 1 / max(count * (difference / EVIDENCE) ** 2, 1) ** 2
    scale = float(least_scale * np.exp(trusted * difference))
    # Every rank says where the line lies. Few-call scores come in steps, which one rank alone would follow.
    ranks = np.arange(min(max(LEAST_RANK, round(wanted * weeks * 0.7)), count), count + 1)
    once_a_week = np.average(peaks[ranks] + scale * np.log((ranks + 0.5) / weeks), weights=1 / ranks)
    return Tail(float(once_a_week), scale)


def _peaks(scores: np.ndarray, weeks: float, per_week: float) -> np.ndarray:
    """The best half hours that beat both their neighbours, highest first."""
    series = np.pad(scores.ravel(), 1, constant_values=-np.inf)
    peaks = series[1:-1][(series[1:-1] > series[:-2]) & (series[1:-1] >= series[2:])]
    return np.sort(peaks)[::-1][: round(max(LEAST_PEAKS, per_week * weeks)) + 1]
