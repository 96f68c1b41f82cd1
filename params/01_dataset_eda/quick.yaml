# Generated files and calls, offline. For your own data, add: -p dataset FOLDER or -p calls FILE
dataset: generated
calls: generated
