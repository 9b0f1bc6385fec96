"""Answers every prompt of a file, and stores the results so that a rerun can go on from them."""
