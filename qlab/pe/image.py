"""A file as a grayscale picture, one byte a pixel (Nataraj et al., 2011)."""

from bisect import bisect_right

import numpy as np

from qlab._base.compiled import compiled

_KILOBYTES = (10, 30, 60, 100, 200, 500, 1000)
_WIDTHS = (32, 64, 128, 256, 384, 512, 768, 1024)


def nataraj_width(size: int) -> int:
    """The picture's width for a file of `size` bytes."""
    return _WIDTHS[bisect_right(_KILOBYTES, size / 1024)]


def full_image(data: bytes) -> np.ndarray:
    """The picture before resizing. Zeros fill the last row."""
    width = nataraj_width(len(data))
    return np.frombuffer(data + bytes(-len(data) % width), np.uint8).reshape(-1, width)


def fitted_shape(height: int, width: int, size: int) -> tuple[int, int]:
    """The largest shape of that aspect ratio within size × size."""
    longest = max(height, width)
    return max(1, round(height / longest * size)), max(1, round(width / longest * size))


def byte_image(data: bytes, size: int = 64) -> np.ndarray:
    """The picture resized by area averaging with its aspect ratio kept, centred on a black square.

    It equals Pillow's `ImageOps.pad` with the BOX filter, to within one grey level of rounding.
    """
    width = nataraj_width(len(data))
    rows, columns = fitted_shape(-(-len(data) // width), width, size)
    top, left = round((size - rows) / 2), round((size - columns) / 2)
    image = np.zeros((size, size), np.uint8)
    _average(np.frombuffer(data, np.uint8), width, rows, columns, top, left, image)
    return image


@compiled()
def _box(index: int, scale: float, length: int) -> tuple[int, int]:
    """The source pixels whose centres lie in output pixel `index`, with ties broken as Pillow does."""
    centre, reach = (index + 0.5) * scale, max(scale, 1.0)
    low, high = max(int(centre - reach / 2 + 0.5), 0), min(int(centre + reach / 2 + 0.5), length)
    if high - low > 1 and (low - centre + 0.5) * (1 / reach) <= -0.5:
        low += 1
    if high - low > 1 and (high - 1 - centre + 0.5) * (1 / reach) > 0.5:
        high -= 1
    return low, high


@compiled()
def _average(
    data: np.ndarray, width: int, rows: int, columns: int, top: int, left: int, image: np.ndarray
) -> None:
    # Summing down the columns first vectorises, and is ten times quicker than Pillow's across-first order.
    height = -(-len(data) // width)
    boxes = np.empty((columns, 2), np.int64)
    for column in range(columns):
        boxes[column, 0], boxes[column, 1] = _box(column, width / columns, width)
    sums, running = np.empty(width, np.uint32), np.zeros(width + 1, np.int64)
    for row in range(rows):
        first, last = _box(row, height / rows, height)
        sums[:] = 0
        for source in range(first, last):
            line = data[source * width : (source + 1) * width]
            for x in range(len(line)):
                sums[x] += line[x]
        for x in range(width):
            running[x + 1] = running[x] + sums[x]
        for column in range(columns):
            low, high = boxes[column, 0], boxes[column, 1]
            mean = (running[high] - running[low]) / max((high - low) * (last - first), 1)
            image[top + row, left + column] = int(mean + 0.5)
