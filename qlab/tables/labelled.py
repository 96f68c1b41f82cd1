"""Tables of features: whole with their labels, or in batches without."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from qlab._base.advice import InputError, spell
from qlab._base.progress import progress
from qlab._base.storage import content_hash
from qlab.tables import labels as labelling
from qlab.tables.cells import (
    NO_VALUE,
    cell_keys,
    decimal_mark,
    find_column,
    holds_numbers,
    listing,
    number_share,
    sample,
    squash,
    to_numbers,
)
from qlab.tables.delimited import SKIPPED
from qlab.tables.files import about_file, drop_skipped, read_row_batches, read_rows
from qlab.tables.times import holds_dates, read_times

ROWS_AN_ID = 4  # at most, on average, as in a few numbered tables that were joined
_MAYBE_IDENTIFIER = r"id|idx|index|indice|uid|row"  # also a CAN message's type, a measure or a user
_IDENTIFIER = (
    rf"{_MAYBE_IDENTIFIER}|unnamed\d*|level0|row(id|no|num|number|names?)|[ug]uid|file(name|path)"
    r"|(file|sample|flow|record)(id|no|number)|(file|sample)?(md5|sha(1|256|512)?|hash)(hash|sum)?"
)
_ADDRESS = r"(src|source|dst|dest|destination)?ip(v4|v6)?(src|dst)?(addr|address)?|id(orig|resp)h"


@dataclass(frozen=True)
class LabelledTable:
    """Typed columns `X` and their labels `y`, with what was left out and why."""

    X: pd.DataFrame
    y: pd.Series
    name: str
    origin: str
    sha256: str
    dropped: dict[str, int] = field(default_factory=dict)  # rows, by reason
    positive: Any = None  # the class to detect; None among more than two
    dropped_columns: dict[str, str] = field(default_factory=dict)
    unreadable: dict[str, int] = field(default_factory=dict)  # cells of each column that became NaN
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    test: "LabelledTable | None" = None

    def __post_init__(self) -> None:
        y = pd.Series(self.y).reset_index(drop=True)
        y.name = y.name or "label"
        if self.positive is None:
            object.__setattr__(self, "positive", labelling.positive_class(y))
        y.attrs = {"positive": self.positive}  # so that `fit(table.X, table.y)` detects that class
        object.__setattr__(self, "y", y)

    @property
    def label(self) -> str:
        return str(self.y.name)

    @property
    def classes(self) -> tuple[Any, ...]:
        """The labels that occur, with the positive one last."""
        return tuple(sorted(labelling.sorted_classes(self.y), key=lambda label: label == self.positive))

    @property
    def text_columns(self) -> list[str]:
        return [name for name, dtype in self.X.dtypes.items() if dtype.kind == "O"]

    def deduplicate(self) -> Self:
        """Without the rows that repeat an earlier one in every feature and in the label."""
        return self._keep(~pd.concat([self.X, self.y], axis=1).duplicated().to_numpy(), "duplicate")

    def relabel(
        self,
        positive: object = None,
        negative: object = None,
        unlabelled: object = None,
        classes: Sequence[Any] = (),
    ) -> Self:
        """The rows that have a label, under `read_table`'s options, or in an earlier table's `classes`."""
        y = labelling.clean_labels(self.y, unlabelled, classes)
        if y.nunique() < (1 if classes else 2):
            found = f"only the class {listing(y[:1])}" if len(y) else "no labels"
            raise ValueError(f"Column {self.label!r} holds {found}; a classifier needs two classes or more.")
        if (count := y.nunique()) > labelling.most_classes(len(y)):
            problem = f"Column {self.label!r} has {count:,} values in {len(y):,} rows, which are not classes."
            raise InputError(problem, {"label": "NAME"})
        y.attrs = self.y.attrs
        y = labelling.against_rest(y, positive, negative)
        detected = classes[-1] if len(classes) == 2 else labelling.positive_class(y)
        table = replace(self._keep(self.y.index.isin(y.index), "no label"), y=y, positive=detected)
        return replace(table, test=self.test.relabel(classes=table.classes)) if self.test else table

    def _keep(self, kept: np.ndarray, reason: str) -> Self:
        if kept.all():
            return self
        return replace(
            self,
            X=self.X[kept].reset_index(drop=True),
            y=self.y[kept],
            dropped=dict(Counter(self.dropped) + Counter({reason: int((~kept).sum())})),
            groups=None if self.groups is None else self.groups[kept],
            times=None if self.times is None else self.times[kept],
        )

    def summary(self) -> str:
        """What was read, what was left out, and which columns give the label away, in plain text."""
        classes, counts = self.classes, self.y.value_counts().to_dict()
        said = [f"{self.name}: {len(self.y):,} rows and {self.X.shape[1]:,} features."]
        if len(classes) > 1:
            shares = ", ".join(f"{counts[label]:,} {str(label)!r}" for label in classes[:8])
            more = f" and {len(classes) - 8} more classes" if classes[8:] else ""
            said.append(f"Column {self.label!r} has {shares}{more}.")
        if self.positive is not None:
            said.append(f"The positive class is {str(self.positive)!r}.")
        if classes == (-1, 0, 1):
            said.append(f"If -1 means that a row has no label, pass {spell(unlabelled=-1)}.")
        if dropped := [f"{count:,} ({reason})" for reason, count in self.dropped.items() if count]:
            said.append(f"Rows left out: {', '.join(dropped)}.")
        for reason in dict.fromkeys(self.dropped_columns.values()):
            names = [name for name, why in self.dropped_columns.items() if why == reason]
            said.append(f"Left out as {reason}: {listing(names, 6)}.")
        said += [unreadable_note(self.unreadable), labelling.giveaway_note(self.X, self.y)]
        return " ".join(filter(None, said))


def unreadable_note(cells: dict[str, int]) -> str:
    note = f"Cells that are no finite number count as empty: {sum(cells.values()):,} in {listing(cells, 6)}."
    return note if cells else ""


def read_table(
    path: str | Path,
    label: str | None = None,
    *,
    positive: object = None,
    negative: object = None,
    unlabelled: object = None,
    labels: str | Path | None = None,
    like: LabelledTable | None = None,
    group: str | None = None,
    time: str | None = None,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    encoding: str | None = None,
    header: bool | None = None,
) -> LabelledTable:
    """The typed columns and the labels of a CSV, workbook, Parquet, ARFF, NPZ or JSON Lines file.

    `label` names the label column, and `labels` a separate file that holds it. `positive` is the class to
    detect, and `negative` the harmless one; among many classes, either is set against all the others. Rows
    labelled `unlabelled` (a value or a list) are left out. `like` is a training table, whose label, classes,
    columns and their types a test file then shares.

    The `group` and `time` columns are no features: they come back as `.groups` and `.times`, for folds.
    Columns in `drop` are left out, and those in `keep` stay although they are identifiers or dates.
    """
    rows = read_rows(path, encoding=encoding, header=header, skipped="keep")
    about, beside = rows.attrs, None
    if labels:  # where pandas numbered the columns, it also wrote a 0 above the labels
        beside = read_rows(labels, encoding=encoding, header="0" in rows or None, skipped="keep")
    with about_file(about["name"]):
        left_out = dict(about.get("not_features", {}))
        if beside is not None:
            own = set(rows)
            rows, added = _join(rows, beside)
            label = label or (added[0] if len(added) == 1 else None)
            left_out |= {name: "a column of the file of labels" for name in added if name not in own}
        if (rows := drop_skipped(rows)).empty:
            raise ValueError("It has a header but no rows.")
        dropped, decimal, rows.attrs = rows.attrs["dropped"], decimal_mark(rows), {}
        group, time = (find_column(rows, name) if name else None for name in (group, time))
        asked = dict.fromkeys(_columns(rows, drop), "asked")
        asked |= {name: "a key for folds" for name in (group, time) if name}
        features = [] if like is None else _matching(rows, like.X.columns)
        if like is not None and not label:
            label = next(iter(_matching(rows, [like.label])), None)
        candidates = rows.drop(columns=[*asked, *features])
        label = find_column(rows, label) if label else labelling.find_label(candidates)
        unused = dict.fromkeys(rows, "unused in training") if like else _not_features(rows, rows[label])
        left_out = unused | left_out
        kept = {label, *features, *_columns(rows, keep)}
        left_out = {name: why for name, why in left_out.items() if name not in kept} | asked
        X = _typed_columns(
            rows.drop(columns=[label, *left_out]), decimal, like.text_columns if like else None
        )
        if X.columns.empty:
            raise ValueError(f"No column is left to learn from, beside {listing([label, *left_out])}.")
        table = LabelledTable(
            X,
            rows[label],
            about["name"],
            about["origin"],
            about["sha256"] if beside is None else content_hash(about["sha256"], beside.attrs["sha256"]),
            dropped,
            dropped_columns=left_out,
            unreadable=X.attrs.pop("unreadable"),
            groups=_read_groups(rows[group]) if group else None,
            times=_read_time(rows[time]) if time else None,
        )
        if table.times is not None:
            table = table._keep(~np.isnan(table.times), "no time")
        return table.relabel(positive, negative, unlabelled, like.classes if like else ())


def read_batches(
    path: str | Path,
    columns: Sequence[str] | None = None,
    text: Collection[str] | None = None,
    *,
    encoding: str | None = None,
    header: bool | None = None,
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """A table of any length, with or without labels, a few megabytes at a time.

    Each pair describes all the rows of a batch (`row`, counted from 1; identifiers; why it is `skipped`),
    and then holds the typed features of those that are not skipped, under the same index. The features are
    those of `columns` that the file has, in any spelling, or by default all but the identifiers. `text`
    names those that a model takes as categories; without it, each batch's cells decide a column's type.
    """
    start, as_written = 0, set(map(squash, text or ()))

    def stays_text(name: str) -> bool:
        return squash(name) in as_written or bool(re.fullmatch(_IDENTIFIER, squash(name)))

    for rows in read_row_batches(path, encoding=encoding, header=header, text=stays_text):
        rows.index = pd.RangeIndex(start, start + len(rows))
        skipped = rows.pop(SKIPPED).fillna("") if SKIPPED in rows else pd.Series("", rows.index)
        if not start:  # JSON may leave a key out of a later batch
            identifiers = [name for name in rows if _is_identifier(rows[name])]
            found = list(rows.columns.drop(identifiers)) if columns is None else _matching(rows, columns)
        with about_file(Path(path).name):
            if not found:
                raise ValueError(f"It has none of the columns that are needed, only {listing(rows)}.")
            X = _typed_columns(rows.reindex(columns=found)[skipped == ""], decimal_mark(rows), text)
        about = pd.DataFrame({"row": rows.index + 1}, rows.index)
        yield about.assign(**rows.reindex(columns=identifiers).convert_dtypes(), skipped=skipped), X
        start += len(rows)


def _matching(rows: pd.DataFrame, names: Collection[str]) -> list[str]:
    """The columns that have one of these names, in any spelling."""
    wanted = set(map(squash, names))
    return [name for name in rows if squash(name) in wanted]


def _typed_columns(rows: pd.DataFrame, decimal: str | None, text: Collection[str] | None) -> pd.DataFrame:
    """Numbers and dates out of their spellings. `attrs["unreadable"]` counts the cells that became NaN."""
    X, infinite, unreadable = rows.copy(deep=False), np.isinf(rows.select_dtypes("floating")).any(), {}
    untyped = [name for name, dtype in rows.dtypes.items() if dtype.kind not in "iufM" or infinite.get(name)]
    categories = _matching(rows, text) if text else []
    for name in progress(untyped, "Reading columns"):
        X[name] = (
            _stripped(rows[name]) if name in categories else _typed(rows[name], decimal, text is not None)
        )
        if X[name].dtype.kind == "f" and (lost := cell_keys(rows[name][X[name].isna()])[0] >= 0).any():
            unreadable[name] = int(lost.sum())
    X.attrs = {"unreadable": unreadable}
    return X


def _typed(column: pd.Series, decimal: str | None, expect_numbers: bool) -> pd.Series | np.ndarray:
    if column.dtype.kind == "m":
        return column.dt.total_seconds()
    if holds_numbers(column) or (expect_numbers and number_share(sample(column)) > 0):
        numbers = to_numbers(column, decimal)
        return np.where(np.isinf(numbers), np.nan, numbers)
    if _is_date(column):
        with suppress(ValueError):  # dates that do not show their order of day and month stay as written
            return read_times(column)
    return _stripped(column)


def _stripped(column: pd.Series) -> pd.Series:
    text = column.astype("str").str.strip()
    return text.mask(text.str.lower().isin(NO_VALUE))


def _columns(rows: pd.DataFrame, names: Sequence[str]) -> list[str]:
    return [find_column(rows, name) for name in ([names] if isinstance(names, str) else names)]


def _is_identifier(column: pd.Series) -> bool:
    """By its name, unless the cells deny it: an `index` of 0.7, an `id` of few values or an `ip` of "v6"."""
    name = squash(column.name)
    if re.fullmatch(_ADDRESS, name):
        return column.dtype.kind == "O" and sample(column).astype("str").str.contains("[.:].*[.:]").any()
    if not re.fullmatch(_IDENTIFIER, name):
        return False
    if re.fullmatch(_MAYBE_IDENTIFIER, name) and column.nunique() < column.count() / ROWS_AN_ID:
        return False
    return not (holds_numbers(column) and (to_numbers(column, grouped=False) % 1 > 0).any())


def _is_date(column: pd.Series) -> bool:
    return holds_dates(column) and "version" not in squash(column.name)  # such as 5.1.20


def _not_features(rows: pd.DataFrame, y: pd.Series) -> dict[str, str]:
    """Tables are often sorted by class, so whatever names or dates the rows would give the label away."""
    reasons = {}
    for name, column in rows.items():
        if _is_identifier(column):
            reasons[name] = "an identifier"
        elif _is_date(column):
            reasons[name] = "a date"
        elif name != y.name and labelling.is_other_label(column, y):
            reasons[name] = "another form of the label"
    return reasons


def _join(rows: pd.DataFrame, labels: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The rows beside their labels, and the new columns. They pair by shared ids, or else by place."""
    ours = {squash(name): name for name in rows}
    records, file = drop_skipped(labels), labels.attrs["name"]
    shared = [name for name in records if squash(name) in ours and labels.attrs["header"]]
    keys = [name for name in shared if re.fullmatch(_IDENTIFIER, squash(name)) or records[name].is_unique]
    if keys and records.shape[1] > 1:
        key = max(keys, key=lambda name: squash(name) != "unnamed0")
        records = records.dropna(subset=key).drop_duplicates()
        codes = cell_keys(pd.concat([records[key], rows[ours[squash(key)]]]).astype(object))[0]
        records = records.drop(columns=keys).set_axis(codes[: len(records)])
        if not records.index.is_unique:
            raise ValueError(f"{file} has several different rows for one {key!r}.")
        records = records.reindex(codes[len(records) :])
    elif len(labels) == len(rows):
        _check_order(rows, labels)
        records = labels.drop(columns=SKIPPED, errors="ignore")
    else:
        raise ValueError(
            f"It has {len(rows):,} rows and {file} has {len(labels):,}. "
            "They need a row each, in one order, or a column of ids with the same name."
        )
    if not labels.attrs["header"] or list(records) == ["0"]:
        records = records.rename(columns=lambda name: "label" if records.shape[1] == 1 else f"label {name}")
    return rows.assign(**{name: records[name].to_numpy() for name in records}), list(records)


def _check_order(rows: pd.DataFrame, labels: pd.DataFrame) -> None:
    """Labels cannot pair by place with rows that have the same ids, under another name, in another order."""
    for theirs in (name for name in labels if _is_identifier(labels[name])):
        for ours in (name for name in rows if _is_identifier(rows[name])):
            left, right = np.split(cell_keys(pd.concat([rows[ours], labels[theirs]]).astype(object))[0], 2)
            if set(left) == set(right) and (left != right).any():
                raise ValueError(
                    f"Its {ours!r} and the {theirs!r} of {labels.attrs['name']} hold the same ids in "
                    "different orders. To pair the rows by them, give both columns one name."
                )


def _read_groups(column: pd.Series) -> np.ndarray:
    """A number for each group. A row without one is a group of its own."""
    codes, keys = cell_keys(column)
    return np.where(codes >= 0, codes, len(keys) + np.arange(len(codes)))


def _read_time(column: pd.Series) -> np.ndarray:
    """Numbers, such as years, as they are, and dates or months as datetime64."""
    if holds_numbers(column):
        return to_numbers(column)
    try:
        times = read_times(column)
    except InputError as error:
        raise ValueError(f"{error.problem} Save the dates as year-month-day.") from None
    if np.isnat(times).mean() > 0.5:
        raise ValueError(f"Column {column.name!r} holds neither dates nor numbers in most rows.")
    return times
