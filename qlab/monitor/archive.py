"""The last weeks of a feed's calls, which the monitor learns from again."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from qlab._base.storage import atomic_path
from qlab.monitor.feed import DAY, Feed, to_ticks
from qlab.monitor.follow import note
from qlab.tables.repeats import among

KEPT_DAYS = 56
VERSION = 2  # of the files, which hold the columns of a `Feed`. Version 1 had no waits and no withdrawals.
WITHDRAWN = -1  # the flags of a row that cancels an equal call
FILES = "[0-9]*.parquet"


class Archive:
    """Calls with hashes for their numbers: in `folder`, as one Parquet file a day, or else in memory.

    Calls are numbered, and the monitor's state says how many it has given, so a crash cannot store one twice.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self.unsaved: list[pd.DataFrame] = []
        self.oldest = 0

    def clear(self) -> None:
        self.unsaved = []
        for path in self._files():
            path.unlink()

    def keep(self, calls: Feed, first_id: int, newest: int) -> None:
        """Add calls. `newest` is the feed's latest trusted time, from which the kept days are counted."""
        self.oldest = (newest // DAY - KEPT_DAYS) * DAY
        if len(calls):
            self.unsaved.append(pd.DataFrame(vars(calls) | {"id": first_id + np.arange(len(calls))}))

    def store(self) -> None:
        """Write the new calls to their days' files, and delete the days that are too old."""
        if not self.unsaved:
            return
        calls = pd.concat(self.unsaved)
        first_id, calls = calls["id"].min(), calls[calls["time"] >= self.oldest]
        if self.folder is None:
            self.unsaved = [calls]
            return
        for day, rows in calls.groupby(calls["time"].to_numpy() // DAY):
            path = self.folder / f"{np.datetime64(int(day), 'D')}.parquet"
            for stored in _readable([path] if path.exists() else []):
                rows = pd.concat([stored[stored["id"] < first_id], rows])
            rows.attrs = {"format_version": VERSION}
            with atomic_path(path, private=True) as scratch:
                rows.to_parquet(scratch, index=False)
        self.unsaved = []
        for path in self._files():
            if to_ticks(path.stem) < self.oldest:
                path.unlink()

    def read(self, count: int, newest: int) -> Feed:
        """Those of the first `count` calls that are kept, and are not dated after `newest`."""
        self.store()
        days = chain(_readable(self._files()), self.unsaved)
        wanted = (day[(day["id"] < count) & (day["time"] <= newest)] for day in days)
        rows = Feed.of().merged(*(Feed.of(**day.drop(columns="id")) for day in wanted))
        if not (rows.flags == WITHDRAWN).any():
            return rows
        kept, withdrawn = rows[rows.flags != WITHDRAWN], rows[rows.flags == WITHDRAWN]
        return kept[~among(kept.fingerprints(), withdrawn.fingerprints())]

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(FILES)) if self.folder else []


def _readable(paths: list[Path]) -> Iterator[pd.DataFrame]:
    """A damaged file costs only its day, which is then a gap in the next history."""
    for path in paths:
        try:
            yield pd.read_parquet(path)
        except (OSError, ValueError):
            note(f"{path} cannot be read, so its calls will not be learnt from.")
