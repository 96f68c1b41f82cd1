"""One pass over each file of a batch: hash, headers, picture, histogram and entropy."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qlab.pe.entropy import histogram_and_entropies
from qlab.pe.headers import FIELDS, parse_headers
from qlab.pe.image import byte_image
from qlab.pe.inert import is_generated
from qlab.pe.skip import Skip
from qlab.pe.sources import Source

SECTION = np.dtype([("row", np.int64), ("name", "S8"), ("size", np.int64), ("entropy", np.float64)])


def record_type(image_size: int) -> np.dtype:
    return np.dtype(
        [
            ("key", "S32"),
            ("hash", "S64"),
            ("size", np.int64),
            ("entropy", np.float64),
            ("max_section_entropy", np.float64),
            ("truncated", bool),
            ("generated", bool),
            ("header", np.uint64, len(FIELDS)),
            ("histogram", np.uint32, 256),
            ("image", np.uint8, (image_size, image_size)),
        ],
        align=True,
    )


class Job(NamedTuple):
    key: bytes  # names this state of this file, in results and in the cache
    handle: Any
    size: int


@dataclass(frozen=True)
class Batch:
    records: np.ndarray  # of record_type
    sections: np.ndarray  # of SECTION, where `row` indexes `records`
    rejects: list[tuple[bytes, str, str]]  # key, reason, detail


def extract(source: Source, image_size: int, jobs: list[Job]) -> Batch:
    if source.path and not source.path.exists():
        raise FileNotFoundError(f"A worker cannot see {source.path}. Each one needs the corpus at that path.")
    records = np.zeros(len(jobs), record_type(image_size))
    sections: list[tuple[int, bytes, int, float]] = []
    rejects, row = [], 0
    for key, handle, size in jobs:
        try:
            data = source.load(handle, size)
            values, names, spans, truncated = parse_headers(data)
        except Skip as skip:
            rejects.append((key, skip.reason, skip.detail))
            continue
        histogram, entropies = histogram_and_entropies(data, [(0, len(data)), *spans])
        whole, *parts = entropies.tolist()
        records[row] = (
            key,
            hashlib.sha256(data).hexdigest(),
            len(data),
            whole,
            max(parts, default=0.0),
            truncated,
            is_generated(data),
            values,
            histogram,
            byte_image(data, image_size),
        )
        sections += [
            (row, name, end - start, entropy)
            for name, (start, end), entropy in zip(names, spans, parts, strict=True)
        ]
        row += 1
    return Batch(records[:row], np.array(sections, SECTION), rejects)
