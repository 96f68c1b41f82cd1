"""Named data sets."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from qlab.storage import content_hash
from qlab.tables.files import file_hash, read_rows
from qlab.tables.labelled import LabelledTable, read_table
from qlab.tdos.calls import Paths, clean_calls, read_calls

FILES = {
    "clamp": "ClaMP_Raw-5184.csv",
    "montgomery": "montgomery_911.zip",
    "seattle": "seattle_fire_2022-01.csv",
    "san_francisco": "sf_fire_2020-04.csv.gz",
}


def fetch(name: str) -> Path:
    return Path(os.environ["QLAB_DATA"]) / FILES[name]


def generate_table(rows: int = 2000, seed: int = 0) -> LabelledTable:
    """Two balanced classes of three clusters each in 5 dimensions, seen through 16 noisy columns.

    It resembles no real data, and exists so that everything runs offline.
    """
    random = np.random.default_rng(seed)
    y = random.permutation(np.arange(rows) % 2)
    centres = random.normal(scale=1.2, size=(2, 3, 5))
    hidden = centres[y, random.integers(3, size=rows)] + random.normal(size=(rows, 5))
    values = hidden @ random.normal(size=(5, 16)) + random.normal(size=(rows, 16))
    X = pd.DataFrame(values, columns=[f"x{i}" for i in range(16)])
    return LabelledTable(X, y, "generated table", "generated", content_hash(values, y), {}, ("0", "1"))


def load_table(
    source: str | Path, label: str | None = None, rows: int = 2000, seed: int = 0
) -> LabelledTable:
    if source == "generated":
        return generate_table(rows, seed)
    if source == "clamp":
        return replace(read_table(fetch("clamp")), name="ClaMP", classes=("benign", "malware"))
    return read_table(source, label)


def load_calls(
    source: Paths, columns: Mapping[str, str] | None = None, timezone: str | None = None
) -> pd.DataFrame:
    if source == "montgomery":
        rows = read_rows(fetch("montgomery"))
        own = rows["desc"].str.extract(r"(\d{4}-\d\d-\d\d) @ (\d\d:\d\d:\d\d)")
        calls = clean_calls(rows.assign(timeStamp=own[0] + " " + own[1]))
        calls.attrs.update(name="Montgomery County 911", sha256=file_hash(fetch("montgomery")))
        return calls
    if isinstance(source, str) and source in FILES:
        source = fetch(source)
    return read_calls(source, columns=columns, timezone=timezone)
