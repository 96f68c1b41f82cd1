# ClaMP's real PE headers on a noise model. Nothing is sent to IBM.
dataset: clamp
backend: fake_torino
size: [20, 10]
