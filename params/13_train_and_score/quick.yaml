# Generated PE headers, with the latest quarter as next week's files.
dataset: generated
rows: 2400
later_share: 0.25
false_positive_rate: 0.01
