"""What a sweep or a comparison found: tables, intervals and the verdict."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from qlab._base import metrics
from qlab._base.checks import suggestion
from qlab._base.metrics import half_width
from qlab.quantum import diagnostics
from qlab.svm.candidates import Model, Outcome, shown_rows
from qlab.svm.problem import Problem

CELL = ["train", "test", "qubits"]
SETTINGS = ["reps", "entanglement", "bandwidth", "noise", "mitigate", "shots", "C"]
SETTINGS += ["column_scaling", "component_scaling"]
SCORES = ["accuracy", "f1", "f1_weighted"]
SIDES = ("quantum", "classical")
CEILING = "trees on all columns"
FOUR_IN_FIVE = (1.96 + 0.84) / 1.96  # the difference found with a power of 80%, over that found with 50%


@dataclass(frozen=True, repr=False)
class Sweep:
    """A *model* is a kernel with the settings that vary in the grid, such as "zz, reps 1, exact"."""

    scores: pd.DataFrame  # one row for each cell; a setting that its kernel does not take is empty
    not_run: pd.DataFrame  # the settings that could not run, with the reason
    resumed: int  # cells that an earlier run had saved
    notes: list[str]  # how the rows were used
    giveaway: str  # names a column that alone gives the label away, if there is one

    @property
    def caption(self) -> str:
        """What must be said beside any of these scores."""
        backends = [backend for backend in self.scores["backend"].unique() if backend != "classical"]
        origin = f"Quantum kernels: {'; '.join(backends)}." if backends else "Classical kernels only."
        fed_more = self.scores.query("features > qubits")["kernel"].unique()
        if len(fed_more):
            origin += (
                f" More than one principal component a qubit went to {', '.join(fed_more)}, "
                "so a lead there may be owed to the inputs."
            )
        return f"{origin} {self.giveaway}".strip()

    @property
    def models(self) -> pd.Series:
        """The model of each row of `scores`."""
        scores = self._with_choices_named()
        names = scores["kernel"]
        for setting in SETTINGS:
            if scores.groupby("kernel")[setting].nunique().max() > 1:
                names = names + [
                    "" if pd.isna(value) else f", {setting_phrase(setting, value)}"
                    for value in scores[setting]
                ]
        # A user's function may give circuits of one width for several qubit counts.
        alike = scores.groupby([names, *CELL])["features"].transform("nunique") > 1
        return names.mask(alike, names + ", " + scores["features"].astype(str) + " features").rename("model")

    def summary(self, metric: str = "accuracy") -> pd.DataFrame:
        """The mean over seeds, and half the width of its 95% interval."""
        _require_score(metric)
        keys = [*CELL, "kernel", self.models, *SETTINGS]
        by_cell = self.scores.groupby(keys, sort=False, dropna=False)[metric]
        return by_cell.agg(mean="mean", half_width=half_width).reset_index()

    def table(self, metric: str = "accuracy") -> pd.DataFrame:
        """In the layout of the paper's Tables 1 and 2, as text, with a column for each model."""
        summary = self.summary(metric)
        spread = summary["half_width"].map(lambda half: "" if np.isnan(half) else f" ± {half:.3f}")
        cells = summary.assign(text=summary["mean"].map("{:.3f}".format) + spread)
        wide = cells.pivot(index=CELL, columns="model", values="text")
        return wide[summary["model"].unique()].fillna("").rename_axis(columns=None)

    def against(self, rival: str = "rbf", metric: str = "accuracy") -> pd.DataFrame:
        """Each model's score minus the rival's on the same split, averaged over the grid within a seed.

        `rival` is a model or a kernel. A kernel meets each model at the settings that both take, and where
        that leaves several of its own, each gets a row, such as "rbf against zz, reps 1".
        """
        _require_score(metric)
        scores = self._with_choices_named().assign(model=self.models)
        is_rival = (scores["model"] == rival) | (scores["kernel"] == rival)
        if not is_rival.any():
            raise ValueError(f"{rival!r} is not in the grid. {suggestion(rival, scores['model'].unique())}")
        others, rivals = scores[~is_rival], scores[is_rival]
        pairs = others.merge(rivals, on=[*CELL, "seed"], suffixes=("", "_rival"))
        for setting in SETTINGS:
            if rivals[setting].nunique() > 1:
                ours, theirs = pairs[setting], pairs[f"{setting}_rival"]
                pairs = pairs[(ours == theirs) | ours.isna() | theirs.isna()]
        several = pairs.groupby("model")["model_rival"].transform("nunique") > 1
        names = pairs["model"].mask(several, pairs["model"] + " against " + pairs["model_rival"])
        gaps = pairs[metric] - pairs[f"{metric}_rival"]
        by_seed = gaps.groupby([names.rename("model"), pairs["seed"]], sort=False).mean()
        table = by_seed.groupby("model", sort=False).agg(difference="mean", half_width=half_width)
        unpaired = others["model"][~others["model"].isin(pairs["model"])].unique()
        if len(unpaired):
            warnings.warn(
                f"{rival} never ran with the qubits and settings of {'; '.join(unpaired)}, so there is no "
                "difference to give. Add those to the grid.",
                stacklevel=2,
            )
        return table.reindex(pd.Index([*table.index, *unpaired], name="model"))

    def _with_choices_named(self) -> pd.DataFrame:
        """`scores`, with "none" where a quantum kernel has no shots or no noise, as that is a choice."""
        quantum = self.scores["backend"] != "classical"
        choices = self.scores[["shots", "noise"]].astype(object)
        choices[quantum] = choices[quantum].fillna("none")
        return self.scores.assign(**choices)

    def __repr__(self) -> str:
        left_out = [f"Not run: {setting}. {reason}" for setting, reason in self.not_run.to_numpy()]
        return "\n".join([self.table().to_string(), self.caption, *self.notes, *left_out])


def _require_score(metric: str) -> None:
    if metric not in SCORES:
        raise ValueError(f"Unknown metric {metric!r}. {suggestion(metric, SCORES)}")


def setting_phrase(setting: str, value: Any) -> str:
    if value == "none" and setting in ("shots", "noise"):
        return "exact" if setting == "shots" else "no noise"
    if setting in ("shots", "qubits"):
        return f"{value:,.0f} {setting}"
    return f"{setting} {value:.10g}" if isinstance(value, float) else f"{setting} {value}"


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """`print` it for the verdict in words and the table.

    The models "quantum" and "classical" stand for whatever that side picked inside each training fold.
    """

    problem: Problem
    models: dict[str, Model]
    outcomes: dict[str, list[Outcome]]  # of each model, and of "guess", in each fold
    picks: dict[str, list[str]]  # of each side, in each fold
    metric: str  # the column that tuning maximised and the verdict rests on
    false_positive_rate: float
    notes: list[str]  # how the rows were used

    @property
    def folds(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Positions in the X that was given. Separate test rows are counted on from its last."""
        return self.problem.folds

    @property
    def detection(self) -> str:
        """The name of the column of detection at the chosen false-positive rate."""
        return f"detection_at_{100 * self.false_positive_rate:g}pct"

    @property
    def caption(self) -> str:
        """What must be said beside any of these scores."""
        return f"Quantum kernels: simulator, exact. {self.problem.giveaway}".strip()

    @cached_property
    def fold_table(self) -> pd.DataFrame:
        """One row for each fold and model: its setting, inner score and test scores."""
        records = []
        for fold, (_, test) in enumerate(self.folds):
            truth, picked = self.problem.codes[test], [self.picks[side][fold] for side in SIDES]
            for name, model in self.models.items():
                inner_score, setting, scores, _ = self.outcomes[name][fold]
                positive = 1 if scores.shape[1] == 2 else None
                found = metrics.classification_scores(truth, scores.argmax(axis=1), positive)
                del found["f1_weighted"]
                caught, weights = self._row_scores(name, fold, self.detection)
                found["roc_auc"] = metrics.roc_auc(truth, scores)
                found[self.detection] = np.average(caught, weights=weights) if weights.any() else np.nan
                about = {"fold": fold, "model": name, "side": model.side, "setting": setting}
                tuned = {
                    "trials": model.trials,
                    "inner_score": inner_score,
                    "picked": name in (*SIDES, *picked),
                }
                records.append(about | tuned | found)
        return pd.DataFrame(records)

    @property
    def table(self) -> pd.DataFrame:
        """Means over the test folds. `low` and `high` bound `metric`; `picked` counts folds."""
        by_model = self.fold_table.groupby("model", sort=False)
        table = by_model[["accuracy", "balanced_accuracy", "f1", "roc_auc", self.detection]].mean()
        table.insert(0, "side", by_model["side"].first())
        table[["low", "high"]] = np.clip(
            [self._estimate(self.metric, name)[1:] for name in table.index], 0, 1
        )
        qubits = pd.array([model.qubits for model in self.models.values()], "Int64")
        return table.assign(trials=by_model["trials"].first(), picked=by_model["picked"].sum(), qubits=qubits)

    def contrast(
        self, first: str = "quantum", second: str = "classical", metric: str | None = None
    ) -> tuple[float, float, float]:
        """How much better `first` scores than `second`, and the ends of the 95% interval.

        `metric` is by default the verdict's. It may be "accuracy", "balanced_accuracy" or "detection".
        """
        for name in first, second:
            if name not in self.outcomes:
                raise ValueError(f"No model {name!r} was compared, only {', '.join(self.outcomes)}.")
        if metric not in (None, "accuracy", "balanced_accuracy", "detection", self.detection):
            raise ValueError(f"metric must be accuracy, balanced_accuracy or detection; got {metric!r}.")
        mean, low, high = np.clip(self._estimate(metric or self.metric, first, second), -1, 1).tolist()
        return mean, low, high

    @property
    def difference(self) -> float:
        return self.contrast()[0]

    @property
    def interval(self) -> tuple[float, float]:
        return self.contrast()[1:]

    @property
    def detectable(self) -> float:
        """The smallest true difference that a run like this finds four times in five."""
        mean, _, high = self._estimate(self.metric, *SIDES)
        return FOUR_IN_FIVE * (high - mean)

    @property
    def verdict(self) -> Literal["quantum", "classical", "tie"]:
        low, high = self.interval
        return "quantum" if low > 0 else "classical" if high < 0 else "tie"

    @property
    def matrices(self) -> dict[str, np.ndarray]:
        """Each tuned kernel on at most 300 training rows of the last fold."""
        last = {name: folds[-1].matrix for name, folds in self.outcomes.items() if name not in SIDES}
        return {name: matrix for name, matrix in last.items() if matrix is not None}

    def diagnostics(self) -> pd.DataFrame:
        """How each tuned quantum kernel sees the rows, beside the tuned RBF kernel on the same angles."""
        train, matrices, rows = self.folds[-1][0], self.matrices, {}
        codes = self.problem.codes[train][shown_rows(len(train))]
        rbf_on = {self.models[name].view: K for name, K in matrices.items() if name.startswith("rbf")}
        for name, K in matrices.items():
            is_quantum, rbf = self.models[name].side == "quantum", rbf_on.get(self.models[name].view)
            if not (is_quantum or name.startswith("rbf")):
                continue
            is_fidelity = is_quantum and "γ" not in self.outcomes[name][-1].setting
            rows[name] = {
                "label_alignment": diagnostics.target_alignment(K, codes),
                "rbf_similarity": np.nan if rbf is None else diagnostics.centred_alignment(K, rbf),
                "geometric_difference": np.nan if rbf is None else diagnostics.geometric_difference(rbf, K),
                "effective_rank": diagnostics.effective_rank(K),
                "spread": diagnostics.off_diagonal_spread(K),
                "shots_needed": diagnostics.shots_needed(K) if is_fidelity else np.nan,
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")

    def headline(self) -> str:
        """The verdict in a sentence, and the column that makes it worthless, if there is one."""
        quantum, classical = (self._estimate(self.metric, side)[0] for side in SIDES)
        opening = {"quantum": "The quantum side wins", "classical": "The classical side wins", "tie": "A tie"}
        return (
            f"{opening[self.verdict]}: {self.metric.replace('_', ' ')} is {quantum:.3f} for quantum "
            f"kernels and {classical:.3f} for classical models, {_in_words(*self.contrast())}. "
            f"{self.problem.giveaway}"
        ).strip()

    def caveats(self) -> list[str]:
        """What the verdict alone would hide."""
        sentences = []
        if self.verdict == "tie":
            smallest = self.detectable / FOUR_IN_FIVE
            sentences.append(
                f"The smallest difference that this run could have seen is {smallest:.3f}. "
                f"It would find a true one of that size half the time, and one of {self.detectable:.3f} four "
                "times in five."
            )
        if self.verdict == "quantum" and "z" in self.outcomes and self.contrast("quantum", "z")[1] <= 0:
            sentences.append(
                "The Z map does about as well without entanglement, by a simple classical formula."
            )
        if all(self.contrast(side, "guess")[1] <= 0 for side in SIDES):
            sentences.append("Neither side clearly beats always guessing the commonest class.")
        detection = f"detection at {100 * self.false_positive_rate:g}% false positives"
        for metric, words in (self.metric, self.metric.replace("_", " ")), (self.detection, detection):
            trees, quantum, classical = (self._estimate(metric, name)[0] for name in (CEILING, *SIDES))
            figures = (
                f"in {words}: {trees:.3f} against {quantum:.3f} (quantum) and {classical:.3f} (classical)"
            )
            if trees > max(quantum, classical):
                clear = all(self.contrast(CEILING, side, metric)[1] > 0 for side in SIDES)
                doubt = "" if clear else ", though by less than the interval"
                sentences.append(f"Boosted {CEILING} beat both sides {figures}{doubt}.")
            elif metric == self.metric:
                sentences.append(f"Boosted {CEILING} do no better {figures}.")
        return sentences

    def summary(self) -> str:
        return "\n".join([self.headline(), *self.caveats(), *self.notes])

    def __repr__(self) -> str:
        rate = f"at {100 * self.false_positive_rate:g}% FP"
        short = {"balanced_accuracy": "balanced", "roc_auc": "AUC", self.detection: rate, "f1": "F1"}
        table = self.table.drop(columns=["low", "high", "qubits"]).rename(columns=short).rename_axis(None)
        return f"{table.to_string(float_format='{:.3f}'.format)}\n\n{self.summary()}"

    def _row_scores(self, name: str, fold: int, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """Whether the model got each test row right, and what the row counts for in `metric`."""
        truth, scores = self.problem.codes[self.folds[fold][1]], self.outcomes[name][fold].scores
        weights = np.ones(len(truth)) if metric == "accuracy" else metrics.balancing_weights(truth)[truth]
        if not metric.startswith("detection"):
            return 1.0 * (scores.argmax(axis=1) == truth), weights
        caught = metrics.detection(truth, scores, self.false_positive_rate)
        return np.nan_to_num(caught), weights * ~np.isnan(caught)

    def _estimate(self, metric: str, name: str, minus: str | None = None) -> tuple[float, float, float]:
        values, weights, folds = [], [], []
        for fold, rows in enumerate(self.folds):
            right, counted = self._row_scores(name, fold, metric)
            if counted.any():
                values.append(right - self._row_scores(minus, fold, metric)[0] if minus else right)
                weights.append(counted)
                folds.append(rows)
        if not folds:
            return np.nan, np.nan, np.nan
        # A threshold is shared by a whole fold, so detection too varies more between folds than between rows.
        independent = self.problem.shuffled and not metric.startswith("detection")
        return metrics.cross_validation_interval(
            values, weights, folds, self.problem.splitter.groups, independent
        )


def _in_words(mean: float, low: float, high: float) -> str:
    return f"a difference of {mean:+.3f} (95% interval {low:+.3f} to {high:+.3f})"
