"""Train on a long table in stages, each on the rows that the last stage's model has not settled.

A row beyond the margin adds nothing to the squared hinge, so leaving it out changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from math import ceil

import numpy as np
import pandas as pd

from qlab.svm.expansion import Expansion
from qlab.svm.folds import stratified_sample

FIRST_ROWS = 2500  # at most
GROWTH = 4
SETTLED_MARGIN = 1.05  # a row just beyond one model's margin of 1 may lie within the next one's


def train_in_stages(
    train: Callable[[np.ndarray, np.ndarray], Expansion],
    inputs: np.ndarray,
    codes: np.ndarray,
    penalties: np.ndarray,
    max_rows: int,
    seed: int | None,
) -> Expansion:
    """Call `train(rows, penalties)` on the unsettled rows of ever larger random samples, and at last of all.

    If more than `max_rows` distinct rows are unsettled, the result is the model of as large a sample as fits.
    """
    size = len(codes)
    while size > min(FIRST_ROWS, max_rows):
        size = ceil(size / GROWTH)
    first = stratified_sample(codes, size, seed)
    model = train(first, penalties[first])
    order = np.append(first, np.random.default_rng(seed).permutation(np.delete(np.arange(len(codes)), first)))
    while size < len(codes):
        room = 1.2 * max_rows / len(model.anchors)  # a sample that grows by more than this cannot fit
        size = ceil(size * min(GROWTH, room))
        sample = order[:size]
        scores = model.solution.class_scores(model.outputs(inputs[sample]), codes.max() + 1)
        is_own = codes[sample, None] == np.arange(scores.shape[1])
        unsettled = sample[np.where(is_own, scores, -scores).min(axis=1) < SETTLED_MARGIN]
        # Equal rows of one class count as one row with the sum of their penalties.
        table = pd.DataFrame(inputs[unsettled]).assign(code=codes[unsettled])
        kinds = pd.factorize(pd.util.hash_pandas_object(table, index=False))[0]
        fitting = np.maximum.accumulate(kinds) < max_rows
        unsettled, kinds = unsettled[fitting], kinds[fitting]
        distinct = unsettled[np.unique(kinds, return_index=True)[1]]
        model = train(distinct, np.bincount(kinds, penalties[unsettled]))
        if not fitting.all():
            break
    return model
