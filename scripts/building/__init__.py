"""The Python behind scripts/setup and scripts/wheels. It is no part of the package."""
