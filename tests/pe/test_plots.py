import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from qlab.plots import pe as plots


def test_a_distribution_shows_shares_of_each_class_and_names_stay_text():
    ax = Figure().subplots()
    classes = pd.Series(["$a^$"] * 4 + ["benign"] * 2)
    plots.distribution(ax, pd.Series([1, 10, 0, np.nan, 100, 100]), classes, r"$\bad{$", log=True)
    ax.figure.draw_without_rendering()  # a formula would fail here
    assert [patch.get_data().values.sum() for patch in ax.patches] == pytest.approx([0.5, 1])
    assert ax.patches[0].get_data().edges[[0, -1]] == pytest.approx([1, 100])


def test_a_gallery_keeps_the_classes_apart_and_ends_with_their_means():
    images = np.array([10, 200, 30, 100], np.uint8)[:, None, None] * np.ones((2, 2), np.uint8)
    axes = plots.gallery(Figure().subplots(2, 4), images, pd.Series(["benign", "malware"] * 2))
    shown = [[ax.images[0].get_array()[0, 0] for ax in row if ax.images] for row in axes]
    assert [(sorted(row[:-1]), row[-1]) for row in shown] == [([10, 30], 20), ([100, 200], 150)]
