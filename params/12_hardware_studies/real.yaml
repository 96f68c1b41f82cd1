# ClaMP's real PE headers on noise models, with a classifier of a size from the paper's simulator grid.
dataset: clamp
tiles: 18
large_size: [200, 100]
landmarks: 30
classifier_size: [2000, 400]
