# The primer on generated points.
rows: 240
seed: 0
