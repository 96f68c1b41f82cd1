"""A table of features with a label for each row."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from qlab._base.checks import require_memory
from qlab._base.progress import progress
from qlab.tables.cells import cell_codes, find_column, listing, sample, written
from qlab.tables.dates import DateOrderError
from qlab.tables.features import (
    FEWEST_FOR_A_PATTERN,
    Feature,
    as_columns,
    is_date,
    read_feature,
    why_no_feature,
)
from qlab.tables.files import file_hash, origin, read_rows
from qlab.tables.labels import ALONE, NO_LABEL, find_label, label_rank, read_labels
from qlab.tables.numbers import decimal_mark, number_share, to_numbers
from qlab.tables.times import microseconds, read_stamps


@dataclass(frozen=True)
class LabelledTable:
    """Numeric features `X` (NaN where empty) and labels `y`, where code i stands for `classes[i]`."""

    X: pd.DataFrame
    y: np.ndarray
    name: str
    origin: str
    sha256: str
    dropped: dict[str, int] = field(default_factory=dict)
    classes: tuple[str, ...] = ("benign", "malware")
    dropped_columns: dict[str, str] = field(default_factory=dict)
    label: str = "label"
    conflicts: int = 0  # rows kept although another has the same features and a different label
    unreadable: dict[str, int] = field(default_factory=dict)  # cells of each column that became NaN
    groups: np.ndarray | None = None
    times: np.ndarray | None = None

    @property
    def positive(self) -> str:
        return self.classes[-1]

    def summary(self) -> str:
        """What was read and what was left out, in plain text."""
        counts = np.bincount(self.y, minlength=len(self.classes))
        shares = ", ".join(f"{count:,} {name!r}" for name, count in zip(self.classes, counts, strict=True))
        sentences = [f"{self.name}: {len(self.y):,} rows and {self.X.shape[1]:,} features."]
        if len(self.classes) > 1:
            sentences.append(f"Column {self.label!r} has {shares}.")
        if len(self.classes) == 2:
            sentences.append(f"The positive class is {self.positive!r}.")
        if dropped := [f"{count:,} ({reason})" for reason, count in self.dropped.items() if count]:
            sentences.append(f"Rows left out: {', '.join(dropped)}.")
        if self.conflicts:
            sentences.append(f"{self.conflicts:,} rows share their features with a row of another class.")
        for reason in dict.fromkeys(self.dropped_columns.values()):
            names = [name for name, why in self.dropped_columns.items() if why == reason]
            sentences.append(f"Left out as {reason}: {listing(names, 6)}.")
        if self.unreadable:
            cells = sum(self.unreadable.values())
            sentences.append(
                f"Cells that are no finite number count as empty: {cells:,} in {listing(self.unreadable, 6)}."
            )
        return " ".join(sentences)


def read_table(
    path: str | Path,
    label: str | None = None,
    *,
    positive: object = None,
    group: str | None = None,
    time: str | None = None,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
) -> LabelledTable:
    """A CSV, xlsx or Parquet table, ready for a classifier, with duplicates and leaking columns left out.

    `label` names the label column and `positive` the class to detect, where they are not evident. The
    `group` and `time` columns are no features: they come back as `.groups` and `.times`, for making folds.
    Columns in `drop` are left out, and those in `keep` stay even if they look like identifiers.
    """
    path = Path(path).expanduser()
    rows = read_rows(path)
    try:
        table = _label_rows(rows, label, positive, group, time, _named(rows, drop), _named(rows, keep))
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None
    return replace(table, name=path.name, origin=origin([rows]), sha256=file_hash(path))


def _named(rows: pd.DataFrame, names: Sequence[str]) -> list[str]:
    return [find_column(rows, name) for name in ([names] if isinstance(names, str) else names)]


def _label_rows(
    rows: pd.DataFrame,
    label: str | None,
    positive: object,
    group: str | None,
    time: str | None,
    drop: list[str],
    keep: list[str],
) -> LabelledTable:
    if rows.empty:
        raise ValueError("It has a header but no rows.")
    group, time = (find_column(rows, name) if name else None for name in (group, time))
    aside = dict.fromkeys(drop, "asked") | {name: "a key for folds" for name in (group, time) if name}
    label = find_column(rows, label) if label else find_label(rows.drop(columns=list(aside)))
    y, classes = read_labels(rows[label], positive)
    features, left_out = _read_features(rows.drop(columns=[label, *aside]), y, keep, decimal_mark(rows))
    times = _read_times(rows[time]) if time else None

    dropped = Counter(rows.attrs["dropped"])
    dropped["no label"] = int((y == NO_LABEL).sum())
    dropped["the only row of its class"] = int((y == ALONE).sum())
    usable = np.flatnonzero(y >= 0)
    if times is not None:
        timed = usable[~np.isnan(times[usable])]
        dropped["no time"] = len(usable) - len(timed)
        usable = timed[np.argsort(times[timed], kind="stable")]  # so that of duplicates, the earliest stays
    kept, conflicts = _distinct_rows(features, y, usable)
    dropped["duplicate"] = len(usable) - len(kept)
    present = np.bincount(y[kept], minlength=len(classes)) > 0
    if not present.all():
        raise ValueError(f"No row of class {classes[present.argmin()]!r} has a time in column {time!r}.")

    return LabelledTable(
        _matrix(features, kept, left_out),
        y[kept],
        "",
        "real",
        "",
        dict(+dropped),
        classes,
        aside | left_out,
        label,
        conflicts,
        {name: feature.unreadable for name, feature in features.items() if feature.unreadable},
        _read_groups(rows[group])[kept] if group else None,
        times[kept] if times is not None else None,
    )


def _read_features(
    rows: pd.DataFrame, y: np.ndarray, keep: list[str], decimal: str | None
) -> tuple[dict[str, Feature], dict[str, str]]:
    features, left_out = {}, {}
    for name in progress(rows.columns, "Reading columns"):
        if is_date(rows[name]):
            left_out[name] = "a date"
            continue
        feature = read_feature(rows[name], decimal)
        reason = why_no_feature(name, feature) or (
            _gives_label(name, feature, y) and "another form of the label"
        )
        if reason and name not in keep:
            left_out[name] = reason
        else:
            features[name] = feature
    return features, left_out


def _gives_label(name: str, feature: Feature, y: np.ndarray) -> bool:
    """A copy of the label under any name, or a finer or coarser label such as a malware family."""
    like_a_label = label_rank(name) is not None
    if not like_a_label and len(pd.unique(feature.values[:1000][y[:1000] >= 0])) > y.max() + 1:
        return False
    values, labels = feature.values[y >= 0], y[y >= 0]
    codes, levels = pd.factorize(values, use_na_sentinel=False)
    if len(labels) < FEWEST_FOR_A_PATTERN or not 1 < len(levels) <= len(labels) / 2:
        return False
    counts = np.bincount(codes * (y.max() + 1) + labels, minlength=len(levels) * (y.max() + 1)).reshape(
        len(levels), -1
    )
    # The share of errors left when one is predicted from the other, against predicting the commonest value.
    finer = (len(labels) - counts.max(axis=1).sum()) / max(len(labels) - int(counts.sum(axis=0).max()), 1)
    coarser = (len(labels) - counts.max(axis=0).sum()) / (len(labels) - counts.sum(axis=1).max())
    return bool(min(finer, coarser) <= 0.02 if like_a_label else max(finer, coarser) == 0)


def _distinct_rows(features: dict[str, Feature], y: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, int]:
    """One row for each pair of features and label, and how many of those have a twin in another class.

    Such twins stay: they are label noise, and removing it would flatter every model.
    """
    values = pd.DataFrame(
        {name: feature.values for name, feature in features.items()}, pd.RangeIndex(len(y)), copy=False
    )
    if not features:
        return np.sort(rows), 0
    keys = pd.DataFrame({"features": pd.util.hash_pandas_object(values, index=False), "y": y})
    distinct = keys.iloc[rows].drop_duplicates()
    return np.sort(distinct.index), int(distinct["features"].duplicated(keep=False).sum())


def _matrix(features: dict[str, Feature], rows: np.ndarray, left_out: dict[str, str]) -> pd.DataFrame:
    """The columns that vary among `rows`. The others are added to `left_out`."""
    columns = {}
    require_memory(
        16 * len(rows) * sum(min(len(f.levels or "1"), 32) for f in features.values()), "This table"
    )
    for name, feature in features.items():
        made = as_columns(name, feature._replace(values=feature.values[rows]))
        varying = {key: values for key, values in made.items() if _varies(values)}
        if not varying:
            empty = feature.levels == [] or np.isnan(feature.values).all()
            left_out[name] = "empty" if empty else "constant" if made else "an identifier or free text"
        columns.update(varying)
    if not columns:
        reasons = ", ".join(f"{name!r} is {reason}" for name, reason in list(left_out.items())[:8])
        raise ValueError(f"No column is left to learn from: {reasons or 'there is only the label'}.")
    return pd.DataFrame(columns)


def _varies(values: np.ndarray) -> bool:
    """Being empty in some rows is variation too."""
    return not np.isnan(values).all() and bool((values != values[0]).any())


def _read_groups(column: pd.Series) -> np.ndarray:
    """A number for each group. A row without one is a group of its own."""
    codes, names = cell_codes(column)
    return np.where(codes >= 0, codes, len(names) + np.arange(len(codes)))


def _read_times(column: pd.Series) -> np.ndarray:
    """Numbers, such as years, as they are, and dates as datetime64."""
    if column.dtype.kind != "M" and number_share(written(sample(column))) > 0.5:
        return to_numbers(column)
    try:
        stamps = read_stamps(column)
    except DateOrderError as error:
        raise ValueError(f"{error} Save the dates as year-month-day.") from None
    times = stamps.day + np.where(np.isnat(stamps.clock), np.timedelta64(0, "us"), stamps.clock)
    if np.isnat(times).mean() > 0.5:
        raise ValueError(f"Column {column.name!r} holds neither dates nor numbers in most rows.")
    return times if stamps.offset is None else times - microseconds(np.nan_to_num(stamps.offset))
