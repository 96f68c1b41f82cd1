# From this folder: conda env create -f environment.yml. The dependencies are in pyproject.toml.
name: qlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pip
  - pip:
      - --editable .
