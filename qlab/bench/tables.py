"""Reading a labelled table against pandas, and scoring a file against pandas and scikit-learn's SVC."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from qlab.bench.timing import Extrapolated, Yardstick, peak_megabytes, time_peers
from qlab.datasets import generate_table
from qlab.sources import score_batches
from qlab.svm import make_classifier
from qlab.tables.labelled import read_table

ROWS = {"quick": 5000, "usual": 200_000, "large": 2_000_000}
TRAINING_ROWS = {"quick": 200, "usual": 2000, "large": 2000}
PEER_ROWS = 10_000


def benchmark(scale: str) -> list[dict[str, Any]]:
    training, table = TRAINING_ROWS[scale], generate_table(TRAINING_ROWS[scale] + ROWS[scale])
    rows = table.X.round(4).assign(label=table.y)
    with tempfile.TemporaryDirectory() as folder:
        pyarrow.csv.write_csv(pa.table(rows[training:]), path := Path(folder) / "table.csv")
        return _reading(path, ROWS[scale]) + _scoring(path, ROWS[scale], rows[:training])


def _reading(path: Path, rows: int) -> list[dict[str, Any]]:
    """qlab also finds the header and the label, and hashes the file. Arrow's reader is its floor."""

    def ours() -> pd.DataFrame:
        return read_table(path).X

    def agree(X: pd.DataFrame, plain: pd.DataFrame) -> bool:
        return np.allclose(X, plain[X.columns])

    peers: dict[str, Any] = {
        "pandas read_csv": lambda: pd.read_csv(path),
        "pandas read_csv, pyarrow engine": Yardstick(lambda: pd.read_csv(path, engine="pyarrow")),
    }
    results = time_peers("read_table", f"{rows:,} rows of 17 columns", ours, peers, agree)
    return [result | {"qlab_megabytes": peak_megabytes(ours)} for result in results]


def _scoring(path: Path, rows: int, training: pd.DataFrame) -> list[dict[str, Any]]:
    """From the file to a CSV of scores, as `qlab score` does."""
    X, y, part = training.drop(columns="label"), training["label"], min(rows, PEER_ROWS)
    model = make_classifier("all", bandwidth=2, C=10).fit(X, y)
    peer, support = make_pipeline(StandardScaler(), SVC()).fit(X, y), len(model.svm_.support_)
    fresh = pd.read_csv(path, nrows=part)[X.columns]

    def ours() -> np.ndarray:
        flagged = []
        for scored in score_batches(model, path):
            scored.to_csv(os.devnull, index=False)
            flagged.append(scored["flagged"].to_numpy(bool))
        return np.concatenate(flagged)[:part]

    # Its time is proportional to rows × support vectors, and leaves out reading and writing.
    factor = rows / part * support / len(peer[-1].support_)
    peers = {
        "SVC with as many support vectors": Extrapolated(lambda: peer.decision_function(fresh) > 0, factor)
    }
    case = f"{rows:,} rows, {support:,} support vectors"
    results = time_peers("qlab score", case, ours, peers, lambda a, b: bool(np.mean(a == b) > 0.8), repeats=1)
    return [results[0] | {"qlab_megabytes": peak_megabytes(ours)}]
