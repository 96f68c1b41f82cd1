"""Parameters, the notebook runner, resumable grids and provenance."""
