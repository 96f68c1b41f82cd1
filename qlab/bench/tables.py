"""Reading, encoding and scoring a table, against pandas and scikit-learn."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder
from sklearn.svm import SVC

from qlab.bench.timing import Extrapolated, Yardstick, peak_megabytes, time_peers
from qlab.datasets import generate_table
from qlab.sources import score_batches
from qlab.svm import ColumnEncoder, make_classifier
from qlab.tables.labelled import read_table

ROWS = {"quick": 5000, "usual": 200_000, "large": 2_000_000}
TRAINING_ROWS = {"quick": 200, "usual": 2000, "large": 2000}
WIDE_COLUMNS = {"quick": 200, "usual": 5000, "large": 20_000}
PEER_ROWS = 10_000


def benchmark(scale: str) -> list[dict[str, Any]]:
    training, table = TRAINING_ROWS[scale], generate_table(TRAINING_ROWS[scale] + ROWS[scale])
    rows = table.X.round(4).assign(label=table.y)
    with tempfile.TemporaryDirectory() as folder:
        pyarrow.csv.write_csv(pa.table(rows[training:]), path := Path(folder) / "table.csv")
        results = _reading(path, ROWS[scale]) + _scoring(path, ROWS[scale], rows[:training])
        return results + _encoding(ROWS[scale]) + _wide_file(Path(folder) / "wide.csv", WIDE_COLUMNS[scale])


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


def _encoding(rows: int) -> list[dict[str, Any]]:
    """The peer is told which columns are text, and does not merge spellings."""
    table, random = generate_table(rows), np.random.default_rng(0)
    text = {"protocol": ["tcp", "udp", "icmp"], "host": [f"host {number}" for number in range(500)]}
    X = table.X.assign(**{name: random.choice(values, rows) for name, values in text.items()})
    peer = make_column_transformer(
        ("passthrough", list(table.X)),
        (OneHotEncoder(max_categories=25, sparse_output=False), list(text)),
        (TargetEncoder(), ["host"]),
    )
    return time_peers(
        "ColumnEncoder",
        f"{rows:,} rows of 16 numeric and 2 text columns",
        lambda: ColumnEncoder().fit_transform(X, table.y),
        {"scikit-learn's ColumnTransformer": lambda: peer.fit_transform(X, table.y)},
        lambda ours, theirs: np.allclose(ours[:, :16], theirs[:, :16]) and len(ours.T) <= len(theirs.T),
    )


def _wide_file(path: Path, columns: int) -> list[dict[str, Any]]:
    """Two rows of a very wide table, where the cost is that of each column and not of each cell."""
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, columns))).add_prefix("x")
    model = make_classifier(2, bandwidth=1, C=1).fit(X, np.arange(len(X)) % 2)
    X[:2].to_csv(path, index=False)
    return time_peers(
        "qlab score",
        f"2 rows of {columns:,} columns",
        lambda: pd.concat(score_batches(model, path))["score"],
        {"pandas read_csv, then detect": Yardstick(lambda: model.detect(pd.read_csv(path))["score"])},
        np.allclose,
    )
