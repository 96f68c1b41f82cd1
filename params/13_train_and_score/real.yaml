# ClaMP's real PE headers, in the order of the years that they state.
dataset: clamp
later_share: 0.25
false_positive_rate: 0.01
