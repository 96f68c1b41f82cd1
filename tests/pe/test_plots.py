import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from qlab import plots


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def test_an_overview_shows_shares_of_each_class_and_names_stay_text():
    classes = pd.Series(["$a^$"] * 4 + ["benign"] * 2)
    figure = plots.class_overview(pd.DataFrame({r"size $\bad{$": [1, 10, 0, np.nan, 100, 100]}), classes)
    figure.draw_without_rendering()  # a formula would fail here
    assert sorted(bar.get_width() for bar in figure.axes[0].patches) == [2, 4]
    assert [line.get_ydata()[:-1].sum() for line in figure.axes[1].lines] == pytest.approx([100, 100])
    assert figure.axes[1].lines[0].get_xdata()[[0, -1]] == pytest.approx([1, 100])


def test_a_gallery_keeps_the_classes_apart_and_ends_with_their_means():
    images = np.array([10, 200, 30, 100], np.uint8)[:, None, None] * np.ones((2, 2), np.uint8)
    figure = plots.gallery(images, pd.Series(["benign", "malware"] * 2))
    shown = [ax.images[0].get_array()[0, 0] for ax in figure.axes if ax.images]
    assert [(sorted(row[:-1]), row[-1]) for row in (shown[:3], shown[3:])] == [
        ([10, 30], 20),
        ([100, 200], 150),
    ]
