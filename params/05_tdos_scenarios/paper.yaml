# Eight scenarios on a generated 2019 of the paper's size.
calls: generated
calls_per_year: 550000
baseline: 2019
region: las_palmas
