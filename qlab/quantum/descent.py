"""Minimise a function in a fixed number of gradients: first by Adam, and then by L-BFGS.

A kernel's loss has many minima. L-BFGS alone takes long first steps, and often lands by a poor one. Adam
follows the slope into a better valley but is slow to reach its floor. Its gradients also show how steep each
weight is, which L-BFGS then need not learn.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from scipy.optimize import Bounds, minimize

LEARNING_RATE, MEAN_DECAY, SQUARE_DECAY = 0.2, 0.8, 0.9  # quicker than Adam's usual, for a few dozen steps
NEGLIGIBLE = 1e-6  # of the steepest slope; less is taken for rounding
FLATTEST = 0.05  # of the mean slope; bounds how far one weight's scale exceeds the others'
RESTART_SPREAD, RESTART_REACH = 0.7, 1.0  # radians
Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Descent:
    """Holds the best `weights` of the last stage, and the `losses` of all steps. `on_step` follows each."""

    def __init__(
        self, weights: np.ndarray, random: np.random.Generator, on_step: Callable[[], object]
    ) -> None:
        self.weights, self._random, self._on_step = weights, random, on_step
        self.losses: list[float] = []
        self._least = np.inf
        self._scales = np.ones(len(weights))

    def explore(self, objective: Objective, steps: int) -> None:
        """Take `steps` of Adam (Kingma and Ba, 2015)."""
        weights = self.weights
        mean = square = slopes = np.zeros(len(weights))
        for step in range(1, steps + 1):
            _, gradient = self._try(objective, weights)
            mean = MEAN_DECAY * mean + (1 - MEAN_DECAY) * gradient
            square = SQUARE_DECAY * square + (1 - SQUARE_DECAY) * gradient**2
            slopes = np.sqrt(square / (1 - SQUARE_DECAY**step))
            if not slopes.any():
                return
            direction = mean / (1 - MEAN_DECAY**step) / (slopes + NEGLIGIBLE * slopes.max())
            weights = weights - LEARNING_RATE * direction
        if slopes.any():
            self._scales = (slopes / slopes.mean() + FLATTEST) ** -0.5

    def refine(self, objective: Objective, steps: int) -> None:
        """Take `steps` of L-BFGS from the best weights. At a local minimum, start again nearby."""
        last = len(self.losses) + steps
        self._least = np.inf  # the objective may be that of another batch

        def scaled(point: np.ndarray) -> tuple[float, np.ndarray]:
            if len(self.losses) == last:  # SciPy's own limit lets a line search run over
                raise StopIteration
            loss, gradient = self._try(objective, point * self._scales)
            return loss, gradient * self._scales

        start, bounds = self.weights / self._scales, None
        options = {"maxcor": 30, "ftol": 1e-4}
        with suppress(StopIteration):
            while True:
                result = minimize(scaled, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
                if result.nit:
                    weights = self._random.normal(self.weights, RESTART_SPREAD)
                else:  # a plateau shows no way down, and wide circuits have large ones
                    weights = self._random.uniform(0, np.pi, len(start))
                # Angles repeat, so a restart that roamed would only find the same minimum a turn away.
                start, reach = weights / self._scales, RESTART_REACH / self._scales
                bounds = Bounds(start - reach, start + reach)

    def _try(self, objective: Objective, weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = objective(weights)
        if loss < self._least:
            self.weights, self._least = weights, loss
        self.losses.append(loss)
        self._on_step()
        return loss, gradient
