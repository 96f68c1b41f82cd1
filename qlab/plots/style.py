"""The one style, with one colour for each model everywhere."""

from functools import lru_cache
from typing import Any
from zlib import crc32

import matplotlib as mpl
from cycler import cycler
from matplotlib.cbook import is_math_text
from matplotlib.mathtext import MathTextParser
from matplotlib.text import Text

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

STYLE: dict[Any, Any] = {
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
    "text.parse_math": False,  # a class may be called "$5-$10"
}


def colour(model: str) -> str:
    """Give the one colour that a model has in every figure.

    Parameters
    ----------
    model : str
        A kernel, model or class. A name of your own gets a colour that follows from the name.

    Examples
    --------
    >>> colour("RBF")
    '#D55E00'
    """
    return COLOURS.get(model.lower()) or OTHERS[crc32(model.lower().encode()) % len(OTHERS)]


def use_style() -> None:
    """Draw all later figures in qlab's style, in which `$` is a dollar sign unless `parse_math=True`."""
    mpl.rcParams.update(STYLE)


def _is_formula(label: Text) -> bool:
    """Whether to typeset a label as a formula. One that is no valid formula is drawn as it is written."""
    words = label.get_text()
    is_power_of_ten = r"\mathdefault" in words  # the tick labels that Matplotlib writes on a log axis
    return (is_power_of_ten or _wants_formula(label)) and _can_be_typeset(words)


@lru_cache(1000)
def _can_be_typeset(words: str) -> bool:
    try:
        for line in filter(is_math_text, words.splitlines()):
            MathTextParser("path").parse(line)
    except (ValueError, RecursionError):
        return False
    return True


# Matplotlib has one switch for all labels: on, a user's `$` can crash a figure, and off, log axes show raw
# TeX. Seaborn draws before it returns a figure, so the labels cannot be mended afterwards.
_wants_formula = Text.get_parse_math
Text.get_parse_math = _is_formula  # type: ignore[assignment, method-assign]
