"""The raw counts of one job."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from qlab.hardware.runplan import load_arrays, save_arrays


class Counts(NamedTuple):
    """Outcome `outcome[k]` came `times[k]` times in `cell[k]`, which is round × tiles + tile."""

    cell: np.ndarray
    outcome: np.ndarray
    times: np.ndarray

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def zeros_and_shots(self) -> tuple[np.ndarray, np.ndarray]:
        """For each cell. The shots are those that came back, which need not be those asked for."""
        return np.bincount(self.cell, self.times * (self.outcome == 0)), np.bincount(self.cell, self.times)

    def save(self, path: Path) -> None:
        save_arrays(
            path, **{name: v.astype(np.min_scalar_type(v.max())) for name, v in self._asdict().items()}
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**load_arrays(path, "Delete it and collect again, which fetches it anew at no cost."))
