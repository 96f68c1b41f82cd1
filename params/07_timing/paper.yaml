# The figures of docs/performance.md. It needs about 16 GB of memory.
scales: [usual, large]
sample_size: 1000
dictionary_size: 2000
gram_sizes: [50, 100, 200, 500, 1000, 2000, 5000, 10000, 20000]
