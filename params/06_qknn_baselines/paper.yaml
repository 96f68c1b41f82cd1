# The paper's protocol on eleven generated years of its size.
calls: generated
calls_per_year: 550000
baselines: [2018, 2019, 2021]
region: las_palmas
