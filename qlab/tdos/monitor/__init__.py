"""Early warning on a call feed."""
