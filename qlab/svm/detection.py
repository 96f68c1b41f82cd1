"""From held-out scores to a threshold, the share that is detected, and a report in plain words."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from qlab._base.advice import InputError
from qlab._base.checks import require_number
from qlab._base.metrics import roc_area
from qlab.svm.saving import storable

REPORTED_RATES = (0.001, 0.01, 0.05)
ROUNDING = 1e-9  # a row's score can differ by this much between batches, and equal rows must be flagged alike
DRAWS = 4000
NEAR_CHANCE_AUC = 0.6
NEAR_CHANCE_LIFT = 3  # the share detected over the false-positive rate, which is 1 for a guess
FEW_FALSE_POSITIVES = 10  # with fewer above the threshold, its true rate is not known within a factor of two


def rows_needed(rate: float) -> int:
    """A rate of 1 in n cannot be read from fewer than n rows."""
    return ceil(1 / require_number("The false-positive rate", rate, 0, 1) - 1e-9)


def require_benign_rows(rows: int, rate: float) -> None:
    if rows < rows_needed(rate):
        problem = (
            f"A false-positive rate of {_percent(rate)} needs at least {rows_needed(rate):,} benign rows"
        )
        lowest = [{"false_positive_rate": ceil(1000 / rows) / 1000}] if rows > 1 else []
        raise InputError(f"{problem}, and there are {rows:,}.", *lowest)


def choose_threshold(
    benign_scores: np.ndarray, rate: float, source: str, group_size: float = 1.0
) -> tuple[float, dict[str, Any]]:
    """The threshold, and the 95% interval of the share of fresh benign rows that will exceed it.

    A fresh row exceeds the k-th highest of n scores with a chance of k/(n + 1), whatever their distribution.
    For the interval, `group_size` rows count as one.
    """
    rows = len(benign_scores)
    require_benign_rows(rows, rate)
    units = rows / group_size + 1
    low, high = betaincinv(rate * units, (1 - rate) * units, [0.025, 0.975]).tolist()
    about = {"false_positive_rate": float(rate), "source": source, "rows": rows, "low": low, "high": high}
    return _threshold(benign_scores, rate), about


def _threshold(benign_scores: np.ndarray, rate: float) -> float:
    return float(np.quantile(benign_scores, 1 - rate, method="weibull") + ROUNDING)


@storable
@dataclass
class HeldOut:
    """How well a model ranked rows that it had not seen. It keeps figures, and no row's score."""

    benign_rows: int
    harmful_rows: int
    auc: float
    figures: np.ndarray  # a row for each false-positive rate: that, the share detected, and its interval

    @classmethod
    def measure(cls, benign: np.ndarray, harmful: np.ndarray, rate: float | None, group_size: float) -> Self:
        """From the held-out scores of both kinds, at the reported rates and the chosen one."""
        benign, harmful = np.sort(benign), np.sort(harmful)
        rates = [each for each in sorted({*REPORTED_RATES, rate or 0.01}) if len(benign) >= rows_needed(each)]
        figures = [(each, *_detection(benign, harmful, each, group_size)) for each in rates]
        return cls(len(benign), len(harmful), roc_area(benign, harmful), np.reshape(figures, (-1, 4)))

    def table(self) -> pd.DataFrame:
        columns = ["false_positive_rate", "detected", "low", "high"]
        return pd.DataFrame(self.figures, columns=columns).set_index("false_positive_rate")

    def lines(self) -> list[str]:
        rows = f"{self.harmful_rows:,} rows to detect and {self.benign_rows:,} benign ones"
        found = {
            each: f"not known, since it takes {rows_needed(each):,} benign rows" for each in REPORTED_RATES
        }
        for rate, detected, low, high in self.figures:
            found[rate] = f"{detected:.1%} detected (95% interval {low:.1%} to {high:.1%})"
        figures = [f"  At {_percent(rate)} false positives: {found[rate]}" for rate in sorted(found)]
        return [f"Held-out detection, on {rows}:", *figures]

    def warnings(self, rate: float) -> list[str]:
        """What to know before using the model at this rate, going by the nearest one that was measured."""
        if self.auc < NEAR_CHANCE_AUC:
            area = f"the area under its ROC curve is {self.auc:.2f}, where guessing gives 0.5"
            return [f"The model is near chance: {area}. These columns hardly tell the classes apart."]
        if not len(self.figures):
            return []
        nearest, detected, _, _ = self.figures[np.abs(np.log(self.figures[:, 0] / rate)).argmin()]
        finding = f"At {_percent(nearest)} false positives the model detects only {detected:.1%}"
        if detected < min(NEAR_CHANCE_LIFT * nearest, 0.5):
            return [f"{finding}, which is near chance. Allow a higher rate, or find better rows or columns."]
        return [f"{finding}, so most of what it should flag will pass."] if detected < 0.5 else []


def _detection(
    benign: np.ndarray, harmful: np.ndarray, rate: float, group_size: float
) -> tuple[float, float, float]:
    """The share of the sorted harmful scores above the threshold for `rate`, and its 95% interval.

    Both samples add to the interval. The number of benign rows above the true threshold is binomial, and
    given the threshold, so is the number of harmful ones.
    """
    random = np.random.default_rng(0)
    above_each = 1 - np.searchsorted(harmful, benign[::-1] + ROUNDING) / len(harmful)
    benign_units, harmful_units = ceil(len(benign) / group_size), len(harmful) / group_size
    places = group_size * (random.binomial(benign_units, rate, DRAWS) + random.random(DRAWS))
    shares = np.interp(places, np.arange(len(benign) + 1), np.append(0, above_each))
    draws = random.beta(shares * harmful_units + 0.5, (1 - shares) * harmful_units + 0.5)
    detected = float(np.mean(harmful > _threshold(benign, rate)))
    low, high = np.quantile(draws, [0.025, 0.975])
    return detected, min(low, detected), max(high, detected)


def describe(
    target: str, threshold: float, calibration: dict[str, Any] | None, held_out: HeldOut | None
) -> str:
    """The report of a model that flags `target`."""
    flags, rate, warnings = f"The model flags {target} at a score above {threshold:.3g}", 0.01, []
    if calibration:
        rate, rows = calibration["false_positive_rate"], calibration["rows"]
        interval = f"95% interval {calibration['low']:.2%} to {calibration['high']:.2%}"
        source = f"{rows:,} {calibration['source']}"
        lines = [f"{flags}, set on {source} for {_percent(rate)} false positives ({interval})."]
        if rows * rate < FEW_FALSE_POSITIVES:
            warnings.append(
                "There are few benign rows for this rate. The threshold rests on the top "
                f"{ceil(rows * rate)} of their {rows:,} scores, so one odd or mislabelled row can make it "
                f"harsh. About {FEW_FALSE_POSITIVES * rows_needed(rate):,} benign rows would steady it."
            )
    else:
        lines = [f"{flags}, since no false-positive rate was chosen."]
    if held_out:
        lines += held_out.lines()
        warnings = held_out.warnings(rate) + warnings
    else:
        lines.append("Its detection was not measured on held-out rows.")
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in warnings)])


def _percent(rate: float) -> str:
    return f"{100 * rate:.3g}%"
