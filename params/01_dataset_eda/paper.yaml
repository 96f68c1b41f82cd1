# Generated data at the papers' sizes. For a whole corpus of your own, add: -p dataset FOLDER -p sample null
dataset: generated
sample: 9600
calls_per_year: 550000
