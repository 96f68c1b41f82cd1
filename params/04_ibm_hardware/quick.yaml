# Generated PE files on a noise model. Nothing is sent to IBM.
dataset: generated
backend: fake_torino
size: [20, 10]
