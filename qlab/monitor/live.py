"""From the chunks of a live log to calls, by the same steps as `read_calls`.

A call's legs may be written minutes apart, and to different files. So the legs of the last hours are kept
and joined again with each batch. The monitor gets the difference: the calls that are new, and the earlier
versions of those that a further leg has changed.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qlab._base.storage import content_hash
from qlab.monitor.feed import DAY, HASHED, HOUR, hashed, to_ticks, to_times
from qlab.monitor.follow import note
from qlab.monitor.monitor import Monitor
from qlab.monitor.stream import MAX_LATENESS
from qlab.tables.call_files import Chunk, by_layout, is_plain_text, read_log_bytes, read_together, stack_files
from qlab.tables.calls import describe_calls
from qlab.tables.delimited import SKIPPED, TOO_LONG
from qlab.tables.files import about_file, drop_skipped
from qlab.tables.legs import NO_TIME, Reading, parse_legs
from qlab.tables.repeats import DUPLICATE, LONGEST_PAUSE, among, drop_rows, join_legs, overlap, real_ids

FEW_ROWS, MANY_ROWS = 3, 100
KEPT_TIME = LONGEST_PAUSE // pd.Timedelta(microseconds=1)
LONGEST_LAG = 30 * HOUR  # between two exports
# The stored legs. Ids, numbers, prefixes and rows are hashes, and `file` is 0 for all but the newest file.
_TYPES = {
    "time": "datetime64[us]",
    **dict.fromkeys(["lon", "lat", "duration", "wait"], "float64"),
    **dict.fromkeys(["id", "number", "prefix", "trunk"], "str"),
    "abandoned": "bool",
    "file": "int64",
    "row": "uint64",
}


class Batch(NamedTuple):
    added: pd.DataFrame
    withdrawn: pd.DataFrame
    readable: int  # rows
    unreadable: int
    lag: int  # microseconds until the next export is due, if the log comes as one file after another


class LiveLog:
    """Reads chunks for `monitor`, and keeps in `memory` what later chunks need.

    With `skips_files`, one that cannot be read is left out and named in `failure`. Otherwise it is an error.
    """

    def __init__(self, monitor: Monitor, reading: Reading, memory: dict[str, Any], skips_files: bool) -> None:
        self.monitor, self.reading, self.memory, self.skips_files = monitor, reading, memory, skips_files
        options = content_hash(asdict(reading))
        if memory.setdefault("options", options) != options:  # so the log must pass its checks anew
            kept = {role: name for role, name in memory["settled"].items() if role in ("clock", "date_order")}
            memory.update(options=options, settled=kept, accepted=False)
        stored = json.loads(memory["legs"])
        self.legs = pd.DataFrame(
            {name: pd.Series(cells, dtype=_TYPES[name]) for name, cells in stored.items()}
        )
        self.numbers: dict[str, str] = {}  # of the batch at hand, by their hashes
        self.failure = ""
        self.has_asked = False

    @staticmethod
    def first_memory(monitor: Monitor) -> dict[str, Any]:
        return {
            "accepted": False,  # whether rows of this log have been read with these options
            "settled": {},  # the roles that many rows showed, and a few cannot
            "layout": None,  # the latest header, which a writer may not repeat in its next file
            "zone": None,
            "id kind": "id",
            "legs": json.dumps({name: [] for name in ("time", "lon", "lat", "file", "row")}),
            "known": monitor.recent_times().tolist(),  # calls that the log may repeat from the history
            "file": 0,  # the newest that has had a call
            "repeating": False,  # whether the last batch ended among old calls that a file repeats
        }

    def settle(self, calls: pd.DataFrame) -> None:
        """Remember the order of the dates and, from many calls, the roles that a few could mistake."""
        roles = calls.attrs.get("columns", {}) if len(calls) >= MANY_ROWS else {}
        if roles:
            self.memory["settled"].pop("date", None)
        found = {role: roles.get(role) for role in ("time", "date", "id", "number")}
        found["date_order"] = calls.attrs.get("date_order")
        self.memory["settled"] |= {role: name for role, name in found.items() if name}

    def store(self) -> None:
        self.memory["legs"] = json.dumps(self.legs.assign(time=to_ticks(self.legs["time"])).to_dict("list"))

    def read(self, chunks: list[Chunk], behind: bool = False) -> Batch:
        """How the chunks change the log's calls. `behind` says that more of them are waiting."""
        self.numbers, self.failure = {}, ""
        parts, readable, unreadable = self._parse(chunks)
        if unreadable:
            note(f"Rows left out, since they cannot be read: {unreadable:,}.")
        if not parts:
            return Batch(pd.DataFrame(), pd.DataFrame(), readable, unreadable, 0)
        before = self._calls()
        self.legs = pd.concat([self.legs, *parts], ignore_index=True)
        if "abandoned" in self.legs:  # which some files may lack
            self.legs["abandoned"] = self.legs["abandoned"].eq(True)
        after = self._calls()
        old_keys, new_keys = _keys(before.reindex(columns=after.columns)), _keys(after)
        added, withdrawn = after[~among(new_keys, old_keys)], before[~among(old_keys, new_keys)]

        newest = max(part["file"].max() for part in parts)
        is_new_file = newest > self.memory["file"]
        if is_new_file or self.memory["repeating"]:
            repeats = after.attrs["repeats"] > before.attrs["repeats"]
            added = self._without_old(added, behind or repeats or not (is_new_file and self.memory["file"]))
        exported = added["time"][added["file"] == newest]
        is_export = is_new_file and len(exported) and (self.skips_files or self.memory["file"])
        lag = _lag(exported) if is_export else 0
        self.memory["file"] = max(self.memory["file"], int(newest))
        return Batch(self._for_monitor(added), self._for_monitor(withdrawn), readable, unreadable, lag)

    def forget(self) -> None:
        """Drop the legs that no later row can belong to. Call it once the monitor has taken the batch."""
        start, legs = self.monitor.recent_times()[-1] - KEPT_TIME, self.legs
        if self.memory["known"] and self.memory["known"][-1] < start:
            self.memory["known"] = []
        legs = legs[(to_ticks(legs["time"]) >= start) | (np.arange(len(legs)) >= len(legs) - MANY_ROWS)]
        finished = (legs["file"] < self.memory["file"]).to_numpy()
        repeated = overlap(legs, legs["file"].to_numpy(), legs=True)
        self.legs = legs.assign(file=legs["file"].mask(finished, 0))[~(finished & repeated)]

    def _parse(self, chunks: list[Chunk]) -> tuple[list[pd.DataFrame], int, int]:
        """The new legs of each layout, and the numbers of new rows that can and cannot be read."""
        tables = [self._after_head(chunk) for chunk in chunks if chunk.head]
        tables += read_together([chunk for chunk in chunks if not chunk.head], self._records)
        rows = sum(
            np.count_nonzero(each.index) + each.attrs.get("dropped", {}).get(TOO_LONG, 0) for each in tables
        )
        parts, readable = [], 0
        for files in by_layout(tables):
            with self._guarded(sum(map(len, files)) > FEW_ROWS), about_file(files[0].attrs["name"]):
                legs, timed = self._legs(*stack_files(files))
                parts.append(legs)
                readable += timed
        return list(filter(len, parts)), readable, int(rows) - readable

    @contextmanager
    def _guarded(self, many_rows: bool) -> Iterator[None]:
        """Once a log is accepted, an error in a few rows costs those, and one in a folder its file."""
        try:
            yield
        except ValueError as error:
            if not self.memory["accepted"] or (many_rows and not self.skips_files):
                raise
            if many_rows:
                self.failure = str(error)
            note(str(error))

    def _after_head(self, chunk: Chunk) -> pd.DataFrame:
        """The chunk's rows, below its file's first ones, since one row cannot show what its columns are.

        The index is the file's number for the new rows, and 0 for the first ones.
        """
        earlier = len(self._rows(chunk.path, chunk.head))
        rows = self._rows(chunk.path, chunk.head + chunk.data)
        if not len(rows):
            return rows
        rows.index = np.where(np.arange(len(rows)) < earlier, 0, chunk.file)
        reasons = rows.pop(SKIPPED) if SKIPPED in rows else pd.Series(None, rows.index, "str")
        rows.attrs["dropped"] = {TOO_LONG: int((reasons[earlier:] == TOO_LONG).sum())}
        return rows[reasons.isna().to_numpy()]

    def _records(self, path: Path, content: bytes) -> pd.DataFrame:
        return drop_skipped(self._rows(path, content))

    def _rows(self, path: Path, content: bytes) -> pd.DataFrame:
        """As text, so that every chunk's columns have the same types, and with the rows that are skipped."""
        read = partial(
            read_log_bytes, path, content, text=True, encoding=self.reading.encoding, skipped="keep"
        )
        with self._guarded(content.count(b"\n") > FEW_ROWS or not is_plain_text(path, content)):
            try:
                rows = read()
            except ValueError:  # a rotation may have cut its first row, which then passes for a header
                return read(layout=self.memory["layout"])
            layout = rows.attrs.get("layout")
            if layout and not layout["header"]:
                return read(layout=self.memory["layout"]) if self.memory["layout"] else rows
            if layout and (len(rows) > FEW_ROWS or not self.memory["accepted"]):
                self.memory["layout"] = layout
            return rows
        return pd.DataFrame()

    def _legs(self, rows: pd.DataFrame, file: np.ndarray) -> tuple[pd.DataFrame, int]:
        """The new legs as they are stored, and how many new rows had a time."""
        memory = self.memory
        ask = not memory["accepted"] and len(rows) > FEW_ROWS
        table, unused, id_kind, question = parse_legs(rows, self.reading, memory["settled"], ask)
        if question and not self.has_asked:  # to stop for the answer would blind the watch
            note(f"{question} Until then, all of them count.")
            self.has_asked = True
        legs = drop_rows(table, unused)
        legs = legs[file[legs.index] > 0]
        timed = int(np.count_nonzero(file[~unused[NO_TIME]]))
        if legs.empty:
            return legs, timed
        if not memory["accepted"]:
            note(describe_calls(legs, rows.attrs["name"], "usable rows"))
        self.settle(table)
        # London's clock is UTC in winter, and its rows stop saying so in summer.
        legs.attrs["timezone"] = zone = legs.attrs["timezone"] or memory["zone"]
        legs = self.monitor._checked(legs)
        memory |= {"accepted": True, "zone": zone, "id kind": id_kind}
        return self._as_stored(legs, rows.loc[legs.index]).assign(file=file[legs.index]), timed

    def _as_stored(self, legs: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
        key = self.monitor._key
        hashes: dict[str, Any] = {"row": np.zeros(len(legs), np.uint64)}
        if "id" in legs:
            hashes["row"] = pd.util.hash_pandas_object(rows, index=False, hash_key=key)
            ids = real_ids(legs["id"], self.memory["id kind"]).to_frame()
            hashes["id"] = _as_text(hashed(ids, "id", key), legs.index)
        if "number" in legs:
            hashes |= {kind: _as_text(hashed(legs, kind, key), legs.index) for kind in HASHED}
            self.numbers |= dict(zip(hashes["number"].tolist(), legs["number"].tolist(), strict=True))
        stored = legs.assign(**hashes).filter(_TYPES)
        stored.attrs = {}
        return stored

    def _calls(self) -> pd.DataFrame:
        """The calls that the kept legs make, without those that the monitor knew before it had this log."""
        legs = self.legs
        calls = join_legs(legs, legs[["row"]], legs["file"].to_numpy(), self.memory["id kind"])
        known = to_times(self.memory["known"])
        times = pd.DataFrame({"time": np.r_[known, calls["time"].to_numpy()]})
        seen = overlap(times, np.repeat([0, 1], [len(known), len(calls)]))[len(known) :]
        calls = drop_rows(calls, {DUPLICATE: seen})
        calls.attrs["repeats"] = calls.attrs["dropped"].get(DUPLICATE, 0)
        return calls

    def _without_old(self, calls: pd.DataFrame, repeating: bool) -> pd.DataFrame:
        """Pass over what a new file repeats from before the kept legs.

        Unless the file is known to be `repeating`, calls that are only hours old may show a clock that has
        been put right, so they go to the monitor.
        """
        lengths = np.nan_to_num(calls.get("duration", 0) * 1e6).astype(np.int64)
        horizon = self.monitor.recent_times()[-1] - (MAX_LATENESS if repeating else DAY)
        old = to_ticks(calls["time"]) + np.minimum(lengths, KEPT_TIME - MAX_LATENESS) <= horizon
        self.memory["repeating"] = bool(self.legs["time"].iloc[-1] <= to_times([horizon])[0] and old.any())
        if old.any():
            note(f"Calls passed over, since the monitor has seen their time: {old.sum():,}.")
        return calls[~old]

    def _for_monitor(self, calls: pd.DataFrame) -> pd.DataFrame:
        """With the hashes as the monitor takes them, and with the batch's numbers, for naming an alert's."""
        result = calls.drop(columns=["id", "prefix", "file", "row"], errors="ignore")
        if "number" in calls:
            result["number"] = calls["number"].map(self.numbers).astype("str")
            for kind in HASHED:
                result[f"{kind} hash"] = calls[kind].fillna("0").astype(np.int64)
        result.attrs = {"timezone": self.monitor.model_.rhythm.timezone}
        return result.sort_values("time", kind="stable")


def _as_text(hashes: np.ndarray, index: pd.Index) -> pd.Series:
    return pd.Series(hashes, index).astype("str").where(hashes != 0)


def _keys(calls: pd.DataFrame) -> np.ndarray:
    """A hash of all that the monitor sees of each call."""
    seen = calls.drop(columns=["id", "file", "row"], errors="ignore")
    return pd.util.hash_pandas_object(seen, index=False).to_numpy()


def _lag(times: pd.Series) -> int:
    """A little more than the time that an export covers. A few long calls do not stretch that."""
    ticks = to_ticks(times)
    return int(min(1.25 * (ticks.max() - np.quantile(ticks, 0.05)), LONGEST_LAG))
