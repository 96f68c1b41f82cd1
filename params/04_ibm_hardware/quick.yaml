# Generated PE files on noise models. Nothing is sent to IBM.
dataset: generated
backend: fake_torino
size: [20, 10]
large_size: [100, 50]
