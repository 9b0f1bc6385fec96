"""Measurement. See docs/benchmarks.md."""
