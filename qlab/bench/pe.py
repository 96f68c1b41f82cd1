"""PE reading against plain loops of hashlib, pefile and Pillow."""

import hashlib
import os
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pefile
import pyzipper
from PIL import Image, ImageOps

from qlab.bench.timing import Extrapolated, Yardstick, peak_megabytes, time_peers
from qlab.pe.corpus import Corpus, installed_launchers, read_pe
from qlab.pe.features import FIELDS, full_image
from qlab.pe.generated import write_corpus

Features = dict[str, tuple[np.ndarray, list[int]]]  # by hash: the image and the header fields
_LOOP = "hashlib, pefile fast_load and Pillow"
_FULL_PARSE_FILES = 20
_PASSWORD = "benchmark"


def plain_loop(contents: Iterable[bytes], fast_load: bool = True) -> Features:
    """The obvious program at its best: `data=` spares pefile's garbage collection, and BOX is quick."""
    features = {}
    for data in contents:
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


def _first_read(path: Path, scratch: str) -> Corpus:
    """With a new cache, so that the time includes writing it and the user's own stays as it is."""
    with patch.dict(os.environ, QLAB_CACHE=tempfile.mkdtemp(dir=scratch)):
        return read_pe(path, password=_PASSWORD)


def folder_rows(folder: str | Path, what: str = "real files") -> list[dict[str, Any]]:
    """A first `read_pe` of any folder. qlab also counts bytes and entropies, which the peers are spared.

    `qlab_megabytes` is the peak, of which `result_megabytes` is the corpus itself.
    """
    root = Path(folder).expanduser()
    with tempfile.TemporaryDirectory() as scratch:
        ours = partial(_first_read, root, scratch)
        read_pe(root, sample=2, cache=False)  # loads the compiled loops
        megabytes, corpus = peak_megabytes(ours), ours()
        paths = [root / name for name in (*corpus.files["name"], *corpus.duplicates["name"])]
        sizes = {path: path.stat().st_size for path in paths}
        # The default parse gets an even spread of the sizes, and its time is scaled by bytes.
        step = max(1, len(paths) // _FULL_PARSE_FILES)
        some = sorted(paths, key=sizes.__getitem__)[step // 2 :: step]
        peers: dict[str, Any] = {
            _LOOP: lambda: plain_loop(map(Path.read_bytes, paths)),
            "hashlib, pefile's default parse and Pillow": Extrapolated(
                lambda: plain_loop(map(Path.read_bytes, some), fast_load=False),
                sum(sizes.values()) / sum(sizes[path] for path in some),
            ),
        }
        case = f"{len(paths):,} {what}, {sum(sizes.values()) / 1e6:,.0f} MB"
        rows = time_peers("PE reading", case, ours, peers, _agree)
    tables = sum(
        frame.memory_usage(deep=True).sum() for frame in (corpus.files, corpus.headers, corpus.sections)
    )
    held = corpus.images.nbytes + corpus.histograms.nbytes + tables
    return [row | {"qlab_megabytes": megabytes, "result_megabytes": held / 1e6} for row in rows]


def _zip_rows(folder: Path, what: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        path, files = Path(scratch, "corpus.zip"), sorted(folder.iterdir())
        with pyzipper.AESZipFile(
            path, "w", pyzipper.ZIP_DEFLATED, compresslevel=1, encryption=pyzipper.WZ_AES
        ) as archive:
            archive.setpassword(_PASSWORD.encode())
            for file in files:
                archive.write(file, file.name)

        def theirs() -> Features:
            with pyzipper.AESZipFile(path) as archive:
                return plain_loop(archive.read(name, _PASSWORD.encode()) for name in archive.namelist())

        ours = partial(_first_read, path, scratch)
        return time_peers(
            "PE reading", f"{len(files):,} {what}, AES zip", ours, {f"pyzipper, {_LOOP}": theirs}, _agree
        )


def _picture_rows(folder: Path, what: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as pictures, tempfile.TemporaryDirectory() as scratch:
        paths = [Path(pictures, f"{file.name}.png") for file in sorted(folder.iterdir())]
        for path in paths:
            Image.fromarray(full_image((folder / path.stem).read_bytes())).save(path, compress_level=1)

        def theirs() -> np.ndarray:
            return np.array(
                [ImageOps.pad(Image.open(path), (64, 64), Image.Resampling.BOX) for path in sorted(paths)]
            )

        return time_peers(
            "PE reading",
            f"{len(paths):,} {what}, as PNG pictures",
            partial(_first_read, Path(pictures), scratch),
            {"Pillow alone, without hashes or histograms": Yardstick(theirs)},
            lambda corpus, images: np.abs(corpus.images.astype(int) - images).max() <= 1,
        )


def _copy_launchers(folder: Path, files: int) -> Path:
    """Real programs, with real imports and resources to parse. A number at the end makes each distinct."""
    folder.mkdir()
    originals = [path.read_bytes() for path in installed_launchers()]
    for number in range(files):
        (folder / str(number)).write_bytes(originals[number % len(originals)] + number.to_bytes(4))
    return folder


def benchmark(scale: str) -> list[dict[str, Any]]:
    generated, copies = {"quick": (120, 0), "usual": (2_000, 300), "large": (20_000, 3_000)}[scale]
    with tempfile.TemporaryDirectory() as scratch:
        rows = folder_rows(write_corpus(Path(scratch, "generated"), generated), "generated files")
        if copies:
            folder, what = _copy_launchers(Path(scratch, "real"), copies), "copies of real launchers"
            rows += folder_rows(folder, what) + _zip_rows(folder, what) + _picture_rows(folder, what)
    return rows
