"""The k highest fidelities of each call to a dictionary, without ever storing a matrix of them."""

import numpy as np

from qlab._base.compiled import compiled

WIDTH = 16  # real numbers in a state; a constant, so that the compiler unrolls the products
LANES = 64  # calls that go through the dictionary side by side, in vector registers


def highest_fidelities(states: np.ndarray, dictionary: np.ndarray, k: int, skip: np.ndarray) -> np.ndarray:
    """The k largest |⟨a|b⟩|² for each row a of `states`, falling, in single precision.

    Rows are 8 complex or up to 16 real numbers. `skip` is a dictionary row for each to leave out, or -1.
    """
    real = _packed(dictionary)
    imaginary = _packed(1j * dictionary) if np.iscomplexobj(dictionary) else np.zeros_like(real)
    found = np.empty((len(states), k))
    _search(_packed(states), skip, real, imaginary, found)
    return found


def _packed(states: np.ndarray) -> np.ndarray:
    numbers = np.ascontiguousarray(states).view(float)
    packed = np.zeros((len(states), WIDTH), dtype=np.float32)
    packed[:, : numbers.shape[1]] = numbers
    return packed


@compiled(fastmath=True)
def _search(
    states: np.ndarray, skip: np.ndarray, real: np.ndarray, imaginary: np.ndarray, found: np.ndarray
) -> None:
    k = found.shape[1]
    columns = np.zeros(WIDTH * LANES, np.float32)
    skipped = np.zeros(LANES, np.int32)
    value = np.empty(LANES, np.float32)
    highest = np.empty(k * LANES, np.float32)
    for first in range(0, len(states), LANES):
        count = min(LANES, len(states) - first)
        for lane in range(count):
            skipped[lane] = skip[first + lane]
            for i in range(WIDTH):
                columns[i * LANES + lane] = states[first + lane, i]
        highest[:] = 0
        for row in range(len(real)):
            for lane in range(LANES):
                x, y = np.float32(0), np.float32(0)
                for i in range(WIDTH):
                    x += columns[i * LANES + lane] * real[row, i]
                    y += columns[i * LANES + lane] * imaginary[row, i]
                value[lane] = (x * x + y * y) * np.float32(skipped[lane] != np.int32(row))
            # An insertion without a branch: each place keeps the larger value and passes the smaller on.
            for place in range(k):
                for lane in range(LANES):
                    slot = np.uint64(place * LANES + lane)
                    kept, offered = highest[slot], value[lane]
                    highest[slot], value[lane] = max(kept, offered), min(kept, offered)
        for lane in range(count):
            for place in range(k):
                found[first + lane, place] = min(highest[place * LANES + lane], 1.0)
