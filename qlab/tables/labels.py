"""Which column is the label, which class is the one to detect, and which columns give it away."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from qlab._base.advice import InputError, spell
from qlab.tables.cells import cell_codes, cell_key, cell_keys, listing, sample, squash, words

MOST_CLASSES = 200
GIVEAWAY_ACCURACY = 0.97
LEAST_REPEATS = 0.25  # the share of rows whose text must repeat for a column to be judged on them alone
FEWEST_ROWS = 20  # in fewer, a column may match the label by chance
_HARMLESS = (
    r"benign[oa]?|goodware|good|legit(imate|im[oa])?|normal|clean|limpio|safe|whitelist(ed)?|ham|genuine"
    r"|harmless|trusted|benignware|cleanware|healthy"
)
_HARMFUL = (
    r"mal(wares?|icious|icios[oa]|ign\w*)?|attacks?|ataque|danin[oa]|harmful|anomal\w+|abnormal|bad|evil"
    r"|blacklist(ed)?|infected|intrusion|threat|suspicious|compromised|unsafe"
)
_KINDS_OF_HARM = r"phish(ing|y)?|spam|fraud\w*|virus|ransomware|trojan|bot(net)?|d?dos|exploit|fake|scam"
_ANY_WORD = f"{_HARMLESS}|{_HARMFUL}|{_KINDS_OF_HARM}"
# These also name features, so they do not show which column is the label.
_MILD_WORD = r"suspicious|threat|(un)?safe|good|bad|(black|white)listed|healthy|compromised"
_NO_CLASS = (
    r"unknown|undefined|desconocido|(un|not[ _-]?)(label+ed|classified)|(no|missing)[ _-]?(label|class)"
    r"|sin[ _-]?etiqueta|#(value!|ref!|name\?)"
)
_NEGATIONS = {"not", "non", "no"}
# Pairs that answer "is it?", as `cell_key` spells them: no first, then yes. It gives 0 and 1 for no and yes.
_FLAGS = (["0", "1"], ["-1", "1"], ["n", "y"], ["f", "t"], ["negative", "positive"], ["neg", "pos"])
_LABEL_NAME = (
    r"(class|binary|true|target)?label(s|\w|binary)?|etiqueta|groundtruth|ytrue"
    r"|class(name|id)?|clase|classification|verdict|veredicto"
)
_FLAG_NAME = rf"(is|es)?(?!({_MILD_WORD})$)({_ANY_WORD})(flag)?"
_VAGUE_NAME = (  # of features as often as of labels
    rf"y|target|result(ado)?|outcome|diagnosis|species|\w+label|(is)?({_MILD_WORD})"
    rf"|({_ANY_WORD})?(sub)?(cat|category|categoria|family|familia)|({_ANY_WORD})(type|name|class)"
)


def verdict(word: object) -> int | None:
    """1 for a word such as "malware", 0 for one such as "benign", and None for others, such as families."""
    return 1 if re.fullmatch(_HARMFUL, squash(word)) else 0 if re.fullmatch(_HARMLESS, squash(word)) else None


def harm_sign(name: object) -> int:
    """1 if the words of a class's name say that it is harmful, -1 if harmless, and 0 if neither."""
    parts = words(name)
    if parts in (["none"], ["ok"]):
        return -1
    if parts == ["not", "0"]:  # what `against_rest` calls all the classes but a harmless 0
        return 1
    harmless = any(re.fullmatch(_HARMLESS, part) for part in parts)
    harmful = any(re.fullmatch(f"{_HARMFUL}|{_KINDS_OF_HARM}", part) for part in parts)
    sign = harmful - harmless
    return -sign if _NEGATIONS.intersection(parts[:-1]) else sign


def means_no_class(label: object) -> bool:
    """Whether a label such as "unknown" or "No Label" says that the row's class is not known."""
    return bool(re.fullmatch(_NO_CLASS, cell_key(label) or ""))


def harmless_class(classes: Iterable[Any]) -> Any:
    """The one class with a name such as "normal", or None."""
    harmless = [label for label in classes if harm_sign(label) < 0]
    return harmless[0] if len(harmless) == 1 else None


def sorted_classes(y: ArrayLike) -> list[Any]:
    """Harmless words first and harmful ones last, else by number or alphabet. Frequencies play no part."""

    def place(label: Any) -> tuple[int, float, str]:
        number = pd.to_numeric(cell_key(label) or "", errors="coerce")
        return harm_sign(label), np.inf if np.isnan(number) else number, str(label).lower()

    return sorted(pd.Series(y).dropna().unique().tolist(), key=place)


def positive_class(classes: ArrayLike, positive: object = None) -> Any:
    """The class to detect, or None where neither the caller nor the names of two classes tell.

    The names tell if one is more harmful than the other, if one denies the other ("Tor" and "Non-Tor"),
    or if they are a flag such as 0 and 1. The alphabet and the classes' sizes never decide.

    Parameters
    ----------
    classes : array-like
        The classes, or the label of each row. A flag in a Series called `legitimate` or the like is
        read the other way round, and a table's `y` carries its own answer in `attrs`.
    positive : object, optional
        The caller's answer, in any spelling. It comes back as `classes` spell it.

    Examples
    --------
    >>> positive_class(["normal", "attack"]), positive_class([0, 1, 2], "2"), positive_class(["cat", "dog"])
    ('attack', 2, None)
    """
    ordered = sorted_classes(classes)
    if positive is not None:
        return _find_class(ordered, positive)
    if len(ordered) != 2:
        return None
    if (chosen := getattr(classes, "attrs", {}).get("positive")) in ordered:
        return chosen
    first, last = ordered
    if [cell_key(first), cell_key(last)] in _FLAGS:
        flags_harmless = harm_sign(getattr(classes, "name", None) or "") < 0
        return first if flags_harmless else last
    if harm_sign(first) < harm_sign(last):
        return None if means_no_class(last) else last
    for label, other in (ordered, ordered[::-1]):
        if squash(other) in {negation + squash(label) for negation in _NEGATIONS}:
            return label
    return None


def benign_classes(classes: ArrayLike, positive: object = None) -> list[Any]:
    """The classes that a detector does not flag. Empty where nothing tells, and nothing can be flagged.

    They are all but the `positive_class` or, among more than two, those with a name such as "normal".

    >>> benign_classes(["dos", "normal", "probe"]), benign_classes(["cat", "dog"])
    (['normal'], [])
    """
    ordered = sorted_classes(classes)
    if (detected := positive_class(classes, positive)) is not None:
        return [label for label in ordered if label != detected]
    harmless = [label for label in ordered if harm_sign(label) < 0]
    if len(ordered) <= 2 or harmless == ordered:
        return []
    return harmless


def require_positive(classes: ArrayLike, positive: object = None) -> Any:
    """The `positive_class`, for work that detects. Where there is none, an `InputError` asks for it.

    Parameters
    ----------
    classes : array-like
        The classes, or the label of each row.
    positive : object, optional
        The caller's answer, in any spelling.
    """
    if (detected := positive_class(classes, positive)) is not None:
        return detected
    ordered = sorted_classes(classes)
    problem = f"The names of the classes, {listing(ordered, 6)}, do not tell which one to detect."
    raise InputError(problem, *({"positive": label} for label in ordered[-3:]))


def against_rest(y: ArrayLike, positive: object = None, negative: object = None) -> pd.Series:
    """Two classes: the one that is named, and all the others as "not" that one."""
    labels, classes = pd.Series(y), sorted_classes(y)
    if positive is None and negative is None:
        return labels
    if positive is not None and negative is not None:
        raise ValueError("Name either the positive or the negative class. It is set against all the others.")
    named = _find_class(classes, negative if positive is None else positive)
    rest = next((label for label in classes if label != named), None)
    if len(classes) > 2:
        rest = f"not {named}"
        labels, named = labels.astype("str").where((labels == named) | labels.isna(), rest), str(named)
    labels.attrs = {"positive": rest if positive is None else named}
    return labels


def clean_labels(column: pd.Series, unlabelled: Any = None, classes: Sequence[Any] = ()) -> pd.Series:
    """The labels of the rows that have one, each class in its commonest spelling or in that of `classes`."""
    codes, spellings = cell_codes(column)
    keys = list(map(cell_key, spellings))
    absent = set() if unlabelled is None else set(map(cell_key, np.atleast_1d(unlabelled).tolist()))
    unknown = set(filter(means_no_class, keys)) - set(map(cell_key, classes))
    if classes or len(set(keys) - unknown - absent) > 1:  # beside one other word, "unknown" is a class
        absent |= unknown
    kept = [code for code, key in enumerate(keys) if key not in absent]
    names = _typed_labels([spellings[code] for code in kept])
    if classes and names:
        names = _as_in_training(names, classes)
    return pd.Series(codes, column.index, name=column.name)[np.isin(codes, kept)].map(pd.Series(names, kept))


def _as_in_training(names: list[Any], classes: Sequence[Any]) -> list[Any]:
    """A test file's classes as `classes` spell them. New ones join a class such as "not normal"."""
    known = {cell_key(label): label for label in classes}
    rest = next((f"not {label}" for label in classes if f"not {label}" in classes), None)
    # A test file may hold only new kinds of attack, which are "not normal". It may not rename normal itself.
    all_attacks = rest and not any(harm_sign(name) < 0 or name == 0 for name in names)
    if known.keys().isdisjoint(map(cell_key, names)) and not all_attacks:
        raise ValueError(f"Its classes, {listing(names)}, are not the training data's, {listing(classes)}.")
    return [known.get(cell_key(name), rest or name) for name in names]


def _typed_labels(names: list[str]) -> list[Any]:
    """Labels as pandas would read them from a clean file: truth values, numbers or text."""
    if {name.lower() for name in names} <= {"true", "false"}:
        return [name.lower() == "true" for name in names]
    with suppress(ValueError):
        numbers = [float(name.replace(",", ".").replace("−", "-")) for name in names]
        return [int(number) if number.is_integer() else number for number in numbers]
    return names


def _find_class(classes: list[Any], wanted: object) -> Any:
    for label in classes:
        if cell_key(label) == cell_key(wanted):
            return label
    raise ValueError(f"There is no class {wanted!r}, only {listing(classes)}.")


def most_classes(rows: int) -> int:
    return min(MOST_CLASSES, max(rows // 2, 10))


def has_label_name(name: object) -> bool:
    """Whether a column of this name is a label, or may be one."""
    return bool(re.fullmatch(f"{_LABEL_NAME}|{_FLAG_NAME}|{_VAGUE_NAME}", squash(name)))


def _is_evident(column: pd.Series) -> bool:
    """Whether it has a label's name, is a flag such as `is_attack`, or says "benign" and "malware"."""
    name = squash(column.name)
    if re.fullmatch(_LABEL_NAME, name) or (name == "target" and column.dtype.kind != "O"):  # not a host
        return True
    if re.fullmatch(_FLAG_NAME, name):
        return column.nunique() <= 3
    if column.dtype.kind != "O" or len(values := column.unique()) > MOST_CLASSES:
        return False
    return {-1, 1} <= _clear_signs(values)


def _clear_signs(values: Iterable[object]) -> set[int]:
    return {harm_sign(value) for value in values if not re.fullmatch(_MILD_WORD, squash(value))}


def find_label(rows: pd.DataFrame) -> str:
    """The one evident label, or a last column with a name such as `result`. None or several are an error."""
    found = _possible_labels(rows)
    if named := [name for name in found if re.fullmatch(_LABEL_NAME, squash(name))]:
        found = [name for name in found if name in named or not is_other_label(rows[name], rows[named[0]])]
    if not found:
        raise _no_evident_label(rows)
    if len(found) > 1:
        raise InputError(f"Each of {listing(found)} could be the label.", *({"label": one} for one in found))
    return found[0]


def _possible_labels(rows: pd.DataFrame) -> list[str]:
    vague = [name for name in rows if re.fullmatch(_VAGUE_NAME, squash(name))]
    vague = [name for name in vague if rows[name].nunique() <= most_classes(len(rows))]
    evident = [name for name, column in rows.items() if _is_evident(column)]
    last = rows.columns[-1]
    if last not in vague or last in evident:
        return evident
    return [*evident, last] if evident else vague


def _no_evident_label(rows: pd.DataFrame) -> InputError:
    problem = f"The label column is not evident. The columns are {listing(rows.columns, 40)}."
    if "column 1" in rows:
        problem += f" If the first row holds their names, pass {spell(header=True)}."
    few_values = (name for name in rows.columns[::-1] if 1 < rows[name].nunique() <= len(rows) / 2 + 1)
    return InputError(problem, *({"label": name} for name in list(islice(few_values, 3)) or ["NAME"]))


def is_other_label(column: pd.Series, y: pd.Series) -> bool:
    """Whether a column with a label's name or words is a finer or coarser form of `y`, such as a family."""
    is_text = column.dtype.kind == "O"
    says_benign = is_text and _clear_signs(sample(column).value_counts().index[:1]) == {-1}
    if len(y) < FEWEST_ROWS or not (says_benign or has_label_name(column.name) or _is_evident(column)):
        return False
    if not is_text and column.nunique(dropna=False) > len(y) / 2:
        return False
    values, classes = cell_keys(column)[0], cell_keys(y)[0]
    views = _without_dilution(values) if is_text else [(values, slice(None))]
    return _determines(classes, values) or any(_determines(seen[rows], classes[rows]) for seen, rows in views)


def _without_dilution(values: np.ndarray) -> list[tuple[np.ndarray, Any]]:
    """Two ways to judge codes of which some occur once, each as the codes and the rows that count.

    Such a code says nothing by itself. But it may be that only one class has them, as where each malware
    sample has a name of its own; or that the codes which do repeat determine the class.
    """
    repeats = np.bincount(values + 1)[values + 1] > 1
    views: list[tuple[np.ndarray, Any]] = [(np.where(repeats, values, -2), slice(None))]
    if max(FEWEST_ROWS, LEAST_REPEATS * len(values)) <= repeats.sum() < len(values):
        views.append((values, repeats))
    return views


def _determines(known: np.ndarray, guessed: np.ndarray) -> bool:
    """Whether one column of codes removes nearly all the errors of always guessing the other's commonest."""
    pairs = pd.DataFrame({"known": known, "guessed": guessed})
    errors = len(pairs) - pairs.value_counts().groupby("known").max().sum()
    errors_without = len(pairs) - pairs["guessed"].value_counts().max()
    return bool(errors_without and errors <= 0.02 * errors_without)


def single_column_accuracy(X: Any, y: ArrayLike, seed: int = 0, rows: int = 5000) -> pd.Series:
    """Measure how well each column alone predicts the label, to find leakage.

    Each row is left out in turn, and predicted from the other rows with its value or, for rare numbers, with
    the nearest values. Text that occurs only once counts as one more value, or is left aside if that scores
    higher and a quarter of the rows remain.

    Parameters
    ----------
    X : pandas.DataFrame or array-like
        The columns, of numbers or text.
    y : array-like
        The class of each row.
    seed : int, default 0
        Seeds the sample.
    rows : int, default 5000
        At most so many rows take part, with an equal share for each class.

    Returns
    -------
    pandas.Series
        The balanced accuracy of each column that varies, the best first.

    Examples
    --------
    >>> X = pd.DataFrame({"folder": ["a", "a", "b", "b"], "size": [1, 2, 1, 2]})
    >>> single_column_accuracy(X, [0, 0, 1, 1]).to_dict()
    {'folder': 1.0, 'size': 0.5}
    """
    labels = pd.Series(pd.factorize(np.asarray(y))[0]).sample(frac=1, random_state=seed)
    labels = labels[(labels >= 0) & labels.duplicated(keep=False)]
    if (classes := labels.nunique()) < 2:
        raise ValueError("Scoring single columns needs at least 2 rows of each class.")
    labels = labels.groupby(labels).head(max(rows // classes, 5))
    frame = pd.DataFrame(X, copy=False).iloc[labels.index]
    members = np.eye(classes)[pd.factorize(labels)[0]]
    scores, reach = {}, round(len(labels) ** 0.5 / 4)
    for name, column in frame.items():
        is_text = column.dtype.kind == "O"
        # Empty cells are one value: infinity, which fmin takes in place of NaN.
        values = cell_keys(column)[0] if is_text else np.fmin(column.to_numpy(float), np.inf)
        if (values != values[0]).any():
            scores[name] = (
                _text_accuracy(values, members) if is_text else _left_out_accuracy(values, members, reach)
            )
    return pd.Series(scores, dtype=float).sort_values(ascending=False, kind="stable")


def _text_accuracy(codes: np.ndarray, members: np.ndarray) -> float:
    views = [(values[rows], members[rows]) for values, rows in _without_dilution(codes)]
    return max(_left_out_accuracy(values, part, 0) for values, part in views if part.sum(axis=0).min() > 1)


def _left_out_accuracy(values: np.ndarray, members: np.ndarray, reach: int) -> float:
    """`members` is the one-hot class of each row, and `reach` the number of neighbours on each side."""
    order, place = values.argsort(), np.arange(len(values))
    values, members = values[order], members[order]
    start, end = values.searchsorted(values), values.searchsorted(values, "right")
    few = end - start <= reach
    start = np.where(few, np.maximum(place - reach, 0), start)
    end = np.where(few, np.minimum(place + reach + 1, len(values)), end)
    running = np.concatenate([0 * members[:1], members.cumsum(axis=0)])
    shares = (running[end] - running[start] - members) / running[-1]
    right = members[place, shares.argmax(axis=1)]
    return max(float(np.mean(right @ members / running[-1])), 1 / members.shape[1])


def giveaways(X: Any, y: ArrayLike) -> dict[Any, float]:
    """Find the columns that alone predict the label with a balanced accuracy of 97% or more.

    Parameters
    ----------
    X : pandas.DataFrame or array-like
        The columns, of numbers or text.
    y : array-like
        The class of each row.

    Returns
    -------
    dict
        Each such column with its `single_column_accuracy`. It is empty for fewer than 20 rows.
    """
    sizes = pd.Series(np.asarray(y)).value_counts()
    if sizes.sum() < FEWEST_ROWS or (sizes > 1).sum() < 2:
        return {}
    frame, y = pd.DataFrame(X, copy=False), np.asarray(y)
    rough = single_column_accuracy(frame, y, rows=200)  # of thousands of pixels, most need no closer look
    # Text is always a suspect, since its values may repeat only in more rows.
    text = frame.columns[[dtype.kind == "O" for dtype in frame.dtypes]]
    if not len(suspects := text.union(rough.index[rough >= 0.9], sort=False)):
        return {}
    # A row's own copies would predict its label. A table of a few flags, though, is nothing but copies.
    first = ~frame.iloc[:, :: frame.shape[1] // 100 + 1].duplicated().to_numpy()
    enough = first.sum() >= FEWEST_ROWS and (pd.Series(y[first]).value_counts() > 1).sum() > 1
    rows = first if enough else slice(None)
    scores = single_column_accuracy(frame[suspects][rows], y[rows])
    return dict(scores[scores >= GIVEAWAY_ACCURACY].items())


def giveaway_note(X: Any, y: ArrayLike) -> str:
    """Word the `giveaways` of a table as a warning to print beside a score.

    Parameters
    ----------
    X : pandas.DataFrame or array-like
        The columns, of numbers or text.
    y : array-like
        The class of each row.

    Returns
    -------
    str
        The warning, or "" if no column gives the label away.
    """
    if not (found := giveaways(X, y)):
        return ""
    subject = f"Each of the columns {listing(found, 6)}" if len(found) > 1 else f"Column {listing(found)}"
    accuracy = f"{min(found.values()):.0%}" + (" or more" if len(found) > 1 else "")
    return (
        f"{subject} alone gives the label away (balanced accuracy {accuracy}). If that comes from how the "
        "rows were collected, leave it out: no score with it will hold on new data."
    )
