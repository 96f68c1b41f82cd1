# Eight scenarios on a small generated year of Las Palmas calls.
calls: generated
calls_per_year: 40000
