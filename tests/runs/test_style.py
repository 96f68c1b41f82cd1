"""A user's dollar signs in a figure."""

import io

import matplotlib
import matplotlib.pyplot as plt
import pandas as pd
import pytest
import seaborn as sns

from qlab.plots.style import STYLE

NAMES = ["$5-$10", "a$_$b", r"$\frac{$", "two\nlines $^$", r"$\mathdefault{$"]


def written_text():
    """What a heat map of the names, and a log axis under a legend of them, draw as plain text."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 6))
    sns.heatmap(pd.DataFrame(1, NAMES, NAMES), ax=left)  # which draws at once
    for name in NAMES:
        right.semilogy([1, 1000], label=name)
    right.legend()
    right.set_title("$x_0$", parse_math=True)
    picture = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture, format="svg")
    plt.close(figure)
    return [part.rpartition(">")[2] for part in picture.getvalue().split("</text>")]


@pytest.mark.parametrize(("style", "names"), [(STYLE, NAMES), ({"text.parse_math": True}, NAMES[1:])])
def test_names_are_drawn_as_written_while_formulas_and_log_axes_are_typeset(style, names):
    with matplotlib.rc_context(style):
        drawn = written_text()
    assert {words for words in drawn if "$" in words} == {name.splitlines()[-1] for name in names}
