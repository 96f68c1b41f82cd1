"""A kernel as a small table: the affinity of a call to one some minutes earlier and some cells away."""

import numpy as np

KERNELS = ("gaussian", "harmonic", "quantum")
CELLS_A_RADIUS = 2  # affinity falls to a half at one radius
REACH = 2 * CELLS_A_RADIUS  # in cells; the periodic kernels would rise again farther out
LAGS = 15  # minutes
HALF_MINUTES = 30  # the lag at which affinity would fall to a half


def stencil(kernel: str) -> np.ndarray:
    """Affinity by (lag, east, north). All kernels get the same widths, so that only their shapes differ."""
    steps = np.arange(-REACH, REACH + 1) / CELLS_A_RADIUS
    lag, east, north = np.meshgrid(np.arange(LAGS) / HALF_MINUTES, steps, steps, indexing="ij")
    offsets = np.stack([east, north, -lag], axis=-1)
    if kernel == "gaussian":
        table = 0.5 ** (offsets**2).sum(axis=-1)
    else:
        table = _affinity(offsets * _half_widths(kernel), kernel)
    return np.where(np.hypot(east, north) <= REACH / CELLS_A_RADIUS, table, 0)


def _affinity(offsets: np.ndarray, kernel: str) -> np.ndarray:
    """The paper's kernel between the middle of its three angle ranges and points at offsets from it."""
    from qlab.tdos.qknn import QKNN, harmonic_states, quantum_states

    encode = quantum_states if kernel == "quantum" else harmonic_states
    states = encode(np.pi + np.r_[np.zeros((1, 3)), offsets.reshape(-1, 3)])
    return (np.abs(states[1:] @ states[0].conj()) ** (2 * QKNN(kernel).exponent)).reshape(offsets.shape[:-1])


def _half_widths(kernel: str) -> np.ndarray:
    """The angle along each axis at which affinity first falls to a half."""
    angles = np.geomspace(0.005, np.pi, 300)
    return angles[np.argmax(_affinity(-angles[:, None, None] * np.eye(3), kernel) <= 0.5, axis=0)]
