"""Turn a table's columns into numbers, and tell features from names, row numbers and dates."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from qlab.tables.cells import as_text, cell_codes, fold, matches, sample, squash, words, written
from qlab.tables.dates import ANY_ORDER
from qlab.tables.numbers import number_share, to_numbers
from qlab.tables.times import read_stamps

FLAGGED_VALUES = 32
NUMBER_SHARE = 0.9
FEWEST_FOR_A_PATTERN = 20
_ALWAYS_A_NAME = (
    r"id|idx|index|indice|unnamed\d*|level0|row(id|no|num|number|names?)?|(file|sample|flow|record)(id|no|number)"
    r"|(file|sample)?(md5|sha1?|sha256|sha512|hash)(hash|sum)?|[ug]uid"
)
_OFTEN_A_NAME = {False: "id|serial", True: "id|serial|key|(file)?name|file|path|nombre"}  # numbers, text
_TRUTH = {"true": 1.0, "yes": 1.0, "sí": 1.0, "verdadero": 1.0, "false": 0.0, "no": 0.0, "falso": 0.0}


class Feature(NamedTuple):
    values: np.ndarray  # numbers, or for text a code of `levels` (-1 where empty)
    levels: list[str] | None = None
    unreadable: int = 0  # cells among numbers that held something else


def read_feature(column: pd.Series, decimal: str | None) -> Feature:
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    few = written(sample(column)) if column.dtype.kind == "O" else None
    if few is not None and _is_bare_hex(few):
        column = "0x" + column.astype("str").str.strip()
    elif few is not None and not _is_numeric(few):
        codes, levels = cell_codes(column)
        if levels and all(fold(level) in _TRUTH for level in levels):
            return Feature(np.array([*(_TRUTH[fold(level)] for level in levels), np.nan])[codes])
        return Feature(codes, levels)
    values = to_numbers(column, decimal)
    lost = ~np.isfinite(values)
    values[lost] = np.nan
    codes = cell_codes(column[lost])[0] if lost.any() else np.array([])
    return Feature(values, None, int((codes >= 0).sum()))


def _is_numeric(few: pd.Series) -> bool:
    """Numbers with a few stray words among them, or with one word for "none", are still numbers."""
    is_word = np.isnan(to_numbers(few, grouped=False))
    one_marker = few[is_word].nunique() == 1 and few[~is_word].nunique() > 2
    return bool(few.empty or one_marker or is_word.mean() <= 1 - NUMBER_SHARE)


def _is_bare_hex(few: pd.Series) -> bool:
    """Such as 14c beside 8664. Codes like A1 and B2 have no plain numbers among them."""
    if few.empty or not matches(as_text(few), r"(?i)^\s*[\da-f]{1,16}\s*$").all():
        return False
    return number_share(few) < 1 and bool(matches(as_text(few), r"^\s*\d+\s*$").any())


def is_date(column: pd.Series) -> bool:
    if column.dtype.kind != "O":
        return column.dtype.kind == "M"
    few = written(sample(column))
    if (
        few.empty
        or matches(as_text(few), r"\d{4}[-/.]\d|[-/. ]\d{4}|\d[-/]\w+[-/]\d\d").mean() < NUMBER_SHARE
    ):
        return False
    return bool(number_share(few) < 0.5 and np.isnat(read_stamps(few, ANY_ORDER).day).mean() < 0.5)


def why_no_feature(name: str, feature: Feature) -> str | None:
    """Tables are often sorted by class, so whatever names or numbers the rows would give the label away."""
    is_text = feature.levels is not None
    filled = feature.values[feature.values >= 0 if is_text else ~np.isnan(feature.values)]
    if not len(filled):
        return None
    whole = is_text or np.array_equal(filled, np.floor(filled))
    if whole and re.fullmatch(_ALWAYS_A_NAME, squash(name)):
        return "an identifier"
    named = re.fullmatch(_OFTEN_A_NAME[is_text], ["", *words(name)][-1])
    if whole and named and 2 * len(np.unique(filled)) > len(filled):
        return "an identifier"
    if feature.levels is None:
        return "a row number" if whole and _counts_rows(filled) else None
    if 2 * (np.bincount(filled) > 1)[filled].sum() < len(filled):
        return "an identifier or free text"
    addresses = matches(as_text(pd.Series(feature.levels[:50])), r"^\d{1,3}(\.\d{1,3}){3}$").mean() > 0.5
    return "a network address" if addresses and "version" not in squash(name) else None


def _counts_rows(values: np.ndarray) -> bool:
    """Numbers that only rise or only fall, that mostly go up by one, or that are a shuffled run."""
    if len(values) < FEWEST_FOR_A_PATTERN or 2 * len(set(values[:100].tolist())) < len(values[:100]):
        return False
    steps = np.diff(values)
    moves = steps[steps != 0]  # a row that was saved twice repeats its number
    if len(moves) < 0.8 * len(steps):
        return False
    if (moves > 0).all() or (moves < 0).all() or (moves == 1).mean() > 0.8:
        return True
    return np.ptp(values) < 1.25 * len(values) and len(np.unique(values)) > 0.95 * len(values)


def as_columns(name: str, feature: Feature) -> dict[str, np.ndarray]:
    """Numbers stay as they are. Text becomes a 0/1 flag for each common value; labels play no part."""
    if feature.levels is None:
        return {name: feature.values}
    counts = np.bincount(feature.values + 1, minlength=len(feature.levels) + 1)[1:]
    common = sorted(
        (-count, fold(level), code)
        for code, (count, level) in enumerate(zip(counts, feature.levels, strict=True))
        if count > 1
    )
    chosen = sorted(common[:FLAGGED_VALUES], key=lambda entry: entry[1])
    if len(chosen) == 2 and counts[[code for *_, code in chosen]].sum() == len(feature.values):
        chosen = chosen[1:]
    return {f"{name}={feature.levels[code]}": (feature.values == code).astype(float) for *_, code in chosen}
