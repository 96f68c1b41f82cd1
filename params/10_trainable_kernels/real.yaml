# A map with 14 weights on ClaMP's real PE headers.
dataset: clamp
qubits: 7
split: [400, 1000]
