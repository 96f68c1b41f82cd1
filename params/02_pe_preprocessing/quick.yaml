# Generated files, offline. To score your own files, add: -p score_folder FOLDER
dataset: generated
sample: 800
