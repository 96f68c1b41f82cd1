"""Apply trained models to executables, and count how often they raise an alarm."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from qlab.pe.corpus import Corpus


def score_files(corpus: Corpus, models: Mapping[str, Any], columns: Iterable[str]) -> pd.DataFrame:
    """One row a file, with each model's score and verdict, from the first model's highest score down.

    `models` are two-class scikit-learn classifiers that were fitted on `columns`. A score above 0 is a vote
    for the second class, which is malware. The index gives each file's row in the corpus.
    """
    if not len(corpus):
        raise ValueError(f"There is nothing to score. {corpus.summary()}")
    X, scores = corpus.features_like(columns), corpus.files[["name"]].copy()
    for name, model in models.items():
        if len(model.classes_) != 2:
            raise ValueError(f"Scoring needs a model of 2 classes, and {name} has {len(model.classes_)}.")
        has_margin = hasattr(model, "decision_function")
        score = model.decision_function(X) if has_margin else model.predict_proba(X)[:, 1] - 0.5
        scores[f"{name} score"], scores[f"{name} flags"] = score, score > 0
    scores = scores.join(corpus.files[["truncated", "hash"]])
    return scores.sort_values(scores.columns[1], ascending=False, kind="stable")
