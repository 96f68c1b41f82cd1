# The paper's Table 3 with the authors' linear ZZ map, and a hundred times its entries, on noise models.
dataset: generated
rows: 900
entanglement: linear
tiles: 18
large_size: [200, 100]
landmarks: 30
classifier_size: [500, 100]
