"""Which column is the label, which classes it holds, and which of them is the one to detect."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from qlab.tables.cells import cell_codes, fold, listing, squash, words
from qlab.tables.numbers import to_numbers

MOST_CLASSES = 200
NO_LABEL, ALONE = -1, -2
_YES = {"1", "true", "yes", "y", "t", "sí", "si", "verdadero"}
_NO = {"0", "false", "no", "n", "f", "falso"}
_UNLABELLED = {"unknown", "unlabeled", "unlabelled", "undefined", "desconocido", "#value!", "#ref!", "#name?"}
_HARMLESS = (
    r"benign[oa]?|goodware|good|legit(imate|im[oa])?|normal|clean|limpio|safe|whitelist(ed)?|ham|genuine"
)
_HARMFUL = (
    r"mal(ware|icious|icios[oa]|ign\w*)?|attack|ataque|anomal\w+|abnormal|bad|blacklist(ed)?|phish(ing|y)?|spam"
    r"|fraud\w*|infected|virus|ransomware|botnet|intrusion|threat|suspicious"
)
# Names of label columns, the surest first.
_LABEL_NAMES = (
    r"(class|binary|true|target)?labels?|etiqueta|class|clase|target|ground(truth)?|ytrue|classification",
    rf"(is|es)?({_HARMLESS}|{_HARMFUL})(flag|label)?|verdict|veredicto|y",
    r"result|resultado|outcome|diagnosis|status|.*label|class(name|id)|.+class",
    rf"({_HARMFUL})?(sub)?(cat|category|categoria|family|familia|type|tipo|name)|species",
)


def label_rank(name: str) -> int | None:
    return next(
        (rank for rank, pattern in enumerate(_LABEL_NAMES) if re.fullmatch(pattern, squash(name))), None
    )


def find_label(rows: pd.DataFrame) -> str:
    """The column with the surest label name or, failing that, the only one with a few repeated values."""

    def has_classes(name: str, most: int) -> bool:
        return rows[name].nunique() <= min(most, max(len(rows) // 2, 2))

    ranks = {name: rank for name in rows if (rank := label_rank(name)) is not None}
    ranks = {name: rank for name, rank in ranks.items() if rank == 0 or has_classes(name, MOST_CLASSES)}
    best = min(ranks.values(), default=len(_LABEL_NAMES))
    options = [name for name in ranks if ranks[name] == best]
    if best >= 2:
        # "Type" or "Status" may as well be a feature, so such a name needs its place or its values to agree.
        few = [name for name in rows if has_classes(name, 20) and rows[name].nunique() > 1]
        telling = [name for name in few if _names_classes(rows[name])]
        options = telling or [name for name in options if name == rows.columns[-1]] or few
    # In a table without labels, the only column with few values may be a count.
    evident = any(
        name in ranks or rows[name].dtype.kind == "O" or rows[name].nunique() == 2 for name in options
    )
    if evident and all(_same_classes(rows[options[0]], rows[other]) for other in options[1:]):
        return options[0]
    found = (
        f"it may be {listing(options[::-1])}" if options else f"the columns are {listing(rows.columns, 40)}"
    )
    raise ValueError(f'The label column is not evident: {found}. Name it, as in label="class".')


def _names_classes(column: pd.Series) -> bool:
    names = [fold(name) for name in cell_codes(column)[1]]
    return all(any(re.fullmatch(kind, name) for name in names) for kind in (_HARMLESS, _HARMFUL))


def _same_classes(first: pd.Series, second: pd.Series) -> bool:
    """Whether one column is the other under different names."""
    one, other = pd.factorize(first)[0], pd.factorize(second)[0]
    return bool((one == other).all())


def read_labels(column: pd.Series, positive: object = None) -> tuple[np.ndarray, tuple[str, ...]]:
    """A code for each row, or NO_LABEL or ALONE, and the classes with the positive one last.

    Naming `positive` among more than two classes sets it against all the others.
    """
    codes, names = cell_codes(column)
    names = _plain_numbers(names)
    keys = list(map(fold, names))
    if set(keys) & _YES and set(keys) & _NO:
        keys = ["1" if key in _YES else "0" if key in _NO else key for key in keys]
    spelling = dict(zip(reversed(keys), reversed(names), strict=True))
    counts: Counter[str] = Counter()
    for key, count in zip(keys, np.bincount(codes + 1)[1:].tolist(), strict=True):
        counts[key] += count
    known = counts.keys() - _UNLABELLED if len(counts.keys() - _UNLABELLED) > 1 else set(counts)
    _check_classes(column, [spelling[key] for key in known], counts.total())
    # A class of one row is usually a slip or a total, and could not be in both halves of a split anyway.
    repeated = {key for key in known if counts[key] > 1}
    classes = repeated if len(repeated) > 1 else known

    ordered = sorted(classes, key=lambda key: _suspicion(key, -counts[key] if len(classes) == 2 else 0))
    if ordered in (["0", "1"], ["-1", "1"]) and _means_harmless(str(column.name)):
        ordered.reverse()
    code_of = dict.fromkeys(known, ALONE) | {key: code for code, key in enumerate(ordered)}
    result = [spelling[key] for key in ordered]
    if positive is not None:
        asked = fold(_plain_numbers([str(positive)])[0])
        wanted = "1" if asked in _YES - classes else "0" if asked in _NO - classes else asked
        if wanted not in classes:
            raise ValueError(f"Column {column.name!r} has no class {positive!r}, only {listing(result)}.")
        rest = [spelling[key] for key in ordered if key != wanted]
        code_of |= {key: int(key == wanted) for key in ordered}
        result = [rest[0] if len(rest) == 1 else f"not {spelling[wanted]}", spelling[wanted]]
    return np.array([*(code_of.get(key, NO_LABEL) for key in keys), NO_LABEL])[codes], tuple(result)


def _plain_numbers(names: list[str]) -> list[str]:
    """1.0 and 1,00 are the class 1."""
    numbers = to_numbers(pd.Series(names, dtype="str"), grouped=False)
    return [
        name if np.isnan(number) else f"{number:.15g}" for name, number in zip(names, numbers, strict=True)
    ]


def _check_classes(column: pd.Series, classes: list[str], labelled: int) -> None:
    if len(classes) < 2:
        found = f"only the class {classes[0]!r}" if classes else "no labels"
        raise ValueError(f"Column {column.name!r} holds {found}; a classifier needs two classes or more.")
    if len(classes) > min(MOST_CLASSES, max(labelled // 2, 10)):
        raise ValueError(
            f"Column {column.name!r} has {len(classes):,} different values in {labelled:,} rows, so it holds "
            'measurements or names and not classes. Name the label column, as in label="class".'
        )


def _means_harmless(name: str) -> bool:
    """In a column called `legitimate`, the class to detect is 0."""
    parts = words(name)
    return any(re.fullmatch(_HARMLESS, part) for part in parts) and not {"not", "non"} & set(parts)


def _suspicion(key: str, rarity: int) -> tuple[int, float, str]:
    """Harmless words sort first and harmful ones last. Numbers go by size, two other words by rarity."""
    if re.fullmatch(r"-?\d+(\.\d+)?", key):
        return 0, float(key), key
    parts = words(key)
    harmless = any(re.fullmatch(f"{_HARMLESS}|b|none|negative|ok", part) for part in parts)
    harmful = any(re.fullmatch(f"{_HARMFUL}|m|positive", part) for part in parts)
    if parts[:1] in (["not"], ["non"], ["no"]):
        return (1 if harmless else -1), 0, key
    return harmful - harmless, rarity, key
