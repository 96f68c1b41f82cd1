"""What every package needs: checks, storage, workers and progress."""
