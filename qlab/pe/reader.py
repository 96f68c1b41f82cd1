"""Read the features of many files: from the cache where it has them, and otherwise by workers."""

import math
import shutil
import uuid
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from qlab._base.checks import require_memory
from qlab._base.storage import atomic_path, cache_folder, content_hash
from qlab._base.workers import blocks, run_tasks, worker_count
from qlab.pe.features import SECTION_RECORD, Batch, extract, record_type
from qlab.pe.labels import CLASSES, skip_copies
from qlab.pe.sources import MAX_BYTES, File, Source

CACHE_VERSION = 3  # part of the folder's name: raise it when what is stored changes
_FILE_COST = 2**16  # opening and parsing a file takes as long as reading this many bytes
_BATCH_BYTES = 2**25


@dataclass
class Reader:
    """Row i of `records` belongs to `files[i]`. Its hash is empty if that file could not be used.

    Finished batches are cached, one NPZ file each, so that a run resumes and a second one opens no sample.
    A small file's picture is its bytes, so nothing is cached from an encrypted source.
    """

    source: Source
    pictures: bool
    image_size: int
    max_bytes: int = MAX_BYTES
    cache: bool = False
    workers: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        self.files: list[File] = []
        self.records = np.zeros(0, record_type(self.image_size))
        self.sections = [np.zeros(0, SECTION_RECORD)]
        if not self.cache or self.source.path is None:
            self.cache = False
            return
        cache = cache_folder("pictures" if self.pictures else "pe")
        for outdated in cache.glob("v[12]-*"):  # these may hold bytes from an encrypted zip
            shutil.rmtree(outdated, ignore_errors=True)
        self.folder = cache / f"v{CACHE_VERSION}-{content_hash(str(self.source.path), self.image_size)[:32]}"
        self.cache = not self.source.encrypted

    def read(self, files: list[File]) -> None:
        """Add a row for each file, and mark those that have to be skipped."""
        needed, remedy = len(files) * self.records.itemsize, "A sample or a smaller image_size needs less."
        require_memory(needed, f"The features of {len(files):,} files", remedy)
        for file in files:
            if file.size > self.max_bytes:
                file.skipped = "too large", f"{file.size:,} bytes, and max_bytes is {self.max_bytes:,}"
        pending = {file.stamp: row for row, file in enumerate(files, len(self.files)) if not file.skipped}
        self.files += files
        self.records.resize(len(self.files), refcheck=False)  # in place: a copy would double the peak
        if self.cache:
            self._load_cached(pending)
        if pending:
            self._extract(pending)

    def read_sample(self, files: list[File], sample: int, seed: int) -> np.ndarray:
        """Read on until each class has its half of `sample` distinct usable files, and give their rows.

        If one class runs out, the other is cut to match. Without both classes, any file may be drawn.
        """
        queues = _queues_by_class(files, seed)
        share = min(sample // len(queues), *map(len, queues))
        tried = found = 0  # files tried in each class, and the fewest usable ones in any class
        while found < share:
            # Scale by the share of usable files so far, or a folder with few of them takes many rounds.
            more = slice(tried, tried + (share - found) * (tried + 1) // (found + 1))
            self.read(sorted((file for queue in queues for file in queue[more]), key=lambda file: file.name))
            skip_copies(self.files, self.records["hash"].tolist())
            tried = more.stop
            found = min(len(_usable(queue[:tried])) for queue in queues)
            share = min(share, *(len(_usable(queue)) for queue in queues))
        chosen = {file.stamp for queue in queues for file in _usable(queue)[:share]}
        return np.flatnonzero([file.stamp in chosen for file in self.files])

    def usable_rows(self) -> np.ndarray:
        return np.flatnonzero([not file.skipped for file in self.files])

    def keep(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The records of these ascending `rows`, moved together in place, and their sections."""
        sections = np.concatenate(self.sections)
        sections = sections[np.isin(sections["file"], rows)]
        sections["file"] = np.searchsorted(rows, sections["file"])
        for row in np.flatnonzero(rows != np.arange(len(rows))):
            self.records[row] = self.records[rows[row]]
        self.records.resize(len(rows), refcheck=False)
        return self.records, sections[np.argsort(sections["file"], kind="stable")]

    def _extract(self, pending: dict[str, int]) -> None:
        files = [self.files[row] for row in pending.values()]
        sizes, path = [file.size for file in files], self.source.path
        # Hashing, counting and expanding release the GIL. Small files gain nothing from threads.
        is_packed = self.pictures or (path is not None and path.is_file())
        workers = worker_count(self.workers, len(files))
        if not (self.workers or is_packed or np.mean(sizes) > _FILE_COST):
            workers = 1
        batches = workers * math.ceil((sum(sizes) + _FILE_COST * len(files)) / (workers * _BATCH_BYTES))
        for _, batch in run_tasks(
            partial(extract, path, self.image_size, self.pictures, self.max_bytes),
            [files[block] for block in blocks(len(files), math.ceil(len(files) / batches))],
            "Reading files, in batches",
            workers=workers,
            scheduler=self.scheduler,
            bytes_per_task=3 * max(sizes),
        ):
            self._place(batch, pending)
            if self.cache:
                self._store(batch)

    def _place(self, batch: Batch, pending: dict[str, int]) -> None:
        """Take from `batch` what is still pending. A cached batch may hold other files too."""
        rows = np.array([pending.pop(stamp, -1) for stamp in batch.stamps.tolist()])
        usable = rows[batch.skipped[:, 0] == ""]
        self.records[usable[usable >= 0]] = batch.records[usable >= 0]
        self.sections.append(batch.sections.copy())
        self.sections[-1]["file"] = rows[batch.sections["file"]]
        for row, (reason, detail) in zip(rows, batch.skipped.tolist(), strict=True):
            if reason and row >= 0:
                self.files[row].skipped = reason, detail

    def _load_cached(self, pending: dict[str, int]) -> None:
        # The cache may be unreadable, and a damaged batch can raise anything. Its files are read again.
        with suppress(OSError):
            for path in self.folder.glob("batch-*.npz"):
                with suppress(Exception), path.open("rb") as file, np.load(file) as stored:
                    if not pending.keys().isdisjoint(stored["stamps"].tolist()):
                        self._place(Batch(*(stored[name] for name in Batch._fields)), pending)

    def _store(self, batch: Batch) -> None:
        # Such a file may be readable next time, or under another max_bytes.
        batch.stamps[np.isin(batch.skipped[:, 0], ["unreadable", "too large"])] = ""
        try:
            if any(batch.stamps):
                with atomic_path(self.folder / f"batch-{uuid.uuid4().hex}.npz", private=True) as scratch:
                    np.savez(scratch, allow_pickle=False, format_version=CACHE_VERSION, **batch._asdict())
        except OSError as error:
            self.cache = False
            message = f"Features are not being cached ({error}). Set QLAB_CACHE to another folder."
            warnings.warn(message, stacklevel=2)


def _queues_by_class(files: list[File], seed: int) -> list[list[File]]:
    """The files of each class in random order, or all of them in one queue unless both classes occur."""
    shuffled = [files[index] for index in np.random.default_rng(seed).permutation(len(files))]
    queues = [[file for file in shuffled if file.label == label] for label in CLASSES]
    return queues if all(queues) else [shuffled]


def _usable(files: list[File]) -> list[File]:
    return [file for file in files if not file.skipped]
