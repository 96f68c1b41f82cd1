# A small comparison on a generated table, offline.
dataset: clusters
rows: 240
qubits: 4
folds: 4
repeats: 1
