"""What to fetch for this machine, and how each model is to run on it."""
