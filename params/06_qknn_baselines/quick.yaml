# The whole protocol on eleven small generated years.
calls: generated
calls_per_year: 10000
