"""Finished batches on disk, one NPZ file each, so that a run resumes and a second one opens no sample."""

import uuid
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qlab._base.storage import atomic_path, cache_folder, content_hash
from qlab.pe.features import Batch
from qlab.pe.skip import UNREADABLE

FORMAT_VERSION = 1  # part of the folder's name: raise it when a stored feature changes its meaning
_DAMAGE = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)


class FeatureCache:
    """The batches of one source at one image size. The files of a damaged batch are read again."""

    def __init__(self, source: Path, image_size: int) -> None:
        self.keys: dict[Path, np.ndarray] = {}
        self.folder: Path | None = None
        try:
            self.folder = (
                cache_folder("pe") / f"v{FORMAT_VERSION}-{content_hash(str(source), image_size)[:32]}"
            )
        except OSError as error:
            self._give_up(error)
            return
        for path in self.folder.glob("batch-*.npz"):
            if stored := self._load(path, "keys"):
                self.keys[path] = stored[0]

    def batches_with(self, wanted: dict[bytes, int]) -> Iterator[Batch]:
        for path, keys in self.keys.items():
            if wanted.keys().isdisjoint(keys.tolist()):
                continue
            if stored := self._load(path, "records", "sections", "rejects"):
                rejects = [(key.encode(), reason, detail) for key, reason, detail in stored[2].tolist()]
                yield Batch(stored[0], stored[1], rejects)

    def add(self, batch: Batch) -> None:
        # An unreadable file may be readable next time, so that verdict is not kept.
        rejects = [(key.decode(), reason, why) for key, reason, why in batch.rejects if reason != UNREADABLE]
        keys = np.array(batch.records["key"].tolist() + [key for key, _, _ in rejects], "S32")
        if self.folder is None or not len(keys):
            return
        try:
            with atomic_path(self.folder / f"batch-{uuid.uuid4().hex}.npz") as scratch:
                np.savez(
                    scratch,
                    format_version=FORMAT_VERSION,
                    keys=keys,
                    records=batch.records,
                    sections=batch.sections,
                    rejects=np.array(rejects, str),
                )
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self.folder = None
        warnings.warn(
            f"Features are not being cached ({error}). Set QLAB_CACHE to another folder.", stacklevel=2
        )

    @staticmethod
    def _load(path: Path, *names: str) -> list[np.ndarray] | None:
        try:
            with path.open("rb") as file, np.load(file) as stored:
                return [stored[name] for name in names]
        except _DAMAGE:
            return None
