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

ROWS_AN_ID = 4  # an id may repeat this often on average, as where numbered tables were joined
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
        self, positive: object = None, negative: object = None, unlabelled: object = None, like: Any = None
    ) -> Self:
        """The rows that have a label, under these options of `read_table`."""
        classes = list(like.classes) if like else []
        y = labelling.clean_labels(self.y, unlabelled, classes)
        if y.nunique() < (1 if classes else 2):
            found = f"only the class {listing(y[:1])}" if len(y) else "no labels"
            raise ValueError(f"Column {self.label!r} holds {found}; a classifier needs two classes or more.")
        if (count := y.nunique()) > labelling.most_classes(len(y)):
            problem = f"Column {self.label!r} has {count:,} values in {len(y):,} rows, which are not classes."
            raise InputError(problem, {"label": "NAME"})
        y.attrs = self.y.attrs
        y = labelling.against_rest(y, positive, negative)
        detected = like.positive if like else labelling.positive_class(y)
        table = replace(self._keep(self.y.index.isin(y.index), "no label"), y=y, positive=detected)
        return replace(table, test=self.test.relabel(like=table)) if self.test else table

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
    if labels:
        rows = _with_labels(rows, labels, encoding)
    rows = drop_skipped(rows)
    about, decimal, rows.attrs = rows.attrs, decimal_mark(rows), {}
    with about_file(about["name"]):
        if rows.empty:
            raise ValueError("It has a header but no rows.")
        group, time = (find_column(rows, name) if name else None for name in (group, time))
        asked = dict.fromkeys(_columns(rows, drop), "asked")
        asked |= {name: "a key for folds" for name in (group, time) if name}
        features = _matching(rows, like.X.columns) if like else []
        label = label or about.get("label")
        if like and not label and _matching(rows, [like.label]):
            label = like.label
        candidates = rows.drop(columns=[*asked, *features])
        label = find_column(rows, label) if label else labelling.find_label(candidates)

        unused = dict.fromkeys(rows, "unused in training") if like else _not_features(rows, rows[label])
        unused |= about.get("not_features", {})
        kept = {label, *features, *_columns(rows, keep)}
        left_out = {name: why for name, why in unused.items() if name not in kept} | asked
        text = like.text_columns if like else None
        X = _typed_columns(rows.drop(columns=[label, *left_out]), decimal, text)
        if X.columns.empty:
            raise ValueError(f"No column is left to learn from, beside {listing([label, *left_out])}.")
        table = LabelledTable(
            X,
            rows[label],
            about["name"],
            about["origin"],
            about["sha256"],
            about["dropped"],
            dropped_columns=left_out,
            unreadable=X.attrs.pop("unreadable"),
            groups=_read_groups(rows[group]) if group else None,
            times=_read_time(rows[time]) if time else None,
        )
        if table.times is not None:
            table = table._keep(~np.isnan(table.times), "no time")
        return table.relabel(positive, negative, unlabelled, like)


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
    untyped = [name for name, dtype in rows.dtypes.items() if dtype.kind not in "iufMm" or infinite.get(name)]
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
    """By its name, except for cells such as an `index` of 0.7, an `id` of few values or an `ip` of "v6"."""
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
    """Columns to leave out, and why. Tables are often sorted by class, so ids and dates leak the label."""
    reasons = {}
    for name, column in rows.items():
        if _is_identifier(column):
            reasons[name] = "an identifier"
        elif _is_date(column):
            reasons[name] = "a date"
        elif name != y.name and labelling.is_other_label(column, y):
            reasons[name] = "another form of the label"
    return reasons


def _with_labels(rows: pd.DataFrame, path: str | Path, encoding: str | None) -> pd.DataFrame:
    """The rows beside the columns of a file of labels."""
    # Where pandas numbered the columns, it also wrote a 0 above the labels.
    file = read_rows(path, encoding=encoding, header="0" in rows or None, skipped="keep")
    labels = file.drop(columns=SKIPPED, errors="ignore")
    if not file.attrs["header"] or list(labels) == ["0"]:
        labels = labels.set_axis(["label"], axis=1) if labels.shape[1] == 1 else labels.add_prefix("label ")
    with about_file(rows.attrs["name"]):
        labels = _paired(rows, labels, file.attrs["name"])
    joined = rows.assign(**{name: labels[name].to_numpy() for name in labels})
    added = dict.fromkeys(labels.columns.difference(rows.columns), "a column of the file of labels")
    joined.attrs["not_features"] = rows.attrs.get("not_features", {}) | added
    joined.attrs["label"] = labels.columns[0] if labels.shape[1] == 1 else None
    joined.attrs["sha256"] = content_hash(rows.attrs["sha256"], file.attrs["sha256"])
    return joined


def _paired(rows: pd.DataFrame, labels: pd.DataFrame, file: str) -> pd.DataFrame:
    """A row of labels for each of the rows: by the ids that both have, or else by place."""
    ids = [name for name in labels if re.fullmatch(_IDENTIFIER, squash(name))]
    shared = [name for name in _matching(labels, rows) if name in ids or labels[name].is_unique]
    if shared and labels.shape[1] > 1:
        key = max(shared, key=lambda name: name != "Unnamed: 0")  # pandas' index comes last
        labels = labels.dropna(subset=key).drop_duplicates()
        codes = cell_keys(pd.concat([labels[key], rows[find_column(rows, key)]]).astype(object))[0]
        theirs, ours = np.split(codes, [len(labels)])
        if len(set(theirs)) < len(theirs):
            raise ValueError(f"{file} has several different rows for one {key!r}.")
        return labels.drop(columns=shared).set_axis(theirs).reindex(ours)
    if ids and any(re.fullmatch(_IDENTIFIER, squash(name)) for name in rows if name != "Unnamed: 0"):
        raise ValueError(f"It has ids, but not the {listing(ids)} of {file}. Name them alike.")
    if len(labels) != len(rows):
        raise ValueError(
            f"It has {len(rows):,} rows and {file} has {len(labels):,}. "
            "They need a row each, in one order, or a column of ids with the same name."
        )
    return labels


def _read_groups(column: pd.Series) -> np.ndarray:
    """A number for each group. A row without one is a group of its own."""
    codes, keys = cell_keys(column)
    return np.where(codes >= 0, codes, len(keys) + np.arange(len(codes)))


def _read_time(column: pd.Series) -> np.ndarray:
    """Numbers, such as years, as they are, and dates or months as datetime64."""
    if holds_numbers(column):
        return to_numbers(column)
    if holds_dates(column):
        with suppress(ValueError):
            return read_times(column)
    raise ValueError(f"Column {column.name!r} holds no numbers or clear dates. Save dates as year-month-day.")
