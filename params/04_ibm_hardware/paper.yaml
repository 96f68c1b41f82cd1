# The paper's Table 3 with the authors' linear ZZ map, and a hundred times its entries, on noise models.
dataset: generated
rows: 900
backend: fake_torino
entanglement: linear
mode: session
shots: 1000
size: [20, 10]
large_size: [200, 100]
landmarks: 30
