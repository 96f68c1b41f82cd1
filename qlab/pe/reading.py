"""Fill one table of records from the cache and from workers, and choose the files that make up a corpus."""

import hashlib
import uuid
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from qlab._base.checks import require_memory
from qlab._base.storage import atomic_path, cache_folder, content_hash
from qlab._base.workers import run_tasks, worker_count
from qlab.pe.features import SECTION_RECORD, Batch, PendingFile, extract, record_type
from qlab.pe.listing import CLASSES, CONFLICT, DUPLICATE, SAME_BYTES, Listing
from qlab.pe.sources import Entry, Skip, Source

MAX_BYTES = 2**28
CACHE_VERSION = 1  # part of the folder's name: raise it when a stored feature changes its meaning
# Work is counted in bytes, and a file costs as much again as `_FILE_COST` of them.
_FILE_COST = 2**16
_SMALLEST_BATCH, _LARGEST_BATCH = 2**21, 2**25
_PICTURE_COST = 3  # to decode a byte of PNG
_MOVED_AT_ONCE = 256


@dataclass
class Reader:
    """Row i of `records` belongs to the i-th entry that was read; its hash is empty if it was skipped.

    Finished batches are cached, one NPZ file each, so that a run resumes and a second one opens no sample.
    """

    source: Source
    pictures: bool
    image_size: int
    max_bytes: int = MAX_BYTES
    cache: bool = False
    workers: int | None = None
    scheduler: str | None = None
    opened: int = 0

    def __post_init__(self) -> None:
        self.records, self.sections = np.zeros(0, record_type(self.image_size)), [np.zeros(0, SECTION_RECORD)]
        self.rejects: dict[int, tuple[str, ...]] = {}
        self.cache = self.cache and self.source.path is not None
        if self.cache:
            name = f"v{CACHE_VERSION}-{content_hash(str(self.source.path), self.image_size)[:32]}"
            self.folder = cache_folder("pictures" if self.pictures else "pe") / name

    def read(self, entries: list[Entry]) -> None:
        first = len(self.records)
        needed, remedy = len(entries) * self.records.itemsize, "A sample or a smaller image_size needs less."
        require_memory(needed, f"The features of {len(entries):,} files", remedy)
        self.records.resize(first + len(entries), refcheck=False)  # in place: a copy would double the peak
        files, pending = [], {}
        for row, entry in enumerate(entries, first):
            try:
                files.append(self._pending_file(entry))
                pending[files[-1].key] = row
            except Skip as skip:
                self.rejects[row] = skip.args
        for batch in self._cached(pending) if self.cache else ():
            self._place(batch, pending)

        files = [file for file in files if file.key in pending]
        self.opened += len(files)
        workers = self._useful_workers(files)
        for _, batch in run_tasks(
            partial(extract, self.source, self.image_size, self.pictures, self.max_bytes),
            _batches(files, workers),
            "Reading files, in batches",
            workers=workers,
            scheduler=self.scheduler,
            bytes_per_task=3 * max((file.size for file in files), default=0),
            prefer="threads",  # reading, hashing and counting all release the GIL
        ):
            if self.cache:
                self._store(batch)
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

    def _useful_workers(self, files: list[PendingFile]) -> int:
        """On small plain files, further threads only pass the GIL around and slow one another down."""
        work = sum(file.size for file in files) * (self.source.cost + _PICTURE_COST * self.pictures)
        by_size = 1 + work // (_FILE_COST * max(len(files), 1))
        return worker_count(self.workers, min(self.workers or by_size, work // _SMALLEST_BATCH))

    def _pending_file(self, entry: Entry) -> PendingFile:
        size, stamp = self.source.describe(entry.handle)
        if size == 0:
            raise Skip("empty", "0 bytes")
        if size > self.max_bytes:
            raise Skip("too large", f"{size:,} bytes, and max_bytes is {self.max_bytes:,}")
        key = hashlib.blake2b(ascii((entry.name, stamp)).encode(), digest_size=16).hexdigest()
        return PendingFile(key, entry.handle, size)

    def _place(self, batch: Batch, pending: dict[str, int]) -> None:
        """Take from `batch` what is still pending. A cached batch may hold other files too."""
        rows = np.array([pending.pop(key, -1) for key in batch.records["key"].astype(str).tolist()], np.int64)
        self.records[rows[rows >= 0]] = batch.records[rows >= 0]
        sections = batch.sections.copy()
        sections["row"] = rows[sections["row"]]
        self.sections.append(sections[sections["row"] >= 0])
        for key, reason, detail in batch.rejects:
            if key in pending:
                self.rejects[pending.pop(key)] = reason, detail

    def _cached(self, pending: dict[str, int]) -> Iterator[Batch]:
        # A cache may be closed to us, and a damaged batch can raise anything. Its files are read again.
        with suppress(OSError):
            for path in self.folder.glob("batch-*.npz"):
                with suppress(Exception), path.open("rb") as file, np.load(file) as stored:
                    if not pending.keys().isdisjoint(stored["keys"].astype(str).tolist()):
                        yield Batch(stored["records"], stored["sections"], stored["rejects"].tolist())

    def _store(self, batch: Batch) -> None:
        # Such a file may be readable next time, or under another max_bytes.
        rejects = [reject for reject in batch.rejects if reject[1] not in ("unreadable", "too large")]
        keys = np.array(batch.records["key"].tolist() + [reject[0] for reject in rejects], "S32")
        arrays = batch._asdict() | {"keys": keys, "rejects": np.array(rejects, str)}
        try:
            if len(keys):
                with atomic_path(self.folder / f"batch-{uuid.uuid4().hex}.npz") as scratch:
                    np.savez(scratch, allow_pickle=False, format_version=CACHE_VERSION, **arrays)
        except OSError as error:
            self.cache = False
            warnings.warn(
                f"Features are not being cached ({error}). Set QLAB_CACHE to another folder.", stacklevel=2
            )


def _batches(files: list[PendingFile], workers: int) -> list[list[PendingFile]]:
    """Runs of neighbouring files with about equal work, equally many for each worker."""
    if not files:
        return []
    costs = np.array([file.size + _FILE_COST for file in files])
    total = int(costs.sum())
    count = workers * -(-total // (workers * _LARGEST_BATCH))
    cuts = np.searchsorted(costs.cumsum() - costs / 2, np.linspace(0, total, count + 1))
    return [files[start:end] for start, end in pairwise(cuts) if start < end]


def select(reader: Reader, listing: Listing, sample: int | None, seed: int) -> tuple[np.ndarray, Listing]:
    """Read everything, or read on until each class has its share of `sample` usable files.

    Gives the reader's rows to keep, in order, and their listing. Without both classes, any file may be drawn.
    """
    listed_labels = np.array(listing.labels, object)
    if sample is None:
        queues, share = [np.arange(len(listing.entries))], len(listing.entries)
    else:
        rng = np.random.default_rng(seed)
        classes = [np.flatnonzero(listed_labels == label) for label in CLASSES]
        pools = classes if all(map(len, classes)) else [np.arange(len(listing.entries))]
        queues = [rng.permutation(pool) for pool in pools]
        share = min(sample // len(queues), *map(len, queues))

    taken = np.zeros(0, np.int64)  # the entry behind each of the reader's rows
    group = np.full(len(listing.entries), -1)
    for number, queue in enumerate(queues):
        group[queue] = number
    have = np.zeros(len(queues), np.int64)
    while True:
        # Ask at the rate of usable files so far, or a folder of mostly other files takes endless rounds.
        tried = np.bincount(group[taken], minlength=len(queues))
        wanted = np.maximum(share - have, 0) * (tried + 1) // (have + 1)
        more = np.sort(np.concatenate([queue[:count] for queue, count in zip(queues, wanted, strict=True)]))
        queues = [queue[count:] for queue, count in zip(queues, wanted, strict=True)]
        reader.read([listing.entries[index] for index in more])
        taken = np.concatenate([taken, more])
        names, labels = [listing.entries[index].name for index in taken], listed_labels[taken]
        rows, repeats = _distinct(reader.records["hash"].tolist(), names, labels.tolist())
        have = np.bincount(group[taken[rows]], minlength=len(queues))
        share = min(share, int((have + [len(queue) for queue in queues]).min()))
        if have.min() >= share:
            break

    if have.max() > share:  # one class ran out, or the last round found more than it needed
        rng = np.random.default_rng(seed)
        shares = [
            rng.permutation(rows[group[taken[rows]] == number])[:share] for number in range(len(queues))
        ]
        rows = np.sort(np.concatenate(shares))
    skipped = listing.skipped + [
        (names[row], why[0], why[1]) for row, why in (reader.rejects | repeats).items()
    ]
    return rows, Listing(
        [listing.entries[index] for index in taken[rows]], labels[rows].tolist(), sorted(skipped)
    )


def _distinct(
    hashes: list[bytes], names: list[str], labels: list[str]
) -> tuple[np.ndarray, dict[int, tuple[str, ...]]]:
    """The rows to keep, and why each other copy goes. A labelled copy is kept before an unlabelled one."""
    first: dict[bytes, int] = {}
    copies = defaultdict(list)
    for row, digest in enumerate(hashes):
        if digest and first.setdefault(digest, row) != row:
            copies[digest].append(row)
    dropped: dict[int, tuple[str, ...]] = {}
    for digest, later in copies.items():
        rows = [first.pop(digest), *later]
        example = {labels[row]: row for row in reversed(rows) if labels[row]}
        if len(example) > 1:
            for row in rows:
                other = next(label for label in example if label != labels[row])
                dropped[row] = CONFLICT, f"{SAME_BYTES}{names[example[other]]}, labelled {other}"
        else:
            first[digest] = kept = next(iter(example.values()), rows[0])
            dropped |= {row: (DUPLICATE, SAME_BYTES + names[kept]) for row in rows if row != kept}
    return np.array(sorted(first.values()), np.int64), dropped
