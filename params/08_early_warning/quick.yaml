# The monitor on ten weeks of generated calls, with few trials.
calls: generated
days: 70
calls_per_day: 400
trials: 28
