# ClaMP's real PE headers on noise models. Nothing is sent to IBM.
dataset: clamp
backend: fake_torino
size: [20, 10]
large_size: [200, 100]
landmarks: 30
