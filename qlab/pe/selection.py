"""Which files make up the corpus: one of each hash, none with two labels, and a balanced sample."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from qlab.pe.labels import CLASSES, Listing
from qlab.pe.reading import Reader
from qlab.pe.skip import CONFLICT, DUPLICATE
from qlab.pe.sources import Entry


class Selection(NamedTuple):
    rows: np.ndarray  # of the reader's records, ascending
    entries: list[Entry]
    labels: np.ndarray
    skipped: list[tuple[str, str, str]]


def select(reader: Reader, listing: Listing, sample: int | None, seed: int) -> Selection:
    """Read everything, or read on until each class has its share of `sample` usable files."""
    if sample is None:
        queues, share = [np.arange(len(listing.entries))], len(listing.entries)
    else:
        rng = np.random.default_rng(seed)
        classes = [np.flatnonzero(listing.labels == label) for label in range(len(CLASSES))]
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
        names, labels = [listing.entries[index].name for index in taken], listing.labels[taken]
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
    skipped = [(names[row], *why) for row, why in (reader.rejects | repeats).items()]
    return Selection(
        rows,
        [listing.entries[index] for index in taken[rows]],
        labels[rows],
        sorted(listing.skipped + skipped),
    )


def _distinct(
    hashes: list[bytes], names: list[str], labels: list[int]
) -> tuple[np.ndarray, dict[int, tuple[str, str]]]:
    """The rows to keep, and why each other copy goes. A labelled copy is kept before an unlabelled one."""
    first: dict[bytes, int] = {}
    copies = defaultdict(list)
    for row, digest in enumerate(hashes):
        if digest and first.setdefault(digest, row) != row:
            copies[digest].append(row)
    dropped = {}
    for digest, later in copies.items():
        rows = [first.pop(digest), *later]
        example = {labels[row]: row for row in reversed(rows)}
        if 0 in example and 1 in example:
            for row in rows:
                other = int(labels[row] != 1)
                dropped[row] = CONFLICT, f"same bytes as {names[example[other]]}, labelled {CLASSES[other]}"
        else:
            first[digest] = kept = example[max(example)]
            dropped |= {row: (DUPLICATE, f"same bytes as {names[kept]}") for row in rows if row != kept}
    return np.array(sorted(first.values()), np.int64), dropped
