# The paper's grid on ClaMP's real PE headers, with the exact kernel beside 1,000 shots.
dataset: clamp
sizes: [[500, 100], [1000, 200], [2000, 400], [4000, 800], [8000, 1600]]
qubits: [3, 4, 6, 7]
reps: 2
shots: [1000, null]
seeds: [0, 1, 2, 3, 4]
