"""PE reading against plain loops of hashlib, pefile and Pillow."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pefile
from PIL import Image, ImageOps

from qlab.bench.timing import Extrapolated, peak_megabytes, race
from qlab.pe.corpus import Corpus, read_pe
from qlab.pe.generated import write_corpus
from qlab.pe.headers import FIELDS
from qlab.pe.image import full_image

Features = dict[str, tuple[np.ndarray, list[int]]]  # by hash: the image and the header fields
_FULL_PARSE_BYTES = 4_000_000


def plain_loop(paths: list[Path], fast_load: bool) -> Features:
    """The obvious program, at its best: `data=` spares pefile's garbage collection, and BOX is a quick filter."""
    features = {}
    for path in paths:
        data = path.read_bytes()
        pe = pefile.PE(data=data, fast_load=fast_load)
        fields = vars(pe.DOS_HEADER) | vars(pe.FILE_HEADER) | vars(pe.OPTIONAL_HEADER)
        image = ImageOps.pad(Image.fromarray(full_image(data)), (64, 64), Image.Resampling.BOX)
        features[hashlib.sha256(data).hexdigest()] = (
            np.asarray(image),
            [fields.get(name, 0) for name in FIELDS],
        )
    return features


def _agree(corpus: Corpus, theirs: Features) -> bool:
    rows = {digest: row for row, digest in enumerate(corpus.files["hash"])}
    headers = corpus.headers[list(FIELDS)].to_numpy(object)
    return all(
        np.abs(corpus.images[rows[digest]].astype(int) - image).max() <= 1
        and headers[rows[digest]].tolist() == fields
        for digest, (image, fields) in theirs.items()
    )


@contextmanager
def _fresh_cache() -> Iterator[Callable[[], None]]:
    """Keep the user's cache out of it. Calling what is yielded switches to another empty cache."""
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ):
        yield lambda: os.environ.update(QLAB_CACHE=tempfile.mkdtemp(dir=scratch))


def pe_reading(files: int = 2000, folder: str | Path | None = None) -> list[dict[str, Any]]:
    """A first `read_pe` of `folder`, or of `files` generated files, with the writing of its cache included.

    qlab also counts a histogram and section entropies, which the peers are spared. `qlab_megabytes` is the
    peak, of which `result_megabytes` is the corpus itself.
    """
    with tempfile.TemporaryDirectory() as scratch, _fresh_cache() as empty_cache:
        root = Path(folder).expanduser() if folder else write_corpus(scratch, files)

        def first_read() -> Corpus:
            empty_cache()
            return read_pe(root)

        read_pe(root, sample=2, cache=False)  # loads the compiled loops
        megabytes, corpus = peak_megabytes(first_read), read_pe(root)
        paths = [root / name for name in (*corpus.files["name"], *corpus.duplicates["name"])]
        sizes = np.array([path.stat().st_size for path in paths])
        # The full parse costs by the byte, so it gets an even spread of the files and is scaled by bytes.
        step = int(max(1, min(sizes.sum() // _FULL_PARSE_BYTES, len(paths) // 10)))
        peers: dict[str, Any] = {
            "hashlib, pefile fast_load and Pillow": partial(plain_loop, paths, True),
            "hashlib, pefile's default parse and Pillow": Extrapolated(
                partial(plain_loop, paths[::step], False), sizes.sum() / sizes[::step].sum()
            ),
        }
        case = f"{len(paths):,} {corpus.origin} files, {sizes.sum() / 1e6:,.0f} MB"
        rows = race("PE reading", case, first_read, peers, _agree)
    frames = corpus.files, corpus.headers, corpus.sections
    held = (
        corpus.images.nbytes + corpus.histograms.nbytes + sum(f.memory_usage(deep=True).sum() for f in frames)
    )
    return [row | {"qlab_megabytes": megabytes, "result_megabytes": held / 1e6} for row in rows]
