"""The paper's protocol: cut a log into periods, and let every detector judge them and the scenarios."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import pandas as pd
from sklearn.metrics import roc_auc_score

from qlab._base.checks import require_choice, require_count
from qlab._base.metrics import wilson
from qlab._base.progress import progress
from qlab.tables.calls import check_calls, zone_of
from qlab.tdos.baselines import DETECTORS, make_detector
from qlab.tdos.qknn import THRESHOLD
from qlab.tdos.scenarios import SCENARIOS

UNITS = {"year": "%Y", "month": "%Y-%m", "week": "%Y-%m-%d", "day": "%Y-%m-%d"}  # and how a period is named
PAPER_BASELINES = ("2018", "2019", "2021")
FEWEST_PERIODS = 4  # three baselines and a normal case
FEWEST_CALLS = 0.1  # of the median period's
COMBINED = "combined"
FEWEST_BASELINE_CALLS = 80
# The mean of the held-out calls has an error of its own. With four samples' worth of them, it widens
# the spread of Z by 12% at most.
HELD_OUT_SAMPLES = 4


class Sizes(NamedTuple):
    dictionary: int
    sample: int


def split_periods(calls: pd.DataFrame, unit: str = "auto") -> dict[str, pd.DataFrame]:
    """Cut a log into periods.

    A period is left out if it has calls on under half of its days, or under a tenth of the usual number.

    Parameters
    ----------
    calls : DataFrame
        The log.
    unit : {"auto", "year", "month", "week", "day"}
        The length of a period. "auto" takes the longest that gives four periods.

    Returns
    -------
    dict
        The calls of each period by its name, oldest first.
    """
    require_choice("period", unit, ("auto", *UNITS))
    times = pd.DatetimeIndex(check_calls(calls, zone_of(calls))["time"])
    if len(times) == 0:
        raise ValueError("There are no calls to cut into periods.")
    order = slice(None) if times.is_monotonic_increasing else times.argsort(kind="stable")
    calls, times = calls.iloc[order], times[order]
    daily = pd.Series(0, times).resample("D").size()
    daily = daily[daily > 0]
    # Weeks count from the first two days in a row, so that any month holds four.
    first = daily.index[daily.index.shift(1, "D").isin(daily.index).argmax()]
    week = f"W-{(first - pd.Timedelta(days=1)).day_name()[:3].upper()}"
    for name in UNITS if unit == "auto" else [unit]:
        found = daily.groupby(daily.index.to_period(week if name == "week" else name[0].upper()))
        ends, sizes = found.sum().cumsum(), found.sum()
        sizes = sizes[2 * found.size() > (sizes.index.end_time - sizes.index.start_time).days]
        sizes = sizes[sizes >= FEWEST_CALLS * sizes.median()]
        if len(sizes) >= (FEWEST_PERIODS if unit == "auto" else 1):
            return {
                period.start_time.strftime(UNITS[name]): calls.iloc[ends[period] - size : ends[period]]
                for period, size in sizes.items()
            }
    wanted = f"{FEWEST_PERIODS} days" if unit == "auto" else f"half a {unit}"
    raise ValueError(f"The log has calls on {len(daily):,} days; periods to compare need at least {wanted}.")


def choose_baselines(periods: Mapping[str, pd.DataFrame], chosen: Sequence[object] = ()) -> list[str]:
    """Choose the periods that detectors learn from.

    Parameters
    ----------
    periods : mapping
        The calls of each period, from `split_periods`.
    chosen : sequence
        Periods by name, which are only checked. Without any, the choice is the paper's years, or periods
        placed like them: the last, and the third and fourth from the end.

    Returns
    -------
    list of str
        The names.
    """
    labels = list(periods)
    names = list(dict.fromkeys(map(str, chosen)))
    if unknown := [name for name in names if name not in periods]:
        raise ValueError(f"The log has no period {', '.join(unknown)}. Its periods are {', '.join(labels)}.")
    if names:
        return names
    if set(PAPER_BASELINES) <= set(labels):
        return list(PAPER_BASELINES)
    return [labels[-4], labels[-3], labels[-1]] if len(labels) >= FEWEST_PERIODS else labels[:1]


def fitting_sizes(
    periods: Mapping[str, pd.DataFrame],
    baselines: Sequence[str],
    dictionary_size: int = 2000,
    sample_size: int = 1000,
) -> Sizes:
    """Cut the sizes down to what the smallest baseline and the smallest period can fill.

    Parameters
    ----------
    periods : mapping
        The calls of each period, from `split_periods`.
    baselines : sequence of str
        The periods to learn from.
    dictionary_size : int
        The most calls in a dictionary. It takes at most half of a baseline.
    sample_size : int
        The most calls in a sample. It takes at most a quarter of the rest.

    Returns
    -------
    Sizes
        The `dictionary` and the `sample` size.
    """
    require_count("dictionary_size", dictionary_size)
    require_count("sample_size", sample_size)
    smallest = min(len(periods[name]) for name in baselines)
    if smallest < FEWEST_BASELINE_CALLS:
        raise ValueError(
            f"The smallest baseline has {smallest} calls, and at least {FEWEST_BASELINE_CALLS} are needed "
            "for a dictionary and a calibration. Choose a longer period, or give a longer log."
        )
    dictionary = min(dictionary_size, smallest // 2)
    sample = min(sample_size, (smallest - dictionary) // HELD_OUT_SAMPLES, *map(len, periods.values()))
    return Sizes(dictionary, sample)


def evaluate(
    periods: Mapping[str, pd.DataFrame],
    baselines: Sequence[str],
    scenarios: Mapping[str, pd.DataFrame],
    *,
    detectors: Sequence[str] = DETECTORS,
    sizes: Sizes | None = None,
    resamples: int = 100,
    **settings: Any,
) -> pd.DataFrame:
    """Run the paper's protocol: every detector learns each baseline and judges all other cases.

    Parameters
    ----------
    periods : mapping
        The calls of each period, from `split_periods`.
    baselines : sequence of str
        The periods to learn from. Several are also tried combined. The other periods are the normal cases.
    scenarios : mapping
        Generated periods under the keys of `SCENARIOS`. Any other key counts as an attack.
    detectors : sequence of str
        Names from `DETECTORS`.
    sizes : Sizes, optional
        The sizes of the dictionary and the samples. The default is that of `fitting_sizes`.
    resamples : int
        The number of calibration samples.
    **settings
        `k`, `seed`, `timezone`, `power`, `regularisation`, `epsilon` and `span`, as in `QKNN`.

    Returns
    -------
    DataFrame
        A row for each verdict: `detector`, `baseline`, `case`, `group` (normal, benign or attack) and `z`.
    """
    if not detectors or not baselines:
        raise ValueError("Give at least one detector and one baseline.")
    stated = settings.get("timezone") is not None
    zone = settings["timezone"] if stated else zone_of(periods[baselines[0]])
    periods = {
        name: check_calls(calls, zone, stated=stated, positions=True) for name, calls in periods.items()
    }
    sizes = sizes or fitting_sizes(periods, baselines)
    models = {name: make_detector(name, sizes.dictionary, **settings) for name in detectors}
    protocols = {name: [name] for name in baselines}
    if len(baselines) > 1:
        protocols[COMBINED] = list(baselines)
    cases = [(name, "normal", calls) for name, calls in periods.items()]
    cases += [(name, _group_of(name), calls) for name, calls in scenarios.items()]

    rows = []
    runs = list(product(protocols.items(), models.items()))
    for (protocol, used), (name, model) in progress(runs, "Judging"):
        baseline = pd.concat([periods[period][["time", "lon", "lat"]] for period in used])
        model.fit(baseline).calibrate(baseline, sizes.sample, resamples)
        for draw, (case, group, calls) in enumerate(cases):
            if case not in used:
                rows.append((name, protocol, case, group, model.z_score(calls, draw)))
    return pd.DataFrame(rows, columns=["detector", "baseline", "case", "group", "z"])


def _group_of(scenario: str) -> str:
    return "benign" if scenario in SCENARIOS and not SCENARIOS[scenario].attack else "attack"


def error_rates(
    verdicts: pd.DataFrame, by: Sequence[str] = ("detector",), threshold: float = THRESHOLD
) -> pd.DataFrame:
    """Count right and wrong verdicts, as in the paper's Tables 8 and 9. Benign surges are negatives.

    Parameters
    ----------
    verdicts : DataFrame
        The result of `evaluate`.
    by : sequence of str
        The columns to group by.
    threshold : float
        The Z above which a verdict is an alert.

    Returns
    -------
    DataFrame
        The four counts, the precision, and the rates `FPR` and `FNR`. Each rate has a `low` and a `high` end:
        Wilson's 95% bounds if the verdicts were independent. They share periods and scenarios, so the true
        uncertainty is larger.
    """
    alert, attack = verdicts["z"] > threshold, verdicts["group"] == "attack"
    outcomes = {"TP": alert & attack, "FN": ~alert & attack, "FP": alert & ~attack, "TN": ~alert & ~attack}
    table = verdicts.assign(**outcomes).groupby(list(by), sort=False)[list(outcomes)].sum()
    for rate, wrong, right in (("FPR", "FP", "TN"), ("FNR", "FN", "TP")):
        trials = table[wrong] + table[right]
        table[rate] = table[wrong] / trials
        table[[f"{rate} low", f"{rate} high"]] = list(map(wilson, table[wrong], trials))
    table["precision"] = table["TP"] / (table["TP"] + table["FP"])
    return table.loc[verdicts["detector"].unique()] if by[0] == "detector" else table


def threshold_sensitivity(verdicts: pd.DataFrame, thresholds: Sequence[float]) -> pd.DataFrame:
    """Give the `error_rates` of each detector at each threshold, as in the paper's Table 7.

    Parameters
    ----------
    verdicts : DataFrame
        The result of `evaluate`.
    thresholds : sequence of float
        The values of Z to try.

    Returns
    -------
    DataFrame
        A row for each detector and threshold.
    """
    tables = {threshold: error_rates(verdicts, threshold=threshold) for threshold in thresholds}
    return pd.concat(tables, names=["threshold"]).swaplevel().loc[verdicts["detector"].unique()]


def separation(verdicts: pd.DataFrame) -> pd.Series:
    """Give each detector's ROC AUC: the chance that an attack has a higher Z than a case without one.

    Parameters
    ----------
    verdicts : DataFrame
        The result of `evaluate`.

    Returns
    -------
    Series
        The areas, by detector.
    """
    groups = verdicts.groupby("detector", sort=False)
    areas = {name: roc_auc_score(rows["group"] == "attack", rows["z"]) for name, rows in groups}
    return pd.Series(areas, name="AUC")


def readable_rates(rates: pd.DataFrame) -> pd.DataFrame:
    """Write `error_rates` as percentages, each with the bounds that independent verdicts would give it.

    Parameters
    ----------
    rates : DataFrame
        The result of `error_rates`.

    Returns
    -------
    DataFrame
        The counts, and the rates as text.
    """
    shown = rates[["TP", "FN", "FP", "TN"]].copy()
    for rate in ("FPR", "FNR"):
        limits = rates[[rate, f"{rate} low", f"{rate} high"]].to_numpy()
        shown[f"{rate} (bounds if independent)"] = [
            "no cases" if pd.isna(value) else f"{value:.1%} ({low:.0%} to {high:.0%})"
            for value, low, high in limits
        ]
    shown["precision"] = ["no alerts" if pd.isna(value) else f"{value:.1%}" for value in rates["precision"]]
    return shown
