# A small map on a generated table, offline.
dataset: clusters
qubits: 5
split: [120, 400]
