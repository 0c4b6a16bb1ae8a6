"""Benchmarks, and reproductions of the papers. Run ``python -m bench --help``."""
