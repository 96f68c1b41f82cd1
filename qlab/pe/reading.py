"""Fill one table of records from the cache and from workers, holding a few batches at a time."""

import hashlib
from functools import partial
from itertools import pairwise

import numpy as np

from qlab._base.checks import require_memory
from qlab._base.workers import run_tasks, worker_count
from qlab.pe.cache import FeatureCache
from qlab.pe.features import SECTION, Batch, Job, extract, record_type
from qlab.pe.skip import EMPTY, TOO_LARGE, Skip
from qlab.pe.sources import Entry, Source

# Work is counted in bytes, and a file costs as much again as `_FILE_COST` of them.
_FILE_COST = 2**16
_SMALLEST_BATCH, _LARGEST_BATCH = 2**21, 2**25
_MOVED_AT_ONCE = 256


class Reader:
    """Row i of `records` belongs to the i-th entry that was read; its hash is empty if it was skipped."""

    def __init__(
        self,
        source: Source,
        *,
        image_size: int,
        max_bytes: int,
        cache: bool,
        workers: int | None,
        scheduler: str | None,
    ) -> None:
        self.source, self.image_size, self.max_bytes = source, image_size, max_bytes
        self.workers, self.scheduler = workers, scheduler
        self.cache = FeatureCache(source.path, image_size) if cache and source.path else None
        self.records = np.zeros(0, record_type(image_size))
        self.sections = [np.zeros(0, SECTION)]
        self.rejects: dict[int, tuple[str, str]] = {}
        self.opened = 0

    def read(self, entries: list[Entry]) -> None:
        first = len(self.records)
        require_memory(
            len(entries) * self.records.itemsize,
            f"The features of {len(entries):,} files (a sample or a smaller image_size needs less)",
        )
        self.records.resize(first + len(entries), refcheck=False)  # in place: a copy would double the peak
        jobs, pending = [], {}
        for row, entry in enumerate(entries, first):
            try:
                jobs.append(self._job(entry))
                pending[jobs[-1].key] = row
            except Skip as skip:
                self.rejects[row] = skip.reason, skip.detail
        for batch in self.cache.batches_with(pending) if self.cache else ():
            self._place(batch, pending)

        jobs = [job for job in jobs if job.key in pending]
        self.opened += len(jobs)
        workers = self._useful_workers(jobs)
        for _, batch in run_tasks(
            partial(extract, self.source, self.image_size),
            _batches(jobs, workers),
            "Reading PE files, in batches",
            workers=workers,
            scheduler=self.scheduler,
            bytes_per_task=3 * max((job.size for job in jobs), default=0),
            prefer="threads",  # reading, hashing and counting all release the GIL
        ):
            if self.cache:
                self.cache.add(batch)
            self._place(batch, pending)

    def keep(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The records of these ascending `rows`, moved together in place, and their sections."""
        sections = np.concatenate(self.sections)
        sections = sections[np.isin(sections["row"], rows)]
        sections = sections[np.argsort(sections["row"], kind="stable")]
        sections["row"] = np.searchsorted(rows, sections["row"])
        in_place = int(np.sum(rows == np.arange(len(rows))))
        for start in range(in_place, len(rows), _MOVED_AT_ONCE):
            block = rows[start : start + _MOVED_AT_ONCE]
            self.records[start : start + len(block)] = self.records[block]
        self.records.resize(len(rows), refcheck=False)
        return self.records, sections

    def _useful_workers(self, jobs: list[Job]) -> int:
        """On small plain files, further threads only pass the GIL around and slow one another down."""
        work = sum(job.size for job in jobs) * self.source.cost
        by_size = 1 + work // (_FILE_COST * max(len(jobs), 1))
        return worker_count(self.workers, min(self.workers or by_size, work // _SMALLEST_BATCH))

    def _job(self, entry: Entry) -> Job:
        size, stamp = self.source.describe(entry.handle)
        if size == 0:
            raise Skip(EMPTY, "0 bytes")
        if size > self.max_bytes:
            raise Skip(TOO_LARGE, f"{size:,} bytes, and max_bytes is {self.max_bytes:,}")
        key = hashlib.blake2b(ascii((entry.name, stamp)).encode(), digest_size=16).hexdigest()
        return Job(key.encode(), entry.handle, size)

    def _place(self, batch: Batch, pending: dict[bytes, int]) -> None:
        """Take from `batch` what is still pending. A cached batch may hold other files too."""
        rows = np.array([pending.pop(key, -1) for key in batch.records["key"].tolist()], np.int64)
        self.records[rows[rows >= 0]] = batch.records[rows >= 0]
        sections = batch.sections.copy()
        sections["row"] = rows[sections["row"]]
        self.sections.append(sections[sections["row"] >= 0])
        for key, reason, detail in batch.rejects:
            if key in pending:
                self.rejects[pending.pop(key)] = reason, detail


def _batches(jobs: list[Job], workers: int) -> list[list[Job]]:
    """Runs of neighbouring files with about equal work, equally many for each worker."""
    if not jobs:
        return []
    costs = np.array([job.size + _FILE_COST for job in jobs])
    total = int(costs.sum())
    count = workers * -(-total // (workers * _LARGEST_BATCH))
    cuts = np.searchsorted(costs.cumsum() - costs / 2, np.linspace(0, total, count + 1))
    return [jobs[start:end] for start, end in pairwise(cuts) if start < end]
