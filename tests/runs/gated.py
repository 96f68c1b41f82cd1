"""A sweep that stops at a known point until it is told to go on, so that a test can kill it there."""

import os
import sys
import time
from itertools import count
from pathlib import Path

import qlab
from qlab.datasets import generate_table

CELLS, FREE_CELLS = 12, 3
_simulations = count()


class GatedKernel(qlab.FidelityKernel):
    def states(self, X):
        if next(_simulations) >= 2 * FREE_CELLS:  # a cell simulates its training and its test rows
            Path(f"waiting-{os.getpid()}").touch()
            while not Path("go").exists():
                time.sleep(0.01)
        return super().states(X)


def main():
    table, kernel = generate_table(200), GatedKernel(qlab.feature_map("zz", 3))
    grid = {"sizes": [[100, 50]], "qubits": 3, "kernels": [kernel], "seeds": list(range(CELLS))}
    result = qlab.sweep(table.X, table.y, **grid, workers=1, scheduler=sys.argv[1] or None)
    result.scores.to_csv("results.csv")
    Path("resumed").write_text(str(result.resumed))
