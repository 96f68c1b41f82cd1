"""A file's byte histogram and the entropy of its parts, from one count of its bytes."""

import math

import numpy as np

from qlab._base.compiled import compiled


def histogram_and_entropies(data: bytes, spans: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
    """The 256 byte counts of `data`, and the Shannon entropy in bits a byte of each (start, end) span.

    Each byte is counted once, even if a hostile file has thousands of overlapping sections.
    """
    edges = [edge for span in spans for edge in span]
    cuts = sorted({*edges, len(data)})
    place = {cut: index for index, cut in enumerate(cuts)}
    places = np.array([place[edge] for edge in edges], np.int64)
    return _count(np.frombuffer(data, np.uint8), np.array(cuts, np.int64), places)


@compiled()
def _count(data: np.ndarray, cuts: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    before = np.empty((len(cuts), 256), np.uint32)  # the counts up to each cut
    lanes = np.zeros((8, 256), np.uint32)  # with one table, a run of equal bytes waits on one counter
    for index in range(len(cuts)):
        piece = data[cuts[index - 1] if index else 0 : cuts[index]]
        for block in range(len(piece) // 8):
            for lane in range(8):
                lanes[lane, piece[8 * block + lane]] += 1
        for position in range(len(piece) // 8 * 8, len(piece)):
            lanes[0, piece[position]] += 1
        for byte in range(256):
            total = 0
            for lane in range(8):
                total += lanes[lane, byte]
            before[index, byte] = total

    entropies = np.zeros(len(places) // 2, np.float64)
    for span in range(len(entropies)):
        start, end = places[2 * span], places[2 * span + 1]
        for byte in range(256):
            count = before[end, byte] - before[start, byte]
            if count > 0:
                share = count / (cuts[end] - cuts[start])
                entropies[span] -= share * math.log2(share)
    return before[-1], entropies
