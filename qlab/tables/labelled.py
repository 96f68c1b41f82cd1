"""A table of features with its labels, and the choice of the columns and rows to learn from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from qlab._base.advice import InputError, spell
from qlab._base.display import as_html
from qlab._base.storage import content_hash
from qlab.tables import labels as labelling
from qlab.tables.cells import (
    cell_keys,
    decimal_mark,
    find_column,
    holds_numbers,
    listing,
    matching_columns,
    squash,
    to_numbers,
)
from qlab.tables.delimited import SKIPPED
from qlab.tables.files import about_file, drop_skipped, read_rows
from qlab.tables.identifiers import has_identifier_name, is_identifier
from qlab.tables.times import holds_dates, read_times
from qlab.tables.typed import absent_parts, is_date, typed_columns, types_of


@dataclass(frozen=True, repr=False)
class LabelledTable:
    """Typed columns and their labels, with what was left out and why. `read_table` makes one.

    Parameters
    ----------
    X : pandas.DataFrame
        The features, as numbers, dates or text, with NaN for empty cells.
    y : pandas.Series
        The label of each row.
    name : str
        The name of the file or data set.
    origin : {"real", "generated"}
        Where the data comes from.
    sha256 : str
        The hash of its source.
    dropped : dict
        How many rows were left out, by reason.
    positive : object
        The class to detect. It is None among more than two, and where the names do not tell.
    dropped_columns : dict
        The columns that were left out, each with its reason.
    unreadable : dict
        How many cells of each column could not be read as its type, and count as empty.
    groups, times : numpy.ndarray, optional
        Each row's group and time, for folds.
    test : LabelledTable, optional
        Separate rows to test on, with the same columns and classes.
    """

    X: pd.DataFrame
    y: pd.Series
    name: str
    origin: str
    sha256: str
    dropped: dict[str, int] = field(default_factory=dict)
    positive: Any = None
    dropped_columns: dict[str, str] = field(default_factory=dict)
    unreadable: dict[str, int] = field(default_factory=dict)
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    test: LabelledTable | None = None

    def __post_init__(self) -> None:
        y = pd.Series(self.y).reset_index(drop=True)
        y.name = y.name or "label"
        if self.positive is None:
            object.__setattr__(self, "positive", labelling.positive_class(y))
        y.attrs = {"positive": self.positive}  # so that `fit(table.X, table.y)` detects that class
        object.__setattr__(self, "y", y)

    def __repr__(self) -> str:
        size = f"{len(self.y):,} {self.origin} rows, {self.X.shape[1]:,} features"
        return f"<LabelledTable {self.name!r}: {size}, classes {listing(self.classes, 4)}>"

    def _repr_html_(self) -> str:
        first_rows = pd.concat([self.y.head(), self.X.iloc[:5, :8]], axis=1)
        return as_html(first_rows, [self.summary(), f"The data is {self.origin}."])

    @property
    def label(self) -> str:
        """The name of the label column."""
        return str(self.y.name)

    @property
    def classes(self) -> tuple[Any, ...]:
        """The labels that occur, with the positive one last."""
        return tuple(sorted(labelling.sorted_classes(self.y), key=lambda label: label == self.positive))

    @property
    def text_columns(self) -> list[str]:
        """The names of the features that are categories or other text."""
        return [name for name, dtype in self.X.dtypes.items() if dtype.kind == "O"]

    def deduplicate(self) -> Self:
        """Return the table without the rows that repeat an earlier one in every feature and in the label."""
        return self.without(pd.concat([self.X, self.y], axis=1).duplicated().to_numpy(), "duplicate")

    def relabel(
        self, positive: object = None, negative: object = None, unlabelled: object = None, like: Any = None
    ) -> Self:
        """Return the table with other classes, and without the rows that have no label.

        Parameters
        ----------
        positive : object, optional
            The class to detect. Among many classes, it is set against all the others.
        negative : object, optional
            The harmless class. All the others are to be detected.
        unlabelled : object or list, optional
            Labels that mean that a row has none.
        like : LabelledTable, optional
            A training table, whose classes this one is to share.
        """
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
        table = replace(self.without(~self.y.index.isin(y.index), "no label"), y=y, positive=detected)
        return replace(table, test=self.test.relabel(like=table)) if self.test else table

    def without(self, rows: np.ndarray, reason: str) -> Self:
        """Return the table without some rows, which are counted in `dropped`.

        Parameters
        ----------
        rows : numpy.ndarray of bool
            True for each row to leave out.
        reason : str
            What the summary says of them.
        """
        if not rows.any():
            return self
        return replace(
            self,
            X=self.X[~rows].reset_index(drop=True),
            y=self.y[~rows],
            dropped=dict(Counter(self.dropped) + Counter({reason: int(rows.sum())})),
            groups=None if self.groups is None else self.groups[~rows],
            times=None if self.times is None else self.times[~rows],
        )

    def summary(self) -> str:
        """Say in plain text what was read, what was left out, and which columns give the label away."""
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
    counted = f"{sum(cells.values()):,} in {listing(cells, 6)}"
    return f"Cells that are no finite number or date count as empty: {counted}." if cells else ""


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
    """Read a labelled table as it was saved, and leave out the columns that name or date its rows.

    Parameters
    ----------
    path : str or Path
        A CSV, workbook, Parquet, ARFF, NPZ or JSON Lines file, plain or compressed.
    label : str, optional
        The label column, where it is not evident.
    positive : object, optional
        The class to detect. Among many classes, it is set against all the others.
    negative : object, optional
        The harmless class. With `negative="normal"`, many classes become "normal" and "not normal".
    unlabelled : object or list, optional
        Labels that mean that a row has none, such as -1. Those rows are left out and counted.
    labels : str or Path, optional
        A separate file of labels. Its rows pair by a column of ids that both files have, or else by their
        order. Its other columns can serve as `group` or `time`, and are never features.
    like : LabelledTable, optional
        A training table. This one then has its label, classes, columns and types.
    group : str, optional
        A column, such as a family, whose groups each stay on one side of a split. It becomes `groups`.
    time : str, optional
        A column of dates, months or numbers, for testing on later rows. It becomes `times`.
    drop : sequence of str, optional
        Columns to leave out.
    keep : sequence of str, optional
        Columns to keep although they are identifiers, dates or another form of the label.
    encoding : str, optional
        The text's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
    header : bool, optional
        Whether the first row holds names, where that is not evident.

    Returns
    -------
    LabelledTable
        The features `X`, the labels `y`, and a `summary` of what was left out.

    Raises
    ------
    InputError
        If the file can be read in two ways. The message names the option that settles it.

    Examples
    --------
    >>> import tempfile
    >>> folder = tempfile.TemporaryDirectory()
    >>> path = Path(folder.name, "files.csv")
    >>> _ = path.write_text("id;entropy;class\\n1;7,5;malware\\n2;4,1;benign")
    >>> table = read_table(path)
    >>> folder.cleanup()
    >>> table.X.to_dict("list"), table.positive
    ({'entropy': [7.5, 4.1]}, 'malware')
    """
    rows = _records(path, labels, like, encoding, header)
    about, decimal = rows.attrs, decimal_mark(rows)
    rows.attrs = {}  # pandas would copy them for each column that is looked at
    with about_file(about["name"]):
        if rows.empty:
            raise ValueError("It has a header but no rows.")
        keys = {role: find_column(rows, name) for role, name in [("group", group), ("time", time)] if name}
        asked = dict.fromkeys(_columns(rows, drop), "asked") | dict.fromkeys(keys.values(), "a key for folds")
        label = _label_column(rows, label or about.get("label"), list(asked), like)
        if like:
            chosen, left_out = _as_in_training(rows.drop(columns=[label, *asked]), like, about)
        else:
            left_out = _not_features(rows, label, _columns(rows, keep), about.get("not_features", {}))
            chosen = rows.drop(columns=[label, *left_out, *asked])
        left_out |= asked
        if chosen.columns.empty:
            raise ValueError(f"No column is left to learn from, beside {listing([label, *left_out])}.")
        X, unreadable = typed_columns(chosen, decimal, types_of(like.X) if like else {})
        source = {key: about[key] for key in ("name", "origin", "sha256", "dropped")}
        table = LabelledTable(X, rows[label], **source, dropped_columns=left_out, unreadable=unreadable)
        if unlabelled is None:
            unlabelled = about.get("unlabelled")
        return _with_keys(table, rows, **keys).relabel(positive, negative, unlabelled, like)


def _records(
    path: str | Path,
    labels: str | Path | None,
    like: LabelledTable | None,
    encoding: str | None,
    header: bool | None,
) -> pd.DataFrame:
    """The file's records, beside their separate `labels`. What was text in training stays as written."""
    categories = set(map(squash, like.text_columns if like else ()))
    rows = read_rows(
        path, encoding=encoding, header=header, text=lambda name: squash(name) in categories, skipped="keep"
    )
    return drop_skipped(_with_labels(rows, labels, encoding) if labels else rows)


def _columns(rows: pd.DataFrame, names: Sequence[str]) -> list[str]:
    return [find_column(rows, name) for name in ([names] if isinstance(names, str) else names)]


def _label_column(
    rows: pd.DataFrame, label: str | None, others: list[str], like: LabelledTable | None
) -> str:
    if label:
        return find_column(rows, label)
    if like and matching_columns(rows, [like.label]):
        return find_column(rows, like.label)
    features = matching_columns(rows, like.X) if like else {}
    return labelling.find_label(rows.drop(columns=[*others, *features]))


def _as_in_training(
    rows: pd.DataFrame, like: LabelledTable, about: dict[Any, Any]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The training columns under their names in training, and the file's others, which are left out."""
    features = matching_columns(rows, like.X)
    absent = like.X.drop(columns=list(features.values()))
    if about.get("nested"):
        features |= absent_parts(features.values(), types_of(absent))
    # Whether text is needed is the model's to say, since it may be a note that never repeats.
    needed = absent.select_dtypes(["number", "datetime"]).dropna(axis=1, how="all")
    if missing := [name for name in needed if name not in features]:
        raise ValueError(f"Columns of the training data are missing: {listing(missing)}.")
    unused = dict.fromkeys(rows.columns.difference(list(features), sort=False), "unused in training")
    return rows.reindex(columns=list(features)).rename(columns=features), unused


def _not_features(rows: pd.DataFrame, label: str, keep: list[str], known: dict[str, str]) -> dict[str, str]:
    """Columns to leave out, and why. Tables are often sorted by class, so ids and dates leak the label."""
    reasons, y = {}, rows[label]
    for name, column in rows.items():
        if name == label or name in keep:
            continue
        if name in known:
            reasons[name] = known[name]
        elif is_identifier(column):
            reasons[name] = "an identifier"
        elif is_date(column):
            reasons[name] = "a date"
        elif labelling.is_other_label(column, y):
            reasons[name] = "another form of the label"
    return reasons


def _with_keys(
    table: LabelledTable, rows: pd.DataFrame, group: str | None = None, time: str | None = None
) -> LabelledTable:
    """The table with its `groups` and `times`, and without the rows that have no time."""
    if group:
        table = replace(table, groups=_read_groups(rows[group]))
    if time:
        times = _read_time(rows[time])
        table = replace(table, times=times).without(np.isnan(times), "no time")
    return table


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
    ids = list(filter(has_identifier_name, labels))
    shared = [name for name in matching_columns(labels, rows) if name in ids or labels[name].is_unique]
    if shared and labels.shape[1] > 1:
        key = max(shared, key=lambda name: name != "Unnamed: 0")  # pandas' index comes last
        labels = labels.dropna(subset=key).drop_duplicates()
        codes = cell_keys(pd.concat([labels[key], rows[find_column(rows, key)]]).astype(object))[0]
        theirs, ours = np.split(codes, [len(labels)])
        if len(set(theirs)) < len(theirs):
            raise ValueError(f"{file} has several different rows for one {key!r}.")
        return labels.drop(columns=shared).set_axis(theirs).reindex(ours)
    if ids and any(has_identifier_name(name) for name in rows if name != "Unnamed: 0"):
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
