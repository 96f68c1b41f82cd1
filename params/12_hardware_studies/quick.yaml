# Generated PE files, on noise models.
dataset: generated
tiles: 4
large_size: [100, 50]
classifier_size: [160, 80]
