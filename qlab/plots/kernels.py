"""Pictures of kernels, for the primer and the sweep."""

import numpy as np
from matplotlib.axes import Axes


def kernel_matrix(ax: Axes, matrix: np.ndarray, title: str, colourbar: bool = True) -> Axes:
    image = ax.imshow(matrix, vmin=0, vmax=1, cmap="Blues", interpolation="nearest")
    ax.set(title=title, xlabel="Row, sorted by class", ylabel="Row, sorted by class")
    if colourbar:
        ax.figure.colorbar(image, ax=ax, label="Kernel value", shrink=0.8)
    return ax
