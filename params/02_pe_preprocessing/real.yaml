# Trains on ClaMP's header table and scores real files. For your own, add: -p score_folder FOLDER
dataset: clamp
