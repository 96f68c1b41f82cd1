# The paper's grid on ClaMP's real PE headers, which fill the three smaller sizes.
dataset: clamp
sizes: [[500, 100], [1000, 200], [2000, 400], [4000, 800], [8000, 1600]]
qubits: [3, 4, 6, 7]
reps: 2
shots: 1000
seeds: [0, 1, 2, 3, 4]
