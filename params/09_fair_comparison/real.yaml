# The comparison on all of ClaMP's real PE headers, and the classifiers on five splits of 2,000/1,000.
dataset: clamp
rows: 5000
qubits: 7
folds: 5
repeats: 1
split: [2000, 1000]
split_seeds: [0, 1, 2, 3, 4]
landmarks: 190
most_qubits: 14
