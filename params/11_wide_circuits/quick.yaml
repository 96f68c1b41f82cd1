# Byte histograms of generated PE files, offline.
dataset: generated
split: [200, 200]
