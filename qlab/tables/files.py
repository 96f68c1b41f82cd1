"""The one place that reads a table from a file."""

import hashlib
import io
from pathlib import Path

import pandas as pd


def read_rows(path: str | Path, *, text: bool = False, content: bytes | None = None) -> pd.DataFrame:
    """The rows of a CSV, xlsx or Parquet file. With `text`, every cell stays as it was written."""
    path = Path(path).expanduser()
    dtype = str if text else None
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    if path.suffix == ".xlsx":
        return pd.read_excel(path, engine="calamine", dtype=dtype)
    return pd.read_csv(path if content is None else io.BytesIO(content), dtype=dtype)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
