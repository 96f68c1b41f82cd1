import matplotlib.pyplot as plt
import numpy as np

from qlab import plots
from qlab.tdos import generate_calls, load_region


def test_figures_show_every_call_on_one_scale():
    calls = generate_calls(days=10, calls_per_day=100)
    figure = plots.call_maps({"all": calls, "some": calls[:50]}, load_region("las_palmas"))
    everything, some = (ax.images[0] for ax in figure.axes[:2])
    assert everything.get_array().sum() == len(calls) and everything.get_clim() == some.get_clim()
    curve = plots.hourly_curves({"all": calls}).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(curve, np.bincount(calls["time"].dt.hour, minlength=24) / 10)
    plt.close("all")
