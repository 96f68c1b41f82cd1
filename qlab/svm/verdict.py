"""What a comparison found: its tables, intervals and verdict."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from qlab.quantum import diagnostics
from qlab.svm.contenders import CEILING
from qlab.svm.folds import Fold
from qlab.svm.scoring import SCORES, corrected_interval

SIDES = ("quantum", "classical")


@dataclass(frozen=True, repr=False)
class Comparison:
    """`print` it for the verdict in words and the table.

    The models "quantum" and "classical" stand for whatever that side picked inside each training fold.
    """

    fold_table: pd.DataFrame  # one row for each fold and model: its setting, inner score and test scores
    metric: str  # the column that tuning maximised and the verdict rests on
    notes: list[str]  # how the rows were used
    folds: list[Fold]  # positions in the X that was given
    right: dict[str, list[np.ndarray]]  # for each model and fold, which test rows it got right
    row_weights: list[np.ndarray]  # what those rows count for in `metric`
    matrices: dict[str, np.ndarray]  # each tuned kernel on at most 300 training rows of the last fold
    matrix_labels: np.ndarray

    def contrast(self, first: str = "quantum", second: str = "classical") -> tuple[float, float, float]:
        """How much better `first` scores than `second`, and the ends of the 95% interval."""
        for name in first, second:
            if name not in self.right:
                raise ValueError(f"No model {name!r} was compared, only {', '.join(self.right)}.")
        gains = [1.0 * one - other for one, other in zip(self.right[first], self.right[second], strict=True)]
        return corrected_interval(gains, self.row_weights, self.folds)

    @property
    def difference(self) -> float:
        return self.contrast()[0]

    @property
    def interval(self) -> tuple[float, float]:
        return self.contrast()[1:]

    @property
    def verdict(self) -> Literal["quantum", "classical", "tie"]:
        low, high = self.interval
        return "quantum" if low > 0 else "classical" if high < 0 else "tie"

    @property
    def table(self) -> pd.DataFrame:
        """Means over the test folds. `low` and `high` bound `metric`; `picked` counts folds."""
        models = self.fold_table.groupby("model", sort=False)
        table = models.agg(
            side=("side", "first"),
            **{score: (score, "mean") for score in SCORES},
            trials=("trials", "first"),
            picked=("picked", "sum"),
        )
        ends = [
            corrected_interval(self.right[name], self.row_weights, self.folds)[1:] for name in table.index
        ]
        table[["low", "high"]] = np.clip(ends, 0, 1)
        return table[["side", *SCORES, "low", "high", "trials", "picked"]]

    def diagnostics(self) -> pd.DataFrame:
        """How each tuned quantum kernel sees the rows, beside the tuned RBF kernel on the same angles."""
        rows = {}
        sides = dict(zip(self.fold_table["model"], self.fold_table["side"], strict=True))
        for name, K in self.matrices.items():
            if sides[name] == "quantum" or name.startswith("rbf"):
                rbf = self.matrices.get("rbf wide" if name in ("packed", "rbf wide") else "rbf")
                is_fidelity = sides[name] == "quantum" and name != "projected"
                rows[name] = {
                    "label_alignment": diagnostics.target_alignment(K, self.matrix_labels),
                    "rbf_similarity": np.nan if rbf is None else diagnostics.centred_alignment(K, rbf),
                    "geometric_difference": np.nan
                    if rbf is None
                    else diagnostics.geometric_difference(rbf, K),
                    "effective_rank": diagnostics.effective_rank(K),
                    "spread": diagnostics.off_diagonal_spread(K),
                    "shots_needed": diagnostics.shots_needed(K) if is_fidelity else np.nan,
                }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")

    def headline(self) -> str:
        """The verdict in a sentence."""
        scores = self.table[self.metric]
        opening = {"quantum": "The quantum side wins", "classical": "The classical side wins", "tie": "A tie"}
        return (
            f"{opening[self.verdict]}: {self.metric.replace('_', ' ')} is {scores['quantum']:.3f} for "
            f"quantum kernels and {scores['classical']:.3f} for classical models, "
            f"{_in_words(*self.contrast())}."
        )

    def caveats(self) -> list[str]:
        """What the verdict alone would hide."""
        sentences = []
        if self.verdict == "tie":
            sentences.append("These rows show no difference; one within that interval may still exist.")
        if self.verdict == "quantum" and "z" in self.right and self.contrast("quantum", "z")[1] <= 0:
            sentences.append(
                "The Z map does about as well without entanglement, by a simple classical formula."
            )
        if self.contrast("quantum", "guess")[1] <= 0 and self.contrast("classical", "guess")[1] <= 0:
            sentences.append("Neither side clearly beats always guessing the commonest class.")
        mean, low, high = self.contrast(CEILING, "quantum")
        standing = "above" if low > 0 else "below" if high < 0 else "not clearly different from"
        sentences.append(
            f"Boosted {CEILING} score {self.table.loc[CEILING, self.metric]:.3f}, {standing} the quantum "
            f"side: {_in_words(mean, low, high)}."
        )
        return sentences

    def summary(self) -> str:
        return "\n".join([self.headline(), *self.caveats(), *self.notes])

    def __repr__(self) -> str:
        short = {
            "balanced_accuracy": "balanced",
            "roc_auc": "AUC",
            "detection_at_1pct": "at 1% FP",
            "f1": "F1",
        }
        table = self.table.drop(columns=["low", "high"]).rename(columns=short).rename_axis(None)
        return f"{table.to_string(float_format='{:.3f}'.format)}\n\n{self.summary()}"


def _in_words(mean: float, low: float, high: float) -> str:
    return f"a difference of {mean:+.3f} (95% interval {low:+.3f} to {high:+.3f})"
