# The paper's pictures and its largest split, 9,600 files. For your own corpus, add: -p dataset FOLDER
dataset: generated
sample: 9600
image_size: 64
qubits: 7
features: images
