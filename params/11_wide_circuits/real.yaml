# ClaMP's real PE headers.
dataset: clamp
split: [800, 1200]
