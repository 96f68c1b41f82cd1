"""Benchmarks against peers, as ratios from one run. Notebook 07 shows them."""
