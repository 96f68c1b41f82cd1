# The paper's largest hardware run, with the authors' linear ZZ map, on a noise model.
dataset: generated
rows: 900
backend: fake_torino
entanglement: linear
mode: session
shots: 1000
size: [20, 10]
