"""Rows of a call log that repeat another: copies, overlaps between files, and further rows of one call."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qlab.tables.cells import NO_VALUE, as_text, matches

MOST_TIMES_OF_A_CALL = 15
# Placeholders, what Excel leaves of a long number, and telephone numbers.
_NO_ID = r"(?i)^(0|-1|none|unknown|[\d.,]+e\+\d+|\+\d[-\d ()]+|\(?\d{3}\)?[- ]\d{3}-\d{4})$"


def _repeated(keys: np.ndarray) -> np.ndarray:
    """The rows whose key is on another row too. Most logs have few, so only these are looked at closely."""
    ordered = np.sort(keys)
    shared = ordered[1:][ordered[1:] == ordered[:-1]]
    return np.flatnonzero(pd.Series(keys, copy=False).isin(shared)) if len(shared) else np.array([], int)


def duplicates(rows: pd.DataFrame, time: np.ndarray, lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Flags for rows that repeat an earlier one in every column."""
    keys = time.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys += lon.view(np.uint64)
    keys ^= lat.view(np.uint64)
    flags = np.zeros(len(rows), bool)
    if len(suspects := _repeated(keys)):
        cells = rows.iloc[suspects]
        flags[suspects] = cells.astype(
            {name: "str" for name in cells if cells[name].dtype == object}
        ).duplicated()
    return flags


def already_in(calls: pd.DataFrame, part: pd.DataFrame) -> np.ndarray:
    """Files of different layouts may overlap too. All they have in common is the time and the position."""
    overlap = calls[calls["time"].between(part["time"].min(), part["time"].max())]
    if overlap.empty:
        return np.zeros(len(part), bool)
    known, new = (
        pd.MultiIndex.from_arrays([each["time"], each["lon"].round(6), each["lat"].round(6)])
        for each in (overlap, part)
    )
    return new.isin(known)


def later_rows(ids: pd.Series, time: np.ndarray, gap: np.timedelta64) -> np.ndarray:
    """Flags for the rows that follow another of the same id within `gap`."""
    if ids.dtype.kind in "iuf":
        keys = ids.to_numpy(np.int64 if ids.dtype.kind != "f" else float, na_value=0)
        rows = _repeated(keys)
        rows = rows[(keys[rows] != 0) & (keys[rows] != -1)]
        codes = keys[rows]
    else:
        text = pc.ascii_trim_whitespace(as_text(ids)).fill_null("").combine_chunks()
        rows = _repeated(_last_bytes(text))
        encoded = text.take(rows).dictionary_encode()
        names, codes = encoded.dictionary, np.asarray(encoded.indices)
        blank = matches(names, _NO_ID) | np.asarray(
            pc.is_in(pc.ascii_lower(names), pa.array(NO_VALUE, names.type))
        )
        rows, codes = rows[~blank[codes]], codes[~blank[codes]]
    order = np.lexsort([time[rows], codes])
    rows, codes = rows[order], codes[order]
    flags = np.zeros(len(ids), bool)
    pause = np.diff(time[rows])
    follows, moves = (np.diff(codes) == 0) & (pause <= gap), pause > np.timedelta64(0, "s")
    # An "id" with so many different times is a telephone number, and folding it would hide a flood.
    call = np.cumsum(~follows)
    too_many = np.bincount(call, follows & moves)[call] >= MOST_TIMES_OF_A_CALL
    flags[rows[1:]] = follows & ~(too_many & moves)
    return flags


def _last_bytes(text: pa.Array) -> np.ndarray:
    """The last eight bytes of each id as one number, since sorting numbers is quicker than hashing text."""
    ends = pc.binary_slice(text.view(pa.large_binary()), -8, 2**30).view(pa.large_string())
    return np.frombuffer(pc.ascii_lpad(ends, 8).buffers()[2], np.uint64, len(text))
