# A small grid on generated PE files.
dataset: generated
sizes: [[250, 50], [500, 100], [1000, 200]]
qubits: [3, 7]
seeds: [0, 1, 2]
