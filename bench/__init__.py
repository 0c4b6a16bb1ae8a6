"""Benchmarks and reproductions, on the public API alone. Run ``python -m bench --help``."""
