"""The one style, with one colour for each model everywhere."""

from zlib import crc32

import matplotlib as mpl
from cycler import cycler

PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555", "#8C6D31"]

# Quantum models are cool colours and classical ones warm or grey.
COLOURS = {
    "quantum": "#0072B2",
    "zz": "#0072B2",
    "pauli": "#7B4FB5",
    "zzphi": "#009E73",
    "z": "#56B4E9",
    "projected": "#1B2A6B",
    "packed": "#00A6A6",
    "harmonic": "#009E73",
    "classical": "#D55E00",
    "rbf": "#D55E00",
    "rbf wide": "#A33B00",
    "gaussian": "#D55E00",
    "linear": "#E69F00",
    "polynomial": "#CC79A7",
    "sigmoid": "#8C6D31",
    "trees": "#555555",
    "isolation forest": "#555555",
    "one-class svm": "#D55E00",
    "lof": "#CC79A7",
    "gaussian mixture": "#E69F00",
    "knn": "#8C6D31",
    "count": "#999999",
    "monitor": "#000000",
    "benign": "#0072B2",
    "malware": "#D55E00",
    "qsvm": "#0072B2",
    "forest": "#555555",
    "cusum": "#882255",
}
OTHERS = ["#117733", "#44AA99", "#332288", "#999933", "#AA4499", "#661100"]


def colour(model: str) -> str:
    """A user's own model gets a colour from its name, so that it too has the same one in every figure."""
    return COLOURS.get(model.lower()) or OTHERS[crc32(model.lower().encode()) % len(OTHERS)]


def use_style() -> None:
    mpl.rcParams.update(
        {
            "figure.figsize": (7.5, 4),
            "figure.dpi": 90,
            "figure.constrained_layout.use": True,
            "axes.prop_cycle": cycler(color=PALETTE),
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlesize": 11,
            "legend.frameon": False,
            "font.size": 10,
            "pdf.fonttype": 42,  # journals refuse the default, Type 3
        }
    )
