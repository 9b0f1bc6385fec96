"""`scripts/bench`: measurements of the parts, for contributors. See docs/benchmarks.md."""
